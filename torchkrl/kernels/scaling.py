"""The coordinates in which kernels measure distance."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.buffers import Growing
from torchkrl.spaces import Device, Space


class Scaling(Growing):
    """Maps each coordinate to a unit range, and wraps each angle round a circle of length 1.

    The distance between angles is then the chord, which is smooth everywhere and lets one matrix
    product give all distances. Output e is a function of input coordinate `sources[e]`.
    """

    middle: Float[Tensor, "replica 1 dim"]
    span: Float[Tensor, "replica 1 dim"]

    def __init__(self, middle: Tensor, span: Tensor, angles: Sequence[int]) -> None:
        super().__init__()
        self.keep(middle=middle, span=span)
        self.angles = list(angles)
        self.lines = [dim for dim in range(middle.shape[-1]) if dim not in self.angles]
        self.sources = self.lines + self.angles + self.angles

    @classmethod
    def of(cls, space: Space, replicas: int, device: Device) -> "Scaling":
        low, high = (bound.repeat(replicas, 1, 1) for bound in space.bounds(device))
        return cls((low + high) / 2, high - low, space.angles)

    def replica(self, index: int) -> "Scaling":
        return Scaling(
            self.middle[index, None].clone(), self.span[index, None].clone(), self.angles
        )

    def forward(
        self, points: Float[Tensor, "replica point dim"]
    ) -> Float[Tensor, "replica point scaled"]:
        scaled = (points - self.middle) / self.span
        if not self.angles:
            return scaled
        angles = torch.stack([points[..., dim] for dim in self.angles], -1)
        circle = torch.cat([angles.cos(), angles.sin()], -1) / math.tau
        return torch.cat([*(scaled[..., dim, None] for dim in self.lines), circle], -1)
