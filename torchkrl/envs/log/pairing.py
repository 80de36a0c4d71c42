"""From rows to transitions: resampling, and pairing within unbroken stretches alone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from torchkrl.envs.log.account import Account
from torchkrl.envs.log.rows import Rows
from torchkrl.envs.transitions import Transitions
from torchkrl.errors import InputError

# Rows further apart than the step, and than this many ordinary spacings, have a gap between them.
GAP = 1.5
# A log is evenly spaced if this share of its time passes in spacings within JITTER of the median.
EVEN, JITTER = 0.6, 0.25
# However uneven the spacing, a pause of this many medians is not part of it.
PAUSE = 10
# The share of a step by which rounding may move a time.
ROUNDING = 0.05
# Times count to this many decimals of a step, so that their spelling changes no result.
DECIMALS = 4


class Spacing(NamedTuple):
    """The time between rows: its median, the step that suits it, and the longest ordinary one."""

    median: float
    step: float
    longest: float


def spacing(account: Account, rows: Rows) -> Spacing:
    """In an even log a long spacing means lost rows. In an uneven one it is the logger's pace."""
    path, differences = account.path, np.diff(rows.times)[rows.joined[1:]]
    if not len(differences):
        raise InputError(
            f"{path} has no two complete rows in a row within an episode.{account.advice}"
        )
    if (median := float(f"{np.median(differences):.5g}")) <= 0:
        raise InputError(f"{path}: most rows share their time with the next. Log it more finely.")
    running = differences[differences <= PAUSE * median]
    longest = float(np.quantile(running, 0.95, method="lower"))
    steady = running[np.abs(running - median) <= JITTER * median]
    if steady.sum() >= EVEN * running.sum() or longest <= median:
        return Spacing(median, median, median)
    return Spacing(median, float(f"{running.mean():.2g}"), longest)


def resampled(rows: Rows, dt: float, angles: Sequence[int], account: Account) -> Rows:
    """States are interpolated. Actions and rewards, held from row to row, are averaged."""
    usual = spacing(account, rows)
    if dt < min(usual.median, usual.step) / GAP:
        raise InputError(
            f"{account.path} has rows {usual.step:g} apart, which is longer than the step {dt:g}. "
            f"Set env.dt to {usual.step:g} or more.{account.advice}"
        )
    longest = max(GAP * usual.longest, dt)
    waits = np.diff(rows.times, prepend=0.0)
    gaps = rows.joined & (waits > longest)
    edges = [*np.flatnonzero(~rows.joined | gaps), len(gaps)]
    stretches = (Rows(*(part[a:b] for part in rows)) for a, b in pairwise(edges))
    parts = [_resampled_stretch(stretch, dt, angles) for stretch in stretches]
    even = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    if gaps.any():
        account.notes.append(
            f"Nothing is paired across pauses over {longest:g}. The log has {gaps.sum():,}, "
            f"which last {waits[gaps].sum():g} in all."
        )
    account.resample(len(rows.times), len(even.times))
    return even


def _resampled_stretch(rows: Rows, dt: float, angles: Sequence[int]) -> Rows:
    times = ((rows.times - rows.times[0]) / dt).round(DECIMALS)
    late = np.diff(times) - 1
    # Rows that miss the step only by a little scatter, as rounded times do, are on it.
    if not len(late) or (np.abs(late).max() <= ROUNDING and abs(late.mean()) <= np.ptp(late)):
        return rows._replace(joined=np.arange(len(times)) > 0)
    count = int(times[-1]) + 1
    joined = np.arange(count) > 0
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


def paired(rows: Rows, account: Account) -> Transitions:
    """With no replica axis. A terminal row whose outcome was not logged leads to its own state."""
    followed = rows.followed
    now = np.flatnonzero(followed | rows.terminal)
    account.count(
        len(followed) - len(now),
        "have no next state: the file or an episode ends, or a pause or a row left out follows",
    )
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
