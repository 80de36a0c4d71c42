"""Dynamics for logged data, chosen and calibrated on stretches of time that are left out.

Under feedback, the errors of neighbouring rows are alike. The marginal likelihood takes that for
structure, and a GP with short length scales then memorises each trajectory.
"""

import dataclasses
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess, Hyperparameters, Inputs, Outputs

STRETCHES = 10
Z_95 = 1.959964
# Of the noise variance: it keeps the kept rows' kernel matrix invertible.
JITTER = 0.01


def _left_out(gp: GaussianProcess, inputs: Inputs, targets: Outputs) -> tuple[Tensor, ...]:
    """Regress all rows on the kernels of the rows that `gp` keeps.

    Returns the weights [output, kept], and for each row [output, row] the squared error and the
    function's variance when that row's stretch is left out.
    """
    noise = gp.prior.noise[:, None, None]
    identity = torch.eye(len(gp.inputs), dtype=noise.dtype, device=noise.device)
    lower = torch.linalg.cholesky(gp.covariance(gp.inputs) + (JITTER * noise + 1e-9) * identity)
    features = torch.linalg.solve_triangular(lower, gp.covariance(inputs).mT, upper=False)
    observed = targets.T[..., None]
    gram, moment = features @ features.mT + noise * identity, features @ observed
    errors, variances = [], []
    for part, truth in zip(features.chunk(STRETCHES, 2), observed.chunk(STRETCHES, 1), strict=True):
        solved = torch.linalg.solve(gram - part @ part.mT, part)
        errors.append((solved.mT @ (moment - part @ truth) - truth)[..., 0].square())
        variances.append(((noise * solved - part) * part).sum(1))
    weights = torch.linalg.solve_triangular(lower.mT, torch.linalg.solve(gram, moment), upper=True)
    variance = torch.cat(variances, 1) + gp.prior_variance(inputs).T
    return weights[..., 0], torch.cat(errors, 1), variance


def _clearly_smaller(errors: Tensor, others: Tensor) -> Bool[Tensor, "output"]:
    """By two standard errors over the stretches. Ratios keep one disturbance from deciding."""
    pairs = zip(errors.chunk(STRETCHES, 1), others.chunk(STRETCHES, 1), strict=True)
    gains = torch.stack([(theirs.sum(1) / ours.sum(1)).log() for ours, theirs in pairs])
    return gains.mean(0) > 2 * gains.std(0) / len(gains) ** 0.5


def best_on_stretches(
    rough: GaussianProcess,
    smooth: GaussianProcess,
    inputs: Inputs,
    targets: Outputs,
    least_noise: float,
) -> GaussianProcess:
    """For each output the smooth GP, unless the rough one predicts clearly better.

    The rows are standardised, and in order of time. The noise is set so that 95% intervals cover
    95% of a typical stretch. The targets become those that give the mean of all rows, so that rows
    which are not kept still count.
    """
    each = [_left_out(gp, inputs, targets) for gp in (rough, smooth)]
    is_rough = _clearly_smaller(each[0][1], each[1][1])

    def chosen(pair: Sequence[Tensor]) -> Float[Tensor, "output ..."]:
        return torch.where(is_rough.view(-1, *[1] * (pair[0].ndim - 1)), pair[0], pair[1])

    weights, errors, variance = map(chosen, zip(*each, strict=True))
    priors = [(gp.prior.lengths, gp.prior.signal, gp.prior.trend) for gp in (rough, smooth)]
    lengths, signal, trend = map(chosen, zip(*priors, strict=True))
    needed = (errors / Z_95**2 - variance).clamp(min=least_noise).chunk(STRETCHES, 1)
    noise = torch.stack([part.quantile(0.95, 1) for part in needed]).quantile(0.5, 0)
    gp = dataclasses.replace(smooth, prior=Hyperparameters(lengths, signal, trend, noise))
    implied = (gp.covariance(gp.inputs) @ weights[..., None])[..., 0] + noise[:, None] * weights
    return dataclasses.replace(gp, targets=implied.T.contiguous())
