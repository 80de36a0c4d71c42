"""An update of sparse TD as one compiled loop. `incremental.py` is the reference."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl import numba_cache, numba_math
from torchkrl.kernels import KernelExpansion, numba_gaussians
from torchkrl.kernels.expansion import SHARED
from torchkrl.kernels.numba_gaussians import Metric, bind
from torchkrl.lasso import egd
from torchkrl.lasso.numba_backend import descend_slice
from torchkrl.lasso.problem import SOLVED, Problems, Solutions
from torchkrl.learners import numba_td
from torchkrl.learners.numba_td import Matrix, Steps, regression
from torchkrl.numba_math import compiled, over_replicas
from torchkrl.spaces import as_array

Vector = Float[np.ndarray, "entry"]
# The descent's records, which hold arrays here in place of tensors.
ArrayProblems: Any = Problems
ArraySolutions: Any = Solutions


class Rule(NamedTuple):
    """The settings of an update. `residual` columns are k(s) - gamma k(s'), and others k(s)."""

    penalties: Float[np.ndarray, "kind"]
    alpha: float
    residual_ratio: float
    lambda_ratio: float
    residual: bool


class Sums(NamedTuple):
    """A `KernelExpansion`'s arrays."""

    centres: Float[np.ndarray, "replica feature dim"]
    kinds: Int[np.ndarray, "replica feature"]
    weights: Float[np.ndarray, "replica feature"]


@compiled
def descend(
    columns: Matrix, targets: Vector, penalty: Vector, base: Vector, rule: Any
) -> tuple[Vector, bool]:
    """The increments of the weights, and whether they are certified."""
    rows, count = columns.shape
    mask, numbers = np.empty((1, 1, count), np.bool_), np.empty((3, 1, 1))
    for j in range(count):
        mask[0, 0, j] = True
    numbers[0, 0, 0] = 0.0
    problem = ArrayProblems(
        columns.reshape(1, rows, count),
        targets.reshape(1, 1, rows),
        penalty.reshape(1, 1, count),
        mask,
        base.reshape(1, 1, count),
        numbers[0],
        rule.lambda_ratio,
        rule.residual_ratio,
        count,
        egd.STEPS_PER_RANK * (min(rows, count) + 1),
        count > 0,  # For a literal True, the descent would be compiled again.
        np.inf,
    )
    weights, counts = np.empty((1, 1, count)), np.empty((2, 1, 1), np.int64)
    path = np.empty((1, 1, 0)), np.empty((1, 1, 0, count))
    solved = ArraySolutions(weights, numbers[1], counts[0], counts[1], numbers[2], path[0], path[1])
    descend_slice(problem, solved, rows - rows, rows // rows)
    return weights[0, 0], solved.gap[0, 0] <= SOLVED


def _grow(
    metric: Any,
    steps: Any,
    rule: Any,
    offers: Int[np.ndarray, "#replica offered"],
    old: Any,
    new: Any,
    counts: Int[np.ndarray, "replica"],
    failed: Bool[np.ndarray, "replica"],
    first: int,
    stride: int,
) -> None:
    """Write the `new` sums, which start as zeros. An offer is row * kinds + kind."""
    per_row, dims = len(metric.precisions), old.centres.shape[2]
    for replica in range(first, len(counts), stride):
        centres, kinds, weights = new.centres[replica], new.kinds[replica], new.weights[replica]
        penalty, size = np.empty(len(weights)), 0
        while size < old.weights.shape[1] and old.weights[replica, size] != 0.0:
            for dim in range(dims):
                centres[size, dim] = old.centres[replica, size, dim]
            kinds[size], weights[size] = old.kinds[replica, size], old.weights[replica, size]
            penalty[size] = rule.alpha * rule.penalties[kinds[size]]
            size += 1
        for offer in offers[replica % len(offers)]:
            row = offer // per_row
            if steps.valid[replica, row]:
                for dim in range(dims):
                    centres[size, dim] = steps.states[replica, row, dim]
                kinds[size] = offer - row * per_row
                penalty[size] = rule.penalties[kinds[size]]
                size += 1
        bound, base = bind(metric, replica, centres[:size], kinds[:size]), weights[:size]
        columns, targets = regression(metric, steps, replica, bound, base, rule.residual)
        if columns.size:
            increments, solved = descend(columns, targets, penalty[:size], base, rule)
            failed[replica] = not solved
            for j in range(size if solved else 0):
                weights[j] += increments[j]
        count = 0
        for j in range(size):
            weight, weights[j] = weights[j], 0.0
            if weight != 0.0:
                for dim in range(dims):
                    centres[count, dim] = centres[j, dim]
                kinds[count], weights[count] = kinds[j], weight
                count += 1
        counts[replica] = count


LASSO = [module for name, module in sorted(sys.modules.items()) if "torchkrl.lasso.numba_" in name]
USES = [numba_math, numba_gaussians, numba_td, egd, sys.modules[Problems.__module__], *LASSO]
grow_slice = numba_cache.cached(compiled, _grow, uses=USES)


def grow(
    expansion: KernelExpansion, steps: Steps, offers: Int[Tensor, "#replica offered"], rule: Rule
) -> Bool[Tensor, "replica"]:
    """Update each replica's sum. Those whose descent was not certified stay, and are returned."""
    old = Sums(*map(as_array, (expansion.centres, expansion.kinds, expansion.weights)))
    replicas, room = len(old.weights), old.weights.shape[1] + offers.shape[1]
    new = Sums(*(np.zeros((replicas, room, *part.shape[2:]), part.dtype) for part in old))
    counts, failed = np.zeros(replicas, np.int64), np.zeros(replicas, bool)
    given = Metric.of(expansion), steps, rule, as_array(offers), old, new, counts, failed
    over_replicas(grow_slice, given, replicas)
    width = max(counts.max(), 1)
    centres, kinds, weights = (torch.from_numpy(part[:, :width].copy()) for part in new)
    expansion.centres, expansion.kinds, expansion.weights = centres, kinds, weights
    expansion.owners = torch.full_like(kinds, SHARED)
    expansion.loaded()
    return torch.from_numpy(failed)
