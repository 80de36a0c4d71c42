"""Seeded LASSO problems, and an optimality check that shares no code with the solver."""

from fractions import Fraction

import numpy as np
from scipy.spatial.distance import cdist


def generic(rng):
    rows, columns = rng.integers(5, 30), rng.integers(5, 60)
    return rng.normal(size=(rows, columns)), rng.normal(size=rows)


def repeated_columns(rng):
    x, y = generic(rng)
    columns = np.hstack([x, x[:, ::2], -x[:, ::3], np.zeros((len(x), 3))])
    return rng.permutation(columns, axis=1), y


def exact_ties(rng):
    rows = rng.integers(2, 12)
    x = np.hstack([np.eye(rows), np.tri(rows), np.ones((rows, 1))])
    return x[:, : rng.integers(rows, 2 * rows + 2)], rng.choice([-2.0, 1.0, 2.0], rows)


def zeros_and_ones(rng):
    rows, columns = rng.integers(3, 15), rng.integers(3, 40)
    return rng.integers(0, 2, (rows, columns)) * 1.0, rng.integers(-2, 4, rows) * 1.0


def wide_kernels(rng):
    rows, dims = rng.integers(5, 30), rng.integers(1, 3)
    points = rng.uniform(-1, 1, (rows, dims))
    centres = np.vstack([points, rng.uniform(-1, 1, (10 * rows, dims))])
    distance = ((points[:, None] - centres) ** 2).sum(-1)
    x = np.exp(-distance / (2 * rng.uniform(0.3, 2) ** 2))
    return x, np.sin(4 * points[:, 0]) + 0.1 * rng.normal(size=rows)


def kernel_problem(rng, rows, columns, width):
    """Gaussian columns of unit norm on the square, and a noisy wave."""
    points, centres = rng.uniform(-1, 1, (rows, 2)), rng.uniform(-1, 1, (columns, 2))
    x = np.exp(cdist(points, centres, "sqeuclidean") / (-2 * width**2))
    y = np.sin(4 * points[:, 0]) * np.cos(3 * points[:, 1]) + 0.1 * rng.normal(size=rows)
    return x / np.linalg.norm(x, axis=0), y


def zero_targets(rng):
    x, y = generic(rng)
    return x, 0 * y


def one_row(rng):
    return rng.integers(-3, 4, (1, 9)) * 1.0, rng.normal(size=1)


def extreme_scales(rng):
    x, y = rng.choice([generic, repeated_columns, zeros_and_ones])(rng)
    return x * 10.0 ** rng.choice([-8, 0, 8]), y * 10.0 ** rng.choice([-8, 0, 8])


FAMILIES = [
    generic,
    repeated_columns,
    exact_ties,
    zeros_and_ones,
    wide_kernels,
    zero_targets,
    one_row,
    extreme_scales,
]


def relative_gap(x, y, weights, lam, penalty=1.0):
    """Primal minus dual objective over |y|^2 / 2; at lam = 0, max |X'r| / lam_0."""
    lam_0 = np.abs(x.T @ y / penalty).max()
    if lam_0 == 0:
        return np.abs(weights).max()
    residual = y - x @ weights
    largest = np.abs(x.T @ residual / penalty).max()
    if lam == 0:
        return largest / lam_0
    dual_point = residual * lam / max(largest, lam)
    primal = residual @ residual / 2 + lam * np.abs(penalty * weights).sum()
    dual = (y @ y - (y - dual_point) @ (y - dual_point)) / 2
    return (primal - dual) / (y @ y / 2)


def exact_solution(x, y, signs, lam, penalty):
    """The LASSO's weights in rational arithmetic, or None if they do not have these signs."""
    x, y, penalty = (np.vectorize(Fraction, [object])(part) for part in (x, y, penalty))
    used, signs, level = signs != 0, signs.astype(int), Fraction(float(lam)) * penalty
    active = x[:, used]
    system = np.column_stack([active.T @ active, active.T @ y - (level * signs)[used]])
    for i in range(len(system)):
        row = system[i] / system[i, i]
        system = system - np.outer(system[:, i], row)
        system[i] = row
    weights = 0 * penalty
    weights[used] = system[:, -1]
    optimal = (abs(x.T @ (y - x @ weights)) <= level).all() and (weights * signs >= 0).all()
    return weights.astype(float) if optimal else None
