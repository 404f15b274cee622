"""Traversals of the tape: which vertices they visit, what they store, and what they clear."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple
from weakref import ref

from jitcore.autodiff import (
    bodies,
    call_rules,
    gradients,
    isolation,
    local_rules,
    primitives,
    region_rules,
    saturation,
    segments,
    tape,
    transposes,
)
from jitcore.autodiff import seeds as given_seeds
from jitcore.autodiff.sweep import CLEARED, Rule, Sweep
from jitcore.autodiff.tape import Flow, Mark, Vertex, reachable
from jitcore.autodiff.terms import Partial, Sum, Term, narrowed, total
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import lock

RULES: dict[Op | Mark, Rule] = {
    **transposes.RULES,
    **local_rules.RULES,
    **saturation.RULES,
    **saturation.SHORTCUTS,
    Op.REGION: region_rules.RULE,
    Op.CALL: call_rules.RULE,
}

_SPENT, _CALL, _CLEARED = Flow.SPENT, Op.CALL, Mark.CLEARED
_inputs_of, _order = operator.attrgetter("inputs"), operator.attrgetter("order")
_CARRIED = (
    "a derivative taken inside a symbolic loop depends on the loop's differentiable state, and "
    "cannot reach the other iterations. Detach that state in the body, or differentiate the result "
    "of the loop"
)
_LOCAL = (
    "a derivative taken inside a symbolic loop or branch cannot pass into local memory from "
    "outside it. Allocate the memory in the body, differentiate the result, or use mode='evaluated'"
)


class Options(NamedTuple):
    """What a traversal clears, and whether it records the computation of the gradients."""

    edges: bool = False
    inputs: bool = True  # The gradients from which it started.
    interior: bool = True  # Those that it passed on.
    create_graph: bool = False


Seeds = Mapping[Vertex, Sequence[Partial]]
Results = dict[Vertex, Term | None]
"""What one traversal has brought to its targets, whatever they held before."""


class Cuts(NamedTuple):
    """The edges that lead from some `sources` to some vertices."""

    vertices: list[Vertex]
    sources: set[Vertex]


def _with_stored(seeds: Seeds, holders: list[Vertex], direction: Flow) -> Seeds:
    """The seeds, and the stored gradients that are to be passed on along with them."""
    if not holders:
        return seeds
    with lock:  # Or a seed that another thread is setting would seem to be nobody's.
        starts = given_seeds.starts(holders, direction, bool(seeds))
        found = {vertex: gradients.stored(vertex) for vertex in starts}
    return {**{v: [Partial(x, sparse=True)] for v, x in found.items() if x is not None}, **seeds}


def cleared_vertex(like: tape.Typed) -> Vertex:
    """What takes the place of cleared inputs. Its attribute lists those that live on."""
    cleared = Vertex(_CLEARED, like, None, attr=[])
    cleared.active, cleared.order = True, -1
    return cleared


def cut_off(sources: Iterable[Vertex], cleared: Vertex) -> None:
    for source in sources:
        cleared.attr.append(ref(source))
        source.feed(cleared)


def clear_edges(cuts: Cuts) -> None:
    """Clear edges, and empty `cuts`. One vertex takes their place, to refuse later traversals."""
    vertices, sources = cuts
    if not vertices:
        return
    cleared = cleared_vertex(vertices[0])
    others = {*filter(None, chain.from_iterable(map(_inputs_of, vertices)))}
    sources &= others
    others = {x for x in others - sources if x.op is not _CLEARED}
    # What goes with a cleared edge takes its other edges along, which must be refused too.
    mixed = vertices if others else ()
    partial = [(ref(v), ref(x)) for v in mixed for x in v.sources() if x in others]
    users, inputs, cut = [*map(ref, vertices)], [*map(ref, sources)], {*map(id, sources)}
    for held in vertices, sources, others:
        held.clear()
    _redirect(_alive(users), cut, cleared)
    inputs += [source for user, source in partial if user() is None]
    cut_off(_alive(inputs), cleared)
    for user in _alive(users):
        cleared.feed(user)


def _alive(vertices: Iterable[ref[Vertex]]) -> Iterator[Vertex]:
    return filter(None, map(operator.call, vertices))


def _redirect(vertices: Iterator[Vertex], cut: set[int], cleared: Vertex) -> None:
    """Replace the inputs whose ids are `cut`. Most vertices die of that before their turn comes."""
    for vertex in vertices:
        if vertex.op is not _CALL:  # That goes with its last result. The others still need it.
            vertex.inputs = [cleared if id(x) in cut else x for x in vertex.inputs]
            if tape.is_spent(vertex):
                vertex.saved, vertex.attr = (), None


def _for_these_lanes(seed: Partial, vertices: list[Vertex]) -> Partial:
    """A seed that counts once in each lane that the surrounding control flow lets take part."""
    if regions.is_symbolic():
        seed = seed.holding(Term._like(primitives.pin(seed.value)))
    is_total = bool(regions.stack.masks) and any(vertex.op is Op.REDUCE for vertex in vertices)
    return masked(seed, is_total)


def masked(part: Partial, is_total: bool = False) -> Partial:
    """A gradient in the lanes of evaluated control flow. At width 1, only a total counts once."""
    if not regions.stack.masks:
        return part
    mask, width = Term._of(regions.stack.masks[-1]), part.value._node.width
    if width == 1 and not is_total:
        return part.holding(part.value.spread(mask._node.width)).where(mask)
    return part.where(mask) if mask._node.width in (1, width) else part


def _guard_loops(vertices: list[Vertex], ends: Iterable[Vertex]) -> None:
    if any(map(gradients.is_foreign, ends)):
        bodies.forbid_carrying(vertices, _CARRIED)


def alert(vertices: list[Vertex]) -> None:
    """Call the `watcher` of each of these vertices: a derivative is about to pass through it."""
    for vertex in vertices:
        if (watcher := vertex.watcher) is not None:
            vertex.watcher = None
            watcher()


def sweep_over(vertices: list[Vertex], options: Options, observed: Iterable[Vertex]) -> Sweep:
    """A sweep in which no shortcut passes by the `observed` vertices."""
    alert(vertices)
    rules = RULES
    if not options.interior or any(vertex.op in saturation.SKIPPED for vertex in observed):
        rules = RULES | {op: transposes.RULES[op] for op in saturation.SHORTCUTS} | saturation.RULES
    return Sweep(rules, options.create_graph, set(vertices))


def backward_from(seeds: Seeds, options: Options) -> None:
    """Add to the gradients of all that the seeded vertices depend on."""
    clear_edges(_reverse(tape.ancestors(seeds), seeds, {}, options))


def backward_to(targets: Sequence[Vertex], options: Options) -> Results:
    """Pass the stored gradients of what depends on the targets back to them, and nowhere else."""
    results: Results = dict.fromkeys(targets)
    clear_edges(_reverse(reachable(targets, Vertex.users), {}, results, options))
    return results


def _reverse(vertices: list[Vertex], seeds: Seeds, results: Results, options: Options) -> Cuts:
    sweep, symbolic = sweep_over(vertices, options, results), regions.is_symbolic()
    if symbolic:
        sweep.tables = expect_deposits(options.create_graph)
        _guard_loops(vertices, vertices)
    inner = [v for v in vertices if not sweep.wanted.isdisjoint(v.inputs)]
    block = None if results or options.create_graph else isolation.current()
    if block := None if block and any(map(bodies.uses_local_memory, inner)) else block:
        inner = [v for v in inner if v.order > block.start]
    holders = [v for v in inner if v.grad or v.flow is not _SPENT]
    if symbolic:  # A lane of a region cannot pull through an outer op that mixes lanes.
        inner = [v for v in inner if v.scope is not None or RULES[v.op].lanewise]
    with sweep.tracking():
        for vertex, parts in _with_stored(seeds, holders, Flow.BACKWARD).items():
            for seed in parts:
                sweep.give(vertex, _for_these_lanes(seed, vertices))
        seeded, kept = set(sweep.sums), set(results)
        if not (options.inputs and options.interior):
            kept |= seeded | {vertex for vertex in inner if vertex.owner() is not None}
        with regions.unmasked():
            passed = segments.reverse(sweep, inner, kept)
            arrivals = {v: passed[v] or Sum() for v in (*holders, *kept) if v in passed}
            if symbolic:
                arrivals = {v: x for v, x in arrivals.items() if not gradients.is_foreign(v)}
                _deposit(sweep)
            if block:
                block.postpone(sweep)
            arrivals |= sweep.sums
            # Nothing is changed before it is certain that no rule refuses.
            with lock:
                for vertex in results:
                    results[vertex] = _result(vertex, arrivals.get(vertex), vertex in seeded)
                for vertex in sorted(arrivals, key=_order, reverse=True):
                    if vertex.owner() is not None or vertex in seeded:
                        is_end = vertex not in passed or vertex in results
                        was_seeded = vertex in passed and vertex in seeded
                        _leave(vertex, arrivals[vertex], is_end, was_seeded, options)
                given_seeds.release(seeded, options.inputs)
    # The next iteration or branch needs the same computations outside it, so they stay.
    clears = options.edges and not symbolic and not regions.stack.masks
    return Cuts([*passed], sweep.wanted) if clears else Cuts([], set())


def _deposit(sweep: Sweep) -> None:
    """Have the regions being traced sum the cotangents that have stopped outside them."""
    if any(vertex.op is Op.SNAPSHOT for vertex in sweep.sums):
        raise RuntimeError(_LOCAL)
    for vertex in [*sweep.sums]:
        if gradients.is_foreign(vertex) or not sweep.wanted.isdisjoint(vertex.inputs):
            gradients.deposit(vertex, sweep.sums.pop(vertex))


def _result(target: Vertex, arrived: Sum | None, is_seeded: bool) -> Term | None:
    """What a traversal has brought to a target. One that was given a gradient is an output too."""
    value = gradients.stored(target) if target.flow is Flow.SEED and not is_seeded else None
    if arrived is None or (part := arrived.settle(target)) is None:
        return value
    return part.dense() if value is None else value + part.dense()


def _leave(vertex: Vertex, arrived: Sum, is_end: bool, was_seeded: bool, options: Options) -> None:
    """Store or clear the gradient of a vertex that a reverse traversal has reached."""
    stops = is_end and any(vertex.inputs) and not (was_seeded or options.create_graph)
    keeps = is_end or not (options.inputs if was_seeded else options.interior)
    flow = vertex.flow if was_seeded else Flow.SPENT
    if was_seeded or not keeps:
        gradients.store(vertex, None)
    if keeps:
        gradients.add(vertex, arrived, Flow.BACKWARD if stops else flow)


def expect_deposits(create_graph: bool = False) -> dict[Vertex, Variable]:
    """The arrays in which a region sums gradients of outer vertices, to pull when it is closed."""
    frame = bodies.stack.frames[0]
    if frame.finish is None or create_graph:
        frame.finish = functools.partial(_pass_on, Options(create_graph=create_graph))
    return frame.deposits


def _pass_on(options: Options, deposits: dict[Vertex, Variable]) -> None:
    with regions.unmasked():
        seeds = {v: [gradients.withdraw(v, Term._like(array))] for v, array in deposits.items()}
        backward_from(seeds, options)


def forward_from(seeds: Seeds, options: Options) -> None:
    """Add to the gradients of all that depends on the seeded vertices."""
    clear_edges(_forward_from(seeds, options))


def _forward_from(seeds: Seeds, options: Options) -> Cuts:
    vertices = reachable(seeds, Vertex.live_users)
    cleared = [user for vertex in vertices for user in vertex.users() if user.op is Mark.CLEARED]
    behind = reachable(cleared, lambda v: (user for user in v.users() if user not in seeds))
    if len(behind) > len(cleared) and len(vertices) == len(seeds):
        raise RuntimeError(CLEARED)
    ends = {vertex for vertex in vertices if not vertex.live_users()}
    cuts = _forward(vertices, seeds, ends, {}, options)
    # Results of the earlier traversal stay as they are. Newer ones would lack a part.
    visited = set(vertices)
    for vertex in behind:
        if vertex in visited or vertex.flow is not Flow.FORWARD:
            gradients.store(vertex, None, Flow.LOST)
    return cuts


def forward_to(targets: Sequence[Vertex], options: Options) -> Results:
    """Pass the stored gradients of what the targets depend on forward to them."""
    results: Results = dict.fromkeys(targets)
    clear_edges(_forward_to(results, options))
    return results


def _forward_to(results: Results, options: Options) -> Cuts:
    vertices = reachable(results, Vertex.sources)
    for cleared in (vertex for vertex in vertices if vertex.op is Mark.CLEARED):
        if any((source := weak()) and source.flow is Flow.SEED for weak in cleared.attr):
            raise RuntimeError(CLEARED)
    return _forward(vertices, {}, set(results), results, options)


def _forward(
    vertices: list[Vertex], seeds: Seeds, ends: set[Vertex], results: Results, options: Options
) -> Cuts:
    seeded = _with_stored(seeds, [v for v in vertices if v.flow is not _SPENT], Flow.FORWARD)
    sweep = sweep_over(vertices, options, seeded)
    with sweep.tracking(), regions.unmasked():
        for vertex, parts in seeded.items():
            sweep.tangents[vertex] = total(part.fitted(vertex) for part in parts)
        segments.forward(sweep, vertices)
        _guard_loops(vertices, seeded)
        with lock:
            for vertex, tangent in sweep.tangents.items():
                if vertex in results:
                    tangent = narrowed(tangent, vertex)
                    results[vertex] = tangent.dense()
                _pass(vertex, tangent, vertex in ends, vertex in seeded, options)
            given_seeds.release(seeded, options.inputs)
    reached = set(sweep.tangents)
    cut = [v for v in vertices if options.edges and not reached.isdisjoint(v.inputs)]
    return Cuts([v for v in cut if not gradients.is_foreign(v)], reached)


def _pass(
    vertex: Vertex, tangent: Partial, is_end: bool, was_seeded: bool, options: Options
) -> None:
    """Store or clear the gradient of a vertex that a forward traversal has reached."""
    keeps = is_end or not (options.inputs if was_seeded else options.interior)
    flow = vertex.flow if was_seeded else _SPENT
    if was_seeded or not keeps:
        gradients.store(vertex, None)
    if keeps and vertex.owner() is not None:
        (arrived := Sum()).add(narrowed(tangent, vertex))
        # The next traversal goes on from an end, unless it is to differentiate this one.
        stops = is_end and not options.create_graph
        gradients.add(vertex, arrived, Flow.FORWARD if stops else flow)
