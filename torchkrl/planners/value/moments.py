"""The mean and variance of a fixed policy's return, from the second-moment Bellman equation.

With M = V^2 + Var, M(s) = E[r^2 + 2 gamma r V(s') + gamma^2 M(s')] is the same as
Var(s) = Var[r + gamma V(s')] + gamma^2 E Var(s'). Both are solved on a grid finer than the
planner's, with weights that are probabilities, so that no variance can come out negative.
"""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.envs.rewards import StateReward
from torchkrl.errors import InputError
from torchkrl.objectives.objective import Outcome
from torchkrl.planners.base import MDP
from torchkrl.planners.value.support import Factors, Support, contract
from torchkrl.spaces import wrap

# By the number of coordinates: under 10,000 nodes, which take seconds.
POINTS_PER_AXIS = {1: 401, 2: 81, 3: 21}
# Sweeps stop when all later steps together count for this share of the return.
TAIL = 1e-4


def node_weights(axis: Tensor, mean: Numbers, variance: Numbers, periodic: bool) -> Tensor:
    """The expected weights of linear interpolation on an evenly spaced axis.

    Interpolation itself adds a variance of spacing^2 / 6, so that much is taken off first.
    """
    spacing = axis[1] - axis[0]
    offset = mean[:, None] - axis
    distance = (wrap(offset) if periodic else offset).abs() / spacing
    deviation = (variance[:, None] / spacing**2 - 1 / 6).clamp(min=1e-12).sqrt()

    def excess(level: Tensor) -> Tensor:
        """E max(X - level, 0) for X ~ N(0, deviation^2)."""
        z = (level / deviation).clamp(-30, 30)
        return deviation * (z * z / -2).exp() / math.sqrt(math.tau) - level * torch.special.ndtr(-z)

    weights = (excess(distance - 1) - 2 * excess(distance) + excess(distance + 1)).clamp(min=0)
    weights = weights * (weights > 1e-30)
    return weights / weights.sum(1, keepdim=True)


class ReturnMoments:
    """The mean and variance of a policy's return, solved on a grid over the support's box."""

    def __init__(self, mdp: MDP, policy: Callable[[States], Controls], support: Support) -> None:
        box, gamma, reward = support.box, mdp.gamma, mdp.objective.reward
        if box.size not in POINTS_PER_AXIS:
            raise InputError(
                f"The return's variance needs a grid, so at most {max(POINTS_PER_AXIS)} state "
                f"coordinates, and this task has {box.size}. Estimate it by rollouts."
            )
        self.mdp, self.policy, self.gamma = mdp, policy, gamma
        self.grid = Support.grid(box, POINTS_PER_AXIS[box.size], support.spacing.device)
        nodes = self.grid.points
        zero = torch.zeros_like(nodes[:, 0])
        self.arrival = reward(nodes) if isinstance(reward, StateReward) else zero
        outcome, weights = self._step(nodes)
        sweeps = range(math.ceil(math.log(TAIL) / math.log(max(gamma, TAIL))) + 1)
        self.values = self.variances = zero
        for _ in sweeps:
            self.values = self._mean(outcome, weights)
        local = self._local_variance(outcome, weights)
        for _ in sweeps:
            self.variances = local + self._later_variance(outcome, weights)

    def __call__(self, states: States) -> Float[Tensor, "point 2"]:
        step = self._step(states)
        variance = self._local_variance(*step) + self._later_variance(*step)
        return torch.stack([self._mean(*step), variance], -1)

    def _step(self, states: States) -> tuple[Outcome, Factors]:
        outcome, box = self.mdp(states, self.policy(states)), self.grid.box
        if isinstance(self.mdp.objective.reward, StateReward):  # It is paid on arrival.
            outcome = outcome._replace(reward=torch.zeros_like(outcome.reward))
        mean = box.clamped(outcome.mean)
        weights = [
            node_weights(axis[:, 0], mean[:, dim], outcome.variance[:, dim], dim in box.angles)
            for dim, axis in enumerate(self.grid.blocks)
        ]
        return outcome, weights

    def _mean(self, outcome: Outcome, weights: Factors) -> Numbers:
        onward = contract(weights, self.arrival + self.gamma * self.values)
        return outcome.expected_reward + outcome.survival * onward

    def _local_variance(self, outcome: Outcome, weights: Factors) -> Numbers:
        """Var[r + gamma V(s')]: that among next states, and that between going on and ending."""
        onward, survival = self.arrival + self.gamma * self.values, outcome.survival
        mean = contract(weights, onward)
        among = (contract(weights, onward.square()) - mean.square()).clamp(min=0)
        ending = outcome.terminal_reward / (1 - survival).clamp(min=1e-12)
        return survival * (among + (1 - survival) * (outcome.reward + mean - ending).square())

    def _later_variance(self, outcome: Outcome, weights: Factors) -> Numbers:
        return self.gamma**2 * outcome.survival * contract(weights, self.variances)
