"""Growing a kernel expansion by one equi-gradient descent."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.errors import InputError, check_number
from torchkrl.kernels import Features, KernelExpansion, KernelSet
from torchkrl.lasso import EGD

Columns = Float[Tensor, "replica row feature"]


def check_descent(kernel: KernelSet, alpha: float, residual_ratio: float, floor: float) -> None:
    if not isinstance(kernel, KernelSet):
        raise InputError(f"The kernel must be a kernel set, such as Gaussians(), not {kernel!r}.")
    check_number("learner.alpha", alpha, "(0, 1]")
    check_number("learner.residual_ratio", residual_ratio, "[0, 1)")
    # With no floor on lam, a descent fits noise with huge weights, and learning diverges.
    check_number("learner.lambda_ratio", floor, "(0, 1)")


def compile_descent(device: torch.device) -> None:
    EGD()(torch.ones(1, 1, device=device), torch.ones(1, device=device))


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
