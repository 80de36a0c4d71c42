"""A primal active-set method for a `Programme`. Its twin is export/firmware/qp.c.

Every step lowers the cost and passes no limit that held before, so it can be stopped at any time.
"""

import math

from torchkrl.numba_math import FAR, add_scaled, clamp, leaf, product
from torchkrl.planners.tracking.tables import Array, Programme

# Within these, an unknown is on its bound and a row on its limit, so rounding breaks no ties.
ON_BOUND, ON_LIMIT = 1e-6, 1e-4


@leaf
def packed(i: int, j: int) -> int:
    return i * (i + 1) // 2 + j if i > j else j * (j + 1) // 2 + i


@leaf
def add_outer(matrix: Array, vector: Array, at: int, weight: float, count: int) -> None:
    """Of `count` entries of the vector from `at`, to a packed matrix."""
    for i in range(count):
        add_scaled(matrix, packed(i, 0), vector, at, weight * vector[at + i], i + 1)


@leaf
def clear(q: Programme) -> None:
    for i in range(len(q.hessian)):
        q.hessian[i] = 0
    for i in range(len(q.slope)):
        q.slope[i] = 0


@leaf
def add_square(q: Programme, rows: Array, at: int, weight: float, pull: float, known: int) -> None:
    """Of the row that starts at `at`: `weight` times its square, and `pull` times itself."""
    add_scaled(q.slope, 0, rows, at, pull, known)
    add_outer(q.hessian, rows, at, weight, known)


@leaf
def add_move(q: Programme, i: int, effects: int, weight: float, pull: float) -> None:
    """The same for the move to unknown i, from the block before it or from the last action."""
    q.hessian[packed(i, i)] += weight
    q.slope[i] += pull
    if i >= effects:
        q.hessian[packed(i - effects, i - effects)] += weight
        q.hessian[packed(i, i - effects)] -= weight
        q.slope[i - effects] -= pull


@leaf
def row_times(q: Programme, r: int, size: int) -> float:
    return product(q.rows, r * size, q.step, 0, size)


@leaf
def change_side(q: Programme, r: int, now: float, size: int) -> None:
    """While a row is past a limit, its square is part of the hessian and the slope. 1 is above."""
    for side, sign in ((q.side[r], -1.0), (now, 1.0)):
        if side:
            limit = q.above[r] if side > 0 else q.below[r]
            add_square(q, q.rows, r * size, sign, -sign * limit, size)
    q.side[r] = now


@leaf
def room(q: Programme, plan: Array, i: int, way: float) -> float:
    """How far unknown i can go in the direction of `way`."""
    return clamp(plan[i] - q.least[i] if way < 0 else q.most[i] - plan[i], 0.0, 1.0)


@leaf
def newton_step(q: Programme, size: int) -> None:
    """From minus the gradient in `step`, in the unknowns that are not held, by L D L'."""
    for i in range(size):
        row = packed(i, 0)
        for j in range(i):
            # Until the row is complete, it holds L D.
            free = not (q.held[i] or q.held[j])
            done = product(q.factor, row, q.factor, packed(j, 0), j) if free else 0.0
            q.factor[row + j] = q.hessian[row + j] - done if free else 0.0
        whole = pivot = 1.0 if q.held[i] else q.hessian[row + i]
        total = 0.0 if q.held[i] else q.step[i]
        for j in range(i):
            entry = q.factor[row + j] * q.factor[packed(j, j)]
            pivot, total = pivot - entry * q.factor[row + j], total - entry * q.step[j]
            q.factor[row + j] = entry
        q.factor[row + i], q.step[i] = 1 / clamp(pivot, 1e-6 * whole + 1e-20, FAR), total
    for i in range(size):
        q.step[i] *= q.factor[packed(i, i)]
    for i in range(size - 1, -1, -1):
        add_scaled(q.step, 0, q.factor, packed(i, 0), -q.step[i], i)


@leaf
def solve(q: Programme, plan: Array, size: int, rows: int, most_steps: int) -> None:
    """For the first `size` unknowns. Each step goes as far as the first bound or limit."""
    blocked = False
    for r in range(rows):
        q.side[r] = 0
    for number in range(most_steps):
        released, length, blocker, way = number == 0, 1.0, -1, 0.0
        for r in range(0 if blocked else rows):
            now = 1.0 if q.above[r] < ON_LIMIT else -1.0 if q.below[r] > -ON_LIMIT else 0.0
            if now != q.side[r]:
                change_side(q, r, now, size)
                released = True
        for i in range(size):
            q.step[i] = -q.slope[i]
        for i in range(0 if blocked else size):
            stays = room(q, plan, i, q.step[i]) <= ON_BOUND
            released, q.held[i] = released or (q.held[i] != 0 and not stays), stays
        if not (blocked or released):
            break
        newton_step(q, size)
        for i in range(size):
            if not math.isfinite(q.step[i]):
                return
            if room(q, plan, i, q.step[i]) < abs(q.step[i]) * length:
                length, blocker = room(q, plan, i, q.step[i]) / abs(q.step[i]), i
        for r in range(rows):
            rate = 0.0 if q.side[r] else row_times(q, r, size)
            gap = clamp(q.above[r] if rate > 0 else -q.below[r], 0.0, FAR)
            if gap < abs(rate) * length:
                length, blocker, way = gap / abs(rate), size + r, 1.0 if rate > 0 else -1.0
        for i in range(size):
            plan[i] += length * q.step[i]
            for j in range(size):
                q.slope[j] += q.hessian[packed(i, j)] * length * q.step[i]
        for r in range(rows):
            moved = length * row_times(q, r, size)
            q.below[r], q.above[r] = q.below[r] - moved, q.above[r] - moved
        blocked = blocker >= 0
        if blocker >= size:
            change_side(q, blocker - size, way, size)
        elif blocked:
            q.held[blocker] = 1
