"""A GP for logged data, chosen and calibrated on stretches of time that are left out.

Under feedback, the errors of neighbouring rows are alike. The marginal likelihood takes that for
structure, and a GP with short length scales then memorises each trajectory.
"""

import dataclasses

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess, Inputs, Outputs, solve_each

# Enough for a standard error, and each long enough to outlast the likeness of neighbours.
STRETCHES = 10
Z_95 = 1.959964


def left_out(gp: GaussianProcess, inputs: Inputs, targets: Outputs) -> tuple[Tensor, ...]:
    """Regress all these standardised rows on the kernels of the rows that `gp` keeps.

    Returns the weights [output, kept], and for each row [output, row] the residual and the
    function's variance when that row's stretch is left out.
    """
    noise = gp.prior.noise[:, None, None]
    identity = torch.eye(len(gp.inputs), dtype=noise.dtype, device=noise.device)
    features, to_weights = gp.features(inputs)
    observed = targets.T[..., None]
    gram, moment = features @ features.mT + noise * identity, features @ observed
    residuals, variances = [], []
    for part, truth in zip(features.chunk(STRETCHES, 2), observed.chunk(STRETCHES, 1), strict=True):
        solved = solve_each(gram - part @ part.mT, part)
        residuals.append((truth - solved.mT @ (moment - part @ truth))[..., 0])
        variances.append(((noise * solved - part) * part).sum(1))
    variance = torch.cat(variances, 1) + gp.prior_variance(inputs).T
    return to_weights(solve_each(gram, moment)), torch.cat(residuals, 1), variance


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
    each = [left_out(gp, inputs, targets) for gp in (rough, smooth)]
    is_rough = _clearly_smaller(each[0][1].square(), each[1][1].square())
    weights, residuals, variance = (
        ours.where(is_rough[:, None], theirs) for ours, theirs in zip(*each, strict=True)
    )
    needed = ((residuals / Z_95).square() - variance).clamp(min=least_noise).chunk(STRETCHES, 1)
    noise = torch.stack([part.quantile(0.95, 1) for part in needed]).quantile(0.5, 0)
    gp = rough.where(is_rough, smooth)
    calibrated = dataclasses.replace(gp, prior=dataclasses.replace(gp.prior, noise=noise))
    return calibrated.with_weights(weights)
