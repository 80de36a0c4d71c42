"""Running a bed's draws on a copy of the source, on every core, with each result kept on disk."""

import io
import json
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from benchmarks.beds.draws import Bed, Draw
from benchmarks.beds.store import ROOT, digest, home, version, write


class Result(NamedTuple):
    """A refusal is a warning, and a crash is none. `seconds` are those of the CPU in training."""

    score: float
    warnings: list[str]
    seconds: float
    crash: str = ""


class Candidate(NamedTuple):
    """What is judged: a copy of the source, its handicap, and the folder for its runs."""

    source: Path
    runs: Path
    handicap: float = 0.0
    measure: str = "result"  # One run can be judged in several ways.

    def result_file(self, draw: Draw) -> Path:
        return self.runs / str(draw) / f"{self.measure}-{self.handicap:g}.json"


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return done.stdout


def _source(commit: str | None) -> dict[str, bytes]:
    if commit is None:
        names = _git("ls-files", "-zco", "--exclude-standard", "torchkrl").decode().split("\0")
        return {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()}
    known = _git("rev-parse", "--verify", "--end-of-options", commit).decode().strip()
    with tarfile.open(fileobj=io.BytesIO(_git("archive", known, "torchkrl"))) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}


def candidate(bed: Bed, commit: str | None) -> Candidate:
    """A commit, or the working tree as it is now. It can be edited while the copy runs."""
    files = _source(commit)
    source = home() / "sources" / digest(files)
    for name, content in files.items():
        if not (source / name).exists():
            write(source / name, content)
    return Candidate(source, home() / version(bed.name) / source.name)


def _start_worker(bed: Bed, source: Path, trains: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.path.insert(0, str(source))
    logging.disable()
    import torchkrl

    assert Path(torchkrl.__file__).is_relative_to(source), "A bed imported torchkrl too soon."
    if trains:  # So that no draw's time includes compiling.
        with tempfile.TemporaryDirectory() as folder:
            bed.warm_up(Path(folder))


def _run_one(bed: Bed, which: Candidate, draw: Draw, figures: bool) -> None:
    import torchkrl

    folder = which.result_file(draw).parent
    trained, seconds = folder / "seconds.json", np.nan
    try:
        if not trained.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write(trained, json.dumps(bed.train(draw, folder, figures)).encode())
        seconds = json.loads(trained.read_bytes())
        warnings = json.loads((folder / "run/summary.json").read_bytes())["warnings"]
        figure = folder / "trial.png" if figures else None
        score = bed.judge(draw, torchkrl.load(folder / "run"), which.handicap, figure)
        result = Result(float(score), warnings, seconds)
    except torchkrl.TorchKRLError as error:
        result = Result(bed.failure, [f"Refused: {error}"], seconds)
    except (OSError, ImportError, gymnasium.error.Error):
        raise  # The machine is at fault, and not the method.
    except Exception:
        result = Result(bed.failure, [], seconds, traceback.format_exc())
    write(which.result_file(draw), json.dumps(result._asdict()).encode())


def run(
    bed: Bed, which: Candidate, draws: list[Draw], jobs: int, figures: bool = False
) -> dict[Draw, Result]:
    """The draws' results, of which only the missing ones are computed."""

    def result(draw: Draw) -> Result:
        return Result(**json.loads(which.result_file(draw).read_bytes()))

    missing = [draw for draw in draws if not which.result_file(draw).exists()]
    trains = not all(which.result_file(draw).with_name("seconds.json").exists() for draw in missing)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", MUJOCO_GL="disable")
    context: Any = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, _start_worker, (bed, which.source, trains)) as pool:
        try:
            futures = {pool.submit(_run_one, bed, which, draw, figures): draw for draw in missing}
            for count, future in enumerate(as_completed(futures), 1):
                future.result()
                found = result(draw := futures[future])
                note = " crashed" if found.crash else " warned" * bool(found.warnings)
                line = f"{count}/{len(missing)} {draw}: {found.score:.3g}{note}"
                print(f"{line}, {found.seconds:.0f} s", file=sys.stderr, flush=True)
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise
    return {draw: result(draw) for draw in draws}
