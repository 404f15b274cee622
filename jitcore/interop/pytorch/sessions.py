"""Running jitcore on PyTorch's tensors, with PyTorch's allocator and on its current stream."""

from __future__ import annotations

import ctypes
import functools
import mmap
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast
from weakref import ref

import torch

from jitcore.backends import devices, faults
from jitcore.backends.buffers import PADDING, Buffer, Lender, Lent
from jitcore.backends.interface import Device, JitBackend
from jitcore.ir.dtypes import VarType
from jitcore.runtime import commands, hooks, scheduler
from jitcore.tracing.node import Node, data

TORCH_TYPES = {dtype: getattr(torch, dtype.label) for dtype in VarType}
_OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_READ_ONLY = SimpleNamespace(writable=False)  # The owner of an argument's buffer.
_GPU_ALIGNMENT = 16
_LARGE = 4 << 20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None

Tensors = Sequence[torch.Tensor]
Layout = tuple[Device, VarType, tuple[int, ...]]
"""All about a tensor but its elements."""

signature_of = operator.attrgetter("device", "dtype", "shape")
"""The same in PyTorch's terms, which is quicker to find."""


def layout_of(tensor: torch.Tensor) -> Layout:
    dtype = _OUR_TYPES.get(tensor.dtype)
    if dtype is None or not (tensor.is_cuda or tensor.is_cpu) or tensor.layout != torch.strided:
        raise TypeError(
            "wrap: expected dense tensors of real numbers on the CPU or a CUDA GPU, got a "
            f"{tensor.layout} one of {tensor.dtype} on {tensor.device}"
        )
    if tensor.is_cpu:
        return devices.device(devices.host_backend()), dtype, tensor.shape
    return devices.device(JitBackend.CUDA, tensor.get_device()), dtype, tensor.shape


@functools.cache
def torch_device(name: str) -> torch.device:
    """PyTorch's name for the device that has this name here."""
    return torch.device(name if name.startswith("cuda") else "cpu")


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is strided or misaligned."""
    address = tensor.data_ptr()  # It is 0 for the zeros that autograd stores nowhere.
    is_plain = address and tensor.is_contiguous() and not tensor.is_neg()
    if is_plain and not (address % _GPU_ALIGNMENT and tensor.is_cuda):
        return tensor
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    if copy.numel() and not copy.data_ptr():
        raise TypeError(f"wrap: expected a tensor with memory of its own, got a {type(copy)}")
    return copy


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Page faults in the new gradient of a large table would take longer than the kernels."""
    if _madvise is not None:
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)


def raise_faults(device: Device) -> None:
    """Raise what a device has met so far. Only then does this wait for it."""
    if hooks.failures or faults.are_due() or device.has_failed():
        commands.sync_thread()


class Session:
    """A `with` block, under the runtime's lock, in which devices use PyTorch's memory and stream.

    A buffer that outlives the block moves to jitcore's own memory. So nothing that PyTorch does
    with a tensor afterwards can change an array.
    """

    def __init__(self) -> None:
        self.lenders: dict[Device, Lender | None] = {}  # The devices, and an outer session's.
        self.is_captured = False  # Whether the work goes into a CUDA graph.
        self._lent: list[tuple[Device, ref[Lent]]] = []
        self._gpu = devices.current.get(JitBackend.CUDA)

    def __enter__(self) -> Session:
        return self

    def include(self, device: Device) -> None:
        if device in self.lenders:
            return
        place = torch_device(device.name)
        if device.backend is JitBackend.CUDA:
            self.is_captured |= device.join(torch._C._cuda_getCurrentRawStream(place.index))
            devices.current[JitBackend.CUDA] = device
        self.lenders[device] = device.pool.lender
        device.pool.lender = functools.partial(self._allocate, device, place)

    def _allocate(self, device: Device, place: torch.device, dtype: VarType, size: int) -> Lent:
        padding = 0 if device.backend is JitBackend.CUDA else PADDING // dtype.itemsize
        tensor = torch.empty(size + padding, dtype=TORCH_TYPES[dtype], device=place)
        buffer = Lent(tensor.data_ptr(), dtype, size)
        if buffer.nbytes >= _LARGE and tensor.is_cpu:
            _ask_for_huge_pages(buffer.address, buffer.nbytes)
        buffer.memory = tensor
        self._lent.append((device, ref(buffer)))
        return buffer

    def node(self, tensor: torch.Tensor, layout: Layout) -> Node:
        """A node that reads a tensor's memory."""
        device, dtype, _ = layout
        self.include(device)
        tensor = readable(tensor)
        buffer = Lent(tensor.data_ptr(), dtype, tensor.numel(), _READ_ONLY)
        buffer.memory = tensor
        self._lent.append((device, ref(buffer)))
        return data(device, buffer)

    def results(self, nodes: list[Node], constants: Sequence[Buffer] = ()) -> list[Node]:
        """These values, evaluated, and each in a new tensor of its own."""
        for node in nodes:
            self.include(node.device)
        scheduler.evaluate(nodes)
        unclaimed, results = {weak() for _, weak in self._lent}.difference(constants), []
        for node in map(scheduler.opaque, nodes):
            buffer = node.buffer
            if buffer not in unclaimed or buffer.owner is not None or buffer.memory is None:
                node = data(node.device, commands.writable(node.device, buffer, reuse=False))
            unclaimed.discard(buffer)
            results.append(node)
        return results

    def __exit__(self, error: object, *_: object) -> None:
        survivors = [(d, b) for d, weak in self._lent if (b := weak()) and b.memory is not None]
        try:
            for device, buffer in () if self.is_captured else survivors:
                device.pool.adopt(buffer, device.copy)
        finally:
            for device, lender in self.lenders.items():
                device.pool.lender = lender
                device.leave()
            if self._gpu is None:
                devices.current.pop(JitBackend.CUDA, None)
            else:
                devices.current[JitBackend.CUDA] = self._gpu
        if error is not None:
            return
        if self.is_captured and survivors:
            raise RuntimeError(
                "wrap: an array that is computed in a CUDA graph cannot be kept outside it. "
                "Call the function once before the capture"
            )
        for device in () if self.is_captured else self.lenders:
            raise_faults(device)


def tensor_of(node: Node, shape: tuple[int, ...]) -> torch.Tensor:
    """The tensor of one of a session's `results`. It is no view, so it may be changed in place."""
    return cast(Lent, node.buffer).memory.resize_(shape)
