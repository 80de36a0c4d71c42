"""Regression on the changes between noisy readings.

A reading's error enters one change with a plus and the next with a minus. Giving the GP that
covariance lets the errors cancel along a trajectory, and tells them from the plant's own noise.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess, Inputs, Outputs, solve_each

# Whether the next row is the next step.
Continues = Bool[Tensor, "row"]

# Rows whose errors are taken together. The one link from block to block is dropped.
BLOCK = 250
# Standard errors by which neighbouring residuals must oppose each other, and the least correlation.
SIGNIFICANCE, LEAST_CORRELATION = 2.0, 0.15
# Below this share of the changes' variance, residuals are the interpolation's own ripple.
LEAST_NOISE = 1e-4


def shows_sensor_noise(residuals: Outputs, continues: Continues) -> Bool[Tensor, "output"]:
    """From standardised residuals. Signs alone count, so that a few large errors do not decide."""
    links = continues[:-1]
    products = (residuals[:-1] * residuals[1:])[links].sign()
    # For Gaussian errors, the mean product of signs is 2 / pi times the correlation's arcsine.
    needed = max(SIGNIFICANCE / max(len(products), 1) ** 0.5, LEAST_CORRELATION * 2 / torch.pi)
    return (products.mean(0) < -needed) & (residuals.square().median(0).values > LEAST_NOISE)


def error_correlation(continues: Continues) -> Float[Tensor, "row row"]:
    """Of the differences between independent errors."""
    links = (continues[:-1].double() / -2).diag(1)
    return links + links.T + torch.ones_like(links[0]).diag()


def given_noisy_rows(
    gp: GaussianProcess, inputs: Inputs, targets: Outputs, continues: Continues
) -> GaussianProcess:
    """The GP with the mean that generalised least squares on all these standardised rows gives."""
    assert gp.prior.sensor is not None
    sensor = gp.prior.sensor[:, None, None]
    process = gp.prior.noise[:, None, None] - sensor
    features, to_weights = gp.features(inputs)
    gram = torch.ones_like(features[..., 0]).diag_embed()
    moment = torch.zeros_like(features[..., :1])
    blocks = features.split(BLOCK, 2), targets.T[..., None].split(BLOCK, 1), continues.split(BLOCK)
    for part, observed, links in zip(*blocks, strict=True):
        correlation = error_correlation(links)
        noise = sensor * correlation + process * correlation.diag().diag()
        weighted = torch.cholesky_solve(part.mT, torch.linalg.cholesky(noise))
        gram, moment = gram + part @ weighted, moment + weighted.mT @ observed
    return gp.with_weights(to_weights(solve_each(gram, moment)))
