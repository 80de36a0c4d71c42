"""Numbers, tables and comments as C text."""

import math
import re
import textwrap
from collections.abc import Iterable


def number(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    return repr(float(value)).replace("inf", "INFINITY")


def table(name: str, values: Iterable[float]) -> str:
    cells = [number(value) for value in values]
    lines = textwrap.wrap(", ".join(cells), 96, break_on_hyphens=False)
    return (
        "\n    ".join([f"static const TORCHKRL_FLASH double {name}[{len(cells)}] = {{", *lines])
        + "\n};"
    )


def harmless(name: str) -> str:
    """A user's text, with nothing left that could end a comment or a line."""
    return re.sub(r"[^A-Za-z0-9 _.,'()\[\]%+-]", "_", name)[:80]
