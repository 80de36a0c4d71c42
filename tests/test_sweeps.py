import csv
import json

import numpy as np
import pytest
from scipy import stats

import torchkrl

QUICK = ["train.episodes=2", "eval.episodes=3", "report.figures=false", "hydra.sweep.dir=s"]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_plot_groups_by_what_differs_and_pools_seeds_and_replicas(cli, tmp_path):
    cli("-m", *QUICK, "learner.alpha=1,0.5", "seed=0,1", "replicas=2", "learner.gamma=0.8")
    status, output = cli("plot", "s")
    with (tmp_path / "s/summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["group"], row["runs"], row["replicas"]) for row in rows] == [
        ("learner.alpha=1", "2", "4"),
        ("learner.alpha=0.5", "2", "4"),
    ]
    returns = np.ravel([summary(tmp_path / f"s/{job}")["eval_return"] for job in (2, 3)])
    low, high = stats.ttest_1samp(returns, 0).confidence_interval()
    assert float(rows[1]["eval_return"]) == pytest.approx(returns.mean())
    assert float(rows[1]["eval_return_ci95"]) == pytest.approx((high - low) / 2)
    assert (status, "learner.alpha=0.5" in output) == (0, True)
    assert (tmp_path / "s/figures/comparison.png").exists()


def test_runs_from_python_are_grouped_by_their_settings(tmp_path):
    for width in (0.1, 0.2):
        learner = torchkrl.KernelTD(kernel=torchkrl.Gaussians(width))
        quick = {"episodes": 1, "eval_episodes": 0, "figures": False}
        torchkrl.train(learner, torchkrl.Pendulum(), out=tmp_path / str(width), **quick)
    groups = [row["group"] for row in torchkrl.plot(tmp_path)]
    assert groups == ["learner.kernel.widths=[0.1]", "learner.kernel.widths=[0.2]"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "submitit_local", "joblib"])
def test_a_failed_job_is_reported_and_loses_no_other(launcher, python, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    jobs = ["learner.gamma=0.5,7,0.9", f"hydra/launcher={launcher}"]
    done = python("-m", "torchkrl", "-m", *QUICK, *jobs, check=False)
    assert done.returncode == 1
    assert "learner.gamma must be in" in done.stderr
    assert "Traceback" not in done.stderr
    assert "learner.gamma=7" in (tmp_path / "s/1/error.txt").read_text()
    for job in (0, 2):
        finished = summary(tmp_path / f"s/{job}")
        assert finished["episodes"] == [2]
        assert launcher == "basic" or finished["threads"] == 1
    assert len(torchkrl.plot(tmp_path / "s")) == 2
