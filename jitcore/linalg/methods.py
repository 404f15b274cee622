"""The ways to compute a planned product of nodes. None of them is recorded on the tape."""

from __future__ import annotations

import math

from jitcore.array import algorithms
from jitcore.array.base import compute
from jitcore.array.flat import FlatArray
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.autodiff import primitives, rearranging
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import LINE
from jitcore.ir.ops import Op, ReduceOp
from jitcore.linalg.factors import Contraction, Factor, contraction
from jitcore.ops.fragments import traced_once
from jitcore.runtime import matmuls, scheduler
from jitcore.runtime.scheduler import stored
from jitcore.tracing import reindexing, views
from jitcore.tracing.node import LOAD, Node, cast

_HALF, _SINGLE = VarType.Float16, VarType.Float32
_EXPONENT, _UNIT = 0x7F800000, 1 << 23  # The bits of a Float32's exponent, and the lowest of them.


def unwidened(node: Node, dtype: VarType) -> Node:
    """What a node was cast from, if that has this type, and otherwise the node."""
    return node.args[0] if node.op is Op.CAST and node.args[0].dtype is dtype else node


def by_tiles(plan: Contraction, kind: type[FlatArray], a: Node, b: Node, *bias: Node) -> Node:
    """The lazy product of a MATMUL kernel."""
    if plan.tiling.repack:
        with layout.own_lanes(kind._of(a), "multiply"):
            a, first = _repacked(kind._as(a.dtype)._of(a), plan.a, False)
            b, second = _repacked(kind._as(b.dtype)._of(b), plan.b, True)
        plan = contraction(first, second, plan.added if bias else None, False, *plan.machine)
    a, b = a.args[0].args[0] if plan.a.view else a, b.args[0].args[0] if plan.b.view else b
    return matmuls.product(plan, kind._dtype, plan.size, stored((a, b, *bias)))


def _repacked(array: FlatArray, factor: Factor, transposed: bool) -> tuple[Node, Factor]:
    """A factor whose last axis is k, with zeros that fill its rows up to whole lines."""
    array, (*others, depth) = _oriented(array, factor, transposed)
    padded = depth + -depth % (LINE // array._dtype.itemsize)
    maps = *map(views.whole, others), (padded, views.whole(depth)[1])
    view = views.mapping((*others, depth), maps)
    return rearranging.viewed(array, view)._node, Factor((*others, padded), transposed)


def by_terms(plan: Contraction, kind: type[FlatArray], *nodes: Node) -> Node:
    """A product as an ordinary reduction, which fuses with all code around it."""
    arrays = [kind._as(node.dtype)._of(node) for node in nodes]
    a, b = plan.a._replace(view=None), plan.b._replace(view=None)
    # A trace that is reused would have to evaluate its operands first.
    function = _traced_terms if all(node.op is LOAD for node in nodes) else _sum_of_terms
    with layout.own_lanes(arrays[0], "multiply"):
        return cast(function((arrays, a, b, plan.added, plan.c))._node, kind._dtype)


def _sum_of_terms(call: tuple[list[FlatArray], Factor, Factor, Shape, Shape]) -> FlatArray:
    arrays, first, second, added, (*rows, cols) = call
    dtype, depth = arrays[0]._dtype.wide, first.sides[1]
    a, b, *bias = map(arrays[0]._as(dtype), arrays)

    def spread(array: FlatArray, factor: Factor, lacking: int) -> FlatArray:
        array, own = _oriented(array, factor, False)
        return layout.stretched(array, (*own[:lacking], 1, *own[lacking:]), (*rows, depth, cols))

    with reindexing.read_once():
        terms = spread(a, first, len(rows) + 1) * spread(b, second, len(rows) - 1)
        result = algorithms.reduce(ReduceOp.Add, terms, (math.prod(rows), depth, cols), dtype)
        for addend in bias:
            result += layout.stretched(addend, added, (*rows, cols))
    return result


_traced_terms = traced_once(_sum_of_terms)


def _oriented(array: FlatArray, factor: Factor, transposed: bool) -> tuple[FlatArray, Shape]:
    """A factor's elements and shape, as they would be with this flag."""
    last = len(factor.shape) - 1
    if factor.transposed == transposed:
        return array, factor.shape
    return layout.permuted(array, factor.shape, (*range(last - 1), last, last - 1))


def by_halves(plan: Contraction, kind: type[FlatArray], a: Node, b: Node) -> Node:
    """A Float32 product, with the digits and the speed of Float16."""
    factors, nodes, scales = [], [], []
    with layout.own_lanes(kind._of(a), "multiply"):
        for node, factor, lacking in (a, plan.a, 1), (b, plan.b, 0):
            if (node := unwidened(node, _HALF)).dtype is not _HALF:
                depth = len(factor.shape) - 2 + (lacking ^ factor.transposed)
                halves, scale = _normalised((kind._of(node), factor.shape, depth))
                shape = layout.resized(
                    (*factor.shape[:-2], *factor.sides), len(plan.c) - 2 + lacking, 1
                )
                scheduler.schedule(scale._node)
                scales.append((scale, shape))
                (node,) = stored([halves._node])
            nodes.append(node)
            factors.append(factor._replace(view=matmuls.view_of(node)))
        narrow = contraction(*factors, None, False, a.device, _HALF, False)
        result = kind._of(by_tiles(narrow, kind, *nodes))
        for scale, shape in scales:
            result *= layout.stretched(scale, shape, plan.c)
    return result._node


@traced_once
def _normalised(call: tuple[FlatArray, Shape, int]) -> tuple[FlatArray, FlatArray]:
    """Each vector along an axis as Float16, and the power of two by which that is to be scaled.

    The largest finite element comes to lie between 2^14 and 2^15.
    """
    x, shape, axis = call
    bits = x._as(VarType.UInt32)._like(primitives.bitcast(x, VarType.UInt32))
    above = (bits + _UNIT) & _EXPONENT  # The next power of two. It wraps to 0 unless finite.
    above = algorithms.reduce(ReduceOp.Max, above, layout.around(shape, axis), VarType.UInt32)
    scale = compute(Op.MAX, above, 17 * _UNIT) - 15 * _UNIT
    up, down = (x._like(primitives.bitcast(y, _SINGLE)) for y in (254 * _UNIT - scale, scale))
    return x._as(_HALF)(x * layout.stretched(up, layout.resized(shape, axis, 1), shape)), down
