"""Derivatives that are finite although the chain rule meets zero times infinity on the way.

No slope can tell that from its own operands: `1 / b` at an infinite `b` is flat if `b` is an
exponential that has overflowed, and not if it is `1 / x`. So these rules look at the vertices
that an operand comes from, and cost a kernel nothing where those are of another kind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from jitcore.autodiff import slopes, transposes
from jitcore.autodiff.bodies import Step
from jitcore.autodiff.slopes import OUT
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import Partial, Term, select, total
from jitcore.ir.ops import Op, ReduceOp

_PLAIN = transposes.RULES[Op.DIV]
_COPIES = {Op.BROADCAST, Op.CAST, Op.PIN, Op.PACK, Op.EXTRACT}
_EXPONENTIALS = {Op.EXP, Op.EXP2, Op.SINH, Op.COSH}
_GROWING = _COPIES | {Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.FMA, Op.POW, Op.SQRT}
_SUMMING = _COPIES | {Op.ADD, Op.SELECT, Op.GATHER, Op.WRITE, Op.RESULT}
_DEPTH = 4
_RATES: dict[Op | Mark, float] = {Op.EXP: 1, Op.EXP2: slopes.LN2}

SKIPPED = frozenset({Op.ADD, *_RATES})
"""The ops of the vertices that `SHORTCUTS` may pass by."""


def _grows(vertex: Vertex | None, depth: int = _DEPTH) -> bool:
    """Whether a value is an exponential, or a short formula that overflows with one."""
    if vertex is None or vertex.op in _EXPONENTIALS:
        return vertex is not None
    if depth and vertex.op in _GROWING:
        for source in vertex.inputs:
            if _grows(source, depth - 1):
                return True
    return False


def _is_square(vertex: Vertex) -> bool:
    first, second = vertex.inputs[:2]
    return bool(first and second) and (first is second or vertex.saved[0] is vertex.saved[1])


def _only_sums(step: Vertex | Step) -> bool:
    if step.op is Op.REGION:
        return all(map(_only_sums, step.attr.steps))
    return step.op in _SUMMING or (step.op is Op.REDUCE and step.attr[0] is ReduceOp.Add)


def _sums_squares(root: Vertex | None) -> bool:
    """Whether all that varies in a value is squares, perhaps with constant weights."""
    todo, seen = [root], {root}
    while todo:
        if (vertex := todo.pop()) is None:
            continue
        op, sources = vertex.op, vertex.inputs
        if op in (Op.MUL, Op.FMA, Op.MATMUL) and _is_square(vertex):
            sources = sources[2:]
        elif op in (Op.MUL, Op.FMA, Op.DIV):
            if sources[1] and (sources[0] or op is Op.DIV):
                return False
        elif not _only_sums(vertex):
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
    """An op has the slope 0 where an operand of some kind has reached the end of its range."""

    operand: int
    is_of_kind: Callable[[Vertex | None], bool]
    saved: int
    varies: Callable[[Term], Term]  # Where it has not, going by that saved value.

    def gated(self, sweep: Sweep, vertex: Vertex, g: Partial) -> Partial:
        if not self.is_of_kind(vertex.inputs[self.operand]):
            return g
        mask = self.varies(sweep.linked(vertex, self.saved, None))
        return g.holding(g.value.spread(vertex.width, vertex.length)).where(mask)

    def pull(self, sweep: Sweep, vertex: Vertex, g: Partial) -> None:
        _PLAIN.pull(sweep, vertex, self.gated(sweep, vertex, g))

    def push(self, sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial | None:
        tangent = _PLAIN.push(sweep, vertex, tangents)
        return tangent and self.gated(sweep, vertex, tangent)


_FLAT = {
    Op.DIV: _Flat(1, _grows, 1, _finite),
    Op.POW: _Flat(0, _grows, 0, _finite),
    Op.ATAN: _Flat(0, _grows, 0, _finite),
    Op.TANH: _Flat(0, _grows, 0, _finite),
    Op.ERF: _Flat(0, _grows, 0, _finite),
    Op.EXP: _Flat(0, _grows, OUT, _nonzero),
    Op.EXP2: _Flat(0, _grows, OUT, _nonzero),
    Op.RSQRT: _Flat(0, _grows, OUT, _nonzero),
    Op.SQRT: _Flat(0, _sums_squares, OUT, _nonzero),  # The length of a zero vector.
}

RULES: dict[Op | Mark, Rule] = {op: Rule(flat.pull, flat.push) for op, flat in _FLAT.items()}


def _exponential_in(vertex: Vertex | None) -> Vertex | None:
    """The vertex of `exp(u)`, if this is that of `constant + exp(u)`."""
    if vertex is None or vertex.op is not Op.ADD or all(vertex.inputs):
        return None
    term = vertex.inputs[0] or vertex.inputs[1]
    return term if term and term.op in _RATES and term.saved else None


def _shortcut(sweep: Sweep, vertex: Vertex) -> tuple[Vertex | None, Term, bool] | None:
    """For a quotient by `b = constant + exp(u)`, or a logarithm of it: `u`, the slope by `u`, and
    whether a numerator is left to be differentiated."""
    position = len(vertex.inputs) - 1
    if (term := _exponential_in(vertex.inputs[position])) is None:
        return None
    (u,), numerator, wide = term.inputs, vertex.inputs[0] if position else None, vertex.dtype.wide
    b, e = sweep.saved(vertex, position), sweep.linked(term, OUT, term)
    if _grows(numerator):
        # In e / (constant + e), the two parts of the slope would cancel.
        assert numerator is not None
        others = [x for x in b._node.args if x is not e._node]
        is_twin = numerator.op is term.op and numerator.inputs[0] is u
        if not is_twin or b._node.op is not Op.ADD or len(others) != 1:
            return None
        share, numerator = Term._of(others[0]).cast(wide) / b.cast(wide), None
    else:
        share = select(_finite(e), e.cast(wide) / b.cast(wide), 1)
        share = -share if position else share
    factor = sweep.linked(vertex, OUT, vertex).cast(wide) if position else 1
    rate = _RATES[term.op] / (slopes.LN2 if vertex.op is Op.LOG2 else 1)
    return u, share * factor * rate, numerator is not None


def _times(g: Partial, slope: Term) -> Partial:
    g = g.guarded()
    if g.scale is not None:
        slope = slope.cast(g.value._node.dtype)
    return g.holding(g.value.cast(slope._node.dtype) * slope)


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
    flat, term = _FLAT.get(vertex.op), _exponential_in(vertex.inputs[-1])  # type: ignore[arg-type]
    if term is not None and vertex.op is Op.DIV and _grows(vertex.inputs[0]):
        return None
    return flat is not None and flat.is_of_kind(vertex.inputs[flat.operand]), term is not None


CONTEXTUAL = frozenset({*RULES, *SHORTCUTS})
"""The ops that have a `context`."""
