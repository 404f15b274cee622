"""What the programs of MATMUL have in common: reading the table, and the code after the product."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import MAP_WORDS, Field, Gemm, column
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes.contraction import contract
from jitcore.lowering.code import U32
from jitcore.lowering.pointers import Pointer, Space
from jitcore.lowering.warps import Warps


class Strided(NamedTuple):
    """A tile of a matrix in memory. Positions are UInt32, and wrap where a step is negative."""

    buffer: Pointer
    start: Value
    down: Value
    across: Value

    def at(self, row: Value | int, col: Value | int) -> Pointer:
        return self.buffer + (self.start + self.down * row + self.across * col)

    @property
    def transposed(self) -> Strided:
        return self._replace(down=self.across, across=self.down)


Reader = Callable[[Strided], Value]


class Tile:
    """One row of the table."""

    def __init__(self, code: Warps, kernel: Kernel, number: Value) -> None:
        self._code, self._instrs = code, contract(kernel).instrs
        *_, gemm, results = self._instrs[-1]
        self.gemm: Gemm = gemm
        count = (code.size(0) - 2 * MAP_WORDS) // column(gemm.operands + 1)
        self._pass = number.cast(U32) // count
        self._row = self.field(0, number.cast(U32) - self._pass * count).view(space=Space.READ_ONLY)
        fields = [self._row[field] for field in range(Field.COUNTER)]
        self._slot, self.rows, self.cols, self.depth, self.part, self.parts, self._sums = fields
        self._results = results

    def field(self, position: int, number: Value) -> Pointer:
        """A place in any row of the table."""
        rows = self._code.buffer(0, U32) + 2 * MAP_WORDS
        return rows.step(number, column(self.gemm.operands + 1)) + position

    def sums_of(self, part: Value, dtype: VarType) -> Pointer:
        form = self.gemm.form
        return self._code.buffer(1, dtype).step(self._sums + part, form.rows * form.cols)

    def matrix(self, position: int, dtype: VarType, turned: bool = False) -> Strided:
        space = Space.READ_ONLY if position < self.gemm.operands else Space.GLOBAL
        first = column(min(position, self.gemm.operands))
        buffer = self._code.buffer(self._slot + position, dtype, space)
        start, apart, down, across = (self._row[first + i] for i in range(4))
        matrix = Strided(buffer, start + self._pass * apart, down, across)
        return matrix.transposed if turned else matrix

    def epilogue(self, turned: bool = False) -> Epilogue:
        reads = {
            value: self.matrix(instr.attr, instr.dtype, turned)
            for value, instr in enumerate(self._instrs)
            if instr.op in (Op.LOAD, Op.UNIFORM)
        }
        writes = [
            (value, self.matrix(position, self._instrs[value].dtype, turned))
            for position, value in enumerate(self._results, self.gemm.operands)
        ]
        return Epilogue(self._code, Kernel(self._instrs[:-1], 0, 0), reads, writes)


class Epilogue(NamedTuple):
    """The element-wise code of a tile, with the matrices that its instructions read and write."""

    code: Warps
    kernel: Kernel
    reads: dict[int, Strided]
    writes: list[tuple[int, Strided]]

    @property
    def varying(self) -> list[Strided]:
        """The matrices whose elements differ along a row."""
        loads = [self.reads[value] for value in self.kernel.find(Op.LOAD)]
        return [*loads, *(matrix for _, matrix in self.writes)]

    def results(self, sums: Value, load: Reader, uniform: Reader) -> list[tuple[Strided, Value]]:
        """What to store for some elements, which the two functions read from another matrix."""
        code, values = self.code, list[Value]()
        for position, (op, dtype, _, attr, args) in enumerate(self.kernel.instrs):
            if op is Op.INPUT:
                value = sums
            elif position in self.reads:
                value = (load if op is Op.LOAD else uniform)(self.reads[position])
            elif op is Op.ARGUMENT:
                value = code.argument(attr, dtype)
            elif op is Op.LITERAL:
                value = code.emit(op, dtype, (), attr)
            else:  # On vectors, the elementary functions have no branches.
                value = code.emit(op, dtype, [values[arg] for arg in args], attr, sums.length)
            values.append(value if op is Op.LITERAL else code.splat(value, sums.length))
        return [(matrix, values[value]) for value, matrix in self.writes]
