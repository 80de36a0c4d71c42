"""A small run of each learner, for the promises that all of them keep."""

import csv
from dataclasses import dataclass

import torch

import torchkrl as krl


@dataclass
class Case:
    learner: krl.Learner
    env: object
    half: int  # Transitions at which an update ends.

    def train(self, transitions=None, **settings):
        quiet = {"progress": False, "figures": False, "device": "cpu", "eval_episodes": 2}
        settings = {"seed": 3, "replicas": 2, **quiet, **settings}
        budget = transitions or 2 * self.half
        return krl.train(self.learner, self.env, transitions=budget, **settings)


CASES = {
    "kernel_td": Case(krl.KernelTD(kernel=krl.Gaussians([0.1, 0.15])), krl.Pendulum(), 120),
}


def same_state(first, second):
    """Exact equality of nested tensors and plain values, NaN included."""
    if isinstance(first, torch.Tensor):
        return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same_state(first[k], second[k]) for k in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same_state, first, second))
    return first == second


def outcome(folder):
    """What a run leaves that does not depend on the clock."""
    state = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)
    with (folder / "metrics.csv").open() as file:
        rows = [row | {"train_seconds": None} for row in csv.DictReader(file)]
    return {"learned": state["learner_state"], "rows": rows}
