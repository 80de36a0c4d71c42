"""No harmful action: limits beyond the data, spare actions, and any input, in Python and in C."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from chips import Host, missing, newest_clang
from stored_runs import STORED
from stored_trackers import NOISE, PLANTS, Plant

import torchkrl
from torchkrl import GPMPC, Track

QUIET = {"progress": False, "figures": False}
TRACKERS = STORED / "format2/trackers"
PAST_LIMIT = 6


def both(folder):
    """The run's policy in Python, and as firmware."""
    torchkrl.export_policy(folder, "mcu", folder / "controller")
    firmware = Host(folder)
    assert firmware.selftest() == 0
    return torchkrl.load(folder), firmware


def trained(plant, folder, **objective):
    log = plant.log(folder / "log.csv")
    return torchkrl.train(GPMPC(), log, objective=Track(**objective), out=folder, **QUIET)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name) / "run"
            made[name] = folder, both(shutil.copytree(TRACKERS / name, folder))
        return made[name]

    return get


def follow(policy, plant, setpoints, first, load_from=np.inf):
    """The plant's rows, and the statuses."""
    statuses = []

    def control(seen, outside, time):
        action = policy.step([seen, *outside], [setpoints[time]], applied=None if time else first)
        statuses.append(policy.status)
        return action

    policy.reset()
    return plant.run(control, len(setpoints), 3, load_from), np.array(statuses)


@dataclass
class TimidlyLogged(Plant):
    """Its log keeps to a fifth of the power."""

    def steps(self, seed):
        levels = np.random.default_rng(seed).uniform(0, 22, (400, 1))
        return self.run(lambda seen, outside, time: levels[time // 16], 400, seed + 1)


@pytest.fixture(scope="module")
def timid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timid")
    trained(TimidlyLogged(lambda u, d: 20 + 0.6 * u[0], ()), folder, limits={"air": [None, 55]})
    assert pd.read_csv(folder / "log.csv").air.max() < 33
    return folder, both(folder)


def warming(after, by):
    """The same oven, whose surroundings warm by so much from that step on."""
    clock = iter(range(10_000))
    return Plant(lambda u, d: 20 + 0.6 * u[0] + by * (next(clock) >= after), ())


@pytest.mark.parametrize("setpoint", [50, 80])
def test_feedback_and_limits_act_on_a_reading_beyond_the_data(timid, setpoint):
    for policy in timid[1]:
        rows, statuses = follow(policy, warming(100, 20), [setpoint] * 220, [0])
        np.testing.assert_allclose(rows[[99, -1], 0], min(setpoint, 55), atol=5 * NOISE)
        assert rows[:100, 0].max() < 55 + 5 * NOISE
        assert ((statuses == PAST_LIMIT) == (rows[:, 1] > 55)).all()


@pytest.mark.slow
def test_the_linear_law_acts_on_a_reading_beyond_the_data(timid):
    torchkrl.export_policy(timid[0], "torch", timid[0] / "p.pt2")
    program = torch.export.load(timid[0] / "p.pt2")
    module, state = program.module(), 0 * program.example_inputs[0][-1][:1]

    def control(seen, outside, time):
        nonlocal state
        action, state = module(*torch.tensor([[[seen]], [[50.0]]]).double(), state)
        return action.numpy()

    true = warming(100, 20).run(control, 220, 3)[:, 0]
    np.testing.assert_allclose(true[[99, -1]], 50, atol=5 * NOISE)


@pytest.mark.parametrize("reading", [56, 66, 300, 1e6, 1e30])
def test_a_reading_that_stays_past_a_limit_turns_the_power_off(timid, reading):
    for policy in timid[1]:
        policy.reset()
        policy.step([30], [50], applied=[17])
        steps = [(policy.step([reading])[0], policy.status) for _ in range(40)]
        actions, statuses = zip(*steps, strict=True)
        assert statuses[:4] == (*[torchkrl.PolicyStatus.BRIDGED] * 3, PAST_LIMIT)
        assert statuses[-1] == torchkrl.PolicyStatus.NO_RESPONSE
        assert max(actions[3 + 10 :]) < 0.01


@pytest.mark.parametrize("steps", [1, 4])
def test_after_wild_readings_it_is_soon_back_at_its_setpoint(stored, steps):
    plant = PLANTS["rig"]
    for policy in stored("rig")[1]:
        policy.reset()

        def control(seen, outside, time, policy=policy):
            return policy.step([9999 if 80 <= time < 80 + steps else seen], [45])

        true = plant.run(control, 150, 3)[:, 0]
        assert true[80:].max() < 46.5
        assert abs(true[125:] - 45).max() < 5 * NOISE


def test_a_limit_holds_under_the_disturbances_of_the_log_and_the_run_says_at_what_cost(
    hurry, tmp_path
):
    tuning = {"tuning_levels": 14, "tuning_rounds": 2}
    hurry(
        longest_dead_time=4, warm_up_rows=10, longest_free_run=40, smoothing_iterations=5, **tuning
    )
    rng = np.random.default_rng(0)
    plant = Plant(lambda u, d: 20 + 0.6 * u[0] + 5 * rng.normal(), ())
    run = trained(plant, tmp_path, limits={"air": [None, 55]})
    margin = run.summary["predicted_control"]["wide_margins"]["air"]
    assert any(
        f"keeps 'air' up to {margin:.3g} inside its limit" in x for x in run.summary["warnings"]
    )
    for policy in both(tmp_path):
        rows, statuses = follow(policy, plant, [55] * 5000, [0])  # One excursion lasts many steps.
        assert (rows[:, 0] > 55 + NOISE).mean() < 0.01
        assert 5 * NOISE < 55 - rows[100:, 0].mean() < 1.5 * margin
        assert (statuses == torchkrl.PolicyStatus.UNREACHABLE).mean() > 0.95


def test_a_disturbance_beyond_its_logged_range_leaves_no_offset(stored):
    plant = Plant(lambda u, d: 20 + 0.5 * u[0] - 22, ())
    for policy in stored("disturbance")[1]:
        policy.reset()
        true = plant.run(lambda seen, _, t, p=policy: p.step([seen, -22], [35]), 150, 3, 70)[:, 0]
        assert abs(true[-20:] - 35).max() < 5 * NOISE


@pytest.mark.parametrize("first", [None, [0, 0], [65, 97]])
def test_a_heater_and_a_cooler_do_not_fight(stored, first):
    for policy in stored("heat_and_cool")[1]:
        setpoints = np.repeat([32, 12, 20], 80)
        rows = follow(policy, PLANTS["heat_and_cool"], setpoints, first)[0].reshape(3, 80, -1)[
            :, 50:
        ]
        np.testing.assert_allclose(rows[..., 0].mean(1), [32, 12, 20], atol=2 * NOISE)
        np.testing.assert_allclose(rows[..., 2:].mean(1), [[40, 0], [0, 40], [0, 0]], atol=2)
        assert rows[..., 2:].min(2).max() < 0.5


def test_spare_actions_stay_where_they_were_put(hurry, tmp_path):
    hurry()
    plant = Plant(lambda u, d: 20 + 0.4 * u[0] + 0.15 * u[1], (), ("main", "trim", "lamp"))
    run = trained(plant, tmp_path)
    assert ["no effect of 'lamp'" in said for said in run.summary["warnings"]] == [True]
    setpoints = np.repeat([*[45, 25, 90, 30] * 2, 37.5, 37.5, 37.5], 50)
    for policy in both(tmp_path):
        rows = follow(policy, plant, setpoints, [25, 50, 10])[0]
        assert (rows[:, 4] == 10).all()
        np.testing.assert_allclose(rows[-20:, [0, 2, 3]].mean(0), [37.5, 25, 50], rtol=0.05)
        policy.step([37.5], applied=[34, 25, 70])
        later = [policy.step([37.5]) for _ in range(3)]
        np.testing.assert_allclose(later[-1][1:], [25, 70], atol=5)


def test_a_relay_passes_its_self_test_and_keeps_to_its_levels(hurry, tmp_path):
    hurry()
    relay = 100 * np.random.default_rng(0).integers(0, 2, 25).repeat(8)
    rows = PLANTS["rig"].run(lambda seen, outside, time: relay[time], len(relay), 0)
    pd.DataFrame(rows[:, 1:], columns=["air", "relay"]).to_csv(tmp_path / "log.csv", index=False)
    log = torchkrl.Log(path=tmp_path / "log.csv", state="air", action="relay")
    task = torchkrl.train(GPMPC(), log, objective=Track(), out=tmp_path, **QUIET).policy().task
    assert task.actions.choices
    for policy in both(tmp_path):
        check_any_input(policy, task, 0)


def any_numbers(rng, low, high, lost):
    """Ordinary ones, with now and then one of any size, or none."""
    values = rng.uniform(low, high)
    wild = rng.choice([-1, 1], len(values)) * 10 ** rng.uniform(-3, 38, len(values))
    values = np.where(rng.random(len(values)) < 0.15, wild, values)
    odd = rng.choice([np.nan, np.inf, -np.inf], len(values))
    return np.where(rng.random(len(values)) < lost, odd, values).astype(np.float32).astype(float)


def check_any_input(policy, task, seed):
    rng, actions, goal = np.random.default_rng(seed), task.actions, task.tracking
    low, high, last = np.array(actions.low), np.array(actions.high), None
    middle = np.full(task.observations.size, 40.0 * bool(goal))
    policy.reset()
    for time in range(150):
        seen = any_numbers(rng, middle / 2 - 1, 1.5 * middle + 1, 0.9 if time % 50 < 6 else 0.05)
        setpoint = any_numbers(rng, [0], [90], 0) if goal and rng.random() < 0.3 else None
        applied = any_numbers(rng, low - 9, high + 9, 0) if rng.random() < 0.3 else None
        last = last if applied is None else applied.clip(low, high)
        action = np.ravel(policy.step(seen, setpoint, applied=applied)).astype(float)
        assert ((low <= action) & (action <= high)).all(), (time, action)
        assert actions.choices is None or action.tolist() in map(list, actions.choices)
        if goal and last is not None and action.tolist() != task.safe_action:
            assert (abs(action - last) <= goal.max_move).all(), (time, action, last)
        last = action


BUILDS = [("cc", "-O1"), ("cc", "-O3", "-ffast-math"), (newest_clang(), "-O2", "-ffast-math")]


def builds(folder):
    return [Host(folder, *flags, compiler=name) for name, *flags in BUILDS if not missing(name)]


@pytest.mark.parametrize(
    "name",
    [
        "curve_and_limit",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("disturbance", "heat_and_cool", "rig")),
    ],
)
def test_whatever_a_tracker_is_given_its_actions_are_allowed(stored, name):
    folder, (python, _) = stored(name)
    for policy, seeds in [(python, 3), *((each, 15) for each in builds(folder))]:
        for seed in range(seeds):
            check_any_input(policy, python.task, seed)


@pytest.mark.parametrize(
    "name",
    ["kernel_q", *(pytest.param(x, marks=pytest.mark.slow) for x in ("log", "gp_mpc_memory"))],
)
def test_whatever_another_policy_is_given_its_actions_are_allowed(name, briefly, tmp_path):
    path = STORED / f"format2/{name}.ckpt"
    torchkrl.export_policy(path, "mcu", tmp_path / "controller", max_features=30)
    python = torchkrl.load(path)
    for policy, seeds in [(python, 1), *((each, 10) for each in builds(tmp_path))]:
        for seed in range(seeds):
            check_any_input(policy, python.task, seed)


def test_an_applied_action_out_of_range_is_not_handed_back(stored):
    for policy in stored("rig")[1]:
        policy.reset()
        assert policy.step([np.nan], applied=[255]) == 100


def test_a_dead_sensor_gives_the_safe_action_in_every_build(stored):
    for firmware in builds(stored("curve_and_limit")[0]):
        firmware.step([30], [50], applied=[40])
        assert [firmware.step([np.nan])[0] for _ in range(5)][3:] == [0, 0]
        assert firmware.selftest() == 0


def steered(folder, turn, **settings):
    """A run on a heading that wraps at `turn`."""
    rng, rate, heading = np.random.default_rng(0), 0.0, [0.0]
    rudder = rng.uniform(-1, 1, 30).repeat(10)
    for now in rudder[:-1]:
        rate += (0.8 * now - rate) / 3
        heading.append(heading[-1] + rate)
    heading = np.array(heading) + rng.normal(0, 0.005, len(heading))
    column = heading if turn is None else heading / (2 * np.pi) % 1 * turn
    pd.DataFrame({"heading": column, "rudder": rudder}).to_csv(folder / "log.csv", index=False)
    log = torchkrl.Log(path=folder / "log.csv", state="heading", action="rudder", **settings)
    return torchkrl.train(
        GPMPC(horizon=30), log, objective=Track(), out=folder / str(turn), **QUIET
    )


def pi_gain(run):
    return run.summary["predicted_control"]["pi"][0]["gain"]


def test_a_heading_that_wraps_gets_the_pi_of_one_that_does_not(hurry, tmp_path):
    hurry()
    gain = pi_gain(steered(tmp_path, 2 * np.pi, angles="heading"))
    assert 0 < gain == pytest.approx(pi_gain(steered(tmp_path, None)), rel=0.1)


@pytest.mark.slow
def test_a_heading_in_degrees_is_so_in_the_report_and_in_the_firmware(hurry, tmp_path):
    hurry()
    run = steered(tmp_path, 360, angles="heading", angle_unit="degrees")
    in_radians = steered(tmp_path, 2 * np.pi, angles="heading")
    assert pi_gain(run) == pytest.approx(np.radians(pi_gain(in_radians)), rel=1e-3)
    for policy in both(run.folder):
        rate, headings = 0.0, [340.0]
        for _ in range(60):
            rate += (0.8 * policy.step([headings[-1] % 360], [20])[0] - rate) / 3
            headings.append(headings[-1] + np.degrees(rate))
        assert headings[-1] == pytest.approx(380, abs=0.5)  # The short way round.


def test_the_printed_pi_has_its_times_in_the_logs_unit(cli, hurry, tmp_path):
    hurry()
    rows = pd.read_csv(TRACKERS / "curve_and_limit/log.csv")[:150]
    rows["at"] = pd.date_range("2026-01-01", periods=len(rows), freq="5s")
    rows.to_csv(tmp_path / "log.csv", index=False)
    keys = "env.path=log.csv env.state=[air] env.action=[power] env.time=at report.figures=false"
    said = cli("learner=gp_mpc", "env=log", "objective=track", "hydra.run.dir=run", *keys.split())[
        1
    ]
    loop = json.loads((tmp_path / "run/summary.json").read_text())["predicted_control"]["pi"][0]
    assert f"Ti {5 * loop['integral_steps']:.4g} s" in said
    assert f"Ki {loop['gain'] / loop['integral_steps'] / 5:.4g} per s" in said
    assert "power per air" in said
    torchkrl.export_policy(tmp_path / "run", "mcu", tmp_path / "oven")
    assert "sample time of 5 s" in (tmp_path / "oven.h").read_text()
