"""Finding a log's separator and header, and which cell of a row each name stands for."""

import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchkrl.envs.log.layout import Layout
from torchkrl.envs.log.lines import NUMBER, cells_of, has_number, literal_cells, split_rows
from torchkrl.errors import InputError, suggestion
from torchkrl.labels import name_key

SEPARATORS = (",", ";", "\t", "|", " ")
# Every line up to here is ranked under every separator, which is too slow for a whole file.
HEADER_WITHIN = 200
COMMENT = re.compile(r"^(?:#+|%+|//)\s*")
UNIT = re.compile(r"\s*(?:\[.*\]|\(.*\))$")
NAME_THEM = (
    "name every column in order, as 'env.header=[t,x,u]', or set env.header=false and give "
    "columns by position, from 0"
)


class Header(NamedTuple):
    """A file's column names, which `end` at that line (0 if supplied), over a `sample` of rows."""

    end: int
    separator: str
    names: list[str]
    sample: list[list[str]]


def filled(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _samples(lines: list[str], separator: str) -> dict[int, list[str]]:
    rows = enumerate((cells_of(line, separator) for line in lines), 1)
    return {row: cells for row, cells in rows if len(cells) > 1 and has_number(cells)}


def find_header(path: Path, lines: list[str], layout: Layout) -> Header:
    """From the file's first lines."""
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty.")
    separators = [layout.separator] if layout.separator else SEPARATORS
    samples = {separator: _samples(lines, separator) for separator in separators}
    if layout.header is not True:
        return _supplied(path, samples, layout.header or [])
    ranked = _ranked_headers(lines, samples, set(map(name_key, layout.columns)))
    if (best := max(ranked, key=lambda pair: pair[0], default=None)) is None:
        raise InputError(f"{path} has no header. Add one, or {NAME_THEM}.")
    return _aligned(best[1], lines)


def _supplied(path: Path, samples: dict[str, dict[int, list[str]]], names: Sequence[str]) -> Header:
    """The separator is the one that leaves the most numbers and the least else."""

    def rank(header: Header) -> tuple[int, bool, bool]:
        shares = (
            statistics.fmean(NUMBER.fullmatch(cell) is not None for cell in row if cell)
            for row in header.sample
        )
        # Spaces may be padding, and commas decimal marks.
        return round(sum(shares)), header.separator != " ", header.separator != ","

    header = max(
        (Header(0, mark, [*names], [*rows.values()]) for mark, rows in samples.items()), key=rank
    )
    if not header.sample:
        raise InputError(f"{path} has no rows of numbers. Check env.separator.")
    width = statistics.mode(map(len, header.sample))
    if not names:
        return header._replace(names=[str(position) for position in range(width)])
    if not statistics.mode(map(filled, header.sample)) <= len(names) <= width:
        raise InputError(
            f"{path} has {width} cells in a row, and env.header has {len(names)} names."
        )
    return header


def _ranked_headers(
    lines: list[str], samples: dict[str, dict[int, list[str]]], wanted: set[str]
) -> Iterator[tuple[tuple[int, ...], Header]]:
    """Each line under each separator. A header has the names, and the shape of the rows below."""
    numeric = {row for rows in samples.values() for row in rows}
    for start, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator, rows in samples.items() if line.strip() else ():
            width = len(literal_cells(line, separator))
            end, cells = next(split_rows(lines[start - 1 :], separator, width, start))
            names = [" ".join(cell.split()) for cell in cells]
            keys = {name_key(name) for name in (*names, COMMENT.sub("", names[0]))}
            if start > min(rows, default=start):  # Columns may be named 0, 1, 2, but data is not.
                keys = {key for key in keys if not NUMBER.fullmatch(key)}
            near = len(wanted & (keys | {UNIT.sub("", key) for key in keys}))
            if start in numeric and not near:
                continue
            sample = [cells for row, cells in rows.items() if row > end]
            # A comment mark adds a cell to the header, and row names add one to the rows.
            alike = sum(abs(len(cells) - len(names)) <= 1 for cells in sample)
            found, named = wanted <= keys, sum(map(bool, names))
            rank = (found, alike > 0 and (found or named > 1), near, alike, separator != " ")
            yield (*rank, start if found else named), Header(end, separator, names, sample)


def _aligned(header: Header, lines: list[str]) -> Header:
    """With a name for each cell of a row: none for a comment mark, and a blank for row names."""
    names, sample = header.names, header.sample
    if not sample:
        return header
    if not COMMENT.sub("", names[0]) and names[0] and max(map(len, sample)) < len(names):
        return header._replace(names=names[1:])
    if all(len(cells) == len(names) + 1 for cells in sample):
        # R quotes the row's number, and no other number.
        body = [line for line in lines[header.end :] if line.strip()]
        if all(re.match(r'"\d+"', line) and line.count('"') < 2 * len(names) for line in body):
            return header._replace(names=["", *names])
    return header


def position(path: Path, header: Header, name: str) -> int:
    names = [COMMENT.sub("", header.names[0]), *header.names[1:]]
    matches = [
        index
        for index, pair in enumerate(zip(names, header.names, strict=True))
        if name_key(name) in map(name_key, pair)
    ]
    if len(matches) > 1:
        matches = [index for index in matches if header.names[index] == name] or matches
    place = f"{path}, row {header.end}" if header.end else f"{path}, by env.header"
    if not matches:
        with_unit = [cell for cell in names if UNIT.sub("", name_key(cell)) == name_key(name)]
        hint = suggestion(with_unit[0] if with_unit else name, filter(None, names))
        if header.end:
            hint += f" If it is split wrongly, set env.separator. If it is no header, {NAME_THEM}."
        raise InputError(f"{place}: the header has no column {name!r}. {hint}")
    if len(matches) > 1:
        raise InputError(f"{place}: {len(matches)} columns are named {name!r}. Rename one.")
    return matches[0]
