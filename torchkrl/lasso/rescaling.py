"""A second attempt at problems whose scales are extreme or uneven, in units that suit them.

Each column, the targets and lam get a power of two as their unit, so converting is exact.
"""

import torch
from torch import Tensor

from torchkrl.errors import InputError
from torchkrl.lasso.problem import FALL, SOLVED, Problems, Solutions, Solver

# Scales within 2^100 of 1 leave room for every product that a descent forms.
SAFE_EXPONENT = 100
# lam is squared, so it can span 2^460 at most. Columns weaker than that are not resolved.
WIDEST_SPAN = 460
HUGE = 1e300


def retried(solve: Solver, problems: Problems, knots: int, first: Solutions) -> Solutions:
    """`first`, with a better answer wherever its scales may be why one was not certified."""
    heights = problems.features.abs().amax(1, keepdim=True)
    height = problems.targets.abs().amax(2, keepdim=True)
    # Exponents of two. A column's strength is about the lam at which it could enter.
    x, y = heights.frexp().exponent, height.frexp().exponent
    usable, strength = problems.mask & (heights > 0), x - problems.penalty.frexp().exponent
    strongest = strength.masked_fill(~usable, -9999).amax(2, keepdim=True)
    weakest = strength.where(usable, strongest).amin(2, keepdim=True)
    weakest = weakest.maximum(strongest - WIDEST_SPAN)
    extreme = torch.cat([x.expand_as(strength), y, strongest], 2).abs().amax(2) > SAFE_EXPONENT
    uneven = (weakest - strongest).double().exp2()[..., 0] < FALL
    again = ~(first.gap <= SOLVED) & (extreme | uneven)
    if not again.any():
        return first

    lam_unit, weight_unit = y + weakest, y - x
    floor = _times(problems.lambda_min[..., None], -lam_unit).clamp(max=HUGE)
    penalty = _times(problems.penalty, weakest - x).clamp(max=HUGE**0.5)
    rescaled = problems._replace(
        features=_times(problems.features, -x),
        targets=_times(problems.targets, -y),
        penalty=penalty.where(usable, 1.0),
        base_weights=_times(problems.base_weights, -weight_unit).clamp(-HUGE, HUGE),
        lambda_min=floor[..., 0].where(again, HUGE),  # The others end at once.
        finest=1.0,
    )
    second = solve(rescaled, knots)
    better = again & ~(first.gap <= second.gap)

    def restored(scaled: Tensor, unit: Tensor) -> Tensor:
        scaled = _choose(better, scaled, torch.zeros_like(scaled))
        check_range(value := _times(scaled, unit), scaled != 0, torch.float64)
        return value

    lams = torch.cat([second.lam[..., None], second.path_lam], 2)
    above = lams > floor
    lams = restored(lams.where(above, 0.0), lam_unit).where(above, problems.lambda_min[..., None])
    second = second._replace(
        weights=restored(second.weights, weight_unit),
        lam=lams[..., 0],
        path_lam=lams[..., 1:],
        path_weights=restored(second.path_weights, weight_unit[:, :, None]),
    )
    return Solutions(*(_choose(better, *pair) for pair in zip(second, first, strict=True)))


def check_range(values: Tensor, counted: Tensor, dtype: torch.dtype) -> None:
    """Refuse results that `dtype` would turn into infinity, or would lose the digits of."""
    limits, sizes = torch.finfo(dtype), values.abs()
    if (counted & ((sizes > limits.max) | (sizes < limits.tiny))).any():
        raise InputError(
            f"EGD's weights or lam are too large or too small for {dtype}. "
            "Rescale the features or the targets."
        )


def _times(values: Tensor, exponent: Tensor) -> Tensor:
    """values * 2^exponent, in three factors, since the power itself may be out of range."""
    exponent = exponent.clamp(-3000, 3000)
    third = exponent.div(3, rounding_mode="trunc")
    for part in (third, third, exponent - 2 * third):
        values = values * part.double().exp2()
    return values


def _choose(which: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(which[(..., *[None] * (chosen.ndim - 2))], other)
