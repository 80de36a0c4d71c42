"""What the training loop asks of a learner."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.buffers import Growing
from torchkrl.components import Component
from torchkrl.envs import Environment, Task, Transitions
from torchkrl.envs.base import Flags, HeldOut
from torchkrl.errors import InputError
from torchkrl.objectives.settings import ObjectiveSettings, Track
from torchkrl.policies import Controller, Policy
from torchkrl.spaces import Space
from torchkrl.streams import Streams


class Chart(NamedTuple):
    """A finite box in which to draw or shrink a policy, and the policy's centres in it.

    `observe` turns its points into observations. `typical` points show which part of the box
    matters, and `move` is the learner's model, from observations and actions to observations.
    """

    space: Space
    centres: Float[Tensor, "centre dim"]
    observe: Callable[[Tensor], Tensor] = lambda points: points
    typical: Float[Tensor, "point dim"] | None = None
    move: Callable[[Tensor, Tensor], Tensor] | None = None
    most_pixels: int = sys.maxsize  # On each side of a map.
    data: Float[Tensor, "row dim"] | None = None
    goal: list[float] | None = None  # NaN where any value will do.


@dataclass(eq=False, repr=False)
class Learner(Component, Growing, ABC):
    """A dataclass of settings and, once started, a module whose buffers are all it has learned.

    Attributes:
        default_budget: applies when a run names neither episodes nor transitions.
        default_settings: take the place of the run's own defaults.
        most_transitions: a larger budget is refused.
        offline: whether it learns from any batch of transitions. It is then given uniform
            samples of a simulator, and can use a log.
        reads_logs: whether it can use a log, though it otherwise learns by acting.
        keeps_limits: whether it honours `objective.limits`.
        plans_ahead: whether it follows setpoints and adds `objective.cost`.
        needs_reward: whether a log must give it one, unless it follows setpoints.
        takes_feedthrough: whether it can model inputs that act within their own row.
        most_log_rows: if set, a longer log is cut to stretches, and not thinned to single steps.
    """

    default_budget: ClassVar[dict[str, int]] = {"episodes": 300}
    default_settings: ClassVar[dict[str, Any]] = {}
    most_transitions: ClassVar[float] = math.inf
    offline: ClassVar[bool] = False
    reads_logs: ClassVar[bool] = False
    keeps_limits: ClassVar[bool] = False
    plans_ahead: ClassVar[bool] = False
    needs_reward = True
    takes_feedthrough: ClassVar[bool] = False
    most_log_rows: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        Growing.__init__(self)
        self.check()

    def check(self) -> None:
        """Raise `InputError` for a setting that is out of range."""

    def for_objective(self, objective: ObjectiveSettings) -> "Learner":
        """A copy to train, so that the caller can train this one again."""
        if isinstance(objective, Track) and not self.plans_ahead:
            raise InputError(f"{self.name} cannot follow a setpoint. Use learner=gp_mpc.")
        if objective.limits and not self.keeps_limits:
            raise InputError(f"{self.name} cannot keep objective.limits. Use learner=gp_mpc.")
        if objective.cost and not self.plans_ahead:
            raise InputError(f"{self.name} cannot add objective.cost. Use learner=gp_mpc.")
        return replace(self)

    def accepted(self, env: Environment) -> Environment:
        """The environment in the form in which the learner takes it."""
        return env

    def start(self, task: Task, streams: Streams) -> None:
        self.task, self.streams = task, streams
        self.replicas, self.device = len(streams), streams.device
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Make the buffers for `task`, `replicas` and `device`, or refuse the task."""

    def warm_up(self) -> None:
        """Import and compile what `update` needs, so that training time is free of start-up."""

    @property
    @abstractmethod
    def steps_per_update(self) -> int: ...

    def start_episodes(self, which: Flags) -> None:
        """These replicas' next observations begin new episodes."""

    def has_seen_enough(self, ages: Int[Tensor, "replica"], episodes: Tensor) -> Flags | None:
        """Which episodes of these ages and numbers to end, to spend the steps on new ones."""
        return None

    def reached_time_limit(self, steps: int) -> None:
        """The environment has ended an episode after so many steps."""

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        """The actions to take while learning. `clock` counts the calls, to draw from `streams`."""
        return self.controller()(observations[:, None])[:, 0]

    def applied(self, actions: Float[Tensor, "replica action"]) -> None:
        """What the actuators did in place of the last actions."""

    def make_room(self, rows: int) -> None:
        """Drop the oldest transitions if so many more would pass the limit."""

    @abstractmethod
    def update(self, transitions: Transitions) -> None:
        """Learn from the newest steps. A replica with no valid row stays as it is."""

    @abstractmethod
    def controller(self, replica: int | None = None) -> Controller:
        """The greedy controller of all replicas, or of one."""

    @abstractmethod
    def feature_counts(self) -> Int[Tensor, "replica"]: ...

    def finish(self) -> None:
        """Choose the policy to end with. That must not change how a longer run would go on."""

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        """Entries for the summary of a finished run."""
        return {}

    def warnings(self, findings: dict[str, Any]) -> list[str]:
        """What the user must know before trusting the policy."""
        return []

    def after_evaluation(self, findings: dict[str, Any]) -> list[str]:
        """More of that, once `findings` hold the closing evaluation."""
        return []

    def random_actions(self, clock: int) -> Float[Tensor, "replica action"]:
        actions = self.task.actions
        return actions.spread(self.streams.uniform("action", clock, actions.size))

    def sometimes_random(self, actions: Tensor, chance: float, clock: int) -> Tensor:
        """Epsilon-greedy exploration."""
        swap = self.streams.uniform("explore", clock, 1) < chance
        return self.random_actions(clock).where(swap, actions)

    def chart(self, replica: int) -> Chart | None:
        """Where to draw value and policy maps, if anywhere."""
        return None

    def check_replica(self, replica: int) -> None:
        if not (isinstance(replica, int) and 0 <= replica < self.replicas):
            raise InputError(f"replica must be from 0 to {self.replicas - 1}, not {replica!r}.")

    def policy(self, replica: int = 0) -> Policy:
        self.check_replica(replica)
        return Policy(self.controller(replica), self.task, self.device)
