"""Describing memory to other libraries, and reading their descriptions of it.

NumPy makes and consumes all capsules, as if their memory were the host's, and bfloat16 were
uint16, and we correct the device and the type. So every deleter is native code. One written in
Python would lose an exception that is in flight, and crash when it is called late in the
interpreter's exit.
"""

from __future__ import annotations

import contextlib
import ctypes
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from jitcore.backends import devices
from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device, JitBackend
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.tracing.node import lock

Interface = dict[str, Any]
"""What `__array_interface__` and `__cuda_array_interface__` give."""

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
HOST = CPU, 0
LEGACY_STREAM = 1
_COPIED = 2  # A flag of a versioned capsule.
_UNSIGNED, _BFLOAT = 1, 4  # Type codes.
# Byte offsets in the struct that a capsule points to. That of the device goes by its name.
_FLAGS_AT, _DEVICE_AT = 24, {b"dltensor": 8, b"dltensor_versioned": 40}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class NeedsCopy(BufferError, ValueError):
    """`copy=False` cannot be met. The array API asks for either base, in different places."""


class _Producer(Protocol):
    def __dlpack__(self, **options: object) -> object: ...


def _flags(capsule: object) -> ctypes.c_uint64:
    """A writable view of a capsule's flags. An unversioned capsule has none, and gives 0."""
    if (name := _name(capsule)) == b"dltensor":
        return ctypes.c_uint64()
    return ctypes.c_uint64.from_address(_pointer(capsule, name) + _FLAGS_AT)


class _Header(ctypes.Structure):
    """The fields of a DLTensor from its device to the size of its elements."""

    _fields_ = (
        ("place", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _header(capsule: object) -> _Header:
    """A writable view of a capsule's device and element type."""
    name = _name(capsule)
    start = _pointer(capsule, name)
    if name not in _DEVICE_AT:
        raise BufferError(f"expected an unused DLPack capsule, got one named {name!r}")
    if name != b"dltensor" and (major := ctypes.c_uint32.from_address(start).value) != 1:
        raise BufferError(f"expected a capsule of DLPack 1, got one of DLPack {major}")
    return _Header.from_address(start + _DEVICE_AT[name])


def _view(interface: Interface, owner: object) -> NDArray:
    """An ndarray that keeps `owner` alive. Reading or printing one of GPU memory would crash."""
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def make_capsule(
    interface: Interface, owner: object, place: tuple[int, int], versioned: bool, copied: bool
) -> object:
    """A capsule for the memory that an array interface describes."""
    view, is_bfloat = _view(interface, owner), interface["typestr"][1] == "V"
    view = view.view(np.uint16) if is_bfloat else view
    capsule = view.__dlpack__(max_version=(1, 0) if versioned else None)
    header = _header(capsule)
    header.place[:], header.code = place, _BFLOAT if is_bfloat else header.code
    _flags(capsule).value |= _COPIED * copied
    return capsule


class Loan:
    """Keeps memory that two libraries use, until neither has work on it that is still to run."""

    __slots__ = ("__del__", "writable")

    def __init__(
        self, device: Device, held: object, nbytes: int, exported: bool, writable: bool = True
    ) -> None:
        self.__del__ = partial(device.parked.append, (held, nbytes, exported))
        self.writable = writable
        device.reclaim(eagerly=False)


def is_foreign(source: object) -> bool:
    """Whether this is an array of a library other than NumPy and jitcore."""
    if isinstance(source, np.ndarray | list | tuple) or hasattr(source, "_backend"):
        return False
    return hasattr(source, "__dlpack__") or hasattr(source, "__cuda_array_interface__")


def is_on_gpu(source: Any) -> bool:
    """Whether this is another library's array in the memory of a GPU."""
    if not is_foreign(source):
        return False
    return not hasattr(source, "__dlpack__") or source.__dlpack_device__()[0] in (CUDA, _MANAGED)


def _exportable(source: Any) -> tuple[Any, bool]:
    """An array without what DLPack or NumPy cannot express, and whether that took a copy."""
    copied = False
    if hasattr(source, "resolve_neg"):  # PyTorch
        copied = source.is_conj() or source.is_neg()
        source = source.detach().resolve_conj().resolve_neg()
    return source, copied


def _capsule(source: _Producer, stream: dict[str, int], wishes: dict[str, object]) -> object:
    """Ask in the newest way that a producer understands."""
    for options in (wishes, {}) if wishes else ({},):
        with contextlib.suppress(TypeError):
            return source.__dlpack__(max_version=(1, 0), **stream, **options)
    return source.__dlpack__(**stream)


def _consume(source: _Producer, wishes: dict[str, object], **stream: int) -> tuple[NDArray, bool]:
    """A view of an array's memory, and whether the producer says that it is a copy."""
    capsule = _capsule(source, stream, wishes)
    header = _header(capsule)
    copied, place, code = bool(_flags(capsule).value & _COPIED), header.place[:], header.code
    if place[0] not in ((CUDA, _MANAGED) if stream else (CPU, _PINNED)):
        wanted = "CUDA" if stream else "host"
        raise BufferError(f"expected {wanted} memory, got DLPack device type {place[0]}")
    is_bfloat = (code, header.bits) == (_BFLOAT, 16)
    header.place[:], header.code = HOST, _UNSIGNED if is_bfloat else code
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
        return view.view(VarType.BFloat16.numpy) if is_bfloat else view, copied
    except RuntimeError as error:
        raise BufferError(f"cannot import this {type(source).__name__}: {error}") from None
    finally:
        header.place[:], header.code = place, code  # The deleter may look at them.


class Foreign:
    """Another library's array. Commands that are issued from now on see its contents."""

    gpu: Any = None  # The device, unless the memory is the host's.

    def __init__(self, source: Any, copy: bool | None = None, to_host: bool = False) -> None:
        """With `to_host`, the producer is asked to move what is on a device that we do not know."""
        source, self.copied = _exportable(source)
        wishes: dict[str, object] = {"copy": False} if copy is False else {}
        if isinstance(source, np.ndarray) and source.dtype.name == "bfloat16":
            self._view = source.view()  # NumPy makes no capsule of it.
        elif hasattr(source, "__dlpack__"):
            kind, index = source.__dlpack_device__()
            if kind in (CUDA, _MANAGED):
                self.gpu = devices.device(JitBackend.CUDA, index)
                with lock, self.gpu.context:  # PyTorch exports only from the thread's current GPU.
                    self._view, copied = _consume(source, wishes, stream=int(self.gpu.stream))
            elif kind in (CPU, _PINNED):
                self._view, copied = _consume(source, wishes)
            elif to_host:
                self._view, copied = _consume(source, wishes | {"dl_device": HOST})
            else:
                raise BufferError(
                    f"expected host or CUDA memory, got DLPack device type {kind}. "
                    "from_dlpack(x, device='cpu') asks its library for a copy"
                )
            self.copied |= copied
        else:
            self._from_interface(source, source.__cuda_array_interface__)
        self.shape, self.strides = self._view.shape, self._view.strides
        self.dtype = self._view.dtype
        self.address, self.size = self._view.ctypes.data, self._view.size
        self.contiguous, self.writable = self._view.flags.c_contiguous, self._view.flags.writeable

    def _from_interface(self, source: object, interface: Interface) -> None:
        if interface.get("mask") is not None:
            raise BufferError("cannot import a masked array: fill its gaps first")
        self.gpu = devices.device(JitBackend.CUDA)
        if 0 in interface["shape"]:
            self._view = np.empty(interface["shape"], interface["typestr"])
            return
        self.gpu = devices.device(JitBackend.CUDA, self.gpu.locate(interface["data"][0]))
        # Before version 3 there was no way to name a stream.
        stream = interface.get("stream", LEGACY_STREAM if interface["version"] < 3 else None)
        if stream is not None:
            with lock:
                self.gpu.order(stream, self.gpu.stream)
        fields = {key: interface.get(key) for key in ("typestr", "data", "strides")}
        self._view = _view(fields | {"shape": tuple(interface["shape"]), "version": 3}, source)

    def span(self, dtype: VarType) -> tuple[Buffer, int]:
        """A buffer from the lowest element to the highest, and the first one's offset in bytes."""
        low, high = np.lib.array_utils.byte_bounds(self._view)
        return Buffer(low, dtype, (high - low) // dtype.itemsize, owner=self), self.address - low

    def on_host(self) -> NDArray:
        """A view of host memory, or a copy of a GPU's."""
        if self.gpu is None:
            return self._view
        if not self.size:
            return np.empty(self.shape, self.dtype)
        buffer, offset = self.span(VarType.UInt8)
        content = self.gpu.download(buffer, 0, buffer.size)
        return np.ndarray(self.shape, self.dtype, content, offset, self.strides)


def readable(source: object) -> object:
    """Another library's array as an ndarray. Anything else stays as it is."""
    if not is_foreign(source):
        return source
    unreadable = str(getattr(source, "dtype", "")) == "torch.bfloat16"
    if hasattr(source, "__array__") and not (unreadable or is_on_gpu(source)):
        return np.asarray(_exportable(source)[0])
    return Foreign(source).on_host()
