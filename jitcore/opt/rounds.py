"""Knowing whether the gradients of an optimizer come from a scaled loss.

Each scaled loss that is differentiated starts a *round*, which is a new empty list. An optimizer
remembers the round of its last step. Frozen functions see which objects are the same, and make new
ones in a replay, so this holds across them. Which leaves a scaled loss has reached is known only
where it was traced. That decides nothing, and serves to refuse mistakes.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakSet, ref

from jitcore.autodiff import tape
from jitcore.autodiff.tape import Flow, Mark, Vertex
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.opt.parameter import Parameter
from jitcore.parameters.links import vertices

_LEAF = Mark.LEAF
_scaled: WeakSet[Vertex] = WeakSet()
"""The leaves that a scaled loss has reached."""
_mixed: WeakSet[Vertex] = WeakSet()
"""Those that another loss has reached too."""
_losses: WeakSet[Vertex] = WeakSet()
"""What `scale` has returned."""


@dataclass(eq=False)
class Ledger:
    """The rounds of one scaler. All are equal, as part of the structure of a tree."""

    round: list[None] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ledger)

    def __hash__(self) -> int:
        return 0

    def note(self, scaled: Variable) -> None:
        """Start a round when this array is differentiated, or now if it may be a seed."""
        if (vertex := tape.vertex_of(scaled)) is None or vertex.scope is not None:
            self._start(None)
        else:
            _losses.add(vertex)
            vertex.watcher = functools.partial(self._start, ref(vertex))

    def _start(self, weak: ref[Vertex] | None) -> None:
        self._catch_up()
        self.round = []
        if weak is not None and (loss := weak()) is not None:
            _note_leaves(loss)
            loss.watcher = functools.partial(self._start, weak)  # Its graph may be kept.
            _witnessed.round = self.round

    def _catch_up(self) -> None:
        if self.round is not None and self.round is not _witnessed.round:
            _witnessed.since = tape.now()

    def is_scaled(self, parameters: Mapping[str, Parameter], last: list[None] | None) -> bool:
        """Whether the gradients of an optimizer whose last step was in the round `last` are."""
        if self.round is None or self.round is last:
            refuse_scaled(parameters, "scaler.step: the loss was scaled by another GradScaler")
            return False
        self._catch_up()
        found = [v for each in parameters.values() for v in vertices(each.value) if v and v.grad]
        is_known = all(v.order > _witnessed.since and v.flow is not Flow.SEED for v in found)
        if found and is_known and not any(map(_scaled.__contains__, found)):
            raise RuntimeError(
                "scaler.step: the scaled loss has not reached this optimizer, but one that was not "
                "scaled has. Call backward(scaler.scale(loss)), or use opt.step() for this one"
            )
        if is_known and _mixed and any(map(_mixed.__contains__, found)):
            raise RuntimeError(
                "scaler.step: a gradient is the sum of a scaled loss and of one that was not "
                "scaled. Scale all terms, as in backward(scaler.scale(a + b)), or none"
            )
        return True


def _leaves(vertices: list[Vertex]) -> list[Vertex]:
    return [vertex for vertex in vertices if vertex.op is _LEAF]


def _note_leaves(loss: Vertex) -> None:
    """A traversal is about to pass through a scaled loss. It has alerted the leaves before."""
    sums = tape.reachable([loss], lambda v: (x for x in v.users() if x.op in (Op.ADD, Op.SUB)))
    beside = set(_leaves(tape.reachable(sums, lambda v: () if v in _losses else v.sources())))
    for leaf in _leaves(tape.ancestors([loss])):
        is_added = leaf.grad is not None and leaf.flow is not Flow.SEED and leaf not in _scaled
        (_mixed.add if is_added or leaf in beside else _mixed.discard)(leaf)
        _scaled.add(leaf)
        leaf.watcher = functools.partial(_note_mixed, ref(leaf))


def _note_mixed(weak: ref[Vertex]) -> None:
    _mixed.update(filter(None, [weak()]))


@dataclass
class _Witnessed:
    round: list[None] | None = None  # The latest whose loss was traced.
    since: int = 0  # For the leaves made after this time, `_scaled` is complete.


_witnessed = _Witnessed()


def refuse_scaled(parameters: Mapping[str, Parameter], fault: str = "") -> None:
    """Raise if a gradient is still as a scaled loss has left it."""
    for key, parameter in parameters.items() if _scaled else ():
        for vertex in filter(None, vertices(parameter.value)):
            if vertex.grad is not None and vertex in _scaled and vertex.flow is not Flow.SEED:
                raise RuntimeError(
                    fault
                    or f"step: the gradient of {key!r} comes from a scaled loss. Call "
                    "scaler.step(opt), or backward(loss) without scaler.scale"
                )
