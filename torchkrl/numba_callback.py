"""Calls from compiled code back into Python, for a user's own parts."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def call_back(context: Any, address: Any) -> Any:
    """Call the function that `callback` gave this address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.FunctionType(ir.VoidType(), []).as_pointer()
        builder.call(builder.inttoptr(arguments[0], pointer), [])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@contextmanager
def callback(function: Callable[[], None] | None) -> Iterator[int]:
    """The function's address, or 0 for none. Compiled code cannot pass an exception on, so the
    first one is raised when the block ends."""
    failures: list[BaseException] = []

    def guarded() -> None:
        try:
            if function and not failures:
                function()
        except BaseException as failure:
            failures.append(failure)

    pointer = ctypes.CFUNCTYPE(None)(guarded)
    yield (function and ctypes.cast(pointer, ctypes.c_void_p).value) or 0
    if failures:
        raise failures[0]
