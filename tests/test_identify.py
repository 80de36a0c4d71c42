"""`identify`, and the model that a user takes away."""

import json
from pathlib import Path

import control
import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from matplotlib.image import imread

import torchkrl
from torchkrl import InputError, Log

QUIET = {"progress": False, "figures": False}
# The pump acts three rows late, the fan within its own row, and the room is measured.
DEN = [1, -1.5, 0.56]
PARTS = [
    control.tf(*pair, True)
    for pair in (([0.05, 0.04], [*DEN, 0, 0, 0]), ([0.3, -0.2, 0], DEN), ([0.03, 0], DEN))
]
RECORDS = Path(__file__).parents[2] / "shared/data/sysid"


def record(seed, rows=400, noise=0.01):
    rng = np.random.default_rng(seed)
    inputs = np.stack([rng.uniform(-1, 1, rows).repeat(hold)[:rows] for hold in (7, 5, 23)], 1)
    parts = zip(PARTS, inputs.T, strict=True)
    level = 5 + sum(control.forced_response(part, U=column).outputs for part, column in parts)
    return level + noise * rng.normal(size=rows), inputs[:, :2], inputs[:, 2]


def write(path, **options):
    level, actions, room = record(0, **options)
    pd.DataFrame(
        {"level": level, "pump": actions[:, 0], "fan": actions[:, 1], "room": room}
    ).to_csv(path, index=False)
    return {
        "path": path,
        "state": "level",
        "action": ["pump", "fan"],
        "disturbances": "room",
        "feedthrough": "fan",
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("identify")
    return torchkrl.identify(Log(**write(folder / "log.csv")), out=folder / "run", progress=False)


@pytest.fixture(scope="module")
def model(run):
    return torchkrl.load_model(run.folder)


def test_a_free_run_reaches_the_noise_and_its_intervals_cover(run, model):
    level, actions, room = record(1)
    mean, low, high = (
        part[:, 0] for part in model.simulate(level[:50], actions, room, interval=0.95)
    )
    np.testing.assert_array_equal(mean[:50], level[:50])
    assert np.std(mean[50:] - level[50:]) < 0.013
    assert 0.88 < np.mean((low <= level)[50:] & (level <= high)[50:]) < 0.995
    np.testing.assert_allclose(
        run.model().simulate(level[:50], actions, room)[:, 0], mean, atol=1e-9
    )
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["memory"]["dead_time"] == {"pump": 3, "fan": 0, "room": 0}
    assert summary["free_run_rmse"]["level"] < 0.05 * summary["free_run_constant_rmse"]["level"]
    assert summary["warnings"] == []
    assert imread(run.folder / "figures/model_report.png").std() > 0.05


def test_a_batch_is_its_runs(model):
    records = [record(seed, 80) for seed in (1, 2, 3)]
    level, actions, room = map(np.stack, zip(*records, strict=True))
    together = model.simulate(level[:, :9, None], actions, room[..., None])
    assert together.shape == (3, 80, 1)
    np.testing.assert_allclose(
        together[2], model.simulate(level[2, :9], actions[2], room[2]), atol=1e-9
    )
    assert model.simulate(level[0, :1], actions, [0.0]).shape == (3, 80, 1)


def test_linearise_gives_the_true_responses(model):
    system, steps = control.ss(*model.linearise(), True), np.arange(40)
    for index, part in enumerate(PARTS):
        ours = control.step_response(system[0, index], steps).outputs
        np.testing.assert_allclose(ours, control.step_response(part, steps).outputs, atol=0.015)


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized|spec)")
@pytest.mark.parametrize("noise", [False, True])
def test_as_env_passes_the_checker_and_moves_as_the_model(model, noise):
    env = model.as_env(
        lambda y, u, after: -abs(after[:, 0] - 5), steps=60, noise=noise, disturbances=0
    )
    check_env(env, skip_render_check=True)
    env.reset(seed=0, options={"readings": [5.0]})
    seen, rewards, _, truncated, _ = zip(*(env.step([0.5, -0.2]) for _ in range(60)), strict=True)
    assert seen[-1][0] == pytest.approx(5 + 0.5 * 1.5 - 0.2 * 0.1 / 0.06, abs=0.04)
    assert (np.std(seen[-9:]) > 0.003) == noise
    assert (rewards[-1], truncated.index(True)) == (-abs(seen[-1][0] - 5), 59)


def test_the_gpytorch_model_predicts_the_next_change(model):
    level, actions, room = record(4, 120, noise=0)
    with torch.no_grad():
        change = model.gpytorch()(model.inputs(level, actions, room)).mean[0]
    np.testing.assert_allclose(change[40:-2], np.diff(level)[40:-1], atol=0.01)


def test_a_run_that_leaves_the_data_says_so(model):
    with pytest.warns(RuntimeWarning, match="leaves the data or diverges at row .*'level'"):
        model.simulate([5.0], np.full((30, 2), 9.0), [0.0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([5.0], np.zeros((9, 2))), "disturbances needs rows of .'room'"),
        (([5.0], np.zeros((9, 3)), [0]), "actions needs rows"),
        (([5.0] * 10, np.zeros((9, 2)), [0]), "must span"),
        (([np.nan], np.zeros((9, 2)), [0]), "NaN"),
        (("warm", np.zeros((9, 2)), [0]), "numbers"),
        ((np.ones((2, 1, 1)), np.zeros((3, 9, 2)), [0]), "batches differ"),
    ],
)
def test_bad_arrays_are_refused(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.simulate(*arguments)


def test_what_identify_cannot_do_is_refused(run, tmp_path):
    settings = write(tmp_path / "log.csv", rows=15)
    for call, message in {
        lambda: torchkrl.load(run.folder): "no policy",
        lambda: torchkrl.export_policy(run.folder, "c", tmp_path / "p.c"): "no policy",
        lambda: torchkrl.identify("Pendulum-v1"): "needs a log",
        lambda: torchkrl.identify(Log(**settings), memory=21): "from 0 to 20",
        lambda: torchkrl.identify(Log(**settings), **QUIET): "too few",
        lambda: Log(**settings | {"feedthrough": "level"}): "env.feedthrough",
        lambda: Log(**settings | {"disturbances": "pump"}): "named twice",
        lambda: torchkrl.train(
            torchkrl.GPMPC(), Log(**settings, goal=5, tolerance=1)
        ): "is for `torchkrl identify`",
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_the_command_warns_of_a_reading_that_no_input_explains(cli, hurry, tmp_path):
    hurry()
    rng = np.random.default_rng(0)
    rows = {"y": rng.normal(size=150), "fixed": 2.0, "u": rng.integers(0, 2, 150)}
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    columns = "env.state=[y,fixed]", "env.action=[u]"
    status, output = cli("identify", "env.path=log.csv", *columns, "hydra.run.dir=r")
    assert status == 0, output
    assert "'y' no better than a constant" in output
    assert output.count("'fixed'") == output.count("The reading 'fixed' never moves") == 1
    assert "Memory: none" in output
    np.testing.assert_allclose(torchkrl.load_model("r").simulate([[0, 2]], [0.5] * 5)[:, 1], 2)


@pytest.mark.slow
def test_any_gp_learners_model_simulates_its_observations():
    learner, env = (
        torchkrl.GPPolicyIteration(support_points=25, iterations=1),
        gymnasium.make("Pendulum-v1"),
    )
    model = torchkrl.train(learner, "Pendulum-v1", transitions=60, eval_episodes=0, **QUIET).model()
    actions = np.sin(np.arange(15) / 3)[:, None]
    true = [env.reset(seed=1)[0], *(env.step(action)[0] for action in actions[:-1])]
    mean, low, high = model.simulate(true[:1], actions, interval=0.9)
    np.testing.assert_allclose(mean, true, atol=0.05)
    assert ((low <= mean + 1e-9) & (mean <= high + 1e-9)).all()


@pytest.mark.slow
@pytest.mark.skipif(not RECORDS.exists(), reason="the public records are not here")
@pytest.mark.filterwarnings("ignore:The simulation leaves")
@pytest.mark.parametrize(("name", "most"), [("tanks", 0.35), ("silverbox", 0.25), ("emps", 20)])
def test_the_public_records(name, most):
    from benchmarks import identification

    training, direct, tests, unit = identification.load(RECORDS)[name]
    u, y = next(iter(tests.values()))
    run = identification.ours(*training, direct)(y[:50], u)[:, 0]
    assert unit * np.sqrt(np.mean((run - y)[50:] ** 2)) < most
