"""CUDA graphs of EGD's step, and a stand-in for them on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchkrl.lasso.torch_backend import STEPS_PER_CHECK, Descents

aten = torch.ops.aten


class RefuseReads(torch.overrides.TorchFunctionMode):
    """On the CPU these never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in ("tolist", "numpy", "cpu", "__array__"), f"{name} needs the host"
        return function(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    """Like a graph, it repeats the same operations on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits and function != aten.lift_fresh.default, f"{function} needs the host"
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(results, tree_leaves(function(*args, **kwargs)), strict=True):
                if kept is not new:
                    kept.copy_(new)


def captured(step, device):
    """Take a step, and return a function that takes it again by replay."""
    if device.type != "cuda":
        with RefuseReads(), Recording() as recording:
            step()
        return recording.replay
    # Libraries set themselves up on first use, which must not happen inside the capture.
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def solve_by_replay(problems, knots=0):
    """The torch back end's answer, with its problems along one axis, from one captured step."""
    descents = Descents(problems, knots)
    descents.reserve(min(descents.rank, problems.max_active + 1))
    replay = captured(descents.advance, problems.features.device)
    for _ in range(problems.max_steps // STEPS_PER_CHECK + 10):
        for _ in range(STEPS_PER_CHECK):
            replay()
        if not descents.running.any():
            return descents.answer(any_deep=bool(descents.deep.any()))
    raise AssertionError("The replayed descents did not end.")
