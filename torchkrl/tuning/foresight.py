"""What knowing the future gains a tracker: on a profile and under a tariff, in its model's mean."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States, rollout
from torchkrl.envs import Task
from torchkrl.models.tables import Array
from torchkrl.planners.tracking.tables import Ahead
from torchkrl.policies.agent import Agent
from torchkrl.policies.compiled import CompiledTracker, holding
from torchkrl.records import record
from torchkrl.spaces import as_array
from torchkrl.tuning.trackers import without_own_parts
from torchkrl.tuning.trials import FARTHEST, Start, Trials

# From the observation, the step and the last action.
Control = Callable[[States, int, Controls], Controls]

# The tariff's dear half costs so many times the declared prices. Of its periods, the first only
# fills whatever the plant can store.
DEAR, PERIODS = 2.0, 3


@record("preview_trial")
class PreviewTrial:
    """One output and one action, under each of the `controllers`.

    `given` is the profile, or the factor on the prices.
    """

    output: int
    action: int
    given: Float[Tensor, "step"]
    controllers: list[str]
    readings: Float[Tensor, "controller step"]
    actions: Float[Tensor, "controller step"]


def _run(trials: Trials, control: Control, steps: int) -> tuple[States, Controls]:
    """The readings and the actions, from rest at the first output's start and with no noise."""
    tracker, start = trials.tracker, trials.starts[:1]
    model, taken = tracker.model, [holding(tracker, start)]
    far = FARTHEST * tracker.objective.reward.spread

    def effects(states: States, time: int) -> Controls:
        taken.append(control(model.seen(states), time, taken[-1]))
        return model.effects(taken[-1])

    def move(states: States, acting: Controls) -> States:
        return model.after(
            states, acting, model.change(states, acting).nan_to_num(0).clamp(-far, far)
        )

    path = rollout(move, effects, model.at_rest(start, model.effects(taken[0])), steps).states
    return path[:-1, 0, : model.readings], torch.cat(taken[1:])


def _tracking(agent: Agent, setpoints: Array, ahead: Callable[[int], Ahead]) -> Control:
    task = Task(agent.observer.observations, agent.planner.mdp.dynamics.spaces()[1])
    tracker = CompiledTracker(replace(without_own_parts(agent), watch=None), task)

    def control(seen: States, time: int, last: Controls) -> Controls:
        given = as_array(seen), setpoints[time], as_array(last)
        return seen.new_tensor(tracker.step(*given, ahead(time))[0])

    return control


def _feeding_back(start: Start, profile: Float[Tensor, "step output"]) -> Control:
    control = None

    def fed(seen: States, time: int, last: Controls) -> Controls:
        nonlocal control
        control = control or start(last)
        return control(seen, profile[time, None])

    return fed


def on_profile(
    agent: Agent, trials: Trials, pid: Start | None, scales: Float[Tensor, "observed"]
) -> tuple[dict[str, Any], PreviewTrial]:
    """The report's first step as a ramp, a soak, and a ramp back. Returns the mean errors."""
    model, outputs = trials.tracker.model, trials.tracker.objective.reward.outputs
    dim, part, none = outputs[0], trials.segment // 3, Ahead.of()
    shares = np.interp(np.arange(5 * part), part * np.arange(1, 5), [0, 1, 1, 0])
    profile = trials.starts[0, outputs].lerp(
        trials.goal[outputs], scales.new_tensor(shares)[:, None]
    )
    rows = as_array(profile)
    controls = {
        "ahead": _tracking(agent, rows, lambda time: none._replace(profile=rows[time:])),
        "step_by_step": _tracking(agent, rows, lambda _: none),
    } | ({"pid": _feeding_back(pid, profile)} if pid else {})
    runs = [_run(trials, control, len(rows)) for control in controls.values()]
    readings, actions = map(torch.stack, zip(*runs, strict=True))
    errors = model.wrapped(readings - trials.goal)[..., dim] + trials.goal[dim] - profile[:, 0]
    axis = int(trials.tracker.shares(actions[0]).std(0).argmax())
    given, errors = profile[:, 0] * scales[dim], errors * scales[dim]
    entry = {"output": model.encoding.space.names[dim], "ramp_steps": part}
    found = dict(zip(controls, errors.abs().mean(1).tolist(), strict=True))
    trial = PreviewTrial(dim, axis, given, list(controls), given + errors, actions[..., axis])
    return entry | {"mean_error": found}, trial


def under_tariff(
    agent: Agent, trials: Trials, scales: Float[Tensor, "observed"]
) -> tuple[dict[str, Any], PreviewTrial]:
    """In the declared band, with prices that are dear in the second half of each horizon."""
    tracker, outputs = trials.tracker, trials.tracker.objective.reward.outputs
    declared, period = tracker.ahead, 2 * (tracker.horizon // 2)
    factors = np.where(np.arange((PERIODS + 1) * period) % period < period // 2, 1.0, DEAR)
    tariff, steps = factors[:, None] * declared.prices, PERIODS * period
    setpoints = np.tile(as_array(trials.goal[outputs]), (steps, 1))

    def knowing(rows: int) -> Control:
        return _tracking(agent, setpoints, lambda t: declared._replace(prices=tariff[t : t + rows]))

    controls = {"ahead": knowing(period), "step_by_step": knowing(1)}
    runs = [_run(trials, control, steps) for control in controls.values()]
    readings, actions = (torch.stack(part)[:, period:] for part in zip(*runs, strict=True))
    paid = actions * actions.new_tensor(tariff[period:steps])
    dim = outputs[int(np.isnan(declared.band_low[0]).argmin())]
    axis, given = int(paid[0].abs().sum(0).argmax()), scales.new_tensor(factors[period:steps])
    entry = {"dear": DEAR, "dear_steps": period // 2}
    costs = dict(zip(controls, paid.sum(2).mean(1).tolist(), strict=True))
    shown = readings[..., dim] * scales[dim], actions[..., axis]
    return entry | {"cost_of_a_step": costs}, PreviewTrial(dim, axis, given, list(controls), *shown)


def without_freedom(trials: Trials) -> list[str]:
    """The actions whose price or preferred value nothing can act on."""
    tracker, goal = trials.tracker, trials.tracker.objective
    declared = torch.zeros_like(tracker.held)
    declared |= goal.prices is not None and goal.prices != 0
    declared |= goal.preferred is not None and goal.preferred.isfinite()
    bound = ~tracker.trades.any(0) & (goal.band is None)
    return list(compress(tracker.model.encoding.actions.names, declared & bound))
