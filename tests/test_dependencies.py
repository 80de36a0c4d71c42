"""Habits of torch, Lightning and make that training has to allow for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import SMALL_GP
from rigs import Slider

import torchkrl
from torchkrl import GPMPC, GPOnline, GPPolicyIteration, InputError, KernelQ
from torchkrl.gp.regression import solve_each
from torchkrl.parallel import WORKERS, Workers, one_thread

ONLINE = GPOnline(**SMALL_GP, update_steps=10, gamma=0.9)


def train(learner, env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": 0, "transitions": 20}
    return torchkrl.train(learner, env, **quiet | settings)


def test_auto_is_the_cpu_even_beside_a_gpu(monkeypatch, tmp_path, cli):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert train(KernelQ(), Slider()).device == torch.device("cpu")
    train(KernelQ(), "rigs:Slider-v0", out=tmp_path / "run")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert torchkrl.evaluate("run", 2, device="cpu") == torchkrl.evaluate("run", 2)
    for words in (["--device", "cuda"], ["device=cuda", "env.id=rigs:Slider-v0"]):
        assert "no CUDA GPU" in cli("evaluate", "run", *words)[1]
    with pytest.raises(InputError, match="float64"):
        train(KernelQ(), Slider(), device="mps")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_a_large_batch_of_solves_works_after_the_threads_were_set(two_threads):
    roots = torch.randn(2, 200, 200, dtype=torch.float64, generator=torch.manual_seed(0))
    matrices, rights = roots @ roots.mT + torch.eye(200), roots[..., :1]
    torch.testing.assert_close(matrices @ solve_each(matrices, rights), rights)


def test_jobs_move_to_workers_once_that_pays_and_keep_to_one_thread(two_threads):
    def job(name):
        return name, os.getpid() == here, torch.get_num_threads(), torch.is_grad_enabled()

    here, names = os.getpid(), ["a", "b", "c"]
    for start_seconds, at_home in ((60, [True] * 3), (1e-12, [True, False, False])):
        expected = [(*each, 1, False) for each in zip(names, at_home, strict=True)]
        assert Workers(start_seconds).starmap(job, names) == expected
    assert torch.get_num_threads() == 2


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="This torch has no MKL.")
def test_one_thread_holds_for_mkl_too(two_threads):
    def threads():
        return int(
            re.search(r"mkl_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())[1]
        )

    with one_thread():
        with one_thread():
            assert threads() == 1
        assert threads() == 1
    assert threads() == 2


def test_a_policy_acts_on_one_thread_unless_it_has_a_batch(two_threads):
    policy, threads = train(ONLINE, Slider()).policy(), []
    start = policy.controller.initial_state

    def watched(observations):
        threads.append(torch.get_num_threads())
        return start(observations)

    policy.controller.initial_state = watched
    seen = Slider().reset(seed=0)[0]
    for act, given, expected in (
        (policy.step, seen, 1),
        (policy.predict, seen, 1),
        (policy.predict, [seen, seen], 2),
    ):
        threads.clear()
        act(given)
        assert set(threads) == {expected}
    assert torch.get_num_threads() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the report of GNU's OpenMP.")
def test_the_commands_threads_sleep_while_they_wait(python, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    said = python("-m", "torchkrl", "evaluate", "missing", check=False).stderr
    assert "GOMP_SPINCOUNT = '0'" in said


@pytest.mark.slow
@pytest.mark.parametrize("learner", [ONLINE, GPMPC(update_steps=10)], ids=lambda each: each.name)
def test_replicas_in_workers_learn_what_they_would_in_turn(learner, request, monkeypatch):
    in_turn = train(learner, Slider, replicas=2, transitions=30)
    request.getfixturevalue("two_threads")
    monkeypatch.setattr(WORKERS, "start_seconds", 0)
    at_once = train(learner, Slider, replicas=2, transitions=30)
    assert torch.equal(at_once.learner.data.actions, in_turn.learner.data.actions)
    apart = {"threads": None, "train_seconds": None}
    assert at_once.summary | apart == in_turn.summary | apart


@pytest.mark.slow
def test_workers_do_not_need_the_simulator(two_threads, monkeypatch):
    class Locked(torchkrl.ParkOnHill):
        def __reduce__(self):
            raise AssertionError("The simulator was sent to a worker.")

    monkeypatch.setattr(WORKERS, "start_seconds", 0)
    assert all(train(GPPolicyIteration(), Locked(), replicas=2).learner.agents)


@pytest.mark.slow
def test_the_run_that_compiles_the_planner_is_like_the_next(python, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    code = (
        "import torchkrl as k; run = k.train(k.GPMPC(), k.Gym(), transitions=60, eval_episodes=0); "
        "print(run.learner.data.actions.tolist())"
    )
    first, second = (python("-c", code) for _ in range(2))
    assert "Compiling" in first.stderr and "Compiling" not in second.stderr
    assert first.stdout == second.stdout


class Lagrangian(Slider):
    def step(self, action):
        x = torch.tensor(self.x, requires_grad=True)
        (force,) = torch.autograd.grad(-x.square().sum(), x)
        self.x += 0.1 * force.numpy()
        return super().step(action)


@pytest.mark.parametrize("learner", [ONLINE, KernelQ()], ids=lambda learner: learner.name)
def test_autograd_works_in_the_environment_whatever_the_callers_mode(learner):
    with torch.inference_mode():
        inside = train(learner, Lagrangian(), eval_episodes=1).summary
    outside = train(learner, Lagrangian(), eval_episodes=1).summary
    assert inside["eval_return"] == outside["eval_return"] != [None]


def test_a_gp_learner_does_not_act_in_inference_mode(monkeypatch):
    modes, act = set(), GPOnline.act

    def watched(*arguments):
        modes.add(torch.is_inference_mode_enabled())
        return act(*arguments)

    monkeypatch.setattr(GPOnline, "act", watched)
    train(ONLINE, Slider())
    assert modes == {False}


def test_tensorboard_is_written_at_any_slurm_rank(tmp_path, monkeypatch):
    from lightning.fabric.utilities import rank_zero_only
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(rank_zero_only, "rank", 3)  # As importing it under SLURM_PROCID=3 does.
    train(KernelQ(), Slider(), tensorboard=True, out=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("transitions")] == [20]


def test_a_run_with_no_folder_does_not_import_lightning(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchkrl.training.fabric", None)
    monkeypatch.delitem(sys.modules, "torchkrl.training.loop", raising=False)
    assert train(KernelQ(), Slider()).summary["transitions"] == [20]


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
def test_make_builds_a_half_built_venv_again(tmp_path):
    def script(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    shutil.copy(Path(torchkrl.__file__).parents[1] / "Makefile", tmp_path)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    script(tmp_path / ".venv/bin/python", "echo No module named pip; exit 1")
    script(tmp_path / "whole", "exit 0")
    script(tmp_path / "base", "cp whole .venv/bin/python")
    subprocess.run(["make", "PYTHON=./base", ".venv/.ready"], cwd=tmp_path, check=True)
    assert (tmp_path / ".venv/.ready").exists()
