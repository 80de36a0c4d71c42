"""Finding trials in which the actions only answered the readings, as at one setpoint.

Such rows cannot tell the plant from the controller. Under loads, their best fit is the controller's
inverse, whose gain has the wrong sign.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.models.description import describe
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.response import Linear

# A controller is taken to be linear in so many past rows. Shorter stretches are too easy to fit.
PAST, ROWS_PER_WEIGHT = 4, 6
# It is feedback alone if the readings explain each action's largest surprise down to this share.
UNEXPLAINED = 0.5
# Of an action's deviation. Smaller surprises are rounding.
ROUNDING = 1e-5
# Of a response's first step. Less than this is no gain at rest, or no more to come.
NOTHING = 0.1


def unexplained_part(
    targets: Float[Tensor, "row target"], columns: Float[Tensor, "row column"]
) -> Float[Tensor, "target"]:
    """The largest residual of least squares on these columns and a constant."""
    targets, columns = (each - each.mean(0) for each in (targets, columns))
    columns = columns / (columns.std(0) + 1e-100)
    return (targets - columns @ (torch.linalg.pinv(columns, rtol=1e-8) @ targets)).abs().amax(0)


def _is_feedback(readings: Tensor, actions: Tensor) -> bool:
    if len(actions) < ROWS_PER_WEIGHT * (PAST + 1) * (readings.shape[1] + actions.shape[1]):
        return False
    seen, taken = (each.unfold(0, PAST + 1, 1) for each in (readings, actions))
    now, past = taken[..., -1], taken[..., :-1].flatten(1)
    surprise = unexplained_part(now, past)
    left = unexplained_part(now, torch.cat([past, seen.flatten(1)], 1))
    moved = surprise > ROUNDING * now.std(0) + 1e-100
    return bool(moved.any() and (left < UNEXPLAINED * surprise)[moved].all())


def feedback_only(data: Transitions) -> Bool[Tensor, "row"]:
    """One replica's rows in unbroken stretches of that kind."""
    ends = ((~data.continues).nonzero()[:, 0] + 1).tolist()
    found = torch.zeros_like(data.valid)
    for first, end in zip([0, *ends], ends, strict=False):
        found[first:end] = _is_feedback(data.states[first:end], data.actions[first:end])
    return found


def is_controller(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], inputs: list[int]
) -> bool:
    """Whether a model in which these inputs act at once may be a controller's inverse.

    With integral action that has no gain at rest, and with proportional action alone no lag.
    """
    point = model.at_rest(seen[None]), model.typical_actions[None]
    first = Linear.of(model, *point).b[0, 0, : model.readings][:, inputs]
    strongest = (first.abs() / (model.typical_change[:, None] + 1e-100)).argmax(0, keepdim=True)
    found = describe(model, *point)
    last = found.gain[0].where(found.integrations == 0, torch.inf)[:, inputs]
    shares = (last / first).gather(0, strongest)
    return bool(((shares.abs() < NOTHING) | ((shares - 1).abs() < NOTHING)).any())
