"""What a Python object holds and refers to, in a form that can be compared."""

import dis
import enum
import functools
import inspect
import numbers
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

_DATA = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum)
_VALUES = (*_DATA, np.ufunc, type, ModuleType)
# In a path, the step into what a library's object gives to be pickled.
PICKLED = ".__reduce__()"
FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, spaces.Space)


class Contents(NamedTuple):
    """By path from the root: something comparable for every part, and the parts that can change."""

    values: dict[str, Any]
    objects: dict[str, Any]


def is_users(definition: Any) -> bool:
    """Whether a module, class or function is from outside Python and the installed packages."""
    name = definition.__name__ if inspect.ismodule(definition) else str(definition.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and name.partition(".")[0] not in sys.stdlib_module_names


def is_transparent(item: Any) -> bool:
    """Whether to look at an object's attributes, and not trust its own way of being copied."""
    is_environment = hasattr(type(item), "reset") and hasattr(type(item), "step")
    return is_environment or isinstance(item, dict | list | set) or is_users(type(item))


def holds_state(item: Any) -> bool:
    """Whether this is a function with variables of its own to copy."""
    return isinstance(item, FunctionType) and (bool(item.__closure__) or is_users(item))


def _captured(function: FunctionType) -> dict[str, Any]:
    found = {f".{name}": getattr(function, name) for name in FUNCTION_STATE}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that was never set.
            found[f".{name}"] = cell.cell_contents
    return found


def _parts(item: Any) -> dict[str, Any]:
    if isinstance(item, FunctionType):
        return _captured(item) if holds_state(item) else {}
    if isinstance(item, MethodType) or inspect.isbuiltin(item):
        code = getattr(item, "__func__", None)
        return {".__self__": item.__self__, ".__func__": code if inspect.isfunction(code) else None}
    if hasattr(item, "__array__") and not is_transparent(item):
        array = item.numpy(force=True) if isinstance(item, torch.Tensor) else np.asarray(item)
        return {".data": array.tolist() if array.dtype.hasobject else array.tobytes()}
    parts: dict[str, Any] = {}
    if isinstance(item, dict):
        for index, (key, part) in enumerate(item.items()):
            parts[f"[{key if isinstance(key, _VALUES) else index!r}]"] = part
    elif isinstance(item, list | tuple | deque):
        parts = {f"[{index}]": part for index, part in enumerate(item)}
    elif isinstance(item, set | frozenset):
        return {".members": repr(sorted(repr(x) for x in item if isinstance(x, _VALUES)))}
    elif not (is_transparent(item) and hasattr(item, "__dict__")):
        return {PICKLED: item.__reduce_ex__(4)[1:3]}  # Raises for a port, a file or a lock.
    slots = {
        name: getattr(item, name, None)
        for name, _ in inspect.getmembers(type(item), inspect.ismemberdescriptor)
        if not name.startswith("__")
    }
    return parts | {
        f".{key}": part for key, part in (slots | getattr(item, "__dict__", {})).items()
    }


def contents(root: Any, label: str, skip: tuple[type, ...] = ()) -> Contents:
    """Raises TypeError, with the path, for a part that stands for something outside Python."""
    found, queue = Contents({}, {}), deque([(label, root)])
    paths: dict[int, str] = {}
    while queue:
        path, item = queue.popleft()
        if isinstance(item, _VALUES):
            found.values[path] = item if isinstance(item, bytes) else repr(item)  # NaN equals NaN.
        elif id(item) in paths:
            found.values[path] = paths[id(item)]
        elif not isinstance(item, skip):
            if not isinstance(item, tuple):
                paths[id(item)], found.objects[path] = path, item
            found.values[path] = type(item)
            try:
                queue += [(path + name, part) for name, part in _parts(item).items()]
            except Exception as error:
                raise TypeError(f"{path} is a {type(item).__name__}") from error
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The global variables that a function names, with those in the user's other modules."""
    scope: dict[str, Any] = {}
    for instruction in _instructions(function.__code__):
        if instruction.opname.endswith("_GLOBAL"):
            scope = function.__globals__
        if instruction.opcode in dis.hasname and instruction.argval in scope:
            yield instruction.argval, (value := scope[instruction.argval])
            scope = vars(value) if inspect.ismodule(value) and is_users(value) else {}
        elif instruction.opname != "EXTENDED_ARG":
            scope = {}


def _variables(item: Any) -> Iterator[tuple[str, Any]]:
    """What the user's code reaches without going through an instance."""
    if isinstance(item, FunctionType) and is_users(item):
        yield from _globals(item)
    for kind in filter(is_users, (item if isinstance(item, type) else type(item)).__mro__):
        for name, value in vars(kind).items():
            if isinstance(value, property):
                value = value.fget
            elif isinstance(value, functools.cached_property):
                value = value.func
            elif isinstance(value, staticmethod | classmethod):
                value = value.__func__
            machinery = name.startswith(("__", "_abc_")) or hasattr(value, "__get__")
            if isinstance(value, FunctionType) or not machinery:
                yield f"{kind.__name__}.{name}", value


def surroundings(held: Contents) -> Contents:
    """The global and class variables that the user's code in `held` names, which no copy has."""
    found, seen, queue = Contents({}, {}), set(), list(held.objects.values())
    while queue:
        for name, value in _variables(queue.pop()):
            if (name, id(value)) not in seen:
                seen.add((name, id(value)))
                # Drawing from one generator changes no physics.
                more = contents(value, name, skip=_GENERATORS)
                found.values.update(more.values)
                found.objects.update(more.objects)
                queue += [value, *more.objects.values()]
    return found
