"""The model report, as entries of a summary, and the warnings that follow from it."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkrl.gp.agent import Agent
from torchkrl.gp.curiosity import novelty
from torchkrl.gp.subsets import spread_out
from torchkrl.gp.validation import ModelErrors
from torchkrl.gp.world import States

# A model must get below this share of the no-change error to count as better.
BETTER = 0.95
LEAST_COVERAGE = 0.75
# A state is outside the data at this novelty, and a policy leaves it with this share of steps.
NOVEL, LEAVES = 0.5, 0.2
STARTS, STEPS = 10, 100


def model_findings(each: Sequence[ModelErrors], names: Sequence[str]) -> dict[str, Any]:
    """Each figure by state coordinate, as the mean over replicas."""
    columns = {
        "model_rmse": [errors.rmse[0] for errors in each],
        "baseline_rmse": [errors.baseline[0] for errors in each],
        "model_coverage": [errors.coverage for errors in each],
    }
    found: dict[str, Any] = {}
    if len(each[0].rmse) > 1:
        found["multi_step_horizon"] = len(each[0].rmse)
        columns["multi_step_rmse"] = [errors.rmse[-1] for errors in each]
        columns["multi_step_baseline_rmse"] = [errors.baseline[-1] for errors in each]
    for key, rows in columns.items():
        found[key] = dict(zip(names, torch.stack(rows).mean(0).tolist(), strict=True))
    return found


def imagined_findings(agent: Agent, seen: States) -> dict[str, Any]:
    """Follow the policy along the model's mean, from states in the log."""
    states = seen[spread_out(len(seen), STARTS, seen.device)]
    alive, returns, path, weights = torch.ones_like(states[:, 0]), 0 * states[:, 0], [], []
    for step in range(STEPS):
        outcome = agent.world(states, agent.greedy(states))
        returns += agent.gamma**step * alive * outcome.expected_reward
        states, alive = outcome.mean, alive * outcome.survival
        path.append(states)
        weights.append(alive)
    low, high = agent.interpolator.support.box.bounds(seen.device)
    outside = novelty(agent.world, seen, torch.cat(path), high - low) > NOVEL
    share = (outside * torch.cat(weights)).sum() / torch.cat(weights).sum().clamp(min=1e-9)
    return {"model_predicted_return": float(returns.mean()), "share_outside_data": float(share)}


def model_warnings(found: dict[str, Any]) -> list[str]:
    said = []
    for name, error in found.get("model_rmse", {}).items():
        baseline, coverage = found["baseline_rmse"][name], found["model_coverage"][name]
        if baseline > 0 and error > BETTER * baseline:
            said.append(
                f"The model predicts {name!r} no better than 'no change' does ({error:.3g} against "
                f"{baseline:.3g}). Check the columns, lengthen the step, or log more varied data."
            )
        if coverage < LEAST_COVERAGE:
            said.append(
                f"The model is too sure of {name!r}: its 95% intervals cover {coverage:.0%} of "
                "the held-out steps. Gather more data."
            )
    if (share := found.get("share_outside_data", 0)) > LEAVES:
        said.append(
            f"The policy leaves the data: {share:.0%} of its imagined steps are far from any "
            "logged state, where the model only extrapolates. Take care, and log that region."
        )
    return said
