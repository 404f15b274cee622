"""The commands that reach a device. All device work passes through here, under the lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from jitcore.backends import devices, faults
from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import NDArray, VarType, from_numpy
from jitcore.runtime import diagnostics, history, hooks
from jitcore.runtime.cache import Found
from jitcore.runtime.history import KernelType
from jitcore.tracing.flags import JitFlag, flag, flags
from jitcore.tracing.node import Node, checked_width, data, lock


class Listener(Protocol):
    """What is told of a thread's commands. It refuses one by raising."""

    def allocated(self, device: Device, buffer: Buffer, bits: int | None) -> None: ...
    def uploaded(self, node: Node) -> None: ...
    def opened(self, device: Device, source: Buffer, target: Buffer) -> None: ...
    def launching(
        self, device: Device, found: Found, lanes: int, buffers: Sequence[Buffer]
    ) -> None: ...
    def reading(self, source: Buffer) -> None: ...
    def give_up(self, reason: str) -> None: ...


class _Current(threading.local):
    listener: Listener | None = None
    checksums: list[int] | None = None  # Of the program's uploads, if somebody wants them.


current = _Current()

constants: dict[tuple[Device, object], Node] = {}
_MAX_CONSTANTS, _MAX_CONSTANT_BYTES = 256, 16 << 20
Key = TypeVar("Key")


def forgo_replay(reason: str) -> None:
    """Tell a listener that what follows depends on values that the host reads."""
    if current.listener is not None:
        current.listener.give_up(reason)


def allocate(device: Device, dtype: VarType, size: int, bits: int | None = None) -> Buffer:
    """A new buffer, with `bits` in every element if they are given."""
    buffer = device.pool.allocate(dtype, size)
    if bits is not None:
        fill(device, buffer, bits)
    if current.listener is not None:
        current.listener.allocated(device, buffer, bits)
    return buffer


def fill(device: Device, buffer: Buffer, bits: int) -> None:
    """A part of `allocate`, of which a listener is not told."""
    if flags.observed or hooks.chain:
        command = partial(device.fill, buffer, bits)
        _observe(device, command, type=KernelType.Memset, size=buffer.size)
    else:
        device.fill(buffer, bits)


def writable(device: Device, source: Buffer, reuse: bool) -> Buffer:
    """A buffer with the contents of `source` that a kernel may write to: itself, or a copy.

    With `reuse`, an `interrupts.Hold` has to last until the arrays have their new values.
    """
    target = source
    if not (reuse and source.is_private):
        target = device.pool.allocate(source.dtype, source.size)
        _observe(
            device, partial(device.copy, target, source), type=KernelType.Memcpy, size=source.size
        )
        target.reports = source.reports
    else:
        source.reused = True
    if current.listener is not None:
        current.listener.opened(device, source, target)
    return target


def launch(device: Device, found: Found, lanes: int, buffers: Sequence[Buffer]) -> None:
    program, arguments, source = found
    if current.listener is not None:
        current.listener.launching(device, found, lanes, buffers)
    if not (flags.observed or hooks.chain):
        program.launcher(lanes, buffers, arguments)
        return
    if flag(JitFlag.PrintIR):
        diagnostics.print_kernel(device, program.kernel, lanes)
    _observe(
        device,
        partial(program.launcher, lanes, buffers, arguments),
        type=KernelType.JIT,
        name=f"{program.kernel.instrs[-1].op.name.lower()}_{program.name[:8]}",
        size=lanes,
        ir=program.binary.text,
        hash=program.name[:32],
        cache_hit=source != "compiler",
        cache_disk=source == "disk",
        operation_count=program.binary.facts["operations"],
    )


def _observe(
    device: Device, command: Callable[[], None], type: KernelType, **details: object
) -> None:
    if not (flags.observed or hooks.chain):
        command()
        return
    record = {"name": type.name.lower(), "backend": device.backend, "type": type} | details
    hooks.around(command, record, [history.hook(device)] if flag(JitFlag.KernelHistory) else [])
    if flag(JitFlag.LaunchBlocking):
        device.synchronize()


def upload(device: Device, values: NDArray) -> Node:
    """A node that holds a copy of contiguous one-dimensional values."""
    buffer = device.pool.allocate(from_numpy(values.dtype), checked_width(values.size))
    device.upload(buffer, values)
    node = data(device, buffer)
    if current.listener is not None:
        current.listener.uploaded(node)
    return node


def constant(device: Device, key: Key, build: Callable[[Key], NDArray]) -> Buffer:
    """A buffer that holds `build(key)`. A small one is kept for the next call."""
    node = constants.get((device, key))
    if node is None:
        node = upload(device, build(key))
        held = sum(kept.buffer.nbytes for kept in constants.values())
        if len(constants) >= _MAX_CONSTANTS or held > _MAX_CONSTANT_BYTES:
            constants.clear()
        if node.buffer.nbytes <= _MAX_CONSTANT_BYTES:
            constants[device, key] = node
    elif current.listener is not None:
        current.listener.uploaded(node)
    return node.buffer


def download(device: Device, source: Buffer, start: int, count: int) -> NDArray:
    if current.listener is not None:
        current.listener.reading(source)
    values = device.download(source, start, count)
    device.pool.tidy()
    _raise_fault(device, source)
    return values


def synchronize(device: Device, source: Buffer | None = None) -> None:
    """Wait for a device, and raise this thread's first fault, or one behind `source`."""
    device.synchronize()
    device.pool.tidy()
    _raise_fault(device, source)


def _raise_fault(device: Device, source: Buffer | None) -> None:
    hooks.raise_failure()
    device.settle()
    if faults.unheard or (source is not None and source.reports):
        _raise(faults.take(source))


def _raise(error: BaseException | None) -> None:
    if error is not None:
        try:
            raise error
        finally:
            del error  # Or its traceback would hold it, and with it the caller's arrays.


def sync_thread() -> None:
    """Wait for all launched kernels, and raise the first fault that one of this thread's met.

    The main thread also gets the faults that threads have left behind when they ended.
    """
    with lock:
        for device in list(devices.started.values()):
            synchronize(device)
        _raise(faults.inherit())
        for owner in filter(faults.is_heir, list(hooks.failures)):
            _raise(hooks.failures.pop(owner))


def flush_malloc_cache() -> None:
    """Return the memory that no array uses to the system."""
    with lock:
        constants.clear()
        for device in list(devices.started.values()):
            device.reclaim()
            device.pool.flush()
