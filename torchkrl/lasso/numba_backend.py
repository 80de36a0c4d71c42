"""The CPU back end: hands slices of the batch to the compiled descent, one per thread."""

from concurrent.futures import ThreadPoolExecutor

import torch

from torchkrl.lasso.numba_descent import descend_slice
from torchkrl.lasso.problem import Problems, Solutions

# Below this many feature entries in all, starting a thread costs more than it saves.
THREADED_ENTRIES = 200_000


def solve(problems: Problems, knots: int) -> Solutions:
    """Solve every problem, and record up to `knots` knots of each path."""
    groups, targets, rows = problems.targets.shape
    columns = problems.features.shape[-1]

    def zeros(*item: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return problems.targets.new_zeros((groups, targets, *item), dtype=dtype)

    solved = Solutions(
        weights=zeros(columns),
        lam=zeros(),
        status=zeros(dtype=torch.int64),
        steps=zeros(dtype=torch.int64),
        gap=zeros(),
        path_lam=zeros(knots),
        path_weights=zeros(knots, columns),
    )
    # One memory layout means one compilation.
    given = Problems._make(x.contiguous().numpy() if torch.is_tensor(x) else x for x in problems)
    answers = Solutions._make(tensor.numpy() for tensor in solved)
    count = groups * targets
    threads = min(torch.get_num_threads(), count)
    if threads <= 1 or count * rows * columns < THREADED_ENTRIES:
        descend_slice(given, answers, 0, 1)
        return solved
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(descend_slice, given, answers, i, threads) for i in range(1, threads)]
        descend_slice(given, answers, 0, threads)
        for other in others:
            other.result()
    return solved
