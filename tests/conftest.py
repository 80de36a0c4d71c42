import logging
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

# The suite runs one process per core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", default="cuda", help="`cpu` rehearses the tests marked cuda")


def pytest_runtest_setup(item):
    wanted = item.get_closest_marker("cuda") and item.config.getoption("gpu") == "cuda"
    if wanted and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture
def gpu(request):
    """The device of a test marked cuda."""
    return request.config.getoption("gpu")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, request):
    """Runs the command line in this process, in an empty folder: (exit status, output)."""
    from torchkrl.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("handlers", "propagate"):  # The command sets them, and they are put back.
        logger = logging.getLogger("torchkrl")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    request.addfinalizer(partial(logger.setLevel, logger.level))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["torchkrl", *map(str, arguments)])
        status, message = 0, ""
        try:
            main()
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        captured = capsys.readouterr()
        return status, captured.out + captured.err + message

    return call


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in an empty folder."""

    def call(*arguments, check=True):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    return call


@pytest.fixture
def hurry(monkeypatch):
    """Call it in a test of how parts fit together, to trade the results' quality for time."""

    def call():
        for name, value in {
            "envs.gym.LONGEST_EPISODE": 3,
            "envs.hill.SUBSTEPS": 2,
            "gp.fitting.ROUNDS": 2,
            "gp.fitting.WARM_ROUNDS": 1,
            "learners.gp_prospects.STEPS": 2,
            "models.memory.free_run.LONGEST_RUN": 10,
            "models.memory.free_run.WARM_UP": 4,
            "models.memory.selection.ITERATIONS": 1,
            "models.memory.selection.SIGNALS": (),
            "models.memory.structure.MOST_CURVES": 0,
            "models.memory.structure.MOST_ORDER": 1,
            "models.memory.structure.MOST_STRETCHES": 0,
            "models.memory.structure.WARM_UP": 2,
            "planners.tracking.design.HORIZONS": (12, 12),
            "planners.tracking.design.LOAD_STEPS": (5.0,),
            "planners.tracking.design.MOVE_WEIGHTS": (0.5,),
            "planners.tracking.pi.LEVELS": 2,
            "planners.value.policy_iteration.MOST_PER_AXIS": 7,
            "plots.maps.PIXELS": 5,
        }.items():
            monkeypatch.setattr(f"torchkrl.{name}", value)

    return call


@pytest.fixture
def briefly(monkeypatch, hurry):
    """As `hurry`, for exports too."""
    hurry()
    for name, value in {
        "shrinking.ROUNDS": 0,
        "shrinking.STATES": 400,
        "shrinking.CENTRES": 60,
        "distil.REACHES": (0.0, 1.0),
        "distil.LONGER": 1,
        "small.STEPS": 5,
    }.items():
        monkeypatch.setattr(f"torchkrl.export.{name}", value)
    monkeypatch.setattr("torchkrl.export.exporting._returns", lambda *_: {})
