"""Seeds: the gradients that `set_grad` has given, until a traversal starts from them.

A seed must still count if its array is dropped before `backward_to`. So the arrays that it was
computed from, which alone can ask for the result, keep its vertex alive from then on.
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
    finalizer: finalize[[Vertex], Handle] | None


_unused: WeakKeyDictionary[Vertex, _Seed] = WeakKeyDictionary()
_kept_by: WeakKeyDictionary[Handle, set[Vertex]] = WeakKeyDictionary()


def note(vertex: Vertex) -> None:
    """Note that this thread has given a vertex a gradient."""
    with lock:
        release([vertex], cleared=False)
        owner, finalizer = vertex.owner(), None
        if owner is not None and any(vertex.inputs):
            finalizer = finalize(owner, _keep_alive, vertex)
            finalizer.atexit = False
        _unused[vertex] = _Seed(threading.get_ident(), finalizer)


def _keep_alive(vertex: Vertex) -> None:
    if vertex.flow is Flow.SEED:
        for source in reachable(vertex.sources(), Vertex.sources):
            if (handle := source.owner()) is not None:
                _kept_by.setdefault(handle, set()).add(vertex)


def release(vertices: Collection[Vertex], cleared: bool) -> None:
    """Let vertices die with their arrays again, once a traversal has started from them."""
    for vertex in vertices if _unused else ():
        if (seed := _unused.pop(vertex, None)) is not None and seed.finalizer is not None:
            seed.finalizer.detach()
    for weak in _kept_by.keyrefs() if cleared and _kept_by else ():
        if (handle := weak()) is not None:
            _kept_by[handle].difference_update(vertices)
            if not _kept_by[handle]:
                del _kept_by[handle]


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
