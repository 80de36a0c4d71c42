"""Following a plan through the model, and tightening its limits, compiled.

Its twin is export/firmware/prediction.c. `p` is a `Problem`, and `w` its `Work`.
"""

import math

from torchkrl.models.numba_model import action_range, felt, law, law_at_rest, step_uncertain
from torchkrl.models.tables import Array, Law, Scratch
from torchkrl.numba_math import clamp, leaf
from torchkrl.planners.tracking.tables import Memory, Problem, Programme, Work


@leaf
def stage_of(p: Problem, time: int) -> int:
    """Of the readings that follow this step."""
    return min(time + 1, len(p.error_weights) - 1)


@leaf
def follow(
    m: Law, p: Problem, x: Array, plan: Array, scenario: int, time: int, s: Scratch, w: Work
) -> None:
    """Move `w.path` from this step to the next. Between linearisations, the law is straight.

    An added dead time comes before step 0, so that the plan's responses keep their steps.
    """
    first = time == -s.late[0]
    for i in range(m.uncertain):
        s.values[i] = w.path[i] = x[i] if first else w.path[i]
    for tap in range(len(m.tap_input)):
        which = m.tap_input[tap]
        when = time - m.tap_delay[tap] + (0 if which < m.effects else s.late[0])
        if when >= 0 and which < m.effects:
            w.entry[tap] = p.block_of[when] * m.effects + which
            value = action_range(m, which) * plan[w.entry[tap]]
        else:  # A disturbance stays as it is now.
            w.entry[tap] = -1
            value = x[m.uncertain - m.effects + which - min(when, 0) * m.inputs]
        s.values[m.uncertain + tap] = felt(s, which, value) if which < m.effects else value
    if first or (time >= 0 and p.relinearised[time] and not m.linear):
        law(m, scenario, s)
        for i in range(len(w.about)):
            w.about[i] = s.values[i]
    for k in range(m.readings):
        change = s.change[k] + w.load[k]
        for i in range(len(w.about)):
            change += s.slopes[k, i] * (s.values[i] - w.about[i])
        w.earlier_pace[k], w.pace[k] = w.pace[k], change
    step_uncertain(m, w.path, w.pace, s)


@leaf
def propagate_variance(
    m: Law, p: Problem, x: Array, load: Array, memory: Memory, s: Scratch, w: Work, q: Programme
) -> None:
    """The variance of each limited reading along the last plan, over the posterior's scenarios.

    To that comes the model's discrepancy, which is a share of the predicted change.
    Each scenario has the load with which it agrees with the mean at rest here, as its filter would.
    """
    means, count = q.below, len(p.limited)
    for scenario in range(len(m.trend)):
        law_at_rest(m, 0, x, x[m.uncertain :], s)
        for k in range(m.readings):
            w.load[k] = load[k] + s.change[k]
        law_at_rest(m, scenario, x, x[m.uncertain :], s)
        for k in range(m.readings):
            w.load[k] -= s.change[k]
        sample = 0
        for time in range(-s.late[0], len(p.block_of)):
            follow(m, p, x, memory.plan, scenario, time, s, w)
            if time != p.sample_times[sample]:
                continue
            for j in range(count):
                r, y = sample * count + j, w.path[p.limited[j]]
                if scenario:
                    w.variance[r] += (y - means[r]) ** 2
                else:
                    means[r], w.variance[r] = y, (p.discrepancy * (y - x[p.limited[j]])) ** 2
            sample += 1


@leaf
def tightened(
    p: Problem, w: Work, stage: int, k: int, now: float, variance: float
) -> tuple[float, float]:
    """The bounds of reading k. The model's `variance` can stop an approach, but not reverse it."""
    low, high = p.limit_low[stage, k], p.limit_high[stage, k]
    at_rest = min(p.deviations * math.sqrt(w.rest_variance[k]), p.widest_margin * (high - low))
    margin = p.deviations * math.sqrt(w.rest_variance[k] + variance)
    now = clamp(now, low + at_rest, high - at_rest)
    return clamp(low + margin, low, now), clamp(high - margin, now, high)
