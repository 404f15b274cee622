"""Packets whose indices are evenly spaced, so that one or two plain accesses do for all lanes."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32, Shuffle
from jitcore.lowering.cpu.worker import Worker


class Pattern(NamedTuple):
    """If it `holds`, the indices are `start + step * lane`.

    Where a packet crosses the end of a row, there are two starts: the first for the lanes that are
    `early`, and the second for the others.
    """

    holds: Value
    starts: tuple[Value, ...]
    early: Value | None = None


def _split(code: Worker, index: Value) -> tuple[Value, Value]:
    """An index as a vector, and a scalar that is added to it."""
    offset = code.literal(U32, 0)
    while index.instr.op in (Op.ADD, Op.SUB, Op.BITCAST):
        op, (a, *others) = index.instr.op, map(code.value, index.instr.args)
        if op is Op.BITCAST and a.dtype.is_integer:
            index = a
        elif others and not others[0].length:
            index, offset = a, offset.apply(op, others[0].bitcast(U32))
        elif op is Op.ADD and not a.length:
            index, offset = others[0], offset + a.bitcast(U32)
        else:
            break
    return index.bitcast(U32), offset


def _rising(code: Worker, step: int) -> Value:
    return code.sequence([step * lane % 2**32 for lane in range(code.width)])


def among_all(code: Worker, index: Value, step: int) -> list[Pattern]:
    """The accesses of a stencil differ only by scalars, and so share these tests."""
    root, offset = _split(code, index)
    starts = root - _rising(code, step) if step else root
    first, last = starts[0], starts[-1]
    early = starts == first
    return [
        Pattern(code.all(early), (first + offset,)),
        Pattern(code.all(early | (starts == last)), (first + offset, last + offset), early),
    ]


def among_active(code: Worker, index: Value, step: int, mask: Value) -> list[Pattern]:
    """For regions, where the lanes that have left may hold anything."""
    starts = index - _rising(code, step) if step else index
    start = code.shuffle(starts, Shuffle.FROM, code.ballot(mask).apply(Op.TZCNT) % code.width)
    return [Pattern(~code.any((starts != start) & mask), (start,))]
