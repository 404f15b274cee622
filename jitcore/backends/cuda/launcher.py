"""Launching one compiled kernel."""

from __future__ import annotations

import ctypes
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from jitcore.backends import faults
from jitcore.backends.buffers import Buffer
from jitcore.backends.cuda import driver
from jitcore.backends.cuda.driver import api, checked
from jitcore.backends.cuda.reports import Reports
from jitcore.backends.interface import Binary, Device
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op
from jitcore.lowering.gpu.target import Target
from jitcore.lowering.gpu.words import NOT_PRIVATE, RECORD_WORDS, SCRATCH, Words

MAX_ROUNDS = 256
"""Per block. This bounds the terms in a thread's float32 sums, at any number of lanes."""

_MANY_BLOCKS = 1 << 14
"""From here on a block takes two rounds, unless it has shared memory, which a scan or a matrix
product uses for one round only."""

_PRIVATE_BYTES = 64 << 10
_PRIVATE_ENTRIES = 256  # Copies of a tiny target multiply up to this, to spread the contention.

Result = TypeVar("Result")
DriverCall = tuple[Callable[..., object], tuple[object, ...]]


class Gpu(Device):
    """What a launch needs of its device."""

    target: Target
    processors: int
    context: driver.PrimaryContext
    reports: Reports
    counters_address: int
    retired: list[object]  # Modules to unload.
    transcript: list[DriverCall] | None = None  # If set, commands go there instead.

    @property
    @abstractmethod
    def stream(self) -> api.CUstream:
        """Where the next command goes."""

    def issue(self, function: Callable[..., tuple[object, ...]], *args: object) -> None:
        """Make a driver call that puts a command on the stream."""
        if self.transcript is None:
            self.context.call(function, *args)
        else:
            self.transcript.append((function, args))

    def with_room(self, function: Callable[..., Result], *args: object) -> Result:
        """Make a call in which the driver allocates, as it does for code and for local memory."""
        try:
            return function(*args)
        except MemoryError:
            self.reclaim()
            self.pool.flush()
        return function(*args)


class Launcher:
    """A loaded kernel with its argument block. The device's context is current when it is made."""

    def __init__(self, device: Gpu, kernel: Kernel, binary: Binary) -> None:
        facts, self._device = binary.facts, device
        self._threads, self._round, self._shared = facts["threads"], facts["round"], facts["shared"]
        self._scans = facts["scans"]
        self._scratch_words = self._scans * RECORD_WORDS + facts["reductions"]
        self._persistent = bool(facts["persistent"] or facts["reductions"])
        self._private = [
            (facts[f"slot {i}"], facts[f"writes {i}"]) for i in range(facts["private"])
        ]
        self._words = Words(kernel.buffers, kernel.arguments, len(self._private))
        self._written = faults.written_slots(kernel)
        self._checks = bool(kernel.find(Op.CHECK, Op.MEMORY, Op.OPEN, Op.LOCAL))
        self._no_report = device.reports.address, ()
        self._indirect = self._words.indirect
        self._format = struct.Struct(f"<{self._words.total}Q")
        self._block = ctypes.create_string_buffer(self._format.size)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self._block))
        self._parameters = ctypes.addressof(self._pointers)
        self._resident: dict[int, int] = {}
        self._module = checked(api.cuModuleLoadData(binary.code))
        self._function = checked(api.cuModuleGetFunction(self._module, b"kernel"))
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(api.cuFuncSetAttribute(self._function, limit, device.target.shared_bytes))

    def __del__(self) -> None:
        if hasattr(self, "_module"):
            self._device.retired.append(self._module)  # It may still be running.

    def _grid(self, rounds: int, shared: int) -> int:
        """The number of blocks: whole waves of as many as the device holds at once."""
        if self._scans:  # A scan needs a block for each round.
            return rounds
        if shared not in self._resident:
            occupancy = api.cuOccupancyMaxActiveBlocksPerMultiprocessor
            with self._device.context:
                per_processor = checked(occupancy(self._function, self._threads, shared))
            self._resident[shared] = max(1, per_processor) * self._device.processors
        wave = self._resident[shared]
        return min(rounds, wave * -(-rounds // (wave * MAX_ROUNDS)))

    def _privatize(
        self, lanes: int, rounds: int, buffers: Sequence[Buffer]
    ) -> tuple[list[int], int]:
        """Give private copies to the targets that a block writes more often than they have
        elements. Returns their words, and the shared memory needed with them."""
        words: list[int] = []
        shared = self._shared
        limit = min(shared + _PRIVATE_BYTES, self._device.target.shared_bytes)
        for slot, writes in self._private:
            target = buffers[slot]
            shift = min(5, max(0, (_PRIVATE_ENTRIES // max(1, target.size)).bit_length() - 1))
            needed = shared + -(-(target.nbytes << shift) // 16) * 16
            if needed <= limit and lanes * writes >= target.size * self._grid(rounds, needed):
                words += shared, shift
                shared = needed
            else:
                words += NOT_PRIVATE, 0
        return words, shared

    def __call__(self, lanes: int, buffers: Sequence[Buffer], arguments: Sequence[int]) -> None:
        device, shared = self._device, self._shared
        grid = rounds = -(-lanes // self._round)
        private: Sequence[int] = ()
        if self._private:
            private, shared = self._privatize(lanes, rounds, buffers)
        if self._persistent or shared != self._shared:
            grid = self._grid(rounds, shared)
        elif rounds >= _MANY_BLOCKS and not shared:
            grid = -(-rounds // 2)
        record, reports = device.reports.current() if self._checks else self._no_report
        words, reported = [lanes, record, device.counters_address, 0], self._checks
        # Temporaries may go back to the pool at once: whoever gets them next runs later.
        if self._scratch_words:
            scratch = device.pool.allocate(VarType.UInt64, grid * self._scratch_words)
            words[SCRATCH] = scratch.address
            if self._scans:
                device.fill(scratch, 0)
        for buffer in buffers:
            words.append(buffer.address)
        for buffer in buffers:
            words.append(buffer.size)
            if buffer.reports:
                reported = True
        if reported:
            faults.spread(buffers, self._written, reports)
        launch = (
            self._function, grid, 1, 1, self._threads, 1, 1, shared, device.stream,
            self._parameters, 0,
        )  # fmt: skip
        if device.transcript is not None:
            if self._indirect:
                raise NotImplementedError("a transcript cannot upload parameters")
            # The record for faults is that of the thread which repeats the launch.
            packed = self._block, 0, lanes, device.reports, *words[2:], *arguments, *private
            device.transcript += (self._format.pack_into, packed), (api.cuLaunchKernel, launch)
            return
        self._format.pack_into(self._block, 0, *words, *arguments, *private)
        if self._indirect:
            table = device.pool.allocate(VarType.UInt64, self._words.total)
            device.upload(table, np.frombuffer(self._block.raw, np.uint64))
            struct.pack_into("<Q", self._block, 0, table.address)
        device.with_room(device.context.call, api.cuLaunchKernel, *launch)
