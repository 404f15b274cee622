"""Matrix products of flat arrays that stand for tensors, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcore.array import algorithms, promotion
from jitcore.array.indexing import layout
from jitcore.array.indexing.layout import Shape
from jitcore.array.protocols import implements
from jitcore.autodiff import bodies, tape
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.terms import Partial, Term, total
from jitcore.autodiff.variable import Variable
from jitcore.backends.interface import JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op, Precision, ReduceOp
from jitcore.linalg.contraction import Contraction, Factor, Machine, contraction
from jitcore.runtime import products, scheduler
from jitcore.tracing import regions, reindexing
from jitcore.tracing.flags import flags
from jitcore.tracing.node import LOAD, Node, cast, common_device

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

_BIAS = 2  # Its position among the operands.


def unified(operands: Sequence[Any]) -> tuple[Sequence[FlatArray], list[Node]]:
    """Flat arrays and numbers in the product's type, and their nodes outside all regions."""
    kind = type(operands[0])
    if len(set(map(type, operands))) > 1 or (kind._dtype.bits < 32 and not kind._dtype.is_float):
        like = next(x for x in operands if isinstance(x, Variable))
        dtype = promotion.common_dtype(operands)
        if dtype.is_half:
            dtypes = {x._node.dtype for x in operands if isinstance(x, Variable)}
            dtype = promotion.holding_dtype("matmul", dtypes)
        elif dtype.is_integer:
            dtype = promotion.sum_dtype(dtype)
        kind = like._as(dtype)  # type: ignore[attr-defined]
        operands = [kind._like(promotion.convert(x, dtype, like)) for x in operands]
    nodes = [x._node for x in operands]
    for position, node in enumerate(nodes):
        if node.scope is not None:
            nodes[position] = regions.outer_value(node, "take a matrix product of")
    common_device(tuple(nodes))
    return operands, nodes


def stored(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The same values, in memory."""
    for node in nodes:
        if node.op is not LOAD:
            scheduler.evaluate(nodes)
            filled = {node: scheduler.opaque(node) for node in dict.fromkeys(nodes)}
            return tuple([filled[node] for node in nodes])
    return tuple(nodes)


def machine(like: Node, approximate: bool = False) -> Machine:
    fast = approximate or bool(flags.precision and Precision.APPROXIMATE in flags.precision)
    return Machine(like.device, like.dtype, fast and like.dtype is VarType.Float32)


@implements("matmul")
def multiply(
    operands: Sequence[tuple[Any, Shape]],
    At: bool = False,
    Bt: bool = False,
    Ct: bool = False,
    approximate: bool = False,
    wide: bool = False,
) -> tuple[FlatArray, Shape]:
    """`A B`, plus the third operand if there is one: flat arrays or numbers, with their shapes.

    A `wide` result is not rounded to the type of the factors.
    """
    arrays, shapes = zip(*operands)
    arrays, nodes = unified(arrays)
    kind, (a, b, *bias) = type(arrays[0]), nodes
    left = Factor(shapes[0], At, products.view_of(a))
    right = Factor(shapes[1], Bt, products.view_of(b))
    plan = contraction(left, right, shapes[2] if bias else None, Ct, machine(a, approximate))
    if Ct:
        a, b = b, a
    kind = kind._as(a.dtype.wide) if wide else kind
    if plan.tiled and plan.parts == 1 and kind._dtype is not VarType.Bool:
        factors = stored((_source(a, plan.a), _source(b, plan.b), *bias))
        result = products.product(plan, kind._dtype, plan.size, factors)
    else:
        result = cast(_summed(plan, kind._as(a.dtype.wide), a, b, bias), kind._dtype)
    return attached(kind, result, arrays, nodes, plan), plan.shape


def _source(node: Node, factor: Factor) -> Node:
    """The array that the kernel reads a factor from."""
    source = node.args[0].args[0] if factor.view else node
    return cast(source, VarType.UInt32) if source.dtype is VarType.Bool else source


def attached(
    kind: type[FlatArray],
    result: Node,
    arrays: Sequence[FlatArray],
    nodes: Sequence[Node],
    plan: Contraction,
) -> FlatArray:
    """The result of a product, on the tape if its operands are."""
    for array in arrays:
        if array._vertex is not None:
            break
    else:
        return kind._of(result)
    order = [1, 0, 2] if plan.swapped else [0, 1, 2]
    inputs = [bodies.outer_vertex(arrays[i]) for i in order[: len(arrays)]]
    saved = [nodes[order[i]] if inputs[1 - i] else None for i in (0, 1)]
    rule = _Derivative(plan, kind._as(result.dtype.wide), nodes[0].dtype)
    return kind._like(tape.record(Op.MATMUL, result, inputs, saved, rule))


def _summed(plan: Contraction, wide: type[FlatArray], a: Node, b: Node, bias: list[Node]) -> Node:
    """A product as an ordinary reduction: of the products of parts, or else of single terms."""
    (*rows, cols), dtype = plan.c, wide._dtype
    with layout.own_lanes(wide._of(a), "multiply"), reindexing.read_once():
        if plan.tiled:
            factors = stored((_source(a, plan.a), _source(b, plan.b)))
            terms = wide._of(products.product(plan, dtype, plan.parts * plan.size, factors))
            shape = 1, plan.parts, plan.size
        else:
            every = (*rows, plan.depth, cols)
            left, right = (
                _spread(wide._of(cast(node, dtype)), x, axis, every)
                for node, x, axis in ((a, plan.a, len(rows) + 1), (b, plan.b, len(rows) - 1))
            )
            terms, shape = left * right, (math.prod(rows), plan.depth, cols)
        result = algorithms.reduce(ReduceOp.Add, terms, shape, dtype)
        for node in bias:
            result += layout.stretched(wide._of(cast(node, dtype)), plan.added, plan.c)
    return result._node


def _spread(array: FlatArray, factor: Factor, axis: int, shape: Shape) -> FlatArray:
    """A factor, repeated along the axis of this shape that it lacks."""
    own, last = factor.shape, len(factor.shape) - 1
    if factor.transposed:
        array, own = layout.permuted(array, own, (*range(last - 1), last, last - 1))
    return layout.stretched(array, (*own[:axis], 1, *own[axis:]), shape)


def _unbroadcast(array: FlatArray, shape: Shape, target: Shape) -> FlatArray:
    """The sum over the axes along which `target` broadcasts to `shape`."""
    for axis, size in enumerate(target):
        if size != shape[axis]:
            array = algorithms.reduce(ReduceOp.Add, array, layout.around(shape, axis), array._dtype)
            shape = layout.resized(shape, axis, 1)
    return array


class _Derivative(NamedTuple):
    """The attribute of a MATMUL vertex. Like all gradients, those of Float16 are `wide`."""

    plan: Contraction
    wide: type[FlatArray]
    dtype: VarType  # Of the factors.

    def _multiply(
        self, a: tuple[FlatArray, Shape], b: tuple[FlatArray, Shape], **flags: bool
    ) -> tuple[FlatArray, Shape]:
        """On a GPU, gradients enter with the precision of the factors, and the range of Float32.

        TF32 has the digits of Float16, and BFloat16 has that range itself.
        """
        rounds = self.dtype.is_half and a[0]._backend is JitBackend.CUDA
        if rounds and not self.dtype.narrow_range:
            a, b = ((self.wide._as(self.dtype)(x), shape) for x, shape in (a, b))
        return multiply(
            (a, b), **flags, approximate=rounds or self.plan.form.approximate, wide=True
        )

    def _array(self, term: Term) -> FlatArray:
        return self.wide._like(term.cast(self.wide._dtype))

    @property
    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        """Those of A, B and the bias."""
        return self.plan.a.shape, self.plan.b.shape, self.plan.added

    def _saved(self, sweep: Sweep, vertex: tape.Vertex, position: int) -> tuple[FlatArray, Shape]:
        return self._array(sweep.saved(vertex, position)), self._shapes[position]

    def pull(self, sweep: Sweep, vertex: tape.Vertex, g: Partial) -> None:
        """dA = G B^T, dB = A^T G and dbias = G, each summed over its broadcast axes."""
        plan, g = self.plan, g.flattened()
        At, Bt, seed = plan.a.transposed, plan.b.transposed, (self._array(g.value), plan.c)
        rules: tuple[Callable[[], tuple[FlatArray, Shape]], ...] = (
            lambda: self._multiply(seed, self._saved(sweep, vertex, 1), Bt=not Bt, Ct=At),
            lambda: self._multiply(self._saved(sweep, vertex, 0), seed, At=not At, Ct=Bt),
            lambda: seed,
        )
        for source, rule, shape in zip(vertex.inputs, rules, self._shapes):
            if sweep.wants(source):
                sweep.give(source, g.holding(Term._like(_unbroadcast(*rule(), shape))))

    def push(self, sweep: Sweep, vertex: tape.Vertex, tangents: list[Partial | None]) -> Any:
        """dC = dA B + A dB + dbias."""
        plan, terms = self.plan, []
        for position, (tangent, shape) in enumerate(zip(tangents, self._shapes)):
            if tangent is None:
                continue
            tangent = tangent.flattened()
            moved = self._array(tangent.value), shape
            if position == _BIAS:
                term = layout.stretched(*moved, plan.c)
            else:
                other = self._saved(sweep, vertex, 1 - position)
                pair = (other, moved) if position else (moved, other)
                term = self._multiply(*pair, At=plan.a.transposed, Bt=plan.b.transposed)[0]
            terms.append(tangent.holding(Term._like(term)))
        return total(terms)
