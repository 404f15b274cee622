"""Combining the writes of neighbouring lanes to one element, as when samples add to a pixel.

Updates of one address wait for each other, so a packet with long runs of equal indices sums each
run first.
"""

from __future__ import annotations

from collections.abc import Callable

from jitcore.backends.llvm.writer import Reg


def write(
    combine: Callable[[Reg, Reg], Reg],
    index: Reg,
    mask: Reg,
    fields: list[Reg],
    in_turn: Callable[[Reg, list[Reg]], None],
) -> None:
    """Call `in_turn(mask, fields)`, with a run's first lane standing for all if that pays."""
    code, width = index.code, index.width
    active, before = mask.splat(width).bits(), index.shuffle(index, [0, *range(width - 1)])
    followers = index.test("eq", before).bits() & active & active.op("shl", 1)

    def lanes(bits: Reg) -> Reg:
        return code.assign("i1", width, f"bitcast {bits} to <{width} x i1>")

    def merge() -> None:
        totals = [field.splat(width) for field in fields]
        reaches = followers.op("lshr", 1)  # The lanes whose run goes on for `step` more.
        for step in (1 << level for level in range(width.bit_length() - 1)):
            sums = [combine(x, x.shuffle(x, range(step, step + width))) for x in totals]
            totals = list(map(lanes(reaches).select, sums, totals))
            reaches &= reaches.op("lshr", step)
        in_turn(lanes(active.op("xor", followers)), totals)

    pays = followers.intrinsic("ctpop").test("ugt", width // 2)
    code.either(pays, merge, lambda: in_turn(mask, fields))
