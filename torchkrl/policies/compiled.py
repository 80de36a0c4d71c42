"""A tracking agent whose whole step is compiled."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchkrl.components import is_built_in
from torchkrl.dynamics import Controls, States
from torchkrl.envs import Task
from torchkrl.models.kalman import KalmanFilter, Load
from torchkrl.models.observer import Observer
from torchkrl.models.tables import Array, noise_of
from torchkrl.planners.tracking.tables import memory_sizes
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.policies.status import PolicyStatus
from torchkrl.policies.tables import guard_of
from torchkrl.spaces import as_array

STATUSES = {status.value: status for status in PolicyStatus}


def is_compilable(agent: Any) -> bool:
    """The compiled step reads its parts' numbers, and calls none of their methods."""
    if not (isinstance(agent, Agent) and isinstance(agent.planner, Tracker) and agent.filter):
        return False
    kalman = agent.filter
    plain = (
        list(map(type, kalman.walks)) == [Load] and kalman.jump is not None and not kalman.epistemic
    )
    return plain and all(map(is_built_in, (agent, kalman))) and agent.planner.is_compilable()


class CompiledTracker:
    """What `GuardedController` does for an agent that `is_compilable`, for so many points at once.

    Each point has a row of state: the tracker's `Memory`, the filter's `Estimate`, and `Progress`.
    """

    def __init__(self, agent: Agent, task: Task, points: int = 1) -> None:
        tracker = agent.planner
        assert isinstance(tracker, Tracker) and agent.filter is not None
        law, problem, origin = tracker.law, tracker.problem, tracker.origin
        guard = guard_of(
            task, origin, tracker.known.bounds(origin.device), tracker.observation_bounds
        )
        belief = law.state_size, law.readings, (law.uncertain + law.readings) ** 2
        self.layout = np.cumsum([0, *memory_sizes(law, problem), *belief, 1, 1], dtype=np.int64)
        self.tables = law, noise_of(agent.filter, origin), problem, guard
        memory = as_array(tracker.first_state(1))[0]
        tracker.memory(memory).action[:] = as_array(task.actions.idle("cpu"))
        self._first = np.pad(memory, (0, self.layout[-1] - len(memory)))
        self.rows, self._scratch = np.tile(self._first, (points, 1)), tracker.scratch()
        sizes = len(origin), len(problem.outputs), law.effects
        self._given = tuple(np.empty((points, size)) for size in sizes)

    @cached_property
    def _step(self) -> Callable[[], int]:
        """Bound to its arguments, whose types Numba would otherwise look up at each call."""
        from torchkrl.policies.numba_step import bound_step

        return bound_step(*self.tables, self.layout, self.rows, *self._given, *self._scratch)

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "_step"}

    def reset(self) -> None:
        self.rows[:] = self._first

    def step(
        self, seen: ArrayLike, setpoints: ArrayLike | None, applied: ArrayLike | None
    ) -> tuple[Array, PolicyStatus]:
        """The actions, which the next step overwrites, and the last point's status."""
        observations, wanted, actions = self._given
        observations[:] = seen
        wanted[:] = np.nan if setpoints is None else setpoints
        actions[:] = np.nan if applied is None else applied
        return actions, STATUSES[self._step()]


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
