"""The kernels that are one op with a program of its own."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.lowering.cpu import matmul
from jitcore.lowering.cpu.sorting import lower_sort
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import Worker

ROUTINES: dict[Op, Callable[[Kernel, Target, Supports], Worker]] = {
    Op.MATMUL: matmul.program,
    Op.SORT: lower_sort,
}
"""By the op of the kernel's last instruction."""
