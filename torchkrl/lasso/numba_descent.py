"""One equi-gradient descent as a compiled loop. docs/egd.md derives the events."""

from typing import Any, NamedTuple

import numpy as np

from torchkrl.lasso import numba_gram as gram
from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso.numba_linalg import Indices, Matrix, Vector, compiled, dot, in_place
from torchkrl.lasso.problem import FALL, PARALLEL, ROUGH, ROUNDING, SOLVED, TINY, Status

CANDIDATE, ACTIVE, WAITING, EXCLUDED = range(4)
RUNNING, PAUSED, NO_EVENT = -1, -2, -3


class State(NamedTuple):
    """A descent's arrays: X, then an entry for each row, each feature and each active feature."""

    features: Matrix
    direction: Vector  # X_A velocity
    targets: Vector
    rows: Indices
    penalty: Vector
    base: Vector
    role: Indices
    weights: Vector
    correlation: Vector
    slope: Vector  # How fast the correlation falls with lam.
    times: Vector  # How far lam falls before the feature's next event.
    active: Indices
    picked: Indices  # Its row of the cache.
    pull: Vector  # sign * penalty
    velocity: Vector
    halfway: Vector


@compiled
def own(array: Any, group: int, target: int) -> Any:
    """A problem's entry, where an axis of length 1 is shared."""
    return array[group % array.shape[0], target % array.shape[1]]


@compiled
def start(problems: Any, weights: Vector, at: tuple[int, int]) -> State:
    features, mask = problems.features[at[0]], own(problems.mask, *at)
    rows, targets, rank = np.arange(len(features)), own(problems.targets, *at), min(features.shape)
    given = targets, rows, own(problems.penalty, *at), own(problems.base_weights, *at)
    role, each = np.empty(len(mask), np.int64), np.empty((3, len(mask)))
    for j in range(len(mask)):
        role[j], weights[j] = CANDIDATE if mask[j] else EXCLUDED, 0.0
    linalg.combine_rows(each[0], features, rows, targets)
    index, slot = np.empty((2, rank), np.int64), np.empty((3, rank))
    rest = role, weights, each[0], each[1], each[2], index[0], index[1], slot[0], slot[1], slot[2]
    return State(features, np.empty(len(rows)), *(given + rest))


@in_place
def find_direction(
    s: State, basis: Matrix, factor: Matrix, cache: Matrix, places: Indices, size: int
) -> float:
    """Set the velocity and the slope, and return |X_A velocity|^2."""
    linalg.solve_gram(factor, size, s.pull, s.halfway, s.velocity)
    if basis.size and size:
        linalg.combine_rows(s.direction, basis, s.rows[:size], s.halfway)
        linalg.combine_rows(s.slope, s.features, s.rows, s.direction)
    else:
        for i in range(size):
            s.picked[i] = places[s.active[i]]
        linalg.combine_rows(s.slope, cache, s.picked[:size], s.velocity)
    return dot(s.halfway[:size], s.halfway)


@in_place
def event_times(s: State, size: int, lam: float, just_left: int, left_pull: float) -> None:
    """When each candidate would enter, and each active feature leave or freeze."""
    times, correlation, slope, penalty, role = s.times, s.correlation, s.slope, s.penalty, s.role
    for j in range(len(times)):
        # Only the sign that the correlation would have at lam = 0 can be met on the way there.
        sign = 1.0 if correlation[j] >= lam * slope[j] else -1.0
        slack = lam * penalty[j] - sign * correlation[j]
        slack = slack if slack > ROUNDING * lam * penalty[j] else 0.0
        closing = penalty[j] - sign * slope[j]
        enters = (role[j] == CANDIDATE) & (closing > PARALLEL * penalty[j])
        times[j] = slack / closing if enters else np.inf
    if just_left >= 0 and (correlation[just_left] - lam * slope[just_left]) * left_pull >= 0:
        times[just_left] = np.inf  # Only rounding could bring it straight back.
    for i in range(size):
        j, velocity = s.active[i], s.velocity[i]
        if velocity * s.pull[i] < 0.0:
            times[j] = abs(max(-s.weights[j] / velocity, 0.0))
        elif velocity * s.base[j] < 0.0:
            times[j] = abs(max(-(s.base[j] + s.weights[j]) / velocity, 0.0))


@in_place
def earliest(times: Vector) -> int:
    """Of tied events the lowest index goes first, which keeps zero-length steps from cycling."""
    # Floats without a sign are ordered as their bits are, and a minimum of integers vectorises.
    bits = times.view(np.int64)
    least, best = bits[0], 0
    for j in range(len(bits)):
        least = min(least, bits[j])
    while bits[best] != least:
        best += 1
    return best


@compiled
def next_stop(lam: float, floor: float, finest: float, needed: float) -> tuple[float, int]:
    """How far lam may fall, and why. The residual meets its goal once lam^2 falls by `needed`."""
    step, stop = lam - floor, Status.LAMBDA_MIN.value
    to_goal = needed / (lam + np.sqrt(lam * lam - needed)) if needed < lam * lam else np.inf
    if to_goal < step:
        step, stop = to_goal, Status.RESIDUAL_RATIO.value
    if FALL * lam > finest and step > lam - FALL * lam:
        step, stop = lam - FALL * lam, PAUSED
    return step, stop


@in_place
def next_event(s: State, basis: Matrix, factor: Matrix, size: int, within: float) -> int:
    """The first event's feature. A QR factor takes in one that enters, or else makes it wait."""
    event = earliest(s.times)
    while s.times[event] < within:
        if s.role[event] == ACTIVE or not basis.size:
            return event
        held, room = s.rows[:size], size < len(s.active)
        if room and linalg.append_column(basis, factor, held, s.features, event, s.halfway):
            return event
        s.role[event], s.times[event] = WAITING, np.inf
        event = earliest(s.times)
    return NO_EVENT


@in_place
def deactivate(s: State, basis: Matrix, factor: Matrix, size: int, feature: int) -> float:
    """Let a feature leave, and return its pull; or freeze it, and return 0."""
    position = 0
    while s.active[position] != feature:
        position += 1
    pull = s.pull[position] if s.velocity[position] * s.pull[position] < 0.0 else 0.0
    s.weights[feature], s.role[feature] = (0.0, CANDIDATE) if pull else (-s.base[feature], EXCLUDED)
    linalg.remove_column(basis, factor, size, position)
    for i in range(position, size - 1):
        s.active[i], s.pull[i] = s.active[i + 1], s.pull[i + 1]
    for j in range(len(s.role)):
        s.role[j] = CANDIDATE if s.role[j] == WAITING else s.role[j]
    return pull


@in_place
def largest_ratio(s: State) -> float:
    largest = 0.0
    for j in range(len(s.role)):
        if s.role[j] != EXCLUDED and abs(s.correlation[j]) > largest * s.penalty[j]:
            largest = abs(s.correlation[j]) / s.penalty[j]
    return largest


@compiled
def relative(error: float, scale: float) -> float:
    return error / scale if scale >= TINY and np.isfinite(error) else np.inf


@compiled
def worst_correlation(s: State, weights: Vector, lam: float, lam_0: float) -> float:
    """The largest error in a correlation, relative to the most that its column could have."""
    heights, length, worst = np.zeros(len(weights)), 0.0, 0.0
    for i in range(len(s.targets)):
        length += abs(s.targets[i])
        for j in range(len(weights)):
            heights[j] = max(heights[j], abs(s.features[i, j]))
    for j in range(len(weights)):
        if s.role[j] != EXCLUDED and heights[j] > 0.0 and length > 0.0:
            error = abs(s.correlation[j]) - lam * s.penalty[j]
            if weights[j] != 0.0:
                error = abs(s.correlation[j] - np.copysign(lam * s.penalty[j], weights[j]))
            scale = min(heights[j] * length, lam_0 * s.penalty[j] if lam_0 else np.inf)
            worst = max(worst, relative(error, scale))
    return worst


@compiled
def optimality_gap(s: State, weights: Vector, lam: float, lam_0: float) -> float:
    """`EGDResult.gap`, from a fresh correlation that shares no rounding with the descent."""
    residual, used = s.targets.copy(), np.nonzero(weights)[0]
    for i in range(len(residual)):
        for j in used:
            residual[i] -= s.features[i, j] * weights[j]
    linalg.combine_rows(s.correlation, s.features, s.rows, residual)
    if lam < SOLVED * lam_0 or lam_0 == 0.0:
        return worst_correlation(s, weights, lam, lam_0)
    shrink = lam / max(largest_ratio(s), lam)
    gap = 0.5 * (1.0 - shrink) ** 2 * dot(residual, residual)
    for j in used:
        if s.role[j] != EXCLUDED:
            gap += lam * s.penalty[j] * abs(weights[j]) - shrink * s.correlation[j] * weights[j]
    return relative(abs(gap), 0.5 * dot(s.targets, s.targets))


@compiled
def polish(s: State, factor: Matrix, size: int, lam: float, lam_0: float, gap: float) -> float:
    """One Newton step on the active weights, kept if it narrows the gap."""
    for i in range(size):
        s.slope[i] = s.correlation[s.active[i]] - lam * s.pull[i]
    linalg.solve_gram(factor, size, s.slope, s.halfway, s.velocity)
    tried = s.weights.copy()
    for i in range(size):
        tried[s.active[i]] += s.velocity[i] * (tried[s.active[i]] != 0.0)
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


@compiled
def descend(problems: Any, solved: Any, at: tuple[int, int], cached: bool) -> bool:
    """Follow one path to its first stop, and say whether it kept its accuracy.

    `problems` and `solved` are `Problems` and `Solutions` of arrays. A `cached` descent works from
    rows of X'X, and any other from a QR factor. Only that has a `basis`.
    """
    s = start(problems, solved.weights[at], at)
    lam_0, energy = largest_ratio(s), dot(s.targets, s.targets)
    if not np.isfinite(dot(s.correlation, s.correlation) + energy + lam_0 * lam_0):
        solved.gap[at] = np.nan
        return True
    floor = max(own(problems.lambda_min, *at), problems.lambda_ratio * lam_0)
    excess = (1.0 - problems.residual_ratio**2) * energy  # What |r|^2 has yet to fall by.
    size = steps = used = len(s.rows[:0])  # For a literal 0, each part would be compiled twice.
    lam, just_left, left_pull = max(lam_0, floor), size - 1, 0.0
    status = Status.LAMBDA_MIN.value if lam == floor else RUNNING
    basis, factor = np.empty((16, 0 if cached else len(s.rows))), np.empty((16, 16))
    cache, places = np.empty((0, len(s.role))), np.full(len(s.role) * cached, gram.MISSING)
    record(solved, at, steps, lam, s.weights)

    while status in (RUNNING, PAUSED) and steps < problems.max_steps:
        if size == len(basis):
            basis = linalg.enlarged(basis, 2 * size, basis.shape[1])
            factor = linalg.enlarged(factor, 2 * size, 2 * size)
        speed = find_direction(s, basis, factor, cache, places, size)
        event_times(s, size, lam, just_left, left_pull)
        needed = (excess / speed if excess > 0.0 else 0.0) if problems.residual_ratio else np.inf
        step, status = next_stop(lam, floor, problems.finest, needed)
        resolution = ROUNDING * min(lam_0, max(lam, problems.finest))
        event = next_event(s, basis, factor, size, step - resolution)
        if event != NO_EVENT:
            step, status = s.times[event], RUNNING
            if cached and s.role[event] != ACTIVE:
                if places[event] == gram.MISSING and 2 * used < len(places):  # Up to half of X'X.
                    cache, used = gram.fetch(cache, used, places, s.features, s.times, event)
                if not gram.append_cached(factor, s.active, size, cache, places, event):
                    return False

        for i in range(size):
            s.weights[s.active[i]] += step * s.velocity[i]
        for j in range(len(s.slope)):
            s.correlation[j] -= step * s.slope[j]
        excess -= speed * step * (2.0 * lam - step)
        lam = floor if status == Status.LAMBDA_MIN.value else lam - step
        if status == PAUSED:
            continue
        steps, just_left = steps + (size > 0 or step > resolution), -1
        if event != NO_EVENT and s.role[event] == ACTIVE:
            left_pull = deactivate(s, basis, factor, size, event)
            just_left, size = event, size - 1
        elif event != NO_EVENT and size == problems.max_active:
            status = Status.MAX_ACTIVE.value
        elif event != NO_EVENT:
            sign = 1.0 if s.correlation[event] >= lam * s.slope[event] else -1.0
            s.active[size], s.pull[size], s.role[event] = event, sign * s.penalty[event], ACTIVE
            size += 1
        record(solved, at, steps, lam, s.weights)

    status = Status.MAX_STEPS.value if status == RUNNING else status
    gap = optimality_gap(s, s.weights, lam, lam_0)
    if gap > ROUGH and not cached:
        gap = polish(s, factor, size, lam, lam_0, gap)
    solved.status[at] = status if gap <= SOLVED else Status.INEXACT.value
    solved.lam[at], solved.steps[at], solved.gap[at] = lam, steps, gap
    return gap <= ROUGH
