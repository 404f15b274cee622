"""The rules of all ops but regions. Each linear op pulls back through its transpose:

gather   <->  scatter-add          pack    <->  extract
reduce   <->  broadcast            matvec  <->  transposed matvec and outer product
scan     <->  scan from the other end
"""

from __future__ import annotations

import math

from jitcore.autodiff import derivatives, primitives, rearranging
from jitcore.autodiff.primitives import (
    GATHER_INDEX,
    GATHER_MASK,
    OUTER_SCALE,
    WRITE_INDEX,
    WRITE_MASK,
)
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import (
    HALF,
    Addend,
    Partial,
    Term,
    add_all,
    buffer,
    constant,
    everywhere,
    in_half,
    lane,
    narrowed,
    packed,
    select,
    total,
)
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, Product, ReduceOp
from jitcore.runtime import scheduler
from jitcore.tracing import memory
from jitcore.tracing.node import common_width
from jitcore.tracing.views import Shape, broadcasting

Tangents = list[Partial | None]


def _chain(sweep: Sweep, vertex: Vertex, position: int, g: Partial) -> Partial:
    """`g` times the partial derivative of an element-wise op by one operand."""
    assert isinstance(vertex.op, Op)
    rule, dtype = derivatives.DERIVATIVES[vertex.op][position], vertex.dtype.wide
    if g.scale is not None:
        g, dtype = (g, HALF) if vertex.dtype is HALF else (g.unscaled(), dtype)
    assert rule is not None
    if rule is derivatives.same and g.value._node.dtype is dtype:
        return g
    saved = [
        sweep.linked(vertex, i, vertex) if i == derivatives.OUT else sweep.saved(vertex, i)
        for i in derivatives.needs(rule)
    ]
    if derivatives.is_gate(rule):
        return g.holding(g.value.spread(vertex.width, vertex.length)).where(rule(*saved))
    if saved:
        g = g.guarded()
    return g.holding(rule(g.value.cast(dtype), *[term.cast(dtype) for term in saved]))


def _pull_map(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    for position, source in enumerate(vertex.inputs):
        if sweep.wants(source):
            sweep.give(source, _chain(sweep, vertex, position, g))


def _push_map(sweep: Sweep, vertex: Vertex, tangents: Tangents) -> Partial | None:
    given = [(position, t) for position, t in enumerate(tangents) if t is not None]
    return total(_chain(sweep, vertex, i, t).fitted(vertex) for i, t in given)


def _pull_gather(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if sweep.wants(vertex.inputs[0]):
        g = narrowed(g, vertex).where(sweep.saved(vertex, GATHER_MASK))
        access = vertex.attr._replace(combine=ReduceOp.Add)
        index = sweep.saved(vertex, GATHER_INDEX)
        sweep.write(vertex.inputs[0], Addend(access, g.value, index, g.mask()))


def _read(table: Partial, index: Term, mask: Term, access: Access) -> Partial:
    table = table.flattened()
    return table.holding(table.value.gather(index, mask, access.checked)).where(mask)


def _push_gather(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    index, mask = sweep.saved(vertex, GATHER_INDEX), sweep.saved(vertex, GATHER_MASK)
    return _read(tangents[0], index, mask, vertex.attr)


def _times(weights: Term, offset: int, product: Product, x: Partial) -> Partial:
    """A matrix times a derivative."""
    x = x.factor(weights._node.dtype)
    value = Term._like(primitives.matvec(weights, offset, product, x.value))
    return Partial(value, x.lanes, None, False, x.scale, x.products + 1)


def _as_matrix(derivative: Partial, dtype: VarType) -> tuple[Term, Term | None]:
    """The derivative of an array of weights in the type of a product, and its scale."""
    dense = derivative.dense()
    return in_half(dense) if dtype.narrow_range else (dense.cast(dtype), None)


def _times_vector(derivative: Partial, offset: int, product: Product, x: Term) -> Partial:
    """The derivative of a matrix times a vector."""
    weights, scale = _as_matrix(derivative, x._node.dtype)
    return Partial(Term._like(primitives.matvec(weights, offset, product, x)), scale=scale)


def _times_scale(sweep: Sweep, outer: Vertex, g: Partial) -> Partial:
    if outer.saved[OUTER_SCALE] is None:
        return g
    g = g.unscaled()
    return g.holding(g.value * sweep.saved(outer, OUTER_SCALE))


def _indices(write: Vertex) -> list[Term]:
    nodes = write.saved[WRITE_INDEX], *write.saved[WRITE_MASK + 1 :]
    return [Term._of(node) for node in nodes if node]


def pull_written(sweep: Sweep, vertex: Vertex, g: Partial, mask: Term) -> None:
    """Give what a WRITE or an OUTER wrote in the lanes of `mask` its share of the array's `g`."""
    how = vertex.attr.how
    if vertex.op is Op.WRITE:
        for source, index in zip(vertex.inputs[1:], _indices(vertex)):
            if sweep.wants(source):
                sweep.give(source, _read(g, index, mask, how))
        return
    offset, matrix = how
    for own, other, oriented in (1, 2, matrix), (2, 1, matrix.transposed()):
        if sweep.wants(vertex.inputs[own]):
            factor = sweep.saved(vertex, other).spread(mask._node.width)
            share = _times_vector(g, offset, Product(oriented), factor).where(mask)
            sweep.give(vertex.inputs[own], _times_scale(sweep, vertex, share))


def push_written(sweep: Sweep, vertex: Vertex, tangents: Tangents, target: Term) -> None:
    """Repeat a WRITE or an OUTER on the array's tangent."""
    how, mask = vertex.attr.how, sweep.linked(vertex, WRITE_MASK, None)
    if vertex.op is Op.OUTER:
        offset, matrix = how
        for own, other, oriented in (1, 2, matrix), (2, 1, matrix.transposed()):
            if (t := tangents[own]) is not None:
                b = sweep.saved(vertex, other)
                t = _times_scale(sweep, vertex, t).where(mask).factor(b._node.dtype)
                add_all(target, [Addend((offset, oriented), t.value, b, t.mask(), t.scale)])
        return
    nothing = constant(vertex, vertex.dtype.wide, 0)
    entries = [
        (nothing if t is None else t.dense(), index)
        for t, index in zip(tangents[1:], _indices(vertex))
        if t is not None or how.combine is ReduceOp.Identity
    ]
    if entries:
        primitives.scatter(target, entries, mask, how, distinct=len(entries) > 1)


def _pull_write(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    mask, base = sweep.linked(vertex, WRITE_MASK, None), vertex.inputs[0]
    how = vertex.attr.how
    if not (vertex.op is Op.WRITE and how.combine is ReduceOp.Identity and sweep.wants(base)):
        pull_written(sweep, vertex, g, mask)
        sweep.give(base, g)
        return
    zeros: Tangents = [None] * len(vertex.inputs)
    for position, index in enumerate(_indices(vertex), 1):
        if sweep.wants(source := vertex.inputs[position]):
            share = _read(g, index, mask, how)
            node = share.value._node
            if node.args and node.scope is None and memory.is_small_part(node.width, vertex.width):
                # Once the share is stored, the zeros can be written in place.
                share = share.holding(Term._of(memory.from_memory(node), share.value._vertex))
                nothing = constant(vertex, node.dtype, 0)._node
                zeros[position] = Partial(Term._of(memory.after(nothing, share.value._node)))
            sweep.give(source, share)
    # What was overwritten has no share.
    g = Partial(Term._like(g.dense()), sparse=True)
    push_written(sweep, vertex, zeros, g.value)
    sweep.give(base, g)


def _push_write(sweep: Sweep, vertex: Vertex, tangents: Tangents) -> Partial:
    target = buffer(vertex) if tangents[0] is None else Term._like(tangents[0].dense())
    push_written(sweep, vertex, tangents, target)
    return Partial(target, sparse=True)


def _spread(reduced: Term, shape: Shape) -> Term:
    """The result of a reduction, for each of the elements that it combines."""
    outer, size, inner = shape
    if reduced._node.width == 1:
        return reduced.spread(outer * size * inner)
    return rearranging.viewed(reduced, broadcasting((outer, 1, inner), shape))


def _total(a: Term, shape: Shape, combine: ReduceOp = ReduceOp.Add) -> Term:
    return _spread(Term._like(primitives.reduce(combine, a, shape)), shape)


def _product_of_others(a: Term, shape: Shape) -> Term:
    """Zeros stay out of the division, and come back in a way that can be differentiated again."""
    is_zero = a == 0
    factors, zeros = select(is_zero, 1, a), select(is_zero, a, 0)
    counts = is_zero.cast(VarType.UInt32)
    others = _total(counts, shape) - counts
    rest = select(others == 0, 1, select(others == 1, _total(zeros, shape) - zeros, 0))
    return _total(factors, shape, ReduceOp.Mul) / factors * rest


def _weigh(sweep: Sweep, vertex: Vertex, g: Partial) -> Partial:
    """`g` times the derivative of a reduction by each lane. Ties share an extremum equally."""
    combine, shape, _ = vertex.attr
    g = g.holding(g.value.spread(math.prod(shape)))
    if combine is ReduceOp.Add:
        return g
    a = sweep.saved(vertex, 0).cast(vertex.dtype.wide)
    if combine is ReduceOp.Mul:
        g = g.guarded()
        return g.holding(g.value * _product_of_others(a, shape))
    best = (a == _spread(sweep.saved(vertex, 1).cast(vertex.dtype.wide), shape)) | (a != a)
    ties = _total(best.cast(VarType.UInt32), shape).cast(a._node.dtype)
    return g.holding(g.value / ties).where(best)


def _pull_reduce(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if not sweep.wants(vertex.inputs[0]):
        return
    _, shape, result = vertex.attr
    if vertex.width != 1:
        g = g.flattened()
        g = g.holding(_spread(g.value, shape))
    elif (value := result()) is not None:
        # A loss that somebody still holds is free in the gradient's kernel, and else a second pass.
        scheduler.schedule(value)
    sweep.give(vertex.inputs[0], _weigh(sweep, vertex, g))


def _push_reduce(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    flat = _weigh(sweep, vertex, tangents[0]).flattened()
    terms = flat.value.cast(vertex.dtype.wide)
    return flat.holding(Term._like(primitives.reduce(ReduceOp.Add, terms, vertex.attr[1])))


def _push_scan(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    t = tangents[0].flattened()
    return t.holding(Term._like(primitives.scan(t.value, vertex.attr)))


def _pull_scan(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    def backwards(part: Partial) -> Partial:
        index = max(vertex.width - 1, 0) - lane(vertex, vertex.width)
        return _read(part, index, everywhere(vertex), Access(checked=False))

    if sweep.wants(vertex.inputs[0]):
        sweep.give(vertex.inputs[0], backwards(_push_scan(sweep, vertex, [backwards(g)])))


def _pull_pack(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    for position, source in enumerate(vertex.inputs):
        if sweep.wants(source):
            sweep.give(source, g.element(position))


def _push_pack(sweep: Sweep, vertex: Vertex, tangents: Tangents) -> Partial:
    return packed({i: t for i, t in enumerate(tangents) if t is not None}, vertex)


def _pull_slot(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if sweep.wants(vertex.inputs[0]):
        sweep.sum_at(vertex.inputs[0]).slot(vertex.attr).add(g)


def _pull_vector(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if sweep.wants(vertex.inputs[0]):
        one = Term._like(primitives.pack([constant(vertex, vertex.dtype, 1)]))
        g = g.factor(vertex.dtype)
        sweep.write(vertex.inputs[0], Addend(vertex.attr, g.value, one, g.mask(), g.scale))


def _push_vector(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    weights, scale = _as_matrix(tangents[0], vertex.dtype)
    loaded = Term._like(primitives.load_vector(weights, *vertex.attr))
    return Partial(loaded, scale=scale).fitted(vertex)


def _pull_matvec(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    (weights, x, addend), (offset, product) = vertex.inputs, vertex.attr
    sweep.give(addend, g)
    g = g.factor(vertex.dtype)
    if sweep.wants(weights):
        b = sweep.saved(vertex, 1)
        b = b.spread(common_width((g.value._node, b._node)))
        sweep.write(weights, Addend((offset, product.matrix), g.value, b, g.mask(), g.scale))
    if sweep.wants(x):
        transposed = product._replace(matrix=product.matrix.transposed())
        sweep.give(x, _times(sweep.saved(vertex, 0), offset, transposed, g))


def _push_matvec(sweep: Sweep, vertex: Vertex, tangents: Tangents) -> Partial | None:
    (weights, x, addend), (offset, product) = tangents, vertex.attr
    terms = [] if addend is None else [addend]
    if weights is not None:
        terms.append(_times_vector(weights, offset, product, sweep.saved(vertex, 1)))
    if x is not None:
        terms.append(_times(sweep.saved(vertex, 0), offset, product, x))
    return total(term.fitted(vertex) for term in terms)


def _refuse(sweep: Sweep, vertex: Vertex, _: object) -> None:
    raise RuntimeError(vertex.attr)


# For the vertices that a higher layer makes, whose attribute knows their derivatives.
_OWN_RULE = Rule(
    lambda sweep, vertex, g: vertex.attr.pull(sweep, vertex, g),
    lambda sweep, vertex, t: vertex.attr.push(sweep, vertex, t),
    lanewise=False,
)

RULES: dict[Op | Mark, Rule] = {
    **dict.fromkeys(derivatives.DERIVATIVES, Rule(_pull_map, _push_map)),
    Op.GATHER: Rule(_pull_gather, _push_gather),
    Mark.VIEW: rearranging.RULE,
    Op.WRITE: Rule(_pull_write, _push_write, lanewise=False),
    Op.OUTER: Rule(_pull_write, _push_write, lanewise=False),
    Op.REDUCE: Rule(_pull_reduce, _push_reduce, lanewise=False),
    Op.SCAN: Rule(_pull_scan, _push_scan, lanewise=False),
    Op.PACK: Rule(_pull_pack, _push_pack),
    Op.EXTRACT: Rule(_pull_slot, lambda sweep, vertex, t: t[0].element(vertex.attr)),
    Op.RESULT: Rule(_pull_slot, lambda sweep, vertex, t: t[0].get(vertex.attr), lanewise=False),
    Op.VECTOR: Rule(_pull_vector, _push_vector),
    Op.MATVEC: Rule(_pull_matvec, _push_matvec),
    Op.MATMUL: _OWN_RULE,
    Mark.REFUSED: Rule(_refuse, _refuse),
    Mark.CUSTOM: _OWN_RULE,
}
