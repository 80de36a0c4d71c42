"""The C loops for each torch operation. Every array is of doubles, flags and indices included.

Each function takes the writer, the operation's result, and then its arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from torchkrl.errors import InputError

Writer = Any  # c_trace.Writer, which imports this table.

FUNCTIONS = ("exp", "log", "log1p", "sqrt", "floor", "erf", "erfc")
TRIGONOMETRY = ("sin", "cos", "tan", "tanh", "atan")
RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
LOGIC = {"bitwise_and": "&&", "bitwise_or": "||", "logical_and": "&&", "logical_or": "||"}
# fmin and fmax would drop a NaN, and so turn it into a limit.
LESSER, GREATER = (f"isnan({{0}}) || {{0}} {symbol} {{1}} ? {{0}} : {{1}}" for symbol in "<>")
ELEMENTWISE = {
    **{name: f"{name}({{}})" for name in FUNCTIONS + TRIGONOMETRY},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in (RELATIONS | LOGIC).items()},
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "abs": "fabs({})",
    "sign": "({0} > 0) - ({0} < 0)",
    "round": "nearbyint({})",
    "rsqrt": "1 / sqrt({})",
    "reciprocal": "1 / {}",
    "sigmoid": "1 / (1 + exp(-{}))",
    "atan2": "atan2({}, {})",
    "minimum": LESSER,
    "maximum": GREATER,
    "clamp_min": GREATER,
    "clamp_max": LESSER,
    "remainder": "{0} - {1} * floor({0} / {1})",
    "bitwise_not": "!{}",
    "logical_not": "!{}",
    "where": "{} != 0 ? {} : {}",
    "masked_fill": "{1} != 0 ? {2} : {0}",
    "clone": "{}",
}
# The start, and the update from the running result and an entry.
REDUCTIONS = {
    "sum": (0.0, "{} + {}"),
    "mean": (0.0, "{} + {} / {}"),
    "prod": (1.0, "{} * {}"),
    "any": (0.0, "{} || {}"),
    "all": (1.0, "{} && {}"),
    "amax": (-math.inf, GREATER),
    "amin": (math.inf, LESSER),
}


def _elementwise(
    template: str, writer: Writer, out: Tensor, *operands: Any, **options: Any
) -> None:
    if any(isinstance(option, str | int) for option in options.values()):
        raise InputError(f"C export does not know the options {options}. Use --format torch.")
    writer.assign(out, template, *operands)


def _scaled(template: str, writer: Writer, out: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    writer.assign(out, template.replace("{2} * ", "") if alpha == 1 else template, a, b, alpha)


def _clamp(writer: Writer, out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    writer.assign(out, "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}", x, low, high)


def _power(writer: Writer, out: Tensor, base: Any, exponent: Any) -> None:
    square = not isinstance(exponent, Tensor) and exponent == 2
    writer.assign(out, "{0} * {0}" if square else "pow({}, {})", base, exponent)


def _convert(writer: Writer, out: Tensor, x: Tensor, **_: Any) -> None:
    whole = "{} != 0" if out.element_size() == 1 else "trunc({})"
    writer.assign(out, "{}" if out.is_floating_point() else whole, x)


def _with_axes(out: Tensor, x: Tensor, dims: Any) -> Tensor:
    """A reduction's result, with the reduced axes put back at size 1."""
    dims = range(x.ndim) if dims in (None, []) else [dims] if isinstance(dims, int) else dims
    for dim in sorted(dim % x.ndim for dim in dims) if out.ndim < x.ndim else ():
        out = out.unsqueeze(dim)
    return out


def _reduce(
    name: str, writer: Writer, out: Tensor, x: Tensor, dims: Any = None, *_: Any, **__: Any
) -> None:
    (start, template), kept = REDUCTIONS[name], _with_axes(out, x, dims)
    writer.assign(out, "{}", start)
    writer.assign(kept, template, kept, x, x.numel() // out.numel(), shape=x.shape)


def _argmax(writer: Writer, out: Tensor, x: Tensor, dim: int, *_: Any) -> None:
    """The first of equal entries wins, and a NaN beats all, as in torch."""
    dim %= x.ndim
    index = writer.element(_with_axes(out, x, dim), x.shape)
    best = writer.element(x.narrow(dim, 0, 1), x.shape, f"{x.stride(dim)} * (long){index}")
    writer.assign(out, "{}", 0)
    if x.shape[dim] > 1:
        better = f"!isnan({best}) && !({writer.element(x, x.shape)} <= {best})"
        writer.loop(x.shape, f"if ({better}) {index} = (double)i{dim};")


def _max(writer: Writer, out: Sequence[Tensor], x: Tensor, dim: int, *_: Any) -> None:
    _reduce("amax", writer, out[0], x, dim)
    _argmax(writer, out[1], x, dim)


def _product(
    writer: Writer, out: Tensor, *operands: Tensor, beta: float = 1, alpha: float = 1
) -> None:
    *start, left, right = operands
    writer.assign(out, "{} * {}", start[0] if start else 0, beta)
    if right.ndim == 1:
        out, right = out[..., None], right[:, None]
    out, shape = out[..., None, :], (*left.shape, right.shape[-1])
    template = "{} + {} * {}" + " * {}" * (alpha != 1)
    writer.assign(out, template, out, left[..., None], right[..., None, :, :], alpha, shape=shape)


def _cat(writer: Writer, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for place, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        writer.assign(place, "{}", part)


def _stack(writer: Writer, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _cat(writer, out, [part.unsqueeze(dim) for part in parts], dim)


def _pad(writer: Writer, out: Tensor, x: Tensor, widths: Sequence[int], value: float = 0) -> None:
    writer.assign(out, "{}", value)
    for axis, before in enumerate(widths[::2], 1):
        out = out.narrow(-axis, before, x.shape[-axis])
    writer.assign(out, "{}", x)


def _gather(writer: Writer, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    offset = f"{x.stride(dim)} * (long){writer.element(index, out.shape)}"
    entry = writer.element(x.narrow(dim, 0, 1), out.shape, offset)
    writer.loop(out.shape, f"{writer.element(out, out.shape)} = {entry};")


def _index(writer: Writer, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    *leading, index = indices
    if index is None or index.element_size() == 1 or any(i is not None for i in leading):
        raise InputError("C export knows indexing by one tensor of integers. Use --format torch.")
    dim = len(leading)
    spread = index[(..., *[None] * (x.ndim - dim - 1))]
    for _ in range(index.ndim - 1):
        x = x.unsqueeze(dim + 1)
    _gather(writer, out, x, dim, spread)


OPERATIONS: dict[str, Callable[..., None]] = {
    **{name: partial(_elementwise, template) for name, template in ELEMENTWISE.items()},
    **{name: partial(_reduce, name) for name in REDUCTIONS},
    **dict.fromkeys(("mm", "bmm", "mv", "addmm", "baddbmm"), _product),
    "add": partial(_scaled, "{0} + {2} * {1}"),
    "sub": partial(_scaled, "{0} - {2} * {1}"),
    "rsub": partial(_scaled, "{1} - {2} * {0}"),
    "addcmul": lambda writer, out, *abc, value=1: writer.assign(
        out, "{} + {} * {} * {}", *abc, value
    ),
    "copy": lambda writer, out, _, source, *__: _convert(writer, out, source),
    "_to_copy": _convert,
    "clamp": _clamp,
    "pow": _power,
    "argmax": _argmax,
    "max": _max,
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "gather": _gather,
    "index": _index,
}
