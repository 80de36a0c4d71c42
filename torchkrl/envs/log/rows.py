"""One file's rows as numbers, and which of them follow on from the row before."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from torchkrl.envs.log import cells
from torchkrl.envs.log.table import read_table
from torchkrl.errors import InputError

if TYPE_CHECKING:
    from torchkrl.envs.log.env import Log

logger = logging.getLogger(__name__)


class Rows(NamedTuple):
    """`steps` holds the actions and then the reward. `joined` is False where a stretch begins."""

    states: Float[np.ndarray, "row dim"]
    steps: Float[np.ndarray, "row column"]
    times: Float[np.ndarray, "row"]
    terminal: Bool[np.ndarray, "row"]
    joined: Bool[np.ndarray, "row"]


def read_rows(path: Path, log: "Log") -> Rows:
    reward = [log.reward] if isinstance(log.reward, str) else []
    numeric = [*log.state, *log.action, *reward]
    optional = [name for name in (log.time, log.episode, log.terminal) if name is not None]
    table, separator = read_table(
        path, [*dict.fromkeys(numeric + optional)], log.separator, log.encoding
    )
    if len(table) > 1 and cells.are_units(table.iloc[0][numeric]):
        logger.warning("%s: row %d holds no number, and is taken for units.", path, table.index[0])
        table = table.iloc[1:]
    for name in numeric:
        if table[name].isna().all():
            raise InputError(f"{path}: the column {name!r} is empty in every row. Name another.")
    dated = log.time is not None and (
        log.time_format is not None or cells.is_dated(table[log.time])
    )
    if log.time is not None and not dated:
        numeric.append(log.time)
    decimal = {"point": ".", "comma": ","}.get(log.decimal)
    decimal = decimal or cells.decimal_mark(path, table[[*dict.fromkeys(numeric)]], separator)
    values = {name: cells.numbers(path, table[name], decimal) for name in numeric}

    count = len(table)
    states = np.column_stack([values[name] for name in log.state])
    rewards = values[reward[0]] if reward else np.zeros(count)
    steps = np.column_stack([*(values[name] for name in log.action), rewards])
    times = np.arange(count, dtype=float)
    if log.time is not None:
        times = cells.seconds(path, table[log.time], log.time_format) if dated else values[log.time]
    terminal = np.zeros(count, bool)
    if log.terminal is not None:
        terminal = cells.flags(path, table[log.terminal], decimal)
    episodes = table[log.episode] if log.episode is not None else pd.Series("", table.index)

    joined = (episodes.ffill() == episodes.ffill().shift()).to_numpy(bool, copy=True)
    last = ~np.append(joined[1:], False)
    # After a terminal row comes a new episode, unless that row only holds the final state.
    final_state = last & ~terminal & (log.episode is not None)
    joined[1:] &= ~terminal[:-1] | final_state[1:]
    if log.time is not None:
        _refuse_backwards(path, table[log.time], times, joined)

    # An episode's last row needs no action.
    empty = np.isnan(states).any(1) | np.isnan(times) | episodes.isna().to_numpy()
    empty |= np.isnan(steps).any(1) & (~last | terminal)
    if empty.any():
        logger.warning(
            "%s: %d of %d rows have empty cells and are left out, the first being row %d. "
            "Nothing is paired across them.",
            *(path, empty.sum(), count, table.index[empty.argmax()]),
        )
    joined[1:] &= ~empty[:-1]
    return Rows(*(part[~empty] for part in (states, np.nan_to_num(steps), times, terminal, joined)))


def _refuse_backwards(path: Path, column: pd.Series, times: np.ndarray, joined: np.ndarray) -> None:
    before = pd.Series(times, column.index).groupby(np.cumsum(~joined)).ffill().shift()
    if (wrong := (times < before) & joined).any():
        problem = (
            "is earlier than the row before: time runs backwards. Sort the rows, or if an "
            "episode starts there, name a column that tells them apart as env.episode."
        )
        cells.refuse(path, column, wrong, problem)
