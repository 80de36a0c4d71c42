"""The bed's loops against their reports: the true margins, the true overshoot, and changed gains.

The controller is a black box here, which is measured on the true plant. It watches nothing, or it
would adapt to the changed gains.
"""

import argparse
import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.beds import loops, runner
from benchmarks.beds.draws import SEEDS, Draw, generator
from benchmarks.beds.processes import FAMILIES, Array, Loop, Signals, draw_loop
from benchmarks.beds.watching import variant

# In percent of the range. A pulse this small keeps the controller linear.
PULSE = 0.02
# In mean residence times: a pulse's response, a stage of the trial, and the end of that stage.
RESPONSE, STAGE, END = 60, 24, 6
# A loop swings if, in a stage's end, its output goes so much further than its net change. That
# is still stable if it is the second share of what it was half a stage before.
SWING, DECAY = 1.0, 0.7
GAINS = (1.8, 0.5)
RUN_AWAY = ("integrator", "unstable")


class Checks(NamedTuple):
    peak: float
    peak_in_range: bool
    overshoot_in_range: bool
    stable_stronger: bool
    stable_weaker: bool


def smooth(loop: Loop, gain: float = 1.0) -> Loop:
    """With no converter and no stiction, under which any controller hunts."""
    plant = loop.plant._replace(b=gain * loop.plant.b, converter=0.0, stiction=0.0, slip=0.0)
    return replace(loop, plant=plant)


def true_peak(loop: Loop, policy: Any) -> float:
    """Of the sensitivity at the actions, by the Fourier transform of a load pulse's response."""
    none, responses = np.zeros((round(RESPONSE * loop.pace), loop.size)), []
    calm = loops.follow(smooth(loop), policy, Signals(none, none, none))[1]
    for pulse in np.eye(loop.size):
        loads = np.r_[none[:1], PULSE * pulse[None], none[2:]]
        actions = loops.follow(smooth(loop), policy, Signals(none, loads, none))[1]
        responses.append(((actions - calm) * loop.plant.slope(0) + loads) / PULSE)
    if abs(np.array(responses)[:, -len(none) // 10 :]).max() > 0.5:
        return np.inf
    spectrum = np.fft.rfft(responses, 8 * len(none), axis=1).swapaxes(0, 1)
    return np.linalg.norm(spectrum, 2, (1, 2)).max()


def true_overshoots(loop: Loop, policy: Any, report: dict[str, Any]) -> Array:
    """In percent, of the report's own steps, with the sensors' noise."""
    ends = [[step[end] for step in report["steps"].values()] for end in ("from", "to")]
    starts, goal = (np.array(ends) - loop.units.zero) / loop.units.scale
    before, after, found = round(STAGE * loop.pace), max(3 * report["horizon"] // 2, 40), []
    noise = generator(loop.family, loop.seed, "overshoot").normal(size=(before + after, loop.size))
    for i, start in enumerate(starts):
        wanted = np.tile(goal, (len(noise), 1))
        wanted[:before, i] = start
        true = loops.follow(loop, policy, Signals(wanted, 0 * noise, loop.noise * noise))[0]
        found.append(100 * max(((true[before:, i] - goal[i]) / (goal[i] - start)).max(), 0))
    return np.array(found)


def stays_stable(loop: Loop, policy: Any, gain: float) -> bool:
    """Whether its swings die out after each step of the bed's trial, with no noise."""
    trial, length = loop.trial("judging"), round(STAGE * loop.pace)
    rows = (round(loop.pace) + round(6 * loop.pace) * np.arange(5)).repeat(length)
    signals = Signals(trial.setpoints[rows], trial.loads[rows], 0 * trial.loads[rows])
    true = loops.follow(smooth(loop, gain), policy, signals)[0].reshape(5, length, -1)
    end = round(END * loop.pace)
    moves = np.diff([true[:, end : 2 * end], true[:, -end:]], axis=2)
    early, late = (abs(moves).sum(2) - abs(moves.sum(2))).sum(2)
    settled = (late < np.maximum(SWING, DECAY * early)).all()
    # A loop with the wrong sign does not swing. It runs to an end of its range.
    return bool(settled and (abs(true[:, -1] - signals.setpoints[::length]) < 25).all())


def _within(value: float, figure: dict[str, float | None]) -> bool:
    low, high = (np.inf if figure[end] is None else figure[end] for end in ("low", "high"))
    return bool(low <= value <= high)


def check(loop: Loop, policy: Any, report: dict[str, Any]) -> Checks:
    """A loop with several outputs counts by the overshoot of its first."""
    peak, step = true_peak(loop, policy), next(iter(report["steps"].values()))
    return Checks(
        peak,
        _within(peak, report["margins"]["gp_mpc"]["sensitivity_peak"]),
        _within(true_overshoots(loop, policy, report)[0], step["gp_mpc"]["overshoot_percent"]),
        *(stays_stable(loop, policy, gain) for gain in GAINS),
    )


def table(found: dict[Draw, Checks]) -> str:
    rows: dict[str, list[Draw]] = {}
    for draw in found:
        for group in (loops.groups(draw)[1], "all"):
            rows.setdefault(group, []).append(draw)
    lines = [
        "Draws: true peak (median, worst tenth); in the reported range (peak, overshoot); "
        f"open-loop stable plants that stay stable (gain x {GAINS[0]}, x {GAINS[1]})"
    ]
    for group, draws in sorted(rows.items()):
        peaks, *ranges = np.array([found[draw][:3] for draw in draws]).T
        held = np.array([found[draw][3:] for draw in draws if draw.family not in RUN_AWAY])
        lines.append(
            "{:>22}: {:.2f}, {:.2f}; ".format(group, *np.quantile(peaks.clip(max=99), [0.5, 0.9]))
            + "{:.0f}, {:.0f} of {}; ".format(*np.sum(ranges, 1), len(draws))
            + "{}, {} of {}".format(*held.reshape(-1, 2).sum(0), len(held))
        )
    return "\n".join(lines)


def _checked(draw: Draw, run: Path) -> Checks:
    import torchkrl

    if not (run / "summary.json").exists():
        return Checks(np.inf, False, False, False, False)
    report = json.loads((run / "summary.json").read_bytes())["predicted_control"]
    return check(draw_loop(*draw[:2]), variant(torchkrl.load(run), None), report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="quick", choices=loops.SIZES)
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--commit", help="to judge in place of the working tree")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="for training")
    given = parser.parse_args()
    draws = loops.draws(given.size, SEEDS[given.seeds], None)
    draws = [draw for draw in draws if draw.family in given.families]
    which, checks = runner.candidate(loops.BED, given.commit), {}
    runner.run(loops.BED, which, draws, given.jobs)
    sys.path.insert(0, str(which.source))
    logging.disable()
    for draw in draws:
        checks[draw] = _checked(draw, which.result_file(draw).with_name("run"))
        print(draw, checks[draw], file=sys.stderr, flush=True)
    print(table(checks))
