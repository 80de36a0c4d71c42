"""Cached rows of X'X, which spare a large descent its pass over X at every step.

Working from them squares the condition number, so each function says when it cannot be trusted.
"""

import numpy as np

from torchkrl.lasso import numba_linalg as linalg
from torchkrl.lasso.numba_linalg import Indices, Matrix, Vector, compiled, dot, in_place

# Below this, a pass over X costs no more than the cache does.
LEAST_RANK = 32
FIRST_CAPACITY = 256
# Entries below this share of a column's largest change its products by no more than rounding.
NEGLIGIBLE = 1e-13
# Entries of X that stay in a core's own cache, and in the shared one.
NEAR, WITHIN_REACH = 100_000, 2_000_000
# A column's squared distance from the active span, as a share of its own, that X'X resolves.
LEAST_PIVOT = 1e-7
MISSING = -1


@compiled
def nearest_missing(times: Vector, places: Indices, most: int) -> Indices:
    """The features without a cached row that would enter soonest."""
    chosen, soonest, count = np.empty(most + 1, np.int64), np.empty(most + 1), 0
    for j in range(len(times)):
        if places[j] == MISSING and (count < most or times[j] < soonest[most - 1]):
            i = count
            while i > 0 and times[j] < soonest[i - 1]:
                chosen[i], soonest[i] = chosen[i - 1], soonest[i - 1]
                i -= 1
            chosen[i], soonest[i], count = j, times[j], min(count + 1, most)
    return chosen[:count]


@compiled
def fetch(
    cache: Matrix, used: int, places: Indices, features: Matrix, times: Vector, column: int
) -> tuple[Matrix, int]:
    """Add the row of `column`, the next to enter.

    A local kernel needs only the few rows of X on which it lives. Any other column takes a whole
    pass, which then brings in the features nearest to entering as well.
    """
    rows, block = len(features), 12 if features.size < WITHIN_REACH else 32
    if used + block > len(cache):
        first = min(rows + block, FIRST_CAPACITY)
        cache = linalg.enlarged(cache, max(2 * len(cache), first), len(places))
    entries, lives, count, largest = np.empty(rows), np.empty(rows, np.int64), 0, 0.0
    for i in range(rows):
        entries[i] = features[i, column]
        largest = max(largest, abs(entries[i]))
    for i in range(rows):
        entries[count], lives[count] = entries[i], i
        count += abs(entries[i]) > NEGLIGIBLE * largest
    if 2 * count <= rows or features.size <= NEAR:
        linalg.combine_rows(cache[used], features, lives[:count], entries)
        places[column] = used
        return cache, used + 1
    chosen = nearest_missing(times, places, block)
    columns = np.empty((len(chosen), rows))
    for k in range(len(chosen)):
        places[chosen[k]] = used + k
        for i in range(rows):
            columns[k, i] = features[i, chosen[k]]
    np.dot(columns, features, cache[used : used + len(chosen)])
    return cache, used + len(chosen)


@in_place
def append_cached(
    factor: Matrix, active: Indices, size: int, cache: Matrix, places: Indices, column: int
) -> bool:
    """Extend the Cholesky factor by a feature, from its row of X'X."""
    if size == len(active) or places[column] == MISSING:
        return False
    new, products = factor[size], cache[places[column]]
    for i in range(size):
        new[i] = (products[active[i]] - dot(factor[i, :i], new)) / factor[i, i]
    pivot = products[column] - dot(new[:size], new)
    new[size] = np.sqrt(pivot)
    return pivot > LEAST_PIVOT * products[column]
