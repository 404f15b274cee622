"""A traversal in separate steps: `set_grad`, then `enqueue`, then `traverse`."""

from __future__ import annotations

import threading

from jitcore.array.derivatives import ADFlag, backward_from, backward_to, forward_from, forward_to
from jitcore.autodiff import gradients, tape
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import Symbol
from jitcore.trees import variables


class ADMode(Symbol):
    """The direction of a traversal."""

    Primal = 0
    Forward = 1
    Backward = 2


_TRAVERSALS = {
    ADMode.Forward: (ADMode.Backward, forward_from, forward_to),
    ADMode.Backward: (ADMode.Forward, backward_from, backward_to),
}
_thread = threading.local()


def _queue(mode: ADMode) -> list[Variable]:
    if mode not in _TRAVERSALS:
        raise ValueError(f"expected ADMode.Forward or ADMode.Backward, got {mode!r}")
    queue: list[Variable] = vars(_thread).setdefault(mode.name, [])
    return queue


def enqueue(mode: ADMode, *args: object) -> None:
    """Have this thread's next `traverse` take all that lies in a direction from these arrays.

    A traversal in the same direction starts at them, and one in the other direction ends there.
    """
    _queue(mode).extend(x._like(x) for x in variables(args))


def _taken(mode: ADMode) -> dict[tape.Vertex, Variable]:
    queued = {vertex: x for x in _queue(mode) if (vertex := tape.vertex_of(x))}
    _queue(mode).clear()
    return queued


def traverse(mode: ADMode, flags: int = ADFlag.Default) -> None:
    """Pass on the gradients within what was enqueued. An array without any passes on nothing."""
    starts, (opposite, pass_from, pass_to) = _taken(mode), _TRAVERSALS[mode]
    ends = _taken(opposite)
    if given := [x for vertex, x in starts.items() if gradients.stored(vertex) is not None]:
        pass_from(given, flags)
    if ends:
        pass_to([*ends.values()], flags=flags | ADFlag.AllowNoGrad)
