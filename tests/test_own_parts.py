"""A cost term and a model of a user's own, each from one short file."""

import inspect
from dataclasses import dataclass

import numpy as np
import own_cost
import own_dynamics
import pandas as pd
import pytest
import torch
from own_cost import Fuel
from own_dynamics import Tank, TankMPC

import torchkrl
from torchkrl import GPMPC, InputError, Reward, Track
from torchkrl.objectives.cost_term import CostTerm
from torchkrl.objectives.tracking import SMALL_ERROR

QUIET = {"progress": False, "figures": False}
INFLOW, OUTFLOW = 0.6, 0.2


def tank(level, pump):
    return level + INFLOW * pump - OUTFLOW * level**0.5


def lag(level, pump):
    """It rests at four times the pump."""
    return level + (4 * pump - level) / 4


def log_of(plant, folder, most=1.0, noise=0.002, **goal):
    rng, level, rows = np.random.default_rng(0), 0.5, []
    for pump in rng.uniform(0.1, most, 25).repeat(6):
        rows.append((level + noise * rng.normal(), pump))
        level = plant(level, pump)
    pd.DataFrame(rows, columns=["level", "pump"]).to_csv(folder / "log.csv", index=False)
    ends = {"action_low": 0, "action_high": 1}
    return torchkrl.Log(path=folder / "log.csv", state="level", action="pump", **ends, **goal)


def rest_under(policy, plant, level, steps=25):
    for _ in range(steps):
        level = plant(level, pump := float(policy.step([level])[0]))
    return level, pump


@pytest.mark.parametrize("module", [own_cost, own_dynamics])
def test_each_is_a_short_file(module):
    assert len(inspect.getsource(module).splitlines()) < 100


def test_the_trajectory_planner_adds_the_cost(hurry, tmp_path):
    hurry()
    log = log_of(lag, tmp_path, goal=3, tolerance=1, goal_shape="quadratic")
    learner, objective = GPMPC(memory=0, horizon=12, repeat=1), Reward(cost=Fuel(8.0))
    torchkrl.train(learner, log, objective=objective, out=tmp_path, **QUIET)
    # (4 u - 3)^2 + 8 u^2 is least at u = 1/2. The short, discounted plan rests a little lower.
    level, pump = rest_under(torchkrl.load(tmp_path), lag, 1.0, 15)
    assert (level, pump) == pytest.approx((2, 0.5), rel=0.06)


def test_the_tracker_adds_the_cost_and_no_export_carries_it(hurry, tmp_path):
    hurry()
    objective = Track(setpoint=[3], cost=Fuel(0.3))
    run = torchkrl.train(GPMPC(), log_of(lag, tmp_path), objective=objective, out=tmp_path, **QUIET)
    pumps, spread = np.linspace(0, 1, 1001), float(run.learner.data.replica(0).visited.std())
    errors = (4 * pumps - 3) / spread / SMALL_ERROR
    best = pumps[(2 * SMALL_ERROR**2 * np.hypot(1, errors) + 0.3 * pumps**2).argmin()]
    assert best < 0.74
    assert rest_under(torchkrl.load(tmp_path), lag, 1.0)[1] == pytest.approx(best, abs=0.015)
    for format in ("mcu", "torch"):
        with pytest.raises(InputError, match="your own Fuel, which no export can carry"):
            torchkrl.export_policy(tmp_path, format, tmp_path / "controller")


@dataclass(eq=False)
class Faulty(CostTerm):
    """With a wrong shape, or else with an error in the plan's states alone."""

    shaped: bool = True

    def __call__(self, readings, actions):
        if self.shaped and readings.requires_grad:
            raise ZeroDivisionError
        return actions[:, 0] if self.shaped else actions


def test_a_cost_that_is_wrong_is_refused_and_its_errors_come_through(hurry, tmp_path):
    hurry()
    log = log_of(lag, tmp_path, goal=3, tolerance=1)
    with pytest.raises(InputError, match="one finite cost for each"):
        torchkrl.train(GPMPC(), log, objective=Track(cost=Faulty(False)), **QUIET)
    with pytest.raises(ZeroDivisionError):
        torchkrl.train(GPMPC(), log, objective=Track(cost=Faulty()), **QUIET)
    with pytest.raises(InputError, match="must be a CostTerm"):
        Track(cost=lambda readings, actions: 0)
    with pytest.raises(InputError, match="cannot add objective.cost"):  # noqa: RUF043
        torchkrl.train(torchkrl.GPPolicyIteration(), log, objective=Reward(cost=Fuel()))


@pytest.mark.slow
def test_a_tracker_plans_in_the_users_model_far_beyond_the_log(hurry, tmp_path):
    hurry()
    log = log_of(tank, tmp_path, most=0.4)
    run = torchkrl.train(TankMPC(), log, objective=Track(setpoint=[6]), out=tmp_path, **QUIET)
    assert run.learner.data.states.max() < 1.5
    model, level = torchkrl.load_model(tmp_path), 1.0
    for _ in range(59):
        level = tank(level, 0.9)
    with pytest.warns(RuntimeWarning, match="leaves the data"):
        assert model.simulate([1.0], np.full(60, 0.9))[-1, 0] == pytest.approx(level, rel=0.02)
    assert float(model.dynamics.sensor.sqrt()) == pytest.approx(0.002, rel=0.3)
    level, pump = rest_under(torchkrl.load(tmp_path), tank, 5.0, 20)
    assert (level, pump) == pytest.approx((6, OUTFLOW * 6**0.5 / INFLOW), rel=0.005)
    with pytest.raises(InputError, match="your own Tank, which no export can carry"):
        torchkrl.export_policy(tmp_path, "mcu", tmp_path / "controller")
    with pytest.raises(InputError, match="no GP"):
        model.gpytorch()


def test_a_reward_is_planned_for_in_the_users_model(hurry, tmp_path):
    hurry()
    log = log_of(tank, tmp_path, goal=3, tolerance=1, goal_shape="quadratic")
    torchkrl.train(TankMPC(horizon=6, repeat=1), log, out=tmp_path, **QUIET)
    assert rest_under(torchkrl.load(tmp_path), tank, 2.0, 10)[0] == pytest.approx(3, abs=0.02)


def test_a_model_that_could_not_be_stored_or_used_is_refused(hurry, tmp_path):
    class Leaky(Tank):
        pass

    def learner(model):
        return type("Own", (GPMPC,), {"own_dynamics": lambda self, data: model})()

    hurry()
    log, rates = log_of(tank, tmp_path), torch.ones(2, 1).double()
    for model, message in (
        (Leaky(rates), "cannot store this Leaky"),
        (Tank(rates / 0), "must give a finite row"),
        (rates, "must return a Dynamics"),
    ):
        with pytest.raises(InputError, match=message):
            torchkrl.train(learner(model), log, objective=Track(), **QUIET)
