"""Where the operands of outer products lie in shared memory, and for how long.

Each warp has an *arena*. Its first block serves changes of layout, and the rest holds operands.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from jitcore.backends.cuda.assembly import WARP
from jitcore.backends.cuda.panels import blocks_in
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import TILE, Op
from jitcore.ir.placement import PROLOGUE, ROOT, Placement

BLOCK_BYTES = WARP * TILE * 2
"""Eight Float16 elements of each lane of a warp."""

ALIASES = {Op.PARAM, Op.PIN, Op.VECTOR}
"""Vectors that cannot be moved out of where they are."""


class Stay(Enum):
    """How long operands lie in the arena. The longer, the fewer registers they need."""

    ALWAYS = auto()  # From their definition on.
    ONWARD = auto()  # From their first outer product on.
    BRIEFLY = auto()  # For each outer product anew.


class Arena(NamedTuple):
    nbytes: int
    stay: Stay
    places: dict[tuple[int, int], int]  # The offsets, by OUTER and operand.
    residents: dict[int, int]  # The offsets of vectors that go there as they are defined.
    # The first OUTER and operand to use each place, with whether that is its resident.
    arrivals: dict[tuple[int, int], bool]


NO_ARENA = Arena(0, Stay.BRIEFLY, {}, {}, {})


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
    kernel: Kernel, placement: Placement, lives: Lifetimes, outers: list[int], stay: Stay
) -> Arena:
    """The OUTERs of one scope share an operand's place if they mask it alike."""
    instrs, scopes, times = kernel.instrs, placement.scopes, lives.times
    keys: dict[tuple[int, int], tuple[int, int, int]] = {}
    spans: dict[tuple[int, int, int], list[int]] = {}
    homes: dict[int, tuple[int, int, int]] = {}
    arrivals: dict[tuple[int, int], bool] = {}
    for outer in outers:
        _, _, a, b, *_, mask = instrs[outer].args
        for vector in a, b:
            key = keys[outer, vector] = (
                vector,
                mask,
                outer if stay is Stay.BRIEFLY else scopes[outer],
            )
            if key not in spans:
                is_own = scopes[vector] == scopes[outer] and instrs[vector].op not in ALIASES
                settles = stay is Stay.ALWAYS and is_own and homes.setdefault(vector, key) == key
                arrivals[outer, vector] = settles
                spans[key] = [times[vector if settles else outer]] * 2
            # Unless the mask spoils some of its lanes, a vector is read from there to the last.
            is_whole = instrs[mask].op is Op.ACTIVE and stay is not Stay.BRIEFLY
            spans[key][1] = lives.ends[vector] if is_whole else times[outer]
    taken: list[tuple[int, int, int]] = []
    offsets, nbytes = {}, BLOCK_BYTES
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        taken = [each for each in taken if each[2] >= start]
        size, offset = blocks_in(instrs[key[0]].length) * BLOCK_BYTES, BLOCK_BYTES
        for low, high, _ in sorted(taken):
            if offset + size > low:
                offset = max(offset, high)
        taken.append((offset, offset + size, end))
        offsets[key], nbytes = offset, max(nbytes, offset + size)
    places = {use: offsets[key] for use, key in keys.items()}
    return Arena(nbytes, stay, places, {v: offsets[key] for v, key in homes.items()}, arrivals)
