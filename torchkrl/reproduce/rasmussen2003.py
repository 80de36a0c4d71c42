"""Rasmussen and Kuss (2003), section 3."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from torchkrl.envs import hill
from torchkrl.models.validation import model_errors
from torchkrl.plots import gp
from torchkrl.plots.hill import car_path
from torchkrl.reproduce.claims import Claim, at_most
from torchkrl.spaces import tensor
from torchkrl.training.run import Run

LABELS = {"paper": "paper's step", "stabilised": "stabilised step", "ernst": "Ernst's equation"}
# The variants whose claims are close calls need more than their configs have.
REPLICAS = {"paper": 200, "stabilised": 20, "ernst": 100}
NEGLIGIBLE_SHARE = 0.1  # Of the runs.


def quick(name: str) -> list[str]:
    return ["replicas=3"]


def experiments() -> dict[str, list[str]]:
    """Each run's folder and overrides."""
    return {
        name: [f"experiment=rasmussen2003/{name}", f"replicas={replicas}"]
        for name, replicas in REPLICAS.items()
    }


def figures(folder: Path) -> Iterator[tuple[str, Figure]]:
    """Of the replica with the median return."""
    run: Any = Run.open(folder / "paper", device="cpu")
    replica = int(np.argsort(run.summary["eval_return"])[run.learner.replicas // 2])
    planner = run.learner.agents[replica].planner
    yield "1_hill", car_path(run.env, run.learner, replica)
    yield "2_value_by_iteration", gp.value_by_iteration(planner)
    yield "3_transitions", gp.transition_diagram(planner)


def claims(folder: Path) -> list[Claim]:
    return [
        claim._replace(text=f"[{label}] {claim.text}")
        for name, label in LABELS.items()
        for claim in _claims(Run.open(folder / name, device="cpu"), name != "stabilised")
    ]


def _claims(run: Any, of_model: bool) -> Iterator[Claim]:
    agents, held_out = run.learner.agents, run.env.held_out(run.device).test
    if of_model:
        models = [agent.planner.mdp.dynamics for agent in agents]
        errors = np.array([model_errors(model, held_out).rmse[0].numpy() for model in models])
        yield at_most("The model's error in x is within 0.02.", "RMSE", errors[:, 0], 0.02)
        yield at_most("Its error in speed is within 0.2.", "RMSE", errors[:, 1], 0.2)
    # The count includes the iteration that finds no change.
    improvements = np.array(run.summary["iterations"], float) - 1
    yield at_most("Values are stable after 6 improvements.", "iterations", improvements, 6.5)
    paths = run.env.rollout(run.learner.controller(), len(agents), 1, run.device).states
    near = (paths[:, :, 0, 0] - tensor(hill.GOAL[0], run.device)).abs() <= hill.TARGET_RADIUS
    arrival = (near.cumsum(0) == 0).sum(0).numpy() + 1.0
    yield at_most("The car arrives in about 5 steps (taken as 6).", "steps", arrival, 6.5)
    parked = np.array(run.summary["parked"])
    stays = "It then stays (taken as in most runs)."
    yield Claim(stays, "parked", [parked], parked - 0.5, NEGLIGIBLE_SHARE)
