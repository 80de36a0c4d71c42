"""Rewards of the next state whose expectation under a Gaussian has a closed form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkrl.dynamics import Numbers, States
from torchkrl.errors import InputError
from torchkrl.records import record
from torchkrl.spaces import tensor, wrap_axes


class StateReward(ABC):
    """A reward of the state that a step arrives in."""

    @abstractmethod
    def expected(self, mean: States, variance: States) -> Numbers:
        """E r(s') for s' ~ N(mean, diag(variance))."""

    def __call__(self, states: States) -> Numbers:
        return self.expected(states, torch.zeros_like(states))


@record("gaussian_reward")
class GaussianReward(StateReward):
    """r(s) = exp(-sum ((s - goal) / width)^2 / 2)"""

    goal: Sequence[float]
    width: Sequence[float]
    angles: Sequence[int] = ()

    def expected(self, mean: States, variance: States) -> Numbers:
        width = tensor(self.width, mean.device)
        error = wrap_axes(mean - tensor(self.goal, mean.device), self.angles) / width
        widening = 1 + variance / width.square()
        return ((error.square() / widening + widening.log()).sum(-1) / -2).exp()


@record("quadratic_reward")
class QuadraticReward(StateReward):
    """r(s) = -sum ((s - goal) / width)^2. An angle's spread is taken not to reach the far side."""

    goal: Sequence[float]
    width: Sequence[float]
    angles: Sequence[int] = ()

    def expected(self, mean: States, variance: States) -> Numbers:
        error = wrap_axes(mean - tensor(self.goal, mean.device), self.angles)
        return -((error.square() + variance) / tensor(self.width, mean.device).square()).sum(-1)


@record("cosine_reward")
class CosineReward(StateReward):
    """r(s) = cos(s[angle])"""

    angle: int

    def expected(self, mean: States, variance: States) -> Numbers:
        return self(mean) * (variance[..., self.angle] / -2).exp()

    def __call__(self, states: States) -> Numbers:
        return states[..., self.angle].cos()


def widened(reward: StateReward, more: int) -> StateReward:
    """For states with so many more coordinates, which do not count."""
    if not (more and isinstance(reward, GaussianReward | QuadraticReward)):
        return reward
    goal, width = [*reward.goal, *[0.0] * more], [*reward.width, *[math.inf] * more]
    return type(reward)(goal, width, reward.angles)


def goal_of(reward: object, size: int) -> list[float] | None:
    """In the first coordinates, with NaN for those that do not count."""
    if not isinstance(reward, GaussianReward | QuadraticReward):
        return None
    pairs = zip(reward.goal, reward.width, strict=True)
    return [goal if math.isfinite(width) else math.nan for goal, width in pairs][:size]


def in_degrees(
    function: Callable[..., Any],
    angles: Sequence[int],
    states: np.ndarray,
    actions: np.ndarray,
    next_states: np.ndarray,
) -> Any:
    """A reward function that takes these angles in degrees, on copies that are in radians."""
    for rows in (states, next_states):
        # Rounded, so that a logged 30 is 30 again and falls on the same side of a threshold.
        rows[:, angles] = np.degrees(rows[:, angles]).round(10)
    return function(states, actions, next_states)


def call_reward(function: Callable[..., Any], states: States, *others: Tensor) -> Numbers:
    """A user's reward function of NumPy batches."""
    arrays = (part.cpu().numpy().copy() for part in (states, *others))
    rewards = tensor(np.array(function(*arrays), dtype=float), states.device)
    if rewards.shape != states.shape[:1] or not rewards.isfinite().all():
        raise InputError(
            "The reward function must take batches (states, actions, next_states) and return one "
            f"finite number a row. For {len(states)} rows it gave shape {tuple(rewards.shape)}."
        )
    return rewards
