"""Float16 products on tensor cores.

A warp's 32 vectors are the rows of a matrix X, and the product is X A^T. Its result has the layout
of its operand, so layers chain without moving data.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from jitcore.backends.cuda.assembly import Assembly, braces
from jitcore.backends.cuda.context import Context
from jitcore.backends.cuda.panels import blocks_in
from jitcore.backends.cuda.resources import Weights, is_converged
from jitcore.backends.cuda.vectors import FRAGMENTS, HALF, Block, Vectors
from jitcore.backends.cuda.weights import Staging
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE

_WGMMA_BLOCKS = 16  # Of the result, in one instruction.


def mma(asm: Assembly, total: list[str], top: list[str], bottom: list[str], b: list[str]) -> None:
    """Add to a 16 x 8 tile the product of two rows of 8 x 8 tiles with a column of them.

    The tile is two registers of Float16 pairs, or four of Float32.
    """
    kind, k = "f16" if len(total) == 2 else "f32", 0
    while k < len(b):
        steps = range(k, min(len(b), k + (2 if asm.target.sm >= 80 else 1)))
        name = f"mma.sync.aligned.m16n8k{TILE * len(steps)}.row.col.{kind}.f16.f16.{kind}"
        a = braces(row[i] for i in steps for row in (top, bottom))
        asm.do(name, braces(total), a, braces(b[i] for i in steps), braces(total))
        k = steps.stop


def descriptor(
    asm: Assembly, address: str, offset: int, leading: int, stride: int, flags: int = 0
) -> str:
    """A matrix in shared memory, for `wgmma`: its address and two steps, in units of 16 bytes."""
    low = asm.u32("add", asm.u32("shr", address, 4), (offset >> 4) + (leading >> 4 << 16))
    return asm.make("b64", "mov.b64", braces((low, asm.copy(stride >> 4 | flags, "b32"))))


def moved(asm: Assembly, matrix: str, nbytes: int) -> str:
    """The `descriptor` of a matrix further on."""
    return asm.make("b64", "add.s64", matrix, nbytes >> 4)


@contextlib.contextmanager
def warpgroup(asm: Assembly, columns: int, sums: str) -> Iterator[str]:
    """Products of 64 x 16 by 16 x `columns` that four warps compute together. Gives their name."""
    asm.do("wgmma.fence.sync.aligned")
    yield f"wgmma.mma_async.sync.aligned.m64n{columns}k16.{sums}.f16.f16"
    asm.do("wgmma.commit_group.sync.aligned")
    asm.do("wgmma.wait_group.sync.aligned", 0)


class Products:
    def __init__(self, context: Context, vectors: Vectors, staging: Staging) -> None:
        self.context, self.asm, self.vectors, self.staging = context, context.asm, vectors, staging

    def _operand(self, value: int) -> list[list[str]]:
        """The tiles of X, by row. Padding is zeroed, since zero times NaN would be NaN."""
        asm, vectors = self.asm, self.vectors
        blocks = [[pair[0] for pair in block] for block in vectors.blocks(value, FRAGMENTS)]
        if used := self.context.instrs[value].length % TILE:
            edge = asm.make(
                "b32", "selp.b32", 0xFFFF * (used % 2), 0, asm.test("eq", vectors.t, used // 2)
            )
            mask = asm.make("b32", "selp.b32", -1, edge, asm.test("lt", vectors.t, used // 2))
            blocks[-1] = [asm.u32("and", word, mask) for word in blocks[-1]]
        return [list(row) for row in zip(*blocks)]

    def _start(self, instr: Instr, n: int, cleared: bool = True) -> list[list[str]]:
        """The two accumulators of block `n`, for lanes 0 to 15 and 16 to 31, holding the bias."""
        asm, vectors = self.asm, self.vectors
        if len(instr.args) == 3:
            new = functools.partial(asm.copy, 0) if cleared else asm.register
            pairs = [[new("b32") for _ in range(1 + instr.attr.wide)] for _ in range(4)]
        elif instr.attr.wide:
            halves = map(vectors.halves, vectors.block(instr.args[3], FRAGMENTS, n))
            pairs = [[asm.make("b32", "cvt.f32.f16", half) for half in pair] for pair in halves]
        else:
            pairs = [[asm.copy(word)] for (word,) in vectors.block(instr.args[3], FRAGMENTS, n)]
        return [pairs[0] + pairs[1], pairs[2] + pairs[3]]

    def _finish(self, totals: list[list[str]]) -> Block:
        registers = [register for total in totals for register in total]
        if len(registers) == 4:
            return [(register,) for register in registers]
        halves = [self.asm.make("b16", "cvt.rn.f16.f32", register) for register in registers]
        return [self.vectors.pair(HALF, *halves[i : i + 2]) for i in range(0, 8, 2)]

    def matvec(self, value: int, instr: Instr) -> None:
        converged = is_converged(self.context.kernel, self.context.placement.scopes[value])
        with self.staging.visiting(Weights.of(instr), converged):
            blocks = self._blocks(instr, converged)
        self.vectors.release()
        self.vectors.define(value, FRAGMENTS, blocks)

    def _blocks(self, instr: Instr, converged: bool) -> list[Block]:
        context, x, count = self.context, self._operand(instr.args[2]), blocks_in(instr.length)
        staged = Weights.of(instr) in self.staging.addresses
        blocks: list[Block] = []
        if context.target.wgmma and context.resources.warps % 4 == 0 and converged and staged:
            for first in range(0, count, _WGMMA_BLOCKS):
                blocks += self._by_warpgroup(
                    instr, x, range(first, min(count, first + _WGMMA_BLOCKS))
                )
        else:
            for n in range(count):
                totals, tiles = self._start(instr, n), self.staging.row_of_tiles(instr, n)
                for half, total in enumerate(totals):
                    mma(self.asm, total, x[2 * half], x[2 * half + 1], tiles)
                blocks.append(self._finish(totals))
        return blocks

    def _by_warpgroup(self, instr: Instr, x: list[list[str]], part: range) -> list[Block]:
        """Four warps multiply together, and read the matrix from shared memory only once."""
        asm, (transposed, n_step, k_step) = self.asm, self.staging.steps(instr)
        x = [[*row, asm.copy(0, "b32")] if len(row) % 2 else row for row in x]
        totals = [self._start(instr, n, cleared=False) for n in part]
        address = self.staging.addresses[Weights.of(instr)]
        first = descriptor(asm, address, part.start * n_step, k_step, n_step)
        descriptors = [moved(asm, first, k * k_step) for k in range(0, len(x[0]), 2)]
        with warpgroup(asm, TILE * len(part), "f32" if instr.attr.wide else "f16") as name:
            for step, matrix in enumerate(descriptors):
                for half in range(2):
                    result = braces(register for total in totals for register in total[half])
                    a = braces(x[2 * half + h][2 * step + k] for k in range(2) for h in range(2))
                    adds = step > 0 or len(instr.args) > 3
                    asm.do(name, result, a, matrix, int(adds), 1, 1, int(transposed))
        return [self._finish(total) for total in totals]
