"""`KalmanFilter` with a load, compiled. Its twin is export/firmware/filter.c."""

import math
from typing import NamedTuple

from torchkrl.models.numba_model import (
    apart,
    history,
    keep_angles,
    law_at,
    put_at_rest,
    step_directions,
    step_uncertain,
)
from torchkrl.models.tables import Array, Law, Noise, Scratch
from torchkrl.numba_math import FAR, clamp, leaf


class Estimate(NamedTuple):
    """`covariance` is flat, and is that of the uncertain part of `x` and then of the load."""

    x: Array
    load: Array
    covariance: Array


@leaf
def add_load(m: Law, n: Noise, x: Array, load: Array, s: Scratch) -> None:
    """To the change, which then stays within any bounds that the readings have not disproved."""
    for k in range(m.readings):
        low, high = n.reading_low[k] - x[k], n.reading_high[k] - x[k]
        s.change[k] += load[k]
        if low <= n.disproof[k] and high >= -n.disproof[k]:
            s.change[k] = clamp(s.change[k], low, high)


@leaf
def predict(m: Law, n: Noise, e: Estimate, s: Scratch) -> None:
    """One step on, under `s.effect`."""
    x, p, size, disturbances = e.x, e.covariance, m.uncertain + m.readings, m.inputs - m.effects
    law_at(m, x, s)
    add_load(m, n, x, e.load, s)
    step_uncertain(m, x, s.change, s)
    for i in range(m.state_size - m.uncertain - disturbances - 1, -1, -1):
        x[m.uncertain + disturbances + i] = history(m, x, s.effect, i)
    keep_angles(m, x)

    # Each column of the covariance moves as a direction does, and then each row.
    for _ in range(2):
        for i in range(m.readings * size):
            s.forcing[i] = p[m.uncertain * size + i]
        step_directions(m, p, size, size, s)
        for i in range(size):
            for j in range(i):
                p[i * size + j], p[j * size + i] = p[j * size + i], p[i * size + j]
    for k in range(m.readings):
        for other in range(m.readings):
            for i in range(k, min(m.measured, 2 * m.readings), m.readings):
                for j in range(other, min(m.measured, 2 * m.readings), m.readings):
                    p[i * size + j] += n.process[k, other]
            p[(m.uncertain + k) * size + m.uncertain + other] += n.drift[k, other]


@leaf
def rebase(m: Law, e: Estimate, seen: Array, jump: Array, s: Scratch) -> None:
    """Move to any reading that has jumped. No load does that, so the plant goes on as it did."""
    jumped = False
    for k in range(m.readings):
        jumped |= abs(seen[k] - e.x[k]) > jump[k]
    for after in range(2 if jumped else 0):
        law_at(m, e.x, s)
        for k in range(m.readings):
            e.load[k] += -s.change[k] if after else s.change[k]
            if abs(seen[k] - e.x[k]) > jump[k]:
                e.x[k] = seen[k]


@leaf
def variance_of(m: Law, e: Estimate, k: int) -> float:
    return clamp(e.covariance[k * (m.uncertain + m.readings + 1)], 0.0, FAR)


@leaf
def correct(m: Law, n: Noise, e: Estimate, seen: Array, s: Scratch) -> None:
    """The sensors' errors are independent, so the readings are taken in one at a time.

    What is NaN in `seen` is lost, and is left out.
    """
    p, size, column = e.covariance, m.uncertain + m.readings, s.forcing
    for k in range(m.readings):
        if not math.isfinite(seen[k]):
            continue
        error, total = apart(m, k, seen[k], e.x[k]), variance_of(m, e, k) + n.sensor[k]
        for i in range(size):
            column[i] = p[i * size + k]
        for i in range(size):
            gain = column[i] / total
            if i < m.uncertain:
                e.x[i] += gain * error
            else:
                e.load[i - m.uncertain] += gain * error
            for j in range(i + 1):
                # In this form, an exact sensor's row is free of cancellation.
                own = (column[j] if i == k else column[i]) / total * n.sensor[k]
                entry = own if k in (i, j) else p[i * size + j] - gain * column[j]
                p[i * size + j] = p[j * size + i] = entry
    for i in range(m.inputs - m.effects):
        if math.isfinite(seen[m.readings + i]):
            e.x[m.uncertain + i] = seen[m.readings + i]
    keep_angles(m, e.x)


@leaf
def start(m: Law, n: Noise, e: Estimate, seen: Array, s: Scratch) -> None:
    """At rest under `s.effect`, with whatever load that takes."""
    size = m.uncertain + m.readings
    put_at_rest(m, e.x, seen, s.effect)
    for i in range(size * size):
        e.covariance[i] = 0
    for i in range(m.uncertain):
        e.covariance[i * (size + 1)] = n.start_variance[i]
    law_at(m, e.x, s)
    for k in range(m.readings):
        e.load[k] = -s.change[k]
        e.covariance[(m.uncertain + k) * (size + 1)] = s.change[k] ** 2 + n.start_load_variance[k]
    for i in range(len(n.steady)):
        e.covariance[i] = n.steady[i]


@leaf
def is_lost(m: Law, e: Estimate) -> bool:
    sound = True
    for i in range(m.uncertain):
        sound &= math.isfinite(e.x[i])
    for i in range(len(e.covariance)):
        sound &= math.isfinite(e.covariance[i])
    return not sound
