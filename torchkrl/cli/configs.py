"""Where the built-in configs are, and what they offer."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries the checkout's top-level conf/ inside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def options(group: str) -> dict[str, str]:
    """Each built-in choice of a config group, with the comment that opens its file."""

    def description(path: Path) -> str:
        lines = path.read_text(encoding="utf-8").splitlines()
        return next(line[2:] for line in lines if line.startswith("# ") and "@package" not in line)

    return {path.stem: description(path) for path in sorted((CONF / group).glob("*.yaml"))}
