"""Time and memory at ten times each default budget, and at ten times the replicas."""

import argparse
import time

import torchkrl as krl
from benchmarks.control import QUIET
from benchmarks.measure import in_new_process

# Each learner's environment, budget, and default for that budget.
DEFAULTS = [
    (krl.KernelTD, krl.Pendulum, "episodes", 300),
    (krl.ResidualTD, krl.Pendulum, "episodes", 300),
    (krl.SparseLSTD, krl.Pendulum, "episodes", 300),
    (krl.GridTD, krl.Pendulum, "episodes", 300),
    (krl.GPPolicyIteration, krl.ParkOnHill, "transitions", 50),
    (krl.GPOnline, krl.Gym, "transitions", 200),
    (krl.KernelQ, krl.Gym, "transitions", 30_000),
]


def train(learner: type, env: type, settings: dict[str, int]) -> float:
    krl.train(learner(), env(), transitions=10, **QUIET)  # Imports are no part of training.
    started = time.process_time()
    krl.train(learner(), env(), **QUIET, **settings)
    return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", metavar="LEARNER")
    chosen = parser.parse_args().learners
    print("CPU seconds and peak MB: the default, 10 times the budget, 10 replicas")
    for learner, env, unit, budget in DEFAULTS:
        if learner.name in chosen or not chosen:
            sizes = ({unit: budget}, {unit: 10 * budget}, {unit: budget, "replicas": 10})
            costs = [in_new_process(train, learner, env, size) for size in sizes]
            cells = (f"{s:7.1f} s (x{s / costs[0][0]:4.1f}) {mb:5.0f} MB" for s, mb in costs)
            print(f"{learner.name:20}", *cells, flush=True)
