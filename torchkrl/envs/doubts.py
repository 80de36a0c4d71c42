"""Warnings about readings: those that never move, and angles that seem to be in another unit."""

import math

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs.base import Task
from torchkrl.envs.transitions import Transitions
from torchkrl.spaces import varying

# An angle that wraps stays within this many turns of zero, noise and rounding included.
WRAPPED = 1.1


def never_moving(task: Task, data: Transitions) -> list[str]:
    """A warning for each reading or disturbance that is the same in all of one replica's data."""
    if not len(data.states):
        return []
    space, moves = task.observations, varying(data.visited)
    readings = space.size - task.disturbances
    if task.logged or task.tracking:  # Elsewhere a goal may well change between episodes alone.
        moves[:readings] &= (data.states != data.next_states).any(0)[:readings]
    return [
        f"The reading {space.names[dim]!r} never moves, so nothing shows how the actions affect "
        "it. Check its sensor, or leave it out."
        if dim < readings
        else f"The disturbance {space.names[dim]!r} never moves, so its effect is unknown. Gather "
        "data in which it does, or leave it out."
        for dim in (~moves).nonzero()[:, 0].tolist()
    ]


def looks_like_degrees(values: Float[Tensor, "row"], steps: Float[Tensor, "step"]) -> bool:
    """Whether an angle fits radians neither wrapped nor unwrapped.

    Unwrapped, it would move by less than half a turn in a step, and start within a turn of zero
    or else be free to pass 360.
    """
    turn = WRAPPED * math.tau
    if values.abs().max() <= turn:
        return False
    starts_far = values[0].abs() > turn and values.abs().max() <= 360
    return bool(starts_far or (steps.abs() > math.pi).any())


def looks_like_radians(values: Float[Tensor, "row"], steps: Float[Tensor, "step"]) -> bool:
    """Whether an angle stays within 2 pi of zero, and leaps across that as radians wrap."""
    return bool(values.abs().max() <= WRAPPED * math.tau and (steps.abs() > 1.75 * math.pi).any())


def angles_in_degrees(task: Task, data: Transitions | None) -> list[str]:
    """For an environment or a rig, whose angles are in radians: by its bounds, or by any data."""
    space, said = task.observations, []
    for dim in space.angles:
        suspect = space.high[dim] in (180, 360)
        if data is not None and len(data.states):
            column = data.states[:, dim]
            suspect |= looks_like_degrees(column, data.next_states[:, dim] - column)
        if suspect:
            said.append(
                f"The angle {space.names[dim]!r} looks like degrees, and is taken for radians. If "
                "so, convert it to radians and train again. env.angle_unit is for logs alone."
            )
    return said
