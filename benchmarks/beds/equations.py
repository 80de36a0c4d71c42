"""The machines' true equations and rewards, and iterative LQR on them, compiled.

A state is the positions and then the speeds, and an action runs from -1 to 1. Numba's cache notices
changes to this file alone, so all compiled code is here. None of it is shared with torchkrl.
"""

from math import cos, exp, log1p, sin, sqrt, tanh
from typing import NamedTuple

import numpy as np
from numba import njit

Array = np.ndarray

PENDULUM, SLIDER, CART_POLE, CRANE, ROTARY, BALL_AND_BEAM, ARM, PUCK, DRONE, CHAIN = range(10)
# A reward of the squared distance s from the goal: exp(-s / 2), 1 / (1 + s), -sqrt(0.01 + s), 1
# within the goal and else 0, -s, and -log(1 + s). The last is easy to descend from afar.
BELL, CAUCHY, DISTANCE, SPARSE, QUADRATIC, LOGARITHM = range(6)
SUBSTEPS, GRAVITY = 4, 9.81
# An end stop gives back this share of the speed.
BOUNCE = 0.2


class Mechanism(NamedTuple):
    """`constants` are as `_accelerations` names them, and positions stop at plus or minus `stops`.

    The goal is at `goal`, with a unit distance of `widths`. Positions that are `turning` wrap.
    """

    kind: int
    constants: Array
    seconds: float
    stops: Array
    turning: Array
    goal: Array
    widths: Array
    shape: int
    effort: float


@njit(cache=True, inline="always")
def _accelerations(kind: int, c: Array, q: Array, v: Array, u: Array, out: Array) -> None:
    if kind == PENDULUM:  # Upright at 0, as are the poles below.
        stiffness, torque, damping = c[0], c[1], c[2]
        out[0] = stiffness * (sin(q[0]) + torque * u[0]) - damping * v[0]
    elif kind == SLIDER:
        force, damping, friction, ripple = c[0], c[1], c[2], c[3]
        out[0] = (
            force * (u[0] - friction * tanh(3 * v[0]) - ripple * sin(2 * q[0])) - damping * v[0]
        )
    elif kind in (CART_POLE, CRANE):  # A crane's load is a pole that hangs at pi.
        force, length, load, damping = c[0], c[1], c[2], c[3]
        s, k = sin(q[1]), cos(q[1])
        push = force * u[0] - damping * v[0] + load * s * (length * v[1] ** 2 - GRAVITY * k)
        out[0] = push / (1 + load * s * s)
        out[1] = (GRAVITY * s - out[0] * k) / length - 0.05 * v[1]
    elif kind == ROTARY:
        drive, stiffness, coupling, damping = c[0], c[1], c[2], c[3]
        s, k = sin(q[1]), cos(q[1])
        out[0] = drive * u[0] - damping * v[0]
        out[1] = stiffness * s + v[0] ** 2 * s * k - coupling * out[0] * k - 0.05 * v[1]
    elif kind == BALL_AND_BEAM:
        torque, damping, weight = c[0], c[1], c[2]
        out[0] = 5 / 7 * (q[0] * v[1] ** 2 - GRAVITY * sin(q[1])) - 0.05 * v[0]
        out[1] = torque * (u[0] - weight * q[0] * cos(q[1])) - damping * v[1]
    elif kind == ARM:  # Two links in a level plane.
        torque, outer, damping = c[0], c[1], c[2]
        bent, swing = 0.8 * outer * cos(q[1]), 0.8 * outer * sin(q[1])
        whole, shared = 1 + outer + 2 * bent, outer + bent
        first = torque * u[0] - damping * v[0] + swing * v[1] * (2 * v[0] + v[1])
        second = outer * (torque * u[1] - damping * v[1]) - swing * v[0] ** 2
        determinant = whole * outer - shared**2
        out[0] = (outer * first - shared * second) / determinant
        out[1] = (whole * second - shared * first) / determinant
    elif kind == PUCK:  # Its two drives are turned against the readings' axes.
        force, damping, turn = c[0], c[1], c[2]
        out[0] = force * (cos(turn) * u[0] - sin(turn) * u[1]) - damping * v[0]
        out[1] = force * (sin(turn) * u[0] + cos(turn) * u[1]) - damping * v[1]
    elif kind == DRONE:
        lift, roll, drag, roll_drag = c[0], c[1], c[2], c[3]
        thrust = GRAVITY * lift * (2 + u[0] + u[1]) / 4
        out[0] = -thrust * sin(q[2]) - drag * v[0]
        out[1] = thrust * cos(q[2]) - GRAVITY - drag * v[1]
        out[2] = roll * (u[1] - u[0]) - roll_drag * v[2]
    else:  # Masses on stiffening springs, of which the first is pushed.
        force, stiffness, stiffening, damping = c[0], c[1], c[2], c[3]
        for i in range(len(q)):
            stretch = q[i] - (q[i - 1] if i else 0.0)
            pull = stiffness * stretch * (1 + stiffening * stretch**2)
            out[i] = -pull - damping * v[i] + (0.0 if i else stiffness * force * u[0])
            if i:
                out[i - 1] += pull


@njit(cache=True)
def move(machine: Mechanism, state: Array, action: Array, after: Array) -> None:
    """By the semi-implicit Euler method, into `after`."""
    size, step = len(state) // 2, machine.seconds / SUBSTEPS
    after[:] = state
    q, v, rates = after[:size], after[size:], np.empty(size)
    for _ in range(SUBSTEPS):
        _accelerations(machine.kind, machine.constants, q, v, action, rates)
        for i in range(size):
            v[i] = min(max(v[i] + step * rates[i], -100.0), 100.0)
            q[i] += step * v[i]
            if abs(q[i]) > machine.stops[i]:
                q[i], v[i] = np.sign(q[i]) * machine.stops[i], -BOUNCE * v[i]


@njit(cache=True, inline="always")
def _offset(machine: Mechanism, state: Array, i: int) -> tuple[float, float]:
    """From the goal in widths, and its derivative. An angle's is the chord."""
    offset, width = state[i] - machine.goal[i], machine.widths[i]
    if machine.turning[i]:
        return 2 * sin(offset / 2) / width, cos(offset / 2) / width
    return offset / width, 1 / width


@njit(cache=True)
def _shaped(machine: Mechanism, shape: int, sharpness: float, state: Array) -> tuple[float, float]:
    """The reward, and how fast it falls with s. A sparse one is smooth at a finite sharpness."""
    s = 0.0
    for i in range(len(state)):
        s += _offset(machine, state, i)[0] ** 2
    if shape == BELL:
        return exp(-s / 2), exp(-s / 2) / 2
    if shape == CAUCHY:
        return 1 / (1 + s), 1 / (1 + s) ** 2
    if shape == DISTANCE:
        return -sqrt(0.01 + s), 0.5 / sqrt(0.01 + s)
    if shape == QUADRATIC:
        return -s, 1.0
    if shape == LOGARITHM:
        return -log1p(s), 1 / (1 + s)
    if sharpness == np.inf:
        return 1.0 * (s < 1), 0.0
    return 1 / (1 + s**sharpness), sharpness * s ** (sharpness - 1) / (1 + s**sharpness) ** 2


@njit(cache=True)
def reward(machine: Mechanism, action: Array, after: Array) -> float:
    return _shaped(machine, machine.shape, np.inf, after)[0] - machine.effort * (action**2).sum()


@njit(cache=True)
def total_reward(machine: Mechanism, start: Array, actions: Array) -> float:
    state, total = start.copy(), 0.0
    for action in actions:
        move(machine, state, action, state)
        total += reward(machine, action, state)
    return total


@njit(cache=True)
def _follow(
    machine: Mechanism,
    shape: int,
    sharpness: float,
    states: Array,
    actions: Array,
    law: Array,
    length: float,
) -> tuple[float, Array, Array]:
    """The return and the path under a law of feedback gains and, last, a step of this length."""
    total, size, path, taken = 0.0, states.shape[1], states.copy(), actions.copy()
    for t in range(len(actions)):
        for j in range(actions.shape[1]):
            value = actions[t, j] + length * law[t, j, size]
            for i in range(size):
                value += law[t, j, i] * (path[t, i] - states[t, i])
            taken[t, j] = min(max(value, -1.0), 1.0)
            total -= machine.effort * taken[t, j] ** 2
        move(machine, path[t], taken[t], path[t + 1])
        total += _shaped(machine, shape, sharpness, path[t + 1])[0]
    return total, path, taken


@njit(cache=True)
def _jacobians(machine: Mechanism, states: Array, actions: Array) -> Array:
    size, both = states.shape[1], states.shape[1] + actions.shape[1]
    slopes, point, after = np.empty((len(actions), size, both)), np.empty(both), np.empty(size)
    for t in range(len(actions)):
        for k in range(both):
            point[:size], point[size:] = states[t], actions[t]
            point[k] += 1e-7
            move(machine, point[:size], point[size:], after)
            for i in range(size):  # A nudge onto an end stop is a jump, and no slope.
                slopes[t, i, k] = min(max((after[i] - states[t + 1, i]) / 1e-7, -100.0), 100.0)
    return slopes


@njit(cache=True)
def _correction(
    machine: Mechanism,
    shape: int,
    sharpness: float,
    states: Array,
    actions: Array,
    slopes: Array,
    damping: float,
) -> Array:
    """The backward pass of control-limited iLQR (Tassa et al., 2014), for one or two actions."""
    steps, size, count = len(actions), states.shape[1], actions.shape[1]
    law, pull, curvature = (
        np.zeros((steps, count, size + 1)),
        np.zeros(size),
        np.zeros((size, size)),
    )
    for t in range(steps - 1, -1, -1):
        weight = 2 * _shaped(machine, shape, sharpness, states[t + 1])[1]
        for i in range(size):
            offset, slope = _offset(machine, states[t + 1], i)
            pull[i] += weight * offset * slope
            curvature[i, i] += weight * slope**2
        first, second = pull @ slopes[t], slopes[t].T @ (curvature @ slopes[t])
        for j in range(size, size + count):
            first[j] += 2 * machine.effort * actions[t, j - size]
            second[j, j] += 2 * machine.effort + damping
        own = law[t]
        for _ in range(1 if count == 1 else 12):  # Projected Gauss-Seidel.
            for j in range(count):
                row, other = second[size + j], 1 - j
                cross = row[size + other] if count == 2 else 0.0
                free = -(first[size + j] + cross * own[other % count, size]) / row[size + j]
                own[j, size] = min(max(free, -1 - actions[t, j]), 1 - actions[t, j])
                for i in range(size):
                    gain = -(row[i] + cross * own[other % count, i]) / row[size + j]
                    own[j, i] = gain * (own[j, size] == free)
        closed = np.vstack((np.eye(size), own[:, :size]))
        for j in range(count):
            first += second[size + j] * own[j, size]
        pull, curvature = first @ closed, closed.T @ (second @ closed)
        curvature = (curvature + curvature.T) / 2
    return law


@njit(cache=True)
def improve(
    machine: Mechanism, shape: int, sharpness: float, start: Array, actions: Array, rounds: int
) -> Array:
    """The actions of a whole episode, after so many rounds of iLQR on a reward of this shape."""
    states, damping = np.zeros((len(actions) + 1, len(start))), 1.0
    states[0] = start
    none = np.zeros((len(actions), actions.shape[1], len(start) + 1))
    best, states, actions = _follow(machine, shape, sharpness, states, actions, none, 0.0)
    slopes = _jacobians(machine, states, actions)
    for _ in range(rounds):
        law, before = _correction(machine, shape, sharpness, states, actions, slopes, damping), best
        for length in (1.0, 0.4, 0.1, 0.02):
            value, path, taken = _follow(machine, shape, sharpness, states, actions, law, length)
            if value > best:
                best, states, actions = value, path, taken
                slopes = _jacobians(machine, states, actions)
                break
        damping = max(damping / 3, 1e-6) if best > before else damping * 10
        if damping > 1e5 or (0 < best - before < 1e-5 and damping < 1e-2):
            break
    return actions
