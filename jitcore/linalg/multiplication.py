"""Matrix products of flat arrays that stand for tensors, and their derivatives."""

from __future__ import annotations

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
from jitcore.linalg import methods
from jitcore.linalg.factors import Contraction, contraction
from jitcore.runtime import matmuls
from jitcore.tracing import regions
from jitcore.tracing.flags import flags
from jitcore.tracing.node import Node, cast, common_device

if TYPE_CHECKING:
    from jitcore.array.flat import FlatArray

# Looking these up in their class each time would slow down small products.
_BOOL, _BRAIN, _HALF, _SINGLE = VarType.Bool, VarType.BFloat16, VarType.Float16, VarType.Float32
_BIAS = 2  # Its position among the operands.


def unified(operands: Sequence[Any]) -> tuple[Sequence[FlatArray], list[Node]]:
    """Flat arrays and numbers in the product's type, and their nodes outside all regions."""
    kind = type(operands[0])
    is_small = kind._dtype.bits < 32 and not kind._dtype.is_float
    if is_small or len({*map(type, operands)}) > 1:
        like = next(x for x in operands if isinstance(x, Variable))
        dtype = promotion.common_dtype(operands)
        if dtype.is_half:
            dtypes = {x._node.dtype for x in operands if isinstance(x, Variable)}
            dtype = promotion.holding_dtype("matmul", dtypes)
        elif dtype.is_integer:
            dtype = promotion.sum_dtype(dtype)
        kind = like._as(dtype)  # type: ignore[attr-defined]
        operands = [kind._like(promotion.convert(x, dtype, like)) for x in operands]
    nodes, device = [], operands[0]._node.device
    for operand in operands:
        if (node := operand._node).scope is not None:
            node = regions.outer_value(node, "take a matrix product of")
        if node.device is not device:
            common_device((operands[0]._node, node))  # This raises.
        nodes.append(node)
    return operands, nodes


def is_approximate(dtype: VarType) -> bool:
    """Whether FastMath lets factors of this type be rounded to TF32."""
    precision = flags.precision if dtype is _SINGLE else None
    return precision is not None and Precision.APPROXIMATE in precision


@implements("matmul")
def multiply(
    operands: Sequence[tuple[Any, Shape]],
    At: bool = False,
    Bt: bool = False,
    Ct: bool = False,
    digits: VarType | None = None,
) -> tuple[FlatArray, Shape]:
    """`A B`, plus the third operand if there is one: flat arrays or numbers, with their shapes.

    Float32 factors may be rounded to the `digits` of a type, where Float32 stands for TF32. They
    keep their range.
    """
    arrays, shapes = zip(*operands)
    arrays, nodes = unified(arrays)
    kind = type(arrays[0])
    a, b, *bias = [cast(x, VarType.UInt32) for x in nodes] if kind._dtype is _BOOL else nodes
    if digits is _BRAIN:
        a, b = (cast(methods.unwidened(x, digits), digits) for x in (a, b))
    left, right = (shapes[0], At, matmuls.view_of(a)), (shapes[1], Bt, matmuls.view_of(b))
    approximate = a.dtype is _SINGLE if digits else is_approximate(a.dtype)
    added = shapes[2] if bias else None
    plan = contraction(left, right, added, Ct, a.device, a.dtype, approximate)
    a, b = (b, a) if Ct else (a, b)
    if digits is _HALF and plan.problem.is_large:
        result = methods.by_halves(plan, kind, a, b)
    elif plan.tiled:
        result = methods.by_tiles(plan, kind, a, b, *bias)
    else:
        result = methods.by_terms(plan, kind, a, b, *bias)
    return attached(kind, result, arrays, nodes, plan), plan.shape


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
    rule = _Derivative(plan, kind._as(result.dtype.wide))
    return kind._like(tape.record(Op.MATMUL, result, inputs, saved, rule))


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

    def _multiply(
        self, a: tuple[FlatArray, Shape], b: tuple[FlatArray, Shape], **flags: bool
    ) -> tuple[FlatArray, Shape]:
        """On a GPU, gradients enter with the digits of the factors, for the tensor cores."""
        dtype, approximate, *_ = self.plan.problem
        rounds = (dtype.is_half or approximate) and a[0]._backend is JitBackend.CUDA
        return multiply((a, b), **flags, digits=dtype if rounds else None)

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

    def push(
        self, sweep: Sweep, vertex: tape.Vertex, tangents: list[Partial | None]
    ) -> Partial | None:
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
