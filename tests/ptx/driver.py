"""A stand-in for the functions of the CUDA driver, so that jitcore's own device and launcher run.

Commands take effect at once. The "machine code" of a kernel is its PTX.
"""

import contextlib
import ctypes
import functools
import math
import os
import re
import tempfile
import threading
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as api

from tests.ptx.bulk import TensorMap
from tests.ptx.machine import Card, Launch
from tests.ptx.memory import SHARED_START
from tests.ptx.parsing import Module
from tests.ptx.table import Fault


class Model(NamedTuple):
    capability: int
    block_shared: int  # In KiB: the most for one block,
    shared: int  # and all of a processor.
    threads: int  # Of a processor.
    specific: bool = False  # Whether `wgmma` may be used.


MODELS = {
    "sm_60": Model(60, 48, 64, 2048),
    "sm_70": Model(70, 96, 96, 2048),
    "sm_75": Model(75, 64, 64, 1024),
    "sm_80": Model(80, 163, 164, 2048),
    "sm_86": Model(86, 99, 100, 1536),
    "sm_89": Model(89, 99, 100, 1536),
    "sm_90": Model(90, 227, 228, 2048),
    "sm_90a": Model(90, 227, 228, 2048, specific=True),
    "sm_120": Model(120, 99, 100, 1536),
}

PROCESSORS = int(os.environ.get("JITCORE_TEST_PROCESSORS", 2))
_MAX_RESIDENT = 2  # Blocks on a processor. With few, small launches already take several rounds.
_VERSION = 12089  # CUDA 12.8. No real driver has this number, so none shares our cached kernels.
_MEMORY_BYTES = 2 << 30
_SUCCESS = api.CUresult.CUDA_SUCCESS


class _Function:
    def __init__(self, module, name):
        self.module, self.code, self.shared_limit = module, module.functions[name], 48 << 10
        self.static_bytes = module.sizes["shared"] - SHARED_START


class _Event:
    time = 0.0


class Driver:
    """Its methods `cu...` take the driver's arguments, and give the results without a status."""

    def __init__(self, name):
        if name not in MODELS:
            raise ValueError(f"expected one of {', '.join(MODELS)}, got {name!r}")
        self.name, self.model, self.card = name, MODELS[name], Card(_MEMORY_BYTES)
        self.memory = self.card.memory
        self.compiled = lambda text: None  # Called with the PTX of each new kernel.
        self.lock, self._text = threading.RLock(), threading.local()

    def functions(self):
        """All functions of the driver, in the form in which the bindings have them."""

        def bound(name):
            def call(*args):
                if not hasattr(self, name):
                    raise Fault(f"the stand-in for the driver lacks {name}: add it in {__file__}")
                with self.lock:
                    result = getattr(self, name)(*args)
                if isinstance(result, api.CUresult):
                    return result, None
                return _SUCCESS, *(result if type(result) is tuple else [result][result is None :])

            return call

        names = (name for name in vars(api) if name.startswith("cu") and name[2].isupper())
        return {name: bound(name) for name in names}

    def _nothing(self, *args):
        pass

    cuInit = cuCtxPushCurrent = cuCtxPopCurrent = cuCtxSetCurrent = cuCtxSynchronize = _nothing
    cuStreamSynchronize = cuStreamWaitEvent = cuEventSynchronize = cuEventDestroy = _nothing
    cuLinkDestroy = cuModuleUnload = _nothing

    def _handle(self, *args):
        return 1

    cuDevicePrimaryCtxRetain = cuCtxGetCurrent = cuStreamCreate = cuLinkCreate = _handle
    cuDeviceGetCount = cuThreadExchangeStreamCaptureMode = _handle

    def cuDriverGetVersion(self):
        return _VERSION

    def cuGetErrorString(self, status):
        return b"(simulated)"

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, length, device):
        return f"simulated {self.name}".encode()

    def cuDeviceTotalMem(self, device):
        return _MEMORY_BYTES

    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.model.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.model.capability % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.model.block_shared << 10,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.model.shared << 10,
            "MAX_THREADS_PER_MULTIPROCESSOR": self.model.threads,
            "MULTIPROCESSOR_COUNT": PROCESSORS,
            "L2_CACHE_SIZE": 4 << 20,
            "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES": 0,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuStreamIsCapturing(self, stream):
        return 0

    def cuEventCreate(self, flags):
        return _Event()

    def cuEventRecord(self, event, stream):
        event.time = time.perf_counter()

    def cuEventElapsedTime(self, start, stop):
        return 1e3 * (stop.time - start.time)

    # Memory

    def cuMemAlloc(self, nbytes, flags=0):
        return self.memory.allocate(nbytes) or api.CUresult.CUDA_ERROR_OUT_OF_MEMORY

    cuMemHostAlloc = cuMemAlloc

    def cuMemHostGetDevicePointer(self, address, flags):
        return address

    def cuMemFree(self, address):
        self.memory.free(int(address))

    def cuPointerGetAttribute(self, attribute, address):
        return 0 if self.memory.holds(address) else api.CUresult.CUDA_ERROR_INVALID_VALUE

    def cuPointerGetAttributes(self, count, attributes, address):
        return [0] * count

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        ctypes.memmove(self.memory.view(target, nbytes).ctypes.data, source, nbytes)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, self.memory.view(source, nbytes).ctypes.data, nbytes)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        if nbytes:
            self.memory.view(target, nbytes)[:] = self.memory.view(source, nbytes)

    def _fill(self, itemsize, address, bits, count, stream):
        self.memory.view(address, count * itemsize).view(f"u{itemsize}")[:] = bits

    cuMemsetD8Async = functools.partialmethod(_fill, 1)
    cuMemsetD16Async = functools.partialmethod(_fill, 2)
    cuMemsetD32Async = functools.partialmethod(_fill, 4)

    def cuMemsetD2D32Async(self, address, pitch, bits, width, height, stream):
        words = self.memory.view(address, pitch * (height - 1) + 4 * width).view(np.uint32)
        for column in range(width):
            words[column :: pitch // 4] = bits

    def cuTensorMapEncodeTiled(self, kind, rank, address, shape, strides, box, steps, *modes):
        interleave, swizzle, _, fill = map(int, modes)
        itemsize = int(re.search(r"\d+", api.CUtensorMapDataType(kind).name)[0]) // 8
        shape, strides, box, steps = (tuple(map(int, x)) for x in (shape, strides, box, steps))
        strides, swizzle = strides[: int(rank) - 1], (0, 32, 64, 128)[swizzle]
        line = box[0] * itemsize
        if any(x % 16 for x in (int(address), line, *strides)) or min(shape) < 1 or max(box) > 256:
            return api.CUresult.CUDA_ERROR_INVALID_VALUE
        if interleave or fill or set(steps) != {1} or swizzle not in (0, line):
            raise Fault("the interpreter knows only dense boxes as wide as their swizzle")
        tensor = TensorMap(int(address), itemsize, swizzle, shape, (itemsize, *strides), box)
        result = api.CUtensorMap()
        ctypes.memmove(result.getPtr(), tensor.pack(), 128)
        return result

    def cuTensorMapReplaceAddress(self, tensor, address):
        ctypes.c_uint64.from_address(tensor.getPtr()).value = int(address)

    # Kernels

    def cuLinkAddData(self, state, kind, text, *args):
        self._text.buffer = ctypes.create_string_buffer(text)
        self.compiled(text.rstrip(b"\0").decode())

    def cuLinkComplete(self, state):
        return ctypes.addressof(self._text.buffer), len(self._text.buffer)

    def cuModuleLoadData(self, code):
        text = bytes(code).rstrip(b"\0").decode()
        with _shown(text):
            module = Module(text)
            sm, specific = module.architecture
            if sm > self.model.capability or specific > (self.model.specific and sm == 90):
                raise Fault(f"{self.name} cannot run code for sm_{sm}{'a' * specific}")
            if module.sizes["param"] > 4096 or module.sizes["const"] > 64 << 10:
                raise Fault("a kernel has 4 KiB of parameters and 64 KiB of constants at most")
        return module

    def cuModuleGetFunction(self, module, name):
        return _Function(module, name.decode())

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            if function.static_bytes + value > self.model.block_shared << 10:
                return api.CUresult.CUDA_ERROR_INVALID_VALUE
            function.shared_limit = value
        return None

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        reserved = (
            (self.model.shared - self.model.block_shared) << 10
            if self.model.capability >= 80
            else 0
        )
        each = max(1, function.static_bytes + shared_bytes + reserved)
        return min(_MAX_RESIDENT, self.model.threads // threads, (self.model.shared << 10) // each)

    def cuLaunchKernel(self, function, *args):
        grid, block, (shared_bytes, _, pointers, *_) = args[:3], args[3:6], args[6:]
        module, threads, directives = function.module, math.prod(block), function.code.directives
        with _shown(module.text):
            if not (0 < threads <= directives.get("maxntid", 1024) <= 1024) or (
                threads != directives.get("reqntid", threads)
            ):
                raise Fault(f"the kernel cannot be launched with blocks of {block} threads")
            if min(grid) < 1 or grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
                raise Fault(f"there is no grid of {grid} blocks")
            if shared_bytes > function.shared_limit:
                raise Fault(f"{shared_bytes} bytes of shared memory exceed {function.shared_limit}")
            parameters = bytearray(module.sizes["param"])
            for i, (start, nbytes) in enumerate(module.parameters):
                source = ctypes.c_void_p.from_address(pointers + 8 * i).value
                parameters[start : start + nbytes] = ctypes.string_at(source, nbytes)
            launch = Launch(
                module,
                function.code,
                self.card,
                grid,
                block,
                shared_bytes,
                parameters,
            )
            occupancy = self.cuOccupancyMaxActiveBlocksPerMultiprocessor
            launch.run(PROCESSORS * occupancy(function, threads, shared_bytes))

    cuLaunchCooperativeKernel = cuLaunchKernel


@contextlib.contextmanager
def _shown(text):
    """Keep the PTX of a kernel that fails."""
    try:
        yield
    except Fault as fault:
        path = Path(tempfile.gettempdir(), f"jitcore-{zlib.crc32(text.encode()):08x}.ptx")
        path.write_text(text)
        raise Fault(f"{fault}\n  in {path}") from fault.__cause__
