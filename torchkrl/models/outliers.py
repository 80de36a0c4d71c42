"""Finding readings that a sensor's fault put far from all the others."""

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.envs import Transitions

# Outliers are at most this share of a coordinate's readings on either side.
MOST_SHARE = 0.1
# An empty gap of this many times the other readings' range parts them from the rest.
GAP = 2.0


def outlier_rows(data: Transitions) -> Bool[Tensor, "row"]:
    """The transitions into or out of an outlier.

    A plant passes through the values on its way, so it leaves no such gap. Episodes at another
    operating point leave one, but no step jumps across it.
    """
    pairs = torch.stack([data.states, data.next_states])
    found = torch.zeros_like(data.terminated)
    for readings in torch.cat([pairs, -pairs], 2).unbind(2):
        ordered = readings.flatten().sort().values
        tail = int(MOST_SHARE * len(ordered))
        below, above = ordered[-tail - 1 : -1], ordered[len(ordered) - tail :]
        span = below - ordered[tail]
        gaps = ((above - below > GAP * span) & (span > 0)).nonzero()
        if len(gaps):
            far = readings > below[gaps[0]]
            if ((far[0] != far[1]) & ~data.terminated).any():
                found |= far.any(0)
    return found


def without_outliers(data: Transitions) -> Transitions:
    return data.rows(~outlier_rows(data))
