"""From signals that hold their values to evenly spaced rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from torchkrl.envs.log.account import Account
from torchkrl.envs.log.changes import Signal, Signals, read_changes
from torchkrl.envs.log.layout import Layout
from torchkrl.envs.log.pace import Pace, first_tick, pace_of
from torchkrl.envs.log.pairing import DECIMALS, ROUNDING
from torchkrl.envs.log.rows import Rows
from torchkrl.envs.log.table import MOST_ROWS
from torchkrl.errors import InputError

# A reading that is not written for so many of its usual spacings may have been lost.
SILENCE = 100


class Stretch(NamedTuple):
    """A time in which every signal has a value. A gap opens at its `end`, unless it is `last`."""

    signals: Signals
    start: float
    end: float
    last: bool


class Sampled(NamedTuple):
    """Evenly spaced rows, and the actions as they were `applied`, before any averaging."""

    rows: Rows
    applied: Float[np.ndarray, "change action"]


def read_sampled(layout: Layout, accounts: Sequence[Account]) -> tuple[list[Sampled], float]:
    """Each file's rows, and the step that they share."""
    files = [read_changes(layout, account) for account in accounts]
    paces = [pace_of(episodes, layout.state) for episodes in files]
    dt = layout.dt or max((pace.step for pace in paces if pace), default=None)
    if dt is None:
        raise InputError(
            f"{accounts[0].path}: no state is written twice running, so no step shows. Set env.dt."
        )
    stretches = [[part for one in episodes for part in _stretches(one)] for episodes in files]
    _check_size([part.end - part.start for file in stretches for part in file], dt)
    each = zip(stretches, paces, accounts, strict=True)
    return [_sampled_file(parts, pace, dt, layout, account) for parts, pace, account in each], dt


def _stretches(signals: Signals) -> list[Stretch]:
    moments = np.unique(np.concatenate([signal.times for signal in signals.values()]))
    known = np.ones(len(moments), bool)
    for signal in signals.values():
        known &= ~np.isnan(signal.at(moments))
    edges = np.flatnonzero(np.diff(known, prepend=False, append=False)).reshape(-1, 2)
    count = len(moments)
    return [Stretch(signals, moments[a], moments[min(b, count - 1)], b == count) for a, b in edges]


def _check_size(lengths: Sequence[float], dt: float) -> None:
    if (rows := sum(lengths) / dt + len(lengths)) > MOST_ROWS:
        raise InputError(
            f"The log lasts {sum(lengths):g}, which at a step of {dt:g} is {rows:,.0f} rows, past "
            f"the limit of {MOST_ROWS:,}. Raise env.dt or give a shorter log, and check that no "
            "time is far from the rest."
        )


def _sampled_file(
    stretches: list[Stretch], pace: Pace | None, dt: float, layout: Layout, account: Account
) -> Sampled:
    parts = [part for stretch in stretches if (part := _sampled(stretch, pace, dt, layout))]
    if not parts:
        raise InputError(
            f"{account.path}: there is no step at which all of {layout.measured} have a value."
        )
    rows = Rows(*map(np.concatenate, zip(*(part.rows for part in parts), strict=True)))
    if gaps := sum(not stretch.last for stretch in stretches):
        account.notes.append(
            f"Nothing is held across gaps, where a signal has no value. The log has {gaps:,}."
        )
    if pace and (silence := _longest_silence(stretches, pace.lead)) > SILENCE * pace.step:
        account.notes.append(
            f"{pace.lead!r} is held for as long as {silence:g}. If the logger was off, add a row "
            "in which it is 'unavailable'."
        )
    account.resample(account.read - sum(count for count, _ in account.rest), len(rows.times))
    return Sampled(rows, np.concatenate([part.applied for part in parts]))


def _longest_silence(stretches: list[Stretch], name: str) -> float:
    return max(np.diff(_within(part, name).times, append=part.end).max() for part in stretches)


def _within(stretch: Stretch, name: str) -> Signal:
    """From the value that holds at the stretch's start."""
    times, values = stretch.signals[name]
    first = np.searchsorted(times, stretch.start, "right") - 1
    after = np.searchsorted(times, stretch.end, "right" if stretch.last else "left")
    return Signal(times[first:after], values[first:after])


def _sampled(stretch: Stretch, pace: Pace | None, dt: float, layout: Layout) -> Sampled | None:
    """Times are counted in ticks: the readings' spacing, or the step if that is shorter."""
    tick, origin = min(dt, pace.step if pace else dt), stretch.start
    if pace and pace.regular:
        # The first value after a gap, or in an export, is often off the readings' clock.
        readings = _within(stretch, pace.lead).changes().times
        origin = first_tick(readings[1:] if len(readings) > 1 else readings, pace.step)
        origin += tick * math.ceil((stretch.start - origin) / tick - ROUNDING)
    end = (stretch.end - origin) / tick + (ROUNDING if stretch.last else -ROUNDING)
    grid = (np.arange(math.floor(end * tick / dt) + 1) * dt / tick).round(DECIMALS)
    if not len(grid):
        return None

    def in_ticks(name: str) -> Signal:
        times, values = _within(stretch, name).changes()
        ticks = ((times - origin) / tick).round(DECIMALS)
        ticks[0] = min(ticks[0], 0)
        return Signal(ticks, values)

    states = [in_ticks(name).at((grid + ROUNDING).round(DECIMALS)) for name in layout.observed]
    actions = [_snapped(in_ticks(name)) for name in layout.action]
    steps = [_means(signal, grid) for signal in actions]
    rewards = np.zeros(len(grid))
    if layout.reward is not None:
        rewards = _means(_snapped(in_ticks(layout.reward)), grid)
    moments = np.unique(np.concatenate([signal.times for signal in actions]).clip(0))
    applied = np.column_stack([signal.at(moments[moments < grid[-1]]) for signal in actions])
    joined = np.arange(len(grid)) > 0
    columns = np.column_stack(states), np.column_stack([*steps, rewards])
    return Sampled(Rows(*columns, origin + grid * tick, np.zeros_like(joined), joined), applied)


def _snapped(signal: Signal) -> Signal:
    """A change a moment from a tick is on it, unless that would erase a pulse."""
    ticks = signal.times.round()
    moved = np.where(np.abs(signal.times - ticks).round(DECIMALS) <= ROUNDING, ticks, signal.times)
    shared = np.diff(moved) == 0
    shared[:1] = False  # The first value may only be what the first change replaces.
    pulse = np.append(shared, False) | np.append(False, shared)
    return Signal(np.maximum.accumulate(np.where(pulse, signal.times, moved)), signal.values)


def _means(signal: Signal, grid: Float[np.ndarray, "row"]) -> Float[np.ndarray, "row"]:
    """Over each step. One with no change inside it gets the logged value, with no rounding."""
    means, steps = signal.at(grid), np.searchsorted(grid, signal.times[1:], "right") - 1
    inside = (steps >= 0) & (steps < len(grid) - 1) & (signal.times[1:] > grid[steps])
    times, jumps, steps = signal.times[1:][inside], np.diff(signal.values)[inside], steps[inside]
    shares = (grid[steps + 1] - times) / (grid[steps + 1] - grid[steps])
    return means + np.bincount(steps, jumps * shares, len(grid))
