"""How work is shared among the processor's cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


@cache
def _openmp() -> Any:
    """It limits the calling thread alone, where `torch.set_num_threads` changes the process."""
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def one_thread() -> Iterator[None]:
    """Within it, torch uses the calling thread alone."""
    torch.get_num_threads()  # A thread's first call would undo the limit.
    with _openmp().limit(limits=1):
        yield


def side_by_side(job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
    """`job` on each tuple of arguments, shared among torch's threads, without gradients.

    Each job keeps to one thread, so that its rounding does not depend on how many others there are.
    """

    def alone(own: tuple[Any, ...]) -> T:
        with torch.no_grad(), one_thread():
            return job(*own)

    jobs = list(arguments)
    if (workers := min(torch.get_num_threads(), len(jobs))) <= 1:
        return list(map(alone, jobs))
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(alone, jobs))
