"""Scatters that combine values.

A small target gets private copies in each block's shared memory, if the launch so decides. The
copies start from the neutral value, and are merged into the target when the block ends. A large
target that a rolled loop writes gets one of its start, where grids have their coarsest levels.

Runs of lanes with the same index are combined first. A kernel with many writes calls a function
for them, since each takes long to assemble.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import Symbol, VarType, sized
from jitcore.ir.ops import MAX_LANES, Op
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import neighbours, spreading
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.resources import RESERVE
from jitcore.lowering.gpu.words import NOT_PRIVATE
from jitcore.lowering.pointers import Area, Pointer, Space
from jitcore.lowering.warps import Write, combine_by_swapping

_MAX_INLINED = 32  # Writes in a thread.
_HEAD_BYTES = 8 << 10
_TINY = 2.0**-100


class Layout(Symbol):
    """How the fields of a record reach memory."""

    SINGLE = 0  # Each with an instruction of its own.
    VECTOR = 1  # All with one.
    SPREAD = 2  # See `spreading.py`.
    PAIRED = 3  # As a vector, beside a partner. See `neighbours.py`.


def arranged(block: Block, writes: list[Write], layout: Layout) -> list[Write]:
    """Writes with the same effect, which take one instruction each."""
    if layout is Layout.SPREAD:
        return [each for write in writes for each in spreading.spread(block, write)]
    return neighbours.trade_writes(block, writes) if layout is Layout.PAIRED else writes


def _has_instruction(op: Op, dtype: VarType) -> bool:
    return op is Op.ADD or (dtype.is_integer and op is not Op.MUL)


def _update(block: Block, op: Op, place: Pointer, value: Value, when: Value) -> None:
    """Combine a value into memory atomically."""
    if _has_instruction(op, value.dtype):
        place.atomic(op, value, when)
    else:
        combine_by_swapping(block, place, op, value, when)


def _update_target(block: Block, op: Op, target: Pointer, write: Write) -> None:
    """Combine a write into global memory.

    The instruction that adds Float32 flushes subnormals, which only a tiny addend can bring to
    light. So a zero is left out, and another such addend is added by compare-and-swap.
    """
    index, (first, *others), mask = write
    if (op, target.dtype) != (Op.ADD, VarType.Float32):
        _update(block, op, target + index, first, mask)
        return
    tiny = mask & functools.reduce(operator.or_, [abs(value) < _TINY for value in write.values])
    (target + index).atomic(op, block.pack(write.values) if others else first, mask ^ tiny)
    if not others:
        combine_by_swapping(block, target + index, op, first, tiny & (abs(first).bitcast(U32) != 0))
        return
    with block.when(tiny):
        for i, value in enumerate(write.values):
            _update_target(block, op, target + i, Write(index, [value], tiny))


class _Copies(NamedTuple):
    """The private copies of a target."""

    start: Pointer
    entries: Value  # How many elements they have. 0 if there are none.
    shift: Value  # The log2 of their number.
    mine: Value  # Neighbouring threads use different ones, which lie interleaved.

    def update(self, block: Block, op: Op, write: Write) -> None:
        for i, value in enumerate(write.values):
            place = self.start + ((write.at + i << self.shift) + self.mine)
            _update(block, op, place, value, write.mask)


class _Kind(NamedTuple):
    """What the writes of one access have in common."""

    op: Op
    fields: int
    layout: Layout
    whole_warps: bool


def _combine(
    block: Block, kind: _Kind, target: Pointer, copies: _Copies, writes: list[Write]
) -> None:
    """Send each write to a private copy if that has its element, and else to the target."""
    writes = block.merge_runs(kind.op, writes, None if kind.whole_warps else block.present())
    private = [write.mask & (write.at + (kind.fields - 1) < copies.entries) for write in writes]
    with block.when(copies.entries != 0):
        for write, mask in zip(writes, private):
            copies.update(block, kind.op, write._replace(mask=mask))
    writes = [write._replace(mask=write.mask ^ mask) for write, mask in zip(writes, private)]
    for write in arranged(block, writes, kind.layout):
        _update_target(block, kind.op, target, write)


def _function(block: Block, kind: _Kind, target: Pointer, start: Pointer, *args: Value) -> None:
    """`_combine`, given the copies, and then the index and the values of each write."""
    parts = [args[at : at + 1 + kind.fields] for at in range(3, len(args), 1 + kind.fields)]
    writes = [Write(index, values, index != MAX_LANES) for index, *values in parts]
    _combine(block, kind, target, _Copies(start, *args[:3]), writes)


class Atomics:
    """Lowers the writes of a kernel that combine values."""

    def __init__(self, context: Context) -> None:
        self.context, self.block = context, context.block
        self._copies: dict[int, _Copies] = {}  # By OPEN.
        writes, scopes = context.kernel.find(Op.WRITE), context.placement.scopes
        self._has_many_writes = len(writes) * context.resources.lanes_per_thread > _MAX_INLINED
        self._rolled = {write for write in writes if context.kernel.is_rolled(scopes[write])}

    def combine(self, value: int, writes: list[Write], layout: Layout = Layout.SINGLE) -> None:
        """Combine each write into the memory that an access names."""
        context, block, target = self.context, self.block, self.context.memory(value)
        op, fields = context.instrs[value].attr.combine.op, len(writes[0].values)
        kind = _Kind(op, fields, layout, context.has_whole_warps(value))
        zero = block.index(0)
        none = _Copies(Pointer(zero, target.dtype, Space.SHARED), zero, zero, zero)
        copies = self._copies.get(context.origins[value], none)
        if self._has_many_writes or value in self._rolled:
            args = [x for at, xs, mask in writes for x in (select(mask, at, MAX_LANES), *xs)]
            block.call(_function, kind, target, *copies, *args)
        else:
            _combine(block, kind, target, copies, writes)

    def _each_entry(self, origin: int, merge: bool) -> None:
        """Fill a target's private copies with the neutral value, or merge them into the target."""
        block, (combine, _) = self.block, self.context.private[origin]
        (start, entries, shift, _), target = self._copies[origin], self.context.pointers[origin]
        neutral = block.literal(target.dtype, combine.neutral(target.dtype))
        with block.count(block.thread, entries << shift, block.threads) as place:
            if merge:
                value, bits = start[place], sized("u", target.dtype.bits)
                used = value.bitcast(bits) != neutral.bitcast(bits)
                _update_target(block, combine.op, target, Write(place >> shift, [value], used))
            else:
                start[place] = neutral

    def _head(self, origin: int, size: Value) -> tuple[Value, int]:
        """The entries and the offset of a copy of the start of a target."""
        context, block, dtype = self.context, self.block, self.context.instrs[origin].dtype
        wanted = any(context.origins[write] == origin for write in self._rolled)
        room = block.target.shared_bytes - block.shared_bytes - RESERVE
        if not wanted or room < _HEAD_BYTES or context.kernel.find(Op.SCAN):
            return block.index(0), 0
        block.facts["persistent"], entries = 1, _HEAD_BYTES // dtype.itemsize
        return size.apply(Op.MIN, entries), block.shared(dtype, entries).offset

    def begin(self) -> None:
        """Before the first round, set up the private copies."""
        context, block = self.context, self.block
        block.facts["private"] = len(context.private)
        for position, (origin, (_, writes)) in enumerate(context.private.items()):
            _, dtype, _, slot, _ = context.instrs[origin]
            block.facts |= {f"slot {position}": slot, f"writes {position}": writes}
            offset, shift = (block.word(block.words.copies(position) + i, U32) for i in range(2))
            whole = offset != NOT_PRIVATE
            entries, head = self._head(origin, block.size(slot))
            start = block.shared(VarType.UInt8, 0)
            start = replace(start, offset=0, area=Area.new(1)) + select(whole, offset, head)
            entries = select(whole, block.size(slot), entries)
            mine = block.thread & (1 << shift) - 1
            self._copies[origin] = _Copies(start.view(dtype), entries, shift, mine)
            self._each_entry(origin, merge=False)

    def end(self) -> None:
        """After the last round, merge the private copies into their targets."""
        for origin in self._copies:
            self._each_entry(origin, merge=True)
