"""A learned model as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from torchkrl.errors import InputError
from torchkrl.spaces import Actions

Reward = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]


class ModelEnv(gymnasium.Env):
    """`start` and `move` take a random generator, and return a state and its readings."""

    def __init__(
        self,
        start: Callable[[np.random.Generator, Any], tuple[Any, np.ndarray]],
        move: Callable[[np.random.Generator, Any, np.ndarray], tuple[Any, np.ndarray]],
        readings: int,
        actions: Actions,
        reward: Reward | None,
        steps: int,
    ) -> None:
        self._start, self._move, self._reward, self._steps = start, move, reward, steps
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (readings,), np.float64)
        self._choices = None if actions.choices is None else np.array(actions.choices, float)
        self._bounds = np.array([actions.low, actions.high], float)
        if self._choices is None:
            self.action_space = gymnasium.spaces.Box(*self._bounds, dtype=np.float64)
        else:
            self.action_space = gymnasium.spaces.Discrete(len(self._choices))
        self._state: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state, self._seen = self._start(self.np_random, (options or {}).get("readings"))
        self._age = 0
        return self._seen.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        taken = np.ravel(action if self._choices is None else self._choices[action]).astype(float)
        if taken.shape != self._bounds[0].shape or not np.isfinite(taken).all():
            raise InputError(f"An action is {len(self._bounds[0])} finite numbers, not {action!r}.")
        before, taken = self._seen, taken.clip(*self._bounds)
        self._state, self._seen = self._move(self.np_random, self._state, taken)
        self._age += 1
        rows = before[None], taken[None], self._seen[None]
        reward = 0.0 if self._reward is None else float(np.ravel(self._reward(*rows))[0])
        return self._seen.copy(), reward, False, self._age >= self._steps, {}
