"""BFGS on a batch of small problems, which are evaluated together."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

Points = Float[Tensor, "problem parameter"]
Losses = Float[Tensor, "problem"]

# No parameter moves further in one round. They are logarithms, so this is a factor of 7.
LARGEST_MOVE = 2.0
# Problems that are evaluated at once, which bounds the memory of their gradients.
BATCH = 24


def minimise(
    objective: Callable[[Points, Int[Tensor, "problem"]], Losses],
    start: Points,
    low: Tensor,
    high: Tensor,
    rounds: int,
    tolerance: float = 0.02,
) -> tuple[Points, Losses]:
    """The best points found within the bounds, and their losses.

    Each problem has its own curvature and step length. One optimiser on their sum would take
    several times as many rounds. The objective is given those that go on, and their indices.
    """

    def evaluate(points: Points, rows: Tensor) -> tuple[Losses, Points]:
        if len(rows) > BATCH:
            parts = map(evaluate, points.split(BATCH), rows.split(BATCH))
            losses, slopes = zip(*parts, strict=True)
            return torch.cat(losses), torch.cat(slopes)
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            found = objective(points, rows)
            return found.detach(), torch.autograd.grad(found.sum(), points)[0]

    points = start.clamp(low, high)
    losses, slope = evaluate(points, torch.arange(len(points), device=points.device))
    identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
    inverse = identity.repeat(len(points), 1, 1) / 2
    length = torch.ones_like(losses)
    for _ in range(rounds):
        free = ~((points <= low) & (slope > 0) | (points >= high) & (slope < 0))
        move = -(inverse @ (slope * free)[..., None])[..., 0] * free
        going = -(move * slope).sum(1) * length >= tolerance
        if not going.any():
            break
        move *= (length * (LARGEST_MOVE / move.abs().amax(1)).clamp(max=1))[:, None]
        tried = (points + move * going[:, None]).clamp(low, high)
        tried_losses, tried_slope, rows = losses.clone(), slope.clone(), going.nonzero()[:, 0]
        tried_losses[rows], tried_slope[rows] = evaluate(tried[rows], rows)

        step, change = tried - points, (tried_slope - slope) * free
        curvature = (step * change).sum(1)[:, None, None]
        shear = identity - step[..., None] * change[:, None] / curvature
        updated = shear @ inverse @ shear.mT + step[..., None] * step[:, None] / curvature
        inverse = torch.where(curvature > 1e-10, updated, inverse)

        better = tried_losses < losses
        points = torch.where(better[:, None], tried, points)
        slope = torch.where(better[:, None], tried_slope, slope)
        losses = torch.where(better, tried_losses, losses)
        length = torch.where(better, 1.0, length * 0.4)
    return points, losses
