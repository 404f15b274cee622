"""Flat arrays: one number per lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np

from jitcore.array import derivatives, dlpack, elements, host, imports, promotion, text
from jitcore.array.base import ArrayBase, FlatBase, Typed, VarState, array_type, highest_ranked
from jitcore.array.elements import Element
from jitcore.array.indexing import access, layout, selection, subscripts, temporaries
from jitcore.array.kinds import Rank, is_tensor, unshaped
from jitcore.autodiff import primitives
from jitcore.autodiff.derivatives import DERIVATIVES
from jitcore.autodiff.primitives import arithmetic
from jitcore.autodiff.tape import tracked
from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.operators import BINARY, binary_operators
from jitcore.ir.ops import Op
from jitcore.runtime import scheduler
from jitcore.tracing.node import (
    BOOL,
    Node,
    binary,
    innermost_scope,
    literal,
    literal_bits,
    with_number,
)

_STATES = {Op.LITERAL: VarState.Literal, Op.LOAD: VarState.Evaluated, Op.COMMIT: VarState.Dirty}
_NUMBERS, _new, _VECTOR = (int, float), object.__new__, Rank.VECTOR
_Operator = Callable[["FlatArray", object], ArrayBase]


def _otherwise(op: Op, reflected: bool) -> _Operator:
    """The operator for operands that need promotion or lining up."""
    mirrored = next(other for other, meaning in BINARY.items() if meaning == (op, not reflected))

    def operator(self: FlatArray, other: object) -> ArrayBase:
        if isinstance(other, ArrayBase) and other._rank is _VECTOR:
            result: ArrayBase = getattr(other, mirrored)(self)
            return result
        return self._apply(op, other, self) if reflected else self._apply(op, self, other)

    return operator


def _arithmetic(op: Op, reflected: bool) -> _Operator:
    """An arithmetic operator, with a shortcut for operands that need no promotion."""
    plain = {dtype for dtype in VarType if dtype.kind in op.kinds}
    floats, numbers = {dtype for dtype in plain if dtype.is_float}, plain - {BOOL}
    is_smooth, otherwise = any(DERIVATIVES.get(op, ())), _otherwise(op, reflected)

    def operator(self: FlatArray, other: Any) -> ArrayBase:
        a, x, kind = self._node, self._vertex, type(other)
        if kind is type(self) and a.dtype in plain:
            b, y = other._node, other._vertex
            if is_smooth and (x is not None or y is not None):
                if reflected:
                    return arithmetic(kind, op, b, a, y, x)
                return arithmetic(kind, op, a, b, x, y)
            node = binary(op, b, a) if reflected else binary(op, a, b)
        elif not (
            (kind is float and a.dtype in floats) or (kind is int and a.dtype in numbers)
        ) or (a.dtype.narrow_range and promotion.exceeds_half(other)):
            return otherwise(self, other)
        elif x is None or not is_smooth:
            node = with_number(op, a, other, reflected)
        elif reflected:
            return arithmetic(type(self), op, literal(a.device, a.dtype, other), a, None, x)
        else:
            return arithmetic(type(self), op, a, literal(a.device, a.dtype, other), x, None)
        result = _new(type(self))
        result._node, result._vertex = node, None
        return result

    return operator


def _comparison(op: Op, reflected: bool) -> _Operator:
    """A comparison operator, with a shortcut for a number that the array's type can hold."""

    def operator(self: FlatArray, other: Any) -> ArrayBase:
        node, kind = self._node, type(other)
        dtype, (low, high) = node.dtype, node.dtype.limits
        fits = (kind is float and dtype.is_float) or (kind is int and low <= other <= high)
        if fits and not (dtype.narrow_range and promotion.exceeds_half(other)):
            right = literal(node.device, dtype, other)
        elif kind is type(self):
            right = other._node
        else:
            return self._apply(op, other, self) if reflected else self._apply(op, self, other)
        mask = binary(op, right, node) if reflected else binary(op, node, right)
        return array_type(FlatArray, BOOL, self._backend)._of(mask)

    return operator


def _operator(name: str, op: Op, reflected: bool) -> _Operator:
    if op is Op.POW:
        return ArrayBase.__rpow__ if reflected else ArrayBase.__pow__
    return (_comparison if op.comparison else _arithmetic)(op, reflected)


@binary_operators(_operator)
class FlatArray(FlatBase):
    """A lazy one-dimensional array. One of width 1 broadcasts against any other.

    `Float(1, 2, 3)`, `Float([1, 2, 3])`, `Float(ndarray)` and `Float(other_array)` all copy,
    and convert the elements.
    """

    __slots__ = ()

    def __init__(self, *args: object) -> None:
        source: Any = args[0] if len(args) == 1 else args
        dtype, self._vertex = self._dtype, None
        if type(source) is Element and dtype.is_float:
            source = elements.beside(source, dtype)
        device = devices.current.get(self._backend) or self._device()
        if isinstance(source, FlatArray) and (node := source._node).device is device:
            if node.scope is not None:
                innermost_scope((node,))
            if node.dtype is not dtype:
                source = primitives.cast(source, dtype)
            self._node = source._node
            if source._vertex is not None and tracked(source) is not None:
                self._vertex = source._vertex
        elif isinstance(source, _NUMBERS):
            self._node = literal(device, dtype, source)
        elif is_tensor(source) and source.ndim <= 1:
            FlatArray.__init__(self, source.array)
        elif not args:
            self._node = literal_bits(self._device(), dtype, 0, width=0)
        elif dlpack.is_on_gpu(source) and len(getattr(source, "shape", ())) <= 1:
            self._node = imports.elements(source, type(self))[0]._node
        elif elements.holds_any(source := host.unrolled(source)) and dtype.is_float:
            plain = self._of(self._through_host(derivatives.detach(source)))
            self._node, self._vertex = plain._node, elements.joined(plain, source)._vertex
        else:
            self._node = self._through_host(source)

    @classmethod
    def _through_host(cls, source: object) -> Node:
        """The values of a sequence, a NumPy array, or an array on another device."""
        shape = source.shape if isinstance(source, ArrayBase) else ()
        if len(shape) <= 1:
            ours = highest_ranked(source if isinstance(source, list | tuple) else (source,))
            if ours is not None and cls._dtype.is_float and derivatives.grad_enabled(source):
                raise TypeError(
                    f"{cls.__name__} on {cls._device()} would take these values through the host "
                    "and lose their derivative. Pass jitcore.detach(x), or join arrays of one "
                    "device with jitcore.concat"
                )
            values = host.as_values(source, cls._dtype)
            if values.ndim <= 1:
                return host.upload(cls._device(), values)
            shape = values.shape
        raise TypeError(
            f"{cls.__name__} has one dimension, got values of shape {shape}. Flatten them, or use "
            "a tensor"
        )

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return dtype.name

    def _operand(self, value: Any) -> promotion.Scalar:
        """Anything that may stand beside this array in an op, as a variable or a Python number."""
        if isinstance(value, Variable) or type(value) in _NUMBERS:
            return value  # type: ignore[no-any-return]
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
            value = value.item()
        if isinstance(value, _NUMBERS):
            number: promotion.Scalar = elements.beside(value, self._dtype)
            return number
        if not isinstance(value, np.ndarray | list | tuple | range):
            raise TypeError(f"{type(self).__name__} and {type(value).__name__} do not combine")
        dtype = host.natural_dtype(value) or promotion.common_dtype([self, *value])
        return self._as(dtype)(value)

    def _lift(self, function: Callable[..., ArrayBase], operands: Sequence[object]) -> ArrayBase:
        return function(*map(self._operand, operands))

    def _compute(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        return wrap(promotion.apply(op, list(map(self._operand, operands))))

    def _assign(self, source: Self) -> None:
        self._rebind(source)

    @property
    def array(self) -> Self:
        """The array itself, so that code for tensors takes flat arrays too."""
        return self

    @array.setter
    def array(self, value: object) -> None:
        self._assign_alike(value)

    @property
    def state(self) -> VarState:
        """Where the value is."""
        if self._node.scope is not None:
            return VarState.Symbolic
        return _STATES.get(self._node.op, VarState.Unevaluated)

    def numpy(self) -> NDArray:
        return scheduler.read(self._node)

    def __iter__(self) -> Iterator[Any]:
        values, read = self.numpy().tolist(), elements.reader(self)
        yield from values if read is None else map(read, values, range(len(values)))

    def __index__(self) -> int:
        if not self._dtype.is_integer or len(self) != 1:
            raise TypeError(f"a {type(self).__name__} of width {len(self)} is no Python integer")
        return int(self)

    def _position(self, key: SupportsIndex) -> int:
        return layout.checked_index(key, len(self), "an array of size {}")

    def _mask(self, key: object) -> FlatArray | None:
        """The subscript as a Bool array, if it is one."""
        if not isinstance(key, subscripts.Indices) or not key.is_mask or len(key.shape) > 1:
            return None
        if len(key.values) != len(self) and 1 not in (len(key.values), len(self)):
            raise IndexError(f"expected a mask of width {len(self)}, got one of {len(key.values)}")
        mask: FlatArray = key.values
        return mask

    def _subscript(self, key: object) -> subscripts.Entry | tuple[object, ...]:
        if type(key) is tuple:
            return key if len(key) != 1 else self._subscript(key[0])
        return subscripts.as_entry(self, key)

    def __getitem__(self, key: object) -> Any:
        """A Python number for an integer; an array for a slice, an array of indices or a mask."""
        entry = self._subscript(key)
        if isinstance(entry, int):
            position = self._position(entry)
            value, read = scheduler.read(self._node, position, 1).item(), elements.reader(self)
            return value if read is None else read(value, position)
        if (mask := self._mask(entry)) is not None:
            return selection.deferred(self, mask)
        array, shape = access.read(self, self.shape, entry)
        if isinstance(key, ArrayBase) and not isinstance(key, FlatArray):
            return key._as(self._dtype)(array, shape)
        if len(shape) > 1:
            raise IndexError(
                f"{type(self).__name__} has one dimension, but these indices give the shape "
                f"{shape}. Make it a tensor first"
            )
        return array

    @temporaries.assigns
    def __setitem__(self, key: object, value: Any) -> None:
        entry = self._subscript(key)
        if (mask := self._mask(entry)) is not None:
            value = type(self)(selection.unselected(value, mask))
            # An array of width 1 broadcasts against the mask and the value.
            shape = value.shape if len(self) == 1 else self.shape
            access.write_masked(self, shape, mask, value, value.shape)
        elif isinstance(entry, int) and len(value := type(self)(value)) == 1:
            index = self._as(VarType.UInt32)(self._position(entry))
            primitives.scatter(self, [(value, index)], layout.always(self))
        else:
            array = type(self)(unshaped(value))
            shape = value.shape if is_tensor(value) else array.shape
            access.write(self, self.shape, entry, array, shape)

    def __pow__(self, other: Any) -> Self:
        if type(other) is int and other == 2 and self._dtype.is_float:
            return self * self
        return self._apply(Op.POW, self, other)

    def __repr__(self) -> str:
        if self.state is VarState.Symbolic:
            return f"<symbolic {type(self).__name__} of width {len(self)}>"
        return text.array_text(self)


def flat_type(like: Typed | type[Typed]) -> type[FlatArray]:
    """The flat type with the elements and the back end of an array or an array type."""
    return array_type(FlatArray, like._dtype, like._backend)


def wrap(variable: Variable) -> FlatArray:
    """A scalar variable as the flat array of its element type and back end."""
    node = variable._node
    return array_type(FlatArray, node.dtype, node.device.backend)._like(variable)
