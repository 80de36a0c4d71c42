"""A learned model's uncertainty, against Bayesian linear regression and Monte Carlo."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fits import linear_fit
from scipy.signal import lfilter
from test_memory import encoding, second_order, tangled_model

import torchkrl
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import fit_dynamics
from torchkrl.models.kalman import KalmanFilter, Load, Walk
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.posterior import as_model, with_posterior
from torchkrl.models.memory.priors import LINEAR_VARIANCE
from torchkrl.models.memory.series import Series
from torchkrl.streams import Streams

NOISE = 0.05
# Readings and actions: among the rows, and ever further from them.
POINTS = torch.tensor([[0.0, 0.0], [0.5, -0.5], [3.0, 2.0], [-10.0, 10.0]]).double()


def first_order(rows, seed=0):
    """With process noise alone, where the exact posterior is that of a regression of the steps."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, rows)
    y = lfilter([0, 1], [1, -0.8], 0.5 * u + NOISE * rng.normal(size=rows))
    return Series.unbroken(torch.tensor(y)[:, None], torch.tensor(u)[:, None])


def fitted(series, lags, ratio):
    return as_model(linear_fit(lags, series, ratio))


def regression(series, noise):
    """The posterior mean and covariance at `POINTS`, under the model's prior."""
    x, y = torch.cat(series[:2], 1)[:-1].numpy(), np.diff(series.readings[:, 0].numpy())
    rows, points = (np.c_[np.ones(len(z)), (z - x.mean(0)) / x.std(0)] for z in (x, POINTS.numpy()))
    covariance = np.linalg.inv(rows.T @ rows / noise + np.eye(3) / (LINEAR_VARIANCE * y.var()))
    mean = y.mean() + points @ covariance @ rows.T @ (y - y.mean()) / noise
    return mean, points @ covariance @ points.T


@pytest.mark.parametrize("rows", [20, 200, 20_000])
def test_on_a_linear_plant_the_posterior_is_bayesian_linear_regressions(rows):
    series = first_order(rows)
    model = fitted(series, Lags.none(encoding()), 1e8)
    noise = torch.tensor([NOISE**2]).double()
    model = with_posterior(replace(model, process=noise, sensor=1e-8 * noise), series)
    mean, covariance = regression(series, NOISE**2)
    np.testing.assert_allclose(model.change(*POINTS.split(1, 1))[:, 0], mean, rtol=1e-3, atol=1e-5)
    variance = model.variance(*POINTS.split(1, 1))[:, 0]
    np.testing.assert_allclose(variance, covariance.diagonal(), rtol=0.03)
    assert (variance.diff() > 0).all()


@pytest.mark.slow
def test_a_run_hands_gpytorch_that_posterior_which_narrows_with_the_rows(tmp_path):
    variances = []
    for rows in (200, 3200):
        series = first_order(rows)
        table = pd.DataFrame(torch.cat(series[:2], 1).numpy(), columns=["y", "u"])
        table.to_csv(path := tmp_path / f"{rows}.csv", index=False)
        log = torchkrl.Log(path=path, state="y", action="u")
        model = torchkrl.identify(log, progress=False, figures=False).model()
        with torch.no_grad():
            posterior = model.gpytorch()(model.inputs(*POINTS.T.numpy()))
        own = model.dynamics.variance(*POINTS.split(1, 1))[:, 0]
        np.testing.assert_allclose(posterior.variance[0], own, rtol=1e-4)
        np.testing.assert_allclose(
            posterior.mean[0], model.dynamics.change(*POINTS.split(1, 1))[:, 0], atol=1e-6
        )
        variances.append(own)
    assert (variances[0] > 8 * variances[1]).all()
    # From so many rows, the law that is chosen is linear. Other structures add a little doubt.
    ratios = own.numpy() / regression(series, NOISE**2)[1].diagonal()
    assert ((ratios > 0.9) & (ratios < 1.3)).all()


def test_with_noisy_readings_the_variance_is_that_of_fits_to_other_noise():
    lags, rest = Lags(encoding(), [], 1, 2, [0]), (torch.ones(1, 1).double(),) * 2
    changes, variances = [], []
    for seed in range(40):
        series, true = second_order(200)
        noise = NOISE * np.random.default_rng(seed).normal(size=len(true))
        series = series._replace(readings=torch.tensor(true + noise)[:, None])
        model = fitted(series, lags, 1e-10)
        model = with_posterior(replace(model, process=1e-10 * model.sensor), series)
        changes.append(model.change(model.at_rest(*rest), rest[1]).item())
        variances.append(model.variance(model.at_rest(*rest), rest[1]).item())
    assert np.std(changes) == pytest.approx(np.median(variances) ** 0.5, rel=0.3)


def exact_gp():
    env = torchkrl.Pendulum()
    data = env.sample(Streams.seeded(0, 1), 40).replica(0)
    noise = Streams.seeded(1, 1).normal("noise", 0, 40, 2)[0]
    return fit_dynamics(
        Encoding(*env.spaces()), data._replace(next_states=data.next_states + 0.05 * noise), 40
    )


def sparse_gp():
    model, states, actions = tangled_model()
    inputs = torch.cat([actions, model.seen(states)[:, 2:]], 1)
    return with_posterior(model, Series.unbroken(states[:, :2], inputs, [0]))


@pytest.mark.parametrize("made", [exact_gp, sparse_gp])
def test_draws_have_the_posteriors_mean_and_variance(made):
    """At a centre, where all that is unknown is in the weights."""
    gp, normals = (model := made()).gp, model.normals(4000)
    point = gp.input_mean + gp.input_scale * gp.inputs[5:6]
    mean, variance = gp.predict(point)
    drawn = model.drawn(normals).gp.mean(point.expand(4001, -1))
    np.testing.assert_allclose(drawn[0], mean[0], atol=1e-8)
    np.testing.assert_allclose((drawn[1:] - mean).square().mean(0), variance[0], rtol=0.1)


class Gain(Walk):
    """The first action's effect, which the model may have wrong."""

    drift = torch.tensor([1e-12]).double()

    def sensitivity(self, model, states, actions):
        return actions[:, None, :1]

    def start(self, model, states, actions, spread):
        return 0 * actions[:, :1], torch.ones_like(actions[:, :1])


def test_a_filter_finds_any_parameters_that_walk():
    model = fitted(first_order(2000), Lags.none(encoding()), 1e8)
    model = replace(model, process=1e-8 + 0 * model.process, sensor=1e-4 + 0 * model.sensor)
    kalman, rng = KalmanFilter(model, [Load(Gain.drift), Gain()]), np.random.default_rng(0)
    true = torch.zeros(1, 1).double()
    belief = kalman.start(true, true)
    for action in torch.tensor(rng.uniform(-1, 1, (200, 1, 1))):
        true = model.move(true, action) + 0.07 + 0.2 * action
        belief = kalman.update(belief, action, true + 0.01 * rng.normal())
    np.testing.assert_allclose(belief.parameters[0], [0.07, 0.2], atol=0.003)
