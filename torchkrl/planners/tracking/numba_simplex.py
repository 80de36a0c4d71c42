"""The simplex method for piecewise-linear costs, compiled. Its twin is export/firmware/simplex.c.

`c` is a `Schedule`, of which the first `rows` and `columns` are in use. Objectives are minimised
one after another, each among the best points of those before (lexicographic optimisation).
"""

from torchkrl.numba_math import FAR, add_scaled, clamp, leaf
from torchkrl.planners.tracking.tables import Schedule

# A variable may pass a bound by the first, which lets the largest of nearly tied pivots win. A rate
# below the second is none, and so is an entry of the tableau below the third.
SLACK, LEAST_RATE, LEAST_PIVOT = 1e-4, 1e-4, 1e-5
# A search ends after so many steps for each row and column, at the best point so far.
MOST_STEPS = 4


@leaf
def piece_at(c: Schedule, v: int, way: float) -> float:
    """The piece of its cost on which a variable is, just beyond its value in that direction."""
    value = c.value[v] + way * SLACK
    return -1.0 if value < c.low[v] else 1.0 if value > c.high[v] else 0.0


@leaf
def end_of(c: Schedule, v: int, piece: float, way: float) -> float:
    """Of that piece in that direction, within the variable's bounds."""
    end = c.low[v] if 2 * piece + way < 0 else c.high[v]
    return clamp(way * FAR if piece * way > 0 or not c.weight[v] else end, c.least[v], c.most[v])


@leaf
def gain_of(c: Schedule, column: int, way: float) -> float:
    """How fast the cost falls as a free variable moves that way, or -FAR if it cannot."""
    v = c.free[column]
    if (c.most[v] - c.value[v] if way > 0 else c.value[v] - c.least[v]) <= SLACK:
        return -FAR
    return -way * (c.rate[column] + c.weight[v] * piece_at(c, v, way))


@leaf
def add_rates(c: Schedule, row: int, sign: float, columns: int) -> None:
    slope = sign * c.piece[row] * c.weight[c.basic[row]]
    add_scaled(c.rate, 0, c.tableau, row * columns, slope, columns if slope else 0)


@leaf
def exchange(c: Schedule, row: int, column: int, piece: float, rows: int, columns: int) -> None:
    """The free variable of that column becomes basic on that piece, in place of the row's."""
    table, at = c.tableau, row * columns
    add_rates(c, row, -1.0, columns)
    inverse, table[at + column] = 1 / table[at + column], -1.0
    for j in range(columns):
        table[at + j] *= -inverse
    for r in range(rows):
        entry = table[r * columns + column]
        if entry and r != row:
            table[r * columns + column] = 0
            add_scaled(table, r * columns, table, at, entry, columns)
    entry, c.rate[column] = c.rate[column], 0.0
    add_scaled(c.rate, 0, table, at, entry, columns)
    c.basic[row], c.free[column], c.piece[row] = c.free[column], c.basic[row], piece
    add_rates(c, row, 1.0, columns)


@leaf
def move(c: Schedule, column: int, way: float, rows: int, columns: int) -> None:
    """A free variable, until it or a basic one reaches the end of its piece."""
    v, blocker = c.free[column], -1
    piece = piece_at(c, v, way)
    length = allowed = abs(end_of(c, v, piece, way) - c.value[v])
    for r in range(rows):
        speed, other = way * c.tableau[r * columns + column], c.basic[r]
        if abs(speed) > LEAST_PIVOT:
            heading = 1.0 if speed > 0 else -1.0
            gap = heading * (end_of(c, other, c.piece[r], heading) - c.value[other])
            if gap + SLACK / 2 < allowed * abs(speed):
                allowed, blocker = (gap + SLACK / 2) / abs(speed), r
                length = max(gap, 0.0) / abs(speed)
    c.value[v] += way * length
    for r in range(rows):
        c.value[c.basic[r]] += way * length * c.tableau[r * columns + column]
    if blocker >= 0:
        exchange(c, blocker, column, piece, rows, columns)


@leaf
def keep_to_best(c: Schedule, rows: int, columns: int) -> None:
    """Narrow the bounds to the points that cost as little as this one."""
    for i in range(rows + columns):
        v = c.basic[i] if i < rows else c.free[i - rows]
        least = most = c.value[v]
        if i < rows or gain_of(c, i - rows, -1.0) > -LEAST_RATE:
            least = end_of(c, v, c.piece[i] if i < rows else piece_at(c, v, -1.0), -1.0)
        if i < rows or gain_of(c, i - rows, 1.0) > -LEAST_RATE:
            most = end_of(c, v, c.piece[i] if i < rows else piece_at(c, v, 1.0), 1.0)
        c.least[v], c.most[v] = least, most


@leaf
def minimise(c: Schedule, rows: int, columns: int) -> None:
    """The cost that the intervals and the weights now give, by Dantzig's rule."""
    for j in range(columns):
        c.rate[j] = 0
    for r in range(rows):
        c.piece[r] = piece_at(c, c.basic[r], 0.0)
        add_rates(c, r, 1.0, columns)
    for _ in range(MOST_STEPS * (rows + columns)):
        best, column, way = LEAST_RATE, -1, 0.0
        for j in range(2 * columns):
            gain = gain_of(c, j // 2, 2.0 * (j % 2) - 1)
            if gain > best:
                best, column, way = gain, j // 2, 2.0 * (j % 2) - 1
        if column < 0:
            break
        move(c, column, way, rows, columns)
    keep_to_best(c, rows, columns)
