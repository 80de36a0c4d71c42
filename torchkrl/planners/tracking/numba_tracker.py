"""The tracking algorithm, compiled. Its twin is export/firmware/tracker.c.

Each Gauss-Newton iteration condenses the problem into a quadratic programme in the blocks' actions.
Its unknowns are scaled by any corrections to their gains, so that the tuned margins still hold.
The pseudo-Huber losses are reweighted squares. docs/tracking.md has the cost.
"""

import math

import torchkrl.models.numba_model as numba_model
import torchkrl.models.tables as model_tables
import torchkrl.numba_callback as numba_callback
import torchkrl.numba_math as numba_math
import torchkrl.numba_reference as numba_reference
import torchkrl.planners.tracking.numba_ahead as numba_ahead
import torchkrl.planners.tracking.numba_economy as numba_economy
import torchkrl.planners.tracking.numba_prediction as numba_prediction
import torchkrl.planners.tracking.numba_qp as numba_qp
import torchkrl.planners.tracking.numba_redundancy as numba_redundancy
import torchkrl.planners.tracking.numba_simplex as numba_simplex
import torchkrl.planners.tracking.tables as tables
from torchkrl.models.numba_model import (
    action_range,
    effects_of,
    law_at_rest,
    through_curve,
)
from torchkrl.models.tables import Array, Law, Scratch
from torchkrl.numba_cache import cached
from torchkrl.numba_callback import call_back
from torchkrl.numba_math import FAR, add_scaled, clamp, leaf, pasted, uncounted
from torchkrl.numba_reference import by_reference
from torchkrl.planners.tracking.numba_ahead import has_band, wanted_at
from torchkrl.planners.tracking.numba_economy import economise
from torchkrl.planners.tracking.numba_prediction import (
    follow,
    propagate_variance,
    stage_of,
    step_sensitivities,
    tightened,
)
from torchkrl.planners.tracking.numba_qp import (
    add_move,
    add_outer,
    add_square,
    clear,
    packed,
    solve,
)
from torchkrl.planners.tracking.numba_redundancy import add_split, is_opposed, move_towards
from torchkrl.planners.tracking.tables import Ahead, Memory, Problem, Programme, Schedule, Work

USES = (
    numba_model,
    model_tables,
    numba_ahead,
    numba_callback,
    numba_economy,
    numba_math,
    numba_prediction,
    numba_qp,
    numba_reference,
    numba_redundancy,
    numba_simplex,
    tables,
)


@leaf
def share(m: Law, i: int, action: float) -> float:
    return through_curve(m, i, action, False)[0] / action_range(m, i)


@leaf
def softened(size: float) -> float:
    """The weight of a square that has the pseudo-Huber loss's slope at this size."""
    return 1 / math.sqrt(1 + size * size)


@leaf
def target(p: Problem, x: Array, w: Work, sample: int, k: int, asked: float) -> float:
    """A setpoint within the tightened limits."""
    asked = clamp(asked, p.setpoint_low[k], p.setpoint_high[k])
    for j in range(len(p.limited)):
        if p.limited[j] == k:
            stage = stage_of(p, p.sample_times[sample])
            variance = w.variance[sample * len(p.limited) + j]
            low, high = tightened(p, w, stage, k, x[k], variance)
            asked = clamp(asked, low, high)
    return asked


@leaf
def add_sample(
    m: Law,
    p: Problem,
    a: Ahead,
    x: Array,
    memory: Memory,
    sample: int,
    known: int,
    late: int,
    w: Work,
    q: Programme,
) -> None:
    """The cost of the errors, and the limits' rows. Only the first `known` unknowns have acted."""
    size, stage = len(memory.plan), stage_of(p, p.sample_times[sample])
    for i in range(len(p.outputs)):
        k = p.outputs[i]
        low, high = wanted_at(m, p, a, x, memory, w, p.sample_times[sample] + 1 + late, i)
        asked = w.reference[sample * len(p.outputs) + i] if has_band(a, i) else low
        error = w.path[k] - target(p, x, w, sample, k, clamp(asked, low, high))
        price = p.error_weights[stage, k] * softened(error / p.spread[k] / p.small_error)
        price *= p.sample_weights[sample] / p.spread[k] ** 2
        add_square(q, w.directions, k * size, price, price * error, known)
    for j in range(len(p.limited)):
        k, r, scale = p.limited[j], sample * len(p.limited) + j, p.limit_scales[sample, j]
        low, high = tightened(p, w, stage, k, x[k], w.variance[r])
        q.below[r] = clamp(low - w.path[k], -FAR, FAR) * scale
        q.above[r] = clamp(high - w.path[k], -FAR, FAR) * scale
        for i in range(size):
            q.rows[r * size + i] = w.directions[k * size + i] * scale
    for k in range(m.readings if p.own_cost else 0):
        for i in range(size + 1):
            w.sampled[sample, k, i] = w.directions[k * size + i] if i < size else w.path[k]


@leaf
def condense(
    m: Law, p: Problem, a: Ahead, x: Array, memory: Memory, s: Scratch, w: Work, q: Programme
) -> None:
    """Follow the plan with its derivatives, and add each sample to the programme."""
    sample, known = 0, 0
    for i in range(len(w.directions)):
        w.directions[i] = 0
    for time in range(-s.late[0], len(p.block_of)):
        follow(m, p, a, x, memory.plan, 0, time, s, w)
        for entry in w.entry:
            known = max(known, entry + 1)
        step_sensitivities(m, w.directions, len(memory.plan), known, s, w)
        if time == p.sample_times[sample]:
            add_sample(m, p, a, x, memory, sample, known, s.late[0], w, q)
            sample += 1


@leaf
def add_moves(m: Law, p: Problem, plan: Array, s: Scratch, w: Work, q: Programme) -> None:
    """The cost of the moves and of opposition, and the rows that bound the later moves."""
    for i in range(len(plan)):
        own, block = i % m.effects, i // m.effects
        factor, steps, gain = 1 + s.surplus[own], p.ramps[block], w.gain[own]
        move = factor * (plan[i] - (plan[i - m.effects] if block else w.last[own]))
        price = p.move_weight / (gain * gain * steps) * softened(move / steps / p.small_move)
        pull, most = price * move, factor * p.max_move[own] / action_range(m, own) * gain * steps
        if is_opposed(p, plan[i - own :], own):
            q.hessian[packed(i, i)] += p.opposed * p.block_lengths[block]
            q.slope[i] += (
                p.opposed * p.block_lengths[block] * factor * (plan[i] - p.idle_share[own])
            )
        add_move(q, i, m.effects, price, pull)
        if block and p.bounded_moves:
            r, most = len(w.variance) + i - m.effects, clamp(most, 0.0, 9.0)
            q.below[r], q.above[r] = -(most + move) * p.move_scale, (most - move) * p.move_scale
            q.rows[r * len(plan) + i] = p.move_scale
            q.rows[r * len(plan) + i - m.effects] = -p.move_scale


@pasted
def find_holding(m: Law, p: Problem, seen: Array, s: Scratch, w: Work, q: Programme) -> None:
    """Into `w.shares`, those that come nearest to holding these readings."""
    for i in range(m.effects):
        w.shares[i] = p.first_guess[i]
        q.least[i], q.most[i] = (0.0, 1.0) if p.max_move[i] > 0 else (w.shares[i], w.shares[i])
    for _ in range(3):
        for i in range(m.effects):
            s.effect[i] = w.shares[i] * action_range(m, i)
        law_at_rest(m, 0, seen, seen[m.readings :], s)
        clear(q)
        for k in range(m.readings):
            for i in range(m.effects):
                slope = s.slopes[k, m.measured + i] if len(m.poles) else 0.0
                for tap in range(len(m.tap_input)):
                    slope += s.slopes[k, m.uncertain + tap] if m.tap_input[tap] == i else 0.0
                q.step[i] = slope * action_range(m, i) / m.typical_change[k]
            add_scaled(q.slope, 0, q.step, 0, s.change[k] / m.typical_change[k], m.effects)
            add_outer(q.hessian, q.step, 0, 1.0, m.effects)
        for i in range(m.effects):  # Where several would do, the nearest.
            q.hessian[packed(i, i)] *= 1.00001
        solve(q, w.shares, m.effects, 0, p.newton_steps)


@pasted
def take_over(
    m: Law, p: Problem, seen: Array, memory: Memory, s: Scratch, w: Work, q: Programme
) -> None:
    """Start from the action in force, or else from the one that holds these readings."""
    if not memory.action_known[0]:
        find_holding(m, p, seen, s, w, q)
        for i in range(m.effects):
            memory.action[i] = through_curve(m, i, w.shares[i] * action_range(m, i), True)[0]
    for i in range(m.effects):
        memory.command[i] = memory.preferred[i] = memory.action[i]
        memory.residue[i] = 0
    for i in range(len(memory.plan)):
        memory.plan[i] = clamp(share(m, i % m.effects, memory.action[i % m.effects]), 0.0, 1.0)


@leaf
def prepare(m: Law, p: Problem, memory: Memory, w: Work, q: Programme) -> None:
    """Shift the last plan by a step, and bound its first move."""
    for i in range(len(memory.plan)):
        memory.plan[i] = memory.plan[p.shifted[i // m.effects] * m.effects + i % m.effects]
        q.least[i], q.most[i] = 0.0, 1.0
    for i in range(m.effects):
        command, most = memory.command[i], clamp(p.max_move[i], 0.0, 9 * action_range(m, i))
        q.least[i] = clamp(share(m, i, command - most), 0.0, 1.0)
        q.most[i] = clamp(share(m, i, command + most), 0.0, 1.0)
        w.last[i], own = share(m, i, command), p.preferred_share[i]
        w.shares[i] = own if own >= 0 else share(m, i, memory.preferred[i])
        w.gain[i] = clamp(through_curve(m, i, command, False)[1], p.least_slope, FAR)
        for entry in range(i, m.effects if most > 0 else len(memory.plan), m.effects):
            q.least[entry], q.most[entry] = q.least[i], q.most[i]  # A held action never moves.
            memory.plan[entry] = clamp(memory.plan[entry], q.least[i], q.most[i])


@leaf
def nearest_option(p: Problem, memory: Memory) -> None:
    """For actions with levels, the allowed one that is nearest to the command plus its residue."""
    nearest = FAR
    for option in range(len(p.options)):
        distance = 0.0
        for i in range(len(memory.action)):
            distance += (memory.command[i] + memory.residue[i] - p.options[option, i]) ** 2
        for i in range(len(memory.action) if distance < nearest else 0):
            memory.action[i] = p.options[option, i]
        nearest = min(nearest, distance)


@leaf
def carry_out(m: Law, p: Problem, memory: Memory) -> None:
    """The plan's first actions. One with levels follows its command in the mean."""
    for i in range(m.effects):
        asked = through_curve(m, i, action_range(m, i) * memory.plan[i], True)[0]
        # From an action that was only guessed, any move might be too large.
        most = p.max_move[i] if memory.action_known[0] or p.max_move[i] >= FAR else 0.0
        asked = clamp(asked, memory.command[i] - most, memory.command[i] + most)
        memory.action[i] = memory.command[i] = clamp(asked, m.action_low[i], m.action_high[i])
    nearest_option(p, memory)
    for i in range(m.effects):
        left = memory.residue[i] + memory.command[i] - memory.action[i]
        memory.residue[i] = clamp(left, -action_range(m, i), action_range(m, i))
    memory.action_known[0] = 1


@leaf
def is_unreachable(m: Law, p: Problem, a: Ahead, x: Array, memory: Memory, w: Work) -> bool:
    """Whether a setpoint is in a limit's margin, or the plan ends stuck and too slow to arrive."""
    stage, stuck, unreachable = stage_of(p, len(p.block_of) - 1), p.outputs_outnumber != 0, False
    for i in range(len(memory.plan) - m.effects, len(memory.plan)):
        stuck |= abs(memory.plan[i] - 0.5) > 0.499
    for j in range(len(p.limited)):
        k = p.limited[j]
        low, high = tightened(
            p, w, stage, k, x[k], w.variance[len(w.variance) - len(p.limited) + j]
        )
        near = w.path[k] < low + p.tolerance[k] or w.path[k] > high - p.tolerance[k]
        stuck |= near and p.error_weights[stage, k] <= 0
    for i in range(len(p.outputs)):
        k, (least, most) = p.outputs[i], wanted_at(m, p, a, x, memory, w, len(p.block_of), i)
        asked = clamp(w.path[k], least, most)
        low, high = tightened(p, w, stage, k, x[k], 0.0)
        allowed = clamp(clamp(asked, low, high), p.setpoint_low[k], p.setpoint_high[k])
        miss, kept = w.path[k] - allowed, clamp(w.pace[k] / (w.earlier_pace[k] + 1e-30), 0.0, 0.999)
        later = miss + w.pace[k] * kept / (1 - kept)
        unreachable |= abs(allowed - asked) > p.tolerance[k]
        unreachable |= stuck and later * miss > 0 and min(abs(miss), abs(later)) > p.tolerance[k]
    return unreachable


@leaf
def rescale(m: Law, shares: Array, back: bool, s: Scratch) -> None:
    """From a plan's shares to the programme's unknowns, or `back`."""
    for i in range(len(shares)):
        factor = 1 + s.surplus[i % m.effects]
        shares[i] = shares[i] / factor if back else shares[i] * factor


@pasted
def decide(
    m: Law,
    p: Problem,
    a: Ahead,
    x: Array,
    load: Array,
    variance: Array,
    memory: Memory,
    s: Scratch,
    w: Work,
    q: Programme,
    c: Schedule,
) -> None:
    """The next action, into `memory`. The arguments before it are what the filter has found."""
    for i in range(0 if memory.aimed[0] else len(memory.setpoint)):
        memory.setpoint[i] = x[p.outputs[i]]
    memory.aimed[0] = 1
    prepare(m, p, memory, w, q)
    rescale(m, q.least, False, s)
    rescale(m, q.most, False, s)
    for k in range(m.readings):
        w.rest_variance[k] = variance[k] + p.noise_variance[k]
    if len(p.limited):
        effects_of(m, memory.action, s.effect)
        propagate_variance(m, p, a, x, load, memory, s, w, q)
    for k in range(m.readings):
        w.load[k] = load[k]
    if len(a.band_low) or (len(a.prices) and len(p.trades)):
        economise(m, p, a, x, memory, s, w, c)
    if not len(a.prices):
        move_towards(p, w.last, w.shares)  # Moves count from there, so the return costs no error.
    for _ in range(p.iterations):
        clear(q)
        condense(m, p, a, x, memory, s, w, q)
        add_moves(m, p, memory.plan, s, w, q)
        if len(a.prices):
            add_split(p, memory.plan, w.shares, s.surplus, q)
        if p.own_cost:
            call_back(p.own_cost)
        rescale(m, memory.plan, False, s)
        solve(q, memory.plan, len(memory.plan), len(q.below), p.newton_steps)
        rescale(m, memory.plan, True, s)
    carry_out(m, p, memory)
    memory.unreachable[0] = is_unreachable(m, p, a, x, memory, w)


def plan_once(
    m: Law,
    p: Problem,
    a: Ahead,
    x: Array,
    found: Array,
    memory: Memory,
    s: Scratch,
    w: Work,
    q: Programme,
    c: Schedule,
) -> None:
    """`decide` on the rows of `found`. With no rows, `take_over` at `w.seen`."""
    m, p, memory = by_reference(m), by_reference(p), by_reference(memory)
    s, w, q = by_reference(s), by_reference(w), by_reference(q)
    if len(found):
        decide(m, p, by_reference(a), x, found[0], found[1], memory, s, w, q, by_reference(c))
    else:
        take_over(m, p, w.seen, memory, s, w, q)


plan_once = cached(uncounted, plan_once, "the tracking planner", USES)
