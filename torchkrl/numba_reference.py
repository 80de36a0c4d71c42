"""Named tuples of arrays, passed between compiled functions by their address.

Numba would pass every field of every array as an argument, which takes it far longer to compile.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model


class Reference(types.Type):
    def __init__(self, table: Any) -> None:
        self.table = table
        super().__init__(f"Reference({table.instance_class.__name__})")

    @property
    def key(self) -> Any:
        return self.table


@register_model(Reference)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.table).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        return kind.table[kind.table.fields.index(name)]


@lower_getattr_generic(Reference)
def _field(context: Any, builder: Any, kind: Reference, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, kind.table.fields.index(name)))


@intrinsic
def by_reference(context: Any, table: Any) -> Any:
    """It holds until its caller returns, and only in functions that count no references."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return Reference(table)(table), generate
