"""Launching hand-written PTX, on whichever driver is there."""

import ctypes

import numpy as np

import jitcore as jc
from jitcore.backends import devices
from jitcore.backends.cuda.driver import api, checked

_FRAME = """.version 8.7
.target {architecture}
.address_size 64
.visible .entry kernel(.param .align 64 .b8 map[128], .param .b64 first, .param .b64 second)
{{
.reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<200>; .reg .b64 %d<40>;
.reg .b32 t, block, tile, mine; .reg .b64 input, output, tensor;
.shared .align 1024 .b8 memory[32768];
ld.param.b64 input, [first]; ld.param.b64 output, [second];
mov.b64 tensor, map; cvta.param.u64 tensor, tensor;
mov.b32 t, %tid.x; mov.b32 block, %ctaid.x; mov.b32 tile, memory; mad.lo.u32 mine, t, 4, tile;
{body}
ret;
}}
"""


def source(body, architecture="sm_90a"):
    """A kernel. `t` is the thread, and `mine` the address of its word of the shared `tile`."""
    return _FRAME.format(architecture=architecture, body=body)


def launch(text, data=b"\0" * 4096, nbytes=4096, threads=64, blocks=1, tensor=None):
    """Gives the bytes at `output`. `tensor(input)` makes a tensor map."""
    device = devices.device(jc.JitBackend.CUDA)
    with device.context:
        module = checked(api.cuModuleLoadData(text.encode() + b"\0"))
        function = checked(api.cuModuleGetFunction(module, b"kernel"))
        data, result = np.frombuffer(data, np.uint8), np.empty(nbytes, np.uint8)
        buffers = [ctypes.c_uint64(int(checked(api.cuMemAlloc(x.size)))) for x in (data, result)]
        first, second = (buffer.value for buffer in buffers)
        try:
            checked(api.cuMemcpyHtoDAsync(first, data.ctypes.data, data.size, device.stream))
            checked(api.cuMemsetD8Async(second, 0, nbytes, device.stream))
            described = checked(tensor(first)) if tensor else api.CUtensorMap()
            pointers = (ctypes.c_void_p * 3)(described.getPtr(), *map(ctypes.addressof, buffers))
            shape = blocks, 1, 1, threads, 1, 1, 0
            arguments = device.stream, ctypes.addressof(pointers), 0
            checked(api.cuLaunchKernel(function, *shape, *arguments))
            checked(api.cuMemcpyDtoHAsync(result.ctypes.data, second, nbytes, device.stream))
            checked(api.cuStreamSynchronize(device.stream))
        finally:
            for address in first, second:
                api.cuMemFree(address)
            api.cuModuleUnload(module)
    return result
