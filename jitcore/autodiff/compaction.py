"""Compacting the tape of a time loop: once a step is evaluated, it is outlined and becomes calls.

Otherwise each step would leave thousands of vertices and nodes, which take memory, and which
Python's cycle collector visits again and again.
"""

from __future__ import annotations

import contextlib
import sys
from itertools import chain

from jitcore.autodiff import tape
from jitcore.autodiff.calls import Call, Untraceable
from jitcore.autodiff.outlining import PURE, Segment
from jitcore.autodiff.tape import Flow, Vertex
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.node import lock

MIN_VERTICES = 64
"""A step with fewer is left as it is."""

_SUITABLE, _SPENT = PURE - {Op.REGION}, Flow.SPENT


def compact() -> None:
    """Replace the vertices of the evaluation that has just run, if they continue earlier ones."""
    vertices = tape.latest(MIN_VERTICES)
    if vertices and not (regions.stack.frames or regions.stack.masks) and _are_private(vertices):
        with lock, contextlib.suppress(Untraceable):
            _replace(Segment(vertices))


def _are_private(vertices: list[Vertex]) -> bool:
    """Whether nothing holds these vertices but each other and their arrays, or waits for them."""
    # Apart from those, the list holds each, and so does the call that counts.
    others = sum(map(sys.getrefcount, vertices)) - 2 * len(vertices)
    others -= sum(map(set(vertices).__contains__, chain(*[vertex.inputs for vertex in vertices])))
    for vertex in vertices:
        if vertex.op not in _SUITABLE or vertex.scope:
            return False
        if vertex.flow is not _SPENT or vertex.grad or vertex.watcher:
            return False
        if vertex.handle and vertex.handle():
            others -= 1
    return not others


def _replace(segment: Segment) -> None:
    if not any(source.inputs for source in segment.inputs):
        return
    owners = {v: owner for v in segment.vertices if v.handle and (owner := v.handle()) is not None}
    segment.absorb()
    whole = segment.outlined([*owners])
    made = dict(zip(whole.inputs, segment.inputs))
    for group in whole.layers:
        inputs = [made[end] for end in group.inputs]
        call = Vertex(Op.CALL, group.results[0], None, inputs, segment.operands, Call(group))
        for slot, result in enumerate(group.results):
            made[result] = Vertex(Op.RESULT, result, None, (call,), (), slot)
    for owner, result in zip(owners.values(), whole.results):
        owner.adopt(made[result])
    tape.now()  # The next step begins here.
