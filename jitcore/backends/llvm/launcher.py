"""Launching a compiled kernel: cutting its lanes into chunks, and writing its job."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Sequence

from jitcore.backends import faults, interrupts
from jitcore.backends.buffers import PADDING, Buffer, Pool
from jitcore.backends.host import restored_on_failure
from jitcore.backends.llvm import thread_pool
from jitcore.backends.llvm.engine import Library
from jitcore.backends.llvm.threads import expand_threshold, thread_count
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Fault, Op
from jitcore.lowering.cpu.job import MAX_CHUNKS, Field, Layout

_CHUNK_COST = 1 << 20
"""Lanes times their cost, for some tens of microseconds: enough to be worth a thread's while."""

_KEPT_SCRATCH = 64 << 20
_FIELDS = len(Field)
_POLL = id(interrupts.poll)

_COPY_RATE = 5e9
"""About as many bytes as one thread copies in a second."""


class Launcher:
    """A kernel in executable memory."""

    def __init__(self, kernel: Kernel, library: Library, facts: dict[str, int], pool: Pool) -> None:
        self._library, self._pool, self._fault = library, pool, (ctypes.c_int64 * 3)()
        self._code, self._record = library.address("kernel"), ctypes.addressof(self._fault)
        self._written = faults.written_slots(kernel)
        self._opened = [kernel.instrs[value].attr for value in kernel.find(Op.OPEN)]
        self._loops = bool(kernel.loops())
        self._reads_back = bool(kernel.find(Op.UPDATE) or kernel.gathered())
        self._seconds = float("inf")  # That the last launch of a loop with writes took.
        self._width, self._scratch = facts["width"], facts["scratch"]
        self._grain = max(_CHUNK_COST // facts["cost"], 1)
        self._sized, private = Layout.of(kernel)
        self._private, self._no_copies = list(private), [0] * len(private)
        self._loaded = [kernel.instrs[value].attr for value in kernel.find(Op.LOAD)]
        self._spooled = 8 * len(kernel.find(Op.SCAN))
        self._words = _FIELDS + kernel.buffers + kernel.arguments + len(self._sized) + len(private)
        self._pack = struct.Struct(f"{self._words}Q").pack
        self._latest = self._cut(0)

    def _cut(self, lanes: int) -> tuple[int, int, int, int]:
        """The lanes, those in a chunk, the chunks, and the lanes that fill no packet.

        The chunks depend on nothing but the kernel and the lanes, and so do reductions.
        """
        rest = lanes % self._width
        chunk = -(-max(self._grain, lanes // (MAX_CHUNKS - 1) + 1) // self._width) * self._width
        return lanes, chunk, -((rest - lanes) // chunk) + (rest > 0), rest

    def _overwrite(
        self, lanes: int, buffers: Sequence[Buffer], arguments: Sequence[int], slots: list[int]
    ) -> None:
        """Run a kernel that may never end, so that stopping it leaves these slots as they were.

        That takes a copy of them or, if it is quicker, a first run that writes somewhere else.
        """
        targets = [buffers[slot] for slot in slots]
        copying = sum(target.nbytes for target in targets) / _COPY_RATE
        if self._reads_back or copying < self._seconds:
            with restored_on_failure(targets, self._pool):
                start = time.perf_counter()
                self(lanes, buffers, arguments, _POLL)
        else:
            rehearsal = list(buffers)
            for slot, target in zip(slots, targets):
                rehearsal[slot] = self._pool.allocate(target.dtype, target.size)
            self(lanes, rehearsal, arguments, _POLL)
            start = time.perf_counter()
            self(lanes, buffers, arguments, 0)
        self._seconds = time.perf_counter() - start

    def __call__(
        self,
        lanes: int,
        buffers: Sequence[Buffer],
        arguments: Sequence[int],
        poll: int | None = None,
    ) -> None:
        if poll is None:
            poll = _POLL
            if self._opened and (reused := _reused(buffers, self._opened)):
                if self._loops:
                    return self._overwrite(lanes, buffers, arguments, reused)
                poll = 0
        known, chunk, chunks, rest = self._latest
        if lanes != known:
            _, chunk, chunks, rest = self._latest = self._cut(lanes)
        workers = thread_pool.idle.pop() if thread_pool.idle else thread_pool.ThreadPool()
        try:
            threads, stride, copies = 1, self._scratch + self._spooled * chunk, self._no_copies
            if lanes >= 2 * chunk:
                threads = workers.spawn(min(thread_count(), lanes // chunk))
                stride, copies = self._place_copies(stride, lanes, buffers, threads)
            if threads * stride > workers.capacity:
                workers.reserve(threads * stride)
            borrowed = _borrowed(buffers, self._loaded) if rest else []
            tail = self._words if borrowed else _FIELDS
            words = [
                self._code, self._record, lanes, chunk, chunks, threads, workers.scratch,
                stride, tail, self._scratch, poll,
            ]  # fmt: skip
            reported = False
            for buffer in buffers:
                words.append(buffer.address)
                if buffer.reports:
                    reported = True
            words += arguments
            for slot in self._sized:
                words.append(buffers[slot].size)
            words += copies
            job = self._pack(*words)
            if borrowed:
                tails = ctypes.create_string_buffer(PADDING * len(borrowed))
                job += _padded_tails(buffers, borrowed, lanes - rest, ctypes.addressof(tails))
            workers.launch(job)
        except BaseException:
            self._fault[0] = 0
            raise
        finally:
            thread_pool.idle.append(workers)
        if self._fault[0]:
            error, self._fault[0] = Fault.exception(*self._fault), 0
            faults.spread(buffers, self._written, (faults.Report().settle(error),))
        elif reported:
            faults.spread(buffers, self._written, ())
        if workers.capacity > _KEPT_SCRATCH:
            workers.reserve(0)

    def _place_copies(
        self, stride: int, lanes: int, buffers: Sequence[Buffer], threads: int
    ) -> tuple[int, list[int]]:
        """A thread's scratch bytes, and the offsets of the targets that beat atomics as copies."""
        offsets = []
        for slot in self._private:
            target = buffers[slot]
            cheap = target.size <= max(4096, 4 * lanes // threads)
            wanted = threads > 1 and cheap and 0 < target.size <= expand_threshold()
            offsets.append(stride if wanted else 0)
            stride += wanted * -(-target.nbytes // PADDING) * PADDING
        return stride, offsets


def _reused(buffers: Sequence[Buffer], slots: list[int]) -> list[int]:
    return [slot for slot in slots if hasattr(buffers[slot], "reused")]


def _borrowed(buffers: Sequence[Buffer], slots: list[int]) -> list[int]:
    return [slot for slot in slots if buffers[slot].owner is not None]


def _padded_tails(buffers: Sequence[Buffer], slots: list[int], start: int, room: int) -> bytes:
    """Addresses under which a whole packet can be loaded at `start`, from unpadded buffers too."""
    addresses = [buffer.address for buffer in buffers]
    for number, slot in enumerate(slots):
        skipped, copy = start * buffers[slot].dtype.itemsize, room + number * PADDING
        ctypes.memmove(copy, addresses[slot] + skipped, buffers[slot].nbytes - skipped)
        addresses[slot] = (copy - skipped) % 2**64
    return struct.pack(f"{len(addresses)}Q", *addresses)
