"""Exports fail safe: on bad readings, far from the data, and on other compilers and runtimes."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from exported import RUNNERS, STRICT, SUFFIXES, run_c
from stored_runs import STORED

import torchkrl
from torchkrl import Actions, Controller, Policy, Space
from torchkrl.envs import Task
from torchkrl.export import render, shrink
from torchkrl.learners.base import Chart

RUNS = sorted(path.stem for path in (STORED / "format1").glob("*.ckpt"))
QUICK = ("kernel_td", "grid_td", "kernel_q", "log")


class Law(Controller):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, observations):
        return self.function(observations)

    def value(self, observations):
        raise NotImplementedError


class Teacher:
    """What shrinking asks of a learner: a law for 0 to 100% heat, known at `states`."""

    def __init__(self, law, states, angles=()):
        low, high = states.min(0).tolist(), states.max(0).tolist()
        space = Space([f"x{i}" for i in range(len(low))], low, high, angles)
        self.task = Task(space, Actions(["heat"], [0.0], [100.0]))
        self.controller = lambda _: Law(lambda x: law(x)[..., None].clamp(0, 100))
        self.chart = lambda _: Chart(space, torch.tensor(states), typical=torch.tensor(states))

    def shrunk(self, features=40):
        return Policy(shrink(self, 0, features)[0], self.task, torch.device("cpu"))


def written(policy, kind, folder):
    path = folder / f"policy.{SUFFIXES[kind]}"
    path.write_bytes(render(policy, kind))
    return path


@pytest.fixture(scope="module")
def heater():
    """Temperatures of 30 to 70 for a goal of 50, and a damper's angle."""
    states = np.random.default_rng(0).uniform([30, -1], [70, 1], (500, 2))
    return Teacher(lambda x: 50 + 2 * (50 - x[..., 0]) + 8 * x[..., 1].sin(), states, [1]).shrunk()


def test_a_table_in_c_takes_its_angle_in_degrees(heater, tmp_path):
    in_degrees = Policy(heater.controller, replace(heater.task, degrees=True), heater.device)
    points = np.array([[45, -0.7], [55, 0.9], [50, 2 * np.pi - 0.5]])
    actions = RUNNERS["c"](written(in_degrees, "c", tmp_path), points * [1, 180 / np.pi], 1)
    np.testing.assert_allclose(actions, heater.predict(points)[0], 1e-6)


def assert_nan_just_for_bad_readings(path, kind, good, outputs):
    bad = np.tile(good, (3 * len(good), 1))
    for row, value in enumerate([np.nan, np.inf, -np.inf] * len(good)):
        bad[row, row // 3] = value
    actions = RUNNERS[kind](path, np.vstack([bad, good]), outputs)
    assert np.isnan(actions[:-1]).all()
    assert np.isfinite(actions[-1]).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=[] if kind == "c" and name in QUICK else pytest.mark.slow)
        for name in RUNS
        for kind in RUNNERS
    ],
)
def test_a_bad_reading_gives_nan(name, kind, tmp_path):
    policy = torchkrl.load(STORED / f"format1/{name}.ckpt")
    good, outputs = np.full(policy.task.observations.size, 0.1), policy.task.actions.size
    assert_nan_just_for_bad_readings(written(policy, kind, tmp_path), kind, good, outputs)


@pytest.mark.parametrize("kind", RUNNERS)
def test_a_shrunk_policy_fails_safe(heater, kind, tmp_path):
    path = written(heater, kind, tmp_path)
    far = np.array([[90, 0], [1e300, 0.5], [-9999, 0], [40, 2.5], [60, -2], [40, 0.5 - 4 * np.pi]])
    heat, angle = np.array([[70, 0], [70, 0.5], [30, 0], [40, 1], [60, -1], [40, 0.5]]).T
    expected = 50 + 2 * (50 - heat) + 8 * np.sin(angle)
    actions = RUNNERS[kind](path, far, 1)
    np.testing.assert_allclose(actions[:, 0], expected, atol=2)
    np.testing.assert_allclose(actions, heater.predict(far)[0], atol=1e-4)
    assert_nan_just_for_bad_readings(path, kind, np.array([50.0, 0]), 1)
    if kind == "onnx":  # Old runtimes have neither later opsets nor a float64 Cos.
        model = onnx.load(path)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
        assert {node.op_type for node in model.graph.node} & {"Sin", "Cos"} == {"Sin"}


def test_a_shrunk_choice_of_options_gives_nan_too(tmp_path):
    torchkrl.export_policy(STORED / "format1/kernel_q.ckpt", "c", tmp_path / "p.c", max_features=4)
    assert_nan_just_for_bad_readings(tmp_path / "p.c", "c", np.zeros(4), 1)


def test_a_gap_in_the_data_acts_as_the_nearest_state():
    # Two temperatures that keep together, so that most of their box holds no data.
    rng = np.random.default_rng(0)
    states = rng.uniform(30, 70, (500, 1)) + rng.normal(0, 0.5, (500, 2))
    policy = Teacher(lambda x: 40 + 3 * (50 - x.mean(-1)), states).shrunk(60)
    apart = np.array([[70.0, 45], [45, 70], [30, 50], [50, 30], [70, 30], [65, 40], [50, 50]])
    expected = 40 + 3 * (50 - apart.mean(1))
    np.testing.assert_allclose(policy.predict(apart)[0][:, 0], expected, atol=8)


@pytest.mark.parametrize(
    "law",
    [
        lambda x: x.minimum(x.new_ones(1)),
        lambda x: x.new_ones(1).maximum(x),
        lambda x: x.clamp(-1, 1),
        lambda x: x.clamp_min(0.5).clamp_max(1),
        lambda x: x.amax(-1, keepdim=True).expand_as(x),
        lambda x: x.amin(-1, keepdim=True).expand_as(x),
        lambda x: x.gather(-1, x.argmax(-1, keepdim=True)).expand_as(x),
    ],
)
def test_a_nan_that_arises_inside_c_goes_where_it_does_in_torch(law, tmp_path):
    box = ["a", "b"], [-9.0] * 2, [9.0] * 2
    controller = Law(lambda x: law(x.sqrt()))
    policy = Policy(controller, Task(Space(*box), Actions(*box)), torch.device("cpu"))
    points = np.array([[-1.0, 4], [4, -1], [4, 0.04], [0.04, 4]])
    actions = run_c(written(policy, "c", tmp_path), points, 2)
    np.testing.assert_allclose(actions, policy.predict(points)[0])


def test_c_refuses_to_compile_without_nan(heater, tmp_path):
    command = [*STRICT, "-fsyntax-only", written(heater, "c", tmp_path), "-ffast-math"]
    assert "-fno-finite-math-only" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run([*command, "-fno-finite-math-only"], check=True)


def test_a_shrunk_policy_holds_in_float32(heater, tmp_path):
    path = written(heater, "c", tmp_path)
    head, rest = path.read_text().split("enum", 1)
    single = rest.replace("double", "float").replace("torchkrl_act", "single")
    call = "{ float x[] = {o[0], o[1]}, u; single(x, &u); *a = u; }"
    path.write_text(f"{head}enum{single}void torchkrl_act(const double *o, double *a) {call}\n")
    points = np.random.default_rng(1).uniform([20, -2], [80, 2], (100, 2))
    np.testing.assert_allclose(run_c(path, points, 1), heater.predict(points)[0], atol=0.01)


@pytest.mark.skipif(not shutil.which("avr-gcc"), reason="needs avr-gcc")
def test_avr_keeps_tables_in_flash_and_refuses_what_needs_float64(heater, tmp_path):
    command = ["avr-gcc", "-mmcu=atmega328p", "-std=gnu99", "-Os", "-S", "-o-"]
    assembly = subprocess.check_output([*command, written(heater, "c", tmp_path)], text=True)
    assert ".progmem" in assembly
    assert ".rodata" not in assembly
    full = written(torchkrl.load(STORED / "format1/kernel_td.ckpt"), "c", tmp_path)
    assert "64-bit" in subprocess.run([*command, full], capture_output=True, text=True).stderr


@pytest.mark.slow
def test_the_command_line_warns_of_a_large_c_file(cli, tmp_path):
    learner, quiet = torchkrl.GridTD(points_per_axis=140), {"progress": False, "figures": False}
    torchkrl.train(learner, torchkrl.Pendulum(), episodes=1, eval_episodes=0, out="run", **quiet)
    status, output = cli("export", "run", "--format", "c", "--out", "full.c")
    assert status == 0
    assert f"{(tmp_path / 'full.c').stat().st_size / 1e6:.1f} MB" in output
    assert "--max-features" in output
    small = STORED / "format1/kernel_q.ckpt"
    assert cli("export", small, "--format", "c", "--out", "small.c") == (0, "Wrote small.c\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "names"),
    [("1.20.1", ["kernel_td"]), ("1.28.0", ["gp_online", "gp_online_scattered"])],
)
def test_onnx_runs_on_the_oldest_runtimes_that_the_manual_names(
    version, names, heater, python, tmp_path, monkeypatch
):
    python("-m", "pip", "install", "--no-deps", "--target", "old", f"onnxruntime=={version}")
    monkeypatch.setenv("PYTHONPATH", "old")
    script = """import numpy as np, onnxruntime as rt
given = {"observation": np.load("x.npy")}
np.save("u.npy", rt.InferenceSession("policy.onnx").run(None, given)[0])
print(rt.__version__)"""
    for policy in [heater, *(torchkrl.load(STORED / f"format1/{name}.ckpt") for name in names)]:
        points = np.random.default_rng(0).uniform(-1, 1, (20, policy.task.observations.size))
        np.save(tmp_path / "x.npy", points)
        written(policy, "onnx", tmp_path)
        assert python("-c", script).stdout.strip() == version
        expected = policy.predict(points)[0].reshape(20, -1)
        np.testing.assert_allclose(np.load(tmp_path / "u.npy"), expected, atol=1e-4)
