"""A small controller as a program: which parts it needs, and the tables that all parts share."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.errors import InputError
from torchkrl.export.firmware.policy_tables import add_expansion, add_plain
from torchkrl.export.firmware.program import Program
from torchkrl.export.firmware.selftest import add_self_test
from torchkrl.export.firmware.tables import add_filter, add_tracker, add_watch
from torchkrl.export.small import Small
from torchkrl.models.observer import Observer
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.preview import Preview
from torchkrl.policies.tables import guard_of

# A float must tell at least so many values apart within the range of a reading or an action.
FEWEST_LEVELS = 200


def check_resolution(small: Small, task: Task) -> None:
    """Refuse signals whose changes a float would lose before the firmware sees them."""
    names = [*task.observations.names, *task.actions.names]
    ends = zip(small.trained, task.actions.bounds("cpu"), strict=True)
    low, high = (torch.cat(pair).numpy() for pair in ends)
    steps = np.spacing(np.maximum(abs(low), abs(high)).astype(np.float32))
    for name, least, most, step in zip(names, low, high, steps, strict=True):
        if most > least and not most - least >= FEWEST_LEVELS * step:
            raise InputError(
                f"{name!r} runs from {least:.9g} to {most:.9g}, where the firmware's float has "
                f"steps of {step:.3g}. Subtract {least:.9g} from it, in the data and on the chip, "
                "and train again."
            )


def _origin(small: Small, task: Task, observer: Observer | None) -> Float[Tensor, "observed"]:
    """The middle of the data. Counting from there, a float keeps a reading's small changes."""
    origin, seen = (small.trained[0] + small.trained[1]) / 2, task.observations
    pairs = observer.pairs if observer else ()
    origin[[*seen.angles, *(dim for pair in pairs for dim in pair)]] = 0.0
    return origin.float().double()


def _within(low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ends of a range as floats, rounded inwards."""
    least, most = np.float32(low), np.float32(high)
    return (
        np.where(least < np.array(low), np.nextafter(least, most), least),
        np.where(most > np.array(high), np.nextafter(most, least), most),
    )


def _add_shell(
    program: Program, small: Small, task: Task, origin: Tensor, tracker: Tracker | None
) -> None:
    seen, actions, scales = task.observations, task.actions, task.scales("cpu")
    program.add(
        guard_of(task, origin, small.known, tracker.observation_bounds if tracker else small.known)
    )
    program.define(OBSERVED=seen.size, ACTIONS=actions.size, ANGLES=False)
    program.define(WATCHING=False, FITS=False, ADAPTS=False)
    program.define(SAFE_ACTION=task.safe_action is not None, LIMITS=task.limits is not None)
    low, high = _within(actions.low, actions.high)
    program.floats(action_low=low, action_high=high, idle=actions.idle("cpu"))
    if task.limits is not None:  # Rounded as a reading is, so that one on a limit is not past it.
        least, most = (
            ((end * scales).float() - origin.float()) * (1 / scales).float()
            for end in task.limits.bounds("cpu")
        )
        program.floats(declared_low=least, declared_high=most)
    first = tracker.memory(tracker.first_state(1)[0]) if tracker else None
    program.define(FIRST_SETPOINT=bool(first and first.aimed), OPTIONS=len(actions.choices or ()))
    program.floats(first_setpoint=first.setpoint if first else (), options=actions.choices or ())
    if tracker or (actions.choices and task.safe_action is None):
        program.parts.append("options")
    program.state["action"] = actions.size
    program.scratch += 2 * seen.size + actions.size


def assemble(small: Small, task: Task) -> Program:
    check_resolution(small, task)
    program, agent = Program(), getattr(small.controller, "agents", [None])[0]
    planner: Any = agent and agent.planner
    tracker = planner if isinstance(planner, Tracker) else None
    origin = tracker.origin if tracker else _origin(small, task, agent and agent.observer)
    _add_shell(program, small, task, origin, tracker)
    if tracker:
        add_filter(program, agent.filter, agent.observer, origin, tracker.scenarios)
        add_tracker(program, tracker, Preview(task).declared)
        add_watch(program, agent.watch, tracker, task)
        program.parts.append("tracked")
    elif agent and agent.filter is not None:
        states = add_filter(program, agent.filter, agent.observer, origin, origin.new_zeros(0, 0))
        add_expansion(program, planner.policy_of_states, states)
        program.parts.append("filtered")
    else:
        add_expansion(program, small.controller, origin)
        add_plain(program, small.steps, origin)
    program.parts.append("shell")
    add_self_test(program, small, task)
    return program
