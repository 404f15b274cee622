"""SORT on a GPU. A block sorts a tile of keys by one digit in shared memory.

A row that fits in a tile stays there for all digits. A longer one is cut into a chunk of tiles for
each block that the device holds, and no block ever waits for another.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes import Supports
from jitcore.ir.sort import DIGIT_BITS, DIGITS, Plan, Slot, Sort, Stage
from jitcore.lowering.code import U32, Shuffle
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import Words
from jitcore.lowering.memory import Pointer, Space
from jitcore.lowering.sort_keys import Keys

_THREADS, _ITEMS = 512, 8
_TILE = _THREADS * _ITEMS
_RESIDENT = 2  # Blocks on a processor.
_COMPARING_THREADS, _LONGEST_COMPARED = 256, 64


def plan(processors: int, rows: int, size: int) -> Plan:
    if size <= _LONGEST_COMPARED:
        return Plan(Stage.COMPARE, -(-rows // (_COMPARING_THREADS // size)))
    if size <= _TILE:
        return Plan(Stage.RADIX, rows, room=1 << (size - 1).bit_length())
    chunk = -(-size // (_TILE * max(_RESIDENT * processors // rows, 1))) * _TILE
    lanes = rows * -(-size // chunk)
    return Plan(Stage.COUNT, lanes, chunk=min(chunk, size), tiles=lanes)


class _Sorter:
    """A warp holds consecutive keys of the tile, and each of its threads every 32nd of those."""

    def __init__(self, block: Block, dtype: VarType, sort: Sort) -> None:
        self.block, self.keys, self.indexed = block, Keys(dtype, block.argument), sort.indexed
        self.items = (sort.room or _TILE) // block.threads
        self.first = block.warp * (WARP * self.items) + block.lane
        self.source = block.buffer(Slot.KEYS, self.keys.stored, Space.READ_ONLY)
        self.sorted_keys = block.buffer(Slot.SORTED_KEYS, self.keys.stored)
        self.sorted_order = block.buffer(Slot.SORTED_ORDER, U32)
        self.steps = range(0, WARP * self.items, WARP)

    def compare(self, lane: Value) -> None:
        """Each thread counts the keys of its row that come before its own."""
        block, keys, size = self.block, self.keys, self.keys.size
        ordinals = block.shared(keys.held, block.threads)
        rows = size.like(block.threads).apply(Op.QUOTIENT, size)
        row = block.thread.apply(Op.QUOTIENT, size)
        exists = row < rows.apply(Op.MIN, keys.rows - lane * rows)
        start, column = (lane * rows + row) * size, block.thread - row * size
        bits = (self.source + start + column).load(when=exists).cast(keys.held)
        ordinals[block.thread] = own = keys.ordinal(bits)
        rank, others = block.variable(0), ordinals + row * size
        with block.when(exists):
            turn = block.variable(0)
            with block.repeat(unrolled=True) as again:
                other = others[at := turn.value]
                before = (other < own) | (other == own) & (at < column)
                rank.value, turn.value = select(before, rank.value + 1, rank.value), at + 1
                again(at + 1 < size)
            self._store(start + rank.value, bits, column, exists)

    def _store(self, position: Value, bits: Value, column: Value, exists: Value) -> None:
        if self.indexed:
            (self.sorted_order + position).store(column, exists)
        else:
            (self.sorted_keys + position).store(bits.cast(self.keys.stored), exists)

    def _exist(self, count: Value) -> list[Value]:
        return [self.first + step < count for step in self.steps]

    def _load(self, start: Value, count: Value) -> list[Value]:
        """A tile. It is filled up with keys that stay at its end."""
        keys, source = self.keys, self.source + start + self.first
        return [
            select(exists, (source + step).load(when=exists).cast(keys.held), keys.last())
            for step, exists in zip(self.steps, self._exist(count))
        ]

    def _sum_before(self, value: Value) -> Value:
        """The sum over the earlier threads, for those that stand for digits."""
        block, total = self.block, value
        for distance in 1, 2, 4, 8, 16:
            total += select(block.lane < distance, 0, block.shuffle(total, Shuffle.UP, distance))
        if block.warps > 1:
            totals = block.shared(U32, block.warps)
            (totals + block.warp).store(total, block.lane == WARP - 1)
            for warp in range(min(block.warps, DIGITS // WARP) - 1):
                total += (totals + warp).load(when=warp < block.warp)
        return total - value

    def _rank(self, digits: Sequence[Value]) -> tuple[list[Value], Value, Value]:
        """The places in the sorted tile. Also where the digits that this thread stands for start
        there, and how many keys have them."""
        block, ranks = self.block, []
        counters = block.shared(U32, block.warps * DIGITS)
        own = counters.owned_by(Vote.WARP).step(block.warp, DIGITS)
        for part in range(0, DIGITS, 4 * WARP):
            (own + part).step(block.lane, 4).store(block.full(U32, 4))
        for digit in digits:
            peers = digit.like(2**WARP - 1)
            for bit in range(DIGIT_BITS):
                voted = block.ballot(is_set := digit & 1 << bit != 0)
                peers &= select(is_set, voted, ~voted)
            # The last of the threads that share a digit counts for all of them.
            leader = WARP - 1 - peers.apply(Op.LZCNT)
            below = (peers & (1 << block.lane) - 1).apply(Op.POPCNT)
            earlier = (own + digit).atomic(Op.ADD, below + 1, when=block.lane == leader)
            ranks.append(block.shuffle(earlier, Shuffle.FROM, leader) + below)
        each, is_digit = max(DIGITS // block.threads, 1), block.thread < DIGITS
        column = counters.step(block.thread, each)
        places = [column + (w * DIGITS + i) for i in range(each) for w in range(block.warps)]
        *sums, total = itertools.accumulate(
            [place.load(when=is_digit) for place in places], initial=block.index(0)
        )
        start = self._sum_before(total)
        for place, before in zip(places, sums):
            place.store(start + before, is_digit)
        return [own[digit] + rank for digit, rank in zip(digits, ranks)], start, total

    def _exchange(self, tile: Pointer, values: Sequence[Value], places: list[Value]) -> list[Value]:
        tile = tile.view(values[0].dtype)
        for value, place in zip(values, places):
            tile[place] = value
        return [(tile + self.first)[step] for step in self.steps]

    def radix(self, row: Value) -> None:
        block, keys = self.block, self.keys
        tile = block.shared(keys.held, block.threads * self.items)
        bits = block.variable(block.pack(self._load(row * keys.size, keys.size)))
        order = block.variable(block.pack([self.first + step for step in self.steps]))
        with block.count(0, keys.dtype.bits, DIGIT_BITS) as shift:
            places, _, _ = self._rank([keys.digit(x, shift) for x in bits.value])
            for moved in (bits, order)[: 1 + self.indexed]:
                moved.value = block.pack(self._exchange(tile, list(moved.value), places))
        for step, *found in zip(self.steps, bits.value, order.value, self._exist(keys.size)):
            self._store(row * keys.size + self.first + step, *found)

    def count(self, lane: Value) -> None:
        block, keys = self.block, self.keys
        counters, is_digit = block.shared(U32, DIGITS), block.thread < DIGITS
        (counters + block.thread).store(0, is_digit)
        row, number, _, count = keys.locate(lane)
        with block.count(0, count, _TILE, Vote.BLOCK) as done:
            start = row * keys.size + number * keys.chunk + done
            for bits, exists in zip(self._load(start, count - done), self._exist(count - done)):
                (counters + keys.digit(bits, keys.shift)).atomic(Op.ADD, 1, exists)
        counts = block.buffer(Slot.COUNTS, U32).step(lane, DIGITS)
        (counts + block.thread).store((counters + block.thread).load(when=is_digit), is_digit)

    def _destination(self, first: Value, number: Value, chunks: Value) -> Value:
        """Where in its row a chunk's keys with this thread's digit go."""
        block, across = self.block, DIGITS // 4
        sums, digits = block.shared(U32, 2 * DIGITS), block.thread % across * 4
        sums[block.thread] = 0
        counts = block.buffer(Slot.COUNTS, U32, Space.READ_ONLY).step(first, DIGITS) + digits
        total, before = (block.variable(block.full(U32, 4)) for _ in range(2))
        groups, batch = block.threads // across, 8
        with block.count(block.thread // across, chunks, groups * batch) as start:
            for chunk in (start + i * groups for i in range(batch)):
                found = counts.step(chunk, DIGITS).load(4, when=chunk < chunks)
                total.value += found
                before.value += select(chunk < number, found, 0)
        for i in range(4):
            (sums + digits + i).atomic(Op.ADD, total.value[i])
            (sums + digits + DIGITS + i).atomic(Op.ADD, before.value[i])
        own = sums + block.thread % DIGITS
        return own[DIGITS] + self._sum_before(own[0])

    def move(self, lane: Value) -> None:
        block, keys = self.block, self.keys
        tile, offsets = block.shared(keys.held, _TILE), block.shared(U32, DIGITS)
        row, number, chunks, count = keys.locate(lane)
        following = block.variable(
            row * keys.size + self._destination(row * chunks, number, chunks)
        )
        with block.count(0, count, _TILE, Vote.BLOCK) as done:
            column, exist = number * keys.chunk + done, self._exist(count - done)
            bits = self._load(row * keys.size + column, count - done)
            places, start, total = self._rank([keys.digit(x, keys.shift) for x in bits])
            order = block.buffer(Slot.ORDER, U32, Space.READ_ONLY) + (row * keys.size + column)
            columns = [
                (order + self.first + step).load(when=exists & (keys.shift != 0))
                + select(keys.shift == 0, column + self.first + step, 0)
                for step, exists in zip(self.steps, exist)
            ]
            (offsets + block.thread).store(following.value - start, block.thread < DIGITS)
            following.value += total
            bits = self._exchange(tile, bits, places)
            targets = [
                offsets[keys.digit(x, keys.shift)] + self.first + step
                for x, step in zip(bits, self.steps)
            ]
            for x, target, exists in zip(bits, targets, exist):
                needed = ~(keys.is_last(keys.shift) & self.indexed)
                (self.sorted_keys + target).store(x.cast(keys.stored), exists & needed)
            if self.indexed:
                for x, target, exists in zip(self._exchange(tile, columns, places), targets, exist):
                    (self.sorted_order + target).store(x, exists)


_STAGES: dict[Stage, Callable[[_Sorter, Value], None]] = {
    Stage.COMPARE: _Sorter.compare,
    Stage.RADIX: _Sorter.radix,
    Stage.COUNT: _Sorter.count,
    Stage.MOVE: _Sorter.move,
}


def lower_sort(kernel: Kernel, target: Target, supports: Supports) -> Block:
    _, dtype, _, sort, _ = kernel.instrs[-1]
    threads = max((sort.room or _TILE) // _ITEMS, WARP)
    threads = _COMPARING_THREADS if sort.stage is Stage.COMPARE else threads
    block = Block(target, supports, Words(kernel.buffers, kernel.arguments, 0), threads)
    block.blocks_wanted = _RESIDENT * (threads == _THREADS)
    sorter = _Sorter(block, dtype, sort)
    with block.rounds(1) as lane:
        _STAGES[sort.stage](sorter, lane)
    return block
