"""Transitions as signals in time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.linalg import solve_banded
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.gp.subsets import long_stretches
from torchkrl.models.encoding import Encoding
from torchkrl.spaces import Space, wrap_axes

# A reading saturates if its extreme value has this many times the rows that lie near it: within
# this share of its range, or two steps of its converter. A switch has too few levels to tell.
CROWDING, NEAR_BOUND, FEWEST_LEVELS = 3, 0.02, 10


class Series(NamedTuple):
    """Unbroken stretches of rows, one after another. Angles do not wrap within a stretch.

    `inputs` are the encoded actions and then the disturbances that act on the next row's readings.
    `age` counts the stretch's rows before a row, and `left` those after it.
    """

    readings: Float[Tensor, "row reading"]
    inputs: Float[Tensor, "row input"]
    age: Int[Tensor, "row"]
    left: Int[Tensor, "row"]
    angles: Sequence[int] = ()

    @classmethod
    def of(cls, encoding: Encoding, data: Transitions, feedthrough: list[int]) -> "Series":
        """The states of `data` are the readings of `encoding.space`, and then any disturbances."""
        size, ends = encoding.space.size, ~data.continues
        source = torch.arange(len(ends), device=ends.device).repeat_interleave(1 + ends)
        last = source == source.roll(1)
        last[0] = False
        seen = data.next_states[source].where(last[:, None], data.states[source])
        inputs = torch.cat([encoding.of_actions(data.actions[source]), seen[:, size:]], 1)
        readings = _unwrapped(seen[:, :size], encoding.space.angles)
        series = cls(readings, inputs, *_positions(last), encoding.space.angles)
        if not feedthrough:
            return series
        inputs[:, feedthrough] = inputs[:, feedthrough].roll(-1, 0)
        return series.rows(~last)

    @classmethod
    def unbroken(cls, readings: Tensor, inputs: Tensor, angles: Sequence[int] = ()) -> "Series":
        index = torch.arange(len(readings), device=readings.device)
        return cls(_unwrapped(readings, angles), inputs, index, index.flip(0), angles)

    def rows(self, kept: Bool[Tensor, "row"]) -> "Series":
        last = (self.left == 0) | ~kept.roll(-1)
        return Series(self.readings[kept], self.inputs[kept], *_positions(last[kept]), self.angles)

    def at_most(self, count: int, stretches: int = 10) -> "Series":
        """As long stretches that are spread over all rows."""
        total, device = len(self.age), self.age.device
        return (
            self if total <= count else self.rows(long_stretches(total, count, stretches, device))
        )

    def liveliest(self, count: int, stretches: int) -> "Series":
        """At most so many rows, in the blocks where the signals move most."""
        if len(self.age) <= count:
            return self
        signals = torch.cat([self.readings, self.inputs], 1)
        blocks = (signals / (signals.std(0) + 1e-100)).split(count // stretches)
        moves = torch.stack([len(block) * block.var(0, correction=0).sum() for block in blocks])
        block_of = torch.arange(len(signals), device=signals.device) // (count // stretches)
        return self.rows(torch.isin(block_of, moves.topk(stretches).indices))

    def earlier(self, rows: Int[Tensor, "*batch"], lags: Tensor | int) -> Int[Tensor, "*batch"]:
        """The rows that long before, or else the first of the stretch."""
        return rows - self.age[rows].clamp(max=lags)

    def lagged(self, signal: Float[Tensor, "row"], pole: float) -> Float[Tensor, "row"]:
        """The earlier rows through a first-order lag, which starts each stretch at rest."""
        recursion = np.outer([1, -pole], np.ones(len(signal)))
        earlier = (1 - pole) * signal.roll(1).cpu().numpy()
        through = signal.new_tensor(solve_banded((1, 0), recursion, earlier))
        firsts = torch.arange(len(signal), device=signal.device) - self.age
        return through + (signal - through)[firsts] * pole ** self.age.double()

    def offsets(self, other: "Series") -> Float[Tensor, "row reading"]:
        """The readings less the mean of another series."""
        mean, angles = other.readings.mean(0), list(self.angles)
        turns = other.readings[:, angles]
        mean[angles] = turns.sin().mean(0).atan2(turns.cos().mean(0))
        return wrap_axes(self.readings - mean, angles)

    def middle(self, actions: int) -> Float[Tensor, "observed"]:
        """The mean readings and disturbances, where the first so many inputs are actions."""
        return torch.cat([self.readings, self.inputs[:, actions:]], 1).mean(0)

    @property
    def typical_length(self) -> int:
        """That of the stretch in which a typical row lies."""
        return int((self.age + self.left + 1).median())


def _unwrapped(readings: Float[Tensor, "row reading"], angles: Sequence[int]) -> Tensor:
    steps = readings.diff(dim=0, prepend=readings[:1])
    return readings + (wrap_axes(steps, angles) - steps).cumsum(0)


def _positions(last: Bool[Tensor, "row"]) -> tuple[Tensor, Tensor]:
    index = torch.arange(len(last), device=last.device)
    firsts = index.where(last.roll(1), 0).cummax(0).values
    lasts = index.where(last, len(last) - 1).flip(0).cummin(0).values.flip(0)
    return index - firsts, lasts - index


def with_saturation(space: Space, series: Series) -> Space:
    """With a bound at each extreme that a reading has run into and stayed at, more than once."""
    low, high = list(space.low), list(space.high)
    for dim in set(range(space.size)) - set(space.angles):
        for sign, ends in ((-1, low), (1, high)):
            column = sign * series.readings[:, dim]
            levels = column.unique()
            if len(levels) < FEWEST_LEVELS:
                continue
            at = column == levels[-1]
            arrivals = at & ~at.roll(1) & at.roll(-1) & at.roll(-2) & (series.age > 0)
            band = (NEAR_BOUND * (levels[-1] - levels[0])).maximum(levels[-1] - levels[-3])
            near = ~at & (column >= levels[-1] - band)
            if arrivals.sum() > 1 and at.sum() > CROWDING * near.sum():
                ends[dim] = sign * float(levels[-1])
    return replace(space, low=low, high=high)
