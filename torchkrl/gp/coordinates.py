"""From observations to the states that models and planners work with."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record
from torchkrl.spaces import Actions, Space, embed_angles, tensor, wrap_axes

Observations = Float[Tensor, "*batch observed"]
States = Float[Tensor, "*batch dim"]

# How far cos^2 + sin^2 may be from 1, as a root mean square, before two columns are no pair.
CIRCLE_TOLERANCE = 0.15


def recognise_pairs(space: Space, seen: Float[Tensor, "row observed"]) -> list[list[int]]:
    """The declared (cosine, sine) pairs, and other columns that keep to the unit circle."""
    pairs = [list(pair) for pair in space.pairs]
    deviation = seen.std(0, correction=0)
    candidates = []
    for pair in map(list, itertools.combinations(range(space.size), 2)):
        error = (seen[:, pair].norm(dim=1) - 1).square().mean().sqrt()
        # A column that stays near 1 beside one near 0 is not moving along the circle.
        moving = deviation[pair].min() > 0 and error < deviation[pair].min() / 4
        if moving and 2 * error < CIRCLE_TOLERANCE:
            candidates.append((float(error), pair))
    for _, pair in sorted(candidates):
        if not {*space.angles, *itertools.chain(*pairs)} & set(pair):
            pairs.append(pair)
    return pairs


@record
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
        deviation = inputs.std(0, correction=0)
        scale = torch.where(deviation > 1e-12 * inputs.abs().amax(0), deviation, 1.0)
        angles = len(self.space.angles)
        scale[self.space.size - angles : self.space.size + angles] = math.sqrt(0.5)
        return scale
