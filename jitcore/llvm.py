"""The array types of the CPU."""

import sys as _sys

from jitcore.backends.interface import JitBackend
from jitcore.catalog import TYPES, types_of

__all__ = list(TYPES)

globals().update(types_of(JitBackend.LLVM))
# Every float array is differentiable, so Dr.Jit's module of those is this one.
ad = _sys.modules[f"{__name__}.ad"] = _sys.modules[__name__]
