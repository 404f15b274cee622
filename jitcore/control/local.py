"""Local memory: small arrays that each lane has to itself, and indexes as it likes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Generic, SupportsIndex, TypeVar

from jitcore.array.base import ArrayBase
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Mask
from jitcore.array.kinds import is_subtype
from jitcore.autodiff.local import Local as Buffer
from jitcore.autodiff.variable import Variable
from jitcore.control import bodies
from jitcore.control.consistency import Comparison
from jitcore.control.parts import (
    Part,
    leaves,
    overwrite,
)
from jitcore.ir.dtypes import VarType
from jitcore.ops import creation
from jitcore.tracing import regions

T = TypeVar("T")


def alloc_local(dtype: type[T], size: int, value: T | None = None) -> Local[T]:
    """`size` elements of an array type or a dataclass in each lane. They start as `value`, or 0."""
    if value is None:
        return Local._allocate(creation.zeros(dtype), size)
    return Local._allocate(_as_element(dtype, value), size)


def _as_element(dtype: Callable[..., T], value: T) -> T:
    return dtype(value) if is_subtype(dtype, ArrayBase) and type(value) is not dtype else value


class Local(Generic[T]):
    """What `alloc_local` returns. `Local(other)` makes a copy.

    A loop or a branch can capture it or take it as state. Derivatives pass through it. An index out
    of range raises IndexError when the kernel has run.
    """

    _element: Part  # Of zeros.
    _size: int

    def __init__(self, source: Local[T]) -> None:
        self._element, self._size = source._element, source._size
        self._buffers = [Buffer.filled(self._size, zero) for zero in self._zeros()]
        self._buffers[0].for_each(lambda index: self.write(source.read(wrap(index)), wrap(index)))

    @classmethod
    def _allocate(cls, value: T, size: int) -> Local[T]:
        local = object.__new__(cls)
        local._size = operator.index(size)
        element = Part(value, "value")
        arrays = leaves([element])
        if not arrays or not all(isinstance(leaf.source, FlatArray) for leaf in arrays):
            raise TypeError(
                "alloc_local: expected an array type or a dataclass of them, "
                f"got {type(value).__name__}"
            )
        local._buffers = [Buffer.filled(local._size, leaf.value) for leaf in arrays]
        # The template of an element must not keep values alive, least of all symbolic ones.
        for leaf in arrays:
            leaf.value = type(leaf.source)(0)
        local._element = Part(element.build(), "value")
        return local

    def _zeros(self) -> list[Variable]:
        return [leaf.value for leaf in leaves([self._element])]

    def _address(self, index: SupportsIndex, active: Mask) -> tuple[FlatArray, FlatArray]:
        like = wrap(self._zeros()[0])
        if not isinstance(index, FlatArray):
            if not 0 <= operator.index(index) < self._size:
                raise IndexError(
                    f"index {index} is out of range for local memory of size {self._size}"
                )
            index = like._as(VarType.UInt32)(operator.index(index))
        if not index._dtype.is_integer:
            raise TypeError(f"local memory needs an integer index, got {type(index).__name__}")
        return index, like._as(VarType.Bool)(active)

    def read(self, index: SupportsIndex, active: Mask = True) -> T:
        """The element at `index`, and zero where `active` is false."""
        address = self._address(index, active)
        element: T = self._element.build()
        for leaf, buffer in zip(leaves([Part(element, "")]), self._buffers):
            overwrite(leaf.source, buffer.read(*address))
        bodies.report_growth(self)
        return element

    def write(self, value: T, index: SupportsIndex, active: Mask = True) -> None:
        """Store `value` at `index` where `active` holds."""
        address = self._address(index, active)
        element = Part(_as_element(type(self._element.source), value), "value")
        sides = "when allocated", "in this write"
        Comparison("local memory", sides, strict=False).check(self._element, element)
        for leaf, buffer in zip(leaves([element]), self._buffers):
            buffer.write(leaf.value, *address)
        bodies.report_growth(self)

    def __getitem__(self, index: SupportsIndex) -> T:
        return self.read(index)

    def __setitem__(self, index: SupportsIndex, value: T) -> None:
        self.write(value, index)

    def __copy__(self) -> Local[T]:
        return Local(self)

    def __deepcopy__(self, memo: object) -> Local[T]:
        return Local(self)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Local[{type(self._element.source).__name__}, {self._size}]"

    def _is_outer(self) -> bool:
        """Whether it was allocated outside the symbolic body that is being traced."""
        return self._buffers[0].origin.scope is not regions.stack.frames[-1].scope.scope

    def _checkpoint(self) -> None:
        for buffer in self._buffers:
            buffer.restart()
