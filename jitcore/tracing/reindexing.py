"""Gathering from an unevaluated array by computing the wanted elements, in place of storing all.

A pure expression is a function of the lane index. Its element `i` is the same expression with `i`
for LANE, and with a gather at `i` for each evaluated leaf. That is what fuses slices, transposes
and reductions along an axis with whatever computes their operand. Where both `i` and the index
of a gather in the expression belong to views, they become the index of the composed view.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import ref

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op
from jitcore.tracing.flags import Setting
from jitcore.tracing.indices import exposed, place, views_of
from jitcore.tracing.node import (
    BOOL,
    FREE,
    LITERAL,
    LOAD,
    Node,
    broadcast,
    cast,
    checked_width,
    common_device,
    common_width,
    elementwise,
    literal,
    literal_bits,
    lock,
    make,
    memory_of,
    read,
)
from jitcore.tracing.views import View, composed


class Budget(NamedTuple):
    """The largest expression that is computed again rather than stored."""

    cost: int  # Nodes, with more for a read and for a transcendental function.
    positions: int  # Distinct indices at which it reads memory.


# A stencil of a stencil multiplies their reads, so each step of a time loop has to be stored.
_SHARED = Budget(cost=96, positions=3)
_READ_ONCE = Budget(cost=512, positions=64)
_FUNCTION_COST, READ_COST = 12, 3
_GATHER, _MEMORY, _UNCHECKED = Op.GATHER, Op.MEMORY, Access(checked=False)
_LANE, _FMA, _SELECT, _COPIES = Op.LANE, Op.FMA, Op.SELECT, (Op.BROADCAST, Op.TRANSPOSED)
_STORED = {LOAD, Op.COMMIT, Op.INPUT}


class _State(threading.local):
    budget = _SHARED


_state = _State()
_refused: set[ref[Node]] = set()  # These are stored anyway, which makes them leaves.


def read_once() -> Setting:
    """Promise that the gathers in this block read each element once, and so repeat nothing."""
    return Setting(_state, "budget", _READ_ONCE)


def is_stored(node: Node) -> bool:
    """Whether a node is in memory, or is going to be."""
    return node.op in _STORED or (ref(node) in _refused and node.runs != FREE)


def treat_as_stored(nodes: Iterable[Node]) -> None:
    """Have gathers read these nodes from memory, and never compute their elements again."""
    _refused.update([ref(node, _refused.discard) for node in nodes])


class _Expression(NamedTuple):
    """The nodes that differ by lane, operands first, each with its composed view if it has one."""

    nodes: dict[Node, View | None]
    cost: int


def _expression(source: Node, outer: View | None, with_indices: bool = True) -> _Expression | None:
    """What has to be computed for a view of `source`. None if that is impure or too large.

    The index arithmetic of views costs nothing, and is listed only `with_indices`.
    """
    budget, cost = _state.budget, 0
    positions: set[Node | None] = set()
    order: dict[Node, View | None] = {}
    todo: list[Any] = [source]  # None lies on top of a node whose operands come before it.
    while todo:
        if (node := todo.pop()) is None:
            order[todo.pop()] = None
        elif (op := node.op) is LITERAL or op is _LANE:
            order[node] = None
        elif node.width != 1 and node not in order and (with_indices or node.runs != FREE):
            if is_stored(node):
                order[node], cost = None, cost + READ_COST
                positions.add(None)
            elif (op is _GATHER and not node.attr.checked) or (op.elementwise and not node.length):
                is_read = op is _GATHER
                inner = outer and views_of.get(node.args[1] if is_read else node)
                if view := outer and inner and composed(outer, inner):
                    order[node] = view
                else:
                    todo += node, None, *node.args[is_read:]
                if not is_read:
                    cost += node.runs != FREE if op.exact or op is _FMA else _FUNCTION_COST
                elif not view or view.count:
                    cost += READ_COST
                    positions.add(node.args[1])
            else:
                return None
            if cost > budget.cost or len(positions) > budget.positions:
                return None
    return _Expression(order, cost)


def cost_of(node: Node) -> int | None:
    """What it costs to compute an element of a node again. None if it has to be stored."""
    with lock:
        found = _expression(node, None, with_indices=False)
    return found and found.cost


def _load(source: Node, index: Node, mask: Node) -> Node:
    return read(source if source.op is _MEMORY else memory_of(source), index, mask, _UNCHECKED)


def reads(node: Node, source: Node) -> bool:
    """Whether the kernel that computes a node gathers from `source`, as far as is quickly seen."""
    seen, todo = {node}, [node]
    while todo and len(seen) < _READ_ONCE.cost:
        node = todo.pop()
        if node.op is _MEMORY:
            if node.args[0] is source:
                return True
        elif not node.op.sink:
            todo += (new := {*node.args} - seen)
            seen |= new
    return False


def _composed(node: Node, view: View, outer: View) -> Node:
    """A view's gather, index or mask, seen through another. Together they are `view`."""
    device, is_read = node.device, node.op is _GATHER
    if not view.count:
        return literal(device, node.dtype, 0)
    if view.count == outer.count and is_read and view.in_place:
        return node.args[0].args[0]
    index, mask = place(view, device)
    if is_read:
        return _load(node.args[0], index, mask)
    if node.dtype is not BOOL:
        return exposed(index)
    return literal(device, BOOL, True) if view.count == outer.count else exposed(mask)


def _moved(source: Node, index: Node, mask: Node, outer: View | None) -> Node | None:
    """`source[index]` in the lanes of `mask`. None if `source` must be stored."""
    if is_stored(source):
        return None
    with lock:
        expression = _expression(source, outer)
        if expression is None:
            treat_as_stored([source])
            return None
        moved: dict[Node, Node] = {}
        for node, view in expression.nodes.items():
            if view and outer:
                moved[node] = _composed(node, view, outer)
            elif node.op is LITERAL:
                moved[node] = literal_bits(node.device, node.dtype, node.attr)
            elif node.op is _LANE:
                moved[node] = exposed(cast(index, VarType.UInt32))
            elif is_stored(node):
                in_place = outer and outer.in_place
                moved[node] = node if in_place else _load(node, index, mask)
            else:
                args = (*map(moved.get, node.args, node.args),)
                if node.op is _GATHER:
                    active = elementwise(Op.AND, args[2], exposed(mask))
                    moved[node] = _load(args[0], args[1], active)
                elif node.op in _COPIES:
                    moved[node] = args[0]
                else:
                    moved[node] = make(node.op, node.dtype, args, node.attr)
    return moved.get(source, source)


def reindex(source: Node, index: Node, mask: Node) -> Node | None:
    """`source[index]`, and 0 where masked, without storing `source`. None if it must be stored."""
    common_device((source, index, mask))
    if (value := _moved(source, index, mask, None)) is None:
        return None
    value = elementwise(Op.SELECT, mask, value, literal(source.device, source.dtype, 0))
    return broadcast(value, common_width((index, mask)))


def viewed(source: Node, view: View) -> Node:
    """A view of an array from outside all regions, and 0 where it reads nothing."""
    if not view.count:
        return literal_bits(source.device, source.dtype, 0, checked_width(view.size))
    index, mask = place(view, source.device)
    value = source if view.in_place else _moved(source, index, mask, view)
    if value is None:
        return _load(source, index, mask)
    # A read that has moved has the mask of the view among its own.
    has_moved = value.op is _GATHER and not (view.in_place or is_stored(value))
    if view.count < view.size and not (has_moved and value.args[1] in views_of):
        zero = literal(source.device, source.dtype, 0)
        value = make(_SELECT, source.dtype, (mask, value, zero))
    return broadcast(value, view.size)
