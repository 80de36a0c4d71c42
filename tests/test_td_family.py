import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torchkrl
from torchkrl import Actions, Gaussians, GridTD, KernelQ, KernelTD, ResidualTD, Space, SparseLSTD
from torchkrl.kernels import Scaling
from torchkrl.learners.incremental_lstd import IncrementalLSTD, spaced

GAMMA, LENGTH = 0.8, 6
STATES = np.arange(LENGTH)[:, None] * math.tau / LENGTH - 3
# A ring of states: each step moves on by one, and earns 1 + cos of the new state.
VALUES = np.linalg.solve(
    np.eye(LENGTH) - GAMMA * np.eye(LENGTH, k=1) - GAMMA * np.eye(LENGTH, k=1 - LENGTH),
    1 + np.cos(np.roll(STATES[:, 0], -1)),
)


@dataclass(eq=False)
class Chain(torchkrl.Simulator):
    """One action, so the greedy policy is a fixed one."""

    observations = Space(("angle",), (-math.pi,), (math.pi,), angles=(0,))
    actions = Actions(("step",), (1.0,), (1.0,), choices=((1.0,),))
    horizon = 20

    def move(self, states, actions):
        return self.observations.clamped(states + actions * math.tau / LENGTH)

    def reward(self, states, actions, next_states):
        return 1 + next_states[..., 0].cos()


def train(learner, env, **settings):
    return torchkrl.train(learner, env, progress=False, device="cpu", **settings)


NARROW = {"gamma": GAMMA, "kernel": Gaussians([0.1, 0.2])}


@pytest.mark.parametrize(
    ("learner", "transitions"),
    [
        (KernelTD(**NARROW), 3000),
        (KernelTD(**NARROW, prune_every=20), 3000),
        (ResidualTD(**NARROW), 3000),
        (GridTD(gamma=GAMMA), 3000),
        (SparseLSTD(**NARROW, lambda_ratio=1e-4), 1000),
        (IncrementalLSTD(**NARROW, lambda_ratio=1e-4), 400),
        (KernelQ(**NARROW), 3000),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_fixed_policys_values_converge_to_the_known_ones(learner, transitions):
    policy = train(learner, Chain(), transitions=transitions, eval_episodes=0).policy()
    np.testing.assert_allclose(policy.value(STATES), VALUES, rtol=0.02)


def test_sparse_lstd_evaluates_a_batch_on_its_own():
    learner = SparseLSTD(**NARROW, lambda_ratio=1e-8)
    cells = np.arange(3.0)[:, None]
    value = learner.evaluate_policy(cells, [1, 2, 5], cells + 1, terminated=[False, False, True])
    np.testing.assert_allclose(value(cells), [1 + 0.8 * 6, 2 + 0.8 * 5, 5], atol=1e-5)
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


def test_kept_states_lie_apart_and_cover_a_slow_drift():
    scaling = Scaling.of(Space(("x",), (0.0,), (10.0,)), 1, "cpu")
    drift = torch.arange(0, 3, 0.3).double()[:, None]
    kept = spaced(drift[:1] + 3.5, drift, scaling, 0.1)
    assert kept[:, 0].tolist() == pytest.approx([3.5, 0, 1.2, 2.4])


def test_incremental_lstd_centres_its_kernels_on_its_own_states_and_forgets_the_oldest():
    run = train(IncrementalLSTD(batch=30), torchkrl.Pendulum(), episodes=4, write_log=True)
    visited = torchkrl.Transitions.join(run.source.journal).states[0].tolist()
    places = [visited.index(state) for state in run.learner.states[0].tolist()]
    assert places == sorted(places)
    assert places[0] > 0
    assert places[-1] >= 120
    assert all(centre in visited for centre in run.learner.values.centres[0].tolist())


def test_incremental_lstd_learns_to_swing_up():
    summary = train(
        IncrementalLSTD(kernel=Gaussians(0.12)), torchkrl.Pendulum(), episodes=60
    ).summary
    assert summary["score"][0] > 0.95
    assert summary["features"][0] <= 100


def test_the_kernels_norms_are_those_of_their_integrals():
    kernel, axis = Gaussians([0.05, 0.1], projections=2), torch.linspace(0, 1, 200).double()
    scaling = Scaling.of(Space("xy", (0.0, 0.0), (1.0, 1.0)), 1, "cpu")
    basis = kernel.bind(axis.new_full((1, 6, 2), 0.5), torch.arange(6)[None], scaling)
    norms = basis(torch.cartesian_prod(axis, axis)[None])[0].square().mean(0).sqrt()
    assert kernel.norms(2) == pytest.approx(norms.tolist(), rel=0.01)
