"""The record of recent launches."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.backends.interface import Device
from jitcore.ir.dtypes import Symbol
from jitcore.runtime.hooks import Hook, Record
from jitcore.tracing.node import lock


class KernelType(Symbol):
    """What a launch ran: a traced kernel, or a copy or a fill that prepared memory for one."""

    JIT = 0
    Memcpy = 1
    Memset = 2


_launches: list[tuple[Record, Device, object, object]] = []


def hook(device: Device) -> Hook:
    """The hook that times one launch and remembers it."""
    starts = []
    return Hook(
        lambda _: starts.append(device.timestamp()),
        lambda record: _launches.append((record, device, starts.pop(), device.timestamp())),
    )


def kernel_history(types: Sequence[KernelType] = ()) -> list[Record]:
    """One dict per launch under `JitFlag.KernelHistory` since the last call, oldest first.

    Every dict has "type", "name", "backend", "size" and "execution_time" (in ms). One of type
    `KernelType.JIT` also has "ir", "hash", "cache_hit", "cache_disk" and "operation_count".
    If `types` are given, only those are returned.
    """
    with lock:
        launches = _launches.copy()
        _launches.clear()
        return [
            record | {"execution_time": device.milliseconds(start, stop)}
            for record, device, start, stop in launches
            if not types or record["type"] in types
        ]


def kernel_history_clear() -> None:
    """Forget the launches so far."""
    _launches.clear()
