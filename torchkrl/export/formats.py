"""The export formats that map flat float64 observations to flat float64 actions."""

import io
import logging
import math
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torchkrl.errors import InputError, check_choice
from torchkrl.export.c_source import c_source
from torchkrl.export.linear_tracker import LinearTracker
from torchkrl.policies import Controller, Policy

FORMATS = ("c", "mcu", "onnx", "torch")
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


class Stateful(nn.Module):
    """A step that takes its state last and returns it. With a NaN in, the state stays as it was."""

    def __init__(self, step: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.step = step

    def forward(self, *given: Float[Tensor, "batch entry"]) -> tuple[Tensor, Tensor]:
        finite = (torch.cat(given, 1).abs() < math.inf).all(1, keepdim=True)
        action, state = self.step(*(part.where(finite, 0.0) for part in given))
        return action.where(finite, math.nan), state.where(finite, given[-1])


def check_format(name: str) -> None:
    check_choice("export format", name, FORMATS)
    if name == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX export needs the onnx extra: pip install onnx onnxscript")


@torch.no_grad()
def render(policy: Policy, name: str) -> bytes:
    controller, sizes = policy.controller, {"observation": policy.task.observations.size}
    example = torch.zeros(1, sizes["observation"], dtype=torch.float64, device="cpu")
    if size := controller.initial_state(example[None]).shape[2]:
        agent: Any = controller.agents[0]  # type: ignore[index]
        return _traced(Stateful(agent.advance), sizes | {"state": size}, name)
    module = Flat(controller).eval()
    if name != "c":
        return _traced(module, sizes, name)
    module(example.repeat(2, 1))  # Fills the caches, which tracing then takes for constants.
    return c_source(module, policy, example).encode()


@torch.no_grad()
def render_tracker(tracker: LinearTracker, name: str) -> bytes:
    loop = tracker.loop
    sizes = {"observation": loop.known.size, "setpoint": len(loop.outputs), "state": tracker.size}
    return _traced(Stateful(tracker.advance), sizes, name)


def _traced(module: nn.Module, sizes: dict[str, int], name: str) -> bytes:
    # torch.export would take a batch of one for a fixed size.
    examples = tuple(torch.zeros(2, n, dtype=torch.float64, device="cpu") for n in sizes.values())
    module.eval()(*examples)  # Fills the caches, which tracing then takes for constants.
    batch = ({0: torch.export.Dim.DYNAMIC},) * len(sizes)
    shapes = (batch,) if isinstance(module, Stateful) else batch
    program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
    if name == "onnx":
        return _onnx(program, list(sizes))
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


def _solve(matrix: Tensor, right: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    """Gauss-Jordan on a definite matrix, in the form of torch's own operator."""
    size = matrix.shape[-1]
    both, rows = torch.cat([matrix, right], -1), torch.arange(size, device=matrix.device)[:, None]
    for i in range(size):
        pivot = both[..., i : i + 1, :] / both[..., i : i + 1, i : i + 1]
        both = pivot.where(rows == i, both - both[..., i : i + 1] * pivot)
    return both[..., size:], matrix[..., 0, 0].int()


def _onnx(program: torch.export.ExportedProgram, inputs: list[str]) -> bytes:
    """onnxruntime has no solver, no float64 atan or erf, and no float64 cos before 1.29."""
    aten = torch.ops.aten
    table = {
        aten.atan2.default: lambda y, x: (
            _atan2(y, x) if y.dtype == torch.float64 else NotImplemented
        ),
        aten.linalg_solve_ex.default: _solve,
        aten.erfc.default: _erfc,
        aten.cos.default: lambda x: 1 - 2 * (x / 2).sin().square(),
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists absent optional packages.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        outputs = ["action", "next_state"] if "state" in inputs else ["action"]
        names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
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
