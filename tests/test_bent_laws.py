"""Laws that bend, from clean logs of short episodes that start away from rest."""

import numpy as np
import pandas as pd
import pytest
import torch
from test_memory import encoding

import torchkrl
from torchkrl.models.memory import selection
from torchkrl.models.memory.free_run import Runs
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.posterior import as_model, fit_at
from torchkrl.models.memory.priors import fitted_prior
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.structure import structures


def reactor(state, action):
    """A reaction that heats its tank, and runs faster as it does."""
    for _ in range(5):
        rate = 0.15 * state[0] * np.exp(state[1])
        state = state + 0.1 * np.array([1 - state[0] - rate, 4 * rate - 3 * state[1] + action[0]])
    return state


def blender(state, action):
    """Two flows, whose ratio sets both readings."""
    share = 1 / (1 + ((2.05 + action[1]) / (2.05 + action[0])) ** 1.5)
    return state + 0.9 * (np.array([share, share**3]) - state)


def episodes(plant, actions, noise, seed):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(6):
        state = np.array([0.7, 0.3])
        for action in rng.uniform(-2, 2, (40, actions)).repeat(rng.integers(3, 20, 40), 0)[:100]:
            rows.append(np.r_[state + noise * rng.normal(size=2), action])
            state = plant(state, action)
    table, age = torch.tensor(np.array(rows)), torch.arange(100).repeat(6)
    return Series(table[:, :2], table[:, 2:], age, 99 - age)


def test_a_fit_reports_the_likelihood_of_its_own_law():
    series = episodes(reactor, 1, np.array([0.002, 0.05]), seed=0)
    best = structures(Lags.none(encoding(2)), series, []).best
    linear = fit_at(best.model, series, best.used).converged(2)
    fit = selection._settled(linear.at(linear.estimate, fitted_prior(linear, 60)))
    assert abs(fit_at(as_model(fit), series, best.used).deviance - fit.deviance) < 20


@pytest.mark.slow
def test_a_law_of_two_actions_holds_between_the_levels_of_its_log():
    series = episodes(blender, 2, 0.001, seed=0)
    found = structures(Lags.none(encoding(2, 2)), series, [])
    model = selection.choose(found, series, 60, None).model
    runs = Runs.of(episodes(blender, 2, 0.001, seed=99), 1)
    assert (runs.rmse(runs.errors(model)[0]) < 0.12 * runs.spread).all()


@pytest.mark.slow
def test_two_flows_are_not_taken_for_a_heater_and_a_cooler(tmp_path):
    """Each pushes the blend its own way, but with one shut the other does nothing."""
    series = episodes(blender, 2, 0.001, seed=0)
    columns = np.c_[series.readings[:, 0], series.inputs + 2, np.arange(600) // 100]
    pd.DataFrame(columns, columns=["y", "a", "b", "run"]).to_csv(tmp_path / "log.csv", index=False)
    ends = {"action_low": [0, 0], "action_high": [4, 4]}
    log = torchkrl.Log(
        path=tmp_path / "log.csv", state="y", action=["a", "b"], episode="run", **ends
    )
    policy = torchkrl.train(
        torchkrl.GPMPC(), log, objective=torchkrl.Track(), progress=False
    ).policy()
    state, action = np.array([0.5, 0.125]), np.array([2.0, 2.0])
    for _ in range(40):
        action = policy.step(state[:1], [0.65], applied=action)
        state = blender(state, action - 2)
    assert abs(state[0] - 0.65) < 0.005
    assert action.min() > 0.5
