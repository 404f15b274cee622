"""Host memory, for the devices that compute on the CPU."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitcore.backends.buffers import Buffer, Pool
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import NDArray

_ALIGNMENT, _PAGE = 64, 4096


def as_ndarray(buffer: Buffer) -> NDArray:
    """A view of a host buffer, valid while the buffer lives."""
    memory: Any = (ctypes.c_char * 2**62).from_address(buffer.address)
    return np.ndarray(buffer.size, buffer.dtype.numpy, memory)


@contextlib.contextmanager
def restored_on_failure(buffers: Sequence[Buffer], pool: Pool) -> Iterator[None]:
    """Keep copies of buffers for the length of a block, and put them back if it raises."""
    copies = [pool.allocate(buffer.dtype, buffer.size) for buffer in buffers]
    for buffer, copy in zip(buffers, copies):
        ctypes.memmove(copy.address, buffer.address, buffer.nbytes)
    try:
        yield
    except BaseException:
        for buffer, copy in zip(buffers, copies):
            ctypes.memmove(buffer.address, copy.address, buffer.nbytes)
        raise


class HostDevice(Device):
    """A device whose buffers the host can address, and whose commands finish before they return."""

    def __init__(self) -> None:
        self._allocations: dict[int, NDArray] = {}
        self._skews = itertools.cycle(i * 39 * _ALIGNMENT % _PAGE for i in range(64))
        self.pool = Pool(self._acquire, self._release, self.name)

    def _acquire(self, nbytes: int) -> int:
        # NumPy asks for huge pages, which spares large arrays most of their page faults.
        # Large arrays would all start alike within a page, and compete for one set of the cache.
        skew = next(self._skews) * (nbytes >= 16 * _PAGE)
        block = np.empty(nbytes + skew + _ALIGNMENT, np.uint8)
        address: int = -(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT + skew
        self._allocations[address] = block
        return address

    def _release(self, address: int, nbytes: int) -> None:
        del self._allocations[address]

    def upload(self, target: Buffer, values: NDArray) -> None:
        as_ndarray(target)[:] = values

    def download(self, source: Buffer, start: int, count: int) -> NDArray:
        return as_ndarray(source)[start : start + count].copy()

    def copy(self, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.address, source.address, source.nbytes)

    def fill(self, target: Buffer, bits: int) -> None:
        as_ndarray(target).view(f"u{target.dtype.itemsize}").fill(bits)
