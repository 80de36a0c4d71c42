"""Choosing a model with memory by its free runs on blocks of time that it was not fitted on."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from torchkrl.effort import effort
from torchkrl.gp.regression import GaussianProcess, Weights
from torchkrl.models.gp_dynamics import GPDynamics
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import Runs
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.posterior import affordable, with_posterior
from torchkrl.models.memory.priors import NO_SIGNAL, fitted_prior, on_centres, smooth_prior
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import Fit, steps_used
from torchkrl.models.memory.structure import FEW_READINGS, linear_fit, ratio_for

FOLDS = 5
# A score also counts the first so many steps, since a long run of an unstable plant says little.
SHORT_RUN = 10
# Errors below this share of a reading's standard deviation are all as good as none.
NEGLIGIBLE = 0.002
# To be chosen, a more complex prior, structure, or any memory at all must cut the error by so much.
GAIN, STRUCTURE_GAIN, FIRST_GAIN = 0.03, 0.06, 0.15
FINALISTS = 2
# The steps ahead that the longest-sighted fit weighs.
FAR_REACH = 30.0
# Readings times rows on which the choices are made.
CHOICE_ENTRIES = 4000
# All readings' weights are solved for together, so they share a budget.
MOST_CENTRES, MOST_WEIGHTS = 60, 320
FEWEST_CHOICE_ROWS, FEWEST_STEPS = 600, 20


class Candidate(NamedTuple):
    """`score` is the mean logarithm of the held-out errors, in standard deviations.

    A one-step GP has no `fit`. A user's own model has no weights `by_fold` either.
    """

    model: LearnedDynamics
    by_fold: Weights | None
    score: float
    fit: Fit | None


class Chosen(NamedTuple):
    """The model, and what tests it: the runs, its own candidate, and the best linear one."""

    model: LearnedDynamics
    runs: Runs
    best: Candidate
    linear: Candidate


def _scored(
    runs: Runs, model: LearnedDynamics, by_fold: Weights | None, fit: Fit | None = None
) -> Candidate:
    shares = runs.errors(model, by_fold)[0] / (runs.spread + 1e-100)
    counted = runs.counted[:, :SHORT_RUN, None]
    # A few runs through a contact must not decide the short ones, but any that diverges counts.
    each = (shares[:, :SHORT_RUN].square() * counted).sum(1) / counted.sum(1)
    short, whole = ((x + NEGLIGIBLE**2).log().mean() / 2 for x in (each, runs.rmse(shares) ** 2))
    return Candidate(model, by_fold, float((short + 2 * whole).nan_to_num(math.inf)) / 3, fit)


def as_model(fit: Fit) -> Narx:
    """Its mean. `with_posterior` adds the covariance, to the few models that are kept."""
    gp = fit.gp.with_weights(fit.weights)
    return Narx(fit.lags, gp, *fit.likeliest_noise(), float(fit.ratio))


def _candidate(runs: Runs, fit: Fit) -> Candidate:
    return _scored(runs, as_model(fit), fit.weights_without(FOLDS), fit)


def _refitted(fit: Fit, gp: GaussianProcess, ratio: float) -> Fit:
    start = Fit(fit.lags, fit.series, gp, fit.estimate, ratio, fit.used)
    return start.converged(effort().smoothing_iterations)


def _likeliest_ratio(model: LearnedDynamics) -> float:
    return float((model.process / model.sensor).log().mean().exp())


def _simplest_good(candidates: list[Candidate], gain: float = GAIN) -> Candidate:
    enough = min(each.score for each in candidates) - math.log(1 - gain)
    return next(each for each in candidates if each.score <= enough)


def _best_straight(linear: list[Candidate]) -> Candidate:
    straight = (each for each in linear if each.model.lags.curve is None)
    return min(straight, key=lambda each: each.score)


def _linear(runs: Runs, lags: Lags) -> Candidate:
    fit = linear_fit(lags, runs.series)
    far = _refitted(fit, fit.gp, ratio_for(FAR_REACH, lags))
    likely = _refitted(fit, fit.gp, _likeliest_ratio(as_model(fit)))
    return min((_candidate(runs, each) for each in (likely, far)), key=lambda each: each.score)


def _centres(fit: Fit, most: int) -> int:
    """No fewer than a linear law needs."""
    return max(min(most, MOST_CENTRES, MOST_WEIGHTS // fit.lags.readings), fit.inputs.shape[1] + 5)


def _nonlinear(runs: Runs, linear: Candidate, most_centres: int) -> Iterator[Candidate]:
    """From the gentlest prior to the fitted one, each with the likeliest noise and as a run."""
    start = linear.fit
    assert start is not None
    centres, far = _centres(start, most_centres), ratio_for(FAR_REACH, start.lags)
    priors = [smooth_prior(start, centres, signal) for signal in effort().signal_variances]
    fit, ratio = start, _likeliest_ratio(linear.model)
    for gp in [*priors, None]:
        fit = _refitted(fit, gp or fitted_prior(fit, centres), ratio)
        yield (likely := _candidate(runs, fit))
        if ratio > 10 * far:
            yield _candidate(runs, _refitted(start, fit.gp, far))
        ratio = _likeliest_ratio(likely.model)


def _one_step(runs: Runs, dynamics: GPLaw) -> Candidate:
    """The GP of single steps, which can afford more centres."""
    model, series, gp = Narx.of(dynamics), runs.series, dynamics.gp
    changes = series.readings.roll(-1, 0) - series.readings
    inputs, targets = gp.standardised(model.lags.regressors(*model.lags.along(series)), changes)
    used, by_fold = steps_used(model.lags, series), []
    for block in torch.arange(len(used), device=used.device).tensor_split(FOLDS):
        rest = used.index_fill(0, block, False)
        by_fold.append(gp.given(inputs[rest], targets[rest]).weights)
    return _scored(runs, model, torch.stack(by_fold))


def runs_in(series: Series) -> Runs:
    entries = CHOICE_ENTRIES // series.readings.shape[1]
    return Runs.of(series.at_most(max(entries, FEWEST_CHOICE_ROWS)), FOLDS)


def can_test(lags: Lags, series: Series) -> bool:
    return bool(steps_used(lags, series).sum() >= FEWEST_STEPS and runs_in(series).counted.any())


def _finalists(linear: list[Candidate]) -> list[int]:
    """The structures that get a nonlinear law: the first, and those whose linear law does best.

    Extra lags and curves give a linear law a head start, so the simplest structure that has any
    memory is among them, and so is the best with no curve.
    """
    helpful = [i for i, each in enumerate(linear) if each.score < linear[0].score - STRUCTURE_GAIN]
    ranked = sorted(helpful, key=lambda i: linear[i].score + i * GAIN)
    if linear[0].model.lags.readings > FEW_READINGS:
        return [0, *ranked[:1]]
    straight = [i for i in ranked if linear[i].model.lags.curve is None]
    return sorted({0, *helpful[:1], *ranked[:FINALISTS], *straight[:1]})


def choose(
    tried: Callable[[Series], Iterable[Lags]],
    series: Series,
    most_centres: int,
    one_step: GPDynamics | None = None,
) -> Chosen:
    """The simplest of the structures that predicts about as well as any. The first is favoured."""
    runs = runs_in(series)
    linear = [_linear(runs, lags) for lags in tried(runs.series)]
    bests, many = [], series.readings.shape[1] > FEW_READINGS
    for index in _finalists(linear):
        candidates = [linear[index]]
        if one_step is not None and not linear[index].model.lags.remembers:
            candidates.append(_one_step(runs, one_step))
        exact = linear[index].score < math.log(NEGLIGIBLE) + GAIN
        if not (exact or (many and len(candidates) > 1)):
            candidates += _nonlinear(runs, linear[index], most_centres)
        bests.append(_simplest_good(candidates))
    best = _simplest_good(
        [bests[0], _simplest_good(bests[1:] or bests, STRUCTURE_GAIN)], FIRST_GAIN
    )
    model = best.model
    assert isinstance(model, Narx)
    best = best._replace(model=(model := with_posterior(model, runs.series)))
    if best.fit is not None and runs.series is not series:
        model = with_posterior(as_model(refit(model, series)), series)
    return Chosen(model, runs, best, _best_straight(linear))


def tested(
    model: LearnedDynamics, series: Series, rivals: Callable[[Series], Iterable[Lags]]
) -> Chosen:
    """A model that is already chosen, beside the best linear law of these structures."""
    runs = runs_in(series)
    if isinstance(model, Narx) and model.ratio is not None:
        fit = refit(model, runs.series)
        refitted = with_posterior(as_model(fit), runs.series)
        best = _scored(runs, refitted, fit.weights_without(FOLDS), fit)
    else:
        best = _one_step(runs, model) if isinstance(model, GPLaw) else _scored(runs, model, None)
    linear = [_linear(runs, lags) for lags in rivals(runs.series)]
    return Chosen(model, runs, best, _best_straight(linear))


def refit(model: Narx, series: Series) -> Fit:
    """On other rows, with the same structure and prior."""
    lags, like = model.lags, model.gp
    assert model.ratio is not None
    start = linear_fit(lags, affordable(model, series))
    if like.prior.signal.max() <= NO_SIGNAL:
        return _refitted(start, start.gp, model.ratio)
    prior = replace(
        like.prior, lengths=like.prior.lengths * like.input_scale / start.gp.input_scale
    )
    centres = max(len(like.inputs), _centres(start, MOST_CENTRES))
    return _refitted(start, on_centres(start, prior, centres), model.ratio)
