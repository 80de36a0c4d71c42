"""Policy iteration on the value GP: Rasmussen and Kuss (2003), section 2.4."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.search import Search, Tried, best_of
from torchkrl.gp.support import Factors, Support, contract
from torchkrl.gp.value import Interpolator, ValueFunction, Values
from torchkrl.gp.world import Controls, Outcome, States
from torchkrl.records import record

Model = Callable[[States, Controls], Outcome]

VALUE_STEPS = ("paper", "stabilised", "safe")
# Values are stable when none moves by more than this share of their range.
STABLE = 0.01
# Interpolation may overshoot the possible returns by this share of their range.
OVERSHOOT = 0.5
GROWTH_SWEEPS = 60


class DivergedError(Exception):
    pass


@record
class Plan:
    """`history` has the values at the start and after each iteration."""

    value: ValueFunction
    history: Float[Tensor, "iteration support"]
    stable: bool
    diverged: list[str]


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
        self, step: str, iterations: int, start: Values | None = None, bonus: Tensor | None = None
    ) -> Plan:
        """Try this value step and then each safer one. `bonus` adds to each outcome's reward."""
        diverged: list[str] = []
        for attempt in VALUE_STEPS[VALUE_STEPS.index(step) :]:
            try:
                value, history, stable = self._iterate(attempt, iterations, start, bonus)
            except (DivergedError, torch.linalg.LinAlgError):
                diverged.append(attempt)
            else:
                return Plan(value, torch.stack(history), stable, diverged)
        raise DivergedError

    def _option_weights(self, interpolator: Interpolator) -> Factors:
        if self._cached is None or self._cached[0] is not interpolator:
            self._cached = interpolator, interpolator.weights(*self.outcomes[:2])
        return self._cached[1]

    def _iterate(
        self, step: str, iterations: int, start: Values | None, bonus: Tensor | None
    ) -> tuple[ValueFunction, list[Values], bool]:
        outcomes = self.outcomes
        if bonus is not None:
            outcomes = outcomes._replace(reward=outcomes.reward + bonus)
        reuse = self._cached is not None and self._cached[0].step == step != "paper"
        interpolator = (
            self._cached[0] if reuse and self._cached else Interpolator.initial(self.support, step)
        )
        if start is None:
            start = outcomes.expected_reward.view(self.tried.shape[:2]).amax(1)
        history, stable = [start], False
        while True:
            if step == "paper":
                interpolator = interpolator.refitted(history[-1])
            value = ValueFunction(interpolator, history[-1])
            if stable or len(history) > iterations:
                break
            chosen, weights = self._improve(value, outcomes)
            discount = self.gamma * chosen.survival
            values = interpolator.evaluate(weights, discount, chosen.expected_reward)
            self._check_range(values, chosen)
            change = (values - history[-1]).abs().max()
            stable = bool(
                change <= STABLE * (values.max() - values.min()) + 1e-9 * values.abs().max()
            )
            history.append(values)
        self._check_growth(interpolator, weights, discount)
        return value, history, stable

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

    def _check_range(self, values: Values, chosen: Outcome) -> None:
        """No return lies outside those of staying for ever in the best or the worst step."""
        forever = chosen.expected_reward / (1 - self.gamma * chosen.survival)
        low, high = forever.min().clamp(max=0), forever.max().clamp(min=0)
        slack = OVERSHOOT * (high - low) + 1e-12
        if not ((values >= low - slack) & (values <= high + slack)).all():
            raise DivergedError

    def _check_growth(self, interpolator: Interpolator, weights: Factors, discount: Values) -> None:
        """The direct solve gives numbers even where the series that it sums diverges."""
        probe = torch.arange(len(discount), dtype=discount.dtype, device=discount.device).cos()
        norms = []
        for _ in range(GROWTH_SWEEPS):
            probe = discount * contract(weights, interpolator.coefficients(probe))
            norms.append(probe.norm())
        if not norms[-1] <= 2 * norms[GROWTH_SWEEPS // 2]:
            raise DivergedError
