"""Tensors: a flat array with a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, Self, cast

import numpy as np

from jitcore.array import elements, host, imports, promotion, text
from jitcore.array.base import (
    ArrayBase,
    Operand,
    Typed,
    VarState,
    array_type,
    compute,
    highest_ranked,
    is_operand,
)
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.indexing import access, layout, selection, subscripts, temporaries
from jitcore.array.indexing.layout import Shape
from jitcore.array.kinds import Rank, unshaped
from jitcore.array.protocols import HANDLERS
from jitcore.ir.dtypes import NDArray, VarType, from_numpy
from jitcore.ir.operators import binary_operators
from jitcore.ir.ops import Op
from jitcore.tracing import views

_new = object.__new__


def _elementwise(name: str, op: Op, reflected: bool) -> Callable[[Tensor, object], ArrayBase]:
    """An operator, with a shortcut for a number, a tensor of the same shape, or one of none."""
    operate = getattr(FlatArray, name)

    def method(self: Tensor, other: Any) -> ArrayBase:
        array, shape, kind = self._array, self._shape, type(other)
        if kind is not type(self):
            theirs, fits = other, kind is float or kind is int
        else:
            theirs, fits = other._array, other._shape == shape
            if not (fits or other._shape):
                fits = theirs._node.width == 1
            elif not (fits or shape):
                fits, shape = array._node.width == 1, other._shape
        # An array of width 1 may stand for all elements, and `_apply` has to widen the result.
        if not fits or (values := operate(array, theirs))._node.width != prod(shape):
            return self._apply(op, other, self) if reflected else self._apply(op, self, other)
        tensor = _new(type(self) if type(values) is type(array) else tensor_type(values))
        tensor._array, tensor._shape = values, shape
        return tensor

    return method


@binary_operators(_elementwise)
class Tensor(ArrayBase):
    """An n-dimensional array, stored in row-major order in the flat array `.array`.

    `array` is a number, nested lists, a NumPy array or any array of ours, and is copied. With
    `shape`, its elements fill that shape. `flip_axes` reverses its axes, which turns an `Array3f`
    of width n into n rows. Tensors broadcast and are indexed as in NumPy, but a slice is a copy.
    """

    __slots__ = ("__weakref__", "_array", "_selection", "_shape")
    _rank = Rank.TENSOR

    def __init__(
        self, array: object = (), shape: Sequence[int] | None = None, flip_axes: bool = False
    ) -> None:
        array, natural = _elements(array, flat_type(self))
        if flip_axes:
            array, natural = layout.permuted(array, natural, range(len(natural))[::-1])
        shape = natural if shape is None else layout.as_shape(shape)
        if prod(shape) != len(array) or min(shape, default=0) < 0:
            raise ValueError(f"{len(array)} elements do not make a tensor of shape {shape}")
        self._array: FlatArray = array
        self._shape: Shape = shape

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return f"TensorX{dtype.suffix}"

    def _split(self) -> tuple[Sequence[FlatArray], Shape]:
        return (self.array,), self._shape

    @classmethod
    def _join(cls, children: Sequence[FlatArray], shape: Shape) -> Tensor:
        (array,) = children
        return shaped(layout.widened(_fitting(array, shape), prod(shape)), shape)

    def _operand(self, value: Any) -> tuple[Any, Shape]:
        """Anything that may stand beside a tensor, as a flat array or a number, and a shape."""
        if isinstance(value, Tensor):
            return value.array, value._shape
        if isinstance(value, FlatArray):
            return value, () if len(value) == 1 else value.shape
        if (highest := first_array(value)) is not None:
            return _elements(value, listed_type(highest, value))
        shape = np.shape(value)
        if shape:
            value = np.ravel(value) if isinstance(value, np.ndarray) else np.ravel(value).tolist()
        return self.array._operand(value), shape

    def _lift(self, function: Callable[..., ArrayBase], operands: Sequence[object]) -> Any:
        pairs = [self._operand(operand) for operand in operands]
        shape = layout.common_shape([own for _, own in pairs])
        size = prod(shape)
        aligned = [
            array if prod(own) in (1, size) else layout.stretched(array, own, shape)
            for array, own in pairs
        ]
        result = function(*aligned)

        def restore(array: object) -> object:
            return self._join([array], shape) if isinstance(array, FlatArray) else array

        return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)

    def _compute(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        shape, flat = self._shape, list[object]()
        for operand in operands:
            if isinstance(operand, Tensor) and operand._shape == shape:
                flat.append(operand.array)
            elif type(operand) in (int, float):
                flat.append(operand)
            else:
                return super()._compute(op, operands)
        return self._join([compute(op, *flat)], shape)

    def _assign(self, source: Self) -> None:
        self._array._rebind(source.array)
        self._shape = source._shape

    @property
    def array(self) -> FlatArray:
        """The elements in row-major order. Writing to them changes the tensor."""
        # A write cannot tell that a lone element is a tensor's, and may broadcast it.
        array = self._array
        return array if array._node.width == prod(self._shape) else _fitting(array, self._shape)

    @array.setter
    @temporaries.assigns
    def array(self, value: object) -> None:
        if getattr(value, "_dtype", self._dtype).is_float and not self._dtype.is_float:
            raise TypeError(
                f"expected elements for a {type(self).__name__}, got {type(value).__name__}. "
                "Convert them, or the tensor"
            )
        elements = _fitting(type(self._array)(value), self._shape)
        self._array._rebind(layout.widened(elements, prod(self._shape)))

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def state(self) -> VarState:
        """Where the value is."""
        return self.array.state

    def _permuted(self, axes: Sequence[int]) -> Tensor:
        own = self._shape
        moved, shape = layout.permuted(self.array, own, axes)
        temporaries.taken_from(self._array, moved, views.transposing(own, tuple(axes)))
        return shaped(moved, shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self._permuted(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"expected at least two axes to swap, got the shape {self._shape}")
        return self._permuted((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def _product(self, *operands: object) -> Tensor:
        if not all(map(is_factor, operands)):
            return NotImplemented  # type: ignore[no-any-return]
        multiply = HANDLERS["matmul"]  # In `linalg/multiplication.py`.
        return shaped(*multiply([self._operand(operand) for operand in operands]))

    def __matmul__(self, other: Operand) -> Tensor:
        return self._product(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._product(other, self)

    def __imatmul__(self, other: Operand) -> Self:
        return cast(Self, self._update("__matmul__", other))

    def numpy(self) -> NDArray:
        return self.array.numpy().reshape(self._shape)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor without axes has no length. Read it with .item()")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__copy__().__getitem__, range(len(self)))

    def __index__(self) -> int:
        return self.array.__index__()

    def _subscript(self, key: object) -> tuple[object, FlatArray | None]:
        """A subscript, and its elements if it is a mask that has or broadcasts to our shape."""
        if type(key) is tuple:
            return key, None
        entry = subscripts.as_entry(self.array, key)
        if not isinstance(entry, subscripts.Indices) or not entry.is_mask:
            return entry, None
        own, shape = entry.shape, self._shape
        if len(own) != len(shape) or not layout.broadcasts_to(own, shape):
            return entry, None
        return entry, layout.stretched(entry.values, own, shape)

    def __getitem__(self, key: object) -> Any:
        entry, mask = self._subscript(key)
        if mask is not None:
            return selection.deferred(self, mask)
        return shaped(*access.read(self.array, self._shape, entry))

    @temporaries.assigns
    def __setitem__(self, key: object, value: object) -> None:
        entry, mask = self._subscript(key)
        array, shape, kind = self.array, self._shape, type(self.array)
        if mask is None:
            access.write(array, shape, entry, *_elements(value, kind))
        else:
            value = selection.unselected(value, mask)
            access.write_masked(array, shape, mask, *_elements(value, kind))

    def __repr__(self) -> str:
        if self.state is VarState.Symbolic:
            return f"<symbolic {type(self).__name__} of shape {self._shape}>"
        return text.array_text(self)


def tensor_type(like: Typed | type[Typed]) -> type[Tensor]:
    """The tensor type with the elements and the back end of an array or an array type."""
    return array_type(Tensor, like._dtype, like._backend)


def shaped(array: FlatArray, shape: Shape) -> Tensor:
    """The tensor of a flat array's element type and back end that takes the array over."""
    tensor = _new(array_type(Tensor, array._dtype, array._backend))
    tensor._array, tensor._shape = array, shape
    return tensor


def _fitting(array: FlatArray, shape: Shape) -> FlatArray:
    """The array, if it fills the shape or broadcasts to it."""
    if array._node.width not in (1, prod(shape)):
        raise ValueError(f"{len(array)} elements do not make a tensor of shape {shape}")
    return array


def is_factor(value: object) -> bool:
    """Whether a tensor multiplies with this. The lanes of a matrix are not where its batch is."""
    if isinstance(value, ArrayBase):
        return value._rank < Rank.ROWS or value._rank is Rank.TENSOR
    return is_operand(value)


def first_array(source: object) -> ArrayBase | None:
    """The array that `source` is, or the one that leads those in nested lists."""
    if elements.is_varying(source):
        return elements.as_array(source)  # type: ignore[no-any-return]
    if not host.may_hold_arrays(source):
        return source if isinstance(source, ArrayBase) else None
    if set(map(type, source)) <= {bool, int, float}:
        return None
    return highest_ranked([first_array(entry) for entry in source])


def listed_type(highest: ArrayBase, source: object) -> type[FlatArray]:
    """The flat type for an array, or for all arrays and numbers in nested lists."""
    entries = [source]
    while any(map(host.may_hold_arrays, entries)):
        entries = [x for row in entries for x in (row if host.may_hold_arrays(row) else [row])]
    dtypes = {x._dtype for x in entries if isinstance(x, ArrayBase)}
    dtypes |= {from_numpy(x.dtype) for x in entries if isinstance(x, np.ndarray)}
    dtype = promotion.with_numbers(promotion.holding_dtype("a list", dtypes), entries)
    return flat_type(highest)._as(dtype)


def _elements(source: Any, kind: type[FlatArray]) -> tuple[FlatArray, Shape]:
    """A copy of anything that makes a tensor, as a flat array of this type and a shape."""
    if hasattr(source, "_as_tensor"):  # Cooperative vectors and matrix views, from a higher layer.
        source = source._as_tensor()
    source = host.unrolled(source)
    if isinstance(source, Tensor | FlatArray):
        return kind(unshaped(source)), source.shape
    if isinstance(source, int | float):
        return kind(source), ()
    if first_array(source) is None or not len(source):
        return imports.elements(source, kind)
    rows = [_elements(row, kind) for row in source]
    shape = layout.common_shape(own for _, own in rows)
    parts = [(layout.stretched(*row, shape), (1, *shape)) for row in rows]
    return access.concatenated(parts, 0)
