"""The CPU back end: hands slices of the batch to the compiled descent, one per thread."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from torchkrl import numba_cache
from torchkrl.lasso.numba_descent import descend
from torchkrl.lasso.numba_gram import LEAST_RANK
from torchkrl.lasso.numba_linalg import compiled
from torchkrl.lasso.problem import Problems, Solutions

# Below this many feature entries in all, starting a thread costs more than it saves.
THREADED_ENTRIES = 200_000


def _entry_point() -> Any:
    """The one function that Numba caches, with all that it calls.

    Numba sees a change to this file alone, but keys on a closure's contents, so `sources` is one.
    """
    files = sorted(Path(__file__).parent.glob("*.py"))
    sources = hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()[:8].hex()

    def descend_slice(problems: Any, solved: Any, first: int, stride: int) -> str:
        groups, targets, columns = solved.weights.shape
        for index in range(first, groups * targets, stride):
            cached = min(problems.features.shape[1], columns) >= LEAST_RANK
            while not descend(problems, solved, divmod(index, targets), cached) and cached:
                cached = not cached  # For a literal False, `descend` would be compiled twice.
        return sources

    return numba_cache.cached(compiled, descend_slice)


descend_slice = _entry_point()


@cache
def _blas() -> ThreadpoolController:
    import_module("scipy.linalg.cython_blas")  # Numba's matrix products call this one.
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count())


def _array(value: Any) -> Any:
    """Row-major, so that one compilation serves all; shared rows are kept once."""
    if not isinstance(value, torch.Tensor):
        return value
    array = value.numpy()
    once = tuple(slice(None if step else 1) for step in array.strides[:2])
    return np.ascontiguousarray(array[once])


def solve(problems: Problems, knots: int) -> Solutions:
    """Solve every problem, and record up to `knots` knots of each path.

    The arrays are made by NumPy: torch would wake its own threads, which then spin beside ours.
    """
    groups, targets, rows = problems.targets.shape
    columns = problems.features.shape[-1]

    def empty(*item: int, dtype: type = np.float64) -> Any:
        return np.empty((groups, targets, *item), dtype)

    answers = Solutions(
        weights=empty(columns),
        lam=empty(),
        status=empty(dtype=np.int64),
        steps=empty(dtype=np.int64),
        gap=empty(),
        path_lam=empty(knots),
        path_weights=empty(knots, columns),
    )
    features: Any = np.ascontiguousarray(problems.features.numpy())
    given = Problems(features, *map(_array, problems[1:]))

    count = groups * targets
    threads = (
        min(torch.get_num_threads(), count) if count * rows * columns >= THREADED_ENTRIES else 1
    )
    with _blas().limit(limits=1):
        pool = _pool(os.getpid())
        others = [pool.submit(descend_slice, given, answers, i, threads) for i in range(1, threads)]
        descend_slice(given, answers, 0, threads)
        for other in others:
            other.result()
    return Solutions._make(map(torch.from_numpy, answers))
