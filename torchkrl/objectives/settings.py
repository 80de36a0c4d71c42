"""The objective as users state it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchkrl.components import Component
from torchkrl.envs import Task
from torchkrl.errors import InputError, check_choice, check_count, check_number


@dataclass(eq=False, kw_only=True)
class Reward(Component):
    """Maximise the environment's or the log's reward.

    Args:
        limits: [low, high] for readings by name or index, with None for an open side.
        bridge_steps: for how long `Policy.step` lets the model stand in for a lost reading.
        safe_action: what it does after that. By default the last action holds.
    """

    name = "reward"
    limits: Any = None
    bridge_steps: int = 3
    safe_action: Any = None

    def __post_init__(self) -> None:
        check_count("objective.bridge_steps", self.bridge_steps, least=0)
        if not isinstance(self.limits, Mapping | None):
            raise InputError("objective.limits must be a dict, such as '{speed:[-2,null]}'.")

    def applied_to(self, task: Task) -> Task:
        seen, actions, safe = task.observations, task.actions, self.safe_action
        low, high = [-math.inf] * seen.size, [math.inf] * seen.size
        for key, ends in (self.limits or {}).items():
            if key not in seen.names and str(key).isdecimal() and int(key) < seen.size:
                key = seen.names[int(key)]
            check_choice("reading in objective.limits,", key, seen.names)
            if not (isinstance(ends, list | tuple) and len(ends) == 2):
                raise InputError(f"objective.limits needs [low, high] for {key!r}, not {ends!r}.")
            dim = list(seen.names).index(key)
            for bounds, end in zip((low, high), ends, strict=True):
                if end is not None:
                    check_number(f"A limit on {key!r}", end, "[-inf, inf]")
                    bounds[dim] = float(end)
            if low[dim] >= high[dim]:
                raise InputError(f"The low limit on {key!r} must be below the high one.")
        if safe is not None:
            safe = np.ravel(safe).tolist()
            if len(safe) != actions.size:
                raise InputError(
                    f"objective.safe_action needs a number for each of {actions.names}."
                )
            for value, *ends in zip(safe, actions.low, actions.high, strict=True):
                check_number("objective.safe_action", value, str(ends))
            if actions.choices is not None and safe not in map(list, actions.choices):
                raise InputError(f"objective.safe_action must be one of {actions.choices}.")
        limits = replace(seen, low=low, high=high) if self.limits else None
        return replace(task, limits=limits, bridge_steps=self.bridge_steps, safe_action=safe)
