"""What the GP learners share: keep every transition, fit a model and an objective, and report."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.envs.rewards import call_reward
from torchkrl.errors import InputError, check_choice, check_count, check_number
from torchkrl.learners.base import Chart, Learner
from torchkrl.learners.gp_report import report, summarise
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics, fit_dynamics, unless_rare
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import without_outliers
from torchkrl.models.validation import ModelErrors
from torchkrl.objectives.learned_reward import LearnedReward, fit_reward
from torchkrl.objectives.objective import Objective
from torchkrl.objectives.termination import HalfSpaces, fit_terminal_sets
from torchkrl.planners.base import MDP
from torchkrl.planners.value.region import planning_box
from torchkrl.policies.model_based import Agent, ModelBased
from torchkrl.records import pack, unpack
from torchkrl.streams import Streams

# Memory: a dense matrix of this size squared is kept a few times over.
MOST_MODEL_POINTS = 3000
MOST_OBSERVED = 20
# For tasks that do not discount their own return.
LONG_HORIZON = 0.99


@dataclass(eq=False, repr=False, kw_only=True)
class GPLearner(Learner):
    """A learner that plans in GP dynamics. docs/configuration.md describes the settings."""

    most_transitions = 10_000
    most_continuous_actions = 4
    validates_fits = False  # On stretches that are left out, as for any log.

    gamma: float | None = None
    reward: str = "auto"
    model_points: int = 500

    def check(self) -> None:
        if self.gamma is not None:
            check_number("learner.gamma", self.gamma, "[0, 1)")
        check_choice("learner.reward", self.reward, ["auto", "learned"])
        check_count("learner.model_points", self.model_points, 10, MOST_MODEL_POINTS)

    def build(self) -> None:
        seen, actions, model = self.task.observations, self.task.actions, self.task.model
        continuous = actions.size if actions.choices is None else 0
        if seen.size > MOST_OBSERVED or continuous > self.most_continuous_actions:
            raise InputError(
                f"{self.name} handles up to {MOST_OBSERVED} observed and "
                f"{self.most_continuous_actions} continuous action coordinates, and this task has "
                f"{seen.size} and {continuous}. Use fewer."
            )
        own = model.discount if model is not None and model.discount < 1 else LONG_HORIZON
        self.discount = float(own if self.gamma is None else self.gamma)
        self.data = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.agents: list[Agent | None] = [None] * self.replicas
        self.errors: ModelErrors | None = None  # Of replica 0, once the run has finished.

    def warm_up(self) -> None:
        importlib.import_module("torchkrl.gp.fitting")

    def remember(self, transitions: Transitions) -> Iterator[tuple[int, Observer, Transitions]]:
        """Each replica that has new rows, with its observer and all its data as states."""
        data = self.data = Transitions.join([self.data, transitions])
        # After a resume on hardware, the new rows do not follow on from the old.
        data.truncated[:, :-1] |= (data.next_states[:, :-1] != data.states[:, 1:]).any(-1)
        for replica in transitions.valid.any(1).nonzero()[:, 0].tolist():
            rows = without_outliers(data.replica(replica))
            observer = Observer.of(self.task, rows)
            yield replica, observer, observer.transitions(rows)

    def previous(self, replica: int, observer: Observer) -> Any:
        """The replica's last planner, if its states mean the same."""
        agent = self.agents[replica]
        return agent.planner if agent and agent.observer.pairs == observer.pairs else None

    def fit_dynamics(
        self,
        observer: Observer,
        data: Transitions,
        previous: GPDynamics | None = None,
        restart: bool = False,
    ) -> GPDynamics:
        if self.task.model is not None and self.task.model.fenced:  # Its law holds past its box.
            data = data._replace(terminated=torch.zeros_like(data.terminated))
        encoding = Encoding(observer.space, self.task.actions)
        validated = self.task.logged or self.validates_fits
        return fit_dynamics(encoding, data, self.model_points, validated, previous, restart=restart)

    def fit_reward(
        self, encoding: Encoding, data: Transitions, previous: object, restart: bool
    ) -> LearnedReward:
        return fit_reward(encoding, *data[:3], self.model_points, previous, restart=restart)

    def fit_terminal_sets(self, observer: Observer, data: Transitions) -> list[Any]:
        if self.task.model is not None and self.task.model.fenced:
            return HalfSpaces.around(observer.space, data.states)
        return fit_terminal_sets(data.next_states, data.terminated, data.rewards, observer.space)

    def fit_objective(
        self,
        observer: Observer,
        dynamics: GPDynamics,
        data: Transitions,
        streams: Streams,
        previous: Objective | None = None,
        restart: bool = False,
    ) -> Objective:
        """Learn whichever of the reward and the terminal sets the task does not state."""
        task, space, encoding = self.task, observer.space, dynamics.encoding
        sets = self.fit_terminal_sets(observer, data)
        if task.reward is not None and self.reward == "auto":
            return Objective(space, observer.goal_in_states(task.reward), sets)
        rows, old = data.rows(unless_rare(~data.terminated)), previous and previous.reward
        objective = Objective(space, self.fit_reward(encoding, rows, old, restart), sets)
        if task.reward_function is None:
            return objective
        box = planning_box(space, data.next_states, objective)
        return replace(objective, reward=self._copy_reward(observer, dynamics, box, streams))

    def _copy_reward(
        self, observer: Observer, dynamics: GPDynamics, box: Any, streams: Streams
    ) -> LearnedReward:
        """Learn a Python function all over the planning box, so that the policy can be stored."""
        rows, actions = self.model_points, self.task.actions
        states = box.spread(streams.uniform("reward state", 0, rows, box.size)[0])
        chosen = actions.spread(streams.uniform("reward action", 0, rows, actions.size)[0])
        after = observer.observe(observer.space.clamped(dynamics.move(states, chosen)))
        assert self.task.reward_function is not None
        rewards = call_reward(self.task.reward_function, observer.observe(states), chosen, after)
        return fit_reward(dynamics.encoding, states, chosen, rewards, rows)

    def refit(
        self, replica: int, observer: Observer, data: Transitions, restart: bool = False
    ) -> MDP:
        """The model and the objective, starting from the replica's last."""
        old = (planner := self.previous(replica, observer)) and planner.mdp
        dynamics = self.fit_dynamics(observer, data, old and old.dynamics, restart)
        streams = self.streams[replica]
        objective = self.fit_objective(
            observer, dynamics, data, streams, old and old.objective, restart
        )
        return MDP(dynamics, objective, self.discount)

    def controller(self, replica: int | None = None) -> ModelBased:
        agents = self.agents if replica is None else [self.agents[replica]]
        return ModelBased(agents, self.task.actions.options(3, self.device)[0])

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [len(agent.planner.region()[1]) if agent else 0 for agent in self.agents]
        return torch.tensor(counts, device=self.device)

    def chart(self, replica: int) -> Chart | None:
        if (agent := self.agents[replica]) is None:
            return None
        observer, (box, points) = agent.observer, agent.planner.region()

        def move(observations: Tensor, actions: Tensor) -> Tensor:
            moved = agent.planner.mdp.dynamics.move(observer.states(observations), actions)
            return observer.observe(box.clamped(moved))

        return Chart(box, points, observer.observe, points, move)

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        held, logged = held_out(), self.task.logged
        reports = {
            replica: report(agent, self.data.replica(replica), held, self.fit_dynamics, logged)
            for replica, agent in enumerate(self.agents)
            if agent
        }
        self.errors = reports[0].errors if 0 in reports else None
        return summarise(reports, self.replicas)

    def warnings(self, findings: dict[str, Any]) -> list[str]:
        return findings.get("warnings", [])

    def get_extra_state(self) -> dict[str, Any]:
        stored = {"agents": pack(self.agents), "errors": pack(self.errors)}
        return {"data": self.data._asdict(), **stored}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.data, self.agents = Transitions(**state["data"]), unpack(state["agents"])
        self.errors = unpack(state["errors"])
