from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torchkrl
from torchkrl import Actions, Gaussians, GridTD, KernelQ, KernelTD, ResidualTD, Space, SparseLSTD

GAMMA, LENGTH = 0.8, 6
STATES = np.arange(LENGTH - 1.0)[:, None]
# A step from s earns s, and the step that reaches the last state ends the episode.
VALUES = [sum(GAMMA**t * (s + t) for t in range(LENGTH - 1 - s)) for s in range(LENGTH - 1)]


@dataclass(eq=False)
class Chain(torchkrl.Simulator):
    """One action, so the greedy policy is a fixed one."""

    observations = Space(("cell",), (-0.5,), (LENGTH - 1.5,))
    actions = Actions(("step",), (1.0,), (1.0,), choices=((1.0,),))
    horizon = 20

    def move(self, states, actions):
        return states.round() + actions

    def reward(self, states, actions, next_states):
        return next_states[..., 0] - 1

    def terminal(self, states):
        return states[..., 0] > LENGTH - 1.5


def train(learner, env, **settings):
    return torchkrl.train(learner, env, progress=False, device="cpu", **settings)


NARROW = {"gamma": GAMMA, "kernel": Gaussians([0.05, 0.1])}


@pytest.mark.parametrize(
    ("learner", "transitions"),
    [
        (KernelTD(**NARROW), 3000),
        (KernelTD(**NARROW, prune_every=20), 3000),
        (ResidualTD(**NARROW), 3000),
        (GridTD(gamma=GAMMA, kernel=Gaussians(0.03), points_per_axis=41, step_size=0.1), 8000),
        (SparseLSTD(**NARROW, lambda_ratio=1e-4, max_features=200), 1000),
        (KernelQ(**NARROW), 3000),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_fixed_policys_values_converge_to_the_known_ones(learner, transitions):
    policy = train(learner, Chain(), transitions=transitions, eval_episodes=0).policy()
    np.testing.assert_allclose(policy.value(STATES), VALUES, atol=0.2)


def test_sparse_lstd_evaluates_a_batch_on_its_own():
    learner = SparseLSTD(**NARROW, lambda_ratio=1e-8)
    value = learner.evaluate_policy(STATES, STATES[:, 0], STATES + 1, STATES[:, 0] == LENGTH - 2)
    np.testing.assert_allclose(value(STATES), VALUES, atol=1e-5)
    with pytest.raises(torchkrl.InputError, match=r"\[N, D\]"):
        learner.evaluate_policy(STATES, STATES, STATES)


def test_pruning_keeps_the_values_and_drops_features():
    plain, pruned = (
        train(KernelTD(prune_every=every), torchkrl.Pendulum(), episodes=30, eval_episodes=0)
        for every in (None, 30)
    )
    assert pruned.summary["features"][0] < 0.85 * plain.summary["features"][0]
    visited = pruned.learner.visited[0].numpy()
    before, after = plain.policy().value(visited), pruned.policy().value(visited)
    assert 0 < np.linalg.norm(after - before) < 0.015 * np.linalg.norm(before)


def test_a_random_subset_of_candidates_bounds_each_descent():
    learner = KernelTD(kernel=Gaussians([0.05, 0.1], projections=2), candidates=3)
    run = train(learner, torchkrl.Pendulum(2), episodes=4, eval_episodes=0, eval_every=1)
    counts = run.metrics.column("features")[:, 0]
    assert 0 < counts.diff(prepend=torch.zeros(1)).max() <= 3


def test_a_symmetric_sparse_model_swings_up_with_few_features():
    learner = SparseLSTD(kernel=Gaussians(0.12, symmetric=True))
    summary = train(learner, torchkrl.Pendulum(), episodes=25, seed=9).summary
    assert summary["score"][0] > 0.95
    assert summary["features"][0] <= 60
