"""From logs of Pendulum-v1 to controllers: `noisy` logs, a `small` one in C, and `long` logs."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import torch

import torchkrl
from benchmarks.control import QUIET, SEED
from benchmarks.measure import in_new_process
from tests.exported import compiled
from torchkrl.envs.adapt import adapted

ENV = torchkrl.Gym("Pendulum-v1", eval_copies=100)
EPISODE, NOISE = 50, (0.02, 0.1)
COLUMNS = {"state": ["angle", "speed"], "action": "torque", "angles": "angle", "reward": "reward"}
TIMER = """
#include <stdio.h>
#include <time.h>
void torchkrl_act(const double *observation, double *action);
int main(void) {
    double observation[2], action[1];
    clock_t started = clock();
    for (int i = 0; i < 100000; i++) {
        observation[0] = i % 61 / 10.0 - 3, observation[1] = i % 157 / 10.0 - 7.8;
        torchkrl_act(observation, action);
    }
    printf("%.1f", 10.0 * (double)(clock() - started) / CLOCKS_PER_SEC);
}
"""


def random_log(seed: int, rows: int) -> pd.DataFrame:
    env, rng, table = gymnasium.make(ENV.id).unwrapped, np.random.default_rng(seed), []
    for row in range(rows):
        if row % EPISODE == 0:
            (cos, sin, speed), _ = env.reset(seed=int(rng.integers(2**31)))
        sensed, torque = rng.normal([np.arctan2(sin, cos), speed], NOISE), rng.uniform(-2, 2, 1)
        (cos, sin, speed), reward, *_ = env.step(torque)
        table.append([row // EPISODE, *sensed, *torque, reward])
    return pd.DataFrame(table, columns=["episode", "angle", "speed", "torque", "reward"])


def train(path: Path, **settings: object) -> object:
    log = torchkrl.Log(path=path, episode="episode", **COLUMNS)
    return torchkrl.train(torchkrl.GPPolicyIteration(), log, **QUIET, figures=False, **settings)


def noisy(folder: Path) -> None:
    for seed in range(SEED, SEED + 10):
        random_log(seed, 300).to_csv(folder / "noisy.csv")
        run = train(folder / "noisy.csv")
        value = float(run.evaluate(100, ENV)["eval_return"])
        print(f"log {seed}: {value:.1f} in {run.train_seconds:.1f} s", end=", ")
        print(f"{len(run.summary['warnings'])} warnings", flush=True)


def small(folder: Path) -> None:
    source, built, timer = folder / "policy.c", folder / "policy.o", folder / "timer.c"
    timer.write_text(TIMER)
    for seed in range(SEED, SEED + 3):
        random_log(seed, 300).to_csv(folder / "small.csv")
        run = train(folder / "small.csv", out=folder / f"small{seed}")
        cost = torchkrl.export_policy(run.folder, "c", source, max_features=200)
        strict = ["cc", "-std=c99", "-Wall", "-Werror"]
        subprocess.run([*strict, "-c", source, "-o", built], check=True)
        subprocess.run([*strict, "-O2", source, timer, "-lm", "-o", folder / "timer"], check=True)
        microseconds = subprocess.check_output([folder / "timer"], text=True)
        value = _return_of(source.rename(source.with_stem(f"policy{seed}")), run.learner.task)
        print(f"log {seed}: {cost['features']:.0f} features, return {value:.1f}", end=", ")
        print(f"{built.stat().st_size} bytes, {microseconds} us an action", flush=True)


def _return_of(source: Path, task: object) -> float:
    function = compiled(source)

    def act(observations: torch.Tensor) -> torch.Tensor:
        actions = np.empty((observations.shape[1], 1))
        for observation, action in zip(observations[0].numpy(), actions, strict=True):
            function(observation, action)
        return torch.tensor(actions)[None]

    measures = ENV.evaluate(adapted(act, task, ENV.task()), 1, 100, torch.device("cpu"))
    return float(measures["eval_return"])


def _read_and_train(path: Path) -> None:
    train(path)


def long(folder: Path) -> None:
    """Reading and the model report are timed too."""
    frame = random_log(SEED, 1_000_000)
    for rows in (100_000, 1_000_000):
        frame[:rows].to_csv(folder / "long.csv", index=False)
        seconds, megabytes = in_new_process(_read_and_train, folder / "long.csv")
        print(f"{rows:,} rows: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    experiments = {function.__name__: function for function in (noisy, small, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(experiments))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().names or experiments:
            experiments[name](Path(scratch))
