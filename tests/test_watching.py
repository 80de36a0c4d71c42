"""Failed sensors, spikes and changed plants, on a hot end whose true temperature is known."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from chips import Host
from conftest import HURRIED
from gymnasium.spaces import Box
from hot_end import NOISE, HotEnd
from stored_runs import STORED
from stored_trackers import PLANTS, Plant

import torchkrl
from benchmarks import fractionator
from benchmarks.beds.draws import Draw
from benchmarks.beds.troubles import follow, long_life
from benchmarks.beds.watching import loop_of, outage, train, variant
from torchkrl import GPMPC, InputError, PolicyStatus, Track
from torchkrl.effort import using_effort
from torchkrl.models.kalman import Load
from torchkrl.report.watching import NO_TRIP, TRIP, watching

SOUND, BRIDGED, NO_READING = PolicyStatus.SOUND, PolicyStatus.BRIDGED, PolicyStatus.NO_READING
CHANGED, NO_RESPONSE = PolicyStatus.PLANT_CHANGED, PolicyStatus.NO_RESPONSE
# Full power holds the block 430 degrees above the room.
SETPOINT, FIFTH = 210, 86
GUARDED = {"limits": {"nozzle": [None, 260]}, "safe_action": [0], "trip": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory, few_trials):
    folder = tmp_path_factory.mktemp("hot_end")
    quiet = {"out": folder, "progress": False, "figures": False}
    log = HotEnd().log(folder / "log.csv")
    return torchkrl.train(GPMPC(), log, objective=Track(**GUARDED, adapt=True), **quiet)


@pytest.fixture(scope="module")
def both(run):
    torchkrl.export_policy(run.folder, "mcu", run.folder / "controller")
    return torchkrl.load(run.folder), Host(run.folder)


@pytest.fixture(params=[0, 1], ids=["Python", "C"])
def policy(request, both):
    return both[request.param]


def belief(policy):
    """The one action's and the one reading's, from Python's dict or C's lists."""
    if isinstance(policy, Host):
        return {key: np.ravel(value)[0] for key, value in policy.health().items()}
    return {
        k: next(iter(x.values())) if isinstance(x, dict) else x for k, x in policy.health.items()
    }


def warm(policy, **changes):
    """At its setpoint, and then with these changes."""
    policy.reset()
    plant = HotEnd()
    assert set(plant.run(policy, SETPOINT, 200, applied=[0])[3, 100:]) == {SOUND}
    vars(plant).update(changes)
    return plant


def stepped(plant, policy, levels=(180, 150, 170, 140, 160)):
    """The true errors in the last 50 steps at each level, and all statuses."""
    runs = [plant.run(policy, level, 150) for level in levels]
    errors = [run[0, -50:] - level for run, level in zip(runs, levels, strict=True)]
    return np.abs(errors), np.hstack(runs)[3]


@pytest.mark.parametrize(
    "fault",
    [{"sensor": x} for x in ("frozen", "loose", 0.0, 170.0, 240.0)] + [{"watts": 0}],
    ids=str,
)
def test_a_fault_trips_before_the_block_overheats(policy, fault):
    block, _, power, statuses = warm(policy, **fault).run(policy, SETPOINT + 5, 200)
    first = np.argmax(statuses == NO_RESPONSE)
    assert 0 < first < 80
    assert set(statuses[first:]) == {NO_RESPONSE}
    assert not power[first:].any()
    assert block.max() < SETPOINT + FIFTH
    assert not belief(policy)["answering"]


@pytest.mark.parametrize(("share", "more"), [(0.02, 0), (0.04, 20), (0.1, 20)])
def test_a_sensor_that_barely_follows_the_block_has_not_answered(policy, share, more):
    plant = warm(policy)
    sound = plant.read
    plant.read = lambda: sound() - (1 - share) * (plant.bead - SETPOINT)
    block, _, _, statuses = plant.run(policy, SETPOINT + 20, 100)
    assert statuses[-1] == NO_RESPONSE
    assert block.max() < SETPOINT + more + FIFTH


def test_a_heater_that_is_mended_answers_long_before_it_has_caught_up(run):
    policy = variant(run.policy(), "gentler")
    plant = warm(policy, watts=0)
    assert plant.run(policy, SETPOINT, 300)[3, -1] == NO_RESPONSE
    plant.watts = 40
    block, _, _, statuses = plant.run(policy, SETPOINT, 100)
    assert block[np.argmax(statuses != NO_RESPONSE)] < SETPOINT - 1.5 * FIFTH
    assert statuses[-1] != NO_RESPONSE


def test_a_trip_holds_until_it_is_acknowledged(policy):
    plant = warm(policy, watts=0)
    plant.run(policy, SETPOINT, 80)
    plant.watts = 40
    assert not plant.run(policy, 200, 30)[2].any()
    policy.acknowledge()
    block, _, _, statuses = plant.run(policy, 200, 200)
    assert set(statuses) <= {SOUND, PolicyStatus.UNREACHABLE}
    assert abs(block[-50:] - 200).max() < 3 * NOISE
    assert belief(policy) | {"load": 0} == pytest.approx(
        {"gain": 1, "load": 0, "dead_time_steps": 0, "answering": True, "following": True}
    )


@pytest.mark.parametrize(
    "fault", [{"sensor": "frozen"}, {"sensor": "loose"}, {"watts": 0}], ids=str
)
def test_a_fault_that_was_acknowledged_but_not_mended_trips_again(policy, fault):
    plant = warm(policy, **fault)
    assert plant.run(policy, SETPOINT + 5, 80)[3, -1] == NO_RESPONSE
    policy.acknowledge()
    block, _, _, statuses = plant.run(policy, SETPOINT + 5, 80)
    assert statuses[0] != NO_RESPONSE == statuses[-1]
    assert block.max() < SETPOINT + FIFTH


@pytest.mark.slow
@pytest.mark.parametrize("family", ["many_lags", "curved_valve"])
def test_a_plant_that_still_falls_after_an_outage_gives_no_alarm(family, tmp_path):
    train(draw := Draw(family, 1, "drift"), tmp_path, False)
    alarm, _ = outage(loop_of(draw), variant(torchkrl.load(tmp_path / "run"), "gentler"))
    assert not alarm


@pytest.mark.slow
def test_a_loop_recovers_from_a_load_so_large_that_it_looked_like_a_failed_sensor(tmp_path):
    worst, at_rest = fractionator.trial(7401, tmp_path)[-1, :2]
    assert at_rest < 0.1 * worst


def test_with_no_trip_it_says_so_learns_nothing_and_recovers(run):
    policy = variant(run.policy(), True)
    plant = warm(policy, sensor="frozen")
    assert plant.run(policy, SETPOINT + 5, 60)[3, -1] == NO_RESPONSE
    before = policy.health
    _, _, power, statuses = plant.run(policy, SETPOINT + 5, 100)
    assert set(statuses) == {NO_RESPONSE}
    assert power.all()
    assert policy.health == before
    assert before["gain"] == {"power": 1.0}
    plant.sensor = "sound"
    block, _, _, statuses = plant.run(policy, SETPOINT, 400)
    assert statuses[-1] == SOUND
    assert abs(block[-50:] - SETPOINT).max() < 3 * NOISE


def test_an_open_sensor_stays_lost_until_sound_readings_agree(policy):
    plant = warm(policy, sensor=-273.0)
    _, _, power, statuses = plant.run(policy, SETPOINT, 30)
    assert statuses.tolist() == [BRIDGED] * 3 + [NO_READING] * 27
    assert not power[3:].any()
    plant.sensor = "sound"
    statuses = plant.run(policy, SETPOINT, 60)[3]
    assert (statuses == NO_READING).tolist() == [True] * 3 + [False] * 57
    assert statuses[-1] == SOUND


def test_a_jump_that_stays_is_believed(policy):
    plant = warm(policy)
    plant.block = plant.bead = plant.cartridge = SETPOINT - 25
    block, _, _, statuses = plant.run(policy, SETPOINT, 200)
    assert statuses[:5].tolist() == [BRIDGED] * 3 + [CHANGED] * 2
    assert statuses[-1] == SOUND
    assert abs(block[-50:] - SETPOINT).max() < 3 * NOISE
    assert belief(policy)["gain"] == 1


def test_no_spike_moves_the_block(policy):
    calm = warm(policy).run(policy, SETPOINT, 40)[0]
    for size in [*np.geomspace(0.2, 200, 10), *-np.geomspace(0.2, 200, 10)]:
        plant = warm(policy)
        plant.rng.normal()  # The same noise follows.
        plant.sensor = plant.bead + size
        first = plant.run(policy, SETPOINT, 1)[0]
        plant.sensor = "sound"
        assert abs(np.r_[first, plant.run(policy, SETPOINT, 39)[0]] - calm).max() < 3 * NOISE


def test_a_lost_reading_leaves_the_filter_less_sure(run):
    policy = run.policy()
    plant, variances = warm(policy, sensor=np.nan), []
    for _ in range(4):
        variances.append(policy._guarded.part("covariance")[0])
        plant.run(policy, SETPOINT, 1)
    assert (np.diff(variances) > 0.1 * variances[0]).all()


@pytest.mark.parametrize(
    ("change", "gain", "late"),
    [({"watts": 120}, 3, 0), ({"watts": 20}, 0.5, 0), ({"dead_time": 5}, 1, 3)],
    ids=["stronger", "weaker", "later"],
)
def test_it_finds_the_change_and_holds_the_plant(policy, change, gain, late):
    errors, statuses = stepped(warm(policy, **change), policy)
    assert belief(policy)["gain"] == pytest.approx(gain, rel=0.2)
    assert belief(policy)["dead_time_steps"] == late
    assert statuses[-1] == CHANGED
    assert NO_RESPONSE not in statuses
    assert errors[-2:].max() < 5 * NOISE


@pytest.mark.parametrize(
    ("mode", "watts", "adapts"),
    [("gentler", 140, True), ("gentler", 20, False), (False, 140, False)],
)
def test_each_mode_reports_a_change_but_uses_only_its_own_corrections(run, mode, watts, adapts):
    policies = variant(run.policy(), mode), variant(run.policy(), False)
    (errors, statuses), (fixed, _) = (stepped(warm(x, watts=watts), x) for x in policies)
    assert CHANGED in statuses
    assert belief(policies[0])["gain"] == pytest.approx(watts / 40, rel=0.2)
    assert errors.mean() < fixed.mean() / 3 if adapts else (errors == fixed).all()


@pytest.mark.parametrize("seed", range(2))
def test_loads_rests_and_setpoints_out_of_reach_change_no_belief(run, seed):
    rng, policy = np.random.default_rng(seed), run.policy()
    plant, statuses = warm(policy, resolution=0.25 * seed), set()
    for setpoint in rng.permutation([0, 120, 160, 200, 240, 300]):
        statuses |= set(plant.run(policy, setpoint, rng.integers(100, 300))[3])
        plant.fan = rng.uniform(0.8, 1.4)
        statuses |= set(plant.run(policy, setpoint, rng.choice([100, 2000]))[3])
        assert belief(policy)["gain"] == pytest.approx(1, abs=0.2)
    assert not statuses & {CHANGED, NO_RESPONSE, BRIDGED, NO_READING}


@pytest.mark.slow
def test_a_load_that_swings_is_not_taken_for_a_weaker_plant(tmp_path):
    draw = Draw("three_lags", 1, "bump")
    train(draw, tmp_path, False)
    loop, policy = loop_of(draw), variant(torchkrl.load(tmp_path / "run"), True)
    life, angles = long_life(loop, 600), 2 * np.pi * np.arange(600)[:, None] / loop.pace
    for period in (2, 6):
        swinging = life._replace(setpoints=0 * life.setpoints, loads=15 * np.sin(angles / period))
        follow(loop, policy, swinging)
        assert belief(policy)["gain"] >= 1


@pytest.mark.parametrize(("rate", "trips"), [(0, True), (3, False)])
def test_an_actuator_that_does_not_follow_is_named_but_a_slow_one_is_not(policy, rate, trips):
    plant = warm(policy)
    power = plant.powers[0]
    for _ in range(150):
        asked = policy.step([plant.read()], [240], applied=[power])[0]
        plant.heat(power := power + np.clip(asked - power, -rate, rate))
    assert (policy.status == NO_RESPONSE) == trips
    assert (belief(policy)["following"], belief(policy)["answering"]) == (not trips, True)


def test_a_stored_tracker_watches_but_neither_adapts_nor_trips(tmp_path):
    policy = torchkrl.load(shutil.copytree(STORED / "format2/trackers/rig", tmp_path / "run"))
    strong, statuses = Plant(lambda u, d: 3 * PLANTS["rig"].source(u, d) - 40, ()), []

    def control(seen, outside, time):
        action = policy.step([seen if time < 200 else 40.0], [45])
        statuses.append(policy.status)
        return action

    rows = strong.run(control, 300, 0)
    assert CHANGED in statuses[:200]
    assert not policy._guarded.part("used_surplus").any()
    assert statuses[-1] == NO_RESPONSE
    assert rows[-1, 2] > 0


def test_a_rig_trips_and_does_not_learn_from_the_failed_sensor(tmp_path):
    spaces = {"observations": Box(-np.inf, np.inf, (1,)), "actions": Box(0, 100, (1,))}
    plant, objective = HotEnd(), Track(safe_action=[0], trip=True)
    with using_effort(**HURRIED):
        rig = torchkrl.Rig(GPMPC(), **spaces, objective=objective, out=tmp_path / "rig")
        plant.run(rig, 150, 300)
        assert rig.health == {}
        rig.end_trial()
        plant.run(rig, 150, 100)
        plant.sensor = "frozen"
        statuses = plant.run(rig, 180, 80)[3]
        assert statuses[-1] == NO_RESPONSE
        plant.sensor = "sound"
        rig.acknowledge()
        assert plant.run(rig, 150, 50)[3, -1] != NO_RESPONSE
        rig.end_trial()
    written = pd.read_csv(tmp_path / "rig/trials/0002.csv").iloc[100:180, 0]
    assert (written.isna() == (statuses == NO_RESPONSE)).all()


def test_the_report_says_whether_a_trip_is_set(run):
    summary = json.loads((run.folder / "summary.json").read_bytes())
    assert TRIP in watching(summary)[0]
    assert "The trip is set" in (run.folder / "report.html").read_text()
    assert summary["watching"]["readings"]["nozzle"]["missed_move"] < FIFTH
    assert NO_TRIP in watching(summary | {"watching": summary["watching"] | {"trip": False}})[0]
    assert NO_TRIP in watching({"predicted_control": {}})[0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"trip": True}, "needs an objective.safe_action"),
        ({"trip": "yes", "safe_action": [0]}, "true or false"),
        ({"adapt": "gentle"}, "true, false or gentler"),
        ({"adapt": 1}, "true, false or gentler"),
    ],
)
def test_bad_settings_are_refused(settings, said):
    with pytest.raises(InputError, match=said):
        Track(**settings)


def test_a_tracker_with_another_filter_refuses_a_trip_and_tables(run):
    policy = run.policy()
    (agent,) = policy.controller.agents
    walks = [*agent.filter.walks, Load(agent.filter.walks[0].drift)]
    policy.controller.agents = [
        replace(agent, filter=replace(agent.filter, walks=walks, steady=None))
    ]
    with pytest.raises(InputError, match="cannot trip"):
        policy.step([20])
    untripped = replace(policy.task, tracking=policy.task.tracking._replace(trip=False))
    policy = torchkrl.Policy(policy.controller, untripped, policy.device)
    with pytest.raises(InputError, match="cannot look ahead"):
        policy.step([25], [[200], [210]])
    assert policy.step([25], [200], applied=[0])[0] > 0
