"""Laws in a given structure, with no search."""

from dataclasses import replace

import torch

from torchkrl.models.memory.noise import Noise
from torchkrl.models.memory.priors import linear_prior, on_centres
from torchkrl.models.memory.smoothing import Estimate, Fit, steps_used


def white(sensor, ratio):
    return Noise(ratio * sensor, sensor, 0 * sensor, 0 * sensor)


def linear_fit(lags, series, ratio=1e-3):
    """With no load, and process noise of `ratio` times the sensor's, reached from single steps."""
    used, readings = steps_used(lags, series), series.readings
    slopes = torch.zeros(*readings.shape, lags.measured).double()
    estimate, gp = Estimate(readings, slopes, None), linear_prior(lags, series, used)
    for each in (max(ratio, 10), max(ratio, 0.01), ratio):
        noise = white(readings.diff(dim=0).var(0) / (1 + each), each)
        fit = Fit(lags, series, gp, estimate._replace(noise=noise), used).converged(15)
        estimate = fit.estimate
    return fit


def bent_prior(fit, centres, signal):
    """It bends with every regressor."""
    old = fit.gp.prior
    prior = replace(
        old, lengths=4 * old.lengths, signal=0 * old.signal + signal, trend=0 * old.trend + 1
    )
    return on_centres(fit, prior, centres)
