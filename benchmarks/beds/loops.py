"""The bed of process loops: a tracker from one log, against the best robust PID."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import brentq

from benchmarks.beds import pid
from benchmarks.beds.command import main
from benchmarks.beds.draws import Bed, Draw, train_gp_mpc
from benchmarks.beds.process_logs import KINDS, write_log
from benchmarks.beds.processes import FAMILIES, TEXTBOOK, Array, Loop, Signals, draw_loop
from benchmarks.beds.store import remembered

# Loops of each family.
SIZES = {"quick": 2, "full": 9, "long": 24}
# A loop that has run away counts as this many times the rival's error.
WORST = 100.0


def draws(size: str, first: int, kind: str | None) -> list[Draw]:
    """Each loop has one log, so that the results are independent. The kinds take turns."""
    if kind not in (None, *KINDS):
        raise SystemExit(f"--data must be one of {', '.join(KINDS)}.")
    return [
        Draw(family, first + index, kind or KINDS[(index + place) % len(KINDS)])
        for index in range(SIZES[size])
        for place, family in enumerate(FAMILIES)
    ]


def train(draw: Draw, folder: Path, figures: bool, rows: int | None = None) -> float:
    import torchkrl

    log = torchkrl.Log(**write_log(draw_loop(*draw[:2]), draw.data, folder / "log.csv"))
    return train_gp_mpc(log, folder, objective=torchkrl.Track(), figures=figures, transitions=rows)


def warm_up(folder: Path) -> None:
    train(Draw("three_lags", 0, "bump"), folder, False, 60)


def follow(loop: Loop, policy: Any, signals: Signals, bias: float = 0.0) -> tuple[Array, Array]:
    """The true outputs and the actions, if the policy's setpoints are off by `bias`."""
    units, told = loop.units, signals.setpoints + bias

    def control(seen: Array, time: int) -> Array:
        in_force = None if time else units.action(loop.rest)
        return units.percent(
            policy.step(units.reading(seen), units.reading(told[time]), applied=in_force)
        )

    policy.reset()
    return loop.run(control, signals)[::2]


def judge(draw: Draw, policy: Any, handicap: float, figure: Path | None) -> float:
    loop = draw_loop(*draw[:2])
    signals, gains = loop.trial("judging"), remembered(pid.rival_gains, *draw[:2])
    rival = pid.simulate(loop.plant, loop.rest[0], gains, signals, 0 * signals.noise)[::2]
    ours = follow(loop, policy, signals)
    if handicap:
        misses = ours[0] - signals.setpoints
        aim = (1 + handicap) * abs(misses).mean()
        bias = brentq(lambda bias: abs(misses + bias).mean() - aim, 0, 2 * aim)
        ours = follow(loop, policy, signals, bias)
    if figure:
        _draw(loop, signals, {"gp_mpc": ours, "the rival PID": rival}, figure)
    errors = [pid.error_and_move(*each, signals)[0] for each in (ours, rival)]
    return min(errors[0] / errors[1], WORST)


def _draw(loop: Loop, signals: Signals, runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, units = Figure((8 * loop.size, 6), layout="constrained"), loop.units
    times = units.sample_time * np.arange(len(signals.noise))
    for i, (top, bottom) in enumerate(figure.subplots(2, loop.size, sharex=True, squeeze=False).T):
        top.plot(times, units.reading(signals.setpoints)[:, i], "k--", lw=1, label="setpoint")
        for name, (true, actions) in runs.items():
            label = "{}: error {:.3g}%, move {:.2g}%".format(
                name, *pid.error_and_move(true, actions, signals)
            )
            top.plot(times, units.reading(true)[:, i], label=label)
            bottom.plot(times, units.action(actions)[:, i], lw=1)
        for step in np.flatnonzero(np.diff(signals.loads[:, i])):
            top.axvline(times[step + 1], color="grey", ls=":")
        top.set(ylabel=f"true y{i + 1}", title="The load steps at the dotted lines")
        bottom.set(xlabel="time", ylabel=f"u{i + 1}")
        top.legend(fontsize="small")
    figure.savefig(path)


def groups(draw: Draw) -> list[str]:
    return [draw.family, f"{'the nine' if draw.family in TEXTBOOK else 'the others'}, {draw.data}"]


BED = Bed(
    "loops",
    "the mean absolute error over the rival PID's",
    *(draws, train, warm_up, judge, groups),
    good=1.0,
    bad=1.5,
    failure=WORST,
    relative=True,
)

if __name__ == "__main__":
    main(BED, __doc__)
