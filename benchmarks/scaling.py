"""Time and memory of each learner, at ten times a budget and at ten times the replicas.

With --cores, how much sooner the GP learners finish five replicas for each core than on one core.
"""

import argparse
import tempfile
import time
from functools import partial

import torch

import torchkrl as krl
from benchmarks.control import QUIET
from benchmarks.measure import in_new_process, interleaved
from benchmarks.processes import Valve
from torchkrl.learners import Identification
from torchkrl.parallel import WORKERS

# Each learner's environment, and a budget.
CASES = [
    (krl.KernelTD, krl.Pendulum, "episodes", 300),
    (krl.ResidualTD, krl.Pendulum, "episodes", 300),
    (krl.SparseLSTD, krl.Pendulum, "episodes", 300),
    (krl.IncrementalLSTD, krl.Pendulum, "episodes", 300),
    (krl.GridTD, krl.Pendulum, "episodes", 300),
    (krl.KernelQ, krl.Gym, "transitions", 5000),
    (krl.GPPolicyIteration, krl.ParkOnHill, "transitions", 50),
    (krl.GPOnline, krl.Gym, "transitions", 200),
    (krl.GPMPC, krl.Gym, "transitions", 200),
    (Identification, krl.Log, "transitions", 400),
]


def train(learner: type, kind: type, unit: str, budget: int, replicas: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env = Valve(2).log(folder, 0, budget + 1) if kind is krl.Log else kind()
        krl.train(learner(), env, transitions=50, **QUIET)  # Imports are no part of training.
        started = time.process_time()
        krl.train(learner(), env, replicas=replicas, **{unit: budget}, **QUIET)
        return time.process_time() - started


def cores(learner: type, env: type, unit: str, budget: int) -> None:
    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        krl.train(learner(), env(), replicas=5 * most, **{unit: budget}, **QUIET)

    most, WORKERS.start_seconds = torch.get_num_threads(), 0  # They start in the round of warm-up.
    seconds = interleaved({"one": partial(on, 1), "all": partial(on, most)}, 1)
    print(f"{learner.name}: {seconds['one'] / seconds['all']:.2f} times on {most} cores")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", metavar="LEARNER")
    parser.add_argument("--cores", action="store_true")
    given = parser.parse_args()
    cases = [case for case in CASES if case[0].name in given.learners or not given.learners]
    if given.cores:
        for case in cases:
            if case[0].name.startswith("gp_"):
                cores(*case)
    else:
        print("CPU seconds and peak MB: the budget, 10 times the budget, 10 replicas")
        for *case, budget in cases:
            sizes = (budget, 1), (10 * budget, 1), (budget, 10)
            costs = [in_new_process(train, *case, *size) for size in sizes]
            cells = (f"{s:7.2f} s (x{s / costs[0][0]:4.1f}) {mb:5.0f} MB" for s, mb in costs)
            print(f"{case[0].name:20}", *cells, flush=True)
