"""From observations to the states that models and planners work with."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record
from torchkrl.spaces import Actions, Space, embed_angles, tensor, varying, wrap_axes

Observations = Float[Tensor, "*batch observed"]
States = Float[Tensor, "*batch dim"]

# How far a pair may be from the unit circle, as a root mean square: in what lasts from one step to
# the next, and with the sensors' noise.
CIRCLE_TOLERANCE, NOISY_TOLERANCE = 0.075, 0.25


def recognise_pairs(
    space: Space, seen: Float[Tensor, "row observed"], before: Tensor | None = None
) -> list[list[int]]:
    """The declared (cosine, sine) pairs, and other columns that keep to the unit circle.

    With the observations one step `before`, noise in the readings does not hide a pair.
    """
    pairs = [list(pair) for pair in space.pairs]
    deviation, both = seen.std(0, correction=0), (seen, seen if before is None else before)
    candidates = []
    for pair in map(list, itertools.combinations(range(space.size), 2)):
        now, then = (rows[:, pair].norm(dim=1) - 1 for rows in both)
        error, noisy = (now * then).mean().clamp(min=0).sqrt(), now.square().mean().sqrt()
        # A column that stays near 1 beside one near 0 is not moving along the circle.
        least = deviation[pair].min()
        moving = error < least / 4 and noisy < least / 1.5
        if moving and error < CIRCLE_TOLERANCE and noisy < NOISY_TOLERANCE:
            candidates.append((float(noisy), pair))
    for _, pair in sorted(candidates):
        if not {*space.angles, *itertools.chain(*pairs)} & set(pair):
            pairs.append(pair)
    return pairs


@record("observer")
class Coordinates:
    """A state is the observation with each (cosine, sine) pair made one angle, put last."""

    observations: Space
    actions: Actions
    pairs: Sequence[Sequence[int]]

    @cached_property
    def singles(self) -> list[int]:
        paired = set(itertools.chain(*self.pairs))
        return [dim for dim in range(self.observations.size) if dim not in paired]

    @cached_property
    def space(self) -> Space:
        """The states, within the bounds that the environment declares."""
        seen, singles = self.observations, self.singles
        names = [seen.names[dim] for dim in singles]
        names += [f"angle({seen.names[cos]}, {seen.names[sin]})" for cos, sin in self.pairs]
        lines = {i: dim for i, dim in enumerate(singles) if dim not in seen.angles}
        dims = range(len(names))
        low = [seen.low[lines[i]] if i in lines else -math.pi for i in dims]
        high = [seen.high[lines[i]] if i in lines else math.pi for i in dims]
        return Space(names, low, high, [i for i in dims if i not in lines])

    def states(self, observations: Observations) -> States:
        parts = observations.unbind(-1)
        angles = [torch.atan2(parts[sin], parts[cos]) for cos, sin in self.pairs]
        states = torch.stack([*(parts[dim] for dim in self.singles), *angles], -1)
        return wrap_axes(states, self.space.angles)

    def observe(self, states: States) -> Observations:
        parts = dict(zip(self.singles, states.unbind(-1), strict=False))
        angles = states[..., len(self.singles) :].unbind(-1)
        for (cos, sin), angle in zip(self.pairs, angles, strict=True):
            parts[cos], parts[sin] = angle.cos(), angle.sin()
        return torch.stack([parts[dim] for dim in sorted(parts)], -1)

    @property
    def one_hot(self) -> bool:
        """Numbered actions have no order, so each is an input of its own."""
        return self.actions.array_shape == () and len(self.actions.choices or ()) > 2

    def inputs(self, states: States, actions: Float[Tensor, "*batch action"]) -> Tensor:
        """What a GP sees of a state and an action."""
        if self.one_hot:
            actions = (actions == tensor(self.actions.choices, actions.device)[:, 0]).double()
        return torch.cat([embed_angles(states, self.space.angles), actions], -1)

    def input_scale(self, inputs: Float[Tensor, "row input"]) -> Float[Tensor, "input"]:
        """The data's standard deviation, but for angles that of a full turn."""
        scale = inputs.std(0, correction=0).where(varying(inputs), 1.0)
        angles = len(self.space.angles)
        scale[self.space.size - angles : self.space.size + angles] = math.sqrt(0.5)
        return scale
