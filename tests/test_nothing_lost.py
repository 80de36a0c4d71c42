"""No data is overwritten or dropped, and no input to `resume` is ignored."""

import csv
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import SMALL_GP
from gymnasium import spaces
from rigs import Slider

import torchkrl
from torchkrl import GPOnline, GPPolicyIteration, InputError, KernelQ, Log, TorchKRLError

ONLINE = GPOnline(**SMALL_GP, update_steps=10, gamma=0.9)
OFFLINE = GPPolicyIteration(**SMALL_GP, gamma=0.9)
POINTS = [[-1.5], [0.0], [0.5], [1.5]]


def train(learner, env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": 0}
    return torchkrl.train(learner, env, **quiet | settings)


def write_log(path, rows):
    rng, x, lines = np.random.default_rng(0), 0.0, ["x,u"]
    for _ in range(rows):
        u = rng.uniform(-1, 1)
        lines.append(f"{x},{u}")
        x = 0.9 * x + 0.8 * u
    path.write_text("\n".join(lines) + "\n")
    return path


def log(path, goal=0.0):
    return Log(path=path, state=["x"], action=["u"], goal=[goal], tolerance=[0.5])


def actions(run):
    return torchkrl.load(run).predict(POINTS)[0].tolist()


@pytest.mark.parametrize("name", ["transitions.csv", "transitions-1.csv"])
def test_a_log_in_the_run_folder_is_not_overwritten(name, tmp_path):
    path = write_log(tmp_path / name, 30)
    before = path.read_bytes()
    start = {"path": path, "state": ["x"], "action": ["u"], "reward": "x"}
    settings = {"start_log": start, "write_log": True, "replicas": 2, "transitions": 5}
    with pytest.raises(InputError, match=f"would overwrite .*{name}"):
        train(ONLINE, Slider(), out=tmp_path, **settings)
    assert path.read_bytes() == before


def test_an_export_does_not_overwrite_the_log(tmp_path):
    path = write_log(tmp_path / "rig.csv", 30)
    run = train(OFFLINE, log(path), out=tmp_path / "run")
    with pytest.raises(InputError, match="is the run's log"):
        torchkrl.export_policy(run.folder, "c", path)
    assert path.read_text().startswith("x,u")


@pytest.mark.parametrize(
    ("rows", "goal", "given"), [(30, 1.0, True), (50, 0.0, True), (50, 0.0, False), (20, 0.0, True)]
)
def test_a_changed_log_gives_what_a_new_run_on_it_would(rows, goal, given, tmp_path, hurry):
    hurry(fit_rounds=10)
    path, folder = write_log(tmp_path / "rig.csv", 30), tmp_path / "run"
    before = actions(train(OFFLINE, log(path), out=folder).folder)
    write_log(path, rows)
    resumed = torchkrl.resume(folder, env=log(path, goal) if given else None)
    fresh = train(OFFLINE, log(path, goal), out=tmp_path / "fresh")
    assert resumed.summary["transitions"] == [rows - 1]
    assert actions(folder) == actions(fresh.folder) != before
    assert actions(folder / "checkpoints/previous.ckpt") == before


def test_the_same_rows_are_not_learned_again_and_a_set_budget_holds(tmp_path, caplog):
    path, folder = write_log(tmp_path / "rig.csv", 30), tmp_path / "run"
    first = train(OFFLINE, log(path), transitions=20, out=folder)
    moved = path.rename(tmp_path / "moved.csv")
    assert torchkrl.resume(folder, env=log(moved)).train_seconds == first.train_seconds
    write_log(moved, 50)
    assert torchkrl.resume(folder).summary["transitions"] == [20]
    assert "uses part of the log's 49" in caplog.text


def test_a_checkpoint_without_a_digest_notices_more_rows(tmp_path):
    path, folder = write_log(tmp_path / "rig.csv", 30), tmp_path / "run"
    first = train(OFFLINE, log(path), out=folder)
    state = torch.load(folder / "checkpoints/last.ckpt")
    state["source_state"].pop("_extra_state", None)
    torch.save(state, folder / "checkpoints/last.ckpt")
    assert torchkrl.resume(folder).train_seconds == first.train_seconds
    write_log(path, 50)
    assert torchkrl.resume(folder).summary["transitions"] == [49]


def test_another_simulator_gives_the_further_samples(tmp_path, hurry):
    hurry()
    train(OFFLINE, torchkrl.ParkOnHill(), transitions=20, out=tmp_path)
    ernst = torchkrl.ParkOnHill(equation="ernst")
    data = torchkrl.resume(tmp_path, env=ernst, transitions=30).learner.data
    assert torch.allclose(data.next_states[:, 20:], ernst.move(data.states, data.actions)[:, 20:])


def test_an_environment_that_cannot_take_effect_is_refused_or_noted(tmp_path, caplog):
    folder = train(KernelQ(), Slider(), transitions=20, out=tmp_path / "run").folder
    with pytest.raises(InputError, match=r"low=\[-1.0\].*low=\[-0.5\]"):
        torchkrl.resume(folder, env=Slider(spaces.Box(-0.5, 0.5, (1,))), transitions=30)
    with pytest.raises(InputError, match="start_log"):
        torchkrl.resume(folder, env=log(write_log(tmp_path / "rig.csv", 30)))
    torchkrl.resume(folder, env=Slider())
    assert "The budget is spent" in caplog.text


def test_a_bare_object_keeps_the_runs_choice_not_to_replay(tmp_path):
    train(KernelQ(), torchkrl.Gym(source=Slider(), replay=False), transitions=15, out=tmp_path)
    rig = Slider()
    torchkrl.resume(tmp_path, env=rig, transitions=20)
    assert rig.steps == 5


class Stops(Slider):
    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def step(self, action):
        if self.steps == 16:
            raise self.stop(3)
        return super().step(action)


@pytest.mark.parametrize("stop", [SystemExit, KeyboardInterrupt])
def test_an_exit_inside_step_saves_and_then_exits(stop, tmp_path):
    settings = {"transitions": 30, "checkpoint_seconds": 1e9, "write_log": True}
    with pytest.raises(stop, match="3"):
        train(KernelQ(update_steps=10), Stops(stop), out=tmp_path, **settings)
    mended = Slider()
    torchkrl.resume(tmp_path, env=mended)
    assert mended.steps == 14
    with (tmp_path / "transitions.csv").open() as file:
        episodes = [row["episode"] for row in csv.DictReader(file) if row["reward"]]
    assert episodes == ["0"] * 10 + ["1"] * 6 + ["2"] * 10 + ["3"] * 4


def test_an_update_that_fails_loses_no_step_past_the_checkpoint_interval(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(KernelQ, "update", lambda *_: sys.exit())
        train(KernelQ(), Slider(), transitions=20, checkpoint_seconds=0, out=tmp_path)
    rig = Slider()
    assert torchkrl.resume(tmp_path, env=rig).summary["transitions"] == [20]
    assert rig.steps == 0


def test_episodes_that_would_pass_the_limit_are_refused_after_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(KernelQ, "most_transitions", 100)
    rig = Slider()
    with pytest.raises(InputError, match=r"11 episodes of 10 steps are 110. Lower .* to 10"):
        train(KernelQ(), rig, episodes=11, out=tmp_path)
    assert rig.steps == 10
    assert torchkrl.resume(tmp_path, env=rig, episodes=10).summary["transitions"] == [100]
    with pytest.raises(InputError, match="12 episodes"):
        torchkrl.resume(tmp_path, env=rig, episodes=12)


def test_episodes_of_unknown_length_stop_at_the_limit(monkeypatch):
    monkeypatch.setattr(KernelQ, "most_transitions", 100)
    summary = train(KernelQ(), "CartPole-v1", episodes=30).summary
    assert summary["transitions"] == [100]
    assert "at the limit of 100" in summary["warnings"][0]
    assert train(KernelQ(), "CartPole-v1", episodes=2).summary["warnings"] == []


@pytest.fixture
def held(monkeypatch):
    """The names of files that Excel has open, which Windows lets nobody else change."""
    names = set()

    def deny(method, target):
        real = getattr(Path, method)

        def denied(*arguments, **options):
            if (path := target(*arguments)) and path.name in names and path.exists():
                raise PermissionError(13, "Permission denied")
            return real(*arguments, **options)

        monkeypatch.setattr(Path, method, denied)

    deny("replace", lambda source, path: path)
    deny("unlink", lambda path: path)
    deny("open", lambda path, mode="r", *_: mode[0] in "aw" and path)
    return names


def rows_in(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_training_goes_on_while_its_tables_are_open_elsewhere(held, tmp_path, caplog):
    settings = {"transitions": 10, "write_log": True, "eval_every": 1}
    train(KernelQ(update_steps=10), Slider(), out=tmp_path, **settings)
    held |= {"metrics.csv", "transitions.csv", "summary.json"}
    assert torchkrl.resume(tmp_path, env=Slider(), transitions=30).summary["transitions"] == [30]
    assert caplog.text.count("Close any program that has it open") == 3
    assert "space" not in caplog.text
    held.clear()
    torchkrl.resume(tmp_path, env=Slider())
    assert [row["transitions"] for row in rows_in(tmp_path / "metrics.csv")] == ["10", "20", "30"]
    assert sum(bool(row["reward"]) for row in rows_in(tmp_path / "transitions.csv")) == 30
    assert json.loads((tmp_path / "summary.json").read_text())["transitions"] == [30]
    assert not list(tmp_path.glob("*.partial"))


def test_the_metrics_catch_up_once_their_file_is_closed(held, tmp_path):
    class Watched(Slider):
        def step(self, action):
            (held.add if 10 <= self.steps < 20 else held.discard)("metrics.csv")
            return super().step(action)

    train(KernelQ(update_steps=10), Watched(), transitions=30, eval_every=1, out=tmp_path)
    assert [row["transitions"] for row in rows_in(tmp_path / "metrics.csv")] == ["10", "20", "30"]


def test_a_checkpoint_that_cannot_take_its_place_is_kept(held, tmp_path):
    held.add("last.ckpt")
    with pytest.raises(TorchKRLError, match=r"Close any program.*\.last\.ckpt\.partial"):
        train(KernelQ(), Slider(), transitions=20, out=tmp_path)
    held.clear()
    (tmp_path / "checkpoints/.last.ckpt.partial").replace(tmp_path / "checkpoints/last.ckpt")
    rig = Slider()
    assert (torchkrl.resume(tmp_path, env=rig).summary["transitions"], rig.steps) == ([20], 0)


PREEMPTED = """
import os, pathlib, signal, gymnasium
from rigs import Slider

class Preempted(Slider):
    def step(self, action):
        if self.steps == 25 and not (mark := pathlib.Path("preempted")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGUSR2)
        with open("steps", "a") as file:
            file.write(".")
        return super().step(action)

gymnasium.register("Preempted-v0", Preempted)
"""


@pytest.mark.slow
def test_a_preempted_submitit_job_goes_on_where_it_stopped(python, tmp_path, monkeypatch, request):
    (tmp_path / "preempted.py").write_text(PREEMPTED)
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)
    job = "learner=kernel_q env.id=preempted:Preempted-v0 train.transitions=40 eval.episodes=0"
    rest = "report.figures=false hydra.sweep.dir=s hydra/launcher=submitit_local"
    python("-m", "torchkrl", "-m", *job.split(), *rest.split())
    assert (tmp_path / "preempted").exists()
    assert json.loads((tmp_path / "s/0/summary.json").read_text())["transitions"] == [40]
    assert len((tmp_path / "steps").read_text()) == 40
