"""The self-test's table: steps of the same controller in Python."""

import math
from typing import Any, NamedTuple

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
# A tracker's rows: at rest, after a step of the setpoints, and while the readings drift.
STEPPED, DRIFTING = [0, 1, 0, 0, 0, 0], [0, 0, 0.25, 0.5, 0.75, 1]
# Neither goes further than this share of a spread, and both stay as far again from the limits.
FARTHEST = 0.4
# The step is sized to move an action by about this share of its range. The chip's solver samples
# its cost and stops sooner than Python's, so its move need only be within this factor.
MOVE, SOLVERS_DIFFER = 0.2, 5.0
# The two filters are the same. Their loads may differ by this share of how far they move.
LOAD_TOLERANCE = 0.05


class Steps(NamedTuple):
    """Each has a row for each step. `given` is the observation and then the setpoints."""

    given: Array
    actions: Array
    statuses: Array
    loads: Array


def _steps(small: Small, task: Task, seen: Tensor, wanted: Tensor, applied: Array) -> Steps:
    """With a lost reading first."""
    policy, scales = Policy(small.controller, task, torch.device("cpu")), task.scales("cpu")
    outputs, rows = task.tracking.outputs if task.tracking else [], []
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
        load = np.zeros(len(scales) - task.disturbances)
        if index and outputs:
            loop: Any = small.controller.agents[0]  # type: ignore[index]
            parts = loop.parts(policy._state[0])  # type: ignore[index]
            # What a switch follows in the mean, and else the action itself.
            chosen, load = parts.wish.numpy(), loop.filter.unflattened(parts.belief).load[0].numpy()
        rows.append((row, np.ravel(chosen), status, load))
    return Steps(*map(np.array, zip(*rows, strict=True)))


def _tracking_steps(
    small: Small, task: Task, loop: TrackingLoop, start: Float[Tensor, "observed"], applied: Array
) -> Steps:
    tracker, outputs, start, size = loop.tracker, loop.outputs, start.clone(), 1.0
    (least, most), span = tracker.aims, np.subtract(task.actions.high, task.actions.low)
    farthest = (FARTHEST * tracker.spread).minimum((most - least) / 4)
    start[: len(least)] = start[: len(least)].clamp(least + 2 * farthest, most - 2 * farthest)
    fair = np.minimum(MOVE * span, 0.8 * tracker.max_move.numpy()).clip(1e-6 * span)
    seen, stepped = (
        start.repeat(len(STEPPED), 1),
        start.new_tensor(STEPPED).outer(farthest[outputs]),
    )
    seen[:, outputs] += start.new_tensor(DRIFTING).outer(farthest[outputs])
    for _ in range(6):
        steps = _steps(small, task, seen, start[outputs] + size * stepped, applied)
        excess = (np.abs(steps.actions[2] - applied) / fair).max()
        if excess < 1.2:
            break
        size /= 2 * excess
    return steps


def add_self_test(program: Program, small: Small, task: Task) -> None:
    seen, applied = small.test[0][:TESTS], small.test[1].float().double().numpy()
    loop = getattr(small.controller, "agents", [None])[0]
    tracks, span = isinstance(loop, TrackingLoop), np.subtract(task.actions.high, task.actions.low)
    if isinstance(loop, TrackingLoop):
        steps = _tracking_steps(small, task, loop, seen[0], applied)
    else:
        steps = _steps(small, task, seen, seen[:, :0], applied)
    least, most = steps.actions - TOLERANCE * span, steps.actions + TOLERANCE * span
    if tracks:  # After its rest, only the action that the step moves most is held to anything.
        moves = steps.actions[2] - applied
        main = np.abs(moves / span).argmax()
        ends = applied[main] + moves[main] * np.array([1 / SOLVERS_DIFFER, SOLVERS_DIFFER])
        least[2:], most[2:] = -math.inf, math.inf
        least[2, main], most[2, main] = np.sort(ends) + 1e-4 * span[main] * np.array([-1, 1])
        floor = 1e-3 * loop.tracker.arrays[1].steps
        tolerance = LOAD_TOLERANCE * np.ptp(steps.loads[1:], axis=0) + floor
        program.floats(test_loads=steps.loads, load_tolerance=tolerance)
    rows = np.column_stack([steps.given, least, most, steps.statuses])
    program.define(TESTS=len(rows))
    program.floats(tests=rows, test_applied=applied)
    program.scratch += rows.shape[1] + len(applied)
