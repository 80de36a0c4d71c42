import pytest
import torch

import torchkrl
from torchkrl import Gaussians, KernelTD, Pendulum, Transitions
from torchkrl.learners.returns import discounted_sums, temporal_differences

MULTI = Gaussians([0.08, 0.11, 0.15])


@pytest.mark.parametrize("steps", [1, 2, 7, 40])
def test_discounted_sums_equal_the_recursion(steps):
    terms, decay = torch.rand(2, 3, steps, generator=torch.Generator().manual_seed(steps)).double()
    expected = terms.clone()
    for t in reversed(range(steps - 1)):
        expected[:, t] += decay[:, t] * expected[:, t + 1]
    torch.testing.assert_close(discounted_sums(terms, decay), expected)


def test_a_time_limit_bootstraps_and_termination_does_not():
    states, ones = torch.zeros(1, 5, 1), torch.ones(1, 5)
    flags = torch.tensor([[[0, 1, 0, 0, 0]], [[0, 0, 1, 0, 0]], [[1, 1, 1, 1, 0]]]).bool()
    steps = Transitions(states, states, ones, states, *flags)
    assert temporal_differences(steps, 2 * ones, 10 * ones, 0.5).tolist() == [[4, -1, 4, 4, 0]]
    assert steps.continues.tolist() == [[True, False, False, False, False]]


def test_it_learns_to_swing_up():
    run = torchkrl.train(KernelTD(kernel=MULTI), Pendulum(), episodes=50, replicas=6, seed=7)
    assert torch.tensor(run.summary["score"]).mean() > 0.9


@pytest.mark.slow
def test_the_protocol_of_100_replicas():
    run = torchkrl.train(KernelTD(kernel=MULTI), Pendulum(), replicas=100, seed=1, eval_every=50)
    scores = run.metrics.column("score")
    (after_50,) = scores[run.metrics.column("episodes")[:, 0] == 50]
    assert after_50.mean() >= 0.92
    assert scores[-1].mean() >= 0.945
    assert scores[-1].min() >= 0.85
    assert run.metrics.column("features")[-1].mean() <= 200


@pytest.mark.slow
def test_incremental_lstd_outscores_the_tuned_grid_early_and_late():
    best, grid = (
        torchkrl.train(learner, Pendulum(), replicas=30, seed=77, eval_every=50).metrics
        for learner in (torchkrl.IncrementalLSTD(kernel=Gaussians(0.12)), torchkrl.GridTD())
    )
    late = best.column("episodes")[:, 0] >= 50
    assert (best.column("score") - grid.column("score"))[late].mean(1).min() > 0
    assert best.column("features").max() <= 100
