"""The kernels that are one op with a program of its own."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.ir.passes import Supports
from jitcore.lowering.gpu.block import Block
from jitcore.lowering.gpu.gemm.program import lower_matmul
from jitcore.lowering.gpu.sorting import lower_sort
from jitcore.lowering.gpu.target import Target

ROUTINES: dict[Op, Callable[[Kernel, Target, Supports], Block]] = {
    Op.SORT: lower_sort,
    Op.MATMUL: lower_matmul,
}
"""By the op of the kernel's last instruction."""
