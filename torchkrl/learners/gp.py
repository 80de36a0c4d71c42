"""What the GP learners of a reward share: fit a model and an objective, plan, and report."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, ClassVar, Self, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.components import overrides
from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.envs.rewards import call_reward, goal_of, widened
from torchkrl.errors import check_choice, check_number
from torchkrl.learners.base import Chart
from torchkrl.learners.gp_report import Report, report, summarise
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics, fit_dynamics, unless_rare
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.observer import Observer
from torchkrl.models.validation import ModelErrors
from torchkrl.objectives.learned_reward import LearnedReward, fit_reward
from torchkrl.objectives.objective import Objective
from torchkrl.objectives.termination import HalfSpaces, fit_terminal_sets
from torchkrl.parallel import WORKERS
from torchkrl.planners.value.region import planning_box
from torchkrl.policies.agent import Agent
from torchkrl.policies.model_based import ModelBased
from torchkrl.records import pack, unpack
from torchkrl.spaces import Space
from torchkrl.streams import Streams

T = TypeVar("T")

# For tasks that do not discount their own return.
LONG_HORIZON = 0.99
# Each pixel of a map is a search over the actions. This is as fine as a usual support.
MAP_PIXELS = 31


@dataclass(eq=False, repr=False, kw_only=True)
class GPLearner(ModelLearner):
    """A learner that plans in GP dynamics. docs/configuration.md describes the settings."""

    validates_fits = False  # On stretches that are left out, as for any log.
    # The lists, by replica, that `learn` reads and writes.
    learned_lists: ClassVar[tuple[str, ...]] = ("agents",)

    gamma: float | None = None
    reward: str = "auto"

    def check(self) -> None:
        if self.gamma is not None:
            check_number("learner.gamma", self.gamma, "[0, 1)")
        check_choice("learner.reward", self.reward, ["auto", "learned"])
        super().check()

    def build(self) -> None:
        super().build()
        model = self.task.model
        own = model.discount if model is not None and model.discount < 1 else LONG_HORIZON
        self.discount = float(own if self.gamma is None else self.gamma)
        # A subclass's own method outranks the closed form that it inherits, and so is learned.
        self.fenced = bool(model and model.fenced and not overrides(model, "terminal", "fenced"))
        self.own_reward = bool(model and overrides(model, "reward", "state_reward"))
        self.agents: list[Agent | None] = [None] * self.replicas
        self.errors: ModelErrors | None = None  # Of replica 0, once the run has finished.

    def learned(self, replica: int) -> tuple[Observer, LearnedDynamics] | None:
        if (agent := self.agents[replica]) is None:
            return None
        dynamics = agent.planner.mdp.dynamics
        assert isinstance(dynamics, LearnedDynamics)
        return agent.observer, dynamics

    def previous(self, replica: int, observer: Observer) -> Any:
        """The replica's last planner, if its states mean the same."""
        agent = self.agents[replica]
        return agent.planner if agent and agent.observer.pairs == observer.pairs else None

    def for_each(self, job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
        """The replicas' jobs side by side. A log's fit is large enough to use the cores itself."""
        if self.task.logged or self.device.type != "cpu":
            return list(starmap(job, arguments))
        return WORKERS.starmap(job, arguments)

    def only(self, replica: int) -> Self:
        """A copy with this replica alone. It leaves out the simulator, which may not pickle."""
        own = copy.copy(self)
        own.task, own.streams = replace(self.task, model=None), self.streams[replica]
        own.replicas, own.data = 1, self.data.map(lambda column: column[replica, None].clone())
        for name in (*self.learned_lists, "free_runs"):
            setattr(own, name, [getattr(self, name)[replica]])
        return own

    def _learned_alone(self, observer: Observer, data: Transitions) -> dict[str, Any]:
        self.learn(0, observer, data)
        return {name: getattr(self, name)[0] for name in self.learned_lists}

    def update(self, transitions: Transitions) -> None:
        jobs = {i: (self.only(i), *given) for i, *given in self.remember(transitions)}
        learned = self.for_each(GPLearner._learned_alone, jobs.values())
        for replica, entries in zip(jobs, learned, strict=True):
            for name, entry in entries.items():
                getattr(self, name)[replica] = entry

    @abstractmethod
    def learn(self, replica: int, observer: Observer, data: Transitions) -> None:
        """Give the replica a new agent from all its data, and touch no other replica."""

    def fit_dynamics(
        self,
        observer: Observer,
        data: Transitions,
        previous: GPDynamics | None = None,
        **options: bool,
    ) -> GPDynamics:
        if self.fenced:  # Its law holds past its box.
            data = data._replace(terminated=torch.zeros_like(data.terminated))
        encoding = Encoding(observer.space, self.task.actions)
        options["validated"] = self.validates_fits
        return fit_dynamics(
            encoding, data, self.model_points, self.task.logged, previous, **options
        )

    def fresh_model(self, observer: Observer, data: Transitions) -> LearnedDynamics:
        """One with no memory, which owes nothing to an earlier fit."""
        return self.fit_dynamics(observer, data)

    def fit_reward(
        self, encoding: Encoding, data: Transitions, previous: object, **options: Any
    ) -> LearnedReward:
        return fit_reward(encoding, *data[:3], self.model_points, previous, **options)

    def fit_terminal_sets(self, space: Space, data: Transitions) -> list[Any]:
        if self.fenced:
            return HalfSpaces.around(space, data.states)
        return fit_terminal_sets(data.next_states, data.terminated, data.rewards, space)

    def fit_objective(
        self,
        observer: Observer,
        dynamics: LearnedDynamics,
        data: Transitions,
        streams: Streams,
        previous: Objective | None = None,
        **options: bool,
    ) -> Objective:
        """Learn whichever of the reward and the terminal sets the task does not state."""
        task, encoding = self.task, Encoding(*dynamics.spaces())
        space, sets = encoding.space, self.fit_terminal_sets(encoding.space, data)
        if task.reward is not None and self.reward == "auto" and not self.own_reward:
            goal = observer.goal_in_states(task.reward)
            return Objective(space, widened(goal, space.size - observer.space.size), sets)
        rows, old = data.rows(unless_rare(~data.terminated)), previous and previous.reward
        objective = Objective(space, self.fit_reward(encoding, rows, old, **options), sets)
        if task.reward_function is None:
            return objective
        box = planning_box(space, data.next_states, objective)
        return replace(objective, reward=self._copy_reward(observer, dynamics, box, streams))

    def _copy_reward(
        self, observer: Observer, dynamics: LearnedDynamics, box: Space, streams: Streams
    ) -> LearnedReward:
        """Learn a Python function all over the planning box, so that the policy can be stored."""
        rows, (space, actions) = self.model_points, dynamics.spaces()
        states = box.spread(streams.uniform("reward state", 0, rows, box.size)[0])
        chosen = actions.spread(streams.uniform("reward action", 0, rows, actions.size)[0])
        before, after = (
            observer.observe(dynamics.seen(each))
            for each in (states, space.clamped(dynamics.move(states, chosen)))
        )
        assert self.task.reward_function is not None
        rewards = call_reward(
            self.task.reward_function, before, dynamics.actions_for(chosen), after
        )
        return fit_reward(Encoding(space, actions), states, chosen, rewards, rows)

    def controller(self, replica: int | None = None) -> ModelBased:
        agents = self.agents if replica is None else [self.agents[replica]]
        return ModelBased(agents, self.task.actions.options(3, self.device)[0])

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [len(agent.planner.region()[1]) if agent else 0 for agent in self.agents]
        return torch.tensor(counts, device=self.device)

    def chart(self, replica: int) -> Chart | None:
        if (agent := self.agents[replica]) is None:
            return None
        (box, points), seen = agent.planner.region(), self.data.replica(replica).states
        observer, dynamics = agent.observer, agent.planner.mdp.dynamics
        if isinstance(dynamics, LearnedDynamics) and dynamics.needs_filter:
            low, high = (dynamics.seen(end).tolist() for end in box.bounds(self.device))
            box, points = replace(observer.space, low=low, high=high), dynamics.seen(points)

        def move(observations: Tensor, actions: Tensor) -> Tensor:
            moved = dynamics.move(agent.states(observations), actions)
            return agent.readings(agent.planner.region()[0].clamped(moved))

        goal = goal_of(agent.planner.mdp.objective.reward, box.size)
        chart = Chart(box, points, observer.observe, points, move, data=observer.states(seen))
        return chart._replace(goal=goal, most_pixels=MAP_PIXELS)

    def _report_alone(self, agent: Agent, held: HeldOut | None) -> Report:
        return report(agent, self.task, self.data.replica(0), held, self.fresh_model)

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        held = held_out()
        jobs = {i: (self.only(i), agent, held) for i, agent in enumerate(self.agents) if agent}
        reports = dict(
            zip(jobs, self.for_each(type(self)._report_alone, jobs.values()), strict=True)
        )
        self.errors = reports[0].errors if 0 in reports else None
        for replica, found in reports.items():
            self.free_runs[replica] = found.free_runs
        return summarise(reports, self.replicas)

    def get_extra_state(self) -> dict[str, Any]:
        stored = {"agents": pack(self.agents), "errors": pack(self.errors)}
        return super().get_extra_state() | stored

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.agents, self.errors = unpack(state["agents"]), unpack(state["errors"])
