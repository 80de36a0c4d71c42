"""A user's own cost term, added to the compiled tracker's quadratic programme from torch."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import derivatives
from torchkrl.models.tables import Array
from torchkrl.objectives.cost_term import StateCost
from torchkrl.planners.tracking.tables import Problem, Programme, Work


def own_cost(
    cost: StateCost,
    problem: Problem,
    origin: Float[Tensor, "reading"],
    x: Array,
    plan: Array,
    surplus: Array,
    work: Work,
    programme: Programme,
) -> Callable[[], None]:
    """A function that adds the term's second-order model, with no negative curvature.

    The problem must sample every step. `surplus` is that of a `Scratch`.
    """
    low, high = cost.model.encoding.actions.bounds(origin.device)
    spread, size, steps = origin.new_tensor(problem.spread), len(origin), len(problem.block_of)
    scale, offset = torch.cat([spread, high - low]), torch.cat([origin, low])
    entries = problem.block_of[:, None] * len(low) + np.arange(len(low))

    def slope(points: Tensor) -> Tensor:
        total = cost(*(offset + scale * points).tensor_split([size], 1)).sum() + 0 * points.sum()
        return torch.autograd.grad(total, points, create_graph=True)[0]

    def add() -> None:
        # Each step's readings and shares, as affine functions of the plan.
        now = np.pad(x[None, :size, None], ((0, 0), (0, 0), (len(plan), 0)))
        readings = np.concatenate([now, work.sampled[: steps - 1]]) / problem.spread[:, None]
        shares = np.column_stack([np.diag(1 / np.resize(1 + surplus, len(plan))), plan])[entries]
        affine = origin.new_tensor(np.concatenate([readings, shares], 1))
        slopes, curvatures = derivatives(slope, affine[..., -1])
        values, vectors = torch.linalg.eigh(curvatures.nan_to_num(0, 0, 0))
        roots = values.clamp(min=0).sqrt()[..., None] * (vectors.mT @ affine[..., :-1])
        hessian = (roots.mT @ roots).sum(0).cpu().numpy()
        programme.hessian[:] += hessian[np.tril_indices(len(plan))] / 2
        programme.slope[:] += (slopes[:, None] @ affine[..., :-1]).sum((0, 1)).cpu().numpy() / 2

    return add
