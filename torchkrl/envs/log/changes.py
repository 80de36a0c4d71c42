"""A log of changes, wide or in long form, as each signal's values in the order of time."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from torchkrl.envs.log import times
from torchkrl.envs.log.account import Account
from torchkrl.envs.log.layout import Layout
from torchkrl.envs.log.rows import blank_sentinels, numbers_in, refuse_empty
from torchkrl.envs.log.table import Table, read_table
from torchkrl.errors import InputError


class Signal(NamedTuple):
    """Values that each hold until the next, at rising times. NaN opens a gap."""

    times: Float[np.ndarray, "write"]
    values: Float[np.ndarray, "write"]

    def at(self, moments: Float[np.ndarray, "moment"]) -> Float[np.ndarray, "moment"]:
        """NaN before the first value."""
        return np.append(np.nan, self.values)[np.searchsorted(self.times, moments, "right")]

    def changes(self) -> "Signal":
        """Without the values that repeat the one before."""
        new = np.diff(self.values, prepend=np.nan) != 0
        return Signal(self.times[new], self.values[new])


# One episode's signals, by name.
Signals = dict[str, Signal]


def read_changes(layout: Layout, account: Account) -> list[Signals]:
    path = account.path
    table = read_table(path, layout, account)
    text = _whole_rows(table, account)
    refuse_empty(path, text, layout)
    numbers = numbers_in(text, table.separator, layout, account)
    clock = numbers[str(layout.time)]
    labels = pd.Series("", text.index) if layout.episode is None else text[layout.episode].ffill()
    episodes = pd.factorize(labels)[0]
    placed = ~np.isnan(clock) & (episodes >= 0)
    account.leave_out(text.index[~placed].tolist(), "have no time or episode")

    rows = {name: np.flatnonzero(_writes(text, name, layout) & placed) for name in layout.measured}
    values = {name: numbers[layout.value or name][own] for name, own in rows.items()}
    blank_sentinels(values, layout, account)
    if times.is_undated(text[layout.time]):
        _refuse_unordered(path, [*rows.values()], clock, episodes)

    found: list[Signals] = [{} for _ in range(episodes.max() + 1)]
    for name, own in rows.items():
        if np.isnan(values[name]).all():
            raise InputError(f"{path}: {name!r} never has a value. Name another signal.")
        order = _in_order(name, clock[own], episodes[own], account)
        edges = np.searchsorted(episodes[own[order]], np.arange(1, len(found)))
        for signals, part in zip(found, np.split(order, edges), strict=True):
            signals[name] = Signal(clock[own[part]], values[name][part])
    return found


def _whole_rows(table: Table, account: Account) -> pd.DataFrame:
    """Only a last short row can be left out: for another, an old value would hold on."""
    rows = table.cells.index
    if table.short[:-1].any():
        raise InputError(
            f"{account.path}, row {rows[table.short][0]}: too few cells to tell which signal "
            "changed. Give it a cell for each column, empty where nothing changed."
        )
    account.leave_out(rows[table.aside].tolist(), "are remarks or totals amid the data")
    account.leave_out(rows[table.short].tolist(), "have too few cells to tell which is which")
    return table.cells[~table.aside & ~table.short]


def _writes(text: pd.DataFrame, name: str, layout: Layout) -> Bool[np.ndarray, "row"]:
    return (text[name].notna() if layout.tag is None else text[layout.tag] == name).to_numpy(bool)


def _in_order(
    name: str,
    clock: Float[np.ndarray, "write"],
    episodes: Int[np.ndarray, "write"],
    account: Account,
) -> Int[np.ndarray, "kept"]:
    """By episode and time. Of those with one time, the one that was written last."""
    waits = np.diff(clock)[np.diff(episodes) == 0]
    forwards, backwards = (waits > 0).sum(), (waits < 0).sum()
    if forwards and backwards:
        account.notes.append(
            f"The rows of {name!r} are out of order, and are sorted by time. If the clock starts "
            "again, name a column that tells the runs apart as env.episode."
        )
    written = np.arange(len(clock)) * (-1 if backwards > forwards else 1)
    order = np.lexsort((written, clock, episodes))
    last = np.append((np.diff(clock[order]) > 0) | (np.diff(episodes[order]) > 0), True)
    if not last.all():
        account.notes.append(
            f"{(~last).sum():,} values of {name!r} give way to a later one with the same time."
        )
    return order[last]


def _refuse_unordered(
    path: Path,
    rows: list[Int[np.ndarray, "write"]],
    clock: Float[np.ndarray, "row"],
    episodes: Int[np.ndarray, "row"],
) -> None:
    """A clock that goes back may have passed midnight, or have begun the next signal."""
    by_signal = sum(np.ptp(own) + 1 for own in rows if len(own)) <= len(clock)
    if by_signal or (np.diff(clock)[np.diff(episodes) == 0] < 0).any():
        raise InputError(
            f"{path} has clock times with no date, so its rows must be in the order of time. "
            "Sort them, or export the dates too."
        )
