"""Copies of an environment object, and the check that they are faithful and independent."""

import copy
import itertools
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from gymnasium.utils import EzPickle

from torchkrl.envs.base import Task
from torchkrl.envs.gym_contents import (
    FUNCTION_STATE,
    PICKLED,
    Contents,
    contents,
    holds_state,
    is_transparent,
    surroundings,
)
from torchkrl.envs.gym_copy import GymCopy

# Enough for a wrapper that acts at every few steps to show what it touches.
PROBE_STEPS = 5


def clone(env: Any) -> Any:
    """A deep copy that also has its own closures, and an `EzPickle` object's present attributes.

    `copy.deepcopy` alone shares the first, and calls the constructor again for the second.
    """
    held = contents(env, "env").objects.values()
    functions = list(filter(holds_state, held))
    cells = {id(cell): cell for function in functions for cell in function.__closure__ or ()}
    rebuilt = [item for item in held if isinstance(item, EzPickle)]
    # A sentinel is known by its identity.
    memo: dict[int, Any] = {id(item): item for item in held if type(item) is object}
    # Empty shells come first, since these may all refer to each other.
    memo |= {key: CellType() for key in cells} | {id(x): object.__new__(type(x)) for x in rebuilt}
    for function in functions:
        closure = tuple(memo[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=closure)
    for item in rebuilt:
        vars(memo[id(item)]).update(copy.deepcopy(vars(item), memo))
    for function, name in itertools.product(functions, FUNCTION_STATE):
        setattr(memo[id(function)], name, copy.deepcopy(getattr(function, name), memo))
    for key, cell in cells.items():
        with suppress(ValueError):  # A variable that was never set.
            memo[key].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return copy.deepcopy(env, memo)


def clone_fault(env: Any, task: Task) -> str | None:
    """Why a `clone` cannot stand in for `env`, if so. `env` itself is never reset or stepped."""
    try:
        twin = clone(env)
        ours, theirs = contents(env, "env"), contents(twin, "env")
        return _unlike(ours, theirs) or _entangled(env, twin, ours, theirs, task)
    except Exception as error:
        return f"copying it fails ({str(error).rstrip('.')})"


def _changed(before: Contents, after: Contents) -> list[str]:
    paths = before.values | after.values
    return [path for path in paths if before.values.get(path) != after.values.get(path)]


def _unlike(ours: Contents, theirs: Contents) -> str | None:
    if changed := _changed(ours, theirs):
        return f"a copy differs from it in {changed[0]}"
    # What a library shares within its own objects is its own affair.
    own = {path: item for path, item in ours.objects.items() if PICKLED not in path}
    arrays = {path: item for path, item in own.items() if isinstance(item, np.ndarray)}
    for path, item in own.items():
        if item is theirs.objects[path] and (path in arrays or is_transparent(item)):
            return f"a copy shares {path} with it"
    for view in (path for path, array in arrays.items() if array.base is not None):
        for path, array in arrays.items():
            if path != view and np.shares_memory(array, arrays[view]):
                return f"{view} is a view of {path}, and in a copy it is not"
    return None


def _entangled(env: Any, twin: Any, ours: Contents, theirs: Contents, task: Task) -> str | None:
    """Runs the copy, and stops as soon as anything outside it has changed."""
    around, probe = surroundings(ours), GymCopy(twin, task)
    action = task.actions.spread(torch.full((task.actions.size,), 0.5, device="cpu").double())
    probe.reset(0)
    ended = False
    for step in range(PROBE_STEPS + 1):
        outside = _changed(ours, contents(env, "env")) + _changed(around, surroundings(ours))
        if outside:
            return f"running a copy changes {outside[0]}"
        moved = _changed(theirs, contents(twin, "env"))
        if ended or step == PROBE_STEPS:
            break
        ended = any(probe.step(action.numpy())[2:])
    twin.close()
    named = {id(item): name for name, item in reversed(around.objects.items())}
    for path, item in ours.objects.items():
        inside = (f"{path}.", f"{path}[")
        if id(item) in named and any(x == path or x.startswith(inside) for x in moved):
            return f"a copy would read the original through the variable {named[id(item)]}"
    return None
