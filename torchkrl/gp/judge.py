"""Choosing among value functions by what their greedy policies earn in the model."""

from collections.abc import Sequence
from functools import partial

import torch

from torchkrl.gp.agent import Outlook
from torchkrl.gp.planner import backup, predict_each
from torchkrl.gp.search import Search
from torchkrl.gp.value import ValueFunction
from torchkrl.gp.world import Outcome, States

# The judge looks this many horizons ahead, since a slow drift costs little within one.
HORIZONS, MOST_STEPS = 3, 300


def best_in_imagination(
    outlook: Outlook, search: Search, gamma: float, starts: States, values: Sequence[ValueFunction]
) -> int:
    """Follows the model's mean from `starts`, and returns the index of the least regret.

    Regrets are averaged as logarithms, or a few remote starts would outweigh all the others.
    """
    model, options = partial(outlook, sure=True), len(search.options)
    states = starts.repeat(len(values), 1)
    first_rows = torch.arange(len(states), device=states.device) * options
    weight, returns = torch.ones_like(states[:, 0]), torch.zeros_like(states[:, 0])
    for _ in range(min(round(HORIZONS / (1 - gamma)), MOST_STEPS)):
        outcomes = predict_each(model, states, search.options.expand(len(states), -1, -1))
        parts = zip(
            values,
            outcomes.mean.chunk(len(values)),
            outcomes.variance.chunk(len(values)),
            strict=True,
        )
        future = torch.cat([value.expected(mean, variance) for value, mean, variance in parts])
        rows = first_rows + backup(outcomes, future, gamma).view(-1, options).argmax(1)
        chosen = Outcome(*(part[rows] for part in outcomes))
        returns += weight * chosen.expected_reward
        weight, states = weight * gamma ** (1 / HORIZONS) * chosen.survival, chosen.mean
    returns = returns.nan_to_num(-1e300, -1e300, -1e300).view(len(values), -1)
    regret = returns.max() - returns
    floor = regret.amin(0).median() + 1e-3 * regret.median() + 1e-300
    return int((regret + floor).log().mean(1).argmin())
