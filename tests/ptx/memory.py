"""The state spaces. Each turns the addresses of an access into positions in its `data`."""

import bisect
import mmap

import numpy as np

from tests.ptx.numbers import POISON, U8, U64
from tests.ptx.table import Fault

SHARED_START = 1024
"""The address of a block's first byte. As on recent cards, it is not 0."""

WINDOWS = {"shared": 1 << 56, "local": 2 << 56, "const": 3 << 56, "param": 4 << 56, "global": 0}
"""Where each space lies among generic addresses."""

_GAP = 4096  # Between allocations.
_POISONED_BYTES = (
    16 << 20
)  # Of an allocation. The rest is left untouched, so that it costs nothing.


def poisoned(nbytes):
    return np.full(-(-nbytes // 16) * 2, POISON, U64).view(U8)


def reserved(nbytes):
    """Zeros that cost nothing until they are touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return mmap.mmap(-1, nbytes, flags)


def check_alignment(addresses, nbytes):
    if int(np.bitwise_or.reduce(addresses)) & nbytes - 1:
        address = addresses[np.flatnonzero(addresses & nbytes - 1)[0]]
        raise Fault(f"the address {address:#x} is not aligned to {nbytes} bytes")


class Global:
    """A card's memory. Its addresses are those of the host, so that copies are `memmove`."""

    def __init__(self, nbytes):
        self._map = reserved(nbytes)
        self.data = np.frombuffer(self._map, U8)
        self.base = self.data.ctypes.data
        self._starts, self._ends = [self.base], [self.base]
        # Sorted ranges of addresses that are allocated, but lie past the end of an array.
        self.paddings = []

    def allocate(self, nbytes):
        """An address, or None if there is no room."""
        limits = [*self._starts[1:], self.base + self.data.size]
        for i, (end, limit) in enumerate(zip(self._ends, limits), 1):
            start = end + _GAP + -end % mmap.PAGESIZE
            if start + nbytes + _GAP <= limit:
                self._starts.insert(i, start)
                self._ends.insert(i, start + nbytes)
                self.poison(start, nbytes)
                return start
        return None

    def poison(self, address, nbytes):
        first = (address - self.base) // 8
        self.data.view(U64)[first : first + -(-min(nbytes, _POISONED_BYTES) // 8)] = POISON

    def free(self, address):
        i = self._starts.index(address)
        self._map.madvise(mmap.MADV_DONTNEED, address - self.base, self._ends[i] - address)
        del self._starts[i], self._ends[i]

    def holds(self, address, nbytes=1):
        i = bisect.bisect_right(self._starts, address) - 1
        return i >= 0 and address + nbytes <= self._ends[i]

    def view(self, address, nbytes):
        if not self.holds(address, nbytes):
            raise Fault(f"the {nbytes} bytes at {address:#x} are not in an allocation")
        return self.data[address - self.base :][:nbytes]

    def locate(self, addresses, nbytes, threads):
        low, high = int(addresses.min()), int(addresses.max())
        if not self.holds(low, high - low + nbytes):
            ends = np.array([0, *self._ends])[np.searchsorted(self._starts, addresses, "right")]
            if (outside := np.flatnonzero((addresses + nbytes > ends) | (addresses < 0))).size:
                first = outside[0]
                raise Fault(f"the global address {addresses[first]:#x} is out of bounds")
        for i in range(bisect.bisect(self.paddings, (high + 1,)) - 1, -1, -1):
            start, end = self.paddings[i]
            if end <= low:
                break
            if (past := addresses[(addresses >= start) & (addresses < end)]).size:
                raise Fault(f"an access starts {past[0] - start} bytes past the end of its array")
        return addresses - self.base


class Divided:
    """A space of which each owner, such as a block or a thread, has its own `start` to `end`."""

    def __init__(self, name, start, end, owners, content=None):
        """`owners` has the number of each thread's."""
        self.name, self.start, self.end = name, start, end
        self.stride = -(-(end - start) // 128) * 128
        self.origins = owners * self.stride - start
        self.data = poisoned(self.stride * (int(owners[-1]) + 1))
        if content:
            self.data[: len(content)] = np.frombuffer(content, U8)

    def locate(self, addresses, nbytes, threads):
        low, high = int(addresses.min()), int(addresses.max())
        if low < self.start or high + nbytes > self.end:
            raise Fault(
                f"the {self.name} address {low if low < self.start else high} is out of bounds: "
                f"there are the bytes from {self.start} to {self.end}"
            )
        return addresses + self.origins[threads]
