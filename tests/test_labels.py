"""Labelled tables are read by name, and a masked value is no number."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch

import torchkrl
from torchkrl import Actions, Controller, InputError, Log, Policy, PolicyStatus, Space, Track
from torchkrl.envs import Task

QUIET = {"progress": False, "figures": False}
NAMES = ["air_in", "wall", "room"]
ROW = pd.Series({"note": "fine", "room": 3.0, "wall": 2.0, "air_in": 1.0})
LOST = {
    "masked array": np.ma.array([1.0, 2.0], mask=[False, True]),
    "masked integers": np.ma.array([1, 2], mask=[False, True]),
    "masked entry": [1.0, np.ma.masked],
    "None": [1.0, None],
    "NA": [1.0, pd.NA],
    "NA in a Series": pd.Series([1.0, pd.NA], dtype=object),
    "nullable Series": pd.Series([1.0, pd.NA], dtype="Float64"),
}


class Digits(Controller):
    """Its first action spells the observation, and its second the setpoints and the last action."""

    def forward(self, observations):
        return self.advance(observations, self.initial_state(observations))[0]

    def value(self, observations):
        return observations @ observations.new_tensor([100, 10, 1])

    def initial_state(self, observations):
        return observations.new_zeros(*observations.shape[:2], 4)

    def advance(self, observations, state):
        spelt = state @ state.new_tensor([1000, 100, 10, 1])
        return torch.stack([self.value(observations), spelt], -1), state

    def aimed(self, state, setpoints):
        return torch.cat([setpoints, state[..., 2:]], -1)

    def applied(self, state, actions):
        return torch.cat([state[..., :2], actions], -1)


@pytest.fixture
def policy():
    seen, actions = Space(NAMES, [-9] * 3, [9] * 3), Actions(["heat", "fan"], [0, 0], [1e4] * 2)
    task = Track(safe_action=[7, 7]).applied_to(Task(seen, actions, disturbances=1))
    return Policy(Digits(), task, torch.device("cpu"))


@pytest.mark.parametrize(
    ("observation", "disturbances"),
    [
        (ROW, None),
        (ROW, ROW),
        (ROW.to_frame().T, None),
        (ROW[["wall", "air_in"]], [3]),
        ([1, 2], ROW),
        (ROW.rename({"air_in": "Air In", "wall": " WALL"}), None),
        (namedtuple("Row", ROW.index)(*ROW), None),
        # These have no names, and go by position.
        (pd.Series([1, 2, 3]), None),
        (pd.Series([1, 2, 3], [2, 1, 0]), None),
        (pd.Series({"obs1": 1, "obs0": 2}), pd.Series({"outside": 3})),
    ],
)
def test_step_reads_by_name_or_else_by_position(policy, observation, disturbances):
    assert policy.step(observation, disturbances=disturbances)[0] == 123


def test_setpoints_and_applied_actions_are_read_by_name(policy):
    applied = pd.Series({"fan": 7, "time": 0, "heat": 6})
    assert policy.step([1, 2, 3], pd.Series({"wall": 5, "air_in": 4}), applied=applied)[1] == 4567


def test_a_batch_is_read_by_name(policy):
    frame = pd.DataFrame({"room": [3, 6], "note": "fine", "wall": [2, 5], "air_in": [1, 4]})
    for batch in (frame, [row for _, row in frame.iterrows()], list(frame.itertuples())):
        assert policy.predict(batch)[0][:, 0].tolist() == policy.value(batch).tolist() == [123, 456]
    assert policy.value(pd.DataFrame([[1, 2, 3]])).tolist() == [123]


def test_columns_that_a_log_names_by_number_are_matched_unless_they_are_the_default():
    space = Space(["2", "1"], [0, 0], [9, 9])
    assert space.as_array(pd.Series({1: 10, 2: 20})).tolist() == [20, 10]
    assert Space(["1", "0"], [0, 0], [9, 9]).as_array(pd.Series([10, 20])).tolist() == [10, 20]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"observation": pd.Series({"wall": 2, "air": 1, "room": 3})}, r"\['air_in'\] is not"),
        ({"observation": pd.Series([1, 2, 3, 4], [*NAMES, "wall"])}, "'wall' is more than once"),
        ({"observation": [1, 2], "disturbances": ROW[["wall"]]}, "'room'.* of disturbances"),
        ({"setpoint": pd.Series({"wall": 5, "air": 4})}, "'air_in'.* of setpoint"),
        ({"applied": pd.Series({"fan": 7, "heater": 6})}, "'heat'.* of applied"),
    ],
)
def test_a_partial_match_names_what_is_missing(policy, given, message):
    with pytest.raises(InputError, match=message):
        policy.step(**{"observation": [1, 2, 3]} | given)


@pytest.mark.parametrize("lost", LOST.values(), ids=LOST)
def test_a_masked_value_is_a_lost_reading_and_is_refused_where_nan_is(policy, lost):
    assert policy.step(lost, disturbances=[3]).tolist() == [7, 7]
    assert policy.status == PolicyStatus.NO_READING
    for key in ("setpoint", "applied"):
        with pytest.raises(InputError, match=f"{key} must be finite"):
            policy.step([1, 2, 3], **{key: lost})


def test_masks_count_in_disturbances_batches_and_entries(policy):
    assert policy.step([1, 2], disturbances=np.ma.masked).tolist() == [7, 7]
    assert policy.step(np.ma.array([1, 2, 3], mask=False))[0] == 123
    row = np.ma.masked_equal([1, 2, 3], 2)
    for batch in (row[None], [row, row]):
        with pytest.raises(InputError, match="NaN"):
            policy.predict(batch)
    nested = Space(NAMES, [0] * 3, [9] * 3, entries=[(["all"], [3])])
    np.testing.assert_array_equal(nested.as_array({"all": row}), [1, np.nan, 3])


def room(rows=80):
    rng, states = np.random.default_rng(0), [np.zeros(2)]
    inputs = rng.uniform(-1, 1, (rows, 4))
    for now in inputs[:-1]:
        states.append([0.5, 0.7] * states[-1] + [[1, 0, 0.3, 0], [0, -2, 0, 0.6]] @ now)
    columns = ["air", "wall", "heat", "fan", "sun", "wind"]
    return pd.DataFrame(np.hstack([states, inputs]), columns=columns)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    room().to_csv(path := tmp_path_factory.mktemp("room") / "log.csv", index=False)
    columns = {"state": ["air", "wall"], "action": ["heat", "fan"], "disturbances": ["sun", "wind"]}
    return {"path": path, **columns}


@pytest.fixture(scope="module")
def model(settings):
    return torchkrl.identify(Log(**settings), memory=0, **QUIET).model()


def test_a_model_reads_by_name(model):
    log = room(20)
    pairs, backwards = np.split(log.to_numpy(), 3, 1), log.iloc[:, ::-1]
    parts = [backwards.iloc[:, start : start + 2] for start in (4, 2, 0)]
    for readings, actions, disturbances in (parts, [backwards] * 3, map(pd.DataFrame, pairs)):
        run = model.simulate(readings[:1], actions, disturbances)
        np.testing.assert_allclose(run, pairs[0], atol=0.01)
        assert torch.equal(model.inputs(readings, actions, disturbances), model.inputs(*pairs))
    row = backwards.iloc[5]
    by_position = model.linearise(*(part[5] for part in pairs))
    np.testing.assert_array_equal(model.linearise(row, row, row).B, by_position.B)
    env = model.as_env(disturbances=row)
    np.testing.assert_allclose(env.reset(options={"readings": row})[0], pairs[0][5])
    np.testing.assert_allclose(env.step(row)[0], pairs[0][6], atol=0.01)


def test_a_model_refuses_other_signals_and_masked_values(model):
    log = room(20)
    with pytest.raises(InputError, match=r"\['air', 'wall'\] is not among the labels"):
        model.simulate(log[["heat", "fan"]][:1], log[["air", "wall"]], log)
    with pytest.raises(InputError, match="actions hold NaN"):
        model.simulate(log[:1], np.ma.masked_less(log[["heat", "fan"]].to_numpy(), 0), log)
    env = model.as_env()
    env.reset(seed=0)
    with pytest.raises(InputError, match="2 finite numbers"):
        env.step(LOST["masked array"])


def test_settings_are_read_by_name_and_stored_in_order(settings):
    row = pd.Series({"fan": 0.4, "heat": 0.3, "wall": 0.2, "air": 0.1})
    log = Log(**settings, goal=row, tolerance=row, action_high=row)
    assert (log.goal, log.tolerance, log.action_high) == ([0.1, 0.2], [0.1, 0.2], [0.3, 0.4])
    objective = Track(setpoint=row[["wall", "air"]], max_move=row, safe_action=row)
    run = torchkrl.api.prepare(torchkrl.GPMPC(), Log(**settings), {}, objective)
    for task in (run.learner.task, run.on(run.env).learner.task):
        assert task.tracking.setpoint == [0.1, 0.2]
        assert task.tracking.max_move == task.safe_action == [0.3, 0.4]
