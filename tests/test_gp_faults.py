"""Faulty data, on which a GP learner must be right or say that it may not be."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from cases import SMALL_GP
from rigs import Slider
from test_log_learning import LEARNER, slider_log

import torchkrl
from benchmarks.faults import Delayed, Hidden, Noisy, Sentinel, Stop
from torchkrl import GPOnline, GPPolicyIteration, Log

QUICK = GPPolicyIteration(**SMALL_GP)
COARSE = GPPolicyIteration(planning_actions=9, acting_actions=9)


def train(learner, env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": 0}
    return torchkrl.train(learner, env, **quiet | settings)


def pendulum(wrapper=None, *settings):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=50)
    return wrapper(env, *settings) if wrapper else env


def says(run, words):
    return any(words in warning for warning in run.summary["warnings"])


def heater_log(path, lag=0.0, offset=0.0):
    """Two coupled heaters. With a `lag`, the heat passes through a state that is not logged."""
    rng, rows = np.random.default_rng(2), []
    warmth, flow = np.zeros(2), np.zeros(2)
    for row in range(300):
        if row % 12 == 0:
            power = rng.uniform(0, 100, 2)
        rows.append([*(offset + 21 + warmth + rng.normal(0, 0.02, 2)), *power])
        flow = lag * flow + (1 - lag) * power
        warmth = [[0.955, 0.012], [0.012, 0.955]] @ warmth + [0.028, 0.016] * flow
    pd.DataFrame(rows, columns=["T1", "T2", "Q1", "Q2"]).to_csv(path)
    return {"path": path, "state": ["T1", "T2"], "action": ["Q1", "Q2"], "tolerance": [1, 1]}


def test_a_gymnasium_run_gets_a_model_report_and_a_sound_one_no_warning():
    summary = train(GPOnline(), "Pendulum-v1", transitions=100).summary
    assert summary["model_rmse"]["obs2"] < 0.2 * summary["baseline_rmse"]["obs2"]
    assert summary["warnings"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((Hidden, [0, 1]), "hide part of the state"),
        ((Delayed, 3), "the action of 3 steps before"),
        ((Noisy, [0.1, 0.1, 0.8]), "'obs2' have noise of about 0."),
        ((Sentinel, 2, 30), "2 transitions are left out"),
        ((Stop, 0.3, 0.8, np.sin), "contacts"),
    ],
)
def test_the_likely_cause_is_named(fault, words):
    assert says(train(QUICK, lambda: pendulum(*fault), transitions=150), words)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [(Noisy, [0.1, 0.1, 0.4]), (Sentinel, 0, 40)])
def test_noise_or_an_outlier_does_not_stop_the_swing_up(fault):
    def make():
        return fault[0](gymnasium.make("Pendulum-v1"), *fault[1:])

    run = train(GPOnline(update_steps=50), make, transitions=150, seed=2)
    assert run.evaluate(10)["eval_return"] > -200


def test_a_disturbance_with_no_pattern_is_flagged():
    class Buffeted(Slider):
        def step(self, action):
            self.x += self.np_random.normal(0, 0.2)
            return super().step(action)

    assert says(train(QUICK, Buffeted, transitions=200), "of a typical step in 'obs0'")


@pytest.mark.slow
def test_a_reward_that_no_state_changes_is_flagged():
    def paid(reward):
        return lambda: gymnasium.wrappers.TransformReward(Slider(), reward)

    assert says(train(QUICK, paid(lambda _: -1.0)), "nothing to aim for")
    assert not says(train(QUICK, paid(lambda reward: reward)), "nothing to aim for")


def test_a_goal_outside_the_data_is_named(tmp_path):
    run = train(QUICK, Log(**slider_log(tmp_path / "log.csv"), goal=40, tolerance=0.5))
    assert says(run, "The goal is outside the data: 'x' should reach 40")
    assert not says(run, "learner.iterations")


@pytest.mark.slow
def test_a_goal_that_cannot_be_held_is_flagged(tmp_path):
    limits = {"action_low": [0, 0], "action_high": [20, 100]}
    run = train(QUICK, Log(**heater_log(tmp_path / "log.csv"), goal=[55, 40], **limits))
    assert says(run, "settles off its goal: 'T1'")


@pytest.mark.slow
def test_planning_converges_on_two_slow_heaters(tmp_path):
    log = Log(**heater_log(tmp_path / "log.csv"), goal=[45, 35])
    run = train(COARSE, log)
    assert run.summary["warnings"] == []


@pytest.mark.slow
def test_far_outside_the_log_the_heat_goes_the_right_way(tmp_path):
    log = Log(**heater_log(tmp_path / "log.csv", lag=0.8), goal=[45, 35])
    policy = train(COARSE, log).policy()
    hot, cold = policy.predict([[90, 90], [0, 0]])[0]
    assert hot.max() < 10
    assert cold.min() > 90


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e9, 1e12, -1e13])
def test_a_huge_offset_changes_no_action(offset, tmp_path):
    settings = slider_log(tmp_path / "log.csv", start=(offset - 2, offset + 2))
    policy = train(LEARNER, Log(**settings, goal=offset, tolerance=0.5)).policy()
    actions = policy.predict(offset + np.array([[-1.5], [0.2], [1.5]]))[0]
    np.testing.assert_allclose(actions[:, 0], [1, -0.4, -1], atol=0.15)


def test_a_step_that_leaves_the_space_is_no_error_of_the_model():
    run = train(QUICK, torchkrl.ParkOnHill(), transitions=50)
    assert run.env.held_out(run.device).test.terminated.any()
    assert run.summary["model_rmse"]["x"] < 0.02  # The errors that Rasmussen and Kuss report.
    assert run.summary["model_rmse"]["speed"] < 0.2


@pytest.mark.slow
def test_the_held_out_rows_do_not_reach_the_model_that_they_test(tmp_path):
    """Its intervals at the held-out states stay the same when those rows' outcomes change."""
    settings, deviations = slider_log(tmp_path / "log.csv", rows=400), []
    frame = pd.read_csv(tmp_path / "log.csv")
    frame["x"] += 0.3 * np.sin(3 * frame["x"])
    for scale in (0, 0.5):
        frame.loc[43:59:4, "x"] += scale  # The last rows of episodes in the third block of twenty.
        frame.to_csv(tmp_path / "log.csv")
        deviations.append(train(QUICK, Log(**settings, reward="reward")).learner.errors.deviations)
    torch.testing.assert_close(*deviations, rtol=1e-9, atol=0)


def test_a_start_log_gets_the_fit_for_logs(tmp_path):
    """Only that fit lets the rows past `model_points` shape the mean."""
    settings = slider_log(tmp_path / "log.csv", rows=4000)
    frame = pd.read_csv(tmp_path / "log.csv")
    frame["x"] += np.random.default_rng(0).normal(0, 0.2, 1000).repeat(4) * (frame.index % 4 == 3)
    frame.to_csv(tmp_path / "log.csv")
    learner = GPOnline(**SMALL_GP, model_points=10)
    run = train(learner, Slider, transitions=2, start_log=settings)
    point = torch.tensor([[0.5], [-1.0]], dtype=torch.float64)
    moved = run.learner.chart(0).move(point, -point)
    torch.testing.assert_close(moved, point / 2, atol=0.01, rtol=0)


def test_a_grid_is_allowed_where_a_cosine_and_a_sine_make_one_angle(hurry):
    hurry()
    assert train(GPOnline(support_points=3600), "Pendulum-v1", transitions=25).updates == 1
