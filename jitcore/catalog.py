"""The public types that every back end has."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

from jitcore.algebra.algebras import Complex2, Quaternion4
from jitcore.algebra.matrices import MATRICES, SIZED_MATRICES
from jitcore.array import scalars
from jitcore.array.base import ArrayBase, Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.kinds import type_of
from jitcore.array.nested.vectors import SIZED, ArrayX
from jitcore.array.tensor import Tensor
from jitcore.backends.interface import JitBackend
from jitcore.debug.events import Event
from jitcore.ir.dtypes import VarType
from jitcore.ops import traits
from jitcore.random.pcg import PCG32
from jitcore.random.philox import Philox4x32
from jitcore.textures.texture import Texture1, Texture2, Texture3

_FLOATS = [dtype for dtype in VarType if dtype.is_float]
_COMPONENTS = [dtype for dtype in VarType if dtype.is_float or dtype.bits != 16]
_ENTRIES = *_FLOATS, VarType.Bool
_KINDS: dict[type[Typed], Sequence[VarType]] = {
    **dict.fromkeys((FlatArray, Tensor), tuple(VarType)),
    **{kind: _COMPONENTS if len(sizes) == 1 else _ENTRIES for sizes, kind in SIZED.items()},
    ArrayX: _COMPONENTS,
    **dict.fromkeys((*SIZED_MATRICES.values(), Complex2, Quaternion4), _FLOATS),
    **dict.fromkeys((Texture1, Texture2, Texture3), (*_FLOATS, VarType.UInt8)),
    **dict.fromkeys((PCG32, Philox4x32, Event), (VarType.UInt64,)),
}

TYPES = {kind._name(dtype): (kind, dtype) for kind, dtypes in _KINDS.items() for dtype in dtypes}
TYPES |= {alias: TYPES[alias + "32"] for alias in ("Int", "UInt", "Float")}


def types_of(backend: JitBackend) -> dict[str, type[Typed]]:
    """The public types of a back end, by name."""
    return {name: array_type(kind, dtype, backend) for name, (kind, dtype) in TYPES.items()}


# The files whose functions work within each lane, and those whose functions work along axes.
# The name of a function counts before that of its file.
_WITHIN_LANES = {
    "algebra.functions", "algebra.decompositions", "algebra.directions", "algebra.rotations",
    "ops.reductions", "ops.closeness", "ops.colors", "debug.checks",
    "ravel", "unravel", "reinterpret_array", "slice",
}  # fmt: skip
_ALONG_AXES = {
    "ops.scans", "ops.shapes", "ops.splitting", "ops.rearranging", "ops.sorting",
    "ops.statistics", "ops.filters", "ops.segments", "linalg.matmul",
    "gather", "arange", "linspace",
}  # fmt: skip


def taking_scalars(names: Mapping[str, object]) -> Mapping[str, object]:
    """The public functions that have to be extended to scalar arrays, extended.

    Element-wise functions need not be, and jitcore's own calls are spared the test.
    """
    found = {}
    for name, function in names.items():
        keys = name, getattr(function, "__module__", "").removeprefix("jitcore.")
        key = next((key for key in keys if key in _WITHIN_LANES or key in _ALONG_AXES), None)
        if key and inspect.isfunction(function):
            found[name] = extended = scalars.taking_scalars(function, key in _ALONG_AXES or None)
            extended.__module__, extended.__qualname__ = "jitcore", name  # Where pickles look.
    return found


_SHAPED: dict[tuple[str, tuple[int, ...]], type[ArrayBase]] = {
    ("array", ()): FlatArray,
    **{("array", (traits.Dynamic,)): ArrayX, ("tensor", ()): Tensor},
    **{("array", sizes): kind for sizes, kind in SIZED.items()},
    **{("matrix", sizes): kind for sizes, kind in SIZED_MATRICES.items()},
    **{("complex", (2,)): Complex2, ("quaternion", (4,)): Quaternion4},
}
"""The kinds of arrays, by their family and their shape without the lanes."""


def replace_shape_t(arg: object, shape: Sequence[int], kind: str | None = None, /) -> type:
    """The type with the same elements and this shape, whose last size is `Dynamic` for the lanes.

    `kind` is "array", "matrix", "complex", "quaternion" or "tensor", by default that of `arg`.
    """
    if (own := traits.traced_type(arg)) is None:
        return type_of(arg)
    kind = kind or next((key[0] for key, found in _SHAPED.items() if found is own._kind), "array")
    found = _SHAPED.get((kind, tuple(shape[:-1] if traits.is_jit_v(arg) else shape)))
    if found is None:
        raise TypeError(f"there is no {kind} type of the shape {tuple(shape)}")
    return traits.beside(arg, array_type(found, own._dtype, own._backend))


def matrix_t(arg: object, /) -> type | None:
    """The matrix type with as many rows as a vector of floats has components, or None."""
    if traits.is_matrix_v(arg):
        return type_of(arg)
    own, kind = traits.traced_type(arg), MATRICES.get(traits.size_v(arg))
    if not (own and kind and traits.is_vector_v(arg) and own._dtype.is_float):
        return None
    return traits.beside(arg, array_type(kind, own._dtype, own._backend))
