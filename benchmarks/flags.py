"""Whether `gp_online` warns of the runs that fail, and is quiet about those that do not."""

import argparse
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

import torchkrl as krl
from benchmarks import plants
from benchmarks.faults import Delayed, Hidden, Noisy, Sentinel, Stop
from torchkrl.training.run import Run


class Trial(NamedTuple):
    """A run fails its task with a return below `enough`."""

    make: Callable[[], Any]
    transitions: int
    enough: float

    def wrapped(self, wrapper: Callable[..., Any], *settings: Any) -> "Trial":
        return self._replace(make=lambda: wrapper(self.make(), *settings))


PENDULUM = Trial(lambda: gymnasium.make("Pendulum-v1"), 100, -250)
CAR = Trial(lambda: gymnasium.make("MountainCarContinuous-v0"), 500, 85)
CART = Trial(lambda: gymnasium.make("CartPole-v1"), 300, 450)
# Twice the cost of LQR on the true model.
TANKS, DISH = Trial(plants.Tanks, 300, -4.2), Trial(plants.Dish, 300, -6.0)
HILL = Trial(krl.ParkOnHill, 200, 1.2)
SOUND = {"pendulum": PENDULUM, "car": CAR, "cart": CART, "tanks": TANKS, "dish": DISH, "hill": HILL}
FAULTY = {
    "pendulum, speed hidden": PENDULUM.wrapped(Hidden, [0, 1]),
    "car, speed hidden": CAR.wrapped(Hidden, [0]),
    "cart, speeds hidden": CART.wrapped(Hidden, [0, 2]),
    "dish, speed hidden": DISH.wrapped(Hidden, [0]),
    "pendulum, delay of 3": PENDULUM.wrapped(Delayed, 3),
    "dish, delay of 5": DISH.wrapped(Delayed, 5),
    "cart, delay of 3": CART.wrapped(Delayed, 3),
    "tanks, delay of 8": TANKS.wrapped(Delayed, 8),
    "pendulum, noise": PENDULUM.wrapped(Noisy, [0.3, 0.3, 1.5]),
    "cart, noise": CART.wrapped(Noisy, [0.05, 0.3, 0.05, 0.4]),
    "dish, noise": DISH.wrapped(Noisy, [15, 10]),
    "pendulum, spikes": PENDULUM.wrapped(Noisy, [0.003, 0.003, 0.03], 0.1, 200),
    "dish, one -9999": DISH.wrapped(Sentinel, 0, 40),
    "pendulum, a stop": PENDULUM.wrapped(Stop, 0.3, 0.5, np.sin),
    "dish, a stop": DISH.wrapped(Stop, 100, 0.8),
}


def runs(trials: dict[str, Trial], first_seed: int) -> Iterator[tuple[str, Run, float]]:
    """Thirty runs, each with its return."""
    for name, trial in trials.items():
        for seed in range(first_seed, first_seed + 30 // len(trials)):
            learner, env = (
                (krl.GPPolicyIteration(), trial.make()) if trial is HILL else (krl.GPOnline(), None)
            )
            quiet = {"seed": seed, "eval_episodes": 0, "progress": False}
            run = krl.train(learner, env or trial.make, transitions=trial.transitions, **quiet)
            yield name, run, float(run.evaluate(10)["eval_return"])


def count(trials: dict[str, Trial], seed: int) -> None:
    table = np.zeros((2, 2), int)
    for name, run, value in runs(trials, seed):
        failed, said = value < trials[name].enough, run.summary["warnings"]
        table[int(failed), int(bool(said))] += 1
        print(f"{name}: {value:.1f}{' FAILS' * failed}", [text[:45] for text in said], flush=True)
    for label, row in zip(("pass", "fail"), table, strict=True):
        print(f"{row.sum()} {label}, and {row[1]} of those carry a warning")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sound", "faulty"])
    parser.add_argument("--seed", type=int, default=2026)
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    count(SOUND if given.kind == "sound" else FAULTY, given.seed)
