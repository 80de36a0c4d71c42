"""A tracker's whole step, compiled: guard, watch, filter and plan.

Its twins are shell.c and tracked.c in export/firmware. `guard.py` and `agent.py` do the same in
torch for any controller, but for the watching.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from numba import typeof

import torchkrl.models.numba_filter as numba_filter
import torchkrl.planners.tracking.numba_tracker as numba_tracker
import torchkrl.policies.status as status
import torchkrl.policies.tables as tables
import torchkrl.policies.watching.numba_adaptation as numba_adaptation
import torchkrl.policies.watching.numba_response as numba_response
import torchkrl.policies.watching.numba_screening as numba_screening
import torchkrl.policies.watching.tables as watching_tables
from torchkrl.models.numba_filter import (
    Estimate,
    correct,
    is_lost,
    predict,
    rebase,
    start,
    variance_of,
)
from torchkrl.models.numba_model import apart, effects_of, keep_angles
from torchkrl.models.tables import Array, Law, Noise, Scratch
from torchkrl.numba_cache import cached
from torchkrl.numba_math import FAR, clamp, leaf, pasted, uncounted, wrapped
from torchkrl.numba_reference import by_reference, parts_of
from torchkrl.planners.tracking.numba_ahead import band_at, has_band
from torchkrl.planners.tracking.numba_tracker import decide, nearest_option, take_over
from torchkrl.planners.tracking.tables import Ahead, Memory, Problem, Programme, Schedule, Work
from torchkrl.policies.status import PolicyStatus
from torchkrl.policies.tables import Guard, Progress
from torchkrl.policies.watching.numba_adaptation import adapt, add_evidence, start_fit
from torchkrl.policies.watching.numba_response import (
    check_actuator,
    check_readings,
    has_no_response,
    is_silent,
    start_free_run,
)
from torchkrl.policies.watching.numba_screening import count_jumps, drop_spikes, is_impossible
from torchkrl.policies.watching.tables import Findings, Fitting, Thresholds

# Where the `Estimate`, `Progress` and `Findings` begin among the parts of a row of state.
FIRST_PARTS = tuple(accumulate(len(kind._fields) for kind in (Memory, Estimate, Progress)))


@leaf
def centred(g: Guard, i: int, value: float) -> float:
    """Entry i of an observation as the controller counts it: from its origin, and in radians."""
    return (clamp(value, -FAR, FAR) - g.origin[i]) * g.unit[i]


@leaf
def applied(m: Law, p: Problem, v: Thresholds, memory: Memory, f: Findings, action: Array) -> None:
    for i in range(m.effects):
        if not math.isfinite(action[i]):
            return
    for i in range(m.effects):
        low, high = m.action_low[i], m.action_high[i]
        value = clamp(action[i], low, high)
        if v.watching:
            check_actuator(v, f, i, memory.action[i], value)
        if value != memory.action[i]:
            memory.command[i] = value
        if abs(value - memory.action[i]) > p.overridden * (high - low):
            memory.preferred[i] = value
        memory.action[i] = value
    memory.action_known[0] = 1


@leaf
def fall_back(
    m: Law, p: Problem, g: Guard, memory: Memory, progress: Progress, f: Findings
) -> None:
    """The safe action if there is one, and else the allowed one nearest to that in force."""
    for i in range(m.effects):
        memory.command[i], memory.residue[i] = memory.action[i], 0.0
    nearest_option(p, memory)
    for i in range(len(g.safe_action)):
        memory.action[i] = g.safe_action[i]
    if progress.begun[0]:
        f.resuming[0] = len(p.block_of)
    memory.action_known[0], progress.begun[0] = 1, 0


@leaf
def correct_model(m: Law, f: Findings, s: Scratch) -> None:
    s.late[0] = f.used_late[0]
    for i in range(m.effects):
        s.surplus[i], s.pivot[i] = f.used_surplus[i], f.pivot[i]


@leaf
def is_far(g: Guard, i: int, value: float) -> bool:
    return value < g.known_low[i] or value > g.known_high[i]


@leaf
def is_past(g: Guard, i: int, value: float) -> bool:
    value = wrapped(value) if g.wraps[i] else value
    return value < g.declared_low[i] or value > g.declared_high[i]


@leaf
def screen(
    m: Law, p: Problem, g: Guard, v: Thresholds, e: Estimate, f: Findings, seen: Array, begun: bool
) -> bool:
    """Make impossible readings NaN, until they are believed. Returns whether there are any.

    One that is far from the data is believed only if it is past a limit and no action is safe.
    """
    for k in range(m.readings):
        if math.isfinite(seen[k]):
            seen[k] = clamp(seen[k], g.observation_low[k], g.observation_high[k])
    jumped = count_jumps(m, v, e, f, seen, begun)
    believed = jumped and f.jumps[0] > g.bridge
    for k in range(m.readings):
        believed &= not is_far(g, k, seen[k]) or (is_past(g, k, seen[k]) and not len(g.safe_action))
    if believed:
        f.jumps[0] = 0
    if begun and believed:
        f.unsettled[0] = len(p.block_of)
        for k in range(m.readings):
            f.residual[k] = apart(m, k, seen[k], e.x[k]) if math.isfinite(seen[k]) else 0.0
    for k in range(m.readings if begun and jumped else 0):
        seen[k] = math.nan if is_impossible(m, v, e, f, seen, k) else seen[k]
    return jumped and not believed


@leaf
def update(
    m: Law,
    n: Noise,
    p: Problem,
    g: Guard,
    v: Thresholds,
    memory: Memory,
    e: Estimate,
    f: Findings,
    seen: Array,
    t: Fitting,
    s: Scratch,
) -> None:
    """Take the readings in. One that does not answer shows no load, but a limit comes first."""
    if v.watching:
        # First, since a spike may be the start of a sharp response.
        add_evidence(m, n, v, e, f, seen, t, s)
        drop_spikes(m, v, e, f, seen)
        check_readings(m, n, p, v, e, memory, f, seen, s)
    rebase(m, e, seen, v.reach if f.unsettled[0] > 0 else n.jump, s)
    for k in range(m.readings):
        t.load[k] = e.load[k]
    correct(m, n, e, seen, s)
    if v.watching:
        for k in range(m.readings):
            # After a jump past a limit, no load may be trusted to bring the reading back.
            relents = f.unsettled[0] > 0 and f.way[k] * (e.load[k] - t.load[k]) > 0
            if relents if is_past(g, k, f.last_reading[k]) else is_silent(v, f, k):
                e.load[k] = t.load[k]
        adapt(m, p, v, e, memory, f, t, s)
        correct_model(m, f, s)
        for k in range(m.readings):
            if math.isfinite(seen[k]):
                f.residual[k] = apart(m, k, seen[k], e.x[k])
        f.unsettled[0] = max(f.unsettled[0] - 1, 0.0)
        f.resuming[0] = max(f.resuming[0] - 1, 0.0)


@leaf
def start_watch(m: Law, e: Estimate, f: Findings, begun: bool) -> None:
    start_fit(m, e, f)
    if begun:  # The filter was lost, and may have spoiled the free runs' loads.
        f.resuming[0] = 0
    for k in range(m.readings):
        start_free_run(m, e, f, k)
        f.residual[k] = f.surprise[k] = 0


@pasted
def step(
    m: Law,
    n: Noise,
    p: Problem,
    g: Guard,
    v: Thresholds,
    memory: Memory,
    e: Estimate,
    progress: Progress,
    f: Findings,
    observation: Array,
    setpoint: Array,
    s: Scratch,
    w: Work,
    q: Programme,
    c: Schedule,
    t: Fitting,
    a: Ahead,
) -> PolicyStatus:
    """A setpoint of NaN leaves the last one as it is."""
    seen, begun, lost, far, past = w.seen, progress.begun[0] > 0, False, False, False
    for i in range(len(memory.setpoint) if math.isfinite(setpoint[0]) else 0):
        memory.setpoint[i], memory.aimed[0] = centred(g, p.outputs[i], setpoint[i]), 1
    for i in range(len(seen)):
        seen[i] = centred(g, i, observation[i]) if math.isfinite(observation[i]) else math.nan
        lost |= not math.isfinite(seen[i])
    correct_model(m, f, s)
    effects_of(m, memory.action, s.effect)
    if begun:
        predict(m, n, e, s)
    if v.watching:
        lost |= screen(m, p, g, v, e, f, seen, begun)
    progress.bridged[0] = progress.bridged[0] + 1 if lost else 0
    unread = lost and (not begun or progress.bridged[0] > g.bridge)
    if unread or f.tripped[0]:
        fall_back(m, p, g, memory, progress, f)
        return PolicyStatus.NO_READING if unread else PolicyStatus.NO_RESPONSE

    for i in range(len(seen)):
        if math.isfinite(seen[i]):
            past |= is_past(g, i, seen[i])
            far |= is_far(g, i, seen[i])
            seen[i] = clamp(seen[i], g.observation_low[i], g.observation_high[i])
    keep_angles(m, seen)
    for i in range(len(p.outputs)):
        reading = seen[p.outputs[i]]
        if has_band(a, i) and math.isfinite(reading):
            low, high = band_at(m, p, a, reading, 0, i)
            memory.setpoint[i] = clamp(reading, low, high)
    if begun:
        update(m, n, p, g, v, memory, e, f, seen, t, s)
    if not begun or is_lost(m, e):
        for i in range(len(seen)):
            seen[i] = seen[i] if math.isfinite(seen[i]) else 0.0
        take_over(m, p, seen, memory, s, w, q)
        effects_of(m, memory.action, s.effect)
        for i in range(m.effects):
            s.pivot[i] = f.pivot[i] = s.effect[i]
        start(m, n, e, seen, s)
        for k in range(0 if memory.action_known[0] else m.readings):
            e.load[k] = 0  # A guess shows no load.
        if v.watching:
            start_watch(m, e, f, begun)
    silent = v.watching and has_no_response(m, p, v, f)
    if silent and v.trips:
        f.tripped[0] = 1
        fall_back(m, p, g, memory, progress, f)
        return PolicyStatus.NO_RESPONSE
    for k in range(m.readings):
        w.estimate_variance[k] = variance_of(m, e, k)
    decide(m, p, a, e.x, e.load, w.estimate_variance, memory, s, w, q, c)
    progress.begun[0] = 1
    if silent:
        return PolicyStatus.NO_RESPONSE
    if past:
        return PolicyStatus.PAST_LIMIT
    if lost:
        return PolicyStatus.BRIDGED
    if f.unsettled[0] > 0 or f.proof[0] > len(p.block_of):
        return PolicyStatus.PLANT_CHANGED
    if far:
        return PolicyStatus.OUTSIDE_DATA
    return PolicyStatus.UNREACHABLE if memory.unreachable[0] else PolicyStatus.SOUND


def step_each(
    m: Law,
    n: Noise,
    p: Problem,
    g: Guard,
    v: Thresholds,
    edges: Array,
    rows: Array,
    observations: Array,
    setpoints: Array,
    actions: Array,
    s: Scratch,
    w: Work,
    q: Programme,
    c: Schedule,
    t: Fitting,
    a: Ahead,
) -> int:
    """For each row of state, whose parts begin at `edges`. Returns the last row's status.

    `actions` holds those applied, or NaN, and gets the next ones.
    """
    m, n, p, g = by_reference(m), by_reference(n), by_reference(p), by_reference(g)
    s, w, q, found = by_reference(s), by_reference(w), by_reference(q), PolicyStatus.SOUND
    v, c, t, a = by_reference(v), by_reference(c), by_reference(t), by_reference(a)
    for point in range(len(rows)):
        row = rows[point]
        memory = by_reference(parts_of(Memory, row, edges, 0))
        e = by_reference(parts_of(Estimate, row, edges, FIRST_PARTS[0]))
        progress = parts_of(Progress, row, edges, FIRST_PARTS[1])
        f = by_reference(parts_of(Findings, row, edges, FIRST_PARTS[2]))
        seen, wanted = observations[point], setpoints[point]
        applied(m, p, v, memory, f, actions[point])
        found = step(m, n, p, g, v, memory, e, progress, f, seen, wanted, s, w, q, c, t, a)
        for i in range(m.effects):
            actions[point, i] = memory.action[i]
    return found.value


WATCHING = numba_adaptation, numba_response, numba_screening, watching_tables
step_each = cached(
    uncounted,
    step_each,
    "the tracker",
    (*numba_tracker.USES, numba_tracker, numba_filter, status, tables, *WATCHING),
)


def bound_step(*arguments: Any) -> Callable[[Ahead], int]:
    """`step_each` on these arguments, which are all but its last."""
    kinds = tuple(map(typeof, (*arguments, Ahead.of())))
    return partial(step_each.compile(kinds), *arguments)  # type: ignore[attr-defined]
