"""Learners, kernels and environments as a name and plain settings, which is what files store."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torchkrl.errors import InputError

# Field metadata for a Python object, such as a function, that checkpoints leave out.
UNSTORED = {"stored": False}

_CLASSES: dict[str, type["Component"]] = {}


def is_built_in(part: object) -> bool:
    """Whether this is of one of torchkrl's own classes, with no method replaced on the object.

    Only then may code that has its own copy of the part's mathematics stand in for it.
    """
    kind = type(part)
    replaced = any(callable(getattr(kind, name, None)) for name in vars(part))
    return kind.__module__.startswith("torchkrl.") and not replaced


def overrides(part: object, method: str, shortcut: str) -> bool:
    """Whether `method` was redefined after `shortcut`, the attribute that stood for it, was set."""
    for owner in (part, *type(part).__mro__):
        if shortcut in vars(owner) or method in vars(owner):
            return shortcut not in vars(owner)
    return False


@dataclasses.dataclass(eq=False)
class Component:
    """A dataclass whose fields are its settings. Defining one enters it in the table by `name`."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)
        taken = _CLASSES.get(cls.name)
        if taken and taken.__module__.startswith("torchkrl."):
            raise InputError(f"The name {cls.name!r} is built in. Give {cls.__name__} another.")
        _CLASSES[cls.name] = cls

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def is_unchanged(self) -> bool:
        """Whether a compiled loop may stand in for it."""
        return is_built_in(self)

    def spec(self) -> dict[str, Any]:
        """What `rebuild` needs, in types that `torch.load(weights_only=True)` accepts."""
        settings = {
            field.name: plain(getattr(self, field.name), f"{self.name}.{field.name}")
            for field in dataclasses.fields(self)
            if field.metadata != UNSTORED
        }
        return {"component": self.name, "module": type(self).__module__, "settings": settings}


def built_in(base: type[Component]) -> list[type[Component]]:
    """torchkrl's own components of a kind: the classes that set a `name`."""
    return [
        kind
        for kind in _CLASSES.values()
        if issubclass(kind, base)
        and kind.__module__.startswith("torchkrl.")
        and kind.name != kind.__name__
    ]


def plain(value: Any, label: str) -> Any:
    """`value` in built-in types alone."""
    if isinstance(value, Component):
        return value.spec()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {plain(key, label): plain(item, label) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(item, label) for item in value]
    raise InputError(
        f"{label} holds a {type(value).__name__}, which a checkpoint cannot store. "
        "Use numbers, text, and lists or dicts of them."
    )


def rebuild(spec: dict[str, Any]) -> Any:
    """Make a component of a class that is already defined. A file never causes an import."""
    if spec["component"] not in _CLASSES:
        raise InputError(
            f"This run uses {spec['component']!r}, which is not built in. It was defined in the "
            f"module {spec['module']!r}: if you trust that, import it first "
            "(on the command line, with --import MODULE)."
        )
    settings = {
        key: rebuild(value) if isinstance(value, dict) and "component" in value else value
        for key, value in spec["settings"].items()
    }
    return _CLASSES[spec["component"]](**settings)
