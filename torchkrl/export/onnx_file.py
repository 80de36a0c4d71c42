"""ONNX files, in the operators that onnxruntime has in float64."""

import logging
import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The oldest that torch's exporter writes, which the most runtimes can load.
OPSET = 18


def _cos(x: Tensor) -> Tensor:
    return 1 - 2 * (x / 2).sin().square()


def _atan2(sin: Tensor, cos: Tensor) -> Tensor:
    """A float32 angle, corrected in float64 by the small turn that is left."""
    rough = torch.atan2(sin.float(), cos.float()).double()
    along = cos * _cos(rough) + sin * rough.sin()
    return rough + (sin * _cos(rough) - cos * rough.sin()) / along.clamp(min=1e-30)


def _erfc(x: Tensor) -> Tensor:
    """The trapezoid rule of Chiarella and Reichel with step 1/2, which is exact in float64."""
    z = x.abs().clamp(min=2**-16)
    pi = torch.full_like(z, 3.140625) + (math.pi - 3.140625)  # Constants pass through float32.
    nodes = (torch.arange(1, 13, dtype=x.dtype, device=x.device) / 2).square()
    series = 1 / (2 * z) + z * ((-nodes).exp() / (nodes + z[..., None].square())).sum(-1)
    upper = (-z * z).exp() * series / pi - 2 / ((4 * pi * z).clamp(max=700).exp() - 1)
    return torch.where(x < 0, 2 - upper, upper)


def _solve(
    matrix: Tensor,
    right: Tensor,
) -> SimpleNamespace:
    """Gauss-Jordan on a definite matrix, with its answer named as by `solve_ex`."""
    size = matrix.shape[-1]
    both, rows = torch.cat([matrix, right], -1), torch.arange(size, device=matrix.device)[:, None]
    for i in range(size):
        pivot = both[..., i : i + 1, :] / both[..., i : i + 1, i : i + 1]
        both = pivot.where(rows == i, both - both[..., i : i + 1] * pivot)
    return SimpleNamespace(result=both[..., size:])


# onnxruntime has no solver, no float64 atan or erf, and no float64 cos before 1.29.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cos": _cos,
    "erfc": _erfc,
    "linalg_solve_ex": _solve,
}


class OnnxOperators(TorchFunctionMode):
    """Makes the `REPLACEMENTS` during a trace. Doing so afterwards would take another."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return REPLACEMENTS.get(function.__name__, function)(*args, **kwargs or {})


def to_onnx(program: torch.export.ExportedProgram, inputs: list[str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists absent optional packages.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        outputs = ["action", "next_state"] if "state" in inputs else ["action"]
        names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
        onnx = torch.onnx.export(
            program, opset_version=OPSET, dynamo=True, optimize=False, verbose=False, **names
        )
    assert onnx is not None
    return onnx.model_proto.SerializeToString()
