"""Checkpoints that releases wrote still open whole."""

import json
import shutil

import numpy as np
import pytest
import torch
from stored_runs import STORED, answers
from test_log_learning import slider_log

import torchkrl
from torchkrl.cli.configs import options
from torchkrl.training.checkpoint import FORMAT_VERSION

FILES = sorted(STORED.glob("*/*.ckpt"))


def test_every_format_has_a_checkpoint_of_every_learner():
    for version in range(1, FORMAT_VERSION + 1):
        assert {path.stem for path in STORED.glob(f"format{version}/*")} >= set(options("learner"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_run_acts_as_it_did_and_trains_on(path, hurry, tmp_path, monkeypatch):
    expected = json.loads((path.parent / "answers.json").read_text())[path.stem]
    for name, values in answers(torchkrl.load(path)).items():
        np.testing.assert_allclose(values, expected[name], 1e-5, 1e-5)
    hurry()
    monkeypatch.chdir(tmp_path)
    slider_log(tmp_path / "log.csv")
    stored = torch.load(shutil.copy(path, tmp_path), weights_only=True)
    budget = stored["settings"]["transitions"] + 10
    run = torchkrl.resume(tmp_path / path.name, transitions=budget)
    assert run.summary["transitions"] == [budget]
    assert run.updates > stored["updates"]
