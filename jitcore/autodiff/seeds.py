"""The gradients that `set_grad` has given, until a traversal starts from them.

Nothing holds a vertex whose arrays are gone, unless something was computed from it. One with a
seed is then left to the arrays that it was computed from, since only those can ask for the result.
"""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary, finalize

from jitcore.autodiff.tape import Flow, Handle, Vertex, reachable
from jitcore.tracing.node import lock


class _Seed(NamedTuple):
    thread: int
    will: finalize[[Vertex], Handle] | None


_unused: WeakKeyDictionary[Vertex, _Seed] = WeakKeyDictionary()
_inherited: WeakKeyDictionary[Handle, set[Vertex]] = WeakKeyDictionary()


def plant(vertex: Vertex) -> None:
    """Note that this thread has given a vertex a gradient."""
    with lock:
        use([vertex], cleared=False)
        owner, will = vertex.owner(), None
        if owner is not None and any(vertex.inputs):
            will = finalize(owner, _bequeath, vertex)
            will.atexit = False
        _unused[vertex] = _Seed(threading.get_ident(), will)


def _bequeath(vertex: Vertex) -> None:
    if vertex.flow is Flow.SEED:
        for source in reachable(vertex.sources(), Vertex.sources):
            if (heir := source.owner()) is not None:
                _inherited.setdefault(heir, set()).add(vertex)


def use(vertices: Collection[Vertex], cleared: bool) -> None:
    """Let vertices die with their arrays again, once a traversal has started from them."""
    for vertex in vertices if _unused else ():
        if (seed := _unused.pop(vertex, None)) is not None and seed.will is not None:
            seed.will.detach()
    for weak in _inherited.keyrefs() if cleared and _inherited else ():
        if (heir := weak()) is not None:
            _inherited[heir].difference_update(vertices)
            if not _inherited[heir]:
                del _inherited[heir]


def starts(holders: list[Vertex], direction: Flow, given: bool) -> list[Vertex]:
    """Those of the vertices with stored gradients from which a traversal starts.

    They are the seeds of this thread, or else of any. Only if there are none, and the traversal is
    not `given` any either, does it go on from where an earlier one has stopped.
    """
    seeded = [vertex for vertex in holders if vertex.flow is Flow.SEED]
    if not (seeded or given):
        return [vertex for vertex in holders if vertex.flow is direction]
    thread = threading.get_ident()
    own = [v for v in seeded if (seed := _unused.get(v)) is None or seed.thread == thread]
    return own or seeded
