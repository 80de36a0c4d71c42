"""A rig's trials as CSV files, written while they run by a thread of their own."""

import atexit
import csv
import io
import itertools
import logging
import math
import os
import threading
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from torchkrl.envs import Task, Transitions
from torchkrl.errors import InputError
from torchkrl.training.folder import writing

TRIALS = "trials"
FLUSH_SECONDS = 0.2

logger = logging.getLogger(__name__)
Row = list[float | None]


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.stem}.lock"), timeout=0, thread_local=False)


def _text(rows: list) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class TrialFile:
    """The caller appends to `rows`, and may change the last of them until it appends another."""

    def __init__(self, folder: Path, task: Task) -> None:
        self.folder, self.rows = folder / TRIALS, list[Row]()
        self._header = _text(
            [[*task.observations.names, *task.actions.names, "reward", "terminal"]]
        )
        self._path: Path | None = None
        self._lock: FileLock | None = None
        self._settled, self._offset = 0, 0  # The rows that are final, and where they end.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def _create(self) -> Path:
        self.folder.mkdir(exist_ok=True)
        paths = (self.folder / f"{number:04}.csv" for number in itertools.count(1))
        for path in (path for path in paths if not path.exists()):
            try:
                (lock := _lock(path)).acquire()
                path.touch(exist_ok=False)
            except (Timeout, FileExistsError):
                continue
            self._lock = lock
            break
        return path

    def _write(self) -> None:
        """The last row is written too, and again once it is final."""
        if not (rows := self.rows[self._settled :]):
            return
        self._path = self._path or self._create()
        final = (b"" if self._offset else self._header) + _text(rows[:-1])
        with self._path.open("r+b") as file:
            file.seek(self._offset)
            file.write(final + _text(rows[-1:]))
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        self._settled, self._offset = self._settled + len(rows) - 1, self._offset + len(final)

    def _keep_writing(self) -> None:
        failing = False
        while not self._stop.wait(FLUSH_SECONDS):
            try:
                self._write()
                failing = False
            except OSError as error:
                if not failing:
                    logger.warning("The trial's rows are only in memory for now: %s", error)
                failing = True

    def close(self) -> None:
        """If the rows cannot be written it raises, and can be called again."""
        self._stop.set()
        self._thread.join()
        with writing(self._path or self.folder / "trial.csv") if self.rows else io.BytesIO():
            self._write()
        self.rows = []
        atexit.unregister(self.close)
        if self._lock is not None:
            self._lock.release()


def finished_trials(folder: Path) -> list[Path]:
    """The files of the trials that no process is still writing."""
    paths = sorted((folder / TRIALS).glob("[0-9]*.csv"))
    for path in paths:
        try:
            with _lock(path):
                pass
        except Timeout:
            raise InputError(
                f"Another process is running a trial in {folder}. Wait for it."
            ) from None
    return paths


def read_trial(path: Path, task: Task, device: torch.device) -> Transitions:
    """The steps between rows that are whole and finite, with no replica axis."""
    size, width = task.observations.size, task.observations.size + task.actions.size + 2
    # A kill can cut the last line short.
    lines = path.read_bytes().decode(errors="replace").rpartition("\n")[0]
    cells = [row for row in list(csv.reader(io.StringIO(lines)))[1:] if len(row) == width]
    try:
        numbers = [[float(cell or math.nan) for cell in row] for row in cells]
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Mend it, or move it away.") from error
    rows = torch.tensor(numbers, dtype=torch.float64, device=device).view(-1, width)
    now, after = rows[:-1], rows[1:, :size]
    ended, whole = now[:, -1] == 1, now[:, :-1].isfinite().all(1) & after.isfinite().all(1)
    last = torch.arange(len(now), device=device) == len(now) - 1
    data = Transitions(
        now[:, :size], now[:, size:-2], now[:, -2], after, ended, last & ~ended, last | ~last
    )
    return data.rows(whole) if len(now) else data
