"""Small Gymnasium environments with the habits of users' own."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Slider(gymnasium.Env):
    """Bring x to 0. It reuses its observation array, and `fault` strikes at step `fails_at`."""

    def __init__(self, actions=None, observations=None, fault=None, fails_at=0, seeded=True):
        self.observation_space = observations or spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = actions or spaces.Box(-1, 1, (1,))
        self.fault, self.fails_at, self.seeded = fault, fails_at, seeded
        self.x, self.steps = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.x[0] = (self.np_random if self.seeded else np.random.default_rng()).uniform(-2, 2)
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps, self.age = self.steps + 1, self.age + 1
        if self.steps == self.fails_at:
            if self.fault == "raises":
                raise TimeoutError("the motor does not answer")
            return self.x * (np.nan if self.fault == "nan" else 1), np.inf, False, False, {}
        self.x += 0.5 * np.ravel(action)[0]
        return self.x, -float(self.x[0] ** 2), False, self.age >= 10, {}


class SliderWithHole(Slider):
    """An episode ends in the middle, which no side of a box describes."""

    def step(self, action):
        x, reward, _, truncated, info = super().step(action)
        return x, reward, bool(abs(x[0]) < 0.3), truncated, info


gymnasium.register("Slider-v0", Slider)
gymnasium.register("SliderWithHole-v0", SliderWithHole)
