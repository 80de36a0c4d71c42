"""Choosing among value functions by what their greedy policies earn in the model."""

from collections.abc import Sequence
from functools import partial

import torch

from torchkrl.dynamics import Controls, States
from torchkrl.planners.base import MDP
from torchkrl.planners.value.bellman import backup, predict_each
from torchkrl.planners.value.interpolation import ValueFunction

# It looks this many horizons ahead, since a slow drift costs little within one.
HORIZONS, MOST_STEPS = 3, 300


def best_in_model(
    mdp: MDP, options: Controls, starts: States, values: Sequence[ValueFunction]
) -> int:
    """The index of the least regret along the model's mean from `starts`.

    Regrets are averaged as logarithms, or a few remote starts would outweigh all the others.
    """

    def greedy(states: States, time: int) -> Controls:
        tried = options.expand(len(states), -1, -1)
        outcomes = predict_each(partial(mdp, epistemic=False), states, tried)
        parts = zip(values, *(part.chunk(len(values)) for part in outcomes[:2]), strict=True)
        future = torch.cat([value.expected(mean, variance) for value, mean, variance in parts])
        return options[backup(outcomes, future, mdp.gamma).view(tried.shape[:2]).argmax(1)]

    steps = min(round(HORIZONS / (1 - mdp.gamma)), MOST_STEPS)
    _, rewards, _ = mdp.rollout(greedy, starts.repeat(len(values), 1), steps)
    times = torch.arange(steps, dtype=starts.dtype, device=starts.device)
    returns = mdp.gamma ** (times / HORIZONS) @ rewards
    returns = returns.nan_to_num(-1e300, -1e300, -1e300).view(len(values), -1)
    regret = returns.max() - returns
    floor = regret.amin(0).median() + 1e-3 * regret.median() + 1e-300
    return int((regret + floor).log().mean(1).argmin())
