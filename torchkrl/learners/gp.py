"""The part that the GP learners share: fit a world to all the data, and plan in it."""

import importlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.errors import InputError, TorchKRLError, check_choice, check_count, check_number
from torchkrl.gp.agent import Agent
from torchkrl.gp.findings import report, summarise
from torchkrl.gp.learning import learn_world
from torchkrl.gp.outliers import without_outliers
from torchkrl.gp.planner import VALUE_STEPS, DivergedError
from torchkrl.gp.planning import MOST_SUPPORT_POINTS, Planning
from torchkrl.gp.search import Search
from torchkrl.gp.validation import ModelErrors
from torchkrl.gp.world import World
from torchkrl.learners.base import Chart, Learner
from torchkrl.policies.planned import Planned
from torchkrl.records import pack, unpack

# A dense matrix of this size squared is kept a few times over.
MOST_MODEL_POINTS = 3000
MOST_STATE_DIMS, MOST_ACTION_DIMS = 20, 4
ACTING_REFINEMENTS = 2
# For tasks that do not discount their own return.
LONG_HORIZON = 0.99


@dataclass(eq=False, repr=False, kw_only=True)
class GPLearner(Learner):
    """docs/configuration.md describes the settings."""

    most_transitions = 10_000

    gamma: float | None = None
    support: str = "auto"
    support_points: int | None = 625
    value_step: str = "stabilised"
    iterations: int = 10
    planning_actions: int = 9
    acting_actions: int = 21
    reward: str = "auto"
    model_points: int = 500

    def check(self) -> None:
        if self.gamma is not None:
            check_number("learner.gamma", self.gamma, "[0, 1)")
        check_choice("learner.support", self.support, ["auto", "grid", "scattered"])
        check_choice("learner.value_step", self.value_step, VALUE_STEPS)
        check_choice("learner.reward", self.reward, ["auto", "learned"])
        if self.support_points is not None:
            check_count("learner.support_points", self.support_points, 9, MOST_SUPPORT_POINTS)
        check_count("learner.model_points", self.model_points, 10, MOST_MODEL_POINTS)
        check_count("learner.iterations", self.iterations)
        check_count("learner.planning_actions", self.planning_actions, 3, 1001)
        check_count("learner.acting_actions", self.acting_actions, 3, 1001)

    def build(self) -> None:
        seen, actions, model = self.task.observations, self.task.actions, self.task.model
        continuous = actions.size if actions.choices is None else 0
        if seen.size > MOST_STATE_DIMS or continuous > MOST_ACTION_DIMS:
            raise InputError(
                f"{self.name} handles up to {MOST_STATE_DIMS} observed and {MOST_ACTION_DIMS} "
                f"continuous action coordinates, and this task has {seen.size} and {continuous}. "
                "Use fewer."
            )
        own = model.discount if model is not None and model.discount < 1 else LONG_HORIZON
        self.planning = Planning(
            float(own if self.gamma is None else self.gamma),
            self.support,
            self.support_points,
            self.value_step,
            self.iterations,
            Search.over(actions, self.planning_actions, self.refinements, self.device),
            Search.over(actions, self.acting_actions, ACTING_REFINEMENTS, self.device),
            seen if model is not None else None,
        )
        self.planning.check_memory(self._fewest_dims())
        self.data = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.agents: list[Agent | None] = [None] * self.replicas
        self.errors: ModelErrors | None = None  # Of replica 0, once the run has finished.

    @property
    def refinements(self) -> int:
        """Gradient steps on the action at each support point, in each sweep."""
        return 0

    def _fewest_dims(self) -> int:
        """Coordinates of the state, if all columns that could be a cosine and a sine are."""
        seen = self.task.observations
        if self.task.model is not None:
            return seen.size
        bounded = [max(-low, high) < 2 for low, high in zip(seen.low, seen.high, strict=True)]
        declared = {dim for pair in seen.pairs for dim in pair}
        lines = set(range(seen.size)) - set(seen.angles)
        could = sum(bounded[dim] or dim in declared or self.task.logged for dim in lines)
        return seen.size - could // 2

    def warm_up(self) -> None:
        importlib.import_module("torchkrl.gp.fitting")

    def update(self, transitions: Transitions) -> None:
        data = self.data = Transitions.join([self.data, transitions])
        # After a resume on hardware, the new rows do not follow on from the old.
        data.truncated[:, :-1] |= (data.next_states[:, :-1] != data.states[:, 1:]).any(-1)
        for replica in transitions.valid.any(1).nonzero()[:, 0].tolist():
            try:
                self.learn(replica, without_outliers(self.data.replica(replica)))
            except DivergedError:
                raise TorchKRLError(
                    "Planning diverged under every value step, so the model's predictions are not "
                    "finite. Check the scale of the rewards and observations."
                ) from None

    def fit(self, data: Transitions, previous: World | None = None) -> World:
        known = self.task.reward if self.reward == "auto" else None
        return learn_world(self.task, data, known, self.model_points, previous)

    @abstractmethod
    def learn(self, replica: int, data: Transitions) -> None:
        """Make this replica's agent from all its data."""

    def controller(self, replica: int | None = None) -> Planned:
        agents = self.agents if replica is None else [self.agents[replica]]
        return Planned(agents, self.planning.acting.options[0])

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [len(agent.plan.value.values) if agent else 0 for agent in self.agents]
        return torch.tensor(counts, device=self.device)

    def chart(self, replica: int) -> Chart | None:
        if (agent := self.agents[replica]) is None:
            return None
        support = agent.interpolator.support
        world, coordinates = agent.world, agent.world.coordinates

        def move(observations: Tensor, actions: Tensor) -> Tensor:
            mean = world(coordinates.states(observations), actions, sure=True).mean
            return coordinates.observe(support.box.clamped(mean))

        return Chart(support.box, support.points, coordinates.observe, support.points, move)

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        held = held_out()
        reports = {
            replica: report(agent, self.data.replica(replica), held, self.fit, self.task.logged)
            for replica, agent in enumerate(self.agents)
            if agent
        }
        self.errors = reports[0].errors if 0 in reports else None
        agents = [agent for agent in self.agents if agent]
        return {
            "iterations": [len(agent.plan.history) - 1 for agent in agents],
            "model_rows": [len(agent.world.dynamics.inputs) for agent in agents],
            **summarise(list(reports.values())),
            "warnings": [
                f"Replica {replica}: " * (self.replicas > 1) + warning
                for replica, each in reports.items()
                for warning in each.warnings
            ],
        }

    def warnings(self, findings: dict[str, Any]) -> list[str]:
        return findings.get("warnings", [])

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "data": self.data._asdict(),
            "agents": pack(self.agents),
            "errors": pack(self.errors),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.data, self.agents = Transitions(**state["data"]), unpack(state["agents"])
        self.errors = unpack(state["errors"])
