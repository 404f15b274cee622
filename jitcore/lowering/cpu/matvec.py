"""The matrix products of cooperative vectors. Both kinds run on one register-blocked loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import TILE, Axis, Matrix, Op
from jitcore.lowering.cpu.blocks import add_product, multiply_add, transposed
from jitcore.lowering.cpu.lanewise import plainly
from jitcore.lowering.cpu.plan import Plan
from jitcore.lowering.cpu.worker import Worker, held_as
from jitcore.lowering.pointers import Pointer

_Key = tuple[int, int, Matrix]
"""A matrix: the kernel's values for its memory and its offset, and its layout."""


class _Sum(NamedTuple):
    """The shape of a thread's accumulator for OUTER, with a row for each element of one operand.

    A row holds the other operand's elements, or if that has only one, a register of lanes.
    """

    matrix: Matrix  # As the accumulator has it.
    swapped: bool  # Whether the rows are those of b.
    parts: int  # The registers of a row that one block covers.
    stride: int


def _ceil(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _block_height(code: Worker, rows: int, parts: int) -> int:
    """The height of blocks that wastes least when the last one overlaps its neighbour."""
    accumulators = code.target.registers * 3 // 4  # The rest hold operands.
    heights = range(min(rows, max(accumulators // parts, 1)), 0, -1)
    return min(heights, key=lambda height: _ceil(rows, height) * (1 + 0.25 / height))


def _plan_sum(code: Worker, matrix: Matrix, side: int) -> _Sum:
    def work(rows: int, cols: int) -> int:  # A transposition costs as much as several rows.
        return rows if cols == 1 else (rows + 6) * _ceil(cols, side)

    swapped = work(*matrix.shape[::-1]) < work(*matrix.shape)
    matrix = matrix.transposed() if swapped else matrix
    registers = -(-matrix.cols.size // side)
    parts = -(-registers // -(-registers // (code.target.registers // 8)))
    return _Sum(matrix, swapped, parts, _ceil(registers, parts) * side)


class Products:
    """The matrices of one kernel: staged copies of those it reads, sums for those it adds to."""

    def __init__(self, code: Worker, plan: Plan, values: Mapping[int, Value]) -> None:
        self.code, self.plan, self._values = code, plan, values
        self._staged: dict[_Key, Pointer] = {}
        self._sums: dict[_Key, tuple[Pointer, _Sum]] = {}
        for value in plan.kernel.find(Op.MATVEC, Op.VECTOR, Op.OUTER):
            instr, dtype = plan.kernel.instrs[value], held_as(plan.origin(value).dtype)
            *_, matrix = key = self._key(instr)
            if instr.op is not Op.OUTER and key not in self._staged:
                self._staged[key] = code.scratch(dtype, matrix.rows.size * matrix.cols.size)
            elif instr.op is Op.OUTER and key not in self._sums:
                shape = _plan_sum(code, matrix, code.side(dtype))
                self._sums[key] = code.scratch(dtype, shape.matrix.rows.size * shape.stride), shape

    def _key(self, instr: Instr) -> _Key:
        matrix = instr.attr.matrix if instr.op is Op.MATVEC else instr.attr
        return self.plan.origins[instr.args[0]], instr.args[1], matrix

    def _in_buffer(self, key: _Key) -> Pointer:
        memory = self.plan.kernel.instrs[key[0]]
        return self.code.buffer(memory.attr, memory.dtype) + self._values[key[1]][0]

    def prepare(self) -> None:
        """Copy each matrix that is read to dense rows of floats, and clear the accumulators."""
        code = self.code
        for key, staged in self._staged.items():
            code.call(_stage, self._in_buffer(key), staged, key[2])
        for sums, shape in self._sums.values():
            zero = code.full(sums.dtype, code.side(sums.dtype))
            with code.count(0, shape.matrix.rows.size * shape.stride, zero.length) as start:
                (sums + start).store(zero)

    def merge(self) -> None:
        """Add a thread's accumulators to their matrices."""
        for key, (sums, shape) in self._sums.items():
            self.code.call(_merge, self._in_buffer(key), sums, shape)

    def staged(self, instr: Instr) -> Pointer:
        """The elements of a VECTOR."""
        return self._staged[self._key(instr)]

    @contextmanager
    def row_blocks(self, instr: Instr) -> Iterator[tuple[Value, int]]:
        """A loop over the rows of a MATVEC, which gives a first one and their number. It may
        repeat some."""
        code, rows = self.code, instr.length
        height = _block_height(code, rows, max(code.width // code.side(instr.dtype), 1))
        with code.count(0, rows, height) as start:
            yield start.apply(Op.MIN, rows - height) if rows % height else start, height

    def matvec(self, instr: Instr, row: Value, x: Pointer, biases: Sequence[Value]) -> list[Value]:
        """As many rows of a MATVEC as there are biases, from `row` on."""
        code, key = self.code, self._key(instr)
        depth = key[2].cols.size
        sums = [[code.splat(bias.cast(x.dtype), code.width)] for bias in biases]
        sums = multiply_add(
            code, sums, self._staged[key].step(row, depth), x, depth, (depth, code.width)
        )
        return [total.cast(instr.dtype) for (total,) in sums]

    def outer(self, instr: Instr, a: Pointer, b: Pointer) -> None:
        """Accumulate two vectors, which are zero in the lanes that are masked."""
        code, (sums, shape) = self.code, self._sums[self._key(instr)]
        if shape.swapped:
            a, b = b, a
        if shape.matrix.cols.size == 1:
            return code.call(_add_column, sums, a, b, shape.matrix.rows.size)
        turned = code.temporary(sums.dtype, code.width * shape.stride)
        code.call(_transpose, b, turned, shape.matrix.cols.size, shape.stride)
        code.call(_add_product, sums, a, turned, shape.matrix.rows.size, shape.stride, shape.parts)


def _position(axis: Axis, index: Value) -> Value:
    if axis.tile_step == TILE * axis.step:
        return index * axis.step
    return index // TILE * axis.tile_step + index % TILE * axis.step


def _runs(code: Worker, matrix: Matrix, stride: int) -> Iterator[tuple[Value, Value, int]]:
    """Loops over a matrix, by rows of tiles where those are contiguous, and then by elements.

    Each gives a position in the matrix, the one in dense rows of `stride`, and the run's length.
    """
    cols = matrix.cols
    whole = cols.size - cols.size % TILE if cols.step == 1 else 0
    with code.count(0, matrix.rows.size) as row:
        position, dense = _position(matrix.rows, row), row * stride
        for start, stop, length in (0, whole, TILE), (whole, cols.size, 0):
            if start < stop:
                with code.count(start, stop, length or 1) as col:
                    yield position + _position(cols, col), dense + col, length


def _stage(code: Worker, source: Pointer, staged: Pointer, matrix: Matrix) -> None:
    for position, dense, length in _runs(code, matrix, matrix.cols.size):
        code.hold(staged + dense, (source + position).load(length))


def _merge(code: Worker, target: Pointer, sums: Pointer, shape: _Sum) -> None:
    for position, dense, length in _runs(code, shape.matrix, shape.stride):
        if shape.matrix.cols.size == 1:
            item = code.fold(Op.ADD, (sums + dense).load(shape.stride))
        else:
            item = (sums + dense).load(length)
        plainly(Op.ADD, target + position, item)


def _add_column(code: Worker, sums: Pointer, a: Pointer, b: Pointer, rows: int) -> None:
    side = code.side(sums.dtype)
    factors = {at: (b + at).load(side) for at in range(0, code.width, side)}
    with code.count(0, rows) as row:
        item = code.full(sums.dtype, side, -0.0)
        for at, factor in factors.items():
            item = add_product(code, (a.step(row, code.width) + at).load(side), factor, item)
        plainly(Op.ADD, sums.step(row, side), item)


def _transpose(code: Worker, source: Pointer, target: Pointer, length: int, stride: int) -> None:
    side, width = code.side(source.dtype), code.width
    with code.count(0, stride, side) as first, code.count(0, width, side) as lane:
        rows = [(source + lane).step(first, width) + row * width for row in range(side)]
        if length < stride:  # The padding repeats the last element.
            rows = [
                (source + lane).step((first + i).apply(Op.MIN, length - 1), width)
                for i in range(side)
            ]
        for row, item in enumerate(transposed(code, [row.load(side) for row in rows])):
            (target.step(lane, stride) + first + row * stride).store(item)


def _add_product(
    code: Worker, sums: Pointer, a: Pointer, b: Pointer, rows: int, stride: int, parts: int
) -> None:
    side, width, height = code.side(sums.dtype), code.width, _block_height(code, rows, parts)

    def add_block(row: Value, height: int) -> None:
        # Starting from zero, not from the sums, keeps small terms from being lost in them.
        zeros = [[code.full(sums.dtype, side)] * parts] * height
        block = multiply_add(code, zeros, a.step(row, width), b + col, width, (width, stride))
        for i, items in enumerate(block):
            for part, item in enumerate(items):
                plainly(Op.ADD, (sums + col).step(row, stride) + (i * stride + part * side), item)

    with code.count(0, stride, parts * side) as col:
        with code.count(0, rows - rows % height, height) as row:
            add_block(row, height)
        if rows % height:
            add_block(code.index(rows - rows % height), rows % height)
