"""The blocks of `isolate_grad`, at whose start a reverse traversal stops for the time being."""

from __future__ import annotations

import threading

from jitcore.autodiff import tape
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Vertex
from jitcore.autodiff.terms import Partial
from jitcore.runtime import commands
from jitcore.tracing import regions


class Isolation:
    """The time at which a block began, and the cotangents that wait at the vertices before it."""

    def __init__(self) -> None:
        self.start, self.listener = tape.now(), commands.current.listener
        self.waiting: dict[Vertex, list[Partial]] = {}

    def postpone(self, sweep: Sweep) -> None:
        for vertex in [vertex for vertex in sweep.sums if vertex.order < self.start]:
            if (part := sweep.sums.pop(vertex).settle(vertex)) is not None:
                self.waiting.setdefault(vertex, []).append(part)


class _State(threading.local):
    innermost: Isolation | None = None


state = _State()


def current() -> Isolation | None:
    """The block that stops a traversal. Loops, branches and frozen functions keep their own."""
    block = state.innermost
    if block is None or regions.is_symbolic() or regions.stack.masks:
        return None
    return block if block.listener is commands.current.listener else None
