"""One running Gymnasium environment, with everything that it returns checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchkrl.envs.base import IN_ENVIRONMENT, Task
from torchkrl.errors import EnvironmentFailure


class GymCopy:
    """One environment, with its observations and actions as flat float64 arrays."""

    def __init__(self, env: Any, task: Task) -> None:
        self.env, self.task = env, task

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False):  # The user's physics may need autograd.
                yield
        except EnvironmentFailure:
            raise
        except Exception as error:
            raise EnvironmentFailure(
                f"The environment's {method} failed with {type(error).__name__}: "
                f"{str(error).rstrip('.')}."
            ) from error
        except BaseException as stop:
            stop.add_note(IN_ENVIRONMENT)
            raise

    def _checked(self, observation: Any, method: str) -> np.ndarray:
        # A copy, because an environment may reuse its array.
        flat = self.task.observations.as_array(observation).ravel()
        if len(flat) != self.task.observations.size:
            raise EnvironmentFailure(
                f"The environment's {method} returned {len(flat)} numbers, and its observation "
                f"space has {self.task.observations.size}."
            )
        if not np.isfinite(flat).all():
            raise EnvironmentFailure(
                f"The environment's {method} returned NaN or infinity in the observation {flat}."
            )
        return flat

    def reset(self, seed: int) -> np.ndarray:
        with self._calling("reset"):
            observation, _ = self.env.reset(seed=seed)
            return self._checked(observation, "reset")

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        space = self.task.actions
        given = action.astype(space.dtype).reshape(space.array_shape)
        with self._calling("step"):
            observation, reward, terminated, truncated, _ = self.env.step(
                given.item() if space.choices and not given.ndim else given
            )
            reward = np.asarray(reward, dtype=np.float64).item()
            if not np.isfinite(reward):
                raise EnvironmentFailure(
                    "The environment's step returned NaN or infinity as reward."
                )
            return self._checked(observation, "step"), reward, bool(terminated), bool(truncated)
