"""`Rig`: learning in a loop that the user owns."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from rigs import Slider

import torchkrl
from torchkrl import GPMPC, InputError, PolicyStatus, Rig, TorchKRLError, Track

HEATER = {"observations": Box(0, 200, (1,)), "actions": Box(0, 100, (1,))}


def heat(rig, steps, setpoint=None, start=20.0):
    temperatures, actions = [start], []
    for _ in range(steps):
        actions.append(float(rig.step([temperatures[-1]], setpoint=setpoint)[0]))
        temperatures.append(temperatures[-1] + (20 + 0.8 * actions[-1] - temperatures[-1]) / 15)
    return np.array(temperatures), np.array(actions)


def test_the_first_trial_is_gentle_and_the_second_follows(hurry, tmp_path):
    hurry()
    objective = Track(limits={0: [None, 50]}, max_move=[15])
    rig = Rig(GPMPC(), **HEATER, objective=objective, out=tmp_path)
    temperatures, actions = heat(rig, 200)
    assert 35 < temperatures.max() < 50
    assert np.abs(np.diff(actions, prepend=0)).max() <= 15
    assert rig.end_trial(temperatures[-1:])["transitions"] == [200]
    for again in (rig, None):
        temperatures = heat(again or Rig.open(tmp_path), 40, [44])[0]
        assert temperatures[-1] == pytest.approx(44, abs=0.1)
    assert torchkrl.load(tmp_path).step([30], [44], applied=[12]) > 20
    with pytest.raises(InputError, match="newer Rig"):
        rig.step([20])
    with pytest.raises(InputError, match=r"Rig\.open"):
        torchkrl.resume(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner", [GPMPC(horizon=10), torchkrl.GPOnline(support_points=25)], ids=lambda x: x.name
)
def test_it_learns_a_reward(learner, hurry, tmp_path):
    hurry()
    env = Slider()
    rig, returns = Rig(learner, env.observation_space, env.action_space, out=tmp_path), []
    for _ in range(3):
        seen, reward, rewards = env.reset(seed=1)[0], None, []
        for _ in range(30):
            seen, reward, *_ = env.step(rig.step(seen, reward))
            rewards.append(reward)
        summary = rig.end_trial(seen, reward)
        returns.append(sum(rewards))
    assert (summary["transitions"], summary["episodes"]) == ([90], [3])
    torchkrl.plot(tmp_path)
    assert (tmp_path / "figures/learning_curve.png").exists()
    assert torchkrl.evaluate(tmp_path, 1, "rigs:Slider-v0")["eval_return"][0] > -3 > returns[0]
    rig.step(seen)
    with pytest.raises(InputError, match="reward"):
        rig.step(seen)


def test_the_users_controller_acts_first_and_what_was_applied_is_what_is_kept(tmp_path):
    rig = Rig(
        GPMPC(), **HEATER, objective=Track(), controller=lambda seen: [60 - seen[0]], out=tmp_path
    )
    assert rig.step([20]) == 40
    assert rig.step([21], applied=[33]) == 39
    assert (rig.step([np.nan]), rig.status) == (39, PolicyStatus.NO_READING)
    rig.step([70])
    assert rig.end_trial([24], terminated=True) == {}  # Too few rows to learn from yet.
    rows = pd.read_csv(tmp_path / "trials/0001.csv")
    np.testing.assert_array_equal(
        rows[["obs0", "action0", "terminal"]].T,
        [[20, 21, np.nan, 70, 24], [33, 39, 39, 0, np.nan], [0, 0, 0, 1, np.nan]],
    )


def test_step_does_not_wait_for_the_disk_and_a_failed_write_loses_nothing(
    hurry, tmp_path, monkeypatch
):
    hurry()
    rig, entered, release = (
        Rig(GPMPC(), **HEATER, objective=Track(), out=tmp_path),
        threading.Event(),
        threading.Event(),
    )

    def stalled(_):
        entered.set()
        release.wait(60)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", stalled)
        last = heat(rig, 2)[0][-1]
        assert entered.wait(60)
        last = heat(rig, 58, start=last)[0][-1]  # While the writer is stuck.
        release.set()
        with pytest.raises(TorchKRLError, match="No space"):
            rig.end_trial([last])
    assert rig.end_trial([last])["transitions"] == [60]


KILLED = """
import sys, time
from test_rig import *
rig = Rig(GPMPC(), **HEATER, objective=Track(), out=sys.argv[1])
heat(rig, 80)
print(flush=True)
time.sleep(600)
"""


def test_a_killed_trial_is_learned_from(hurry, tmp_path):
    hurry()
    command, file = [sys.executable, "-c", KILLED, tmp_path], tmp_path / "trials/0001.csv"
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            for _ in range(600):
                if file.exists() and len(file.read_text().splitlines()) == 81:
                    break
                time.sleep(0.05)
            with pytest.raises(InputError, match="Another process"):
                Rig.open(tmp_path)
        finally:
            child.send_signal(signal.SIGKILL)
    file.write_bytes(file.read_bytes() + b"31.5,4")  # As a kill within a write leaves it.
    assert Rig.open(tmp_path).summary["transitions"] == [79]
    assert Rig.open(tmp_path).summary["transitions"] == [79]
    with pytest.raises(InputError, match="already holds a run"):
        Rig(GPMPC(), **HEATER, out=tmp_path)
