"""The CPU as a device."""

from __future__ import annotations

from jitcore.backends.host import HostDevice
from jitcore.backends.interface import Binary, JitBackend
from jitcore.backends.llvm import arithmetic, engine
from jitcore.backends.llvm.instructions import render
from jitcore.backends.llvm.launcher import Launcher
from jitcore.backends.llvm.threads import thread_count
from jitcore.ir.dtypes import VarType
from jitcore.ir.gemm import Problem, Tiling
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes import lower
from jitcore.ir.sort import Plan
from jitcore.lowering.cpu import axes, matmul, sorting
from jitcore.lowering.cpu.kernels import program
from jitcore.lowering.cpu.lines import is_index
from jitcore.lowering.cpu.target import Target

_ROUTINES = {Op.MATMUL: matmul.program, Op.SORT: sorting.program}
"""The kernels that are one op with a program of its own, by their last instruction."""


def _keeps(op: Op, source: VarType, dtype: VarType, approximate: bool) -> bool:
    """Divisions of indices are expanded only when they have told where the rows of a grid end."""
    divides = op in (Op.MULHI, Op.FLOORDIV, Op.MOD) and is_index(dtype) and not approximate
    return divides or arithmetic.supports(op, source, dtype, approximate)


class LLVMDevice(HostDevice):
    backend = JitBackend.LLVM
    logged_reads = 1 << 19
    name = "llvm"

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.description = (
            f"{target.cpu}, {8 * target.vector_bytes}-bit SIMD, LLVM {engine.VERSION}"
        )
        self.fingerprint = " ".join((self.name, engine.VERSION, *target))

    def lower(self, kernel: Kernel) -> Kernel:
        return lower(kernel, _keeps, lambda *_: Vote.THREAD)

    def longest_span(self, outer: int, size: int, inner: int) -> int:
        return axes.longest_span(inner)

    def plan_sort(self, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
        return sorting.plan(self.target, thread_count(), rows, size, dtype, indexed)

    def plan_matmul(self, problem: Problem) -> Tiling:
        return matmul.plan(problem, thread_count())

    def compile(self, kernel: Kernel) -> Binary:
        if routine := _ROUTINES.get(kernel.instrs[-1].op):
            text, facts = render(routine(kernel, self.target, arithmetic.supports))
        else:
            lowered = self.lower(kernel)
            text, facts = render(program(kernel, lowered, self.target, arithmetic.supports))
            facts["operations"] = len(lowered.instrs)
        return Binary(text, engine.assemble(text, self.target), facts)

    def load(self, kernel: Kernel, binary: Binary) -> Launcher:
        library = engine.Library(binary.code, self.target)
        return Launcher(kernel, library, binary.facts, self.pool)


def start() -> LLVMDevice:
    return LLVMDevice(engine.host())
