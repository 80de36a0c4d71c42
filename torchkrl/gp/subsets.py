"""Choosing a few points that cover many."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

# Covering looks at no more points than this, so that its time does not grow with a log's length.
MOST_CANDIDATES = 20_000
# Long enough for errors to cancel along it, and short enough that ten fit in a fit.
STRETCH = 25
GOLDEN = (5**0.5 - 1) / 2


def spread_out(total: int, count: int, device: torch.device) -> Int[Tensor, "index"]:
    """One index from each of `count` equal stretches, at offsets that follow no period."""
    if count >= total:
        return torch.arange(total, device=device)
    stretch = torch.arange(count, dtype=torch.float64, device=device)
    return ((stretch + stretch * GOLDEN % 1) * (total / count)).long().unique()


def stretches(total: int, count: int, device: torch.device) -> Int[Tensor, "index"]:
    """Up to `count` indices, in runs of consecutive ones that are spread over all."""
    if count >= total:
        return torch.arange(total, device=device)
    firsts = spread_out(total // STRETCH, count // STRETCH, device) * STRETCH
    return (firsts[:, None] + torch.arange(STRETCH, device=device)).flatten()


def long_stretches(total: int, count: int, runs: int, device: torch.device) -> Bool[Tensor, "row"]:
    """About `count` of more rows, in so many runs that are spread over all."""
    return torch.arange(total, device=device) % (total // runs) < count // runs


def farthest_points(points: Float[Tensor, "point dim"], count: int) -> tuple[Tensor, Tensor]:
    """Indices of points that are each the farthest from all before, and the last such distance."""
    columns, norms = points.T.contiguous(), points.square().sum(1)
    nearest = torch.full_like(norms, torch.inf)
    chosen = [torch.zeros(1, dtype=torch.int64, device=points.device)]
    for _ in range(min(count, len(points)) - 1):
        squared = torch.addmm(norms + norms[chosen[-1]], points[chosen[-1]], columns, alpha=-2)
        nearest = nearest.minimum(squared[0])
        chosen.append(nearest.argmax(0, keepdim=True))
    return torch.cat(chosen).unique(), nearest.max().clamp(min=0).sqrt()


def informative_rows(inputs: Float[Tensor, "row input"], count: int) -> Int[Tensor, "index"]:
    """Up to `count` rows: half cover the inputs' range, and half follow where the data is dense."""
    total, device = len(inputs), inputs.device
    if total <= count:
        return torch.arange(total, device=device)
    candidates = spread_out(total, MOST_CANDIDATES, device)
    covering = candidates[farthest_points(inputs[candidates], count // 2)[0]]
    others = candidates[~torch.isin(candidates, covering)]
    typical = others[spread_out(len(others), count - len(covering), device)]
    return torch.cat([covering, typical]).sort().values
