"""Derivatives that are finite although the chain rule meets zero times infinity on the way.

No slope can tell that from its own operands: `1 / b` at an infinite `b` is flat if `b` is an
exponential that has overflowed, and not if it is `1 / x`. So these rules look at the vertices
that an operand comes from, and cost a kernel nothing where those are of another kind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from jitcore.autodiff import derivatives, transposes
from jitcore.autodiff.bodies import Step
from jitcore.autodiff.derivatives import OUT
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import Partial, Term, select, total
from jitcore.ir.ops import Op, ReduceOp

_PLAIN = transposes.RULES[Op.DIV]
_COPIES = {Op.BROADCAST, Op.CAST, Op.PIN, Op.PACK, Op.EXTRACT}
_EXPONENTIALS = {Op.EXP, Op.EXP2, Op.SINH, Op.COSH}
_GROWING = _COPIES | {Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.FMA, Op.POW, Op.SQRT}
_SUMMING = _COPIES | {Op.ADD, Op.SELECT, Op.GATHER, Mark.VIEW, Op.WRITE, Op.RESULT}
_PRODUCTS, _SCALING = {Op.MUL, Op.FMA, Op.MATMUL}, {Op.MUL, Op.FMA, Op.DIV}
_LEAF, _RESULT, _CALL, _POW = Mark.LEAF, Op.RESULT, Op.CALL, Op.POW
_DEPTH = 4
_NEARBY = 64  # How many vertices behind an operand each call of a fragment looks at.
_RATES: dict[Op | Mark, float] = {Op.EXP: 1, Op.EXP2: derivatives.LN2}

SKIPPED = frozenset({Op.ADD, Op.MUL, *_RATES})
"""The ops of the vertices that `SHORTCUTS` may pass by."""


class Kind(NamedTuple):
    """What these rules can find out about a value. A fragment's placeholder has it as its attr."""

    grows: bool
    sums_squares: bool


def kind_of(vertex: Vertex) -> Kind | None:
    """None if it is of neither kind."""
    if vertex.op is _LEAF:
        return None
    call = vertex.inputs[0] if vertex.op is _RESULT else None
    if call is not None and call.op is _CALL:  # A function's own tape never changes.
        return call.attr.group.kinds[vertex.attr]  # type: ignore[no-any-return]
    return examine(vertex)


def examine(vertex: Vertex) -> Kind | None:
    grows, sums_squares = _grows(vertex), _sums_squares(vertex, limit=_NEARBY)
    return Kind(grows, sums_squares) if grows or sums_squares else None


def _inner(vertex: Vertex) -> Vertex:
    """The vertex inside a fragment for one of its results, and any other vertex itself."""
    call = vertex.inputs[0] if vertex.op is _RESULT else None
    return call.attr.group.results[vertex.attr] if call and call.op is _CALL else vertex


def _grows(vertex: Vertex | None, depth: int = _DEPTH) -> bool:
    """Whether a value is an exponential, or a short formula that overflows with one."""
    if vertex is None:
        return False
    if (vertex := _inner(vertex)).op in _EXPONENTIALS or type(vertex.attr) is Kind:
        return vertex.op in _EXPONENTIALS or vertex.attr.grows
    if vertex.op is _POW and vertex.inputs[1]:
        return True
    if depth and vertex.op in _GROWING:
        for source in vertex.inputs:
            if _grows(source, depth - 1):
                return True
    return False


def _is_square(vertex: Vertex) -> bool:
    """`a * a`, or `constant * a * a`."""
    first, second = vertex.inputs[:2]
    if first is None or second is None:
        return False
    return second in (first, _beside_constant(first, Op.MUL)) or vertex.saved[0] is vertex.saved[1]


def _only_sums(step: Vertex | Step) -> bool:
    if step.op is Op.REGION:
        return all(map(_only_sums, step.attr.steps))
    return step.op in _SUMMING or (step.op is Op.REDUCE and step.attr[0] is ReduceOp.Add)


def _sums_squares(root: Vertex | None, limit: float = math.inf) -> bool:
    """Whether all that varies in a value is squares, perhaps with constant weights."""
    if root is None:
        return False
    todo: list[Vertex | None] = [root]
    seen = set(todo)
    while todo:
        if (vertex := todo.pop()) is None:
            continue
        if len(seen) > limit:
            return False
        vertex = _inner(vertex)
        op, sources = vertex.op, vertex.inputs
        if op in _PRODUCTS and _is_square(vertex):
            sources = sources[2:]
        elif op in _SCALING:
            if sources[1] and (sources[0] or op is Op.DIV):
                return False
        elif not (vertex.attr.sums_squares if type(vertex.attr) is Kind else _only_sums(vertex)):
            return False
        todo += [source for source in sources if source not in seen]
        seen.update(sources)
    return True


def _finite(x: Term) -> Term:
    mask: Term = abs(x) != math.inf
    return mask


def _nonzero(x: Term) -> Term:
    mask: Term = x != 0
    return mask


class _Flat(NamedTuple):
    """An op discards an operand that `_grows` where that has reached the end of its range."""

    operand: int
    saved: int
    varies: Callable[[Term], Term]  # Where it has not, going by that saved value.

    def gated(self, sweep: Sweep, vertex: Vertex, g: Partial) -> Partial:
        if not _grows(vertex.inputs[self.operand]):
            return g
        mask = self.varies(sweep.linked(vertex, self.saved, None))
        return g.holding(g.value.spread(vertex.width, vertex.length)).where(mask)

    def pull(self, sweep: Sweep, vertex: Vertex, g: Partial) -> None:
        _PLAIN.pull(sweep, vertex, self.gated(sweep, vertex, g))

    def push(self, sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial | None:
        tangent = _PLAIN.push(sweep, vertex, tangents)
        return tangent and self.gated(sweep, vertex, tangent)


_FLAT = {
    Op.DIV: _Flat(1, 1, _finite),
    Op.ATAN: _Flat(0, 0, _finite),
    Op.TANH: _Flat(0, 0, _finite),
    Op.ERF: _Flat(0, 0, _finite),
    Op.EXP: _Flat(0, OUT, _nonzero),
    Op.EXP2: _Flat(0, OUT, _nonzero),
    Op.RSQRT: _Flat(0, OUT, _nonzero),
}


def _times(g: Partial, slope: Term) -> Partial:
    g = g.guarded()
    if g.scale is not None:
        slope = slope.cast(g.value._node.dtype)
    return g.holding(g.value.cast(slope._node.dtype) * slope)


def _through_length(sweep: Sweep, vertex: Vertex, g: Partial) -> Partial:
    """The length of a zero vector has the slope 0, as `abs` has."""
    length = sweep.linked(vertex, OUT, vertex).cast(vertex.dtype.wide)
    return _times(g, select(length == 0, 0, 0.5 / length))


def _pull_root(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if _sums_squares(vertex.inputs[0]):
        sweep.give(vertex.inputs[0], _through_length(sweep, vertex, g))
    else:
        _PLAIN.pull(sweep, vertex, g)


def _push_root(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    if _sums_squares(vertex.inputs[0]):
        return _through_length(sweep, vertex, tangents[0])
    return _PLAIN.push(sweep, vertex, tangents)  # type: ignore[no-any-return]


_POWER = _Flat(0, 0, _finite)


def _through_power(sweep: Sweep, vertex: Vertex, g: Partial) -> Partial:
    """A root may be written as a power."""
    if not _sums_squares(vertex.inputs[0]):
        return g
    a, b = (sweep.linked(vertex, position, None) for position in (0, 1))
    varies = (a != 0) | (b <= 0) | (b >= 1)
    return g.holding(g.value.spread(vertex.width, vertex.length)).where(varies)


def _push_power(sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial | None:
    tangent = _POWER.push(sweep, vertex, tangents)
    return tangent and _through_power(sweep, vertex, tangent)


RULES: dict[Op | Mark, Rule] = {
    Op.POW: Rule(
        lambda sweep, v, g: _POWER.pull(sweep, v, _through_power(sweep, v, g)), _push_power
    ),
    **{op: Rule(flat.pull, flat.push) for op, flat in _FLAT.items()},
    Op.SQRT: Rule(_pull_root, _push_root),
}


def _beside_constant(vertex: Vertex, op: Op) -> Vertex:
    """The one operand that varies, if this is that op with a constant. Or else the vertex."""
    if vertex.op is not op or all(vertex.inputs):
        return vertex
    return next(vertex.sources())


def _exponential_in(whole: Vertex) -> tuple[Vertex, Vertex] | None:
    """The vertices of `k * exp(u)` and of `exp(u)`, if this is that of `c + k * exp(u)`."""
    term = _beside_constant(scaled := _beside_constant(whole, Op.ADD), Op.MUL)
    return (scaled, term) if term.op in _RATES and term.saved else None


def _shortcut(sweep: Sweep, vertex: Vertex) -> tuple[Vertex | None, Term, bool] | None:
    """For a quotient by `b = c + k * exp(u)`, or a logarithm of it: `u`, the slope by `u`, and
    whether a numerator is left to be differentiated."""
    position, wide = len(vertex.inputs) - 1, vertex.dtype.wide
    if (whole := vertex.inputs[position]) is None or (found := _exponential_in(whole)) is None:
        return None
    scaled, term = found
    (u,), numerator = term.inputs, vertex.inputs[0] if position else None
    b, e = sweep.saved(vertex, position), sweep.linked(term, OUT, term)
    if numerator is not None and _grows(numerator):
        # In e / (c + e), the two parts of the slope would cancel.
        others = [x for x in b._node.args if x is not e._node]
        is_twin = numerator.op is term.op and numerator.inputs[0] is u
        if not is_twin or b._node.op is not Op.ADD or len(others) != 1:
            return None
        share, numerator = Term._of(others[0]).cast(wide) / b.cast(wide), None
    else:
        if scaled is not term:
            e = e * sweep.linked(scaled, 1 if scaled.inputs[0] else 0, None)
        share = select(_finite(e), e.cast(wide) / b.cast(wide), 1)
        share = -share if position else share
    factor = sweep.linked(vertex, OUT, vertex).cast(wide) if position else 1
    rate = _RATES[term.op] / (derivatives.LN2 if vertex.op is Op.LOG2 else 1)
    return u, share * factor * rate, numerator is not None


def _pull_past(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    found = _shortcut(sweep, vertex)
    if found is None or not sweep.wants(found[0]):
        RULES.get(vertex.op, _PLAIN).pull(sweep, vertex, g)
        return
    u, slope, has_numerator = found
    sweep.give(u, _times(g, slope))
    if has_numerator and sweep.wants(vertex.inputs[0]):
        sweep.give(vertex.inputs[0], _times(g, 1 / sweep.saved(vertex, 1).cast(vertex.dtype.wide)))


def _push_past(sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial | None:
    found = _shortcut(sweep, vertex)
    if found is None or (tangent := sweep.tangents_of(found[:1])[0]) is None:
        return RULES.get(vertex.op, _PLAIN).push(sweep, vertex, tangents)  # type: ignore[no-any-return]
    direct = _PLAIN.push(sweep, vertex, [tangents[0], None]) if found[2] else None
    return total(part.fitted(vertex) for part in (_times(tangent, found[1]), direct) if part)


SHORTCUTS: dict[Op | Mark, Rule] = dict.fromkeys(
    (Op.DIV, Op.LOG, Op.LOG2), Rule(_pull_past, _push_past)
)
"""The logistic function and the softplus, in one step from the result to the exponent. On the long
way, a factor like `exp(-2 u)` underflows before it meets `exp(u)`."""


def context(vertex: Vertex) -> Hashable:
    """What the rule of a vertex finds out about those behind it. None if that is hard to say."""
    op, first, last = vertex.op, vertex.inputs[0], vertex.inputs[-1]
    if op is Op.SQRT or op is Op.POW:
        return _sums_squares(first), op is Op.POW and _grows(first)
    if not _grows(last):
        return False
    if op not in SHORTCUTS or last is None or _exponential_in(last) is None:
        return True
    return None if op is Op.DIV and _grows(first) else "shortcut"


CONTEXTUAL = frozenset({*RULES, *SHORTCUTS})
"""The ops that have a `context`."""
