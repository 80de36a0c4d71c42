"""Compiled linear algebra for the descent: products, and a QR factor updated in place.

The active columns are X_A = Q'R. `basis` holds Q, a vector per row. `factor` holds R', so that
its row i is active column i in that basis.
"""

from functools import partial

import numpy as np
from jaxtyping import Float, Int
from numba import njit

from torchkrl.lasso.numba_vectors import widest_vectors
from torchkrl.lasso.problem import IN_SPAN

Vector = Float[np.ndarray, "entry"]
Indices = Int[np.ndarray, "entry"]
Matrix = Float[np.ndarray, "row entry"]

# Reordering sums lets loops vectorise. Full fastmath would also assume that nothing is NaN.
compiled = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# Only compiled code may call these. With no entry from Python, they compile in half the time.
allocating = partial(compiled, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=False)
# For functions that make no array. Counting references to their arguments would add a fifth.
in_place = partial(allocating, _nrt=False)
# For those that take a whole state at every step, which a call would copy.
inlined = partial(in_place, forceinline=True)


@in_place
def dot(left: Vector, right: Vector) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@in_place
def add_rows(out: Vector, matrix: Matrix, rows: Indices, coefficients: Vector) -> None:
    """out += coefficients @ matrix[rows] in the precision of `out`, eight rows a sweep."""
    widest_vectors()
    real = out.dtype.type

    def term(i: int) -> tuple[float, int]:
        return (coefficients[i], rows[i]) if i < len(rows) else (real(0.0), rows[-1])

    for i in range(0, len(rows), 8):
        (c0, r0), (c1, r1), (c2, r2), (c3, r3) = term(i), term(i + 1), term(i + 2), term(i + 3)
        if len(rows) - i <= 4:
            for j in range(len(out)):
                first = c0 * real(matrix[r0, j]) + c1 * real(matrix[r1, j])
                out[j] += first + c2 * real(matrix[r2, j]) + c3 * real(matrix[r3, j])
            break
        (c4, r4), (c5, r5), (c6, r6), (c7, r7) = term(i + 4), term(i + 5), term(i + 6), term(i + 7)
        for j in range(len(out)):
            first = c0 * real(matrix[r0, j]) + c1 * real(matrix[r1, j])
            first += c2 * real(matrix[r2, j]) + c3 * real(matrix[r3, j])
            second = c4 * real(matrix[r4, j]) + c5 * real(matrix[r5, j])
            out[j] += first + second + c6 * real(matrix[r6, j]) + c7 * real(matrix[r7, j])


@in_place
def survey(products: Vector, heights: Vector, matrix: Matrix, vector: Vector) -> None:
    """In one pass: products = vector @ matrix, and the largest size in each column.

    A sweep takes eight rows far apart, so memory is read in eight long streams.
    """
    widest_vectors()
    sweeps = -(-len(vector) // 8)

    def larger(first: float, second: float) -> float:
        return first if first > second else second

    def term(i: int, stream: int) -> tuple[float, int]:
        row = i + stream * sweeps
        return (vector[row], row) if row < len(vector) else (0.0, i)

    for j in range(len(products)):
        products[j] = heights[j] = 0.0
    for i in range(sweeps):
        (c0, r0), (c1, r1), (c2, r2), (c3, r3) = term(i, 0), term(i, 1), term(i, 2), term(i, 3)
        (c4, r4), (c5, r5), (c6, r6), (c7, r7) = term(i, 4), term(i, 5), term(i, 6), term(i, 7)
        for j in range(len(products)):
            x0, x1, x2, x3 = matrix[r0, j], matrix[r1, j], matrix[r2, j], matrix[r3, j]
            x4, x5, x6, x7 = matrix[r4, j], matrix[r5, j], matrix[r6, j], matrix[r7, j]
            first = larger(larger(abs(x0), abs(x1)), larger(abs(x2), abs(x3)))
            second = larger(larger(abs(x4), abs(x5)), larger(abs(x6), abs(x7)))
            heights[j] = larger(heights[j], larger(first, second))
            first = c0 * x0 + c1 * x1 + c2 * x2 + c3 * x3
            products[j] += first + c4 * x4 + c5 * x5 + c6 * x6 + c7 * x7


@in_place
def combine_rows(out: Vector, matrix: Matrix, rows: Indices, coefficients: Vector) -> None:
    """out = coefficients @ matrix[rows]"""
    for j in range(len(out)):
        out[j] = 0.0
    add_rows(out, matrix, rows, coefficients)


@allocating
def enlarged(matrix: Matrix, rows: int, columns: int) -> Matrix:
    larger = np.empty((rows, columns))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            larger[i, j] = matrix[i, j]
    return larger


@in_place
def append_column(
    basis: Matrix, factor: Matrix, held: Indices, features: Matrix, column: int, scratch: Vector
) -> bool:
    """Write a feature after the rows `held`; False if it is in their span."""
    size = len(held)
    new = basis[size]
    for i in range(len(new)):
        new[i] = features[i, column]
    for i in range(size):
        factor[size, i] = 0.0
    whole = left = dot(new, new)
    for _ in range(2):
        for i in range(size):
            scratch[i] = -dot(basis[i], new)
            factor[size, i] -= scratch[i]
        add_rows(new, basis, held, scratch)
        left = dot(new, new)
        # Gram-Schmidt needs its second pass only when the first cancelled most of the column.
        if left > 0.1 * whole:
            break
    if left <= IN_SPAN**2 * whole:
        return False
    factor[size, size] = np.sqrt(left)
    scale = 1.0 / factor[size, size]
    for i in range(len(new)):
        new[i] *= scale
    return True


@in_place
def remove_column(basis: Matrix, factor: Matrix, size: int, position: int) -> None:
    """Close the gap in the factor, and make it triangular again by Givens rotations."""
    for i in range(position, size - 1):
        for j in range(i + 2):
            factor[i, j] = factor[i + 1, j]
    for i in range(position, size - 1):
        radius = np.hypot(factor[i, i], factor[i, i + 1])
        cos, sin = factor[i, i] / radius, factor[i, i + 1] / radius
        for j in range(i, size - 1):
            first, second = factor[j, i], factor[j, i + 1]
            factor[j, i], factor[j, i + 1] = cos * first + sin * second, cos * second - sin * first
        upper, lower = basis[i], basis[i + 1]
        for j in range(len(upper)):
            first, second = upper[j], lower[j]
            upper[j], lower[j] = cos * first + sin * second, cos * second - sin * first


@in_place
def solve_gram(factor: Matrix, size: int, right: Vector, halfway: Vector, out: Vector) -> None:
    """out = (R'R)^-1 right, by way of halfway = R'^-1 right."""
    for i in range(size):
        halfway[i] = (right[i] - dot(factor[i, :i], halfway)) / factor[i, i]
        out[i] = halfway[i]
    for i in range(size - 1, -1, -1):
        out[i] /= factor[i, i]
        solved = out[i]
        for j in range(i):
            out[j] -= solved * factor[i, j]
