"""Immutable dataclasses of tensors, and their form in a checkpoint.

A record's kind and its field names are part of the checkpoint format. Its class name is not.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")
CLASSES: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def record(kind: str) -> Callable[[type[T]], type[T]]:
    def define(cls: type[T]) -> type[T]:
        CLASSES[kind], cls.kind = cls, kind  # type: ignore[attr-defined]
        return dataclasses.dataclass(frozen=True, eq=False)(cls)

    return define


def pack(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: pack(getattr(value, name)) for name in ("kind", *names)}
    return [pack(item) for item in value] if isinstance(value, list | tuple) else value


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and "kind" in value:
        fields = {name: unpack(item) for name, item in value.items() if name != "kind"}
        return CLASSES[value["kind"]](**fields)
    return [unpack(item) for item in value] if isinstance(value, list) else value
