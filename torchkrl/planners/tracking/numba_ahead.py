"""What an output should do at a later step, compiled. Its twin is export/firmware/ahead.c.

`a` is an `Ahead`. A step is counted from now, and `w.path` is the plan's path up to it.
"""

import math

from torchkrl.models.tables import Array, Law
from torchkrl.numba_math import FAR, clamp, leaf, wrapped
from torchkrl.planners.tracking.tables import Ahead, Memory, Problem, Work


@leaf
def entry_at(table: Array, step: int, column: int) -> float:
    return clamp(table[min(max(step, 0), len(table) - 1), column], -FAR, FAR)


@leaf
def output_at(p: Problem, table: Array, step: int, i: int) -> float:
    """As the controller counts it: from its origin, and in radians."""
    return (entry_at(table, step, i) - p.origin[p.outputs[i]]) * p.unit[p.outputs[i]]


@leaf
def disturbance_at(m: Law, p: Problem, a: Ahead, x: Array, step: int, which: int) -> float:
    """Of that input. It changes as its forecast does, from what was measured."""
    now, i = x[m.uncertain - m.effects + which - min(step, 0) * m.inputs], which - m.effects
    if step <= 0 or not len(a.forecast):
        return now
    k = m.readings + i
    change = (entry_at(a.forecast, step, i) - entry_at(a.forecast, 0, i)) * p.unit[k]
    return clamp(now + change, p.observation_low[k], p.observation_high[k])


@leaf
def has_band(a: Ahead, i: int) -> bool:
    return len(a.band_low) > 0 and not math.isnan(a.band_low[0, i])


@leaf
def band_at(m: Law, p: Problem, a: Ahead, near: float, step: int, i: int) -> tuple[float, float]:
    """An angle's is the short way round from `near`."""
    low, high = output_at(p, a.band_low, step, i), output_at(p, a.band_high, step, i)
    off = (low + high) / 2 - near
    turns = wrapped(off) - off if m.is_angle[p.outputs[i]] else 0.0
    return low + turns, high + turns


@leaf
def wanted_at(
    m: Law, p: Problem, a: Ahead, x: Array, memory: Memory, w: Work, step: int, i: int
) -> tuple[float, float]:
    """The ends of output i's band, less their margins, or else its setpoint twice."""
    k = p.outputs[i]
    if has_band(a, i):
        low, high = band_at(m, p, a, x[k], step, i)
        ripple = min(p.ripple[k], (high - low) / 2)
        low, high = low + ripple, high - ripple
        widest = p.widest_margin * (high - low)
        at_rest = p.band_deviations * math.sqrt(w.rest_variance[k])
        below = min(at_rest + p.doubt[k] * abs(low + at_rest - x[k]), widest)
        return low + below, high - min(at_rest + p.doubt[k] * abs(high - at_rest - x[k]), widest)
    moving = len(a.profile) > 1
    asked = output_at(p, a.profile, step, i) if moving else memory.setpoint[i]
    near = w.path[k] if moving else x[k]
    asked = near + wrapped(asked - near) if m.is_angle[k] else asked
    return asked, asked
