"""The part that the GP learners share: fit a world to all the data, and plan in it."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import InputError, TorchKRLError, check_choice, check_count, check_number
from torchkrl.gp import region
from torchkrl.gp.agent import Agent, Outlook
from torchkrl.gp.learning import learn_world
from torchkrl.gp.planner import VALUE_STEPS, DivergedError, Planner
from torchkrl.gp.search import Search
from torchkrl.gp.support import Support
from torchkrl.gp.termination import Fence
from torchkrl.gp.world import States, World
from torchkrl.learners.base import Chart, Learner
from torchkrl.policies.planned import Planned
from torchkrl.records import pack, unpack
from torchkrl.spaces import Space

# Each keeps a dense matrix of this size squared, a few times over.
MOST_SUPPORT_POINTS, MOST_MODEL_POINTS = 5000, 3000
# Support points squared times options: the entries of a scattered planner's weights.
MOST_WEIGHTS = 100_000_000
MOST_STATE_DIMS, MOST_ACTION_DIMS = 20, 4
GRID_DIMS = 2
# Rewards and endings are blurred by this share of the spacing, so that none slips between points.
BLUR = 0.3
# For tasks that do not discount their own return.
LONG_HORIZON = 0.99


@dataclass(eq=False, repr=False, kw_only=True)
class GPLearner(Learner):
    """docs/configuration.md describes the settings."""

    most_transitions = 10_000

    gamma: float | None = None
    support: str = "auto"
    support_points: int = 1000
    value_step: str = "stabilised"
    iterations: int = 10
    planning_actions: int = 9
    acting_actions: int = 21
    reward: str = "auto"
    model_points: int = 1000

    def check(self) -> None:
        if self.gamma is not None:
            check_number("learner.gamma", self.gamma, "[0, 1)")
        check_choice("learner.support", self.support, ["auto", "grid", "scattered"])
        check_choice("learner.value_step", self.value_step, VALUE_STEPS)
        check_choice("learner.reward", self.reward, ["auto", "learned"])
        check_count("learner.support_points", self.support_points, 9, MOST_SUPPORT_POINTS)
        check_count("learner.model_points", self.model_points, 10, MOST_MODEL_POINTS)
        check_count("learner.iterations", self.iterations)
        check_count("learner.planning_actions", self.planning_actions, 3, 1001)
        check_count("learner.acting_actions", self.acting_actions, 3, 1001)

    def build(self) -> None:
        seen, actions, model = self.task.observations, self.task.actions, self.task.model
        if seen.size > MOST_STATE_DIMS or actions.size > MOST_ACTION_DIMS:
            raise InputError(
                f"{self.name} handles up to {MOST_STATE_DIMS} observed and {MOST_ACTION_DIMS} action "
                f"coordinates, and this task has {seen.size} and {actions.size}. Use fewer."
            )
        self.planning = Search.over(actions, self.planning_actions, self.refinements, self.device)
        self.acting = Search.over(actions, self.acting_actions, 2, self.device)
        self._check_memory()
        own = model.discount if model is not None and model.discount < 1 else LONG_HORIZON
        self.discount = float(own if self.gamma is None else self.gamma)
        self.data = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.agents: list[Agent | None] = [None] * self.replicas

    @property
    def refinements(self) -> int:
        """Gradient steps on the action at each support point, in each sweep."""
        return 0

    def _check_memory(self) -> None:
        dims, options = self.task.observations.size, len(self.planning.options)
        if self._on_grid(dims):
            if self._per_axis(dims) ** dims > MOST_SUPPORT_POINTS:
                raise InputError(
                    f"A grid on {dims} coordinates needs more than the limit of "
                    f"{MOST_SUPPORT_POINTS} support points. Use learner.support=scattered."
                )
        elif self.support_points**2 * options > MOST_WEIGHTS:
            raise InputError(
                f"With {options} actions to plan over, the limit is "
                f"{math.isqrt(MOST_WEIGHTS // options)} scattered support points. "
                "Lower learner.support_points or learner.planning_actions."
            )

    def _on_grid(self, dims: int) -> bool:
        return self.support == "grid" or (self.support == "auto" and dims <= GRID_DIMS)

    def _per_axis(self, dims: int) -> int:
        return min(max(int(self.support_points ** (1 / dims) + 1e-9), 3), 200)

    def warm_up(self) -> None:
        importlib.import_module("torchkrl.gp.fitting")

    def update(self, transitions: Transitions) -> None:
        self.data = Transitions.join([self.data, transitions])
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

    def planner(
        self, replica: int, world: World, data: Transitions, distrust: float = 0.0
    ) -> tuple[Planner, Outlook]:
        """A planner over the part of the state space that matters, and its view of the world."""
        seen = world.coordinates.states(torch.cat([data.states, data.next_states]))
        support = self._support(replica, world, seen)
        blur = (BLUR * support.spacing).square() * (self.value_step != "paper")
        worst = self._worst_return(world, support, data)
        edges = []
        if distrust or data.terminated.any():
            edges = Fence.around(*region.open_sides(support.box, world), worst, seen)
        outlook = Outlook(world, blur, edges, distrust, worst)
        return Planner(outlook, support, self.planning, self.discount), outlook

    def _support(self, replica: int, world: World, seen: States) -> Support:
        space = world.coordinates.space
        box = space if self.task.model is not None else region.planning_box(world, seen)
        if self._on_grid(box.size):
            return Support.grid(box, self._per_axis(box.size), self.device)
        streams = self.streams[replica]
        if self.task.model is not None:
            cloud = box.spread(streams.uniform("cloud", 0, 10 * self.support_points, box.size)[0])
        else:
            cloud = region.imagined_states(world, box, seen, streams)
        return region.scattered_support(world, box, cloud, self.support_points)

    def _worst_return(self, world: World, support: Support, data: Transitions) -> float:
        """Never zero by default: where rewards are negative, that would be the best there is."""
        idle = self.planning.options[0].expand(len(support), -1)
        steps = torch.cat([world(support.points, idle).reward, data.rewards[~data.terminated]])
        endings = data.rewards[data.terminated].tolist()
        return min([float(steps.min()) / (1 - self.discount), *endings])

    def agent(self, planner: Planner, outlook: Outlook, plan: Any) -> Agent:
        box, spacing = planner.support.box, planner.support.spacing.tolist()
        low, high = region.open_sides(box, outlook.world)
        inset = [min(step, (box.high[d] - box.low[d]) / 10) for d, step in enumerate(spacing)]
        low = [bound + step for bound, step in zip(low, inset, strict=True)]
        high = [bound - step for bound, step in zip(high, inset, strict=True)]
        return Agent(
            outlook, plan, self.acting, self.discount, Space(box.names, low, high, box.angles)
        )

    def learn(self, replica: int, data: Transitions) -> None:
        raise NotImplementedError

    def controller(self, replica: int | None = None) -> Planned:
        agents = self.agents if replica is None else [self.agents[replica]]
        return Planned(agents, self.acting.options[0])

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [len(agent.plan.value.values) if agent else 0 for agent in self.agents]
        return torch.tensor(counts, device=self.device)

    def chart(self, replica: int) -> Chart | None:
        if (agent := self.agents[replica]) is None:
            return None
        support = agent.plan.value.interpolator.support
        return Chart(support.box, support.points, agent.world.coordinates.observe)

    def warnings(self) -> list[str]:
        said = []
        for replica, agent in enumerate(self.agents):
            whose = f"Replica {replica}: " if self.replicas > 1 else ""
            if agent and agent.plan.diverged:
                said.append(
                    f"{whose}Planning diverged with the {' and the '.join(agent.plan.diverged)} "
                    f"value step, so the policy is that of the {agent.plan.value.interpolator.step} step."
                )
            if agent and not agent.plan.stable:
                said.append(
                    f"{whose}The values were still changing after {self.iterations} iterations. "
                    "Raise learner.iterations, or use learner.value_step=safe."
                )
        return said

    def get_extra_state(self) -> dict[str, Any]:
        return {"data": self.data._asdict(), "agents": pack(self.agents)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.data, self.agents = Transitions(**state["data"]), unpack(state["agents"])
