"""A factor of MATMUL on its way from global memory, through shared memory, to the tensor cores.

A slab has 128 bytes of the factor along k, in the orientation that it has in memory. The *outer*
axis is the other one. It consists of lines of 128 bytes, in panels side by side if k runs down. The
16-byte pieces of line i are permuted by XOR with i % 8, which avoids bank conflicts.
"""

from __future__ import annotations

import itertools

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import LINE
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.lowering.code import U32
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.pointers import Mode, Pointer, Space
from jitcore.lowering.tiles import Strided


class Slab:
    def __init__(self, block: Block, dtype: VarType, outer: int, along_k: bool) -> None:
        self.block, self.dtype, self.along_k = block, dtype, along_k
        self.width, self.piece = LINE // dtype.itemsize, 16 // dtype.itemsize
        self.lines = outer if along_k else max(outer, self.width)
        self.size = self.lines * self.width
        self._address = block.variable(block.literal(VarType.UInt64, 0))
        self._step, self._outer = block.variable(0), block.variable(0)

    def aim(self, matrix: Strided, outer: Value) -> None:
        """Have the next slabs come from a matrix whose `outer` rows run along k."""
        self._address.value, self._outer.value = matrix.at(0, 0).address, outer
        self._step.value = matrix.down if self.along_k else matrix.across

    def _next(self, depth: Value) -> tuple[Pointer, Value, Value, Value]:
        """Where the next slab starts, its step, and the rows and columns that exist from there."""
        source = Pointer(self._address.value, self.dtype, Space.READ_ONLY)
        step, outer = self._step.value, self._outer.value
        moved = source.address + LINE if self.along_k else source.step(step, self.width).address
        self._address.value = moved
        return (source, step, outer, depth) if self.along_k else (source, step, depth, outer)

    def _at(self, start: Pointer, line: Value, lines: int, col: Value) -> Pointer:
        """An element of line `line + lines`. Where it can, that sum is left to the instruction."""
        line += lines % TILE
        within = line * self.width + (col ^ line % TILE * self.piece)
        return start + within + (lines - lines % TILE) * self.width

    def copy(self, start: Pointer, depth: Value) -> None:
        """All threads start copying the next slab. Zeros come after the `depth` that is left."""
        block, (source, step, rows, cols) = self.block, self._next(depth)

        def by_units(unit: int) -> None:
            per_line = self.width // unit
            row, left = line, col = block.thread // per_line, block.thread % per_line * unit
            if not self.along_k and block.threads // per_line > self.width:
                row, left = line % self.width, line // self.width * self.width + col
            first, stores = source + (row * step + left), []
            below, beside = rows - row.apply(Op.MIN, rows), cols - left.apply(Op.MIN, cols)
            for lines in range(0, self.lines, block.threads // per_line):
                down = lines if self.along_k else lines % self.width
                across = lines - down
                count = (beside - beside.apply(Op.MIN, across)).apply(Op.MIN, unit)
                count = select(below > down, count, 0)
                target, origin = self._at(start, line, lines, col), first.step(step, down) + across
                if block.target.sm >= 80 and (unit == self.piece or self.dtype.bits > 16):
                    block.start_copy(target, origin, count, unit * self.dtype.itemsize)
                elif unit == self.piece:
                    stores.append((target, origin.load(unit, count > 0)))
                else:
                    elements = [(origin + i).load(when=count > i) for i in range(unit)]
                    stores.append((target, block.pack(elements)))
            for target, value in stores:
                target.store(value)

        # Without asynchronous copies, a piece can be read only as a whole.
        odd = step | (cols if block.target.sm < 80 else 0)
        aligned = (source.address.cast(U32) % 16 | odd % self.piece) == 0
        smallest = max(4 // self.dtype.itemsize, 1)
        block.either(aligned, lambda: by_units(self.piece), lambda: by_units(smallest), Vote.BLOCK)

    def _element(self, start: Pointer, outer: Value, further: int, k: Value, later: int) -> Pointer:
        """The element at `outer + further` on the outer axis, and at `k + later`."""
        if self.along_k:
            return self._at(start, outer, further, k + later)
        outer += further % self.width
        line, lines = outer // self.width * self.width + k, further - further % self.width
        return self._at(start, line, lines + later, outer % self.width)

    def pair(self, start: Pointer, outer: Value, further: int, k: Value, later: int = 0) -> Value:
        """Two elements that are adjacent along k, from an even position on."""
        if self.along_k:
            return self._element(start, outer, further, k, later).load(2)
        places = (self._element(start, outer, further, k, later + i) for i in range(2))
        return self.block.pack([place.load() for place in places])

    def tiles(
        self, start: Pointer, outer: Value, count: int, half: Value, is_left: bool
    ) -> list[list[Value]]:
        """For each 8 of so many positions on the outer axis, the tiles of one half of k."""
        block, lane, middle = self.block, self.block.lane, self.width // 2
        if not self.dtype.is_half:
            # Both factors have the same order of k. This one has no bank conflicts.
            row, k = outer + lane // 4, lane % 4 * 2 + (half * middle ^ lane % 4 * TILE & middle)
            firsts, steps = range(0, count, TILE), range(0, middle, TILE)
            return [[self.pair(start, row, first, k, step) for step in steps] for first in firsts]
        # Loading in the order of an instruction's registers saves moving them each time.
        down, along = (lane & 8, lane // 2 & 8) if is_left else (lane // 2 & 8, lane & 8)
        down, along = (down + lane % 8, along) if self.along_k else (down, along + lane % 8)
        rows: list[list[Value]] = [[] for _ in range(0, count, TILE)]
        for first, step in itertools.product(range(0, count, 2 * TILE), range(0, middle, 2 * TILE)):
            place = self._element(start, outer + down, first, half * middle + along, step)
            access = place.place(Mode.READ, not self.along_k)
            four = block.emit(Op.FETCH_TILES, self.dtype, (place.address,), access, 8)
            for i in range(4):
                rows[first // TILE + (i % 2 if is_left else i // 2)].append(four[2 * i : 2 * i + 2])
        return rows
