"""The derivatives of local memory, which a sweep keeps in a shadow: other memory of its size.

Forward mode repeats each access on the shadow. Reverse mode, last access first, adds to an element
for a read, and takes it out for a write. So a shadow changes in place, in the order of the tape.
What passes from one version to the next is a zero, which only says that the sweep has come by.
"""

from __future__ import annotations

from jitcore.autodiff.local import Local, no_reads
from jitcore.autodiff.sweep import Rule, Sweep
from jitcore.autodiff.tape import Mark, Vertex
from jitcore.autodiff.terms import Partial, Term, constant, everywhere
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import Node


def shadow(sweep: Sweep, origin: Node, lanes: int = 0) -> Local:
    """The derivative of some memory. For a cotangent, `lanes` is the width of the access."""
    if origin not in sweep.shadows:
        sweep.shadows[origin] = _filled(sweep, origin, constant(origin, origin.dtype.wide, 0))
    found: Local = sweep.shadows[origin]
    # Until its first wide access, the memory was the same in all lanes.
    if lanes == 1 and found.memory.chain.token.width != 1 and not regions.is_symbolic():
        found.restart(summed=True)
    return found


def _filled(sweep: Sweep, origin: Node, value: Term) -> Local:
    return Local.filled(origin.attr, value.cast(origin.dtype.wide), tracks=sweep.create_graph)


def _saved(vertex: Vertex) -> list[Node]:
    return [node for node in vertex.saved if node]


def _access(sweep: Sweep, vertex: Vertex, lanes: int = 0) -> tuple[Local, Term, Term]:
    origin, index, mask = _saved(vertex)
    return shadow(sweep, origin, lanes), Term._of(index), Term._of(mask)


def _passed(vertex: Vertex) -> Partial:
    return Partial(Term._of(no_reads(vertex)))


def _pull_read(sweep: Sweep, vertex: Vertex, g: Partial) -> None:
    if sweep.wants(vertex.inputs[0]):
        memory, index, mask = _access(sweep, vertex, vertex.width)
        mask &= g.mask()
        memory.write(memory.read(index, mask) + g.by_lane(), index, mask)
        sweep.give(vertex.inputs[0], _passed(vertex))


def _push_read(sweep: Sweep, vertex: Vertex, _: object) -> Partial:
    memory, index, mask = _access(sweep, vertex)
    return Partial(memory.read(index, mask), sparse=True)


def _pull_store(sweep: Sweep, vertex: Vertex, _: Partial) -> None:
    (memory, index, mask), (version, value) = _access(sweep, vertex), vertex.inputs
    if sweep.wants(value):
        sweep.give(value, Partial(memory.read(index, mask), sparse=True))
    memory.write(constant(vertex, memory.origin.dtype, 0), index, mask)
    sweep.give(version, _passed(vertex))


def _push_store(sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]) -> Partial:
    memory, index, mask = _access(sweep, vertex)
    dtype, given = memory.origin.dtype, tangents[1]
    memory.write(constant(vertex, dtype, 0) if given is None else given.dense(), index, mask)
    return _passed(vertex)


def _pull_filling(sweep: Sweep, vertex: Vertex, _: Partial) -> None:
    if not sweep.wants(vertex.inputs[1]):
        return
    origin, always = _saved(vertex)[0], everywhere(vertex)
    memory = shadow(sweep, origin)
    total = Local.filled(1, constant(vertex, origin.dtype.wide, 0), memory.tracks)
    first = constant(vertex, VarType.UInt32, 0)
    memory.for_each(
        lambda i: total.write(total.read(first, always) + memory.read(i, always), first, always)
    )
    sweep.give(vertex.inputs[1], Partial(total.read(first, always), sparse=True))


def _push_filling(sweep: Sweep, vertex: Vertex, tangents: list[Partial]) -> Partial:
    origin = _saved(vertex)[0]
    sweep.shadows[origin] = _filled(sweep, origin, tangents[1].dense())
    return _passed(vertex)


def _pull_snapshot(sweep: Sweep, vertex: Vertex, _: Partial) -> None:
    (origin, copy), always = _saved(vertex), everywhere(vertex)
    if copy is not origin and copy in sweep.shadows:
        chains = [shadow(sweep, each).memory.chain for each in (origin, copy)]
        widths = {chain.token.width for chain in chains if chain.token is not chain.origin}
        lanes = copy.width if len(widths) > 1 else 0
        memory, added = (shadow(sweep, each, lanes) for each in (origin, copy))
        memory.for_each(
            lambda i: memory.write(memory.read(i, always) + added.read(i, always), i, always)
        )
    sweep.give(vertex.inputs[0], _passed(vertex))


def _push_snapshot(sweep: Sweep, vertex: Vertex, _: object) -> Partial:
    origin, copy = _saved(vertex)
    if copy is not origin:
        memory = shadow(sweep, origin)
        sweep.shadows[copy] = memory.copy(memory.origin.attr)
    return _passed(vertex)


RULES: dict[Op | Mark, Rule] = {
    Op.READ: Rule(_pull_read, _push_read, lanewise=False),
    Mark.STORE: Rule(_pull_store, _push_store, lanewise=False),
    Op.LOCAL: Rule(_pull_filling, _push_filling, lanewise=False),
    Op.SNAPSHOT: Rule(_pull_snapshot, _push_snapshot, lanewise=False),
}
