"""Immutable dataclasses of tensors, and their form in a checkpoint.

A record's kind and its field names are part of the checkpoint format. Its class name is not.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

from torchkrl.components import Component, rebuild
from torchkrl.errors import InputError

T = TypeVar("T")
CLASSES: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def record(kind: str) -> Callable[[type[T]], type[T]]:
    def define(cls: type[T]) -> type[T]:
        CLASSES[kind], cls.kind = cls, kind  # type: ignore[attr-defined]
        return dataclasses.dataclass(frozen=True, eq=False)(cls)

    return define


def check_storable(part: object) -> None:
    """A subclass with no kind of its own would come back as its base, and act otherwise."""
    if not (isinstance(part, Component) or "kind" in vars(type(part))):
        raise InputError(
            f"A checkpoint cannot store this {type(part).__name__}. Put "
            '@torchkrl.records.record("a_name_of_its_own") on its class.'
        )


def pack(value: Any) -> Any:
    if isinstance(value, Component):
        return value.spec()
    if dataclasses.is_dataclass(value):
        check_storable(value)
        names = [field.name for field in dataclasses.fields(value)]
        return {name: pack(getattr(value, name)) for name in ("kind", *names)}
    return [pack(item) for item in value] if isinstance(value, list | tuple) else value


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and "component" in value:
        return rebuild(value)
    if isinstance(value, dict) and "kind" in value:
        if value["kind"] not in CLASSES:
            raise InputError(
                f"This run uses a {value['kind']!r}, which is not built in. If you trust the "
                "module that defines it, import that first (on the command line, --import MODULE)."
            )
        fields = {name: unpack(item) for name, item in value.items() if name != "kind"}
        return CLASSES[value["kind"]](**fields)
    return [unpack(item) for item in value] if isinstance(value, list) else value
