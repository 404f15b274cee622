"""Points and indices as rows of a flat array: taking them from the user, and reading them back."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from jitcore.array.base import ArrayBase, Operand, array_type
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.nested.vectors import VECTORS, ArrayX, Nested
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.ops import ranges, shapes
from jitcore.ops.addresses import require_backend
from jitcore.tracing import regions
from jitcore.trees import variables

F32, I32, U32 = VarType.Float32, VarType.Int32, VarType.UInt32


def backend_of(*values: object) -> JitBackend:
    """That of the first of our arrays among the values, or else the default."""
    found = (x._backend for x in values if isinstance(x, ArrayBase))
    return next(found, None) or devices.default_backend()


def as_rows(
    name: str, value: object, dtype: VarType, backend: JitBackend, columns: Container[int] = (3,)
) -> Tensor:
    """A copy of a matrix, or of a nested array with a row for each of its lanes."""
    given = value if isinstance(value, ArrayBase) else np.asarray(value)
    if isinstance(given, np.ndarray) and not given.size and given.shape[1:] in ((), (3,)):
        given = np.zeros((0, 3), int)
    kind = given.dtype.kind if isinstance(given, np.ndarray) else given._dtype.kind
    if kind not in ("iuf" if dtype.is_float else "iu"):
        expected = "numbers" if dtype.is_float else "integers"
        found = given.dtype if isinstance(given, np.ndarray) else type(given).__name__
        raise TypeError(f"{name}: expected {expected}, got {found}")
    rows = array_type(Tensor, dtype, backend)(given, flip_axes=isinstance(given, Nested))
    if rows.ndim != 2 or rows.shape[1] not in columns:
        shapes = " or ".join(f"(n, {count})" for count in (2, 3) if count in columns)
        raise ValueError(f"{name}: expected the shape {shapes}, got {rows.shape}")
    return rows


def vector(components: Iterable[FlatArray]) -> Nested:
    """The nested array of these components."""
    parts = list(components)
    return array_type(VECTORS.get(len(parts), ArrayX), parts[0]._dtype, parts[0]._backend)(parts)


def as_vector(name: str, value: Operand, like: FlatArray, size: int = 3) -> Nested:
    """A query's point or direction, in Float32 on the back end of `like`."""
    for array in variables(value):
        require_backend(name, like, wrap(array))
    is_rows = isinstance(value, list | tuple) and all(isinstance(x, list | tuple) for x in value)
    if is_rows or (isinstance(value, Tensor | np.ndarray) and value.ndim > 1):
        value = as_rows(name, value, F32, like._backend, (size,)).T
    elif isinstance(value, Nested) and len(value) != size:
        raise ValueError(f"{name}: expected {size} components, got {len(value)}")
    return array_type(VECTORS[size], F32, like._backend)(value)


def lanes(like: FlatArray, count: int) -> FlatArray:
    """The UInt32 numbers below `count`."""
    return ranges.arange(like._as(U32), count)


def table(fields: list[FlatArray], stride: int) -> FlatArray:
    """A row for each lane: its fields, and zeros up to the stride."""
    rows: FlatArray = shapes.ravel(
        vector([*fields, *[type(fields[0])(0)] * (stride - len(fields))])
    )
    return rows


def read(
    source: FlatArray, row: FlatArray, stride: int, count: int, active: FlatArray | bool = True
) -> list[FlatArray]:
    """The first `count` fields of a row that is known to exist in all active lanes."""
    mask = wrap(Variable._of(regions.restrict(row._as(VarType.Bool)(active)._node)))
    first = row._as(U32)(row) * stride
    return [wrap(primitives.gather(source, first + i, mask, checked=False)) for i in range(count)]
