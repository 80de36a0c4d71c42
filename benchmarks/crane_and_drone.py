"""Two fixed machines for what the bed does not measure: a declared limit, and speed."""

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
