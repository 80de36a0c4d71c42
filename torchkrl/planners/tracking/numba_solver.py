"""Gauss-Newton predictive control of a model with memory, and its filter, compiled.

The unknowns are the actions' effects in a few blocks of time, each as a share of its range. Numba's
cache notices changes to this file alone, so all compiled code and its constants are here.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit

from torchkrl.numba_cache import cached

Array = np.ndarray
compiled = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# Unless it is inlined, freshly compiled code can round differently from its copy on disk.
inlined = partial(compiled, forceinline=True)

# The penalties on passing a limit of a reading and of an action, beside a unit one on errors.
SOFT, HARD = 1e3, 1e8
# The penalty, for each step, on an action that others cancel. It outranks errors, but not limits.
OPPOSED = 30.0
# A share of each planned change that the model may have missed. A limit is approached with that
# much to spare.
OVERSHOOT = 0.25
# Errors beyond this share of a spread, and moves beyond this share of a range, cost in proportion
# to their size and not to its square. That is quick on a new setpoint, and calm in noise.
SMALL_ERROR, SMALL_MOVE = 0.05, 0.05
NEWTON_STEPS, BISECTIONS = 25, 30
STEP_LENGTHS = (1.0, 0.3)


class Law(NamedTuple):
    """A `Narx`, whose Gaussians and trend are in its standardised regressors.

    Regressor i is entry `sources[i]` of the uncertain state, through `functions[i]`. After those
    come the taps, of input `inputs[j]` as it was `delays[j]` steps before.
    """

    mean: Array
    scale: Array
    centres: Array
    precisions: Array
    weights: Array
    trend: Array
    sources: Array
    functions: Array
    inputs: Array
    delays: Array
    poles: Array
    measured: int
    row: int  # Inputs in a row of the past.


class Goal(NamedTuple):
    """`ends` closes each block, and the last is the horizon. The other arrays are by reading."""

    ends: Array
    low: Array  # Of the effects.
    span: Array
    spread: Array
    weights: Array
    least: Array
    most: Array
    steps: Array  # A typical change.
    firmness: Array  # By step too.
    idle: Array  # Each action's share when it is off.
    trades: Array  # See `redundancy.trades`.
    iterations: int


STRAIGHT, COSINE, SINE = 0, 1, 2


@inlined
def _change(law: Law, x: Array, taps: Array, z: Array, change: Array, slopes: Array) -> None:
    """The law's change, and its derivatives by x and then by the taps."""
    own, size = len(law.sources), len(z)
    for i in range(size):
        value = x[law.sources[i]] if i < own else taps[i - own]
        if i < own and law.functions[i] != STRAIGHT:
            value = math.cos(value) if law.functions[i] == COSINE else math.sin(value)
        z[i] = (value - law.mean[i]) / law.scale[i]
    slopes[:, :] = 0
    terms = np.empty(law.centres.shape[1])
    for reading in range(len(change)):
        terms[:] = 0
        for i in range(size):
            rate, here, row = law.precisions[reading, i] / 256, z[i], law.centres[i]
            for j in range(len(terms)):
                terms[j] -= rate * (row[j] - here) ** 2
        local = 0.0
        for j in range(len(terms)):
            # exp(x) = exp(x / 128)^128. Unlike libm's, this is vectorised.
            y = terms[j] if terms[j] > -0.5 else -0.5
            y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720)))))
            for _ in range(7):
                y *= y
            terms[j] = y * law.weights[reading, j]
            local += terms[j]
        change[reading] = local + law.trend[reading, 0]
        for i in range(size):
            change[reading] += law.trend[reading, i + 1] * z[i]
            moment, row = -local * z[i], law.centres[i]
            for j in range(len(terms)):
                moment += terms[j] * row[j]
            slope = (law.trend[reading, i + 1] + law.precisions[reading, i] * moment) / law.scale[i]
            if i < own and law.functions[i] != STRAIGHT:
                angle = x[law.sources[i]]
                slope *= -math.sin(angle) if law.functions[i] == COSINE else math.cos(angle)
            slopes[reading, law.sources[i] if i < own else len(x) + i - own] += slope


@inlined
def _predict(law: Law, goal: Goal, state: Array, load: Array, plan: Array, path: Array) -> None:
    """Into `path`, for each step and reading: its derivatives by the plan, and then itself."""
    readings, actions, unknowns = len(load), len(goal.low), len(plan)
    size = law.measured + len(law.poles)
    x = np.zeros((size + len(law.inputs), unknowns + 1))  # The uncertain state, and the taps.
    x[:size, unknowns] = state[:size]
    values, z, change = np.empty(len(x)), np.empty(len(law.mean)), np.empty(readings)
    slopes, step = np.empty((readings, len(x))), np.empty((readings, unknowns + 1))
    blocks = np.searchsorted(goal.ends, np.arange(len(path)), side="right")
    for time in range(len(path)):
        for tap in range(len(law.inputs)):
            which, when = law.inputs[tap], time - law.delays[tap]
            x[size + tap, :] = 0
            if when >= 0 and which < actions:
                entry = blocks[when] * actions + which
                x[size + tap, entry] = goal.span[which]
                x[size + tap, unknowns] = goal.low[which] + goal.span[which] * plan[entry]
            else:  # A disturbance stays as it is now.
                x[size + tap, unknowns] = state[size - actions + which - min(when, 0) * law.row]
        for i in range(len(x)):
            values[i] = x[i, unknowns]
        _change(law, values[:size], values[size:], z, change, slopes)
        for reading in range(readings):
            step[reading, :] = 0
            for i in range(len(x)):
                for k in range(unknowns):
                    step[reading, k] += slopes[reading, i] * x[i, k]
            step[reading, unknowns] = change[reading] + load[reading]
        for k in range(unknowns + 1):
            for i in range(law.measured - 1, readings - 1, -1):
                x[i, k] = x[i - readings, k] if i >= 2 * readings else step[i - readings, k]
            for i in range(readings):
                x[i, k] += step[i, k]
                path[time, i, k] = x[i, k]
            for i in range(len(law.poles)):
                lagged = law.measured + i
                x[lagged, k] += (1 - law.poles[i]) * (x[size + i, k] - x[lagged, k])


@inlined
def _excess(value: float, low: float, high: float) -> float:
    return value - min(max(value, low), high)


@inlined
def _minimise(rows: Array, terms: Array) -> Array:
    """The d that minimises the sum of weight * (how far rows d + offset is outside [low, high])^2.

    `terms` has those four columns. Each of Newton's steps goes as far as lowers that sum.
    """
    count, size = rows.shape
    d, values = np.zeros(size), terms[:, 0].copy()
    fixed = terms[:, 1] == terms[:, 2]
    scaled = rows * np.sqrt(terms[:, 3] * fixed).reshape(count, 1)
    base = scaled.T @ scaled + 1e-9 * np.eye(size)
    for _ in range(NEWTON_STEPS):
        hessian, pulls = base.copy(), np.empty(count)
        for r in range(count):
            pulls[r] = terms[r, 3] * _excess(values[r], terms[r, 1], terms[r, 2])
            if pulls[r] and not fixed[r]:
                for i in range(size):
                    for j in range(size if rows[r, i] else 0):
                        hessian[i, j] += terms[r, 3] * rows[r, i] * rows[r, j]
        step = -(pulls @ rows)
        for i in range(size):  # Gauss-Jordan, which needs no pivoting on a definite matrix.
            for j in range(size):
                ratio = hessian[j, i] / hessian[i, i] * (i != j)
                step[j] -= ratio * step[i]
                for k in range(i, size):
                    hessian[j, k] -= ratio * hessian[i, k]
        for i in range(size):
            step[i] /= hessian[i, i]
        rates, short, long, same = rows @ step, 0.0, 1.0, True
        for r in range(count):
            after = _excess(values[r] + rates[r], terms[r, 1], terms[r, 2])
            same = same and (fixed[r] or np.sign(after) == np.sign(pulls[r]) or not terms[r, 3])
        for _ in range(0 if same else BISECTIONS):
            middle, slope = (short + long) / 2, 0.0
            for r in range(count):
                excess = _excess(values[r] + middle * rates[r], terms[r, 1], terms[r, 2])
                slope += terms[r, 3] * rates[r] * excess
            short, long = (middle, long) if slope < 0 else (short, middle)
        d, values = d + long * step, values + long * rates
        if same:
            break
    return d


@inlined
def _set(terms: Array, row: int, value: float, low: float, high: float, weight: float) -> int:
    terms[row, 0], terms[row, 1], terms[row, 2], terms[row, 3] = value, low, high, weight
    return row + 1


@inlined
def _uncancelled(goal: Goal, shares: Array, action: int) -> tuple[float, float]:
    """An action's bounds. If all others of a trade are further along it, it stops at idle."""
    low, high = -math.inf, math.inf
    for trade in goal.trades:
        for way in (-1.0, 1.0):
            if not trade[action]:
                continue
            own, last = max(way * (shares[action] - goal.idle[action]) / trade[action], 0.0), True
            for i in range(len(trade)):
                if trade[i] and i != action:
                    last = last and way * (shares[i] - goal.idle[i]) / trade[i] > own
            if last and way * trade[action] > 0:
                high = goal.idle[action]
            elif last:
                low = goal.idle[action]
    return low, high


@inlined
def _terms(
    goal: Goal, now: Array, wanted: Array, moves: Array, plan: Array, path: Array
) -> tuple[Array, Array]:
    """The plan's cost, for `_minimise`.

    `moves` has for each action the last one, the bounds of the next, its largest move, and the
    weight of a move.
    """
    actions, unknowns = len(goal.low), len(plan)
    rows = np.zeros((4 * unknowns + 2 * len(path) * len(now), unknowns))
    terms, r = np.empty((len(rows), 4)), 0
    for entry in range(unknowns):
        block, own = entry // actions, moves[entry % actions]
        rows[r, entry] = 1
        r = _set(terms, r, plan[entry], 0 if block else own[1], 1 if block else own[2], HARD)
        if len(goal.trades):
            shares = plan[block * actions : (block + 1) * actions]
            low, high = _uncancelled(goal, shares, entry % actions)
            length = goal.ends[block] - (goal.ends[block - 1] if block else 0)
            rows[r, entry] = 1
            r = _set(terms, r, plan[entry], low, high, OPPOSED * length)
        # A block's jump stands for a ramp from the middle of the one before.
        steps = 1.0
        if block:
            last = min(goal.ends[block], 2 * goal.ends[block - 1])
            steps = (last - (goal.ends[block - 2] if block > 1 else 0)) / 2
        move = plan[entry] - (plan[entry - actions] if block else own[0])
        price = own[4] / steps / math.hypot(1, move / steps / SMALL_MOVE)
        for limit, weight in ((0.0, price), (own[3] * steps, HARD * (block > 0))):
            rows[r, entry] = 1
            if block:
                rows[r, entry - actions] = -1
            r = _set(terms, r, move, -limit, limit, weight)
    for i in range(len(now)):
        least = max(goal.least[i], (goal.least[i] + OVERSHOOT * now[i]) / (1 + OVERSHOOT))
        most = min(goal.most[i], (goal.most[i] + OVERSHOOT * now[i]) / (1 + OVERSHOOT))
        limited = SOFT * (math.isfinite(least) or math.isfinite(most))
        for low, high, weight in ((wanted[i], wanted[i], goal.weights[i]), (least, most, limited)):
            for time in range(len(path) if weight else 0):
                for k in range(unknowns):
                    rows[r, k] = path[time, i, k]
                value = path[time, i, unknowns]
                large = (value - low) / goal.spread[i] / SMALL_ERROR if low == high else 0.0
                price = weight / goal.spread[i] ** 2 / math.hypot(1, large)
                price *= 1.0 if low == high else goal.firmness[time, i]
                r = _set(terms, r, value, low, high, price)
    return rows[:r], terms[:r]


@inlined
def _cost(values: Array, terms: Array) -> float:
    """Of these values, under the bounds and weights of `terms`."""
    total = 0.0
    for r in range(len(terms)):
        total += terms[r, 3] * _excess(values[r], terms[r, 1], terms[r, 2]) ** 2
    return total if math.isfinite(total) else math.inf


@inlined
def _rest(
    law: Law, goal: Goal, state: Array, load: Array, wanted: Array, weights: Array, rest: Array
) -> float:
    """Move `rest`, readings and then shares, towards the best equilibrium. Returns its drift."""
    readings, actions, size = len(load), len(goal.low), law.measured + len(law.poles)
    values, z, change = (
        np.zeros(size + len(law.inputs)),
        np.empty(len(law.mean)),
        np.empty(readings),
    )
    slopes, drift = np.empty((readings, len(values))), 0.0
    which = np.concatenate((np.arange(len(law.poles)), law.inputs))
    for _ in range(goal.iterations):
        values[:readings] = rest[:readings]
        for j, i in enumerate(which):
            held = goal.low[i] + goal.span[i] * rest[readings + i] if i < actions else 0.0
            values[law.measured + j] = held if i < actions else state[size - actions + i]
        _change(law, values[:size], values[size:], z, change, slopes)
        rows = np.zeros((3 * readings + 2 * actions, len(rest)))
        terms, r = np.empty((len(rows), 4)), 0
        for i in range(readings):
            rows[r, :readings] = slopes[i, :readings]
            for j, k in enumerate(which):
                if k < actions:
                    rows[r, readings + k] += slopes[i, law.measured + j] * goal.span[k]
            r = _set(terms, r, change[i] + load[i], 0.0, 0.0, 100 * SOFT / goal.steps[i] ** 2)
        for i in range(readings):
            rows[r, i] = rows[r + 1, i] = 1
            aim = wanted[i] if weights[i] else rest[i]
            r = _set(terms, r, rest[i], aim, aim, max(weights[i], 1e-6) / goal.spread[i] ** 2)
            r = _set(terms, r, rest[i], goal.least[i], goal.most[i], SOFT / goal.spread[i] ** 2)
        for i in range(readings, len(rest)):
            rows[r, i] = rows[r + 1, i] = 1
            r = _set(terms, r, 0.0, 0.0, 0.0, 1e-6)
            r = _set(terms, r, rest[i], 0.0, 1.0, HARD)
        step = _minimise(rows, terms)
        rest += step
        drift = np.abs((terms[:readings, 0] + rows[:readings] @ step) / goal.steps).max()
    return drift


@inlined
def _wrap(law: Law, readings: Array) -> None:
    for i in range(len(law.sources)):
        if law.functions[i] == COSINE:
            readings[law.sources[i]] -= math.tau * np.rint(readings[law.sources[i]] / math.tau)


def estimate(
    law: Law, noise: Array, drifts: Array, beliefs: Array, effects: Array, seen: Array
) -> Array:
    """`KalmanFilter`'s `predict` and `correct`, in place on flattened beliefs with a load.

    The rows of `noise` are the readings' process noise, their sensor noise, their two bounds, and
    how far past those they must be to disprove them. Returns the innovations.
    """
    readings, size = noise.shape[1], law.measured + len(law.poles)
    both, measured = size + readings, seen.shape[1] - readings
    first = beliefs.shape[1] - both * both
    z, change, taps = np.empty(len(law.mean)), np.empty(readings), np.empty(len(law.inputs))
    slopes, errors = np.empty((readings, size + len(taps))), np.zeros(readings)
    innovations = np.empty((len(beliefs), readings))
    for point in range(len(beliefs)):
        x, load = beliefs[point, : first - readings], beliefs[point, first - readings : first]
        history = np.concatenate((effects[point], x[size:]))
        for tap in range(len(taps)):
            taps[tap] = history[law.delays[tap] * law.row + law.inputs[tap]]
        _change(law, x[:size], taps, z, change, slopes)
        moves, added = np.eye(both), np.zeros((both, both))
        for i in range(law.measured - 1, -1, -1):
            own = i % readings
            moves[i, i] = i < readings
            if i >= 2 * readings:
                x[i], moves[i, i - readings] = x[i - readings], 1.0
                continue
            step, low, high = (
                change[own] + load[own],
                noise[2, own] - x[own],
                noise[3, own] - x[own],
            )
            if low <= noise[4, own] and high >= -noise[4, own]:
                step = min(max(step, low), high)
            x[i], moves[i, size + own] = step + x[i] * (i < readings), 1.0
            for j in range(size):
                moves[i, j] += slopes[own, j]
            for j in range(own, min(law.measured, 2 * readings), readings):
                added[i, j] = noise[0, own]
        for i in range(len(law.poles)):
            lagged = law.measured + i
            x[lagged] += (1 - law.poles[i]) * (taps[i] - x[lagged])
            moves[lagged, lagged] = law.poles[i]
        for i in range(size + measured, len(x)):
            x[i] = history[i - size - measured]
        for i in range(readings):
            added[size + i, size + i] = drifts[point % len(drifts), i]
        stored = beliefs[point, first:]
        covariance = moves @ stored.copy().reshape(both, both) @ moves.T + added
        for k in range(readings):
            innovations[point, k] = seen[point, k] - x[k]
        _wrap(law, innovations[point])
        for k in range(readings):  # The sensors' errors are independent.
            errors[k] = seen[point, k] - x[k]
            _wrap(law, errors)
            column = covariance[k].copy()
            for i in range(both):
                gain = column[i] / (column[k] + noise[1, k])
                beliefs[point, i if i < size else len(x) + i - size] += gain * errors[k]
                for j in range(i + 1):
                    covariance[i, j] = covariance[j, i] = covariance[i, j] - gain * column[j]
        _wrap(law, x)
        for i in range(measured):
            x[size + i] = seen[point, readings + i]
        for i in range(both * both):
            stored[i] = covariance[i // both, i % both]
    return innovations


def equilibria(
    law: Law, goal: Goal, states: Array, loads: Array, wanted: Array, weights: Array, rests: Array
) -> Array:
    """Improves `rests` in place, and returns how fast each still drifts, in typical steps."""
    drifts = np.empty(len(states))
    for i in range(len(states)):
        drifts[i] = _rest(law, goal, states[i], loads[i], wanted[i], weights, rests[i])
    return drifts


def optimise(
    law: Law, goal: Goal, states: Array, loads: Array, wanted: Array, moves: Array, plans: Array
) -> Array:
    """Improves `plans` in place, and returns the readings that each predicts."""
    readings, actions, unknowns = loads.shape[1], len(goal.low), plans.shape[1]
    paths = np.empty((len(states), goal.ends[-1], readings))
    path = np.empty((goal.ends[-1], readings, unknowns + 1))
    for i in range(len(states)):
        plan, now = plans[i], states[i, :readings]
        plan[:actions] = np.minimum(np.maximum(plan[:actions], moves[i, :, 1]), moves[i, :, 2])
        _predict(law, goal, states[i], loads[i], plan, path)
        rows, terms = _terms(goal, now, wanted[i], moves[i], plan, path)
        paths[i] = path[:, :, unknowns]
        for _ in range(goal.iterations):
            step, cost = _minimise(rows, terms), _cost(terms[:, 0], terms)
            for length in STEP_LENGTHS:
                tried = np.minimum(np.maximum(plan + length * step, 0.0), 1.0)
                _predict(law, goal, states[i], loads[i], tried, path)
                new_rows, new_terms = _terms(goal, now, wanted[i], moves[i], tried, path)
                if _cost(new_terms[:, 0], terms) <= cost * (1 + 1e-9) < math.inf:
                    plan[:], rows, terms, paths[i] = (
                        tried,
                        new_rows,
                        new_terms,
                        path[:, :, unknowns],
                    )
                    break
    return paths


optimise, equilibria = (
    cached(compiled, optimise, "the tracking solver"),
    cached(compiled, equilibria),
)
estimate = cached(compiled, estimate)
