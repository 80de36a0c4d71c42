"""Rooms with a slow wall, under a tariff and the weather, against a PI and the true optimum.

Temperatures are in degrees, powers in kW and times in hours.
"""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import expm, toeplitz
from scipy.optimize import linprog
from scipy.signal import lfilter

from benchmarks.beds import loops, survey
from benchmarks.beds.draws import Bed, Draw, generator, log_uniform, train_gp_mpc

Array = np.ndarray
Control = Callable[[float, int], float]

SIZES, KINDS = {"quick": 8, "full": 24, "long": 60}, ("steps", "thermostat")
BAND, SETBACK = (20.0, 23.0), 17.0
# The days of a log, of a trial, and of the time after it for which its stored heat counts.
LOGGED, TRIED, AFTER = 7, 4, 2


class Days(NamedTuple):
    """Each has a row for each step. `gains` is heat from people and the sun, and is not logged."""

    outside: Array
    gains: Array
    noise: Array
    prices: Array


class Room:
    """Air, a wall and a radiator, as a network of resistances and capacities."""

    def __init__(self, seed: int) -> None:
        rng, self.seed = generator("room", seed), seed
        self.step = float(rng.choice([10, 15, 15, 30])) / 60
        self.day, self.noise = round(24 / self.step), log_uniform(rng, 0.02, 0.1)
        self.loss, direct = log_uniform(rng, 0.05, 0.4), rng.uniform(0.2, 0.6)
        inner = self.loss * log_uniform(rng, 2, 12)
        outer = 1 / (1 / ((1 - direct) * self.loss) - 1 / inner)
        air = inner * log_uniform(rng, 0.5, 3)
        wall, lag = (inner + outer) * log_uniform(rng, 4, 24), log_uniform(rng, 0.02, 0.4)
        self.power = round(self.loss * rng.uniform(30, 50), 1)
        # The air, the wall and the radiator's output, and then the power, outside and the gains.
        rates = np.zeros((6, 6))
        rates[0] = np.array([-inner - direct * self.loss, inner, 1, 0, direct * self.loss, 1]) / air
        rates[1] = np.array([inner, -inner - outer, 0, 0, outer, 0]) / wall
        rates[2, 2:4] = -1 / lag, 1 / lag
        self.moves, self.pushes = np.hsplit(expm(rates * self.step)[:3], 2)
        self.season = rng.uniform(-2, 9)

    def days(self, purpose: str, count: int) -> Days:
        rng, hours = generator("room", self.seed, purpose), self.step * np.arange(count * self.day)

        def wander(size: float, memory: float) -> Array:
            kept = np.exp(-self.step / memory)
            return size * lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=len(hours)))

        outside = (
            self.season + wander(2.5, 40) + rng.uniform(2, 5) * np.cos((hours - 15) * np.pi / 12)
        )
        peak, hour = rng.uniform(1.5, 3.5), hours % 24
        prices = [
            np.where((hour >= 7) & (hour < 23), peak, 1.0),
            np.where((hour >= 16) & (hour < 20), 1.5 * peak, np.where(hour < 6, 1, 1.4)),
            # A price for each hour, with peaks in the morning and the evening.
            peak
            ** (
                np.cos((hour // 1 - 7) * np.pi / 6) / 2
                + wander(0.3, 3)[::-1][(hours // 1 / self.step).astype(int)]
            ),
        ][self.seed % 3]
        noise = self.noise * rng.normal(size=len(hours))
        return Days(outside, self.loss * (1 + wander(0.3, 4)), noise, 0.15 * self.step * prices)

    def run(self, control: Control, days: Days, steps: int) -> tuple[Array, Array]:
        """The true temperatures and the powers, from rest at the band's low end."""
        state, true, powers = self.rest(days), np.empty(steps), np.empty(steps)
        for time in range(steps):
            true[time] = state[0]
            powers[time] = np.clip(control(state[0] + days.noise[time], time), 0, self.power)
            inputs = powers[time], days.outside[time], days.gains[time]
            state = self.moves @ state + self.pushes @ inputs
        return true, powers

    def rest(self, days: Days) -> Array:
        power = self.loss * (BAND[0] - days.outside[0]) - days.gains[0]
        inputs = power, days.outside[0], days.gains[0]
        return np.linalg.solve(np.eye(3) - self.moves, self.pushes @ inputs)

    @cached_property
    def pulse(self) -> Array:
        """The air's response to a kW for one step."""
        states = [0 * self.pushes[:, 0], self.pushes[:, 0]]
        while len(states) < (TRIED + AFTER) * self.day:
            states.append(self.moves @ states[-1])
        return np.array(states)[:, 0]

    def pi(self, days: Days, setpoint: float) -> Control:
        """Whose gain alone would undo an error in three steps."""
        gain, integral = 1 / self.pulse[:4].sum(), [self.rest(days)[2]]

        def control(seen: float, time: int) -> float:
            error = setpoint - seen
            integral[0] = np.clip(integral[0] + gain * error / 5, 0, self.power)
            return integral[0] + gain * error

        return control

    def best_cost(self, days: Days, low: Array, first: Array) -> float:
        """Of all the days, if these powers come first: by a linear programme on the true equations.

        So heat that a trial leaves in the wall counts for what it later saves.
        """
        start, steps = len(first), len(self.pulse) - len(first)
        free = self.run(lambda _, t: first[t] if t < start else 0, days, start + steps)[0][start:]
        effects, slack = toeplitz(self.pulse[:steps], np.zeros(steps)), -np.eye(steps)
        rows, prices = np.block([[-effects, slack], [effects, slack]]), days.prices[start:]
        costs = np.r_[prices, np.full(steps, 30 * self.power * prices.max())]
        bounds = [(0, self.power)] * steps + [(0, None)] * steps
        later = linprog(costs, rows, np.r_[free - low[start:], BAND[1] - free], bounds=bounds).x
        return days.prices @ np.r_[first, later[:steps]]

    def by_night(self, steps: int) -> Array:
        hour = self.step * np.arange(steps) % 24
        return np.where((hour >= 6) & (hour < 22), BAND[0], SETBACK)


def write_log(room: Room, kind: str, path: Path) -> dict[str, Any]:
    """Of random steps of the power, or of a relay with a night setback."""
    days, rng = room.days("log", LOGGED), generator("room", room.seed, kind)
    steps, on = len(days.noise), [False]
    holds = np.ceil(rng.uniform(0.5, 5, steps) / room.step).astype(int)
    levels = room.rest(days)[2] + room.power * rng.uniform(-0.4, 0.4, steps).repeat(holds)
    wanted = room.by_night(steps) + 1

    def thermostat(seen: float, time: int) -> float:
        on[0] = seen < wanted[time] + (0.3 if on[0] else -0.3)
        return room.power * on[0]

    true, powers = room.run(
        thermostat if kind == "thermostat" else lambda _, t: levels[t], days, steps
    )
    columns = {"T": true + days.noise, "kW": powers, "outside": days.outside}
    pd.DataFrame({"hour": room.step * np.arange(steps)} | columns).to_csv(path, index=False)
    names = {"state": ["T"], "action": ["kW"], "disturbances": ["outside"], "time": "hour"}
    return {
        "path": path,
        "continuous": True,
        "action_low": [0],
        "action_high": [room.power],
        **names,
    }


def draws(size: str, first: int, kind: str | None) -> list[Draw]:
    return [
        Draw("room", first + i, x) for i in range(SIZES[size]) for x in KINDS if kind in (x, None)
    ]


def train(draw: Draw, folder: Path, figures: bool) -> float:
    import torchkrl

    log = torchkrl.Log(**write_log(Room(draw.seed), draw.data, folder / "log.csv"))
    objective = torchkrl.Track(band={"T": list(BAND)}, prices={"kW": 0.04})
    return train_gp_mpc(log, folder, objective=objective, figures=figures)


def planning(room: Room, policy: Any, days: Days, low: Array | None, wrong: float) -> Control:
    """At each step the policy gets a day of each table. Its forecast is `wrong` from row 1 on."""
    policy.reset()

    def control(seen: float, time: int) -> float:
        day = slice(time, time + room.day)
        forecast = days.outside[day] + wrong * (np.arange(room.day) > 0)
        given = {"disturbances": forecast[:, None], "prices": days.prices[day, None]}
        if low is not None:
            given["band"] = low[day, None], BAND[1]
        return policy.step([seen], applied=None if time else [room.rest(days)[2]], **given)[0]

    return control


def _trial(room: Room, setback: bool) -> tuple[Days, Array]:
    days = room.days("trial", TRIED + AFTER)
    return days, room.by_night(len(days.noise)) if setback else np.full(len(days.noise), BAND[0])


@cache
def _references(seed: int, setback: bool) -> tuple[float, float]:
    """The costs of the PI, which has no setback, and of the optimum."""
    days, low = _trial(room := Room(seed), setback)
    steady = room.run(room.pi(days, BAND[0]), days, TRIED * room.day)[1]
    return room.best_cost(days, low, steady), room.best_cost(days, low, steady[:0])


def judged(room: Room, policy: Any, setback: bool = False, wrong: float = 0) -> tuple[float, float]:
    """The share of the possible saving, and the degree-hours a day outside the band."""
    (days, low), (pi, best) = _trial(room, setback), _references(room.seed, setback)
    control = planning(room, policy, days, low if setback else None, wrong)
    true, powers = room.run(control, days, TRIED * room.day)
    outside = abs(true - true.clip(low[: len(true)], BAND[1])).sum() * room.step / TRIED
    return (pi - room.best_cost(days, low, powers)) / (pi - best), outside


def measure(on_chip: bool, draw: Draw, run: Path) -> dict[str, float]:
    import torchkrl

    room, policy, found = Room(draw.seed), torchkrl.load(run), {}
    cases = {
        "": {},
        ", forecast 1 too warm": {"wrong": 1.0},
        ", forecast 1 too cold": {"wrong": -1.0},
    }
    for name, case in (cases | {", night setback": {"setback": True}}).items():
        labels = f"{draw.data}{name}: saving", f"{draw.data}{name}: degree-hours"
        found |= zip(labels, judged(room, policy, **case), strict=True)
    if on_chip:
        with survey.chip_of(run) as chip:
            saving, outside = judged(room, chip)
        found[f"{draw.data}, chip: saving over Python's"] = saving / found[f"{draw.data}: saving"]
        found[f"{draw.data}, chip: degree-hours"] = outside
    return found


def judge(draw: Draw, policy: Any, handicap: float, figure: Path | None) -> float:
    return judged(Room(draw.seed), policy)[0]


BED = Bed(
    "rooms",
    "the share of the possible saving",
    *(draws, train, loops.warm_up, judge, loops.groups),
    good=0.7,
    bad=0.3,
    failure=0.0,
    relative=False,
)

if __name__ == "__main__":
    survey.main(BED, measure, __doc__)
