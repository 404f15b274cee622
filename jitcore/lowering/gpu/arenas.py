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

_Key = tuple[int, ...]  # A vector, and what tells its places in the arena apart.


class Keep(Enum):
    """How long operands are kept in the arena. The longer, the fewer registers they need."""

    FROM_DEFINITION = auto()
    FROM_FIRST_USE = auto()
    PER_USE = auto()  # Each outer product stores them anew.


class Arena(NamedTuple):
    """The layout of a warp's arena."""

    nbytes: int
    places: dict[tuple[int, int], int]  # The offsets, by OUTER and the operand's position.
    stored_at: dict[int, int]  # The offsets of vectors that go there as they are defined.
    kept: set[int]  # The vectors that are still there after an outer product.
    # The first OUTER and operand to use each place, and whether that is in `stored_at`.
    first_uses: dict[tuple[int, int], bool]


NO_ARENA = Arena(0, {}, {}, set(), {})


def fill(
    kernel: Kernel, placement: Placement, lifetimes: Lifetimes, keep: Keep, span: int
) -> Arena:
    """Lay out the arena for the operands of all outer products.

    The OUTERs of one scope share an operand's place if they mask it alike. An operand that is long,
    or has more than `span` blocks, passes through its place a slice at a time.
    """
    instrs, scopes, times = kernel.instrs, placement.scopes, lifetimes.times
    keys: dict[tuple[int, int], _Key] = {}
    spans: dict[_Key, list[float]] = {}
    own_keys: dict[int, _Key] = {}
    first_uses: dict[tuple[int, int], bool] = {}
    kept: set[int] = set()
    key: _Key
    longest = min(TILE * span, lifetimes.longest)
    uses = [(g, x, side) for g in lifetimes.groups.values() for x in g for side in (1, 0)]
    for group, outer, side in uses:
        vector, mask = instrs[outer].args[2 + side], instrs[outer].args[-1]
        is_kept = keep is not Keep.PER_USE and instrs[vector].length <= longest
        own = outer if side else group[0], side, 0
        key = keys[outer, side] = (vector, mask, scopes[outer]) if is_kept else (vector, *own)
        if key not in spans:
            is_own = (
                is_kept and scopes[vector] == scopes[outer] and instrs[vector].op not in ALIASES
            )
            at_definition = (
                keep is Keep.FROM_DEFINITION and is_own and own_keys.setdefault(vector, key) == key
            )
            first_uses[outer, side] = at_definition
            start = times[vector] + 0.5 if at_definition else times[group[0]]  # After it is made.
            spans[key] = [start, start]
        # Unless the mask spoils some of its lanes, a vector is read from there to the last.
        is_whole = is_kept and instrs[mask].op is Op.ACTIVE
        spans[key][1] = max(lifetimes.ends[vector] if is_whole else 0, times[group[-1]])
        kept |= {vector} if is_kept else set()
    sizes = {}
    for key in spans:
        _, dtype, length, *_ = instrs[key[0]]
        sizes[key] = min(blocks_in(length), span) * BLOCK * dtype.itemsize
    offsets, nbytes = _first_fit(spans, sizes)
    places = {use: offsets[key] for use, key in keys.items()}
    stored_at = {vector: offsets[key] for vector, key in own_keys.items()}
    return Arena(nbytes, places, stored_at, kept, first_uses)


def _first_fit(
    spans: dict[_Key, list[float]], sizes: dict[_Key, int]
) -> tuple[dict[_Key, int], int]:
    """The lowest offset that is free from each operand's start to its end, and the total size."""
    taken: list[tuple[int, int, float]] = []
    offsets, nbytes = {}, SCRATCH_BYTES
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        taken = [each for each in taken if each[2] >= start]
        size, offset = sizes[key], SCRATCH_BYTES
        for low, high, _ in sorted(taken):
            if offset + size > low:
                offset = max(offset, high)
        taken.append((offset, offset + size, end))
        offsets[key], nbytes = offset, max(nbytes, offset + size)
    return offsets, nbytes
