"""Numbers from what a user hands over: labelled tables are read by name, and masks become NaN.

Tables are known by their attributes, so that this needs no pandas.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkrl.errors import InputError

PLAIN = frozenset([float, int, np.float64, np.float32])


def name_key(name: str) -> str:
    """What is left of a name when letter case, spaces and underscores do not matter."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def labels_of(given: Any) -> list[Any]:
    """A DataFrame's columns, a Series' index or a named tuple's fields. Anything else has none."""
    kind = type(given)
    if hasattr(kind, "columns"):
        return list(given.columns)
    if hasattr(kind, "iloc"):
        return list(given.index)
    return list(getattr(kind, "_fields", ()))


def _texts(labels: list[Any], names: Sequence[str]) -> list[str | None]:
    """The labels that can be names. Numbers can only where they name a log's columns exactly."""
    chosen = len(labels) == len(names) and labels != list(range(len(labels)))
    if chosen and sorted(map(str, labels)) == sorted(names):
        return [str(label) for label in labels]
    return [label if isinstance(label, str) else None for label in labels]


def _places(texts: list[str | None], name: str, others: Sequence[str]) -> list[int]:
    """The labels that spell the name, or else those that nearly do and spell no other."""
    if name in texts:
        return [place for place, text in enumerate(texts) if text == name]
    key, near = name_key(name), [None if text in others else text for text in texts]
    return [place for place, text in enumerate(near) if text and name_key(text) == key]


def in_order(given: Any, names: Sequence[str], what: str, others: Sequence[str] = ()) -> Any:
    """The named columns of a table, in the order of `names`.

    Anything whose labels hold none of the names is returned as it is, to be read by position,
    unless they name `others`: signals of the same plant that do not belong here.
    """
    texts = _texts(labels_of(given), names)
    if not (names and any(texts)):
        return given
    places = {name: _places(texts, name, [*names, *others]) for name in names}
    if not (any(places.values()) or set(others) & set(texts)):
        return given
    if missing := [name for name in names if not places[name]]:
        raise InputError(
            f"{missing} is not among the labels of {what}, {[*filter(None, texts)]}. Labels are "
            f"matched by name, so give all of {list(names)}, or plain numbers in that order."
        )
    if twice := [name for name in names if len(places[name]) > 1]:
        raise InputError(f"{twice[0]!r} is more than once among the labels of {what}. Keep one.")
    order = [places[name][0] for name in names]
    if isinstance(given, tuple):
        return [given[place] for place in order]
    if hasattr(type(given), "columns"):
        return given[[given.columns[place] for place in order]]
    return given.iloc[order]


def as_numbers(
    given: Any, names: Sequence[str] = (), what: str = "", others: Sequence[str] = ()
) -> np.ndarray:
    """A float64 copy `in_order`, with NaN for each masked or missing value.

    Labels that do not fit raise `InputError`, and anything but numbers NumPy's own errors.
    """
    kind = type(given)
    if kind is np.ndarray and given.dtype != object:
        return np.array(given, dtype=np.float64)
    if kind not in (list, tuple):
        given = in_order(given, names, what, others)
    if isinstance(given, list | tuple):
        if not PLAIN.issuperset(map(type, given)):
            given = [as_numbers(item, names, what, others) for item in given]
    elif isinstance(given, np.ma.MaskedArray):
        return as_numbers(np.where(np.ma.getmaskarray(given), np.nan, given.data))
    elif kind.__name__ == "NAType":  # pandas' NA refuses to be a float.
        return np.array(np.nan)
    elif (hasattr(kind, "iloc") or kind is np.ndarray) and np.asarray(given).dtype == object:
        return as_numbers(np.asarray(given).tolist())
    return np.array(given, dtype=np.float64)
