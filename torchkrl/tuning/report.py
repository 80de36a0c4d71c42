"""What a tracking controller is predicted to do, beside a PI tuned on the same model."""

from itertools import compress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.records import record
from torchkrl.tuning.pi import tuned_pi
from torchkrl.tuning.trials import Trials, driven_by, posterior_plants

CONTROLLERS = ("gp_mpc", "pi")
# A response has settled within this share of its step, and rises from the first to the second.
BAND, RISE = 0.05, (0.1, 0.9)
# The PI is as good if its error is at most this many times ours.
AS_GOOD = 1.05
# An offset of this share of the step is a failure to follow.
LOST = 0.2
# A limit's margin is worth a warning at so many deviations of the sensor's noise.
WIDE_MARGIN = 5.0
# Each figure's range is over so many draws from the posterior.
DRAWS = 19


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


def _spread(values: Float[Tensor, "plant"]) -> dict[str, float | None]:
    """The model's own figure, and the range over its draws. None is never."""
    figures = {"value": values[0], "low": values.min(), "high": values.max()}
    return {key: float(x) if x.isfinite() else None for key, x in figures.items()}


@record("controller_report")
class ControllerReport:
    """Trials of both controllers on the model's mean, and then on draws from its posterior."""

    summary: dict[str, Any]
    outputs: list[int]
    readings: Float[Tensor, "controller=2 step plant output"]
    actions: Float[Tensor, "controller=2 step plant output action"]
    setpoints: Float[Tensor, "step output"]
    load_from: int

    def warnings(self) -> list[str]:
        said = [
            f"The data shows no effect of {name!r} on what is controlled, so the controller leaves "
            "it where it was put. If it has one, log larger steps of it."
            for name in self.summary.get("held_actions", ())
        ]
        said += [
            f"The controller keeps {name!r} up to {margin:.3g} inside its limit, since the data "
            "shows disturbances that were not measured. To rest nearer, log a time without them."
            for name, margin in self.summary.get("wide_margins", {}).items()
        ]
        for name, step in self.summary["steps"].items():
            offset = step["gp_mpc"]["offset"]
            if offset["high"] > LOST * abs(step["to"] - step["from"]) > 0:
                where = (
                    "its model"
                    if offset["value"] == offset["high"]
                    else "a model that fits the data too"
                )
                said.append(
                    f"In {where}, the controller leaves {name!r} {offset['high']:.3g} from a "
                    f"setpoint of {step['to']:.4g}. Check that the actions can reach all setpoints "
                    "together, and log more data near them."
                )
        return said


def predict_trials(
    agent: Agent, seen: Float[Tensor, "row observed"], scales: Float[Tensor, "observed"]
) -> ControllerReport:
    """In the user's units, of which there are `scales` in each of the model's."""
    tracker = agent.planner
    assert isinstance(tracker, Tracker)
    pi = tuned_pi(trials := Trials.of(tracker, seen))
    model, outputs = tracker.model, tracker.objective.reward.outputs
    plants = posterior_plants(model, DRAWS)
    names = model.encoding.space.names
    own = range(len(outputs))
    outcomes = [
        trials.run(control, 1, plants) for control in (driven_by(agent), pi.control(trials))
    ]
    starts, goal = trials.starts[own, outputs], trials.goal[outputs]
    errors = torch.stack([each.errors[:, 0, :, own, outputs] for each in outcomes])
    starts, goal, errors = (part * scales[outputs] for part in (starts, goal, errors))
    steps: dict[str, Any] = {}
    for row, dim in enumerate(outputs):
        steps[names[dim]] = {"from": float(starts[row]), "to": float(goal[row])}
        for name, error, outcome in zip(CONTROLLERS, errors[..., row], outcomes, strict=True):
            found = step_measures(1 + error[trials.stepped] / (goal - starts)[row])
            found["offset"] = error[-trials.segment // 4 :].mean(0).abs()
            found["chatter_percent"] = 100 * trials.chatter(outcome)[0].amax(1)
            found["mean_error"] = error[trials.stepped.start :].abs().mean(0)
            steps[names[dim]][name] = {key: _spread(values) for key, values in found.items()}
    ours, theirs = (float(trials.error(each)[0, 0]) for each in outcomes)
    actions, (low, high) = model.encoding.actions.names, tracker.bounds
    gains = [
        {
            "output": names[dim],
            "action": actions[axis],
            "gain": float(gain / scales[dim]),
            "integral_steps": float(time),
            "proportional_band": float(
                ((high - low)[axis] * scales[dim] / gain.abs()).nan_to_num()
            ),
        }
        for dim, axis, gain, time in zip(*pi, strict=True)
    ]
    summary = {"steps": steps, "pi": gains, "error_ratio": ours / max(theirs, 1e-300)}
    summary |= {"pi_is_as_good": theirs <= AS_GOOD * ours, "horizon": tracker.horizon}
    summary["held_actions"] = list(compress(actions, tracker.held))
    margins = tracker.resting_margin
    wide = tracker.objective.limits.limited & (margins > WIDE_MARGIN * tracker.sensor.sqrt())
    pairs = zip(names, (margins * scales[: len(margins)]).tolist(), strict=True)
    summary["wide_margins"] = dict(compress(pairs, wide))
    times = torch.arange(errors.shape[1], device=goal.device)[:, None]
    setpoints = starts.where(times < trials.stepped.start, goal)
    taken = torch.stack([each.actions[:, 0] for each in outcomes])
    return ControllerReport(
        summary, outputs, errors + setpoints[:, None], taken, setpoints, trials.stepped.stop
    )
