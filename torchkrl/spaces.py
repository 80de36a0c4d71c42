"""Plain descriptions of what a controller sees and does, in the environment's own units."""

import itertools
import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.records import record

Device = torch.device | str


def tensor(values: object, device: Device) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device=device)


def varying(rows: Float[Tensor, "row dim"]) -> Bool[Tensor, "dim"]:
    """The columns that differ by more than rounding, however far they are from zero."""
    low, high = rows.aminmax(dim=0)
    return high - low > 8 * torch.finfo(rows.dtype).eps * high.abs()


def wrap(angle: Tensor) -> Tensor:
    """The same angle in [-pi, pi]."""
    return angle.add((angle / math.tau).round(), alpha=-math.tau)


def wrap_axes(points: Float[Tensor, "*batch dim"], angles: Sequence[int]) -> Tensor:
    """Points, or differences between points, with these coordinates in [-pi, pi]."""
    if not angles:
        return points
    parts = enumerate(points.unbind(-1))
    return torch.stack([wrap(part) if dim in angles else part for dim, part in parts], -1)


def embed_angles(points: Float[Tensor, "*batch dim"], angles: Sequence[int]) -> Tensor:
    """The straight coordinates, then the cosines and then the sines of the angles."""
    if not angles:
        return points
    parts = points.unbind(-1)
    lines = [part for dim, part in enumerate(parts) if dim not in angles]
    circle = [function(parts[dim]) for function in (torch.cos, torch.sin) for dim in angles]
    return torch.stack([*lines, *circle], -1)


def embedded_dims(size: int, angles: Sequence[int]) -> list[int]:
    """The coordinate that each output of `embed_angles` comes from."""
    return [*(dim for dim in range(size) if dim not in angles), *angles, *angles]


@record("space")
class Space:
    """A box of named coordinates. `angles` indexes those that are angles in radians.

    `pairs` indexes coordinates that are the cosine and sine of one angle.
    Tensors hold its points flat; `shape` is how the environment itself arranges one.
    """

    names: Sequence[str]
    low: Sequence[float]
    high: Sequence[float]
    angles: Sequence[int] = ()
    shape: Sequence[int] | None = None
    pairs: Sequence[Sequence[int]] = ()

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def array_shape(self) -> tuple[int, ...]:
        return (self.size,) if self.shape is None else tuple(self.shape)

    def bounds(self, device: Device) -> tuple[Float[Tensor, "dim"], Float[Tensor, "dim"]]:
        return tensor(self.low, device), tensor(self.high, device)

    def clamped(self, points: Float[Tensor, "*batch dim"]) -> Float[Tensor, "*batch dim"]:
        return wrap_axes(points, self.angles).clamp(*self.bounds(points.device))

    def adjust(self, states: Tensor, moved: Tensor, time: int) -> Tensor:
        """Keeps a rollout inside."""
        return self.clamped(moved)

    def spread(self, uniform: Float[Tensor, "*batch dim"]) -> Float[Tensor, "*batch dim"]:
        """Map points of the unit cube to the space, uniform to uniform."""
        return torch.lerp(*self.bounds(uniform.device), uniform)


@record("actions")
class Actions(Space):
    """A box of actions or, given `choices`, only those rows. `dtype` is what `predict` returns."""

    choices: Sequence[Sequence[float]] | None = None
    dtype: str = "float64"

    def options(self, levels: int, device: Device) -> Float[Tensor, "option action"]:
        """The choices, or else a grid with `levels` on each axis and the mildest action first."""
        if self.choices is not None:
            return tensor(self.choices, device)
        steps = [step / (levels - 1) for step in range(levels)]
        grid = itertools.product(steps, repeat=self.size)
        ordered = sorted(grid, key=lambda point: sum(abs(step - 0.5) for step in point))
        return self.spread(tensor(ordered, device))

    def spread(self, uniform: Float[Tensor, "*batch dim"]) -> Float[Tensor, "*batch dim"]:
        if self.choices is None:
            return super().spread(uniform)
        return tensor(self.choices, uniform.device)[(uniform[..., 0] * len(self.choices)).long()]
