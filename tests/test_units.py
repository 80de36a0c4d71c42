"""The units of time and of angles."""

import re

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from cases import SMALL_GP
from exported import RUNNERS, SUFFIXES

import torchkrl
from torchkrl import GPMPC, GPPolicyIteration, Gym, InputError, Log, PolicyStatus, Track
from torchkrl.plots.run import figures

QUIET = {"progress": False, "figures": False}
UNITS = {"radians": 1.0, "degrees": 180 / np.pi}


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (pd.date_range("2024-05-01", periods=60, freq="2s"), "s"),
        (pd.date_range("2024-05-01", periods=60, freq="2s").strftime("%H:%M:%S"), "s"),
        (2 * np.arange(60), "units of 't'"),
    ],
    ids=["dates", "clock", "numbers"],
)
def test_the_summary_names_the_unit_of_time_only_where_the_log_shows_it(
    times, unit, hurry, tmp_path
):
    hurry()
    u = np.random.default_rng(0).uniform(size=60)
    pd.DataFrame({"t": times, "y": np.roll(u, 1), "u": u}).to_csv(tmp_path / "log.csv")
    log = Log(path=tmp_path / "log.csv", state="y", action="u", time="t")
    summary = torchkrl.identify(log, memory=0, **QUIET).summary
    assert (summary["sample_time"], summary["time_unit"]) == (2, unit)


def ship(path, unit, rows=150, noise=0.003, **settings):
    """A heading from 0 to a whole turn, which the rudder moves by up to half a radian a step."""
    rng = np.random.default_rng(0)
    rudder = rng.uniform(-1, 1, rows // 3).repeat(3)
    heading = 0.5 * (rudder.cumsum() - rudder) + noise * rng.normal(size=rows)
    logged = np.degrees(heading).round(2) % 360 / (UNITS["degrees"] / UNITS[unit])
    pd.DataFrame({"t": range(rows), "heading": logged, "rudder": rudder}).to_csv(path, index=False)
    columns = {"state": "heading", "angles": "heading", "action": "rudder"}
    return Log(path=path, **columns, angle_unit=unit, **settings)


def said_of(path, heading, **settings):
    push = np.random.default_rng(0).uniform(size=len(heading))
    pd.DataFrame({"t": range(len(push)), "heading": heading, "push": push}).to_csv(path)
    return Log(path=path, state="heading", angles="heading", action="push", **settings).warnings


STEPS = np.arange(200)


@pytest.mark.parametrize("settings", [{}, {"time": "t", "dt": 2}], ids=["rows", "resampled"])
@pytest.mark.parametrize(
    "heading",
    [2.0 * STEPS % 360, (2.0 * STEPS + 180) % 360 - 180, 40 * np.sin(STEPS / 5), 90 + STEPS / 10],
    ids=["from 0", "from -180", "swinging", "creeping"],
)
def test_degrees_that_are_read_as_radians_are_named(heading, settings, tmp_path):
    (warning,) = said_of(tmp_path / "log.csv", heading, **settings)
    assert re.search("'heading' looks like degrees.*env.angle_unit=degrees", warning)
    assert not said_of(tmp_path / "log.csv", heading, **settings, angle_unit="degrees")


def test_radians_pass_wrapped_or_not_and_are_named_if_read_as_degrees(tmp_path, caplog):
    path, turning = tmp_path / "log.csv", 0.3 * STEPS
    for heading in (turning % (2 * np.pi), np.angle(np.exp(1j * turning))):
        assert not said_of(path, heading)
        assert "env.angle_unit=radians" in said_of(path, heading, angle_unit="degrees")[0]
    assert "env.angle_unit" not in caplog.text
    for heading in (turning, -9 * turning, 1000 + turning):
        assert not said_of(path, heading)
    assert "'heading' is read as radians, and so spans 9.5 turns (env.angle_unit)" in caplog.text


def test_a_unit_needs_angles_and_their_limits_must_lie_within_half_a_turn(tmp_path, caplog):
    for settings, message in (({"angle_unit": "deg"}, "'degrees'"), ({}, "unit of env.angles")):
        with pytest.raises(InputError, match=message):
            Log(path="log.csv", state="x", action="u", **{"angle_unit": "degrees"} | settings)
    degrees, radians = (ship(tmp_path / unit, unit).task() for unit in ("degrees", "radians"))
    with pytest.raises(InputError, match="between -180 and 180"):
        Track(limits={"heading": [10, 350]}).applied_to(degrees)
    assert Track(limits={"heading": [1, 6]}).applied_to(radians).limits.high == [6]
    assert "between -pi and pi" in caplog.text


@pytest.mark.slow
def test_a_model_in_degrees_is_the_one_in_radians(hurry, tmp_path):
    hurry()
    radians, degrees = (
        torchkrl.identify(
            ship(tmp_path / f"{unit}.csv", unit, time="t", dt=1.5),
            memory=1,
            out=tmp_path / unit,
            **QUIET,
        )
        for unit in UNITS
    )
    ours, theirs, scale = torchkrl.load_model(degrees.folder), radians.model(), UNITS["degrees"]

    def same(in_degrees, in_radians):
        np.testing.assert_allclose(in_degrees, scale * np.asarray(in_radians), 1e-4, 1e-4)

    for key in ("free_run_rmse", "free_run_linear_rmse", "free_run_constant_rmse"):
        same(degrees.summary[key]["heading"], radians.summary[key]["heading"])
    start, rudder = np.array([20.0, 20.0]), [0, 0.2, 0.2, 0.2, 0.2]
    runs = ours.simulate(start, rudder, interval=0.9)
    same(runs, theirs.simulate(start / scale, rudder, interval=0.9))
    assert runs[0][-1, 0] == pytest.approx(20 + 3 * 1.5 * 0.1 * scale, abs=3)
    systems = ours.linearise([20.0]), theirs.linearise([20 / scale])
    for power in range(4):
        same(*(c @ np.linalg.matrix_power(a, power) @ b for a, b, c, _ in systems))
    with torch.no_grad():
        inputs = ours.inputs(runs[0], rudder), theirs.inputs(runs[0] / scale, rudder)
        same(ours.gpytorch()(inputs[0]).mean, theirs.gpytorch()(inputs[1]).mean)
    envs = [model.as_env(lambda *rows: rows[2][:, 0], noise=True) for model in (ours, theirs)]
    same(*(env.reset(seed=1)[0] for env in envs))
    same(*(np.hstack(env.step([0.3])[:2]) for env in envs))


def autopilot(folder):
    objective = Track(setpoint=30, limits={"heading": [-60, 60]})
    log = ship(folder / "log.csv", "degrees")
    return torchkrl.train(GPMPC(memory=0), log, objective=objective, out=folder / "run", **QUIET)


def settled(act, heading):
    for _ in range(40):
        heading = (heading + np.degrees(0.5) * act(heading)) % 360
    return heading


def test_a_tracker_takes_readings_setpoints_and_limits_in_degrees(hurry, tmp_path):
    hurry()
    policy = torchkrl.load(autopilot(tmp_path).folder)
    assert settled(lambda now: policy.step([now])[0], 340) == pytest.approx(30, abs=0.5)
    assert settled(lambda now: policy.step([now], 330)[0], 30) == pytest.approx(330, abs=0.5)
    assert policy.status == PolicyStatus.SOUND
    policy.reset()
    policy.step([61.0])
    assert policy.status == PolicyStatus.PAST_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torch", "onnx"])
def test_an_exported_tracker_takes_degrees(kind, hurry, tmp_path):
    hurry()
    path = tmp_path / f"p.{SUFFIXES[kind]}"
    torchkrl.export_policy(autopilot(tmp_path).folder, kind, path)
    if kind == "torch":
        program = torch.export.load(path)
        size, module = program.example_inputs[0][2].shape[1], program.module()

        def step(*given):
            return [part.numpy() for part in module(*map(torch.tensor, given))]
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        size, names = session.get_inputs()[2].shape[1], ["observation", "setpoint", "state"]

        def step(*given):
            return session.run(None, dict(zip(names, given, strict=True)))

    state = np.zeros((1, size))

    def exported(now):
        nonlocal state
        action, state = step(np.array([[now]], float), np.array([[25.0]]), state)
        return action[0, 0]

    assert settled(exported, 340) == pytest.approx(25, abs=0.5)


class Ship(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, scale):
        self.scale = scale
        self.observation_space = gymnasium.spaces.Box(-9 * scale, 9 * scale, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.heading = np.zeros(1)
        return self.heading, {}

    def step(self, action):
        self.heading = self.heading + 0.5 * action
        return self.scale * self.heading, np.degrees(self.heading[0]), False, False, {}


LEARNER = GPPolicyIteration(**SMALL_GP | {"iterations": 5}, gamma=0.5)


@pytest.mark.slow
def test_a_goal_its_errors_figures_and_evaluation_are_in_degrees(hurry, tmp_path):
    hurry()
    radians, degrees = (
        torchkrl.train(
            LEARNER,
            ship(tmp_path / f"{unit}.csv", unit, goal=0.7 * scale, tolerance=0.5 * scale),
            out=tmp_path / unit,
            **QUIET,
        )
        for unit, scale in UNITS.items()
    )
    scale, points = UNITS["degrees"], np.array([[-0.5], [0.6], [2.0]])
    actions = degrees.policy().predict(scale * points)[0]
    np.testing.assert_allclose(actions[:, 0], [1, 0.2, -1], atol=0.15)
    values = degrees.policy().value(scale * points)
    np.testing.assert_allclose(values, radians.policy().value(points), 1e-3)
    for key in ("model_rmse", "baseline_rmse", "multi_step_rmse", "model_coverage"):
        expected = radians.summary[key]["heading"] * (1 if key == "model_coverage" else scale)
        assert degrees.summary[key]["heading"] == pytest.approx(expected, 1e-3)
    drawn = next(each for name, each in figures(degrees) if name == "value_and_policy").axes[1]
    assert drawn.get_xlim() == pytest.approx((-180, 180))
    lines = {line.get_label(): line.get_xydata() for line in drawn.lines}
    assert lines["goal"][0, 0] == pytest.approx(0.7 * scale)
    assert np.interp([0, 80], *drawn.lines[0].get_xydata().T) == pytest.approx([1, -1], abs=0.15)
    # An angle that an environment declares is in radians.
    expected = torchkrl.evaluate(radians.folder, 1, lambda: Ship(1))["eval_return"]
    for env in (lambda: Ship(scale), Gym(source=lambda: Ship(1), angles=[0])):
        assert torchkrl.evaluate(degrees.folder, 1, env)["eval_return"] == pytest.approx(
            expected, 1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "exports",
    [
        [("c", None)],
        pytest.param([("c", 30), ("torch", None), ("onnx", None)], marks=pytest.mark.slow),
    ],
    ids=["c", "others"],
)
def test_a_reward_function_and_the_exports_take_degrees(exports, hurry, tmp_path):
    hurry()

    def reward(states, actions, next_states):
        return np.cos(np.radians(next_states[:, 0] - 40))

    log = ship(tmp_path / "log.csv", "degrees", reward=reward)
    policy = torchkrl.train(LEARNER, log, out=tmp_path / "run", **QUIET).policy()
    points = np.array([[340.0], [0.0], [40.0], [100.0]])
    np.testing.assert_allclose(policy.predict(points)[0][:, 0], [1, 1, 0, -1], atol=0.2)
    for kind, features in exports:
        path = tmp_path / f"p{features}.{SUFFIXES[kind]}"
        torchkrl.export_policy(tmp_path / "run", kind, path, max_features=features)
        np.testing.assert_allclose(RUNNERS[kind](path, points, 1)[:, 0], [1, 1, 0, -1], atol=0.25)
        assert kind != "c" or "observation[0]: heading, in degrees" in path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("learner", [LEARNER, GPMPC(memory=0)], ids=lambda each: each.name)
def test_the_planners_figures_are_in_degrees(learner, hurry, tmp_path):
    hurry()
    path = ship(tmp_path / "log.csv", "degrees").path[0]
    pd.read_csv(path).assign(rate=lambda rows: rows.rudder.shift(fill_value=0)).to_csv(path)
    columns = {"state": ["heading", "rate"], "angles": "heading", "action": "rudder"}
    log = Log(path=path, **columns, angle_unit="degrees", goal=[40, 0], tolerance=[30, 9])
    drawn = dict(figures(torchkrl.train(learner, log, **QUIET)))
    if isinstance(learner, GPMPC):
        happened, plan = (line.get_ydata() for line in drawn["trial"].axes[0].lines[:2])
        np.testing.assert_allclose(happened, pd.read_csv(path).heading[:-1])
        assert abs(plan[-1] - 40) < 15
    else:
        for name in ("value_and_policy", "value_by_iteration", "transitions"):
            assert 300 < np.ptp(drawn[name].axes[0].get_xlim()) < 420
