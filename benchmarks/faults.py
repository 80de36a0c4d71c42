"""Wrappers that give a Gymnasium environment the faults of a real rig."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np


class Hidden(gymnasium.ObservationWrapper):
    """Shows only these coordinates."""

    def __init__(self, env: gymnasium.Env, shown: Sequence[int]) -> None:
        super().__init__(env)
        space, self.shown = env.observation_space, list(shown)
        self.observation_space = gymnasium.spaces.Box(
            space.low[self.shown], space.high[self.shown], dtype=space.dtype
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.shown]


class Delayed(gymnasium.Wrapper):
    """An action takes effect `steps` later. Until then the first one holds."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env)
        self.queue: deque[Any] = deque(maxlen=steps + 1)

    def reset(self, **options: Any) -> tuple:
        self.queue.clear()
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple:
        self.queue.append(action)
        return self.env.step(self.queue[0])


class Noisy(gymnasium.ObservationWrapper):
    """Gaussian noise on the readings, and with chance `spikes` an error `size` times as large."""

    def __init__(
        self, env: gymnasium.Env, deviations: Sequence[float], spikes: float = 0, size: float = 1
    ) -> None:
        super().__init__(env)
        self.deviations, self.spikes, self.size = np.array(deviations), spikes, size

    def observation(self, observation: np.ndarray) -> np.ndarray:
        factor = np.where(self.np_random.random(len(observation)) < self.spikes, self.size, 1)
        return self.np_random.normal(observation, factor * self.deviations)


class Sentinel(gymnasium.ObservationWrapper):
    """Reading number `when` of this copy's life has -9999 at `index`."""

    def __init__(self, env: gymnasium.Env, index: int, when: int) -> None:
        super().__init__(env)
        self.index, self.left = index, when

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.left -= 1
        wrong = (np.arange(len(observation)) == self.index) & (self.left == 0)
        return np.where(wrong, -9999.0, observation)


class Stop(gymnasium.Wrapper):
    """The plant bounces where `state[0]`, or its `measure`, passes `limit`. `state[1]` is speed."""

    def __init__(
        self, env: gymnasium.Env, limit: float, bounce: float, measure: Any = float
    ) -> None:
        super().__init__(env)
        self.limit, self.bounce, self.measure = limit, bounce, measure

    def step(self, action: Any) -> tuple:
        plant = self.unwrapped
        before = self.measure(plant.state[0]) - self.limit
        observation, *others = self.env.step(action)
        if before * (self.measure(plant.state[0]) - self.limit) < 0:
            plant.state = np.array([self.last, -self.bounce * plant.state[1]])
        self.last = plant.state[0]
        return observation, *others

    def reset(self, **options: Any) -> tuple:
        result = self.env.reset(**options)
        self.last = self.unwrapped.state[0]
        return result
