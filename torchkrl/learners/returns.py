"""Temporal differences and their lambda-weighted sums."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions

PerStep = Float[Tensor, "replica step"]


def temporal_differences(
    transitions: Transitions, values: PerStep, next_values: PerStep, gamma: float
) -> PerStep:
    """delta_t = r + gamma V(s') - V(s). A time limit still bootstraps, and padding gives zero."""
    future = next_values.masked_fill(transitions.terminated, 0.0)
    return (transitions.rewards + gamma * future - values) * transitions.valid


def discounted_sums(terms: PerStep, decay: PerStep) -> PerStep:
    """y_t = terms_t + decay_t y_{t+1}, in log(steps) rounds that each double the reach."""
    sums, decay, reach = terms.clone(), decay.clone(), 1
    while reach < terms.shape[-1]:
        sums[..., :-reach] += decay[..., :-reach] * sums[..., reach:]
        decay = decay * torch.nn.functional.pad(decay[..., reach:], (0, reach))
        reach *= 2
    return sums
