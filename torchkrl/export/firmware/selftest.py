"""The self-test's table: steps of the same controller in Python."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.export.firmware.program import Program
from torchkrl.export.small import Small
from torchkrl.planners.tracking.loop import TrackingLoop
from torchkrl.policies import Policy, PolicyStatus

Array = np.ndarray

# A policy's steps, and its tolerance as a share of each action's range.
TESTS, TOLERANCE = 6, 0.01
# A tracker is made to move by about this share of an action's range.
MOVE = 0.2
# The chip's solver samples its cost and stops sooner than Python's. So it may differ by the first
# share of the range, but by no less and no more than these shares of the move.
SOLVERS_DIFFER, MOVE_SHARES = 0.04, np.array([0.35, 0.6])
# A tracker's rows: at rest, after a step of the setpoints, and while the readings drift.
STEPPED, DRIFTING = np.array([0, 1, 1, 1, 0, 0, 0, 0]), np.array([0, 0, 0, 0, 1, 2, 3, 4]) / 4
# Neither goes further than this share of a spread, and both stay as far again from the limits.
FARTHEST = 0.4


def _rows(small: Small, task: Task, seen: Tensor, wanted: Tensor, applied: Array) -> Array:
    """With a lost reading first. The tolerance is the usual one."""
    policy, scales, rows = (
        Policy(small.controller, task, torch.device("cpu")),
        task.scales("cpu"),
        [],
    )
    outputs = task.tracking.outputs if task.tracking else []
    given = torch.cat([seen * scales, wanted * scales[outputs]], 1).float().double().numpy()
    for index, row in enumerate([given[0], *given]):
        observation, setpoint = np.split(row, [len(scales)])
        observation = observation.reshape(task.observations.array_shape) * (
            1 if index else math.nan
        )
        chosen = policy.step(observation, setpoint if outputs else None, applied=applied)
        status = PolicyStatus.SOUND if policy.status == PolicyStatus.UNREACHABLE else policy.status
        if index and status in (PolicyStatus.SOUND, PolicyStatus.OUTSIDE_DATA):
            far = (seen[index - 1] != seen[index - 1].clamp(*small.known)).any()
            status = PolicyStatus.OUTSIDE_DATA if far else status
        if index and outputs:  # What a switch follows in the mean, and else the action itself.
            loop: Any = small.controller.agents[0]  # type: ignore[index]
            chosen = loop.parts(policy._state[0]).wish  # type: ignore[index]
        rows.append([*row, *np.ravel(chosen), TOLERANCE, status])
    return np.array(rows)


def _tracking_rows(
    small: Small, task: Task, loop: TrackingLoop, start: Float[Tensor, "observed"], applied: Array
) -> Array:
    """A step of the setpoints and then a drift of the readings, each sized to cause a fair move."""
    tracker, outputs, start = loop.tracker, loop.outputs, start.clone()
    (least, most), span = tracker.aims, np.subtract(task.actions.high, task.actions.low)
    farthest = (FARTHEST * tracker.spread).minimum((most - least) / 4)
    start[: len(least)] = start[: len(least)].clamp(least + 2 * farthest, most - 2 * farthest)
    fair = np.minimum(MOVE * span, 0.8 * tracker.max_move.numpy()).clip(1e-6 * span)
    phases, sizes = [np.r_[False, each > 0] for each in (STEPPED, DRIFTING)], np.ones(2)
    for _ in range(6):
        seen = start.repeat(len(STEPPED), 1)
        wanted = seen[:, outputs] + torch.tensor(sizes[0] * STEPPED)[:, None] * farthest[outputs]
        seen[:, outputs] += torch.tensor(sizes[1] * DRIFTING)[:, None] * farthest[outputs]
        rows = _rows(small, task, seen, wanted, applied)
        moves = np.abs(rows[:, -2 - len(span) : -2] - applied)
        excess = np.array([(moves[phase] / fair).max() for phase in phases])
        sizes = (sizes / np.where(excess > 1.2, 2 * excess, excess + 1e-9)).clip(max=1)
    for phase in phases:
        least_and_most = MOVE_SHARES * (moves[phase] / span).max()
        rows[phase, -2] = np.clip(SOLVERS_DIFFER, *least_and_most) + 1e-4
    return rows


def add_self_test(program: Program, small: Small, task: Task) -> None:
    seen, applied = small.test[0][:TESTS], small.test[1].float().double().numpy()
    loop = getattr(small.controller, "agents", [None])[0]
    if isinstance(loop, TrackingLoop):
        rows = _tracking_rows(small, task, loop, seen[0], applied)
    else:
        rows = _rows(small, task, seen, seen[:, :0], applied)
    program.define(TESTS=len(rows))
    program.floats(tests=rows, test_applied=applied)
    program.scratch += rows.shape[1] + len(applied)
