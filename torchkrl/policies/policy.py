"""One replica's controller behind the `predict` of Stable-Baselines3."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.errors import InputError
from torchkrl.policies.controller import Controller

# Observations handled at once, which bounds the memory of a large batch.
CHUNK = 512


class Policy:
    """Takes one observation or a batch, as NumPy arrays in the environment's units and shapes."""

    def __init__(self, controller: Controller, task: Task, device: torch.device) -> None:
        self.controller, self.task, self.device = controller, task, device

    def predict(
        self,
        observation: ArrayLike,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, Any]:
        """The actions, and `state` unchanged. The policy has no memory and is always greedy."""
        space = self.task.actions
        actions = self._apply(self.controller, observation, space.array_shape)
        return actions.astype(space.dtype), state

    def value(self, observation: ArrayLike) -> np.ndarray:
        """The learner's own estimate of the discounted return."""
        return self._apply(self.controller.value, observation, ())

    def return_moments(self, observation: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of the discounted return, as a GP learner's model predicts them.

        The first call solves for both on a fine grid, which takes some seconds.
        """
        moments = self._apply(self.controller.return_moments, observation, (2,))
        return moments[..., 0], moments[..., 1]

    @torch.no_grad()
    def _apply(
        self, function: Callable[[Tensor], Tensor], observation: ArrayLike, item: tuple[int, ...]
    ) -> np.ndarray:
        space = self.task.observations
        array = np.array(observation, dtype=np.float64)
        split = array.ndim - len(space.array_shape)
        if split < 0 or array.shape[split:] != space.array_shape:
            raise InputError(
                f"An observation has shape {space.array_shape} ({', '.join(space.names)}). "
                f"Give one or a batch of those, not shape {array.shape}."
            )
        if not np.isfinite(array).all():
            raise InputError("The observations hold NaN or infinity, so no action can be chosen.")
        if not array.size:
            return np.empty((*array.shape[:split], *item))
        points = torch.as_tensor(array.reshape(1, -1, space.size), device=self.device)
        answers = torch.cat([function(part)[0] for part in points.split(CHUNK, 1)])
        return answers.cpu().numpy().reshape((*array.shape[:split], *item))
