"""The index and the mask of a gather or a scatter: converting and checking them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitcore.array.base import ArrayBase, Typed, array_type
from jitcore.array.flat import FlatArray
from jitcore.array.hints import Mask
from jitcore.array.indexing import layout
from jitcore.array.kinds import is_concrete_type, type_of, unshaped
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import BOOL, LITERAL, literal
from jitcore.trees import variables


class Address(NamedTuple):
    """Which element each lane accesses, and whether it does."""

    position: FlatArray
    active: FlatArray
    known: tuple[int, ...]  # Indices that are certain to be accessed.

    def require_within(self, size: int) -> None:
        for index in self.known:
            if not 0 <= index < size:
                raise IndexError(f"index {index} is out of range for an array of size {size}")

    def read(self, memory: FlatArray) -> FlatArray:
        if self.known:
            self.require_within(len(memory))
        return primitives.gather(memory, self.position, self.active, True, type(memory))

    def of_records(self, memory: FlatArray, length: int) -> tuple[list[FlatArray], FlatArray]:
        """The indices of the elements of a record, and the lanes whose record exists.

        Checking the record's own index takes one test, and catches those whose product wraps.
        """
        count = len(memory) // length
        self.require_within(count)
        inside = layout.in_range(self.position, count, self.active)
        first = memory._as(VarType.UInt32)(self.position) * length
        return [first + offset if offset else first for offset in range(length)], inside


def describe(value: object) -> str:
    """The name of a type, or of a value's type, with the back end if it has one."""
    kind = type_of(value)
    return f"{kind.__module__}.{kind.__name__}" if is_concrete_type(kind) else kind.__name__


def checked_address(function: str, memory: object, index: Any, active: Mask) -> Address:
    """Check an index and a mask, and make arrays of them on the back end of `memory`."""
    like = memory if isinstance(memory, FlatArray) else next(variables(memory), None)
    if not isinstance(like, FlatArray):
        raise TypeError(f"{function}: expected an array or a tree of them, got {describe(memory)}")
    is_plain = active is True and isinstance(index, FlatArray) and index._dtype.is_integer
    if is_plain and (node := index._node).op is not LITERAL and node.device is like._node.device:
        mask = array_type(FlatArray, BOOL, like._backend)._of(literal(node.device, BOOL, True))
        return Address(index._like(index), mask, ())
    index, active = unshaped(index), unshaped(active)
    for role, array, kinds in ("index", index, "iu"), ("mask", active, "b"):
        if isinstance(array, ArrayBase):
            require_backend(function, like, array)
            if not isinstance(array, FlatArray) or array._dtype.kind not in kinds:
                wanted = "a flat array of integers" if role == "index" else "a Bool array"
                raise TypeError(f"{function}: the {role} is {wanted}, got {type(array).__name__}")
    known: tuple[int, ...] = ()
    if isinstance(index, FlatArray):
        position = index._like(index)  # The index may be one of the arrays that are written.
        if index._node.op is Op.LITERAL and len(index):
            known = (int(index._dtype.decode(index._node.attr)),)
    else:
        values = np.asarray(index)
        if values.size and not (values.dtype.kind in "iu" or type(index) is int):
            raise TypeError(
                f"{function}: indices are integers, got {values.dtype} in {index!r:.40}"
            )
        known = (int(values.min()), int(values.max())) if values.size else ()
        if values.dtype == object:
            values = np.asarray(-1)
        position = like._as(layout.index_dtype(known))(values)
    mask = like._as(VarType.Bool)(active)
    certain = regions.restrict(mask._node) if known else mask._node
    always = certain.op is Op.LITERAL and certain.attr and certain.width
    return Address(position, mask, known if always else ())


def require_backend(function: str, a: Typed | type[Typed], b: Typed | type[Typed]) -> None:
    if a._backend is not b._backend:
        raise TypeError(
            f"{function}: {describe(a)} and {describe(b)} are on different back ends: "
            "convert one of them"
        )
