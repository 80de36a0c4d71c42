"""The settings of the GP learners that plan on a value GP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchkrl.envs.base import HeldOut
from torchkrl.errors import InputError, check_choice, check_count
from torchkrl.learners.gp import GPLearner
from torchkrl.planners.search import ActionSearch
from torchkrl.planners.value.interpolation import VALUE_STEPS
from torchkrl.planners.value.policy_iteration import MOST_SUPPORT_POINTS, PolicyIteration

# Each Newton step searches a quarter as wide, so two are finer than any actuator.
ACTING_REFINEMENTS = 2


@dataclass(eq=False, repr=False, kw_only=True)
class GPValueLearner(GPLearner):
    """`refinements` counts the Newton steps on each support point's action in an improvement."""

    refinements = 0

    support: str = "auto"
    support_points: int | None = 625
    value_step: str = "stabilised"
    iterations: int = 10
    planning_actions: int = 9
    acting_actions: int = 21

    def check(self) -> None:
        super().check()
        if self.memory != 0:
            raise InputError(f"{self.name} has no memory. Use learner=gp_mpc for hidden state.")
        check_choice("learner.support", self.support, ["auto", "grid", "scattered"])
        check_choice("learner.value_step", self.value_step, VALUE_STEPS)
        if self.support_points is not None:
            check_count("learner.support_points", self.support_points, 9, MOST_SUPPORT_POINTS)
        check_count("learner.iterations", self.iterations)
        check_count("learner.planning_actions", self.planning_actions, 3, 1001)
        check_count("learner.acting_actions", self.acting_actions, 3, 1001)

    def build(self) -> None:
        super().build()
        seen, actions = self.task.observations, self.task.actions
        self.planning = PolicyIteration(
            self.support,
            self.support_points,
            self.value_step,
            self.iterations,
            ActionSearch.over(actions, self.planning_actions, self.refinements, self.device),
            ActionSearch.over(actions, self.acting_actions, ACTING_REFINEMENTS, self.device),
            seen if self.task.model is not None else None,
        )
        # Before any data, every column that could be a cosine or a sine is taken for one.
        declared = {dim for pair in seen.pairs for dim in pair}
        could = sum(
            self.task.logged or dim in declared or max(-seen.low[dim], seen.high[dim]) < 2
            for dim in set(range(seen.size)) - set(seen.angles)
        )
        self.planning.check_memory(seen.size - could // 2 * (self.task.model is None))

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        planners: list[Any] = [agent.planner for agent in self.agents if agent]
        iterations = [len(planner.solution.history) - 1 for planner in planners]
        return {"iterations": iterations} | super().findings(held_out)
