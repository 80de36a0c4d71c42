"""A tracker's margins: the linear analysis against independent answers, and tuning on plants."""

from dataclasses import replace
from functools import cache

import control
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import solve_discrete_are
from scipy.signal import lfilter

import torchkrl
from benchmarks import unstable
from benchmarks.beds import loops, margins, pid, watching
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import Signals, draw_loop
from torchkrl import GPMPC, InputError, Track
from torchkrl.export.small import made_small
from torchkrl.models.memory.free_run import run_variance
from torchkrl.tuning.envelope import rests_across
from torchkrl.tuning.linear import Feedback, Response, _riccati
from torchkrl.tuning.margins import Closed, largest_singular_values
from torchkrl.tuning.plants import posterior_plants, timing_doubt
from torchkrl.tuning.trials import Trials

QUIET = {"progress": False, "figures": False}
BACK = np.exp(-1e-6 - 1j * np.r_[0, np.geomspace(1e-7, np.pi, 4000)])


def closed(plant_b, plant_a, answer, own):
    """From polynomials in 1 / z."""
    b, a, answer, own = (np.polyval(x[::-1], BACK) for x in (plant_b, plant_a, answer, own))
    feedback = Feedback(own[None, :, None, None], answer[None, :, None, None])
    response = Response((b / a)[None, :, None, None], (a / abs(a))[None], np.zeros(1, int))
    return Closed(feedback, response)


def is_stable_by_roots(b, a, answer, own):
    parts = np.convolve(a, own), np.convolve(b, answer)
    return abs(np.roots(np.polyadd(*(x[::-1] for x in parts))[::-1])).max() < 1


def random_loop(seed):
    """A PI on two poles, of which one may be unstable, behind a dead time."""
    rng = np.random.default_rng(seed)
    a, b = np.poly(rng.uniform([0.7, -0.3], [1.1, 0.8])), np.r_[[0] * rng.integers(1, 5), 0.1]
    return b, a, rng.uniform(0.2, 6) * np.array([1, -rng.uniform(0.85, 0.99)]), np.array([1, -1])


def test_stability_and_gain_margins_are_those_of_the_characteristic_roots():
    verdicts, lower = [], []
    for seed in range(40):
        b, *rest = random_loop(seed)
        loop = closed(b, *rest)
        verdicts.append(is_stable_by_roots(b, *rest))
        assert loop.stable[0, 0] == verdicts[-1]
        found = {key: x[0, 0] for key, x in loop.margins(BACK).items()}
        if not verdicts[-1]:
            assert list(found.values()) == [np.inf, 1, 1, 0]
            continue
        lower.append(found["lower_gain_margin"])
        for gain, way in [(found["gain_margin"], 1.01), (lower[-1], 0.99)][: 1 + bool(lower[-1])]:
            assert is_stable_by_roots(gain / way * b, *rest)
            assert not is_stable_by_roots(gain * way * b, *rest)
        whole = int(found["delay_margin_steps"])
        assert is_stable_by_roots(np.r_[[0] * whole, b], *rest)
        assert not is_stable_by_roots(np.r_[[0] * (whole + 2 + whole // 100), b], *rest)
    assert 5 <= sum(verdicts) <= 35
    assert any(lower)


def test_the_peak_is_python_controls():
    b, a, answer, own = np.array([0, 0, 0.1]), np.poly([0.9, 0.5]), [0.8, -0.72], [1, -1]
    loop = control.tf([0.1], a, True) * control.tf(answer, own, True)
    peak = abs(control.feedback(1, loop)(np.exp(1j * np.linspace(1e-3, np.pi, 9999)))).max()
    assert closed(b, a, answer, own).peaks()[0, 0] == pytest.approx(peak, rel=1e-4)


def test_a_peak_of_several_loops_is_the_largest_singular_value():
    rng = np.random.default_rng(0)
    own, answer, gains = rng.normal(size=(3, 4, 50, 3, 3, 2)) @ [1, 1j]
    loop = Closed(Feedback(own, answer), Response(gains, np.ones((4, 50)), np.zeros(4, int)))
    loop.stable[:] = True
    sizes = np.linalg.norm(
        np.linalg.solve(own[:, None] + answer[:, None] @ gains, own[:, None]), 2, (3, 4)
    )
    np.testing.assert_allclose(largest_singular_values(loop.sensitivity), sizes)
    np.testing.assert_allclose(loop.peaks(), sizes.max(2))


def test_an_unstable_pole_counts_unless_it_is_spare_and_cancelled():
    b, a, answer, own = np.array([0, 0.1]), np.array([1, -0.9]), [1, -0.9], [1, -1]
    hidden = closed(np.convolve(b, [1, 1.04]), np.convolve(a, [1, 1.05]), answer, own)
    runaway = closed(b, np.array([1, -1.2]), answer, own)
    assert not (hidden.stable.any() or runaway.stable.any())
    for loop, expected in ((hidden, True), (runaway, False)):
        spare = loop.response._replace(spare=np.ones(1, int))
        assert Closed(Feedback(loop.own[0], loop.answer[0]), spare).stable.all() == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_steady_covariance_is_scipys(seed):
    moves, root, seen = np.random.default_rng(seed).normal(size=(3, 4, 4))
    expected = solve_discrete_are(moves.T, seen[:2].T, root @ root.T, np.eye(2))
    found = _riccati(moves, seen[:2].T @ seen[:2], (root @ root.T)[None])[0]
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On a bed's loop and its bump log: the loop, the policy and the run."""

    @cache
    def train(family, seed, **settings):
        loop, path = draw_loop(family, seed), tmp_path_factory.mktemp("loop") / "log.csv"
        log = torchkrl.Log(**write_log(loop, "bump", path))
        run = torchkrl.train(GPMPC(), log, objective=Track(**settings), **QUIET)
        return loop, run.policy(), run

    return train


HARDER = [pytest.param(x, marks=pytest.mark.slow) for x in (("curved_valve", 40), ("coupled", 1))]


@pytest.mark.parametrize("draw", [("three_lags", 41), *HARDER])
def test_the_reports_ranges_hold_what_the_controller_does_on_the_plant(trained, draw):
    loop, policy, run = trained(*draw)
    found = margins.check(loop, policy, report := run.summary["predicted_control"])
    assert found.peak == pytest.approx(
        report["margins"]["gp_mpc"]["sensitivity_peak"]["value"], 0.1
    )
    assert 1.3 < found.peak < 2.05
    assert all(found[1:])
    assert report["margins"]["gp_mpc"]["chance_stable"] == 1
    assert run.summary["warnings"] == []


@pytest.mark.slow
def test_with_no_applied_action_it_finds_the_one_that_holds_a_coupled_plant(trained):
    """Each of its pairs has its own dead time."""
    loop, policy, _ = trained("coupled", 1)
    offsets, gains = np.array([15.0, -12.0]), loop.plant.b.sum(2) / loop.plant.a.sum(2)
    policy.reset()
    action = policy.step(readings := loop.units.reading(gains @ offsets), readings)
    np.testing.assert_allclose(loop.units.percent(action), 50 + offsets, atol=1)


def test_the_loop_turns_unstable_at_the_reported_gain_margin(trained):
    loop, policy, run = trained("three_lags", 41)
    gain = run.summary["predicted_control"]["margins"]["gp_mpc"]["gain_margin"]
    assert gain["value"] > 2
    policy = watching.variant(policy, None)
    assert margins.true_peak(margins.smooth(loop, 0.95 * gain["low"]), policy) < np.inf
    assert margins.true_peak(margins.smooth(loop, 1.05 * gain["high"]), policy) == np.inf
    assert not margins.stays_stable(loop, policy, 1.05 * gain["high"])


@pytest.mark.parametrize("name", ["pid", "pi"])
def test_a_rival_that_is_typed_in_has_its_reported_peak(trained, name):
    loop, _, run = trained("three_lags", 41)
    report, units = run.summary["predicted_control"], loop.units
    (given,) = report[name]
    kp = given["gain"] * units.scale[0] * 100 / units.span[0]
    terms = 1, 1 / given["integral_steps"], given.get("derivative_steps", 0)
    gains = np.array([[*(kp * term for term in terms), given.get("filter_steps", 0)]])
    backs = np.exp(-1j * pid.FREQUENCIES)
    peak = pid.sensitivity_peak(*pid.frequency_response(loop.plant), gains, backs)
    reported = report["margins"][name]["sensitivity_peak"]
    assert 1.5 < reported["low"] < peak < reported["high"] < 2.2
    assert report["pid_error_ratio"] > report["error_ratio"]


@pytest.mark.slow
def test_a_lower_bound_and_a_heavier_move_keep_their_margins(trained):
    def peak_and_move(**settings):
        loop, policy, _ = trained("three_lags", 41, **settings)
        run = loops.follow(loop, policy, signals := loop.trial("judging"))
        return margins.true_peak(loop, policy), pid.error_and_move(*run, signals)[1]

    usual, low, heavy = (
        peak_and_move(),
        peak_and_move(max_sensitivity=1.3),
        peak_and_move(move_weight=25),
    )
    assert low[0] < 1.33 < usual[0]
    assert heavy[0] < 2.05
    assert heavy[1] < 0.6 * usual[1]


@pytest.mark.slow
def test_large_steps_start_no_limit_cycle_on_a_stronger_plant(trained):
    """With its margin for small moves alone, this integrator swings from bound to bound."""
    assert margins.stays_stable(*trained("integrator", 1)[:2], 1.8)


def test_the_first_steps_are_as_calm_as_the_later_ones(trained):
    loop, policy, _ = trained("three_lags", 41)
    noise = loop.noise * np.random.default_rng(0).normal(size=(30, 100, 1))
    moves = [
        np.diff(loops.follow(loop, policy, Signals(0 * x, 0 * x, x))[1], axis=0) for x in noise
    ]
    first, *early = np.std(moves, 0)[:15, 0] / np.std(moves, 0)[50:].mean()
    assert first < 2.5  # It starts from one reading, and not from a mean of several.
    assert max(early) < 1.5


def test_the_report_has_draws_and_trials_of_its_own(trained):
    learner = trained("three_lags", 41)[2].learner
    tracker, seen = learner.agents[0].planner, learner.data.replica(0).visited
    own, tuning = (posterior_plants(tracker.model, 5, x) for x in ("report", "tuning"))
    assert not torch.isin(own.normals[1:], tuning.normals).any()
    assert not torch.isin(Trials.of(tracker, seen).goal, Trials.across(tracker, seen, 6).goal).any()


def test_the_doubt_about_timing_is_the_scatter_of_its_best_estimate(trained):
    """In white noise that estimate is a regression on the response's rate of change."""
    loop, _, run = trained("three_lags", 41)
    tracker, data = run.learner.agents[0].planner, run.learner.data.replica(0)
    rest, rng = rests_across(tracker, data.visited)[0], np.random.default_rng(0)
    for period in (20, 150):
        percent = 10 * np.sin(2 * np.pi * np.arange(3000) / period)
        rates = np.diff(lfilter(loop.plant.b[0, 0], loop.plant.a[0, 0], percent))
        noise = float(tracker.sensor.sqrt()) / abs(loop.units.scale[0])
        scatter = np.std(rng.normal(0, noise, (500, len(rates))) @ rates / (rates @ rates))
        actions = torch.tensor(loop.units.action(50 + percent[:, None]))
        assert float(timing_doubt(rest, actions)) == pytest.approx(scatter, rel=0.25)


@pytest.mark.slow
def test_what_the_noises_add_to_each_reading_is_what_a_simulation_shows(trained):
    model = trained("coupled", 1)[2].learner.agents[0].planner.model
    squares = model.typical_change.square()
    model = replace(model, process=squares / 50, drift=squares / 100, persistence=0 * squares + 0.9)
    seen, generator = torch.zeros(2).double(), torch.Generator().manual_seed(0)
    states, load = model.at_rest(seen.expand(4000, -1)), 0
    actions = model.typical_actions.expand(4000, -1)
    for _ in range(6):
        white, walk = torch.randn(2, 4000, 2, generator=generator).double()
        change = model.change(states, actions) + load + white * model.process.sqrt()
        states, load = model.after(states, actions, change), 0.9 * load + walk * model.drift.sqrt()
    np.testing.assert_allclose(run_variance(model, seen, 6), states[:, :2].var(0), rtol=0.1)


def logged(tmp_path, readings, actions, **columns):
    pd.DataFrame({"y": readings, "u": actions, **columns}).to_csv(tmp_path / "log.csv", index=False)
    ends = {"action_low": [-10], "action_high": [10], "disturbances": [*columns] or None}
    return torchkrl.Log(path=tmp_path / "log.csv", state="y", action="u", continuous=True, **ends)


def runaway(control, steps, pole=1.15, dead_time=3, load=0.0):
    """The readings and the actions."""
    rng, y, seen, taken = np.random.default_rng(steps), 0.0, [], [0.0] * dead_time
    for time in range(steps):
        seen.append(y + rng.normal(0, 0.002))
        taken.append(float(np.clip(control(seen[-1], time), -10, 10)))
        y = pole * y + 0.1 * (taken[-1 - dead_time] + load * (time > steps / 2))
    return np.array(seen), np.array(taken[dead_time:])


@pytest.mark.slow
def test_an_unstable_plant_gets_the_least_peak_that_it_can_have_and_follows(tmp_path):
    dither = np.random.default_rng(0).uniform(-0.5, 0.5, 200).repeat(3)
    log = logged(tmp_path, *runaway(lambda y, time: dither[time] - 2.2 * y, 600))
    run = torchkrl.train(GPMPC(), log, objective=Track(), **QUIET)
    report, policy = run.summary["predicted_control"], run.policy()
    own, least = report["margins"]["gp_mpc"], 1.15**4  # Of any controller, in theory.
    assert 2 < own["sensitivity_peak"]["value"] <= report["allowed_sensitivity"] < 1.2 * 1.5 * least
    assert 0 < own["lower_gain_margin"]["value"] < 1 < own["gain_margin"]["value"]
    assert any("No tuning gives this plant" in said for said in run.summary["warnings"])
    readings = runaway(
        lambda y, time: policy.step([y], [0.8], applied=None if time else [0])[0], 500, load=0.3
    )[0]
    assert abs(readings[[230, -1]] - 0.8).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", unstable.PLANTS)
def test_an_unstable_plant_that_bends_is_learned_under_its_pid_and_followed_better(name):
    ratio, summary = unstable.compare(unstable.PLANTS[name], 7400)
    assert ratio < 0.7
    assert summary["predicted_control"]["margins"]["gp_mpc"]["lower_gain_margin"]["value"] > 0


def test_a_limits_margin_is_what_the_tuned_loop_leaves_of_the_logs_disturbances(tmp_path):
    rng = np.random.default_rng(0)
    actions, pushes = rng.uniform(-8, 8, 40).repeat(10), rng.normal(0, 0.1, 4400)
    readings = lfilter([0, 1], [1, -0.9], 0.2 * actions + pushes[:400]) + rng.normal(0, 0.02, 400)
    objective = Track(max_sensitivity=1.1)
    run = torchkrl.train(GPMPC(), logged(tmp_path, readings, actions), objective=objective, **QUIET)
    policy, true = run.policy(), [0.0]
    for push in pushes[400:]:
        action = policy.step([true[-1] + rng.normal(0, 0.02)], [0.0])[0]
        true.append(0.9 * true[-1] + 0.2 * action + push)
    assert np.std(true) > 0.14  # Feedback at its quickest would leave 0.1.
    margin = float(run.learner.agents[0].planner.resting_margin)
    assert margin == pytest.approx(3 * np.std(true), rel=0.15)


@pytest.mark.slow
def test_a_chip_gets_a_larger_plan_where_the_smallest_would_lose(trained):
    small, large = (
        made_small(trained(*draw)[2].learner, 0, 24)
        for draw in (("three_lags", 41), ("resonant", 3))
    )
    assert small.controller.agents[0].planner.blocks < large.controller.agents[0].planner.blocks
    for each in (small, large):
        assert each.cost["model_error_after"] < 1.031 * each.cost["model_error_before"]


@pytest.mark.slow
def test_doubt_about_the_model_gives_a_calm_controller_and_the_run_says_why(trained, monkeypatch):
    sure = trained("three_lags", 41)[2].summary
    monkeypatch.setattr("torchkrl.tuning.plants.WIDENING", 60.0)
    unsure = trained("three_lags", 41, move_weight=1)[2].summary
    gains = [x["predicted_control"]["margins"]["gp_mpc"]["gain_margin"] for x in (sure, unsure)]
    assert gains[1]["value"] > 1.3 * gains[0]["value"]
    assert any("so the controller is calm" in said for said in unsure["warnings"])


@pytest.mark.slow
def test_a_poor_log_lowers_the_chance_of_stability(tmp_path):
    """Its disturbance never moves, and the doubt about that must not spread to the rest."""
    rng = np.random.default_rng(3)
    actions = 0.3 * rng.uniform(-1, 1, 15).repeat(10)
    noise, load = rng.normal(0, 0.1, 150), rng.normal(0, 0.1, 150).cumsum()
    log = logged(
        tmp_path, lfilter([0, 0, 0.2], [1, -0.9], actions + load) + noise, actions, room=3.0
    )
    summary = torchkrl.train(GPMPC(), log, objective=Track(), **QUIET).summary
    assert 0.5 < summary["predicted_control"]["margins"]["gp_mpc"]["chance_stable"] < 0.98
    assert any("The loop is unstable in" in said for said in summary["warnings"])


@pytest.mark.parametrize("peak", [1, 0.5, np.inf, np.nan, "two"])
def test_a_peak_that_no_loop_can_have_is_refused(peak):
    with pytest.raises(InputError, match="max_sensitivity"):
        Track(max_sensitivity=peak)
