"""A policy in the user's own loop, and controllers that have a state."""

import gpytorch
import gymnasium
import numpy as np
import pytest
import torch
from cases import SMALL_GP
from rigs import Slider
from stable_baselines3.common.evaluation import evaluate_policy

import torchkrl
from torchkrl import Controller, Gym, InputError, Pendulum, Policy, PolicyStatus
from torchkrl.envs.adapt import adapted

CPU = torch.device("cpu")


class Counter(Controller):
    """Pushes for the first two steps of an episode."""

    def initial_state(self, observations):
        return torch.zeros_like(observations[..., :1])

    def advance(self, observations, state):
        return (state < 2).double(), state + 1

    def forward(self, observations):
        return self.advance(observations, self.initial_state(observations))[0]

    def value(self, observations):
        return observations[..., 0]


def by_hand(seed):
    env = Slider()
    env.reset(seed=seed)
    return sum(env.step(np.float32([step < 2]))[1] for step in range(10))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    learner = torchkrl.GPPolicyIteration(**SMALL_GP, gamma=0.8)
    quiet = {"progress": False, "figures": False, "eval_episodes": 0}
    return torchkrl.train(learner, Slider, out=tmp_path_factory.mktemp("run"), **quiet).folder


def test_step_keeps_the_state_until_reset():
    policy = Policy(Counter(), Gym(source=Slider).task(), CPU)
    for _ in range(2):
        assert [policy.step([0.0]).item() for _ in range(4)] == [1, 1, 0, 0]
        policy.reset()


def test_predict_restarts_the_state_of_each_episode_that_starts():
    policy, state = Policy(Counter(), Gym(source=Slider).task(), CPU), None
    for starting in ([True, True], [False, False], [False, True]):
        actions, state = policy.predict(np.zeros((2, 1)), state, np.array(starting))
    assert actions[:, 0].tolist() == [0, 1]
    _, lengths = evaluate_policy(policy, Slider(), 3, return_episode_rewards=True, warn=False)
    assert lengths == [10] * 3


def test_evaluation_gives_each_episode_its_own_state():
    env = Gym(source=Slider, eval_copies=2)
    expected = pytest.approx(np.mean([by_hand(seed) for seed in range(5)]))
    for act in (Counter(), adapted(Counter(), env.task(), env.task())):
        assert env.evaluate(act, 1, 5, CPU)["eval_return"].item() == expected
    env, states = Pendulum(), Pendulum().evaluation_starts(1500, CPU)
    for step in range(env.horizon):
        states = env.move(states, torch.tensor([float(step < 2)]))
    torch.testing.assert_close(env.rollout(Counter(), 1, 1500, CPU).states[-1, 0], states)


def test_a_lost_reading_is_bridged_by_the_model_and_then_the_action_holds(folder):
    policy, whole, x = torchkrl.load(folder), torchkrl.load(folder), 1.8
    x += 0.5 * policy.step([x]).item()
    for _ in range(3):
        action = policy.step([np.nan]).item()
        assert policy.status == PolicyStatus.BRIDGED
        assert action == pytest.approx(whole.step([x]).item(), abs=0.02)
        x += 0.5 * action
    assert (policy.step([np.inf]).item(), policy.status) == (action, PolicyStatus.NO_READING)
    policy.step([0.0])
    assert policy.status == 0
    policy.reset()
    assert (policy.step([np.nan]).item(), policy.status) == (0, PolicyStatus.NO_READING)


def test_the_bridge_follows_what_was_applied(folder):
    policy = torchkrl.load(folder)
    policy.step([0.0])
    assert policy.step([np.nan], applied=[0.6]).item() == pytest.approx(-0.6, abs=0.1)
    with pytest.raises(InputError, match="applied must be finite numbers for"):
        policy.step([0.0], applied=[1, 2])
    with pytest.raises(InputError, match="one observation"):
        policy.step([[0.0], [1.0]])


def test_a_reading_far_from_the_data_sets_the_status(folder):
    policy = torchkrl.load(folder)
    assert (policy.step([1e6]).item(), policy.status) == (-1, PolicyStatus.OUTSIDE_DATA)


def test_the_model_is_an_exact_gp_that_predicts_what_the_fast_path_does(tmp_path):
    learner = torchkrl.GPPolicyIteration(**SMALL_GP)
    torchkrl.train(learner, "Pendulum-v1", out=tmp_path, figures=False, eval_episodes=0)
    model, env = torchkrl.load_model(tmp_path), gymnasium.make("Pendulum-v1")
    seen = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    inputs, exact = model.inputs(seen, np.linspace(-2, 2, 20)), model.gpytorch()
    assert isinstance(exact, gpytorch.models.ExactGP)
    assert model.states == ["obs2", "angle(obs0, obs1)"]
    mean, variance = model.dynamics.gp.predict(inputs)
    with torch.no_grad(), gpytorch.settings.min_variance(double_value=0):
        torch.testing.assert_close(exact(inputs).mean.T, mean, atol=1e-7, rtol=0)
        torch.testing.assert_close(exact(inputs).variance.T, variance, atol=1e-12, rtol=1e-3)
