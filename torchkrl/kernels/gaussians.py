"""Gaussian kernels: several widths, projections and symmetry, in any combination."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from torchkrl.components import plain
from torchkrl.errors import InputError, check_count, check_flag, check_number
from torchkrl.kernels.base import KernelSet
from torchkrl.kernels.scaling import Scaling
from torchkrl.spaces import tensor

# exp is many times slower where it underflows, and so are products of its tiny results.
LEAST_EXPONENT = -100.0


@dataclass(eq=False)
class Gaussians(KernelSet):
    """Kernels k(c, s) = exp(-|c - s|^2 / (2 width^2)), on states scaled to a unit range.

    Args:
        widths: standard deviations, each a kind of kernel.
        symmetric: use k(c, s) + k(c, -s), for tasks where V(s) = V(-s).
        projections: in place of the whole state, see every subset of up to this many coordinates.
    """

    name = "gaussians"
    widths: Sequence[float] = (0.1,)
    symmetric: bool = False
    projections: int | None = None

    def __post_init__(self) -> None:
        widths = plain(self.widths, "kernel.widths")
        self.widths = widths if isinstance(widths, list) else [widths]
        if not self.widths:
            raise InputError("kernel.widths is empty. Give at least one width, such as [0.1].")
        for width in self.widths:
            check_number("Each of kernel.widths", width, "[1e-4, 1e4]")
        check_flag("kernel.symmetric", self.symmetric)
        if self.projections is not None:
            check_count("kernel.projections", self.projections)

    @property
    def even(self) -> bool:
        return self.symmetric

    def _sizes(self, dims: int) -> Sequence[int]:
        return [dims] if self.projections is None else range(1, min(self.projections, dims) + 1)

    def kinds(self, dims: int) -> int:
        return len(self.widths) * sum(math.comb(dims, size) for size in self._sizes(dims))

    def precisions(self, scaling: Scaling) -> Float[Tensor, "kind scaled"]:
        """1 / width^2 on the coordinates that each kind sees, and 0 on the others."""
        dims = scaling.middle.shape[-1]
        table = [
            [(dim in subset) / width**2 for dim in scaling.sources]
            for size in self._sizes(dims)
            for subset in itertools.combinations(range(dims), size)
            for width in self.widths
        ]
        return tensor(table, scaling.middle.device)

    def norms(self, dims: int) -> list[float]:
        """Each kind's norm over the unit cube, with its edges and any symmetry left out."""
        return [
            (math.sqrt(math.pi) * width) ** (size / 2)
            for size in self._sizes(dims)
            for _ in range(math.comb(dims, size))
            for width in self.widths
        ]

    def bind(
        self,
        centres: Float[Tensor, "replica feature dim"],
        kinds: Int[Tensor, "replica feature"],
        scaling: Scaling,
    ) -> "GaussianBasis":
        return GaussianBasis(scaling, centres, self.precisions(scaling)[kinds], self.symmetric)


class GaussianBasis(nn.Module):
    """Gaussian features. Their exponents are linear in (x^2, x, 1), so one product gives all."""

    coefficients: Float[Tensor, "replica term feature"]

    def __init__(
        self,
        scaling: Scaling,
        centres: Float[Tensor, "replica feature dim"],
        precision: Float[Tensor, "replica feature scaled"],
        symmetric: bool,
    ) -> None:
        super().__init__()
        self.scaling, self.symmetric = scaling, symmetric
        scaled = scaling(centres)
        linear = precision * scaled
        terms = [precision / -2, linear, (linear * scaled).sum(-1, keepdim=True) / -2]
        self.register_buffer("coefficients", torch.cat([term.mT for term in terms], 1))

    def _gaussians(self, points: Tensor) -> Tensor:
        scaled = self.scaling(points)
        terms = torch.cat([scaled * scaled, scaled, torch.ones_like(scaled[..., :1])], -1)
        return torch.bmm(terms, self.coefficients).clamp_(min=LEAST_EXPONENT).exp_()

    def forward(
        self, points: Float[Tensor, "replica point dim"]
    ) -> Float[Tensor, "replica point feature"]:
        values = self._gaussians(points)
        return values.add_(self._gaussians(-points)) if self.symmetric else values
