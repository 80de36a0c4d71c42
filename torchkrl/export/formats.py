"""The three export formats. Each maps flat float64 observations to flat float64 actions."""

import io
import logging
import math
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torchkrl.errors import InputError, check_choice
from torchkrl.export.c_source import c_source
from torchkrl.policies import Controller, Policy

FORMATS = ("c", "onnx", "torch")
# The oldest that torch's exporter writes, which the most runtimes can load.
OPSET = 18


class Flat(nn.Module):
    """One replica's controller. It answers NaN where an observation is NaN or infinite."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller

    def forward(self, observation: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch action"]:
        finite = (observation.abs() < math.inf).all(1, keepdim=True)
        # A NaN that reached the controller could become an index.
        action = self.controller(observation.where(finite, 0.0)[None])[0]
        return action.where(finite, math.nan)


def check_format(name: str) -> None:
    check_choice("export format", name, FORMATS)
    if name == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX export needs the onnx extra: pip install onnx onnxscript")


@torch.no_grad()
def render(policy: Policy, name: str) -> bytes:
    module = Flat(policy.controller).eval()
    # torch.export would take a batch of one for a fixed size.
    example = torch.zeros(2, policy.task.observations.size, dtype=torch.float64, device="cpu")
    module(example)  # Fills the caches, which tracing then takes for constants.
    if name == "c":
        return c_source(module, policy, example[:1].clone()).encode()
    batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example,), dynamic_shapes=batch, strict=False)
    if name == "onnx":
        return _onnx(program)
    content = io.BytesIO()
    torch.export.save(program, content)
    return content.getvalue()


def _atan2(sin: Tensor, cos: Tensor) -> Tensor:
    """A float32 angle, corrected in float64 by the small turn that is left."""
    rough = torch.atan2(sin.float(), cos.float()).double()
    along = cos * rough.cos() + sin * rough.sin()
    return rough + (sin * rough.cos() - cos * rough.sin()) / along.clamp(min=1e-30)


def _erfc(x: Tensor) -> Tensor:
    """The trapezoid rule of Chiarella and Reichel with step 1/2, which is exact in float64."""
    z = x.abs().clamp(min=2**-16)
    pi = torch.full_like(z, 3.140625) + (math.pi - 3.140625)  # Constants pass through float32.
    nodes = (torch.arange(1, 13, dtype=x.dtype, device=x.device) / 2).square()
    series = 1 / (2 * z) + z * ((-nodes).exp() / (nodes + z[..., None].square())).sum(-1)
    upper = (-z * z).exp() * series / pi - 2 / ((4 * pi * z).clamp(max=700).exp() - 1)
    return torch.where(x < 0, 2 - upper, upper)


def _onnx(program: torch.export.ExportedProgram) -> bytes:
    """onnxruntime has no float64 atan or erf, and no float64 cos before 1.29."""
    aten = torch.ops.aten
    table = {
        aten.atan2.default: lambda y, x: (
            _atan2(y, x) if y.dtype == torch.float64 else NotImplemented
        ),
        aten.erfc.default: _erfc,
        aten.cos.default: lambda x: 1 - 2 * (x / 2).sin().square(),
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists absent optional packages.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        names: dict[str, Any] = {"input_names": ["observation"], "output_names": ["action"]}
        onnx = torch.onnx.export(
            program.run_decompositions(table),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
            **names,
        )
    assert onnx is not None
    return onnx.model_proto.SerializeToString()
