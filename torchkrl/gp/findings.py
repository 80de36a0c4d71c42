"""The model report, as entries of a summary, and the warnings that follow from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.gp import prospects
from torchkrl.gp.agent import Agent
from torchkrl.gp.diagnosis import likely_causes
from torchkrl.gp.outliers import outlier_rows, without_outliers
from torchkrl.gp.validation import ModelErrors, model_errors, split_blocks
from torchkrl.gp.world import World

# A model must get below this share of the no-change error to count as better.
BETTER = 0.95
# Intervals that cover less are too narrow, which matters once the error is this share of a step.
LEAST_COVERAGE, SIZEABLE = 0.75, 0.2


class Report(NamedTuple):
    """Of one replica. `errors` are by the state coordinates in `names`."""

    names: Sequence[str]
    errors: ModelErrors | None
    predictions: dict[str, float]
    warnings: list[str]


def report(
    agent: Agent,
    data: Transitions,
    held: HeldOut | None,
    fit: Callable[[Transitions], World],
    logged: bool,
) -> Report:
    """Test the model on `held` or else on blocks of `data`, and the plan in the model."""
    world, said, errors = agent.world, [], None
    if (outliers := outlier_rows(data)).any():
        said.append(
            f"{outliers.sum()} transitions are left out, because a reading in them is far from "
            f"all others. The first is number {outliers.nonzero()[0, 0] + 1}. Check the sensors: "
            "the policy acts on such a reading as if it were true."
        )
    data = record = data.rows(~outliers)
    if (held := held or split_blocks(data)) is not None:
        test = without_outliers(held.test) if logged else held.test
        # From scratch, or the held-out rows would reach it through its hyperparameters.
        world = fit(without_outliers(held.rest)) if held.rest else world
        errors = model_errors(world, test)
        # A long log is thinned to single steps, which show no pattern in time.
        record = max(data, test, key=lambda rows: int(rows.continues.sum()))
    said += likely_causes(agent.world, record)
    said += _inaccuracies(errors, world.coordinates.space.names) if errors else []

    seen = agent.world.coordinates.states(data.states)
    path = prospects.imagine(agent, seen, prospects.STEPS)
    predictions = prospects.predictions(agent, path, seen) if logged else {}
    if (share := predictions.get("share_outside_data", 0)) > prospects.LEAVES:
        said.append(
            f"The policy leaves the data: {share:.0%} of its imagined steps are far from any "
            "logged state, where the model only extrapolates. Take care, and log that region."
        )
    if prospects.off_goal(agent, path, data):
        path = prospects.imagine(agent, seen, prospects.LONGER * prospects.STEPS)
    plan = prospects.off_goal(agent, path, data) + _unsettled(agent)
    said += prospects.unreachable(agent, data) or plan
    return Report(world.coordinates.space.names, errors, predictions, said)


def summarise(reports: Sequence[Report]) -> dict[str, Any]:
    """Each error by state coordinate, as the mean over the replicas that share the first's."""
    each = [r.errors for r in reports if r.errors and r.names == reports[0].names]
    found: dict[str, Any] = dict(reports[0].predictions) if reports else {}
    if not each:
        return found
    columns = {
        "model_rmse": [errors.rmse[0] for errors in each],
        "baseline_rmse": [errors.baseline[0] for errors in each],
        "model_coverage": [errors.coverage for errors in each],
    }
    if (horizon := min(len(errors.rmse) for errors in each)) > 1:
        found["multi_step_horizon"] = horizon
        columns["multi_step_rmse"] = [errors.rmse[horizon - 1] for errors in each]
        columns["multi_step_baseline_rmse"] = [errors.baseline[horizon - 1] for errors in each]
    for key, rows in columns.items():
        found[key] = dict(zip(reports[0].names, torch.stack(rows).mean(0).tolist(), strict=True))
    return found


def _inaccuracies(errors: ModelErrors, names: Sequence[str]) -> list[str]:
    said = []
    columns = errors.rmse[0], errors.baseline[0], errors.coverage
    for name, error, baseline, coverage in zip(names, *columns, strict=True):
        if baseline > 0 and error > BETTER * baseline:
            said.append(
                f"The model predicts {name!r} no better than 'no change' does ({error:.3g} against "
                f"{baseline:.3g}). Check the readings, lengthen the step, or gather varied data."
            )
        elif coverage < LEAST_COVERAGE and error > SIZEABLE * baseline:
            said.append(
                f"The model is too sure of {name!r}: its 95% intervals cover {coverage:.0%} of "
                "the held-out steps. Gather more data."
            )
    return said


def _unsettled(agent: Agent) -> list[str]:
    plan, said = agent.plan, []
    if plan.diverged:
        said.append(
            f"Planning diverged with the {' and the '.join(plan.diverged)} value step, so the "
            f"policy is that of the {agent.interpolator.step} step."
        )
    if not plan.stable:
        said.append(
            f"The values were still changing after {len(plan.history) - 1} iterations. "
            "Raise learner.iterations, or use learner.value_step=safe."
        )
    return said
