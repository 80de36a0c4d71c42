"""Models with memory: the fit, the filter, the choice of structure, and planning in them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fits import bent_prior, linear_fit
from scipy.linalg import solve_discrete_are
from scipy.optimize import least_squares
from scipy.signal import lfilter

import torchkrl
from benchmarks.processes import Spring, Tank, Valve
from torchkrl import Actions, InputError, Space
from torchkrl.dynamics import derivatives
from torchkrl.envs import Task
from torchkrl.envs.rewards import QuadraticReward
from torchkrl.models.encoding import Encoding
from torchkrl.models.kalman import KalmanFilter, Load
from torchkrl.models.memory.curve import Curve
from torchkrl.models.memory.history import History
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.noise import Noise
from torchkrl.models.memory.posterior import as_model
from torchkrl.models.memory.series import Series, with_saturation
from torchkrl.models.memory.smoothing import Errors, Estimate, estimated, steps_used
from torchkrl.models.memory.structure import structures
from torchkrl.objectives.objective import Objective
from torchkrl.planners.base import MDP
from torchkrl.planners.trajectory import torch_backend
from torchkrl.planners.trajectory.design import design
from torchkrl.planners.trajectory.numba_backend import Compiled
from torchkrl.planners.trajectory.problem import Plan

QUIET = {"progress": False, "figures": False}


def encoding(readings=1, actions=1, angles=()):
    far = [np.inf] * readings
    space = Space([f"y{i}" for i in range(readings)], [-x for x in far], far, angles)
    return Encoding(
        space, Actions([f"u{i}" for i in range(actions)], [-2] * actions, [2] * actions)
    )


def second_order(rows=500, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, rows // 10).repeat(10)
    true = lfilter([0, 0.02, 0.015], [1, -1.7, 0.735], u)
    y = true + noise * rng.normal(size=rows)
    return Series.unbroken(torch.tensor(y)[:, None], torch.tensor(u)[:, None]), true


def tangled_model(seed=0):
    """Two readings, one an angle, with every kind of memory and a law that bends."""
    rng = np.random.default_rng(seed)
    inputs = torch.tensor(rng.uniform(-2, 2, (150, 3)))
    acting = np.stack([np.roll(inputs[:, i], dead) for i, dead in enumerate([1, 0, 2])], 1)
    true = lfilter([0, 0.3], [1, -0.8], np.sin(acting) @ rng.normal(size=(3, 2)), 0)
    readings = torch.tensor(true + 0.02 * rng.normal(size=true.shape))
    lags = Lags(encoding(2, 2, [0]), ["room"], 2, 2, [1, 0, 2], [0.5, 0.7, 0.6])
    fit = linear_fit(lags, Series.unbroken(readings, inputs, [0]), 10.0)
    model = as_model(fit.at(fit.estimate, bent_prior(fit, 25, 1.0)))
    return model, *(part[20:-1] for part in lags.along(fit.series))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_banded_covariance_is_that_of_the_errors_written_out(order):
    rng, rows, size = np.random.default_rng(order), 12, 2
    series = Series.unbroken(*(torch.tensor(rng.normal(size=(rows, n))) for n in (size, 1)))
    lags = Lags(encoding(size), [], order, 1, [0])
    slopes, used = (
        torch.tensor(rng.normal(size=(rows, size, lags.measured))),
        steps_used(lags, series),
    )
    used[7] = False
    noise = Noise(*torch.tensor([[0.3, 0.1], [0.5, 2.0], [0.2, 0.7], [0.9, 0.5]]).double())

    def errors(readings):
        states = lags.along(series._replace(readings=readings))[0][:, : lags.measured]
        steps = readings.roll(-1, 0) - readings - (slopes @ states[..., None])[..., 0]
        return (steps * used[:, None]).flatten()

    by_readings = torch.autograd.functional.jacobian(errors, series.readings).flatten(1)
    expected = by_readings * noise.sensor.repeat(rows) @ by_readings.T
    expected += noise.process.where(used[:, None], 1.0).flatten().diag()
    time = torch.arange(rows)
    together = used & used[:, None] & ((time > 7) == (time[:, None] > 7))
    for k, (drift, kept) in enumerate(zip(*noise[2:], strict=True)):
        load = drift / (1 - kept**2) * kept ** (time - time[:, None]).abs()
        expected[k::size, k::size] += load * together
    errors = Errors(lags, series, Estimate(series.readings, slopes, noise), used)
    white = errors.whitened(torch.eye(rows * size).double().view(-1, rows, size)).flatten(1)
    np.testing.assert_allclose(white @ white.T, torch.linalg.inv(expected), atol=1e-9)


def test_with_little_process_noise_the_fit_is_that_of_a_whole_free_run():
    series, true = second_order()
    y, u = series.readings[:, 0].numpy(), series.inputs[:, 0].numpy()

    def run(p):
        return lfilter([0, *p[:2]], [1, *p[2:4]], u, zi=p[4:6])[0] + p[6]

    best = least_squares(lambda p: run(p) - y, [0.02, 0.015, -1.7, 0.735, 0, 0, 0]).x
    one_step, whole = (linear_fit(Lags(encoding(), [], 1, 2, [0]), series, x) for x in (1e4, 1e-10))
    assert float(whole.estimate.slopes[9, 0, 1]) == pytest.approx(best[3], abs=2e-3)
    assert abs(float(one_step.estimate.slopes[9, 0, 1]) - 0.735) > 0.3  # Noise biases that one.
    model = as_model(whole)
    assert float(model.sensor.sqrt()) == pytest.approx(0.05, rel=0.1)
    assert (estimated(model, series).readings[:, 0] - torch.tensor(true)).std() < 0.01


def test_the_filter_settles_to_the_riccati_solution():
    model = as_model(linear_fit(Lags(encoding(), [], 1, 2, [0]), second_order()[0]))
    model = replace(model, process=model.sensor / 50)
    kalman, zero = KalmanFilter(model, [Load(model.sensor / 1000)]), torch.zeros(1, 1).double()
    belief = kalman.start(model.lags.at_rest(zero, zero), zero)
    for _ in range(150):
        belief = kalman.predict(kalman.correct(belief, zero), zero)
    a, entering = np.eye(3), np.array([1.0, 1, 0])
    a[:2, :2], a[:2, 2] = model.linearise(belief.states, zero)[0, :2, :2], 1
    noise = np.outer(entering, entering) * float(model.process) + np.diag(
        [0, 0, float(kalman.walks[0].drift)]
    )
    expected = solve_discrete_are(a.T, np.eye(3, 1), noise, model.sensor[None].numpy())
    np.testing.assert_allclose(belief.covariance[0], expected, rtol=1e-5)


def test_the_closed_form_slopes_are_autograds():
    model, states, actions = tangled_model()
    lags, (kept, entering) = model.lags, model.lags.shift("cpu")
    expected = derivatives(lambda x: model.move(x, actions), states)[1]
    ours = kept + entering @ model.change_and_slopes(states, actions)[1]
    np.testing.assert_allclose(ours, expected[:, : lags.uncertain, : lags.uncertain], atol=1e-8)


def test_a_state_moves_as_the_series_does():
    model, states, actions = tangled_model()
    change = (states[1:] - states[:-1])[:, :2]
    moved, known = model.lags.shifted(states[:-1], actions[:-1], change), model.lags.uncertain
    moved[:, known] = states[1:, known]  # The next disturbance is not known.
    np.testing.assert_allclose(moved, states[1:], atol=1e-10)


@pytest.mark.parametrize("repeat", [1, 3])
def test_both_planners_take_the_same_steps_in_a_model_with_memory(repeat):
    model, states, actions = tangled_model()
    space, flags = model.lags.space, torch.zeros(len(states), dtype=torch.bool)
    data = torchkrl.Transitions(
        states, actions, 0.0 * flags, states.roll(-1, 0), flags, flags, ~flags
    )
    reward = QuadraticReward([0.3] * space.size, [1, 1] + [np.inf] * (space.size - 2), [0])
    problem = design(
        MDP(model, Objective(space, reward), 0.95), data, repeat=repeat, horizon=7
    ).problem
    shapes = (space.size,), (2,), (2, space.size)
    zeros = Plan(*(torch.zeros(2, 7, *shape).double() for shape in shapes))
    ours, theirs = (
        Compiled(problem)(states[:2], zeros, 3),
        torch_backend.optimise(problem, states[:2], zeros, 3),
    )
    np.testing.assert_allclose(ours[0].actions, theirs[0].actions, atol=1e-5)
    assert (ours[1] < Compiled(problem)(states[:2], zeros, 0)[1]).all()


def test_a_curve_has_an_inverse_and_keeps_the_ends():
    low, high = torch.tensor([[0, -1.0], [100, 1]]).double()
    curve = Curve.of(
        low, high, torch.randn(2, 11, generator=torch.Generator().manual_seed(0)).double()
    )
    points = low.lerp(high, torch.linspace(-0.1, 1.1, 25).double()[:, None])
    np.testing.assert_allclose(curve.inverse(curve(points)), points, atol=1e-9)
    np.testing.assert_allclose(curve(torch.stack([low, high])), torch.stack([low, high]))
    np.testing.assert_allclose(
        curve(points)[2:-3, 0], np.interp(points[2:-3, 0], curve.knots[0], curve.values[0])
    )


def test_only_an_extreme_that_is_run_into_is_a_saturation():
    series, true = second_order(noise=0.0)
    resting, unbounded = np.r_[np.zeros(60), abs(true[60:]) + 0.01], [-np.inf, np.inf]
    for column, ends in (
        (true.clip(max=0.3), [-np.inf, 0.3]),
        (true, unbounded),
        (resting, unbounded),
    ):
        space = with_saturation(
            encoding().space, series._replace(readings=torch.tensor(column)[:, None])
        )
        assert [*space.low, *space.high] == ends


@pytest.mark.parametrize("plant", [Tank(15), Spring(4)], ids=str)
def test_the_dead_time_is_found(plant, tmp_path):
    log = plant.log(tmp_path, 50)
    history = History(log.task(), log.task().observations, log.recorded[0])
    found = structures(history.none, history.series, []).best.model
    assert abs(found.dead_times[0] - plant.dead_time) <= 1


def test_a_valve_is_found_as_a_curve_a_dead_time_and_a_lag(tmp_path):
    summary = torchkrl.identify(Valve(5).log(tmp_path, 51), **QUIET).summary
    assert summary["memory"]["dead_time"] == {"u": 5}
    true = 100 * (5 ** np.linspace(0, 1, 12) - 1) / 4
    np.testing.assert_allclose(summary["memory"]["actuator_curve"]["u"], true, atol=4)
    assert summary["free_run_rmse"]["y"] < 1.5 * Valve.noise < summary["free_run_linear_rmse"]["y"]
    assert summary["warnings"] == []


def test_no_memory_is_chosen_where_the_noisy_reading_is_the_state(tmp_path):
    run = torchkrl.identify(Tank().log(tmp_path, 52), **QUIET)
    assert not run.model().dynamics.lags.remembers
    assert run.summary["free_run_rmse"]["y"] < 2 * Tank.noise


def test_a_released_learner_is_sent_to_gp_mpc_and_takes_no_memory(hurry, tmp_path):
    hurry(longest_free_run=40)
    log = replace(Spring().log(tmp_path, 53, 200), goal=[0.2], tolerance=[0.1])
    said = torchkrl.train(torchkrl.GPPolicyIteration(), log, **QUIET).summary["warnings"]
    assert any("linear model with memory" in text and "gp_mpc" in text for text in said)
    for memory in (2, "auto"):
        with pytest.raises(InputError, match="gp_mpc"):
            torchkrl.GPOnline(memory=memory)


def test_stretches_and_feedthrough_never_join_two_episodes():
    states = torch.tensor([0, 1, 2, 10, 11.0]).double()[:, None]
    flags = torch.tensor([0, 0, 1, 0, 0]).bool()
    data = torchkrl.Transitions(
        states, 100 + states, 0 * states[:, 0], states + 1, flags & False, flags, flags | True
    )
    plain, direct = (Series.of(encoding(), data, through) for through in ([], [0]))
    assert plain.readings[:, 0].tolist() == [0, 1, 2, 3, 10, 11, 12]
    assert (plain.age.tolist(), plain.left.tolist()) == (
        [0, 1, 2, 3, 0, 1, 2],
        [3, 2, 1, 0, 2, 1, 0],
    )
    assert direct.inputs[direct.left > 0, 0].tolist() == [101, 102, 111]
    assert (
        History(Task(encoding().space, encoding().actions), encoding().space, data).can_test()
        is False
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hidden", "delayed"])
def test_gp_mpc_swings_up_a_pendulum_whose_readings_lack_the_state(name):
    from benchmarks import mpc

    run = mpc.train(*mpc.TASKS[name][:2], seed=60)[0]
    assert run.model().dynamics.lags.remembers
    assert run.evaluate(10)["eval_return"] > -250
