"""Spikes and impossible jumps in the readings, compiled. Its twin is export/firmware/screening.c.

Here and in the files beside it, `v` is the `Thresholds` and `f` the `Findings`.
"""

import math

from torchkrl.models.numba_filter import Estimate
from torchkrl.models.numba_model import apart
from torchkrl.models.tables import Array, Law
from torchkrl.numba_math import leaf
from torchkrl.policies.watching.tables import Findings, Thresholds


@leaf
def surprise_of(m: Law, e: Estimate, f: Findings, seen: Array, k: int) -> float:
    """How far reading k's change is from the predicted one."""
    return abs(apart(m, k, seen[k], e.x[k]) - f.residual[k])


@leaf
def allowance(v: Thresholds, f: Findings, k: int) -> float:
    """One surprise may be a spike, but a second is the plant's doing."""
    return 4 * f.surprise[k] if f.surprise[k] > v.spike[k] else v.spike[k]


@leaf
def is_impossible(m: Law, v: Thresholds, e: Estimate, f: Findings, seen: Array, k: int) -> bool:
    return surprise_of(m, e, f, seen, k) > max(v.reach[k], allowance(v, f, k))


@leaf
def count_jumps(m: Law, v: Thresholds, e: Estimate, f: Findings, seen: Array, begun: bool) -> bool:
    """Whether a reading is impossible. With no estimate, the doubt from the last jump stands."""
    jumped, agree = not begun and f.jumps[0] > 0, True
    for k in range(m.readings):
        if math.isfinite(seen[k]):
            jumped |= begun and is_impossible(m, v, e, f, seen, k)
            agree &= abs(apart(m, k, seen[k], f.last_reading[k])) <= v.reach[k]
            f.repeats[k] = f.repeats[k] + 1 if seen[k] == f.last_reading[k] else 0.0
            f.last_reading[k] = seen[k]
    f.jumps[0] = (f.jumps[0] + 1 if agree else 1.0) if jumped else 0.0
    return jumped


@leaf
def drop_spikes(m: Law, v: Thresholds, e: Estimate, f: Findings, seen: Array) -> None:
    """A spike becomes NaN. If the move is real, the next reading shows it. A repeat is no spike."""
    for k in range(m.readings):
        if math.isfinite(seen[k]):
            surprise, most = surprise_of(m, e, f, seen, k), allowance(v, f, k)
            seen[k] = math.nan if surprise > most and not f.repeats[k] else seen[k]
            f.surprise[k] = surprise
