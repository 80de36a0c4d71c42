"""What the compiled loops share: their options, their threads, and elementary functions.

The functions are polynomials, which vectorise where calls to the C library do not.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numba.extending import register_jitable

# Reordering arithmetic would undo the two-part reductions below, so only sums opt in to it.
compiled = partial(njit, nogil=True, error_model="numpy", fastmath={"contract"})
inlined = partial(compiled, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
summing = partial(inlined, fastmath={"contract", "reassoc"})
# These allocate nothing, so they need count no references to their many arrays. They round as IEEE
# says. With more freedom, freshly compiled code could differ from its copy on disk.
UNCOUNTED = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
uncounted = partial(njit, nogil=True, **UNCOUNTED)
# `njit` would compile a function again for each constant that it is called with.
leaf = register_jitable(**UNCOUNTED)
# A caller optimises and generates all the code below it again, so the top levels are made one.
pasted = partial(uncounted, inline="always")

# As in the firmware, it stands for no limit.
FAR = 1e30

# With fewer replicas than this, starting a thread costs more than it saves.
THREAD_REPLICAS = 8
# A constant as a head with few digits, whose multiples are exact, and the rest.
LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)
PI = (3.1415926534682512, 1.2154201013012384e-10)
# Taylor's coefficients, the highest first, as far as float64 can tell.
EXP_TERMS = np.array([1 / math.factorial(n) for n in range(12, -1, -1)])
SIN_TERMS = np.array([(-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1)])


def over_replicas(loop: Callable[..., None], arguments: Sequence[Any], replicas: int) -> None:
    """Call `loop(*arguments, first, stride)` in each of torch's number of threads."""
    threads = min(torch.get_num_threads(), replicas // THREAD_REPLICAS)
    if threads <= 1:
        loop(*arguments, 0, 1)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda first: loop(*arguments, first, threads), range(threads)))


@inlined
def exp(x: float) -> float:
    """For x from -700 to 700."""
    twos = np.rint(x * (1 / math.log(2)))
    rest, total = x - twos * LOG_2[0] - twos * LOG_2[1], EXP_TERMS[0]
    for n in range(1, 13):
        total = total * rest + EXP_TERMS[n]
    # Adding 2^52 leaves a whole number in the lowest bits, from where it becomes the exponent.
    bits = np.float64(twos + (2.0**52 + 1023)).view(np.int64)
    return total * np.int64(bits << 52).view(np.float64)


@inlined
def sin(x: float) -> float:
    halves = np.rint(x * (1 / math.pi))
    rest, total = x - halves * PI[0] - halves * PI[1], SIN_TERMS[0]
    square = rest * rest
    for n in range(1, 11):
        total = total * square + SIN_TERMS[n]
    return total * rest * (1 - 2 * (halves - 2 * np.floor(halves / 2)))


@inlined
def cos(x: float) -> float:
    return sin(x + math.pi / 2)


@leaf
def clamp(x: float, low: float, high: float) -> float:
    """NaN becomes `low`."""
    return high if x > high else x if x > low else low


@leaf
def wrapped(angle: float) -> float:
    return angle - math.tau * np.rint(angle / math.tau)


@leaf
def add_scaled(
    target: np.ndarray, at: int, source: np.ndarray, start: int, factor: float, count: int
) -> None:
    """Add `count` entries from `start`, times the factor, to those from `at`."""
    for i in range(count):  # Unsigned indices need no test for a negative one.
        target[np.uint64(at + i)] += factor * source[np.uint64(start + i)]


@leaf
def product(left: np.ndarray, at: int, right: np.ndarray, start: int, count: int) -> float:
    """The dot product of `count` entries of each, in two sums that need not wait for each other."""
    even, odd = left[at + count - 1] * right[start + count - 1] if count % 2 else 0.0, 0.0
    for i in range(0, count - 1, 2):
        even += left[np.uint64(at + i)] * right[np.uint64(start + i)]
        odd += left[np.uint64(at + i + 1)] * right[np.uint64(start + i + 1)]
    return even + odd


@summing
def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Over the length of `left`."""
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total
