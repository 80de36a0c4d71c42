"""From a log to a model report, a controller and C."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import SMALL_GP
from exported import run_c

import torchkrl
from torchkrl import GPPolicyIteration, Log

DFKI = Path(__file__).parents[2] / "shared/data/dfki-pendulum"
LEARNER = GPPolicyIteration(**SMALL_GP | {"iterations": 10}, gamma=0.9)


def slider_log(path, rows=120, start=(-2, 2), names=("x", "push")):
    """The dynamics of `rigs.Slider`, in episodes of 4 rows."""
    rng = np.random.default_rng(0)
    push = rng.uniform(-1, 1, (rows // 4, 4))
    after = rng.uniform(*start, (rows // 4, 1)) + 0.5 * push.cumsum(1)
    columns = [after - 0.5 * push, push, -(after**2), np.arange(rows) // 4]
    frame = pd.DataFrame(dict(zip([*names, "reward", "run"], map(np.ravel, columns), strict=True)))
    frame.to_csv(path, index=False)
    return {"path": path, "state": names[0], "action": names[1], "episode": "run"}


def train(log, learner=LEARNER, **settings):
    return torchkrl.train(learner, log, progress=False, figures=False, device="cpu", **settings)


@pytest.mark.parametrize(
    "reward",
    [
        {"reward": "reward"},
        {"goal": 0, "tolerance": 0.5},
        {"goal": 0, "tolerance": 1, "goal_shape": "quadratic"},
        {"reward": lambda states, actions, next_states: -(next_states[:, 0] ** 2)},
    ],
)
def test_each_kind_of_reward_gives_a_policy_that_outlives_its_log(reward, tmp_path):
    log = Log(**slider_log(tmp_path / "log.csv"), **reward)
    summary = train(log, out=tmp_path / "run").summary
    (tmp_path / "log.csv").unlink()
    actions = torchkrl.load(tmp_path / "run").predict([[-1.5], [0.2], [1.5]])[0]
    np.testing.assert_allclose(actions[:, 0], [1, -0.4, -1], atol=0.15)
    assert summary["model_rmse"]["x"] < 0.01 * summary["baseline_rmse"]["x"]
    assert (summary["eval_return"], summary["warnings"]) == ([None], [])


@pytest.mark.slow
def test_a_useless_model_and_a_policy_that_leaves_the_data_get_warnings(tmp_path):
    far = Log(**slider_log(tmp_path / "a.csv"), goal=5, tolerance=1, goal_shape="quadratic")
    assert "leaves the data" in train(far).summary["warnings"][0]
    rng = np.random.default_rng(0)
    walk = {"x": rng.normal(size=300).cumsum(), "u": rng.random(300), "r": rng.random(300)}
    pd.DataFrame(walk).to_csv(tmp_path / "b.csv")
    useless = Log(path=tmp_path / "b.csv", state="x", action="u", reward="r")
    assert "no better than 'no change'" in "".join(train(useless).summary["warnings"])


def test_pessimism_keeps_the_policy_nearer_to_the_data(tmp_path):
    log = Log(**slider_log(tmp_path / "a.csv"), goal=5, tolerance=1, goal_shape="quadratic")
    frame = pd.read_csv(tmp_path / "a.csv")
    frame["x"] += 0.3 * np.sin(3 * frame["x"])  # Curved dynamics, which do not extrapolate.
    frame.to_csv(tmp_path / "a.csv")
    shares = [
        train(log, GPPolicyIteration(**SMALL_GP, pessimism=p)).summary["share_outside_data"]
        for p in (0, 1)
    ]
    assert shares[1] < shares[0] / 2


@pytest.mark.slow
def test_a_long_log_is_cut_to_the_models_size(tmp_path):
    log = Log(**slider_log(tmp_path / "log.csv", rows=40_000), reward="reward")
    summary = train(log, GPPolicyIteration(**SMALL_GP, model_points=40)).summary
    assert (summary["transitions"], summary["model_rows"]) == ([30_000], [40])
    assert summary["model_rmse"]["x"] < 1e-3


def test_column_names_stay_text_in_c_and_in_figures(tmp_path):
    names = ("x */ int broken; /* $\\frac$ ??/", 'u\\"*/ #error')
    log = Log(**slider_log(tmp_path / "log.csv", names=names), reward="reward")
    run = train(log, out=tmp_path / "run")
    torchkrl.plot(run.folder)
    torchkrl.export_policy(run.folder, "c", tmp_path / "policy.c")
    points = np.array([[-1.0], [0.3]])
    expected = run.policy().predict(points)[0]
    np.testing.assert_allclose(run_c(tmp_path / "policy.c", points, 1), expected, atol=1e-6)


@pytest.mark.slow
def test_the_command_line_reports_and_evaluates_elsewhere(cli, tmp_path):
    slider_log(tmp_path / "log.csv")
    command = "learner=gp_policy_iteration env=log env.path=log.csv env.state=[x] env.action=[push]"
    more = "env.reward=reward env.episode=run hydra.run.dir=run"
    status, output = cli(*command.split(), *more.split())
    assert status == 0
    assert "Predicted by the model, not measured" in output
    assert (tmp_path / "run/figures/model_report.png").exists()
    assert json.loads((tmp_path / "run/summary.json").read_text())["model_rmse"].keys() == {"x"}
    assert "nothing to evaluate on" in cli("evaluate", "run")[1]
    assert "same coordinates" in cli("evaluate", "run", "env.id=CartPole-v1")[1]
    output = cli("evaluate", "run", "env=gym", "env.id=rigs:Slider-v0", "--episodes", "20")[1]
    assert -1.5 < float(output.split()[1]) < 0


@pytest.mark.skipif(not DFKI.is_dir(), reason="needs the DFKI pendulum logs")
@pytest.mark.slow
def test_the_model_holds_up_on_a_real_pendulum():
    log = Log(
        path=[DFKI / "energy_shaping.csv", DFKI / "sac.csv"],
        holdout=DFKI / "ilqr.csv",
        state=["position", "velocity"],
        action="torque",
        angles="position",
        time="time",
        dt=0.05,
        goal=[np.pi, 0],
        tolerance=[0.3, 2],
    )
    summary = train(log).summary
    assert summary["model_rmse"]["position"] <= 0.012
    assert summary["model_rmse"]["velocity"] <= 0.32
    assert all(0.9 <= share <= 0.99 for share in summary["model_coverage"].values())


@pytest.mark.parametrize(
    "reward", [{}, {"goal": 0}, {"reward": "reward", "goal": 0, "tolerance": 1}]
)
def test_a_learner_of_a_reward_needs_exactly_one_kind(reward, tmp_path):
    log = torchkrl.Log(**slider_log(tmp_path / "log.csv"), **reward)
    with pytest.raises(torchkrl.InputError, match="one kind of reward"):
        torchkrl.train(torchkrl.GPPolicyIteration(), log)
