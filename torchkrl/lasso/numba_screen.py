"""Safe screening: exact work is done only for the few features that could enter next.

Every correlation is kept between two limits, which move with rough rows of X'X and drift apart by
the most that those can be off. That gives each feature a time before which it cannot enter. A
feature whose time comes before the best exact one joins the working set: its column is copied, its
time is computed exactly, and its limits close again.
"""

from typing import NamedTuple

import numpy as np

from torchkrl.lasso import numba_gram as gram
from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso.numba_events import (
    ACTIVE,
    CANDIDATE,
    EXCLUDED,
    NO_EVENT,
    State,
    comes_back,
    earliest,
    entry_time,
    exit_time,
)
from torchkrl.lasso.numba_gram import Rough, Singles
from torchkrl.lasso.numba_linalg import Indices, Matrix, Vector, allocating, dot, in_place, inlined
from torchkrl.lasso.numba_memory import aligned

UNDECIDED, MISSING = -4, -1
# A margin, as a share of lam, that covers one step's rounding in single precision.
MARGIN = 8 * gram.SINGLE_ROUNDING
# Well inside the range of single precision.
SMALL, LARGE = 1e-30, 1e30
# Copying a column out of X costs about as much as this many exact times.
COPY_COST = 4
# A column's squared distance from the active span, as a share of its own, that X'X resolves.
LEAST_PIVOT = 1e-7
# The entries of `Screen.totals`: the units of lam and of the targets, bounds on the errors of the
# slope and of lam, the exact times since the last anchor, and the columns copied so far.
LAM, LENGTH, SLOPE_ERROR, LAM_ERROR, WORK, ADMITTED = range(6)


class Screen(NamedTuple):
    """Rough values are in units of their column's height, of the targets' length, and of lam."""

    features: Rough
    units: Vector  # FULL / height
    highest: Singles
    lowest: Singles
    slope: Singles
    penalty: Singles
    bounds: Singles  # No feature enters sooner than this.
    # The rough row of X'X of the i-th active feature is products[lines[i]].
    products: Rough
    lines: Indices
    scales: Vector  # For each line, what 1 stands for.
    errors: Vector
    # The working set. Feature members[k] has the column columns[k], and its place is k.
    columns: Matrix
    members: Indices
    places: Indices
    totals: Vector
    picked: Indices
    coefficients: Singles


@allocating
def empty(rows: int, columns: int, most_active: int) -> Screen:
    """Room for one descent after another. Most of `products` and `columns` is never touched."""
    room = min(columns, most_active + 1 + columns // 8)
    rough = aligned(rows + most_active, columns, np.int16)
    each, slot = aligned(5, rough.shape[1], np.float32), np.empty((2, most_active))
    for i in range(rows):
        for j in range(columns, rough.shape[1]):
            rough[i, j] = 0
    for_features = rough[:rows], np.empty(columns), each[0], each[1], each[2], each[3], each[4]
    for_lines = rough[rows:], np.arange(most_active), slot[0], slot[1]
    working = aligned(room, rows, np.float64), np.empty(room, np.int64), np.empty(columns, np.int64)
    rest = np.empty(ADMITTED + 1), np.empty(rows, np.int64), np.empty(rows, np.float32)
    return Screen(*(for_features + for_lines + working + rest))


@in_place
def start(screen: Screen, s: State, length: float) -> None:
    units, places, heights = screen.units, screen.places, s.heights
    for j in range(len(units)):
        units[j], places[j] = gram.FULL / (heights[j] + 1e-300), MISSING
    for j in range(len(units), len(screen.penalty)):
        screen.highest[j], screen.lowest[j], screen.penalty[j] = 0.0, 0.0, LARGE
    gram.round_features(screen.features, s.features, units)
    screen.totals[LENGTH], screen.totals[ADMITTED] = length, 0.0


@in_place
def anchor(screen: Screen, s: State, lam: float) -> None:
    """Close all limits on the exact correlations."""
    totals, unit = screen.totals, 1.0 / (gram.FULL * screen.totals[LENGTH])
    totals[LAM], totals[LAM_ERROR], totals[WORK] = lam, 2 * MARGIN, 0.0
    units, highest, lowest, penalty = screen.units, screen.highest, screen.lowest, screen.penalty
    for j in range(len(units)):
        level = lam * s.penalty[j] * units[j] * unit
        penalty[j] = level if (level < LARGE) & (s.role[j] != EXCLUDED) else LARGE
        highest[j] = lowest[j] = s.correlation[j] * units[j] * unit


@inlined
def find_direction(screen: Screen, s: State, size: int) -> None:
    """Set the exact direction and the rough slope."""
    unit, error = screen.totals[LAM] / screen.totals[LENGTH], 0.0
    for i in range(size):
        j, line = s.active[i], screen.lines[i]
        speed = s.velocity[i] * s.heights[j] * unit
        screen.picked[i], screen.coefficients[i] = screen.places[j], speed * screen.scales[line]
        error += abs(speed) * screen.errors[line]
    screen.totals[SLOPE_ERROR] = error
    linalg.combine_rows(s.direction, screen.columns, screen.picked[:size], s.velocity)
    linalg.combine_rows(screen.slope, screen.products, screen.lines[:size], screen.coefficients)


@inlined
def bound_times(screen: Screen, lam: float) -> None:
    """When each feature would enter, with either sign, if all errors were in its favour."""
    totals, zero, least = screen.totals, np.float32(0.0), np.float32(SMALL)
    level, steep = np.float32(lam / totals[LAM] - totals[LAM_ERROR]), np.float32(1.0 + MARGIN)
    bounds, highest, lowest = screen.bounds, screen.highest, screen.lowest
    slope, penalty, error = screen.slope, screen.penalty, np.float32(totals[SLOPE_ERROR])
    for j in range(len(bounds)):
        slack, closing = level * penalty[j] - least, steep * penalty[j] + error
        above, below = slack - highest[j], slack + lowest[j]
        rises, falls = closing - slope[j], closing + slope[j]
        up = (above if above > zero else zero) / (rises if rises > least else least)
        down = (below if below > zero else zero) / (falls if falls > least else least)
        bounds[j] = up if up < down else down


@inlined
def admit(screen: Screen, s: State, feature: int) -> int:
    """A feature's place in the working set. When that is full, the oldest idle member goes."""
    members, totals = screen.members, screen.totals
    while screen.places[feature] == MISSING:
        admitted = int(totals[ADMITTED])
        place, totals[ADMITTED] = admitted % len(members), admitted + 1
        if admitted >= len(members):
            if s.role[members[place]] == ACTIVE:
                continue
            screen.places[members[place]] = MISSING
        members[place], screen.places[feature] = feature, place
        totals[WORK] += COPY_COST
        for i in range(len(s.features)):
            screen.columns[place, i] = s.features[i, feature]
    return screen.places[feature]


@inlined
def next_event(
    screen: Screen, s: State, size: int, lam: float, within: float, just_left: int, left_pull: float
) -> int:
    """The first event's feature, or UNDECIDED once screening has cost as much as a pass over X."""
    totals, bounds = screen.totals, screen.bounds
    if not totals[SLOPE_ERROR] < LARGE**0.5:
        return UNDECIDED
    bound_times(screen, lam)
    event, first = NO_EVENT, within
    for i in range(size):
        j = s.active[i]
        time = s.times[j] = exit_time(s.weights[j], s.base[j], s.velocity[i], s.pull[i])
        if time < first or (time == first and j < event):
            event, first = j, time
        bounds[j] = np.inf
    # The earliest bound is likely to rule out most others. Members are then tried in any order,
    # and the rest from the earliest on, so that no column is copied in vain.
    member, members = -1, min(int(totals[ADMITTED]), len(screen.members))
    lam_unit, unit = totals[LAM], 1.0 / (gram.FULL * totals[LENGTH])
    while totals[WORK] <= len(bounds):
        while 0 <= member < members and bounds[screen.members[member]] * lam_unit > first:
            member += 1
        j = screen.members[member] if 0 <= member < members else earliest(bounds.view(np.int32))
        member += 1
        if bounds[j] * lam_unit > first:
            return event
        bounds[j] = np.inf
        totals[WORK] += 1
        if j < len(s.role) and s.role[j] == CANDIDATE:
            column = screen.columns[admit(screen, s, j), : len(s.rows)]
            correlation, slope = dot(column, s.residual), dot(column, s.direction)
            time = entry_time(correlation, slope, s.penalty[j], lam)
            s.correlation[j], s.slope[j], s.times[j] = correlation, slope, time
            screen.highest[j] = screen.lowest[j] = correlation * screen.units[j] * unit
            barred = j == just_left and comes_back(correlation, slope, lam, left_pull)
            if not barred and (time < first or (time == first and j < event)):
                event, first = j, time
    return UNDECIDED


@inlined
def advance(screen: Screen, lam: float, step: float) -> None:
    """Move the limits, and widen them by the most that the slope can be off."""
    totals, highest, lowest, slope = screen.totals, screen.highest, screen.lowest, screen.slope
    share, error = np.float32(step / totals[LAM]), np.float32(totals[SLOPE_ERROR])
    totals[LAM_ERROR] += MARGIN * lam / totals[LAM]
    for j in range(len(slope)):
        highest[j] -= share * (slope[j] - error)
        lowest[j] -= share * (slope[j] + error)


@inlined
def remove(screen: Screen, size: int, position: int) -> None:
    """Keep the line of a feature that leaves, for the next that enters."""
    for i in range(position, size - 1):
        screen.lines[i], screen.lines[i + 1] = screen.lines[i + 1], screen.lines[i]


@inlined
def subtract_active(screen: Screen, s: State, size: int, residual: Vector) -> None:
    """residual -= X_A w_A, from the copied columns."""
    for i in range(size):
        screen.picked[i], s.halfway[i] = screen.places[s.active[i]], -s.weights[s.active[i]]
    linalg.add_rows(residual, screen.columns, screen.picked[:size], s.halfway)


@inlined
def append(screen: Screen, s: State, factor: Matrix, size: int, feature: int) -> bool:
    """Extend the Cholesky factor of X_A' X_A, and say whether that can be trusted."""
    if size == len(screen.lines):
        return False
    new, column = factor[size], screen.columns[admit(screen, s, feature), : len(s.rows)]
    for i in range(size):
        product = dot(column, screen.columns[screen.places[s.active[i]]])
        new[i] = (product - dot(factor[i, :i], new)) / factor[i, i]
    whole = dot(column, column)
    pivot = whole - dot(new[:size], new)
    if not pivot > LEAST_PIVOT * whole:
        return False
    new[size], line = np.sqrt(pivot), screen.lines[size]
    screen.scales[line], screen.errors[line] = gram.rough_products(
        screen.products[line],
        screen.features,
        column,
        1.0 / s.heights[feature],
        screen.picked,
        screen.coefficients,
        screen.bounds,
    )
    return True
