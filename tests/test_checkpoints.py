import errno
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from cases import CASES, outcome, same_state

import torchkrl
from torchkrl import InputError, TorchKRLError
from torchkrl.training.folder import claimed

CASE = CASES["kernel_td"]


@pytest.fixture
def folder(tmp_path):
    return CASE.train(80, out=tmp_path / "run").folder


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(folder, change):
    path = folder / "checkpoints/last.ckpt"
    state = torch.load(path, weights_only=True)
    change(state)
    torch.save(state, path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    settings = {"episodes": 60, "eval_every": 3, "eval_episodes": 2, "figures": False}
    out = tmp_path_factory.mktemp("unbroken")
    return torchkrl.train(torchkrl.KernelTD(), torchkrl.Pendulum(), out=out, **settings).folder


@pytest.mark.parametrize(
    "number",
    [
        *(pytest.param(x, marks=pytest.mark.slow) for x in (signal.SIGINT, signal.SIGTERM)),
        signal.SIGKILL,
    ],
)
def test_a_signalled_run_resumes_to_the_unbroken_result(number, unbroken, tmp_path):
    overrides = "train.episodes=60 eval.every=3 eval.episodes=2 report.figures=false"
    command = [sys.executable, "-m", "torchkrl", *overrides.split(), "checkpoint.seconds=0.15"]
    process = subprocess.Popen([*command, f"hydra.run.dir={tmp_path}"], stderr=subprocess.PIPE)
    metrics = tmp_path / "metrics.csv"
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 7):
        time.sleep(0.005)
    process.send_signal(number)
    said = process.communicate()[1].decode()
    assert not (tmp_path / "summary.json").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert said.endswith(f"Continue with: torchkrl resume {tmp_path}\n")
    torchkrl.resume(tmp_path)
    assert same_state(outcome(tmp_path), outcome(unbroken))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code_from_the_file(folder, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    edit(folder, lambda state: state["learner"].update(component="planted.X", module="planted"))
    with pytest.raises(InputError, match="not built in"):
        torchkrl.load(folder)
    edit(folder, lambda state: state.update(learner=Payload(marker)))
    with pytest.raises(InputError, match="not a torchkrl checkpoint"):
        torchkrl.load(folder)
    assert not marker.exists()


def test_damage_anywhere_is_noticed(folder):
    path = folder / "checkpoints/last.ckpt"
    whole = path.read_bytes()
    weights = torch.load(path, weights_only=True)["learner_state"]["values.weights"]
    at = whole.index(weights.numpy().tobytes())
    for content in (b"", whole[:100], whole[:-30], whole[:at] + bytes(8) + whole[at + 8 :]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="cut off, damaged"):
            torchkrl.load(folder)


def test_a_newer_format_is_refused(folder):
    edit(folder, lambda state: state.update(format_version=99))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        torchkrl.load(folder)


def test_a_folder_that_holds_a_run_or_is_in_use_is_left_alone(folder):
    before = files(folder)
    with pytest.raises(InputError, match="torchkrl resume"):
        CASE.train(out=folder)
    with claimed(folder, new=False), pytest.raises(InputError, match="Another process"):
        torchkrl.resume(folder, transitions=200)
    with pytest.raises(InputError, match="already used 80"):
        torchkrl.resume(folder, transitions=40)
    with pytest.raises(InputError, match="seed cannot be changed"):
        torchkrl.resume(folder, seed=1)
    assert files(folder) == before


def test_a_full_disk_leaves_the_last_checkpoint_whole(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files(folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TorchKRLError, match="No space left"):
        torchkrl.resume(folder, transitions=200)
    assert files(folder) == before


def test_resuming_a_finished_run_changes_no_result(folder):
    before = outcome(folder)
    torchkrl.resume(folder)
    assert same_state(outcome(folder), before)


def test_a_checkpoint_on_its_own_resumes_into_a_new_folder(folder, tmp_path):
    (folder / "checkpoints/last.ckpt").rename(tmp_path / "kept.ckpt")
    resumed = torchkrl.resume(tmp_path / "kept.ckpt", transitions=160)
    assert resumed.folder == tmp_path / "kept-resumed"
    assert same_state(outcome(resumed.folder), outcome(CASE.train(160, out=tmp_path / "b").folder))
