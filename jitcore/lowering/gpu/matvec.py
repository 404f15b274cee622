"""Products of a matrix with each lane's vector.

A warp's 32 vectors are the rows of a matrix X, and the product is X A^T. Its result has the layout
of its operand, so layers chain without moving data. It is computed in chunks of some blocks.
"""

from __future__ import annotations

import functools

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE
from jitcore.lowering.code import U32, Index, Variable
from jitcore.lowering.gpu import mma, tiles
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.gpu.resources import is_converged
from jitcore.lowering.gpu.vectors import FRAGMENTS, Vectors
from jitcore.lowering.gpu.weights import Staged, Staging


class Products:
    """Lowers the MATVECs of a kernel."""

    def __init__(self, context: Context, vectors: Vectors, staging: Staging) -> None:
        self.context, self.vectors, self.staging = context, vectors, staging

    def matvec(self, value: int, instr: Instr) -> None:
        context = self.context
        converged = is_converged(context.kernel, context.placement.scopes[value])
        product = _Product(self, instr, converged)
        size = context.resources.chunk(context.block.target, instr)
        if streamed := converged and self.staging.streamable(instr):
            size = min(size, streamed)
        self.vectors.define_product(value, functools.partial(product.chunk, bool(streamed)), size)


class _Product:
    """The code of one MATVEC."""

    def __init__(self, owner: Products, instr: Instr, converged: bool) -> None:
        self.block, self.vectors, self.staging = owner.context.block, owner.vectors, owner.staging
        self.instr, self.x = instr, instr.args[2]
        self.multiplier = mma.Multiplier(self.block, instr.dtype, instr.attr.approximate)
        self.sums = mma.sums(self.block.target, instr.dtype, instr.attr.wide)
        self.together = converged and mma.by_warpgroups(
            self.block.target, self.block.warps, instr.dtype
        )
        # A short operand is read now, and not in the loop that a long result will be made in.
        self.short = [] if self.vectors.is_long(self.x) else self.vectors.blocks(self.x, FRAGMENTS)

    def _operand(self, first: Index, count: int) -> list[list[Value]]:
        """Some tiles of X, by row. Padding is zeroed, since zero times NaN would be NaN."""
        block, length = self.block, self.instr.attr.matrix.cols.size
        if self.short and isinstance(first, int):
            blocks = self.short[first : first + count]
        else:
            blocks = self.vectors.blocks(self.x, FRAGMENTS, first, count)
        if isinstance(first, int) and TILE * (first + count) > length:
            even, odd = (block.lane % 4 * 2 + i < length % TILE for i in range(2))
            if self.instr.dtype.bits == 16:
                bits = select(odd, block.index(2**32 - 1), select(even, block.index(0xFFFF), 0))
                blocks[-1] = block.regroup(block.regroup(blocks[-1], U32) & bits, self.instr.dtype)
            else:
                blocks[-1] = select(block.pack([even, odd] * 4), blocks[-1], 0)
        return [list(row) for row in zip(*map(tiles.split, blocks))]

    def _start(self, first: Index, count: int) -> list[Value]:
        """The sums of a chunk for lanes 0 to 15 and 16 to 31, holding the bias."""
        if len(self.instr.args) == 3:
            return [self.block.full(self.sums, 4 * count)] * 2
        bias = [
            x.cast(self.sums)
            for x in self.vectors.blocks(self.instr.args[3], FRAGMENTS, first, count)
        ]
        return [self.block.pack([x[half : half + 4] for x in bias]) for half in (0, 4)]

    def chunk(self, streams: bool, first: Index, count: int) -> list[Value]:
        """Compute so many blocks of the result, from `first` on."""
        staged = self.staging.chunk(self.instr, first, count, streams)
        totals = list(map(self.block.variable, self._start(first, count)))
        if staged and self.together:
            self._by_warpgroup(staged, totals)
        else:
            self._by_warp(staged, totals, first, count)
        self.vectors.run_deferred()
        sums = [total.value for total in totals]
        blocks = (self.block.pack([x[4 * n : 4 * n + 4] for x in sums]) for n in range(count))
        return [block.cast(self.instr.dtype) for block in blocks]

    def _by_warp(
        self, staged: Staged | None, totals: list[Variable], first: Index, count: int
    ) -> None:
        """Multiply with `mma`. A short 16-bit operand is used as it is, and any other is prepared a
        few tiles at a time."""
        block, multiplier, halves = self.block, self.multiplier, self.instr.dtype.bits == 16
        quick = multiplier.instructions and not multiplier.splits
        depth = (halves and len(self.short)) or 4 if quick else 2
        for k, size in self.vectors.chunks(self.x, depth, ahead=True):
            x = list(map(multiplier.left, self._operand(k, size)))
            sums = [[x[4 * n : 4 * n + 4] for n in range(count)] for x in (t.value for t in totals)]
            for n in range(count):
                if staged:
                    start = staged.first.step(k, staged.k_step) + n * staged.n_step
                    row = tiles.load(block, start, size, staged.k_step, staged.transposed)
                else:
                    row = [
                        self.staging.from_global(self.instr, first + n, k + i) for i in range(size)
                    ]
                weights = multiplier.right(row)
                for half, found in enumerate(sums):
                    found[n] = multiplier.add(found[n], x[2 * half], x[2 * half + 1], weights)
            for total, found in zip(totals, sums):
                total.value = block.pack(found)

    def _by_warpgroup(self, staged: Staged, totals: list[Variable]) -> None:
        """Multiply with `wgmma`: four warps work together, and read the matrix only once."""
        block, (first, n_step, k_step, transposed) = self.block, staged
        adds = len(self.instr.args) > 3 or not self.short
        for k, size in self.vectors.chunks(self.x, 16 if self.short else 8, ahead=True):
            x = [[*row, block.full(first.dtype, 2)] for row in self._operand(k, size)]
            matrix = mma.Descriptor.of(first.step(k, k_step), 2 * k_step, 2 * n_step, transposed)
            steps = [
                (total, block.pack([x[2 * half + h][i + j] for j in range(2) for h in range(2)]),
                 matrix.moved(2 * k_step * i), adds or i > 0)
                for i in range(0, size, 2)
                for half, total in enumerate(totals)
            ]  # fmt: skip
            with mma.in_background(block):
                for step in steps:
                    mma.add_async(*step)
