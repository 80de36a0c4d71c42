"""The tracker in torch, in Numba and in C, step for step on recorded inputs.

Feedback would hide a difference, so each gets the same readings and the same applied actions.
"""

import ast
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from chips import Host
from fits import bent_prior, linear_fit
from stored_runs import STORED
from stored_trackers import PLANTS
from test_memory import encoding

import torchkrl
from torchkrl import Policy, PolicyStatus, Space, Track
from torchkrl.envs import Task
from torchkrl.export.firmware.assembly import assemble
from torchkrl.export.firmware.header import Provenance, header
from torchkrl.export.small import Small, made_small, on_a_chip
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.posterior import as_model, with_posterior
from torchkrl.models.memory.series import Series
from torchkrl.models.observer import Observer
from torchkrl.objectives.limits import Limits
from torchkrl.policies.guard import GuardedController
from torchkrl.policies.model_based import ModelBased
from torchkrl.training.run import Run
from torchkrl.tuning.design import untuned
from torchkrl.tuning.envelope import rests_across
from torchkrl.tuning.trackers import Trackers
from torchkrl.tuning.watch import watched

CPU, PACKAGE = torch.device("cpu"), Path(torchkrl.__file__).parent
TWINS = {
    "models/numba_model.py": "model.c",
    "models/numba_filter.py": "filter.c",
    "planners/tracking/numba_qp.py": "qp.c",
    "planners/tracking/numba_ahead.py": "ahead.c",
    "planners/tracking/numba_simplex.py": "simplex.c",
    "planners/tracking/numba_economy.py": "economy.c",
    "planners/tracking/numba_prediction.py": "prediction.c",
    "planners/tracking/numba_redundancy.py": "redundancy.c",
    "planners/tracking/numba_tracker.py": "tracker.c",
    "policies/watching/numba_screening.py": "screening.c",
    "policies/watching/numba_response.py": "response.c",
    "policies/watching/numba_adaptation.py": "adaptation.c",
}
# C has the first in a file that other policies share, and needs no way in from Python.
NUMBA_ALONE = {"nearest_option", "plan_once"}


@pytest.mark.parametrize(("python", "c"), TWINS.items())
def test_twin_files_have_the_same_functions_in_the_same_order(python, c):
    tree = ast.parse((PACKAGE / python).read_bytes())
    text = (PACKAGE / "export/firmware" / c).read_text()
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert [x for x in names if x not in NUMBA_ALONE] == re.findall(
        r"^(?:static|HELPER)[\w ]* (\w+)\(", text, re.M
    )


def recording(policy, setpoints, inputs):
    """A control that holds each setpoint for 50 steps, and adds its inputs and action to a list."""

    def control(seen, time):
        inputs.append([seen, [setpoints[time // 50]], policy.step(seen, [setpoints[time // 50]])])
        return inputs[-1][-1]

    return control


def stored(name):
    """A released tracker at the chip's sizes, and its plant's answer to steps and a load."""
    learner, plant = Run.open(STORED / "format2/trackers" / name).learner, PLANTS[name]
    small, setpoints, inputs = made_small(learner, 0, 24), [*plant.setpoints, 5, 40], []
    control = recording(Policy(small.controller, learner.task, CPU), setpoints, inputs)
    plant.run(
        lambda seen, outside, time: control([seen, *outside], time), 50 * len(setpoints), 1, 75
    )
    return small, learner.task, inputs


def swing(control, steps):
    """An angle and a level, under two actions and a measured disturbance. Rows hold all five."""
    rng, (angle, level, lagged, late), rows = np.random.default_rng(steps), np.zeros(4), []
    for time in range(steps):
        seen = [*np.array([angle, level]) + rng.normal(0, 0.005, 2), np.cos(time // 35)]
        first, second = action = control(seen, time)
        rows.append([*seen, *action])
        angle += 0.1 * lagged + 0.02 * second + 0.03 * seen[2] - 0.25 * np.sin(angle)
        level, lagged, late = 0.8 * level + 0.1 * second + 0.08 * lagged, (lagged + late) / 2, first
    return torch.tensor(rows)


def tangled(name):
    """With every kind of memory, a law that bends, and limits that vary by stage."""
    levels, inputs = np.random.default_rng(0).uniform(-2, 2, (60, 2)), []
    rows = swing(lambda seen, time: levels[time // 5], 300)
    seen, series = rows[:, :3], Series.unbroken(rows[:, :2], rows[:, [3, 4, 2]], [0])
    lags = Lags(encoding(2, 2, [0]), ["room"], 1, 2, [1, 0, 0], [0.5, 0.7, 0.6])
    fit = linear_fit(lags, series, 0.01)
    fit = fit.at(fit.estimate, bent_prior(fit, 30, 0.3)).converged(5)
    model = with_posterior(as_model(fit), series)
    space = Space(["y0", "y1", "room"], [-np.inf] * 3, [np.inf] * 3, [0])
    objective = Track(outputs=["y0"], limits={"y1": [-0.8, 0.4]}, max_move=[1, None])
    task = objective.applied_to(Task(space, model.encoding.actions, disturbances=1))
    tracker = replace(
        untuned(model, task, seen, 20), held=torch.tensor([False, name == "one held"])
    )
    low = tracker.objective.limits.low
    high = tracker.objective.limits.high - torch.linspace(0, 0.1, 5)[:, None]
    mdp = replace(tracker.mdp, objective=replace(tracker.objective, limits=Limits(low, high)))
    trades = tracker.trades[: not tracker.held.any()]
    rest = rests_across(replace(tracker, mdp=mdp, trades=trades), seen)[0]
    agent = Trackers(rest).agent(np.log([0.3, 1.0, 0.2, 0.3]))
    agent = watched(replace(agent, observer=Observer(space, [])), rest, seen, False)
    agent = on_a_chip(agent, torchkrl.Transitions(*lags.along(series), *[None] * 5), 24)
    boxes, idle = (seen.aminmax(dim=0), tracker.known.bounds(CPU)), torch.zeros(2).double()
    small = Small(ModelBased([agent], idle), {}, *boxes, (seen.mean(0)[None], idle))
    swing(recording(Policy(small.controller, task, CPU), [0.2, -0.3, 0.9], inputs), 150)
    return small, task, inputs


def replayed(step, inputs):
    """With lost and wild readings among them. The first step is not told the action in force."""
    faults = {20: np.nan, 33: 9999.0, **dict.fromkeys(range(110, 116), np.inf)}
    rows = []
    applied = None
    for time, (seen, setpoint, action) in enumerate(inputs):
        given = [faults.get(time, seen[0]), *seen[1:]], setpoint
        chosen, status = step(*(np.float32(part).astype(float) for part in given), applied)
        rows.append([*np.ravel(chosen), status])
        applied = np.float32(action).astype(float)
    return np.array(rows, float)


def with_watch(small, **changes):
    """With none if there are no changes."""
    (agent,) = small.controller.agents
    agent = replace(agent, watch=replace(agent.watch, **changes) if changes else None)
    return replace(small, controller=ModelBased([agent], small.controller.idle))


def built(small, task, folder):
    with torch.no_grad():
        program = assemble(small, task)
    source = Provenance("twin", "gp_mpc", 0, "", None, "")
    (folder / "controller.h").write_text(header("controller", program, small, task, source))
    (folder / "controller.c").write_text(program.source("controller"))
    return Policy(small.controller, task, CPU), Host(folder)


def stepping(policy):
    return lambda *x: (policy.step(*x[:2], applied=x[2]), policy.status)


def assert_alike(numba, other, task, tolerance):
    span = np.subtract(task.actions.high, task.actions.low)
    misses = abs(other - numba)[:, :-1] / span
    assert (numba[:, :-1].std(0) > 0.05 * span).any()
    assert other[:, -1].tolist() == numba[:, -1].tolist()
    assert misses.max() < tolerance
    assert np.quantile(misses, 0.9) < tolerance / 200


@pytest.fixture(
    scope="module",
    params=[*((stored, name) for name in PLANTS), (tangled, "both free"), (tangled, "one held")],
    ids=lambda param: param[1],
)
def case(request):
    made, name = request.param
    with torch.no_grad():
        return made(name)


def test_the_three_agree_step_for_step(case, tmp_path):
    small, task, inputs = with_watch(case[0]), *case[1:]
    compiled, firmware = built(small, task, tmp_path)
    numba = replayed(stepping(compiled), inputs)
    assert len(set(numba[:, -1])) >= 4
    in_torch = replayed(GuardedController(small.controller, task, CPU).step, inputs)
    assert_alike(numba, in_torch, task, 1e-9)
    # The largest misses follow the wild reading, which leaves a float few digits for the rest.
    assert_alike(numba, replayed(stepping(firmware), inputs), task, 1e-3)


@pytest.mark.parametrize(("gain", "late"), [(2.5, 0), (0.5, 0), (1.0, 2)])
def test_numba_and_c_watch_and_adapt_alike(case, gain, late, tmp_path):
    """The same readings after smaller or earlier actions are those of a stronger or later plant."""
    small, task, inputs = with_watch(case[0], adapt=True), *case[1:]
    actions = np.array([row[2] for row in inputs])
    actions = actions[0] + (np.roll(actions, -late, 0) - actions[0]) / gain
    inputs = [[*row[:2], action] for row, action in zip(inputs, actions, strict=True)]
    inputs += [[inputs[-1][0], *row[1:]] for row in inputs[:80]]  # And then the sensors freeze.
    compiled, firmware = built(small, task, tmp_path)
    numba = replayed(stepping(compiled), inputs)
    assert_alike(numba, replayed(stepping(firmware), inputs), task, 1e-2)
    assert PolicyStatus.NO_RESPONSE in numba[:, -1]
    health = compiled.health
    assert gain < 1 or {*health["gain"].values(), 1 + health["dead_time_steps"]} != {1}
    for key, value in firmware.health().items():
        own = health[key]
        assert value == pytest.approx(
            list(own.values()) if isinstance(own, dict) else own, 2e-3, 1e-4
        )
