"""From rows to transitions: resampling, and pairing within unbroken stretches alone."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from torchkrl.envs.log.rows import Rows
from torchkrl.envs.transitions import Transitions
from torchkrl.errors import InputError

# Rows further apart than the step, and than this many usual spacings, have a gap between them.
GAP = 1.5
# Times count to this many decimals of a step, so that their spelling changes no result.
DECIMALS = 4


def spacing(path: Path, rows: Rows) -> float:
    """The usual time between rows."""
    differences = np.diff(rows.times)[rows.joined[1:]]
    if not len(differences):
        raise InputError(f"{path} has no two complete rows in a row within an episode.")
    if (usual := float(f"{np.median(differences):.5g}")) <= 0:
        raise InputError(f"{path}: most rows share their time with the next. Log it more finely.")
    return usual


def resampled(path: Path, rows: Rows, dt: float, angles: Sequence[int]) -> Rows:
    """States are interpolated. Actions and rewards, held from row to row, are averaged."""
    usual = spacing(path, rows)
    if dt < usual / GAP:
        raise InputError(
            f"{path} has rows {usual:g} apart, which is longer than the step {dt:g}. "
            f"Set env.dt to {usual:g} or more."
        )
    joined = rows.joined & (np.diff(rows.times, prepend=0.0) <= max(GAP * usual, dt))
    edges = [*np.flatnonzero(~joined), len(joined)]
    stretches = (Rows(*(part[a:b] for part in rows)) for a, b in pairwise(edges))
    parts = [_resampled_stretch(stretch, dt, angles) for stretch in stretches]
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def _resampled_stretch(rows: Rows, dt: float, angles: Sequence[int]) -> Rows:
    times = ((rows.times - rows.times[0]) / dt).round(DECIMALS)
    count = int(times[-1]) + 1
    joined = np.arange(count) > 0
    if np.array_equal(times, np.arange(len(times))):
        return rows._replace(joined=joined)
    # A stretch that ends in termination is counted from its end, so that the ending is kept.
    grid = np.arange(count) + (times[-1] % 1 if rows.terminal.any() else 0.0)
    states = rows.states.copy()
    states[:, angles] = np.unwrap(states[:, angles], axis=0)
    integrals = np.cumsum(np.diff(times)[:, None] * rows.steps[:-1], 0)
    integrals = np.vstack([np.zeros_like(rows.steps[:1]), integrals])

    def at_grid(columns: np.ndarray) -> np.ndarray:
        return np.column_stack([np.interp(grid, times, column) for column in columns.T])

    steps = np.vstack([np.diff(at_grid(integrals), axis=0), rows.steps[-1:]])
    terminal = np.zeros(count, bool)
    if rows.terminal.any():
        ending = max(count - (1 if rows.terminal[-1] else 2), 0)
        terminal[ending], steps[ending, -1] = True, rows.steps[rows.terminal.argmax(), -1]
    return Rows(at_grid(states), steps, grid, terminal, joined)


def paired(rows: Rows) -> Transitions:
    """With no replica axis. A terminal row whose outcome was not logged leads to its own state."""
    followed = np.append(rows.joined[1:], False)
    now = np.flatnonzero(followed | rows.terminal)
    truncated = ~np.append((np.diff(now) == 1) & followed[now[:-1]], False)[: len(now)]
    columns = (
        rows.states[now],
        rows.steps[now, :-1],
        rows.steps[now, -1],
        rows.states[now + followed[now]],
        rows.terminal[now],
        truncated,
        np.ones(len(now), bool),
    )
    return Transitions(*(torch.from_numpy(np.ascontiguousarray(column)) for column in columns))
