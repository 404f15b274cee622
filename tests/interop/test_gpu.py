"""Streams, alignment and the CUDA Array Interface, with PyTorch and CuPy on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop

pytestmark = pytest.mark.parametrize("native", ["cuda"], indirect=True)
SIZE, CYCLES = 1 << 20, 100_000_000


def slowly(t, value):
    """An array of `value`, from a kernel that is still running when the next command comes."""
    state = jc.zeros(t.UInt32, SIZE), jc.arange(t.UInt32, SIZE)
    _, noise = jc.while_loop(state, lambda i, x: i < 50_000, lambda i, x: (i + 1, x * x + i))
    return jc.maximum(t.Float(noise & 1), value)


def described(owner):
    """An array that has only the CUDA Array Interface."""
    return SimpleNamespace(__cuda_array_interface__=owner.__cuda_array_interface__, owner=owner)


def check_a_late_read(on, torch, release=lambda: None):
    """PyTorch reads an export only after we have dropped it, called `release` and allocated."""
    for value in 2, 3, 4, 5:
        tensor = jc.full(on.Float, value, SIZE).torch()
        torch.cuda._sleep(CYCLES)
        result = tensor + 0
        del tensor
        release()
        jc.make_opaque(jc.zeros(on.Float, SIZE))
        assert (result == value).all().item()


def test_a_side_stream_waits_for_our_kernel(on, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in 2, 3, 4, 5:  # At first, loading kernels makes the host wait.
            assert (slowly(on, value).torch() == value).all().item()


@pytest.mark.parametrize("take", ["share", "copy"])
def test_we_wait_for_a_side_stream(on, torch, take):
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in 2, 3, 4, 5:
            tensor = torch.zeros(SIZE, device="cuda")
            torch.cuda._sleep(CYCLES)
            tensor.fill_(value)
            x = jc.from_dlpack(tensor).array if take == "share" else on.Float(tensor)
            assert (x.numpy() == value).all()


def test_a_constructor_has_copied_before_the_owner_writes_again(on, torch):
    for value in 2, 3, 4, 5:
        tensor = torch.full((SIZE,), float(value), device="cuda")
        jc.eval(slowly(on, value))
        x = on.Float(tensor)
        tensor.zero_()
        assert (x.numpy() == value).all()


def test_exported_memory_is_not_reused_while_the_consumer_is_behind(on, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_a_late_read(on, torch)


def test_imported_memory_is_not_reused_while_we_are_behind(on, torch):
    for value in 2, 3, 4, 5:
        result = jc.from_dlpack(torch.full((SIZE,), float(value), device="cuda")).array + 1
        jc.eval(slowly(on, value))
        jc.eval(result)
        torch.zeros(SIZE, device="cuda")
        assert (result.numpy() == value + 1).all()


def test_misaligned_memory_is_copied(on, torch):
    owner = torch.ones(257, dtype=torch.float16, device="cuda")[1:].reshape(16, 16)
    with pytest.raises(BufferError, match="aligned"):
        jc.from_dlpack(owner, copy=False)
    matrix = jc.from_dlpack(owner)
    assert matrix.torch().data_ptr() % 16 == 0
    assert list(coop.matvec(matrix, coop.CoopVec([on.Float16(1, 2)] * 16))[3]) == [16, 32]


def test_torch_and_the_cuda_array_interface(on, torch):
    x = slowly(on, 2)
    tensor = torch.as_tensor(described(x), device="cuda")
    assert tensor.data_ptr() == x.torch().data_ptr() and (tensor == 2).all().item()
    owner = torch.arange(6.0, device="cuda").reshape(2, 3)
    torch.cuda.synchronize()
    assert jc.from_dlpack(described(owner)).torch().data_ptr() == owner.data_ptr()
    assert on.TensorXf(described(owner.T)).numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert list(on.Float(torch.ones(2).pin_memory())) == [1, 1]


def test_cupy_through_both_protocols_on_a_stream_of_its_own(native):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = slowly(native, 2)
        first, second = cupy.from_dlpack(x), cupy.asarray(described(x))
        assert first.data.ptr == second.data.ptr
        x += 1
        assert x[0] == 3 and (first.get() == 2).all() and (second.get() == 2).all()
        grid = np.arange(12, dtype=np.float32).reshape(3, 4)
        owner = cupy.asarray(grid)
        for source in owner, described(owner):
            assert cupy.from_dlpack(jc.from_dlpack(source)).data.ptr == owner.data.ptr
        for source in owner.T, described(owner.T):
            np.testing.assert_array_equal(native.TensorXf(source), grid.T)
        np.testing.assert_array_equal(
            native.TensorXf(described(owner[::-1, ::-2])), grid[::-1, ::-2]
        )
        jc.sync_thread()


def test_set_device_takes_only_gpus_that_exist(native):
    jc.cuda.set_device(0)
    with pytest.raises(ValueError, match="got 999"):
        jc.cuda.set_device(999)
    assert native.Float(1, 2).__dlpack_device__() == (2, 0)


def test_exported_memory_is_not_reused_while_the_default_stream_is_behind(on, torch):
    check_a_late_read(on, torch, jc.sync_thread)


def test_memory_is_not_freed_under_a_side_stream(on, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_a_late_read(on, torch, jc.flush_malloc_cache)


@pytest.mark.parametrize("work", ["read", "compile", "free"])
def test_our_work_leaves_a_capture_by_torch_intact(on, torch, work):
    counter, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    counter += 1
    shared = [on.Float(1, 2).torch(), jc.from_dlpack(torch.ones(4, device="cuda"))]
    with torch.cuda.graph(graph):
        counter += 1
        shared.clear()
        assert list(on.Float(1, 2)) == [1, 2]
        if work == "compile":
            jc.flush_kernel_cache()
            assert jc.sum(jc.arange(on.UInt32, 1000) ^ 1)[0] == 499_500
        if work == "free":
            jc.flush_malloc_cache()
        jc.sync_thread()
    graph.replay()
    assert counter.tolist() == [2] * 4


def test_timing_by_the_function_of_older_drivers(native):
    from jitcore.backends.cuda import driver

    gpu = native.Float._device()
    start = gpu.timestamp()
    jc.eval(slowly(native, 2))
    stop = gpu.timestamp()
    expected = gpu.milliseconds(start, stop)
    with gpu.context:
        found = driver._elapsed_before_12_8(start.handle, stop.handle)
    assert found == pytest.approx(expected, rel=0.01)
