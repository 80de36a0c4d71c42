"""SIGKILL at random moments, across the learners: does each run resume to the unbroken result?"""

import argparse
import itertools
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import torchkrl
from tests.cases import CASES, outcome, same_state
from torchkrl.training.folder import LAST


def train(name: str, folder: Path) -> None:
    CASES[name].train(3 * CASES[name].half, out=folder, checkpoint_seconds=0)


def kill(name: str, folder: Path, delay: float, in_write: bool) -> str:
    """Counts `delay` from the first checkpoint. Returns where the signal struck."""
    # Forking skips seconds of imports.
    child = multiprocessing.get_context("fork").Process(target=train, args=(name, folder))
    child.start()
    partial = (folder / LAST).with_name(".last.ckpt.partial")
    while child.is_alive() and not (folder / LAST).exists():
        time.sleep(0.001)
    time.sleep(delay)
    while in_write and child.is_alive() and not partial.exists():
        pass
    child.kill()
    child.join()
    if (folder / "summary.json").exists():
        return "after the end"
    return "during a checkpoint write" if partial.exists() else "in training"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted, rng, struck, seconds = parser.parse_args().kills, random.Random(0), Counter(), {}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in CASES:
            train(name, Path(scratch, "warm-up", name))
            started = time.perf_counter()
            train(name, Path(scratch, name))
            seconds[name] = time.perf_counter() - started
        for number, name in enumerate(itertools.cycle(CASES)):
            folder = Path(scratch, str(number))
            where = kill(name, folder, rng.uniform(0, seconds[name]), rng.random() < 0.5)
            if where != "after the end":
                torchkrl.resume(folder)
                same = same_state(outcome(folder), outcome(Path(scratch, name)))
                struck[where, "same weights and rows" if same else f"{name} DIFFERS"] += 1
            if struck.total() == wanted:
                break
    for (where, result), count in sorted(struck.items()):
        print(f"{count:3} killed {where}: {result}")
