"""The checks that `test_processes.py` runs against `stand_in.c`, whose streams are 100 and 101."""

import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import jitcore as jc
from jitcore.backends import devices
from jitcore.backends.cuda.driver import api
from jitcore.cuda import Array2f, Float, TensorXf

library = ctypes.CDLL(sys.argv[1])
notes = (ctypes.c_char * 4096).in_dll(library, "notes")
capturing, freed = (ctypes.c_int.in_dll(library, name) for name in ("capturing", "freed"))


def noted():
    text, notes.value = notes.value.decode(), b""
    return text.split("; ")[:-1]


def described(array, **changes):
    interface = array.__cuda_array_interface__ | changes
    noted()
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def address(array):
    return array.__cuda_array_interface__["data"][0]


jc.cuda.set_device(1)
assert list(devices.started) == [(jc.JitBackend.CUDA, 1)]
far = Float(1, 2, 3, 4)
jc.cuda.set_device(0)
x = Float(1, 2, 3, 4)
assert (x.__dlpack_device__(), far.__dlpack_device__()) == ((2, 0), (2, 1))
with pytest.raises(TypeError, match=r"cuda:0 and on cuda:1.*set_device"):
    x + far
for index in -1, 2:
    with pytest.raises(ValueError, match="from 0 to 1"):
        jc.cuda.set_device(index)
for moved in Float(far), Float(described(far)), pickle.loads(pickle.dumps(far)):
    assert moved.__dlpack_device__() == (2, 0) and list(moved) == [1, 2, 3, 4]
for shared in jc.from_dlpack(far), jc.from_dlpack(described(far)):
    assert shared.__dlpack_device__() == (2, 1) and address(shared) == address(far)
jc.enable_grad(far)
with pytest.raises(TypeError, match=r"on cuda:0 .* lose their derivative"):
    Float(far)

# An export makes the consumer's stream wait, and never the host.
noted()
for stream in None, 1, 2, 77, -1:
    x.__dlpack__(stream=stream)
assert noted() == [f"{stream} after 100" for stream in (1, 1, 2, 77)]
with pytest.raises(ValueError, match="stream"):
    x.__dlpack__(stream=0)
assert np.from_dlpack(x, device="cpu").tolist() == [1, 2, 3, 4]

# Memory that a consumer has let go of is reused only after the work of the default stream.
pool = x._device().pool
jc.flush_malloc_cache()
used, y = pool.used, Float(5, 6)
y.__dlpack__()
place = y._node.buffer.address
del y
assert pool.used > used
capturing.value = 2
noted()
jc.sync_thread()
assert noted() == ["host after 101", "host after 100"] and pool.used > used
capturing.value = 0
jc.sync_thread()
assert noted() == ["host after 101", "host after 100", "100 after 1"] and pool.used == used
assert Float(5, 6)._node.buffer.address == place

# Any other stream may be gone by then. Its memory is neither overwritten nor reused, but freed.
y = Float(5, 6)
y.__dlpack__(stream=77)
jc.sync_thread()
jc.scatter_add(y, 1, jc.arange(jc.cuda.UInt32, 2))
jc.eval(y)
assert place not in (y._node.buffer.address, Float(5, 6)._node.buffer.address)
del y
assert pool.used == used and not any(note.endswith("77") for note in noted())
for _ in range(1000):
    Float(5, 6).__dlpack__(stream=-1)
assert pool.used - used < 300 << 10
freed.value = 0
jc.flush_malloc_cache()
assert freed.value > 1000 and pool.reserved == used
noted()

# Nothing that we do spoils another library's capture of a graph, and its thread keeps its mode.
capturing.value = 1
jc.flush_kernel_cache()
with jc.scoped_set_flag(jc.JitFlag.KernelHistory):
    (jc.from_dlpack(described(Float(np.zeros(999)))) - 1).numpy()
assert [launch["execution_time"] for launch in jc.kernel_history()] == [1.5]
Float(5, 6).__dlpack__()
jc.sync_thread()
jc.flush_malloc_cache()
assert not {"spoiled", "host after all"} & set(noted())
assert api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode(0))[1] == 0
capturing.value = 0

# A kernel's fault goes to its thread and to the readers of its results. Kernels of 13 lanes fail.
with ThreadPoolExecutor(1) as other:
    found = jc.gather(Float, x, jc.arange(jc.cuda.UInt32, 13))
    jc.eval(found)
    other.submit(lambda: jc.gather(Float, x, jc.arange(jc.cuda.UInt32, 3)).numpy()).result()
    first = jc.gather(Float, found, jc.arange(jc.cuda.UInt32, 2))
    assert isinstance(other.submit(first.numpy).exception(), IndexError)
    with pytest.raises(IndexError, match=r"index 7 .* size 2"):
        x.numpy()
    found.numpy()
noted()

# `device=` moves an array, unless that is forbidden.
for name in "cuda:1", (2, 1):
    assert jc.from_dlpack(x, device=name).__dlpack_device__() == (2, 1)
for name in "cuda", jc.JitBackend.CUDA:
    assert jc.from_dlpack(np.ones(2), device=name).__dlpack_device__() == (2, 0)
assert np.from_dlpack(jc.from_dlpack(x, device="cpu")).tolist() == [1, 2, 3, 4]
assert address(jc.from_dlpack(x, device="cuda:0", copy=False)) == address(x)
for source, name in (x, "cpu"), (x, "cuda:1"), (np.ones(2), "cuda"):
    with pytest.raises(BufferError, match="They go to"):
        jc.from_dlpack(source, device=name, copy=False)

# An import waits for the producer's stream, and a copy is complete before it returns.
jc.sync_thread()
assert address(jc.from_dlpack(described(x))) == address(x)
shared = jc.from_dlpack(described(x, stream=77))
assert noted() == ["100 after 77"]
Float(described(x, stream=77))
assert noted() == ["100 after 77", "host after 100"]
doubles = jc.from_dlpack(described(x, data=(address(x), True), shape=(2,), typestr="<f8"))
assert doubles.numpy().tolist() == x.numpy().view(np.float64).tolist()
assert list(Float(described(Float()))) == []
assert list(jc.cuda.Int16(described(x, typestr="<i2", shape=(2,)))) == [0, 0x3F80]
assert TensorXf(described(x, shape=(2, 2))).numpy().tolist() == [[1, 2], [3, 4]]
assert Array2f(described(x, shape=(2, 2))).shape == (2, 2)
assert TensorXf(described(x, shape=(2, 2), strides=(4, 8))).state is jc.VarState.Evaluated
assert jc.llvm.Float(described(x, shape=(2,), strides=(8,))).numpy().tolist() == [1, 3]

# An upload waits only for a GPU that can read the host's memory in place.
for index, waits in (1, ["host after 101"]), (0, []):
    jc.cuda.set_device(index)
    jc.sync_thread()
    noted()
    Float(1, 2, 3)
    assert noted() == waits


# A producer's GPU is current while it exports.
def export(**options):
    assert push.call_count == pop.call_count + 1
    assert int(push.call_args.args[0]) == 2
    return far.__dlpack__(**options)


with (
    mock.patch.object(api, "cuCtxPushCurrent", wraps=api.cuCtxPushCurrent) as push,
    mock.patch.object(api, "cuCtxPopCurrent", wraps=api.cuCtxPopCurrent) as pop,
):
    jc.from_dlpack(SimpleNamespace(__dlpack__=export, __dlpack_device__=far.__dlpack_device__))
    assert push.call_count == pop.call_count

# Idle memory makes way for a kernel's code and for its local memory.
FULL = (api.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
for name, result in ("cuModuleLoadData", x + x), ("cuLaunchKernel", x * x):
    call = getattr(api, name)
    with mock.patch.object(api, name, return_value=FULL), pytest.raises(MemoryError):
        jc.eval(result)
    Float(np.zeros(1 << 18))
    with mock.patch.object(api, name, lambda *args, call=call: FULL if pool.idle else call(*args)):
        jc.eval(result)
    assert result.state is jc.VarState.Evaluated
print("done")
