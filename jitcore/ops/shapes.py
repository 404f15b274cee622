"""Changing the shape of arrays, and joining them. All of it is lazy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, overload

from jitcore import trees
from jitcore.array import promotion
from jitcore.array.base import ArrayBase, highest_ranked
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Axes, Exactly, Numeric, Stackable, keeps_tensors
from jitcore.array.indexing import access, layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.nested.vectors import Nested
from jitcore.array.scalars import ScalarArray
from jitcore.array.tensor import Tensor, shaped, tensor_type
from jitcore.autodiff import primitives
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op
from jitcore.ops.elementwise import aligned_children
from jitcore.ops.lifting import (
    as_tensor,
    at_common_width,
    like_kind,
    map_arrays,
    map_leaves,
    vector,
)
from jitcore.runtime import scheduler
from jitcore.tracing import regions
from jitcore.tracing.node import common_width, literal

T = TypeVar("T")


def width(*args: object) -> int:
    """The number of lanes that the arrays in some trees share. For a tensor, its size."""
    if nodes := [variable._node for variable in trees.variables(args)]:
        return common_width(nodes)
    levels = [trees.branch(arg) for arg in args]
    return max((1 if level is None else width(*level.children) for level in levels), default=0)


def opaque_width(arg: object, /) -> FlatArray:
    """The `width` of a tree as a UInt32 in memory, so that no kernel is compiled for it."""
    if (like := next(trees.variables(arg), None)) is None:
        raise TypeError(f"opaque_width: expected arrays, got {type(arg).__name__}")
    size = literal(like._node.device, VarType.UInt32, width(arg))
    return wrap(like._of(scheduler.opaque(size)))


def shape(arg: object) -> Shape:
    """The size of each axis of an array, or of nested lists of arrays and numbers."""
    if not isinstance(arg, list | tuple):
        return tuple(getattr(arg, "shape", ()))
    shapes = [shape(entry) for entry in arg]
    try:
        return (len(arg), *layout.common_shape(shapes))
    except ValueError:
        raise ValueError(f"a ragged sequence has no shape: its entries have {shapes}") from None


def copy(arg: T, /) -> T:
    """A tree with copies of the arrays in another. They cost nothing until one side is written."""

    def copied(x: Variable | ScalarArray) -> object:
        if isinstance(x, ScalarArray):
            return x._of(x._values.copy())
        return x._like(primitives.copy(Op.CAST, regions.for_copy(x._node), x))

    return trees.map_tree(copied, arg, (Variable, ScalarArray))


def _is_columns_first(order: str, kind: type) -> bool:
    if order not in ("A", "C", "F"):
        raise ValueError(f"expected the order 'A', 'C' or 'F', got {order!r}")
    return order == "F" or (order == "A" and issubclass(kind, Nested))


def _layout(shape: Shape, columns_first: bool) -> tuple[list[int], int]:
    """Where the leaves of a nested array start in a flat one, and the step from lane to lane."""
    strides = layout.strides_of(shape[::-1])[::-1] if columns_first else layout.strides_of(shape)
    places = itertools.product(*map(range, shape[:-1]))
    return [sum(i * stride for i, stride in zip(place, strides)) for place in places], strides[-1]


def ravel(array: Numeric, order: str = "A") -> Any:
    """The elements as a flat array.

    Order "C" runs through the last axis first, and "F" through the first. "A" is "C" for a tensor
    and "F" for a nested array, whose components it interleaves: x0, y0, z0, x1, ...
    """
    columns_first = _is_columns_first(order, type(array))
    if isinstance(array, int | float):
        return array
    if not isinstance(array, ArrayBase | list | tuple) and trees.branch(array):
        return trees.map_tree(lambda leaf: ravel(leaf, order), array, ArrayBase)
    if not isinstance(array, Nested) or not len(array):
        tensor = as_tensor(array)
        return (tensor.T if columns_first else tensor).array.__copy__()
    leaves, (starts, step) = array._leaves(), _layout(array.shape, columns_first)
    result = layout.unfilled(leaves[0], math.prod(array.shape))
    lane, always = layout.lanes(result, array.shape[-1]), layout.always(result)
    entries = [(leaf, lane * step + start) for leaf, start in zip(leaves, starts)]
    with layout.own_lanes(result, "flatten"):
        primitives.scatter(result, entries, always, Access(checked=False), distinct=True)
    return result


def _fixed_sizes(kind: type[ArrayBase]) -> tuple[int | None, ...]:
    return kind._sizes() if issubclass(kind, Nested) else ()


def _resolved(wanted: Shape, size: int) -> Shape:
    """A shape for `size` elements, in which one -1 may stand for what is left."""
    known = math.prod(count for count in wanted if count != -1)
    result = tuple(size // known if count == -1 and known else count for count in wanted)
    if wanted.count(-1) > 1 or min(result, default=0) < 0 or math.prod(result) != size:
        raise ValueError(f"cannot arrange {size} elements in the shape {wanted}")
    return result


def _arranged(kind: type[ArrayBase], array: FlatArray, wanted: Shape, order: str) -> ArrayBase:
    """The elements of a flat array, in an array of another type and shape."""
    wanted, columns_first = _resolved(wanted, len(array)), _is_columns_first(order, kind)
    if issubclass(kind, Tensor):
        return kind(array, wanted[::-1]).T if columns_first else kind(array, wanted)
    fixed = _fixed_sizes(kind)
    if len(fixed) + 1 != len(wanted) or any(a not in (None, b) for a, b in zip(fixed, wanted)):
        raise ValueError(f"{kind.__name__} cannot have the shape {wanted}. A tensor can")
    if not issubclass(kind, Nested):
        return kind(array)
    (starts, step), lane = _layout(wanted, columns_first), layout.lanes(array, wanted[-1])
    return kind._from_leaves([layout.take(array, lane * step + start) for start in starts])


def unravel(dtype: type[ArrayBase], array: Numeric, order: str = "A") -> Any:
    """A nested array of type `dtype` from the flat array that `ravel` would make of it."""
    fixed = _fixed_sizes(dtype)
    if None in fixed:
        raise TypeError(f"{dtype.__name__} has no fixed number of components: use reshape")
    wanted = (*filter(None, fixed), -1)
    return map_arrays(lambda flat: _arranged(dtype, ravel(flat), wanted, order), array)


def reshape(*args: Any, **kwargs: Any) -> Any:
    """reshape([dtype,] value, shape, order="A", shrink=False): the elements in another shape.

    One size may be -1. `dtype` is the result's type, `order` is that of `ravel`, and with `shrink`
    the shape may take only the first elements. A flat array with several sizes becomes a tensor.
    """
    if "dtype" not in kwargs and not (args and isinstance(args[0], type)):
        args = (None, *args)
    return _reshape(*args, **kwargs)


def _reshape(
    dtype: type[ArrayBase] | None,
    value: Numeric,
    shape: int | Sequence[int],
    order: str = "A",
    shrink: bool = False,
) -> Any:
    wanted = layout.as_shape(shape)

    def arrange(array: ArrayBase) -> object:
        typed = dtype is not None and issubclass(dtype, ArrayBase)
        kind: type[ArrayBase] = dtype if dtype and typed else type(array)
        if isinstance(array, Nested) and issubclass(kind, Nested) and len(wanted) == 1:
            lanes = map_leaves(lambda leaf: _reshape(None, leaf, wanted, order, shrink), array)
            return kind(lanes)
        if not typed and len(wanted) != array.ndim:
            kind = tensor_type(array)
        flat = ravel(array, order)
        if shrink and -1 not in wanted:
            flat = flat[: math.prod(wanted)]
        return _arranged(kind, flat, wanted, order)

    return map_arrays(arrange, value)


def _promoted(arrays: Sequence[object]) -> list[Tensor]:
    """Some arrays as tensors of their common type."""
    if not len(arrays):
        raise ValueError("expected at least one array to join, got none")
    highest = highest_ranked(arrays)
    tensors = [as_tensor(array, highest) for array in arrays]
    if len({(type(tensor), tensor.array._node.device) for tensor in tensors}) == 1:
        return tensors
    dtype = promotion.holding_dtype("concat", {tensor._dtype for tensor in tensors})
    return [tensors[0]._as(dtype)(tensor) for tensor in tensors]


def _are_inert(entries: Sequence[object]) -> bool:
    return all(isinstance(entry, str | None) and entry == entries[0] for entry in entries)


def _join_trees(join: Callable[..., object], entries: Sequence[object], axis: int | None) -> Any:
    """Trees of one structure as one, with their corresponding arrays joined."""
    found = aligned_children(join.__name__, entries)
    assert found is not None
    level, columns = found
    return level.join(
        [column[0] if _are_inert(column) else join(column, axis) for column in columns]
    )


def _are_trees(entries: Sequence[object]) -> bool:
    return (
        bool(entries)
        and highest_ranked(entries) is None
        and any(True for _ in trees.variables(entries))
    )


def _concat_nested(arrays: Sequence[Nested], axis: int) -> object:
    if layout.checked_axis(axis, arrays[0].ndim) == arrays[0].ndim - 1:
        parts = _join_trees(concat, [list(at_common_width(array)) for array in arrays], -1)
        return arrays[0]._join(parts, len(parts))
    if arrays[0].ndim > 2:
        return concat([as_tensor(array) for array in arrays], axis)
    parts = [part for array in arrays for part in array]
    kind = parts[0]._as(promotion.holding_dtype("concat", {part._dtype for part in parts}))
    return vector([kind(part) for part in parts])


@overload
def concat(arrays: Sequence[Exactly[T]], /, axis: int = 0) -> T: ...
@overload
def concat(arrays: Sequence[Numeric], /, axis: int | None = 0) -> Any: ...
def concat(arrays: Sequence[object], /, axis: int | None = 0) -> object:
    """Arrays or trees, joined along an axis. With None, what `ravel` gives for each.

    The lanes of nested arrays are their axis -1.
    """
    arrays = list(arrays)
    if _are_trees(arrays):
        return _join_trees(concat, arrays, axis)
    if axis is None:
        arrays, axis = [ravel(x) if isinstance(x, Nested) else x for x in arrays], 0
        arrays = [tensor.array for tensor in _promoted(arrays)]
    if arrays and all(isinstance(array, Nested) for array in arrays):
        return _concat_nested(cast("list[Nested]", arrays), axis)
    tensors = _promoted(arrays)
    at = layout.checked_axis(axis, tensors[0].ndim)
    shapes = [tensor.shape for tensor in tensors]
    if len({(len(own), layout.resized(own, at, 0)) for own in shapes}) > 1:
        raise ValueError(f"shapes must agree on all axes but {axis} to be joined, got {shapes}")
    joined = shaped(*access.concatenated([(x.array, x.shape) for x in tensors], at))
    return (
        like_kind(joined, highest)
        if isinstance(highest := highest_ranked(arrays), FlatArray)
        else joined
    )


@overload
def stack(arrays: Sequence[Stackable[T]], /, axis: int = 0) -> T: ...
@overload
def stack(arrays: Sequence[Numeric], /, axis: int = 0) -> Any: ...
def stack(arrays: Sequence[object], /, axis: int = 0) -> object:
    """Arrays of one shape, as a tensor with a new axis that runs through them."""
    arrays = list(arrays)
    if _are_trees(arrays):
        return _join_trees(stack, arrays, axis)
    tensors = _promoted(arrays)
    if all(isinstance(array, FlatArray) for array in arrays):
        lanes = width(arrays)
        tensors = [as_tensor(layout.widened(tensor.array, lanes)) for tensor in tensors]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"expected arrays of one shape to stack, got {[x.shape for x in tensors]}")
    own = tensors[0].shape
    at = layout.checked_axis(axis, len(own) + 1)
    own = (*own[:at], 1, *own[at:])
    return shaped(*access.concatenated([(tensor.array, own) for tensor in tensors], at))


@keeps_tensors
def squeeze(value: Numeric, /, axis: Axes = None) -> object:
    """A tensor without these axes of size 1, or without all such axes."""

    def apply(array: ArrayBase) -> object:
        sizes = array.shape
        axes = layout.checked_axes(axis, len(sizes))
        if axis is not None and any(sizes[one] != 1 for one in axes):
            raise ValueError(f"expected axes of size 1, got axis {axis} of the shape {sizes}")
        kept = tuple(size for one, size in enumerate(sizes) if size != 1 or one not in axes)
        return shaped(as_tensor(array).array.__copy__(), kept)

    return map_arrays(apply, value)


@keeps_tensors
def expand_dims(value: Numeric, /, axis: Axes) -> object:
    """A tensor with new axes of size 1, at these positions of the result."""

    def apply(array: ArrayBase) -> object:
        ndim, sizes = array.ndim + len(layout.as_shape(axis)), iter(array.shape)
        axes = layout.checked_axes(axis, ndim)
        result = tuple(1 if one in axes else next(sizes) for one in range(ndim))
        return shaped(as_tensor(array).array.__copy__(), result)

    return map_arrays(apply, value)


@keeps_tensors
def transpose(value: Numeric, /, axes: Sequence[int] | None = None) -> object:
    """A tensor with its axes in this order, or reversed. For a matrix, its transpose."""

    def apply(array: ArrayBase) -> object:
        if axes is None and isinstance(array, Nested) and array._depth > 1:
            columns = [vector(column) for column in zip(*array)]
            return type(array)(columns) if len(columns) == len(array) else vector(columns)
        order = layout.checked_axes(axes, array.ndim)
        if len(order) != array.ndim:
            raise ValueError(
                f"expected an order of all axes of the shape {array.shape}, got {axes}"
            )
        result = as_tensor(array)._permuted(order[::-1] if axes is None else order)
        return result.array if isinstance(array, FlatArray) else result

    return map_arrays(apply, value)


@keeps_tensors
def moveaxis(arg: Numeric, /, source: Axes, destination: Axes) -> object:
    """A tensor with some axes moved to other positions. The others keep their order."""

    def apply(array: ArrayBase) -> object:
        old, new = (layout.checked_axes(axis, array.ndim) for axis in (source, destination))
        if len(old) != len(new):
            raise ValueError(f"expected as many destinations as axes {source}, got {destination}")
        moved, others = dict(zip(new, old)), (one for one in range(array.ndim) if one not in old)
        order = [moved[one] if one in moved else next(others) for one in range(array.ndim)]
        return transpose(array, order)

    return map_arrays(apply, arg)


@keeps_tensors
def swapaxes(value: Numeric, /, axis1: int, axis2: int) -> object:
    """A tensor with two axes exchanged."""

    def apply(array: ArrayBase) -> object:
        first, second = (layout.checked_axis(axis, array.ndim) for axis in (axis1, axis2))
        swapped = {first: second, second: first}
        return transpose(array, [swapped.get(axis, axis) for axis in range(array.ndim)])

    return map_arrays(apply, value)
