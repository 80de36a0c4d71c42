"""One equi-gradient descent as a compiled loop."""

from typing import Any

import numpy as np

from torchkrl.lasso import numba_events as events
from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso import numba_screen as screening
from torchkrl.lasso.numba_events import (
    ACTIVE,
    CANDIDATE,
    EXCLUDED,
    NO_EVENT,
    PAUSED,
    RUNNING,
    WAITING,
    State,
)
from torchkrl.lasso.numba_linalg import Matrix, Vector, allocating, dot, in_place, inlined
from torchkrl.lasso.numba_screen import UNDECIDED
from torchkrl.lasso.problem import ROUGH, ROUNDING, SOLVED, TINY, Status

# Screening is given up when it has left this many more steps undecided than it has decided.
PATIENCE = 8


@allocating
def own(array: Any, group: int, target: int) -> Any:
    """A problem's entry, where an axis of length 1 is shared."""
    return array[group % array.shape[0], target % array.shape[1]]


@allocating
def start(problems: Any, weights: Vector, at: tuple[int, int]) -> State:
    features, mask = problems.features[at[0]], own(problems.mask, *at)
    (rows, columns), rank = features.shape, min(features.shape)
    targets, role = own(problems.targets, *at), np.empty(columns, np.int64)
    row, each, slot = np.empty((2, rows)), np.empty((4, columns)), np.empty((3, rank))
    for j in range(columns):
        role[j], weights[j] = CANDIDATE if mask[j] else EXCLUDED, 0.0
    for i in range(rows):
        row[0, i] = targets[i]
    linalg.survey(each[1], each[0], features, targets)
    for_rows = features, targets, np.arange(rows), row[0], row[1]
    given = own(problems.penalty, *at), own(problems.base_weights, *at), role, weights
    for_slots = np.empty(rank, np.int64), slot[0], slot[1], slot[2]
    return State(*(for_rows + given + (each[0], each[1], each[2], each[3]) + for_slots))


@inlined
def deactivate(s: State, basis: Matrix, factor: Matrix, size: int, position: int) -> float:
    """Let an active feature leave, and return its pull; or freeze it, and return 0."""
    feature = s.active[position]
    pull = s.pull[position] if s.velocity[position] * s.pull[position] < 0.0 else 0.0
    s.weights[feature], s.role[feature] = (0.0, CANDIDATE) if pull else (-s.base[feature], EXCLUDED)
    linalg.remove_column(basis, factor, size, position)
    for i in range(position, size - 1):
        s.active[i], s.pull[i] = s.active[i + 1], s.pull[i + 1]
    for j in range(len(s.role) if basis.size else 0):
        s.role[j] = CANDIDATE if s.role[j] == WAITING else s.role[j]
    return pull


@in_place
def largest_ratio(s: State) -> float:
    largest = 0  # As bits, whose maximum vectorises.
    for j in range(len(s.role)):
        ratio = np.float64(abs(s.correlation[j]) / s.penalty[j] if s.role[j] != EXCLUDED else 0.0)
        largest = max(largest, int(ratio.view(np.int64)))
    return float(np.int64(largest).view(np.float64))


@in_place
def relative(error: float, scale: float) -> float:
    return error / scale if scale >= TINY and np.isfinite(error) else np.inf


@in_place
def worst_correlation(s: State, weights: Vector, lam: float, lam_0: float) -> float:
    """The largest error in a correlation, relative to the most that its column could have."""
    heights, length, worst = s.heights, 0.0, 0.0
    for i in range(len(s.targets)):
        length += abs(s.targets[i])
    for j in range(len(weights)):
        if s.role[j] != EXCLUDED and heights[j] > 0.0 and length > 0.0:
            error = abs(s.correlation[j]) - lam * s.penalty[j]
            if weights[j] != 0.0:
                error = abs(s.correlation[j] - np.copysign(lam * s.penalty[j], weights[j]))
            scale = min(heights[j] * length, lam_0 * s.penalty[j] if lam_0 else np.inf)
            worst = max(worst, relative(error, scale))
    return worst


@in_place
def find_residual(s: State, weights: Vector, skip_active: bool) -> None:
    """Afresh, so that it shares no rounding with the descent."""
    for i in range(len(s.rows)):
        s.residual[i] = s.targets[i]
    for j in range(len(weights)):
        if weights[j] != 0.0 and not (skip_active and s.role[j] == ACTIVE):
            for i in range(len(s.rows)):
                s.residual[i] -= s.features[i, j] * weights[j]


@in_place
def optimality_gap(s: State, weights: Vector, lam: float, lam_0: float) -> float:
    """`EGDResult.gap`, from the residual of `weights` and a pass over all of X."""
    residual = s.residual
    linalg.combine_rows(s.correlation, s.features, s.rows, residual)
    if lam < SOLVED * lam_0 or lam_0 == 0.0:
        return worst_correlation(s, weights, lam, lam_0)
    shrink = lam / max(largest_ratio(s), lam)
    gap = 0.5 * (1.0 - shrink) ** 2 * dot(residual, residual)
    for j in range(len(weights)):
        weight = weights[j] if s.role[j] != EXCLUDED else 0.0
        gap += lam * s.penalty[j] * abs(weight) - shrink * s.correlation[j] * weight
    return relative(abs(gap), 0.5 * dot(s.targets, s.targets))


@allocating
def polish(s: State, factor: Matrix, size: int, lam: float, lam_0: float, gap: float) -> float:
    """One Newton step on the active weights, kept if it narrows the gap."""
    for i in range(size):
        s.slope[i] = s.correlation[s.active[i]] - lam * s.pull[i]
    linalg.solve_gram(factor, size, s.slope, s.halfway, s.velocity)
    tried = s.weights.copy()
    for i in range(size):
        tried[s.active[i]] += s.velocity[i] * (tried[s.active[i]] != 0.0)
    find_residual(s, tried, size < 0)  # For a literal False, it would be compiled twice.
    polished = optimality_gap(s, tried, lam, lam_0)
    for j in s.active[:size]:
        s.weights[j] = tried[j] if polished < gap else s.weights[j]
    return min(gap, polished)


@in_place
def record(solved: Any, at: tuple[int, int], knot: int, lam: float, weights: Vector) -> None:
    if knot < solved.path_lam.shape[2]:
        solved.path_lam[at][knot], path = lam, solved.path_weights[at][knot]
        for j in range(len(weights)):
            path[j] = weights[j]


@allocating
def descend(
    problems: Any, solved: Any, at: tuple[int, int], cached: bool, screen: Any = None
) -> bool:
    """Follow one path to its first stop, and say whether it kept its accuracy.

    `problems` and `solved` are `Problems` and `Solutions` of arrays. A `cached` descent uses the
    `screen`, if there is one, and a Cholesky factor. Any other keeps a QR factor and its `basis`.
    """
    cached = cached and screen is not None
    s = start(problems, solved.weights[at], at)
    lam_0, energy = largest_ratio(s), dot(s.targets, s.targets)
    if not np.isfinite(dot(s.correlation, s.correlation) + energy + lam_0 * lam_0):
        solved.gap[at] = np.nan
        return True
    floor = max(own(problems.lambda_min, *at), problems.lambda_ratio * lam_0)
    excess = (1.0 - problems.residual_ratio**2) * energy  # What |r|^2 has yet to fall by.
    size = steps = len(s.rows[:0])  # For a literal 0, each part would be compiled twice.
    lam, just_left, left_pull, patience = max(lam_0, floor), size - 1, 0.0, PATIENCE
    status = Status.LAMBDA_MIN.value if lam == floor else RUNNING
    basis, factor = np.empty((16, 0 if cached else len(s.rows))), np.empty((16, 16))
    if screen is not None and cached and status == RUNNING:
        screening.start(screen, s, np.sqrt(energy))
        screening.anchor(screen, s, lam)
    record(solved, at, steps, lam, s.weights)

    while status in (RUNNING, PAUSED) and steps < problems.max_steps:
        if size == len(basis):
            basis = linalg.enlarged(basis, 2 * size, basis.shape[1])
            factor = linalg.enlarged(factor, 2 * size, 2 * size)
        linalg.solve_gram(factor, size, s.pull, s.halfway, s.velocity)
        speed = dot(s.halfway[:size], s.halfway)  # |X_A velocity|^2
        needed = (excess / speed if excess > 0.0 else 0.0) if problems.residual_ratio else np.inf
        step, status = events.next_stop(lam, floor, problems.finest, needed)
        resolution = ROUNDING * min(lam_0, max(lam, problems.finest))
        within, event = step - resolution, UNDECIDED
        if screen is not None and cached:
            screening.find_direction(screen, s, size)
            event = screening.next_event(screen, s, size, lam, within, just_left, left_pull)
        else:
            linalg.combine_rows(s.direction, basis, s.rows[:size], s.halfway)
        screened = event != UNDECIDED
        if not screened:
            if cached:
                linalg.combine_rows(s.correlation, s.features, s.rows, s.residual)
            moving = s.rows if size else s.rows[:0]
            linalg.combine_rows(s.slope, s.features, moving, s.direction)
            events.event_times(s, size, lam, just_left, left_pull)
            event = events.next_event(s, basis, factor, size, within)
        pull, patience = 0.0, min(patience + (1 if screened else -1), PATIENCE)
        if event != NO_EVENT:
            step, status = s.times[event], RUNNING
            if s.role[event] != ACTIVE:
                at_zero = s.correlation[event] - lam * s.slope[event]
                pull = np.copysign(s.penalty[event], at_zero)

        for i in range(size):
            s.weights[s.active[i]] += step * s.velocity[i]
        for i in range(len(s.rows)):
            s.residual[i] -= step * s.direction[i]
        if screen is not None and screened:
            screening.advance(screen, lam, step)
        else:
            for j in range(len(s.slope)):
                s.correlation[j] -= step * s.slope[j]
        excess -= speed * step * (2.0 * lam - step)
        lam = floor if status == Status.LAMBDA_MIN.value else lam - step
        if screen is not None and cached:
            if not screened:
                screening.anchor(screen, s, lam)
            if patience < 0 or (pull and not screening.append(screen, s, factor, size, event)):
                return False
        if status == PAUSED:
            continue
        steps, just_left = steps + (size > 0 or step > resolution), -1
        if pull and size == problems.max_active:
            status = Status.MAX_ACTIVE.value
        elif pull:
            s.active[size], s.pull[size], s.role[event] = event, pull, ACTIVE
            size += 1
        elif event != NO_EVENT:
            position = size - 1
            while s.active[position] != event:
                position -= 1
            if screen is not None and cached:
                screening.remove(screen, size, position)
            left_pull = deactivate(s, basis, factor, size, position)
            just_left, size = event, size - 1
        record(solved, at, steps, lam, s.weights)

    status = Status.MAX_STEPS.value if status == RUNNING else status
    find_residual(s, s.weights, cached)
    if screen is not None and cached:
        screening.subtract_active(screen, s, size, s.residual)
    gap = optimality_gap(s, s.weights, lam, lam_0)
    if gap > ROUGH and not cached:
        gap = polish(s, factor, size, lam, lam_0, gap)
    solved.status[at] = status if gap <= SOLVED else Status.INEXACT.value
    solved.lam[at], solved.steps[at], solved.gap[at] = lam, steps, gap
    return gap <= ROUGH
