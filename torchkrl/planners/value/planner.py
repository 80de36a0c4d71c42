"""The greedy policy of a value function."""

from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.planners.base import MDP, Planner, PlannerState
from torchkrl.planners.search import ActionSearch, Tried, best_of
from torchkrl.planners.value.bellman import Solution, action_values
from torchkrl.planners.value.moments import ReturnMoments
from torchkrl.planners.value.support import Support
from torchkrl.records import record
from torchkrl.spaces import Space, wrap_axes

# States searched at once, which bounds the memory.
CHUNK = 256


@record("value_planner")
class ValuePlanner(Planner):
    """Takes the action of the highest value in `shaped`, which is `mdp` smoothed and penalised.

    Outside `bounds`, values have no slope, so it acts as at the nearest state inside. Given
    `trusted` support points, it likewise keeps within a spacing of the nearest of those.
    """

    mdp: MDP
    shaped: MDP
    solution: Solution
    search: ActionSearch
    bounds: Space
    trusted: States | None

    @property
    def support(self) -> Support:
        return self.solution.value.interpolator.support

    def _untrusted_part(self, states: States) -> States:
        if self.trusted is None:
            return torch.zeros_like(states)
        spacing = self.support.spacing
        offsets = wrap_axes(states[:, None] - self.trusted, self.bounds.angles)
        offset, _ = best_of(offsets, -(offsets / spacing).square().sum(-1))
        return offset - offset.clamp(-spacing, spacing)

    def greedy(self, states: States) -> Controls:
        value, excess = self.solution.value, self._untrusted_part(states)
        states = states - excess
        # Out there no action is familiar. Caution would only repeat those that led the log to its
        # edge, which point outwards.
        caution = (1 - (excess / self.support.spacing).abs().sum(1, keepdim=True)).clamp(min=0.0)
        if not value.interpolator.extrapolates:
            states = self.bounds.clamped(states)

        def values_of(tried: Tried) -> Tensor:
            step = partial(self.shaped, caution=caution.expand(-1, tried.shape[1]).flatten())
            return action_values(step, value, self.mdp.gamma, states, tried)

        return self.search(values_of, states.shape[0])[0]

    def act(self, states: States, state: PlannerState) -> tuple[Controls, PlannerState]:
        return self.greedy(states), state

    def value(self, states: States) -> Numbers:
        return self.solution.value.expected(states, torch.zeros_like(states))

    def region(self) -> tuple[Space, States]:
        return self.support.box, self.support.points

    def is_outside(self, states: States) -> Bool[Tensor, "point"]:
        beyond = (states - self.support.box.clamped(states)).abs() > self.support.spacing
        return (beyond | (self._untrusted_part(states) != 0)).any(1)

    @cached_property
    def moments(self) -> ReturnMoments:
        def policy(states: States) -> Controls:
            return torch.cat([self.greedy(part) for part in states.split(CHUNK)])

        return ReturnMoments(self.mdp, policy, self.support)

    def return_moments(self, states: States) -> Float[Tensor, "point 2"]:
        return self.moments(states)

    def warnings(self) -> list[str]:
        solution, said = self.solution, []
        if solution.diverged:
            said.append(
                f"Planning diverged with the {' and the '.join(solution.diverged)} value step, so "
                f"the policy is that of the {solution.value.interpolator.step} step."
            )
        if not solution.stable:
            said.append(
                f"The values were still changing after {len(solution.history) - 1} iterations. "
                "Raise learner.iterations, or use learner.value_step=safe."
            )
        return said
