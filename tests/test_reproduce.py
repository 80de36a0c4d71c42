from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matplotlib.image import imread

from torchkrl.cli import reproduce
from torchkrl.cli.build import build_run
from torchkrl.cli.train import compose
from torchkrl.reproduce.claims import Claim, at_most
from torchkrl.reproduce.loth2007 import experiments
from torchkrl.reproduce.readings import READINGS
from torchkrl.training.run import Run

TINY = {"loth2007": ["train.episodes=2"], "rasmussen2003": ["learner.iterations=2"]}


def test_a_verdict_follows_the_confidence_interval():
    values = np.array([1.0, 2, 3])  # The mean's 95% interval is 2 +- 2.48.
    verdicts = [at_most("", "", values, limit).verdict for limit in (4.6, 4.4, -0.4, -0.6)]
    assert [verdict[:3] for verdict in verdicts] == ["rep", "NOT", "NOT", "DOE"]


@pytest.mark.parametrize(
    ("shift", "negligible", "verdict"),
    [
        (0, 2.6, "A TIE (within 2.6)"),
        (0.2, 2.6, "NOT CONFIRMED (within the noise)"),
        (3, 6, "reproduces (by less than 6)"),
        (-3, 5, "DOES NOT REPRODUCE"),
    ],
)
def test_a_tie_needs_the_whole_interval_within_the_negligible_margin(shift, negligible, verdict):
    assert Claim("", "", [], np.array([-1.0, 0, 1]) + shift, negligible).verdict == verdict


@pytest.fixture
def shrink(hurry, monkeypatch):
    def call(paper):
        hurry()
        overrides = ["replicas=2", *TINY[paper]]
        monkeypatch.setattr(f"torchkrl.reproduce.{paper}.quick", lambda name: overrides)
        monkeypatch.setattr(reproduce, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))

    return call


def test_a_reading_reruns_only_what_it_changes(cli, shrink, tmp_path):
    shrink("loth2007")
    status, output = cli(
        "reproduce", "loth2007", "--quick", "--reading", "same_kernel", "--out", "p"
    )
    assert (status, output.count("margin")) == (0, 3)
    runs = {f"{run.parent.name}/{run.name}": run for run in tmp_path.glob("p/readings/*/*")}
    assert runs.keys() == {"same_kernel/grid", "same_kernel/grid_symmetric", "unchanged/symmetric"}
    assert Run.open(runs["same_kernel/grid"]).learner.kernel.widths == [0.15]
    assert "same_kernel" in cli("reproduce", "loth2007", "--reading", "same_kernal")[1]
    assert "is for loth2007" in cli("reproduce", "rasmussen2003", "--reading", "all")[1]


def test_a_folder_with_other_replicas_is_refused_and_kept(cli, shrink, monkeypatch, tmp_path):
    shrink("loth2007")
    command = ("reproduce", "loth2007", "--quick", "--reading", "whole_step", "--out", "p")
    assert cli(*command)[0] == 0
    stored = {path: path.read_bytes() for path in tmp_path.glob("p/**/*.ckpt")}
    assert stored
    monkeypatch.setattr("torchkrl.reproduce.loth2007.quick", lambda name: ["replicas=3"])
    status, output = cli(*command)
    assert status != 0
    assert "holds 2 replicas and not 3" in output
    assert stored == {path: path.read_bytes() for path in stored}


@pytest.mark.parametrize("reading", READINGS)
def test_a_reading_changes_the_settings(reading):
    overrides = next(given for place, given in experiments(reading).items() if reading in place)
    assert build_run(compose(overrides)).specs != build_run(compose(overrides[:2])).specs


@pytest.mark.parametrize("tiny", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("paper", "figures"),
    [("loth2007", 6), pytest.param("rasmussen2003", 3, marks=pytest.mark.slow)],
)
def test_quick_mode_draws_the_figures_and_tests_the_claims(
    paper, figures, tiny, cli, shrink, tmp_path
):
    if tiny:
        shrink(paper)
    status, output = cli("reproduce", paper, "--quick", "--out", "paper")
    assert status == 0
    assert (tmp_path / "paper/claims.txt").read_text().strip() in output
    assert output.count("+-") >= 10
    assert "nan" not in output
    images = [imread(path) for path in (tmp_path / "paper/figures").iterdir()]
    assert len(images) == figures
    assert all(image.std() > 0.05 for image in images)
