"""Logs in long form, in which each row holds the name of a signal and its value."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchkrl.envs.log.shape import FIGURE
from torchkrl.errors import InputError, suggestion
from torchkrl.labels import name_key

# A wrong env.tag may have another name in every row.
MOST_LISTED = 100
# A name that stands beside a number or a time in so many rows is no header.
TELLING = 3
BETWEEN_CELLS = re.compile(r"[,;\t|]")


def spelling(path: Path, name: str, tags: Counter[str]) -> str:
    """How the file writes this signal's name. `tags` counts the rows of every signal in it."""
    matches = [name] if name in tags else [tag for tag in tags if name_key(tag) == name_key(name)]
    if len(matches) > 1:
        raise InputError(f"{path}: the signal {name!r} may be any of {matches}. Name one exactly.")
    if not matches:
        listed = [tag for tag, _ in tags.most_common(MOST_LISTED)]
        rest = f" There are {len(tags) - len(listed):,} more." * (len(tags) > len(listed))
        raise InputError(
            f"{path} has no signal {name!r} in the column of env.tag, and each file needs every "
            f"signal. {suggestion(name, listed)}{rest}"
        )
    return matches[0]


def refuse_if_long(path: Path, lines: Iterable[str], names: Sequence[str]) -> None:
    """For a file whose header lacks these names: they may stand in its rows."""
    keys = {name_key(name) for name in names if not FIGURE.match(name)}
    # Splitting every line of a long file would be slow.
    words = [key.partition(" ")[0] for key in keys]

    def named(line: str) -> set[str]:
        if not any(map(line.casefold().__contains__, words)):
            return set()
        cells = [cell.strip().strip('"') for cell in (*BETWEEN_CELLS.split(line), *line.split())]
        found = {cell for cell in cells if name_key(cell) in keys}
        return found if len(found) == 1 and any(map(FIGURE.match, cells)) else set()

    hits = ((row, name) for row, line in enumerate(lines, 1) for name in named(line))
    if len(first := list(itertools.islice(hits, TELLING))) == TELLING:
        row, name = first[0]
        raise InputError(
            f"{path} seems to be in long form: {name!r} is no column, but stands in row {row} and "
            "others. Name the column of signal names as env.tag, that of values as env.value, and "
            "that of times as env.time. For Home Assistant: env.tag=entity_id env.value=state "
            "env.time=last_changed."
        )
