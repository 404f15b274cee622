"""The array types of the GPU, and the choice among several GPUs."""

import operator as _operator
import sys as _sys

from jitcore.backends import devices as _devices
from jitcore.backends.interface import JitBackend
from jitcore.catalog import TYPES, types_of

__all__ = [*TYPES, "set_device"]

globals().update(types_of(JitBackend.CUDA))
# Every float array is differentiable, so Dr.Jit's module of those is this one.
ad = _sys.modules[f"{__name__}.ad"] = _sys.modules[__name__]


def set_device(index: int, /) -> None:
    """Make new arrays on this GPU from now on, in all threads.

    Existing arrays stay where they are, and combine only with arrays on the same GPU.
    `Float(x)` copies one to the current GPU.
    """
    _devices.current[JitBackend.CUDA] = _devices.device(JitBackend.CUDA, _operator.index(index))
