"""The part that the GP learners share: fit a world to all the data, and plan in it."""

import importlib
import math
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
from torchkrl.gp.findings import imagined_findings, model_findings, model_warnings
from torchkrl.gp.learning import learn_world
from torchkrl.gp.planner import VALUE_STEPS, DivergedError
from torchkrl.gp.planning import Planning
from torchkrl.gp.search import Search
from torchkrl.gp.validation import ModelErrors, model_errors
from torchkrl.gp.world import World
from torchkrl.learners.base import Chart, Learner
from torchkrl.policies.planned import Planned
from torchkrl.records import pack, unpack

# Each keeps a dense matrix of this size squared, a few times over.
MOST_SUPPORT_POINTS, MOST_MODEL_POINTS = 5000, 3000
# Support points squared times options: the entries of a scattered planner's weights.
MOST_WEIGHTS = 100_000_000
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
        if seen.size > MOST_STATE_DIMS or actions.size > MOST_ACTION_DIMS:
            raise InputError(
                f"{self.name} handles up to {MOST_STATE_DIMS} observed and {MOST_ACTION_DIMS} "
                f"action coordinates, and this task has {seen.size} and {actions.size}. Use fewer."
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
        self._check_memory()
        self.data = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.agents: list[Agent | None] = [None] * self.replicas
        self.errors: ModelErrors | None = None  # Of replica 0, once the run has finished.

    @property
    def refinements(self) -> int:
        """Gradient steps on the action at each support point, in each sweep."""
        return 0

    def _check_memory(self) -> None:
        dims, options = self.task.observations.size, len(self.planning.planning.options)
        if self.planning.on_grid(dims):
            if self.planning.per_axis(dims) ** dims > MOST_SUPPORT_POINTS:
                raise InputError(
                    f"A grid on {dims} coordinates needs more than the limit of "
                    f"{MOST_SUPPORT_POINTS} support points. Use learner.support=scattered."
                )
        elif self.planning.count(dims) ** 2 * options > MOST_WEIGHTS:
            raise InputError(
                f"With {options} actions to plan over, the limit is "
                f"{math.isqrt(MOST_WEIGHTS // options)} scattered support points. "
                "Lower learner.support_points or learner.planning_actions."
            )

    def warm_up(self) -> None:
        importlib.import_module("torchkrl.gp.fitting")

    def update(self, transitions: Transitions) -> None:
        data = self.data = Transitions.join([self.data, transitions])
        # After a resume on hardware, the new rows do not follow on from the old.
        data.truncated[:, :-1] |= (data.next_states[:, :-1] != data.states[:, 1:]).any(-1)
        for replica in transitions.valid.any(1).nonzero()[:, 0].tolist():
            try:
                self.learn(replica, self.data.replica(replica))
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
        agents = [agent for agent in self.agents if agent]
        found: dict[str, Any] = {
            "iterations": [len(agent.plan.history) - 1 for agent in agents],
            "model_rows": [len(agent.world.dynamics.inputs) for agent in agents],
        }
        if agents and (held := held_out()) is not None:
            worlds = (
                [self.fit(held.rest, agents[0].world)] if held.rest else [a.world for a in agents]
            )
            each = [model_errors(world, held.test) for world in worlds]
            found |= model_findings(each, worlds[0].coordinates.space.names)
            self.errors = each[0]
        if agents and self.task.logged:
            seen = agents[0].world.coordinates.states(self.data.replica(0).states)
            found |= imagined_findings(agents[0], seen)
        return found

    def warnings(self, findings: dict[str, Any]) -> list[str]:
        said = model_warnings(findings)
        for replica, agent in enumerate(self.agents):
            whose = f"Replica {replica}: " if self.replicas > 1 else ""
            if agent and agent.plan.diverged:
                said.append(
                    f"{whose}Planning diverged with the {' and the '.join(agent.plan.diverged)} "
                    f"value step, so the policy is that of the {agent.interpolator.step} step."
                )
            if agent and not agent.plan.stable:
                said.append(
                    f"{whose}The values were still changing after {self.iterations} iterations. "
                    "Raise learner.iterations, or use learner.value_step=safe."
                )
        return said

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "data": self.data._asdict(),
            "agents": pack(self.agents),
            "errors": pack(self.errors),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.data, self.agents = Transitions(**state["data"]), unpack(state["agents"])
        self.errors = unpack(state["errors"])
