"""What a back end provides."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

from jitcore.backends.buffers import Buffer, Pool
from jitcore.ir.dtypes import NDArray, Symbol, VarType
from jitcore.ir.gemm import Form, Problem, Tiling
from jitcore.ir.kernel import Kernel
from jitcore.ir.sort import Plan, Sort, Stage


class JitBackend(Symbol):
    """Where arrays live. `Reference` interprets kernels with NumPy, to check the other two."""

    Invalid = 0
    CUDA = 1
    LLVM = 2
    Reference = 3


class Unavailable(RuntimeError):
    """A back end cannot be used on this machine."""


class Binary(NamedTuple):
    """A compiled kernel, as the disk cache keeps it."""

    text: str  # The PTX or LLVM IR.
    code: bytes
    facts: dict[str, int]  # What a launch has to know, and "operations", the instruction count.


Launcher = Callable[[int, Sequence[Buffer], Sequence[int]], None]
"""Runs a kernel, given the lane count (at least 1), the buffers and the bits of the arguments.

If it raises, the buffers that are `reused` hold what they did before, or else all that they should.
Inside an `interrupts.Hold`, it is the former.
"""


class Transcript(NamedTuple):
    """Commands to repeat. `issue` takes the addresses of scratch memory, inputs and results."""

    issue: Callable[..., None]
    scratch_bytes: int


Commands = Callable[[list[Buffer]], list[Buffer]]
"""From inputs to distinct new buffers, by allocations, fills, copies and launches."""


class Device(ABC):
    """One processor with its memory. Commands take effect in the order in which they are issued."""

    backend: JitBackend
    name: str  # Short, for messages: "llvm", "cuda:0".
    description: str
    fingerprint: str  # All that the machine code depends on, apart from jitcore and the kernel.
    pool: Pool
    logged_reads = 1 << 10  # How many reads of local memory the derivative of a loop keeps.
    splits_adjoints = False  # Whether a loop around a network and its adjoint get a kernel each.
    # What holds memory that another library has shared, its bytes, and whether that was an export.
    # Work on it may still be running, so a GPU keeps it until a `reclaim`. The host keeps nothing.
    parked: MutableSequence[tuple[object, int, bool]] = deque(maxlen=0)  # noqa: RUF012

    @abstractmethod
    def compile(self, kernel: Kernel) -> Binary: ...

    @abstractmethod
    def load(self, kernel: Kernel, binary: Binary) -> Launcher:
        """Make a binary runnable. Its code is released along with the launcher."""

    @abstractmethod
    def upload(self, target: Buffer, values: NDArray) -> None:
        """Copy in contiguous values of the buffer's type. They may change once this returns."""

    @abstractmethod
    def download(self, source: Buffer, start: int, count: int) -> NDArray:
        """Wait for the commands so far, and copy elements out."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def fill(self, target: Buffer, bits: int) -> None: ...

    def settle(self) -> None:  # noqa: B027
        """Settle the `faults.Report` of each kernel so far. They must have finished."""

    def lower(self, kernel: Kernel) -> Kernel:
        """A kernel after the passes that `compile` runs on it."""
        return kernel

    def longest_span(self, outer: int, size: int, inner: int) -> int:
        """The most elements that a REDUCE_AXIS should combine into one. It is at least 2."""
        return size

    def plan_sort(self, rows: int, size: int, dtype: VarType, indexed: bool) -> Plan:
        """How to sort so many rows of `size` keys."""
        return Plan.at_once(Sort(Stage.RADIX, indexed), rows)

    def plan_matmul(self, problem: Problem) -> Tiling:
        """How to cut matrix products into tiles."""
        return Tiling(Form(128, 128, problem.along_k), 128, 128)

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the commands so far."""

    def wait(self) -> None:  # noqa: B027
        """`synchronize`, without a `reclaim`."""

    def reclaim(self, eagerly: bool = True) -> None:  # noqa: B027
        """Release the memory that was shared with other libraries, once no kernel uses it.

        Without `eagerly` it does nothing until much has piled up, since it may have to wait.
        """

    def join(self, stream: int) -> bool:
        """Until `leave`, issue commands on another library's stream. True if a graph captures it.

        They still take effect in order with those before and after.
        """
        return False

    def leave(self) -> None:  # noqa: B027
        """Undo the last `join`."""

    def transcribe(
        self, commands: Commands, inputs: Sequence[tuple[VarType, int]]
    ) -> Transcript | None:
        """Follow commands on inputs of these types and sizes without running any, if it can.

        The caller keeps their kernels and their other buffers alive.
        """
        return None

    def has_failed(self) -> bool:
        """Whether a kernel has met a fault that is yet to be settled. This does not wait."""
        return False

    def timestamp(self) -> Any:
        """Mark the moment at which the commands so far will have finished."""
        return time.perf_counter()

    def milliseconds(self, start: Any, stop: Any) -> float:
        """The time between two timestamps."""
        return float(stop - start) * 1e3

    def __repr__(self) -> str:
        return self.name
