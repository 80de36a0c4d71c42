"""Immutable dataclasses of tensors, and their form in a checkpoint.

Class and field names are part of the checkpoint format: renaming one needs a migration.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")
_RECORDS: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def record(kind: type[T]) -> type[T]:
    _RECORDS[kind.__name__] = kind
    return dataclasses.dataclass(frozen=True, eq=False)(kind)


def pack(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: pack(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
        return {"record": type(value).__name__, **fields}
    return [pack(item) for item in value] if isinstance(value, list | tuple) else value


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and "record" in value:
        fields = {name: unpack(item) for name, item in value.items() if name != "record"}
        return _RECORDS[value["record"]](**fields)
    return [unpack(item) for item in value] if isinstance(value, list) else value
