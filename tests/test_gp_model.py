"""The dynamics GP, against direct linear algebra and against the truth."""

import numpy as np
import pytest
import torch
from scipy import linalg, stats

from torchkrl import Space
from torchkrl.gp.fitting import Evidence
from torchkrl.gp.training import fit_gp
from torchkrl.models.observer import recognise_pairs
from torchkrl.objectives.termination import fit_terminal_sets

ONES = torch.ones(2, dtype=torch.float64)


def wave(count, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (count, 2))
    y = np.sin(2 * x[:, :1]) + 0.5 * x[:, 1:] + noise * rng.normal(size=(count, 1))
    return torch.tensor(x), torch.tensor(y)


def covariance(prior, a, b):
    lengths, signal, trend = (
        part[0].numpy() for part in (prior.lengths, prior.signal, prior.trend)
    )
    local = signal * np.exp(-(((a[:, None] - b) / lengths) ** 2).sum(-1) / 2)
    return local + trend[0] + (a * trend[1:]) @ b.T


@pytest.mark.parametrize("count", [799, 801, 2000])
def test_predictions_and_evidence_agree_with_a_direct_cholesky(count):
    (x, y), (queries, _) = wave(count), wave(50, seed=1)
    gp = fit_gp(x, y, ONES)
    prior, scale = gp.prior, y.std(correction=0).item()
    a, b = ((part - x.mean(0)).numpy() for part in (x, queries))
    gram = covariance(prior, a, a) + prior.noise.item() * np.eye(count)
    factor, cross = linalg.cho_factor(gram), covariance(prior, b, a)
    targets = ((y - y.mean()) / scale).numpy()[:, 0]
    variance = np.diag(covariance(prior, b, b) - cross @ linalg.cho_solve(factor, cross.T))
    mean = cross @ linalg.cho_solve(factor, targets) * scale + y.mean().item()
    predicted = gp.predict(queries)
    np.testing.assert_allclose(predicted[0][:, 0], mean, atol=1e-7)
    np.testing.assert_allclose(predicted[1][:, 0], variance * scale**2, rtol=1e-4)

    logs = tuple(part.log() for part in (prior.lengths, prior.signal, prior.trend, prior.noise))
    density = stats.Covariance.from_cholesky(np.linalg.cholesky(gram))
    expected = stats.multivariate_normal(cov=density).logpdf(targets)
    assert Evidence(gp.inputs, gp.targets.T, 1).at(logs).item() == pytest.approx(expected)


@pytest.mark.parametrize("logged", [False, True])
def test_the_fit_finds_the_function_and_its_noise_in_any_units(logged):
    (x, y), (queries, truth) = wave(400), wave(200, seed=1, noise=0)
    gp = fit_gp(1e4 * x + 3e5, 1e-5 * y - 2, 1e4 * ONES, most_rows=80, logged=logged)
    error = ((gp.mean(1e4 * queries + 3e5) + 2) * 1e5 - truth).square().mean().sqrt()
    assert error < (0.015 if logged else 0.04)  # A log's other rows count too.
    assert gp.noise.sqrt().item() == pytest.approx(0.05e-5, rel=0.25)


@pytest.mark.parametrize("logged", [False, True])
def test_degenerate_data_gives_sensible_predictions(logged):
    x, y = wave(40, noise=0)
    for inputs, targets in [
        (x.repeat(3, 1), y.repeat(3, 1)),
        (x, 0 * y + 7),
        (x * torch.tensor([1.0, 0.0]), (2 * x[:, :1]).sin()),
        (0 * x + 1, 0 * y + 7),
    ]:
        mean, variance = fit_gp(inputs, targets, ONES, logged=logged).predict(inputs)
        torch.testing.assert_close(mean, targets, atol=0.03, rtol=0)
        assert ((variance >= 0) & (variance < 0.01)).all()


def test_a_cosine_and_its_sine_are_recognised_in_any_order():
    angle, other = wave(30)[0].T
    seen = torch.stack([angle.sin(), other, 1 + 0 * angle, angle.cos(), 0 * angle], 1)
    space = Space(list("abcde"), [-9] * 5, [9] * 5)
    assert recognise_pairs(space, seen) == [[0, 3]]


def test_endings_are_learned_with_their_rewards():
    states, _ = wave(600)
    right, hole = states[:, 0] > 1.5, states.norm(dim=1) < 0.6
    space = Space(["x", "y"], [-9, -9], [9, 9])
    fence, pits = fit_terminal_sets(states, right | hole, (100 * right - 5 * hole).double(), space)
    probes = torch.tensor([[1.6, 0], [0, 0], [-1.5, 1.5]], dtype=torch.float64)
    for ending, (where, reward) in ((fence, (0, 100)), (pits, (1, -5))):
        goes_on, earned = ending(probes, 0 * probes + 1e-6)
        assert (goes_on < 0.5).tolist() == [i == where for i in range(3)]
        assert earned[where].item() == pytest.approx(reward)


def test_rare_endings_survive_among_many_safe_states():
    states, _ = wave(20_000)
    holes = torch.tensor([[0.0, 0.0], [1.0, -1.0], [-1.0, 0.5]], dtype=torch.float64)
    ended = torch.cdist(states, holes).amin(1) < 0.03
    (pits,) = fit_terminal_sets(states, ended, -ended.double(), Space("xy", [-9, -9], [9, 9]))
    assert pits.ended.sum() == ended.sum() > 5


def test_noise_in_the_readings_is_told_from_noise_in_the_plant():
    rng = np.random.default_rng(0)
    push, kicks, errors = rng.normal(size=(3, 601))
    path = (0.05 * push + 0.02 * kicks).cumsum() + 0.2 * errors
    inputs, changes = torch.tensor(np.c_[path[:-1], push[1:]]), torch.tensor(np.diff(path)[:, None])
    gp = fit_gp(inputs, changes, ONES, most_rows=100, continues=torch.ones(600, dtype=torch.bool))
    assert gp.noise.sqrt().item() == pytest.approx(0.2 * 2**0.5, rel=0.15)
    assert gp.process_noise.sqrt().item() < 0.06
    gain = (gp.mean(inputs + torch.tensor([0, 1])) - gp.mean(inputs)).mean()
    assert gain.item() == pytest.approx(0.05, rel=0.15)


def test_the_smoothed_mean_agrees_with_monte_carlo():
    (x, y), (queries, _) = wave(80), wave(6, seed=1)
    gp = fit_gp(x, y + x[:, :1] ** 2, ONES, degree=2)
    normal = torch.randn(20_000, 6, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    draws = queries + normal[..., None] * torch.tensor([0.4, 0])
    sampled = gp.mean(draws.flatten(0, 1)).view(-1, 6).mean(0)
    exact = gp.smoothed(torch.tensor([0.16], dtype=x.dtype)).mean(queries)[:, 0]
    torch.testing.assert_close(exact, sampled, atol=0.03, rtol=0)
