"""From a kernel to PTX."""

from __future__ import annotations

import functools

from jitcore.backends.cuda import arithmetic, instructions
from jitcore.ir.kernel import Kernel
from jitcore.lowering.gpu import kernels
from jitcore.lowering.gpu.target import Target


def lower_for(kernel: Kernel, target: Target) -> Kernel:
    return kernels.prepare(kernel, functools.partial(arithmetic.supports, target))


def generate(kernel: Kernel, target: Target) -> tuple[str, dict[str, int]]:
    """The PTX of a kernel, and the facts that its launcher needs."""
    supports = functools.partial(arithmetic.supports, target)
    return instructions.render(kernels.program(kernel, target, supports))
