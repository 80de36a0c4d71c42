"""The value GP and its planner, against Monte Carlo, iteration and the dense matrices."""

import math

import numpy as np
import pytest
import torch
from returns_of_a_model import model_returns
from rigs import Slider

import torchkrl
from torchkrl import GPOnline, GPPolicyIteration, Gym, InputError, ParkOnHill, Space
from torchkrl.envs.hill import GOAL, START
from torchkrl.envs.rewards import CosineReward, GaussianReward, QuadraticReward
from torchkrl.planners.search import ActionSearch
from torchkrl.planners.value.bellman import Bellman, DivergedError
from torchkrl.planners.value.interpolation import GridStep, PaperStep, interpolators
from torchkrl.planners.value.refit import PAPER_NOISE, negative_log_likelihood
from torchkrl.planners.value.support import Support, contract, dense
from torchkrl.spaces import Actions

CPU = torch.device("cpu")
BOX = Space(("x", "angle"), (-1.0, -math.pi), (1.0, math.pi), angles=(1,))
GRID = Support.grid(BOX, 9, CPU)
SCATTERED = Support(BOX, [GRID.points], GRID.spacing)


def gaussians(count, draws=1):
    """Means, variances, and draws from each."""
    generator = torch.Generator().manual_seed(count)
    mean, variance = torch.rand(2, count, 2, generator=generator, dtype=torch.float64)
    mean, variance = BOX.spread(mean), variance * torch.tensor([0.05, 0.3])
    normal = torch.randn(draws, count, 2, generator=generator, dtype=torch.float64)
    return mean, variance, mean + variance.sqrt() * normal


def train(learner, env, **settings):
    return torchkrl.train(learner, env, **{"progress": False, "device": "cpu"} | settings)


def test_the_expected_kernel_agrees_with_monte_carlo():
    mean, variance, draws = gaussians(4, 10_000)
    lengths, offsets = GRID.lengths(1.0), draws[:, :, None] - GRID.points
    images = [offsets + torch.tensor([0, math.tau * turn]) for turn in (-1, 0, 1)]
    sampled = sum(((image / lengths).square().sum(-1) / -2).exp().mean(0) for image in images)
    exact = dense(GRID.expected_kernel(mean, variance, lengths))
    torch.testing.assert_close(exact, sampled, atol=0.012, rtol=0)


def test_expected_rewards_agree_with_monte_carlo():
    mean, variance, draws = gaussians(6, 200_000)
    squares = ((draws - torch.tensor([0.2, 1.0])) / torch.tensor([0.5, 2.0])).square().sum(-1)
    for reward, sampled in [
        (GaussianReward((0.2, 1.0), (0.5, 2.0)), (squares / -2).exp()),
        (QuadraticReward((0.2, 1.0), (0.5, 2.0)), -squares),
        (CosineReward(1), draws[..., 1].cos()),
    ]:
        expected = reward.expected(mean, variance)
        torch.testing.assert_close(expected, sampled.mean(0), atol=0.004, rtol=0.004)


def test_the_separable_path_agrees_with_the_dense_one():
    (mean, variance, _), values = gaussians(30), GRID.points.sum(1).sin()
    answers = []
    for support in (GRID, SCATTERED):
        step, grams = GridStep(support, GRID.lengths(1.0), 1e-4), support.grams(GRID.lengths(1.0))
        expected = contract(step.weights(mean, variance), step.coefficients(values))
        answers.append((expected, negative_log_likelihood(grams, torch.tensor(2.0), values)))
    torch.testing.assert_close(*answers)
    covariance = 2 * grams[0] + PAPER_NOISE * torch.eye(len(values), dtype=torch.float64)
    normal = torch.distributions.MultivariateNormal(0 * values, covariance)
    torch.testing.assert_close(answers[0][1], -normal.log_prob(values))


@pytest.mark.parametrize("step", ["paper", "stabilised", "safe"])
def test_the_direct_solve_agrees_with_iterated_evaluation(step):
    (interpolator,), (_, variance, _) = interpolators(GRID, step), gaussians(len(GRID))
    weights = interpolator.weights(0.8 * GRID.points + 0.1, variance)
    rewards, values = GRID.points.sum(1).cos(), torch.zeros(len(GRID), dtype=torch.float64)
    for _ in range(200):
        values = rewards + 0.8 * contract(weights, interpolator.coefficients(values))
    torch.testing.assert_close(interpolator.solve(weights, 0 * rewards + 0.8, rewards), values)


def test_the_action_search_finds_the_higher_of_two_peaks_within_bounds():
    peaks = torch.tensor([[0.337, -0.61], [1.4, 0.2]], dtype=torch.float64)

    def values_of(tried):
        decoy = ((tried + 0.9).square().sum(-1) * -30).exp()
        return 0.3 * decoy + 1 / (1 + 5 * (tried - peaks[:, None]).square().sum(-1))

    search = ActionSearch.over(Actions(("a", "b"), (-1, -1), (1, 1)), 81, 3, CPU)
    torch.testing.assert_close(search(values_of, 2)[0], peaks.clamp(-1, 1), atol=5e-3, rtol=0)


def test_the_papers_step_diverges_on_the_pendulum_and_a_safer_one_takes_over():
    learner = GPPolicyIteration(value_step="paper", support_points=441, planning_actions=9)
    run = train(learner, Gym("Pendulum-v1"), transitions=150, eval_episodes=0)
    assert "diverged with the paper" in run.summary["warnings"][0]
    assert not isinstance(run.learner.agents[0].planner.solution.value.interpolator, PaperStep)
    assert abs(run.policy().value([[1, 0, 0], [-1, 0, 0]])).max() < 17 / (1 - 0.99)


def test_a_plan_that_diverges_under_every_step_is_never_handed_back(monkeypatch):
    def diverge(*_):
        raise DivergedError

    monkeypatch.setattr(Bellman, "iterate", diverge)
    with pytest.raises(torchkrl.TorchKRLError, match="diverged under every value step"):
        train(GPPolicyIteration(), ParkOnHill())


@pytest.mark.parametrize(
    "settings", [{}, {"value_step": "paper"}, {"value_step": "safe"}, {"support": "scattered"}]
)
def test_the_car_parks(settings):
    summary = train(GPPolicyIteration(**settings), ParkOnHill(), transitions=120, seed=5).summary
    assert summary["parked"] == [1]
    assert 0.9 < summary["eval_return"][0] <= 1.64


@pytest.mark.slow
def test_the_returns_moments_agree_with_rollouts_of_the_model():
    learner = GPPolicyIteration(acting_actions=15)
    run = train(learner, ParkOnHill(noise=0.02), transitions=80, eval_episodes=0, seed=2)
    for start in (START, GOAL):
        mean, variance = run.policy().return_moments(start)
        returns = model_returns(run.learner.agents[0].planner, start, 1000)
        assert mean == pytest.approx(returns.mean().item(), rel=0.1)
        assert np.sqrt(variance) == pytest.approx(returns.std().item(), rel=0.25)
    assert (run.learner.agents[0].planner.moments.variances >= 0).all()


@pytest.mark.parametrize(
    ("settings", "env", "transitions", "message"),
    [
        ({"support_points": 10**6}, ParkOnHill(), 50, "support_points .* to 5000"),
        ({"model_points": 10**5}, ParkOnHill(), 50, "model_points .* to 3000"),
        ({}, ParkOnHill(), 10**7, "up to 10,000.*Lower train.transitions"),
        ({"support": "scattered", "support_points": 4000}, ParkOnHill(), 50, "limit is 1561"),
        ({"support": "grid"}, torchkrl.Pendulum(8), 50, "learner.support=scattered"),
    ],
)
def test_what_would_not_fit_in_memory_is_refused(settings, env, transitions, message):
    with pytest.raises(InputError, match=message):
        train(GPPolicyIteration(**settings), env, transitions=transitions)


def test_gp_online_swings_up_from_150_transitions():
    run = train(GPOnline(), Gym("Pendulum-v1"), transitions=150, eval_episodes=0, seed=1)
    assert run.evaluate(10)["eval_return"] > -160


@pytest.mark.slow
def test_a_learned_reward_is_smoothed_like_a_known_one():
    """Averaging -x^2 over a variance lowers it by that variance."""
    learner = GPPolicyIteration(support_points=9, planning_actions=3, acting_actions=3)
    (agent,) = train(learner, Slider, eval_episodes=0).learner.agents
    point = torch.zeros(1, 1, dtype=torch.float64)
    variance = (0.3 * agent.planner.support.spacing) ** 2
    torch.testing.assert_close(
        agent.planner.shaped(point, point).reward, -variance, rtol=0.2, atol=0
    )
