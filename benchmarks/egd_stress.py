"""EGD on seeded random problems, degenerate and ill-conditioned ones among them, down to lam 0."""

import argparse
from collections import Counter

import numpy as np
import torch

from tests.lasso_problems import FAMILIES, kernel_problem, relative_gap
from torchkrl import EGD, Status

SOLVED, WELL_CONDITIONED = 1e-9, 1e6


def draw(seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    rng = np.random.default_rng(seed)
    if seed % 2:
        x, y = FAMILIES[rng.integers(len(FAMILIES))](rng)
    else:
        x, y = kernel_problem(rng, *rng.integers([10, 10], [70, 200]), 10 ** rng.uniform(-1, 0))
    return x, y, rng.choice([0.1, 1e-2, 1e-4, 1e-6, 0, 0]) * np.abs(x.T @ y).max()


def verdict(x: np.ndarray, y: np.ndarray, lam: float, backend: str) -> str:
    result = EGD(backend)(torch.tensor(x), torch.tensor(y), lam)
    gap = relative_gap(x, y, result.weights.numpy(), lam)
    if result.status != Status.LAMBDA_MIN:
        return f"says {Status(int(result.status)).name}"
    # At the threshold, the solver's gap and this one differ by their rounding.
    return "solved" if gap < SOLVED else "solved to 1e-8" if gap < 10 * SOLVED else "WRONG"


def float32_gap(x: np.ndarray, y: np.ndarray, lam: float) -> float:
    single = [torch.tensor(part, dtype=torch.float32) for part in (x, y)]
    weights = EGD()(*single, lam).weights
    return relative_gap(*(part.double().numpy() for part in (*single, weights)), lam)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=100_000)
    parser.add_argument("--backend", default="numba")
    given = parser.parse_args()
    torch.set_num_threads(1)
    counts, single_gaps = Counter(), []
    for seed in range(given.seed, given.seed + given.problems):
        x, y, lam = draw(seed)
        well = np.linalg.cond(x) < WELL_CONDITIONED
        counts["below 1e6" if well else "above 1e6", verdict(x, y, lam, given.backend)] += 1
        if well and lam > 0.005 * np.abs(x.T @ y).max():
            single_gaps.append(float32_gap(x, y, lam))
    for (condition, outcome), count in sorted(counts.items()):
        print(f"condition number {condition}: {count:6} {outcome}")
    median, worst = np.median(single_gaps), max(single_gaps)
    print(f"float32, lam >= 0.01 lam_0: median gap {median:.0e}, worst {worst:.0e}")
