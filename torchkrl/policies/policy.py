"""One replica's controller on NumPy arrays: for a loop of one's own, and for Stable-Baselines3."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.errors import InputError
from torchkrl.labels import as_numbers
from torchkrl.parallel import one_thread
from torchkrl.policies.controller import Controller
from torchkrl.spaces import wrap_axes

# Observations handled at once, which bounds the memory of a large batch.
CHUNK = 512


class PolicyStatus(IntEnum):
    """Whether the last `Policy.step` was sound and, if not, why."""

    SOUND = 0
    BRIDGED = 1  # A reading was NaN or infinite, and the model's prediction took its place.
    NO_READING = 2  # That cannot go on, so the action is the safe one.
    OUTSIDE_DATA = 3  # The readings are far from the data.
    UNREACHABLE = 4  # The setpoint is out of reach, so it heads for the nearest point that is not.
    # 5 is the firmware's BAD_SETPOINT, which is an InputError here.
    PAST_LIMIT = 6  # A reading is beyond one of `objective.limits`.


class Policy:
    """A trained controller, on NumPy arrays in the environment's units and shapes."""

    def __init__(self, controller: Controller, task: Task, device: torch.device) -> None:
        self.controller, self.task, self.device = controller, task, device
        self._scales = task.scales(device)
        self.reset()

    def reset(self) -> None:
        """Forget the last trial."""
        self.status, self._bridged = PolicyStatus.SOUND, 0
        self._seen: Tensor | None = None
        self._state: Tensor | None = None
        self._in_force = False  # Whether `_action` is known to be what the actuator does.
        self._action = self.task.actions.idle(self.device)[None, None]
        self._setpoint: Tensor | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    @one_thread()  # Threads that wait for a core in use would make a step late.
    def step(
        self,
        observation: ArrayLike,
        setpoint: ArrayLike | None = None,
        *,
        applied: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
    ) -> np.ndarray:
        """The action for this step of the plant. Check `status` afterwards.

        `setpoint` holds until the next, or until `reset`. `applied` is what the actuator really did
        in the last step, if not what was asked. At the first step it is the action in force.
        """
        seen, actions = self._reading(observation, disturbances), self.task.actions
        in_force = None if applied is None else self._numbers("applied", applied, actions.names)
        if setpoint is not None:
            if (goal := self.task.tracking) is None:
                raise InputError("This policy follows no setpoint. Train one with objective=track.")
            names = [self.task.observations.names[dim] for dim in goal.outputs]
            self._setpoint = self._numbers("setpoint", setpoint, names)
            if self.task.degrees:
                self._setpoint /= self._scales[goal.outputs]
        if in_force is not None:
            self._action, self._in_force = in_force.clamp(*actions.bounds(self.device)), True
            if self._state is not None:
                self._state = self.controller.applied(self._state, self._action)
        whole = self._bridge(seen)
        if whole is not None and self._act(whole):
            self.status = self._status(seen, whole)
        else:
            self.status, self._state, safe = PolicyStatus.NO_READING, None, self.task.safe_action
            held = actions.nearest(self._action)
            self._action = held if safe is None else seen.new_tensor([[safe]])
        self._in_force = True
        return self._action.cpu().numpy().reshape(actions.array_shape).astype(actions.dtype)

    def _bridge(self, seen: Tensor) -> Tensor | None:
        """The readings with the model's prediction for any that are lost, while that may go on."""
        if seen.isfinite().all():
            self._bridged = 0
            return seen
        self._bridged += 1
        if self._state is None or self._seen is None or self._bridged > self.task.bridge_steps:
            return None
        expected = self.controller.expected_next(self._seen, self._action, self._state)
        whole = seen if expected is None else seen.where(seen.isfinite(), expected)
        return whole if whole.isfinite().all() else None

    def _act(self, seen: Tensor) -> bool:
        """Choose the next action. False if the readings are so large that it is no number."""
        controller, state = self.controller, self._state
        if state is None:
            state = controller.initial_state(seen)
            state = controller.applied(state, self._action) if self._in_force else state
        if self._setpoint is None and (goal := self.task.tracking) and goal.setpoint is None:
            self._setpoint = seen[..., goal.outputs]  # Here, so that it outlives lost readings.
        if self._setpoint is not None:
            state = controller.aimed(state, self._setpoint)
        action, state = controller.advance(seen, state)
        if not action.isfinite().all():
            return False
        self._seen, self._action, self._state = seen, action, state
        return True

    def _status(self, measured: Tensor, whole: Tensor) -> PolicyStatus:
        assert self._state is not None
        if self.task.limits is not None:
            low, high = self.task.limits.bounds(self.device)
            readings = wrap_axes(measured, self.task.observations.angles)
            if (((readings < low) | (readings > high)) & measured.isfinite()).any():
                return PolicyStatus.PAST_LIMIT
        if self._bridged:
            return PolicyStatus.BRIDGED
        if self.controller.is_outside(whole).any():
            return PolicyStatus.OUTSIDE_DATA
        if self.task.tracking and self.controller.is_unreachable(self._state).any():
            return PolicyStatus.UNREACHABLE
        return PolicyStatus.SOUND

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
        with one_thread() if points.shape[1] == 1 else nullcontext():  # As in `step`.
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

    def _numbers(self, label: str, given: ArrayLike, names: Sequence[str]) -> Tensor:
        """As [1, 1, name]."""
        try:
            array = as_numbers(given, names, label)
        except InputError:
            raise
        except (TypeError, ValueError):
            array = np.array([])
        if array.size != len(names) or not np.isfinite(array).all():
            raise InputError(f"{label} must be finite numbers for {list(names)}, not {given!r}.")
        return torch.as_tensor(array.reshape(1, 1, -1), device=self.device)

    def _reading(self, observation: Any, disturbances: Any) -> Tensor:
        """One observation as [1, 1, dim], in radians, which may hold NaN."""
        if disturbances is not None or self.task.disturbances:
            observation = self._with_disturbances(observation, disturbances)
        seen, batch = self._points(observation, finite=False)
        if batch:
            raise InputError("step takes one observation. For a batch, use predict.")
        return seen

    def _with_disturbances(self, observation: Any, disturbances: Any) -> np.ndarray:
        space, count = self.task.observations, self.task.disturbances
        split = space.size - count
        if disturbances is None:
            parts = [space.as_array(observation), np.empty(0)]
        else:
            measured = space.as_array(disturbances, slice(split, None), "the disturbances")
            parts = [space.as_array(observation, slice(split)), measured]
        if [part.size for part in parts] not in ([split, count], [space.size, 0]):
            names = list(space.names)
            raise InputError(
                f"step takes the readings {names[:split]}, and as disturbances= "
                f"{names[split:] or 'nothing'}."
            )
        return np.concatenate(parts, None).reshape(space.array_shape)

    def _points(
        self, observation: ArrayLike, finite: bool = True
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The observations as [1, point, dim] in radians, and the shape of their batch."""
        space = self.task.observations
        array = space.as_array(observation)
        split = array.ndim - len(space.array_shape)
        if split < 0 or array.shape[split:] != space.array_shape:
            raise InputError(
                f"An observation has shape {space.array_shape} ({', '.join(space.names)}). "
                f"Give one or a batch of those, not shape {array.shape}."
            )
        if finite and not np.isfinite(array).all():
            raise InputError(
                "The observations hold NaN or infinity, or a masked value, so no action can be "
                "chosen."
            )
        batch = array.shape[:split]
        flat = torch.as_tensor(array.reshape(1, math.prod(batch), space.size), device=self.device)
        return flat / self._scales if self.task.degrees else flat, batch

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
