"""Sweeps over a long tape, in steps and segments.

A tape that was recorded over many evaluations, such as that of a time loop, has a step for each,
and its derivatives are evaluated in between. That makes the derivative of every step the same few
kernels. In reverse mode, each segment of a step is outlined, so one seen before applies no rule.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Container, Iterable, Iterator
from itertools import chain, groupby, zip_longest

from jitcore.autodiff import call_rules, states
from jitcore.autodiff.calls import Call, Untraceable
from jitcore.autodiff.outlining import PURE, Segment
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Vertex
from jitcore.autodiff.terms import Partial, Sum, Term, add_all, buffer
from jitcore.ir.ops import Op
from jitcore.runtime import scheduler
from jitcore.tracing import regions
from jitcore.tracing.flags import flags
from jitcore.tracing.node import Node, literal_bits

MIN_STEP = 24
"""The fewest vertices between two evaluations of derivatives."""

MIN_SEGMENT = 12
"""With fewer vertices, and no loop or branch among them, the rules are quicker than a key."""

_REGION, _RESULT, _REDUCE, _CALL = Op.REGION, Op.RESULT, Op.REDUCE, Op.CALL
_PLAIN = PURE - {_RESULT}
_op, _epoch = operator.attrgetter("op"), operator.attrgetter("epoch")


def _pull(sweep: Sweep, vertices: list[Vertex]) -> list[Vertex]:
    """Pass on the cotangents of a segment. Returns the vertices that had one."""
    sums = sweep.sums
    starts = [*filter(sums.__contains__, vertices)]
    if not {_REGION, _CALL}.isdisjoint(map(_op, starts)):
        raise Untraceable
    if not (given := [(v, part) for v in starts for part in sums[v].collect(v)]):
        return []
    segment = Segment(vertices)
    attr = Call(segment.outlined([vertex for vertex, _ in given]))
    call = Vertex(_CALL, starts[0], None, segment.inputs, segment.operands, attr)
    positions = call_rules.pull(sweep, call, {i: part for i, (_, part) in enumerate(given)})
    for vertex in starts:
        del sums[vertex]
    reached = [*map(vertices.__getitem__, positions)]
    for vertex in reached:
        # A loss that somebody still holds is free in the gradient's kernel.
        if vertex.op is _REDUCE and (value := vertex.attr[2]()) is not None:
            scheduler.schedule(value)
        elif vertex.op is _REGION and states.is_split(vertex):
            vertex.attr.schedule_results()
    return reached


def _nodes(parts: Iterable[Partial]) -> list[Node]:
    """Those that can be stored."""
    terms = [term for part in parts for term in part if isinstance(term, Term)]
    return [term._node for term in terms if not term._node.length]


def _sources(step: list[Vertex]) -> Iterator[Vertex]:
    return filter(None, chain.from_iterable([vertex.inputs for vertex in step]))


def _onto_zeros(part: Partial) -> Partial:
    node = part.value._node
    zeros = scheduler.opaque(literal_bits(node.device, node.dtype.wide, 0, node.width))
    return Partial(Term._of(zeros)).plus(part)


def _evaluate(
    sweep: Sweep, step: list[Vertex], following: list[Vertex], begun: set[Vertex]
) -> None:
    """Store the cotangents that a step has passed on, so that the next one starts from memory.

    The sum for a parameter of many steps begins with zeros, or its first step would have a kernel
    of its own.
    """
    nodes, reached = [], dict.fromkeys(filter(sweep.sums.__contains__, _sources(step)))
    new = reached.keys() - begun - {*following}
    parameters = new and new.intersection(_sources(following))
    begun |= new
    for vertex in reached:
        if vertex.length or (arrived := sweep.sums[vertex]).slots:
            continue
        if vertex in parameters:
            arrived.parts = {width: _onto_zeros(part) for width, part in arrived.parts.items()}
        if arrived.addends or not sweep.create_graph:  # A zero with a derivative is no mask.
            arrived.parts = {width: part.flattened() for width, part in arrived.parts.items()}
        if arrived.addends:
            known = arrived.parts.pop(vertex.width, None)
            target = buffer(vertex) if known is None else Term._like(known.value)
            del known  # Or the writes would go to a copy.
            add_all(target, arrived.addends)
            arrived.parts[vertex.width], arrived.addends = Partial(target, sparse=True), []
        nodes += _nodes(arrived.parts.values())
    scheduler.evaluate(nodes)


def _is_long(step: list[Vertex]) -> bool:
    inside = [len(v.attr.group.vertices) for v in step[:MIN_STEP] if v.op is _CALL]
    return len(step) + sum(inside) >= MIN_STEP


def _steps(vertices: list[Vertex]) -> list[list[Vertex]]:
    """The vertices, last to first, split where the program has evaluated something."""
    steps: list[list[Vertex]] = [[]]
    for _, alike in groupby(reversed(vertices), _epoch):
        if _is_long(steps[-1]) and steps[-1][-1].op is not _RESULT:
            steps.append([])
        steps[-1] += alike
    return steps if len(steps) > 2 else [vertices[::-1]]


def _is_pure(vertex: Vertex) -> bool:
    """A result is as pure as what it is a result of."""
    return vertex.op is _RESULT and next(vertex.sources()).op in PURE


def _runs(step: list[Vertex], kept: Container[Vertex]) -> Iterator[tuple[list[Vertex], bool]]:
    """The parts of a step, each first to last, and whether it is worth outlining."""
    odd = [i for i, v in enumerate(step) if v in kept or not (v.op in _PLAIN or _is_pure(v))]
    for start, stop in zip([-1, *odd], [*odd, len(step)]):
        run = step[start + 1 : stop][::-1]
        yield run, len(run) >= MIN_SEGMENT or _REGION in map(_op, run)
        yield step[stop : stop + 1], False


def reverse(
    sweep: Sweep, vertices: list[Vertex], kept: Container[Vertex] = ()
) -> dict[Vertex, Sum | None]:
    """Pull through some vertices. Returns those that had a cotangent, with it if `kept`."""
    passed: dict[Vertex, Sum | None] = {}
    is_symbolic = regions.is_symbolic()
    may_outline = not (is_symbolic or sweep.create_graph or flags.debug)
    steps, begun = [vertices[::-1]] if is_symbolic else _steps(vertices), set[Vertex]()
    for step, following in zip_longest(steps, steps[1:]):
        for run, is_large in _runs(step, kept):
            if is_large and may_outline:
                with contextlib.suppress(Untraceable):
                    passed |= dict.fromkeys(_pull(sweep, run))
                    continue
            for vertex, arrived in sweep.arrivals(run):
                if any(map(sweep.wants, vertex.inputs)):  # This refuses a cleared one.
                    sweep.pull(vertex, arrived)
                passed[vertex] = arrived if vertex in kept else None
        if following:
            _evaluate(sweep, step, following, begun)
    return passed


def forward(sweep: Sweep, vertices: list[Vertex]) -> None:
    """Push through some vertices. The tangents that leave a step are evaluated."""
    steps = [vertices[::-1]] if regions.is_symbolic() else _steps(vertices)
    leaving: set[Vertex] = set()
    for step in steps[:-1]:
        leaving |= {source for vertex in step for source in vertex.sources()} - {*step}
    for step in reversed(steps):
        sweep.forward(reversed(step))
        tangents = sweep.tangents_of(filter(leaving.__contains__, step))
        if nodes := _nodes(part for part in tangents if isinstance(part, Partial)):
            scheduler.evaluate(nodes)
