"""The covariance of a fitted law's weights, by Laplace's approximation at the model's noises."""

from dataclasses import replace

from torchkrl.gp.sparse import SparseGP
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import LEAST_NOISE, Estimate, Fit, smoothed, steps_used

# Entries of a fit's largest matrix.
MOST_ENTRIES = 25_000_000


def affordable(model: Narx, series: Series) -> Series:
    return series.at_most(MOST_ENTRIES // (model.readings**2 * model.centres))


def fit_at(model: Narx, series: Series) -> Fit:
    """The regression of these rows, linearised about the model's own estimate of them."""
    lags, least = model.lags, LEAST_NOISE * model.typical_change.square() + 1e-100
    true = smoothed(model, series)
    process, sensor = (model.process + least, model.sensor + 1e-100)
    slopes = model.change_and_slopes(*lags.along(true))[1][..., : lags.measured]
    estimate = Estimate(true.readings, slopes, process + sensor)
    return Fit(lags, series, model.gp, estimate, process / sensor, steps_used(lags, series))


def with_posterior(model: Narx, series: Series) -> Narx:
    """With the same mean. A GP of single steps has its posterior already."""
    if model.ratio is None:
        return model
    root = fit_at(model, affordable(model, series)).root()
    return replace(model, gp=SparseGP.of(model.gp, root))
