"""The GP on whose kernels a model with memory is built: linear, or with fitted length scales."""

import dataclasses

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess, Hyperparameters
from torchkrl.gp.subsets import informative_rows
from torchkrl.gp.training import FIT_ROWS, LEAST_NOISE
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import Fit

# So wide that the data alone decides a linear law.
LINEAR_VARIANCE, NO_SIGNAL = 100.0, 1e-30
# In input scales. A free run leaves the rows behind, and shorter lengths would not carry it.
LEAST_LENGTH = 1.0
# Length scales are fitted on this many stretches, each long enough for the noise to cancel.
STRETCHES = 5
# The length scale of a law that bends gently.
SMOOTH_LENGTH = 4.0


def linear_prior(lags: Lags, series: Series, used: Bool[Tensor, "row"]) -> GaussianProcess:
    """A trend alone, on as many centres as it has terms."""
    inputs = lags.regressors(*lags.along(series))[used]
    changes = (series.readings.roll(-1, 0) - series.readings)[used]
    size, ones = inputs.shape[1], torch.ones_like(changes[0])
    centres = torch.cat([inputs.new_ones(size).diag(), 0 * inputs[:1]])
    trend = LINEAR_VARIANCE * ones.outer(inputs.new_ones(size + 1))
    prior = Hyperparameters(
        torch.ones_like(trend[:, 1:]), NO_SIGNAL * ones, trend, LEAST_NOISE * ones
    )
    frame = (
        inputs.mean(0),
        lags.encoding.scale(inputs),
        changes.mean(0),
        changes.std(0, correction=0),
    )
    return GaussianProcess(centres, 0 * ones.repeat(size + 1, 1), *frame, prior)


def fitted_prior(fit: Fit, centres: int, warm: Hyperparameters | None = None) -> GaussianProcess:
    """By the marginal likelihood of the steps, with the errors' covariance that `fit` found."""
    from torchkrl.gp.fitting import fit_hyperparameters  # Policies load without GPyTorch.

    gp, used = fit.gp, fit.used.nonzero()[:, 0]
    inputs, targets = gp.standardised(fit.inputs, fit.targets)
    period = max(len(used) // STRETCHES, 1)
    rows = used[torch.arange(len(used), device=used.device) % period < FIT_ROWS // STRETCHES]
    rows = rows[:FIT_ROWS]

    bands = fit.errors.bands(fit.sensor).diagonal(0, 2, 3)
    apart, earlier = (rows[:, None] - rows).abs(), rows[:, None].minimum(rows)
    near = apart < bands.shape[1]
    covariance = bands[earlier, apart * near].permute(2, 0, 1) * near
    correlation = covariance / covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
    prior = fit_hyperparameters(
        inputs[rows], targets[rows], 1, LEAST_LENGTH, LEAST_NOISE, warm, warm is None, correlation
    )
    return on_centres(
        fit, dataclasses.replace(prior, noise=0 * prior.noise + LEAST_NOISE, sensor=None), centres
    )


def smooth_prior(fit: Fit, centres: int, signal: float) -> GaussianProcess:
    """For a plant that the model only approximates, whose errors mislead the likelihood."""
    old = fit.gp.prior
    lengths, ones = torch.full_like(old.lengths, SMOOTH_LENGTH), torch.ones_like(old.signal)
    prior = Hyperparameters(lengths, signal * ones, torch.ones_like(old.trend), LEAST_NOISE * ones)
    return on_centres(fit, prior, centres)


def on_centres(fit: Fit, prior: Hyperparameters, centres: int) -> GaussianProcess:
    """They cover the directions in which the law bends."""
    gp, used = fit.gp, fit.used.nonzero()[:, 0]
    inputs, targets = gp.standardised(fit.inputs, fit.targets)
    kept = used[informative_rows(inputs[used] / prior.lengths.amin(0), centres)]
    return dataclasses.replace(gp, inputs=inputs[kept], targets=targets[kept], prior=prior)
