"""Kernel TD's speed, in imports of torch and in bare steps of Gymnasium's Pendulum-v1."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch

import torchkrl
from benchmarks.measure import interleaved, peak_megabytes, processor

STEPS, ROUNDS = 20_000, 3
MAIN = ["-m", "torchkrl", "learner=kernel_td", "kernel=multi_gauss"]
QUIET = {"eval_episodes": 0, "progress": False}


def bare_step_seconds() -> float:
    """Without the wrappers that `make` adds, which would flatter the comparison."""
    env, action = gymnasium.make("Pendulum-v1").unwrapped, np.zeros(1, np.float32)
    env.reset(seed=0)

    def steps() -> None:
        for _ in range(STEPS):
            env.step(action)

    return interleaved({"steps": steps}, 1)["steps"] / STEPS


def main_command(device: str) -> None:
    """A first run of each fills the caches, and is not counted."""
    summaries = []

    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def command() -> None:
        with tempfile.TemporaryDirectory() as folder:
            python(*MAIN, f"device={device}", f"hydra.run.dir='{folder}'")
            summaries.append(json.loads(Path(folder, "summary.json").read_text()))

    seconds = interleaved({"unit": lambda: python("-c", "import torch"), "whole": command}, ROUNDS)
    seconds["training"] = statistics.median(run["train_seconds"] for run in summaries[1:])
    print(f"import torch                   {seconds['unit']:6.2f} s")
    for name in ("training", "whole"):
        ratio = seconds[name] / seconds["unit"]
        print(f"main command, {name:16} {seconds[name]:6.2f} s   {ratio:.2f} imports")
    print(f"main command, score            {summaries[-1]['score'][0]:6.3f}")


def transition(**settings: object) -> None:
    learner = torchkrl.KernelTD(kernel=torchkrl.Gaussians([0.08, 0.11, 0.15]))
    steps, costs = [bare_step_seconds()], []
    for _ in range(ROUNDS):
        summary = torchkrl.train(learner, torchkrl.Pendulum(), **QUIET, **settings).summary
        costs.append(summary["train_seconds"] / sum(summary["transitions"]))
        steps.append(bare_step_seconds())
    step, cost = statistics.median(steps), statistics.median(costs)
    label = f"a transition, {settings['replicas']} replicas"
    print(f"a bare step                    {1e6 * step:6.2f} us")
    print(f"{label:30} {1e6 * cost:6.2f} us  {cost / step:.2f} steps")
    print(f"peak memory                    {peak_megabytes():6.0f} MB")


def pruning(device: str) -> None:
    """The time of one replica's episode, over the 200 episodes before each mark."""
    for every in (25, None):
        learner = torchkrl.KernelTD(prune_every=every)
        settings = {"episodes": 3000, "replicas": 10, "eval_every": 100, "device": device}
        metrics = torchkrl.train(learner, torchkrl.Pendulum(), **QUIET, **settings).metrics
        episodes = metrics.column("episodes")[:, 0].tolist()
        seconds, features = metrics.column("train_seconds")[:, 0], metrics.column("features")
        costs = []
        for mark in (300, 3000):
            start, end = episodes.index(mark - 200), episodes.index(mark)
            costs.append((seconds[end] - seconds[start]) / (200 * settings["replicas"]))
            label = f"episode {mark}, {'pruned' if every else 'not pruned'}"
            print(
                f"{label:30} {1e6 * costs[-1]:6.0f} us  {costs[-1] / costs[0]:.2f} times, "
                f"{features[end].mean():.0f} features"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    given, started = parser.parse_args(), time.perf_counter()
    main_command(given.device)
    torch.set_num_threads(1)  # A Gymnasium step has one as well.
    transition(**vars(given))
    pruning(given.device)
    print(f"{processor()}, {time.perf_counter() - started:.0f} s in all")
