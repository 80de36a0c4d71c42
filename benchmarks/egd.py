"""EGD beside scikit-learn and SPAMS, on the same problems to the same lambda."""

import argparse
from collections.abc import Callable

import numpy as np
import spams
import torch
from sklearn.linear_model import lars_path
from threadpoolctl import threadpool_limits

from benchmarks.measure import added_megabytes, interleaved
from tests.lasso_problems import kernel_problem, relative_gap
from torchkrl import EGD

# problems, rows, columns, kernel width, steps
SIZES = [(100, 40, 340, 0.15, 10), (1, 500, 2000, 0.1, 150), (1, 3000, 3000, 0.07, 200)]
PEERS = ("scikit-learn", "SPAMS")
Problems = tuple[np.ndarray, np.ndarray, np.ndarray]
Job = Callable[[], np.ndarray]


def make(seed: int, count: int, rows: int, columns: int, width: float, steps: int) -> Problems:
    """Row-major Gaussian columns of unit norm, and the lambda at which each path takes `steps`."""
    rng = np.random.default_rng(seed)
    each = [kernel_problem(rng, rows, columns, width) for _ in range(count)]
    x, y = map(np.stack, zip(*each, strict=True))
    knots = EGD()(torch.tensor(x), torch.tensor(y), max_steps=steps, return_path=True).path_lam
    return x, y, knots[:, -2:].mean(1).numpy()


def ours(problems: Problems, backend: str, device: str = "cpu", threads: int = 1) -> Job:
    tensors = [torch.as_tensor(part, device=device) for part in problems]

    def job() -> np.ndarray:
        torch.set_num_threads(threads)
        weights = EGD(backend)(*tensors).weights.cpu().numpy()
        torch.set_num_threads(1)
        return weights

    return job


def peers(problems: Problems) -> dict[str, Job]:
    """The peers are handed column-major input, which they prefer, outside the timing."""
    each = [(np.asfortranarray(x), y, lam) for x, y, lam in zip(*problems, strict=True)]

    def by_sklearn(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        options = {"method": "lasso", "max_iter": 10_000, "return_path": False}
        return lars_path(x, y, alpha_min=lam / len(y), **options)[2]

    def by_spams(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        return spams.lasso(y[:, None], D=x, lambda1=lam, numThreads=1).toarray()[:, 0]

    return {
        "scikit-learn": lambda: np.array([by_sklearn(*problem) for problem in each]),
        "SPAMS": lambda: np.array([by_spams(*problem) for problem in each]),
    }


def compare(problems: Problems, device: str, rounds: int) -> None:
    jobs = peers(problems) | {"EGD": ours(problems, "numba")}
    if len(problems[0]) > 1:
        jobs["EGD, 2 threads"] = ours(problems, "numba", threads=2)
    jobs[f"EGD, torch on {device}"] = ours(problems, "torch", device)
    seconds = interleaved(jobs, rounds)
    print(f"{'':22}{'ms':>9}{'x sklearn':>11}{'x faster peer':>15}{'worst gap':>11}{'+MB':>7}")
    for name, job in jobs.items():
        x, y, lam = problems
        gap = max(map(relative_gap, x, y, job(), lam))
        sklearn, best = seconds["scikit-learn"], min(seconds[peer] for peer in PEERS)
        print(
            f"{name:22}{1000 * seconds[name]:9.2f}{sklearn / seconds[name]:11.1f}"
            f"{best / seconds[name]:15.2f}{gap:11.0e}{added_megabytes(job):7.1f}"
        )


def growth(seed: int, rounds: int) -> None:
    """The matrices take 8, 80 and 800 MB, so only the first is likely to fit the CPU's cache."""
    print("\n500 rows, 150 steps, ten times the columns")
    for sizes in ((2000, 20_000), (20_000, 200_000)):
        jobs = {m: ours(make(seed, 1, 500, m, 0.1, 150), "numba") for m in sizes}
        few, many = interleaved(jobs, rounds).values()
        small, large = map(added_megabytes, jobs.values())
        print(f"from {sizes[0]}: {many / few:.1f} times the time, {large / small:.1f} the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="where the torch back end runs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        for size in SIZES:
            print("\n{} of {} x {}, width {}, {} steps".format(*size))
            compare(make(arguments.seed, *size), arguments.device, arguments.rounds)
        growth(arguments.seed, arguments.rounds)
