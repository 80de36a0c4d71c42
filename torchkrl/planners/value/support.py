"""Support points of the value GP, and the expected kernel between them and Gaussian states.

A support is a product of blocks, each with points on some of the coordinates. A grid has a block
for each coordinate, which makes every matrix separable; scattered points are one block.
"""

import functools
import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record
from torchkrl.spaces import Space, wrap

States = Float[Tensor, "query dim"]
# A matrix [query, support] as one factor [query, block point] per block.
Factors = list[Tensor]

# Past this length scale, an angle's kernel would need more than two periodic images.
LONGEST_ANGLE = 1.2


def dense(factors: Factors) -> Float[Tensor, "query support"]:
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), factors)


def contract(factors: Factors, coefficients: Float[Tensor, "support"]) -> Float[Tensor, "query"]:
    """dense(factors) @ coefficients, without that matrix."""
    first, *others = factors
    total = first @ coefficients.reshape(first.shape[1], -1)
    for factor in others:
        total = (total.unflatten(1, (factor.shape[1], -1)) * factor[..., None]).sum(1)
    return total[:, 0]


def kronecker_times(matrices: Sequence[Tensor], vector: Float[Tensor, "support"]) -> Tensor:
    for matrix in matrices:
        vector = (matrix @ vector.reshape(matrix.shape[1], -1)).T
    return vector.flatten()


@record("support")
class Support:
    """The support points: a product of `blocks`, in `box`, with this `spacing` between them."""

    box: Space
    blocks: Sequence[Float[Tensor, "block_point block_dim"]]
    spacing: Float[Tensor, "dim"]

    @classmethod
    def grid(cls, box: Space, per_axis: int, device: torch.device) -> "Support":
        axes = []
        for dim, (low, high) in enumerate(zip(box.low, box.high, strict=True)):
            closed = dim in box.angles
            axis = torch.linspace(low, high, per_axis + closed, dtype=torch.float64, device=device)
            axes.append(axis[:per_axis, None].clone())
        return cls(box, axes, torch.cat([axis[1] - axis[0] for axis in axes]))

    @property
    def is_grid(self) -> bool:
        return len(self.blocks) == self.box.size

    def __len__(self) -> int:
        return math.prod(len(block) for block in self.blocks)

    @functools.cached_property
    def points(self) -> Float[Tensor, "support dim"]:
        def product(left: Tensor, right: Tensor) -> Tensor:
            pairs = [left.repeat_interleave(len(right), 0), right.repeat(len(left), 1)]
            return torch.cat(pairs, 1)

        return functools.reduce(product, self.blocks)

    def lengths(self, spacings: float) -> Float[Tensor, "dim"]:
        """Kernel length scales of this many spacings."""
        longest = [
            LONGEST_ANGLE if d in self.box.angles else math.inf for d in range(self.box.size)
        ]
        return (spacings * self.spacing).minimum(self.spacing.new_tensor(longest))

    def expected_kernel(self, mean: States, variance: States, lengths: Tensor) -> Factors:
        """W_ij = |L^-1 S_i + I|^(-1/2) exp(-(s_j - mu_i)' (L + S_i)^-1 (s_j - mu_i) / 2)"""
        return self._kernels([mean] * len(self.blocks), variance, lengths)

    def grams(self, lengths: Tensor) -> list[Tensor]:
        """The Kronecker factors of K, the kernel matrix of the support points."""
        means = [block.expand(-1, len(lengths)) for block in self.blocks]
        return self._kernels(means, torch.zeros_like(lengths[None]), lengths)

    def _kernels(self, means: list[States], variance: States, lengths: Tensor) -> Factors:
        """Each block's factor, at its own means."""
        rate = -0.5 / (lengths.square() + variance)
        height = (-2 * lengths.square() * rate).log() / 2
        if not self.is_grid:
            return [self._scattered_kernel(means[0], rate.expand_as(means[0]), height)]
        parts = zip(self.blocks, means, rate.split(1, 1), height.split(1, 1), strict=True)
        return [
            _gaussian(mean[:, dim : dim + 1] - block.T, fall, top, dim in self.box.angles)
            for dim, (block, mean, fall, top) in enumerate(parts)
        ]

    def _scattered_kernel(self, mean: States, rate: States, height: States) -> Tensor:
        (block,), angles = self.blocks, self.box.angles
        straight = block.new_tensor([dim not in angles for dim in range(block.shape[1])])
        # Centring keeps the expanded square accurate for states far from the origin.
        middle = block.mean(0)
        points, offset, weight = block - middle, mean - middle, rate * straight
        constant = (height + weight * offset * offset).sum(1, keepdim=True)
        left = torch.cat([weight, -2 * weight * offset, constant], 1)
        right = torch.cat([points * points, points, torch.ones_like(points[:, :1])], 1)
        kernel = (left @ right.T).clamp_(min=-100.0).exp_()
        for dim in angles:
            gaps = mean[:, dim, None] - block[:, dim]
            kernel = kernel * _gaussian(gaps, rate[:, dim, None], 0.0, periodic=True)
        return kernel


def _gaussian(gaps: Tensor, rate: Tensor, height: Tensor | float, periodic: bool) -> Tensor:
    """exp(rate gaps^2 + height), for an angle summed over its two nearest images."""
    if not periodic:
        return (rate * gaps.square() + height).clamp_(min=-100.0).exp_()
    near = wrap(gaps).abs()
    return _gaussian(near, rate, height, False) + _gaussian(math.tau - near, rate, height, False)
