"""Planning with actions to spare, compiled. Its twin is export/firmware/redundancy.c.

A trade is a move of a few actions that leaves the outputs at rest. All here is in shares.
"""

from torchkrl.numba_math import FAR, clamp, leaf
from torchkrl.planners.tracking.numba_qp import packed
from torchkrl.planners.tracking.tables import Array, Problem, Programme


@leaf
def along(p: Problem, share: float, trade: int, i: int) -> float:
    """How far action i is from idle along a trade in which it has a part."""
    return (share - p.idle_share[i]) / p.trades[trade, i]


@leaf
def is_opposed(p: Problem, shares: Array, action: int) -> bool:
    """Whether the others of some trade would cancel this action, so that it should be idle."""
    for trade in range(len(p.trades)):
        for side in range(2 if p.idles[trade] and p.trades[trade, action] else 0):
            way = 1.0 if side else -1.0
            own = way * along(p, shares[action], trade, action)
            last = own >= -1e-6
            for i in range(len(p.idle_share)):
                if i != action and p.trades[trade, i]:
                    last &= way * along(p, shares[i], trade, i) > clamp(own, 1e-6, FAR)
            if last:
                return True
    return False


@leaf
def move_towards(p: Problem, shares: Array, preferred: Array) -> None:
    """A little nearer to the preferred shares, by trades that make no actions cancel."""
    for trade in range(len(p.trades)):
        parts, length, least, most = p.trades[trade], 0.0, FAR, -FAR
        for i in range(len(parts)):
            length += (preferred[i] - shares[i]) * p.pulls[trade, i]
        for i in range(len(parts)):
            if parts[i]:
                length = (clamp(shares[i] + length * parts[i], 0.0, 1.0) - shares[i]) / parts[i]
        for i in range(len(parts)):
            if parts[i]:
                distance = along(p, shares[i] + length * parts[i], trade, i)
                least, most = min(least, distance), max(most, distance)
        for i in range(len(parts) if least <= 0 <= most or not p.idles[trade] else 0):
            shares[i] += length * parts[i]


@leaf
def add_split(p: Problem, plan: Array, split: Array, surplus: Array, q: Programme) -> None:
    """The cost of how far each block is from these shares along each trade."""
    size = len(split)
    for block in range(len(p.ramps)):
        weight, at = p.switching * p.block_lengths[block], block * size
        for trade in range(len(p.trades)):
            parts, distance = p.trades[trade], 0.0
            for i in range(size):
                distance += parts[i] * (plan[at + i] - split[i])
            for i in range(size):
                own = weight * parts[i] / (1 + surplus[i])
                q.slope[at + i] += own * distance
                for j in range(i + 1):
                    q.hessian[packed(at + i, at + j)] += own * parts[j] / (1 + surplus[j])
