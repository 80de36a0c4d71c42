"""`as_env` takes what policies give, and gives what they take."""

import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from cases import SMALL_GP

import torchkrl
from torchkrl import GPPolicyIteration, InputError, Log

QUIET = {"progress": False, "figures": False, "eval_episodes": 0}
LEARNER = GPPolicyIteration(**SMALL_GP | {"iterations": 1})
TRACKERS = Path(__file__).parent / "stored/format2/trackers"


class Nudged(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        self.x = 0.5 * self.x + action
        return self.x, -abs(self.x[0]), False, False, {}


def effect(env, action):
    env.reset(options={"readings": [0.0]})
    return env.step(action)[0][0]


def test_a_relay_takes_its_value_or_its_index(hurry, tmp_path):
    hurry()
    relay, y = 100 * np.random.default_rng(0).integers(0, 2, 60), [0.0]
    for now in relay[:-1]:
        y.append(0.5 * y[-1] + now / 100)
    pd.DataFrame({"y": y, "relay": relay}).to_csv(tmp_path / "log.csv", index=False)
    log = Log(path=tmp_path / "log.csv", state="y", action="relay", goal=2, tolerance=1)
    run = torchkrl.train(LEARNER, log, **QUIET)
    env = run.model().as_env()
    with warnings.catch_warnings(action="error"):
        for on in (run.policy().step([0.0]), 100, 100.0, pd.Series({"relay": 100}), 1, [1], -1):
            assert effect(env, on) == pytest.approx(1, abs=0.01)
        for off in (0, 0.0, np.zeros(1), np.array(0)):
            assert effect(env, off) == pytest.approx(0, abs=0.01)
    for wrong in (2, 1.0, 50.0, np.nan, "on", [0, 1], np.ma.masked):
        with pytest.raises(InputError, match=r"one of \[\[0.0\], \[100.0\]\]"):
            env.step(wrong)


def test_an_integer_that_could_be_either_stays_an_index_with_a_warning(hurry):
    hurry()
    env = torchkrl.train(LEARNER, Nudged, transitions=40, **QUIET).model().as_env()
    with warnings.catch_warnings(action="error"):
        for action, value in ((-1, -1), (np.array(-1), -1), (2, 1), (0.0, 0), (1.0, 1)):
            assert effect(env, action) == pytest.approx(value, abs=0.01)
    for index in (0, 1):
        with pytest.warns(RuntimeWarning, match=f"action {index} is taken for an index"):
            assert effect(env, index) == pytest.approx(index - 1, abs=0.01)


def test_a_policy_with_disturbances_runs_in_its_model():
    run = TRACKERS / "disturbance"
    model, policy = torchkrl.load_model(run), torchkrl.load(run)
    goal, room = model.seen.mean(0).tolist()
    plain = model.as_env(disturbances=room + 1)
    whole = model.as_env(
        lambda *rows: rows[2][:, 1], disturbances=room + 1, observe_disturbances=True
    )
    (reading, info), (seen, _) = (
        env.reset(options={"readings": goal - 1}) for env in (plain, whole)
    )
    assert reading in plain.observation_space
    assert seen in whole.observation_space
    assert (reading.tolist(), info["disturbances"].tolist()) == ([goal - 1], [room + 1])
    for _ in range(80):
        action = policy.step(seen, goal)
        (seen, reward, *_), (reading, *_, info) = whole.step(action), plain.step(action)
    assert seen.tolist() == [*reading, *info["disturbances"]]
    assert (seen[0], reward) == (pytest.approx(goal, abs=0.05), room + 1)
