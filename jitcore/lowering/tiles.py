"""What the programs of MATMUL have in common: reading the table, and the code after the product."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitcore.ir.builder import Value
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import Field, Gemm, column
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes.contraction import contract
from jitcore.lowering.code import U32
from jitcore.lowering.memory import Pointer, Space
from jitcore.lowering.warps import Warps


class Strided(NamedTuple):
    """A tile of a matrix in memory. Positions are UInt32, and wrap where a step is negative."""

    buffer: Pointer
    start: Value
    down: Value
    across: Value

    def at(self, row: Value | int, col: Value | int) -> Pointer:
        return self.buffer + (self.start + self.down * row + self.across * col)


class Tile:
    """One row of the table."""

    def __init__(self, code: Warps, kernel: Kernel, number: Value) -> None:
        self._code, self._instrs = code, contract(kernel).instrs
        *_, gemm, results = self._instrs[-1]
        self.gemm: Gemm = gemm
        self._row = code.buffer(0, U32, Space.READ_ONLY).step(number, column(gemm.operands + 1))
        self._slot, self.rows, self.cols, self.depth = (self._row[field] for field in Field)
        self._results = results

    def matrix(self, position: int, dtype: VarType) -> Strided:
        space = Space.READ_ONLY if position < self.gemm.operands else Space.GLOBAL
        first = column(min(position, self.gemm.operands))
        buffer = self._code.buffer(self._slot + position, dtype, space)
        return Strided(buffer, *(self._row[first + i] for i in range(3)))

    def epilogue(self) -> Epilogue:
        reads = {
            value: self.matrix(instr.attr, instr.dtype)
            for value, instr in enumerate(self._instrs)
            if instr.op in (Op.LOAD, Op.UNIFORM)
        }
        writes = [
            (value, self.matrix(position, self._instrs[value].dtype))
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

    def results(
        self, sums: Value, row: Value, exists: Value | bool, load: Callable[[Strided], Value]
    ) -> list[tuple[Strided, Value]]:
        """What to store for some elements of a row, which `load` reads from another matrix."""
        code, values = self.code, list[Value]()
        for position, (op, dtype, _, attr, args) in enumerate(self.kernel.instrs):
            if op is Op.INPUT:
                value = sums
            elif op is Op.LOAD:
                value = load(self.reads[position])
            elif op is Op.UNIFORM:
                value = self.reads[position].at(row, 0).load(when=exists)
            elif op is Op.ARGUMENT:
                value = code.argument(attr, dtype)
            elif op is Op.LITERAL:
                value = code.emit(op, dtype, (), attr)
            else:  # On vectors, the elementary functions have no branches.
                value = code.emit(op, dtype, [values[arg] for arg in args], attr, sums.length)
            values.append(value if op is Op.LITERAL else code.splat(value, sums.length))
        return [(matrix, values[value]) for value, matrix in self.writes]
