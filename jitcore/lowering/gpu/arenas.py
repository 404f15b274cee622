"""Where the operands of outer products lie in shared memory, and for how long.

Each warp has an *arena*. Its start serves changes of layout, and the rest holds operands.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import Placement
from jitcore.lowering.gpu.lifetimes import Lifetimes
from jitcore.lowering.gpu.panels import blocks_in
from jitcore.lowering.gpu.target import WARP

BLOCK = WARP * TILE
"""The elements in one block of the vectors of a warp."""
SCRATCH_BYTES = 2 * BLOCK

ALIASES = {Op.PARAM, Op.PIN, Op.VECTOR}
"""Vectors that cannot be moved out of where they are."""


class Stay(Enum):
    """How long operands lie in the arena. The longer, the fewer registers they need."""

    ALWAYS = auto()  # From their definition on.
    ONWARD = auto()  # From their first outer product on.
    BRIEFLY = auto()  # For each outer product anew.


class Arena(NamedTuple):
    nbytes: int
    places: dict[tuple[int, int], int]  # The offsets, by OUTER and the operand's position.
    stored_at: dict[int, int]  # The offsets of vectors that go there as they are defined.
    staying: set[int]  # The vectors that are still there after an outer product.
    # The first OUTER and operand to use each place, and whether that is in `stored_at`.
    arrivals: dict[tuple[int, int], bool]


NO_ARENA = Arena(0, {}, {}, set(), {})


def fill(kernel: Kernel, placement: Placement, lives: Lifetimes, stay: Stay, span: int) -> Arena:
    """The OUTERs of one scope share an operand's place if they mask it alike.

    One that is long, or has more than `span` blocks, passes through a slice at a time.
    """
    instrs, scopes, times = kernel.instrs, placement.scopes, lives.times
    keys: dict[tuple[int, int], tuple[int, ...]] = {}
    spans: dict[tuple[int, ...], list[float]] = {}
    homes: dict[int, tuple[int, ...]] = {}
    arrivals: dict[tuple[int, int], bool] = {}
    staying: set[int] = set()
    key: tuple[int, ...]
    uses = [(g, x, side) for g in lives.groups.values() for x in g for side in (1, 0)]
    for group, outer, side in uses:
        vector, mask = instrs[outer].args[2 + side], instrs[outer].args[-1]
        stays = stay is not Stay.BRIEFLY and instrs[vector].length <= min(
            TILE * span, lives.longest
        )
        own = outer if side else group[0], side, 0
        key = keys[outer, side] = (vector, mask, scopes[outer]) if stays else (vector, *own)
        if key not in spans:
            is_own = stays and scopes[vector] == scopes[outer] and instrs[vector].op not in ALIASES
            settles = stay is Stay.ALWAYS and is_own and homes.setdefault(vector, key) == key
            arrivals[outer, side] = settles
            spans[key] = [
                times[vector] + 0.5 if settles else times[group[0]]
            ] * 2  # Once it is made.
        # Unless the mask spoils some of its lanes, a vector is read from there to the last.
        is_whole = stays and instrs[mask].op is Op.ACTIVE
        spans[key][1] = max(lives.ends[vector] if is_whole else 0, times[group[-1]])
        staying |= {vector} if stays else set()
    taken: list[tuple[int, int, float]] = []
    offsets, nbytes = {}, SCRATCH_BYTES
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        taken, (_, dtype, length, *_) = [each for each in taken if each[2] >= start], instrs[key[0]]
        size, offset = min(blocks_in(length), span) * BLOCK * dtype.itemsize, SCRATCH_BYTES
        for low, high, _ in sorted(taken):
            if offset + size > low:
                offset = max(offset, high)
        taken.append((offset, offset + size, end))
        offsets[key], nbytes = offset, max(nbytes, offset + size)
    places = {use: offsets[key] for use, key in keys.items()}
    return Arena(nbytes, places, {v: offsets[key] for v, key in homes.items()}, staying, arrivals)
