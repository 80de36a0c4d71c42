"""The bed's loops on ramp-and-soak profiles, against the rival PID with and without a shift."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beds import loops, pid, survey
from benchmarks.beds.draws import Draw, generator
from benchmarks.beds.processes import Array, Loop, Signals, draw_loop
from benchmarks.beds.store import remembered

# A profile's ramps, and how long they and the soaks last, in mean residence times.
RAMPS, RAMP, SOAK = 4, (2, 6), (1, 4)
# The levels lie within this of rest, so that the actuator can follow.
REACH = 20.0


def profile(loop: Loop) -> Signals:
    rng = generator(loop.family, loop.seed, "profile")
    levels = np.r_[np.zeros((1, loop.size)), loop.setpoints(rng, RAMPS, REACH)].repeat(2, 0)
    lengths = rng.uniform(*np.transpose([SOAK, RAMP]), (RAMPS + 1, 2)).ravel()[:-1]
    corners = loop.pace * np.r_[0, 1 + lengths.cumsum()]
    steps = np.arange(round(corners[-1]))
    setpoints = np.column_stack([np.interp(steps, corners, each) for each in levels.T])
    return Signals(setpoints, 0 * setpoints, loop.noise * rng.normal(size=setpoints.shape))


def rival_errors(loop: Loop, signals: Signals) -> Array:
    """With the profile so many steps early, from 0 on."""
    gains, steps, errors = (
        remembered(pid.rival_gains, loop.family, loop.seed),
        len(signals.noise),
        [],
    )
    for shift in range(round(4 * loop.pace)):
        early = signals.setpoints[(np.arange(steps) + shift).clip(max=steps - 1)]
        given = signals._replace(setpoints=early)
        true = pid.simulate(loop.plant, loop.rest[0], gains, given, 0 * early)[0]
        errors.append(abs(true - signals.setpoints).mean())
    return np.array(errors)


def follow(loop: Loop, policy: Any, signals: Signals) -> tuple[Array, Array]:
    """The true outputs and the actions. The policy gets the whole profile once."""
    units = loop.units
    first = {"setpoint": units.reading(signals.setpoints), "applied": units.action(loop.rest)}
    policy.reset()
    return loop.run(
        lambda seen, time: units.percent(policy.step(units.reading(seen), **{} if time else first)),
        signals,
    )[::2]


def measure(on_chip: bool, draw: Draw, run: Path) -> dict[str, float]:
    import torchkrl

    loop, policy = draw_loop(*draw[:2]), torchkrl.load(run)
    signals = profile(loop)
    rival = rival_errors(loop, signals)
    error, move = pid.error_and_move(*follow(loop, policy, signals), signals)
    blind = pid.error_and_move(*loops.follow(loop, policy, signals), signals)[0]
    found = {
        "error over the PID's": error / rival[0],
        "over the best shifted PID's": error / rival.min(),
        "over its own with no preview": error / blind,
        "mean move, %": move,
    }
    if on_chip:
        with survey.chip_of(run) as chip:
            ours = pid.error_and_move(*follow(loop, chip, signals), signals)[0]
        found["the chip's error over Python's"] = ours / error
    return found


if __name__ == "__main__":
    survey.main(loops.BED, measure, __doc__)
