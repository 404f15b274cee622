"""Questions about types. Each takes a type or an instance, of an array or of anything else."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeGuard

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.flat import flat_type
from jitcore.array.kinds import Rank, is_concrete_type, is_tensor
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType, sized
from jitcore.ops.elementwise import named

Test = Callable[[object], bool]
Dynamic = -1

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float}


def _type(arg: object) -> type:
    return arg if isinstance(arg, type) else type(arg)


def _with(arg: object, dtype: VarType) -> type:
    return arg._as(dtype) if is_array_v(arg) else _NUMBERS[dtype.kind]


def is_array_v(arg: object) -> TypeGuard[ArrayBase | type[ArrayBase]]:
    """Whether this is an array of any kind, or the type of one."""
    kind = _type(arg)
    return issubclass(kind, ArrayBase) and is_concrete_type(kind)


def _test(name: str, doc: str, of_array: Callable[[type[ArrayBase]], bool], *others: type) -> Test:
    """A question about array types. Of other types it holds for those listed, and no subclass."""

    def test(arg: object, /) -> bool:
        kind = _type(arg)
        return of_array(kind) if is_array_v(kind) else kind in others  # type: ignore[arg-type]

    return named(test, f"is_{name}_v", f"Whether this {doc}.")


def _elements(name: str, doc: str, kinds: str, *others: type) -> Test:
    return _test(name, doc, lambda kind: kind._dtype.kind in kinds, *others)


def _ranked(name: str, doc: str, *ranks: Rank) -> Test:
    return _test(name, doc, lambda kind: kind._rank in ranks)


is_float_v = _elements("float", "holds floats, or is a Python float", "f", float, np.float64)
is_arithmetic_v = _elements("arithmetic", "holds numbers, and no Booleans", "iuf", int, float)
is_integral_v = _elements("integral", "holds integers, or is a Python int", "iu", int)
is_signed_v = _elements("signed", "holds floats or signed integers", "if", int, float)
is_unsigned_v = _elements("unsigned", "holds Booleans or unsigned integers", "bu", bool)
is_mask_v = _elements("mask", "holds Booleans, or is a Python bool", "b", bool)
is_half_v = _test("half", "holds Float16", lambda kind: kind._dtype is VarType.Float16)
is_complex_v = _ranked("complex", "holds complex numbers", Rank.COMPLEX)
is_quaternion_v = _ranked("quaternion", "holds quaternions", Rank.QUATERNION)
is_matrix_v = _ranked("matrix", "holds a matrix in each lane", Rank.MATRIX)
is_tensor_v = _ranked("tensor", "is a tensor", Rank.TENSOR)
_SPECIAL, _VECTORS = (
    (Rank.COMPLEX, Rank.QUATERNION, Rank.MATRIX),
    (Rank.VECTOR, Rank.DYNAMIC_VECTOR),
)
is_special_v = _ranked("special", "holds complex numbers, quaternions or matrices", *_SPECIAL)
is_vector_v = _ranked("vector", "is a nested array with no algebra", *_VECTORS, Rank.SQUARE)
is_jit_v = _ranked("jit", "is traced, as every array is", *Rank)
is_diff_v = _ranked("diff", "supports derivatives, as every array does", *Rank)
is_dynamic_v = _ranked("dynamic", "has an axis of any size, as every array has", *Rank)


def is_struct_v(arg: object, /) -> bool:
    """Whether this declares its fields in `DRJIT_STRUCT`."""
    return isinstance(getattr(arg, "DRJIT_STRUCT", None), dict)


def depth_v(arg: object, /) -> int:
    """The number of axes that a type has: 2 for `Array3f`, and 0 for a tensor or a number."""
    if not is_array_v(arg) or is_tensor(arg):
        return 0
    return kind._depth + 1 if issubclass(kind := _type(arg), Nested) else 1


def size_v(arg: object, /) -> int:
    """The size that a type fixes for its first axis, or else `Dynamic`. It is 1 for a number."""
    if not is_array_v(arg) or is_tensor(arg):
        return int(not is_tensor(arg))
    size = kind._size if issubclass(kind := _type(arg), Nested) else None
    return Dynamic if size is None else size


def itemsize_v(arg: object, /) -> int:
    """The bytes in an element of an array."""
    if not is_array_v(arg):
        raise TypeError(f"itemsize_v: expected an array or its type, got {_type(arg).__name__}")
    return arg._dtype.itemsize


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


def scalar_t(arg: object, /) -> type:
    """The Python type of an element: `float` for `Array3f`."""
    return _NUMBERS[arg._dtype.kind] if is_array_v(arg) else _type(arg)


def leaf_t(arg: object, /) -> type:
    """The flat type that an array is made of: `Float` for `Matrix3f` and for `TensorXf`."""
    return flat_type(arg) if is_array_v(arg) else _type(arg)


def detached_t(arg: object, /) -> type:
    """The type itself, since no type is bound to derivatives."""
    return _type(arg)


def replace_type_t(arg: object, dtype: VarType, /) -> type:
    """The same kind of array with other elements, or the Python type of those."""
    return _with(arg, dtype)


def _converting(name: str, kind: str, bits: int | None) -> Callable[[object], type]:
    def convert(arg: object, /) -> type:
        own = arg._dtype.bits if is_array_v(arg) and arg._dtype.kind != "b" else 32
        return _with(arg, sized(kind, bits or max(own, 16 if kind == "f" else 8)))

    elements = f"{sized(kind, bits).name} elements" if bits else f"{name}s of the same size"
    doc = f"The same kind of array with {elements}, and `{_NUMBERS[kind].__name__}` for a number."
    return named(convert, f"{name}{bits or ''}_array_t", doc)


int_array_t, int8_array_t, int32_array_t, int64_array_t = (
    _converting("int", "i", bits) for bits in (None, 8, 32, 64)
)
uint_array_t, uint8_array_t, uint32_array_t, uint64_array_t = (
    _converting("uint", "u", bits) for bits in (None, 8, 32, 64)
)
float_array_t, float16_array_t, float32_array_t, float64_array_t = (
    _converting("float", "f", bits) for bits in (None, 16, 32, 64)
)


def expr_t(*args: object) -> type:
    """The type of the sum of arrays or numbers, which may be given by their types."""
    samples = [kind(1) for kind in map(_type, args)]
    combine = operator.or_ if all(map(is_mask_v, args)) else operator.add
    return type(functools.reduce(combine, samples))
