"""From observations to the states that models and planners work with."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import States
from torchkrl.envs import Task, Transitions
from torchkrl.envs.rewards import GaussianReward, QuadraticReward, StateReward
from torchkrl.errors import InputError
from torchkrl.gp.subsets import spread_out
from torchkrl.records import record
from torchkrl.spaces import Space, wrap_axes

Observations = Float[Tensor, "*batch observed"]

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
    # In an order that more data does not change.
    return pairs[: len(space.pairs)] + sorted(pairs[len(space.pairs) :])


@record("observer")
class Observer:
    """The map from readings to a state: each (cosine, sine) pair becomes one angle, put last."""

    observations: Space
    pairs: Sequence[Sequence[int]]

    @classmethod
    def of(cls, task: Task, data: Transitions) -> "Observer":
        """With the pairs that the data shows. A simulator declares its angles."""
        rows = spread_out(len(data.states), 5000, data.states.device)
        sample = task.observations, data.next_states[rows], data.states[rows]
        # Disturbances must stay last, where pairs would go.
        plain = task.model or task.disturbances
        return cls(task.observations, [] if plain else recognise_pairs(*sample))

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

    def transitions(self, data: Transitions) -> Transitions:
        states, next_states = self.states(data.states), self.states(data.next_states)
        return data._replace(states=states, next_states=next_states)

    def limits(self, task: Task) -> Space | None:
        """The task's limits on readings, as limits on states."""
        if (limits := task.limits) is None:
            return None
        for dim in itertools.chain(*self.pairs):
            if math.isfinite(limits.low[dim]) or math.isfinite(limits.high[dim]):
                raise InputError(
                    f"{limits.names[dim]!r} is a cosine or a sine, which objective.limits cannot "
                    "bound. Let the environment show the angle itself."
                )
        low, high = (
            [bounds[dim] for dim in self.singles] + [far] * len(self.pairs)
            for bounds, far in ((limits.low, -math.inf), (limits.high, math.inf))
        )
        return Space(self.space.names, low, high)

    def goal_in_states(self, reward: StateReward) -> StateReward:
        """A goal on a cosine and a sine is one on their angle, where the tangent's width counts."""
        if not (self.pairs and isinstance(reward, GaussianReward | QuadraticReward)):
            return reward
        goal, width = ([part[dim] for dim in self.singles] for part in (reward.goal, reward.width))
        for cos, sin in self.pairs:
            goal.append(math.atan2(reward.goal[sin], reward.goal[cos]))
            widths = reward.width[cos], reward.width[sin]
            along = math.hypot(math.sin(goal[-1]) / widths[0], math.cos(goal[-1]) / widths[1])
            width.append(1 / along if along > 1e-9 else math.sqrt(min(widths)))
        return type(reward)(goal, width, self.space.angles)
