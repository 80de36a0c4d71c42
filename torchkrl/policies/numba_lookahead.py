"""Greedy episodes on the pendulum as one compiled loop. `lookahead.py` is the reference."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from torchkrl import numba_cache, numba_math
from torchkrl.envs import numba_pendulum
from torchkrl.kernels import numba_gaussians
from torchkrl.kernels.numba_gaussians import bind, features_at, scale
from torchkrl.numba_math import compiled, dot

# The features are padded to a multiple of this, which spares the vector loops their slow ends.
LANES = 8


def _follow(
    plant: Any,
    metric: Any,
    centres: Float[np.ndarray, "replica feature dim"],
    kinds: Int[np.ndarray, "replica feature"],
    weights: Float[np.ndarray, "replica feature"],
    gamma: float,
    torques: Float[np.ndarray, "option"],
    noise: Float[np.ndarray, "step #replica episode dim"],
    states: Float[np.ndarray, "time replica episode dim"],
    actions: Float[np.ndarray, "step replica episode 1"],
    first: int,
    stride: int,
) -> None:
    """Fill `actions`, and `states` after their first row. `noise` may have no steps."""
    _, replicas, episodes, dims = states.shape
    options = len(torques)
    rows, moved = np.empty((4, episodes * options)), np.zeros((episodes * options, dims))
    for replica in range(first, replicas, stride):
        # Padded for itself alone, a replica's sums are rounded alike whatever runs beside it.
        count = weights.shape[1]
        while count and weights[replica, count - 1] == 0.0:
            count -= 1
        count += -count % LANES
        bound = bind(metric, replica, centres[replica, :count], kinds[replica, :count])
        features, room, own = np.empty(count), np.empty(count), weights[replica]
        for time in range(len(actions)):
            now, later = states[time, replica], states[time + 1, replica]
            for episode in range(episodes):
                for option in range(options):
                    i = episode * options + option
                    rows[0, i], rows[1, i] = now[episode, 0], now[episode, 1]
                    rows[2, i] = torques[option]
            numba_pendulum.step(plant, rows)
            for i in range(len(moved)):
                moved[i, 0], moved[i, 1] = rows[0, i], rows[1, i]
            scaled = scale(metric, replica, moved)
            for episode in range(episodes):
                best, most = episode * options, -np.inf
                for i in range(episode * options, (episode + 1) * options):
                    features_at(features, bound, scaled, i, metric.least_exponent, room)
                    value = rows[3, i] + gamma * dot(features, own)
                    if value > most:
                        best, most = i, value
                actions[time, replica, episode, 0] = rows[2, best]
                for dim in range(dims):
                    later[episode, dim] = moved[best, dim]
                    if len(noise):
                        later[episode, dim] += noise[time, replica % noise.shape[1], episode, dim]


follow = numba_cache.cached(compiled, _follow, uses=[numba_math, numba_gaussians, numba_pendulum])
