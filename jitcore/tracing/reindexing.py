"""Gathering from an unevaluated array by computing the wanted elements, in place of storing all.

A pure expression is a function of the lane index. Its element `i` is the same expression with `i`
for LANE, and with a gather at `i` for each evaluated leaf. That is what fuses slices, transposes
and reductions along an axis with whatever computes their operand.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakSet

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op
from jitcore.tracing.flags import Setting
from jitcore.tracing.node import (
    LITERAL,
    LOAD,
    Node,
    broadcast,
    cast,
    common_device,
    common_width,
    elementwise,
    literal,
    literal_bits,
    lock,
    make,
)


class Budget(NamedTuple):
    """The largest expression that is computed again rather than stored."""

    cost: int  # Nodes, with a transcendental function counting as `_FUNCTION_COST`.
    positions: int  # Distinct indices at which it reads memory.


# A stencil of a stencil multiplies their reads, so each step of a time loop has to be stored.
_SHARED = Budget(cost=96, positions=3)
_READ_ONCE = Budget(cost=512, positions=64)
_FUNCTION_COST = 12


class _State(threading.local):
    budget = _SHARED


_state = _State()
_refused: WeakSet[Node] = WeakSet()  # These are stored anyway, which makes them leaves.


def read_once() -> Setting:
    """Promise that the gathers in this block read each element once, and so repeat nothing."""
    return Setting(_state, "budget", _READ_ONCE)


def _is_stored(node: Node) -> bool:
    return node.op in (LOAD, Op.COMMIT, Op.INPUT) or node in _refused


def treat_as_stored(nodes: Iterable[Node]) -> None:
    """Have gathers read these nodes from memory, and never compute their elements again."""
    _refused.update(nodes)


def _expression(source: Node) -> list[Node] | None:
    """The nodes of `source` that differ by lane, operands first. None if impure or too large."""
    budget, cost = _state.budget, 0
    positions: set[Node | None] = set()
    order: dict[Node, None] = {}
    todo = [(source, False)]
    while todo:
        node, ready = todo.pop()
        if ready or node.op in (LITERAL, Op.LANE):
            order[node] = None
        elif node.width != 1 and node not in order:
            todo.append((node, True))
            if _is_stored(node):
                positions.add(None)
            elif node.op is Op.GATHER and not node.attr.checked:
                positions.add(node.args[1])
                todo += [(arg, False) for arg in node.args[1:]]
            elif node.op.elementwise and not node.length:
                todo += [(arg, False) for arg in node.args]
            else:
                return None
            cheap = node.op.exact or not node.op.elementwise or node.op is Op.FMA
            cost += 1 if cheap else _FUNCTION_COST
            if cost > budget.cost or len(positions) > budget.positions:
                return None
    return list(order)


def is_cheap(node: Node) -> bool:
    """Whether an unchecked gather from this node needs no kernel of its own to store it."""
    with lock:
        return _expression(node) is not None


def _load(memory: Node, index: Node, mask: Node) -> Node:
    return make(Op.GATHER, memory.dtype, (memory, index, mask), Access(checked=False))


def reindex(source: Node, index: Node, mask: Node) -> Node | None:
    """`source[index]`, and 0 where masked, without storing `source`. None if it must be stored."""
    if _is_stored(source):
        return None
    device = common_device((source, index, mask))
    with lock:
        order = _expression(source)
        if order is None:
            _refused.add(source)
            return None
        moved: dict[Node, Node] = {}
        for node in order:
            args = tuple([moved.get(arg, arg) for arg in node.args])
            if node.op is LITERAL:
                moved[node] = literal_bits(device, node.dtype, node.attr)
            elif node.op is Op.LANE:
                moved[node] = cast(index, VarType.UInt32)
            elif _is_stored(node):
                moved[node] = _load(make(Op.MEMORY, node.dtype, (node,), width=1), index, mask)
            elif node.op is Op.GATHER:
                moved[node] = _load(args[0], args[1], elementwise(Op.AND, args[2], mask))
            else:
                moved[node] = make(node.op, node.dtype, args, node.attr)
    zero = literal(device, source.dtype, 0)
    value = elementwise(Op.SELECT, mask, moved.get(source, source), zero)
    return broadcast(value, common_width((index, mask)))
