"""One equi-gradient descent as a compiled loop. docs/egd.md derives the events."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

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
from torchkrl.lasso.problem import PARALLEL, ROUNDING, SOLVED, Status

Roles = Int[np.ndarray, "column"]
CANDIDATE, ACTIVE, WAITING, EXCLUDED = range(4)
RUNNING = -1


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
    best, time = 0, times[0]
    for j in range(1, len(times)):
        if times[j] < time:
            best, time = j, times[j]
    return best


@compiled
def residual_time(residual: Vector, direction: Vector, goal: float) -> float:
    """The least t with |residual - t direction|^2 = goal."""
    excess = dot(residual, residual) - goal
    if excess <= 0.0:
        return 0.0
    along = dot(residual, direction)
    discriminant = along * along - dot(direction, direction) * excess
    return excess / (along + np.sqrt(discriminant)) if discriminant > 0.0 else np.inf


@compiled
def largest_ratio(correlation: Vector, penalty: Vector, role: Roles) -> float:
    largest = 0.0
    for j in range(len(role)):
        if role[j] != EXCLUDED and abs(correlation[j]) > largest * penalty[j]:
            largest = abs(correlation[j]) / penalty[j]
    return largest


@compiled
def optimality_gap(
    features: Matrix,
    targets: Vector,
    penalty: Vector,
    role: Roles,
    weights: Vector,
    lam: float,
    lam_0: float,
) -> float:
    """`EGDResult.gap`, from a fresh residual that shares no rounding with the descent."""
    if lam_0 == 0.0:
        return 0.0
    residual = targets.copy()
    for j in range(len(weights)):
        if weights[j] != 0.0:
            for i in range(len(residual)):
                residual[i] -= features[i, j] * weights[j]
    correlation = np.empty(len(weights))
    combine_rows(correlation, features, residual, len(residual))
    largest = max(largest_ratio(correlation, penalty, role), lam)
    if lam < SOLVED * lam_0:
        return (largest - lam) / lam_0
    shrink = lam / largest
    gap = 0.5 * (1.0 - shrink) ** 2 * dot(residual, residual)
    for j in range(len(weights)):
        if weights[j] != 0.0 and role[j] != EXCLUDED:
            gap += lam * penalty[j] * abs(weights[j]) - shrink * correlation[j] * weights[j]
    return abs(gap) / (0.5 * dot(targets, targets))


@compiled
def initial_roles(mask: Bool[np.ndarray, "column"]) -> Roles:
    role = np.empty(len(mask), np.int64)
    for j in range(len(mask)):
        role[j] = CANDIDATE if mask[j] else EXCLUDED
    return role


@compiled
def descend(problems: Any, solved: Any, group: int, target: int) -> None:
    """Follow one path to its first stop. The arguments are `Problems` and `Solutions` of arrays."""
    at = (group, target)
    features, targets, penalty = (
        problems.features[group],
        problems.targets[at],
        problems.penalty[at],
    )
    base, weights = problems.base_weights[at], solved.weights[at]
    path_lam, path_weights = solved.path_lam[at], solved.path_weights[at]
    rows, columns = features.shape
    rank = min(rows, columns)

    correlation, slope, times = np.empty(columns), np.empty(columns), np.empty(columns)
    combine_rows(correlation, features, targets, rows)
    if not np.isfinite(dot(correlation, correlation) + dot(targets, targets)):
        solved.gap[at] = np.nan
        return
    role = initial_roles(problems.mask[at])
    lam_0 = largest_ratio(correlation, penalty, role)
    floor = max(problems.lambda_min[at], problems.lambda_ratio * lam_0)
    goal = problems.residual_ratio**2 * dot(targets, targets)
    residual, direction = targets.copy(), np.empty(rows)

    active, pull = np.empty(rank, np.int64), np.empty(rank)  # pull is sign * penalty
    velocity, halfway, scratch = np.empty(rank), np.empty(rank), np.empty(rank)
    basis, factor = np.empty((16, rows)), np.empty((16, 16))
    lam, size, steps, status = max(lam_0, floor), 0, 0, RUNNING
    just_left, left_pull = -1, 0.0
    if len(path_lam):
        path_lam[0] = lam
    if lam == floor:
        status = Status.LAMBDA_MIN.value

    while status == RUNNING:
        if steps >= problems.max_steps:
            status = Status.MAX_STEPS.value
            break
        if size == len(basis):
            basis, factor = enlarged(basis, 2 * size, rows), enlarged(factor, 2 * size, 2 * size)
        solve_gram(factor, size, pull, halfway, velocity)
        combine_rows(direction, basis, halfway, size)
        combine_rows(slope, features, direction, rows if size else 0)

        entry_times(times, correlation, slope, penalty, role, lam)
        if just_left >= 0 and (correlation[just_left] - lam * slope[just_left]) * left_pull >= 0:
            times[just_left] = np.inf  # Only rounding could bring it straight back.
        for i in range(size):
            j = active[i]
            if velocity[i] * pull[i] < 0.0:
                times[j] = max(-weights[j] / velocity[i], 0.0)
            elif velocity[i] * base[j] < 0.0:
                times[j] = max(-(base[j] + weights[j]) / velocity[i], 0.0)

        step, stop = lam - floor, Status.LAMBDA_MIN.value
        to_goal = residual_time(residual, direction, goal) if goal > 0.0 else np.inf
        if to_goal < step:
            step, stop = to_goal, Status.RESIDUAL_RATIO.value
        while True:
            event = earliest(times)
            if times[event] >= step - ROUNDING * lam_0:
                status = stop
                break
            if role[event] == ACTIVE or (
                size < rank and append_column(basis, factor, size, features, event, scratch)
            ):
                step = times[event]
                break
            role[event], times[event] = WAITING, np.inf

        for i in range(size):
            weights[active[i]] += step * velocity[i]
        for i in range(rows):
            residual[i] -= step * direction[i]
        for j in range(columns):
            correlation[j] -= step * slope[j]
        lam = floor if status == Status.LAMBDA_MIN.value else lam - step
        steps += size > 0 or step > ROUNDING * lam_0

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

    gap = optimality_gap(features, targets, penalty, role, weights, lam, lam_0)
    solved.gap[at] = np.inf if np.isnan(gap) else gap
    solved.status[at] = status if gap <= SOLVED else Status.INEXACT.value
    solved.lam[at], solved.steps[at] = lam, steps


@compiled
def descend_slice(problems: Any, solved: Any, first: int, stride: int) -> None:
    groups, targets = problems.lambda_min.shape
    for index in range(first, groups * targets, stride):
        descend(problems, solved, index // targets, index % targets)
