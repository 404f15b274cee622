"""How an array made of other arrays is constructed, computed with and read back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from jitcore.array import dlpack, promotion, text
from jitcore.array.base import ArrayBase, Operand, VarState, array_type, common_state, compute
from jitcore.array.flat import FlatArray
from jitcore.array.hints import A
from jitcore.array.indexing import selection, temporaries
from jitcore.array.kinds import Rank
from jitcore.array.tensor import Tensor, tensor_type
from jitcore.autodiff import primitives
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.operators import BINARY, binary_operators
from jitcore.ir.ops import Op
from jitcore.tracing.node import common_width
from jitcore.trees import evaluation

T = TypeVar("T")

_SCALARS = (FlatArray, int, float, complex, np.generic)
_SHARED = FlatArray, int, float  # The scalars that need no converting.
_width_of = operator.attrgetter("_node.width")
set_slot, _new = object.__setattr__, object.__new__


def _componentwise(name: str, op: Op, reflected: bool) -> Callable[[Components, object], ArrayBase]:
    """An operator, with a shortcut for operands that need no lining up."""
    of_flat = getattr(FlatArray, name)

    def method(self: Components, other: Any) -> ArrayBase:
        own, cls = self._parts, type(self)
        operate = of_flat if cls._depth == 1 else method
        if type(other) is cls and name in cls._paired and len(other._parts) == len(own) > 0:
            parts = [*map(operate, own, other._parts)]
        elif isinstance(other, _SHARED) and name in cls._scaling and own:
            parts = []
            for part in own:
                parts.append(operate(part, other))
        else:
            return self._apply(op, other, self) if reflected else self._apply(op, self, other)
        result = _new(cls if type(parts[0]) is type(own[0]) else cls._as(parts[0]._dtype))
        _set_parts(result, parts)
        return result

    return method


@binary_operators(_componentwise)
class Components(ArrayBase):
    """An array whose components, in `_parts`, are flat arrays or nested arrays of one type.

    No other array holds the same component objects. Their widths are equal or 1, except while the
    components are being assigned one by one.
    """

    __slots__ = ("__weakref__", "_parts")
    _rank = Rank.VECTOR

    _parts: list[Any]
    _size: ClassVar[int | None]  # None if each instance has its own.
    _element: ClassVar[type[ArrayBase]] = FlatArray  # The kind of the components.
    _depth: ClassVar[int] = 1
    _stem: ClassVar[str]  # The type's name, less the suffix.
    # The operators that work component by component: with the same type, and with a scalar.
    _paired: ClassVar[Container[str]] = frozenset(BINARY)
    _scaling: ClassVar[Container[str]] = frozenset(BINARY)

    def __init__(self, *args: object, flip_axes: bool = False) -> None:
        part: Callable[..., ArrayBase] = array_type(self._element, self._dtype, self._backend)
        source = self._with_lanes(args[0]) if len(args) == 1 else args
        if not args:
            parts = [part() for _ in range(self._size or 0)]
        elif flip_axes and self._depth > 1:
            values = self._unpack(source, flip_axes)
            parts = [part(value, flip_axes=True) for value in values]
        else:
            parts = list(map(part, self._unpack(source, flip_axes)))
        _set_parts(self, parts)

    @classmethod
    def _name(cls, dtype: VarType) -> str:
        return cls._stem + dtype.suffix

    @classmethod
    def _part_type(cls) -> type[ArrayBase]:
        return array_type(cls._element, cls._dtype, cls._backend)

    @classmethod
    def _sizes(cls) -> tuple[int | None, ...]:
        """The number of components at each depth."""
        return cls._size, *(cls._element._sizes() if issubclass(cls._element, Components) else ())

    @classmethod
    def _plain(cls) -> type[Components]:
        """The type with the same components that has no algebra of its own."""
        return cls

    @classmethod
    def _adopt(cls, parts: Sequence[ArrayBase]) -> Self:
        """An array of this kind that takes over new components, in a type that holds them all."""
        if parts:
            first = type(parts[0])
            if len(set(map(type, parts))) > 1:
                dtype = promotion.holding_dtype(cls.__name__, {part._dtype for part in parts})
                return cls._as(dtype)(parts)
            if first._dtype is not cls._dtype:
                cls = cls._as(first._dtype)
        result = _new(cls)
        _set_parts(result, parts)
        return result

    @classmethod
    def _from_leaves(cls, leaves: Sequence[object]) -> Self:
        """The array that has copies of these flat arrays, in row-major order."""
        for size in cls._sizes()[:0:-1]:
            leaves = [leaves[at : at + (size or 1)] for at in range(0, len(leaves), size or 1)]
        return cls(leaves)

    @classmethod
    def _spread(cls, value: object, size: int) -> Sequence[object]:
        """The components of the array that a single value stands for."""
        return [value] * size

    @classmethod
    def _unpack(cls, source: object, flip_axes: bool = False) -> Sequence[object]:
        """What makes each component, given anything that makes an array of this type."""
        if (type(source) is tuple or type(source) is list) and len(source) == cls._size:
            return source
        if not isinstance(source, ArrayBase) and dlpack.is_on_gpu(source):
            source = tensor_type(cls)(source)
        values = components_of(source, cls._depth, flip_axes)
        if values is None and isinstance(source, Components) and cls._plain() is cls:
            fits_inside = source._sizes() == cls._sizes()[-source._depth :]
            if not fits_inside and source._size == cls._size:  # As in `Array34f(Array3f(...))`.
                return source._parts
        if values is None:
            return cls._spread(as_scalar(source), 1 if cls._size is None else cls._size)
        if cls._size not in (None, len(values)):
            shape = getattr(source, "shape", None) if not isinstance(source, Components) else None
            got = f"{len(values)} in a {type(source).__name__}"
            if shape:
                got += f" of shape {shape}. If they lie along its last axis, pass flip_axes=True"
            raise TypeError(f"{cls.__name__} has {cls._size} components, got {got}")
        return values

    def _split(self) -> tuple[Sequence[ArrayBase], int]:
        return self._parts, len(self._parts)

    @classmethod
    def _join(cls, children: Sequence[object], size: int) -> Self:
        if not all(isinstance(child, ArrayBase) for child in children):
            return cls(children)
        return cls._adopt([type(child)(child) for child in cast("Sequence[ArrayBase]", children)])

    def _leaves(self) -> list[FlatArray]:
        """The flat arrays, in row-major order."""
        if self._depth == 1:
            return self._parts
        return [leaf for part in self._parts for leaf in part._leaves()]

    def _width(self) -> int:
        return common_width(leaf._node for leaf in self._leaves()) if self._parts else 0

    def _is_even(self) -> bool:
        """Whether it has components, all of one width."""
        return len(set(map(_width_of, self._leaves()))) == 1

    def _widen(self) -> Self:
        """Broadcast the components to their common width, in place."""
        width = self._width()
        for leaf in self._leaves():
            if len(leaf) != width:
                leaf._rebind(primitives.broadcast(leaf, width))
        return self

    def _line_up(self, operands: Sequence[object]) -> Iterator[tuple[Any, ...]]:
        """The operands of an op on each component."""
        rows = [components_of(operand, self._depth) for operand in operands]
        sizes = {len(row) for row in rows if row is not None}
        if self._size is None and len(sizes) > 1:
            sizes.discard(1)
        if len(sizes) > 1:
            described = [
                f"{type(operand).__name__} ({len(row)} components)"
                for operand, row in zip(operands, rows)
                if row is not None
            ]
            raise ValueError(f"{' and '.join(described)} do not combine")
        (size,) = sizes
        for position, row in enumerate(rows):
            if row is None:
                rows[position] = self._spread(as_scalar(operands[position]), size)
            elif len(row) != size:
                rows[position] = [row[0]] * size
        return zip(*rows)

    def _each(
        self,
        operands: Sequence[object],
        function: Callable[[ArrayBase, Sequence[object]], ArrayBase],
    ) -> Self:
        """An array of `function(highest_ranked, operands)` for each component."""
        at = next(i for i, operand in enumerate(operands) if operand is self)
        return self._adopt([function(column[at], column) for column in self._line_up(operands)])

    def _lift(self, function: Callable[..., ArrayBase], operands: Sequence[object]) -> ArrayBase:
        return self._each(operands, lambda part, column: part._lift(function, column))

    def _compute(self, op: Op, operands: Sequence[object]) -> ArrayBase:
        if self._depth == 1 and self._plain() is type(self):
            size, rows = len(self._parts), []
            for operand in operands:
                if isinstance(operand, _SHARED):
                    rows.append([operand] * size)
                elif isinstance(operand, self._kind) and len(operand._parts) == size:
                    rows.append(operand._parts)
                else:
                    break
            else:  # Nothing has to be lined up.
                return self._adopt([compute(op, *column) for column in zip(*rows)])

        def apply(part: ArrayBase, column: Sequence[object]) -> ArrayBase:
            result = part._apply(op, *column)
            return part._compute(op, column) if result is NotImplemented else result

        return self._each(operands, apply)

    def _map(self, function: Callable[[FlatArray], ArrayBase]) -> Self:
        """An array that takes over `function(leaf)` for each flat array."""
        inner = function if self._depth == 1 else lambda part: part._map(function)
        return self._adopt(list(map(inner, self._parts)))

    def _update(self, name: str, other: Operand) -> ArrayBase:
        # In `v[mask] += w`, the components are deferred selections. See `indexing/selection.py`.
        selections = [getattr(leaf, "_selection", None) for leaf in self._leaves()]
        if not (selections and all(selections)):
            return super()._update(name, other)
        sources, masks = zip(*selections)

        def unselected(leaf: T) -> T:
            return functools.reduce(selection.unselected, masks, leaf)

        whole = other._map(unselected) if isinstance(other, Components) else unselected(other)
        lanes = whole if isinstance(whole, FlatArray | Components) else type(self)(whole)
        if lanes.shape[-1] not in (1, *map(len, sources + masks)):
            return super()._update(name, other)
        originals, remaining = iter(sources), iter(masks)
        result = getattr(self._map(lambda _: next(originals)), name)(whole)
        updated: Components = result._map(lambda leaf: selection.deferred(leaf, next(remaining)))
        return updated

    def _assign(self, source: Self) -> None:
        if len(source) != len(self):
            set_slot(self, "_parts", type(self)(source)._parts)
        for part, value in zip(self._parts, source._parts):
            part._assign(value)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of components at each depth, and then the width."""
        inner = self._parts[0].shape[:-1] if self._depth > 1 else ()
        return (len(self._parts), *inner, self._width())

    @property
    def ndim(self) -> int:
        return self._depth + 1

    @property
    def state(self) -> VarState:
        """The state that the components share, or else `VarState.Mixed`."""
        return common_state(self._parts)

    @property
    def array(self) -> Components:
        """The same components, in a type whose operators work on each one separately."""
        plain = self._plain()
        return self if plain is type(self) else temporaries.copied_from(self, plain(self))

    @array.setter
    def array(self, value: object) -> None:
        self._assign(type(self)(self._plain()(value)))

    def numpy(self) -> NDArray:
        shape = self.shape
        evaluation.eval(self)
        values = np.empty((len(self._leaves()), shape[-1]), self._dtype.numpy)
        for row, leaf in zip(values, self._leaves()):
            row[:] = leaf.numpy()
        return values.reshape(shape)

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def __matmul__(self, other: Operand) -> Any:
        """The dot product."""
        if not isinstance(other, Components) or other._depth > 1:
            return NotImplemented
        return total((self.array * other.array)._parts)

    def __repr__(self) -> str:
        widths = {len(leaf) for leaf in self._leaves()}
        if any(leaf.state is VarState.Symbolic for leaf in self._leaves()):
            return f"<symbolic {type(self).__name__} of width {max(widths)}>"
        if len(widths - {1}) > 1:
            return f"<{type(self).__name__} with components of widths {sorted(widths)}>"
        return text.array_text(self)


_set_parts = Components._parts.__set__  # type: ignore[attr-defined,misc]


def components_of(value: object, depth: int, flip_axes: bool = False) -> Sequence[object] | None:
    """The entries along the outermost axis, or None for a value that every component shares."""
    if isinstance(value, Components):
        return None if value._depth < depth else value._parts
    if isinstance(value, _SCALARS):
        return None
    if isinstance(value, list | tuple):
        return value
    value = dlpack.readable(value)
    if not isinstance(value, ArrayBase) and hasattr(value, "__array__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray | Tensor):
        if not value.ndim:
            return None
        count = value.shape[-1 if flip_axes else 0]
        rows = [value[..., i] if flip_axes else value[i] for i in range(count)]
        return [as_scalar(row) for row in rows]
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise TypeError(f"expected numbers or arrays, got {type(value).__name__}")
    return list(value)


def as_scalar(value: object) -> object:
    """A tensor or a NumPy value without axes, as a flat array or a Python number."""
    if isinstance(value, Tensor):
        return value if value.ndim else value.array
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def is_scalar(value: object) -> bool:
    """Whether this is one real number per lane."""
    if isinstance(value, np.generic | np.ndarray):
        return not value.ndim and value.dtype.kind != "c"
    return isinstance(value, FlatArray | int | float)


def total(terms: Iterable[A]) -> A:
    """The sum of some terms. Unlike Python's `sum` it adds no zero, which would lose a -0.0."""
    first, *rest = terms
    return sum(rest, first)
