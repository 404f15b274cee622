"""One tile of a MATMUL. Slabs of A and B are staged as dense rows of floats, whatever their type
and layout, for the register-blocked loop of `blocks.py`."""

from __future__ import annotations

from jitcore.ir.builder import Value
from jitcore.ir.gemm import SIDE, Field
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32
from jitcore.lowering.cpu.blocks import multiply_add, transposed
from jitcore.lowering.cpu.lanewise import plainly
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import U64, Worker, held_as
from jitcore.lowering.memory import Pointer

_SLAB = 128  # Of the depth.
_PARTS = 2  # The registers in a row of a block.
_A_STRIDE, _STRIDE = _SLAB + 16, SIDE + 16  # A power of two would use few of the cache's sets.


class Tile:
    """The tile in one row of the table."""

    def __init__(self, code: Worker, instr: Instr, lane: Value) -> None:
        self.code, self.dtype, self.gemm = code, instr.dtype, instr.attr
        self.held, self.side = held_as(self.dtype), code.side(self.dtype)
        self.height = 8 if code.target.registers > 16 else 6
        row = code.buffer(0, U32).step(lane, len(Field))
        self.fields = [row[field.value].cast(U64) for field in Field]
        self.rows, self.cols = self.fields[Field.ROWS], self.fields[Field.COLS]
        self.zero = code.full(self.held, self.side)
        rows = SIDE + self.height  # The last block may reach past the tile.
        sizes = rows * _A_STRIDE, _SLAB * _STRIDE, rows * _STRIDE
        self.left, self.right, self.sums = (code.scratch(self.held, size) for size in sizes)

    def _matrix(self, offset: Field) -> Pointer:
        slot = self.fields[Field.SLOT] + (offset - Field.A)
        return self.code.buffer(slot, self.dtype) + self.fields[offset]

    def _mask(self, count: Value) -> Value:
        return self.code.sequence(range(self.side)) < count.cast(U32)

    def _load(self, places: list[Pointer], count: Value) -> list[Value]:
        """A register from each place, where only `count` elements may exist."""
        return self.code.either(
            count >= self.side,
            lambda: [at.load(self.side).cast(self.held) for at in places],
            lambda: [at.load(self.side, self._mask(count)).cast(self.held) for at in places],
        )

    def _store(self, place: Pointer, total: Value, count: Value) -> None:
        item, whole = total.cast(self.dtype), count >= self.side
        self.code.either(
            whole, lambda: place.store(item), lambda: place.store(item, self._mask(count))
        )

    def _stage(
        self,
        source: Pointer,
        step: Value,
        shape: tuple[Value, Value],
        turn: bool,
        target: Pointer,
        stride: int,
    ) -> None:
        """Copy a matrix of this shape, square by square. With `turn`, it is stored transposed."""
        code, side, (rows, cols) = self.code, self.side, shape[::-1] if turn else shape
        with code.count(0, rows, side) as row:
            # Rows past the end repeat the last one.
            lines = [(row + i).apply(Op.MIN, rows - 1) * step for i in range(side)]
            with code.count(0, cols, side) as col:
                square = self._load([source + col + line for line in lines], cols - col)
                corner = target + (col * stride + row if turn else row * stride + col)
                for i, item in enumerate(transposed(code, square) if turn else square):
                    (corner + i * stride).store(item)

    def _add_slab(self, start: Value) -> None:
        code, side, fields = self.code, self.side, self.fields
        terms = (fields[Field.DEPTH] - start).apply(Op.MIN, _SLAB)
        step, turn = fields[Field.A_STEP], self.gemm.a_transposed
        source = self._matrix(Field.A) + (start * step if turn else start)
        self._stage(source, step, (self.rows, terms), turn, self.left, _A_STRIDE)
        step, turn = fields[Field.B_STEP], self.gemm.b_transposed
        source = self._matrix(Field.B) + (start if turn else start * step)
        self._stage(source, step, (terms, self.cols), turn, self.right, _STRIDE)
        with (
            code.count(0, self.cols, _PARTS * side) as col,
            code.count(0, self.rows, self.height) as row,
        ):
            # Starting from zero, not from the sums, keeps small terms from being lost in them.
            left, right = self.left.step(row, _A_STRIDE), self.right + col
            zeros = [[self.zero] * _PARTS] * self.height
            block = multiply_add(code, zeros, left, right, terms, (_A_STRIDE, _STRIDE))
            corner = self.sums + (row * _STRIDE + col)
            for i, items in enumerate(block):
                for part, item in enumerate(items):
                    plainly(Op.ADD, corner + (i * _STRIDE + part * side), item)

    def _bias(self, row: Value, col: Value) -> Value:
        line = self._matrix(Field.BIAS) + row * self.fields[Field.BIAS_ROW_STEP]
        return self.code.either(
            self.fields[Field.BIAS_COL_STEP] == 0,
            lambda: [self.code.splat(line.load().cast(self.held), self.side)],
            lambda: self._load([line + col], self.cols - col),
        )[0]

    def multiply(self) -> None:
        code, side = self.code, self.side
        with code.count(0, self.rows) as row, code.count(0, self.cols, side) as col:
            initial = self._bias(row, col) if self.gemm.biased else self.zero
            (self.sums + (row * _STRIDE + col)).store(initial)
        with code.count(0, self.fields[Field.DEPTH], _SLAB) as start:
            self._add_slab(start)
        with code.count(0, self.rows) as row, code.count(0, self.cols, side) as col:
            place = self._matrix(Field.C) + (row * self.fields[Field.C_STEP] + col)
            self._store(place, (self.sums + (row * _STRIDE + col)).load(side), self.cols - col)


def program(kernel: Kernel, target: Target, supports: Supports) -> Worker:
    code = Worker(kernel, target, supports, cost=1 << 20)
    with code.packets() as lane:
        Tile(code, kernel.instrs[-1], lane).multiply()
    return code
