"""What the functions on arrays take, for type checkers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from jitcore.array.base import ArrayBase, Operand
from jitcore.ir.dtypes import NDArray


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, object]]


class _Struct(Protocol):
    @property
    def DRJIT_STRUCT(self) -> Mapping[str, object]: ...


class _Sealed(Protocol):
    def _split(self) -> tuple[Sequence[object], object]: ...


Numeric = Operand | Mapping[Any, object] | _Dataclass | _Struct | _Sealed
"""An operand, or a tree of them."""

Mask = ArrayBase | bool | np.bool_ | NDArray | list[bool]
Axes = int | Sequence[int] | None
Index = ArrayBase | int | np.integer | NDArray | Sequence[int]

A = TypeVar("A", bound=ArrayBase)
N = TypeVar("N", bound=Numeric)
