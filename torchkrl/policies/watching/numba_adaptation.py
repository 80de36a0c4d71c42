"""Each action's gain and the dead time, compiled. Its twin is export/firmware/adaptation.c.

A filter of fixed gain runs on the model as it was fitted. For each candidate dead time, its
innovations are linear in the gains, so running sums give their least-squares fit. The best is taken
if it passes a generalised likelihood ratio test. At rest a load explains any action, so the sums
then hold no evidence, and the belief stays as it is.
"""

import math

from torchkrl.models.numba_filter import Estimate
from torchkrl.models.numba_model import apart, keep_angles, step_directions
from torchkrl.models.tables import Array, Law, Noise, Scratch
from torchkrl.numba_math import FAR, clamp, leaf
from torchkrl.planners.tracking.numba_qp import packed
from torchkrl.planners.tracking.tables import Memory, Problem
from torchkrl.policies.watching.numba_response import goal_of, is_silent, run_on, start_free_run
from torchkrl.policies.watching.tables import Findings, Fitting, Thresholds


@leaf
def forget(f: Findings, kept: float) -> None:
    """Keep this share of the sums. With none, even those that are no numbers go."""
    for sums in (f.energy, f.cross, f.gram):
        for i in range(len(sums)):
            sums[i] = kept * sums[i] if kept else 0.0


@leaf
def start_fit(m: Law, e: Estimate, f: Findings) -> None:
    """At rest under the pivot."""
    for i in range(m.uncertain + m.readings):
        f.first_model[i] = e.x[i] if i < m.uncertain else e.load[i - m.uncertain]
    for i in range(len(f.sensitivity)):
        f.sensitivity[i] = 0
    for k in range(m.readings):
        f.recent_setpoint[k] = e.x[k]
    forget(f, 0.0)


@leaf
def roll(
    m: Law, v: Thresholds, x: Array, f: Findings, candidate: int, t: Fitting, s: Scratch
) -> None:
    """One step of the sensitivity takes it from the candidate before to this one."""
    count, rolled = m.effects, t.rolled
    for i in range(m.readings * count):
        s.forcing[i] = rolled[m.uncertain * count + i]
    for tap in range(len(m.tap_input)):
        i = m.tap_input[tap]
        if i < count:
            row = m.tap_delay[tap] + v.latest - candidate + 1
            s.values[m.uncertain + tap] = x[m.uncertain - count + row * m.inputs + i] - f.pivot[i]
            for k in range(m.readings):
                s.forcing[k * count + i] += (
                    s.slopes[k, m.uncertain + tap] * s.values[m.uncertain + tap]
                )
    step_directions(m, rolled, count, count, s)
    for i in range(count):
        if len(m.poles):
            rolled[(m.measured + i) * count + i] += (1 - m.poles[i]) * s.values[m.uncertain + i]
        for k in range(m.readings):
            t.regressors[candidate, k, i] = rolled[k * count + i]
        for entry in range(m.uncertain + m.readings):
            for k in range(m.readings):
                rolled[entry * count + i] -= v.filter_gain[entry, k] * t.regressors[candidate, k, i]


@leaf
def unexplained(f: Findings, candidate: int, gains: Array, i: int) -> float:
    """Half the slope of the squared innovations by gain i, downhill."""
    count = len(gains)
    left = f.cross[candidate * count + i]
    for j in range(count):
        left -= f.gram[candidate * packed(count, 0) + packed(max(i, j), min(i, j))] * gains[j]
    return left


@leaf
def misfit(v: Thresholds, f: Findings, candidate: int, gains: Array) -> float:
    """The squared innovations under these gains, and what chance adds."""
    total = f.energy[0]
    for i in range(len(gains)):
        total -= gains[i] * (
            f.cross[candidate * len(gains) + i] + unexplained(f, candidate, gains, i)
        )
    # The last term is what rounding can leave of the others in a float.
    return total + v.chance + 1e-5 * f.energy[0]


@leaf
def misfit_believed(v: Thresholds, f: Findings, gains: Array) -> float:
    """The believed gains go into `gains`."""
    for i in range(len(gains)):
        gains[i] = 1 + f.surplus[i]
    return misfit(v, f, v.latest - int(f.late[0]), gains)


@leaf
def add_evidence(
    m: Law, n: Noise, v: Thresholds, e: Estimate, f: Findings, seen: Array, t: Fitting, s: Scratch
) -> None:
    """One step of the filter, and of the sums."""
    count = m.effects
    run_on(m, n, e.x, f.first_model, False, s)
    for k in range(m.readings):
        t.innovation[k] = apart(m, k, seen[k], f.first_model[k]) if math.isfinite(seen[k]) else 0.0
    for entry in range(m.uncertain + m.readings):
        for k in range(m.readings):
            f.first_model[entry] += v.filter_gain[entry, k] * t.innovation[k]
    keep_angles(m, f.first_model)
    for i in range(len(t.rolled)):
        t.rolled[i] = f.sensitivity[i]
    for candidate in range(v.candidates):
        roll(m, v, e.x, f, candidate, t, s)
        for i in range(0 if candidate else len(t.rolled)):
            f.sensitivity[i] = t.rolled[i]
    # Fortescue's variable forgetting, or one large load would hide the evidence for long.
    excess = misfit_believed(v, f, t.gains) / v.usual_misfit
    forget(f, 1 - clamp(excess * v.forgetting, v.forgetting, v.most_forgetting))
    for k in range(m.readings):
        weight, target = v.precision[k] if math.isfinite(seen[k]) else 0.0, t.innovation[k]
        for i in range(count):  # What the actions have to explain.
            target += t.regressors[v.latest, k, i]
        f.energy[0] += weight * target * target
        for c in range(v.candidates):
            for i in range(count):
                own = weight * t.regressors[c, k, i]
                f.cross[c * count + i] += own * target
                for j in range(i + 1):
                    f.gram[c * packed(count, 0) + packed(i, j)] += own * t.regressors[c, k, j]


@leaf
def fit_gains(v: Thresholds, f: Findings, candidate: int, calm: bool, gains: Array) -> None:
    """By Gauss-Seidel sweeps. A ridge keeps an action that has not moved at its believed gain."""
    count = len(gains)
    for i in range(count):
        gains[i] = 1 + f.surplus[i]
    for sweep in range(4 * count * count - 3 * count):
        i = sweep % count
        pull = unexplained(f, candidate, gains, i) + v.ridge * (1 + f.surplus[i] - gains[i])
        step = pull / (f.gram[candidate * packed(count, 0) + packed(i, i)] + v.ridge)
        least = f.surplus[i] if calm else v.least_surplus
        gains[i] = clamp(gains[i] + step, 1 + least, 1 + v.most_surplus)


@leaf
def use_belief(m: Law, v: Thresholds, f: Findings) -> bool:
    """Correct the model as far as `objective.adapt` allows. Returns whether that changed it."""
    late = clamp(f.late[0], v.earliest_used, v.latest_used)
    changed, f.used_late[0] = late != f.used_late[0], late
    for i in range(m.effects):
        surplus = clamp(f.surplus[i], v.least_surplus_used, v.most_surplus_used)
        changed |= surplus != f.used_surplus[i]
        f.used_surplus[i] = surplus
    return changed


@leaf
def estimate_anew(m: Law, v: Thresholds, e: Estimate, f: Findings, t: Fitting, s: Scratch) -> None:
    """The tracker's estimate took the model's error for a load. This is one that never had it."""
    for i in range(len(t.rolled)):
        t.rolled[i] = f.sensitivity[i]
    for candidate in range(v.candidates):
        if candidate:
            roll(m, v, e.x, f, candidate, t, s)
        for entry in range(m.uncertain + m.readings):
            values, at = (e.x, entry) if entry < m.uncertain else (e.load, entry - m.uncertain)
            values[at] = values[at] if candidate else f.first_model[entry]
            for i in range(m.effects):
                used = (1 + f.used_surplus[i]) * (candidate == v.latest - f.used_late[0])
                values[at] += (used - (candidate == v.latest)) * t.rolled[entry * m.effects + i]
    keep_angles(m, e.x)
    for k in range(m.readings):
        start_free_run(m, e, f, k)


@leaf
def revise(m: Law, v: Thresholds, f: Findings, calm: bool, stepped: bool, t: Fitting) -> None:
    """Believe the best gains and dead time, if they are much better than those believed.

    If `calm`, only higher gains are tried, and taken at once. Any other belief must stay better for
    a while, and a gain may fall only after a setpoint has `stepped`.
    """
    now, least, best = v.latest - int(f.late[0]), FAR, 0
    before = misfit_believed(v, f, t.gains)
    for candidate in range(now if calm else 0, now + 1 if calm else v.candidates):
        fit_gains(v, f, candidate, calm or not stepped, t.gains)
        own = misfit(v, f, candidate, t.gains)
        for i in range(m.effects):
            own += v.ridge * (t.gains[i] - 1 - f.surplus[i]) ** 2
        if own < least:
            least, best = own, candidate
            for i in range(m.effects):
                t.best[i] = t.gains[i]
    better = least < (v.calmer if calm else v.bolder) * before
    if not calm:
        f.pending[0] = f.pending[0] + 1 if better else 0.0
    if better and (calm or f.pending[0] > v.wait):
        f.late[0], f.pending[0] = v.latest - best, 0.0
        for i in range(m.effects):
            f.surplus[i] = t.best[i] - 1


@leaf
def weigh_proof(m: Law, p: Problem, v: Thresholds, f: Findings, t: Fitting) -> None:
    """A load that comes with a step of the setpoint looks like a gain, but not for long."""
    believed = misfit_believed(v, f, t.gains)
    far, better = abs(f.late[0]) > v.changed_late, f.proof[0] > len(p.block_of)
    for i in range(m.effects):
        t.best[i] = 1.0
        far |= not 1 / v.changed_gain[i] < t.gains[i] < v.changed_gain[i]
        better |= t.gains[i] > v.plainly * v.changed_gain[i]
    better |= believed < v.proven * misfit(v, f, v.latest, t.best)
    f.proof[0] = f.proof[0] + 1 if far and better else 0.0


@leaf
def adapt(
    m: Law,
    p: Problem,
    v: Thresholds,
    e: Estimate,
    memory: Memory,
    f: Findings,
    t: Fitting,
    s: Scratch,
) -> None:
    """Nothing is learned while a reading owes an answer. What a failed one showed is dropped."""
    failed, owing, stepped = f.unsettled[0] > 0, False, False
    for k in range(m.readings):
        failed |= is_silent(v, f, k)
        expected = apart(m, k, f.free_run[k], f.anchor[k])
        owing |= (abs(expected) if f.repeats[k] else f.way[k] * expected) > v.small_move[k]
        # Only a new setpoint moves the actions whatever the load does.
        step = apart(m, k, goal_of(p, memory, k, f.recent_setpoint[k]), f.recent_setpoint[k])
        stepped |= abs(step) > v.small_move[k]
        f.recent_setpoint[k] += 2 * v.forgetting * step
    if failed or not math.isfinite(f.energy[0]):
        forget(f, 0.0)
    elif not owing:
        for bold in range(2):
            revise(m, v, f, not bold, stepped, t)
    weigh_proof(m, p, v, f, t)
    if use_belief(m, v, f):
        estimate_anew(m, v, e, f, t, s)
