"""Gathers and scatters, of arrays of any kind and of trees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast, get_origin
from weakref import ref

import numpy as np

from jitcore.array.base import ArrayBase, Flat, Operand, compute
from jitcore.array.flat import FlatArray, wrap
from jitcore.array.hints import Index, Mask, makes_dtype
from jitcore.array.indexing import temporaries
from jitcore.array.indexing.layout import widened
from jitcore.array.kinds import is_subtype, is_tensor, unshaped
from jitcore.array.nested.vectors import Nested
from jitcore.array.scalars import ScalarArray, compute_with
from jitcore.array.tensor import Tensor
from jitcore.autodiff import primitives, tape
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import Symbol, VarType, sized
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.ops.addresses import Address, checked_address, describe, require_backend
from jitcore.ops.creation import checked_shape, outer_sizes
from jitcore.ops.mathematics import is_float, reinterpret_array
from jitcore.tracing import regions
from jitcore.tracing.node import common_width
from jitcore.tracing.tally import Tally
from jitcore.trees import branch, map_tree, variables

T = TypeVar("T")
_ADD, _access, _node_of = ReduceOp.Add, functools.cache(Access), operator.attrgetter("_node")
_COUNTING = ReduceOp.Add, ReduceOp.Mul  # Repeating any other write changes nothing.


class ReduceMode(Symbol):
    """A hint on how colliding writes should be combined. Results do not depend on it."""

    Auto = 0
    Direct = 1
    Local = 2
    NoConflicts = 3
    Permute = 4
    Expand = 5


def _require_mode(function: str, mode: object) -> None:
    if not isinstance(mode, ReduceMode):
        raise TypeError(f"{function}: the mode is a ReduceMode, got {mode!r}")


def _gather_tree(source: object, address: Address) -> object:
    """Gather from every array of a tree, in which those of width 1 stand for every element."""
    size = max(leaf._node.width for leaf in variables(source))

    def read(array: ArrayBase) -> ArrayBase:
        array = unshaped(array)
        if not isinstance(array, FlatArray):
            raise TypeError(f"gather: cannot index into a {type(array).__name__}")
        return address.read(widened(array, size) if len(array) == 1 else array)

    def visit(array: ArrayBase) -> ArrayBase:
        if isinstance(array, Nested):
            return map_tree(read, array)
        return type(array)(read(array)) if is_tensor(array) else read(array)

    return map_tree(visit, source, ArrayBase)


def _gather_records(
    dtype: type[Nested], source: FlatArray, address: Address, shape: Sequence[int] | None
) -> Nested:
    if dtype._size is None and (shape is None or len(checked_shape(shape)) != 2):
        raise TypeError(f"gather: {dtype.__name__} needs shape=(components, width), got {shape}")
    sizes = outer_sizes(dtype, (1,) if shape is None else checked_shape(shape))
    if not sizes[0]:
        return dtype()
    indices, inside = address.of_records(source, math.prod(sizes))
    values = [wrap(primitives.gather(source, index, inside, checked=False)) for index in indices]
    return dtype._adopt(values) if len(sizes) == 1 else dtype._from_leaves(values)


@makes_dtype
def gather(
    dtype: Any,
    source: object,
    index: Index,
    active: Mask = True,
    mode: ReduceMode = ReduceMode.Auto,
    shape: Sequence[int] | None = None,
) -> object:
    """`source[index]` as a `dtype`, and 0 where `active` is false.

    A nested `dtype` reads consecutive elements of a flat source: `Array3f` those at `3 * index`,
    `3 * index + 1` and `3 * index + 2`. `ArrayXf` learns their number from `shape`. A nested
    source or a tree is read array by array, and a tensor as its flat `.array`.
    """
    _require_mode("gather", mode)
    address = checked_address("gather", source, index, active)
    if not is_subtype(dtype, ArrayBase):
        if isinstance(source, ArrayBase) or not isinstance(source, get_origin(dtype) or dtype):
            raise TypeError(f"gather: cannot read a {describe(dtype)} from {describe(source)}")
        return _gather_tree(source, address)
    source = unshaped(source)
    if (
        not isinstance(source, FlatArray | Nested)
        or source._dtype is not dtype._dtype
        or (isinstance(source, Nested) and getattr(dtype, "_depth", 0) != source._depth)
    ):
        raise TypeError(
            f"gather: cannot read a {dtype.__name__} from a {type(source).__name__}. "
            "Gather in the source's type, and convert the result"
        )
    require_backend("gather", dtype, source)
    if type(source) is dtype and isinstance(source, Nested) and source._is_even():
        return source._map(address.read)
    if isinstance(source, Nested):
        return dtype(_gather_tree(source, address))
    if issubclass(dtype, Nested):
        return _gather_records(dtype, source, address, shape)
    values = address.read(source)
    if not is_tensor(dtype):
        return values
    if shape is None and isinstance(index, Tensor) and len(index.array) == len(values):
        shape = index.shape
    return dtype(values, shape)


def _pairs(function: str, target: Any, value: Any) -> Iterator[tuple[FlatArray, object]]:
    """Each flat array of a tree of targets, with what is written to it."""
    alike = isinstance(target, Nested) and type(value) is type(target) and len(value) == len(target)
    if alike and target._is_even() and value._is_even():  # Nothing has to be lined up.
        yield from zip(target._leaves(), value._leaves())
        return
    target, value = unshaped(target), unshaped(value)
    if isinstance(target, FlatArray):
        yield target, value
    elif isinstance(target, Nested):
        if isinstance(value, Nested):
            value = type(value)(value)._widen()
        for part, entry in target._widen()._line_up((target, value)):
            yield from _pairs(function, part, entry)
    elif (level := branch(target)) is not None:
        other = branch(value)
        if other is None or len(other.children) != len(level.children):
            raise TypeError(
                f"{function}: a {describe(target)} of {len(level.children)} entries needs a value "
                f"of the same structure, got {describe(value)}"
            )
        entries = other.children
        if isinstance(target, dict) or type(level.extra) is type(other.extra) is tuple:
            if not isinstance(other.extra, tuple) or set(level.extra) != set(other.extra):
                raise TypeError(f"{function}: expected the keys {level.extra}, got {other.extra}")
            entries = [entries[other.extra.index(key)] for key in level.extra]
        for child, entry in zip(level.children, entries):
            yield from _pairs(function, child, entry)
    elif isinstance(target, Variable):
        raise TypeError(f"{function}: cannot write into a {type(target).__name__}")


def _written(function: str, op: ReduceOp, target: FlatArray, value: object) -> list[FlatArray]:
    """The values to write, in the type in which they are combined: one for each component."""
    dtype = target._dtype
    if type(value) is type(target) and op is _ADD and dtype is not VarType.Bool:
        return [type(target)(value)]
    value = unshaped(target._with_lanes(value))
    if op is not ReduceOp.Identity and dtype.kind not in op.op.kinds:
        raise TypeError(f"{function}: {op!r} is not defined for {dtype.name}")
    if isinstance(value, ArrayBase):
        require_backend(function, target, value)
        given = value._dtype
        alike = given.is_float == dtype.is_float and given.is_integer == dtype.is_integer
        if not alike or not isinstance(value, FlatArray | Nested):
            raise TypeError(
                f"{function}: cannot write a {type(value).__name__} into a {dtype.name} array. "
                "Convert the value"
            )
    if dtype.is_float and op is not ReduceOp.Identity and getattr(value, "_dtype", 0) is not dtype:
        dtype = dtype.wide
    values = [value]
    if isinstance(value, Nested):
        values = [*(value if value._is_even() else type(value)(value)._widen())._leaves()]
    if op in (ReduceOp.Min, ReduceOp.Max) and dtype.is_integer:
        values = [_saturated(x, dtype) if isinstance(x, FlatArray) else x for x in values]
    return list(map(target._as(dtype), values))


def _saturated(value: FlatArray, dtype: VarType) -> FlatArray:
    """Integers within the range of a type, so that converting them keeps their order."""
    for op, pick, own, limit in zip(
        (Op.MAX, Op.MIN), (max, min), value._dtype.limits, dtype.limits
    ):
        if pick(own, limit) != own:
            value = compute(op, value, limit)
    return value


def _refuse_product(array: Nested) -> Nested:
    if array._plain() is not type(array):
        raise TypeError(
            f"scatter_reduce: ReduceOp.Mul multiplies components, which is not the product of "
            f"a {type(array).__name__}"
        )
    return array


def _scatter_into_copy(
    function: str, op: ReduceOp, target: T, value: object, index: Index, mask: Mask
) -> T:
    _scatter(function, op, target, value, index, mask, ReduceMode.Auto)
    return target


def _scatter(
    function: str,
    op: ReduceOp,
    target: object,
    value: object,
    index: Index,
    mask: Mask,
    mode: ReduceMode,
) -> None:
    # Everything is checked and read before anything is written.
    _require_mode(function, mode)
    if isinstance(target, ScalarArray):
        write = functools.partial(_scatter_into_copy, function, op)
        target[...] = compute_with(write, target, value, index, mask, as_tensors=True)
        return
    address, writes = checked_address(function, target, index, mask), []
    if op is ReduceOp.Mul:
        for tree in target, value:
            map_tree(_refuse_product, tree, Nested)
    for array, entry in _pairs(function, target, value):
        values = _written(function, op, array, entry)
        if len(values) == 1:
            address.require_within(array._node.width)
            indices, active = [address.position], address.active
        elif values:
            indices, active = address.of_records(array, len(values))
        else:
            continue
        common_width(map(_node_of, (*values, *indices, active)))
        writes.append((array, list(zip(values, indices)), active))
    for array, entries, active in writes:
        access = _access(len(entries) == 1, op)
        if (
            regions.stack.tally
            and op in _COUNTING
            and (tally := _tally(active, entries)) is not None
        ):
            mask = active._of(regions.restrict(active._node))
            tally.owed.append(functools.partial(_repeat, ref(array), entries, mask, access))
        primitives.scatter(array, entries, active, access)


def _tally(*operands: object) -> Tally | None:
    """The lane count of the evaluated loop or branch around a write whose operands have width 1."""
    stack = regions.stack
    if stack.tally is None or stack.frames or (stack.masks and stack.masks[-1].width != 1):
        return None
    return stack.tally if all(x._node.width == 1 for x in variables(operands)) else None


def _repeat(
    weak: ref[FlatArray],
    entries: list[tuple[FlatArray, FlatArray]],
    mask: FlatArray,
    access: Access,
    lanes: int,
) -> bool:
    if (array := weak()) is not None:
        with regions.unmasked():
            primitives.scatter(array, entries, widened(mask, lanes), access)
    return array is not None


@temporaries.scatters(0)
def scatter(
    target: object,
    value: object,
    index: Index,
    active: Mask = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """`target[index] = value` where `active` holds. Of colliding writes, any one may win.

    A nested value fills consecutive elements of a flat target, as `gather` reads them. A nested
    target or a tree is written array by array, and a tensor as its flat `.array`.
    """
    _scatter("scatter", ReduceOp.Identity, target, value, index, active, mode)


@temporaries.scatters(0)
def scatter_add(
    target: object,
    value: object,
    index: Index,
    active: Mask = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """`target[index] += value` where `active` holds, with every collision counted.

    A target of 16-bit floats is summed in float32, and rounded once.
    """
    _scatter("scatter_add", ReduceOp.Add, target, value, index, active, mode)


@temporaries.scatters(1)
def scatter_reduce(
    op: ReduceOp,
    target: object,
    value: object,
    index: Index,
    active: Mask = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """Combine `value` into `target[index]` where `active` holds, with every collision counted."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"scatter_reduce: the first argument is a ReduceOp, got {describe(op)}")
    _scatter("scatter_reduce", op, target, value, index, active, mode)


@temporaries.scatters(0)
def scatter_inc(target: Flat, index: Index, active: Mask = True) -> Flat:
    """Add 1 to `target[index]` where `active` holds, and return the count that each lane found.

    Lanes that share an index get distinct counts, in no particular order.
    """
    return _update("scatter_inc", target, index, active)


def scatter_exch(target: Flat, value: Operand, index: Index, active: Mask = True) -> Flat:
    """Store `value` at `target[index]` atomically, and return what each active lane found there."""
    return _update("scatter_exch", target, index, active, value)


def scatter_cas(
    target: Flat, compare: Operand, value: Operand, index: Index, active: Mask = True
) -> tuple[Flat, Any]:
    """Store `value` at `target[index]` atomically if that has the bits of `compare`.

    Returns what each lane found there, and whether it stored. Inactive lanes get 0 and False.
    """
    old = _update("scatter_cas", target, index, active, compare, value)
    bits = old._as(sized("u", old._dtype.bits))
    found, wanted = (reinterpret_array(bits, type(old)(x)) for x in (old, compare))
    return old, (found == wanted) & old._as(VarType.Bool)(active)


def _update(name: str, target: Flat, index: Index, active: Mask, *given: Operand) -> Flat:
    array, kinds = unshaped(target), "iuf" if given else "iu"
    if not isinstance(array, FlatArray) or array._dtype.kind not in kinds or array._dtype.bits < 32:
        raise TypeError(
            f"{name}: the target is a flat array of 32-bit or 64-bit "
            f"{'numbers' if given else 'integers'}, got {type(target).__name__}"
        )
    compared = (x if isinstance(x, ArrayBase) else np.asarray(x) for x in given[:-1])
    if array._dtype.is_integer and any(map(is_float, compared)):
        raise TypeError(
            f"{name}: expected integers to compare with those of the target, got floats"
        )
    address, values = checked_address(name, array, index, active), list(map(type(array), given))
    if any(map(tape.tracked, (array, *values[-1:]))):
        raise TypeError(f"{name} has no derivative. Detach its target and its value")
    address.require_within(len(array))
    mask = widened(address.active, common_width([x._node for x in (address.active, *values)]))
    if (tally := _tally(address.position, mask)) is not None and not tally.reduces:
        mask = widened(mask, tally.lanes)
        if tally.lanes == 1:  # The other lanes would need results of their own.
            tally.owed.append(lambda _: False)
    return cast(Flat, wrap(primitives.update(array, address.position, mask, *values)))
