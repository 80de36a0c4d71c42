"""The CPU time of the README's oven with an empty Numba cache, now and at a commit, in turns."""

import argparse
import compileall
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import processor

ROOT = Path(__file__).parents[1]
COMMAND = (
    "-m torchkrl learner=gp_mpc env=log env.path=oven.csv env.state=[celsius] env.action=[power] "
    "objective=track objective.limits={celsius:[null,70]} hydra.run.dir=oven"
)


def output_of(*command: str, **options: object) -> bytes:
    done = subprocess.run(command, capture_output=True, **options)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return done.stdout


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cold_seconds(source: Path) -> float:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, "-c", next(x for x in blocks if '"oven.csv"' in x), cwd=folder)
        own = {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": folder, "OMP_NUM_THREADS": "1"}
        before = children_seconds()
        output_of(sys.executable, *COMMAND.split(), cwd=folder, env=os.environ | own)
        return children_seconds() - before


def main(commit: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = output_of("git", "archive", "--", commit, "torchkrl", "conf", cwd=ROOT)
        output_of("tar", "-x", cwd=folder, input=archive)
        sources = {"working tree": ROOT, commit: Path(folder)}
        for source in sources.values():  # As pip does, so that neither is timed making bytecode.
            compileall.compile_dir(source / "torchkrl", quiet=1)
        turns = [list(map(cold_seconds, sources.values())) for _ in range(rounds)]
    print(f"{processor()}: seconds of CPU time in each round")
    for name, seconds in zip(sources, zip(*turns, strict=True), strict=True):
        print(f"  {name}: {', '.join(f'{each:.1f}' for each in seconds)}")
    print(f"  median ratio: {statistics.median(now / then for now, then in turns):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
