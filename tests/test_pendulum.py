import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchkrl
from torchkrl import Pendulum
from torchkrl.streams import Streams

CPU = torch.device("cpu")


def test_a_step_agrees_with_an_adaptive_integrator():
    rng = np.random.default_rng(0)
    states, torques = rng.uniform(-1, 1, (30, 2)) * [np.pi, 10], rng.choice([-5.0, 0, 5], (30, 1))
    moved, rewards, _ = Pendulum().step(torch.tensor(states), torch.tensor(torques))
    for state, (torque,), end, reward in zip(states, torques, moved, rewards, strict=True):

        def slope(_, s, torque=torque):
            return [s[1], 9.81 * np.sin(s[0]) - 0.01 * s[1] + torque]

        angle, speed = solve_ivp(slope, (0, 0.1), state, rtol=1e-10, atol=1e-10).y[:, -1]
        expected = [np.angle(np.exp(1j * angle)), np.clip(speed, -10, 10)]
        np.testing.assert_allclose(end, expected, atol=1e-4)
        assert reward == pytest.approx(np.cos(angle), abs=1e-4)


def test_the_standard_starts():
    rng = np.random.default_rng(12345)
    expected = np.stack([rng.uniform(-np.pi, np.pi, 100), 10 * rng.uniform(-1, 1, 100)], 1)
    np.testing.assert_allclose(Pendulum().evaluation_starts(100, CPU), expected, atol=1e-13)
    np.testing.assert_allclose(Pendulum().evaluation_starts(7, CPU), expected[:7], atol=1e-13)


def test_random_torques_score_zero():
    streams, clock = Streams.seeded(0, 10), iter(range(10**6))

    def act(states):
        return Pendulum.actions.spread(streams.uniform("u", next(clock), states.shape[1], 1))

    assert Pendulum().evaluate(act, 10, 100, CPU)["score"].mean() == pytest.approx(0, abs=0.02)


def test_from_rest_starts_every_episode_at_speed_zero_and_has_no_score():
    env = torchkrl.Pendulum(from_rest=True)
    run = torchkrl.train(torchkrl.KernelTD(), env, episodes=3, write_log=True, progress=False)
    trained = torchkrl.Transitions.join(run.source.journal).states[0, ::40]
    for starts in (trained, env.evaluation_starts(100, "cpu")):
        assert starts[:, 0].all()
        assert not starts[:, 1].any()
    assert run.summary["score"] == [None]
