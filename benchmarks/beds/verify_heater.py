"""A rival to `NO_RESPONSE`: the rule that Klipper's manual gives for `verify_heater`.

A reading under its setpoint by more than the hysteresis adds the rest to an error, which trips at a
maximum. After a new setpoint the error is forgiven while the reading keeps gaining in time.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numba import njit

from benchmarks.beds.processes import Array, Loop

# The maximum is this many times the largest error in a healthy run.
HEADROOM = 1.2


class Rule(NamedTuple):
    hysteresis: float
    gain: float
    gain_time: float
    max_error: float = np.inf


@njit(cache=True)
def errors(rule: Rule, seen: Array, setpoints: Array) -> Array:
    """The error that counts at each step."""
    found, total, goal, due = np.zeros(len(seen)), 0.0, 0.0, -1.0
    for time in range(1, len(seen)):
        short = setpoints[time] - rule.hysteresis - seen[time]
        if short <= 0:
            total, due = 0.0, -1.0
            continue
        total += short
        if setpoints[time] != setpoints[time - 1] or (time < due and seen[time] >= goal):
            total, goal, due = 0.0, seen[time] + rule.gain, time + rule.gain_time
        found[time] = total * (time >= due)
    return found


def trip_step(rule: Rule, seen: Array, setpoints: Array) -> int:
    """The run's length if it never trips."""
    return int(np.argmax(np.r_[errors(rule, seen, setpoints) > rule.max_error, True]))


def tuned(loop: Loop, healthy: tuple[Array, Array], failed: list[tuple[Array, Array]]) -> Rule:
    """Of those that never trip in the healthy run, the one that trips soonest in these very faults.

    Each run is the readings and the setpoints.
    """
    grid = product((0.5, 1.0, 2.0, 5.0, 10.0), (0.5, 2.0), loop.pace * np.array([0.5, 1, 2, 4]))
    rules = [Rule(*settings) for settings in grid]
    rules = [x._replace(max_error=HEADROOM * errors(x, *healthy).max()) for x in rules]
    return min(rules, key=lambda rule: sum(trip_step(rule, *run) for run in failed))
