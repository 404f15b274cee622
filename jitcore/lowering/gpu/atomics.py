"""Scatters that combine values.

A small target gets private copies in each block's shared memory, if the launch so decides. The
copies start from the neutral value, and are merged into the target when the block ends. A large
target that a rolled loop writes gets one of its start, where grids have their coarsest levels.

A kernel with many writes calls a function for them, since each takes long to assemble.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import MAX_LANES, Op, ReduceOp
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import neighbours
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.resources import RESERVE
from jitcore.lowering.gpu.words import NOT_PRIVATE
from jitcore.lowering.memory import Area, Pointer, Space
from jitcore.lowering.warps import Write, combine_by_swapping

_MAX_INLINED = 32  # Writes in a thread.
_HEAD_BYTES = 8 << 10
_TINY = 2.0**-100


def _has_instruction(op: Op, dtype: VarType) -> bool:
    return op is Op.ADD or (dtype.is_integer and op is not Op.MUL)


def _update(block: Block, op: Op, place: Pointer, value: Value, when: Value) -> None:
    if not _has_instruction(op, value.dtype):
        combine_by_swapping(block, place, op, value, when)
        return
    if (place.space, value.dtype) == (Space.GLOBAL, VarType.Float32):
        # This instruction flushes subnormals, which only a tiny addend can bring to light.
        tiny = when & (abs(value) < _TINY)
        combine_by_swapping(block, place, op, value, tiny & (abs(value).bitcast(U32) != 0))
        when ^= tiny
    place.atomic(op, value, when)


def _update_target(block: Block, op: Op, target: Pointer, write: Write) -> None:
    """Aligned Float32 values are added at once, unless one of them is tiny: see `_update`."""
    (index, values, mask), rest = write, write.mask
    if len(values) > 1:
        for value in values:
            mask &= ~(abs(value) < _TINY)
        (target + index).atomic(op, block.pack(values), mask)
        rest ^= mask
    with block.when(rest if len(values) > 1 else rest.like(True)):
        for i, value in enumerate(values):
            _update(block, op, target + index + i, value, rest)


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


def _function(
    block: Block, op: Op, fields: int, target: Pointer, start: Pointer, *args: Value
) -> None:
    """Takes the copies, and an index and its values for one write or for two partners."""
    copies, writes = _Copies(start, *args[:3]), []
    parts = [args[first : first + 1 + fields] for first in range(3, len(args), 1 + fields)]
    given = [Write(index, values, index != MAX_LANES) for index, *values in parts]
    for write in block.merge_runs(op, given, block.present()):
        with block.when(private := write.mask & (write.at < copies.entries)):
            copies.update(block, op, write._replace(mask=private.like(True)))
        writes.append(write._replace(mask=write.mask ^ private))
    for write in neighbours.trade_writes(block, writes) if len(writes) == 2 else writes:
        _update_target(block, op, target, write)


class Atomics:
    def __init__(self, context: Context) -> None:
        self.context, self.block = context, context.block
        self._copies: dict[int, _Copies] = {}  # By OPEN.
        self._whole: dict[int, Value] = {}  # Whether the copies are those of the whole target.
        writes, scopes = context.kernel.find(Op.WRITE), context.placement.scopes
        self._crowded = len(writes) * context.resources.lanes_per_thread > _MAX_INLINED
        self._rolled = {write for write in writes if context.kernel.is_rolled(scopes[write])}

    def _inline(self, origin: int, op: Op, writes: list[Write]) -> None:
        block, target = self.block, self.context.pointers[origin]

        def merged() -> list[Write]:
            return [block.merge_runs(op, [write], block.present())[0] for write in writes]

        def privately() -> None:
            dtype = target.dtype
            retries = dtype.is_float or dtype.bits > 32 or not _has_instruction(op, dtype)
            for write in merged() if retries else writes:
                self._copies[origin].update(block, op, write)

        def directly() -> None:
            for write in merged():
                _update_target(block, op, target, write)

        block.either(self._whole.get(origin, block.literal(VarType.Bool, 0)), privately, directly)

    def combine(
        self, value: int, combine: ReduceOp, writes: list[Write], paired: bool = False
    ) -> None:
        """Combine each write into the memory that an access names. Two may be partners."""
        block, origin, target = self.block, self.context.origins[value], self.context.memory(value)
        if not self._crowded and value not in self._rolled:
            self._inline(origin, combine.op, writes)
            return
        none = Pointer(block.index(0), target.dtype, Space.SHARED), *[block.index(0)] * 3
        copies = self._copies.get(origin, none)
        for group in [writes] if paired else [[write] for write in writes]:
            args = [x for i, xs, mask in group for x in (select(mask, i, MAX_LANES), *xs)]
            block.call(_function, combine.op, len(writes[0].values), target, *copies, *args)

    def _each_entry(self, origin: int, merge: bool) -> None:
        block, (combine, _) = self.block, self.context.private[origin]
        (start, entries, shift, _), target = self._copies[origin], self.context.pointers[origin]
        neutral = block.literal(target.dtype, combine.neutral(target.dtype))
        with block.count(block.thread, entries << shift, block.threads) as place:
            if merge:
                value, bits = start[place], sized("u", target.dtype.bits)
                used = value.bitcast(bits) != neutral.bitcast(bits)
                _update(block, combine.op, target + (place >> shift), value, used)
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
        context, block = self.context, self.block
        block.facts["private"] = len(context.private)
        for position, (origin, (_, writes)) in enumerate(context.private.items()):
            _, dtype, _, slot, _ = context.instrs[origin]
            block.facts |= {f"slot {position}": slot, f"writes {position}": writes}
            offset, shift = (block.word(block.words.copies(position) + i, U32) for i in range(2))
            whole = self._whole[origin] = offset != NOT_PRIVATE
            entries, head = self._head(origin, block.size(slot))
            start = block.shared(VarType.UInt8, 0)
            start = replace(start, offset=0, area=Area.new(1)) + select(whole, offset, head)
            entries, mine = (
                select(whole, block.size(slot), entries),
                block.thread & (1 << shift) - 1,
            )
            self._copies[origin] = _Copies(start.view(dtype), entries, shift, mine)
            self._each_entry(origin, merge=False)

    def end(self) -> None:
        for origin in self._copies:
            self._each_entry(origin, merge=True)
