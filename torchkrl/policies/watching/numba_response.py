"""Whether the readings answer the actions, compiled. Its twin is export/firmware/response.c.

A free run of the model starts anew whenever a reading moves towards its setpoint or crosses it.
While the reading does neither, that run is what the plant does if the sensor has failed.
"""

import math

from torchkrl.models.numba_filter import Estimate, add_load
from torchkrl.models.numba_model import apart, keep_angles, law, read_taps, step_uncertain
from torchkrl.models.tables import Array, Law, Noise, Scratch
from torchkrl.numba_math import FAR, clamp, leaf
from torchkrl.planners.tracking.tables import Memory, Problem
from torchkrl.policies.watching.tables import Findings, Thresholds


@leaf
def run_on(m: Law, n: Noise, x: Array, run: Array, corrected: bool, s: Scratch) -> None:
    """One step of an uncertain state and a load, under the inputs that `x` has just taken in."""
    for i in range(m.uncertain):
        s.values[i] = run[i]
    read_taps(m, x, 1, corrected, s)
    law(m, 0, s)
    add_load(m, n, run, run[m.uncertain :], s)
    step_uncertain(m, run, s.change, s)
    keep_angles(m, run)


@leaf
def draw_towards(m: Law, e: Estimate, f: Findings, k: int, share: float, of_load: float) -> None:
    """Move reading k's part of the free run by these shares of the way to the estimate."""
    for i in range(m.uncertain):
        if i >= m.measured or i % m.readings == k:
            gap = apart(m, k, f.free_run[i], e.x[i]) if i == k else f.free_run[i] - e.x[i]
            f.free_run[i] = e.x[i] + (1 - share) * clamp(gap, -FAR, FAR)
    f.anchor[k] = e.x[k] + (1 - share) * clamp(apart(m, k, f.anchor[k], e.x[k]), -FAR, FAR)
    gap = f.free_run[m.uncertain + k] - e.load[k]
    f.free_run[m.uncertain + k] = e.load[k] + (1 - of_load) * clamp(gap, -FAR, FAR)


@leaf
def start_free_run(m: Law, e: Estimate, f: Findings, k: int) -> None:
    """A filter that resumes takes the plant to be at rest, so for a while its load is false."""
    draw_towards(m, e, f, k, 1.0, 0.0 if f.resuming[0] > 0 else 1.0)
    f.worst[k], f.overdue[k] = f.last_reading[k], 0.0


@leaf
def is_silent(v: Thresholds, f: Findings, k: int) -> bool:
    return f.overdue[k] > v.patience[k]


@leaf
def goal_of(p: Problem, memory: Memory, k: int, otherwise: float) -> float:
    """Reading k's setpoint, within its limits."""
    for i in range(len(p.outputs) if memory.aimed[0] else 0):
        if p.outputs[i] == k:
            return clamp(memory.setpoint[i], p.limit_low[0, k], p.limit_high[0, k])
    return otherwise


@leaf
def check_reading(
    m: Law, v: Thresholds, e: Estimate, f: Findings, k: int, seen: float, goal: float
) -> None:
    error, expected = apart(m, k, goal, seen), apart(m, k, f.free_run[k], f.anchor[k])
    way = 1.0 if error > 0 else -1.0 if error < 0 else 0.0
    advance, large = way * apart(m, k, seen, f.worst[k]), v.large_move[k]
    # While a reading is silent its run goes on, and a mended one could never catch up with it.
    silent = is_silent(v, f, k)
    least = v.answered * min(abs(expected), large if silent else FAR)
    answered = advance > max(least, (2 if silent else 1) * v.least_answer[k])
    arrived = way != f.way[k] or abs(error) < v.least_answer[k] / 2
    if f.repeats[k] == 0 and (answered or arrived):
        start_free_run(m, e, f, k)
    elif not silent:
        side = way if way else -1.0 if expected < 0 else 1.0
        short = side * apart(m, k, f.free_run[k], seen)
        repeating = f.repeats[k] > v.patience[k]
        wide = short > (large if repeating else v.wider * large)
        missed = wide and side * expected > large
        missed |= abs(error) > large and -way * e.load[k] > v.far_load[k]
        missed |= f.repeats[k] > v.frozen[k] and abs(expected) > v.small_move[k]
        f.overdue[k] = f.overdue[k] + 1 if missed else 0.0
        if wide and min(way * expected, short - abs(error)) > large:
            f.overdue[k] = FAR  # The plant may be far past its setpoint, so there is no waiting.
        # A load that ramps slowly also keeps a reading where it is, but for its noise.
        fading = (not repeating) * v.forgetting / max(abs(short) / large, 1.0)
        draw_towards(m, e, f, k, fading + v.growth, fading)
    if advance < 0 or way != f.way[k]:
        f.worst[k] = seen
    f.way[k] = way


@leaf
def check_readings(
    m: Law,
    n: Noise,
    p: Problem,
    v: Thresholds,
    e: Estimate,
    memory: Memory,
    f: Findings,
    seen: Array,
    s: Scratch,
) -> None:
    run_on(m, n, e.x, f.free_run, True, s)
    for k in range(m.readings):
        if math.isfinite(seen[k]):
            check_reading(m, v, e, f, k, seen[k], goal_of(p, memory, k, seen[k]))


@leaf
def check_actuator(v: Thresholds, f: Findings, i: int, asked: float, applied: float) -> None:
    """One that moves is only slow, or in someone else's hands."""
    f.told[0] = 1
    if abs(applied - asked) <= v.heeded[i] or abs(applied - f.stuck_at[i]) > v.heeded[i]:
        f.stuck_at[i], f.unheeded[i] = applied, 0.0
    else:
        f.unheeded[i] += 1


@leaf
def has_no_response(m: Law, p: Problem, v: Thresholds, f: Findings) -> bool:
    """An actuator of which nothing is said is taken to follow."""
    found = False
    for k in range(m.readings):
        found |= is_silent(v, f, k)
    for i in range(m.effects):
        f.unheeded[i] *= f.told[0]
        found |= f.unheeded[i] > len(p.block_of)
    f.told[0] = 0
    return found
