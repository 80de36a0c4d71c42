"""The equi-gradient descent as a torch module: checks the input and picks a back end."""

import math
import sys
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from torchkrl.errors import InputError, check_choice, check_count, check_number
from torchkrl.lasso import torch_backend
from torchkrl.lasso.batching import BatchLayout
from torchkrl.lasso.problem import SOLVED, Problems, Solutions, Solver
from torchkrl.lasso.rescaling import check_range, retried

# Paths seldom have more than a few knots per feature; the default cap only rules out a hang.
STEPS_PER_RANK = 200
# The least that an argument's entries may be, and that rule in words.
RANGES = {
    "lambda_min": (0.0, "finite and at least 0"),
    "penalty": (math.ulp(0.0), "finite and positive; leave a feature out with mask"),
    "base_weights": (-sys.float_info.max, "finite"),
}


@dataclass(frozen=True)
class EGDResult:
    """The end of each descent, and with `return_path` every knot on the way.

    `status` holds `Status` codes. `gap` is the duality gap over |y|^2 / 2, or, where `lam` is
    below 1e-9 lam_0 and that has no meaning, the worst error of a correlation, relative to its
    column's scale. Paths shorter than the longest repeat their last knot.
    """

    weights: Float[Tensor, "*batch column"]
    lam: Float[Tensor, "*batch"]
    status: Int[Tensor, "*batch"]
    steps: Int[Tensor, "*batch"]
    gap: Float[Tensor, "*batch"]
    path_lam: Float[Tensor, "*batch knot"] | None = None
    path_weights: Float[Tensor, "*batch knot column"] | None = None


class EGD(nn.Module):
    """Minimise 1/2 |y - Xw|^2 + lam * sum(penalty * |w|) exactly, as lam falls from lam_0.

    Loth, Davy and Preux (2007), section II. `backend` "auto" is the Numba loop for CPU tensors
    and batched torch for all others. Both work in float64, and neither records gradients.
    """

    def __init__(self, backend: str = "auto") -> None:
        super().__init__()
        check_choice("EGD backend", backend, ["auto", "numba", "torch"])
        self.backend = backend

    @torch.no_grad()
    def forward(
        self,
        features: Float[Tensor, "*#batch row column"],
        targets: Float[Tensor, "*#batch row"],
        lambda_min: float | Float[Tensor, "*#batch"] = 0.0,
        *,
        penalty: Float[Tensor, "*#batch column"] | None = None,
        mask: Bool[Tensor, "*#batch column"] | None = None,
        base_weights: Float[Tensor, "*#batch column"] | None = None,
        lambda_ratio: float = 0.0,
        residual_ratio: float | None = None,
        max_active: int | None = None,
        max_steps: int | None = None,
        return_path: bool = False,
    ) -> EGDResult:
        """Descend until the first stop rule holds. Batch axes broadcast.

        Args:
            lambda_min: stop at this lam.
            penalty: a positive weight per feature.
            mask: False for features that may not enter.
            base_weights: the weights that the result will be added to. A feature is frozen,
                and stays out of the rest of the descent, when that sum reaches zero.
            lambda_ratio: stop at this share of lam_0.
            residual_ratio: stop when |y - Xw| has fallen to this share of |y|.
            max_active: stop where one more feature than this would enter.
            max_steps: stop after this many segments.
            return_path: also return the knots, between which the path is linear.
        """
        _check_data(features, targets)
        rows, columns = features.shape[-2:]
        residual_ratio = 0.0 if residual_ratio is None else residual_ratio
        max_active = columns if max_active is None else max_active
        max_steps = STEPS_PER_RANK * (min(rows, columns) + 1) if max_steps is None else max_steps
        check_number("lambda_ratio", lambda_ratio, "[0, 1]")
        check_number("residual_ratio", residual_ratio, "[0, 1]")
        check_count("max_active", max_active, least=0)
        check_count("max_steps", max_steps, least=0)

        def argument(value: object, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.as_tensor(value, dtype=dtype, device=features.device).detach()

        def filled(value: float, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.full((), value, dtype=dtype, device=features.device)

        given = {"lambda_min": lambda_min, "penalty": penalty, "base_weights": base_weights}
        values = {name: argument(value) for name, value in given.items() if value is not None}
        floor = filled(0.0) if lambda_min is None else values["lambda_min"]
        penalty = filled(1.0) if penalty is None else values["penalty"]
        base_weights = filled(0.0) if base_weights is None else values["base_weights"]
        mask = filled(True, torch.bool) if mask is None else argument(mask, torch.bool)
        per_column = {"penalty": penalty, "mask": mask, "base_weights": base_weights}
        layout = BatchLayout(features.detach(), _batch_shape(features, targets, floor, per_column))
        _check_values(values)
        problems = Problems(
            layout.features.double(),
            layout.fold(targets.detach().double(), rows),
            layout.fold(penalty, columns),
            layout.fold(mask, columns),
            layout.fold(base_weights, columns),
            layout.fold(floor),
            float(lambda_ratio),
            float(residual_ratio),
            int(max_active),
            int(max_steps),
            "base_weights" in values,
        )
        backend = self._solver(features.device)

        def solve(problems: Problems, knots: int) -> Solutions:
            solved = backend(problems, knots)
            # Only a failed certificate leads to a look at the data, which spares a pass over it.
            if (solved.gap <= SOLVED).all():
                return solved
            _check_finite(features, targets)
            return retried(backend, problems, knots, solved)

        solved = solve(problems, 0)
        if return_path:
            solved = _with_path(solve, problems, solved.steps)
        if features.dtype != torch.float64:
            _check_rounding(solved, problems.lambda_min, features.dtype)

        def restore(tensor: Tensor) -> Tensor:
            return layout.unfold(
                tensor.to(features.dtype) if tensor.is_floating_point() else tensor
            )

        return EGDResult(*map(restore, solved if return_path else solved[:-2]))

    def _solver(self, device: torch.device) -> Solver:
        if self.backend == "torch" or (self.backend == "auto" and device.type != "cpu"):
            return torch_backend.solve
        if device.type != "cpu":
            raise InputError(f"The numba back end needs CPU tensors, not {device}. Use 'auto'.")
        from torchkrl.lasso import numba_backend  # Importing Numba is slow.

        return numba_backend.solve


def _with_path(solve: Solver, problems: Problems, steps: Tensor) -> Solutions:
    """Solve again, now that the number of knots to make room for is known."""
    knots = int(steps.max()) + 1 if steps.numel() else 1
    solved = solve(problems, knots)
    knot = torch.arange(knots, device=steps.device).minimum(steps[..., None])
    path = solved.path_weights.take_along_dim(knot[..., None], 2)
    at_end = (knot == steps[..., None])[..., None]
    return solved._replace(
        path_lam=solved.path_lam.take_along_dim(knot, 2),
        path_weights=solved.weights[:, :, None].where(at_end, path),
    )


def _check_rounding(solved: Solutions, lambda_min: Tensor, dtype: torch.dtype) -> None:
    lams = torch.cat([solved.lam[..., None], solved.path_lam], 2)
    found = [lams.where(lams > lambda_min[..., None], 0.0), solved.weights]
    values = torch.cat([*found, solved.path_weights.flatten(2)], 2)
    check_range(values, values != 0, dtype)


def _check_data(features: Tensor, targets: Tensor) -> None:
    for name, tensor in (("features", features), ("targets", targets)):
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise InputError(f"EGD {name} must be a tensor, not {kind}. Use torch.as_tensor.")
        if tensor.dtype not in (torch.float32, torch.float64):
            raise InputError(f"EGD {name} must be float32 or float64, not {tensor.dtype}.")
    if features.device != targets.device:
        raise InputError(
            f"EGD features are on {features.device} and targets on {targets.device}. Move one."
        )
    if features.ndim < 2 or targets.shape[-1:] != features.shape[-2:-1] or 0 in features.shape[-2:]:
        raise InputError(
            "EGD needs features [..., N, M] and targets [..., N] with N, M >= 1, not "
            f"{list(features.shape)} and {list(targets.shape)}."
        )


def _batch_shape(
    features: Tensor, targets: Tensor, lambda_min: Tensor, per_column: dict[str, Tensor]
) -> torch.Size:
    batches = {
        "features": features.shape[:-2],
        "targets": targets.shape[:-1],
        "lambda_min": lambda_min.shape,
    }
    for name, tensor in per_column.items():
        if tensor.ndim and tensor.shape[-1] != features.shape[-1]:
            raise InputError(
                f"EGD {name} needs one entry for each of the {features.shape[-1]} features, "
                f"not shape {list(tensor.shape)}."
            )
        batches[name] = tensor.shape[:-1]
    try:
        shapes = {shape for shape in batches.values() if shape}
        return shapes.pop() if len(shapes) == 1 else torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in batches.items() if shape)
        raise InputError(f"EGD batch shapes do not broadcast: {listed}.") from None


def _check_values(values: dict[str, Tensor]) -> None:
    for name, tensor in values.items():
        least, rule = RANGES[name]
        if tensor.numel():
            low, high = torch.stack(tensor.aminmax()).tolist()  # NaN if any entry is.
            if not least <= low <= high < math.inf:
                raise InputError(f"EGD {name} must be {rule}.")


def _check_finite(features: Tensor, targets: Tensor) -> None:
    for name, tensor in (("features", features), ("targets", targets)):
        if len(where := (~tensor.isfinite()).nonzero()):
            raise InputError(
                f"EGD {name} hold NaN or infinity, first at index {where[0].tolist()}. "
                "Remove or fill those entries."
            )
