"""A factor of MATMUL on its way from global memory, through shared memory, to the tensor cores.

A slab has 128 bytes of the factor along k, in the orientation that it has in memory. The *outer*
axis is the other one. It consists of lines of 128 bytes, in panels side by side if k runs down. The
16-byte pieces of a line are permuted by an XOR, which avoids bank conflicts. `wgmma` knows it.
"""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.lowering.code import U32, Index
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.mma import Descriptor
from jitcore.lowering.memory import Mode, Pointer, Space

LINE = 128


class Slab:
    def __init__(self, block: Block, dtype: VarType, outer: int, along_k: bool) -> None:
        self.block, self.dtype, self.along_k = block, dtype, along_k
        self.width, self.piece = LINE // dtype.itemsize, 16 // dtype.itemsize
        self.lines = outer if along_k else max(outer, self.width)
        self.size = self.lines * self.width
        self._address = block.variable(block.literal(VarType.UInt64, 0))
        self._step, self._outer = block.variable(0), block.variable(0)

    def aim(self, source: Pointer, step: Value, outer: Value) -> None:
        """Have the next slabs come from a matrix with so many elements between its rows."""
        self._address.value, self._step.value, self._outer.value = source.address, step, outer

    def _at(self, start: Pointer, line: Value, lines: int, col: Value) -> Pointer:
        """An element of line `line + lines`. Where it can, that sum is left to the instruction."""
        period = TILE if self.along_k or self.dtype.bits == 16 else self.width
        line += lines % period
        twist = line % TILE if period == TILE else line % period // (period // 4) * 2
        within = line * self.width + (col ^ twist * self.piece)
        return start + within + (lines - lines % period) * self.width

    def fill(self, start: Pointer, depth: Value) -> None:
        """Start copying the next slab, of a matrix that has `depth` left. Zeros come after it."""
        block, step, outer = self.block, self._step.value, self._outer.value
        source = Pointer(self._address.value, self.dtype, Space.READ_ONLY)
        rows, cols = (outer, depth) if self.along_k else (depth, outer)

        def copy(unit: int) -> None:
            per_line = self.width // unit
            line, col = block.thread // per_line, block.thread % per_line * unit
            row, left = line, col
            if not self.along_k and block.threads // per_line > self.width:
                row, left = line % self.width, line // self.width * self.width + col
            first = source + (row * step + left)
            below, beside = rows - row.apply(Op.MIN, rows), cols - left.apply(Op.MIN, cols)
            stores = []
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
        is_aligned = (source.address.cast(U32) % 16 | odd % self.piece) == 0
        smallest = max(4 // self.dtype.itemsize, 1)
        block.either(is_aligned, lambda: copy(self.piece), lambda: copy(smallest), Vote.BLOCK)
        following = source.step(block.opaque(block.index(1)) if self.along_k else step, self.width)
        self._address.value = following.address

    def descriptors(self, start: Pointer, outer: Index) -> list[Descriptor]:
        """The slab from a multiple of 64 on its outer axis, for each `wgmma` along k."""
        first = Descriptor.of(
            start.step(outer, self.width), 64 * LINE, TILE * LINE, not self.along_k, 1
        )
        return [first.moved(i * (32 if self.along_k else 16 * LINE)) for i in range(4)]

    def tiles(self, start: Pointer, outer: Value, count: int, half: Value) -> list[list[Value]]:
        """For each 8 of so many positions on the outer axis, the tiles of one half of k.

        The order of k is free, as both factors agree on it. Wide types have one without conflicts.
        """
        block, lane, piece, found = self.block, self.block.lane, self.piece, []
        by_rows = self.dtype.bits == 16 and block.target.sm >= 75
        k = (lane % 4 * 2 + half) * piece
        if by_rows:
            k = half * 32 + (lane & 24 if self.along_k else lane)
        outer += (lane % TILE if self.along_k else 0) if by_rows else lane // 4
        for first in range(0, count, TILE):
            place = self._at(start, outer, first, k)
            if not self.along_k:
                position = outer + first % self.width
                line = position // self.width * self.width + k
                place = self._at(start, line, first - first % self.width, position % self.width)
            if by_rows:
                access = place.place(Mode.READ, not self.along_k)
                row = block.emit(Op.FETCH_TILES, self.dtype, (place.address,), access, piece)
            elif self.along_k:
                row = place.load(piece)
            elif self.dtype.bits > 16:
                row = block.pack([place[i * self.width] for i in range(piece)])
            else:
                row = block.pack(
                    [
                        self._at(
                            start, line + i, first - first % self.width, position % self.width
                        )[0]
                        for i in range(piece)
                    ]
                )
            found.append([row[i : i + 2] for i in range(0, piece, 2)])
        return found
