"""Growing and shrinking a kernel expansion by equi-gradient descents."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.errors import InputError, check_number
from torchkrl.kernels import Basis, Features, KernelExpansion, KernelSet
from torchkrl.kernels.expansion import SHARED
from torchkrl.lasso import EGD
from torchkrl.streams import Streams

Columns = Float[Tensor, "replica row feature"]

# Pruning may change the values by this share of their norm.
PRUNED_ERROR = 0.01


def check_kernel(kernel: KernelSet) -> None:
    if not isinstance(kernel, KernelSet):
        raise InputError(f"The kernel must be a kernel set, such as Gaussians(), not {kernel!r}.")


def check_descent(kernel: KernelSet, alpha: float, residual_ratio: float, floor: float) -> None:
    check_kernel(kernel)
    check_number("learner.alpha", alpha, "(0, 1]")
    check_number("learner.residual_ratio", residual_ratio, "[0, 1)")
    # With no floor on lam, a descent fits noise with huge weights, and learning diverges.
    check_number("learner.lambda_ratio", floor, "(0, 1)")


def compile_descent(device: torch.device) -> None:
    EGD()(torch.ones(1, 1, device=device), torch.ones(1, device=device))


def bellman_columns(
    basis: Basis, states: Tensor, next_states: Tensor, terminated: Tensor, gamma: float
) -> Columns:
    """k(s) - gamma k(s'), with no future after termination."""
    return basis(states).addcmul_(basis(next_states), ~terminated[..., None], value=-gamma)


def choose_offers(
    total: int, most: int, streams: Streams, counter: int
) -> Int[Tensor, "#replica offered"]:
    """All of a list or, past `most`, a random subset."""
    if total <= most:
        return torch.arange(total, device=streams.device)[None]
    # One from each of `most` equal stretches of the list, which hardly ever repeats.
    within = streams.uniform("candidates", counter, most)
    return ((within + torch.arange(most, device=streams.device)) * (total / most)).long()


def offer(
    expansion: KernelExpansion, states: Tensor, most: int, streams: Streams, counter: int
) -> tuple[Features, Int[Tensor, "replica offered"]]:
    """Every kind on every state or, past `most`, a random subset; and the row of each centre."""
    replicas, count, dims = states.shape
    kinds = expansion.kernel.kinds(dims)
    chosen = choose_offers(count * kinds, most, streams, counter).expand(replicas, -1)
    rows = chosen // kinds
    centres = states.take_along_dim(rows[..., None], 1)
    return Features(centres, chosen % kinds, torch.full_like(rows, SHARED)), rows


def prune(expansion: KernelExpansion, states: Tensor, which: Bool[Tensor, "replica"]) -> None:
    """Refit these replicas' functions, on `states` and their own centres, with fewer features."""
    if not states.is_cpu:
        weights = _refit(expansion, states).where(which[:, None], expansion.weights)
    else:
        # One replica's columns fit in the cache, and have no padding to change their rounding.
        weights = expansion.weights.clone()
        for replica in which.nonzero()[:, 0].tolist():
            refitted = _refit(expansion.replica(replica), states[replica, None])[0]
            weights[replica, : len(refitted)] = refitted
    expansion.assign(expansion.features, weights)


def _refit(expansion: KernelExpansion, states: Tensor) -> Float[Tensor, "replica feature"]:
    used = torch.cat([torch.ones_like(states[..., 0], dtype=torch.bool), expansion.mask], 1)
    columns = expansion.basis(expansion.features)(torch.cat([states, expansion.centres], 1))
    columns *= used[..., None]
    return EGD()(
        columns,
        torch.bmm(columns, expansion.weights[..., None])[..., 0],
        penalty=columns.square().sum(1).sqrt_().clamp(min=1e-300),
        mask=expansion.mask,
        residual_ratio=PRUNED_ERROR,
    ).weights


def grow(
    expansion: KernelExpansion,
    offered: Features,
    offered_penalty: Float[Tensor, "replica offered"],
    columns: Callable[[Features], Columns],
    targets: Float[Tensor, "replica row"],
    alpha: float | Float[Tensor, "replica feature"],
    **stop_rules: Any,
) -> None:
    """Add a sparse fit of `targets`, by the features in use and the offered ones.

    Features in use are penalised by `alpha`, and an infinite penalty withdraws an offer. Columns
    keep their scale: at unit norm, a feature that is almost zero on these rows gets a huge weight.
    """
    features = expansion.features.join(offered)
    base = torch.cat([expansion.weights, torch.zeros_like(offered_penalty)], 1)
    mask = torch.cat([expansion.mask, offered_penalty < torch.inf], 1)
    penalty = torch.cat([alpha * torch.ones_like(expansion.weights), offered_penalty], 1)
    result = EGD()(
        columns(features),
        targets,
        penalty=penalty.masked_fill_(~mask, 1.0),
        mask=mask,
        base_weights=base,
        **stop_rules,
    )
    expansion.assign(features, base + result.weights)
