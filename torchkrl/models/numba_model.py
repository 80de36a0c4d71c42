"""A model's law and the shift of its lags, compiled. Its twin is export/firmware/model.c.

Here and in the files that build on it, `m` is a `Law` and `s` a `Scratch`.
"""

import math

import numpy as np

from torchkrl.models.tables import COSINE, STRAIGHT, Array, Law, Scratch
from torchkrl.numba_callback import call_back
from torchkrl.numba_math import add_scaled, clamp, exp, leaf, product, wrapped


@leaf
def action_range(m: Law, i: int) -> float:
    return m.action_high[i] - m.action_low[i]


@leaf
def through_curve(m: Law, i: int, value: float, back: bool) -> tuple[float, float]:
    """From an action to its effect or `back`, and the curve's slope there."""
    knots, low, k = m.curve.shape[1], m.action_low[i], 0
    width, value = action_range(m, i) / (knots - 1), value if back else value - low
    while k < knots - 2 and value > (m.curve[i, k + 1] if back else width * (k + 1)):
        k += 1
    start, level = width * k, m.curve[i, k]
    slope = (m.curve[i, k + 1] - level) / width
    if back:
        return low + (start + (value - level) / slope), slope
    return level + (value - start) * slope, slope


@leaf
def effects_of(m: Law, action: Array, effect: Array) -> None:
    for i in range(m.effects):
        effect[i] = through_curve(m, i, action[i], False)[0]


@leaf
def felt(s: Scratch, i: int, effect: float) -> float:
    """An effect under the corrected gain."""
    return effect + s.surplus[i] * (effect - s.pivot[i])


@leaf
def history(m: Law, x: Array, effect: Array, i: int) -> float:
    """Entry i of the inputs now and before."""
    return effect[i] if i < m.effects else x[m.uncertain + i - m.effects]


@leaf
def law(m: Law, scenario: int, s: Scratch) -> None:
    """The readings' change at `s.values`, and its derivatives by them."""
    if m.own_law:
        call_back(m.own_law)
        return
    z, terms = s.z, s.terms
    for i in range(len(z)):
        value = s.values[m.z_source[i]]
        if m.z_function[i] != STRAIGHT:
            value = math.cos(value) if m.z_function[i] == COSINE else math.sin(value)
        z[i] = (value - m.z_shift[i]) * m.z_factor[i]
    for k in range(m.readings):
        for j in range(len(terms)):
            terms[j] = 0
        for i in range(len(z)):
            rate, here, centres = m.law_precisions[k, i] / 2, z[i], m.law_centres[i]
            for j in range(len(terms)):
                terms[j] -= rate * (centres[j] - here) ** 2
        weights = m.law_weights[scenario, k]
        for j in range(len(terms)):
            terms[j] = exp(clamp(terms[j], -100.0, 0.0)) * weights[j]
        local = 0.0
        for j in range(len(terms)):
            local += terms[j]
        s.change[k] = local + m.trend[scenario, k, 0]
        for i in range(len(s.values)):
            s.slopes[k, i] = 0
        for i in range(len(z)):
            slope = m.trend[scenario, k, 1 + i]
            s.change[k] += slope * z[i]
            moment = product(terms, 0, m.law_centres[i], 0, len(terms)) - local * z[i]
            slope += m.law_precisions[k, i] * moment
            if m.z_function[i] != STRAIGHT:
                angle = s.values[m.z_source[i]]
                slope *= -math.sin(angle) if m.z_function[i] == COSINE else math.cos(angle)
            s.slopes[k, m.z_source[i]] += slope * m.z_factor[i]


@leaf
def read_taps(m: Law, x: Array, back: int, corrected: bool, s: Scratch) -> None:
    """As they were so many steps `back`, with or without the corrections to the model."""
    for tap in range(len(m.tap_input)):
        which = m.tap_input[tap]
        own = corrected and which < m.effects
        row = m.tap_delay[tap] + back + (s.late[0] if own else 0)
        value = history(m, x, s.effect, row * m.inputs + which)
        s.values[m.uncertain + tap] = felt(s, which, value) if own else value


@leaf
def law_at(m: Law, x: Array, s: Scratch) -> None:
    """In the state x, under `s.effect`."""
    for i in range(m.uncertain):
        s.values[i] = x[i]
    read_taps(m, x, 0, True, s)
    law(m, 0, s)


@leaf
def law_at_rest(m: Law, scenario: int, readings: Array, disturbances: Array, s: Scratch) -> None:
    """At these readings and disturbances, after `s.effect` has long been in force."""
    for i in range(m.measured):
        s.values[i] = readings[i] if i < m.readings else 0.0
    for i in range(m.measured, len(s.values)):
        which = i - m.measured if i < m.uncertain else m.tap_input[i - m.uncertain]
        if which < m.effects:
            s.values[i] = felt(s, which, s.effect[which])
        else:
            s.values[i] = disturbances[which - m.effects]
    law(m, scenario, s)


@leaf
def shift(m: Law, x: Array, stride: int, count: int, change: Array) -> None:
    """One step of the uncertain state, but for what the inputs add to the hidden lags.

    `x` and `change` have rows of `stride` entries, and the first `count` columns move.
    """
    for i in range(m.measured - 1, m.readings - 1, -1):
        source, row = (x, i - m.readings) if i >= 2 * m.readings else (change, i - m.readings)
        for j in range(count):
            x[np.uint64(i * stride + j)] = source[np.uint64(row * stride + j)]
    for i in range(m.readings):
        add_scaled(x, i * stride, change, i * stride, 1.0, count)
    for i in range(len(m.poles)):
        for j in range(count):
            x[np.uint64((m.measured + i) * stride + j)] *= m.poles[i]


@leaf
def step_uncertain(m: Law, x: Array, change: Array, s: Scratch) -> None:
    """One step of the uncertain state, under the taps in `s.values`."""
    shift(m, x, 1, 1, change)
    for i in range(len(m.poles)):
        x[m.measured + i] += (1 - m.poles[i]) * s.values[m.uncertain + i]


@leaf
def step_directions(m: Law, x: Array, stride: int, count: int, s: Scratch) -> None:
    """One step of small deviations of the state, to whose changes `s.forcing` is added."""
    for k in range(m.readings):
        for i in range(m.uncertain):
            add_scaled(s.forcing, k * stride, x, i * stride, s.slopes[k, i], count)
    shift(m, x, stride, count, s.forcing)


@leaf
def apart(m: Law, k: int, one: float, other: float) -> float:
    """The difference of two values of reading k. An angle's is the short way round."""
    return wrapped(one - other) if m.is_angle[k] else one - other


@leaf
def keep_angles(m: Law, x: Array) -> None:
    for i in range(m.readings):
        if m.is_angle[i]:
            x[i] = wrapped(x[i])


@leaf
def put_at_rest(m: Law, x: Array, seen: Array, effect: Array) -> None:
    """The state after these readings, disturbances and effects have long been the same."""
    disturbances = m.inputs - m.effects
    for i in range(m.measured):
        x[i] = seen[i] if i < m.readings else 0.0
    for i in range(disturbances):
        x[m.uncertain + i] = seen[m.readings + i]
    for i in range(m.state_size - m.measured - disturbances):
        which, at = i % m.inputs, m.measured + i + (disturbances if i >= len(m.poles) else 0)
        x[at] = effect[which] if which < m.effects else seen[m.readings + which - m.effects]
