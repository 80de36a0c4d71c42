"""The loops' models from `identify`: their gains and ranges, warnings, and resonant free runs."""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.beds import loops, pid
from benchmarks.beds.draws import SEEDS, Draw, generator
from benchmarks.beds.process_logs import FORGETTING, KINDS, ROWS, WALK, record
from benchmarks.beds.processes import TEXTBOOK, Array, Loop, Signals, draw_loop
from benchmarks.beds.store import remembered

POOR = ("short", "one_setpoint", "together")
POOR_LOGS, GIVEN, MOST_ARX_ORDER = 40, 50, 30


def poor_draws(first: int) -> list[Draw]:
    kinds, families = (POOR * POOR_LOGS)[:POOR_LOGS], list(TEXTBOOK)
    return [
        Draw("coupled" if kind == "together" else families[i // 3 % len(families)], first + i, kind)
        for i, kind in enumerate(kinds)
    ]


def poor_record(loop: Loop, kind: str) -> tuple[Array, Array]:
    """A historian's first 60 to 150 rows, a loop at one setpoint, or inputs that step alike."""
    rng = generator(loop.family, loop.seed, kind)
    if kind == "short":
        rows = rng.integers(60, 150)
        return tuple(part[:rows] for part in record(loop, "historian"))
    noise, walk, apart = rng.normal(size=(3, ROWS, loop.size))
    loads = lfilter([WALK], [1, 1 / FORGETTING - 1], walk, axis=0)
    signals = Signals(0 * noise, loads, loop.noise * noise)
    if kind == "one_setpoint":
        gains = remembered(pid.calm_gains, loop.family, loop.seed)
        return pid.simulate(loop.plant, loop.rest[0], gains, signals, 0 * noise)[1:]
    steps = (record(loop, "bump")[1] - loop.rest)[:, :1] * rng.uniform(0.5, 1, loop.size)
    actions = loop.rest + steps + rng.choice([0, 0.03, 0.3]) * apart
    return loop.run(lambda _, row: actions[row], signals)[1:]


def true_gains(loop: Loop) -> Array:
    """[input, reading] in the owner's units, at rest. An integrator's is its slope."""
    units, slope = loop.units, loop.plant.slope(0)
    gains = [
        [
            each.numerator[-1] / (each.denominator[-1] or loop.pace * units.sample_time)
            for each in row
        ]
        for row in loop.transfers
    ]
    return (slope * np.array(gains) * units.scale[:, None] * 100 / units.span).T


def arx_error(training: tuple[Array, Array], test: tuple[Array, Array]) -> float:
    """Of the free run of least squares, at the order that does best on the test itself."""
    (y, u), (seen, inputs), errors = (x[:, 0] for x in training), (x[:, 0] for x in test), []
    for order in range(1, MOST_ARX_ORDER + 1):
        lagged = [x[order - k : -k] for x in (y, u) for k in range(1, order + 1)]
        weights = np.linalg.lstsq(np.c_[np.array(lagged).T, np.ones(len(y) - order)], y[order:])[0]
        run = seen.copy()
        for row in range(GIVEN, len(run)):
            past = (x[row - order : row][::-1] for x in (run, inputs))
            run[row] = np.clip(np.r_[*past, 1] @ weights, -1e6, 1e6)
        errors.append(np.sqrt(np.mean((run - seen)[GIVEN:] ** 2)))
    return min(errors)


def _over_arx(loop: Loop, model: Any, training: tuple[Array, Array]) -> float:
    """On other steps, with no load."""
    rng, units = generator(loop.family, loop.seed, "free run"), loop.units
    actions = loop.rest + rng.uniform(-30, 30, (ROWS // 20, 1)).repeat(20, 0)
    noise = loop.noise * rng.normal(size=actions.shape)
    seen = loop.run(lambda _, row: actions[row], Signals(0 * noise, 0 * noise, noise))[1]
    run = (
        model.simulate(units.reading(seen[:GIVEN]), units.action(actions)) - units.zero
    ) / units.scale
    return np.sqrt(np.mean((run - seen)[GIVEN:] ** 2)) / arx_error(training, (seen, actions))


def judge(draw: Draw) -> dict[str, Any]:
    """A loop with several pairs counts by its median pair, but is wrong if any is."""
    import torch

    import torchkrl

    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("ignore")
    loop = draw_loop(*draw[:2])
    units, data = loop.units, (poor_record if draw.data in POOR else record)(loop, draw.data)
    state, action = ([f"{letter}{i + 1}" for i in range(loop.size)] for letter in "yu")
    columns = (
        units.sample_time * np.arange(len(data[0])),
        units.reading(data[0]),
        units.action(data[1]),
    )
    ends = {"action_low": units.low.tolist(), "action_high": (units.low + units.span).tolist()}
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame(np.column_stack(columns), columns=["time", *state, *action])
        table.to_csv(path := Path(folder, "log.csv"), index=False, float_format="%.9g")
        log = torchkrl.Log(path=path, state=state, action=action, time="time", **ends)
        started = time.process_time()
        run = torchkrl.identify(log, progress=False, figures=False)
    seconds, model, true = time.process_time() - started, run.model(), true_gains(loop).ravel()
    table = model.describe(units.reading(0), units.action(loop.rest))
    gain, *ends = (table[key].to_numpy() / true for key in ("gain", "gain_low", "gain_high"))
    expected = {"integrator": "integrates", "unstable": "unstable"}.get(draw.family, "settles")
    return draw._asdict() | {
        "error": np.median(abs(gain - 1)),
        "holds": np.mean((np.min(ends, 0) <= 1) & (np.max(ends, 0) >= 1)),
        "width": np.median(abs(ends[1] - ends[0])),
        "wrong": not ((gain > 0.5) & (gain < 2)).all(),
        "named": (table.behaviour == expected).all(),
        "warned": bool(run.summary["warnings"]),
        "over ARX": _over_arx(loop, model, data) if draw.family == "resonant" else np.nan,
        "seconds": seconds,
        "centres": run.summary["model_rows"][0],
        "warnings": [text[:110] for text in run.summary["warnings"]],
    }


def summary(results: pd.DataFrame) -> str:
    how = {"error": "median", "holds": "mean", "width": "median", "named": "mean"}
    how |= {
        "wrong": "sum",
        "warned": "sum",
        "over ARX": "max",
        "seconds": "median",
        "seed": "count",
    }
    table = results.groupby("data", sort=False).agg(how).rename(columns={"seed": "loops"})
    wrong, good = results[results.wrong], results[~results.wrong & results.data.isin(KINDS)]
    return (
        f"{table.to_string(float_format='{:.3g}'.format)}\n"
        f"Of {len(wrong)} with a gain wrong twofold or in sign, {wrong.warned.sum()} warn.\n"
        f"Of {len(good)} others from ordinary logs, {good.warned.sum()} warn."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="quick", choices=loops.SIZES)
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--skip", type=int, default=0, help="so many seeds, for other plants")
    parser.add_argument("--families", nargs="+", help="only these")
    parser.add_argument("--out", type=Path, help="a CSV file for each loop's result")
    given = parser.parse_args()
    first = SEEDS[given.seeds] + given.skip
    draws = loops.draws(given.size, first, None)
    draws += poor_draws(first)[: 9 if given.size == "quick" else None]
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool() as pool:
        chosen = [draw for draw in draws if draw.family in (given.families or [draw.family])]
        results = pd.DataFrame(pool.map(judge, chosen, 1))
    if given.out:
        results.to_csv(given.out, index=False)
    print(summary(results))
