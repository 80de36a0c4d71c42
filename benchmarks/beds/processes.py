"""Process loops drawn at random: the nine families of Astrom and Hagglund (2004), and five more.

Here an action runs from 0 to 100, outputs count from their rest, and a plant's gain is about 1.
`Units` turns these into what the plant's owner sees.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.linalg import expm
from scipy.signal import ss2tf, tf2ss

from benchmarks.beds.draws import generator, log_uniform

Array = np.ndarray
Rng = np.random.Generator

# An output that has run away stops here, as a real one does.
FARTHEST = 1000.0
# The zeros before a history's first step. No dead time with its order is longer.
PAST = 80


class Transfer(NamedTuple):
    """A transfer function in s. `time` is its mean residence time, or what stands for that."""

    numerator: Array
    denominator: Array
    dead_time: float
    time: float


def lags(times: list[float], dead_time: float = 0.0, gain: float = 1.0) -> Transfer:
    denominator = reduce(np.polymul, [[time, 1.0] for time in times])
    return Transfer(np.array([gain]), np.array(denominator), dead_time, sum(times) + dead_time)


def _over(transfer: Transfer, factor: list[float], time: float) -> Transfer:
    return transfer._replace(denominator=np.polymul(transfer.denominator, factor), time=time)


def _integrator(rng: Rng) -> Transfer:
    late = rng.uniform(0.05, 0.95)
    return _over(lags([1 - late], late), [1, 0], 1)


def _slow_lag(rng: Rng) -> Transfer:
    late = rng.uniform(0.05, 0.95)
    return lags([5, 1 - late], late)


def _inverse_response(rng: Rng) -> Transfer:
    zero = rng.uniform(0.1, 1.1)
    return lags([1] * 3)._replace(numerator=np.array([-zero, 1]), time=3 + zero)


def _complex_poles(rng: Rng) -> Transfer:
    time = rng.uniform(0.1, 1)
    return _over(lags([1]), [time**2, 1.4 * time, 1], 1 + 1.4 * time)


def _ordinary(rng: Rng, gain: float = 1.0) -> Transfer:
    slow = log_uniform(rng, 0.5, 2)
    return lags([slow, slow * rng.uniform(0.05, 0.6)], slow * rng.uniform(0.05, 0.8), gain)


def _resonant(rng: Rng) -> Transfer:
    """One or two lightly damped modes behind a lag. The first has a period of 1."""
    transfer = lags([log_uniform(rng, 0.05, 0.5)], rng.uniform(0, 0.15))
    for period in (1, rng.uniform(0.35, 0.6))[: rng.integers(1, 3)]:
        time = period / (2 * np.pi)
        transfer = _over(transfer, [time**2, 2 * log_uniform(rng, 0.03, 0.3) * time, 1], 1)
    return transfer


def _unstable(rng: Rng) -> Transfer:
    """A pole at 1: as of a levitated ball, or of a reactor at its middle state."""
    if rng.random() < 0.5:
        return _over(lags([1], rng.uniform(0, 0.12)), [1, -1], 1)
    total, share = rng.uniform(0.1, 0.45), rng.uniform(0.1, 0.9)
    return _over(lags([total * share], total * (1 - share)), [1, -1], 1)


def _coupled(rng: Rng) -> list[list[Transfer]]:
    """Whose relative gains allow a loop for each output."""
    size = rng.integers(2, 4)
    while True:
        gains = rng.uniform(0.2, 0.8, (size, size)) * rng.choice([-1, 1, 1], (size, size))
        np.fill_diagonal(gains, 1)
        relative = np.diag(np.linalg.inv(gains))
        if ((relative > 0.5) & (relative < 3)).all():
            return [[_ordinary(rng, gain) for gain in row] for row in gains]


TEXTBOOK: dict[str, Callable[[Rng], Transfer]] = {
    "lag_and_delay": lambda rng: lags([log_uniform(rng, 0.1, 10)], 1),
    "two_lags_and_delay": lambda rng: lags([log_uniform(rng, 0.1, 5)] * 2, 1),
    "three_lags": lambda rng: lags([1] + [log_uniform(rng, 0.05, 5)] * 2),
    "many_lags": lambda rng: lags([1] * rng.integers(3, 9)),
    "spread_lags": lambda rng: lags(list(rng.uniform(0.1, 0.9) ** np.arange(4))),
    "integrator": _integrator,
    "slow_lag": _slow_lag,
    "inverse_response": _inverse_response,
    "complex_poles": _complex_poles,
}
FAMILIES: dict[str, Callable[[Rng], Transfer | list[list[Transfer]]]] = TEXTBOOK | {
    "curved_valve": _ordinary,
    "sticky_valve": _ordinary,
    "coupled": _coupled,
    "resonant": _resonant,
    "unstable": _unstable,
}


class Plant(NamedTuple):
    """A valve, and then a sampled transfer function z^-delay b(1/z) / a(1/z) for each pair.

    The valve moves once the action is `stiction` away, and then stops `stiction - slip` short. Its
    curve is one of equal percentage with this `rangeability`, and straight at 1.
    """

    b: Array  # [output, input, coefficient]
    a: Array
    delays: Array  # [output, input]
    rangeability: float = 1.0
    stiction: float = 0.0
    slip: float = 0.0
    converter: float = 0.0  # The step of a reading.

    def action_for(self, effect: float) -> float:
        """The action at which the valve gives so much more than at rest."""
        ratio, share = self.rangeability, 0.5 + effect / 100
        return 100 * (share if ratio == 1 else np.log1p(share * (ratio - 1)) / np.log(ratio))

    def slope(self, effect: float) -> float:
        return 0.02 / (self.action_for(effect + 0.01) - self.action_for(effect - 0.01))


def sampled(transfer: Transfer, step: float) -> tuple[Array, Array, int]:
    """Exactly, under a zero-order hold, with the part of a step that is left of the dead time."""
    a, b, c, d = tf2ss(transfer.numerator, transfer.denominator)
    whole, part = divmod(transfer.dead_time / step, 1)
    both = np.block([[a, b], [np.zeros((1, len(a) + 1))]]) * step
    full, newer = expm(both)[:-1], expm(both * (1 - part))[:-1, -1:]
    (first,), denominator = ss2tf(full[:, :-1], newer, c, d)
    (second,), _ = ss2tf(full[:, :-1], full[:, -1:] - newer, c, d)
    return np.r_[first, 0] + np.r_[0, second], np.r_[denominator, 0], int(whole)


@njit(cache=True, inline="always")
def advance(
    plant: Plant, time: int, actions: Array, loads: Array, valves: Array, history: Array
) -> None:
    """Fills in a row of `history`: each pair's output after this step, and last the effects."""
    now, size, ratio = PAST + time, len(valves), plant.rangeability
    for j in range(size):
        gap = actions[j] - valves[j]
        if abs(gap) > plant.stiction:
            valves[j] = actions[j] - np.sign(gap) * (plant.stiction - plant.slip)
        opening = valves[j] if ratio == 1 else 100 * (ratio ** (valves[j] / 100) - 1) / (ratio - 1)
        history[now, size, j] = opening - 50 + loads[j]
    for i in range(size):
        for j in range(size):
            total = 0.0
            for k in range(1, plant.b.shape[2]):
                total += plant.b[i, j, k] * history[now + 1 - k - plant.delays[i, j], size, j]
                total -= plant.a[i, j, k] * history[now + 1 - k, i, j]
            history[now + 1, i, j] = total


@njit(cache=True, inline="always")
def sense(plant: Plant, time: int, i: int, noise: float, history: Array) -> tuple[float, float]:
    """Output i, and its reading."""
    true = 0.0
    for j in range(history.shape[2]):
        true += history[PAST + time, i, j]
    true = max(-FARTHEST, min(true, FARTHEST)) if true == true else FARTHEST
    step = plant.converter
    return true, step * np.rint((true + noise) / step) if step else true + noise


class Units(NamedTuple):
    """A reading is `zero + scale * output`, and an action `low + span * percent / 100`."""

    zero: Array
    scale: Array
    low: Array
    span: Array
    sample_time: float

    def reading(self, outputs: Array) -> Array:
        return self.zero + self.scale * outputs

    def action(self, percent: Array) -> Array:
        return self.low + self.span * percent / 100

    def percent(self, actions: Array) -> Array:
        return 100 * (actions - self.low) / self.span


class Signals(NamedTuple):
    """What a run is given, each as [step, loop]."""

    setpoints: Array
    loads: Array
    noise: Array


@dataclass(frozen=True)
class Loop:
    """A plant with its sensors. `pace` is the number of steps in its mean residence time."""

    family: str
    seed: int
    transfers: list[list[Transfer]]
    plant: Plant
    pace: float
    noise: float
    units: Units

    @property
    def size(self) -> int:
        return len(self.transfers)

    @property
    def rest(self) -> Array:
        return np.full(self.size, self.plant.action_for(0))

    def setpoints(self, rng: Rng, count: int, reach: float) -> Array:
        """Each at least a third of `reach` from the last, and all held by actions within it."""
        levels = np.zeros((count + 1, self.size))
        for row in range(1, count + 1):
            levels[row] = levels[row - 1]
            while (near := abs(levels[row] - levels[row - 1]) < reach / 3).any():
                levels[row, near] = rng.uniform(-reach, reach, near.sum())
        if self.family == "coupled":
            return levels[1:] @ (self.plant.b.sum(2) / self.plant.a.sum(2)).T
        return levels[1:] / (2 if self.family == "unstable" else 1)

    def trial(self, purpose: str) -> Signals:
        """A rest, three steps of the setpoints and two of a load. Only the noise is by purpose."""
        rng = generator(self.family, self.seed, "trial")
        setpoints, loads = np.zeros((2, 6, self.size))
        setpoints[1:] = self.setpoints(rng, 3, 15)[[0, 1, 2, 2, 2]]
        loads[4] = rng.uniform(6, 12, self.size) * rng.choice([-1, 1], self.size)
        loads[5] = -loads[4] * rng.uniform(0, 0.5, self.size)
        lengths = [round(self.pace), *[round(6 * self.pace)] * 5]
        noise = generator(self.family, self.seed, purpose).normal(size=(sum(lengths), self.size))
        return Signals(setpoints.repeat(lengths, 0), loads.repeat(lengths, 0), self.noise * noise)

    def run(
        self, control: Callable[[Array, int], Array], signals: Signals
    ) -> tuple[Array, Array, Array]:
        """From rest: the true outputs, the readings and the actions, each [step, loop]."""
        steps, valves = len(signals.noise), self.rest
        history = np.zeros((PAST + steps + 1, self.size + 1, self.size))
        true, seen, actions = np.empty((3, steps, self.size))
        for time in range(steps):
            for i, noise in enumerate(signals.noise[time]):
                true[time, i], seen[time, i] = sense(self.plant, time, i, noise, history)
            actions[time] = np.clip(control(seen[time], time), 0, 100)
            advance(self.plant, time, actions[time], signals.loads[time], valves, history)
        return true, seen, actions


def plant_of(transfers: list[list[Transfer]], step: float) -> Plant:
    b, a, delays = zip(*(sampled(each, step) for row in transfers for each in row), strict=True)
    size = len(transfers)
    return Plant(*(np.reshape(x, (size, size, -1)) for x in (b, a)), np.reshape(delays, (size, -1)))


def draw_loop(family: str, seed: int) -> Loop:
    rng = generator(family, seed)
    drawn = FAMILIES[family](rng)
    transfers = [[drawn]] if isinstance(drawn, Transfer) else drawn
    size, pace = len(transfers), rng.uniform(10, 22)
    plant = plant_of(transfers, np.mean([each.time for row in transfers for each in row]) / pace)
    # An unstable plant needs a high gain, which its owner would have given a better sensor.
    noise = log_uniform(rng, 0.03, 0.3) / (5 if family == "unstable" else 1)
    plant = plant._replace(converter=noise * rng.uniform(0.5, 3) * (rng.random() < 0.4))
    if family == "curved_valve":
        plant = plant._replace(rangeability=log_uniform(rng, 3, 20) ** rng.choice([-1, 1, 1]))
    if family == "sticky_valve":
        stiction = rng.uniform(1, 5)
        plant = plant._replace(stiction=stiction, slip=stiction * rng.uniform(0, 1))
    scale = log_uniform(rng, 0.01, 100, size) * rng.choice([-1, 1], size)
    span = rng.choice([1.0, 2.0, 10.0, 16.0, 100.0, 100.0, 255.0, 4095.0], size)
    units = Units(
        zero=abs(scale) * log_uniform(rng, 10, 3000, size) * rng.choice([-1, 0, 1, 1], size),
        scale=scale,
        low=span * rng.choice([0, 0, 0, -0.5, 0.25], size),
        span=span,
        sample_time=float(rng.choice([0.02, 0.5, 1, 5, 60])),
    )
    return Loop(family, seed, transfers, plant, pace, noise, units)
