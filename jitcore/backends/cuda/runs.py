"""Combining the writes of neighbouring threads to one element, as when samples add to a pixel.

Atomics on one address take turns, so a warp with long runs of equal indices sums each run first.
"""

from __future__ import annotations

import itertools

from jitcore.backends.cuda import elementwise
from jitcore.backends.cuda.assembly import WARP
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Op

Write = tuple[str, list[str], str]
"""The registers of an index, of the values for the elements from there on, and of a mask."""

_WORTHWHILE = 16  # The writes of a warp that have to fall away.


def merged(context: Context, op: Op, dtype: VarType, write: Write) -> Write:
    """A write with the same effect. Any of a warp's threads may come here together."""
    asm, (index, values, mask) = context.asm, write
    present = asm.make("b32", "activemask.b32")
    key = asm.select(mask, index, MAX_LANES)  # Which is no index.
    repeats = asm.test("eq", key, asm.shuffle("up", key, 1, present), mask)
    votes = asm.make("b32", "vote.sync.ballot.b32", repeats, present)
    followers = asm.u32("and", votes, asm.u32("shl", present, 1))
    values, mask = list(map(asm.copy, values)), asm.copy(mask)
    with asm.only_if(asm.test("ge", asm.make("b32", "popc.b32", followers), _WORTHWHILE)):
        onward = asm.u32("shr", followers, context.seat)
        ends = asm.make("b32", "not.b32", asm.u32("shr", onward, 1))
        rest = asm.make("b32", "clz.b32", asm.make("b32", "brev.b32", ends))  # Of this run.
        for value, level in itertools.product(values, range(WARP.bit_length() - 1)):
            further = asm.shuffle("down", value, 1 << level, present)
            total = elementwise.combine(asm, op, dtype, value, further)
            asm.assign(value, total, when=asm.test("ge", rest, 1 << level))
        asm.assign(mask, asm.test("eq", asm.u32("and", onward, 1), 0, mask))
    return index, values, mask
