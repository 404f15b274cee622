"""The public types that every back end has."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.algebra.algebras import Complex2, Quaternion4
from jitcore.algebra.matrices import MATRICES
from jitcore.array.base import Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import (
    SQUARES,
    VECTORS,
    Array0,
    Array1,
    Array2,
    Array3,
    Array4,
    ArrayX,
)
from jitcore.array.tensor import Tensor
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.ops import traits
from jitcore.random.pcg import PCG32
from jitcore.random.philox import Philox4x32
from jitcore.textures.texture import Texture1, Texture2, Texture3

_FLOATS = [dtype for dtype in VarType if dtype.is_float]
_COMPONENTS = [dtype for dtype in VarType if dtype.is_float or dtype.bits != 16]
_KINDS: dict[type[Typed], Sequence[VarType]] = {
    **dict.fromkeys((FlatArray, Tensor), tuple(VarType)),
    **dict.fromkeys((Array0, Array1, Array2, Array3, Array4, ArrayX), _COMPONENTS),
    **dict.fromkeys(SQUARES.values(), (*_FLOATS, VarType.Bool)),
    **dict.fromkeys((*MATRICES.values(), Complex2, Quaternion4), _FLOATS),
    **dict.fromkeys((Texture1, Texture2, Texture3), (*_FLOATS, VarType.UInt8)),
    **dict.fromkeys((PCG32, Philox4x32), (VarType.UInt64,)),
}

TYPES = {kind._name(dtype): (kind, dtype) for kind, dtypes in _KINDS.items() for dtype in dtypes}
TYPES |= {alias: TYPES[alias + "32"] for alias in ("Int", "UInt", "Float")}


def types_of(backend: JitBackend) -> dict[str, type[Typed]]:
    """The public types of a back end, by name."""
    return {name: array_type(kind, dtype, backend) for name, (kind, dtype) in TYPES.items()}


_SHAPED: dict[tuple[str, tuple[int, ...]], type[Typed]] = {
    ("array", ()): FlatArray,
    **{("array", (traits.Dynamic,)): ArrayX, ("tensor", ()): Tensor},
    ("array", (0,)): Array0,
    **{("array", (size,)): kind for size, kind in VECTORS.items()},
    **{("array", (size, size)): kind for size, kind in SQUARES.items()},
    **{("matrix", (size, size)): kind for size, kind in MATRICES.items()},
    **{("complex", (2,)): Complex2, ("quaternion", (4,)): Quaternion4},
}
"""The kinds of arrays, by their family and their shape without the lanes."""


def replace_shape_t(arg: object, shape: Sequence[int], kind: str | None = None, /) -> type:
    """The type with the same elements and this shape, whose last size is `Dynamic` for the lanes.

    `kind` is "array", "matrix", "complex", "quaternion" or "tensor", by default that of `arg`.
    """
    if not traits.is_array_v(arg):
        raise TypeError(f"replace_shape_t: expected an array or its type, got {arg!r}")
    own = next((key[0] for key, found in _SHAPED.items() if found is arg._kind), "array")
    found = _SHAPED.get((kind or own, tuple(shape[:-1])))
    if found is None:
        raise TypeError(f"there is no {kind or own} type of the shape {tuple(shape)}")
    return array_type(found, arg._dtype, arg._backend)


def matrix_t(arg: object, /) -> type | None:
    """The matrix type with as many rows as an array has components, or None."""
    if not traits.is_array_v(arg) or (size := traits.size_v(arg)) not in MATRICES:
        return None
    return array_type(MATRICES[size], arg._dtype, arg._backend)
