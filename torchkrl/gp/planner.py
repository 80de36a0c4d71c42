"""Policy iteration on the value GP: Rasmussen and Kuss (2003), section 2.4."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.guide import Quadratic
from torchkrl.gp.search import Search, Tried, best_of
from torchkrl.gp.support import Factors, Support, contract
from torchkrl.gp.value import Interpolator, ValueFunction, Values, interpolators
from torchkrl.gp.world import Controls, Outcome, States
from torchkrl.records import record

Model = Callable[[States, Controls], Outcome]

VALUE_STEPS = ("paper", "stabilised", "safe")
# Values are stable when none moves by more than this share of their range.
STABLE = 0.01
# Interpolation may overshoot the possible returns by this share of their range.
OVERSHOOT = 0.5
GROWTH_SWEEPS = 40
# Evaluation by sweeps looks this share of the horizon 1 / (1 - gamma) further each iteration.
SWEEP_HORIZON, MOST_SWEEPS = 0.25, 200


class DivergedError(Exception):
    pass


@record("plan")
class Plan:
    """`history` has the values at the start and after each iteration.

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


def worth(
    model: Model, value: ValueFunction, gamma: float, states: States, tried: Tried
) -> Float[Tensor, "point tried"]:
    outcome = predict_each(model, states, tried)
    future = value.expected(outcome.mean, outcome.variance)
    return backup(outcome, future, gamma).reshape(tried.shape[:2])


class Planner:
    """Predicts the outcome of every option at every support point once, for all sweeps."""

    def __init__(self, model: Model, support: Support, search: Search, gamma: float) -> None:
        self.model, self.support, self.search, self.gamma = model, support, search, gamma
        self.tried = search.options.expand(len(support), -1, -1)
        self.outcomes = predict_each(model, support.points, self.tried)
        self._cached: tuple[Interpolator, Factors] | None = None

    def plan(
        self,
        step: str,
        iterations: int,
        start: Values | None = None,
        guides: Sequence[Quadratic] = (),
        judge: Callable[[list[ValueFunction]], int] = lambda values: 0,
    ) -> Plan:
        """Take this value step or, if it diverges, the next safer one.

        Where a step has several interpolators, `judge` picks among their results.
        """
        diverged: list[str] = []
        for attempt in VALUE_STEPS[VALUE_STEPS.index(step) :]:
            plans = []
            for interpolator in interpolators(self.support, attempt, guides):
                with contextlib.suppress(DivergedError, torch.linalg.LinAlgError):
                    plans.append(Plan(*self.iterate(interpolator, iterations, start), diverged))
            if plans:
                return plans[judge([plan.value for plan in plans]) if len(plans) > 1 else 0]
            diverged.append(attempt)
        raise DivergedError

    def iterate(
        self,
        interpolator: Interpolator,
        iterations: int,
        start: Values | None = None,
        bonus: Tensor | float = 0.0,
    ) -> tuple[ValueFunction, Tensor, bool]:
        """The values, their history, and whether they settled. `bonus` adds to each reward."""
        outcomes = self.outcomes._replace(reward=self.outcomes.reward + bonus)
        if start is None:
            start = outcomes.expected_reward.view(self.tried.shape[:2]).amax(1)
        history, stable = [start], False
        while not stable and len(history) <= iterations:
            interpolator = interpolator.refitted(history[-1])
            chosen, weights = self._improve(ValueFunction(interpolator, history[-1]), outcomes)
            values = self._evaluate(interpolator, weights, chosen, history[-1])
            # A shift of all values together changes no action.
            tolerance = STABLE * _range(values) + 1e-9 * values.abs().max()
            stable = bool(_range(values - history[-1]) <= tolerance)
            history.append(values)
        if interpolator.direct:
            self._check_growth(interpolator, weights, self.gamma * chosen.survival)
        return ValueFunction(interpolator.refitted(values), values), torch.stack(history), stable

    def _option_weights(self, interpolator: Interpolator) -> Factors:
        if self._cached is None or self._cached[0] is not interpolator:
            self._cached = interpolator, interpolator.weights(*self.outcomes[:2])
        return self._cached[1]

    def _improve(self, value: ValueFunction, outcomes: Outcome) -> tuple[Outcome, Factors]:
        """The outcome of the greedy action at each support point, and its weights."""
        weights = self._option_weights(value.interpolator)
        worths = backup(outcomes, contract(weights, value.coefficients), self.gamma)
        worths = worths.view(self.tried.shape[:2])
        if not self.search.refinements:
            rows = torch.arange(0, worths.numel(), worths.shape[1], device=worths.device)
            rows += worths.argmax(1)
            return Outcome(*(part[rows] for part in outcomes)), [part[rows] for part in weights]
        points = self.support.points
        worth_of = partial(worth, self.model, value, self.gamma, points)
        chosen = self.model(points, self.search.refine(worth_of, *best_of(self.tried, worths))[0])
        return chosen, value.interpolator.weights(chosen.mean, chosen.variance)

    def _evaluate(
        self, interpolator: Interpolator, weights: Factors, chosen: Outcome, values: Values
    ) -> Values:
        rewards, discount = chosen.expected_reward, self.gamma * chosen.survival
        # No return lies outside those of staying for ever in the worst or the best step.
        low, high = (rewards / (1 - discount)).aminmax()
        slack = OVERSHOOT * (high.clamp(min=0) - low.clamp(max=0)) + 1e-12
        if interpolator.direct:
            solved = interpolator.solve(weights, discount, rewards)
            if ((solved >= low - slack) & (solved <= high + slack)).all():
                return solved
            if interpolator.step == "paper":
                raise DivergedError
            # Ripples in flat values can give an early policy whose series diverges. Sweeps move on.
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
