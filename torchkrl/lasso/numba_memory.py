"""Matrices laid out for vector instructions, which Numba's own allocator does not give."""

import mmap
from typing import Any

import numpy as np
from numba import config, types

from torchkrl.lasso.numba_linalg import allocating

LINE, PAGE = 64, mmap.PAGESIZE  # Bytes
# Small pages of fresh memory would add a fifth to a large descent. NumPy asks for huge ones too.
HUGE_PAGES = 0 if config.DISABLE_JIT else getattr(mmap, "MADV_HUGEPAGE", 0)
HUGE_FROM = 2**23
madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@allocating
def aligned(rows: int, columns: int, dtype: Any) -> Any:
    """An empty matrix, widened so that each row starts a cache line and no vector straddles two."""
    line = LINE // np.empty(0, dtype).itemsize
    width = -(-columns // line) * line
    flat = np.empty(rows * width + line, dtype)
    address = int(np.intp(flat.ctypes.data))
    if HUGE_PAGES and flat.nbytes >= HUGE_FROM:
        madvise(address + -address % PAGE, flat.nbytes - PAGE, HUGE_PAGES)
    first = -address % LINE // flat.itemsize
    return flat[first : first + rows * width].reshape((rows, width))
