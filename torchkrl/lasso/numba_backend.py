"""The CPU back end: hands slices of the batch to the compiled descent, one per thread."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkrl import numba_cache
from torchkrl.lasso import numba_screen
from torchkrl.lasso.numba_descent import descend
from torchkrl.lasso.numba_linalg import compiled
from torchkrl.lasso.problem import Problems, Solutions

# Below this many feature entries in all, starting a thread costs more than it saves.
THREADED_ENTRIES = 200_000
# Below this many in one problem, a pass over X costs no more than screening does.
SCREENED_ENTRIES = 10_000


def _entry_point() -> Any:
    """The one function that Numba caches, with all that it calls.

    Numba sees a change to this file alone, but keys on a closure's contents, so `sources` is one.
    """
    files = sorted(Path(__file__).parent.glob("*.py"))
    sources = hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()[:8].hex()

    def descend_each(problems: Any, solved: Any, first: int, stride: int, least: int) -> str:
        """Screen the problems if each has at least `least` entries."""
        (groups, rows, columns), targets = problems.features.shape, solved.lam.shape[1]
        most_active = min(rows, columns, problems.max_active + 1, problems.max_steps + 2)
        large = rows * columns >= least
        screen = numba_screen.empty(rows * large, columns * large, most_active * large)
        for index in range(first, groups * targets, stride):
            cached = large
            while not descend(problems, solved, divmod(index, targets), cached, screen) and cached:
                cached = not cached  # For a literal False, `descend` would be compiled twice.
        return sources

    return numba_cache.cached(compiled, descend_each)


_descend_each = _entry_point()


@compiled(inline="always")  # As a call, it would have the whole descent optimised once more.
def descend_slice(problems: Any, solved: Any, first: int, stride: int) -> None:
    """For compiled callers: solve every `stride`-th problem, from tuples of row-major arrays."""
    _descend_each(problems, solved, first, stride, np.int64(SCREENED_ENTRIES))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count())


def _array(tensor: torch.Tensor) -> Any:
    """Row-major, so that one compilation serves all; shared rows are kept once."""
    array = tensor.numpy()
    groups, targets = array.strides[:2]
    return np.ascontiguousarray(array[: None if groups else 1, : None if targets else 1])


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
    given = Problems._make([features, *map(_array, problems[1:6]), *problems[6:]])

    count = groups * targets
    threads = (
        min(torch.get_num_threads(), count) if count * rows * columns >= THREADED_ENTRIES else 1
    )

    def share(first: int) -> None:
        _descend_each(given, answers, first, threads, SCREENED_ENTRIES)

    others = [_pool(os.getpid()).submit(share, first) for first in range(1, threads)]
    share(0)
    for other in others:
        other.result()
    return Solutions._make(map(torch.from_numpy, answers))
