"""A C file under construction: its constants, tables, state and parts."""

import re
import textwrap
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np

from torchkrl.errors import InputError

# It stands for no limit, and its square is never taken.
FAR = 1e30
# Upper bounds on each part's code on a Cortex-M4 at -O2. The tests compare them with builds.
CODE_BYTES = {
    "shell": 1300,
    "options": 150,
    "redundancy": 900,
    "expansion": 600,
    "plain": 450,
    "filter": 3000,
    "filtered": 600,
    "tracker": 6000,
}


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
    """`scratch` counts the floats on the stack at its deepest, and `operations` those of a step."""

    constants: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    state: dict[str, int] = field(default_factory=dict)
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
            self.tables[name] = "int16_t", [*map(str, np.asarray(values, int).ravel())]

    @property
    def flash_bytes(self) -> int:
        data = sum(
            len(cells) * (4 if kind == "float" else 2) for kind, cells in self.tables.values()
        )
        return (
            data
            + sum(CODE_BYTES[part] for part in self.parts)
            + 500 * bool(self.constants["ANGLES"])
        )

    @property
    def ram_bytes(self) -> int:
        """The state, and the stack with its saved registers and the self-test's own state."""
        return 4 * (2 * (sum(self.state.values()) + 2) + self.scratch) + 110 * len(self.parts)

    def source(self, name: str) -> str:
        def part(stem: str) -> str:
            return (files(__package__) / f"{stem}.c").read_text("utf-8").replace("PREFIX", name)

        lines = [f'/* Made by torchkrl. {name}.h says how to use it. */\n#include "{name}.h"\n']
        lines += [f"#define {key} {value}" for key, value in self.constants.items()]
        lines += ["", part("basics")]
        for table, (kind, cells) in self.tables.items():
            rows = textwrap.wrap(", ".join(cells), 96, break_on_hyphens=False)
            head = f"static const {kind} {table}[{len(cells)}] FLASH = {{"
            lines += ["\n    ".join([head, *rows]) + "\n};"] * bool(cells)
        return "\n".join([*lines, "", *map(part, self.parts)])
