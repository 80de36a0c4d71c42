"""What both beds share: draws from a seed, and what a bed must provide."""

import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The first seed of each set. Design on the first, and run the second only to report.
SEEDS = {"design": 0, "report": 1_000_000}


def generator(family: str, seed: int, purpose: str = "plant") -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(f"{family} {purpose}".encode())])


def log_uniform(rng: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def train_gp_mpc(env: Any, folder: Path, **settings: Any) -> float:
    """With its defaults. Returns the CPU seconds."""
    import torchkrl

    started, quiet = time.process_time(), {"progress": False, "eval_episodes": 0}
    torchkrl.train(torchkrl.GPMPC(), env, out=folder / "run", **quiet, **settings)
    return time.process_time() - started


class Draw(NamedTuple):
    """One problem. `data` is the kind of log, or the number of steps to learn from."""

    family: str
    seed: int
    data: str

    def __str__(self) -> str:
        return f"{self.family}/{self.seed}/{self.data}"


class Bed(NamedTuple):
    """Only `train` and `judge` touch torchkrl, and only by its public names, so any commit runs.

    Attributes:
        draws: from a size, the first seed and any `--data`.
        train: writes a draw's run into a folder, with figures if asked. Returns its CPU seconds.
        judge: the score of a draw's policy under a handicap. It draws the trial if given a path.
        groups: the rows of the table that a draw counts in, its family first.
        good, bad: scores at least so good, and worse than so bad. `failure` is that of no policy.
        relative: whether scores are compared by their ratio, and not by their difference.
    """

    name: str
    meaning: str
    draws: Callable[[str, int, str | None], list[Draw]]
    train: Callable[[Draw, Path, bool], float]
    warm_up: Callable[[Path], None]
    judge: Callable[[Draw, Any, float, Path | None], float]
    groups: Callable[[Draw], list[str]]
    good: float
    bad: float
    failure: float
    relative: bool

    @property
    def worse(self) -> int:
        """1 if a higher score is worse, and else -1."""
        return 1 if self.bad > self.good else -1
