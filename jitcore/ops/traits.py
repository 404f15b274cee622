"""Questions about types. Each takes a type or an instance, of an array or of anything else."""

from __future__ import annotations

from typing import TypeGuard

from jitcore.array.base import ArrayBase
from jitcore.array.flat import flat_type
from jitcore.array.kinds import is_concrete_type, is_tensor
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float}


def _type(arg: object) -> type:
    return arg if isinstance(arg, type) else type(arg)


def _with(arg: object, dtype: VarType) -> type:
    return arg._as(dtype) if is_array_v(arg) else _NUMBERS[dtype.kind]


def is_array_v(arg: object) -> TypeGuard[ArrayBase | type[ArrayBase]]:
    """Whether this is an array of any kind, or the type of one."""
    kind = _type(arg)
    return issubclass(kind, ArrayBase) and is_concrete_type(kind)


def is_float_v(arg: object, /) -> bool:
    """Whether this holds floating-point numbers, or is a Python float."""
    return arg._dtype.is_float if is_array_v(arg) else issubclass(_type(arg), float)


def backend_v(arg: object, /) -> JitBackend:
    """The back end of an array, and `JitBackend.Invalid` for anything else."""
    return arg._backend if is_array_v(arg) else JitBackend.Invalid


def type_v(arg: object, /) -> VarType | None:
    """The type of an array's elements, and None for anything else."""
    return arg._dtype if is_array_v(arg) else None


def value_t(arg: object, /) -> type:
    """The type of `arg[0]`: `Float` for `Array3f`, `float` for `Float` and for its tensors."""
    if not is_array_v(arg):
        return _type(arg)
    return (
        kind._part_type() if issubclass(kind := _type(arg), Nested) else _NUMBERS[arg._dtype.kind]
    )


def mask_t(arg: object, /) -> type:
    """The type that comparisons give: `Array3b` for `Array3f`, `bool` for a number."""
    return _with(arg, VarType.Bool)


def array_t(arg: object, /) -> type:
    """The plain form of a type: `Float` for `TensorXf`, `Array2f` for `Complex2f`."""
    if not is_array_v(arg):
        return _type(arg)
    if is_tensor(arg):
        return flat_type(arg)
    return kind._plain() if issubclass(kind := _type(arg), Nested) else arg._as(arg._dtype)


def tensor_t(arg: object, /) -> type[Tensor] | None:
    """The tensor type with the same elements and back end, and None for what is no array."""
    return tensor_type(arg) if is_array_v(arg) else None


def uint32_array_t(arg: object, /) -> type:
    """The same kind of array with UInt32 elements, and `int` for a number."""
    return _with(arg, VarType.UInt32)


def int32_array_t(arg: object, /) -> type:
    """The same kind of array with Int32 elements, and `int` for a number."""
    return _with(arg, VarType.Int32)


def float32_array_t(arg: object, /) -> type:
    """The same kind of array with Float32 elements, and `float` for a number."""
    return _with(arg, VarType.Float32)
