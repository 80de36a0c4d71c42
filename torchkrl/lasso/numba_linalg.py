"""Compiled linear algebra for the descent: products, and a QR factor updated in place.

The active columns are X_A = Q'R. `basis` holds Q, a vector per row. `factor` holds R', so that
its row i is active column i in that basis.
"""

from functools import partial

import numpy as np
from jaxtyping import Float, Int
from numba import njit

from torchkrl.lasso.problem import IN_SPAN

Vector = Float[np.ndarray, "entry"]
Indices = Int[np.ndarray, "entry"]
Matrix = Float[np.ndarray, "row entry"]

# Reordering sums lets loops vectorise. Full fastmath would also assume that nothing is NaN.
compiled = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# For functions that make no array. Counting references to their arguments would add a fifth.
in_place = partial(compiled, _nrt=False)


@in_place
def dot(left: Vector, right: Vector) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@in_place
def add_rows(out: Vector, matrix: Matrix, rows: Indices, coefficients: Vector) -> None:
    """out += coefficients @ matrix[rows], eight rows a sweep to spare stores."""

    def term(i: int) -> tuple[float, int]:
        return (coefficients[i], rows[i]) if i < len(rows) else (0.0, rows[-1])

    for i in range(0, len(rows), 8):
        (c0, r0), (c1, r1), (c2, r2), (c3, r3) = term(i), term(i + 1), term(i + 2), term(i + 3)
        if len(rows) - i <= 4:
            for j in range(len(out)):
                first = c0 * matrix[r0, j] + c1 * matrix[r1, j]
                out[j] += first + c2 * matrix[r2, j] + c3 * matrix[r3, j]
            break
        (c4, r4), (c5, r5), (c6, r6), (c7, r7) = term(i + 4), term(i + 5), term(i + 6), term(i + 7)
        for j in range(len(out)):
            first = c0 * matrix[r0, j] + c1 * matrix[r1, j] + c2 * matrix[r2, j]
            second = c3 * matrix[r3, j] + c4 * matrix[r4, j] + c5 * matrix[r5, j]
            out[j] += first + second + c6 * matrix[r6, j] + c7 * matrix[r7, j]


@in_place
def combine_rows(out: Vector, matrix: Matrix, rows: Indices, coefficients: Vector) -> None:
    """out = coefficients @ matrix[rows]"""
    for j in range(len(out)):
        out[j] = 0.0
    add_rows(out, matrix, rows, coefficients)


@compiled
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
