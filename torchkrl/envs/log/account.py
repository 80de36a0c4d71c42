"""Where each row of a file went."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Account:
    """A file's tally: each row read starts a transition, or is in `rest` with the reason."""

    path: Path
    read: int = 0
    dated: bool = False  # Whether its times are dates or clock times, which are read as seconds.
    sparse: bool = False  # Whether it has so many empty cells that it may be a log of changes.
    rest: list[tuple[int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def count(self, rows: int, reason: str) -> None:
        if rows:
            self.rest.append((int(rows), reason))

    def leave_out(self, rows: Sequence[int], reason: str) -> None:
        if len(rows):
            self.count(len(rows), f"{reason} (first at row {rows[0]})")

    def resample(self, before: int, after: int) -> None:
        if after > before:
            self.notes.append(f"Resampling adds {after - before:,} rows.")
        self.count(max(before - after, 0), "are merged by resampling")

    @property
    def advice(self) -> str:
        """What to add to a message that few of its rows are of use."""
        hint = " If an empty cell means no change, as in a log of changes, set env.hold=true."
        return hint if self.sparse else ""

    def text(self, transitions: int, step: float | None) -> str:
        length = "" if step is None else f" with a step of {step:g}"
        lines = [
            f"{self.path}: {self.read:,} rows read, {transitions:,} transitions made{length}.",
            *(f"{rows:,} of {self.read:,} rows {reason}." for rows, reason in self.rest),
            *self.notes,
        ]
        return "\n  ".join(lines)
