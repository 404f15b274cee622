"""Local memory, with its part of the tape.

Its contents have a `version`, which is a variable like any other. Each write makes a vertex for the
next version, and a region carries the version of the memory around it as state. So the tape knows
what depends on what, while the derivatives themselves lie in further memory (`local_rules.py`).

The value of a version counts the reads in regions. A derivative that needs the values read again
logs them at these positions (`replay.py`).
"""

from __future__ import annotations

from collections.abc import Callable

from jitcore.autodiff import bodies, primitives, region_tracing, tape
from jitcore.autodiff.bodies import Loan
from jitcore.autodiff.tape import Mark
from jitcore.autodiff.terms import Term, constant, everywhere, lane
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Access, Op, ReduceOp
from jitcore.tracing import node, regions
from jitcore.tracing.flags import Setting
from jitcore.tracing.memory import LocalMemory, is_off
from jitcore.tracing.node import Node

_ADDING = Access(combine=ReduceOp.Add)


def no_reads(like: tape.Typed) -> Node:
    """The value of a version where the count starts."""
    return node.literal(like.device, VarType.Float32, 0)


class Local:
    """Elements that each lane has to itself. Unless it `tracks`, it leaves nothing on the tape."""

    def __init__(self, memory: LocalMemory, vertex: tape.Vertex | None, tracks: bool) -> None:
        self.memory, self.tracks = memory, tracks
        self._depth = memory.origin.scope.depth if memory.origin.scope else 0
        self.version = Variable._of(no_reads(memory.origin), vertex and tape.Handle(vertex))

    @classmethod
    def filled(cls, size: int, value: Variable, tracks: bool = True) -> Local:
        local = cls(LocalMemory(size, value._node), None, tracks)
        local._advance(Op.LOCAL, tape.tracked(value))
        return local

    @property
    def origin(self) -> Node:
        """The node that names this memory."""
        return self.memory.origin

    def _advance(self, op: Op | Mark, value: tape.Vertex | None, *saved: Node) -> None:
        # Even with tracking suspended, a write must hide the derivative of what it replaces.
        inputs = tape.vertex_of(self.version), value
        self.version = tape.record(op, self.version._node, inputs, (self.origin, *saved))

    def _snapshot(self, size: int) -> LocalMemory:
        copy = self.memory.snapshot(size)
        self._advance(Op.SNAPSHOT, None, copy.origin)
        return copy

    def lend(self) -> None:
        """Make the version part of the state of all regions that have opened since the memory."""
        node.innermost_scope((self.origin,))
        traced = regions.stack.frames
        if traced and not self._depth:
            bodies.stack.frames[0].memories[self] = None
        for depth in range(self._depth, len(traced) if self.tracks else 0):
            frame = bodies.stack.frames[depth]
            if self not in frame.loans:
                with Setting(regions.stack, "frames", traced[:depth]):
                    snapshot = self._snapshot(self.origin.attr).origin
                before, source = self.version, tape.vertex_of(self.version)
                param = regions.parameter(traced[depth].scope, before._node)
                tracks = self.origin.dtype.is_float and (frame.tracks or source is not None)
                self.version = region_tracing.parameter(param, source, tracks)
                loan = Loan(self.origin, snapshot, self.memory.chain.token)
                frame.loans[self] = loan, before, self.version

    def take_back(self, version: Variable) -> None:
        """Go on from the version that a region has left."""
        is_home = len(regions.stack.frames) == self._depth
        self.version = Variable._of(no_reads(self.origin), version._vertex) if is_home else version

    def read(self, index: Variable, mask: Variable) -> Term:
        if is_off(active := regions.restrict(mask._node, index._node)):
            return Term._of(self.memory.read(index._node, mask._node))
        self.lend()
        version = self.version
        if self.tracks and len(regions.stack.frames) > self._depth:
            self.memory.note(version._node)
            count = node.with_number(Op.ADD, version._node, 1, reflected=False)
            self.version = Variable._of(count, version._vertex)
        value = self.memory.read(index._node, mask._node)
        saved = self.origin, index._node, active
        return tape.record(Op.READ, value, [tape.tracked(version)], saved, cls=Term)

    def write(self, value: Variable, index: Variable, mask: Variable) -> None:
        self.lend()
        self.memory.write(value._node, index._node, mask._node)
        self._advance(Mark.STORE, tape.tracked(value), index._node, regions.restrict(mask._node))

    def copy(self, size: int) -> Local:
        """New memory of at least this one's size, for a derivative's own use."""
        self.lend()
        for frame in bodies.stack.frames:
            frame.copies = True
        return Local(self._snapshot(size), tape.vertex_of(self.version), self.tracks)

    def for_each(self, action: Callable[[Term], None]) -> None:
        """Trace a loop over all positions, in all lanes. No turn may depend on the order."""

        def body(params: list[Variable]) -> tuple[list[Term], Term]:
            action(index := Term._like(params[0]))
            return [index + 1], index + 1 < self.origin.attr

        with regions.unmasked():
            start = constant(self.origin, VarType.UInt32, 0)
            region_tracing.region(everywhere(self.origin), [start], body, bodies.ANY_ORDER)

    def restart(self, summed: bool = False) -> None:
        """Put the contents into an array and start again from there, forgetting all accesses.

        With `summed`, each element becomes its sum over the lanes.
        """
        origin, always = self.origin, everywhere(self.origin)
        lanes = 1 if summed else self.memory.chain.token.width
        # Unlike overwriting, adding has derivatives of every order. It leaves -0.0 as it is.
        adds = summed or tape.vertex_of(self.version) is not None
        zero = constant(origin, origin.dtype, -0.0 if adds else 0)
        array = Term._like(zero.spread(node.checked_width(lanes * origin.attr)))
        restarted = Local.filled(origin.attr, zero, self.tracks)

        def save(index: Term) -> None:
            entry = self.read(index, always), index * lanes + lane(origin, lanes)
            primitives.scatter(array, [entry], always, _ADDING if adds else Access())

        def load(index: Term) -> None:
            element = array.gather(index * lanes + lane(origin, lanes), always, checked=True)
            restarted.write(element, index, always)

        with tape.seeing(tape.EVERYTHING):
            self.for_each(save)
            self.for_each(load)
        self.memory, self.version = restarted.memory, restarted.version
