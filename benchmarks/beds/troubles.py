"""What can befall a loop: a changed plant, a failed sensor or heater, and a long life."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter

from benchmarks.beds.draws import generator, log_uniform
from benchmarks.beds.process_logs import FORGETTING, WALK
from benchmarks.beds.processes import PAST, Array, Loop, Signals, advance, sense

CHANGES = ("same", "gain x 1.8", "gain x 3", "gain x 0.5", "later")
FAULTS = ("frozen", "loose", "open", "dead heater", "weak")
# These have no rest under a fixed action, so no full effect and no action that is safe.
RUN_AWAY = ("integrator", "unstable")
# In mean residence times: when a fault comes, and for how long the loop then runs.
BEFORE, AFTER = (7, 13), 40


class Trace(NamedTuple):
    true: Array  # [step, loop], as are the next two.
    seen: Array
    actions: Array
    statuses: Array


def changed(loop: Loop, change: str) -> tuple[Loop, Signals]:
    """With the bed's trial. A later plant has half as much dead time again, and two steps or more.

    A gain is that of the actions. The loads move the outputs as they did.
    """
    plant, trial = loop.plant, loop.trial("judging")
    if change == "later":
        more = max(round(float(plant.delays.mean()) / 2), 2)
        plant = plant._replace(delays=plant.delays + more)
    elif change != "same":
        gain = float(change.split()[-1])
        plant, trial = plant._replace(b=plant.b * gain), trial._replace(loads=trial.loads / gain)
    return replace(loop, plant=plant), trial


class Fault(NamedTuple):
    """From step `start` on, the first sensor or heater is what these make of it."""

    start: int = 0
    reading: Callable[[Array, int], float] | None = None  # Of the readings so far, and the step.
    power: float = 1.0


def follow(
    loop: Loop, policy: Any, signals: Signals, fault: Fault | None = None, until: tuple = ()
) -> Trace:
    """From rest, and up to the first of the statuses in `until`."""
    steps, valves, units, plant = len(signals.noise), loop.rest, loop.units, loop.plant
    history, fault = np.zeros((PAST + steps + 1, loop.size + 1, loop.size)), fault or Fault()
    trace = Trace(*np.empty((3, steps, loop.size)), np.empty(steps, int))
    (true, seen, actions, statuses), setpoints = trace, units.reading(signals.setpoints)
    in_force, working = units.action(loop.rest), np.ones(loop.size)
    policy.reset()
    for time in range(steps):
        for i in range(loop.size):
            true[time, i], seen[time, i] = sense(plant, time, i, signals.noise[time, i], history)
        if time >= fault.start and fault.reading:
            seen[time, 0] = fault.reading(seen[:, 0], time)
        working[0] = fault.power if time >= fault.start else 1.0
        chosen = policy.step(units.reading(seen[time]), setpoints[time], applied=in_force)
        actions[time], statuses[time], in_force = units.percent(chosen), policy.status, None
        if policy.status in until:
            return Trace._make(part[: time + 1] for part in trace)
        advance(plant, time, working * actions[time], signals.loads[time], valves, history)
    return trace


def failing(loop: Loop, kind: str) -> tuple[Signals, Fault]:
    """The fault comes at rest or soon after a step, and the setpoint steps again later.

    A loose sensor cools to the output that the plant has with no action, in 0.1 to 3 mean residence
    times. An open one reads from there to far below. A weak one follows 2% to 20% of each change.
    """
    rng, pace = generator(loop.family, loop.seed, kind), loop.pace
    start, steps = round(rng.uniform(*BEFORE) * pace), round((BEFORE[1] + AFTER) * pace)
    ends = np.round(np.array([1, BEFORE[0], BEFORE[1] + 4]) * pace)
    levels = np.r_[np.zeros((1, loop.size)), loop.setpoints(rng, 3, 15)]
    setpoints = levels[np.searchsorted(ends, np.arange(steps), "right")]
    noise = loop.noise * rng.normal(size=setpoints.shape)
    cooling, open_reading = pace * log_uniform(rng, 0.1, 3), -log_uniform(rng, 50, 1000)

    share = log_uniform(rng, 0.02, 0.2)

    def converted(value: float) -> float:
        return step * np.rint(value / step) if (step := loop.plant.converter) else value

    def loose(seen: Array, time: int) -> float:
        cooled = (seen[start - 1] + 50) * np.exp((start - 1 - time) / cooling) - 50
        return converted(cooled + noise[time, 0])

    def weak(seen: Array, time: int) -> float:
        return converted(share * seen[time] + (1 - share) * (seen[start - 1] + noise[time, 0]))

    readings = {"frozen": lambda seen, _: seen[start - 1], "loose": loose, "weak": weak}
    readings["open"] = lambda *_: open_reading
    return Signals(setpoints, 0 * noise, noise), Fault(
        start, readings.get(kind), float(kind != "dead heater")
    )


def long_life(loop: Loop, steps: int) -> Signals:
    """Setpoints and loads that step each at its own times, with rests and stretches of drift.

    One setpoint in twelve of a plant that settles is out of reach, and one in twelve takes nearly
    the whole range of the actions.
    """
    rng, unstable = generator(loop.family, loop.seed, "life"), loop.family == "unstable"
    count = int(steps / loop.pace)

    def held(levels: Array) -> Array:
        return levels.repeat(np.ceil(loop.pace * log_uniform(rng, 4, 30, count)).astype(int), 0)

    levels = loop.setpoints(rng, count, 15)
    if loop.family not in RUN_AWAY:
        far = rng.choice([0, 45, 70], count, p=[10 / 12, 1 / 12, 1 / 12])
        own = np.sign(levels[:, 0]) * far
        levels[:, 0] = np.where(far, own, levels[:, 0])
    loads = held(rng.uniform(-10, 10, (count, loop.size)) / (1 + unstable))
    walk = rng.normal(size=(steps, loop.size)) * (np.arange(steps) // 5000 % 4 == 1)[:, None]
    loads = loads[:steps] + lfilter([WALK], [1, 1 / FORGETTING - 1], walk, axis=0)
    # In the last fifth of each 10,000 steps, nothing changes.
    time = np.arange(steps)
    rows = np.cumsum(time % 10_000 < 8000) - 1
    setpoints, loads = held(levels)[rows], loads[rows]
    setpoints[: round(loop.pace)] = loads[: round(loop.pace)] = 0
    return Signals(setpoints, loads, loop.noise * rng.normal(size=(steps, loop.size)))
