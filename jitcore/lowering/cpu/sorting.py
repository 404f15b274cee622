"""SORT on a CPU: a sorting network with a row in each SIMD lane, or else a radix sort."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.ir.sort import Plan, Slot, Sort, Stage
from jitcore.lowering.code import U32
from jitcore.lowering.cpu import radix_sort
from jitcore.lowering.cpu.blocks import transposed
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Worker
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.sort_keys import Keys

_LONGEST_COMPARED = 1 << 15

_Arrays = Sequence[Pointer]
"""Keys, and their order."""


def plan(target: Target, threads: int, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
    side = target.vector_bytes // dtype.wide.itemsize
    # Both are about the cycles for a key.
    network = math.log2(size) ** 2 * (0.8 if indexed else 0.27) / min(max(rows / threads, 1), side)
    radix = 5.5 * min(dtype.itemsize, 3) + 400 / size
    if size <= _LONGEST_COMPARED and network < radix:
        each = -(-radix_sort.WORTH // (size * side)) * side
        return Plan.at_once(Sort(Stage.COMPARE, indexed), -(-rows // each), each)
    return radix_sort.plan(threads, rows, size, dtype, indexed)


class _Sorter:
    def __init__(self, code: Worker, dtype: VarType, indexed: bool) -> None:
        self.code, self.keys, self.indexed = code, Keys(dtype, code.argument), indexed
        self.side, self.size = code.side(self.keys.held), self.keys.size.cast(U64)
        self.source = code.buffer(Slot.KEYS, self.keys.stored)
        self.sorted_keys = code.buffer(Slot.SORTED_KEYS, self.keys.stored)
        self.sorted_order = code.buffer(Slot.SORTED_ORDER, U32)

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

        start = lane * (each := keys.chunk.cast(U64))
        stop = (start + each).apply(Op.MIN, keys.rows.cast(U64))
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


def program(kernel: Kernel, target: Target, supports: Supports) -> Worker:
    _, dtype, _, (stage, indexed, _), _ = kernel.instrs[-1]
    code = Worker(kernel, target, supports, cost=1 << 20)
    with code.packets() as lane:
        if stage is Stage.COMPARE:
            _Sorter(code, dtype, indexed).compare(lane)
        else:
            radix_sort.write(code, lane, dtype, indexed)
    return code
