"""The CUDA driver API, with errors as exceptions."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from jitcore.backends.interface import Unavailable
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.gemm import BOX, LINE

__all__ = ["PrimaryContext", "Relaxed", "api", "assemble", "checked", "elapsed", "initialize"]

_LOG_BYTES = 1 << 14
_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, without its status."""
    status = result[0]
    if status:
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        reason = api.cuGetErrorString(status)[1] or b"unknown error"
        raise RuntimeError(f"the CUDA driver reports {status.name}: {reason.decode()}")
    return result[1] if len(result) == 2 else result[1:]


def initialize() -> int:
    """Start the driver, and return its version."""
    try:
        status = api.cuInit(0)
    except RuntimeError as error:  # The bindings raise if they cannot load the library.
        reason = str(error).partition("\n")[0][:200]
        raise Unavailable(f"the NVIDIA driver could not be loaded ({reason})") from None
    try:
        checked(status)
        return int(checked(api.cuDriverGetVersion()))
    except (RuntimeError, MemoryError) as error:
        raise Unavailable(str(error)) from None


class PrimaryContext:
    """The context that other libraries use too. It is current in a `with` block or a `call`.

    Afterwards the thread has the context that it had before. One that had none keeps that of the
    `default` GPU, which is the one that the CUDA runtime would give it.
    """

    def __init__(self, device: api.CUdevice, default: bool) -> None:
        self._handle = checked(api.cuDevicePrimaryCtxRetain(device))
        self._address, self._default = int(self._handle), default
        self.inherited = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "inherited", True))

    def call(self, function: Callable[..., tuple[object, ...]], *args: object) -> None:
        """Make one driver call, with fewer others around it than a `with` block needs."""
        current = None if self.inherited else api.cuCtxGetCurrent()[1]
        if current is not None and int(current) == self._address:
            result = function(*args)
        else:
            with self:
                result = function(*args)
            if self._default and current is not None and not int(current):
                checked(api.cuCtxSetCurrent(self._handle))
        if result[0]:
            checked(result)

    def __enter__(self) -> None:
        if self.inherited:
            raise RuntimeError(
                "a forked process cannot use the GPU that its parent started. "
                "Start processes with multiprocessing's 'spawn' method"
            )
        checked(api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        api.cuCtxPopCurrent()


class Relaxed:
    """A `with` block in a context, for calls that allocate, free or wait.

    While any thread captures a graph, the driver by default refuses those, and spoils the capture.
    They concern only our own stream, so this thread is exempted for the length of the block.
    """

    __slots__ = ("_context", "_mode")

    def __init__(self, context: PrimaryContext) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._context.__enter__()
        _, self._mode = api.cuThreadExchangeStreamCaptureMode(_RELAXED)

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:  # Otherwise the driver has failed, as the block's calls said.
            api.cuThreadExchangeStreamCaptureMode(self._mode)
        self._context.__exit__()


def elapsed(start: api.CUevent, stop: api.CUevent) -> float:
    """The milliseconds between two events that have happened."""
    try:
        result = api.cuEventElapsedTime(start, stop)
    except RuntimeError:  # From version 13 on, the bindings know only its form of CUDA 12.8.
        return _elapsed_before_12_8(start, stop)
    return float(checked(result))


def _elapsed_before_12_8(start: api.CUevent, stop: api.CUevent) -> float:
    address, _ = checked(api.cuGetProcAddress(b"cuEventElapsedTime", 12000, 0))
    if not address:
        raise RuntimeError("the CUDA driver has no cuEventElapsedTime")
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(int(address))
    result = ctypes.c_float()
    checked((api.CUresult(function(ctypes.byref(result), int(start), int(stop))),))
    return result.value


def assemble(ptx: str) -> bytes:
    """Machine code for the current context's device."""
    if "setmaxnreg" in ptx:  # The linker ignores that. The loader does not, and has its own cache.
        return ptx.encode() + b"\0"
    log, option = bytearray(_LOG_BYTES), api.CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    state = checked(api.cuLinkCreate(2, options, [log, _LOG_BYTES]))
    try:
        text, kind = ptx.encode() + b"\0", api.CUjitInputType.CU_JIT_INPUT_PTX
        checked(api.cuLinkAddData(state, kind, text, len(text), b"kernel", 0, [], []))
        address, size = checked(api.cuLinkComplete(state))
        return ctypes.string_at(int(address), size)
    except RuntimeError as error:
        details = log.split(b"\0")[0].decode(errors="replace")
        raise RuntimeError(f"could not compile a kernel: {error}\n{details}") from None
    finally:
        api.cuLinkDestroy(state)


def box_map(dtype: VarType, step: int) -> NDArray:
    """The words that describe a box of a MATMUL's factor to bulk copies, which round to TF32.

    Two further axes span all memory, so that one map serves any address.
    """
    name = "UINT16" if dtype.is_half else "TFLOAT32"
    kind, box = (
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"),
        (LINE // dtype.itemsize, BOX),
    )
    sizes, strides = (*box, 1 << 28, 1 << 25), (step * dtype.itemsize, 16, 1 << 32)
    wide = ([*map(api.cuuint64_t, numbers)] for numbers in (sizes, strides))
    narrow = ([*map(api.cuuint32_t, numbers)] for numbers in ((*box, 1, 1), (1,) * 4))
    modes = (
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    made = checked(api.cuTensorMapEncodeTiled(kind, 4, 0, *wide, *narrow, *modes))
    return np.frombuffer(ctypes.string_at(made.getPtr(), 128), np.uint32)
