"""A hint to the compiler that Numba has no option for."""

from typing import Any

from numba import types
from numba.extending import lower_builtin, type_callable


def widest_vectors() -> None:
    """Let the calling function use 512-bit vectors, which LLVM avoids on Intel's processors."""


@type_callable(widest_vectors)
def _type(context: Any) -> Any:
    return lambda: types.none


@lower_builtin(widest_vectors)
def _lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    # llvmlite's own `add` knows only the attributes that have no value.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')
    return context.get_dummy_value()
