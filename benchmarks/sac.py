"""gp_online beside Stable-Baselines3's SAC on Pendulum-v1: what it takes to pass -150."""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3 import SAC

import torchkrl
from benchmarks.control import QUIET, extend
from benchmarks.measure import peak_megabytes
from torchkrl.plots.canvas import panels, save

ENV, GOAL, SEEDS = torchkrl.Gym("Pendulum-v1", eval_copies=100), -150, (4242, 4243, 4244)


class Point(NamedTuple):
    transitions: int
    seconds: float  # CPU time of training alone.
    mean_return: float


def gp_online(seed: int) -> Iterator[Point]:
    run, seconds = None, 0.0
    for transitions in (25, 50, 100, 150, 200, 300):
        started = time.process_time()
        if run is None:
            settings = QUIET | {"seed": seed, "transitions": transitions}
            run = torchkrl.train(torchkrl.GPOnline(), ENV, **settings)
        else:
            extend(run, transitions=transitions)
        seconds += time.process_time() - started
        yield Point(transitions, seconds, float(run.evaluate(100)["eval_return"]))


def sac(seed: int) -> Iterator[Point]:
    model, seconds = SAC("MlpPolicy", ENV.id, 1e-3, seed=seed, device="cpu"), 0.0

    def act(observations: torch.Tensor) -> torch.Tensor:
        return torch.tensor(model.predict(observations[0].numpy(), deterministic=True)[0])[None]

    while model.num_timesteps < 10_000:
        started = time.process_time()
        model.learn(200, reset_num_timesteps=False)
        seconds += time.process_time() - started
        if model.num_timesteps < 3000 and model.num_timesteps % 1000 != 200:
            continue  # Far from the goal, where evaluation would cost more than training.
        measures = ENV.evaluate(act, 1, 100, torch.device("cpu"))
        yield Point(model.num_timesteps, seconds, float(measures["eval_return"]))


def first_pass(curve: list[Point]) -> int:
    """The index of the first point above the goal, or else of the last."""
    return next((i for i, point in enumerate(curve) if point.mean_return > GOAL), len(curve) - 1)


def until_passed(points: Iterator[Point]) -> list[Point]:
    """And long enough to draw."""
    curve = []
    for point in points:
        curve.append(point)
        if curve[first_pass(curve)].mean_return > GOAL and point.transitions >= 100:
            break
    return curve


def draw(curves: dict[str, list[list[Point]]], path: Path) -> None:
    figure, axes = panels(2, sharey=True)
    for column, label in enumerate(("transitions", "CPU seconds of training")):
        for colour, (name, runs) in enumerate(curves.items()):
            for curve in runs:
                style = {"color": f"C{colour}", "marker": "o", "markevery": [first_pass(curve)]}
                (line,) = axes[column].semilogx(*np.array(curve).T[[column, 2]], **style, alpha=0.7)
            line.set_label(name)
        axes[column].axhline(GOAL, color="0.3", ls=":", label=str(GOAL))
        axes[column].set_xlabel(label)
        axes[column].xaxis.set_major_formatter("{x:g}")
        axes[column].grid(alpha=0.3)
    axes[0].set_ylabel("mean return of 100 episodes")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"{ENV.id}: {len(SEEDS)} seeds of each; dots mark the first pass of {GOAL}")
    save(figure, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default="outputs/sac.png")
    path = parser.parse_args().figure
    torch.set_num_threads(1)
    for method in (gp_online, sac):
        next(method(0))  # Imports are no part of training.
    curves: dict[str, list[list[Point]]] = {"gp_online": [], "SAC": []}
    for seed in SEEDS:
        for method, (name, runs) in zip((gp_online, sac), curves.items(), strict=True):
            runs.append(until_passed(method(seed)))
            print(f"{name}, seed {seed}: {[tuple(point) for point in runs[-1]]}", flush=True)
    for column, label in enumerate(("transitions", "CPU seconds")):
        ours, theirs = (
            statistics.median(curve[first_pass(curve)][column] for curve in runs)
            for runs in curves.values()
        )
        print(f"median {label}: {ours:.4g} against {theirs:.4g}, {theirs / ours:.1f} times less")
    print(f"peak memory of both: {peak_megabytes():.0f} MB")
    draw(curves, path)
