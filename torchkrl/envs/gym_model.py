"""A learned model as a Gymnasium environment."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from torchkrl.errors import InputError
from torchkrl.labels import as_numbers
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
        disturbances: np.ndarray,
        observe_disturbances: bool,
    ) -> None:
        self._start, self._move, self._reward, self._steps = start, move, reward, steps
        self._disturbances, self._names = disturbances, actions.names
        self._appended = disturbances if observe_disturbances else disturbances[:0]
        shape = (readings + len(self._appended),)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)
        self._choices = None if actions.choices is None else np.array(actions.choices, float)
        self._bounds = np.array([actions.low, actions.high], float)
        if self._choices is None:
            self.action_space = gymnasium.spaces.Box(*self._bounds, dtype=np.float64)
        else:
            self.action_space = gymnasium.spaces.Discrete(len(self._choices))
        self._state: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._arrive(*self._start(self.np_random, (options or {}).get("readings")))
        self._age = 0
        return self._seen.copy(), self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        before, taken = self._seen, self._taken(action)
        self._arrive(*self._move(self.np_random, self._state, taken))
        self._age += 1
        rows = before[None], taken[None], self._seen[None]
        reward = 0.0 if self._reward is None else float(np.ravel(self._reward(*rows))[0])
        return self._seen.copy(), reward, False, self._age >= self._steps, self._info()

    def _arrive(self, state: Any, readings: np.ndarray) -> None:
        self._state, self._seen = state, np.concatenate([readings, self._appended])

    def _info(self) -> dict[str, np.ndarray]:
        return {"disturbances": self._disturbances.copy()} if len(self._disturbances) else {}

    def _taken(self, action: Any) -> np.ndarray:
        """The action's value. Among choices, one integer may also be an index."""
        try:
            values = as_numbers(action, self._names, "the action").ravel()
        except InputError:
            raise
        except (TypeError, ValueError):
            values = np.array([np.nan])
        whole = values.shape == self._bounds[0].shape and np.isfinite(values).all()
        if (choices := self._choices) is None:
            if not whole:
                raise InputError(f"An action is {len(self._names)} finite numbers, not {action!r}.")
            return values.clip(*self._bounds)
        # A policy may give its values as float32.
        equal = choices[np.isclose(choices, values, 1e-6, 0).all(1)] if whole else choices[:0]
        integer = values.size == 1 and np.isfinite(values[0])
        if integer and np.issubdtype(np.asarray(action).dtype, np.integer):
            index = int(values[0])
            if 0 <= index < len(choices) or (-len(choices) <= index < 0 and not len(equal)):
                if len(equal) and choices[index, 0] != index:
                    warnings.warn(
                        f"The action {index} is taken for an index, so {choices[index, 0]:g} is "
                        f"applied. To apply the value {index}, as a policy means it, give a float.",
                        RuntimeWarning,
                        stacklevel=3,
                    )
                return choices[index].copy()
        if not len(equal):
            raise InputError(
                f"An action is one of {choices.tolist()} or its integer index, not {action!r}."
            )
        return equal[0]
