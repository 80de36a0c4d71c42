"""What a tracking controller is predicted to do, beside a PID and a PI at the same margins.

Its draws from the posterior and its trials are others than those that tuning saw.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.compiled import is_compilable
from torchkrl.records import record
from torchkrl.tuning.cautions import cautions
from torchkrl.tuning.design import Design
from torchkrl.tuning.envelope import Envelope, Linearised
from torchkrl.tuning.foresight import PreviewTrial, on_profile, under_tariff, without_freedom
from torchkrl.tuning.linear import Array
from torchkrl.tuning.margins import Closed, largest_singular_values
from torchkrl.tuning.pid import Pids
from torchkrl.tuning.plants import posterior_plants
from torchkrl.tuning.trackers import Trackers
from torchkrl.tuning.trials import Outcome, Trials, driven_by

# A response has settled within this share of its step, and rises from the first to the second.
BAND, RISE = 0.05, (0.1, 0.9)
# A rival is as good if its error is at most this many times ours.
AS_GOOD = 1.05
# A limit's margin is worth a warning at so many deviations of the sensor's noise.
WIDE_MARGIN = 5.0
# A margin's range leaves out this share of the draws at each end.
TAIL = 0.025
# The summary's keys for each rival: our error over its own, and whether it is as good.
RIVALS = {"pid": ("pid_error_ratio", "pid_is_as_good"), "pi": ("error_ratio", "pi_is_as_good")}
# The most draws that are tried for a tracker that is not compiled.
SLOW_TRIALS = 3


def step_measures(response: Float[Tensor, "step *batch"]) -> dict[str, Tensor]:
    """Of a response that should go from 0 to 1. A time that is never reached is infinite."""

    def first(reached: Tensor) -> Tensor:
        return (~reached).cumprod(0).sum(0).double().masked_fill(~reached.any(0), torch.inf)

    inside = ((response - 1).abs() <= BAND).flip(0).cumprod(0).flip(0).bool()
    return {
        "rise_steps": (first(response >= RISE[1]) - first(response >= RISE[0])).nan_to_num(
            torch.inf, torch.inf
        ),
        "overshoot_percent": 100 * (response.amax(0) - 1).clamp(min=0),
        "settling_steps": first(inside),
    }


def _figure(*value_low_high: Any) -> dict[str, float | None]:
    """None is never, or no bound."""
    pairs = zip(("value", "low", "high"), map(float, value_low_high), strict=True)
    return {key: x if math.isfinite(x) else None for key, x in pairs}


def _ends(means: Array, draws: Array) -> tuple[Array, Array]:
    """The range over the first axes, which holds all means."""
    ordered, count = np.sort(draws, 0), int(TAIL * len(draws))
    return np.minimum(ordered[count], means.min(0)), np.maximum(ordered[-1 - count], means.max(0))


@record("controller_report")
class ControllerReport:
    """Trials of each controller on the model's mean, and then on draws from its posterior.

    `frequencies` are in radians a step.
    """

    summary: dict[str, Any]
    outputs: list[int]
    readings: Float[Tensor, "controller step plant output"]
    actions: Float[Tensor, "controller step plant output action"]
    setpoints: Float[Tensor, "step output"]
    load_from: int
    controllers: Sequence[str] = ("gp_mpc", "pi")
    frequencies: Float[Tensor, "frequency"] | None = None
    sensitivities: Float[Tensor, "controller value_low_high=3 frequency"] | None = None
    profile: PreviewTrial | None = None
    tariff: PreviewTrial | None = None

    def warnings(self) -> list[str]:
        return cautions(self.summary)


def margins_of(envelope: Envelope, control: Linearised) -> tuple[dict[str, Any], Array]:
    """A controller's entry in the summary, and its sensitivity at the first rest's frequencies."""
    found: list[list[dict[str, Array]]] = [[], []]
    for rest, *responses in zip(envelope.rests, envelope.means, envelope.draws, strict=True):
        for own, response in zip(found, responses, strict=True):
            loops = Closed(control(rest), response)
            curves = [
                np.interp(envelope.rests[0].frequencies, rest.frequencies, curve)
                for curve in largest_singular_values(loops.scaled[0])
            ]
            margins = {key: x[0] for key, x in loops.margins(rest.back).items()}
            own.append(margins | {"curve": np.array(curves)})
    means, draws = ({key: np.concatenate([x[key] for x in own]) for key in own[0]} for own in found)
    curve = means["curve"].max(0), *_ends(means.pop("curve"), draws["curve"])
    entry: dict[str, Any] = {"chance_stable": float(np.isfinite(draws["sensitivity_peak"]).mean())}
    for key, values in means.items():
        worst = values.max() if key in ("sensitivity_peak", "lower_gain_margin") else values.min()
        entry[key] = _figure(worst, *_ends(values, draws[key]))
    return entry, np.array(curve)


def _loops(pids: Pids, settings: Array, scales: Float[Tensor, "observed"]) -> list[dict[str, Any]]:
    """As they are typed in."""
    tracker, terms = pids.rest.tracker, pids.terms(settings)._asdict()
    encoding, (low, high), found = tracker.model.encoding, tracker.bounds, []
    for loop, (dim, axis) in enumerate(zip(*pids.pairs[:2], strict=True)):
        own = {key: float(x[0, loop]) for key, x in terms.items()}
        own = own if pids.derivative else {key: own[key] for key in ("gain", "integral_steps")}
        own["gain"] /= float(scales[dim])
        own["proportional_band"] = float((high - low)[axis]) / abs(own["gain"])
        found.append(
            {"output": encoding.space.names[dim], "action": encoding.actions.names[axis]} | own
        )
    return found


def _measures(trials: Trials, outcome: Outcome, row: int, scale: Tensor) -> dict[str, Any]:
    """Of one output's step. Each is the mean's, with its range over the draws."""
    dim = trials.tracker.objective.reward.outputs[row]
    error, step = outcome.errors[:, 0, :, row, dim], trials.goal[dim] - trials.starts[row, dim]
    found = step_measures(1 + error[trials.stepped] / step)
    found["offset"] = scale * error[-trials.segment // 4 :].mean(0).abs()
    found["chatter_percent"] = 100 * trials.chatter(outcome)[0].amax(1)
    found["mean_error"] = scale * error[trials.stepped.start :].abs().mean(0)
    return {key: _figure(x[0], x.min(), x.max()) for key, x in found.items()}


def predict_trials(
    design: Design, seen: Float[Tensor, "row observed"], scales: Float[Tensor, "observed"]
) -> ControllerReport:
    """In the user's units, of which there are `scales` in each of the model's."""
    search, tuning, rests = design.search, design.tuning, design.search.envelope.rests
    tracker = design.agent.planner
    assert isinstance(tracker, Tracker)
    model, outputs, trials = (
        tracker.model,
        tracker.objective.reward.outputs,
        Trials.of(tracker, seen),
    )
    envelope = Envelope(rests, posterior_plants(model, effort().report_draws, timing=design.timing))
    draws = effort().report_trials
    if not is_compilable(design.agent):  # Its trials run in torch, and take far longer.
        draws = min(draws, SLOW_TRIALS)
    plants, names = envelope.plants.some(slice(1 + draws)), model.encoding.space.names
    summary: dict[str, Any] = {"steps": {}, "horizon": tracker.horizon}
    margins = {"gp_mpc": margins_of(envelope, Trackers(rests[0]).linearised(tuning.settings[None]))}
    outcomes = {"gp_mpc": trials.run(driven_by(design.agent), 1, plants)}
    rivals = {}
    for name, (ratio, as_good) in RIVALS.items():
        pids = Pids(rests[0], derivative=name == "pid")
        rival = search.best(pids, search.screened(pids))[0]
        summary |= {name: [], ratio: None, as_good: False}
        if rival.bound < math.inf:
            settings = rival.settings[None]
            margins[name] = margins_of(envelope, pids.linearised(settings))
            rivals[name] = pids.start(settings)
            outcomes[name] = trials.run(rivals[name], 1, plants)
            ours, theirs = (float(trials.error(outcomes[x])[0, 0]) for x in ("gp_mpc", name))
            summary |= {name: _loops(pids, settings, scales), ratio: ours / max(theirs, 1e-300)}
            summary[as_good] = theirs <= AS_GOOD * ours

    own = range(len(outputs))
    starts, goal = (
        part * scales[outputs] for part in (trials.starts[own, outputs], trials.goal[outputs])
    )
    errors = (
        torch.stack([x.errors[:, 0, :, own, outputs] for x in outcomes.values()]) * scales[outputs]
    )
    misses = errors[0, trials.stepped][-trials.segment // 4 :, 0].mean(0).abs()
    for row, dim in enumerate(outputs):
        summary["steps"][names[dim]] = {"from": float(starts[row]), "to": float(goal[row])} | {
            name: _measures(trials, each, row, scales[dim]) for name, each in outcomes.items()
        }
    resting = tracker.resting_margin
    wide = tracker.objective.limits.limited & (resting > WIDE_MARGIN * tracker.sensor.sqrt())
    pairs = zip(names, (resting * scales[: len(resting)]).tolist(), strict=True)
    summary |= {
        "margins": {name: entry for name, (entry, _) in margins.items()},
        "max_sensitivity": search.max_sensitivity,
        "allowed_sensitivity": tuning.bound if tuning.bound < math.inf else None,
        "caution": design.caution,
        "misses": {names[dim]: float(miss) for dim, miss in zip(outputs, misses, strict=True)},
        "held_actions": list(compress(model.encoding.actions.names, tracker.held)),
        "wide_margins": dict(compress(pairs, wide)),
    }
    ahead = {"profile": on_profile(design.agent, trials, rivals.get("pid"), scales)}
    if tracker.objective.band is not None and tracker.objective.prices is not None:
        ahead["tariff"] = under_tariff(design.agent, trials, scales)
    summary["ahead"] = {name: entry for name, (entry, _) in ahead.items()}
    summary["without_freedom"] = without_freedom(trials)
    times = torch.arange(errors.shape[1], device=goal.device)[:, None]
    setpoints = starts.where(times < trials.stepped.start, goal)
    return ControllerReport(
        summary,
        outputs,
        errors + setpoints[:, None],
        torch.stack([each.actions[:, 0] for each in outcomes.values()]),
        setpoints,
        trials.stepped.stop,
        list(outcomes),
        goal.new_tensor(rests[0].frequencies),
        goal.new_tensor(np.array([curve for _, curve in margins.values()])),
        *(trial for _, trial in ahead.values()),
    )
