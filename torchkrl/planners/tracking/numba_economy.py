"""The economic plan, compiled. Its twin is export/firmware/economy.c.

It is a linear programme in the law's linearisation here, over all the rows that the tables have.
The tracker then follows its outputs, so feedback stays as it was tuned (two-layer economic MPC).
"""

from torchkrl.models.numba_model import (
    action_range,
    felt,
    law_at,
)
from torchkrl.models.tables import Array, Law, Scratch
from torchkrl.numba_math import FAR, clamp, leaf
from torchkrl.planners.tracking.numba_ahead import (
    disturbance_at,
    entry_at,
    has_band,
    wanted_at,
)
from torchkrl.planners.tracking.numba_prediction import (
    stage_of,
    step_path,
    step_sensitivities,
    tightened,
)
from torchkrl.planners.tracking.numba_simplex import minimise
from torchkrl.planners.tracking.tables import Ahead, Memory, Problem, Schedule, Work

LIMITS, OUTPUTS, PRICES, PREFERRED, MOVES = range(5)
# It has so many stages beyond one for each row of the tables.
FEWEST = 14
# The plan ends where an unstable law has moved so many spreads.
RUNAWAY = 1e3


@leaf
def price_at(m: Law, a: Ahead, step: int, i: int) -> float:
    """Of the action's whole range, for that step."""
    return entry_at(a.prices, step, i) * action_range(m, i) if len(a.prices) else 0.0


@leaf
def divide(steps: int, most: int, c: Schedule) -> int:
    """Into stages that grow in proportion to how far ahead they lie. Returns how many."""
    left, own, count = 0.0, 0.0, 0
    for time in range(1, steps):
        left += 1 / (1 + time)
    for time in range(1, steps):
        own += 1 / (1 + time)
        if own * (most - count) >= left and count < most - 1:
            c.ends[count], left, own, count = time, left - own, 0.0, count + 1
    c.ends[count] = steps
    return count + 1


@leaf
def predict_stages(
    m: Law, p: Problem, a: Ahead, x: Array, stages: int, s: Scratch, w: Work, c: Schedule
) -> int:
    """The readings after each stage under `s.effect`, in spreads, and their derivatives.

    Returns the stages that come before an unstable law has run away.
    """
    columns, size, stage, newest = stages * m.effects, len(p.scheduled), 0, 0
    law_at(m, x, s)
    for i in range(len(w.about)):
        w.about[i] = s.values[i]
    for i in range(m.uncertain):
        w.path[i] = x[i]
    for i in range(m.uncertain * columns):
        c.directions[i] = 0
    for time in range(-s.late[0], c.ends[stages - 1] + p.sample_times[0]):
        newest += newest < stages - 1 and time >= c.ends[newest]
        for tap in range(len(m.tap_input)):
            which, when, own = m.tap_input[tap], time - m.tap_delay[tap], newest
            if which >= m.effects:
                value = disturbance_at(m, p, a, x, when + s.late[0], which)
            elif when < 0:
                value = felt(s, which, x[m.uncertain - m.effects + which - when * m.inputs])
            else:
                value = felt(s, which, s.effect[which])
            while own and when < c.ends[own - 1]:
                own -= 1
            s.values[m.uncertain + tap] = value
            w.entry[tap] = own * m.effects + which if when >= 0 and which < m.effects else -1
        step_sensitivities(m, c.directions, columns, (newest + 1) * m.effects, s, w)
        for i in range(m.uncertain):
            s.values[i] = w.path[i]
        step_path(m, s, w)
        if time + 1 < c.ends[stage] + p.sample_times[0]:
            continue
        for j in range(size):
            k, row = p.scheduled[j], columns + stage * size + j
            c.value[columns + row] = w.path[k] / p.spread[k]
            for i in range(columns):
                slope = c.directions[k * columns + i] * (1 + s.surplus[i % m.effects]) / p.spread[k]
                c.tableau[row * columns + i] = slope
                if not abs(slope) < RUNAWAY and stage:
                    return stage
        stage += 1
    return stages


@leaf
def start_held(m: Law, p: Problem, rows: int, columns: int, w: Work, c: Schedule) -> None:
    """The programme's bounds, and its first point, at which no action moves."""
    for r in range(rows):
        c.basic[r], c.least[columns + r], c.most[columns + r] = columns + r, -FAR, FAR
    for v in range(columns):
        i, stage = v % m.effects, v // m.effects
        c.free[v], c.value[v], c.least[v], c.most[v] = v, w.last[i], 0.0, 1.0
        steps = c.ends[stage] - (c.ends[stage - 1] if stage else 0)
        most = p.max_move[i] / action_range(m, i) * w.gain[i] * steps
        c.value[columns + v], c.least[columns + v], c.most[columns + v] = 0.0, -most, most
        for j in range(columns):
            c.tableau[v * columns + j] = 1.0 if j == v else -1.0 if j == v - m.effects else 0.0


@leaf
def set_costs(
    m: Law,
    p: Problem,
    a: Ahead,
    x: Array,
    memory: Memory,
    rank: int,
    dearest: float,
    stages: int,
    sound: int,
    late: int,
    w: Work,
    c: Schedule,
) -> None:
    """The intervals and the weights of one rank of the objective."""
    columns, size = stages * m.effects, len(p.scheduled)
    for stage in range(stages):
        start, end = c.ends[stage - 1] if stage else 0, c.ends[stage]
        for i in range(m.effects):
            v, price = stage * m.effects + i, 0.0
            for time in range(start, end if rank == PRICES else start):
                price += price_at(m, a, time, i) / dearest
            if rank == PREFERRED and p.preferred_share[i] >= 0:
                c.low[v], c.weight[v] = p.preferred_share[i], end - start
            else:  # A price is a weight on the distance from one end of the range.
                c.low[v], c.weight[v] = -1.0 if price > 0 else 2.0, abs(price)
            c.high[v], moved = c.low[v], columns + v
            c.weight[moved] = 1.0 if rank == MOVES else p.move_price * abs(price) / (end - start)
            c.low[moved] = c.high[moved] = 0.0
        time = end - 1 + p.sample_times[0]
        for j in range(size if stage < sound else 0):
            k, v, low, high, weight = p.scheduled[j], 2 * columns + stage * size + j, -FAR, FAR, 1.0
            if rank == LIMITS:
                low, high = tightened(p, w, stage_of(p, time), k, x[k], 0.0)
            elif rank == OUTPUTS and j < len(p.outputs):
                w.path[k] = c.value[v] * p.spread[k]
                low, high = wanted_at(m, p, a, x, memory, w, time + 1 + late, j)
                if has_band(a, j):  # It may narrow before the next stage ends.
                    later = c.ends[min(stage + 1, stages - 1)] - 1 + p.sample_times[0] + late
                    least, most = wanted_at(m, p, a, x, memory, w, later, j)
                    low, high = clamp(least, low, high), clamp(most, low, high)
                else:  # It should not spend any money, or ring, to undo the noise on a setpoint.
                    low, high = low - p.tolerance[k], high + p.tolerance[k]
                weight = p.error_weights[stage_of(p, time), k]
            c.low[v], c.high[v] = low / p.spread[k], high / p.spread[k]
            c.weight[v] = weight * (end - start)


@leaf
def write_reference(
    m: Law, p: Problem, x: Array, columns: int, sound: int, w: Work, c: Schedule
) -> None:
    """The outputs at the tracker's samples, on straight lines between the stages' ends."""
    stage, size, first = 0, len(p.scheduled), p.sample_times[0]
    for sample in range(len(p.sample_times)):
        steps = p.sample_times[sample] + 1 - first
        while stage < sound - 1 and c.ends[stage] < steps:
            stage += 1
        start = c.ends[stage - 1] if stage else -first
        along = min((steps - start) / (c.ends[stage] - start), 1.0)
        for i in range(len(p.outputs)):
            k, v = p.outputs[i], 2 * columns + stage * size + i
            before = c.value[v - size] * p.spread[k] if stage else x[k]
            after = c.value[v] * p.spread[k]
            w.reference[sample * len(p.outputs) + i] = before + along * (after - before)


@leaf
def economise(
    m: Law, p: Problem, a: Ahead, x: Array, memory: Memory, s: Scratch, w: Work, c: Schedule
) -> None:
    """Into `w.reference`, and under prices the split of the actions into `w.shares`."""
    known = max(len(a.profile), len(a.band_low), len(a.forecast), len(a.prices))
    most = min(known + FEWEST, p.most_stages)
    known, dearest = max(min(known, p.farthest), len(p.block_of)), 1e-30
    for time in range(min(len(a.prices), known)):
        for i in range(m.effects):
            dearest = max(dearest, abs(price_at(m, a, time, i)))
    stages = divide(known + p.tail, most, c)
    for i in range(m.effects):
        s.effect[i] = w.last[i] * action_range(m, i)
    sound = predict_stages(m, p, a, x, stages, s, w, c)
    columns = stages * m.effects
    rows = columns + sound * len(p.scheduled)
    start_held(m, p, rows, columns, w, c)
    for rank in range(OUTPUTS - (len(p.limited) > 0), MOVES + 1):
        set_costs(m, p, a, x, memory, rank, dearest, stages, sound, s.late[0], w, c)
        minimise(c, rows, columns)
    write_reference(m, p, x, columns, sound, w, c)
    for v in range(columns if len(a.prices) else 0):
        if v < m.effects or c.ends[v // m.effects - 1] <= p.lead:
            w.shares[v % m.effects] = c.value[v]
