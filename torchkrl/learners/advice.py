"""Where a log cannot settle the model: which gains are in doubt, and what test would show them."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task, Transitions
from torchkrl.learners.feedback import feedback_only
from torchkrl.models.description import Description
from torchkrl.models.memory.free_run import STEP_SHARE, run_variance
from torchkrl.models.model import Model

# A gain is in doubt if its range is wider than this share of it. A weak input's is set against
# the second share of the strongest one's.
WIDE, WEAK = 1.0, 0.5
# Inputs moved together if the others leave less than this share of one's variance.
OWN_SHARE = 0.05
# In fewer rows, a lag under a load can pass for an integrator.
INTEGRATOR_ROWS = 200
# A test should give the gain to about this share, and hold each level for so many lags. A
# well-sampled plant has a lag of about the third, in rows.
AIM, LAGS_HELD, UNKNOWN_LAG = 0.1, 4, 10
FEWEST_STEPS, MOST_STEPS, LEAST_SHARE = 4, 20, 0.05


def _partners(inputs: Float[Tensor, "row input"], which: int) -> list[int]:
    """The other inputs that this one moved with, if it hardly moved on its own."""
    centred = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-100)
    others = centred.index_fill(1, inputs.new_tensor([which]).long(), 0)
    weights = torch.linalg.pinv(others, rtol=1e-6) @ centred[:, which]
    alone = (centred[:, which] - others @ weights).var() > OWN_SHARE
    return [] if alone else (weights.abs() > 0.1).nonzero()[:, 0].tolist()


def _test(
    model: Model,
    found: Description,
    pair: tuple[int, int],
    span: float,
    data: Transitions,
    answered: bool,
) -> str:
    """Enough steps, and large enough ones, to stand out from the noises that the log shows.

    An even beat would let a dead time pass for a longer one with the other sign.
    """
    (low, high), name = found.gain[1:, *pair].tolist(), model.dynamics.input_names[pair[1]]
    rows, signed = len(data.states), low * high > 0 and not answered
    # Where the gain is in doubt, so is a short lag.
    lag = max(min(float(found.lag[0, *pair]), rows / LAGS_HELD) * signed, UNKNOWN_LAG)
    held = math.ceil(float(found.dead_time[2, *pair]) + LAGS_HELD * lag)
    wander = float(run_variance(model.dynamics, data.states.mean(0), held)[pair[0]].sqrt())
    effect = min(abs(low), abs(high)) * held ** float(found.integrations[pair]) * span * signed
    # The share of the range that would do in one step. Where that is unknown, the most is asked.
    needed = 2 * wander / (AIM * effect) if wander < effect < math.inf else 1e3
    share = min(max(needed / FEWEST_STEPS**0.5, LEAST_SHARE), STEP_SHARE)
    count = math.ceil(min(max((needed / share) ** 2, FEWEST_STEPS), MOST_STEPS))
    said = (
        f"step {name!r} alone up and down by {share * span:.2g}, {count} times, and hold each "
        f"step for an uneven {held} to {2 * held} rows"
    )
    if step := model.sample_time:
        said += f" (a time of {held * step:.3g} to {2 * held * step:.3g})"
    drifts = found.unstable[pair] or found.integrations[pair]
    return said + ". If the plant runs away, add those steps to its controller's" * bool(drifts)


def unsettled(model: Model, found: Description, task: Task, rows: Transitions) -> list[str]:
    """A warning for each input whose effect on an output, or else on any reading, is in doubt."""
    dynamics, data = model.dynamics, model.observer.transitions(rows)
    readings = task.tracking.outputs if task.tracking else range(dynamics.readings)
    inputs = torch.cat(
        [dynamics.encoding.of_actions(data.actions), data.states[:, dynamics.readings :]], 1
    )
    spans, actions, names = (
        inputs.amax(0) - inputs.amin(0),
        len(dynamics.typical_actions),
        dynamics.input_names,
    )
    if not dynamics.encoding.one_hot:
        spans[:actions] = torch.stack(task.actions.bounds(spans.device)).diff(dim=0)[0]
    # An integrator's slope counts for as long as it takes to build up.
    reach = (
        spans
        * (found.dead_time[2] + found.lag[0].clamp(max=len(inputs)) + 10) ** found.integrations
    )
    effects, widths = found.gain[0].abs() * reach, (found.gain[2] - found.gain[1]) * reach
    moved = (data.states.amax(0) - data.states.amin(0))[: dynamics.readings, None]
    doubts = widths / effects.maximum(WEAK * effects.amax(1, True)).maximum(moved)
    slow = (found.integrations > 0) & dynamics.loaded[:, None] & (len(inputs) < INTEGRATOR_ROWS)
    doubts = (
        doubts.masked_fill(slow, math.inf)
        .nan_to_num(math.inf)
        .where(moved > 0, 0.0)[list(readings)]
    )
    answered, said = not task.feedthrough and bool(feedback_only(data).all()), []
    for which, (doubt, row) in enumerate(zip(*doubts.max(0), strict=True)):
        is_action, pair = which < actions, (readings[int(row)], which)
        if not spans[which] or doubt <= WIDE:
            continue
        cause = ""
        if partners := _partners(inputs, which) * (not dynamics.encoding.one_hot):
            cause = f" It moved together with {' and '.join(repr(names[i]) for i in partners)}."
        elif answered and is_action:
            cause = " It only answered the readings, as it does while the setpoint stays the same."
        elif slow[pair]:
            cause = " That is a slope, but so short a log cannot tell an integrator from a lag."
        test = f"log a time in which {names[which]!r} moves more, and on its own"
        if is_action:
            test = _test(model, found, pair, float(spans[which]), data, answered)
        low, high = model.in_own_units(found).gain[1:, *pair].tolist()
        said.append(
            f"The log cannot settle how {names[which]!r} moves {model.states[pair[0]]!r}: the gain "
            f"may be anything from {low:.3g} to {high:.3g}.{cause} To settle it, {test}."
        )
    return said
