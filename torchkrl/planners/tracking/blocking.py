"""How a horizon is divided: into blocks of held actions (move blocking), and into samples."""

from typing import Any

import numpy as np

# Each block is about this much longer than the last.
GROWTH = 1.7


def blocks(horizon: int, dead_time: int, most: int) -> dict[str, Any]:
    """The fields of a `Problem`. Actions that the dead time keeps from acting are not planned."""
    last = max((horizon - dead_time) // 2, 1)
    count = min(int(np.log(last) / np.log(GROWTH)) + 1, most - 1)
    ends = np.maximum(np.geomspace(1, last, count).round(), np.arange(count) + 1)
    ends = np.append(ends[ends < horizon], horizon).astype(np.int64)
    starts, block_of = np.append(0, ends[:-1]), np.searchsorted(ends, np.arange(horizon), "right")
    # A ramp runs from the middle of the block before to the middle of this one.
    ramps = (np.minimum(ends[1:], 2 * starts[1:]) - starts[:-1]) / 2
    return {
        "block_of": block_of,
        "block_lengths": (ends - starts).astype(float),
        "shifted": block_of[np.minimum(starts + 1, horizon - 1)],
        "ramps": np.append(1.0, ramps),
    }


def samples(horizon: int, dead_time: int, most: int | None) -> dict[str, Any]:
    """The fields of a `Problem`. They lie closest just after the dead time. None is every step."""
    steps, first = np.arange(horizon), min(dead_time, horizon - 1)
    if most is None:
        return {
            "sample_times": steps,
            "sample_weights": np.ones(horizon),
            "relinearised": steps >= 0,
        }
    # The gaps grow evenly from one step, if they must.
    order = np.arange(count := min(most, horizon - first))
    growth = order * (order - 1) / max((count - 1) * (count - 2), 1)
    times = first + order + ((horizon - first - count) * growth).round().astype(np.int64)
    edges = np.r_[times[0] - 0.5, (times[1:] + times[:-1]) / 2, times[-1] + 0.5]
    early = (steps <= first) & ((first - steps) % -(-horizon // most) == 0)
    return {
        "sample_times": times,
        "sample_weights": np.diff(edges),
        "relinearised": early | np.isin(steps - 1, times),
    }
