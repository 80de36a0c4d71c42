"""The rows that matter to good plans, among those of falls, spins and runaways."""

from itertools import pairwise

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.spaces import Space

# A median of fewer episodes says nothing of what is usual.
FEWEST_EPISODES = 3
# A row is wild this many ranges beyond where episodes go on their way to their best reward.
FENCE = 1.0


def episodes_of(data: Transitions) -> list[Transitions]:
    ends = [0, *((~data.continues).nonzero()[:, 0] + 1).tolist()]
    return [Transitions(*(x[first:last] for x in data)) for first, last in pairwise(ends)]


def relevant_rows(space: Space, data: Transitions, look_ahead: int) -> Bool[Tensor, "row"]:
    """Those near the starts, the typical episode's way to its best reward, or the best one's.

    A way lasts for `look_ahead` steps at least. Before any reward, no way is known to be good.
    """
    episodes, ordinary = episodes_of(data), data.rewards[~data.terminated]
    if len(episodes) < FEWEST_EPISODES or len(ordinary.unique()) < 2:
        return data.valid
    ways = []
    for each in episodes:
        steps = max(int(each.rewards.argmax()) + 1, look_ahead)
        way = torch.cat([each.states[:1], each.next_states[:steps]])
        ways.append(torch.cat([-way.amin(0), way.amax(0)]))
    starts = torch.stack([torch.cat([-x.states[0], x.states[0]]) for x in episodes])
    peaks = torch.stack([x.rewards.max() for x in episodes])
    best = ways[int(peaks.argmax())]
    reach = (
        torch.stack([torch.stack(ways).quantile(0.5, 0), starts.amax(0), best]).amax(0).view(2, -1)
    )
    reach = reach + FENCE * reach.sum(0)
    reach[:, list(space.angles)] = torch.inf
    inside = [(x >= -reach[0]) & (x <= reach[1]) for x in (data.states, data.next_states)]
    return (inside[0] & inside[1]).all(1) | data.terminated
