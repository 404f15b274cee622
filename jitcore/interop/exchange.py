"""Sharing memory with other libraries, through DLPack and the CUDA Array Interface."""

from __future__ import annotations

import atexit
import re
import sys
import time
import weakref
from typing import Any, cast

from jitcore.algebra.algebras import Complex2
from jitcore.array import dlpack, imports
from jitcore.array.base import ArrayBase
from jitcore.array.dlpack import HOST
from jitcore.array.flat import FlatArray
from jitcore.array.kinds import unshaped
from jitcore.array.protocols import implements
from jitcore.array.tensor import Tensor, shaped, tensor_type
from jitcore.autodiff.variable import Variable, isolate
from jitcore.backends import devices
from jitcore.backends.buffers import Buffer, Lent
from jitcore.backends.interface import Device, JitBackend
from jitcore.runtime import commands, scheduler
from jitcore.tracing.node import data, lock


@atexit.register
def _let_deleters_run() -> None:
    """Give up the GIL for a moment, for a thread of PyTorch's that is freeing one of our tensors.

    If that thread were still waiting when the interpreter shuts down, the process would abort.
    """
    if "torch" in sys.modules:
        time.sleep(0.02)


class _NoProtocol(TypeError, AttributeError):
    """An object offers no way to share its memory. The array API asks for an AttributeError."""


def from_dlpack(x: object, /, *, device: object = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, by default on the device where that is.

    The tensor keeps the memory alive and reads it whenever a kernel runs. A write to the tensor
    goes to a copy. An array that is strided, misaligned or on another device is copied, which
    `copy=False` makes a `BufferError`. `copy=True` always copies.

    `device` is "cpu", "cuda", "cuda:1" or the like, a `torch.device`, a `JitBackend`, or what an
    array's `__dlpack_device__()` gives.
    """
    return imported(x, devices.host_backend(), copy, None if device is None else _named(device))


def _named(device: object) -> Device:
    if isinstance(device, JitBackend):
        return devices.device(device)
    name = device
    if isinstance(device, tuple) and len(device) == 2:
        name = {dlpack.CPU: "cpu", dlpack.CUDA: f"cuda:{device[1]}"}.get(device[0])
    if not (match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(name))):
        raise BufferError(
            f"from_dlpack: expected the device 'cpu', 'cuda' or 'cuda:N', got {device!r}"
        )
    if match[1] == "cpu":
        return devices.device(devices.host_backend())
    return devices.device(JitBackend.CUDA, int(match[2]) if match[2] else None)


def imported(
    source: object, host: JitBackend, copy: bool | None = None, device: Device | None = None
) -> Tensor:
    """`from_dlpack`, with the back end that host memory goes to."""
    if not (hasattr(source, "__dlpack__") or hasattr(source, "__cuda_array_interface__")):
        raise _NoProtocol(
            "from_dlpack: expected an array with __dlpack__ or __cuda_array_interface__, got "
            f"{type(source).__name__}"
        )
    foreign = dlpack.Foreign(source, copy, to_host=device is not None)
    device = device or foreign.gpu or devices.device(host)
    stays = foreign.gpu is (device if device.backend is JitBackend.CUDA else None)
    can_share = stays and imports.can_share(foreign)
    if copy is False and foreign.size and (foreign.copied or not can_share):
        reason = "Only contiguous, aligned elements of jitcore's types can be shared"
        if foreign.copied or not stays:
            reason = (
                "Their library cannot share them as they are" if stays else f"They go to {device}"
            )
        raise dlpack.NeedsCopy(
            f"from_dlpack: {getattr(source, 'dtype', foreign.dtype)} elements of shape "
            f"{foreign.shape} with strides {foreign.strides} at {foreign.address:#x} must be "
            f"copied, which copy=False forbids. {reason}"
        )
    take = imports.shared if can_share and not copy else imports.copied
    return shaped(take(foreign, FlatArray, device), foreign.shape)


class _Export(Variable):
    """Holds a node for the libraries that read it, so that a write to its array goes to a copy."""

    memory: object = None  # They go on using what PyTorch has lent to the buffer.


_exports: weakref.WeakValueDictionary[Buffer, _Export] = weakref.WeakValueDictionary()


def _export(array: FlatArray, copy: bool | None, versioned: bool) -> _Export:
    """Put an array into memory in which a consumer's write changes no other value."""
    with lock:
        label = array.label
        scheduler.evaluate([array._node])
        array._node = scheduler.opaque(array._node)
        device, buffer = array._node.device, array._node.buffer
        if commands.current.listener is not None:
            commands.current.listener.reading(buffer)
        loan = cast("dlpack.Loan | None", buffer.owner)
        if copy is False and not versioned and loan is not None and not loan.writable:
            raise dlpack.NeedsCopy("read-only memory must be copied for a consumer before DLPack 1")
        owners = array, _exports.get(buffer, array)
        if not (isolate(*owners) if loan is None else loan.writable or copy is False):
            array._node = data(device, commands.writable(device, buffer, reuse=False))
        export = _exports.setdefault(array._node.buffer, _Export())
        array.label, export._node = label, array._node
        if device.backend is not JitBackend.CUDA:
            commands.synchronize(device, buffer)  # This is a read-back, which reports faults.
        return export


def as_tensor(array: ArrayBase) -> Tensor:
    """An array of any kind as a new tensor of its shape, with its derivative."""
    if isinstance(array, FlatArray | Tensor):  # A constructor would move it to the current GPU.
        flat = unshaped(array)
        return shaped(flat._like(flat), array.shape)
    return tensor_type(array)(array)


def _lend(
    array: ArrayBase, copy: bool | None = None, versioned: bool = False
) -> tuple[dlpack.Interface, _Export]:
    """The array interface of an array's elements, and what keeps them in place."""
    shape, typestr = array.shape, array._dtype.numpy.str
    if isinstance(array, Complex2):
        shape, typestr = shape[1:], f"<c{2 * array._dtype.itemsize}"
        flat = as_tensor(array).T.array
    elif copy or not isinstance(array, FlatArray | Tensor):
        flat = as_tensor(array).array
    else:
        flat = unshaped(array)
    export = _export(flat, copy, versioned)
    if copy and export._node.buffer.owner is not None:
        with lock:
            device, buffer, export = export._node.device, export._node.buffer, _Export()
            export._node = data(device, commands.writable(device, buffer, reuse=False))
    buffer = export._node.buffer
    if isinstance(buffer, Lent) and buffer.memory is not None:
        export.memory = buffer.memory
    where = buffer.address, not getattr(buffer.owner, "writable", True)
    return {
        "shape": shape,
        "typestr": typestr,
        "data": where,
        "strides": None,
        "version": 3,
    }, export


def _loan(export: _Export, stream: int | None) -> dlpack.Loan:
    """A consumer's `stream` may be destroyed at any time, unless it is the default or ours."""
    device: Any = export._node.device
    if device.backend is JitBackend.CUDA and stream not in (
        dlpack.LEGACY_STREAM,
        int(device.stream),
    ):
        device.pool.retire(export._node.buffer)
    return dlpack.Loan(device, export, export._node.buffer.nbytes, exported=True)


@implements("__dlpack_device__")
def _dlpack_device(array: Any) -> tuple[int, int]:
    """The DLPack type and the number of the device that holds this array."""
    if array._backend is not JitBackend.CUDA:
        return HOST
    while not hasattr(array, "_node") and (parts := array._split()[0]):
        array = parts[0]
    return dlpack.CUDA, (array._node.device if hasattr(array, "_node") else array._device()).index


@implements("__dlpack__")
def _dlpack(
    array: ArrayBase,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """Evaluate, and make a DLPack capsule whose contents are ready for work on `stream`."""
    place, versioned = _dlpack_device(array), max_version is not None and max_version[0] >= 1
    target = place if dl_device is None else tuple(dl_device)
    if target not in (place, HOST):
        raise BufferError(f"cannot export from DLPack device {place} to {target}")
    if target != place and copy is False:
        raise dlpack.NeedsCopy(
            f"an array on DLPack device {place} must be copied to reach {target}"
        )
    if stream not in (None, -1) and (target == HOST or not isinstance(stream, int) or stream < 1):
        wanted = "None" if target == HOST else "None, -1, 1 (the default stream), 2 or a handle"
        raise ValueError(f"__dlpack__: expected a stream of {wanted}, got {stream!r}")
    if target != place:
        values = array.numpy()
        return dlpack.make_capsule(values.__array_interface__, values, HOST, versioned, True)
    whole = isinstance(array, FlatArray | Tensor)
    if copy is False and not whole:
        raise dlpack.NeedsCopy(
            f"a {type(array).__name__} must be copied to be in one piece of memory"
        )
    interface, export = _lend(array, copy, versioned)
    stream = stream or dlpack.LEGACY_STREAM
    if place != HOST and stream != -1:
        gpu: Any = export._node.device
        with lock:  # A wrapped call in another thread may be on PyTorch's stream.
            gpu.order(gpu.stream, stream)
    return dlpack.make_capsule(
        interface, _loan(export, stream), place, versioned, bool(copy) or not whole
    )


_interface_loans: dict[int, dict[_Export, dlpack.Loan]] = {}  # By the id of the array.


@implements("__cuda_array_interface__")
def _cuda_array_interface(array: ArrayBase) -> dlpack.Interface:
    """Evaluate, wait, and describe memory that stays valid as long as this array lives."""
    if array._backend is not JitBackend.CUDA:
        raise AttributeError("an array in host memory has no __cuda_array_interface__")
    interface, export = _lend(array)
    if id(array) not in _interface_loans:
        weakref.finalize(array, _interface_loans.pop, id(array), None).atexit = False
    loans = _interface_loans.setdefault(id(array), {})
    if export not in loans:
        loans[export] = _loan(export, None)
    with lock:  # Not every consumer heeds `stream`, and those that do wait on the host too.
        commands.synchronize(export._node.device, export._node.buffer)
    return interface | {"stream": None} | ({} if export._node.width else {"data": (0, False)})
