"""Where the operands of outer products lie in shared memory, and for how long.

Each warp has an *arena*. Its start serves changes of layout, and the rest holds operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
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
    residents: dict[int, int]  # The offsets of vectors that go there as they are defined.
    staying: set[int]  # The vectors that are still there after an outer product.
    # The first OUTER and operand to use each place, with whether that is its resident.
    arrivals: dict[tuple[int, int], bool]


NO_ARENA = Arena(0, {}, {}, set(), {})


class Lifetimes:
    """`times` counts values in the order of their code. `ends` has when each is last needed, or if
    that is in a region, when the outermost one ends."""

    def __init__(self, kernel: Kernel, placement: Placement) -> None:
        def in_order(scope: int) -> Iterator[int]:
            for value in placement.blocks[scope]:
                if kernel.instrs[value].op is Op.REGION:
                    yield from in_order(kernel.instrs[value].args[0])
                yield value

        self.times = {v: time for time, v in enumerate((*in_order(PROLOGUE), *in_order(ROOT)))}
        regions = {kernel.instrs[value].args[0]: value for value in kernel.find(Op.REGION)}
        self.ends: dict[int, int] = {}
        for value, (op, *_, args) in reversed(list(enumerate(kernel.instrs))):
            scope = placement.scopes[value]
            end = self.times[regions[placement.ancestry(scope)[-1]] if scope >= 0 else value]
            # A comparison is computed where it is used, and a pin is the value itself.
            if op.comparison or op is Op.PIN:
                end = max(end, self.ends.get(value, 0))
            for arg in args:
                self.ends[arg] = max(self.ends.get(arg, 0), end)


def fill(
    kernel: Kernel, placement: Placement, lives: Lifetimes, stay: Stay, span: int, longest: int
) -> Arena:
    """The OUTERs of one scope share an operand's place if they mask it alike.

    One that is long, or has more than `span` blocks, passes through a slice at a time.
    """
    instrs, scopes, times = kernel.instrs, placement.scopes, lives.times
    keys: dict[tuple[int, int], tuple[int, ...]] = {}
    spans: dict[tuple[int, ...], list[int]] = {}
    homes: dict[int, tuple[int, ...]] = {}
    arrivals: dict[tuple[int, int], bool] = {}
    staying: set[int] = set()
    key: tuple[int, ...]
    for outer, side in itertools.product(kernel.find(Op.OUTER), (1, 0)):
        vector, mask = instrs[outer].args[2 + side], instrs[outer].args[-1]
        stays = stay is not Stay.BRIEFLY and instrs[vector].length <= min(TILE * span, longest)
        key = keys[outer, side] = (
            (vector, mask, scopes[outer]) if stays else (vector, outer, side, 0)
        )
        if key not in spans:
            is_own = stays and scopes[vector] == scopes[outer] and instrs[vector].op not in ALIASES
            settles = stay is Stay.ALWAYS and is_own and homes.setdefault(vector, key) == key
            arrivals[outer, side] = settles
            spans[key] = [times[vector if settles else outer]] * 2
        # Unless the mask spoils some of its lanes, a vector is read from there to the last.
        is_whole = stays and instrs[mask].op is Op.ACTIVE
        spans[key][1] = lives.ends[vector] if is_whole else times[outer]
        staying |= {vector} if stays else set()
    taken: list[tuple[int, int, int]] = []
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
