"""Which setpoints go to the trajectory planner, and not to the tracker."""

import math

from torchkrl.envs import Task, Transitions
from torchkrl.models.kinematics import is_underactuated, speeds
from torchkrl.models.observer import Observer
from torchkrl.objectives.limits import Limits

# An angle as a cosine and a sine, with its speed.
FEWEST_READINGS = 3


def may_be_machine(task: Task) -> bool:
    """False if the objective asks for anything that the tracker alone can do."""
    goal = task.tracking
    assert goal is not None
    economic = goal.band or goal.prices or goal.preferred
    guarded = goal.trip or goal.adapt is True or min(goal.max_move) < math.inf
    return task.observations.size >= FEWEST_READINGS and not (
        economic or guarded or task.disturbances
    )


def is_machine(task: Task, data: Transitions) -> bool:
    """Whether the readings hold speeds, and either a turning angle or too much for the actions."""
    assert task.tracking is not None
    if len(data.states) < 2 * task.observations.size:
        return False
    observer, outputs = Observer.of(task, data), set(task.tracking.outputs)
    limited = Limits.of(task.limits, task.observations.size, "cpu").limited
    # A cosine or a sine alone is a setpoint or a limit for the tracker only.
    if any(len(outputs & set(pair)) == 1 or limited[list(pair)].any() for pair in observer.pairs):
        return False
    space, data = observer.space, observer.transitions(data)
    turning = set(range(len(observer.singles), space.size)) & speeds(space, data).keys()
    return bool(turning) or is_underactuated(space, data)
