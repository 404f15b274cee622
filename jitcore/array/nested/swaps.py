"""Assignments to several components at once, as in `p.x, p.y = p.y, p.x`.

`p.x` is the component itself, so the first assignment changes what the second is about to read.
Its old value is set aside for the rest of the statement.
"""

from __future__ import annotations

import copy
import dis
import functools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple
from weakref import ref

from jitcore.array.base import ArrayBase

_ARRAY_CODE = "jitcore.array.", "jitcore.algebra."


class _Displaced(NamedTuple):
    part: ref[ArrayBase]
    value: ArrayBase
    frame: int
    stores: range  # The offsets of the statement's later instructions.


_displaced: dict[int, _Displaced] = {}


@functools.lru_cache(1024)
def _later_stores(code: CodeType, offset: int) -> range:
    """The offsets of the instructions that finish the tuple assignment that stores at `offset`."""
    depth, end = 0, offset
    for step in dis.get_instructions(code):
        if step.offset <= offset:
            continue
        if step.opcode in dis.hasjrel or step.opname.startswith(("RETURN", "RAISE", "POP")):
            break
        reloads = step.opname == "STORE_FAST_LOAD_FAST"
        depth += dis.stack_effect(step.opcode, step.arg) - reloads
        if step.opname.startswith("STORE"):
            if depth >= 0:
                break
            depth, end = int(reloads), step.offset
    return range(offset + 1, end + 1)


def _statement() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_ARRAY_CODE):
        frame = frame.f_back
    return frame


def assign(parts: Sequence[ArrayBase], position: int, value: object) -> None:
    """Give a component the value that `value` had when the statement computed it."""
    if known := _displaced.pop(id(value), None):
        frame = _statement()
        if known.frame == id(frame) and frame.f_lasti in known.stores:
            if frame.f_lasti != known.stores[-1]:
                _displaced[id(value)] = known
            value = known.value
    if sys.getrefcount(parts[position]) > 2:  # More than the list and this call.
        frame, key = _statement(), id(parts[position])
        if stores := _later_stores(frame.f_code, frame.f_lasti):
            weak = ref(parts[position], functools.partial(_displaced.pop, key))
            _displaced[key] = _Displaced(weak, copy.copy(parts[position]), id(frame), stores)
    part = parts[position]
    part._assign(type(part)(value))
