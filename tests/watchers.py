"""Ways to check, on a CPU, how code would behave on a GPU."""

import re
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RefuseMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta:
                raise AssertionError(f"{function} met a tensor that was made without a device")
        return result


@contextmanager
def no_stray_tensors():
    """A tensor made without a device lands on `meta`, where any use of it fails."""
    with torch.device("meta"), RefuseMeta():
        yield


class HostReads(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    READS = re.compile(
        "item|tolist|numpy|cpu|__(bool|int|float|index)__|nonzero|masked_select|unique|equal"
        "|allclose|linalg_(cholesky|solve|inv)"
    )

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        masks = name in ("__getitem__", "__setitem__") and any(
            getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1])
        )
        self.count += bool(self.READS.fullmatch(name)) or masks
        return function(*args, **(kwargs or {}))
