"""Temporal differences as compiled loops, for one replica at a time.

A replica's arrays hold no padding, so its result is the same to the last bit beside any others.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from torchkrl import numba_cache, numba_math
from torchkrl.envs import Transitions
from torchkrl.kernels import numba_gaussians
from torchkrl.kernels.numba_gaussians import Bound, bind, features_at, scale
from torchkrl.numba_math import compiled, dot
from torchkrl.spaces import as_array

Matrix = Float[np.ndarray, "row feature"]
PerFeature = Float[np.ndarray, "replica feature"]


class Steps(NamedTuple):
    """`Transitions` as arrays, with the factors that the discount gives each row."""

    states: Float[np.ndarray, "replica step dim"]
    next_states: Float[np.ndarray, "replica step dim"]
    rewards: Float[np.ndarray, "replica step"]
    valid: Bool[np.ndarray, "replica step"]
    discounts: Float[np.ndarray, "replica step"]  # Of the next state's value.
    decays: Float[np.ndarray, "replica step"]  # Of the trace, on to the next row.

    @classmethod
    def of(cls, steps: Transitions, gamma: float, trace_decay: float) -> "Steps":
        discounts = float(gamma) * ~steps.terminated.numpy()
        decays = float(gamma * trace_decay) * steps.continues.numpy()
        given = steps.states, steps.next_states, steps.rewards, steps.valid
        return cls._make([*map(as_array, given), *map(np.ascontiguousarray, (discounts, decays))])


@compiled
def tabulate(
    metric: Any, steps: Any, replica: int, bound: Bound
) -> tuple[Matrix, Int[np.ndarray, "row"], Int[np.ndarray, "row"]]:
    """The features at the valid steps' states; those steps; and the row of each one's next state.

    A next state gets a row of its own, after the others, only if no step starts from it.
    """
    states, next_states = steps.states[replica], steps.next_states[replica]
    taken, count = np.empty(len(states), np.int64), 0
    for t in range(len(states)):
        taken[count] = t
        count += steps.valid[replica, t]
    points, following = np.empty((2 * count, states.shape[1])), np.empty(count, np.int64)
    size = count
    for i in range(count):
        joined = i + 1 < count
        for dim in range(states.shape[1]):
            points[i, dim], points[size, dim] = states[taken[i], dim], next_states[taken[i], dim]
            joined = joined and points[size, dim] == states[taken[i + 1], dim]
        following[i] = i + 1 if joined else size
        size += not joined
    scaled = scale(metric, replica, points[:size])
    table, room = np.empty((size, bound.shape[2])), np.empty(bound.shape[2])
    for i in range(size):
        features_at(table[i], bound, scaled, i, metric.least_exponent, room)
    return table, taken[:count], following


@compiled
def regression(
    metric: Any,
    steps: Any,
    replica: int,
    bound: Bound,
    weights: Float[np.ndarray, "feature"],
    residual: bool,
) -> tuple[Matrix, Float[np.ndarray, "row"]]:
    """The columns and targets of a sparse update."""
    table, taken, following = tabulate(metric, steps, replica, bound)
    values, targets, later = np.empty(len(table)), np.empty(len(taken)), 0.0
    for i in range(len(table)):
        values[i] = dot(weights, table[i])
    for i in range(len(taken) - 1, -1, -1):
        at = replica, taken[i]
        delta = steps.rewards[at] + steps.discounts[at] * values[following[i]] - values[i]
        targets[i] = later = delta + steps.decays[at] * later
    if residual:
        for i in range(len(taken)):
            now, then, discount = table[i], table[following[i]], steps.discounts[replica, taken[i]]
            for j in range(len(now)):
                now[j] -= discount * then[j]
    return table[: len(taken)], targets


def _trace_updates(
    metric: Any,
    steps: Any,
    centres: Float[np.ndarray, "feature dim"],
    kinds: Int[np.ndarray, "feature"],
    weights: PerFeature,
    rate: float,
    first: int,
    stride: int,
) -> None:
    """TD(lambda) on fixed features, in place."""
    for replica in range(first, len(weights), stride):
        bound = bind(metric, replica, centres, kinds)
        table, taken, following = tabulate(metric, steps, replica, bound)
        own, trace = weights[replica], np.zeros(len(kinds))
        for i in range(len(taken)):
            at, now = (replica, taken[i]), table[i]
            future = steps.discounts[at] * dot(own, table[following[i]])
            change, decay = rate * (steps.rewards[at] + future - dot(own, now)), steps.decays[at]
            for j in range(len(own)):
                eligible = trace[j] + now[j]
                own[j], trace[j] = own[j] + change * eligible, decay * eligible


trace_updates = numba_cache.cached(compiled, _trace_updates, uses=[numba_math, numba_gaussians])
