"""The parts of a prediction's variance that are worked out before a tracker runs."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.gp.regression import Normals
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import drawn_step_responses, run_variance

# The posterior is summed up in so many scenarios.
SCENARIOS = 3
# Draws this much nearer to the mean act linearly, so that none of them diverges.
NEAR = 1e-3
# From the posterior, for the doubt about a response.
DRAWS = 16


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


def doubt(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], horizon: int
) -> Float[Tensor, "reading"]:
    """The posterior's standard deviation of each reading's step responses, over their size."""
    responses = drawn_step_responses(model, seen, horizon, model.normals(DRAWS)).flatten(1, -2)
    variance = (responses - responses[0]).square().sum((0, 1)) / DRAWS
    return (variance / responses[0].square().sum(0)).sqrt().nan_to_num(0, 1)
