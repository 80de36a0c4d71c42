"""Numba's cache of compiled code, and the notice that it is being filled."""

import hashlib
import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from numba.core import event


class _Announcer(event.Listener):
    def __init__(self, function: Any, name: str) -> None:
        self.function, self.name = function, name

    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] is self.function:
            logging.getLogger(__name__).warning(
                "Compiling %s. Later runs will not wait.", self.name
            )

    def on_end(self, compilation: Any) -> None:
        """Nothing more to say."""


def cached(
    compiler: Callable[..., Any],
    function: Callable[..., Any],
    name: str = "",
    uses: Sequence[ModuleType] = (),
) -> Any:
    """`function` compiled, and kept on disk if a folder can be written to.

    Numba notices a change to the function's own file alone. The other modules that it `uses` are
    therefore hashed into the name under which it is kept.
    """
    if uses:
        sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in uses)
        function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:16]
    try:
        compiled = compiler(function, cache=True)
    except RuntimeError:
        compiled = compiler(function)
    if name:
        event.register("numba:compile", _Announcer(compiled, name))
    return compiled
