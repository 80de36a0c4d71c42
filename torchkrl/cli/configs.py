"""Where the built-in configs are, and what they offer."""

import ast
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries the checkout's top-level conf/ inside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_SOURCES = {"learner": "learners", "env": "envs", "objective": "objectives"}


def _named_classes(group: str) -> Iterator[tuple[str, str]]:
    """Names and first lines of docstrings, from the source: importing it would import torch."""
    for path in (_PACKAGE / _SOURCES[group]).rglob("*.py") if group in _SOURCES else ():
        for kind in ast.parse(path.read_bytes()).body:
            if not isinstance(kind, ast.ClassDef):
                continue
            for line in kind.body:
                match line:
                    case ast.Assign([ast.Name("name")], ast.Constant(str(name))):
                        yield name, (ast.get_docstring(kind) or "").partition("\n")[0]


def options(group: str) -> dict[str, str]:
    """Each built-in choice of a group, with its file's opening comment or else its docstring."""

    def description(path: Path) -> str:
        lines = path.read_text(encoding="utf-8").splitlines()
        return next(line[2:] for line in lines if line.startswith("# ") and "@package" not in line)

    files = {path.stem: description(path) for path in (CONF / group).glob("*.yaml")}
    return dict(sorted((dict(_named_classes(group)) | files).items()))
