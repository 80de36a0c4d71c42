"""The objective as users state it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from torchkrl.components import Component
from torchkrl.envs import Task
from torchkrl.envs.base import Tracking
from torchkrl.envs.log.layout import listed
from torchkrl.errors import InputError, check_choice, check_count, check_number
from torchkrl.labels import in_order, labels_of
from torchkrl.objectives.cost_term import CostTerm
from torchkrl.spaces import Actions

logger = logging.getLogger(__name__)


def _index(names: Sequence[str], key: Any, what: str) -> int:
    """Of a signal that is given by name or by index."""
    if key not in names and str(key).isdecimal() and int(key) < len(names):
        key = str(key) if str(key) in names else names[int(key)]
    check_choice(what, key, list(names))
    return list(names).index(key)


def _reading(task: Task, key: Any, where: str) -> int:
    names = task.observations.names
    if (dim := _index(names, key, f"reading in objective.{where},")) >= len(
        names
    ) - task.disturbances:
        raise InputError(f"{names[dim]!r} is a disturbance, so it cannot be in objective.{where}.")
    return dim


def _numbers(key: str, given: Any, names: Sequence[str], interval: str) -> list[float]:
    values = listed(given, key)
    if len(values) != len(names):
        raise InputError(f"objective.{key} needs a number for each of {list(names)}, not {given}.")
    for value in values:
        check_number(f"objective.{key}", value, interval)
    return [float(value) for value in values]


def _in_radians(task: Task, values: Sequence[float], dims: Sequence[int]) -> list[float]:
    scales = task.scales("cpu").tolist()
    return [value / scales[dim] for value, dim in zip(values, dims, strict=True)]


def _check_angle_limits(task: Task, dim: int, ends: Sequence[float]) -> None:
    """An angle is wrapped before it meets its limits, so one past half a turn cannot hold."""
    half, text = (180, "180") if task.degrees else (math.pi, "pi")
    if any(round(half, 4) < abs(end) < math.inf for end in ends):
        problem = (
            f"The angle {task.observations.names[dim]!r} meets its limits wrapped to between "
            f"-{text} and {text}. Give objective.limits in that range, not {list(ends)}."
        )
        if task.degrees:
            raise InputError(problem)
        logger.warning("Warning: %s", problem)  # Stored runs have such limits, and must open.


def _ends(task: Task, key: Any, ends: Any, where: str) -> tuple[int, list[float]]:
    """A reading's index, and its low and high ends. None is an open side."""
    dim, kind = _reading(task, key, where), where.removesuffix("s")
    if not (isinstance(ends, list | tuple) and len(ends) == 2):
        raise InputError(f"objective.{where} needs [low, high] for {key!r}, not {ends!r}.")
    for end in ends:
        if end is not None:
            check_number(f"A {kind} on {key!r}", end, "[-inf, inf]")
    return dim, [
        x if end is None else float(end) for end, x in zip(ends, (-math.inf, math.inf), strict=True)
    ]


def check_band(task: Task, dim: int, low: np.ndarray, high: np.ndarray) -> None:
    """Of one reading, whose ends may have rows."""
    name = task.observations.names[dim]
    if not ((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise InputError(
            f"The band of {name!r} needs numbers, and a low end that is not above the high one."
        )
    if dim in task.observations.angles and not np.isfinite([low, high]).all():
        raise InputError(f"{name!r} is an angle, so its band needs both ends.")


def _by_action(actions: Actions, key: str, given: Any) -> list[float] | None:
    """From a dict by name or by index, with NaN for each action that it leaves out."""
    values = [math.nan] * actions.size
    for name, value in (given or {}).items():
        index = _index(actions.names, name, f"action in objective.{key},")
        ends = [actions.low[index], actions.high[index]]
        check_number(
            f"objective.{key} of {name!r}", value, "(-inf, inf)" if key == "prices" else str(ends)
        )
        values[index] = float(value)
    return values if given else None


@dataclass(eq=False, kw_only=True)
class ObjectiveSettings(Component):
    """What holds under any objective.

    Args:
        limits: [low, high] for readings by name or index, with None for an open side.
        bridge_steps: for how long `Policy.step` lets the model stand in for a lost reading.
        safe_action: what it does after that. By default the last action holds.
        cost: a `CostTerm` that `gp_mpc` adds to each step of its plans.
    """

    limits: Any = None
    bridge_steps: int = 3
    safe_action: Any = None
    cost: CostTerm | None = None

    def __post_init__(self) -> None:
        check_count("objective.bridge_steps", self.bridge_steps, least=0)
        if not isinstance(self.cost, CostTerm | None):
            raise InputError("objective.cost must be a CostTerm, which is given from Python.")
        if not isinstance(self.limits, Mapping | None):
            raise InputError("objective.limits must be a dict, such as '{speed:[-2,null]}'.")

    def _names(self, task: Task) -> dict[str, Sequence[str]]:
        """The signals for which each setting has a number."""
        return {"safe_action": task.actions.names}

    def ordered_for(self, task: Task) -> Self:
        """With any labelled numbers in the task's order, since a checkpoint keeps no labels."""
        labelled = {
            key: in_order(getattr(self, key), names, f"objective.{key}")
            for key, names in self._names(task).items()
            if labels_of(getattr(self, key))
        }
        return replace(self, **labelled) if labelled else self

    def applied_to(self, task: Task) -> Task:
        seen, actions, safe = task.observations, task.actions, self.safe_action
        low, high = [-math.inf] * seen.size, [math.inf] * seen.size
        for key, ends in (self.limits or {}).items():
            dim, both = _ends(task, key, ends, "limits")
            low[dim], high[dim] = both
            if low[dim] >= high[dim]:
                raise InputError(f"The low limit on {key!r} must be below the high one.")
            if dim in seen.angles:
                _check_angle_limits(task, dim, (low[dim], high[dim]))
        if safe is not None:
            safe = _numbers("safe_action", safe, actions.names, "(-inf, inf)")
            for value, *ends in zip(safe, actions.low, actions.high, strict=True):
                check_number("objective.safe_action", value, str(ends))
            if actions.choices is not None and safe not in map(list, actions.choices):
                raise InputError(f"objective.safe_action must be one of {actions.choices}.")
        low, high = (_in_radians(task, ends, range(seen.size)) for ends in (low, high))
        limits = replace(seen, low=low, high=high) if self.limits else None
        task = replace(task, limits=limits, cost=self.cost)
        return replace(task, bridge_steps=self.bridge_steps, safe_action=safe)


@dataclass(eq=False, kw_only=True)
class Reward(ObjectiveSettings):
    """Maximise the environment's or the log's reward."""

    name = "reward"


@dataclass(eq=False, kw_only=True)
class Track(ObjectiveSettings):
    """Follow setpoints, which can change while the controller runs.

    Args:
        outputs: the readings that have one, by name or index. By default all do.
        setpoint: their first targets. By default each holds its first reading.
        weights: of their squared errors, each in standard deviations of the data.
        max_move: the most that each action may change in a step.
        move_weight: above 1 the controller is calmer, and below 1 faster.
        max_sensitivity: the peak of the loop's sensitivity that tuning allows.
        adapt: whether the controller corrects its model's gains and dead time while it runs. With
            "gentler" it makes only the corrections that calm it.
        trip: whether `NO_RESPONSE` gives the safe action until it is acknowledged.
        band: [low, high] for readings by name or index, in place of their setpoints.
        prices: for actions by name or index, the cost of a unit for one step.
        preferred: for actions by name or index, where each rests when the outputs leave it free.
    """

    name = "track"
    outputs: Any = None
    setpoint: Any = None
    weights: Any = None
    max_move: Any = None
    move_weight: float = 1.0
    max_sensitivity: float = 2.0
    adapt: bool | str = "gentler"
    trip: bool = False
    band: Any = None
    prices: Any = None
    preferred: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("objective.move_weight", self.move_weight, "(0, inf)")
        check_number("objective.max_sensitivity", self.max_sensitivity, "(1, inf)")
        if not (isinstance(self.adapt, bool) or self.adapt == "gentler"):
            raise InputError(f"objective.adapt must be true, false or gentler, not {self.adapt!r}.")
        if not isinstance(self.trip, bool):
            raise InputError(f"objective.trip must be true or false, not {self.trip!r}.")
        if self.trip and self.safe_action is None:
            raise InputError("objective.trip needs an objective.safe_action to trip to.")
        examples = {"band": "T:[20,23]", "prices": "kW:0.22", "preferred": "bypass:20"}
        for key, example in examples.items():
            if not isinstance(getattr(self, key), Mapping | None):
                raise InputError(f"objective.{key} must be a dict, such as '{{{example}}}'.")

    def _bands(self, task: Task) -> dict[int, list[float]]:
        """By the readings' indices."""
        bands = dict(_ends(task, key, ends, "band") for key, ends in (self.band or {}).items())
        for dim, (low, high) in bands.items():
            check_band(task, dim, np.array(low), np.array(high))
        return bands

    def _outputs(self, task: Task) -> list[int]:
        everything = range(task.observations.size - task.disturbances)
        outputs = [_reading(task, key, "outputs") for key in listed(self.outputs, "outputs")]
        if len(set(outputs)) < len(outputs):
            raise InputError("A reading is named twice in objective.outputs. Name each once.")
        return list(dict.fromkeys([*(outputs or everything), *self._bands(task)]))

    def _names(self, task: Task) -> dict[str, Sequence[str]]:
        outputs = [task.observations.names[dim] for dim in self._outputs(task)]
        banded = [task.observations.names[dim] for dim in self._bands(task)]
        own = {"setpoint": [name for name in outputs if name not in banded], "weights": outputs}
        return super()._names(task) | own | {"max_move": task.actions.names}

    def _first_setpoints(self, task: Task) -> list[float] | None:
        """A band's middle, or its only end, stands for one in tuning."""
        bands, names = self._bands(task), self._names(task)["setpoint"]
        if self.setpoint is None and names:
            return None
        if bands and len(listed(self.setpoint, "setpoint")) > len(names):
            raise InputError(
                "A band takes the place of a setpoint. Give objective.setpoint only for the "
                f"outputs that have no band: {names or 'there are none'}."
            )
        given, outputs = (
            iter(_numbers("setpoint", self.setpoint, names, "(-inf, inf)")),
            self._outputs(task),
        )
        middles = {dim: fmean([*filter(math.isfinite, ends)] or [0]) for dim, ends in bands.items()}
        return _in_radians(
            task, [middles[x] if x in bands else next(given) for x in outputs], outputs
        )

    def applied_to(self, task: Task) -> Task:
        outputs, actions = self._outputs(task), task.actions
        names = [task.observations.names[dim] for dim in outputs]
        setpoint, bands = self._first_setpoints(task), self._bands(task)
        weights, moves = [1.0] * len(names), [math.inf] * actions.size
        if self.weights is not None:
            weights = _numbers("weights", self.weights, names, "(0, inf)")
        if self.max_move is not None:
            given = [math.inf if x is None else x for x in listed(self.max_move, "max_move")]
            moves = _numbers("max_move", given, actions.names, "(0, inf]")
            if actions.choices is not None:
                raise InputError(
                    "objective.max_move needs continuous actions, and these have levels. If they "
                    "can take any value between them, set env.continuous=true."
                )
        knobs = float(self.move_weight), float(self.max_sensitivity)
        ends = zip(*(bands.get(dim, [math.nan] * 2) for dim in outputs), strict=True)
        tracking = Tracking(
            outputs, setpoint, weights, moves, *knobs, self.adapt, self.trip
        )._replace(
            band=[_in_radians(task, side, outputs) for side in ends] if bands else None,
            prices=_by_action(actions, "prices", self.prices),
            preferred=_by_action(actions, "preferred", self.preferred),
        )
        return replace(super().applied_to(task), tracking=tracking)
