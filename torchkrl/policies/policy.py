"""One replica's controller on NumPy arrays: for a loop of one's own, and for Stable-Baselines3."""

import math
from collections.abc import Callable
from enum import IntEnum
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


class PolicyStatus(IntEnum):
    """Whether the last `Policy.step` was sound and, if not, why."""

    SOUND = 0
    BRIDGED = 1  # A reading was NaN or infinite, and the model's prediction took its place.
    NO_READING = 2  # That cannot go on, so the action is the safe one.
    OUTSIDE_DATA = 3  # The readings are far from the data.


class Policy:
    """A trained controller, on NumPy arrays in the environment's units and shapes."""

    def __init__(self, controller: Controller, task: Task, device: torch.device) -> None:
        self.controller, self.task, self.device = controller, task, device
        self.reset()

    def reset(self) -> None:
        """Forget the last trial."""
        self.status, self._bridged, self._step = PolicyStatus.SOUND, 0, self.controller.stepper()
        self._seen: Tensor | None = None
        # Until it has acted, its last action is the one nearest to doing nothing.
        options = self.task.actions.options(2, self.device)
        least = options[options.norm(dim=1).argmin()]
        idle = (0 * least).clamp(*self.task.actions.bounds(self.device))
        self._action = (least if self.task.actions.choices else idle)[None, None]

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, observation: ArrayLike, *, applied: ArrayLike | None = None) -> np.ndarray:
        """The action for this step of the plant. Check `status` afterwards.

        `applied` is what the actuator really did in the last step, if not what was asked.
        """
        (seen, batch), actions = self._points(observation, finite=False), self.task.actions
        if batch:
            raise InputError("step takes one observation. For a batch, use predict.")
        if applied is not None:
            given = np.array(applied, dtype=np.float64)
            if given.size != actions.size or not np.isfinite(given).all():
                raise InputError(f"applied must be {actions.size} finite numbers, not {applied}.")
            self._action = torch.as_tensor(given.reshape(1, 1, -1), device=self.device)
        self._bridged = 0 if seen.isfinite().all() else self._bridged + 1
        if self._bridged and self._seen is not None and self._bridged <= self.task.bridge_steps:
            expected = self.controller.expected_next(self._seen, self._action)
            seen = seen if expected is None else seen.where(seen.isfinite(), expected)
        if not seen.isfinite().all():
            self.status, self._step = PolicyStatus.NO_READING, self.controller.stepper()
            if self.task.safe_action is not None:
                self._action = seen.new_tensor([[self.task.safe_action]])
        else:
            self._seen, self._action = seen, self._step(seen)
            far = self.controller.is_outside(seen).any()
            self.status = PolicyStatus.OUTSIDE_DATA if far else PolicyStatus.SOUND
            self.status = PolicyStatus.BRIDGED if self._bridged else self.status
        return self._action.cpu().numpy().reshape(actions.array_shape).astype(actions.dtype)

    @torch.inference_mode(False)  # What a controller caches must be fit for autograd later.
    @torch.no_grad()
    def predict(
        self,
        observation: ArrayLike,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, Any]:
        """The greedy actions for one observation or a batch, and the state to pass in next.

        A policy that remembers nothing returns `state` as it came.
        """
        (points, batch), space = self._points(observation), self.task.actions
        own = self.controller.initial_state(points)
        if not own.numel():
            actions = self._apply(self.controller, observation, space.array_shape)
            return actions.astype(space.dtype), state
        if state is not None:
            starting = np.broadcast_to(np.array(episode_start, bool).ravel(), points.shape[1])
            kept = own.new_tensor(state[0]).view(own.shape)
            own = own.where(own.new_tensor(starting.copy()).bool()[:, None], kept)
        chosen, own = self.controller.advance(points, own)
        actions = chosen.cpu().numpy().reshape((*batch, *space.array_shape))
        return actions.astype(space.dtype), (own[0].cpu().numpy(),)

    def value(self, observation: ArrayLike) -> np.ndarray:
        """The learner's own estimate of the discounted return."""
        return self._apply(self.controller.value, observation, ())

    def return_moments(self, observation: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of the discounted return, as a GP learner's model predicts them.

        The first call solves for both on a fine grid, which takes some seconds.
        """
        moments = self._apply(self.controller.return_moments, observation, (2,))
        return moments[..., 0], moments[..., 1]

    def _points(
        self, observation: ArrayLike, finite: bool = True
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The observations as [1, point, dim], and the shape of their batch."""
        space = self.task.observations
        array = space.as_array(observation)
        split = array.ndim - len(space.array_shape)
        if split < 0 or array.shape[split:] != space.array_shape:
            raise InputError(
                f"An observation has shape {space.array_shape} ({', '.join(space.names)}). "
                f"Give one or a batch of those, not shape {array.shape}."
            )
        if finite and not np.isfinite(array).all():
            raise InputError("The observations hold NaN or infinity, so no action can be chosen.")
        batch = array.shape[:split]
        flat = array.reshape(1, math.prod(batch), space.size)
        return torch.as_tensor(flat, device=self.device), batch

    @torch.inference_mode(False)
    @torch.no_grad()
    def _apply(
        self, function: Callable[[Tensor], Tensor], observation: ArrayLike, item: tuple[int, ...]
    ) -> np.ndarray:
        points, batch = self._points(observation)
        if not points.numel():
            return np.empty((*batch, *item))
        answers = torch.cat([function(part)[0] for part in points.split(CHUNK, 1)])
        return answers.cpu().numpy().reshape((*batch, *item))
