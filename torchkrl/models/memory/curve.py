"""An actuator's static curve, such as a valve's or a dead band's."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls
from torchkrl.records import record

# Odd, so that one lies about the middle of the range, where a motor has its dead band.
SEGMENTS = 11


def _interpolated(points: Controls, xs: Tensor, ys: Tensor) -> tuple[Controls, Controls]:
    """Values and slopes. The outer segments go on beyond the ends."""
    columns = points.reshape(-1, len(xs)).T
    segment = (columns[..., None] > xs[:, None, 1:-1]).sum(2)
    slopes = (ys.diff() / xs.diff()).gather(1, segment)
    values = ys.gather(1, segment) + slopes * (columns - xs.gather(1, segment))
    return values.T.reshape(points.shape), slopes.T.reshape(points.shape)


@record("curve")
class Curve:
    """From each action to its effect: rising, straight between even knots, with the ends fixed."""

    values: Float[Tensor, "action knot"]

    @classmethod
    def of(cls, low: Tensor, high: Tensor, log_slopes: Float[Tensor, "action segment"]) -> "Curve":
        shares = torch.nn.functional.pad(log_slopes.softmax(1).cumsum(1), (1, 0))
        shares[:, -1] = 1.0
        return cls(low[:, None].lerp(high[:, None], shares))

    @cached_property
    def knots(self) -> Float[Tensor, "action knot"]:
        even = torch.linspace(
            0, 1, self.values.shape[1], dtype=torch.float64, device=self.values.device
        )
        return self.values[:, :1].lerp(self.values[:, -1:], even)

    def __call__(self, actions: Controls) -> Controls:
        return _interpolated(actions, self.knots, self.values)[0]

    def slopes(self, actions: Controls) -> Controls:
        return _interpolated(actions, self.knots, self.values)[1]

    def inverse(self, effects: Controls) -> Controls:
        return _interpolated(effects, self.values, self.knots)[0]
