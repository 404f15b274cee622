"""Tells type checkers what the functions on arrays take and give. Nothing here acts at run time.

`llvm.pyi` gives the concrete types private attributes, such as `_mask_type`, that name the types
related to them. The protocols here match those, and the decorators give a function its overloads.
Where a result depends on promotion or on an axis, the last overload leaves its type open.
"""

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
from jitcore.ir.ops import ReduceOp


class _Dataclass(Protocol):
    """An instance of a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, object]]


class _Struct(Protocol):
    """An object that lists its fields as Dr.Jit's programs do."""

    @property
    def DRJIT_STRUCT(self) -> Mapping[str, object]: ...


class _Sealed(Protocol):
    """An object of ours that holds arrays, such as a generator or a module."""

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
T = TypeVar("T")
P = ParamSpec("P")
_Related = TypeVar("_Related", covariant=True)


class _HoldsFloats(Protocol):
    """A flat array or a tensor of floats."""

    _holds_floats: ClassVar[Literal[True]]


Component = TypeVar("Component", bound=_HoldsFloats)


class Exactly(Protocol[T]):
    """A flat array or a tensor of the type `T`. Two different types have no such `T` in common."""

    _own_type: T


class Floats(Exactly[T], _HoldsFloats, Protocol[T]):
    """A flat array or a tensor of floats of the type `T`."""


class Vector(Protocol[T, Component]):
    """A vector or a quaternion of the type `T`, whose components are flat arrays of floats."""

    _vector_type: T
    _component_type: Component


class Stackable(Protocol[T]):
    """A flat array or a tensor whose elements are those of the tensor type `T`."""

    _tensor_type: T


class _Comparable(Protocol[_Related]):
    """A flat array or a tensor, by the type that comparing it gives."""

    @property
    def _mask_type(self) -> _Related: ...


class _Flat(Protocol[_Related]):
    """A flat array, by the type of the positions in it."""

    @property
    def _index_type(self) -> _Related: ...


class _Tensor(Protocol):
    """A tensor. Matrices have no flat `array`."""

    @property
    def mT(self) -> object: ...
    @property
    def array(self) -> FlatBase: ...


_SomeTensor = TypeVar("_SomeTensor", bound=_Tensor)


class KeepsFloats(Protocol[P]):
    """A function that gives its argument's type for a flat array or a tensor of floats."""

    @overload
    def __call__(self, value: Floats[T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, value: Reducible, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class KeepsFloatsWithOp(Protocol[P]):
    """Like `KeepsFloats`, for a function that takes a `ReduceOp` first."""

    @overload
    def __call__(self, op: ReduceOp, value: Floats[T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(
        self, op: ReduceOp, value: Reducible, *args: P.args, **kwargs: P.kwargs
    ) -> Any: ...


class KeepsTensors(Protocol[P]):
    """A function that gives its argument's type for a tensor."""

    @overload
    def __call__(self, value: _SomeTensor, *args: P.args, **kwargs: P.kwargs) -> _SomeTensor: ...
    @overload
    def __call__(self, value: Numeric, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class CombinesFloats(Protocol[P]):
    """A function that gives the type of its arguments for floats of one type, then numbers."""

    @overload
    def __call__(self, a: Floats[T], b: Floats[T] | float, c: Floats[T] | float = ..., /) -> T: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class Reduces(Protocol[P]):
    """Like `KeepsFloats`, and for a vector alone it gives the type of a component."""

    @overload
    def __call__(self, value: Vector[T, Component], /) -> Component: ...
    @overload
    def __call__(self, value: Floats[T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, value: Reducible, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class DotProduct(Protocol):
    """A function that gives the type of a component for two vectors of one type."""

    @overload
    def __call__(self, a: Vector[T, Component], b: Vector[T, Component], /) -> Component: ...
    @overload
    def __call__(self, a: Floats[T], b: Floats[T], /) -> T: ...
    @overload
    def __call__(self, a: Numeric, b: Numeric, /) -> Any: ...


class GivesMask(Protocol[P]):
    """A function that gives Booleans of its argument's kind for a flat array or a tensor."""

    @overload
    def __call__(self, value: _Comparable[T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, value: Reducible, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class GivesIndices(Protocol[P]):
    """A function that gives a UInt32 for a flat array."""

    @overload
    def __call__(self, value: _Flat[T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, value: Reducible, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class MakesDtype(Protocol[P]):
    """A function that gives an instance of its first argument."""

    def __call__(self, dtype: type[T], *args: P.args, **kwargs: P.kwargs) -> T: ...


def keeps_type(function: Callable[[Never], object]) -> Callable[[N], N]:
    """Declare that the result has the type of the argument, whatever that is."""
    return cast("Callable[[N], N]", function)


def keeps_floats(function: Callable[Concatenate[Never, P], object]) -> KeepsFloats[P]:
    return cast("KeepsFloats[P]", function)


def reduces(function: Callable[Concatenate[Never, P], object]) -> Reduces[P]:
    return cast("Reduces[P]", function)


def keeps_floats_with_op(
    function: Callable[Concatenate[ReduceOp, Never, P], object],
) -> KeepsFloatsWithOp[P]:
    return cast("KeepsFloatsWithOp[P]", function)


def keeps_tensors(function: Callable[Concatenate[Never, P], object]) -> KeepsTensors[P]:
    return cast("KeepsTensors[P]", function)


def combines_floats(function: Callable[P, object]) -> CombinesFloats[P]:
    return cast("CombinesFloats[P]", function)


def dot_product(function: Callable[[Numeric, Numeric], object]) -> DotProduct:
    return cast("DotProduct", function)


def gives_mask(function: Callable[Concatenate[Never, P], object]) -> GivesMask[P]:
    return cast("GivesMask[P]", function)


def gives_indices(function: Callable[Concatenate[Never, P], object]) -> GivesIndices[P]:
    return cast("GivesIndices[P]", function)


def makes_dtype(function: Callable[Concatenate[Never, P], object]) -> MakesDtype[P]:
    return cast("MakesDtype[P]", function)
