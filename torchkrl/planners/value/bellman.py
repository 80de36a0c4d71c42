"""Policy iteration on the value GP: Rasmussen and Kuss (2003), section 2.4."""

import math
from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.objectives.objective import Outcome
from torchkrl.planners.base import MDP
from torchkrl.planners.search import ActionSearch, Tried, best_of
from torchkrl.planners.value.interpolation import Interpolator, ValueFunction, Values
from torchkrl.planners.value.support import Factors, Support, contract
from torchkrl.records import record

Model = Callable[[States, Controls], Outcome]

# Values are stable when none moves by more than this share of their range.
STABLE = 0.01
# Interpolation may overshoot the possible returns by this share of their range.
OVERSHOOT = 0.5
# Enough for a growth of 4% a sweep to double a probe in their second half.
GROWTH_SWEEPS = 40
# Evaluation by sweeps looks this share of the horizon 1 / (1 - gamma) further each iteration.
SWEEP_HORIZON, MOST_SWEEPS = 0.25, 200


class DivergedError(Exception):
    """The values of a policy have no limit under this interpolator."""


@record("solution")
class Solution:
    """The result of policy iteration, with the values at the start and after each iteration.

    `diverged` names the value steps that were given up.
    """

    value: ValueFunction
    history: Float[Tensor, "iteration support"]
    stable: bool
    diverged: list[str]


def _range(values: Values) -> Tensor:
    return values.max() - values.min()


def predict_each(model: Model, states: States, tried: Tried) -> Outcome:
    """The outcomes of several actions in each state, flattened with the actions fastest."""
    repeated = states[:, None].expand(-1, tried.shape[1], -1)
    return model(repeated.flatten(0, 1), tried.flatten(0, 1))


def backup(outcome: Outcome, future: Tensor, gamma: float) -> Tensor:
    """R + gamma P(going on) E V(s')"""
    return torch.addcmul(outcome.expected_reward, outcome.survival, future, value=gamma)


def action_values(
    model: Model, value: ValueFunction, gamma: float, states: States, tried: Tried
) -> Float[Tensor, "point tried"]:
    outcome = predict_each(model, states, tried)
    future = value.expected(outcome.mean, outcome.variance)
    return backup(outcome, future, gamma).reshape(tried.shape[:2])


class Bellman:
    """The Bellman operator at the support points. It predicts each option's outcome just once."""

    def __init__(self, mdp: MDP, support: Support, search: ActionSearch) -> None:
        self.mdp, self.support, self.search, self.gamma = mdp, support, search, mdp.gamma
        self.tried = search.options.expand(len(support), -1, -1)
        self.outcomes = predict_each(mdp, support.points, self.tried)
        self._cached: tuple[Interpolator, Factors] | None = None

    def iterate(
        self,
        interpolator: Interpolator,
        iterations: int,
        start: Values | None = None,
        bonus: Tensor | float = 0.0,
    ) -> Solution:
        """Improve and evaluate until the values are stable. `bonus` adds to each reward."""
        outcomes = self.outcomes._replace(reward=self.outcomes.reward + bonus)
        if start is None:
            start = outcomes.expected_reward.view(self.tried.shape[:2]).amax(1)
        history, stable, direct = [start], False, interpolator.direct
        while not stable and len(history) <= iterations:
            interpolator = interpolator.refitted(history[-1])
            chosen, weights = self._improve(ValueFunction(interpolator, history[-1]), outcomes)
            solved = self._solve(interpolator, weights, chosen) if direct else None
            if solved is None and interpolator.step == "paper":
                raise DivergedError
            # Ripples in flat values can give early policies whose series diverge. Sweeps move on.
            direct = solved is not None
            values = (
                self._sweep(interpolator, weights, chosen, history[-1])
                if solved is None
                else solved
            )
            # A shift of all values together changes no action.
            tolerance = STABLE * _range(values) + 1e-9 * values.abs().max()
            stable = bool(_range(values - history[-1]) <= tolerance)
            history.append(values)
        if interpolator.direct:
            self._check_growth(interpolator, weights, self.gamma * chosen.survival)
        value = ValueFunction(interpolator.refitted(values), values)
        return Solution(value, torch.stack(history), stable, [])

    def _option_weights(self, interpolator: Interpolator) -> Factors:
        if self._cached is None or self._cached[0] is not interpolator:
            self._cached = interpolator, interpolator.weights(*self.outcomes[:2])
        return self._cached[1]

    def _improve(self, value: ValueFunction, outcomes: Outcome) -> tuple[Outcome, Factors]:
        """The outcome of the greedy action at each support point, and its weights."""
        weights = self._option_weights(value.interpolator)
        q = backup(outcomes, contract(weights, value.coefficients), self.gamma)
        q = q.view(self.tried.shape[:2])
        if not self.search.refinements:
            rows = torch.arange(0, q.numel(), q.shape[1], device=q.device)
            rows += q.argmax(1)
            return Outcome(*(part[rows] for part in outcomes)), [part[rows] for part in weights]
        points = self.support.points
        values_of = partial(action_values, self.mdp, value, self.gamma, points)
        chosen = self.mdp(points, self.search.refine(values_of, *best_of(self.tried, q))[0])
        return chosen, value.interpolator.weights(chosen.mean, chosen.variance)

    def _limits(self, chosen: Outcome) -> tuple[Values, Values, Tensor, Tensor]:
        """Rewards and discounts, and the returns of staying for ever in the worst or best step."""
        rewards, discount = chosen.expected_reward, self.gamma * chosen.survival
        return rewards, discount, *(rewards / (1 - discount)).aminmax()

    def _solve(
        self, interpolator: Interpolator, weights: Factors, chosen: Outcome
    ) -> Values | None:
        """The policy's values, unless they are far outside the possible returns."""
        rewards, discount, low, high = self._limits(chosen)
        values = interpolator.solve(weights, discount, rewards)
        slack = OVERSHOOT * (high.clamp(min=0) - low.clamp(max=0)) + 1e-12
        return values if ((values >= low - slack) & (values <= high + slack)).all() else None

    def _sweep(
        self, interpolator: Interpolator, weights: Factors, chosen: Outcome, values: Values
    ) -> Values:
        rewards, discount, low, high = self._limits(chosen)
        for _ in range(min(math.ceil(SWEEP_HORIZON / (1 - self.gamma)), MOST_SWEEPS) + 3):
            future = contract(weights, interpolator.coefficients(values))
            values = torch.addcmul(rewards, discount, future).clamp(low, high)
        if not values.isfinite().all():
            raise DivergedError
        return values

    def _check_growth(self, interpolator: Interpolator, weights: Factors, discount: Values) -> None:
        """The direct solve gives numbers even where the series that it sums diverges."""
        probe = torch.arange(len(discount), dtype=discount.dtype, device=discount.device).cos()
        norms = []
        for _ in range(GROWTH_SWEEPS):
            probe = discount * contract(weights, interpolator.coefficients(probe))
            norms.append(probe.norm())
        if not norms[-1] <= 2 * norms[GROWTH_SWEEPS // 2]:
            raise DivergedError
