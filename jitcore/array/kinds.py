"""Telling the kinds of arrays apart, for the modules that their classes are built on too."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from types import UnionType
from typing import Any, Self

from jitcore.backends.interface import JitBackend


class Rank(enum.IntEnum):
    """Among operands of several kinds, the one of the highest rank arranges the others."""

    FLAT = 0
    VECTOR = 1
    DYNAMIC_VECTOR = 2
    COMPLEX = 3
    QUATERNION = 4
    ROWS = 5
    MATRIX = 6
    ROWS_OF_VECTORS = 7
    MATRIX_OF_VECTORS = 8
    TENSOR = 9
    COOPERATIVE = 10


MATRIX_RANKS = Rank.MATRIX, Rank.MATRIX_OF_VECTORS
_TENSOR = Rank.TENSOR


class ScalarBase:
    """What the files below `scalars.py` need of the arrays of `jitcore.scalar`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[object]:
        raise NotImplementedError

    def __setitem__(self, key: object, value: object) -> None:
        raise NotImplementedError

    def _on(self, backend: JitBackend, as_tensor: bool = False) -> object:
        """The same values in an ordinary array."""
        raise NotImplementedError

    def _zeros(self) -> Self:
        """Zeros of the same type and shape."""
        raise NotImplementedError


def type_of(value: object) -> type:
    """The type of a value. A type stands for itself."""
    return value if isinstance(value, type) else type(value)


def is_array(value: object) -> bool:
    """Whether this is an array of any kind, or an array type. Textures and generators are trees."""
    return isinstance(getattr(value, "_rank", None), Rank)


def is_tensor(value: object) -> bool:
    """Whether this is a tensor or a tensor type."""
    return getattr(value, "_rank", None) is _TENSOR


def is_concrete_type(value: object) -> bool:
    """Whether this is a type with an element type and a back end, as `array_type` makes them."""
    return isinstance(value, type) and hasattr(value, "_dtype")


def is_subtype(value: object, kinds: type | UnionType | tuple[type, ...]) -> bool:
    """`issubclass`, for a value that need not be a class."""
    return isinstance(value, type) and issubclass(value, kinds)


def unshaped(value: Any) -> Any:
    """A tensor's own flat array. Anything else stays as it is."""
    return value.array if is_tensor(value) else value
