"""Turning a log's text into numbers, flags and seconds, naming the row of any that will not."""

import re
import warnings
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from torchkrl.errors import InputError

SAMPLE = 2000
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# Compiled, so that pandas never hands them to PyArrow, which has no lookbehind.
FRACTION = re.compile(r"(?<=:\d\d)[.,](\d+)")
THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")


def refuse(path: Path, column: pd.Series, wrong: pd.Series, problem: str) -> NoReturn:
    row = int(wrong.idxmax())  # type: ignore[call-overload]
    raise InputError(f"{path}, row {row}, column {column.name!r}: {column[row]!r} {problem}")


def _pattern(decimal: str) -> str:
    """A number with this decimal mark, and perhaps the other one between thousands."""
    mark, group = re.escape(decimal), re.escape("." if decimal == "," else ",")
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d*)"
    return rf"[-+]?{whole}(?:{mark}\d*)?(?:[eE][-+]?\d+)?"


def are_units(row: pd.Series) -> bool:
    text = row.dropna().astype(str)
    return len(text) > 1 and not text.str.fullmatch(r"\W*\d[\d\s.,eE+-]*").any()


def _plain(text: pd.Series) -> pd.Series:
    """Without typographic minus signs, or spaces between thousands."""
    text = text.str.replace("\N{MINUS SIGN}", "-")
    return text.str.replace(THOUSANDS_SPACE, "", regex=True)


def decimal_mark(path: Path, table: pd.DataFrame, separator: str) -> str:
    """The mark that most cells allow only one reading of. 1,234 alone allows both."""
    sample = pd.concat([table[name].dropna().iloc[:: len(table) // SAMPLE + 1] for name in table])
    sample = _plain(sample)
    dot, comma = (sample.str.fullmatch(_pattern(mark)) for mark in ".,")
    only_dot, only_comma = (dot & ~comma).sum(), (comma & ~dot).sum()
    if only_dot or only_comma:
        return "." if only_dot >= only_comma else ","
    unclear = sample[dot & sample.str.contains("," if separator == "," else "[.,]")]
    if len(unclear):
        raise InputError(
            f"{path}, row {unclear.index[0]}: in {unclear.iloc[0]!r} the mark may be decimal or "
            "part thousands. Settle it with env.decimal=point or env.decimal=comma."
        )
    return "."


def _respelt(path: Path, column: pd.Series, decimal: str) -> pd.Series:
    """With decimal points, and no marks between thousands."""
    other, text = "." if decimal == "," else ",", _plain(column)
    grouped = text[text.str.contains(other, regex=False, na=False)]
    if (wrong := ~grouped.str.fullmatch(_pattern(decimal))).any():
        refuse(
            path, column, wrong, f"is no number with the decimal mark {decimal!r} (env.decimal)."
        )
    return text.str.replace(other, "").str.replace(decimal, ".")


def _floats(text: pd.Series) -> pd.Series:
    try:
        return text.astype(float)  # Exact, where `to_numeric` may be off in the last digit.
    except ValueError:
        return pd.to_numeric(text, errors="coerce")


def numbers(path: Path, column: pd.Series, decimal: str) -> np.ndarray:
    """NaN for empty cells."""
    values = _floats(column) if decimal == "." else None
    if values is None or values.count() < column.count():
        values = _floats(_respelt(path, column, decimal))
    if (wrong := column.notna() & ~np.isfinite(values)).any():
        refuse(path, column, wrong, "is not a finite number. Correct or empty the cell.")
    return values.to_numpy(float)


def flags(path: Path, column: pd.Series, decimal: str) -> np.ndarray:
    """An empty cell is false."""
    values = np.nan_to_num(numbers(path, column.str.casefold().replace(FLAGS), decimal))
    if (wrong := pd.Series(~np.isin(values, (0, 1)), column.index)).any():
        refuse(path, column, wrong, "is not one of 0, 1, true and false.")
    return values == 1


def is_dated(column: pd.Series) -> bool:
    sample = column.dropna().head(SAMPLE)
    return bool(sample.str.contains(r":|\d[-/.]\d+[-/.]\d+(?:\s|$)").sum() > len(sample) / 2)


def seconds(path: Path, column: pd.Series, time_format: str | None) -> np.ndarray:
    """Dates or clock times as seconds since the first, with NaN for empty cells."""
    # Writers drop a fraction of zero, so fractions are read apart from the rest.
    fraction = ("0." + column.str.extract(FRACTION)[0].fillna("0")).astype(float)
    whole = column.str.replace(FRACTION, "", regex=True)
    if time_format is not None:
        formats = [re.sub("[.,]%f", "", time_format)]
    else:
        first = whole.dropna().iloc[0]
        with warnings.catch_warnings(action="ignore"):
            guesses = [guess_datetime_format(first, dayfirst=day) for day in (False, True)]
        # A date that starts with its year has its month next.
        guesses = (
            ["ISO8601"]
            if re.match(r"\d{4}-", first)
            else guesses[: 1 if first[:4].isdigit() else 2]
        )
        formats = [*filter(None, guesses)] or ["%H:%M:%S", "%M:%S", "%I:%M:%S %p"]
    readings = [pd.to_datetime(whole, format=form, errors="coerce", utc=True) for form in formats]
    unread = [column.notna() & reading.isna() for reading in readings]
    if all(wrong.any() for wrong in unread):
        problem = "is not a time like the others. Correct it, or set env.time_format."
        refuse(path, column, min(unread, key=lambda wrong: wrong.sum()), problem)
    elapsed = [
        (reading - reading.dropna().iloc[0]).dt.total_seconds()
        for reading, wrong in zip(readings, unread, strict=True)
        if not wrong.any()
    ]
    if (unclear := (elapsed[0] - elapsed[-1]).abs() > 0).any():
        problem = (
            "may have its day or its month first. Set env.time_format, as '%d/%m/%Y %H:%M:%S'."
        )
        refuse(path, column, unclear, problem)
    return (elapsed[0] + fraction).to_numpy(float)
