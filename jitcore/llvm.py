"""The array types of the CPU."""

from jitcore.backends.interface import JitBackend
from jitcore.catalog import TYPES, types_of

__all__ = list(TYPES)

globals().update(types_of(JitBackend.LLVM))
