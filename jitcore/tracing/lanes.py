"""Tracing the ops that look across lanes."""

from __future__ import annotations

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.tracing.node import Node, cast, literal, literal_bits, make
from jitcore.tracing.regions import require_concrete, restrict
from jitcore.tracing.views import Shape


def reduce(combine: ReduceOp, node: Node, shape: Shape) -> Node:
    """The middle axis of (outer, size, inner) combined. Small types combine in their wide type."""
    require_concrete(node, "reduce")
    (outer, size, inner), device, dtype = shape, node.device, node.dtype
    if dtype.kind not in combine.op.kinds:
        raise TypeError(f"a reduction by {combine.name} is not defined for {dtype.name}")
    if not node.width:
        return literal_bits(device, dtype, dtype.encode(combine.neutral(dtype)), outer * inner)
    if size == 1:
        return node
    node, wide = cast(node, dtype.wide), dtype.wide
    if outer * inner == 1:
        return cast(make(Op.REDUCE, wide, (node,), combine, width=1), dtype)
    while size > 1:
        parts = -(-size // device.longest_span(outer, size, inner))
        span = -(-size // parts)
        numbers = [literal(device, VarType.UInt32, x) for x in (size, inner, span)]
        size = -(-size // span)
        node = make(Op.REDUCE_AXIS, wide, (node, *numbers), combine, width=outer * size * inner)
    return cast(node, dtype)


def scan(node: Node, exclusive: bool) -> Node:
    """The running sum over the lanes, without each lane's own value if `exclusive`."""
    require_concrete(node, "scan")
    dtype = node.dtype
    if node.width <= 1:
        return literal_bits(node.device, dtype, 0, node.width) if exclusive else node
    return cast(make(Op.SCAN, dtype.wide, (cast(node, dtype.wide),), exclusive), dtype)


def largest(count: Node) -> Node:
    """The largest count among some of the lanes that are computed together with this one."""
    mask = restrict(literal(count.device, VarType.Bool, True))
    return make(Op.LARGEST, count.dtype, (count, mask))
