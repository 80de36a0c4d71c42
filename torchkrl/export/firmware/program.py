"""A C file under construction: its constants, tables, state and parts."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np

from torchkrl.errors import InputError

# It stands for no limit, and its square is never taken.
FAR = 1e30
# Of saved registers and spilled values in each call, and the most calls within each other.
FRAME_BYTES, DEEPEST_CALLS = 110, 5
CELL_BYTES = {"float": 4, "int16_t": 2, "int8_t": 1}
# Upper bounds on each part's code on a Cortex-M4 at -O2. The tests compare them with builds.
CODE_BYTES = {
    "shell": 1300,
    "options": 150,
    "expansion": 600,
    "plain": 450,
    "model": 1400,
    "filter": 1500,
    "observer": 100,
    "filtered": 600,
}
ANGLE_BYTES = 500


def _tracker_bytes(macros: dict[str, Any]) -> int:
    """An upper bound on all of a tracker's code, fitted to builds of many shapes.

    The compiler drops what a run lacks, and the loops over a single reading or action.
    """
    readings, actions = macros["READINGS"], macros["EFFECTS"]
    terms = [
        (4830, True),
        (1000, readings > 1),
        (200, readings > 2),
        (700, actions > 1),
        (400, actions > 2),
        (300, max(readings, actions) > 3),
        (200, macros["UNCERTAIN"] > 8),
        (200, macros["MEASURED"] > 3 * readings),
        (500, macros["LIMITED"] or macros["BOUNDED_MOVES"]),
        (150, macros["BOUNDED_MOVES"]),
        (1100, macros["LIMITED"]),
        (400, macros["LIMITED"] > 1),
        (100, macros["STAGES"] > 1),
        (200, not macros["TABULATED"]),
        (150, not macros["STEADY"]),
        (650, macros["LAW_CENTRES"]),
        (200, macros["KNOTS"] > 2),
        (550, macros["LAGS"]),
        (200, macros["INPUTS"] > actions),
        (900, macros["ANGLES"]),
        (150, macros["BOUNDED"]),
        (600, macros["TRADES"]),
        (200, macros["OPTIONS"]),
        (1750 + 370 * (readings > 1) + 250 * (actions > 1), macros["WATCHING"]),
        (1750 + 150 * (readings > 1) + 200 * (actions > 1), macros["FITS"]),
        (750, macros["ADAPTS"]),
        (4700, macros["ECONOMIC"]),
    ]
    return sum(size for size, present in terms if present)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise InputError(
            f"The last part of --out names the C functions, and {name!r} cannot. Use up to 40 "
            "letters, digits and underscores, starting with a letter, and no suffix."
        )


def literal(value: float) -> str:
    assert value == value, "To some compilers NAN is no constant."
    single = np.float32(min(max(value, -FAR), FAR) * (abs(value) > 1e-37))
    return np.format_float_scientific(single, trim="-") + "f"


@dataclass
class Program:
    """`scratch` counts the floats on the stack at its deepest, and `operations` those of a step.

    `pointers` has the width of each table that the caller owns.
    """

    constants: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    state: dict[str, int] = field(default_factory=dict)
    pointers: dict[str, int] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)
    scratch: int = 0
    operations: int = 0

    def define(self, **constants: float) -> None:
        self.constants |= {
            k: literal(x) if isinstance(x, float) else int(x) for k, x in constants.items()
        }

    def floats(self, **tables: Any) -> None:
        for name, values in tables.items():
            self.tables[name] = "float", [*map(literal, np.asarray(values, float).ravel())]

    def indices(self, **tables: Any) -> None:
        for name, values in tables.items():
            cells = np.asarray(values, int).ravel()
            self.tables[name] = (
                "int8_t" if (abs(cells) < 128).all() else "int16_t",
                [*map(str, cells)],
            )

    def add(self, tables: Any, leave: Sequence[str] = ()) -> None:
        """The fields of a named tuple of tables, but for some. Numbers become macros."""
        for name, value in tables._asdict().items():
            if name in leave:
                continue
            if not isinstance(value, np.ndarray):
                self.define(**{name.upper(): value})
            else:
                (self.floats if value.dtype.kind == "f" else self.indices)(**{name: value})

    @property
    def flash_bytes(self) -> int:
        data = sum(len(cells) * CELL_BYTES[kind] for kind, cells in self.tables.values())
        if "tracker" in self.parts:
            return data + _tracker_bytes(self.constants)
        code = sum(CODE_BYTES[part] for part in self.parts)
        return data + code + ANGLE_BYTES * self.constants["ANGLES"]

    @property
    def features(self) -> tuple[int, int]:
        """How many a policy has, or a tracker's law, and the least bytes that each takes."""
        if "FEATURES" in self.constants:
            tag = CELL_BYTES[self.tables["tags"][0]]
            return self.constants["FEATURES"], 4 * self.constants["DIMS"] + 4 + tag
        return self.constants["LAW_CENTRES"], 4 * self.constants["REGRESSORS"] + 6

    @property
    def ram_bytes(self) -> int:
        """The state, and the stack with its saved registers and the self-test's own state."""
        return 4 * (
            2 * (sum(self.state.values()) + 2 * len(self.pointers) + 2) + self.scratch
        ) + FRAME_BYTES * min(len(self.parts), DEEPEST_CALLS)

    def source(self, name: str) -> str:
        def part(stem: str) -> str:
            return (files(__package__) / f"{stem}.c").read_text("utf-8").replace("PREFIX", name)

        lines = [f'/* Made by torchkrl. {name}.h says how to use it. */\n#include "{name}.h"\n']
        lines += [f"#define {key} {value}" for key, value in self.constants.items()]
        calls = "".join(f" DO({table}, {width})" for table, width in self.pointers.items())
        lines += [f"#define EACH_TABLE(DO){calls}", "", part("basics")]
        for table, (kind, cells) in self.tables.items():
            rows = textwrap.wrap(", ".join(cells or ["0"]), 96, break_on_hyphens=False)
            lines += ["\n    ".join([f"TABLE {kind} {table}[] FLASH = {{", *rows]) + "\n};"]
        return "\n".join([*lines, "", *map(part, ["bounds", *self.parts])])
