"""Orders, dead times and hidden lags that are worth trying, from the likelihood of linear laws."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from torchkrl.effort import effort
from torchkrl.models.memory.curve import SEGMENTS, Curve
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.priors import linear_prior
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import RATIOS, Estimate, Fit, steps_used

# A fit's cost grows with the cube of the readings. With more than these, the search uses one-step
# fits, and tries neither hidden lags nor curves.
FEW_READINGS = 4
# A curve and the dead times are each found given the other, up to so many times.
ALTERNATIONS = 3
# Each weight of a linear law needs this many steps of data.
STEPS_PER_WEIGHT = 4
# The fits that compare dead times look about this many steps ahead. Fits of one step would take
# the plant's noise for its dynamics, and whole runs are slow to converge.
REACH = 8.0
SHORTEST_LAG = 0.7
# The prior deviations of a curve's log slope: from one segment to the next, and in all.
BEND, LOG_SLOPE = 0.4, 1.5
# A curve is worth trying if it lowers the errors' variance by about this share.
CURVE_GAIN = 0.1


def ratio_for(reach: float, lags: Lags) -> float:
    """The Q / R at which a fit weighs predictions of about `reach` steps."""
    return max(reach ** (-2 * lags.order - 2), 1e-10)


def linear_fit(lags: Lags, series: Series, first: int = 0, start: Estimate | None = None) -> Fit:
    used = steps_used(lags, series, first)
    gp = linear_prior(lags, series, used)
    iterations = 3 if start else 6
    if start is None:
        start = Estimate.first(lags, series)
        for reach in (0.5, 2.0):
            start = Fit(lags, series, gp, start, ratio_for(reach, lags), used).converged(2).estimate
    return Fit(lags, series, gp, start, ratio_for(REACH, lags), used).converged(iterations)


class Search:
    """Every law is fitted on the same steps, so that their likelihoods compare."""

    def __init__(self, none: Lags, series: Series, feedthrough: list[int]) -> None:
        self.none, self.series, self.feedthrough = none, series, feedthrough
        self.few = none.readings <= FEW_READINGS
        self.longest = min(effort().longest_dead_time, series.typical_length // 4)
        count, encoding = len(none.dead_times), none.encoding
        shared = count - len(none.disturbances) if encoding.one_hot else 1
        # The columns of one numbered action share their dead time.
        self.groups = [list(range(shared)), *([i] for i in range(shared, count))]

    def fit(self, lags: Lags, like: Fit | None = None) -> Fit:
        if self.few:
            return linear_fit(lags, self.series, self.longest, like.estimate if like else None)
        series, used = self.series, steps_used(lags, self.series, self.longest)
        gp, estimate = linear_prior(lags, series, used), Estimate.first(lags, series)
        return Fit(lags, series, gp, estimate, RATIOS[0], used)

    def affordable(self, lags: Lags) -> bool:
        weights = lags.uncertain + len(lags.tapped) + 1
        steps = int(steps_used(lags, self.series, self.longest).sum())
        return lags.rows <= self.longest and STEPS_PER_WEIGHT * weights <= steps

    def dead_times(
        self,
        best: Fit,
        options: Callable[[int], Iterable[int]],
        refine: Callable[[Fit, list[int]], Fit] = lambda fit, group: fit,
    ) -> Fit:
        """For one input after another, the best among the `options` about its present one."""
        for group in self.groups:
            start = best
            for dead in (
                [0] if group[0] in self.feedthrough else options(start.lags.dead_times[group[0]])
            ):
                times = [dead if i in group else old for i, old in enumerate(start.lags.dead_times)]
                if (
                    dead >= 0
                    and (lags := replace(start.lags, dead_times=times)).rows <= self.longest
                ):
                    tried = refine(self.fit(lags, best), group)
                    best = min(best, tried, key=lambda fit: fit.deviance)
        return best

    def poles(self, start: Fit, group: list[int]) -> Fit:
        """With the likeliest time constant for these inputs."""
        from scipy.optimize import minimize_scalar  # Slow to import.

        fits = [start]

        def deviance(log_steps: float) -> float:
            pole = math.exp(-math.exp(-log_steps))
            poles = [pole if i in group else old for i, old in enumerate(start.lags.poles)]
            best = min(fits, key=lambda fit: fit.deviance)
            fits.append(self.fit(replace(start.lags, poles=poles), best))
            return min(fits[-1].deviance, 1e300)

        bounds = math.log(SHORTEST_LAG), math.log(max(self.series.typical_length / 8, 2))
        minimize_scalar(deviance, bounds=bounds, options={"xatol": 0.05})
        return min(fits, key=lambda fit: fit.deviance)

    def curved(self, start: Fit) -> Fit:
        """With the likeliest curves of the actuators, under a prior that they bend gradually."""
        from scipy.optimize import least_squares  # Slow to import.

        fit, (low, high) = start, self.none.encoding.actions.bounds(start.used.device)
        old = start.lags.curve
        logs = low.new_zeros(len(low), SEGMENTS) if old is None else old.values.diff().log()

        def with_curve(flat: np.ndarray) -> Lags:
            return replace(
                start.lags, curve=Curve.of(low, high, low.new_tensor(flat).view_as(logs))
            )

        def residuals(flat: np.ndarray) -> np.ndarray:
            tried = Fit(with_curve(flat), self.series, fit.gp, fit.estimate, fit.ratio, fit.used)
            errors = (tried.innovations / fit.misfit.sqrt()).flatten().nan_to_num(1e6).cpu()
            return np.r_[errors, np.diff(flat.reshape(logs.shape)).ravel() / BEND, flat / LOG_SLOPE]

        flat = (logs - logs.mean(1, keepdim=True)).flatten().cpu().numpy()
        for _ in range(2):
            flat = least_squares(residuals, flat, max_nfev=4, x_scale=1.0, method="dogbox").x
            fit = self.fit(with_curve(flat), fit)
        return fit

    def timed(self, lags: Lags) -> Fit:
        """Among all dead times. Each pass gains from the other inputs' in the one before."""
        fit = self.fit(lags)
        for _ in self.groups[:2]:
            fit = self.dead_times(fit, lambda _: range(0, self.longest + 1, 2))
        return self.dead_times(fit, lambda dead: (dead - 1, dead + 1))

    def stored(self, second: Lags) -> Iterator[Lags]:
        """With hidden lags in place of a second order."""
        if self.few and (self.series.age == 0).sum() <= effort().most_stretches_with_lags:
            lags = replace(second, order=0, taps=1, poles=[0.8] * len(second.dead_times))
            around = self.dead_times(self.fit(lags), lambda d: (d, d - 1, d + 1, d - 2), self.poles)
            yield (self.curved(around) if lags.curve else around).lags

    def higher(self, second: Lags, most: int) -> Iterator[Lags]:
        for order in range(2, min(most, -(-effort().most_order // second.readings)) + 1):
            if self.affordable(lags := replace(second, order=order, taps=order + 1)):
                yield self.dead_times(self.fit(lags), lambda d: range(d - 3, d)).lags

    def may_be_curved(self) -> bool:
        actions = self.none.encoding.actions
        levels = [len(column.unique()) for column in self.series.inputs.T[: actions.size]]
        few = self.few and actions.size <= effort().most_curves
        return few and actions.choices is None and min(levels) > 3


def structures(
    none: Lags, series: Series, feedthrough: list[int], thorough: bool
) -> Iterator[Lags]:
    """From simple to complex, each with its likeliest dead times. The first has no memory.

    Only a `thorough` search tries curves, and orders above 2.
    """
    yield none
    search = Search(none, series, feedthrough)
    if not search.affordable(none):
        return
    if (delayed := search.timed(none)).lags.rows:
        yield delayed.lags
    if not search.affordable(lags := replace(none, order=1, taps=2)):
        return
    second = search.timed(lags)
    yield from search.stored(second.lags)
    yield second.lags
    yield from search.higher(second.lags, effort().most_order if thorough else 2)
    if not (thorough and search.may_be_curved()):
        return
    curved = search.curved(second)
    if second.deviance - curved.deviance < CURVE_GAIN * second.used.sum():
        return
    # The straight law took some of the curve's effect for a dead time.
    for _ in range(ALTERNATIONS):
        before = curved.lags.dead_times
        curved = search.curved(search.dead_times(curved, lambda dead: range(dead - 4, dead + 3)))
        if curved.lags.dead_times == before:
            break
    if (delayed := search.timed(replace(none, curve=curved.lags.curve))).lags.rows:
        yield delayed.lags
    yield from search.stored(curved.lags)
    yield curved.lags
    yield from search.higher(curved.lags, 2)
