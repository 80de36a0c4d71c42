"""The rival on a loop: the best PID of a search on the true plant, within bounds on its margins.

Gains are [kp, ki, kd, filter] for each loop, in steps. The derivative acts on the reading through
a lag of `filter` steps, and the integral stops while the action is at a limit.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.optimize import differential_evolution

from benchmarks.beds.processes import PAST, Array, Loop, Plant, Signals, advance, draw_loop, sense

# The bounds on the sensitivity's peak, and on the mean move in percent of the range.
MOST_PEAK, MOST_MOVE = 2.0, 2.0
# Where no PID has the peak that is asked for, the bound is this many times the least that one has.
ALLOWANCE = 1.2
# The peak of the PI that a plant has been running under.
CALM_PEAK = 1.4
RANGES = np.log([[1e-3, 100], [1e-4, 10], [1e-2, 2000], [0.05, 50]])
# In radians a step: evenly in the logarithm, and then fine enough for a long dead time.
FREQUENCIES = np.r_[
    np.geomspace(1e-5, 1e-3, 25, False),
    np.geomspace(1e-3, 0.01, 70, False),
    np.geomspace(0.01, 1, 320, False),
    np.linspace(1, np.pi, 160),
]
# A valve's effect stays within this of its rest in a trial, and the peak must hold at both ends.
REACH = 25.0


class Rival(NamedTuple):
    gains: Array  # [loop, 4]
    peak: float
    bound: float
    move: float


@njit(cache=True)
def simulate(plant: Plant, rest: float, gains: Array, signals: Signals, dither: Array) -> Array:
    """The true outputs, the readings and the actions, as [3, step, loop]."""
    steps, size = signals.noise.shape
    history, rows = np.zeros((PAST + steps + 1, size + 1, size)), np.empty((3, steps, size))
    valves, integral, filtered = np.full(size, rest), np.full(size, rest), np.zeros(size)
    for time in range(steps):
        for i in range(size):
            rows[0, time, i], seen = sense(plant, time, i, signals.noise[time, i], history)
            rate, error = (
                (seen - filtered[i]) / (1 + gains[i, 3]),
                signals.setpoints[time, i] - seen,
            )
            filtered[i], more = filtered[i] + rate, gains[i, 1] * error
            asked = gains[i, 0] * error + integral[i] + more - gains[i, 2] * rate + dither[time, i]
            rows[1, time, i], rows[2, time, i] = seen, min(max(asked, 0.0), 100.0)
            if (asked - rows[2, time, i]) * more <= 0:
                integral[i] += more
        advance(plant, time, rows[2, time], signals.loads[time], valves, history)
    return rows


def error_and_move(true: Array, actions: Array, signals: Signals) -> tuple[float, float]:
    """The mean absolute error, and the mean move of the busiest action."""
    return abs(true - signals.setpoints).mean(), abs(np.diff(actions, axis=0)).mean(0).max()


def frequency_response(plant: Plant) -> tuple[Array, Array]:
    """[frequency, output, input], and the denominators' product with that of the integrals."""
    back = np.exp(-1j * FREQUENCIES)
    powers = back[:, None] ** np.arange(plant.b.shape[2])
    b, a = (np.einsum("fk,ijk->fij", powers, part) for part in (plant.b, plant.a))
    response = b / a * back[:, None, None] ** plant.delays
    return np.ascontiguousarray(response), a.prod((1, 2)) * (1 - back) ** len(plant.b)


@njit(cache=True, inline="always")
def _determinant(m: Array) -> complex:
    return (
        m[0, 0] * (m[1, 1] * m[2, 2] - m[1, 2] * m[2, 1])
        - m[0, 1] * (m[1, 0] * m[2, 2] - m[1, 2] * m[2, 0])
        + m[0, 2] * (m[1, 0] * m[2, 1] - m[1, 1] * m[2, 0])
    )


@njit(cache=True, inline="always")
def _squared_norm_of_inverse(m: Array, determinant: complex) -> float:
    """By Cardano's formula. The cubic's coefficients are sums of squared minors."""
    entries = minors = 0.0
    for i in range(3):
        for j in range(3):
            a, b, c, d = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
            minor = m[a, c] * m[b, d] - m[a, d] * m[b, c]
            entries += m[i, j].real ** 2 + m[i, j].imag ** 2
            minors += minor.real**2 + minor.imag**2
    last = 1 / (determinant.real**2 + determinant.imag**2)
    mean, pairs = minors * last / 3, entries * last
    spread = np.sqrt(max(mean**2 - pairs / 3, 1e-30))
    cosine = (mean**3 - mean * pairs / 2 + last / 2) / spread**3
    return mean + 2 * spread * np.cos(np.arccos(min(max(cosine, -1.0), 1.0)) / 3)


@njit(cache=True, error_model="numpy")
def sensitivity_peak(response: Array, denominator: Array, gains: Array, backs: Array) -> float:
    """The largest singular value of 1 / (1 + L), or infinity if the loop is unstable.

    It is stable if its characteristic polynomial in 1 / z does not wind round zero.
    """
    size, difference = len(gains), np.eye(3).astype(np.complex128)
    peak, crossings, before = 1.0, 0, 1.0 + 0j
    for f, back in enumerate(backs):
        for j in range(size):
            kp, ki, kd, lag = gains[j, 0], gains[j, 1], gains[j, 2], gains[j, 3]
            control = kp + ki / (1 - back) + kd * (1 - back) / (1 + lag - lag * back)
            for i in range(size):
                difference[i, j] = (i == j) + response[f, i, j] * control
        if size == 1:
            determinant = difference[0, 0]
            peak = max(peak, 1 / (determinant.real**2 + determinant.imag**2))
        else:
            determinant = _determinant(difference)
            peak = max(peak, _squared_norm_of_inverse(difference, determinant))
        now = determinant * denominator[f]
        if (f == 0 or f == len(backs) - 1) and now.real <= 0:
            return np.inf
        if (now.imag > 0) != (before.imag > 0):
            share = before.imag / (before.imag - now.imag)
            if before.real + share * (now.real - before.real) < 0:
                crossings += 1 if now.imag > 0 else -1
        before = now
    return np.inf if crossings else np.sqrt(peak)


def best_pid(loop: Loop, most_peak: float = MOST_PEAK, derivative: bool = True) -> Rival:
    """By differential evolution, on the loop's trial with other noise than it is judged with."""
    plant, signals, backs = loop.plant, loop.trial("tuning"), np.exp(-1j * FREQUENCIES)
    response, denominator = frequency_response(plant)
    slopes = {round(plant.slope(effect), 9) for effect in (-REACH, REACH)}
    responses, rest, calm = [slope * response for slope in slopes], loop.rest[0], 0 * signals.noise
    free = 4 if derivative else 2

    def gains_of(logs: Array) -> Array:
        gains = np.zeros((loop.size, 4))
        gains[:, :free] = np.exp(logs).reshape(loop.size, free)
        return gains

    def measured(logs: Array) -> tuple[float, float, float]:
        gains = gains_of(logs)
        true, _, actions = simulate(plant, rest, gains, signals, calm)
        peak = max(sensitivity_peak(each, denominator, gains, backs) for each in responses)
        return peak, *error_and_move(true, actions, signals)

    def search(bound: float) -> Array:
        """Stable loops rank first, then calm ones, then those within the bound, by their error."""

        def rank(logs: Array) -> float:
            peak, error, move = measured(logs)
            if peak == np.inf:
                return 60 + np.log(error)
            if move > MOST_MOVE:
                return 40 + np.log(move)
            return 20 + np.log(peak) if peak > bound else np.log(error)

        ranges = np.tile(RANGES[:free], (loop.size, 1))
        settings = {"strategy": "randtobest1bin", "recombination": 0.9, "tol": 0, "atol": 1e-3}
        found = differential_evolution(
            rank,
            ranges,
            maxiter=250,
            popsize=60 // len(ranges) + 4,
            polish=False,
            seed=0,
            **settings,
        )
        return found.x

    logs, bound = search(most_peak), most_peak
    if (least := measured(logs)[0]) > bound:  # Then the search has made the peak least.
        logs = search(bound := ALLOWANCE * least)
    peak, _, move = measured(logs)
    return Rival(gains_of(logs), peak, bound, move)


def rival_gains(family: str, seed: int) -> Array:
    return best_pid(draw_loop(family, seed)).gains


def calm_gains(family: str, seed: int) -> Array:
    return best_pid(draw_loop(family, seed), CALM_PEAK, derivative=False).gains
