"""SORT on a CPU: a sorting network with a row in each SIMD lane, or else a radix sort."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.ir.sort import DIGIT_BITS, DIGITS, Launch, Plan, Slot, Sort, Stage
from jitcore.lowering.code import U32, Shuffle, Variable
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Worker
from jitcore.lowering.memory import Pointer
from jitcore.lowering.sort_keys import Keys

_LONGEST_COMPARED, _LONGEST_CACHED = 1 << 15, 1 << 16
_TILE = 3 << 12  # Keys that a long row has sorted at a time. They are worth a thread's while.
_PARTS, _BATCH = 4, 4

_Arrays = Sequence[Pointer]
"""Keys, and their order."""


def plan(target: Target, threads: int, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
    side = target.vector_bytes // dtype.wide.itemsize
    # Both are about the cycles for a key.
    abreast = min(max(rows / threads, 1), side) / (2 if dtype.bits == 64 else 1)
    network = math.log2(size) ** 2 * (0.8 if indexed else 0.27) / abreast
    radix = dtype.itemsize * (4 + indexed + 300 / size)
    if size <= _LONGEST_COMPARED and network < radix:
        each = -(-_TILE // (size * side)) * side
        return Plan.at_once(Sort(Stage.COMPARE, indexed), -(-rows // each), each)
    if size <= (_LONGEST_CACHED if rows >= threads else 2 * _TILE):
        each = -(-_TILE // size)
        return Plan.at_once(Sort(Stage.RADIX, indexed), -(-rows // each), each)
    tiles = -(-size // _TILE)
    chunk = _TILE * -(-tiles * rows // (4 * threads))
    lanes = rows * -(-size // chunk)
    launches = [
        Launch(Sort(stage, indexed), lanes, min(chunk, size), shift)
        for shift in range(0, dtype.bits, DIGIT_BITS)
        for stage in (Stage.COUNT, Stage.MOVE)
    ]
    return Plan(launches, rows * tiles * DIGITS)


class _Sorter:
    def __init__(self, code: Worker, dtype: VarType, indexed: bool) -> None:
        self.code, self.keys, self.indexed = code, Keys(dtype, code.argument), indexed
        self.side, self.size = code.side(self.keys.held), self.keys.size.cast(U64)
        self.source = code.buffer(Slot.KEYS, self.keys.stored)
        self.sorted_keys = code.buffer(Slot.SORTED_KEYS, self.keys.stored)
        self.sorted_order = code.buffer(Slot.SORTED_ORDER, U32)
        self.order = code.buffer(Slot.ORDER, U32)
        self.tiles = (self.size - 1).apply(Op.QUOTIENT, _TILE) + 1

    def _rows(self, lane: Value) -> tuple[Value, Value]:
        start = lane * (each := self.keys.chunk.cast(U64))
        return start, (start + each).apply(Op.MIN, self.keys.rows.cast(U64))

    def _exchange(self, arrays: _Arrays, places: list[Value], masks: Sequence[int]) -> None:
        """Load some vectors, and for each mask order the pairs whose numbers differ by its bits."""
        held = [[x.step(place, self.side).load(self.side) for x in arrays] for place in places]
        for mask, i in itertools.product(masks, range(len(places))):
            if i < i ^ mask:
                (a, *at_a), (b, *at_b) = held[i], held[i ^ mask]
                held[i], held[i ^ mask] = [low := a.apply(Op.MIN, b)], [a.apply(Op.MAX, b)]
                for x, y in zip(at_a, at_b):  # AVX2 compares only signed numbers.
                    signed = sized("i", x.dtype.bits)
                    stays = (a == low) & ((b != low) | (x.bitcast(signed) < y.bitcast(signed)))
                    held[i].append(select(stays, x, y))
                    held[i ^ mask].append(select(stays, y, x))
        for place, vectors in zip(places, held):
            for array, vector in zip(arrays, vectors):
                array.step(place, self.side).store(vector)

    def _network(self, *arrays: Pointer) -> None:
        """A bitonic sort of vectors, several steps at a time. Columns, if given, break the ties.

        Each merge first compares its halves in mirror order, so that padding never moves.
        """
        code, size, levels = self.code, self.size, 4 - len(arrays)
        count, halving = 1 << levels, [1 << level for level in reversed(range(levels))]

        def sweep(block: Value, masks: list[int]) -> None:
            stride = block >> levels
            with code.count(0, size, block) as start, code.count(0, stride) as i:
                firsts = start + i, start + (stride - 1 - i if masks[0] == count - 1 else i)
                places = [firsts[2 * j >= count] + stride * j for j in range(count)]
                self._exchange(arrays, places, masks)

        merges = [[2 * x - 1, *halving[levels - k :]] for k, x in enumerate(halving[::-1])]
        sweep(code.index(count), [mask for merge in merges for mask in merge])
        merged = code.variable(count)
        with code.when(size > count), code.repeat() as next_merge:
            merged.value = block = 2 * merged.value
            sweep(block, merges[-1])
            rest = code.variable(block >> levels)
            with code.repeat() as next_sweep:
                sweep(rest.value.apply(Op.MAX, count), halving)
                rest.value >>= levels
                next_sweep(rest.value > 1)
            next_merge(block < size)

    def compare(self, lane: Value) -> None:
        code, keys, side, size = self.code, self.keys, self.side, self.size
        ordinals, columns = (code.scratch(keys.held, _LONGEST_COMPARED * side) for _ in range(2))
        padded = size.like(1) << 64 - (size - 1 | 7).apply(Op.LZCNT)

        def by_ordinal() -> None:
            self._network(ordinals)
            with code.count(0, size) as column:
                place = ordinals.step(column, side)
                place.store(keys.bits_of(place.load(side)))

        def by_column() -> None:
            with code.count(0, padded) as column:
                columns.step(column, side).store(code.splat(column.cast(keys.held), side))
            self._network(ordinals, columns)
            if not self.indexed:
                with code.count(0, size) as column:
                    index = code.pack(starts) + columns.step(column, side).load(side).cast(U64)
                    ordinals.step(column, side).store(
                        (self.source + index).load(side).cast(keys.held)
                    )

        start, stop = self._rows(lane)
        with code.count(start, stop, side) as first:
            starts = [(first + i).apply(Op.MIN, stop - 1) * size for i in range(side)]
            ambiguous = code.variable(code.literal(VarType.Bool, False))
            with code.count(0, size, side) as column:
                exist = self.code.first(size - column, self.side)
                rows = [
                    (self.source + column + x).load(side, exist).cast(keys.held) for x in starts
                ]
                found = code.full(VarType.Bool, side)
                for i, bits in enumerate(transposed(code, rows)):
                    (ordinals.step(column, side) + i * side).store(keys.ordinal(bits))
                    found |= keys.is_ambiguous(bits)
                ambiguous.value |= code.any(found)
            with code.count(size, padded) as column:
                ordinals.step(column, side).store(code.full(keys.held, side, keys.highest))
            if self.indexed or not keys.dtype.is_float:
                (by_column if self.indexed else by_ordinal)()
            else:
                code.either(ambiguous.value, by_column, by_ordinal)
            held, target = (
                (columns, self.sorted_order) if self.indexed else (ordinals, self.sorted_keys)
            )
            with code.count(0, size, side) as column:
                block = [(held.step(column, side) + i * side).load(side) for i in range(side)]
                rows = [row.cast(target.dtype) for row in transposed(code, block)]
                code.store_first(size - column, *zip([target + column + x for x in starts], rows))

    def _copy(self, target: Pointer, source: Pointer, count: Value) -> None:
        """Masked stores are slow on some processors, so the last vector rather overlaps."""
        code, length = self.code, 2 * self.side

        def long() -> None:
            with code.count(0, count, length) as i:
                at = i.apply(Op.MIN, count - length)
                (target + at).store((source + at).load(length))

        def short() -> None:
            exist = code.first(count, length)
            with code.when(count != 0):
                target.store(source.load(length, exist), exist)

        code.either(count >= length, long, short)

    def _sums_before(self, total: Value, carried: Variable) -> Value:
        """For each element, the sum of those before it, here and in earlier vectors."""
        sums, code = total, self.code
        for distance in (1 << level for level in range(self.side.bit_length() - 1)):
            shifted = code.shuffle(sums, Shuffle.UP, distance)
            sums += select(code.sequence(range(self.side)) < distance, 0, shifted)
        before = sums - total + carried.value
        carried.value += sums[self.side - 1]
        return before

    def _numbered(self, first: Value, count: Value) -> Pointer:
        """The order of keys that have not moved yet."""
        code, columns = self.code, self.code.scratch(U32, _LONGEST_CACHED + self.side)
        with code.count(0, count if self.indexed else 0, self.side) as i:
            (columns + i).store(code.sequence(range(self.side)) + (first + i).cast(U32))
        return columns

    def _sort_by_digit(
        self, sources: _Arrays, targets: _Arrays, count: Value, shift: Value, counts: Pointer
    ) -> None:
        """Sort keys that fit in the cache, and leave the number of each digit in `counts`.

        They are ranked in several parts at once, so that equal digits need not wait for each other.
        The last part is filled up with the highest digit.
        """
        code, keys, side = self.code, self.keys, self.side
        slots, ranks = (code.scratch(VarType.UInt16, _LONGEST_CACHED) for _ in range(2))
        counters = code.scratch(U32, _PARTS * DIGITS)
        length = ((count - 1) // (_PARTS * side) + 1) * side
        with code.count(0, _PARTS * DIGITS, side) as slot:
            (counters + slot).store(code.full(U32, side))
        with (
            code.count(0, _PARTS) as part,
            code.count(part * length, (part + 1) * length, side) as i,
        ):
            exist = code.sequence(range(side)) + i.cast(U32) < count.cast(U32)
            digit = keys.digit((sources[0] + i).load(side, exist).cast(keys.held), shift)
            slot = select(exist, digit, DIGITS - 1) + part.cast(U32) * DIGITS
            (slots + i).store(slot.cast(slots.dtype))
        with code.count(0, length, 2) as i:
            places = [(part * length, j) for j in range(2) for part in range(_PARTS)]
            found = [(slots + start + i)[j].cast(U64) for start, j in places]
            for slot, (start, j) in zip(found, places):
                counters[slot] = (rank := counters[slot]) + 1
                (ranks + start + i)[j] = rank.cast(ranks.dtype)
        carried = code.variable(code.literal(U32, 0))
        with code.count(0, DIGITS, side) as digit:
            parts = [counters + digit + part * DIGITS for part in range(_PARTS)]
            *sums, total = itertools.accumulate(
                [x.load(side) for x in parts], initial=shift.like(0)
            )
            (counts + digit).store(total)
            start = self._sums_before(total, carried)
            for counter, before in zip(parts, sums):
                counter.store(start + before)
        counts[DIGITS - 1] -= (_PARTS * length - count).cast(U32)
        whole = count & 2**64 - _BATCH
        for (first, stop), batch in (
            ((code.index(0), whole), range(_BATCH)),
            ((whole, count), range(1)),
        ):
            with code.count(first, stop, len(batch)) as i:
                moves = [
                    (counters[(slots + i)[j].cast(U64)] + (ranks + i)[j].cast(U32), j)
                    for j in batch
                ]
                for source, target in zip(sources, targets[: 1 + self.indexed]):
                    values = [(source + i)[j] for j in batch]
                    for place, j in moves:
                        target[place] = values[j]

    def radix(self, lane: Value) -> None:
        """A row goes back and forth between two arrays in the cache."""
        code, keys, size = self.code, self.keys, self.size
        spares = [code.scratch(dtype, 2 * _LONGEST_CACHED) for dtype in (keys.stored, U32)]
        numbered, results = (
            self._numbered(size.like(0), size),
            (self.sorted_keys, self.sorted_order),
        )
        digits = keys.shift, keys.dtype.bits, DIGIT_BITS
        with code.count(*self._rows(lane)) as row, code.count(*digits) as shift:
            half = (shift & DIGIT_BITS != 0).cast(U64) * size
            sources = [
                self.code.pointer_if(shift == 0, first, spare + (size - half))
                for first, spare in zip((self.source + row * size, numbered), spares)
            ]
            targets = [spare + half for spare in spares]
            result = results[self.indexed] + row * size
            targets[self.indexed] = self.code.pointer_if(
                keys.is_last(shift), result, targets[self.indexed]
            )
            self._sort_by_digit(sources, targets, size, shift, code.scratch(U32, DIGITS))

    @contextlib.contextmanager
    def _tiles(self, lane: Value) -> Iterator[tuple[Value, Value, _Arrays, Pointer]]:
        """For each tile of a chunk: its first column, its size, its arrays, and its counts."""
        row, number, _, count = (x.cast(U64) for x in self.keys.locate(lane.cast(U32)))
        with self.code.count(0, count, _TILE) as done:
            column = number * self.keys.chunk.cast(U64) + done
            arrays = [x + row * self.size + column for x in (self.source, self.order)]
            counts = self._counts(row).step(column.apply(Op.QUOTIENT, _TILE), DIGITS)
            yield column, (count - done).apply(Op.MIN, _TILE), arrays, counts

    def _counts(self, row: Value) -> Pointer:
        return self.code.buffer(Slot.COUNTS, U32).step(row * self.tiles, DIGITS)

    def count(self, lane: Value) -> None:
        """Sorts each tile by the digit, so that its keys move in runs."""
        row, shift = self.keys.locate(lane.cast(U32))[0].cast(U64), self.keys.shift
        with self._tiles(lane) as (column, count, (source, order), counts):
            numbered = self._numbered(column, select(shift == 0, count, 0))
            sources = source, self.code.pointer_if(shift == 0, numbered, order)
            targets = [x + row * self.size + column for x in (self.sorted_keys, self.sorted_order)]
            self._sort_by_digit(sources, targets, count, shift, counts)

    def move(self, lane: Value) -> None:
        code, keys, side = self.code, self.keys, self.side
        row, number, _, _ = (x.cast(U64) for x in keys.locate(lane.cast(U32)))
        starts, carried = code.scratch(U32, DIGITS), code.variable(row.cast(U32) * keys.size)
        with code.count(0, DIGITS, side) as digit:
            total, before = (code.variable(code.full(U32, side)) for _ in range(2))
            with code.count(0, self.tiles) as tile:
                found = (self._counts(row).step(tile, DIGITS) + digit).load(side)
                total.value += found
                before.value += select(tile * _TILE < number * keys.chunk.cast(U64), found, 0)
            (starts + digit).store(self._sums_before(total.value, carried) + before.value)
        with self._tiles(lane) as (_, _, (source, order), counts):
            done = code.variable(0)
            with code.count(0, DIGITS) as digit:
                start, length = starts[digit], counts[digit].cast(U64)
                with code.when(~(keys.is_last(keys.shift) & self.indexed)):
                    self._copy(self.sorted_keys + start, source + done.value, length)
                if self.indexed:
                    self._copy(self.sorted_order + start, order + done.value, length)
                starts[digit], done.value = start + length.cast(U32), done.value + length


_STAGES: dict[Stage, Callable[[_Sorter, Value], None]] = {
    Stage.COMPARE: _Sorter.compare,
    Stage.RADIX: _Sorter.radix,
    Stage.COUNT: _Sorter.count,
    Stage.MOVE: _Sorter.move,
}


def lower_sort(kernel: Kernel, target: Target, supports: Supports) -> Worker:
    _, dtype, _, sort, _ = kernel.instrs[-1]
    code = Worker(kernel, target, supports, cost=1 << 20)
    sorter = _Sorter(code, dtype, sort.indexed)
    with code.packets() as lane:
        _STAGES[sort.stage](sorter, lane)
    return code
