"""EGD beside other LASSO solvers, on the same problems to the same lambda, on one thread."""

import argparse
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.measure import added_megabytes, interleaved, processor
from tests.lasso_problems import kernel_problem, relative_gap
from torchkrl import EGD

# problems, rows, columns, kernel width, steps
SIZES = [(100, 40, 340, 0.15, 10), (1, 500, 2000, 0.1, 150), (1, 3000, 3000, 0.07, 200)]
GAP = 1e-9
# Each comparison is given about this long, within these numbers of rounds.
SECONDS, ROUNDS = 6.0, (3, 31)
Problems = tuple[np.ndarray, np.ndarray, np.ndarray]
Job = Callable[[], np.ndarray]


def make(seed: int, count: int, rows: int, columns: int, width: float, steps: int) -> Problems:
    """Row-major Gaussian columns of unit norm, and the lambda at which each path takes `steps`."""
    rng = np.random.default_rng(seed)
    each = [kernel_problem(rng, rows, columns, width) for _ in range(count)]
    x, y = map(np.stack, zip(*each, strict=True))
    given = torch.as_tensor(x), torch.as_tensor(y)
    before, after = (EGD()(*given, max_steps=most).lam for most in (steps - 1, steps))
    return x, y, ((before + after) / 2).numpy()


def worst_gap(problems: Problems, weights: np.ndarray) -> float:
    x, y, lam = problems
    return max(map(relative_gap, x, y, weights, lam))


def ours(problems: Problems, backend: str, device: str = "cpu") -> Job:
    tensors, solver = [torch.as_tensor(part, device=device) for part in problems], EGD(backend)
    return lambda: solver(*tensors).weights.cpu().numpy()


def on_two_threads(job: Job) -> Job:
    def threaded() -> np.ndarray:
        torch.set_num_threads(2)
        weights = job()
        torch.set_num_threads(1)
        return weights

    return threaded


def peers(problems: Problems) -> dict[str, Job]:
    """The peers are handed column-major input, which they prefer, outside the timing."""
    import celer
    import skglm
    import spams
    from sklearn.linear_model import lars_path

    each = [(np.asfortranarray(x), y, lam) for x, y, lam in zip(*problems, strict=True)]

    def by_sklearn(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        options = {"method": "lasso", "max_iter": 10_000, "return_path": False}
        return lars_path(x, y, alpha_min=lam / len(y), **options)[2]

    def by_spams(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        return spams.lasso(y[:, None], D=x, lambda1=lam, numThreads=1).toarray()[:, 0]

    def by_celer(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        # Its gap is relative to |y|^2, and ours to half of that. It has a better dual point than
        # our check, which therefore shows a wider gap than celer has proved.
        return celer.Lasso(lam / len(y), tol=GAP / 2, fit_intercept=False).fit(x, y).coef_

    def by_skglm(x: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
        # It stops on the error in a correlation. The gap is about that error's share of lam.
        alpha = lam / len(y)
        return skglm.Lasso(alpha, tol=GAP * alpha / 4, fit_intercept=False).fit(x, y).coef_

    def job(solver: Callable[..., np.ndarray]) -> Job:
        return lambda: np.array([solver(*problem) for problem in each])

    solvers = {"scikit-learn": by_sklearn, "SPAMS": by_spams, "celer": by_celer, "skglm": by_skglm}
    return {name: job(solver) for name, solver in solvers.items()}


def timed(jobs: dict[str, Job]) -> dict[str, float]:
    started = time.perf_counter()
    for job in jobs.values():
        job()
    return interleaved(jobs, int(np.clip(SECONDS / (time.perf_counter() - started), *ROUNDS)))


def compare(problems: Problems) -> None:
    x, y, _ = problems
    jobs = peers(problems) | {"EGD": ours(problems, "numba"), "EGD, torch": ours(problems, "torch")}
    if len(x) > 1:
        jobs["EGD, 2 threads"] = on_two_threads(jobs["EGD"])
    # In the main comparison, the pass and EGD each follow a peer, and find X equally cold.
    main = {"scikit-learn": jobs["scikit-learn"], "pass": lambda: y[:, None] @ x}
    seconds = timed(main | {name: jobs[name] for name in ("SPAMS", "EGD")})
    best = min(seconds["scikit-learn"], seconds["SPAMS"])
    print(f"{'':16}{'ms':>9}{'lead':>8}{'passes':>9}{'worst gap':>11}{'+MB':>7}")
    for name, job in jobs.items():
        started, weights = time.perf_counter(), job()
        if name not in seconds:  # A second is long enough to need no repeat.
            once = time.perf_counter() - started
            seconds[name] = once if once > 1 else interleaved({name: job}, 3)[name]
        memory = f"{added_megabytes(job):7.1f}" if name in ("scikit-learn", "SPAMS", "EGD") else ""
        print(
            f"{name:16}{1000 * seconds[name]:9.2f}{best / seconds[name]:8.2f}"
            f"{seconds[name] / seconds['pass']:9.1f}{worst_gap(problems, weights):11.0e}{memory}",
            flush=True,
        )


def growth(seed: int) -> None:
    """The matrices take 8, 80 and 800 MB, so only the first is likely to fit the CPU's cache."""
    print("\n500 rows, 150 steps, ten times the columns")
    jobs = {m: ours(make(seed, 1, 500, m, 0.1, 150), "numba") for m in (2000, 20_000, 200_000)}
    for sizes in ((2000, 20_000), (20_000, 200_000)):
        few, many = timed({size: jobs[size] for size in sizes}).values()
        small, large = (added_megabytes(jobs[size]) for size in sizes)
        print(f"from {sizes[0]}: {many / few:.1f} times the time, {large / small:.1f} the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    seed = parser.parse_args().seed
    warnings.simplefilter("ignore")  # A peer that does not converge shows it in its gap.
    print(processor())
    print("lead: times as fast as the faster of scikit-learn and SPAMS")
    print("passes: the time, in products of X with one vector")
    torch.set_num_threads(1)
    for compile_first in peers(make(seed, 1, *SIZES[0][1:])).values():
        compile_first()
    with threadpool_limits(1):
        for size in SIZES:
            print("\n{} of {} x {}, width {}, {} steps".format(*size))
            compare(make(seed, *size))
        growth(seed)
