"""One equi-gradient descent as a compiled loop. docs/egd.md derives the events."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from torchkrl.lasso import numba_gram as gram
from torchkrl.lasso.numba_linalg import (
    Matrix,
    Vector,
    append_column,
    combine_rows,
    compiled,
    dot,
    enlarged,
    remove_column,
    solve_gram,
)
from torchkrl.lasso.problem import FALL, PARALLEL, ROUGH, ROUNDING, SOLVED, TINY, Status

Roles = Int[np.ndarray, "column"]
CANDIDATE, ACTIVE, WAITING, EXCLUDED = range(4)
RUNNING, PAUSED = -1, -2


@compiled
def entry_times(
    times: Vector, correlation: Vector, slope: Vector, penalty: Vector, role: Roles, lam: float
) -> None:
    """How far lam falls before each candidate's correlation meets it."""
    for j in range(len(times)):
        # Only the sign that the correlation would have at lam = 0 can be met on the way there.
        sign = 1.0 if correlation[j] >= lam * slope[j] else -1.0
        slack = lam * penalty[j] - sign * correlation[j]
        slack = slack if slack > ROUNDING * lam * penalty[j] else 0.0
        closing = penalty[j] - sign * slope[j]
        enters = (role[j] == CANDIDATE) & (closing > PARALLEL * penalty[j])
        times[j] = slack / closing if enters else np.inf


@compiled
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
def residual_time(excess: float, speed: float, lam: float) -> float:
    """When |r|^2 has fallen by `excess`. It falls by speed (lam^2 - (lam - t)^2)."""
    if excess <= 0.0:
        return 0.0
    needed = excess / speed
    return needed / (lam + np.sqrt(lam * lam - needed)) if needed < lam * lam else np.inf


@compiled
def largest_ratio(correlation: Vector, penalty: Vector, role: Roles) -> float:
    largest = 0.0
    for j in range(len(role)):
        if role[j] != EXCLUDED and abs(correlation[j]) > largest * penalty[j]:
            largest = abs(correlation[j]) / penalty[j]
    return largest


@compiled
def relative(error: float, scale: float) -> float:
    return error / scale if scale >= TINY and np.isfinite(error) else np.inf


@compiled
def optimality_gap(
    features: Matrix,
    targets: Vector,
    penalty: Vector,
    role: Roles,
    weights: Vector,
    lam: float,
    lam_0: float,
    correlation: Vector,
) -> float:
    """`EGDResult.gap`, from a fresh `correlation` that shares no rounding with the descent."""
    residual = targets.copy()
    used = np.nonzero(weights)[0]
    for i in range(len(residual)):
        for j in used:
            residual[i] -= features[i, j] * weights[j]
    combine_rows(correlation, features, np.arange(len(residual)), residual)
    if lam < SOLVED * lam_0 or lam_0 == 0.0:
        heights, length, gap = np.zeros(len(role)), np.abs(targets).sum(), 0.0
        for i in range(len(targets)):
            for j in range(len(role)):
                heights[j] = max(heights[j], abs(features[i, j]))
        for j in range(len(role)):
            if role[j] != EXCLUDED and heights[j] > 0.0 and length > 0.0:
                error = abs(correlation[j]) - lam * penalty[j]
                if weights[j] != 0.0:
                    error = abs(correlation[j] - np.copysign(lam * penalty[j], weights[j]))
                scale = min(heights[j] * length, lam_0 * penalty[j] if lam_0 else np.inf)
                gap = max(gap, relative(error, scale))
        return gap
    shrink = lam / max(largest_ratio(correlation, penalty, role), lam)
    gap = 0.5 * (1.0 - shrink) ** 2 * dot(residual, residual)
    for j in used:
        if role[j] != EXCLUDED:
            gap += lam * penalty[j] * abs(weights[j]) - shrink * correlation[j] * weights[j]
    return relative(abs(gap), 0.5 * dot(targets, targets))


@compiled
def initial_roles(mask: Bool[np.ndarray, "column"]) -> Roles:
    role = np.empty(len(mask), np.int64)
    for j in range(len(mask)):
        role[j] = CANDIDATE if mask[j] else EXCLUDED
    return role


@compiled
def own(array: Any, group: int, target: int) -> Any:
    """A problem's entry, where an axis of length 1 is shared."""
    return array[group % array.shape[0], target % array.shape[1]]


@compiled
def descend(problems: Any, solved: Any, group: int, target: int, cached: bool) -> bool:
    """Follow one path to its first stop, and say whether it kept its accuracy.

    `problems` and `solved` are `Problems` and `Solutions` of arrays. A `cached` descent works from
    rows of X'X, and any other from a QR factor.
    """
    at = (group, target)
    features, weights = problems.features[group], solved.weights[at]
    targets, base = own(problems.targets, *at), own(problems.base_weights, *at)
    penalty = own(problems.penalty, *at)
    weights.fill(0.0)
    path_lam, path_weights = solved.path_lam[at], solved.path_weights[at]
    rows, columns = features.shape
    rank = min(rows, columns)

    correlation, slope, times = np.empty(columns), np.empty(columns), np.empty(columns)
    every = np.arange(rows)
    combine_rows(correlation, features, every, targets)
    role = initial_roles(own(problems.mask, *at))
    lam_0 = largest_ratio(correlation, penalty, role)
    if not np.isfinite(dot(correlation, correlation) + dot(targets, targets) + lam_0 * lam_0):
        solved.gap[at] = np.nan
        return True
    floor = max(own(problems.lambda_min, *at), problems.lambda_ratio * lam_0)
    excess = (1.0 - problems.residual_ratio**2) * dot(targets, targets)
    direction, picked = np.empty(0 if cached else rows), np.empty(rank, np.int64)
    cache, used, places = np.empty((0, columns)), 0, np.full(columns * cached, gram.MISSING)

    active, pull = np.empty(rank, np.int64), np.empty(rank)  # pull is sign * penalty
    velocity, halfway, scratch = np.empty(rank), np.empty(rank), np.empty(rank)
    basis, factor = np.empty((16, len(direction))), np.empty((16, 16))
    lam, size, steps, status = max(lam_0, floor), 0, 0, RUNNING
    just_left, left_pull = -1, 0.0
    if len(path_lam):
        path_lam[0] = lam
        path_weights[0].fill(0.0)
    if lam == floor:
        status = Status.LAMBDA_MIN.value

    while status == RUNNING:
        if steps >= problems.max_steps:
            status = Status.MAX_STEPS.value
            break
        if size == len(basis):
            basis = enlarged(basis, 2 * size, len(direction))
            factor = enlarged(factor, 2 * size, 2 * size)
        solve_gram(factor, size, pull, halfway, velocity)
        speed = dot(halfway[:size], halfway)  # |X_A velocity|^2
        if cached:
            for i in range(size):
                picked[i] = places[active[i]]
            combine_rows(slope, cache, picked[:size], velocity)
        else:
            combine_rows(direction, basis, every[:size], halfway)
            combine_rows(slope, features, every[: rows if size else 0], direction)

        entry_times(times, correlation, slope, penalty, role, lam)
        if just_left >= 0 and (correlation[just_left] - lam * slope[just_left]) * left_pull >= 0:
            times[just_left] = np.inf  # Only rounding could bring it straight back.
        for i in range(size):
            j = active[i]
            if velocity[i] * pull[i] < 0.0:
                times[j] = abs(max(-weights[j] / velocity[i], 0.0))
            elif velocity[i] * base[j] < 0.0:
                times[j] = abs(max(-(base[j] + weights[j]) / velocity[i], 0.0))

        step, stop = lam - floor, Status.LAMBDA_MIN.value
        to_goal = residual_time(excess, speed, lam) if problems.residual_ratio else np.inf
        if to_goal < step:
            step, stop = to_goal, Status.RESIDUAL_RATIO.value
        if FALL * lam > problems.finest and step > lam - FALL * lam:
            step, stop = lam - FALL * lam, PAUSED
        resolution = ROUNDING * min(lam_0, max(lam, problems.finest))
        while True:
            event = earliest(times)
            if not times[event] < step - resolution:
                status = stop
                break
            if role[event] == ACTIVE:
                break
            if cached:
                if places[event] == gram.MISSING:
                    if 2 * used >= columns:
                        return False  # The cache would grow to all of X'X.
                    cache, used = gram.fetch(cache, used, places, features, times, event)
                products = cache[places[event]]
                if size == rank or not gram.append_cached(factor, active[:size], products, event):
                    return False
                break
            if size < rank and append_column(basis, factor, every[:size], features, event, scratch):
                break
            role[event], times[event] = WAITING, np.inf
        step = times[event] if status == RUNNING else step

        for i in range(size):
            weights[active[i]] += step * velocity[i]
        excess -= speed * step * (2.0 * lam - step)
        for j in range(columns):
            correlation[j] -= step * slope[j]
        lam = floor if status == Status.LAMBDA_MIN.value else lam - step
        if status == PAUSED:
            status = RUNNING
            continue
        steps += size > 0 or step > resolution

        just_left = -1
        if status != RUNNING:
            pass
        elif role[event] == ACTIVE:
            position = 0
            while active[position] != event:
                position += 1
            if velocity[position] * pull[position] < 0.0:
                weights[event], role[event] = 0.0, CANDIDATE
                just_left, left_pull = event, pull[position]
            else:
                weights[event], role[event] = -base[event], EXCLUDED
            remove_column(basis, factor, size, position)
            size -= 1
            for i in range(position, size):
                active[i], pull[i] = active[i + 1], pull[i + 1]
            for j in range(columns):
                role[j] = CANDIDATE if role[j] == WAITING else role[j]
        elif size == problems.max_active:
            status = Status.MAX_ACTIVE.value
        else:
            rising = correlation[event] >= lam * slope[event]
            active[size], pull[size] = event, penalty[event] if rising else -penalty[event]
            role[event] = ACTIVE
            size += 1

        if steps < len(path_lam):
            path_lam[steps] = lam
            for j in range(columns):
                path_weights[steps, j] = weights[j]

    gap = optimality_gap(features, targets, penalty, role, weights, lam, lam_0, correlation)
    if gap > ROUGH and not cached:
        for i in range(size):
            scratch[i] = correlation[active[i]] - lam * pull[i]
        solve_gram(factor, size, scratch, halfway, velocity)
        tried = weights.copy()
        for i in range(size):
            tried[active[i]] += velocity[i] * (weights[active[i]] != 0.0)
        polished = optimality_gap(features, targets, penalty, role, tried, lam, lam_0, correlation)
        if polished < gap:
            gap = polished
            for j in active[:size]:
                weights[j] = tried[j]
    solved.gap[at] = gap
    solved.status[at] = status if gap <= SOLVED else Status.INEXACT.value
    solved.lam[at], solved.steps[at] = lam, steps
    return gap <= ROUGH
