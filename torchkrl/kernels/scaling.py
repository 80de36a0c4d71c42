"""The coordinates in which kernels measure distance."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from torchkrl.buffers import Growing
from torchkrl.spaces import Device, Space, embed_angles, embedded_dims


class Scaling(Growing):
    """A map to coordinates in units of `span`, with each angle wrapped round a circle.

    The distance between angles is then the chord, which is smooth everywhere and lets one matrix
    product give all distances. Output e is a function of input coordinate `sources[e]`.
    """

    middle: Float[Tensor, "replica 1 dim"]
    span: Float[Tensor, "replica 1 dim"]

    def __init__(self, middle: Tensor, span: Tensor, angles: Sequence[int]) -> None:
        super().__init__()
        self.keep(middle=middle, span=span)
        self.angles = list(angles)
        self.sources = embedded_dims(middle.shape[-1], angles)
        self.loaded()

    def rescale(self, middle: Tensor, span: Tensor) -> None:
        self.middle, self.span = middle, span
        self.loaded()

    def loaded(self) -> None:
        straight = self.middle.shape[-1] - len(self.angles)
        self.shift, self.divisor = self.middle[..., self.sources], self.span[..., self.sources]
        self.shift[..., straight:] = 0.0

    @classmethod
    def of(cls, space: Space, replicas: int, device: Device, unit: float = 1.0) -> "Scaling":
        """With this share of each range, and of a turn, as the unit."""
        low, high = (bound.repeat(replicas, 1, 1) for bound in space.bounds(device))
        return cls((low + high) / 2, unit * (high - low), space.angles)

    def replica(self, index: int) -> "Scaling":
        return Scaling(
            self.middle[index, None].clone(), self.span[index, None].clone(), self.angles
        )

    def forward(
        self, points: Float[Tensor, "replica point dim"]
    ) -> Float[Tensor, "replica point scaled"]:
        return (embed_angles(points, self.angles) - self.shift) / self.divisor
