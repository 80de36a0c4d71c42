"""Ctrl-C and SIGTERM among workers, beside other handlers, and while a `Rig` learns."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from cases import SMALL_GP
from rigs import Slider

import torchkrl
from torchkrl import GPOnline, KernelQ, Rig
from torchkrl.parallel import Workers
from torchkrl.training import checkpoint

QUIET = {"progress": False, "figures": False, "eval_episodes": 0, "checkpoint_seconds": 1e9}


def signal_within(patch, kind, number):
    """This process gets the signal as each update begins."""
    update = kind.update

    def signalled(*arguments):
        signal.raise_signal(number)
        update(*arguments)

    patch.setattr(kind, "update", signalled)


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


GROUP = """
import os, sys, torch, torchkrl
from cases import SMALL_GP
from rigs import Slider
from torchkrl.parallel import WORKERS

def signalled(job, number, *arguments):
    if number:
        os.killpg(0, number)
    return job(*arguments)

def for_each(self, job, arguments):
    jobs = [(job, number, *each) for number, each in zip([int(sys.argv[1]), 0], arguments)]
    return WORKERS.starmap(signalled, jobs)

torch.set_num_threads(2)
WORKERS.start_seconds, torchkrl.GPOnline.for_each = 0, for_each
learner = torchkrl.GPOnline(**SMALL_GP, update_steps=10, gamma=0.9)
try:
    torchkrl.train(learner, Slider, replicas=2, transitions=30, out="run", checkpoint_seconds=1e9)
except KeyboardInterrupt as stop:
    print(stop)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda x: x.name)
def test_a_signal_to_the_workers_too_ends_in_a_save(number, tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)
    command = [sys.executable, "-c", GROUP, str(int(number))]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, start_new_session=True
    )
    assert done.stdout == "Stopped. Continue with: torchkrl resume run\n", done.stderr
    assert checkpoint.read(tmp_path / "run")["updates"] == 1


def test_workers_outlive_signals_and_the_jobs_of_a_lost_one_are_done(monkeypatch):
    def job(number):
        if os.getpid() != here:
            signal.raise_signal(number)
        return number, os.getpid() == here

    here, workers = os.getpid(), Workers(start_seconds=0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    for numbers, at_home in (
        ([signal.SIGTERM, signal.SIGINT], False),
        ([signal.SIGKILL] * 2, True),
    ):
        assert workers.starmap(job, zip(numbers)) == [(number, at_home) for number in numbers]


def test_the_handlers_of_a_program_that_embeds_python_stay(monkeypatch):
    def install(number, handler):
        installed.append(handler)

    installed = []
    with monkeypatch.context() as patch:
        patch.setattr(signal, "getsignal", lambda number: None)
        patch.setattr(signal, "signal", install)
        run = torchkrl.train(KernelQ(), Slider(), transitions=20, **QUIET)
    assert (installed, run.summary["transitions"]) == ([], [20])


def test_training_saves_and_then_calls_the_users_handler(on_sigterm, tmp_path, monkeypatch):
    def leave(number, frame):
        sys.exit(f"{number} after update {checkpoint.read(tmp_path)['updates']}")

    on_sigterm(leave)
    signal_within(monkeypatch, KernelQ, signal.SIGTERM)
    with pytest.raises((SystemExit, KeyboardInterrupt), match="15 after update 1"):
        torchkrl.train(KernelQ(update_steps=10), Slider(), transitions=30, out=tmp_path, **QUIET)
    assert signal.getsignal(signal.SIGTERM) is leave


@pytest.fixture
def rig(hurry, tmp_path):
    hurry()
    env = Slider()
    return Rig(GPOnline(**SMALL_GP), env.observation_space, env.action_space, out=tmp_path)


def trial(rig):
    env = Slider()
    seen, reward = env.reset(seed=1)[0], None
    for _ in range(20):
        seen, reward, *_ = env.step(rig.step(seen, reward))
    return rig.end_trial(seen, reward)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_rig_calls_the_users_handler_at_once(leaves, rig, on_sigterm, monkeypatch):
    def heater_off(number, frame):
        updates.append(checkpoint.read(rig.folder)["updates"])
        if leaves:
            sys.exit()

    updates, stops = [], []
    on_sigterm(heater_off)
    with monkeypatch.context() as patch:
        signal_within(patch, GPOnline, signal.SIGTERM)
        try:
            trial(rig)
        except (SystemExit, KeyboardInterrupt) as stop:
            stops.append(type(stop))
    assert (updates, stops) == ([0], [SystemExit] * leaves)
    assert rig.end_trial()["transitions"] == [20]


@pytest.mark.slow
def test_ctrl_c_in_end_trial_leaves_a_true_summary_and_advice_that_works(rig, monkeypatch):
    for transitions in ([20], [40]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
            signal_within(patch, GPOnline, signal.SIGINT)
            trial(rig)
        assert rig.summary["transitions"] == transitions
        assert json.loads((rig.folder / "summary.json").read_text())["transitions"] == transitions
        assert "resume" not in str(stop.value)
        assert rig.end_trial()["transitions"] == transitions
        rig = eval(str(stop.value).partition("continue with: ")[2])
        assert rig.summary["transitions"] == transitions
