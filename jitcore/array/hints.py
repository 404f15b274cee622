"""What the functions on arrays take, for type checkers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Literal,
    Never,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    overload,
)

import numpy as np

from jitcore.array.base import ArrayBase, FlatBase, Operand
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

Reducible = Numeric | Set[object] | Iterator[object] | ValuesView[object]
"""What has entries to combine."""

Mask = ArrayBase | bool | np.bool_ | NDArray | list[bool]
Axes = int | Sequence[int] | None
Index = ArrayBase | int | np.integer | NDArray | Sequence[int]

A = TypeVar("A", bound=ArrayBase)
N = TypeVar("N", bound=Numeric)
P = ParamSpec("P")


class _Floats(Protocol):
    """A flat array or a tensor of floats. `llvm.pyi` marks their types."""

    _holds_floats: ClassVar[Literal[True]]


class _Tensor(Protocol):
    @property
    def mT(self) -> object: ...
    @property
    def array(self) -> FlatBase: ...


_F = TypeVar("_F", bound=_Floats)
_T = TypeVar("_T", bound=_Tensor)


class KeepsFloats(Protocol[P]):
    @overload
    def __call__(self, value: _F, *args: P.args, **kwargs: P.kwargs) -> _F: ...
    @overload
    def __call__(self, value: Reducible, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class KeepsTensors(Protocol[P]):
    @overload
    def __call__(self, value: _T, *args: P.args, **kwargs: P.kwargs) -> _T: ...
    @overload
    def __call__(self, value: Numeric, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class CombinesFloats(Protocol[P]):
    @overload
    def __call__(self, a: _F, b: _F | float, c: _F | float = ..., /) -> _F: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...


def keeps_floats(function: Callable[Concatenate[Never, P], object]) -> KeepsFloats[P]:
    """Declare that for a flat array or a tensor of floats, the result has the argument's type."""
    return cast("KeepsFloats[P]", function)


def keeps_tensors(function: Callable[Concatenate[Never, P], object]) -> KeepsTensors[P]:
    """Declare that for a tensor, the result has the argument's type."""
    return cast("KeepsTensors[P]", function)


def combines_floats(function: Callable[P, object]) -> CombinesFloats[P]:
    """Declare that floats of one type, and numbers after them, give that type."""
    return cast("CombinesFloats[P]", function)
