"""Constraint tightening, as in stochastic MPC: margins from the covariance along a plan."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.models.learned import LearnedDynamics
from torchkrl.objectives.limits import DEVIATIONS, Limits
from torchkrl.planners.trajectory.problem import Plan, Problem


def variance_along(problem: Problem, plan: Plan) -> Float[Tensor, "point step dim"]:
    """Of the states under the plan's own feedback, from the sensors' noise and each step's."""
    model, shape, dims = problem.dynamics, plan.actions.shape[:2], plan.states.shape[2]
    states, actions = plan.states.flatten(0, 1), plan.actions.flatten(0, 1)
    moves = problem.linearise(states, actions).unflatten(0, shape)
    closed = moves[..., :dims] + moves[..., dims:] @ plan.gains
    added = (
        problem.repeat * model.predict(states, actions).variance.unflatten(0, shape).diag_embed()
    )
    sensor = model.sensor if isinstance(model, LearnedDynamics) else states[0, :0]
    covariances = [pad(sensor, (0, dims - len(sensor))).diag().expand(len(closed), -1, -1)]
    for move, noise in zip(closed.unbind(1)[:-1], added.unbind(1), strict=False):
        covariances.append(torch.baddbmm(noise, move @ covariances[-1], move.mT))
    return torch.stack(covariances, 1).diagonal(0, 2, 3)


def tightened(
    problem: Problem, limits: Limits, plan: Plan
) -> Float[Tensor, "point side=2 step dim"]:
    """Where the walls begin at each step: a margin inside the limits, and then their own width."""
    size = limits.low.shape[1]
    margins = (DEVIATIONS * variance_along(problem, plan).sqrt()).nan_to_num(math.inf)
    # Where an unstable plant saturates its actions, the variance grows without bound.
    margins = margins.minimum(problem.spread) + problem.cost.wall_width
    stages = problem.repeat * torch.arange(problem.horizon, device=margins.device)
    low, high = limits.tightened(margins[..., :size], stages)
    more = 0, margins.shape[2] - size
    return torch.stack([pad(low, more, value=-math.inf), pad(high, more, value=math.inf)], 1)
