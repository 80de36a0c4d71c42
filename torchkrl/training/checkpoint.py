"""The checkpoint file. docs/checkpoints.md gives its format."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from torchkrl.errors import InputError
from torchkrl.training.folder import LAST, write_atomically
from torchkrl.training.migrations import MIGRATIONS

FORMAT = "torchkrl"
FORMAT_VERSION = len(MIGRATIONS) + 1


def write(path: Path, state: dict[str, Any]) -> None:
    content = io.BytesIO()
    torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **state}, content)
    write_atomically(path, content.getvalue())


def locate(run: str | Path) -> Path:
    """The checkpoint that a run folder or file name stands for."""
    path = Path(run) / LAST if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise InputError(
            f"There is no checkpoint at {path}. Give a run folder that holds {LAST}, "
            "or a checkpoint file."
        )
    return path


def read(run: str | Path) -> dict[str, Any]:
    """Tensors on the CPU and built-in values alone: no code from the file runs."""
    path = locate(run)
    content = io.BytesIO(path.read_bytes())
    try:
        # torch.load skips the checksums.
        if damaged := zipfile.ZipFile(content).testzip():
            raise zipfile.BadZipFile(damaged)
        content.seek(0)
        state = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is cut off, damaged or not a torchkrl checkpoint. "
            "Copy it again from its source, or train anew."
        ) from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{path} is not a torchkrl checkpoint. Give a run folder or its {LAST}.")
    if state.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has checkpoint format {state.get('format_version')}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade to a newer torchkrl."
        )
    for migrate in MIGRATIONS[state["format_version"] - 1 :]:
        migrate(state)
    return state
