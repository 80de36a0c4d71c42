"""Rough rows of X'X in 16 bits, each with a bound on its error.

X and these rows are stored in units in which no entry passes 1, as multiples of 1 / FULL.
"""

import numpy as np
from jaxtyping import Float32, Int16

from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso.numba_linalg import Indices, Matrix, Vector, in_place
from torchkrl.lasso.numba_vectors import widest_vectors

Singles = Float32[np.ndarray, "entry"]
Rough = Int16[np.ndarray, "row entry"]

FULL = 32767.0
# Rows on which a column is below this share of its height are left out of its products.
NEGLIGIBLE = 1e-4
SINGLE_ROUNDING = 2.0**-24
# Adding this rounds a number, and leaves the integer in the low bits of the sum.
TO_INTEGER = 1.5 * 2.0**52


@in_place
def round_features(rough: Rough, features: Matrix, units: Vector) -> None:
    """rough = features * units, read in four long streams."""
    widest_vectors()

    def rounded(value: float) -> np.int16:
        return np.int16(np.float64(value + TO_INTEGER).view(np.int64))

    last, sweeps = len(features) - 1, -(-len(features) // 4)
    for i0 in range(sweeps):
        i1, i2, i3 = min(i0 + sweeps, last), min(i0 + 2 * sweeps, last), min(i0 + 3 * sweeps, last)
        for j in range(len(units)):
            x0, x1, x2, x3 = features[i0, j], features[i1, j], features[i2, j], features[i3, j]
            unit = units[j]
            rough[i0, j], rough[i1, j] = rounded(x0 * unit), rounded(x1 * unit)
            rough[i2, j], rough[i3, j] = rounded(x2 * unit), rounded(x3 * unit)


@in_place
def rough_products(
    out: Rough,
    rough: Rough,
    column: Vector,
    unit: float,
    lives: Indices,
    entries: Singles,
    sums: Singles,
) -> tuple[float, float]:
    """Write the products of a column, times `unit`, with all those of `rough`.

    Returns what 1 stands for in `out`, and the most by which a product is off. A local kernel
    needs only the few rows of X on which it lives. The last three arguments are scratch.
    """
    widest_vectors()
    kept = dropped = 0.0
    for i in range(len(column)):
        entry = abs(column[i] * unit)
        kept += entry if entry > NEGLIGIBLE else 0.0
        dropped += 0.0 if entry > NEGLIGIBLE else entry
    count, share = 0, unit / (1.001 * kept)  # Rounding must not take a sum past FULL.
    for i in range(len(column)):
        entries[count], lives[count] = column[i] * share, i
        count += abs(column[i] * unit) > NEGLIGIBLE
    linalg.combine_rows(sums, rough, lives[:count], entries)
    for j in range(len(sums)):
        out[j] = np.int32(np.rint(sums[j]))
    # Two roundings to 16 bits, and those of this sum and of the one that it will be a term of.
    rounding = 1.01 / FULL + SINGLE_ROUNDING * (len(column) / 4 + 32)
    return 1.001 * kept / FULL, dropped + rounding * kept
