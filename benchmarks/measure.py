"""Timing and memory, shared by the benchmarks."""

import ctypes
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def interleaved(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each job, taken in turns after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _status_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def peak_megabytes() -> float:
    """The most memory that this process has held (Linux)."""
    return _status_megabytes("VmHWM")


def added_megabytes(job: Callable[[], object]) -> float:
    """How far a job raises this process's resident memory at its peak (Linux, glibc)."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_megabytes("VmRSS")
    job()
    return peak_megabytes() - before


def _measured(job: Callable[..., float | None], *arguments: object) -> tuple[float, float]:
    torch.set_num_threads(1)
    started = time.perf_counter()
    return job(*arguments) or time.perf_counter() - started, peak_megabytes()


def in_new_process(job: Callable[..., float | None], *arguments: object) -> tuple[float, float]:
    """The seconds that a job reports, or else takes, and the peak memory of its own process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, *arguments).result()
