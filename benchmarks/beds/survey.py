"""Several figures for each of a bed's runs, as a table of their quantiles."""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.beds import runner
from benchmarks.beds.draws import SEEDS, Bed, Draw

# From a draw and the folder of its run.
Measure = Callable[[Draw, Path], dict[Any, Any]]


def _measure_one(measure: Measure, which: runner.Candidate, draw: Draw) -> dict[Any, Any]:
    sys.path.insert(0, str(which.source))
    logging.disable()
    found = measure(draw, which.result_file(draw).with_name("run"))
    print(draw, found, file=sys.stderr, flush=True)
    return found


def measured(bed: Bed, measure: Measure, draws: list[Draw], jobs: int) -> list[dict[Any, Any]]:
    """On a copy of the working tree, which first trains any runs that are missing."""
    which = runner.candidate(bed, None)
    runner.run(bed, which, draws, jobs)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(_measure_one, measure, which), draws))


@contextmanager
def chip_of(run: Path) -> Iterator[Any]:
    """The run's firmware on a Cortex-M4 in QEMU."""
    import torchkrl
    from tests.chips import CortexM4

    with tempfile.TemporaryDirectory() as folder:
        torchkrl.export_policy(run, "mcu", Path(folder, "controller"), max_bytes=32_000)
        with CortexM4(folder) as chip:
            yield chip


def table(found: list[dict[str, float]]) -> str:
    figures = pd.DataFrame(found).describe([0.1, 0.5, 0.9]).T
    return figures[["count", "min", "10%", "50%", "90%", "max"]].to_string(float_format="%.3g")


def main(bed: Bed, measure: Callable[[bool, Draw, Path], Any], description: str | None) -> None:
    """`measure` is first told whether to run the firmware too."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("size", nargs="?", default="quick", choices=["quick", "full", "long"])
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--chip", action="store_true", help="also on a Cortex-M4 in QEMU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    draws = bed.draws(given.size, SEEDS[given.seeds], None)
    print(table(measured(bed, partial(measure, given.chip), draws, given.jobs)))
