"""The RADIX stage of a SORT: a sort by the highest bits in which the keys differ, and so on within
each digit, until only a few keys are left to insert.

A long row is first split into buckets, at keys that are sampled from it, so that threads can share
the buckets and each fits in the cache. Every step keeps equal keys in their order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import Op
from jitcore.ir.sort import Launch, Plan, Slot, Sort, Stage
from jitcore.lowering.axes import pieces
from jitcore.lowering.code import U32, Index, Shuffle, Variable
from jitcore.lowering.cpu.worker import LINE, U64, Worker
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.sort_keys import Keys

WORTH = 3 << 12  # Keys that are worth a thread's while.
_CACHED = 1 << 16  # Keys that scratch memory has room for.
_BUCKETS, _SAMPLES = 256, 4  # The samples for each bucket.
_HEADER = 3  # For each bucket of a row: the words of its lowest ordinal, and its start.
_DIGIT_BITS, _FEW = 13, 24
_PENDING = 16 << _DIGIT_BITS  # A level of the recursion uses up at least 5 of 64 bits.
_GOLDEN = 0x9E3779B9  # Its multiples spread evenly, and follow no period of the keys.
_DIGIT = VarType.UInt16

_Arrays = Sequence[Pointer]
"""Keys and, if it is wanted, their order."""


class _Phase(IntEnum):
    """What a launch does, as its SHIFT says."""

    ROWS = 0  # Sorts whole rows.
    SAMPLE = 1  # Chooses the buckets of a row.
    COUNT = 2  # Finds the bucket of each key in a chunk.
    MOVE = 3
    FINISH = 4  # Sorts a bucket.


def plan(threads: int, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
    sort = Sort(Stage.RADIX, indexed)
    if size <= (_CACHED if rows >= threads else 2 * WORTH):
        each = -(-WORTH // size)
        return Plan.at_once(sort, -(-rows // each), each)
    chunk = min(max(-(-rows * size // (4 * threads)), WORTH), size)
    chunks = rows * -(-size // chunk)
    lanes = zip([*_Phase][1:], (rows, chunks, chunks, rows * _BUCKETS))
    launches = [Launch(sort, count, chunk, phase, phase != _Phase.MOVE) for phase, count in lanes]
    spare = -(-rows * size // 8) * 2 * (dtype.itemsize + 4 * indexed + _DIGIT.itemsize)
    return Plan(launches, spare + (rows * _HEADER + chunks) * _BUCKETS)


class _Sorter:
    """COUNTS has the spare arrays, and then a table for each row."""

    def __init__(self, code: Worker, dtype: VarType, indexed: bool) -> None:
        self.code, self.keys, self.indexed = code, Keys(dtype, code.argument), indexed
        keys, self.side, self.size = self.keys, code.side(U32), self.keys.size.cast(U64)
        dtypes = [keys.stored, U32][: 1 + indexed]
        self.source = code.buffer(Slot.KEYS, keys.stored)
        self.results = [code.buffer(Slot.SORTED_KEYS + i, x) for i, x in enumerate(dtypes)]
        # To sort some keys takes room for a copy of their arrays, and for their digits.
        self.cached = [code.scratch(x, _CACHED) for x in (*dtypes, _DIGIT)]
        self.tables, self.spares = code.buffer(Slot.COUNTS, U32), list[Pointer]()
        eights = pieces(keys.rows * keys.size, 8)
        for cached in self.cached:  # The same for a bucket that is too large, in whole words.
            self.spares.append(self.tables.view(cached.dtype))
            self.tables = self.tables.step(eights, 2 * cached.dtype.itemsize)
        self.counters = code.scratch(U32, 1 << _DIGIT_BITS)

    def _ordinal(self, bits: Value) -> Value:
        return self.keys.ordinal(bits.cast(self.keys.held))

    def _batches(self, count: Value) -> Iterator[tuple[Value, range]]:
        """Loops over some keys at a time, since a load may wait for the addresses of all stores."""
        whole = count & 2**64 - 8
        for first, stop, size in (self.code.index(0), whole, 8), (whole, count, 1):
            with self.code.count(first, stop, size) as i:
                yield i, range(size)

    def _vectors(self, count: Value) -> Iterator[Value]:
        """A loop over the vectors of at least one. The last may overlap the one before."""
        with self.code.count(0, count, self.side) as i:
            yield i.apply(Op.MIN, count - self.side)

    def _count(self, digits: Pointer, count: Value, counters: Pointer, size: Index) -> None:
        with self.code.count(0, size, self.side) as i:
            (counters + i).store(self.code.full(U32, self.side))
        for i, batch in self._batches(count):
            for digit in [(digits + i)[j] for j in batch]:
                counters[digit.cast(U64)] += 1

    def _sums_before(self, counts: Value, carried: Variable) -> Value:
        sums, zeros = counts, self.code.full(U32, self.side)
        for step in (1 << bit for bit in range(self.side.bit_length() - 1)):
            sums += self.code.permute(zeros, sums, range(self.side - step, 2 * self.side - step))
        sums += carried.value
        carried.value = sums[self.side - 1]
        return sums - counts

    def _distribute(
        self, sources: _Arrays, targets: _Arrays, count: Value, column: Value | None = None
    ) -> None:
        """Move keys to where the `counters` of their digits point. The last source is the digits.

        With a first `column`, the keys come straight from a long row, and their order starts there.
        """
        for i, batch in self._batches(count):
            *items, digits = ([(source + i)[j] for j in batch] for source in sources)
            if column is not None:
                items.append([column + i.cast(U32) + j for j in batch])
            places = []
            for digit in digits:
                places.append(self.counters[digit.cast(U64)])
                self.counters[digit.cast(U64)] = places[-1] + 1
            for target, values in zip(targets, items):
                for place, value in zip(places, values):
                    target[place] = value
                    if column is not None:  # No processor would follow so many streams by itself.
                        self.code.prefetch(target + place + LINE // target.dtype.itemsize)

    def _by_digit(
        self, arrays: _Arrays, spares: _Arrays, count: Value, pending: Pointer, start: Value
    ) -> None:
        """Sort by one digit, and add the runs that are still long to the `pending` ones."""
        code, side, counters, held = self.code, self.side, self.counters, self.keys.held
        first = code.splat(self._ordinal(arrays[0][0]), side)
        lows, highs = code.variable(first), code.variable(first)
        for i in self._vectors(count):
            ordinals = self._ordinal((arrays[0] + i).load(side))
            lows.value = lows.value.apply(Op.MIN, ordinals)
            highs.value = highs.value.apply(Op.MAX, ordinals)
        low, high = code.fold(Op.MIN, lows.value), code.fold(Op.MAX, highs.value)
        with code.when(low != high):
            bits = (65 - count.apply(Op.LZCNT)).apply(Op.MIN, _DIGIT_BITS).cast(held)
            shift = (held.bits - (high - low).apply(Op.LZCNT)).apply(Op.MAX, bits) - bits
            for i in self._vectors(count):
                items = [(array + i).load(side) for array in arrays]
                digits = self._ordinal(items[0]) - low >> shift
                for spare, item in zip(spares, [*items, digits.cast(_DIGIT)]):
                    (spare + i).store(item)
            size, carried = (high - low >> shift).cast(U64) + 1, code.variable(code.literal(U32, 0))
            self._count(spares[-1], count, counters, size)
            with code.count(0, size, side) as i:
                counts = (counters + i).load(side)
                (counters + i).store(self._sums_before(counts, carried))
                with code.each(code.ballot((counts > _FEW) & (shift != 0))) as j:
                    pending[0] = top = pending[0] + 2
                    pending[top] = start + (counters + i)[j]
                    pending[top + 1] = code.shuffle(counts, Shuffle.FROM, j)
            self._distribute(spares, arrays, count)

    def _insert(self, arrays: _Arrays, count: Value) -> None:
        code, highest = self.code, self.code.variable(self.code.literal(self.keys.held, 0))
        with code.count(0, count) as i:
            own = self._ordinal(arrays[0][i])
            with code.when(own < highest.value):
                items, place = [array[i] for array in arrays], code.variable(i)
                with code.repeat() as again:
                    place.value = at = place.value - 1
                    for array, item in zip(arrays, items):
                        (array + at)[1], array[at] = array[at], item
                    again((at > 0) & (self._ordinal(arrays[0][at.apply(Op.MAX, 1) - 1]) > own))
            highest.value = highest.value.apply(Op.MAX, own)

    def _sort(self, arrays: _Arrays, spares: _Arrays, count: Value) -> None:
        code, pending = self.code, self.code.scratch(U32, 2 * _PENDING)
        pending[0], pending[2], pending[3] = 2, 0, count.cast(U32)  # The top, and then the runs.
        with code.when(count > _FEW), code.repeat() as again:
            pending[0] = (top := pending[0]) - 2
            start, length = pending[top], pending[top + 1].cast(U64)
            self._by_digit([array + start for array in arrays], spares, length, pending, start)
            again(pending[0] != 0)
        self._insert(arrays, count)

    def _table(self, row: Value, position: Index) -> Pointer:
        """A word for each bucket: the header, and then the counts of each chunk."""
        chunks = pieces(self.keys.size, self.keys.chunk)
        return self.tables.step(row.cast(U32) * (chunks + _HEADER) + position, _BUCKETS)

    def _bucket(self, row: Value, number: Value) -> list[Value]:
        """Its first column, and its size."""
        place = self._table(row, _HEADER - 1) + number
        start, stop = place[0], select(number == _BUCKETS - 1, self.keys.size, place[1])
        return [start.cast(U64), (stop - start).cast(U64)]

    def _choose_buckets(self, row: Value, samples: Pointer) -> None:
        """A frequent key gets one of its own, since the next then starts just above it."""
        lowest = self._table(row, 0).view(self.keys.held)
        latest = self.code.variable(self._ordinal(samples[0]))
        with self.code.count(1, _BUCKETS) as i:
            above = latest.value.apply(Op.MAX, latest.value + 1)
            lowest[i] = latest.value = above.apply(Op.MAX, self._ordinal(samples[i * _SAMPLES]))

    def sort(self, lane: Value) -> None:
        """The three phases that sort: whole rows, the samples of a row, or a bucket."""
        code, keys, size = self.code, self.keys, self.size
        whole, samples = keys.shift == _Phase.ROWS, keys.shift == _Phase.SAMPLE
        copies, each = whole | samples, select(whole, keys.chunk.cast(U64), 1)
        first = select(copies, lane * each, lane // _BUCKETS)
        with code.count(first, (first + each).apply(Op.MIN, keys.rows.cast(U64))) as row:
            start, count = code.either(
                copies,
                lambda: [size.like(0), select(whole, size, _BUCKETS * _SAMPLES)],
                lambda: self._bucket(row, lane % _BUCKETS),
            )
            start += row * size
            arrays = [
                code.pointer_if(is_no_result, code.scratch(x.dtype, _CACHED), x + start)
                for is_no_result, x in zip((samples | whole & self.indexed, samples), self.results)
            ]
            with code.count(0, select(copies, count, 0)) as i:
                spread = (i.cast(U32) * _GOLDEN).cast(U64) * size >> 32
                items = (self.source + start)[select(whole, i, spread)], i.cast(U32)
                for array, item in zip(arrays, items):
                    array[i] = item
            fits = count <= _CACHED
            spares = [code.pointer_if(fits, a, b + start) for a, b in zip(self.cached, self.spares)]
            self._sort(arrays, spares, count)
            with code.when(samples):
                self._choose_buckets(row, arrays[0])

    def split(self, lane: Value) -> None:
        """The two phases that take a chunk of a row."""
        code, keys, side = self.code, self.keys, self.side
        row, number, chunks, length = keys.locate(lane.cast(U32))
        column, count = number * keys.chunk, length.cast(U64)
        source, digits = (x + (row * keys.size + column) for x in (self.source, self.spares[-1]))
        with code.when(keys.shift == _Phase.COUNT):
            lowest = self._table(row, 0).view(keys.held)
            for i, batch in self._batches(count):
                ordinals = [self._ordinal((source + i)[j]) for j in batch]
                found = [code.index(0)] * len(batch)
                for bit in reversed(range(_BUCKETS.bit_length() - 1)):
                    found = [
                        x + (((lowest + x)[1 << bit] <= key).cast(U64) << bit)
                        for x, key in zip(found, ordinals)
                    ]
                for j, x in enumerate(found):
                    (digits + i)[j] = x.cast(_DIGIT)
            self._count(digits, count, self._table(row, number + _HEADER), _BUCKETS)
        with code.when(keys.shift == _Phase.MOVE):
            carried = code.variable(code.literal(U32, 0))
            with code.count(0, _BUCKETS, side) as i:
                total, before = (code.variable(code.full(U32, side)) for _ in range(2))
                with code.count(0, chunks) as chunk:
                    counts = (self._table(row, chunk + _HEADER) + i).load(side)
                    total.value += counts
                    before.value += select(chunk < number, counts, 0)
                starts = self._sums_before(total.value, carried)
                (self.counters + i).store(starts + before.value)
                (self._table(row, _HEADER - 1) + i).store(starts, number == 0)
            targets = [result + row * keys.size for result in self.results]
            self._distribute((source, digits), targets, count, column)


def write(code: Worker, lane: Value, dtype: VarType, indexed: bool) -> None:
    sorter = _Sorter(code, dtype, indexed)
    splits = (sorter.keys.shift == _Phase.COUNT) | (sorter.keys.shift == _Phase.MOVE)
    code.either(splits, lambda: sorter.split(lane), lambda: sorter.sort(lane))
