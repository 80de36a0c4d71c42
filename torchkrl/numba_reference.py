"""Named tuples of arrays, passed between compiled functions by their address.

Numba would pass every field of every array as an argument, which takes it far longer to compile.
"""

from itertools import pairwise
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array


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


@intrinsic
def parts_of(context: Any, kind: Any, row: Any, edges: Any, first: Any) -> Any:
    """A named tuple of views of a row, whose parts lie between the `edges` from the `first` on.

    It too is only for functions that count no references.
    """
    count = len(kind.instance_class._fields)
    table = types.NamedUniTuple(row, count, kind.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = context.make_array(row)(context, builder, arguments[1])
        at = builder.gep(
            context.make_array(edges)(context, builder, arguments[2]).data, arguments[3:]
        )
        ends = [builder.load(cgutils.gep(builder, at, i)) for i in range(count + 1)]
        views = []
        for start, stop in pairwise(ends):
            view, data = context.make_array(row)(context, builder), builder.gep(whole.data, [start])
            size = builder.sub(stop, start)
            populate_array(view, data, [size], whole.strides, whole.itemsize, None)
            views.append(view._getvalue())
        return context.make_tuple(builder, table, views)

    return table(kind, row, edges, types.int64), generate
