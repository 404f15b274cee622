"""The cooperative vector."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, SupportsIndex, TypeVar, overload

import numpy as np

from jitcore.array import promotion
from jitcore.array.base import ArrayBase, VarState, array_type, common_state, highest_ranked
from jitcore.array.flat import FlatArray, flat_type, wrap
from jitcore.array.indexing.layout import checked_index
from jitcore.array.kinds import Rank, ScalarBase, is_subtype
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.ops import Access, Op
from jitcore.trees import branch, evaluation

if TYPE_CHECKING:
    import typing_extensions  # Before Python 3.13, only its TypeVar has a default.

    Flat = typing_extensions.TypeVar("Flat", bound=FlatArray, covariant=True, default=Any)
else:
    Flat = TypeVar("Flat")

MAX_LENGTH = 1024
_SCALARS, _OPERANDS = (FlatArray, int, float), (Variable, int, float)


def checked_length(length: int) -> int:
    if not 0 < length <= MAX_LENGTH:
        raise ValueError(f"a cooperative vector has 1 to {MAX_LENGTH} elements, got {length}")
    return length


def _is_flat_numpy(value: object) -> bool:
    return isinstance(value, np.generic | np.ndarray) and value.ndim < 2


def _elements(source: object) -> Iterator[object]:
    """The flat arrays, numbers and one-dimensional ndarrays in nested input."""
    if isinstance(source, Tensor) and source.ndim > 2:
        raise ValueError(f"CoopVec: expected a tensor of shape (length, n), got {source.shape}")
    if isinstance(source, Tensor):
        rows = [source] if source.ndim == 0 else [source[i] for i in range(source.shape[0])]
        yield from (row.array for row in rows)
    elif isinstance(source, _SCALARS) or _is_flat_numpy(source):
        yield source
    elif isinstance(source, ArrayBase | ScalarBase | np.ndarray | list | tuple | Iterator):
        for part in source:
            if isinstance(part, _SCALARS):
                yield part
            else:
                yield from _elements(part)
    elif (level := branch(source)) is not None:
        yield from _elements(list(level.children))
    else:
        raise TypeError(f"CoopVec: expected arrays and numbers, got {type(source).__name__}")


def _packed(elements: Sequence[object], like: ArrayBase | None = None) -> Variable:
    """The elements in their common type. `like` gives the type of numbers that stand alone."""
    checked_length(len(elements))
    first = highest_ranked(elements)
    first = like if first is None else first
    if first is None:
        raise TypeError("CoopVec: at least one element must be an array, to give the type")
    flat = flat_type(first)(0)
    operands = list(map(flat._operand, elements))
    dtype = promotion.common_dtype([flat, *operands])
    return primitives.pack([promotion.convert(operand, dtype, flat) for operand in operands])


class CoopVec(Variable, ArrayBase, Generic[Flat]):
    """A vector in every lane, kept in whatever form makes `matvec` fast.

    `CoopVec(x, y, 1.0)` packs flat arrays and numbers; nested arrays, lists, other vectors and the
    rows of a tensor are unpacked into it. `x, y, z = vector` takes it apart again. Operators and
    element-wise functions work on it directly, with a flat array or a number standing for the same
    value in every element, converted to the vector's type.
    """

    __slots__ = ()
    _rank = Rank.COOPERATIVE

    def __new__(cls, *elements: object) -> Self:
        only = elements[0] if len(elements) == 1 else None
        packed = only if isinstance(only, CoopVec) else _packed(list(_elements(elements)))
        return vector(packed)  # type: ignore[return-value]

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return "CoopVec"

    def _operand(self, value: object) -> promotion.Scalar:
        """A value beside this vector in an op: a vector, or a scalar for all its elements."""
        if isinstance(value, _OPERANDS):
            return value
        if _is_flat_numpy(value):
            return FlatArray._operand(self.type(0), value)
        return vector(_packed(list(_elements(value)), self))

    def _compute(self, op: Op, operands: Sequence[object]) -> CoopVec:
        mixed = list(map(self._operand, operands))
        # A vector of floats keeps its type, since a product with a matrix is likely to follow.
        floats = [x for x in mixed if isinstance(x, CoopVec) and x._dtype.is_float]
        for other in floats:
            if other._dtype is not floats[0]._dtype:
                raise TypeError(
                    f"cooperative vectors of {floats[0]._dtype.name} and of {other._dtype.name} "
                    "do not combine: convert one with coop.cast"
                )
        for i, x in enumerate(mixed):
            if floats and isinstance(x, FlatArray) and x._dtype.is_float:
                mixed[i] = promotion.convert(x, floats[0]._dtype, x)
        return vector(promotion.apply(op, mixed))

    def _lift(self, function: Callable[..., object], operands: Sequence[object]) -> CoopVec:
        columns = [
            list(x) if isinstance(x, CoopVec) else [x] * len(self)
            for x in map(self._operand, operands)
        ]
        for column in columns:
            if len(column) != len(self):
                raise ValueError(
                    f"cooperative vectors of lengths {len(self)} and {len(column)} do not combine"
                )
        return CoopVec(*map(function, *columns))

    def _assign(self, source: Self) -> None:
        self._rebind(source)

    def _astype(self, dtype: VarType) -> CoopVec:
        return vector(primitives.cast(self, dtype))

    def _as_tensor(self) -> Tensor:
        (length, width), device = self.shape, self._node.device
        flat = wrap(primitives.broadcast(self.type(0), length * width))
        lane = wrap(primitives.lane(device, width))
        entries = [(element, lane + i * width) for i, element in enumerate(self)]
        everywhere = primitives.literal(device, VarType.Bool, True)
        primitives.scatter(flat, entries, everywhere, Access(checked=False), distinct=True)
        return tensor_type(self)(flat, self.shape)

    @property
    def type(self) -> builtins.type[Flat]:
        """The flat array type of the elements."""
        return flat_type(self)  # type: ignore[return-value]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length and the number of lanes."""
        return self._node.length, self._node.width

    @property
    def state(self) -> VarState:
        """Where the value is."""
        return common_state(self)

    def numpy(self) -> NDArray:
        evaluation.eval(self)
        return np.stack([element.numpy() for element in self])

    def __len__(self) -> int:
        return self._node.length

    def __iter__(self) -> Iterator[Flat]:
        kind = self.type
        return iter([kind._like(primitives.extract(self, i)) for i in range(len(self))])

    def _position(self, key: object) -> int:
        if not hasattr(key, "__index__"):
            raise TypeError(f"expected an integer, a slice or a mask, got {type(key).__name__}")
        return checked_index(key, len(self), "a vector of length {}")

    @overload  # type: ignore[override]
    def __getitem__(self, key: slice) -> CoopVec[Flat]: ...
    @overload
    def __getitem__(self, key: SupportsIndex) -> Flat: ...
    def __getitem__(self, key: SupportsIndex | slice) -> CoopVec[Flat] | Flat:
        """An element for an integer, a shorter vector for a slice."""
        if isinstance(key, slice):
            return CoopVec(list(self)[key])
        return self.type._like(primitives.extract(self, self._position(key)))

    def __setitem__(self, key: SupportsIndex | slice | ArrayBase, value: object) -> None:
        """Replace an element or a slice, or with a mask, the lanes or elements where it holds."""
        if isinstance(key, ArrayBase) and key._dtype is VarType.Bool:
            self._rebind(cast(self._compute(Op.SELECT, (key, value, self)), self.type))
            return
        elements = list(self)
        positions = range(len(self))[key] if isinstance(key, slice) else [self._position(key)]
        values = list(_elements(value))
        if len(values) not in (1, len(positions)):
            raise ValueError(f"cannot assign {len(values)} elements to {len(positions)}")
        for position, element in zip(positions, values * len(positions)):
            elements[position] = self.type(element)
        self._rebind(primitives.pack(elements))

    def __copy__(self) -> Self:
        return self._like(self)

    def __repr__(self) -> str:
        return f"CoopVec[{self._dtype.name}, shape={self.shape}]"


def vector(variable: Variable) -> CoopVec:
    """A vector-valued variable as the CoopVec of its element type and back end."""
    node = variable._node
    return array_type(CoopVec, node.dtype, node.device.backend)._like(variable)


def cast(x: CoopVec, dtype: type[Flat], /) -> CoopVec[Flat]:
    """`x` with the elements of another flat array type, such as `Float16`."""
    if not isinstance(x, CoopVec) or not is_subtype(dtype, FlatArray):
        raise TypeError(
            f"cast: expected a CoopVec and a flat array type, got {type(x).__name__} and {dtype!r}"
        )
    if dtype._backend is not x._backend:
        raise TypeError(f"cast: the vector is on {x._node.device}, the type on {dtype._device()}")
    return x._astype(dtype._dtype)
