"""Machines on which no default of `gp_mpc` was tuned, each with a physical test of success."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from torchkrl import Actions, Simulator, Space
from torchkrl.envs.rewards import StateReward
from torchkrl.spaces import embed_angles, wrap_axes

SUBSTEPS = 4


def box(names: str, angles: tuple[int, ...] = ()) -> Space:
    high = [np.pi if dim in angles else np.inf for dim in range(len(names.split()))]
    return Space(names.split(), [-end for end in high], high, angles)


def smooth_norm(*parts: Tensor) -> Tensor:
    return (sum(part.square() for part in parts) + 1e-3).sqrt()


@dataclass(eq=False)
class Machine(Simulator, StateReward):
    """Positions, then speeds. An episode starts within `jitter` of `start`."""

    horizon = 100
    seconds = 0.05
    start = jitter = (0.0,)

    def accelerations(self, q: tuple[Tensor, ...], v: tuple[Tensor, ...], u: tuple) -> list[Tensor]:
        raise NotImplementedError

    def passes(self, last: Tensor) -> Tensor:
        """From the states of an episode's last ten steps."""
        raise NotImplementedError

    def move(self, states: Tensor, actions: Tensor) -> Tensor:
        q, v = states.chunk(2, -1)
        for _ in range(SUBSTEPS):
            rates = self.accelerations(q.unbind(-1), v.unbind(-1), actions.unbind(-1))
            v = v + self.seconds / SUBSTEPS * torch.stack(rates, -1)
            q = q + self.seconds / SUBSTEPS * v
        return wrap_axes(torch.cat([q, v], -1), self.observations.angles)

    def starts(self, seeds: range) -> Tensor:
        size = self.observations.size
        draws = np.array([np.random.default_rng(seed).uniform(-1, 1, size) for seed in seeds])
        return wrap_axes(torch.tensor(self.start + draws * self.jitter), self.observations.angles)


class Crane(Machine):
    """Carry a load on a rope of 1 m over 2 m, and leave it hanging still."""

    observations, actions = box("x swing speed swing_rate"), Actions(["drive"], [-3], [3])
    start, jitter = (-2.0, 0, 0, 0), (0.3, 0.1, 0.1, 0.1)

    def accelerations(self, q: tuple, v: tuple, u: tuple) -> list[Tensor]:
        trolley = u[0] - 0.5 * v[0]
        return [trolley, -9.81 * q[1].sin() - trolley * q[1].cos() - 0.05 * v[1]]

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return 1 / (1 + smooth_norm(mean[..., 0] + mean[..., 1].sin(), 2 * mean[..., 1]))

    def passes(self, last: Tensor) -> Tensor:
        return ((last[..., 0].abs() < 0.1) & (last[..., 1].abs() < 0.05)).all(0)


class Furuta(Machine):
    """Swing a rotary pendulum up by turning its arm, and balance it."""

    observations, actions = (
        box("arm tilt arm_rate tilt_rate", (1,)),
        Actions(["drive"], [-12], [12]),
    )
    start, jitter, seconds = (0.0, np.pi, 0, 0), (0.2, 0.2, 0.1, 0.1), 0.04
    horizon = 150

    def accelerations(self, q: tuple, v: tuple, u: tuple) -> list[Tensor]:
        arm, sin, cos = u[0] - v[0], q[1].sin(), q[1].cos()
        return [arm, 20 * sin + v[0].square() * sin * cos - 0.9 * arm * cos - 0.05 * v[1]]

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return (mean[..., 1].cos() - 1).exp() - 0.03 * smooth_norm(mean[..., 0])

    def passes(self, last: Tensor) -> Tensor:
        return (last[..., 1].abs() < 0.15).all(0)


class Drone(Machine):
    """Fly a planar two-rotor craft 2 m across and 1 m up, and hover there."""

    observations = box("x z roll x_rate z_rate roll_rate", (2,))
    actions = Actions(["left", "right"], [0, 0], [9, 9])
    start, jitter = (-2.0, -1, 0, 0, 0, 0), (0.3, 0.3, 0.1, 0.1, 0.1, 0.1)

    def accelerations(self, q: tuple, v: tuple, u: tuple) -> list[Tensor]:
        thrust = u[0] + u[1]
        across, up = -thrust * q[2].sin() - 0.6 * v[0], thrust * q[2].cos() - 9.81 - 0.6 * v[1]
        return [across, up, 3 * (u[1] - u[0]) - 2 * v[2]]

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return 0.3 * mean[..., 2].cos() - smooth_norm(mean[..., 0], mean[..., 1]).log1p()

    def passes(self, last: Tensor) -> Tensor:
        return (last[..., :2].norm(dim=-1) < 0.25).all(0)


class Chain(Machine):
    """Push the first of five masses on stiffening springs, to hold the last at 0.5 m."""

    observations = box("q1 q2 q3 q4 q5 v1 v2 v3 v4 v5")
    actions = Actions(["force"], [-15], [15])
    start, jitter, seconds = (0.0,) * 10, (0.15,) * 10, 0.08

    def accelerations(self, q: tuple, v: tuple, u: tuple) -> list[Tensor]:
        stretches = [b - a for a, b in zip((0, *q), q, strict=False)]
        pulls = [12 * stretch + 15 * stretch**3 for stretch in stretches] + [0]
        return [pulls[i + 1] - pulls[i] - 0.1 * v[i] + u[0] * (i == 0) for i in range(5)]

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return (-2 * smooth_norm(mean[..., 4] - 0.5)).exp()

    def passes(self, last: Tensor) -> Tensor:
        return ((last[..., 4] - 0.5).abs() < 0.08).all(0)


class BlackBox(gymnasium.Env):
    """A machine as a learner meets it: unbounded readings, with each angle as cosine and sine."""

    def __init__(self, machine: Machine) -> None:
        self.machine, actions = machine, machine.actions
        size = machine.observations.size + len(machine.observations.angles)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), float)
        self.action_space = gymnasium.spaces.Box(
            *np.array([actions.low, actions.high], float), dtype=float
        )

    def readings(self, states: Tensor) -> Tensor:
        return embed_angles(states, self.machine.observations.angles)

    def reset(self, *, seed: Any = None, options: None = None) -> tuple:
        self.state, self.age = self.machine.starts(range(seed, seed + 1))[0], 0
        return self.readings(self.state).numpy(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.state, self.age = self.machine.move(self.state, torch.tensor(action)), self.age + 1
        reward, over = float(self.machine(self.state)), self.age >= self.machine.horizon
        return self.readings(self.state).numpy(), reward, False, over, {}
