"""Tracing the ops that look across lanes."""

from __future__ import annotations

from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, ReduceOp
from jitcore.tracing.node import Node, cast, literal, literal_bits, make
from jitcore.tracing.regions import require_concrete, restrict


def reduce(combine: ReduceOp, node: Node) -> Node:
    """All lanes combined into one. Small types combine in their wide type."""
    require_concrete(node, "reduce")
    dtype = node.dtype
    if dtype.kind not in combine.op.kinds:
        raise TypeError(f"a reduction by {combine.name} is not defined for {dtype.name}")
    if node.width <= 1:
        return node if node.width else literal(node.device, dtype, combine.neutral(dtype))
    return cast(make(Op.REDUCE, dtype.wide, (cast(node, dtype.wide),), combine, width=1), dtype)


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
