"""How often a log of changes was sampled, going by its readings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from torchkrl.envs.log.changes import Signal, Signals
from torchkrl.envs.log.pairing import JITTER, PAUSE, ROUNDING

# Readings keep a period if this share of their spacings are whole numbers of it.
FITTING = 0.9
# The quantiles of the spacings that are tried as that period, the longest first.
TRIED = (0.5, 0.25, 0.1, 0.03, 0.0)


class Pace(NamedTuple):
    """The time between the readings of the state `lead`, which are `regular` if on a clock."""

    lead: str
    step: float
    regular: bool


def pace_of(episodes: Sequence[Signals], states: Sequence[str]) -> Pace | None:
    """That of the state that changes most often. None if none is written twice running."""
    lead = max(states, key=lambda name: sum(len(one[name].changes().times) for one in episodes))
    written = _spacings([one[lead] for one in episodes])
    if not len(written):
        return None
    # A reading that is only repeated when another signal changes says nothing of its own clock.
    changed = _spacings([one[lead].changes() for one in episodes])
    even = np.mean(np.abs(written / np.median(written) - 1) <= 2 * ROUNDING) >= FITTING
    spacings = written if even or not len(changed) else changed
    median = float(np.median(spacings))
    for guess in np.quantile(spacings, TRIED, method="lower"):
        if guess >= median / PAUSE and (period := _period(spacings, guess)):
            return Pace(lead, period, True)
    return Pace(lead, float(f"{median:.2g}"), False)


def _spacings(signals: Sequence[Signal]) -> Float[np.ndarray, "spacing"]:
    return np.concatenate([np.diff(times)[~np.isnan(np.diff(values))] for times, values in signals])


def _period(spacings: Float[np.ndarray, "spacing"], guess: float) -> float | None:
    """The period near the guess, if the spacings keep one."""
    rough = np.median(spacings[np.abs(spacings - guess) <= JITTER * guess])
    spacings = spacings[spacings <= PAUSE * rough]
    counts = (spacings / rough).round()
    fits = (counts > 0) & (np.abs(spacings / rough - counts) <= 2 * ROUNDING)
    if fits.mean() < FITTING:
        return None
    count = counts[fits].sum()
    exact = spacings[fits].sum() / count
    # The roundest figure that stays with the readings to the end of the log.
    rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next(step for step in rounded if abs(step - exact) * count <= ROUNDING * exact)


def first_tick(readings: Float[np.ndarray, "write"], period: float) -> float:
    """The tick of their clock that is nearest to the first, which may itself be off the clock."""
    turns = (readings - readings[0]) / period
    centre = np.angle(np.exp(1j * math.tau * turns).sum()) / math.tau
    return float(readings[0] + period * (centre + np.median((turns - centre + 0.5) % 1 - 0.5)))
