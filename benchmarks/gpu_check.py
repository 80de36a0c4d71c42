"""Run the CUDA tests and benchmarks within eight minutes, and write one table.

Each part has a process and a deadline of its own, so one that crashes or hangs costs only its rows.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import torchkrl
from benchmarks import egd, egd_stress
from benchmarks.measure import interleaved, processor
from tests.graphs import solve_by_replay
from torchkrl.lasso.problem import Problems

ROOT = Path(__file__).parents[1]
# What was checked, the result, and whether it is right.
Row = tuple[str, str, bool]


def _tests(device: str, *selection: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        pytest.main(["-q", "-m", "cuda", f"--gpu={device}", f"--junitxml={report}", *selection])
        counts = ElementTree.parse(report).find("testsuite").attrib
    total, others = int(counts["tests"]), ("failures", "errors", "skipped")
    passed = total - sum(int(counts[kind]) for kind in others)
    yield "Tests", f"{passed} of {total} pass", 0 < passed == total


def egd_tests(device: str) -> Iterator[Row]:
    return _tests(device, "tests/test_egd.py")


def learner_tests(device: str) -> Iterator[Row]:
    marked = [path for path in ROOT.glob("tests/test_*.py") if b"mark.cuda" in path.read_bytes()]
    return _tests(device, *(str(path) for path in marked if path.name != "test_egd.py"))


def _by_graph(problems: egd.Problems, most_active: int, device: str) -> egd.Job:
    """The time includes the capture."""
    x, y, lam = (torch.as_tensor(part, device=device) for part in problems)
    ones = torch.ones_like(x[:, :1])
    stops = 0.0, 0.0, most_active, 10 * most_active
    given = Problems(x, y[:, None], ones, ones > 0, 0 * ones, lam[:, None], *stops, False)
    return lambda: solve_by_replay(given).weights.cpu().numpy()


def egd_speed(device: str) -> Iterator[Row]:
    many = (3000 if device == "cuda" else 300, *egd.SIZES[0][1:])
    for size in (many, *egd.SIZES):
        problems = egd.make(2, *size)
        jobs = {
            "Numba": egd.ours(problems, "numba"),
            "torch": egd.ours(problems, "torch", device),
            "one graph": _by_graph(problems, size[-1] + 1, device),
        }
        seconds = interleaved(jobs, 3 if device == "cuda" else 1)
        for name in ("torch", "one graph"):
            gap, lead = egd.worst_gap(problems, jobs[name]()), seconds["Numba"] / seconds[name]
            result = f"{1000 * seconds[name]:.1f} ms, {lead:.2f} times Numba's speed, gap {gap:.0e}"
            yield "{} of {} x {}, {name}".format(*size, name=name), result, bool(gap < egd.GAP)


def egd_accuracy(device: str) -> Iterator[Row]:
    problems = [egd_stress.draw(egd_stress.FIRST_SEED + i) for i in range(100)]
    counts = Counter(egd_stress.verdicts(problems, "torch", device))
    result = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    yield "Stress problems", result, "WRONG" not in counts


def learner_speed(device: str) -> Iterator[Row]:
    def microseconds(device: str, replicas: int, episodes: int) -> float:
        learner = torchkrl.KernelTD(kernel=torchkrl.Gaussians([0.08, 0.11, 0.15]))
        settings = {"device": device, "replicas": replicas, "episodes": episodes}
        run = torchkrl.train(
            learner, torchkrl.Pendulum(), eval_episodes=0, progress=False, **settings
        )
        return 1e6 * run.summary["train_seconds"] / sum(run.summary["transitions"])

    microseconds(device, 2, 2), microseconds("cpu", 2, 2)  # Set-up is no part of the time.
    for replicas in (100, 1000):
        there, here = microseconds(device, replicas, 20), microseconds("cpu", replicas, 20)
        result = f"{there:.1f} us a transition, {here / there:.2f} times the CPU's speed"
        yield f"kernel_td, {replicas} replicas", result, True


# Each part, and the second by which it has to end. Time that one leaves goes to the next.
PARTS = {egd_tests: 100, learner_tests: 330, egd_speed: 395, egd_accuracy: 425, learner_speed: 455}


def run_part(name: str, device: str, seconds: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows")).touch()
        command = ["-m", __spec__.name, f"--device={device}", f"--part={name}", f"--out={file}"]
        try:
            status = subprocess.run(
                [sys.executable, *command], cwd=ROOT, timeout=seconds
            ).returncode
            fault = f"crashed with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            fault = f"stopped after {seconds:.0f} s"
        rows = [json.loads(line) for line in file.read_text().splitlines()]
    return [*rows, ("The rest", fault, False)] if fault else rows


def check(device: str, out: Path) -> bool:
    started, lines, sound = time.monotonic(), [], True
    for part, deadline in PARTS.items():
        name, left = part.__name__, deadline - (time.monotonic() - started)
        for what, result, right in run_part(name, device, left):
            lines.append(f"| {name} | {what} | {result} | {'ok' if right else 'FAILED'} |")
            sound &= right
    where = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal with no GPU"
    head = [
        f"{where}. {processor()}, one thread. torch {torch.__version__}, "
        f"Python {platform.python_version()}. {time.monotonic() - started:.0f} s in all.\n",
        "| Part | Check | Result | Verdict |",
        "| --- | --- | --- | --- |",
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join([*head, *lines, ""]))
    print(f"\n{out.read_text()}\nWritten to {out}")
    return sound


if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.md"))
    parser.add_argument("--part", choices=parts, help="run this alone, and write its rows as JSON")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here. To rehearse, run `make gpu-check DEVICE=cpu`.")
    if not given.part:
        sys.exit(0 if check(given.device, given.out) else 1)
    torch.set_num_threads(1)
    with given.out.open("w") as rows:
        for row in parts[given.part](given.device):
            print(json.dumps(row), file=rows, flush=True)
