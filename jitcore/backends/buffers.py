"""Buffers, and the pool that recycles their memory."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

from jitcore.backends.interrupts import Hold
from jitcore.backends.reserve import BARRED, MOST_PIECES, Block, Reserve
from jitcore.ir.dtypes import VarType

PADDING = 1024
"""A pooled allocation is a multiple of this many bytes, so that whole SIMD packets fit."""

_IDLE_ALLOWANCE = 256 << 20  # Or a quarter of the peak, if that is more.
_REVIEW_BYTES = 16 << 20  # The pool grows by this much before it looks for something to release.
_BATCH_BYTES = 64 << 20  # The most that is acquired at once for several buffers.
_STALE_SECONDS = 10.0
_REMEMBERED_MISSES = 1024
_new = object.__new__


class _Retired(list[int]):
    """A free list from which nothing is taken again."""


class Buffer:
    """Elements in a device's memory. A pooled buffer returns its memory when it is dropped.

    One with an `owner` borrows that object's memory: it has no padding and is never written.
    """

    __slots__ = ("__del__", "__weakref__", "address", "dtype", "owner", "reports", "reused", "size")

    # This can run at any point of any thread, so it takes no lock: appending is atomic. Nor is it
    # Python code, in which Ctrl-C would be ignored, and the memory lost.
    __del__: Callable[[], object]
    reports: tuple[Any, ...]  # Of the checks that its elements depend on: see `faults.py`.
    reused: bool  # Set only once a kernel is to overwrite the value that it holds.

    def __init__(self, address: int, dtype: VarType, size: int, owner: object = None) -> None:
        self.__del__ = tuple
        self.address, self.dtype, self.size, self.owner = address, dtype, size, owner
        self.reports = ()

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_private(self) -> bool:
        """Whether no other library can be using the memory."""
        return self.owner is None and type(self._free_list) is not _Retired

    @property
    def _free_list(self) -> list[int] | None:
        finalizer: Any = self.__del__
        return None if finalizer is tuple else finalizer.__func__.__self__


class Lent(Buffer):
    """A buffer in another library's `memory`, until the pool adopts it and that becomes None."""

    __slots__ = ("memory",)
    memory: Any


Lender = Callable[[VarType, int], Lent]


class Pool:
    """Keeps freed memory in free lists by size, since the system's allocators are slow.

    It does not wait for them to refuse: Windows spills into the host's memory instead, and Linux
    kills the process. Rather than grow past the peak of what was in use, plus an allowance, it cuts
    up an idle block, or else releases the oldest. Only a step that repeats may keep more.
    """

    def __init__(
        self, acquire: Callable[[int], int], release: Callable[[int, int], None], name: str
    ) -> None:
        """`acquire(bytes)` gives an address or raises MemoryError; `release(address, bytes)`."""
        self._acquire, self._release, self._name = acquire, release, name
        self._free_lists: dict[int, list[int]] = defaultdict(list)
        self._retired: dict[int, list[int]] = defaultdict(_Retired)
        self._reserve = Reserve(self._free)
        self._misses: dict[tuple[int, int], None] = {}
        self._grown: Counter[int] = Counter()  # Blocks acquired since the last release, by size.
        self._peak = self._unreviewed = 0
        self._tidied = time.monotonic()
        self.lender: Lender | None = None  # Allocates instead, if set.
        self.reserved = 0  # Bytes held from the system, whether in use or idle.

    @property
    def idle(self) -> int:
        return _bytes(self._free_lists) + _bytes(self._retired) + self._reserve.nbytes

    @property
    def used(self) -> int:
        return self.reserved - self.idle

    def allocate(self, dtype: VarType, size: int) -> Buffer:
        if self.lender is not None:
            return self.lender(dtype, size)
        capacity = _capacity(size * dtype.itemsize)
        free_list = self._free_lists[capacity]
        try:
            address = free_list.pop()
        except IndexError:
            address = self._find(capacity)
        buffer = _new(Buffer)  # Calling `__init__` would add a third to the time.
        buffer.__del__ = MethodType(free_list.append, address)
        buffer.address, buffer.dtype, buffer.size = address, dtype, size
        buffer.owner, buffer.reports = None, ()
        return buffer

    def adopt(self, buffer: Lent, copy: Callable[[Buffer, Buffer], None] | None) -> None:
        """Move a lent buffer into the pool's own memory, with its elements if there is `copy`."""
        lender, self.lender = self.lender, None
        try:
            own = self.allocate(buffer.dtype, buffer.size)
        finally:
            self.lender = lender
        if copy is not None and buffer.size:
            copy(own, buffer)
        own.__del__, buffer.__del__, buffer.address = tuple, own.__del__, own.address
        buffer.owner = buffer.memory = None

    def retire(self, buffer: Buffer) -> None:
        """Never reuse a buffer's memory. Only the system knows when all work on it has ended."""
        own = buffer._free_list
        for capacity, free_list in list(self._free_lists.items()):
            if free_list is own:
                buffer.__del__ = MethodType(self._retired[capacity].append, buffer.address)
                self._grown[capacity] = 0  # In a batch, one live buffer would pin many of these.

    def _find(self, capacity: int) -> int:
        """A block of a size whose free list is empty."""
        address = self._reserve.take(capacity)
        if address is None and self._unreviewed + capacity >= _REVIEW_BYTES:
            address = self._review(capacity)
        return self._grow(capacity) if address is None else address

    def _review(self, capacity: int) -> int | None:
        """Cut a block out of idle memory, or make room for a new one, if the pool is too large."""
        used = self.used
        self._peak = max(self._peak, used + capacity)
        excess = self.reserved + capacity - self._peak - max(_IDLE_ALLOWANCE, self._peak // 4)
        if excess > 0:
            with Hold():  # A handler could allocate as well.
                self._clear_free_lists()
                if (address := self._reserve.cut(capacity)) is not None:
                    return address
                repeats = self._repeats(capacity, used)
                self._reserve.release(excess, before=0 if repeats else math.inf)
        self._unreviewed = -capacity
        return None

    def _repeats(self, capacity: int, used: int) -> bool:
        """Whether the same request has failed with as much in use: at this point of a step."""
        if (miss := (capacity, used >> 22)) in self._misses:
            return True
        self._misses[miss] = None
        if len(self._misses) > _REMEMBERED_MISSES:
            del self._misses[next(iter(self._misses))]
        return False

    def _grow(self, capacity: int) -> int:
        """Acquire a block. A size of which ever more is needed, as by a tape, comes in batches."""
        count = max(1, min(self._grown[capacity] // 8, _BATCH_BYTES // capacity, MOST_PIECES))
        try:
            address = self._acquire(capacity * count)
        except MemoryError:
            self.flush()
            try:
                address, count = self._acquire(capacity), 1
            except MemoryError:
                raise MemoryError(
                    f"cannot allocate {capacity} bytes on {self._name}, "
                    f"where arrays hold {self.reserved} bytes"
                ) from None
        self._grown[capacity] += count
        self._unreviewed += capacity * count
        self.reserved += capacity * count
        if count > 1:
            with Hold():
                self._reserve.divide(address, capacity, count, time.monotonic())
        return address

    def _free(self, address: int, nbytes: int) -> None:
        self.reserved -= nbytes
        self._grown.clear()
        self._release(address, nbytes)

    def _clear_free_lists(self) -> None:
        """Blocks get their date only here, so that dropping a buffer needs no clock."""
        for free_lists, date in (self._free_lists, time.monotonic()), (self._retired, BARRED):
            for capacity, free_list in list(free_lists.items()):
                while free_list:
                    self._reserve.add(Block(date, free_list.pop(), capacity))

    def tidy(self) -> None:
        """Release what has long been idle, beyond the allowance. This is cheap to call often."""
        now = time.monotonic()
        if now - self._tidied >= _STALE_SECONDS / 10:
            self._tidied = now
            if (excess := self.idle - _IDLE_ALLOWANCE) > 0:
                self._shrink(excess, before=now - _STALE_SECONDS)

    def flush(self) -> None:
        """Return all allocations to the system of which no piece is in use."""
        self._shrink(math.inf, before=math.inf)

    def _shrink(self, nbytes: float, before: float) -> None:
        with Hold():
            self._clear_free_lists()
            self._reserve.release(nbytes, before)
        self._peak = min(self._peak, self.reserved)


@functools.lru_cache(4096)
def _capacity(nbytes: int) -> int:
    """Rounding up by at most 1/16 lets similar sizes share a free list."""
    step = PADDING if nbytes < 32 * PADDING else 1 << nbytes.bit_length() - 5
    return -(-nbytes // step) * step or PADDING


def _bytes(free_lists: dict[int, list[int]]) -> int:
    return sum([capacity * len(free_list) for capacity, free_list in list(free_lists.items())])
