"""Any controller, guarded against lost readings, with the status of each step."""

import torch
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.models.tables import Array
from torchkrl.parallel import one_thread
from torchkrl.policies.controller import Controller
from torchkrl.policies.status import PolicyStatus
from torchkrl.spaces import wrap_axes


class GuardedController:
    """One replica's controller and its state in one trial."""

    def __init__(self, controller: Controller, task: Task, device: torch.device) -> None:
        self.controller, self.task, self.device = controller, task, device
        self._scales = task.scales(device)
        self.reset()

    def reset(self) -> None:
        self._bridged = 0
        self._seen: Tensor | None = None
        self._state: Tensor | None = None
        self._in_force = False  # Whether `_action` is known to be what the actuator does.
        self._action = self.task.actions.idle(self.device)[None, None]
        self._setpoint: Tensor | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    @one_thread()  # Threads that wait for a core in use would make a step late.
    def step(
        self, observation: Array, setpoint: Array | None, applied: Array | None
    ) -> tuple[Array, PolicyStatus]:
        """From flat arrays in the user's units, of which only the first may hold NaN.

        `setpoint` may have rows, for a planner that follows a profile.
        """
        actions, goal, row = self.task.actions, self.task.tracking, self._scales.new_tensor
        seen = (row(observation) / self._scales)[None, None]
        if goal and setpoint is not None:
            self._setpoint = (row(setpoint) / self._scales[goal.outputs])[None, None]
        if applied is not None:
            self._action = row(applied).clamp(*actions.bounds(self.device))[None, None]
            self._in_force = True
            if self._state is not None:
                self._state = self.controller.applied(self._state, self._action)
        whole = self._bridge(seen)
        if whole is not None and self._act(whole, seen):
            status = self._status(seen, whole)
        else:
            status, self._state, safe = PolicyStatus.NO_READING, None, self.task.safe_action
            self._action = actions.nearest(self._action) if safe is None else row([[safe]])
        self._in_force = True
        return self._action.cpu().numpy(), status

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

    def _act(self, seen: Tensor, measured: Tensor) -> bool:
        """Choose the next action. False if the readings are so large that it is no number."""
        controller, state = self.controller, self._state
        if state is None:
            state = controller.initial_state(seen)
            state = controller.applied(state, self._action) if self._in_force else state
        if self._setpoint is None and (goal := self.task.tracking) and goal.setpoint is None:
            self._setpoint = seen[..., goal.outputs]  # Here, so that it outlives lost readings.
        if self._setpoint is not None:
            state = controller.aimed(state, self._setpoint)
        if self._bridged:
            action, state = controller.bridged(seen, state, measured)
        else:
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
