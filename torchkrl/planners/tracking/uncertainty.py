"""The parts of a prediction's variance that are worked out before a tracker runs."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.gp.regression import Normals
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import (
    STEP_SHARE,
    drawn_step_responses,
    run_variance,
    step_responses,
)

# The posterior is summed up in so many scenarios.
SCENARIOS = 3
# Draws this much nearer to the mean act linearly, so that none of them diverges.
NEAR = 1e-3
# From the posterior, for the doubt about a response.
DRAWS = 16
# Switching is too quick for the response to count for more steps than these after the dead time.
RIPPLE_STEPS = 5


def scenarios(
    model: LearnedDynamics,
    seen: Float[Tensor, "observed"],
    horizon: int,
    spread: Float[Tensor, "reading"],
    limited: Bool[Tensor, "reading"],
) -> Normals:
    """The posterior's principal directions, by their effect on the limited readings' responses.

    Each is one standard deviation long, so the squares of their effects add up to a variance.
    """
    mean = model.normals(0)
    if not (model.draw_size and limited.any()):
        return mean[:0]
    axes = model.axes()
    responses = drawn_step_responses(model, seen, horizon, NEAR * torch.cat([mean, axes]))
    effects = ((responses[1:] - responses[0]) / spread)[..., limited].flatten(1)
    return torch.linalg.svd(effects, full_matrices=False).U[:, :SCENARIOS].T @ axes


def noise_variance(
    model: LearnedDynamics, seen: Float[Tensor, "observed"]
) -> Float[Tensor, "reading"]:
    """What the process noise and the load add to the readings before feedback can answer it."""
    return run_variance(model, seen, min(model.dead_times[: len(model.typical_actions)]) + 1)


def ripple(model: LearnedDynamics, seen: Float[Tensor, "observed"]) -> Float[Tensor, "reading"]:
    """How far the readings can swing about their plan, where actions switch between levels.

    Error diffusion adds to an action the changes of a residue, which is within half a gap.
    """
    if not (choices := model.encoding.actions.choices):
        return seen.new_zeros(model.readings)
    levels = seen.new_tensor(choices).reshape(len(choices), -1).sort(0).values
    gaps = (levels.diff(dim=0).amax(0) / (levels[-1] - levels[0])).nan_to_num(0)
    steps = step_responses(model, seen, model.longest_dead_time + RIPPLE_STEPS) / STEP_SHARE
    return gaps / 2 @ pad(steps, (0, 0, 2, 0)).diff(2, dim=2).abs().sum(2).amax(0)


def doubt(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], horizon: int
) -> Float[Tensor, "reading"]:
    """The posterior's standard deviation of each reading's step responses, over their size."""
    responses = drawn_step_responses(model, seen, horizon, model.normals(DRAWS)).flatten(1, -2)
    variance = (responses - responses[0]).square().sum((0, 1)) / DRAWS
    return (variance / responses[0].square().sum(0)).sqrt().nan_to_num(0, 1)
