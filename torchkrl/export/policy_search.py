"""An expansion's weights, improved by the gradient of a planner's cost through its model."""

import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import States
from torchkrl.planners.trajectory.problem import Problem
from torchkrl.policies.sparse import Confined, SparseActions

# The first step changes the actions by this share of half their range, and the last by none.
STEP, MOMENTUM = 0.04, 0.7
# Of the features' mean square. Directions that move no action are left alone.
RIDGE = 1e-5


def searched(
    policy: Confined,
    problem: Problem,
    view: Callable[[States], Tensor],
    taught_on: States,
    batches: Sequence[States],
    steps: int,
) -> Iterator[Confined]:
    """The policy after each batch of starts, which it drives for so many `steps`.

    These are natural gradients: a step's length is the change of the actions in `taught_on`. Each
    start's is clipped to the median length, since one near a fall has a vast gradient.
    """
    actor = policy.controller
    assert isinstance(actor, SparseActions)
    basis, (weights,) = actor.expansion.bound()
    used, (low, high) = weights != 0, problem.bounds

    def features(states: States) -> Float[Tensor, "point feature"]:
        return basis(policy.bounds(view(states))[None])[0]

    def total_cost(states: States, own: Float[Tensor, "start feature action"]) -> Tensor:
        total = 0 * states[:, 0]
        for _ in range(steps):
            shares = ((features(states)[:, None] @ own)[:, 0].clamp(-1, 1) + 1) / 2
            actions = low + (high - low) * shares
            total, states = total + problem.cost(states, actions)[0], problem.move(states, actions)
        return total.sum()

    columns = features(taught_on)
    gram = (columns.T @ columns / len(columns)) * (used.T[:, None] & used.T[..., None])
    gram.diagonal(dim1=1, dim2=2).add_(RIDGE * columns.square().mean())
    factor, velocity = torch.linalg.cholesky(gram), 0 * weights.T
    for number, starts in enumerate(batches):
        with torch.enable_grad():
            own = weights.expand(len(starts), -1, -1).clone().requires_grad_()
            slopes = torch.autograd.grad(total_cost(starts, own), own)[0].nan_to_num(0, 0, 0) * used
        slopes = torch.linalg.solve_triangular(factor, slopes.permute(2, 1, 0), upper=False)
        lengths = slopes.norm(dim=(0, 1)) + 1e-300
        slope = (slopes * (lengths.median() / lengths).clamp(max=1)).sum(2)
        velocity = velocity.lerp(slope / (slope.norm() + 1e-300), 1 - MOMENTUM)
        step = torch.linalg.solve_triangular(factor.mT, velocity[..., None], upper=True)[..., 0].T
        weights = weights - STEP * (1 - number / len(batches)) * step
        better = copy.deepcopy(policy)
        expansion = better.controller.expansion
        expansion.assign(expansion.features, weights.sum(1)[None])
        yield better
