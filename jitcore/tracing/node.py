"""Nodes, and the one path by which they are made: check, fold, deduplicate.

A node's value never changes, and the graph has no cycles, so CPython's reference counts say
exactly which values anybody can still read.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any
from weakref import ref

from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import Number, VarType
from jitcore.ir.identities import NOTABLE, surviving_operand
from jitcore.ir.ops import MAX_LANES, Access, Op
from jitcore.ir.semantics import compute_bits
from jitcore.tracing.flags import flags

LITERAL, LOAD, BOOL = Op.LITERAL, Op.LOAD, VarType.Bool
_SELECT, _BROADCAST, _CAST = Op.SELECT, Op.BROADCAST, Op.CAST
_GATHER, _MEMORY = Op.GATHER, Op.MEMORY
_CONVERSIONS = {_CAST, Op.BITCAST, _BROADCAST}
_REDUNDANT = _CONVERSIONS | {_SELECT}  # These may fold even if no operand is a literal.

FREE = -1
"""`Node.runs` of index arithmetic that `indices.py` keeps, and of its numbers. None is stored."""

STATE = "state"
"""The attribute of what `memory.as_state` gives."""

CHANGING = "changing"
"""The attribute of a copy of a number that is going to change, and so is never compiled in."""

lock = threading.RLock()
"""Held while nodes are evaluated, and by whoever looks into a node that might be."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Scope:
    """The body of a region. A node that has a scope is symbolic: it exists only in there."""

    __slots__ = ("depth", "refusal")

    def __init__(self, depth: int, refusal: str | None = None) -> None:
        self.depth = depth
        self.refusal = refusal  # Why its nodes cannot be used any more.


class Node:
    """A value for each of `width` lanes; one of width 1 broadcasts."""

    __slots__ = (
        "__weakref__", "args", "attr", "buffer", "device", "dtype", "length", "op", "runs", "scope",
        "user", "width",
    )  # fmt: skip

    op: Op
    dtype: VarType
    length: int
    attr: Any
    args: tuple[Node, ...]
    width: int
    device: Device
    scope: Scope | None
    buffer: Buffer  # Only once it is evaluated. No two nodes share a buffer.
    runs: int  # See `runtime/recomputation.py`.
    # Most nodes have one user, which is found here faster than in a table. See `_interned`.
    user: ref[Node] | None

    def become(self, buffer: Buffer) -> None:
        """Turn into data, and release the operands."""
        self.buffer = buffer
        self.op = LOAD
        self.args = ()
        self.attr = None

    def __repr__(self) -> str:
        return f"<Node {self.op.name} {self.dtype.name} of width {self.width} on {self.device}>"


class Blank(Node):
    """Zeros that writes are going to replace entirely, so that their memory need not be cleared."""

    __slots__ = ()


def fresh(
    op: Op,
    dtype: VarType,
    length: int,
    attr: object,
    args: tuple[Node, ...],
    width: int,
    device: Device,
    scope: Scope | None,
    kind: type[Node] = Node,
) -> Node:
    """A new node, even if an equal one exists. An `__init__` would take twice as long."""
    node = kind()
    node.op, node.dtype, node.length = op, dtype, length
    node.attr, node.args, node.width = attr, args, width
    node.device, node.scope = device, scope
    node.runs, node.user = 0, None
    return node


def blank(device: Device, dtype: VarType, width: int) -> Node:
    return fresh(LITERAL, dtype, 0, 0, (), checked_width(width), device, None, Blank)


# By the hash of a node's fields, which unlike a tuple is no work for the cycle collector. Whoever
# finds a node compares its fields, so a collision does no harm, and dead entries can wait.
_table: dict[int, ref[Node]] = {}
_sweep_at = 4096
# Width-1 literals by the Python number that they came from, which saves encoding it again.
_numbers: dict[tuple[Device, VarType, Number | str], Node] = {}
caches: list[dict[Any, Any]] = [_numbers]  # All that keep nodes alive.
_compute_bits = functools.lru_cache(1024)(compute_bits)


class _Realm(threading.local):
    name = 0


realm = _Realm()
"""Wide leaves are shared only under one `name`. A cached trace takes its own, or else it would hold
nodes of the program's, which may turn into buffers."""


def _remember(key: int, node: Node) -> Node:
    global _table, _sweep_at
    _table[key] = ref(node)
    if len(_table) > _sweep_at:
        _table = {key: weak for key, weak in _table.copy().items() if weak() is not None}
        _sweep_at = max(4096, 4 * len(_table))
    return node


def forget_literals() -> None:
    """Drop the only nodes that the trace itself keeps alive."""
    for cache in caches:
        cache.clear()


def checked_width(width: int) -> int:
    if not 0 <= width <= MAX_LANES:
        raise ValueError(f"an array has 0 to {MAX_LANES} elements, got {width}")
    return width


def _leaf(op: Op, device: Device, dtype: VarType, attr: object, width: int) -> Node:
    key = hash((op, device, dtype, attr, width, width != 1 and realm.name))
    node = weak() if (weak := _table.get(key)) else None
    is_alike = node is not None and node.op is op and node.dtype is dtype and node.device is device
    if node is not None and is_alike and node.attr == attr and node.width == width:
        return node
    return _remember(key, fresh(op, dtype, 0, attr, (), checked_width(width), device, None))


def literal_bits(device: Device, dtype: VarType, bits: int, width: int = 1) -> Node:
    return _leaf(LITERAL, device, dtype, bits, width)


def literal(device: Device, dtype: VarType, number: Number) -> Node:
    """A Python number, at width 1."""
    key = device, dtype, number or str(number)  # 0.0 and -0.0 are equal.
    node = _numbers.get(key)
    if node is None:
        if len(_numbers) > 1024:
            _numbers.clear()
        node = _numbers[key] = literal_bits(device, dtype, dtype.encode(number))
    return node


def lane(device: Device, width: int) -> Node:
    """The UInt32 values 0, 1, ..., width - 1."""
    # At width 1 it must stay 0 when it broadcasts.
    op, attr = (LITERAL, 0) if width == 1 else (Op.LANE, None)
    return _leaf(op, device, VarType.UInt32, attr, width)


def data(device: Device, buffer: Buffer) -> Node:
    """An evaluated node that takes a buffer over."""
    width = buffer.size if buffer.size <= MAX_LANES else checked_width(buffer.size)
    node = fresh(LOAD, buffer.dtype, 0, None, (), width, device, None)
    node.buffer = buffer
    return node


def common_width(nodes: Iterable[Node]) -> int:
    """The width to which these nodes broadcast."""
    width = 1
    for node in nodes:
        if node.width != 1:
            if width not in (1, node.width):
                raise ValueError(
                    f"arrays of widths {width} and {node.width} do not combine: "
                    "their widths must be equal, or one of them must be 1"
                )
            width = node.width
    return width


def innermost_scope(nodes: Iterable[Node]) -> Scope | None:
    """The deepest scope among these nodes. Raises if one of them must not be read."""
    deepest = None
    for node in nodes:
        if (scope := node.scope) is not None:
            if scope.refusal:
                raise RuntimeError(scope.refusal)
            if deepest is None or scope.depth > deepest.depth:
                deepest = scope
    return deepest


def common_device(nodes: tuple[Node, ...]) -> Device:
    device = nodes[0].device
    for node in nodes:
        if node.device is not device:
            gpus = device.backend is node.device.backend
            raise TypeError(
                f"arrays on {device} and on {node.device} do not combine: convert one of them"
                + gpus * ". Float(x), like every new array, is on the GPU of cuda.set_device"
            )
    return device


def make(
    op: Op,
    dtype: VarType,
    args: tuple[Node, ...],
    attr: object = None,
    length: int = 0,
    width: int | None = None,
) -> Node:
    """A node with operands, as wide as they are unless `width` is given."""
    first = args[0]
    device, scope, lanes, foldable = first.device, None, 1, op in _REDUNDANT
    for arg in args:  # One pass finds what is unusual, and leaves that to the functions above.
        if arg.width != 1 and arg.width != lanes and width is None:
            lanes = arg.width if lanes == 1 else common_width(args)
        if arg.device is not device:
            common_device(args)
        if arg.scope is not None and scope is None:
            scope = innermost_scope(args[1:] if op.ordered else args)
        if arg.op is LITERAL and (arg is first or arg.attr in NOTABLE[op]):
            foldable = op.elementwise
    if width is None:
        width = lanes
    if foldable and (folded := _fold(op, dtype, args, length, width)) is not None:
        return folded
    node = fresh(op, dtype, length, attr, args, width, device, scope)
    return node if op.unique else _interned(node)


def derived(op: Op, dtype: VarType, attr: object, args: tuple[Node, ...], like: Node) -> Node:
    """`make`, with nothing to check or to fold. It has the lanes and the scope of `like`."""
    node = Node()  # As in `fresh`, whose call would add a sixth to the time of an operation.
    node.op, node.dtype, node.length = op, dtype, like.length
    node.attr, node.args, node.width = attr, args, like.width
    node.device, node.scope = like.device, like.scope
    node.runs, node.user = 0, None
    if args[0].user is not None:
        return _interned(node)
    args[0].user = ref(node)
    return node


def memory_of(source: Node) -> Node:
    """An array from outside all regions, as something to index into."""
    return _interned(fresh(_MEMORY, source.dtype, 0, None, (source,), 1, source.device, None))


def read(memory: Node, index: Node, mask: Node, access: Access) -> Node:
    """A GATHER. Most have the mask True, which leaves little to check."""
    args, device = (memory, index, mask), memory.device
    is_plain = mask.op is LITERAL and mask.width == 1 and index.scope is None
    if is_plain and index.device is device and mask.device is device:
        return derived(_GATHER, memory.dtype, access, args, index)
    return make(_GATHER, memory.dtype, args, access)


def _interned(node: Node) -> Node:
    """An equal node that is alive, or else this one, which can be found from now on.

    A node is noted in the first operand that has never had a user, and only failing that in one
    whose user has died, or in the table. So the search ends at an operand without a user.
    """
    op, args, vacant = node.op, node.args, None
    for arg in args:
        if (weak := arg.user) is None:
            arg.user = ref(node)
            return node
        if (known := weak()) is None:
            vacant = arg
        elif known.op is op and known.args == args and _is_alike(known, node):
            return known
    key = hash((op, node.dtype, node.attr, node.width, node.length, args))
    known = weak() if (weak := _table.get(key)) else None
    if known is not None and known.op is op and known.args == args and _is_alike(known, node):
        return known
    if vacant is None:
        return _remember(key, node)
    vacant.user = ref(node)
    return node


def _is_alike(a: Node, b: Node) -> bool:
    return a.dtype is b.dtype and a.width == b.width and a.length == b.length and a.attr == b.attr


def _fold(op: Op, dtype: VarType, args: tuple[Node, ...], length: int, width: int) -> Node | None:
    if op in _CONVERSIONS:
        (a,) = args
        if (a.dtype, a.length, a.width) == (dtype, length, width):
            return a
        if a.op is not LITERAL or length:
            return None
        if op is _BROADCAST:
            return literal_bits(a.device, dtype, a.attr, width)
    elif op is _SELECT and args[0].op is not LITERAL and args[1] is not args[2]:
        return None
    bits = [arg.attr if arg.op is LITERAL else None for arg in args]
    if op.exact and None not in bits and not length:
        known = tuple([(arg.dtype, arg.attr) for arg in args])
        return literal_bits(args[0].device, dtype, _compute_bits(op, dtype, known), width)
    position = surviving_operand(op, dtype, bits)
    if op is _SELECT and args[1] is args[2]:
        position = 1
    return None if position is None else broadcast(args[position], width, length)


def broadcast(node: Node, width: int, length: int | None = None) -> Node:
    """A node at a greater width, or a scalar as every element of a vector."""
    length = node.length if length is None else length
    if width == node.width and length == node.length and not (node.scope and node.scope.refusal):
        return node
    if node.op is LITERAL and not length:
        return _leaf(LITERAL, node.device, node.dtype, node.attr, width)
    return make(_BROADCAST, node.dtype, (node,), None, length, width)


def cast(node: Node, dtype: VarType) -> Node:
    return node if node.dtype is dtype else _unary(_CAST, dtype, node, None)


def _unary(op: Op, dtype: VarType, a: Node, attr: object) -> Node:
    """`make`, for an element-wise op that is no identity."""
    if a.op is LITERAL or (a.scope is not None and a.scope.refusal):
        return make(op, dtype, (a,), attr, a.length)
    return derived(op, dtype, attr, (a,), a)


def elementwise(op: Op, *args: Node) -> Node:
    """An element-wise op other than a cast, on operands of one type."""
    dtype = args[-1].dtype
    if dtype.kind not in op.kinds:
        raise TypeError(f"{op.name.lower()} is not defined for {dtype.name}")
    attr, length = flags.precision if dtype.is_float else None, 0
    if len(args) == 1 and op is not _BROADCAST:
        return _unary(op, dtype, args[0], attr)
    for arg in args:
        if arg.length and arg.length != length:
            if length:
                raise ValueError(
                    f"cooperative vectors of lengths {length} and {arg.length} do not combine"
                )
            length = arg.length
    return make(op, BOOL if op.comparison else dtype, args, attr, length)


def binary(op: Op, a: Node, b: Node) -> Node:
    """`elementwise` for two operands of a type for which the op is defined.

    Most of a trace comes through here, so it is spelled out.
    """
    like, other = a, b
    if a.op is LITERAL or a.width != b.width != 1 or (b.scope is not None and a.scope is None):
        like, other = b, a
    if (
        like.op is LITERAL
        or (other.op is LITERAL and other.attr in NOTABLE[op])
        or like.width != other.width != 1
        or like.length != other.length != 0
        or (other.scope is not None and other.scope is not like.scope)
        or (like.scope is not None and like.scope.refusal)
        or a.device is not b.device
    ):
        return elementwise(op, a, b)
    dtype = a.dtype
    attr = flags.precision if dtype.is_float else None
    return derived(op, BOOL if op.comparison else dtype, attr, (a, b), like)


def both(a: Node, b: Node) -> Node:
    """The lanes in which two masks hold. One of them is often just True."""
    if a.op is LITERAL and a.attr and a.width == 1 and a.device is b.device:
        return broadcast(b, b.width)
    return binary(Op.AND, a, b)


def with_number(op: Op, a: Node, number: Number, reflected: bool) -> Node:
    """`a op number` or `number op a`, for an arithmetic op that is defined for the type of `a`."""
    device, dtype = a.device, a.dtype
    b = _numbers.get((device, dtype, number)) or literal(device, dtype, number)
    args = (b, a) if reflected else (a, b)
    if a.op is LITERAL or b.attr in NOTABLE[op] or (a.scope is not None and a.scope.refusal):
        return elementwise(op, *args)
    attr = flags.precision if dtype.is_float else None
    return derived(op, dtype, attr, args, a)
