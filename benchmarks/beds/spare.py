"""Loops with an action to spare: whether it rests where it is preferred, and what that costs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beds import loops, survey
from benchmarks.beds.draws import Draw, generator, log_uniform, train_gp_mpc
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import Array, Loop, Signals, Units, draw_loop, lags, plant_of

SIZES, FAMILIES, KINDS = (
    {"quick": 4, "full": 12, "long": 30},
    ("bypass", "coupled"),
    ("bump", "drift"),
)
# After the bed's trial the loop rests for so many mean residence times.
REST = 20


def loop_of(draw: Draw) -> Loop:
    """Its last output is not logged, so its last action is spare. A bypass is quick and weak."""
    loop = draw_loop("coupled", draw.seed)
    if draw.family == "coupled":
        return loop
    rng = generator(*draw[:2])
    slow = lags([1, rng.uniform(0.05, 0.6)], rng.uniform(0.05, 0.5))
    gain = rng.uniform(0.2, 0.8) * rng.choice([-1, 1])
    quick = lags([log_uniform(rng, 0.05, 0.5), 0.02], rng.uniform(0, 0.1), gain)
    units, transfers = Units(*(x[:2] for x in loop.units[:4]), 1.0), [[slow, quick]] * 2
    plant = plant_of(transfers, slow.time / loop.pace)
    return replace(loop, family="bypass", transfers=transfers, plant=plant, units=units)


def preferred(draw: Draw) -> float:
    """In percent. The other actions can make up for it at every setpoint."""
    return generator(*draw[:2], "preferred").uniform(35, 65)


def draws(size: str, first: int, kind: str | None) -> list[Draw]:
    return [Draw(x, first + i, kind or KINDS[i % 2]) for i in range(SIZES[size]) for x in FAMILIES]


def train(draw: Draw, folder: Path, figures: bool) -> float:
    """With the preferred value, and beside that without."""
    import torchkrl

    loop = loop_of(draw)
    names: Any = write_log(loop, draw.data, folder / "log.csv")
    log = torchkrl.Log(**names | {"state": names["state"][:-1]})
    own = {names["action"][-1]: float(loop.units.action(preferred(draw))[-1])}
    train_gp_mpc(log, folder / "without", objective=torchkrl.Track(), figures=False)
    return train_gp_mpc(log, folder, objective=torchkrl.Track(preferred=own), figures=figures)


def follow(loop: Loop, policy: Any) -> tuple[float, Array]:
    """The mean absolute error in the bed's trial, and the last action in the rest after it."""
    trial, units, more = loop.trial("judging"), loop.units, round(REST * loop.pace)
    signals = Signals(
        *(
            np.pad(x, ((0, more), (0, 0)), how)
            for x, how in zip(trial, ("edge", "edge", "wrap"), strict=True)
        )
    )
    setpoints = units.reading(signals.setpoints)[:, :-1]

    def control(seen: Array, time: int) -> Array:
        in_force = None if time else units.action(loop.rest)
        return units.percent(
            policy.step(units.reading(seen)[:-1], setpoints[time], applied=in_force)
        )

    true, _, actions = loop.run(control, signals)
    return abs(true - signals.setpoints)[:-more, :-1].mean(), actions[-more // 2 :, -1]


def judge(draw: Draw, policy: Any, handicap: float, figure: Path | None) -> float:
    return abs(follow(loop_of(draw), policy)[1].mean() - preferred(draw))


def measure(on_chip: bool, draw: Draw, run: Path) -> dict[str, float]:
    import torchkrl

    loop = loop_of(draw)
    error, resting = follow(loop, torchkrl.load(run))
    without = follow(loop, torchkrl.load(run.parent / "without/run"))[0]
    found = {
        "mean at rest, % off": abs(resting.mean() - preferred(draw)),
        "mean distance at rest, %": abs(resting - preferred(draw)).mean(),
        "error over that without": error / without,
    }
    if on_chip:
        with survey.chip_of(run) as chip:
            found["on the chip, % off"] = judge(draw, chip, 0, None)
    return found


BED = loops.BED._replace(name="spare", draws=draws, train=train, judge=judge)

if __name__ == "__main__":
    survey.main(BED, measure, __doc__)
