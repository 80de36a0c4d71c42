"""Splitting lines of text into rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d(?:[\d.,\xa0\u202f]*\d)?\.?(?:[eE][-+]?\d+)?")


def has_number(cells: Iterable[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def literal_cells(line: str, separator: str) -> list[str]:
    """Quotes join nothing here. A run of spaces is one separator."""
    cells = line.split() if separator == " " else line.split(separator)
    return [cell.strip().strip('"') for cell in cells] if '"' in line else [*map(str.strip, cells)]


def _quoted_cells(text: str, separator: str) -> list[str] | None:
    """None if a quote is left open."""
    lines = [text.strip() if separator == " " else text, ""]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    cells = next(reader)
    return None if reader.line_num > 1 else [cell.strip() for cell in cells]


def cells_of(line: str, separator: str) -> list[str]:
    return ('"' in line and _quoted_cells(line, separator)) or literal_cells(line, separator)


def split_rows(
    lines: Iterable[str], separator: str, width: int, first: int
) -> Iterator[tuple[int, list[str]]]:
    """The number of each row's last line, counted from `first`, and the row's cells.

    A quoted cell may hold line breaks. But quotes that would join two whole rows of `width` cells,
    or that never close, are stray, and join nothing.
    """
    held: list[tuple[int, str]] = []
    whole_rows = 0
    for number, line in enumerate(lines, first):
        if not held and '"' not in line:
            yield number, literal_cells(line, separator)
            continue
        if held or (cells := _quoted_cells(line, separator)) is None:
            alone = literal_cells(line, separator)
            whole_rows += len(alone) >= width and (not held or has_number(alone))
            held.append((number, line))
            if whole_rows > 1:
                yield from ((row, cells_of(text, separator)) for row, text in held)
                held, whole_rows = [], 0
                continue
            if '"' not in line or not (
                cells := _quoted_cells("".join(text for _, text in held), separator)
            ):
                continue
        yield number, cells
        held, whole_rows = [], 0
    yield from ((row, cells_of(text, separator)) for row, text in held)
