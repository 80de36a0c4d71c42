"""A small controller as a program: which parts it needs, and the tables that all parts share."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.errors import InputError
from torchkrl.export.firmware import parts
from torchkrl.export.firmware.program import Program
from torchkrl.export.firmware.selftest import add_self_test
from torchkrl.export.small import Small
from torchkrl.models.observer import Observer
from torchkrl.planners.tracking.loop import TrackingLoop
from torchkrl.policies.agent import Agent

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


def _add_shell(program: Program, small: Small, task: Task, origin: Tensor) -> None:
    seen, actions, scales = task.observations, task.actions, task.scales("cpu")
    program.define(OBSERVED=seen.size, ACTIONS=actions.size, ANGLES=False)
    program.define(BRIDGE=min(task.bridge_steps, 2**30), SAFE_ACTION=task.safe_action is not None)
    program.define(DEGREES=bool((scales != 1).any()), LIMITS=task.limits is not None)
    low, high = _within(actions.low, actions.high)
    program.floats(action_low=low, action_high=high, idle=actions.idle("cpu"), origin=origin)
    program.floats(known_low=small.known[0] - origin, known_high=small.known[1] - origin)
    program.floats(safe_action=task.safe_action or ())
    if program.constants["DEGREES"]:
        program.floats(unit=1 / scales)
    if task.limits is not None:  # Rounded as a reading is, so that one on a limit is not past it.
        least, most = (
            ((end * scales).float() - origin.float()) * (1 / scales).float()
            for end in task.limits.bounds("cpu")
        )
        program.floats(declared_low=least, declared_high=most)
        program.indices(wraps=[dim in seen.angles for dim in range(seen.size)])
    goal = task.tracking
    program.define(FIRST_SETPOINT=bool(goal and goal.setpoint is not None))
    if goal and goal.setpoint is not None:
        program.floats(first_setpoint=np.array(goal.setpoint) - origin[goal.outputs].numpy())
    program.define(OPTIONS=len(actions.choices or ()))
    program.floats(options=actions.choices or ())
    if actions.choices and (goal or task.safe_action is None):
        program.parts.append("options")
    program.state["action"] = actions.size
    program.scratch += 2 * seen.size + actions.size


def assemble(small: Small, task: Task) -> Program:
    check_resolution(small, task)
    program, agent = Program(), getattr(small.controller, "agents", [None])[0]
    origin = _origin(small, task, getattr(agent, "observer", None))
    _add_shell(program, small, task, origin)
    if isinstance(agent, TrackingLoop):
        parts.add_filter(program, agent.filter, Observer(task.observations, []), origin)
        parts.add_tracker(program, agent, origin)
    elif isinstance(agent, Agent) and agent.filter is not None:
        states = parts.add_filter(program, agent.filter, agent.observer, origin)
        parts.add_expansion(program, agent.planner.policy_of_states, states)  # type: ignore[attr-defined]
        program.parts.append("filtered")
    else:
        parts.add_expansion(program, small.controller, origin)
        parts.add_plain(program, small.steps, origin)
    program.parts.append("shell")
    add_self_test(program, small, task)
    return program
