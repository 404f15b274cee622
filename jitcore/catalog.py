"""The public types that every back end has."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.algebra.algebras import Complex2, Quaternion4
from jitcore.algebra.matrices import MATRICES
from jitcore.array.base import Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.nested.vectors import Array2, Array3, Array4, ArrayX
from jitcore.array.tensor import Tensor
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.random.pcg import PCG32
from jitcore.textures.texture import Texture1, Texture2, Texture3

_FLOATS = [dtype for dtype in VarType if dtype.is_float]
_KINDS: dict[type[Typed], Sequence[VarType]] = {
    **dict.fromkeys((FlatArray, Tensor), tuple(VarType)),
    **dict.fromkeys(
        (Array2, Array3, Array4, ArrayX), (*_FLOATS, VarType.Int32, VarType.UInt32, VarType.Bool)
    ),
    **dict.fromkeys((*MATRICES.values(), Complex2, Quaternion4), (VarType.Float32,)),
    **dict.fromkeys((Texture1, Texture2, Texture3), _FLOATS),
    PCG32: [VarType.UInt64],
}

TYPES = {kind._name(dtype): (kind, dtype) for kind, dtypes in _KINDS.items() for dtype in dtypes}
TYPES |= {alias: TYPES[alias + "32"] for alias in ("Int", "UInt", "Float")}


def types_of(backend: JitBackend) -> dict[str, type[Typed]]:
    """The public types of a back end, by name."""
    return {name: array_type(kind, dtype, backend) for name, (kind, dtype) in TYPES.items()}
