"""SORT on a GPU. A block sorts a tile of keys by one digit in shared memory.

A row that fits in a tile stays there for all digits. For a longer one, the digits of all keys are
tallied first. Then each digit takes one pass over memory: a block publishes how many keys of its
tile have each value, and looks back at the tiles before it, as a scan does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes import Supports
from jitcore.ir.sort import DIGIT_BITS, DIGITS, Launch, Plan, Slot, Sort, Stage
from jitcore.lowering.code import U32
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import Words
from jitcore.lowering.pointers import Pointer, Space
from jitcore.lowering.sort_keys import Keys

_THREADS, _MOST_ITEMS = 512, {4: 16, 8: 12}  # For long rows. Keys in a thread, by their bytes.
_RESIDENT = 2  # Blocks on a processor.
_COMPARING_THREADS, _LONGEST_COMPARED = 256, 64
_ROW_ITEMS, _LONGEST_WHOLE = 8, 4096


def _tile(target: Target, dtype: VarType, indexed: bool) -> int:
    """The size of a tile: as many keys as shared memory holds beside the counters."""
    room = max(target.shared_bytes // _RESIDENT, 48 << 10) - (_THREADS // WARP + 3) * DIGITS * 4
    each = dtype.wide.itemsize
    return _THREADS * min(room // (_THREADS * (each + 4 * indexed)), _MOST_ITEMS[each])


def plan(
    target: Target, processors: int, rows: int, size: int, dtype: VarType, indexed: bool
) -> Plan:
    """The launches that sort so many rows of this size."""
    if size <= _LONGEST_COMPARED:
        return Plan.at_once(Sort(Stage.COMPARE, indexed), -(-rows // (_COMPARING_THREADS // size)))
    if size <= _LONGEST_WHOLE:
        return Plan.at_once(Sort(Stage.RADIX, indexed, 1 << (size - 1).bit_length()), rows)
    tile, shifts = _tile(target, dtype, indexed), range(0, dtype.bits, DIGIT_BITS)
    chunk = min(-(-size // (tile * max(4 * processors // rows, 1))) * tile, size)
    tally = Launch(Sort(Stage.TALLY, False, tile), rows * -(-size // chunk), chunk)
    tiles = rows * -(-size // tile)
    moves = [Launch(Sort(Stage.MOVE, indexed, tile), tiles, tile, shift) for shift in shifts]
    return Plan([tally, *moves], len(shifts) * (rows + tiles) * DIGITS)


class _Sorter:
    """The programs of the stages of a sort. A warp holds consecutive keys of the tile, and each of
    its threads every 32nd of those."""

    def __init__(self, block: Block, dtype: VarType, sort: Sort) -> None:
        self.block, self.keys, self.indexed = block, Keys(dtype, block.argument), sort.indexed
        self.room, self.items = sort.room, sort.room // block.threads
        self.first = block.warp * (WARP * self.items) + block.lane
        self.source = block.buffer(Slot.KEYS, self.keys.stored, Space.READ_ONLY)
        self.sorted_keys = block.buffer(Slot.SORTED_KEYS, self.keys.stored)
        self.sorted_order = block.buffer(Slot.SORTED_ORDER, U32)
        self.steps = range(0, WARP * self.items, WARP)

    def compare(self, lane: Value) -> None:
        """Sort short rows: each thread counts the keys of its row that come before its own."""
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
        """Whether each of this thread's keys is among the first `count` of the tile."""
        return [step < count - count.apply(Op.MIN, self.first) for step in self.steps]

    def _load(self, start: Value, count: Value) -> list[Value]:
        """This thread's keys of a tile, which is filled up with keys that sort to its end."""
        keys, source = self.keys, self.source + start + self.first
        return [
            select(exists, (source + step).load(when=exists).cast(keys.held), keys.last())
            for step, exists in zip(self.steps, self._exist(count))
        ]

    def _sum_before(self, value: Value) -> Value:
        """The sum of a value over the earlier threads. Only threads that stand for digits count."""
        block = self.block
        total = block.warp_scan(value)
        if block.warps > 1:
            totals = block.shared(U32, block.warps)
            (totals + block.warp).store(total, block.lane == WARP - 1)
            for warp in range(min(block.warps, DIGITS // WARP) - 1):
                total += (totals + warp).load(when=warp < block.warp)
        return total - value

    def _rank(self, digits: Sequence[Value]) -> tuple[list[Value], Value, Value]:
        """The places of this thread's keys in the sorted tile. Also where the digits that this
        thread stands for start there, and how many keys have them."""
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
            ranks.append(own[digit] + (peers & (1 << block.lane) - 1).apply(Op.POPCNT))
            (own + digit).store(ranks[-1] + 1, peers >> block.lane == 1)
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
        """Move values to their places in a tile, and give those that are now at our positions."""
        tile = tile.view(values[0].dtype)
        for value, place in zip(values, places):
            tile[place] = value
        return [(tile + self.first)[step] for step in self.steps]

    def radix(self, row: Value) -> None:
        """Sort a row that fits in a tile, digit by digit."""
        block, keys = self.block, self.keys
        tile = block.shared(keys.held, self.room)
        bits = block.variable(block.pack(self._load(row * keys.size, keys.size)))
        order = block.variable(block.pack([self.first + step for step in self.steps]))
        with block.count(0, keys.dtype.bits, DIGIT_BITS) as shift:
            places, _, _ = self._rank([keys.digit(x, shift) for x in bits.value])
            for moved in (bits, order)[: 1 + self.indexed]:
                moved.value = block.pack(self._exchange(tile, list(moved.value), places))
        for step, *found in zip(self.steps, bits.value, order.value, self._exist(keys.size)):
            self._store(row * keys.size + self.first + step, *found)

    def _counts(self, line: Value, space: Space = Space.GLOBAL) -> Pointer:
        """The counter of this thread's digit in a line of counters. The lines are ordered by pass
        and row, and after those by pass and tile."""
        return self.block.buffer(Slot.COUNTS, U32, space).step(line, DIGITS) + self.block.thread

    def tally(self, lane: Value) -> None:
        """Count each value of each digit in a part of a row, and add that to the row's counters."""
        block, keys, passes = self.block, self.keys, range(self.keys.dtype.bits // DIGIT_BITS)
        counters, is_digit = block.shared(U32, len(passes) * DIGITS), block.thread < DIGITS
        for each in passes:
            (counters + each * DIGITS + block.thread).store(0, is_digit)
        row, number, _, count = keys.locate(lane)
        with block.count(0, (count - 1) // self.room + 1, 1, Vote.BLOCK) as turn:
            done = turn * self.room
            start = row * keys.size + number * keys.chunk + done
            for bits, exists in zip(self._load(start, count - done), self._exist(count - done)):
                with block.when(exists):
                    for each in passes:
                        digit = keys.digit(bits, block.index(each * DIGIT_BITS))
                        (counters + each * DIGITS + digit).atomic(Op.ADD, 1)
        for each in passes:
            found = (counters + each * DIGITS + block.thread).load(when=is_digit)
            self._counts(keys.rows * each + row).atomic(Op.ADD, found, found != 0)

    def _look_back(self, line: Value, tiles: Value) -> Value:
        """How many keys have this thread's digit in so many tiles before that of a line.

        A tile shows 0, then one more than its own count, and then its running total past those.
        """
        block, past = self.block, self.room + 2
        total, back = block.variable(0), block.variable(1)
        with block.when(tiles != 0), block.repeat() as again:
            state = self._counts(line - (at := back.value), Space.VOLATILE).load()
            total.value += select(state >= past, state - past, state.apply(Op.MAX, 1) - 1)
            back.value = at = select(state != 0, at + 1, at)
            again((state < past) & (at <= tiles))
        return total.value

    def move(self, lane: Value) -> None:
        """Move a tile's keys to their places in the row, in the order of one digit."""
        block, keys, is_digit = self.block, self.keys, self.block.thread < DIGITS
        tile, offsets = block.shared(keys.held, self.room), block.shared(U32, DIGITS)
        columns = block.shared(U32, self.room * self.indexed)
        (row, number, _, count), turn = keys.locate(lane), keys.shift // DIGIT_BITS
        first = row * keys.size + number * self.room
        bits = self._load(first, count)
        in_row = self._sum_before(self._counts(keys.rows * turn + row).load(when=is_digit))
        places, in_tile, own = self._rank([keys.digit(x, keys.shift) for x in bits])
        line = keys.rows * (keys.dtype.bits // DIGIT_BITS) + turn * block.blocks + lane
        (shown := self._counts(line, Space.VOLATILE)).store(own + 1, is_digit)
        for x, place in zip(bits, places):
            tile[place] = x
        if self.indexed:
            for x, place in zip(self._columns(first, count, number * self.room), places):
                columns[place] = x
        with block.when(is_digit, Vote.WARP):
            before = self._look_back(line, number)
            # A total too large to show is left out. Later tiles then look further back.
            shown.store(total := before + own + (self.room + 2), total > self.room + 1)
            offsets[block.thread] = row * keys.size + in_row + before - in_tile
        self._write(tile + self.first, columns + self.first, offsets, count)

    def _write(self, tile: Pointer, columns: Pointer, offsets: Pointer, count: Value) -> None:
        """Copy a sorted tile to memory. Its keys of one digit are adjacent there too."""
        keys = self.keys
        needed = ~(keys.is_last(keys.shift) & self.indexed)
        for step, exists in zip(self.steps, self._exist(count)):
            target = offsets[keys.digit(bits := tile[step], keys.shift)] + self.first + step
            (self.sorted_keys + target).store(bits.cast(keys.stored), exists & needed)
            if self.indexed:
                (self.sorted_order + target).store(columns[step], exists)

    def _columns(self, first: Value, count: Value, column: Value) -> list[Value]:
        """The positions that the keys of a tile had before the sort."""
        order = self.block.buffer(Slot.ORDER, U32, Space.READ_ONLY) + first + self.first
        moved = self.keys.shift != 0
        return [
            select(moved, (order + step).load(when=exists & moved), column + self.first + step)
            for step, exists in zip(self.steps, self._exist(count))
        ]


_STAGES: dict[Stage, Callable[[_Sorter, Value], None]] = {
    Stage.COMPARE: _Sorter.compare,
    Stage.RADIX: _Sorter.radix,
    Stage.TALLY: _Sorter.tally,
    Stage.MOVE: _Sorter.move,
}


def lower_sort(kernel: Kernel, target: Target, supports: Supports) -> Block:
    """The program of one stage of a sort. Each lane of the launch is a block."""
    _, dtype, _, sort, _ = kernel.instrs[-1]
    whole = {Stage.COMPARE: _COMPARING_THREADS, Stage.RADIX: max(sort.room // _ROW_ITEMS, WARP)}
    threads = whole.get(sort.stage, _THREADS)
    block = Block(target, supports, Words(kernel.buffers, kernel.arguments, 0), threads)
    block.blocks_wanted, block.facts["round"] = _RESIDENT * (threads >= 256), 1
    lane = block.in_order_of_start() if sort.stage is Stage.MOVE else block.number
    _STAGES[sort.stage](_Sorter(block, dtype, sort), lane)
    return block
