"""EGD on seeded random problems, degenerate and ill-conditioned ones among them, down to lam 0."""

import argparse
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from tests.lasso_problems import FAMILIES, kernel_problem, relative_gap
from torchkrl import EGD, Status

SOLVED, WELL_CONDITIONED = 1e-9, 1e6
# Most of these problems are too small to be screened unasked, so `screened` insists.
BACKENDS = ("numba", "screened", "torch")
FIRST_SEED = 100_000


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    lam: float
    kind: tuple[int, int, float]  # Problems of one kind have paths of about the same length.


def draw(seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    if seed % 2:
        x, y = FAMILIES[rng.integers(len(FAMILIES))](rng)
    else:
        x, y = kernel_problem(rng, *rng.integers([10, 10], [70, 200]), 10 ** rng.uniform(-1, 0))
    depth = rng.choice([0.1, 1e-2, 1e-4, 1e-6, 0, 0])
    return Problem(x, y, depth * np.abs(x.T @ y).max(), (seed % 2, len(x), depth))


def verdict(problem: Problem, weights: np.ndarray, status: int) -> str:
    if status != Status.LAMBDA_MIN:
        return f"says {Status(status).name}"
    # With weights near 1e8, this check's own rounding in float64 would exceed the gap.
    gap = relative_gap(*(np.longdouble(part) for part in (*problem[:2], weights, problem.lam)))
    # At the threshold, the solver's gap and this one differ by their rounding.
    return "solved" if gap < SOLVED else "solved to 1e-8" if gap < 10 * SOLVED else "WRONG"


def verdicts(problems: list[Problem], backend: str, device: str = "cpu") -> list[str]:
    """Torch takes each kind as one batch, padded with columns of zeros."""
    if backend == "screened":
        with mock.patch("torchkrl.lasso.numba_backend.SCREENED_ENTRIES", 0):
            return verdicts(problems, "numba")
    batches, found = defaultdict(list), [""] * len(problems)
    for i, problem in enumerate(problems):
        batches[problem.kind if backend == "torch" else i].append(i)
    for batch in batches.values():
        xs, ys, lams, _ = zip(*(problems[i] for i in batch), strict=True)
        widest = max(x.shape[1] for x in xs)
        padded = [np.pad(x, ((0, 0), (0, widest - x.shape[1]))) for x in xs]
        given = (torch.tensor(np.array(part), device=device) for part in (padded, ys, lams))
        result = EGD(backend)(*given)
        answers = zip(batch, xs, result.weights.cpu().numpy(), result.status.tolist(), strict=True)
        for i, x, weights, status in answers:
            found[i] = verdict(problems[i], weights[: x.shape[1]], status)
    return found


def float32_gap(problem: Problem) -> float:
    single = [torch.tensor(part, dtype=torch.float32) for part in problem[:2]]
    weights = EGD()(*single, problem.lam).weights
    return relative_gap(*(part.double().numpy() for part in (*single, weights)), problem.lam)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    given = parser.parse_args()
    torch.set_num_threads(1)
    problems = [draw(seed) for seed in range(given.seed, given.seed + given.problems)]
    well = [np.linalg.cond(problem.x) < WELL_CONDITIONED for problem in problems]
    wrong = 0
    for backend in given.backend:
        found = verdicts(problems, backend)
        wrong += found.count("WRONG")
        for (below, outcome), count in sorted(Counter(zip(well, found, strict=True)).items()):
            condition = "below" if below else "above"
            print(f"{backend:9}condition number {condition} 1e6: {count:6} {outcome}", flush=True)
    gaps = [
        float32_gap(problem)
        for problem, below in zip(problems, well, strict=True)
        if below and problem.lam > 0 and problem.kind[2] >= 0.01
    ]
    print(f"float32, lam >= 0.01 lam_0: median gap {np.median(gaps):.0e}, worst {max(gaps):.0e}")
    raise SystemExit(f"{wrong} answers were wrong." if wrong else 0)
