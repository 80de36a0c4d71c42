"""Profiles, forecasts, bands, prices and preferred values."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from chips import BAND, PRICES, PROFILE, CortexM4, Host, missing
from scipy.linalg import toeplitz
from scipy.optimize import linprog

import torchkrl
from torchkrl import GPMPC, InputError, Log, PolicyStatus, Track
from torchkrl.planners.tracking.numba_simplex import minimise
from torchkrl.planners.tracking.tables import Schedule
from torchkrl.report.verdict import verdict
from torchkrl.spaces import Actions, Space
from torchkrl.training.run import Run

QUIET = {"progress": False, "figures": False}
# A room's air and wall, under a heater and the weather. A day has 48 steps.
MOVES, PUSHES = np.array([[0.75, 0.22], [0.03, 0.966]]), np.array([[0.4, 0.03], [0, 0.004]])
DAY, POWER, STEPS = 48, 4.0, 144
TIMES = np.arange(STEPS + 2 * DAY)
OUTSIDE, TARIFF = 5 + 4 * np.sin(TIMES / 7.6), np.where(TIMES % DAY < 30, 1.0, 3.0)


def heat(control, steps=STEPS, outside=OUTSIDE, noise=0.02):
    """The true temperatures and the powers."""
    state, rng, rows = np.array([20, 18.2]), np.random.default_rng(steps), []
    for time in range(steps):
        power = float(np.ravel(control(state[0] + noise * rng.normal(), time))[0])
        rows.append((state[0], power))
        state = MOVES @ state + PUSHES @ [power, outside[time]]
    return np.transpose(rows)


def planning(policy, **tables):
    """The policy gets each table whole at the first step, and a day of the weather at each."""
    policy.reset()

    def control(seen, time):
        first = {} if time else tables | {"applied": [2.1]}
        return policy.step([seen], disturbances=OUTSIDE[time : time + DAY, None], **first)

    return control


@pytest.fixture(scope="module")
def room(tmp_path_factory, few_trials):
    folder, rng = tmp_path_factory.mktemp("room"), np.random.default_rng(0)
    powers, outside = rng.uniform(0.5, 3.7, 60).repeat(7), 5 + rng.normal(0, 3, 42).repeat(10)
    seen = heat(lambda _, time: powers[time], 420, outside)[0] + rng.normal(0, 0.02, 420)
    pd.DataFrame({"T": seen, "kW": powers, "outside": outside}).to_csv(folder / "log.csv")
    names = {"state": ["T"], "action": ["kW"], "disturbances": ["outside"]}
    log = Log(path=folder / "log.csv", action_low=[0], action_high=[POWER], **names)
    objective = Track(band={"T": [20, 23]}, prices={"kW": 0.2})
    torchkrl.train(GPMPC(), log, objective=objective, out=folder / "run", progress=False)
    torchkrl.export_policy(folder / "run", "mcu", folder / "controller")
    return folder


@pytest.fixture
def policy(room):
    return torchkrl.load(room / "run")


def least_cost(first):
    """Of all the `TIMES` after these powers, by HiGHS on the true equations."""
    done, steps = len(first), len(TIMES)
    free = heat(lambda _, time: first[time] if time < done else 0, steps)[0][done + 1 :]
    pulse = np.subtract(*(heat(lambda _, t, on=on: on * (t == 0), steps)[0] for on in (1, 0)))
    effects = toeplitz(pulse, 0 * pulse)[1 : steps - done, : steps - done]
    bounds = np.r_[free - 20, 23.1 - free]
    found = linprog(TARIFF[done:], np.r_[-effects, effects], bounds, bounds=(0, POWER))
    return found.fun + TARIFF[:done] @ first


@pytest.mark.parametrize("seed", range(12))
def test_the_simplex_method_finds_what_highs_does_for_each_rank_in_turn(seed):
    rng, (rows, columns) = np.random.default_rng(seed), (5 + seed % 4, 7 - seed % 3)
    effects, offsets = rng.normal(size=(rows, columns)), rng.normal(size=rows)
    effects *= rng.random(effects.shape) < 0.7
    c, size = Schedule.of(columns, rows), rows + columns
    c.tableau[:], c.free[:], c.basic[:] = effects.ravel(), range(columns), range(columns, size)
    c.least[:], c.most[:], c.most[:columns], c.least[:columns] = -1e30, 1e30, 1, 0
    c.value[:columns] = 0.3
    c.value[columns:] = offsets + effects @ c.value[:columns]
    values, shifts = np.r_[np.eye(columns), effects], np.r_[np.zeros(columns), offsets]
    matrix, bounds, best = np.zeros((0, columns + 3 * size)), np.zeros(0), []
    for rank in range(3):
        c.low[:] = rng.normal(size=size)
        c.high[:] = c.low + rng.uniform(0, 2, size) * (rng.random(size) < 0.7)
        c.weight[:] = rng.uniform(0.5, 2, size) * (rng.random(size) < 0.3 * (rank + 1))
        minimise(c, rows, columns)
        slack = np.eye(size, 3 * size, rank * size)
        matrix = np.r_[matrix, np.c_[values, -slack], np.c_[-values, -slack]]
        bounds = np.r_[bounds, c.high - shifts, shifts - c.low]
        costs, ends = np.r_[np.zeros(columns), c.weight @ slack], [(0, 1)] * columns
        least = linprog(costs, matrix, bounds, bounds=ends + [(0, None)] * 3 * size).fun
        matrix, bounds = np.r_[matrix, costs[None]], np.r_[bounds, least + 1e-8]
        best.append((least, c.weight.copy(), c.low.copy(), c.high.copy()))
    found = values @ c.value[:columns] + shifts
    for least, weight, low, high in best:
        assert weight @ abs(found - found.clip(low, high)) == pytest.approx(least, abs=2e-3)


@pytest.mark.parametrize("build", ["Python", "C"])
def test_a_room_saves_most_of_what_the_optimum_does_and_keeps_its_band(room, policy, build):
    own = policy if build == "Python" else Host(room)
    true, powers = heat(planning(own, prices=TARIFF[:, None]))
    steady = heat(planning(policy, setpoint=[20.03]))[1]
    ours, plain, best = map(least_cost, (powers, steady, []))
    assert plain - ours > 0.85 * (plain - best) > 0.05 * plain
    assert abs(true - true.clip(20, 23)).mean() < 0.005
    assert own.status == PolicyStatus.SOUND


def test_a_constant_price_rests_on_the_cheap_edge_with_a_margin(policy):
    true = heat(planning(policy))[0][DAY:]
    assert 20.003 < true.mean() < 20.1
    assert true.max() < 20.2


def test_the_end_of_a_table_drains_nothing(policy):
    """Its last row is dear, and so is all that follows. The heat is stored up to there."""
    true = heat(planning(policy, prices=[[1]] * 20 + [[5]]), 40)[0]
    assert true[20] > 22.5
    assert true.min() > 19.95


def test_rows_past_the_horizon_wait_their_turn(policy):
    true = heat(planning(policy, setpoint=[[20]] * 120 + [[21]]))[0]
    assert abs(true[20:110] - 20).max() < 0.1
    assert abs(true[122:] - 21).max() < 0.1


def test_with_no_price_nothing_moves_inside_the_band(policy):
    policy.step([21.5], disturbances=[5], prices=[0], applied=[2.3])
    powers = [policy.step([21.5 + 0.003 * time], disturbances=[5]) for time in range(30)]
    np.testing.assert_allclose(powers, 2.3, atol=0.01)


@pytest.mark.parametrize("build", ["Python", "C"])
def test_a_band_that_rises_is_met_in_time_and_no_sooner(room, policy, build):
    low = np.where(TIMES < 60, 17.0, 20.5)[:, None]
    true = heat(planning(policy if build == "Python" else Host(room), band=(low, 23)), 80)[0]
    assert true[20:45].max() < 17.5
    assert true[60:].min() > 20.45


def test_a_profile_is_followed_far_better_than_its_rows_one_by_one(policy):
    profile = np.interp(TIMES, [10, 30, 50, 70], [20, 22, 22, 20.5])[:, None]
    told = heat(planning(policy, setpoint=profile), 90, noise=0)[0]
    policy.reset()
    blind = heat(
        lambda seen, t: policy.step([seen], profile[t], disturbances=OUTSIDE[t]), 90, noise=0
    )
    errors = [abs(true - profile[:90, 0])[8:].mean() for true in (told, blind[0])]
    assert errors[0] < errors[1] / 3


def test_a_forecast_lets_the_heater_start_before_the_cold(policy):
    outside, found = np.where(TIMES < 20, 12.0, -25.0), []
    for rows in (DAY, 1):
        policy.reset()

        def control(seen, time, rows=rows):
            return policy.step([seen], disturbances=outside[time : time + rows, None])

        found.append(heat(control, 40, outside)[0])
    assert found[0][20] > 22 > 20.3 > found[1][20]
    assert found[0].min() > found[1].min() + 0.2


def test_a_table_given_once_is_that_table_given_from_each_step_on(policy):
    tables = {"disturbances": OUTSIDE[:9, None], "prices": TARIFF[25:34, None]}
    once = heat(lambda seen, time: policy.step([seen], **{} if time else tables), 12)
    policy.reset()

    def sliding(seen, time):
        return policy.step([seen], **{key: x[min(time, 8) :] for key, x in tables.items()})

    np.testing.assert_array_equal(once, heat(sliding, 12))
    with pytest.raises(InputError, match="disturbances="):  # One row is no forecast.
        policy.step([20])


def test_tables_are_matched_by_name(policy):
    frame = pd.DataFrame({"kW": TARIFF, "other": 0, "outside": OUTSIDE, "T": 20 + TIMES / 99})
    found = []
    for setpoint, weather, prices in (
        (frame[["T"]].to_numpy(), OUTSIDE[:, None], TARIFF[:, None]),
        (frame, frame, frame),
        (frame["T"], frame["outside"], frame["kW"]),
    ):
        policy.reset()
        first = policy.step([20], setpoint, disturbances=weather, applied=[2])
        found.append([first, policy.step([20], band=(setpoint, None), prices=prices)])
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"setpoint": [20, 21, 22]}, r"shape \[K, 1\].*has shape \[3\]"),
        ({"setpoint": [[20], [math.nan]]}, "in row 1"),
        ({"prices": np.ones((5, 2))}, r"\['kW'\].*\[K, 1\].*\[5, 2\]"),
        ({"prices": np.ones((0, 1))}, r"\[0, 1\]"),
        ({"disturbances": np.ones((1, 4))}, r"\['outside'\].*\[K, 1\]"),
        ({"disturbances": [[1], [2], [math.inf]]}, "in row 2"),
        ({"band": [20, 21, 22]}, r"\(low, high\)"),
        ({"band": ([[20], [24]], 23)}, "not above the high"),
        ({"band": (math.nan, 23)}, "needs numbers"),
    ],
)
def test_a_bad_table_is_refused_and_changes_nothing(policy, given, message):
    with pytest.raises(InputError, match=message):
        policy.step([21], **{"disturbances": [5], "setpoint": [30]} | given)
    first = policy.step([21], disturbances=[5])
    policy.reset()
    assert first == policy.step([21], disturbances=[5])


def test_an_empty_list_of_disturbances_leaves_them_to_the_observation(policy, valves):
    for own, seen in ((policy, [21, 5]), (torchkrl.load(valves / "run"), [70])):
        first = own.step(seen, disturbances=[])
        own.reset()
        np.testing.assert_array_equal(first, own.step(seen))
    with pytest.raises(InputError, match="disturbances="):
        policy.step([21], disturbances=[])


def test_a_lost_disturbance_is_bridged_within_a_forecast(policy):
    policy.step([21], disturbances=[5])
    policy.step([21], disturbances=[[math.nan], [5], [6]])
    assert policy.status == PolicyStatus.BRIDGED


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"band": [20, 23]}, "must be a dict"),
        ({"band": {"T": [23, 20]}}, "not above"),
        ({"band": {"outside": [0, 1]}}, "disturbance"),
        ({"band": {"T": [20, 23]}, "setpoint": [21]}, "takes the place of a setpoint"),
        ({"prices": {"gas": 1}}, "gas"),
        ({"prices": {"kW": math.inf}}, "objective.prices"),
        ({"preferred": {"kW": 9}}, "objective.preferred"),
    ],
)
def test_bad_settings_are_refused(policy, settings, message):
    with pytest.raises(InputError, match=message):
        Track(**settings).applied_to(policy.task)


def test_the_report_says_what_a_profile_and_a_tariff_gain(room):
    own = json.loads((room / "run/summary.json").read_text())["predicted_control"]["ahead"]
    errors, costs = own["profile"]["mean_error"], own["tariff"]["cost_of_a_step"]
    assert errors["ahead"] < min(errors["step_by_step"], errors["pid"]) / 3
    assert 0.7 < costs["ahead"] / costs["step_by_step"] < 0.98
    assert "knowing it saves" in (room / "run/report.html").read_text()
    assert (room / "run/figures/looking_ahead.png").exists()


def test_a_pid_is_not_offered_in_place_of_a_tariffs_plan(room):
    summary = json.loads((room / "run/summary.json").read_text()) | {"warnings": []}
    control = summary["predicted_control"]
    control["pid_is_as_good"], control["margins"]["pid"] = True, control["margins"]["gp_mpc"]
    assert "PID" not in "".join(verdict(summary, True).next_steps)
    del control["ahead"]["tariff"]
    assert "PID" in "".join(verdict(summary, True).next_steps)


def test_a_format_without_the_solver_is_refused(room):
    with pytest.raises(InputError, match="Use --format mcu"):
        torchkrl.export_policy(room / "run", "onnx", room / "room.onnx")


def test_the_firmware_refuses_a_bad_table_and_keeps_the_last(room):
    chip, found = Host(room, "-ffast-math"), []
    assert chip.selftest() == 0
    for bad in (False, True):
        chip.reset()
        assert chip.look_ahead(PRICES, [[1]] * 4 + [[9]]) == 0
        if bad:
            tables = (PRICES, [[1], [math.nan]]), (PROFILE, [[math.inf]]), (BAND, [[22]], [[21]])
            assert [chip.look_ahead(*table) for table in tables] == [5] * 3
        found.append(chip.step([20.1, 5], applied=[2])[0])
    assert found[0] == found[1] > 3


@pytest.mark.skipif(bool(missing("arm-none-eabi-gcc", "qemu-system-arm")), reason="`make chips`")
def test_a_cortex_m4_plans_as_the_host_does_within_the_sizes_that_were_printed(room):
    cost = torchkrl.export_policy(room / "run", "mcu", room / "controller")
    with CortexM4(room) as chip:
        assert chip.selftest() == 0
        runs = [heat(planning(each, prices=TARIFF[:, None]), 40) for each in (chip, Host(room))]
    np.testing.assert_allclose(*runs, atol=0.05)
    assert chip.flash <= cost["flash_bytes"] and chip.ram <= cost["ram_bytes"]


def mix(control, steps):
    """A slow valve and a quick one heat a flow. Rows hold its temperature and both openings."""
    rng, slow, quick, rows = np.random.default_rng(steps), 50.0, 25.0, []
    for time in range(steps):
        rows.append([slow + quick, *control(slow + quick + rng.normal(0, 0.05), time)])
        slow, quick = 0.9 * slow + 0.1 * rows[-1][1], 0.6 * quick + 0.2 * rows[-1][2]
    return np.array(rows)


@pytest.fixture(scope="module")
def valves(tmp_path_factory, few_trials):
    folder, rng = tmp_path_factory.mktemp("valves"), np.random.default_rng(0)
    levels = rng.uniform(10, 90, (40, 2)).repeat(8, 0)
    rows = mix(lambda _, time: levels[time], 320) + np.outer(rng.normal(0, 0.05, 320), [1, 0, 0])
    pd.DataFrame(rows, columns=["T", "steam", "trim"]).to_csv(folder / "log.csv")
    ends = {"action_low": [0, 0], "action_high": [100, 100]}
    log = Log(path=folder / "log.csv", state=["T"], action=["steam", "trim"], **ends)
    objective = Track(preferred={"trim": 30}, limits={"T": [None, 90]})
    torchkrl.train(GPMPC(), log, objective=objective, out=folder / "run", **QUIET)
    return folder


def mixing(policy, steps=150, **first):
    policy.reset()
    first["applied"] = [50, 50]
    return mix(lambda seen, time: policy.step([seen], **{} if time else first), steps)


@pytest.mark.parametrize("build", ["Python", "C"])
def test_a_spare_action_does_the_quick_work_and_returns_to_its_preferred_value(valves, build):
    policy, profile = torchkrl.load(valves / "run"), np.repeat([[75], [70], [85]], [60, 20, 1], 0)
    if build == "C":
        torchkrl.export_policy(valves / "run", "mcu", valves / "controller")
        policy = Host(valves)
    rows = mixing(policy, setpoint=profile)
    assert abs(rows[:, 0] - np.pad(profile[:, 0], (0, 69), "edge")).mean() < 0.3
    assert abs(rows[[48, -1], 2] - 30).max() < 2 < abs(rows[55:90, 2] - 30).max()


@pytest.mark.parametrize(
    ("given", "rest"),
    [
        ({"setpoint": [120]}, (90, None, 30)),  # A limit comes before a setpoint,
        ({"band": (95, 99), "prices": [1, 1]}, (90, None, 0)),  # and before a band.
        ({"setpoint": [5]}, (5, 0, 10)),  # A setpoint comes before a preferred value,
        ({"setpoint": [70], "prices": [1e6, 1]}, (70, 20, 100)),  # and before any price.
        (
            {"band": (60, 80), "prices": [1e-6, 1e-9]},
            (60, 10, 100),
        ),  # So does a price, however small.
        ({"band": (60, 80), "prices": [-1, 0]}, (80, 80, 0)),
        ({"band": (60, 80)}, (None, None, 30)),
    ],
)
def test_the_demands_rank_with_no_weights(valves, given, rest):
    found = mixing(torchkrl.load(valves / "run"), 200, **given)[-30:].mean(0)
    for value, wanted, slack in zip(found, rest, (0.5, 2, 2), strict=True):
        assert wanted is None or value == pytest.approx(wanted, abs=slack)


@pytest.mark.parametrize(
    "settings",
    [
        {"band": {"T": [20, 24]}, "prices": {"kW": 1}},
        pytest.param({"setpoint": [18], "limits": {"T": [20, None]}}, marks=pytest.mark.slow),
    ],
)
def test_a_relays_ripple_stays_inside_a_band_or_a_limit(settings, tmp_path, few_trials):
    on, still = POWER * np.random.default_rng(0).integers(0, 2, 100).repeat(3), np.full(300, 5)
    seen = heat(lambda _, t: on[t], 300, still)[0] + np.random.default_rng(1).normal(0, 0.02, 300)
    pd.DataFrame({"T": seen, "kW": on}).to_csv(tmp_path / "log.csv")
    log = Log(path=tmp_path / "log.csv", state=["T"], action=["kW"])
    run = torchkrl.train(GPMPC(), log, objective=Track(**settings), out=tmp_path / "run", **QUIET)
    torchkrl.export_policy(run.folder, "mcu", tmp_path / "controller")
    for policy in (run.policy(), Host(tmp_path)):
        true, powers = heat(lambda seen, _, own=policy: own.step([seen]), 200, still)[:, 40:]
        assert set(powers) == {0, POWER}
        assert 19.9 < true.min() < 20.6


def test_a_price_that_nothing_can_act_on_gets_a_warning(room, hurry):
    hurry()
    log = Run.open(room / "run").env
    run = torchkrl.train(GPMPC(), log, objective=Track(prices={"kW": 1}), **QUIET)
    assert any("leave 'kW' no freedom" in text for text in run.summary["warnings"])


def test_a_rig_takes_the_tables_before_and_after_it_has_a_model(tmp_path, hurry):
    hurry()
    spaces = Space(["T"], [-math.inf], [math.inf]), Actions(["kW"], [0], [POWER])
    rig = torchkrl.Rig(GPMPC(), *spaces, out=tmp_path, objective=Track(), disturbances=["outside"])
    tables = {"disturbances": OUTSIDE[:, None], "prices": [[1]] * 30 + [[9]], "band": (19, 22)}
    for _ in range(2):
        true = heat(lambda seen, time: rig.step([seen], **{} if time else tables), 90)[0]
        rig.end_trial()
    assert true[30] > true[60] + 0.5
    rows = pd.read_csv(min((tmp_path / "trials").glob("*.csv")))
    np.testing.assert_allclose(rows["outside"], OUTSIDE[:90])
