"""A descent's state, and when its next event comes. docs/egd.md derives the events."""

from typing import Any, NamedTuple

import numpy as np

from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso.numba_linalg import Indices, Matrix, Vector, in_place, inlined
from torchkrl.lasso.problem import FALL, PARALLEL, ROUNDING, Status

CANDIDATE, ACTIVE, WAITING, EXCLUDED = range(4)
RUNNING, PAUSED, NO_EVENT = -1, -2, -3


class State(NamedTuple):
    """A descent's arrays: X, then an entry for each row, each feature and each active feature."""

    features: Matrix
    targets: Vector
    rows: Indices
    residual: Vector
    direction: Vector  # X_A velocity
    penalty: Vector
    base: Vector
    role: Indices
    weights: Vector
    heights: Vector  # The largest size of an entry in the feature's column.
    correlation: Vector
    slope: Vector  # How fast the correlation falls with lam.
    times: Vector  # How far lam falls before the feature's next event.
    active: Indices
    pull: Vector  # sign * penalty
    velocity: Vector
    halfway: Vector


@in_place
def entry_time(correlation: float, slope: float, penalty: float, lam: float) -> float:
    # Only the sign that the correlation would have at lam = 0 can be met on the way there.
    sign = 1.0 if correlation >= lam * slope else -1.0
    slack = lam * penalty - sign * correlation
    slack = slack if slack > ROUNDING * lam * penalty else 0.0
    closing = penalty - sign * slope
    return slack / closing if closing > PARALLEL * penalty else np.inf


@in_place
def exit_time(weight: float, base: float, velocity: float, pull: float) -> float:
    """When an active feature would leave or freeze."""
    leaves = velocity * pull < 0.0
    time = abs(max(-(weight if leaves else base + weight) / velocity, 0.0))
    return time if leaves | (velocity * base < 0.0) else np.inf


@in_place
def comes_back(correlation: float, slope: float, lam: float, left_pull: float) -> bool:
    """Whether a feature that has just left would enter with its old sign, as only rounding can."""
    return (correlation - lam * slope) * left_pull >= 0


@inlined
def event_times(s: State, size: int, lam: float, just_left: int, left_pull: float) -> None:
    times, correlation, slope, penalty, role = s.times, s.correlation, s.slope, s.penalty, s.role
    for j in range(len(times)):
        time = entry_time(correlation[j], slope[j], penalty[j], lam)
        times[j] = time if role[j] == CANDIDATE else np.inf
    if just_left >= 0 and comes_back(correlation[just_left], slope[just_left], lam, left_pull):
        times[just_left] = np.inf
    for i in range(size):
        j = s.active[i]
        times[j] = exit_time(s.weights[j], s.base[j], s.velocity[i], s.pull[i])


@in_place
def earliest(bits: Any) -> int:
    """The place of the least time, given as its bits: without a sign they have the same order.

    Of tied events the lowest index goes first, which keeps zero-length steps from cycling.
    """
    integer = bits.dtype.type  # A minimum of integers vectorises, and more so if they are narrow.
    least, first = bits[0], integer(len(bits))
    for j in range(len(bits)):
        least = min(least, bits[j])
    for j in range(len(bits)):
        first = min(first, integer(j) if bits[j] == least else integer(len(bits)))
    return int(first)


@in_place
def next_stop(lam: float, floor: float, finest: float, needed: float) -> tuple[float, int]:
    """How far lam may fall, and why. The residual meets its goal once lam^2 falls by `needed`."""
    step, stop = lam - floor, Status.LAMBDA_MIN.value
    to_goal = needed / (lam + np.sqrt(lam * lam - needed)) if needed < lam * lam else np.inf
    if to_goal < step:
        step, stop = to_goal, Status.RESIDUAL_RATIO.value
    if FALL * lam > finest and step > lam - FALL * lam:
        step, stop = lam - FALL * lam, PAUSED
    return step, stop


@inlined
def next_event(s: State, basis: Matrix, factor: Matrix, size: int, within: float) -> int:
    """The first event's feature. A QR factor takes in one that enters, or else makes it wait."""
    while True:
        event = earliest(s.times.view(np.int64))
        if not s.times[event] < within:
            return NO_EVENT
        if s.role[event] == ACTIVE or not basis.size:
            return event
        held, room = s.rows[:size], size < len(s.active)
        if room and linalg.append_column(basis, factor, held, s.features, event, s.halfway):
            return event
        s.role[event], s.times[event] = WAITING, np.inf
