"""The Shell heavy oil fractionator: three outputs in bands, and a reflux duty to keep low.

The model and the demands are those of Prett and Morari, The Shell Process Control Workshop (1987).
All signals count from their rest, in the paper's scaled units. The sensors' noise is our own.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linprog
from scipy.signal import lfilter

import torchkrl
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import Array, Loop, Signals, Units, lags, plant_of, sampled

# The gain, lag and dead time in minutes. The rows are the top and the side end points, and the
# bottoms reflux temperature. The columns are the top and the side draws, the bottoms reflux duty,
# and then the two reflux duties that disturb it.
PATHS = np.array(
    [
        [(4.05, 50, 27), (1.77, 60, 28), (5.88, 50, 27), (1.20, 45, 27), (1.44, 40, 27)],
        [(5.39, 50, 18), (5.72, 60, 14), (6.90, 40, 15), (1.52, 25, 15), (1.83, 20, 15)],
        [(4.38, 33, 20), (4.42, 44, 22), (7.20, 19, 0), (1.14, 27, 0), (1.26, 32, 0)],
    ]
)
MINUTES, NOISE, END_POINT, COLDEST = 4.0, 0.002, 0.005, -0.5
# Both disturbances step to each of these in turn, for so many steps.
UPSETS, SEGMENT = (0.0, 0.5, -0.5), 300


def fractionator(seed: int) -> Loop:
    """A bed counts in percent of the actions' range, which is 1."""
    transfers = [[lags([lag], late, gain) for gain, lag, late in row[:3]] for row in PATHS]
    units = Units(np.zeros(3), np.full(3, 0.01), np.full(3, -0.5), np.ones(3), MINUTES)
    return Loop("shell", seed, transfers, plant_of(transfers, MINUTES), 17.0, 100 * NOISE, units)


def disturbed(upsets: Array) -> Array:
    """What they add to the outputs."""
    added = np.zeros((len(upsets), 3))
    for output, column in np.ndindex(3, 2):
        gain, lag, late = PATHS[output, 3 + column]
        b, a, delay = sampled(lags([lag], late, gain), MINUTES)
        added[:, output] += lfilter(np.r_[np.zeros(delay), b], a, upsets)
    return added


def least_duty(upset: float) -> float:
    """At rest on the true gains."""
    gains, added = PATHS[:, :3, 0], upset * PATHS[:, 3:, 0].sum(1)
    room = np.r_[END_POINT - added[:2], added + np.array([END_POINT, END_POINT, -COLDEST])]
    return linprog([0, 0, 1], np.r_[gains[:2], -gains], room, bounds=(-0.5, 0.5)).fun


def trial(seed: int, folder: Path) -> Array:
    """For each upset: the end points' worst excess and that at rest, the coldest, and the duty."""
    loop, near = fractionator(seed), [-END_POINT, END_POINT]
    objective = torchkrl.Track(
        band={"y1": near, "y2": near, "y3": [COLDEST, None]},
        preferred={"u3": -0.5},
        max_move=[0.05 * MINUTES] * 3,
    )
    log = torchkrl.Log(**write_log(loop, "bump", folder / "log.csv"))
    policy = torchkrl.train(torchkrl.GPMPC(), log, objective=objective, progress=False).policy()
    added = disturbed(np.repeat(UPSETS, SEGMENT))
    noise = 100 * (added + np.random.default_rng(seed).normal(0, NOISE, added.shape))

    def control(seen: Array, time: int) -> Array:
        return loop.units.percent(policy.step(seen / 100, applied=None if time else [0, 0, 0]))

    true, _, actions = loop.run(control, Signals(0 * noise, 0 * noise, noise))
    true, duty = (true / 100 + added).reshape(-1, SEGMENT, 3), actions[:, 2].reshape(-1, SEGMENT)
    excess, rest = (abs(true[..., :2]).max(2) - END_POINT).clip(0), slice(-SEGMENT // 4, None)
    rows = excess.max(1), excess[:, rest].mean(1), true[..., 2].min(1), true[:, rest, 2].mean(1)
    return np.column_stack([*rows, duty[:, rest].mean(1) / 100 - 0.5])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=7400, help="the first")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    logging.disable()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        found = [trial(given.seed + i, Path(folder)) for i in range(given.seeds)]
    print(
        "Medians: end points' excess, at worst and at rest; temperature, coldest and at rest; duty"
    )
    latest = np.max(found, 0)[:, 1]
    for upset, row, worst in zip(UPSETS, np.median(found, 0), latest, strict=True):
        print(f"  upset {upset:4}: {row.round(4)}, where the least duty is {least_duty(upset):.3f}")
        print(f"    The largest excess at rest is {worst:.3f}.")
