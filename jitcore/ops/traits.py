"""Questions about types. Each takes a type or an instance, of an array or of anything else."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.kinds import MATRIX_RANKS, Rank, is_concrete_type, is_tensor, type_of
from jitcore.array.nested.vectors import ArrayX, Nested
from jitcore.array.scalars import ScalarArray, scalar_type
from jitcore.array.tensor import tensor_type
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType, sized
from jitcore.ops.elementwise import named

Test = Callable[[object], bool]
Dynamic = -1

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float}


def traced_type(arg: object) -> type[ArrayBase] | None:
    """The type of an array, that which computes for a scalar one, or else None."""
    kind: Any = type_of(arg)
    kind = kind._traced if issubclass(kind, ScalarArray) else kind
    return kind if issubclass(kind, ArrayBase) and is_concrete_type(kind) else None


def _is_scalar(arg: object) -> bool:
    return issubclass(type_of(arg), ScalarArray)


def beside(arg: object, kind: type[ArrayBase]) -> type:
    """A type, or its namesake in `jitcore.scalar` if `arg` is from there."""
    if not _is_scalar(arg):
        return kind
    return scalar_t(kind) if issubclass(kind, FlatArray) else scalar_type(kind._kind, kind._dtype)


def _with(arg: object, dtype: VarType) -> type:
    return beside(arg, kind._as(dtype)) if (kind := traced_type(arg)) else _NUMBERS[dtype.kind]


def is_array_v(arg: object) -> bool:
    """Whether this is an array of any kind, or the type of one."""
    return traced_type(arg) is not None


def _test(name: str, doc: str, of_array: Callable[[type[ArrayBase]], bool], *others: type) -> Test:
    """A question about array types. Of other types it holds for those listed, and no subclass."""

    def test(arg: object, /) -> bool:
        return of_array(kind) if (kind := traced_type(arg)) else type_of(arg) in others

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
is_matrix_v = _ranked("matrix", "holds a matrix in each lane", *MATRIX_RANKS)
is_tensor_v = _ranked("tensor", "is a tensor", Rank.TENSOR)
_SPECIAL = Rank.COMPLEX, Rank.QUATERNION, *MATRIX_RANKS
_VECTORS = Rank.VECTOR, Rank.DYNAMIC_VECTOR, Rank.ROWS, Rank.ROWS_OF_VECTORS
is_special_v = _ranked("special", "holds complex numbers, quaternions or matrices", *_SPECIAL)
is_vector_v = _ranked("vector", "is a nested array with no algebra", *_VECTORS)


def is_jit_v(arg: object, /) -> bool:
    """Whether this is traced, as every array is but those of `jitcore.scalar`."""
    return is_array_v(arg) and not _is_scalar(arg)


def is_diff_v(arg: object, /) -> bool:
    """Whether this supports derivatives, as every traced array does."""
    return is_jit_v(arg)


def is_dynamic_v(arg: object, /) -> bool:
    """Whether this has an axis of any size, such as that of the lanes."""
    return is_jit_v(arg) or is_tensor_v(arg) or size_v(arg) == Dynamic


def is_struct_v(arg: object, /) -> bool:
    """Whether this declares its fields in `DRJIT_STRUCT`."""
    return isinstance(getattr(arg, "DRJIT_STRUCT", None), dict)


def depth_v(arg: object, /) -> int:
    """The number of axes that a type has: 2 for `Array3f`, and 0 for a tensor or a number."""
    if (kind := traced_type(arg)) is None or is_tensor(kind):
        return 0
    return kind._depth + is_jit_v(arg) if issubclass(kind, Nested) else 1


def size_v(arg: object, /) -> int:
    """The size that a type fixes for its first axis, or else `Dynamic`. It is 1 for a number."""
    if (kind := traced_type(arg)) is None or is_tensor(kind):
        return int(kind is None)
    size = kind._size if issubclass(kind, Nested) else None
    return Dynamic if size is None else size


def itemsize_v(arg: object, /) -> int:
    """The bytes in an element of an array."""
    if (dtype := type_v(arg)) is None:
        raise TypeError(f"itemsize_v: expected an array or its type, got {type_of(arg).__name__}")
    return dtype.itemsize


def backend_v(arg: object, /) -> JitBackend:
    """The back end of a traced array, and `JitBackend.Invalid` for anything else."""
    kind = traced_type(arg)
    return kind._backend if kind and is_jit_v(arg) else JitBackend.Invalid


def type_v(arg: object, /) -> VarType | None:
    """The type of an array's elements, and None for anything else."""
    return kind._dtype if (kind := traced_type(arg)) else None


def value_t(arg: object, /) -> type:
    """The type of `arg[0]`: `Float` for `Array3f`, `float` for `Float` and for its tensors."""
    kind = traced_type(arg)
    return beside(arg, kind._part_type()) if kind and issubclass(kind, Nested) else scalar_t(arg)


def mask_t(arg: object, /) -> type:
    """The type that comparisons give: `Array3b` for `Array3f`, `bool` for a number."""
    return _with(arg, VarType.Bool)


def array_t(arg: object, /) -> type:
    """The plain form of a type: `Float` for `TensorXf`, `Array2f` for `Complex2f`."""
    if (kind := traced_type(arg)) and issubclass(kind, Nested):
        return beside(arg, kind._plain())
    return leaf_t(arg) if is_tensor(kind) else type_of(arg)


def tensor_t(arg: object, /) -> type | None:
    """The tensor type with the same elements and back end, and None for what is no array."""
    return beside(arg, tensor_type(kind)) if (kind := traced_type(arg)) else None


def scalar_t(arg: object, /) -> type:
    """The Python type of an element: `float` for `Array3f`."""
    return _NUMBERS[dtype.kind] if (dtype := type_v(arg)) else type_of(arg)


def leaf_t(arg: object, /) -> type:
    """The type of one axis that an array is made of: `Float` for `Matrix3f` and for `TensorXf`."""
    if (kind := traced_type(arg)) and is_jit_v(arg):
        return flat_type(kind)
    if kind and is_tensor(kind):
        return scalar_type(ArrayX, kind._dtype)
    return leaf_t(value_t(arg)) if depth_v(arg) > 1 else type_of(arg)


def detached_t(arg: object, /) -> type:
    """The type itself, since no type is bound to derivatives."""
    return type_of(arg)


def diff_array_t(arg: object, /) -> type:
    """The type itself, since every traced type can have derivatives."""
    return type_of(arg)


def replace_type_t(arg: object, dtype: VarType, /) -> type:
    """The same kind of array with other elements, or the Python type of those."""
    return _with(arg, dtype)


def reinterpret_array_t(arg: object, dtype: VarType, /) -> type:
    """Another name for `replace_type_t`."""
    return _with(arg, dtype)


def _converting(name: str, kind: str, bits: int | None) -> Callable[[object], type]:
    def convert(arg: object, /) -> type:
        own = dtype.bits if (dtype := type_v(arg)) else 32
        return _with(arg, sized(kind, bits or (32 if kind == "f" and own == 8 else own)))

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
    samples = [kind(1) for kind in map(type_of, args)]
    combine = operator.or_ if all(map(is_mask_v, args)) else operator.add
    return type(functools.reduce(combine, samples))
