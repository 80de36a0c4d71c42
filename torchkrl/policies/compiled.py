"""A tracking agent whose whole step is compiled."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchkrl.components import is_built_in
from torchkrl.dynamics import Controls, States
from torchkrl.envs import Task
from torchkrl.models.kalman import KalmanFilter, Load
from torchkrl.models.observer import Observer
from torchkrl.models.tables import Array, noise_of
from torchkrl.parallel import one_thread
from torchkrl.planners.tracking.tables import Ahead, Memory, memory_sizes
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.policies.status import PolicyStatus
from torchkrl.policies.tables import guard_of
from torchkrl.policies.watching.tables import (
    Fitting,
    findings_sizes,
    thresholds_of,
    with_longer_history,
)
from torchkrl.spaces import as_array

STATUSES = {status.value: status for status in PolicyStatus}
NOTHING_AHEAD = Ahead.of()


def has_plain_filter(agent: Any) -> bool:
    """Whether it is a tracker whose own parts, if any, are those that compiled code can call."""
    if not (isinstance(agent, Agent) and isinstance(agent.planner, Tracker) and agent.filter):
        return False
    kalman = agent.filter
    plain = (
        list(map(type, kalman.walks)) == [Load] and kalman.jump is not None and not kalman.epistemic
    )
    return plain and all(map(is_built_in, (agent, kalman))) and agent.planner.is_plain()


def is_compilable(agent: Any) -> bool:
    """Whether the compiled step reads its parts' numbers, and calls none of their methods."""
    return has_plain_filter(agent) and agent.planner.is_compilable()


class CompiledTracker:
    """The guarded and watched steps of an agent that `has_plain_filter`, for many points at once.

    Each point has a row of state: the tracker's `Memory`, the filter's `Estimate`, `Progress` and
    `Findings`. With a model or a cost of the user's own, there is one point.
    """

    def __init__(self, agent: Agent, task: Task, points: int = 1) -> None:
        tracker = agent.planner
        assert isinstance(tracker, Tracker) and agent.filter is not None
        self.tracker, self.task, problem, origin = tracker, task, tracker.problem, tracker.origin
        guard = guard_of(
            task, origin, tracker.known.bounds(origin.device), tracker.observation_bounds
        )
        problem = problem._replace(unit=guard.unit)
        thresholds = thresholds_of(agent.watch, tracker.law, problem, task)
        law = with_longer_history(tracker.law, thresholds)
        self.tables = law, noise_of(agent.filter, origin), problem, guard, thresholds
        sizes = dict(zip(Memory._fields, memory_sizes(law, problem), strict=True))
        sizes |= {"x": law.state_size, "load": law.readings}
        sizes |= {"covariance": (law.uncertain + law.readings) ** 2, "begun": 1, "bridged": 1}
        sizes |= findings_sizes(law, thresholds)
        self.edges = np.cumsum([0, *sizes.values()], dtype=np.int64)
        self._parts = dict(zip(sizes, starmap(slice, pairwise(self.edges)), strict=True))
        memory = as_array(tracker.first_state(1))[0]
        tracker.memory(memory).action[:] = as_array(task.actions.idle("cpu"))
        self._first = np.pad(memory, (0, self.edges[-1] - len(memory)))
        self.rows = np.tile(self._first, (points, 1))
        self._scratch = *tracker.scratch(), Fitting.of(law, thresholds)
        given = len(origin), len(problem.outputs), law.effects
        self._given = tuple(np.empty((points, size)) for size in given)

    def part(self, name: str) -> Array:
        """A view of that field in the first point's state."""
        return self.rows[0, self._parts[name]]

    def _bound(self, *tables: Any) -> Callable[[Ahead], int]:
        from torchkrl.policies.numba_step import bound_step

        return bound_step(*tables, self.edges, self.rows, *self._given, *self._scratch)

    def _with_own_parts(self, ahead: Ahead) -> int:
        law, noise, problem, *rest = self.tables
        arrays = self.part("x"), self.part("plan"), *self._scratch[:3]
        own = self.tracker.joined(law, problem, *arrays)
        with torch.inference_mode(False), torch.no_grad(), one_thread(), own as (law, problem):
            return self._bound(law, noise, problem, *rest)(ahead)

    @cached_property
    def _step(self) -> Callable[[Ahead], int]:
        """Bound to its arguments, whose types Numba would otherwise look up at each call."""
        return self._bound(*self.tables) if self.tracker.is_compilable() else self._with_own_parts

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "_step"}

    def reset(self) -> None:
        self.rows[:] = self._first

    def acknowledge(self) -> None:
        """End a trip. The next step then starts as the first does."""
        self.part("tripped")[:] = self.part("unheeded")[:] = 0

    def health(self) -> dict[str, Any]:
        """`Policy.health` says what is in it."""
        actions, size = self.task.actions.names, self.tracker.model.readings
        readings, thresholds = self.task.observations.names[:size], self.tables[-1]
        patience = thresholds.patience if thresholds.watching else np.inf
        each = {
            "gain": (actions, 1 + self.part("surplus")),
            "load": (readings, self.part("load") / self.tables[3].unit[:size]),
            "answering": (readings, self.part("overdue") <= patience),
            "following": (actions, self.part("unheeded") <= self.tracker.horizon),
        }
        found = {key: dict(zip(names, x.tolist(), strict=True)) for key, (names, x) in each.items()}
        return found | {"dead_time_steps": int(self.part("late")[0])}

    def step(
        self,
        seen: ArrayLike,
        setpoints: ArrayLike | None,
        applied: ArrayLike | None,
        ahead: Ahead = NOTHING_AHEAD,
    ) -> tuple[Array, PolicyStatus]:
        """The actions, which the next step overwrites, and the last point's status."""
        observations, wanted, actions = self._given
        observations[:] = seen
        wanted[:] = np.nan if setpoints is None else setpoints
        actions[:] = np.nan if applied is None else applied
        return actions, STATUSES[self._step(ahead)]


def holding(tracker: Tracker, seen: States) -> Controls:
    """`tracker.holding`, from a first step, so that the planner need not be compiled on its own."""
    if not tracker.is_compilable():
        return tracker.holding(seen)
    # The step takes over before it filters, so any filter will do.
    kalman = KalmanFilter(tracker.model, [Load(tracker.sensor)], jump=tracker.data_range)
    agent = Agent(Observer(tracker.known, []), tracker, kalman)
    first = CompiledTracker(agent, Task(tracker.known, tracker.model.encoding.actions), len(seen))
    first.step(as_array(seen), None, None)
    return seen.new_tensor(tracker.memory(first.rows).preferred)
