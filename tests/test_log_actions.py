"""What a log shows of its actions, and the run that follows from it."""

import numpy as np
import pandas as pd
import pytest
from cases import SMALL_GP
from exported import run_c
from test_log_rows import said  # noqa: F401

import torchkrl
from torchkrl import GPPolicyIteration, InputError, Log


@pytest.fixture
def logged(tmp_path):
    """A log of a damped oscillator under `law(x, v, rng)`, which gives one action or two."""

    def call(law, rows=200, seed=0, jitter=0.0, **settings):
        rng, (x, v), table = np.random.default_rng(seed), (1.0, 0.0), []
        for row in range(rows):
            action = np.atleast_1d(law(x, v, rng))
            table.append([row + jitter * rng.uniform(-1, 1), x, v, *action])
            x, v = x + 0.3 * v, 0.7 * v - 0.2 * x + 0.3 * action[0] + 0.2 * rng.normal()
        names = ["u", "w"][: len(action)]
        frame = pd.DataFrame(table, columns=["t", "x", "v", *names]).round(4)
        frame.to_csv(tmp_path / "log.csv", index=False)
        given = {"state": ["x", "v"], "action": names, "goal": [0.5, 0], "tolerance": [0.5, 9]}
        return Log(path=tmp_path / "log.csv", time="t", **given | settings)

    return call


def relay(x, v, rng):
    return rng.integers(2)


def test_an_action_that_never_changes_is_refused_however_it_is_resampled(logged):
    with pytest.raises(InputError, match="'u' never changes in the log"):
        logged(lambda *_: 50.3, jitter=0.2).task()
    pulses = iter([0, 1] * 100)
    with pytest.raises(InputError, match="'u' never changes from step to step"):
        logged(lambda *_: next(pulses), dt=2).task()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("law", "warned"),
    [
        (lambda x, v, rng: -x - v, True),
        (lambda x, v, rng: np.clip(-3 * x - v, -0.5, 0.5), True),
        (lambda x, v, rng: -np.tanh(2 * x), True),
        (lambda x, v, rng: x < 0.5, True),
        (lambda x, v, rng: [rng.random()] * 2, True),
        (lambda x, v, rng: -x - v + 0.1 * rng.normal(), False),
        (lambda x, v, rng: rng.random() < 0.05, False),
        (lambda x, v, rng: rng.random(2), False),
        (relay, False),
    ],
)
def test_an_action_that_follows_from_the_state_gets_a_warning(logged, law, warned, seed):
    text = "".join(logged(law, seed=seed).warnings)
    assert ("'u' is close to a function of the state" in text) == warned


@pytest.mark.parametrize(
    ("law", "settings", "choices"),
    [
        (relay, {}, [[0], [1]]),
        (relay, {"dt": 4, "jitter": 0.2}, [[0], [1]]),
        (relay, {"action_low": 0, "action_high": 1}, [[0], [1]]),
        (relay, {"action_high": 2}, None),
        (relay, {"continuous": True}, None),
        (relay, {"continuous": "u"}, None),
        (lambda x, v, rng: rng.integers(-1, 3), {"action_high": 1}, [[0], [-1], [1]]),
        (lambda x, v, rng: np.eye(3)[rng.integers(3), :2], {}, [[0, 0], [0, 1], [1, 0]]),
        (lambda x, v, rng: rng.random(), {}, None),
    ],
)
def test_a_switched_action_keeps_to_its_logged_levels(logged, law, settings, choices):
    assert logged(law, **settings).task().actions.choices == choices


def test_a_valve_beside_a_switch_keeps_its_range(logged):
    log = logged(lambda x, v, rng: [rng.integers(2), rng.random()], action_low=[0, 0])
    switch, valve = np.array(log.task().actions.choices).T
    assert set(switch) == {0, 1}
    assert valve.min() == 0 and valve.max() > 0.95 and np.diff(np.unique(valve)).max() < 0.03


@pytest.mark.slow
def test_a_relay_run_is_still_usable_after_its_log_has_moved(logged, cli, hurry, tmp_path):
    hurry()
    learner = GPPolicyIteration(**SMALL_GP, gamma=0.9)
    log = logged(relay, rows=80, state="v", goal=0, tolerance=0.5)
    run = torchkrl.train(learner, log, out="run", progress=False, figures=False, device="cpu")
    (tmp_path / "log.csv").rename(tmp_path / "moved.csv")
    points = np.linspace(-0.6, 0.6, 9)[:, None]
    actions = torchkrl.load("run").predict(points)[0]
    assert set(actions.ravel()) == {0, 1}
    np.testing.assert_array_equal(actions, run.policy().predict(points)[0])
    assert cli("export", "run", "--format", "c", "--out", "full.c")[0] == 0
    np.testing.assert_array_equal(run_c(tmp_path / "full.c", points, 1), actions)
    torchkrl.export_policy("run", "c", "small.c", max_features=10)
    assert set(run_c(tmp_path / "small.c", points, 1).ravel()) <= {0, 1}
    assert cli("plot", "run")[0] == 0
    assert (tmp_path / "run/figures/model_report.png").exists()
    assert torchkrl.evaluate("run", 2, "rigs:Slider-v0")["eval_return"][0] < 0
