"""Compiled linear algebra for the descent: products, and a QR factor updated in place.

The active columns are X_A = Q'R. `basis` holds Q, a vector per row. `factor` holds R', so that
its row i is active column i in that basis.
"""

import numpy as np
from jaxtyping import Float
from numba import njit

Vector = Float[np.ndarray, "entry"]
Matrix = Float[np.ndarray, "row entry"]

# Reordering sums lets loops vectorise. Full fastmath would also assume that nothing is NaN.
compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})

# A column whose distance from the active span is below this share of its norm is in that span.
IN_SPAN = 1e-11


@compiled
def dot(left: Vector, right: Vector) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compiled
def add_rows(out: Vector, matrix: Matrix, coefficients: Vector, count: int) -> None:
    """out += coefficients[:count] @ matrix[:count], eight rows a sweep to spare stores."""
    whole = count - count % 8
    for i in range(0, whole, 8):
        c0, c1, c2, c3, c4, c5, c6, c7 = coefficients[i : i + 8]
        for j in range(len(out)):
            out[j] += (
                c0 * matrix[i, j]
                + c1 * matrix[i + 1, j]
                + c2 * matrix[i + 2, j]
                + c3 * matrix[i + 3, j]
                + c4 * matrix[i + 4, j]
                + c5 * matrix[i + 5, j]
                + c6 * matrix[i + 6, j]
                + c7 * matrix[i + 7, j]
            )
    for i in range(whole, count):
        c0 = coefficients[i]
        for j in range(len(out)):
            out[j] += c0 * matrix[i, j]


@compiled
def combine_rows(out: Vector, matrix: Matrix, coefficients: Vector, count: int) -> None:
    """out = coefficients[:count] @ matrix[:count]"""
    for j in range(len(out)):
        out[j] = 0.0
    add_rows(out, matrix, coefficients, count)


@compiled
def enlarged(matrix: Matrix, rows: int, columns: int) -> Matrix:
    larger = np.empty((rows, columns))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            larger[i, j] = matrix[i, j]
    return larger


@compiled
def append_column(
    basis: Matrix, factor: Matrix, size: int, features: Matrix, column: int, scratch: Vector
) -> bool:
    """Write a feature into row `size` of the factor; False if it is in the span of the others."""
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
        add_rows(new, basis, scratch, size)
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


@compiled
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


@compiled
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
