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
    objective: object = None

    def train(self, transitions=None, **settings):
        quiet = {"progress": False, "figures": False, "device": "cpu", "eval_episodes": 2}
        settings = {"seed": 3, "replicas": 2, **quiet, **settings}
        budget = transitions or 2 * self.half
        return krl.train(
            self.learner, self.env, objective=self.objective, transitions=budget, **settings
        )


SMALL_GP = {"support_points": 81, "iterations": 3, "planning_actions": 5, "acting_actions": 5}
SHORT_PENDULUM = krl.Gym("Pendulum-v1", {"max_episode_steps": 15})
CASES = {
    "kernel_td": Case(krl.KernelTD(kernel=krl.Gaussians([0.1, 0.15])), krl.Pendulum(), 120),
    "residual_td": Case(
        krl.ResidualTD(kernel=krl.Gaussians(symmetric=True), prune_every=2), krl.Pendulum(), 120
    ),
    "sparse_lstd": Case(
        krl.SparseLSTD(kernel=krl.Gaussians(projections=2), batch=80, candidates=50),
        krl.Pendulum(distractors=1),
        80,
    ),
    "incremental_lstd": Case(krl.IncrementalLSTD(batch=50), krl.Pendulum(), 80),
    "grid_td": Case(krl.GridTD(points_per_axis=7), krl.Pendulum(), 80),
    "kernel_q": Case(krl.KernelQ(update_steps=50), krl.Gym("CartPole-v1"), 200),
    "gp_policy_iteration": Case(krl.GPPolicyIteration(**SMALL_GP), krl.ParkOnHill(), 20),
    "gp_online": Case(krl.GPOnline(**SMALL_GP, update_steps=10), SHORT_PENDULUM, 10),
    "gp_mpc": Case(
        krl.GPMPC(horizon=6, update_steps=15), krl.Gym("CartPole-v1", {"max_episode_steps": 20}), 15
    ),
    "gp_online scattered": Case(
        krl.GPOnline(**SMALL_GP, update_steps=30, gamma=0.9),
        krl.Gym("CartPole-v1", {"max_episode_steps": 30}),
        30,
    ),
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
