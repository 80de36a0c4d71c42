"""`--format mcu`, and the exports of controllers with a state."""

import hashlib
import re
import subprocess
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from cases import CASES
from chips import STRICT, CortexM4, Host, avr_selftest, missing
from scipy.signal import lfilter
from stored_runs import STORED
from test_tracking import LIMIT, MOVE, OVEN, QUIET, Oven, drive
from test_twins import with_watch

import torchkrl
from benchmarks import tracking
from benchmarks.processes import Slide, Spring, Valve
from torchkrl import GPMPC, InputError, PolicyStatus, Track
from torchkrl.export import exporting
from torchkrl.export.small import made_small
from torchkrl.planners.trajectory.rehearsal import Rehearsal
from torchkrl.training.run import Run

NO_ARM, NO_AVR = missing("arm-none-eabi-gcc", "qemu-system-arm"), missing("avr-gcc", "simavr")
needs_arm = pytest.mark.skipif(bool(NO_ARM), reason=f"`make chips` installs {NO_ARM}")
needs_avr = pytest.mark.skipif(bool(NO_AVR), reason=f"`make chips` installs {NO_AVR}")


def exported(run, folder, **options):
    return torchkrl.export_policy(run, "mcu", folder / "controller", **options)


def stored(name):
    return STORED / "format2" / f"{name}.ckpt"


@pytest.fixture(scope="module")
def oven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oven")
    log = OVEN.log(folder, 70)
    pd.read_csv(log.path[0]).assign(time=lambda rows: rows.index / 4).to_csv(
        log.path[0], index=False
    )
    objective = Track(
        setpoint=[40], limits={"air": [None, LIMIT]}, max_move=[MOVE], safe_action=[0]
    )
    torchkrl.train(GPMPC(), replace(log, time="time"), objective=objective, out=folder, **QUIET)
    return folder, exported(folder, folder)


def test_the_tracker_follows_as_pythons_does_and_its_header_describes_it(oven):
    folder, cost = oven
    python, ours = (
        OVEN.trial(tracking.driven(x, OVEN), 1)[0] for x in (torchkrl.load(folder), Host(folder))
    )
    assert np.abs(ours).mean() == pytest.approx(np.abs(python).mean(), rel=0.03)
    assert abs(ours[-20:].mean()) < OVEN.noise
    assert cost["model_error_after"] == pytest.approx(cost["model_error_before"], rel=0.05)
    text = (folder / "controller.h").read_text()
    assert "controller_SAMPLE_TIME 0.25f" in text
    assert "observation[0]: air, trained from" in text


@pytest.mark.parametrize("flags", [(), ("-O3", "-ffast-math")])
def test_limits_and_bad_readings_are_handled_as_in_python(oven, flags):
    faults = {60: np.nan, 61: np.inf, 70: -9999.0, **dict.fromkeys(range(90, 96), np.nan)}
    setpoints, firmware = [50] * 130 + [70] * 60 + [12] * 70, Host(oven[0], *flags)
    python, ours = (
        drive(policy, setpoints, lambda seen, time: [faults.get(time, seen[0])])
        for policy in (torchkrl.load(oven[0]), firmware)
    )
    assert ours[2] == python[2]
    assert abs(ours[0] - python[0]).max() < 1
    assert ours[0].max() < LIMIT + 2 * OVEN.noise
    moves = np.abs(np.diff(ours[1], prepend=0))
    assert np.delete(moves, 93).max() <= MOVE < moves[93]
    assert firmware.selftest() == 0
    assert np.isfinite(firmware.step(ours[0][-1:], [np.nan])).all()
    assert firmware.status == 5


@dataclass
class OvenWithElement(Oven):
    outputs = ("element", "air")


def test_a_limit_on_a_reading_with_no_setpoint_holds_in_python_and_in_firmware(hurry, tmp_path):
    hurry()
    plant = OvenWithElement(0)
    run = tracking.trained(plant, 73, tmp_path, outputs="air", limits={"element": [None, 55]})
    exported(tmp_path, tmp_path)
    for policy in (run.policy(), Host(tmp_path)):
        true = plant.run(lambda seen, t, p=policy: p.step(seen[0], [50 if t < 60 else 65]), 130, 1)[
            0
        ][:, 0]
        assert 54 < true[:60, 0].max() <= true[:, 0].max() < 55 + 2 * plant.noise
        np.testing.assert_allclose(true[[59, -1], 1], [50, 55], atol=0.3)
        policy.step(true[-1], [65])
        assert policy.status == PolicyStatus.UNREACHABLE
    with pytest.raises(InputError, match="no setpoint"):
        torchkrl.export_policy(tmp_path, "torch", tmp_path / "p.pt2")


@pytest.mark.parametrize("plant", [Valve(3), Spring()], ids=str)
@pytest.mark.slow
def test_a_curve_and_a_law_that_bends_come_along(plant, tmp_path):
    run = tracking.trained(plant, 72, out=tmp_path)
    exported(tmp_path, tmp_path)
    python, ours = (
        plant.trial(tracking.driven(x, plant), 1)[0] for x in (run.policy(), Host(tmp_path))
    )
    assert np.abs(ours).mean() < 1.1 * np.abs(python).mean()
    assert abs(ours[-20:].mean()) < plant.noise
    assert Host(tmp_path).selftest() == 0


@needs_arm
def test_on_a_cortex_m4_it_is_within_what_the_export_said(oven):
    folder, cost = oven
    with CortexM4(folder) as chip:
        ours, host = (OVEN.trial(tracking.driven(x, OVEN), 1)[0] for x in (chip, Host(folder)))
        assert chip.selftest() == 0
    np.testing.assert_allclose(ours, host, atol=0.02)
    assert chip.variables == 0
    assert chip.flash <= cost["flash_bytes"] < 2 * chip.flash
    assert chip.ram <= cost["ram_bytes"] < 2 * chip.ram
    assert cost["operations"] < chip.instructions < 12 * cost["operations"]


@pytest.mark.parametrize("limited", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_actuator_that_turns_slowly_brakes_in_time(limited, tmp_path):
    """A plan that overlooks `max_move` in its later moves overshoots this stop by tenths."""
    plant, stop = Slide(), 0.5
    limits = {0: [stop, None]} if limited else {}
    tracking.trained(plant, 7200, out=tmp_path, limits=limits, max_move=[0.2])
    cost = exported(tmp_path, tmp_path)
    wanted = np.repeat([3.0, -2.0 if limited else stop], 80)[:, None]
    for policy in (torchkrl.load(tmp_path), Host(tmp_path)):
        control = tracking.driven(policy, plant)
        true = plant.run(lambda seen, t, c=control: c(seen, wanted[t]), len(wanted), 7200)[0]
        assert true[80:].min() == pytest.approx(stop, abs=6 * plant.noise)
        assert not limited or true[80:].min() > stop - plant.noise
    if not NO_ARM:
        with CortexM4(tmp_path) as chip:
            assert chip.flash <= cost["flash_bytes"]


@pytest.mark.parametrize("name", [*(name.replace(" ", "_") for name in CASES), "gp_mpc_memory"])
def test_every_learner_exports_within_a_budget_and_passes_its_self_test(name, briefly, tmp_path):
    budget = 8000 if name == "gp_mpc_memory" else 4000
    cost = exported(stored(name), tmp_path, max_bytes=budget)
    assert cost["flash_bytes"] <= budget
    assert Host(tmp_path).selftest() == 0
    if not NO_ARM:
        with CortexM4(tmp_path) as chip:
            assert chip.selftest() == 0
            chip.step(np.zeros(chip.sizes[0]))
        assert chip.flash <= cost["flash_bytes"]
        assert chip.ram <= cost["ram_bytes"]


def test_a_wrong_table_fails_the_self_test(briefly, tmp_path):
    exported(stored("gp_online"), tmp_path)
    source = tmp_path / "controller.c"
    source.write_text(source.read_text().replace("AT(weights, feature)", "-AT(weights, feature)"))
    assert Host(tmp_path).selftest() != 0


def test_a_policy_with_a_model_bridges_a_lost_reading(briefly, tmp_path):
    exported(stored("gp_online"), tmp_path)
    env, whole, lossy = gymnasium.make("Pendulum-v1"), Host(tmp_path), Host(tmp_path)
    seen, statuses = env.reset(seed=0)[0], []
    for step in range(6):
        action, ours = whole.step(seen), lossy.step(seen if step < 2 else [*seen[:2], np.nan])
        statuses.append(lossy.status)
        assert step != 2 or abs(action - ours) < 0.2
        seen = env.step(action)[0]
    assert statuses == [0, 0, *[PolicyStatus.BRIDGED] * 3, PolicyStatus.NO_READING]
    lossy.step([1, 0, 1e6])
    assert lossy.status == PolicyStatus.OUTSIDE_DATA


@needs_avr
def test_the_self_test_passes_on_an_atmega_with_its_tables_in_flash(briefly, oven, tmp_path):
    small = exported(stored("gp_online"), tmp_path, max_bytes=4000)
    for folder, cost in ((tmp_path, small), oven):
        result, static_ram, ram = avr_selftest(folder)
        assert (result, static_ram < 40) == (0, True)
        assert ram <= cost["ram_bytes"]


def test_two_controllers_link_into_one_cpp_program_whatever_their_columns(briefly, oven, tmp_path):
    name = 'x */ "oops" /* \\'
    rows = np.random.default_rng(0).uniform(-1, 1, (60, 2))
    rows[1:, 0] = 0.3 * rows[:-1, 1].cumsum()
    pd.DataFrame(rows, columns=[name, "u??/"]).to_csv(tmp_path / "log.csv", index=False)
    log = torchkrl.Log(path=tmp_path / "log.csv", state=name, action="u??/", goal=0, tolerance=1)
    torchkrl.train(torchkrl.GPPolicyIteration(iterations=2), log, out=tmp_path / "run", **QUIET)
    cost = torchkrl.export_policy(tmp_path / "run", "mcu", tmp_path / "odd")
    assert cost["model_return_after"] == pytest.approx(cost["model_return_before"], rel=0.1)
    (tmp_path / "main.cpp").write_text(
        '#include "odd.h"\n#include "controller.h"\n'
        "int main() { return odd_selftest() + controller_selftest(); }\n"
    )
    sources = ["-x", "c++", "main.cpp", "odd.c", oven[0] / "controller.c"]
    subprocess.run(
        ["c++", *STRICT, "-I", oven[0], *sources, "-o", "both"], cwd=tmp_path, check=True
    )
    subprocess.run([tmp_path / "both"], check=True)


@pytest.mark.parametrize(
    ("format", "name", "options", "message"),
    [
        ("mcu", "a-b", {}, "names the C functions"),
        ("mcu", 'x".h', {}, "names the C functions"),
        ("mcu", "fine", {"max_bytes": 3000}, "Raise --max-bytes"),
        ("c", "p.c", {}, "Use --format mcu"),
        ("onnx", "p.onnx", {"max_bytes": 9000}, "is for --format mcu"),
    ],
)
def test_what_cannot_be_exported_is_refused(oven, tmp_path, format, name, options, message):
    with pytest.raises(InputError, match=message):
        torchkrl.export_policy(oven[0], format, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_the_watcher_gives_way_where_flash_is_short(tmp_path, caplog):
    run, sizes = STORED / "format2/trackers/rig", []
    for lacks in (None, "the fit of the gains", "the watcher"):
        caplog.clear()
        cost = exported(run, tmp_path, max_bytes=min(sizes, default=99_000) - 1)
        sizes.append(int(cost["flash_bytes"]))
        firmware = Host(tmp_path)
        assert firmware.selftest() == 0
        assert ("controller_health" in firmware.header) == (lacks != "the watcher")
        assert ("This build" in firmware.header) == ("firmware lacks" in caplog.text) == bool(lacks)
        assert not lacks or re.search(f"lacks {lacks}.* --max-bytes {sizes[0]} ", caplog.text)
        if not NO_ARM:
            with CortexM4(tmp_path) as chip:
                assert chip.flash <= sizes[-1]
    assert sizes == sorted(set(sizes), reverse=True)


def test_the_watcher_comes_on_top_of_the_default_budget(oven, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(exporting, "MAX_BYTES", int(oven[1]["flash_bytes"]) - 2000)
    assert exported(oven[0], tmp_path) == oven[1]
    assert "firmware lacks" not in caplog.text


@pytest.mark.parametrize("setting", ["trip", "adapt"])
def test_a_watcher_that_was_asked_for_is_never_left_out(oven, tmp_path, setting, monkeypatch):
    run = Run.open(oven[0])
    learner = run.learner
    learner.task = replace(learner.task, tracking=learner.task.tracking._replace(**{setting: True}))
    small = made_small(learner, 0, 24)
    small = with_watch(small, adapt=learner.task.tracking.adapt)
    monkeypatch.setattr(exporting, "made_small", lambda *_: small)
    with pytest.raises(InputError, match=f"that objective.{setting}=true takes") as refusal:
        exporting._within(run, 0, 3000, 24)
    needed = int(re.search(r"about ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    built = exporting._within(run, 0, needed, 24)[1].constants
    assert (built["WATCHING"], built["FITS"]) == (True, setting == "adapt")


def stepping(path):
    """A function of the file's inputs but for the state, which it keeps."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names, size = [x.name for x in session.get_inputs()], session.get_inputs()[-1].shape[1]

        def call(*parts):
            return session.run(["action", "next_state"], dict(zip(names, parts, strict=True)))
    else:
        program = torch.export.load(path)
        module, size = program.module(), program.example_inputs[0][-1].shape[1]

        def call(*parts):
            return [part.numpy() for part in module(*map(torch.tensor, parts))]

    state = np.zeros((1, size))

    def step(*parts):
        nonlocal state
        action, state = call(*(np.array(part, float).reshape(1, -1) for part in parts), state)
        return action[0]

    return step


FILES = [("torch", "p.pt2"), pytest.param("onnx", "p.onnx", marks=pytest.mark.slow)]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name"), FILES)
def test_other_formats_carry_a_distilled_tracker_and_its_state(
    oven, tmp_path, caplog, format, name
):
    cost = torchkrl.export_policy(oven[0], format, tmp_path / name)
    assert "distilled" in caplog.text
    assert cost["model_error_after"] < 1.25 * cost["model_error_before"]
    step = stepping(tmp_path / name)
    assert np.isnan(step([np.nan], [40])).all()
    errors, actions = OVEN.trial(step, 1)
    assert abs(errors[-20:].mean()) < OVEN.noise
    assert np.abs(np.diff(actions, axis=0, prepend=0)).max() <= MOVE


@pytest.mark.parametrize(("format", "name"), FILES)
def test_other_formats_carry_a_filter_as_the_firmware_does(briefly, tmp_path, format, name):
    torchkrl.export_policy(stored("gp_mpc_memory"), format, tmp_path / name, max_features=30)
    exported(stored("gp_mpc_memory"), tmp_path, max_features=30)
    step, firmware, x = stepping(tmp_path / name), Host(tmp_path), 0.9
    firmware.call(3, action=[0])
    for _ in range(8):
        action = step([x])
        np.testing.assert_allclose(firmware.step([x]), action, atol=0.01)
        x += 0.3 * action[0]
    assert abs(x) < 0.3


def test_off_the_data_a_policy_is_not_paid_what_the_learned_reward_guesses(
    monkeypatch,
):
    learner = Run.open(stored("gp_online"), device="cpu").learner
    agent = learner.agents[0]
    planner, data = agent.planner, agent.observer.transitions(learner.data.replica(0))
    rehearsal = Rehearsal.of(planner, data)
    given = lambda states, _: data.actions[: len(states)], data.states[:8], 1
    worst = planner.mdp(data.states, data.actions, epistemic=False).reward.min()
    assert (rehearsal.run(*given)[0].rewards > worst).any()
    monkeypatch.setattr(type(planner), "is_outside", lambda _, states: states[:, 0].isfinite())
    assert (rehearsal.run(*given)[0].rewards <= worst).all()


MUTATIONS = {
    "it hands back the action in force": (
        "asked = clamp(asked, state->command[i] - most,",
        "asked = clamp(0 * asked + state->command[i], state->command[i] - most,",
    ),
    "it ignores the setpoint": (
        "sample, k, asked);",
        "sample, k, state->x[k] + 0 * asked);",
    ),
    "it ignores the readings": ("error = apart(k, seen[k], state->x[k])", "error = 0 * seen[k]"),
    "it pushes the wrong way": ("price * error, known", "-price * error, known"),
    "its model is a tenth stronger": ("by_z[i] = AT(trend", "by_z[i] = 1.1f * AT(trend"),
    "its moves cost a fifth more": ("= MOVE_WEIGHT /", "= 1.2f * MOVE_WEIGHT /"),
    "it misses a lost reading": ("lost |= !known[i]", "lost |= 0 * !known[i]"),
}


@pytest.mark.parametrize("name", ["curve_and_limit", "heat_and_cool"])
def test_a_tracker_that_is_broken_fails_its_self_test(name, tmp_path):
    exported(STORED / "format2/trackers" / name, tmp_path)
    source = tmp_path / "controller.c"
    text = source.read_text()
    assert Host(tmp_path).selftest() == 0
    for fault, (right, wrong) in MUTATIONS.items():
        assert right in text
        source.write_text(text.replace(right, wrong))
        assert Host(tmp_path, "-O0").selftest() != 0, fault


def pressure_run(folder, reading, action=0.0, memory=1):
    """A slow pressure that spans about 5 from `reading`, and a fan that spans 2 from `action`."""
    rng = np.random.default_rng(0)
    fan = rng.uniform(0, 2, 8).repeat(40)
    pressure = lfilter([0, 3.5 / 40], [1, -39 / 40], fan) + rng.normal(0, 0.01, len(fan))
    rows = pd.DataFrame({"Pa": reading + pressure, "fan": action + fan})
    rows.to_csv(folder / "log.csv", index=False)
    log = torchkrl.Log(path=folder / "log.csv", state="Pa", action="fan", continuous=True)
    torchkrl.train(GPMPC(memory=memory), log, objective=Track(), out=folder, **QUIET)


def test_small_changes_of_large_numbers_survive_in_float(hurry, tmp_path):
    hurry()
    pressure_run(tmp_path, 101325, 500)
    exported(tmp_path, tmp_path)
    firmware, pressure, rows = Host(tmp_path), 3.0, []
    assert firmware.selftest() == 0
    for _ in range(300):
        fan = float(firmware.step([101325 + pressure], [101328.5])[0]) - 500
        pressure += (3.5 * fan - pressure) / 40
        rows.append([pressure, fan])
    pressures, fans = np.array(rows[100:]).T
    assert abs(pressures - 3.5).mean() < np.spacing(np.float32(101325)) / 2
    assert fans.std() < 0.01


@pytest.mark.parametrize(("offsets", "name"), [((1e7, 0.0), "Pa"), ((0.0, 1e6), "fan")])
def test_signals_that_a_float_cannot_resolve_are_refused(offsets, name, hurry, tmp_path):
    hurry()
    pressure_run(tmp_path, *offsets)
    with pytest.raises(InputError, match=f"'{name}' runs from .* Subtract"):
        exported(tmp_path, tmp_path)
    assert not list(tmp_path.glob("controller.*"))


def test_the_header_names_the_run_the_safe_action_and_the_statuses(oven, tmp_path):
    folder = oven[0]
    digest = hashlib.sha256((folder / "checkpoints/last.ckpt").read_bytes()).hexdigest()
    text = (folder / "controller.h").read_text()
    for part in (digest, f"gp_mpc run {folder.name},", "0.25 units of 'time'", "kept under 60"):
        assert part in text
    assert "NAN" not in re.sub(r"/\*.*?\*/", "", (folder / "controller.c").read_text())
    (tmp_path / "main.c").write_text(
        '#include "controller.h"\nstatic const float safe[] = controller_SAFE_ACTION;\n'
        "int main(void) { controller_status s = controller_PAST_LIMIT; return s + (int)safe[0]; }\n"
    )
    subprocess.run(["cc", *STRICT, "-I", folder, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == PolicyStatus.PAST_LIMIT


@needs_arm
@needs_avr
def test_the_ram_that_is_printed_covers_the_self_test(hurry, tmp_path):
    hurry()
    pressure_run(tmp_path, 0, memory=7)
    cost = exported(tmp_path, tmp_path)
    with CortexM4(tmp_path) as chip:
        chip.selftest()
        chip.reset()
    assert max(chip.ram, avr_selftest(tmp_path)[2]) <= cost["ram_bytes"]
    assert chip.flash <= cost["flash_bytes"]
