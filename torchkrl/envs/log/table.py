"""Finding a log's header and separator, and reading the named columns as text."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from torchkrl.errors import InputError, suggestion

SEPARATORS = (",", ";", "\t", "|", " ")
HEADER_WITHIN = 200
MOST_ROWS = 2_000_000
CHUNK_ROWS = 50_000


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


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _cells(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _find_header(
    path: Path, lines: list[str], names: Sequence[str], separator: str | None
) -> tuple[int, str, list[str]]:
    """The line and separator under which most of `names` appear: (index, separator, cells)."""
    wanted = set(map(_key, names))

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        _, separator, cells = candidate
        return len(wanted & set(map(_key, cells))), len(cells) * (separator != " ")

    candidates = [
        (index, mark, _cells(line, mark))
        for index, line in enumerate(lines)
        for mark in ([separator] if separator else SEPARATORS)
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{path} is empty.")
    return max(candidates, key=fit)


def _position(path: Path, row: int, header: list[str], name: str) -> int:
    matches = [i for i, cell in enumerate(header) if _key(cell) == _key(name)]
    if len(matches) > 1:
        matches = [i for i in matches if header[i] == name] or matches
    if not matches:
        raise InputError(
            f"{path}, row {row}: the header has no column {name!r}. "
            f"{suggestion(name, filter(None, header))} If that is no header, add one; if it is "
            "split wrongly, set env.separator."
        )
    if len(matches) > 1:
        raise InputError(
            f"{path}, row {row}: {len(matches)} columns are named {name!r}. Rename one."
        )
    return matches[0]


def read_table(
    path: Path, names: Sequence[str], separator: str | None, encoding: str
) -> tuple[pd.DataFrame, str]:
    """The named columns indexed by row number, with NaN for empty cells; and the separator."""
    try:
        with path.open(encoding=encoding) as file:
            lines = list(itertools.islice(file, HEADER_WITHIN))
            index, separator, header = _find_header(path, lines, names, separator)
            positions = [_position(path, index + 1, header, name) for name in names]
            file.seek(0)
            for _ in range(index + 1):
                file.readline()
            # The spare columns catch rows that are longer than the header.
            chunks = pd.read_csv(
                file,
                sep=separator,
                names=range(2 * len(header) + 1),
                dtype=str,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=CHUNK_ROWS,
            )
            parts = [_wanted(path, chunk, index + 2, len(header), positions) for chunk in chunks]
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Save it as CSV in UTF-8, or set "
            "env.encoding, such as to cp1252 or utf-16."
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{path} is not a table below its header: {str(error).strip()}") from error
    if not sum(map(len, parts)):
        raise InputError(f"{path} has a header and no rows.")
    return pd.concat(parts).set_axis(list(names), axis=1), separator


def _wanted(
    path: Path, chunk: pd.DataFrame, first_row: int, width: int, positions: list[int]
) -> pd.DataFrame:
    if not isinstance(chunk.index, pd.RangeIndex):
        raise InputError(f"{path}, row {first_row}: far more cells than the header has.")
    chunk.index += first_row
    filled = chunk.notna()
    overlong = filled.iloc[:, width:].any(axis=1)
    if overlong.any():
        raise InputError(
            f"{path}, row {overlong.idxmax()}: more cells than the header's {width}. If commas "
            "are both separator and decimal mark, save the file with semicolons."
        )
    wanted = chunk.loc[filled.any(axis=1), positions]
    return wanted.apply(lambda column: column.str.strip().replace("", None))
