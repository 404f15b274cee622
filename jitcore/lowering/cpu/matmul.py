"""MATMUL: a thread takes one tile at a time. Slabs of A and B are staged as dense rows of the wide
type, whatever their own type and layout, for the register-blocked loop of `blocks.py`."""

from __future__ import annotations

from jitcore.ir.builder import Value
from jitcore.ir.gemm import A, B, Form
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.blocks import multiply_add, transposed
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Worker
from jitcore.lowering.memory import Pointer
from jitcore.lowering.tiles import Strided, Tile

_SLAB = 128  # Of the depth.
_PARTS = 2  # The registers in a row of a block.
_PAD = 16  # With rows whose length is a power of two, few of the cache's sets would be used.


class _Program:
    def __init__(self, code: Worker, kernel: Kernel, number: Value) -> None:
        self.code, self.tile, self.dtype = code, Tile(code, kernel, number), kernel.instrs[-1].dtype
        self.form: Form = self.tile.gemm.form
        self.wide, self.side = self.dtype.wide, code.side(self.dtype.wide)
        self.rows, self.cols = self.tile.rows.cast(U64), self.tile.cols.cast(U64)
        self.a, self.b = (self.tile.matrix(position, self.dtype) for position in (A, B))
        self.zero, self.stride = code.full(self.wide, self.side), self.form.cols + _PAD
        self.height = 8 if code.target.registers > 16 else 6
        rows = self.form.rows + self.height  # The last block may reach past the tile.
        sizes = rows * (_SLAB + _PAD), _SLAB * self.stride, rows * self.stride
        self.left, self.right, self.sums = (code.scratch(self.wide, size) for size in sizes)

    def run(self) -> None:
        code, depth = self.code, self.tile.depth.cast(U64)
        with code.count(0, self.rows) as row, code.count(0, self.cols, self.side) as col:
            self.sums[row * self.stride + col] = self.zero
        with code.count(0, depth, _SLAB) as start:
            self._add_slab(start.cast(U32), (depth - start).apply(Op.MIN, _SLAB))
            code.spend(1 << 16)
        self._finish()

    def _mask(self, count: Value) -> Value:
        return self.code.sequence(range(self.side)) < count.cast(U32)

    def _load(self, places: list[Pointer], count: Value) -> list[Value]:
        """A register from each place, where only `count` elements may exist."""
        return self.code.either(
            count >= self.side,
            lambda: [place.load(self.side).cast(self.wide) for place in places],
            lambda: [place.load(self.side, self._mask(count)).cast(self.wide) for place in places],
        )

    def _stage(
        self, source: Strided, shape: tuple[Value, Value], turn: bool, target: Pointer, stride: int
    ) -> None:
        """Copy a matrix of this shape, square by square. With `turn`, its columns are dense."""
        code, side, (rows, cols) = self.code, self.side, shape[::-1] if turn else shape
        first, step = source.at(0, 0), (source.across if turn else source.down).cast(U64)
        with code.count(0, rows, side) as row:
            # Rows past the end repeat the last one.
            lines = [first + (row + i).apply(Op.MIN, rows - 1) * step for i in range(side)]
            with code.count(0, cols, side) as col:
                square = self._load([line + col for line in lines], cols - col)
                corner = target + (col * stride + row if turn else row * stride + col)
                for i, item in enumerate(transposed(code, square) if turn else square):
                    corner[i * stride] = item

    def _add_slab(self, start: Value, terms: Value) -> None:
        code, side, (a, b) = self.code, self.side, (self.a, self.b)
        a, b = (
            a._replace(start=a.start + start * a.across),
            b._replace(start=b.start + start * b.down),
        )
        strides = _SLAB + _PAD, self.stride
        self._stage(a, (self.rows, terms), not self.form.along_k[A], self.left, strides[A])
        self._stage(b, (terms, self.cols), self.form.along_k[B], self.right, strides[B])
        with (
            code.count(0, self.cols, _PARTS * side) as col,
            code.count(0, self.rows, self.height) as row,
        ):
            # Starting from zero, not from the sums, keeps small terms from being lost in them.
            zeros = [[self.zero] * _PARTS] * self.height
            left, corner = self.left + row * strides[A], self.sums + (row * self.stride + col)
            block = multiply_add(code, zeros, left, self.right + col, terms, strides)
            for i, items in enumerate(block):
                for part, item in enumerate(items):
                    place = corner + (i * self.stride + part * side)
                    place.store(place.load(side) + item)

    def _finish(self) -> None:
        code, tile, side, epilogue = self.code, self.tile, self.side, self.tile.epilogue()
        with code.count(0, tile.rows) as row, code.count(0, tile.cols, side) as col:
            whole, mask = tile.cols - col >= side, self._mask(tile.cols - col)

            def access(matrix: Strided, value: Value | None = None) -> list[Value]:
                def at(cols: Value, when: Value | bool) -> list[Value] | None:
                    place = matrix.at(row, cols)
                    return [place.load(side, when)] if value is None else place.store(value, when)

                return code.either(
                    matrix.across == 1,
                    lambda: code.either(whole, lambda: at(col, True), lambda: at(col, mask)),
                    lambda: at(code.sequence(range(side)) + col, mask),
                )

            sums = (self.sums + (row * self.stride + col)).load(side)
            for matrix, value in epilogue.results(sums, row, True, lambda x: access(x)[0]):
                access(matrix, value)


def program(kernel: Kernel, target: Target, supports: Supports) -> Worker:
    code = Worker(kernel, target, supports, cost=1 << 20)
    with code.packets() as number:
        _Program(code, kernel, number).run()
    return code
