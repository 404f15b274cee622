"""Tracing regions, and the writes in them, together with their part of the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from jitcore.autodiff import tape
from jitcore.autodiff.bodies import Frame, Target, Write, Written, stack
from jitcore.autodiff.body_analysis import Analysis
from jitcore.autodiff.tape import Handle, Mark, Vertex
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.tracing import memory, node, regions
from jitcore.tracing.node import Node

Function = Callable[[list[Variable]], tuple[Sequence[Variable], Variable | None]]

_LATE = (
    "cannot differentiate a symbolic loop or branch with respect to an array on which enable_grad "
    "was first called inside it. Call enable_grad before it"
)
_MIXED = (
    "cannot differentiate an array to which a symbolic loop or branch writes with {}: either only "
    "scatter or only scatter_add has a derivative there. Use mode='evaluated', or detach the values"
)


class NeedsEvaluation(RuntimeError):
    """A region cannot be traced as it is, but evaluated control flow can do the same."""


def zeros(like: tape.Typed, dtype: VarType, width: int) -> Variable:
    """Zeros to write into."""
    return Variable._of(node.literal_bits(like.device, dtype, 0, width))


def parameter(param: Node, source: Vertex | None, tracks: bool) -> Variable:
    if not (tracks and param.dtype.is_float):
        return Variable._of(param)
    return tape.own(param, Vertex(Op.PARAM, param, param.scope, [source]))


def region(
    enter: Variable,
    initial: Sequence[Variable],
    body: Function,
    max_iterations: int | None = None,
    rereads: bool = False,
) -> list[Variable]:
    """A symbolic loop or branch, as in `tracing.regions.region`.

    `max_iterations` is the number of states for which a loop's reverse-mode derivative makes room.
    """
    frame, values = Frame(bool(tape.leaves), tape.now()), [value._node for value in initial]
    outside = regions.current_scope(enter._node.device).scope
    finals: list[Variable | None] = []  # None for a value that the region computes.
    whole: Vertex | None = None

    def traced(nodes: list[Node]) -> tuple[list[Node], Node | None]:
        nonlocal whole
        frame.effects.clear()
        _cancel_loans(frame)
        params = [parameter(p, tape.tracked(x), frame.tracks) for p, x in zip(nodes, initial)]
        given, again = body([Variable._like(param) for param in params])
        nexts, scope = [*given], regions.stack.frames[-1].scope
        # A branch adds its defaults on the way, and local memory its versions.
        late = [Variable._of(regions.parameter(scope, x._node)) for x in initial[len(params) :]]
        for lender, (*_, param) in frame.loans.items():
            late.append(param)
            nexts.append(Variable._of(regions.pin(lender.version._node), lender.version._vertex))
        for param, following in zip(late, nexts[len(params) :]):
            nodes.append(param._node)
            tracks = following._vertex is not None
            params.append(param if param._vertex else parameter(param._node, None, tracks))
        analysis = Analysis(frame, params, nexts, again)
        whole = analysis.vertex(outside, max_iterations)
        if outside is None:
            _require_no_gathers(frame, whole)
            frame.runs_once = any(
                x.attr.read_back for *_, x in regions.stack.frames[0].first_writes
            )
        if not frame.tracks and again is not None and any(analysis.exits):
            whole = _refusal(analysis) or whole
        finals[:] = [n if n._node.scope is regions.WRITTEN else x for x, n in zip(initial, nexts)]
        finals.extend([None] * len(frame.loans))
        for position in analysis.carried:
            finals[position] = None
        return [value._node for value in nexts], None if again is None else again._node

    stack.frames.append(frame)
    try:
        results = regions.region(enter._node, values, traced, rereads)
    except BaseException:
        _undo(frame)
        raise
    finally:
        stack.frames.pop()
    slots = iter(range(len(finals)))
    outputs = [
        _result(result, whole, next(slots)) if final is None else Variable._like(final)
        for result, final in zip(results, finals)
    ]
    for lender in reversed(frame.loans):
        lender.take_back(outputs.pop())
    _close(frame, whole, results)
    return outputs


def _require_no_gathers(frame: Frame, whole: Vertex | None) -> None:
    """A derivative would have to repeat the reads, but the values that they found are gone."""
    read = [x for *_, x in regions.stack.frames[0].first_writes if x.attr.is_gathered]
    written = filter(None, map(frame.written.get, read))
    if (read and whole) or any(x.base or x.target.is_active for x in written):
        raise NeedsEvaluation(
            "a symbolic loop or branch that reads an array that it writes has no derivative. "
            "Leave its mode open or use mode='evaluated', or keep the data in alloc_local"
        )


def _refusal(analysis: Analysis) -> Vertex | None:
    """A vertex that raises when differentiated, for a loop whose state was not tracked."""
    sources = tape.reachable(filter(None, analysis.exits), Vertex.sources)
    leaves = [v for v in sources if v.op is Mark.LEAF and v.scope is None and v.owner()]
    return Vertex(Mark.REFUSED, leaves[0], None, leaves, attr=_LATE) if leaves else None


def _result(value: Node, whole: Vertex | None, slot: int) -> Variable:
    if whole is not None and whole.op is Mark.REFUSED:
        return tape.record(Mark.REFUSED, value, [whole], attr=whole.attr)
    if whole is None or slot not in whole.attr.moving:
        return Variable._of(value)
    if value.width != whole.width:  # Only its derivative changed.
        value = node.broadcast(value, whole.width)
    return tape.record(Op.RESULT, value, [whole], attr=slot)


def _cancel_loans(frame: Frame) -> None:
    for lender, (_, before, _) in frame.loans.items():
        lender.version = before
    frame.loans.clear()


def _undo(frame: Frame) -> None:
    _cancel_loans(frame)
    for cell, handle in reversed(frame.replaced):
        cell._vertex = handle


def _close(frame: Frame, whole: Vertex | None, results: list[Node]) -> None:
    if whole is not None and whole.op is not Op.REGION:
        whole = None
    if whole is not None:
        whole.attr.results = [ref(x) for x in results if x.op is Op.RESULT]
    if stack.frames:
        stack.frames[-1].replaced += frame.replaced
        if whole is not None and whole.attr.targets:
            stack.frames[-1].effects.append(whole)
        return
    for array, written in frame.written.items():
        written.handle.adopt(_after_writes(array, written, whole))
    for cell, _ in frame.replaced:
        if tape.vertex_of(cell) is None:
            cell._vertex = None
    # Each kernel that reads local memory fills it anew, but such a region can run only once.
    for lender in frame.memories if frame.runs_once else ():
        lender.restart()
    if frame.finish is not None:
        frame.finish(frame.deposits)


def _after_writes(array: Node, written: Written, whole: Vertex | None) -> Vertex | None:
    """The vertex of a written array: that of its old value, combined with the region's writes."""
    target, base, change = written.target, written.base, None
    if whole is not None and target in whole.attr.differentiable:
        change = Vertex(Op.RESULT, array, None, [whole], attr=target)
    if base is None and change is None:
        return None
    if target.combines == {ReduceOp.Add}:
        return Vertex(Op.ADD, array, None, [base, change])
    if target.combines != {ReduceOp.Identity}:
        reason = _MIXED.format(" and ".join(sorted(map(repr, target.combines))))
        return Vertex(Mark.REFUSED, array, None, [base, change], attr=reason)
    if base is None:
        return change
    touched = node.cast(written.touched._node, VarType.Bool)
    return Vertex(Op.SELECT, array, None, [None, change, base], [touched])


def write(
    op: Op,
    cell: Variable,
    base: Vertex | None,
    how: Any,
    inputs: Sequence[Vertex | None],
    saved: Sequence[Node | None],
) -> None:
    """Record a write that has just been traced in a region. `base` is the array's former vertex."""
    array, frame, known = cell._node, stack.frames[-1], stack.frames[0].written
    if array.scope is not regions.WRITTEN or not array.dtype.is_float:
        return
    if not (frame.tracks or base or any(inputs) or array in known):
        return
    if array not in known:
        target = Target(array.device, array.dtype, array.width)
        touched = zeros(array, VarType.UInt32, array.width)
        known[array] = Written(target, Handle(base), base, touched)
    written = known[array]
    if cell._vertex is not written.handle:
        frame.replaced.append((cell, cell._vertex))
        cell._vertex = written.handle
    combine = how.combine if op is Op.WRITE else ReduceOp.Add
    written.target.combines.add(combine)
    written.target.is_active |= any(source.active for source in filter(None, inputs))
    if combine is ReduceOp.Identity and written.base is not None:
        *_, index, mask = filter(None, saved)
        one = node.literal(array.device, VarType.UInt32, 1)
        memory.scatter(written.touched, [(one, index)], mask, Access(how.checked))
    if combine is ReduceOp.Identity or any(inputs):
        scope = regions.stack.frames[-1].scope.scope
        frame.effects.append(Vertex(op, array, scope, inputs, saved, Write(how, written.target)))
