import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from torchkrl.effort import using_effort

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


HURRIED = {
    "longest_episode": 3,
    "hill_substeps": 2,
    "fit_rounds": 2,
    "warm_fit_rounds": 1,
    "warm_up_rows": 4,
    "longest_free_run": 10,
    "prior_rounds": 0,
    "longest_dead_time": 2,
    "most_order": 1,
    "most_curves": 0,
    "most_stretches_with_lags": 0,
    "smoothing_iterations": 1,
    "signal_variances": (),
    "longest_horizon": 12,
    "tuning_levels": 6,
    "tuning_rounds": 0,
    "tuning_draws": 3,
    "report_draws": 3,
    "tuning_trials": 1,
    "report_trials": 1,
    "most_support_per_axis": 7,
    "imagined_steps": 2,
    "map_pixels": 5,
}
# A tracker that is nearly as good, from a fraction of the trials in its model.
FEW_TRIALS = {"tuning_rounds": 1, "tuning_trials": 2, "report_trials": 3}


@pytest.fixture(scope="module")
def few_trials():
    with using_effort(**FEW_TRIALS):
        yield


@pytest.fixture
def hurry():
    """Call it in a test of how parts fit together, to trade the results' quality for time."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(using_effort(**HURRIED | changes))


@pytest.fixture
def briefly(monkeypatch, hurry):
    """As `hurry`, for exports too."""
    shrinking = {"shrink_rounds": 0, "shrink_states": 400, "shrink_centres": 60}
    hurry(
        **shrinking,
        distil_reaches=(0.0, 1.0),
        distil_test_length=1,
        distil_searches=1,
        imagined_steps=5,
    )
    monkeypatch.setattr("torchkrl.export.exporting._returns", lambda *_: {})
