"""The 64-bit words that a launch passes to a kernel."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, ReduceOp

LANES, FAULT, COUNTERS, SCRATCH = range(4)
"""The lane count; where to report a failed check; two counters of blocks; and memory with a record
per block for each scan, followed by a partial result per block for each reduction."""

STARTED, FINISHED = 0, 1
"""The positions of the counters."""

RECORD_WORDS = 2
"""Of a block's record in a scan. The launch zeroes it."""

NOT_PRIVATE = 2**32 - 1
MAX_PARAMETER_BYTES = 4096


class Words(NamedTuple):
    """The positions of a launch's words.

    After the four above come the addresses, the sizes and the arguments. Then, for each buffer that
    may have private copies, come their offset in shared memory and log2 of their number.
    """

    buffers: int
    arguments: int
    private: int

    def address(self, slot: int) -> int:
        return 4 + slot

    def size(self, slot: int) -> int:
        return 4 + self.buffers + slot

    def argument(self, position: int) -> int:
        return 4 + 2 * self.buffers + position

    def copies(self, position: int) -> int:
        return self.argument(self.arguments) + 2 * position

    @property
    def total(self) -> int:
        return self.copies(self.private)

    @property
    def indirect(self) -> bool:
        """Whether there are too many for the parameters, which then hold only their address."""
        return 8 * self.total > MAX_PARAMETER_BYTES


def private_candidates(kernel: Kernel) -> dict[int, tuple[ReduceOp, int]]:
    """The OPENs whose writes all combine by one op, with that op and the writes per lane.

    Outer products have sums of their own, and need no private copy.
    """
    ops: dict[int, set[ReduceOp]] = {}
    counts = Counter[int]()
    for value, origin in kernel.origins().items():
        op, _, _, attr, _ = kernel.instrs[value]
        if op in (Op.WRITE, Op.UPDATE, Op.OUTER):
            ops.setdefault(origin, set()).add(ReduceOp.Add if op is Op.OUTER else attr.combine)
            counts[origin] += op is not Op.OUTER
    return {
        origin: (next(iter(found)), counts[origin])
        for origin, found in ops.items()
        if len(found) == 1 and ReduceOp.Identity not in found and counts[origin]
    }
