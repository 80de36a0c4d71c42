"""The firmware's tables for a policy that is a kernel expansion."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.export.firmware.program import Program
from torchkrl.policies.sparse import Confined, GreedyQ

# With more readings and actions than this, the model that bridges a lost reading is linear.
MOST_FOR_PRODUCTS = 7


def add_expansion(program: Program, policy: Any, origin: Float[Tensor, "dim"]) -> None:
    """The firmware counts the policy's inputs from `origin`."""
    inner: Any = policy.controller if isinstance(policy, Confined) else policy
    expansion, scaling = inner.expansion, inner.expansion.scaling
    sources, turns, outputs = scaling.sources, len(scaling.angles), expansion.outputs
    box = (policy.bounds.middle, policy.bounds.radius) if inner is not policy else None
    middle, radius = (
        (part[sources] for part in box) if box else (origin[sources], np.full(len(sources), np.inf))
    )
    middle, shift = middle - origin[sources], scaling.shift - origin[sources]
    centres = scaling(expansion.centres)[0]
    program.define(DIMS=len(sources), FEATURES=len(centres), OUTPUTS=outputs)
    program.define(ANGLES=bool(turns or program.constants.get("ANGLES")))
    program.indices(
        x_source=sources, x_function=[0] * (len(sources) - 2 * turns) + [1] * turns + [2] * turns
    )
    program.indices(tags=expansion.kinds * (outputs + 1) + expansion.owners % (outputs + 1))
    program.floats(x_middle=middle, x_radius=radius, x_shift=shift, x_factor=1 / scaling.divisor)
    program.floats(
        centres=centres, weights=expansion.weights, precisions=expansion.kernel.precisions(scaling)
    )
    program.define(CANDIDATES=outputs * isinstance(inner, GreedyQ))
    if isinstance(inner, GreedyQ):
        program.floats(candidates=inner.options)
    program.parts.append("expansion")
    program.scratch += len(sources) + outputs
    program.operations += len(centres) * (4 * len(sources) + 20 + outputs)


def add_plain(
    program: Program, steps: tuple[Tensor, Tensor, Tensor] | None, origin: Tensor
) -> None:
    """`steps` are observations, actions and the model's next observations, if there is a model."""
    program.state["seen"] = program.constants["OBSERVED"]
    program.parts.append("plain")
    if steps is None or not program.constants["BRIDGE"]:
        program.define(BRIDGE=0)
        return
    points = torch.cat(steps[:2], 1)
    shift, scale = points.mean(0), points.std(0).where(points.std(0) > 0, 1.0)
    z = torch.nn.functional.pad((points - shift) / scale, (1, 0), value=1.0)
    products = z.shape[1] if points.shape[1] <= MOST_FOR_PRODUCTS else 1
    terms = torch.cat([z[:, i, None] * z[:, i:] for i in range(products)], 1)
    gram = terms.T @ terms + 1e-4 * len(z) * torch.ones_like(terms[0]).diag()
    program.define(PRODUCTS=products)
    shift[: len(origin)] -= origin
    program.floats(z_shift=shift, z_factor=1 / scale)
    program.floats(polynomial=torch.linalg.solve(gram, terms.T @ (steps[2] - steps[0])).T)
    program.operations += 3 * terms.shape[1] * steps[0].shape[1]
