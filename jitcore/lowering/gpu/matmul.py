"""MATMUL: a block computes one tile, and each of its eight warps 16 rows of that.

The operands pass through shared memory in slabs along k, which are copied ahead asynchronously.
A slab is 128 lines of 128 bytes, in the orientation that the matrix has in memory. The 16-byte
pieces of line i are permuted by XOR with i % 8: that avoids bank conflicts, and `wgmma` knows it.
"""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.gemm import SIDE, Field
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import TILE, Op, Vote
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32, Index
from jitcore.lowering.gpu import mma
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import Words
from jitcore.lowering.memory import Mode, Pointer, Space

_LINE = 128


class _Operand(NamedTuple):
    """A or B. Its *outer* axis is the one that the result keeps."""

    source: Pointer
    step: Value
    size: Value  # Of the outer axis.
    along_k: bool  # Whether k is the contiguous axis.
    slabs: Pointer


class _Tile:
    def __init__(self, block: Block, instr: Instr) -> None:
        self.block, self.dtype, self.gemm = block, instr.dtype, instr.attr
        self.depth, self.piece = _LINE // self.dtype.itemsize, 16 // self.dtype.itemsize
        self.stages = min(3, block.target.shared_bytes // (2 * SIDE * _LINE))
        row = block.buffer(0, U32, Space.READ_ONLY).step(block.number, len(Field))
        self.fields = fields = [row[field] for field in Field]
        self.a, self.b = (
            _Operand(
                self._start(start, Space.READ_ONLY),
                fields[step],
                fields[size],
                along_k,
                block.shared(self.dtype, self.stages * SIDE * self.depth, 1024),
            )
            for start, step, size, along_k in (
                (Field.A, Field.A_STEP, Field.ROWS, not self.gemm.a_transposed),
                (Field.B, Field.B_STEP, Field.COLS, self.gemm.b_transposed),
            )
        )
        self.totals = block.variable(block.full(self.dtype.wide, SIDE // 2))

    def _start(self, matrix: Field, space: Space) -> Pointer:
        slot = self.fields[Field.SLOT] + (matrix - Field.A)
        return self.block.buffer(slot, self.dtype, space) + self.fields[matrix]

    def compute(self) -> None:
        block, ahead = self.block, max(1, self.stages - 1)
        slabs = (self.fields[Field.DEPTH] + (self.depth - 1)) // self.depth
        for first in range(ahead):
            self._fetch(block.index(first))
        with block.count(0, slabs, 1, Vote.BLOCK) as slab:
            block.await_copies(self.a.slabs, self.b.slabs, but=ahead - 1)
            asynchronous = mma.by_warpgroups(block.target, block.warps, self.dtype)
            (self._by_warpgroups if asynchronous else self._by_warps)(slab)
            self._fetch(slab + ahead)
        block.await_copies(self.a.slabs, self.b.slabs)
        self._finish()

    def _stage(self, operand: _Operand, slab: Value) -> Pointer:
        return operand.slabs.step(slab % self.stages, SIDE * self.depth)

    def _fetch(self, slab: Value) -> None:
        """Start copying a slab of each operand. What lies outside the matrix becomes 0."""
        block, depth = self.block, self.fields[Field.DEPTH]
        line, k = block.thread // 8, slab * self.depth
        within = block.thread % 8 * self.piece
        for operand in self.a, self.b:
            pieces = []
            place = self._stage(operand, slab) + self._twisted(line, within)
            for first in range(0, SIDE, 32):
                row, col, rows, cols = line + first, k + within, operand.size, depth
                if not operand.along_k:
                    row, col = k + row % self.depth, row // self.depth * self.depth + within
                    rows, cols = cols, rows
                left = (cols - col.apply(Op.MIN, cols)).apply(Op.MIN, self.piece)
                source = operand.source + (row * operand.step + col)
                pieces.append((place + first * self.depth, source, select(row < rows, left, 0)))
            ragged = block.index(1) == 1
            if block.target.sm >= 80:
                bits = operand.source.address.cast(U32) | operand.step * self.dtype.itemsize
                with block.when(~(ragged := bits % 16 != 0), Vote.BLOCK):
                    for target, source, count in pieces:
                        block.start_copy(target, source, count)
            with block.when(ragged, Vote.BLOCK):
                for target, source, count in pieces:
                    loaded = [(source + i).load(when=count > i) for i in range(self.piece)]
                    target.store(block.pack(loaded))
        block.commit_copies()

    def _twisted(self, line: Value, col: Value) -> Value:
        return line * self.depth + (col ^ line % 8 * self.piece)

    def _at(self, operand: _Operand, slab: Value, outer: Value, k: Value) -> Pointer:
        if not operand.along_k:
            outer, k = outer // self.depth * self.depth + k, outer % self.depth
        return self._stage(operand, slab) + self._twisted(outer, k)

    def _by_warpgroups(self, slab: Value) -> None:
        def part(operand: _Operand, outer: Index, k: int) -> mma.Descriptor:
            start = self._stage(operand, slab).step(outer, self.depth)
            start += k if operand.along_k else k * self.depth
            return mma.Descriptor.of(start, 64 * _LINE, TILE * _LINE, not operand.along_k, 1)

        rows = self.block.warp // 4 * 64
        steps = [(part(self.a, rows, k), part(self.b, 0, k)) for k in range(0, self.depth, 16)]
        self.block.barrier()
        with mma.warpgroup(self.block):
            for a, b in steps:
                mma.add_async(self.totals, a, b)

    def _by_warps(self, slab: Value) -> None:
        block, lane = self.block, self.block.lane
        multiplier = mma.Multiplier(block, self.dtype)

        def tiles(operand: _Operand, outer: Value, k: Value) -> list[Value]:
            if self.dtype.bits == 16 and block.target.sm >= 75:
                row, across = (lane % 8, lane & 8) if operand.along_k else (0, lane % 16)
                start = self._at(operand, slab, outer + row, k + across)
                place = start.place(Mode.READ, not operand.along_k)
                both = block.emit(Op.FETCH_TILES, self.dtype, (start.address,), place, 4)
                return [both[:2], both[2:]]
            cols = ([k + (lane % 4 * 2 + (first + i)) for i in range(2)] for first in (0, TILE))
            row = outer + lane // 4
            return [block.pack([self._at(operand, slab, row, k)[0] for k in x]) for x in cols]

        with block.count(0, self.depth, 16) as k:
            rows = (block.warp * 16 + first for first in (0, TILE))
            top, bottom = (multiplier.left(tiles(self.a, row, k)) for row in rows)
            totals, results = self.totals.value, []
            for j in range(SIDE // TILE):
                b = multiplier.right(tiles(self.b, block.index(TILE * j), k))
                results.append(multiplier.add(totals[4 * j : 4 * j + 4], top, bottom, b))
            self.totals.value = block.pack(results)

    def _finish(self) -> None:
        """Add the bias, round, and store."""
        block, fields = self.block, self.fields
        bias, result = self._start(Field.BIAS, Space.READ_ONLY), self._start(Field.C, Space.GLOBAL)
        top, left = block.warp * 16 + block.lane // 4, block.lane % 4 * 2
        for position, total in enumerate(self.totals.value):
            row, across = top + (position & 2) * 4, position // 4 * TILE + position % 2
            inside = (row < fields[Field.ROWS]) & (left + across < fields[Field.COLS])
            if self.gemm.biased:
                line = bias + row * fields[Field.BIAS_ROW_STEP]
                place = line + (left + across) * fields[Field.BIAS_COL_STEP]
                total += place.load(when=inside).cast(total.dtype)
            place = result + (row * fields[Field.C_STEP] + left) + across
            place.store(total.cast(self.dtype), inside)


def program(kernel: Kernel, target: Target, supports: Supports) -> Block:
    block = Block(target, supports, Words(kernel.buffers, kernel.arguments, 0), 256)
    block.facts["round"] = 1
    _Tile(block, kernel.instrs[-1]).compute()
    return block
