"""The reward of a predicted step, and the chance that the episode goes on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, Prediction, States
from torchkrl.envs.rewards import StateReward
from torchkrl.objectives.cost_term import StateCost
from torchkrl.objectives.learned_reward import LearnedReward
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.termination import HalfSpaces, QuadricSet, TerminalVote
from torchkrl.records import record
from torchkrl.spaces import Space


class Outcome(NamedTuple):
    """With chance `survival`: `reward`, and the `Prediction`. Otherwise the episode terminates.

    `terminal_reward` is the chance of that times its reward.
    """

    mean: States
    variance: States
    epistemic: Numbers
    reward: Numbers
    survival: Numbers
    terminal_reward: Numbers

    @property
    def expected_reward(self) -> Numbers:
        return torch.addcmul(self.terminal_reward, self.survival, self.reward)

    def while_alive(self, values: Numbers, steps: int) -> Float[Tensor, "step start"]:
        """Where the rows are the steps of paths: each value times the chance of getting there."""
        alive = self.alive(steps)
        before = torch.cat([torch.ones_like(alive[:1]), alive[:-1]])
        return (before * values.view(steps, -1)).where(before > 0, 0)

    def alive(self, steps: int) -> Float[Tensor, "step start"]:
        """The chance of going on after each step of those paths."""
        return self.survival.view(steps, -1).cumprod(0)

    def terminating(self, goes_on: Numbers, reward: Numbers | float) -> "Outcome":
        """With one more way to terminate, which earns `reward`."""
        paid = self.terminal_reward + self.survival * (1 - goes_on) * reward
        return self._replace(survival=self.survival * goes_on, terminal_reward=paid)


@record("objective")
class Objective:
    """A reward and the sets in which an episode terminates. Elsewhere `space` bounds the state.

    `smoothing` is a variance of the state over which both are averaged. The `limits`, the
    plant's end `stops` and a user's own `cost` are for the predictive planners.
    """

    space: Space
    reward: StateReward | LearnedReward
    terminal_sets: Sequence[HalfSpaces | QuadricSet | TerminalVote] = ()
    smoothing: Float[Tensor, "dim"] | float = 0.0
    limits: Limits | None = None
    cost: StateCost | None = None
    stops: Limits | None = None

    def __call__(self, states: States, actions: Controls, after: Prediction) -> Outcome:
        nothing, variance = torch.zeros_like(after.epistemic), after.variance + self.smoothing
        outcome = Outcome(*after, nothing, nothing + 1, nothing)
        for terminal_set in self.terminal_sets:
            outcome = outcome.terminating(*terminal_set(after.mean, variance))
        mean = after.mean.clamp(*self.space.bounds(states.device))
        if isinstance(self.reward, StateReward):
            reward = self.reward.expected(mean, variance)
        else:
            reward = self.reward(mean if self.reward.on_arrival else states, actions)
        if self.cost is not None:
            reward = reward - self.cost(states, actions)
        return outcome._replace(mean=mean, reward=reward)

    def smoothed(self, variance: Float[Tensor, "dim"]) -> "Objective":
        reward = self.reward
        if isinstance(reward, LearnedReward):
            reward = replace(reward, smoothing=variance)
        return replace(self, reward=reward, smoothing=variance)

    def terminal_sides(self) -> list[tuple[int, float, float]]:
        """The coordinate, the sign and the position of each side past which an episode ends."""
        return [
            (dim, sign, sign * limit)
            for each in self.terminal_sets
            if isinstance(each, HalfSpaces)
            for dim, sign, limit in zip(
                each.dims, each.signs.tolist(), each.limits.tolist(), strict=True
            )
        ]
