"""A `Rig` keeps the limits while it gathers, and controls only with a model that has earned it."""

import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from random_plants import Plant, excited, measures

import torchkrl
from torchkrl import GPMPC, InputError, PolicyStatus, Rig, Track

SPACES = {"observations": Box(-200, 200, (1,)), "actions": Box(0, 100, (1,))}


def oven(gain=0.8, **more):
    """At 20 degrees with the power off."""
    settings = {"balance": 30 / gain, "reading": 20, "action": 0} | more
    return Plant(gain / 15, 15, **settings)


def trial(rig, plant, setpoints):
    """The true readings, the actions and the summary."""
    rows, action = [], [plant.action]
    for setpoint in setpoints:
        action = rig.step(plant.seen(), setpoint=[setpoint], applied=action)
        plant.move(action)
        rows.append((plant.reading, action[0]))
    return *np.array(rows).T, rig.end_trial(plant.seen())


def warned(summary, words):
    return any(words in warning for warning in summary["warnings"])


def gain(folder):
    """Of the stored model, from a step of 20 about 40 degrees."""
    model = torchkrl.load_model(folder)
    low, high = (model.simulate(np.full((5, 1), 40), np.full((95, 1), u)) for u in (20, 40))
    return float(high[-1, 0] - low[-1, 0]) / 20


def answer(folder):
    return float(torchkrl.load(folder).step([40], [42], applied=[25])[0])


def test_from_below_a_limit_it_excites_and_then_follows(hurry, tmp_path):
    hurry()
    rig = Rig(GPMPC(), **SPACES, objective=Track(limits={0: [30, 60]}), out=tmp_path)
    readings, actions, _ = trial(rig, oven(), [45] * 150)
    assert 30 < readings[50:].min() < readings.max() < 60
    assert actions[50:].std() > 3
    readings = trial(rig, oven(), [45] * 50)[0]
    assert readings.max() < 50
    assert readings[-1] == pytest.approx(45, abs=0.3)


@pytest.mark.parametrize(("sign", "start"), [(1, 78), (-1, 78), (-1, 22)])
def test_from_rest_outside_the_limits_it_comes_in_and_excites(sign, start):
    plant = Plant(sign / 12, 12, dead=2, reading=start, action=50 + sign * (start - 50))
    readings, actions = excited(plant, [30, 70], steps=120)
    assert np.abs(readings[50:] - 50).max() < 20
    assert actions[50:].std() > 3


@pytest.mark.parametrize(
    "plant",
    [
        Plant(0.02, np.inf, balance=40, reading=55, action=0),
        Plant(-0.02, np.inf, dead=3, reading=45, action=10),
        Plant(0.8 / 40, 40, balance=37.5, reading=40, action=90),
    ],
    ids=["draining tank", "filling tank", "oven left on"],
)
def test_a_starting_action_that_would_cross_a_limit_is_left(plant):
    readings, actions = excited(plant, [30, 70], max_move=20, steps=120)
    assert np.abs(readings - 50).max() < 20
    assert np.abs(np.diff(actions, prepend=plant.action)).max() <= 20


class Tank(gymnasium.Env):
    """It drains unless the inflow is 40 or more."""

    observation_space, action_space = SPACES.values()

    def __init__(self):
        self.levels = []

    def reset(self, *, seed=None, options=None):
        self.plant = Plant(0.02, np.inf, balance=40, reading=55, action=0)
        return np.float32(self.plant.seen()), {}

    def step(self, action):
        self.plant.move(action)
        self.levels.append(self.plant.reading)
        return np.float32(self.plant.seen()), 0.0, False, len(self.levels) % 50 == 0, {}


def test_train_does_not_drain_a_tank_either(hurry):
    hurry()
    tank, quiet = Tank(), {"eval_episodes": 0, "progress": False}
    torchkrl.train(GPMPC(), tank, objective=Track(limits={0: [30, 70]}), transitions=100, **quiet)
    assert 30 < min(tank.levels) < max(tank.levels) < 70


@pytest.mark.slow
def test_random_plants_are_excited_within_their_limits():
    past, late, moves = np.array([measures(seed) for seed in range(1000, 1060)]).T
    assert np.quantile(late, 0.9) == 0
    assert np.quantile(past[2::3], 0.9) < 1  # Those that start at rest inside.
    assert np.quantile(moves, 0.1) > 2


@pytest.mark.parametrize(
    ("controller", "rate", "reason", "remedy"),
    [
        (lambda seen: [30], 0.05, "'action0' never moved", "Vary each action"),
        (lambda seen: [70 - seen[0]], 0.05, "only answered the readings", "change the setpoint"),
        (None, 0, "does not show that the actions move 'obs0'", "Check the wiring"),
    ],
    ids=["constant", "proportional", "dead heater"],
)
def test_it_goes_on_gathering_while_the_data_supports_no_model(
    controller, rate, reason, remedy, hurry, tmp_path
):
    hurry()
    objective = Track(safe_action=[5])
    rig = Rig(GPMPC(), **SPACES, objective=objective, controller=controller, out=tmp_path)
    summary = trial(rig, Plant(rate, 40, reading=20), [45] * 120)[2]
    assert any(reason in text and remedy in text for text in summary["warnings"])
    assert warned(json.loads((tmp_path / "summary.json").read_text()), "gather more data")
    assert answer(tmp_path) == 5
    if controller:
        assert rig.step([20], setpoint=[90]) == controller([20])
    else:
        assert rig.step([20], setpoint=[90]) < 25


def test_noise_is_no_model(hurry, tmp_path):
    hurry()
    rig = Rig(GPMPC(), **SPACES, objective=Track(), out=tmp_path)
    summary = trial(rig, Plant(0, 1), [45] * 120)[2]
    assert warned(summary, "no better than a constant does, so the policy is idle")
    assert summary["features"] == [0]


def test_a_long_rest_costs_neither_the_exciting_rows_nor_the_controller(
    hurry, tmp_path, monkeypatch
):
    hurry()
    monkeypatch.setattr(GPMPC, "most_log_rows", 1500)
    rig = Rig(GPMPC(), **SPACES, objective=Track(), out=tmp_path)
    _, actions, first = trial(rig, oven(), [45] * 200)
    before, rest = answer(tmp_path), 44 + 0.05 * np.random.default_rng(1).normal(size=1500)
    columns = {"obs0": rest, "action0": 30, "reward": 0, "terminal": 0}
    pd.DataFrame(columns).to_csv(tmp_path / "trials/0002.csv", index=False)
    rig = Rig.open(tmp_path)
    kept = rig._run.learner.data.actions[0, :, 0].numpy()
    assert len(kept) == 1500
    np.testing.assert_array_equal(kept[:150], actions[:150])
    assert warned(rig.summary, "the earlier model and its controller are kept")
    assert rig.summary["free_run_rmse"] == first["free_run_rmse"]
    assert answer(tmp_path) == before


def test_a_trial_with_a_faulty_sensor_does_not_replace_the_controller(hurry, tmp_path):
    hurry()
    rig = Rig(GPMPC(), **SPACES, objective=Track(), out=tmp_path)
    trial(rig, oven(), [45] * 200)
    before = gain(tmp_path)
    summary = trial(rig, Plant(0, 1, noise=1), [50] * 100)[2]  # It hangs loose in the air.
    assert warned(summary, "the earlier model and its controller are kept")
    assert gain(tmp_path) == before == pytest.approx(0.8, rel=0.05)


def test_a_controller_that_fights_loads_is_not_taken_for_the_plant(hurry, tmp_path):
    hurry()
    plant, total = Plant(0.03, np.inf, dead=4), [50.0]

    def pi(seen):
        plant.balance = (50, 62, 41, 57)[len(total) // 51]
        total.append(total[-1] + 0.05 * (50 - seen[0]))
        return [total[-1] + 2 * (50 - seen[0])]

    rig = Rig(GPMPC(), **SPACES, objective=Track(), controller=pi, out=tmp_path)
    summary = trial(rig, plant, [50] * 200)[2]
    assert warned(summary, "only answered the readings")
    assert summary["features"] == [0]


@pytest.mark.slow
def test_a_plant_that_changed_gets_its_own_model(hurry, tmp_path):
    hurry()
    rig = Rig(GPMPC(), **SPACES, objective=Track(), out=tmp_path)
    trial(rig, oven(), [45] * 200)
    summary = trial(rig, oven(0.4), np.repeat([35, 45, 30, 40], 35))[2]
    assert gain(tmp_path) == pytest.approx(0.4, rel=0.05)
    assert warned(summary, "no longer answers as in the earlier trials")


@pytest.mark.parametrize("fault", ["controller", "interrupt", "setpoint", "applied", "reading"])
def test_rows_are_not_paired_across_a_step_that_raised(fault, hurry, tmp_path):
    hurry()

    def controller(seen):
        if seen[0] == 30 and fault in ("controller", "interrupt"):
            raise TimeoutError if fault == "controller" else KeyboardInterrupt
        return [50]

    wrong = {"setpoint": {"setpoint": [1, 2]}, "applied": {"applied": [np.nan]}}.get(fault, {})
    rig = Rig(GPMPC(), **SPACES, objective=Track(), controller=controller, out=tmp_path)
    for time in range(60):
        if time != 30:
            rig.step([time], applied=[50])
            continue
        with pytest.raises((TimeoutError, KeyboardInterrupt, InputError)):
            rig.step(["lost" if fault == "reading" else time], **wrong)
        assert rig.status == PolicyStatus.SOUND
    assert rig.end_trial([60])["transitions"] == [58]
    data = rig._run.learner.data
    assert (data.next_states - data.states).unique().tolist() == [1]
