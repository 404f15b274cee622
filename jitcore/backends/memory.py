"""Buffers, and the pool that recycles their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitcore.ir.dtypes import VarType

PADDING = 1024
"""A pooled allocation is a multiple of this many bytes, so that whole SIMD packets fit."""

_IDLE_ALLOWANCE = 256 << 20


class Buffer:
    """Elements in a device's memory. A pooled buffer returns its memory when it is dropped.

    One with an `owner` borrows that object's memory: it has no padding and is never written.
    """

    __slots__ = ("__weakref__", "_shelf", "address", "dtype", "owner", "reports", "reused", "size")

    reports: tuple[Any, ...]  # Of the checks that its elements depend on: see `faults.py`.
    reused: bool  # Set only once a kernel is to overwrite the value that it holds.

    def __init__(
        self,
        address: int,
        dtype: VarType,
        size: int,
        shelf: list[int] | None = None,
        owner: object = None,
    ) -> None:
        self._shelf, self.reports = shelf, ()
        self.address, self.dtype, self.size, self.owner = address, dtype, size, owner

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __del__(self) -> None:
        # This can run at any point of any thread, so it takes no lock: appending is atomic.
        if self._shelf is not None:
            self._shelf.append(self.address)


class Pool:
    """Keeps freed memory on shelves by size, since the system's allocators are slow."""

    def __init__(
        self, acquire: Callable[[int], int], release: Callable[[int, int], None], name: str
    ) -> None:
        """`acquire(bytes)` gives an address or raises MemoryError; `release(address, bytes)`."""
        self._acquire, self._release, self._name = acquire, release, name
        self._shelves: dict[int, list[int]] = {}
        self.reserved = 0  # Bytes held from the system, whether in use or idle.

    @property
    def idle(self) -> int:
        return sum(capacity * len(shelf) for capacity, shelf in list(self._shelves.items()))

    @property
    def used(self) -> int:
        return self.reserved - self.idle

    def allocate(self, dtype: VarType, size: int) -> Buffer:
        nbytes = size * dtype.itemsize
        # Rounding up by at most 1/16 lets similar sizes share a shelf.
        step = PADDING if nbytes < 32 * PADDING else 1 << nbytes.bit_length() - 5
        capacity = -(-nbytes // step) * step or PADDING
        shelf = self._shelves.get(capacity)
        if shelf is None:
            shelf = self._shelves.setdefault(capacity, [])
        try:
            address = shelf.pop()
        except IndexError:
            address = self._grow(capacity)
        return Buffer(address, dtype, size, shelf)

    def _grow(self, capacity: int) -> int:
        if self.idle > max(_IDLE_ALLOWANCE, 2 * self.used + 2 * capacity):
            self.flush()
        try:
            address = self._acquire(capacity)
        except MemoryError:
            self.flush()
            try:
                address = self._acquire(capacity)
            except MemoryError:
                raise MemoryError(
                    f"cannot allocate {capacity} bytes on {self._name}, "
                    f"where arrays hold {self.reserved} bytes"
                ) from None
        self.reserved += capacity
        return address

    def flush(self) -> None:
        """Return all idle memory to the system."""
        for capacity, shelf in list(self._shelves.items()):
            while shelf:
                self._release(shelf.pop(), capacity)
                self.reserved -= capacity
