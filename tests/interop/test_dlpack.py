"""DLPack with NumPy. `test_gpu.py` has what needs GPU memory."""

import ctypes
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import jitcore as jc
from jitcore import llvm
from jitcore.array import dlpack, imports
from jitcore.array.flat import FlatArray
from jitcore.catalog import types_of
from jitcore.ir.dtypes import VarType

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = [
    lambda a: a.T,
    lambda a: a[1:, ::2],
    lambda a: a[::-1, ::-2],
    lambda a: a[1:3],
    lambda a: a[2, 3, ...],
    lambda a: a[:0],
    lambda a: np.broadcast_to(a[1], (3, 6)),
    lambda a: np.broadcast_to(a[1, 1], (3,)),
]


class Legacy:
    """A producer that knows only the first form of the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_arrays_of_every_kind_export_what_numpy_gives(t):
    arrays = [
        t.Float(1, 2) + 1,
        jc.zeros(t.Int64, 3),
        t.Bool(True, False),
        t.Float16(),
        t.TensorXf(GRID),
        t.TensorXu(7),
        t.Array3f([1, 2], 3, 4),
        t.Matrix2f([1, 2], 2, 3, 4),
        t.Complex2f([1, 2], 3),
        jc.coop.CoopVec(t.Float(1, 2), 3),
        t.Float(1, 2, 3)[t.Bool(True, False, True)],
    ]
    for array in arrays:
        np.testing.assert_array_equal(
            np.from_dlpack(array, device="cpu"), array.numpy(), strict=True
        )


def test_an_export_shares_memory_and_outlives_its_array():
    x = llvm.Float(1, 2, 3) * 2
    first, second = np.from_dlpack(x), np.from_dlpack(Legacy(x))
    assert np.shares_memory(first, second)
    assert np.shares_memory(first, np.from_dlpack(x, copy=False))
    assert not np.shares_memory(first, np.from_dlpack(x, copy=True))
    x[0] = 9
    assert list(x) == [9, 4, 6]
    del x, second
    jc.eval([llvm.Float(7, 7, 7) + i for i in range(4)])
    assert first.tolist() == [2, 4, 6]


def test_a_consumer_writes_only_to_the_array_that_it_was_given():
    source = llvm.Float(1, 2)
    x, twin, constant = source + 1, source + 1, jc.zeros(llvm.Float, 2)
    later = x * 10
    np.from_dlpack(x)[:] = np.from_dlpack(constant)[:] = 5
    assert (list(x), list(twin), list(later)) == ([5, 5], [2, 3], [20, 30])
    assert list(jc.zeros(llvm.Float, 2)) == [0, 0]


def test_capsules_are_versioned_on_request_and_say_if_they_are_copies():
    def flags(capsule):
        return ctypes.c_uint64.from_address(
            dlpack._pointer(capsule, b"dltensor_versioned") + 24
        ).value

    x = llvm.Float(1, 2)
    assert x.__dlpack_device__() == (1, 0) and not hasattr(x, "__cuda_array_interface__")
    assert (
        dlpack._name(x.__dlpack__())
        == dlpack._name(x.__dlpack__(max_version=(0, 8)))
        == b"dltensor"
    )
    assert flags(x.__dlpack__(max_version=(1, 3))) == 0
    assert flags(x.__dlpack__(max_version=(2, 0), copy=True)) == 2
    with pytest.raises(BufferError, match=r"\(2, 0\)"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(BufferError, match="copied"):
        llvm.Array2f(x, x).__dlpack__(copy=False)
    with pytest.raises(ValueError, match="stream"):
        x.__dlpack__(stream=1)


def test_a_deleter_runs_on_any_thread_and_keeps_an_exception_in_flight():
    held = [np.from_dlpack(llvm.Float(1, 2))]
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    with pytest.raises(ZeroDivisionError):
        print(np.from_dlpack(llvm.Float(1, 2)), llvm.Float(3, 4).__dlpack__(), 1 / len(held))


def test_an_export_reports_faults_and_is_not_replayed():
    with pytest.raises(IndexError):
        np.from_dlpack(jc.gather(llvm.Float, llvm.Float(1, 2), llvm.UInt32(0, 5)))
    export = jc.freeze(lambda x: np.from_dlpack(x + 1))
    with pytest.warns(RuntimeWarning, match="reads an array back"):
        assert [export(llvm.Float(i, 2))[0] for i in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("producer", [lambda a: a, Legacy])
def test_an_import_reads_its_owner_keeps_it_alive_and_never_writes_to_it(producer):
    owner = np.arange(6, dtype=np.float32)
    x, weak = jc.from_dlpack(producer(owner[1:]), copy=False), weakref.ref(owner)
    snapshot = jc.from_dlpack(producer(owner), copy=True)
    owner[1] = 7
    assert list(x.array + 1) == [8, 3, 4, 5, 6] and snapshot.array[1] == 1
    del owner
    y = type(x)(x)
    x[0] = -1
    assert x.array[0] == -1 and weak()[1] == y.array[0] == 7
    del y
    assert weak() is None


def test_imports_take_any_layout_and_type():
    for view in VIEWS:
        np.testing.assert_array_equal(jc.from_dlpack(view(GRID)).numpy(), view(GRID), strict=True)
    for dtype in (dtype.numpy for dtype in VarType):
        assert jc.from_dlpack(GRID.astype(dtype)).numpy().tolist() == GRID.astype(dtype).tolist()
    for unfit in GRID.T, GRID[:, ::2]:
        with pytest.raises(BufferError, match="must be copied"):
            jc.from_dlpack(unfit, copy=False)
    with pytest.raises(TypeError, match="complex"):
        jc.from_dlpack(GRID * 1j)
    with pytest.raises(TypeError, match="list"):
        jc.from_dlpack([1, 2])


class Producer:
    """It shares `GRID` if it can. Otherwise it copies, or refuses if that is forbidden."""

    def __init__(self, place=(1, 0), obeys=True):
        self.place, self.obeys = place, obeys

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert (dl_device or self.place) == (1, 0)
        if copy is False and self.obeys:
            raise BufferError("the producer refuses")
        return GRID.__dlpack__(max_version=max_version, copy=True)


def test_copy_false_accepts_no_copy_by_the_producer():
    with pytest.raises(BufferError, match="the producer refuses"):
        jc.from_dlpack(Producer(), copy=False)
    for source in Producer(obeys=False), llvm.Array2f(llvm.Float(1, 2), 3):
        assert jc.from_dlpack(source).ndim == 2
        for error in BufferError, ValueError:
            with pytest.raises(error, match="must be copied"):
                jc.from_dlpack(source, copy=False)


def test_copy_false_accepts_no_negated_view(torch):
    negated = torch.tensor([1 + 2j]).conj().imag
    assert list(jc.from_dlpack(negated).array) == [-2]
    with pytest.raises(BufferError, match="must be copied"):
        jc.from_dlpack(negated, copy=False)
    assert jc.from_dlpack(torch.ones(2), device=torch.device("cpu"), copy=False).shape == (2,)


def test_an_import_goes_to_the_device_that_is_named():
    for device in "cpu", GRID.device, GRID.__dlpack_device__(), jc.JitBackend.LLVM:
        shared = jc.from_dlpack(GRID, device=device, copy=False)
        assert type(shared) is llvm.TensorXf and np.shares_memory(np.from_dlpack(shared), GRID)
    with pytest.raises(BufferError, match="'tpu'"):
        jc.from_dlpack(GRID, device="tpu")
    with pytest.raises(AttributeError, match="__dlpack__"):
        jc.from_dlpack([1, 2], device="cpu")


def test_memory_of_an_unknown_device_comes_to_the_host_on_request():
    with pytest.raises(BufferError, match="device type 10"):
        jc.from_dlpack(Producer((10, 0)))
    assert jc.from_dlpack(Producer((10, 0)), device="cpu").numpy().tolist() == GRID.tolist()


def test_the_copies_that_a_gpu_makes_are_right_on_a_cpu():
    device = llvm.Float._device()
    for view in VIEWS:
        for owner in GRID.copy(), GRID.astype(np.int16):
            foreign = dlpack.Foreign(view(owner))
            foreign.gpu = device
            copy = imports.copied(foreign, FlatArray, device)
            owner[:] = 0
            assert list(copy) == view(GRID).ravel().tolist()


def test_read_only_memory_is_not_passed_on_as_writable():
    owner = np.arange(3.0)
    assert np.shares_memory(np.from_dlpack(jc.from_dlpack(owner)), owner)
    assert not np.shares_memory(np.from_dlpack(jc.from_dlpack(owner), copy=True), owner)
    owner.flags.writeable = False
    assert not np.from_dlpack(jc.from_dlpack(owner), copy=False).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        jc.from_dlpack(owner).__dlpack__(copy=False)
    assert not np.shares_memory(np.from_dlpack(jc.from_dlpack(owner)), owner)


def test_constructors_copy_from_any_producer(t):
    owner = GRID.copy()
    arrays = t.Float(Legacy(owner[:, 1])), t.TensorXi(Legacy(owner)), t.Array4f(Legacy(owner))
    owner[:] = 0
    for array, expected in zip(arrays, (GRID[:, 1], GRID, GRID)):
        np.testing.assert_array_equal(array, expected)


def test_a_frozen_function_overwrites_neither_exported_nor_imported_memory():
    @jc.freeze
    def bump(x):
        jc.scatter_add(x, 1, llvm.UInt32(0))

    for _ in range(3):
        x, owner = llvm.Float(1, 2), np.float32([1, 2])
        x.label = "x"
        exported, shared = np.from_dlpack(x), jc.from_dlpack(owner).array
        assert x.label == "x"
        bump(x), bump(shared)
        assert list(x) == list(shared) == [2, 2] and list(exported) == list(owner) == [1, 2]


def test_no_constructor_drops_a_derivative_on_the_way_through_the_host(t):
    other = types_of(jc.JitBackend.LLVM if t.name == "reference" else jc.JitBackend.Reference)
    x = t.Float(1, 2)
    jc.enable_grad(x)
    for attempt in (
        lambda: other["Float"](x),
        lambda: other["TensorXf"](t.TensorXf(x)),
        lambda: other["Array2f"](t.Array2f(x, x)),
        lambda: t.Float([jc.sum(t.TensorXf(x))] * 2),
        lambda: jc.linspace(t.Float, jc.sum(x), 3, 4),
    ):
        with pytest.raises(TypeError, match="derivative"):
            attempt()
    assert list(other["Int32"](x)) == list(other["Float"](jc.detach(x))) == [1, 2]


def test_a_refused_capsule_names_its_own_device_again():
    capsule = dlpack.make_capsule(GRID.__array_interface__, GRID, (3, 0), True, False)
    device = dlpack._header(capsule).place
    ctypes.c_uint8.from_address(ctypes.addressof(device) + 12).value = 3  # Opaque elements.
    source = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (3, 0))
    with pytest.raises(BufferError):
        jc.from_dlpack(source)
    assert device[:] == [3, 0]
