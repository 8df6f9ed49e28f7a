"""Passing a named tuple of arrays as one pointer.

numba passes it as some eighty words, which costs more, to compile and to run, than most functions' work.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba.core import cgutils, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic

Tuple = TypeVar("Tuple")


class _Reference(types.Type):
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target})")


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.target[reference.target.fields.index(name)]


def _load_field(context: Any, builder: Any, reference: _Reference, address: Any, name: str) -> Any:
    pointer = builder.bitcast(address, context.get_value_type(reference.target).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference.target.fields.index(name)))


def _refer(_: Any, target: Any) -> Any:
    def on_the_stack(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), cgutils.voidptr_t)

    return _Reference(target)(target), on_the_stack


register_default(_Reference)(models.OpaqueModel)
infer_getattr(_Fields)
lower_getattr_generic(_Reference)(_load_field)

# For entry points. The result has the tuple's fields, and is valid until the caller returns.
by_reference = cast(Callable[[Tuple], Tuple], intrinsic(_refer))
