"""How work is shared among the processor's cores."""

import ctypes
import logging
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from torchkrl.effort import effort, using_effort

T = TypeVar("T")

# Each holds its own copy of torch, and its job's matrices.
MOST_WORKERS = 8


@cache
def _openmp() -> Any:
    """It limits the calling thread alone, where `torch.set_num_threads` changes the process."""
    return ThreadpoolController().select(user_api="openmp")


@cache
def _mkl() -> Callable[[int], int]:
    """It sets MKL's threads for the calling thread, and returns the setting that it replaces.

    torch has MKL linked in, where threadpoolctl does not find it. Its builds for ARM have none.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", lambda threads: 0)


@contextmanager
def one_thread() -> Iterator[None]:
    """Within it, torch uses the calling thread alone."""
    torch.get_num_threads()  # A thread's first call would undo the limit.
    before = _mkl()(1)
    try:
        with _openmp().limit(limits=1):
            yield
    finally:
        _mkl()(before)


def alone(job: Callable[..., T], *arguments: Any) -> T:
    """`job` without gradients, and on one thread, so that it rounds alike wherever it runs."""
    with torch.no_grad(), one_thread():
        return job(*arguments)


def _in_worker(settings: dict[str, Any], job: Callable[..., T], *arguments: Any) -> T:
    with using_effort(**settings):
        return alone(job, *arguments)


def _ignore_signals() -> None:
    """Ctrl-C and Slurm signal the workers too, whose results the parent needs before it saves."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


@dataclass
class Workers:
    """Processes for jobs, one for each of torch's threads. Threads would queue for Python's lock.

    Jobs run in turn until workers would have saved `start_seconds`, about what they take to start.
    """

    start_seconds: float = 4.0
    saved: float = 0.0

    def starmap(self, job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
        waiting, done = list(arguments), list[T]()
        workers = min(torch.get_num_threads(), len(waiting), MOST_WORKERS)
        while waiting and (min(workers, len(waiting)) == 1 or self.saved < self.start_seconds):
            started = time.perf_counter()
            done.append(alone(job, *waiting.pop(0)))
            self.saved += (time.perf_counter() - started) * (1 - 1 / workers)
        if waiting:
            from joblib import Parallel, cpu_count, delayed

            # Unlike multiprocessing, loky does not run the user's script again in each worker.
            count = min(workers, cpu_count())
            pool = Parallel(count, backend="loky", max_nbytes=None, initializer=_ignore_signals)
            try:
                done += pool(delayed(_in_worker)(vars(effort()), job, *each) for each in waiting)
            except BrokenExecutor:  # A worker that is still starting cannot ignore a signal.
                logging.getLogger(__name__).warning("A worker was lost, so its jobs run here.")
                done += [alone(job, *each) for each in waiting]
        return done


WORKERS = Workers()
