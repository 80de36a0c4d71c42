"""Reading a log's named columns as text, apart from the rows that are not data."""

import csv
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Bool

from torchkrl.envs.log.account import Account
from torchkrl.envs.log.header import HEADER_WITHIN, NAME_THEM, Header, find_header, position
from torchkrl.envs.log.layout import Layout
from torchkrl.envs.log.lines import split_rows
from torchkrl.envs.log.long_form import refuse_if_long, spelling
from torchkrl.envs.log.shape import EMPTY, SUMMARIES, Kind, Shape
from torchkrl.errors import InputError
from torchkrl.labels import name_key

MOST_ROWS = 2_000_000


class Table(NamedTuple):
    """A log's named columns as text. `cells` is indexed by row number, with None where empty.

    The cells of a `short` row may be in the wrong columns. An `aside` holds no data.
    """

    cells: pd.DataFrame
    short: Bool[np.ndarray, "row"]
    aside: Bool[np.ndarray, "row"]
    separator: str


def check_length(paths: Sequence[Path]) -> None:
    """Count line ends without parsing, so that too long a log is refused at once."""
    lines = 0
    for path in paths:
        if not path.is_file():
            raise InputError(f"There is no log file at {path}. Check env.path and env.holdout.")
        with path.open("rb") as file:
            while block := file.read(2**22):
                lines += max(block.count(b"\n"), block.count(b"\r"))
                if lines > MOST_ROWS + len(paths):
                    raise InputError(
                        f"With {path}, the log passes the limit of {MOST_ROWS:,} rows. "
                        "Give fewer files, or keep every n-th row."
                    )


def read_table(path: Path, layout: Layout, account: Account) -> Table:
    try:
        with path.open(encoding=layout.encoding) as file:
            lines = list(itertools.islice(file, 2 * HEADER_WITHIN))
            try:
                header = find_header(path, lines, layout)
                named = {name: position(path, header, name) for name in layout.columns}
            except InputError:
                if layout.tag is None:
                    refuse_if_long(path, itertools.chain(lines, file), layout.measured)
                raise
            if header.end > 1:
                account.notes.append(f"Reading starts under the header, at row {header.end + 1}.")
            body = itertools.chain(lines[header.end :], file)
            read = _read_body if layout.tag is None else _read_long_body
            return read(body, header, named, layout, account)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {layout.encoding} text ({error}). Save it as CSV in UTF-8, or set "
            "env.encoding, such as to cp1252 or utf-16."
        ) from error
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}. Check its quotes.") from error


def _read_body(
    lines: Iterable[str], header: Header, named: dict[str, int], layout: Layout, account: Account
) -> Table:
    shape = Shape(header, named, layout, account)
    pick = operator.itemgetter(*named.values())
    numbers: list[int] = []
    kinds: list[Kind] = []
    picked: list[str] = []
    labels: dict[int, tuple[str, bool]] = {}
    for number, cells in split_rows(lines, header.separator, shape.width, header.end + 1):
        if shape.is_plain(cells):
            kinds.append(Kind.DATA)
        elif any(cells):
            if label := shape.label(cells):
                opens = label in SUMMARIES and label == next(filter(None, cells))
                labels[len(kinds)] = label, opens
            kinds.append(shape.kind(cells, label))
            cells += [""] * shape.width
        else:
            continue
        numbers.append(number)
        picked += pick(cells)
    if not numbers:
        raise InputError(f"{account.path} has a header and no rows.")
    account.read = len(numbers)
    for name in layout.measured if layout.holds else ():
        own = slice([*named].index(name), None, len(named))
        picked[own] = _with_gaps(picked[own])
    frame = _frame(picked, numbers, [*named])
    return _without_text(frame, _with_summaries(np.array(kinds), labels), shape, account)


def _with_gaps(column: list[str]) -> list[str]:
    """Where a blank means no change, NaN and the like are failed readings. R writes no blanks."""
    words = EMPTY - {""}
    if column.count("") <= sum(map(words.__contains__, column)):
        return column
    return ["unavailable" if cell in words else cell for cell in column]


def _read_long_body(
    lines: Iterable[str], header: Header, named: dict[str, int], layout: Layout, account: Account
) -> Table:
    """The rows of the named signals, with the user's names as tags. Others may hold any text."""
    path, width, column = account.path, len(header.names), named[str(layout.tag)]
    pick, keys = operator.itemgetter(*named.values()), set(map(name_key, layout.measured))
    is_named = functools.cache(lambda tag: name_key(tag) in keys)
    tags: list[str] = []
    numbers: list[int] = []
    picked: list[str] = []
    seen: Counter[str] = Counter()
    for number, cells in split_rows(lines, header.separator, width, header.end + 1):
        account.read += any(cells)
        cells += [""] * (width - len(cells))
        if tag := cells[column]:
            seen[tag] += 1
        if is_named(tag):
            if any(cells[width:]):
                _refuse_more_cells(path, number, width)
            tags.append(tag)
            numbers.append(number)
            picked += pick(cells)
    if not seen:
        raise InputError(f"{path} has no rows with a signal's name in the column {layout.tag!r}.")
    names = {spelling(path, name, seen): name for name in layout.measured}
    frame = _frame(picked, numbers, [*named])
    frame[layout.tag] = [*map(names.get, tags)]
    frame = frame[frame[layout.tag].notna()]
    account.count(account.read - len(frame), "are of signals that were not named")
    none = np.zeros(len(frame), bool)
    return Table(frame, none, none, header.separator)


def _frame(picked: list[str], numbers: list[int], names: list[str]) -> pd.DataFrame:
    """This empties `picked`, which would double the memory."""
    text = np.fromiter((None if cell in EMPTY else cell for cell in picked), object, len(picked))
    picked.clear()
    return pd.DataFrame(text.reshape(len(numbers), -1), np.array(numbers), names, object)


def _refuse_more_cells(path: Path, row: int, width: int) -> NoReturn:
    raise InputError(
        f"{path}, row {row}: more cells than the header's {width}. If commas are both separator "
        "and decimal mark, save the file with semicolons. If the rows start with row names or "
        f"another unnamed column, {NAME_THEM}."
    )


def _with_summaries(kinds: np.ndarray, labels: dict[int, tuple[str, bool]]) -> np.ndarray:
    """A label above or below the data makes a remark, and so does an opening Sum or such amid it.

    `labels` has each label by row, and whether it opens the row so. One that stands in two rows
    running is data, such as the name of a mode.
    """
    modes = {word for row, (word, _) in labels.items() if labels.get(row + 1, [""])[0] == word}
    labelled, opened = np.zeros((2, len(kinds)), bool)
    for row, (word, opens) in labels.items():
        labelled[row], opened[row] = word not in modes, opens
    odd = labelled | (kinds != Kind.DATA)
    outside = np.logical_and.accumulate(odd) | np.logical_and.accumulate(odd[::-1])[::-1]
    return np.where(labelled & (opened | outside), Kind.REMARK, kinds)


def _without_text(frame: pd.DataFrame, kinds: np.ndarray, shape: Shape, account: Account) -> Table:
    """Captions are dropped above and below the data. Amid it they stay, to be refused."""
    path, rows = account.path, frame.index
    if (long := kinds == Kind.LONG).any():
        _refuse_more_cells(path, rows[long.argmax()], shape.width)
    data = np.flatnonzero((kinds == Kind.DATA) | (kinds == Kind.SHORT))
    if not len(data):
        raise InputError(
            f"{path} has no rows of numbers. In the named columns, row {rows[-1]} holds "
            f"{frame.iloc[-1].fillna('').tolist()}."
        )
    account.leave_out(rows[: data[0]].tolist(), "are text above the data, such as units")
    account.leave_out(rows[data[-1] + 1 :].tolist(), "are totals or text below the data")
    body = slice(data[0], data[-1] + 1)
    frame, aside = frame.iloc[body].copy(), kinds[body] == Kind.REMARK
    frame.loc[aside] = None
    return Table(frame, kinds[body] == Kind.SHORT, aside, shape.header.separator)
