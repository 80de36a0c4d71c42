"""Testing a model by free runs in blocks of time that its weights leave out."""

import math
from typing import NamedTuple

import torch

from torchkrl.effort import effort
from torchkrl.gp.regression import Weights
from torchkrl.gp.sparse import SparseGP
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import Runs
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.posterior import fit_at
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import FOLDS, steps_used
from torchkrl.models.response import radius

# The steps over which a controller needs its model most.
SHORT_RUN = 10
# Errors below this share of a reading's standard deviation are all as good as none.
NEGLIGIBLE = 0.002
# Rows times the readings squared on which models are tested, in so many stretches.
TEST_ENTRIES, STRETCHES = 30_000, 4
FEWEST_ROWS, FEWEST_STEPS = 600, 20
# A run lasts for so many of the slowest time constant.
SETTLING = 5.0


class Candidate(NamedTuple):
    """A model, and its weights with each block of time left out. A user's own has none."""

    model: LearnedDynamics
    by_fold: Weights | None


def candidate_of(model: LearnedDynamics, series: Series, smoothed: bool = False) -> Candidate:
    if not isinstance(model, GPLaw):
        return Candidate(model, None)
    model, gp = Narx.of(model), model.gp
    if smoothed or isinstance(gp, SparseGP):
        fit = fit_at(model, series)
        return Candidate(model, gp.weights + fit.weights_without() - fit.weights)
    changes = series.readings.roll(-1, 0) - series.readings
    inputs, targets = gp.standardised(model.lags.regressors(*model.lags.along(series)), changes)
    used, by_fold = steps_used(model.lags, series), []
    for block in torch.arange(len(used), device=used.device).tensor_split(FOLDS):
        rest = used.index_fill(0, block, False)
        by_fold.append(gp.given(inputs[rest], targets[rest]).weights)
    return Candidate(model, torch.stack(by_fold))


def short_error(runs: Runs, candidate: Candidate) -> float:
    """The mean logarithm over held-out runs, so that a few through a contact do not decide it."""
    runs = runs.shortened(SHORT_RUN)
    shares, counted = runs.errors(*candidate)[0] / (runs.spread + 1e-100), runs.counted[..., None]
    each = (shares.square() * counted).sum(1) / counted.sum(1)
    return float(((each + NEGLIGIBLE**2).log().mean() / 2).nan_to_num(math.inf))


def runs_in(series: Series, model: GPLaw | None = None) -> Runs:
    """Long enough for this model to settle, or to begin to run away."""
    rows = series.at_most(
        max(TEST_ENTRIES // series.readings.shape[1] ** 2, FEWEST_ROWS), STRETCHES
    )
    steps = float(effort().shortest_free_run)
    if model is not None:
        growth = radius(model) - 1
        needed = model.longest_dead_time + SETTLING / max(abs(growth), 1e-6)
        steps = max(needed, SHORT_RUN if growth > 0 else steps)
    return Runs.of(rows, FOLDS, int(min(steps, effort().longest_free_run)))


def can_test(lags: Lags, series: Series) -> bool:
    return bool(steps_used(lags, series).sum() >= FEWEST_STEPS and runs_in(series).counted.any())


def run_error(runs: Runs, candidate: Candidate) -> float:
    """As a share of a constant's, and the geometric mean over the readings."""
    errors = runs.rmse(runs.errors(*candidate)[0]).hypot(candidate.model.sensor.sqrt())
    shares = (errors / runs.spread)[runs.spread > 0].nan_to_num(math.inf) + NEGLIGIBLE
    return float(shares.log().mean().exp().nan_to_num(1.0))
