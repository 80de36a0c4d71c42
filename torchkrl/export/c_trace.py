"""Any controller as C, by running it on one observation and writing a loop for each operation.

A tensor's storage becomes a C array, and its strides index that, so views need no code. Whatever
does not depend on the observation is computed now, and becomes a table.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchkrl.errors import InputError
from torchkrl.export.c_operations import OPERATIONS
from torchkrl.export.c_text import number, table

# Their results depend on an argument's shape alone.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


class Writer(TorchDispatchMode):
    """A torch mode that records each operation on the observation as C arrays and loops."""

    def __init__(self, observation: Tensor) -> None:
        super().__init__()
        self.arrays = {_address(observation): "observation"}
        self.tables: dict[bytes, str] = {}
        self.alive = [observation]  # A freed address could be given to another tensor.
        self.data: list[str] = []
        self.body: list[str] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        varies = name not in SHAPE_ONLY and any(_address(t) in self.arrays for t in tensors)
        in_place = name.endswith("_")
        if varies and in_place and _address(args[0]) not in self.arrays:
            before = _storage(args[0]).clone()
            self.assign(_storage(self.allocated(args[0])), "{}", before)
        result = function(*args, **kwargs)
        if not varies or function.is_view or name == "_unsafe_view":
            return result
        if name.rstrip("_") not in OPERATIONS:
            raise InputError(
                f"C export does not know the operation {name!r} that this policy uses. "
                "Use --max-features, or --format torch."
            )
        for output in () if in_place else tree_leaves(result):
            self.allocated(output)
        OPERATIONS[name.rstrip("_")](self, result, *args, **kwargs)
        return result

    def allocated(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            name = self.arrays[_address(tensor)] = f"t{len(self.alive)}"
            self.data.append(f"static double {name}[{len(_storage(tensor))}];")
            self.alive.append(tensor)
        return tensor

    def element(self, value: Any, shape: Sequence[int], more: str = "") -> str:
        """The entry at the loop counters, broadcast to `shape`, and `more` entries on."""
        if not isinstance(value, Tensor):
            return f"({number(value)})"
        name = self.arrays.get(_address(value))
        if name is None:
            content = _storage(value).double()
            key = content.numpy().tobytes()
            if key not in self.tables:
                self.tables[key] = f"c{len(self.tables)}"
                self.data.append(table(self.tables[key], content.tolist()))
            name = self.tables[key]
        strides = value.expand(tuple(shape)).stride()
        steps = [
            f"{step} * i{axis}" for axis, step in enumerate(strides) if step and shape[axis] > 1
        ]
        offset = str(value.storage_offset() or "")
        return f"{name}[{' + '.join(filter(None, [*steps, offset, more])) or 0}]"

    def loop(self, shape: Sequence[int], statement: str) -> None:
        if all(shape):
            loops = [
                f"for (long i{a} = 0; i{a} < {n}; i{a}++)" for a, n in enumerate(shape) if n > 1
            ]
            self.body.append(f"    {' '.join([*loops, statement])}\n")

    def assign(self, out: Tensor, template: str, *operands: Any, shape: Any = None) -> None:
        """out = template(operands) for each entry of `shape`, which is that of `out` by default."""
        shape = out.shape if shape is None else shape
        if all(shape):
            value = template.format(*(self.element(operand, shape) for operand in operands))
            self.loop(shape, f"{self.element(out, shape)} = {value};")


def traced(module: nn.Module, observation: Tensor) -> tuple[str, str]:
    """The C file's data, and the body of its function."""
    with torch.inference_mode(False), Writer(observation) as writer:
        action = module(observation)
    writer.body.append("    (void)observation;\n")
    for index in range(action.shape[1]):
        writer.body.append(f"    action[{index}] = {writer.element(action[0, index], ())};\n")
    return "\n".join(writer.data), "".join(writer.body)
