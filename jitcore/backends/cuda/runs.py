"""Combining the writes of neighbouring threads to one element, as when samples add to a pixel.

Atomics on one address take turns, so a warp with long runs of equal indices sums each run first.
"""

from __future__ import annotations

import itertools

from jitcore.backends.cuda import elementwise
from jitcore.backends.cuda.assembly import WARP, Assembly
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Op

Write = tuple[str, list[str], str]
"""The registers of an index, of the values for the elements from there on, and of a mask."""

_WORTHWHILE = 16  # The writes of a warp that have to fall away.


def _followers(asm: Assembly, present: str, write: Write) -> str:
    """A bit for each thread that writes where the one before it does."""
    index, _, mask = write
    key = asm.select(mask, index, MAX_LANES)  # Which is no index.
    repeats = asm.test("eq", key, asm.shuffle("up", key, 1, present), mask)
    votes = asm.make("b32", "vote.sync.ballot.b32", repeats, present)
    return asm.u32("and", votes, asm.u32("shl", present, 1))


def merged(asm: Assembly, op: Op, dtype: VarType, *writes: Write) -> list[Write]:
    """Writes with the same effect. The first decides whether their runs are worth looking for.

    Any of a warp's threads may come here together.
    """
    present = asm.make("b32", "activemask.b32")
    first = _followers(asm, present, writes[0])
    results = [
        (index, list(map(asm.copy, values)), asm.copy(mask)) for index, values, mask in writes
    ]
    with asm.only_if(asm.test("ge", asm.make("b32", "popc.b32", first), _WORTHWHILE)):
        for position, (_, values, mask) in enumerate(results):
            followers = _followers(asm, present, writes[position]) if position else first
            onward = asm.u32("shr", followers, asm.copy("%laneid", "b32"))
            ends = asm.make("b32", "not.b32", asm.u32("shr", onward, 1))
            rest = asm.make("b32", "clz.b32", asm.make("b32", "brev.b32", ends))  # Of this run.
            for value, level in itertools.product(values, range(WARP.bit_length() - 1)):
                further = asm.shuffle("down", value, 1 << level, present)
                total = elementwise.combine(asm, op, dtype, value, further)
                asm.assign(value, total, when=asm.test("ge", rest, 1 << level))
            asm.assign(mask, asm.test("eq", asm.u32("and", onward, 1), 0, mask))
    return results
