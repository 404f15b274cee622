"""A traversal in separate steps: `set_grad`, then `enqueue`, then `traverse`."""

from __future__ import annotations

import threading

from jitcore.array.derivatives import ADFlag, backward_from, forward_from
from jitcore.autodiff import gradients, tape
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import Symbol
from jitcore.trees import variables


class ADMode(Symbol):
    """The direction of a traversal."""

    Primal = 0
    Forward = 1
    Backward = 2


_TRAVERSALS = {ADMode.Forward: forward_from, ADMode.Backward: backward_from}
_thread = threading.local()


def _queue(mode: ADMode) -> list[Variable]:
    if mode not in _TRAVERSALS:
        raise ValueError(f"expected ADMode.Forward or ADMode.Backward, got {mode!r}")
    queue: list[Variable] = vars(_thread).setdefault(mode.name, [])
    return queue


def enqueue(mode: ADMode, *args: object) -> None:
    """Have this thread's next `traverse` in that direction start from the arrays in these trees."""
    _queue(mode).extend(x._like(x) for x in variables(args))


def traverse(mode: ADMode, flags: int = ADFlag.Default) -> None:
    """Pass on the gradients of the arrays that were enqueued. One without any passes on nothing."""
    queued = {tape.vertex_of(x): x for x in _queue(mode)}
    _queue(mode).clear()
    if given := [
        x for vertex, x in queued.items() if vertex and gradients.stored(vertex) is not None
    ]:
        _TRAVERSALS[mode](given, flags)
