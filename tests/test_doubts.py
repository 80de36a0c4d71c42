"""What a run says of readings that never move, and of its own model's ranges."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from cases import SMALL_GP

import torchkrl
from torchkrl import GPMPC, GPPolicyIteration, Log, Track
from torchkrl.learners import Identification

QUIET = {"progress": False, "figures": False}


def lag(path, rows, **columns):
    rng, y = np.random.default_rng(0), [0.0]
    u = rng.uniform(-1, 1, rows)
    for now in u[:-1]:
        y.append(0.7 * y[-1] + now + 0.1 * rng.normal())
    pd.DataFrame({"y": y, "u": u, "cost": -np.square(y), **columns}).to_csv(path, index=False)
    return {"path": path, "action": "u", "reward": "cost"}


def still(run):
    return [text.split(" never moves")[0] for text in run.summary["warnings"] if "never mo" in text]


@pytest.mark.parametrize(
    ("learner", "objective"),
    [
        (Identification(memory=0), None),
        (GPMPC(memory=0), Track()),
        (GPPolicyIteration(**SMALL_GP | {"iterations": 1}), None),
    ],
    ids=["identify", "track", "reward"],
)
def test_a_signal_that_never_moves_is_named(learner, objective, hurry, tmp_path):
    hurry()
    settings = lag(tmp_path / "log.csv", 60, stuck=21.5, room=20)
    log = Log(**settings, state=["y", "stuck"], disturbances="room")
    run = torchkrl.train(learner, log, objective=objective, **QUIET)
    assert still(run) == ["The reading 'stuck'", "The disturbance 'room'"]


def test_a_reading_that_differs_between_episodes_alone_never_moves(hurry, tmp_path):
    hurry()
    day = np.arange(90) // 30
    settings = lag(tmp_path / "log.csv", 90, day=day, stuck=20 + day, room=day**2)
    log = Log(**settings, state=["y", "stuck"], disturbances="room", episode="day")
    assert still(torchkrl.identify(log, memory=0, **QUIET)) == ["The reading 'stuck'"]


def test_a_rig_names_a_stuck_reading_and_an_angle_in_degrees(hurry, tmp_path):
    hurry()
    seen, actions = gymnasium.spaces.Box(-500, 500, (2,)), gymnasium.spaces.Box(-1, 1, (1,))
    learner, heading = GPPolicyIteration(**SMALL_GP | {"iterations": 1}), 0.0
    rig = torchkrl.Rig(learner, seen, actions, out=tmp_path / "rig", angles=[0])
    for _ in range(20):
        heading = (heading + 30 * rig.step([heading, 5.0], -heading)[0]) % 360
    said = rig.end_trial()["warnings"]
    assert said[0].startswith("The reading 'obs1' never moves")
    assert said[1].startswith("The angle 'obs0' looks like degrees")


def test_a_long_log_keeps_its_ranges_and_they_narrow_with_its_length(hurry, tmp_path):
    hurry()
    spreads = []
    for rows in (500, 8000):
        log = Log(**lag(tmp_path / "log.csv", rows), state="y")
        model = torchkrl.identify(log, memory=0, **QUIET).model().dynamics
        point = (model.gp.input_mean + model.gp.input_scale)[None]
        # The standard error of least squares, a deviation from the mean in each of two inputs.
        spreads.append(float(model.gp.predict(point)[1].sqrt()) / (0.1 * (3 / rows) ** 0.5))
    assert all(0.7 < spread < 1.4 for spread in spreads), spreads
