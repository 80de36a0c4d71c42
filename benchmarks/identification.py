"""Models from logs: three public `records` beside peers, `dead_times`, and the `growth` of the time
with the rows and the `readings`.

The records are tanks.csv, silverbox.csv and emps.csv from nonlinearbenchmark.org, in --data.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import least_squares
from scipy.signal import lfilter, lfiltic

import torchkrl
from benchmarks.measure import peak_megabytes
from benchmarks.processes import Drum, Spring, Tank, Valve

Array = np.ndarray
Simulate = Callable[[Array, Array], Array]
GIVEN = 50


def ours(u: Array, y: Array, direct: bool) -> Callable:
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame({"u": u, "y": y}).to_csv(path := Path(folder, "log.csv"), index=False)
        log = torchkrl.Log(path=path, state="y", action="u", feedthrough=["u"] * direct)
        run = torchkrl.identify(log, progress=False)
    print(f"    {run.summary['memory']}, {len(run.summary['warnings'])} warnings")
    return run.model().simulate


def linear(u: Array, y: Array, direct: bool, order: int = 2) -> Simulate:
    """A transfer function fitted to the whole run, from the one-step fit."""

    def run(p: Array, given: Array, inputs: Array) -> Array:
        a, b = np.r_[1, p[:order]], np.r_[[0] * (not direct), p[order:-1]]
        start = lfiltic(b, a, given[::-1] - p[-1], inputs[len(given) - 1 :: -1] - u.mean())
        return np.r_[given, lfilter(b, a, inputs[len(given) :] - u.mean(), zi=start)[0] + p[-1]]

    past = [np.roll(y.mean() - y, lag + 1) for lag in range(order)]
    past += [np.roll(u - u.mean(), lag) for lag in range(not direct, order + 1)]
    first = np.linalg.lstsq(np.array(past).T[order:], (y - y.mean())[order:])[0]
    best = least_squares(lambda p: run(p, y[:GIVEN], u) - y, np.r_[first, y.mean()]).x
    return lambda given, inputs: run(best, given, inputs)


def polynomial(u: Array, y: Array, direct: bool) -> Simulate:
    """sysidentpy's FROLS: cubic terms in three lags, as many as its information criterion keeps."""
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    model = FROLS(
        ylag=3, xlag=3, n_info_values=20, estimator=LeastSquares(), basis_function=Polynomial(3)
    )
    model.fit(X=np.roll(u, -direct)[:, None], y=y[:, None])

    def simulate(given: Array, inputs: Array) -> Array:
        first = len(given) - model.max_lag
        run = model.predict(X=np.roll(inputs, -direct)[first:, None], y=given[first:, None])
        return np.r_[given[:first], run[:, 0]]

    return simulate


def load(folder: Path) -> dict[str, tuple]:
    """For each record: its training rows, whether its input acts at once, its tests, their unit."""
    tanks = (
        pd.read_csv(folder / "tanks.csv")[["uEst", "yEst", "uVal", "yVal"]].dropna().to_numpy().T
    )
    box = pd.read_csv(folder / "silverbox.csv")[["V1", "V2"]].to_numpy().T
    split = 40_650 + (127_400 - 40_650) * 3 // 4
    tests = {"multisine": box[:, split:127_400], "arrow": box[:, 100:40_575]}
    emps = pd.read_csv(folder / "emps.csv")[["uEst", "yEst", "uVal", "yVal"]].to_numpy().T
    return {
        "tanks": (tanks[:2], False, {"test": tanks[2:]}, 1),
        "silverbox": (box[:, 40_650:split], True, tests, 1000),
        "emps": (emps[:2], False, {"test": emps[2:]}, 1),
    }


def records(given: argparse.Namespace) -> None:
    for method in (ours, linear, polynomial)[: None if given.peers else 1]:
        for name, (training, direct, tests, unit) in load(given.data).items():
            started = time.process_time()
            simulate = method(*training, direct)
            seconds = time.process_time() - started
            print(f"{name}, {method.__name__}: {seconds:.1f} s, {peak_megabytes():.0f} MB so far")
            for label, (u, y) in tests.items():
                options = {"interval": 0.95} if method is ours else {}
                run, *ends = np.reshape(simulate(y[:GIVEN], u, **options), (-1, len(y)))[:, GIVEN:]
                rmse, y = unit * np.sqrt(np.mean((run - y[GIVEN:]) ** 2)), y[GIVEN:]
                cover = f", cover {np.mean((ends[0] <= y) & (y <= ends[1])):.1%}" if ends else ""
                print(f"    {label}: RMSE {rmse:.3g}{cover}", flush=True)


def growth(given: argparse.Namespace) -> None:
    training, direct, *_ = load(given.data)["silverbox"]
    for rows in (650, 6500, 65_000):
        started = time.process_time()
        ours(*training[:, :rows], direct)
        print(f"{rows} rows: {time.process_time() - started:.1f} s", flush=True)


def readings(given: argparse.Namespace) -> None:
    """600 rows of a random linear plant with four inputs, each with a dead time, and a load."""
    for size in (1, 20):
        rng, inputs = np.random.default_rng(given.seed), min(size, 4)
        a = np.diag(rng.uniform(0.7, 0.9, size)) + rng.normal(size=(size, size)) * 0.05 / size**0.5
        b, dead = 0.1 * rng.normal(size=(size, inputs)), rng.integers(6, size=inputs)
        u, x = rng.uniform(-1, 1, (60, inputs)).repeat(10, 0), np.zeros((601, size))
        for row, load in enumerate(1e-3 * rng.normal(size=(600, size)).cumsum(0)):
            x[row + 1] = a @ x[row] + b @ u[(row - dead).clip(0), range(inputs)] + load
        state, action = [f"y{i}" for i in range(size)], [f"u{i}" for i in range(inputs)]
        table = pd.DataFrame(
            np.c_[x[:-1] + 0.01 * rng.normal(size=(600, size)), u], columns=state + action
        )
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(path := Path(folder, "log.csv"), index=False)
            started = time.process_time()
            run = torchkrl.identify(
                torchkrl.Log(path=path, state=state, action=action), progress=False
            )
        seconds, true = (
            time.process_time() - started,
            np.linalg.solve(np.eye(size) - a, b).T.ravel(),
        )
        error = np.abs(run.model().describe().gain - true).mean() / np.abs(true).mean()
        print(
            f"{size} readings: {seconds:.1f} s, {peak_megabytes():.0f} MB, gain error {error:.1%}",
            flush=True,
        )


def dead_times(given: argparse.Namespace) -> None:
    right = 0
    for seed in range(given.seed, given.seed + given.seeds):
        kind = (Tank, Valve, Drum, Spring)[seed % 4]
        plant = kind(dead_time=int(np.random.default_rng(seed).integers(16)))
        with tempfile.TemporaryDirectory() as folder:
            summary = torchkrl.identify(plant.log(folder, seed), progress=False).summary
        right += abs(summary["memory"]["dead_time"]["u"] - plant.dead_time) <= 1
        print(f"  {plant}: {summary['memory']}, {summary['free_run_rmse']['y']:.3g}", flush=True)
    print(f"within one step in {right} of {given.seeds} logs")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (records, dead_times, growth, readings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=jobs)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--seed", type=int, default=7100, help="the first")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in arguments.names:
        jobs[name](arguments)
