"""The export formats that map flat float64 observations to flat float64 actions."""

import io
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torchkrl.envs import Task
from torchkrl.errors import InputError, check_choice
from torchkrl.export.c_source import c_source
from torchkrl.export.linear_tracker import exported_step
from torchkrl.export.onnx_file import OnnxOperators, to_onnx
from torchkrl.policies import Controller, Policy
from torchkrl.policies.agent import Agent

FORMATS = ("c", "mcu", "onnx", "torch")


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


class InRadians(nn.Module):
    """A module whose first arguments are divided by the user's units, one row of them for each."""

    def __init__(self, module: nn.Module, *scales: Float[Tensor, "entry"]) -> None:
        super().__init__()
        self.module, self.scales = module, scales

    def forward(self, *given: Float[Tensor, "batch entry"]) -> Any:
        inner = [part / scales for part, scales in zip(given, self.scales, strict=False)]
        return self.module(*inner, *given[len(inner) :])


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
    scales = [policy.task.scales("cpu")] * policy.task.degrees
    if size := controller.initial_state(example[None]).shape[2]:
        agent: Any = controller.agents[0]  # type: ignore[index]
        return _traced(Stateful(agent.advance), sizes | {"state": size}, name, scales)
    if name != "c":
        return _traced(Flat(controller), sizes, name, scales)
    module = (InRadians(Flat(controller), *scales) if scales else Flat(controller)).eval()
    module(example.repeat(2, 1))  # Fills the caches, which tracing then takes for constants.
    return c_source(module, policy, example).encode()


@torch.no_grad()
def render_tracker(agent: Agent, task: Task, name: str) -> bytes:
    assert task.tracking and agent.filter
    outputs, state = task.tracking.outputs, 1 + task.actions.size + agent.filter.size
    sizes = {"observation": task.observations.size, "setpoint": len(outputs), "state": state}
    scales = task.scales("cpu")
    return _traced(
        Stateful(partial(exported_step, agent)),
        sizes,
        name,
        [scales, scales[outputs]] * task.degrees,
    )


def _traced(module: nn.Module, sizes: dict[str, int], name: str, scales: list[Tensor]) -> bytes:
    module = InRadians(module, *scales) if scales else module
    # torch.export would take a batch of one for a fixed size.
    examples = tuple(torch.zeros(2, n, dtype=torch.float64, device="cpu") for n in sizes.values())
    module.eval()(*examples)  # Fills the caches, which tracing then takes for constants.
    batch = ({0: torch.export.Dim.DYNAMIC},) * len(sizes)
    shapes = batch if isinstance(module, Flat) else (batch,)
    with OnnxOperators() if name == "onnx" else nullcontext():
        program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
    if name == "onnx":
        return to_onnx(program, list(sizes))
    content = io.BytesIO()
    torch.export.save(program, content)
    return content.getvalue()
