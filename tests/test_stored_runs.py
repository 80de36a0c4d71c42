"""Checkpoints that releases wrote still open whole."""

import inspect
import json
import shutil

import numpy as np
import pytest
import stored_trackers
import torch
from chips import Host
from exported import run_c
from stored_runs import STORED, stored_answers, valve_log
from test_log_learning import slider_log

import torchkrl
from torchkrl.cli.configs import options
from torchkrl.envs.rewards import GaussianReward
from torchkrl.records import CLASSES
from torchkrl.training import checkpoint
from torchkrl.training.recorded import digest

FILES = sorted(STORED.glob("*/*.ckpt"))
TRACKERS = sorted(STORED.glob("*/trackers/*"))


def kinds(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    own = {value.get("kind")} if isinstance(value, dict) else set()
    return own.union(*map(kinds, items))


def test_every_format_is_stored_and_the_latest_has_every_learner_and_kind():
    formats = {f"format{version + 1}" for version in range(checkpoint.FORMAT_VERSION)}
    assert {path.parent.name for path in FILES} == formats
    latest = list(STORED.glob(f"format{checkpoint.FORMAT_VERSION}/*.ckpt"))
    assert {path.stem for path in latest} >= set(options("learner"))
    # Other tests register a user's own classes, which no release stores.
    ours = {kind: cls for kind, cls in CLASSES.items() if cls.__module__.startswith("torchkrl.")}
    concrete = {kind for kind, cls in ours.items() if not inspect.isabstract(cls)}
    assert concrete
    assert kinds([checkpoint.read(path) for path in latest]) >= concrete


def answers_of(path):
    return json.loads((path.parent / "answers.json").read_text())[path.stem]


def named(path):
    return f"{path.parent.name}-{path.stem}"


@pytest.mark.parametrize("path", FILES, ids=named)
def test_a_stored_run_acts_as_it_did(path):
    expected = answers_of(path)
    for name, values in stored_answers(path).items():
        if name == "run":  # The mean is as it was, and the intervals about it may improve.
            (values, *ends), (wanted, *old) = (
                np.reshape(values, (3, -1)),
                np.reshape(expected[name], (3, -1)),
            )
            np.testing.assert_allclose(np.subtract(*ends), np.subtract(*old), rtol=0.2)
            expected[name] = wanted
        np.testing.assert_allclose(values, expected[name], 1e-6, 1e-6)


# The quick tests take the oldest file of each name, which goes through every migration.
OLDEST = {path.stem: path for path in reversed(FILES)}.values()


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in OLDEST)) for x in FILES],
    ids=named,
)
def test_a_stored_run_exports_and_trains_on(path, hurry, tmp_path, monkeypatch):
    expected = answers_of(path)
    if not path.stem.startswith(("gp_mpc", "identify")):
        torchkrl.export_policy(path, "c", tmp_path / "policy.c")
        size, actions = torchkrl.load(path).task.observations.size, np.array(expected["actions"])
        points, actions = 0.5 * np.sin(np.arange(5 * size)).reshape(5, -1), actions.reshape(5, -1)
        exported = run_c(tmp_path / "policy.c", points, actions.shape[1])
        np.testing.assert_allclose(exported, actions, 0, 1e-4)
    hurry()
    monkeypatch.chdir(tmp_path)
    slider_log(tmp_path / "log.csv")
    valve_log(tmp_path)
    stored = torch.load(shutil.copy(path, tmp_path), weights_only=True)
    budget = stored["settings"]["transitions"] + 10
    run = torchkrl.resume(tmp_path / path.name, transitions=budget)
    assert run.summary["transitions"] == [budget]
    assert run.updates > stored["updates"]


@pytest.mark.filterwarnings("ignore:The simulation leaves the data")
@pytest.mark.parametrize("path", TRACKERS, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def test_a_stored_tracker_keeps_its_model_does_as_well_and_goes_on(
    path, hurry, tmp_path, monkeypatch
):
    expected, plant = (
        json.loads((path / "answers.json").read_text()),
        stored_trackers.PLANTS[path.name],
    )
    found = stored_trackers.answers(path)
    np.testing.assert_allclose(found["free_run"], expected["free_run"], 1e-6, 1e-6)
    assert found["error"] < 1.05 * expected["error"]
    monkeypatch.chdir(shutil.copytree(path, tmp_path / "run"))
    torchkrl.export_policy(".", "mcu", tmp_path / "controller")
    assert Host(tmp_path).selftest() == 0
    hurry()
    if path.name == "rig":
        before = json.loads((path / "summary.json").read_text())["transitions"][0]
        summary = stored_trackers.rig_trial(torchkrl.Rig.open("."), plant, 2)
        assert summary["transitions"][0] > before
    else:
        assert torchkrl.resume(".").summary["transitions"] == [stored_trackers.ROWS - 1]


def test_a_log_is_the_same_on_a_processor_that_rounds_its_goal_otherwise(tmp_path, monkeypatch):
    settings = slider_log(tmp_path / "log.csv") | {"goal": 0, "tolerance": 0.5}
    here, exact = torchkrl.Log(**settings), GaussianReward.expected
    rewards = here.recorded[0].rewards
    monkeypatch.setattr(GaussianReward, "expected", lambda *given: exact(*given) * (1 + 1e-15))
    there = torchkrl.Log(**settings)
    assert not torch.equal(there.recorded[0].rewards, rewards)
    assert digest(there) == digest(here)
    slider_log(tmp_path / "log.csv", start=(-1, 2))
    assert digest(torchkrl.Log(**settings)) != digest(here)
