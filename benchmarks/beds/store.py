"""Where the beds keep what they have computed."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
# The files that decide each bed's scores. When one changes, no earlier result is used.
DEFINITIONS = {
    "loops": ("draws.py", "loops.py", "processes.py", "process_logs.py", "pid.py"),
    "machines": ("draws.py", "machines.py", "mechanisms.py", "equations.py", "references.json"),
}
DEFINITIONS["limits"] = (*DEFINITIONS["loops"], "limits.py")
DEFINITIONS["spare"] = (*DEFINITIONS["loops"], "spare.py")
DEFINITIONS["rooms"] = ("draws.py", "rooms.py")


def home() -> Path:
    return Path(os.environ.get("TORCHKRL_BEDS", ROOT / "outputs/beds")).absolute()


def digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


@cache
def version(bed: str) -> str:
    files = {name: Path(__file__).with_name(name).read_bytes() for name in DEFINITIONS[bed]}
    return f"{bed}-{digest(files)}"


def write(path: Path, content: bytes) -> None:
    """All or nothing, so that a run can be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def remembered(search: Callable[[str, int], np.ndarray], family: str, seed: int) -> np.ndarray:
    """A search on a true loop, which no commit changes."""
    path = home() / version("loops") / search.__name__ / f"{family}-{seed}.json"
    if not path.exists():
        write(path, json.dumps(search(family, seed).tolist()).encode())
    return np.array(json.loads(path.read_bytes()))
