"""The program of a GPU's block of threads."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcore.ir.builder import Body, Value, select
from jitcore.ir.dtypes import Symbol, VarType
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes import Supports
from jitcore.lowering.code import U32, Index, Shuffle
from jitcore.lowering.gpu.division import divide
from jitcore.lowering.gpu.target import WARP, Target
from jitcore.lowering.gpu.words import COUNTERS, LANES, STARTED, Words
from jitcore.lowering.pointers import Area, Mode, Pointer, Space, Touch
from jitcore.lowering.warps import Warps

ALL_LANES = 2**WARP - 1


class Step(Symbol):
    """What a SYNC does."""

    FENCE = 0  # Other blocks see this thread's writes so far before any later ones.
    COMMIT_COPIES = 1  # The copies since the last such step form a group.
    AWAIT_COPIES = 2
    OPEN_PRODUCTS = 3  # Registers are ready for an MMA_ASYNC.
    COMMIT_PRODUCTS = 4
    AWAIT_PRODUCTS = 5
    RELEASE_PRODUCTS = 6  # Commits them, and leaves it to a pass to await them.
    FENCE_BULK = 7  # Bulk copies see this thread's writes so far.
    MEET_HELPERS = 8  # A barrier that includes them.
    FEWER_REGISTERS = 9  # Each thread of this warpgroup keeps so many.
    MORE_REGISTERS = 10


class Signal(Symbol):
    """What a SIGNAL does with a counter in shared memory, an `mbarrier`, and with a number.

    A phase of the counter ends when all arrivals and all bytes that it expects have come.
    """

    START = 0  # Each phase expects so many arrivals.
    ARRIVE = 1
    EXPECT = 2  # Arrive, and expect so many more bytes.
    TEST = 3  # Whether the latest phase with this parity has ended.
    FENCE_MAP = 4  # No counter but a map of so many bytes, which the host has written.


class Sync(NamedTuple):
    """The attribute of a SYNC."""

    step: Step
    groups: int | None = None  # How many of the newest need not be awaited.
    touches: tuple[Touch, ...] = ()


class Block(Warps):
    """The program of a block, while it is being written. `facts` tell the launcher how to run
    it."""

    width = WARP

    def __init__(self, target: Target, supports: Supports, words: Words, threads: int) -> None:
        super().__init__(supports)
        self.target, self.words = target, words
        self.threads, self.warps = threads, threads // WARP
        self.helpers = 0  # Further threads, which take no part in barriers.
        self.shared_bytes = 0
        self.blocks_wanted = 0  # On one processor. The assembler then limits the registers.
        self.facts = dict.fromkeys(("persistent", "scans", "reductions", "private"), 0)

    @property
    def thread(self) -> Value:
        return self.emit(Op.THREAD_ID, U32)

    @property
    def lane(self) -> Value:
        return self.thread % WARP

    @property
    def warp(self) -> Value:
        return self.thread // WARP

    @property
    def number(self) -> Value:
        """The block's place in the grid."""
        return self.emit(Op.BLOCK_ID, U32)

    @property
    def blocks(self) -> Value:
        return self.emit(Op.BLOCKS, U32)

    def buffer(self, slot: Index, dtype: VarType, space: Space = Space.GLOBAL) -> Pointer:
        return self.pointer(slot + self.words.address(0), dtype, space)

    def size(self, slot: int) -> Value:
        return self.word(self.words.size(slot), U32)

    def argument(self, position: int, dtype: VarType) -> Value:
        return self.word(self.words.argument(position), dtype)

    def shared(self, dtype: VarType, count: int, alignment: int = 128) -> Pointer:
        """New shared memory. Barriers between its accesses are placed by a pass."""
        start = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = start + -(-count * dtype.itemsize // 128) * 128
        area = Area.new(count * dtype.itemsize)
        return Pointer(self.emit(Op.SHARED, U32), dtype, Space.SHARED, start, area)

    @contextlib.contextmanager
    def rounds(self, size: int, first: Value | None = None) -> Iterator[Value]:
        """The loop in which the blocks share out the launch's lanes, `size` at a time."""
        self.facts["round"] = size
        start = self.number if first is None else first
        with self.count(start, self.round_count(size), self.blocks, Vote.BLOCK) as number:
            yield number

    def round_count(self, size: int) -> Value:
        """How many rounds of this size the launch's lanes make."""
        return (self.word(LANES, U32) - 1) // size + 1

    def ticket(self, counter: int) -> Value:
        """Add this block to a counter of the launch. Its first thread gets the count before
        that."""
        # The counter wraps to 0 at the last block, ready for the next kernel.
        place = self.pointer(COUNTERS, U32) + counter
        return place.atomic(Op.MOD, self.blocks - 1, when=self.thread == 0)

    def in_order_of_start(self) -> Value:
        """The block's rank among those that have started.

        CUDA may start blocks in any order, but one that waits only for lower ranks never waits for
        a block that cannot run.
        """
        (number := self.shared(U32, 1)).store(self.ticket(STARTED), self.thread == 0)
        return number.load()

    def shuffle(
        self, value: Value, how: Shuffle, distance: Index, members: Value | None = None
    ) -> Value:
        args = value, self.index(distance), self._among(members)
        return self.emit(Op.SHUFFLE, value.dtype, args, how, value.length)

    def ballot(self, condition: Value, members: Value | None = None) -> Value:
        return self.emit(Op.BALLOT, U32, (condition, self._among(members)))

    def _among(self, members: Value | None) -> Value:
        return self.index(ALL_LANES) if members is None else members

    def warp_reduce(self, op: Op, value: Value, members: Value | None = None) -> Value:
        """Combine the values of a warp. `members` needs compute capability 8.0 and 32-bit
        integers."""
        whole = value.dtype.is_integer and value.dtype.bits == 32 and not value.length
        if self.target.sm >= 80 and whole and op in (Op.ADD, Op.MIN, Op.MAX):
            return self.emit(Op.WARP_REDUCE, value.dtype, (value, self._among(members)), op)
        assert members is None
        return super().warp_reduce(op, value)

    def present(self) -> Value:
        """A bit for each thread of the warp that happens to be at this instruction too."""
        return self.emit(Op.PRESENT, U32)

    def any(self, condition: Value, among: Vote) -> Value:
        """Whether a condition holds in any thread of a group."""
        if among.value <= Vote.THREAD.value:
            return condition
        return self.emit(Op.ANY, VarType.Bool, (condition,), among)

    def _has(self, op: Op, source: VarType, dtype: VarType, length: int) -> bool:
        divides = length and (op, dtype) == (Op.DIV, VarType.Float32)
        return not divides and super()._has(op, source, dtype, length)

    def _expand(
        self, op: Op, dtype: VarType, args: Sequence[Value], attr: object, length: int
    ) -> Value:
        if (op, dtype) != (Op.DIV, VarType.Float32):
            return super()._expand(op, dtype, args, attr, length)
        return divide(self, *args)

    def rarely(
        self, condition: Value, function: Body, inputs: Sequence[Value], usual: Sequence[Value]
    ) -> list[Value]:
        """`function(*inputs)` where a condition holds, and else the `usual` values.

        A vector takes one branch. In it, its elements take turns at the first position.
        """
        length, results = condition.length, [self.variable(x) for x in usual]
        with self.when(functools.reduce(operator.or_, condition), rare=True):
            waiting = [self.variable(x) for x in (condition, *inputs)]
            with self.count(0, max(length, 1), together=Vote.THREAD):
                olds = [variable.value for variable in (*results, *waiting)]
                firsts, count = [old[0] for old in olds], len(results)
                chosen = zip(function(*firsts[count + 1 :]), firsts)
                firsts[:count] = [select(firsts[count], new, old) for new, old in chosen]
                for variable, old, first in zip((*results, *waiting), olds, firsts):
                    variable.value = self.pack((old[1:], first)) if old.length > 1 else first
        return [result.value for result in results]

    def opaque(self, value: Value) -> Value:
        """A copy of a value, about which the assembler knows nothing."""
        return self.emit(Op.OPAQUE, value.dtype, (value,), None, value.length)

    def hidden_private(self, dtype: VarType, count: int) -> Pointer:
        """Private memory, behind an opaque address. If the assembler knew the address, it would
        store late or keep the values in registers."""
        address = self.private(dtype, count).address
        return Pointer(self.emit(Op.OPAQUE, address.dtype, (address,), True), dtype, Space.ANYWHERE)

    def barrier(self, among: Vote = Vote.BLOCK) -> None:
        """A barrier for other reasons than shared memory."""
        self.effect(Op.BARRIER, (), among)

    def sync(self, step: Step, groups: int | None = None, touches: tuple[Touch, ...] = ()) -> None:
        self.effect(Op.SYNC, (), Sync(step, groups, touches))

    def start_copy(self, target: Pointer, source: Pointer, count: Index, nbytes: int = 16) -> None:
        """Fill 4, 8 or 16 aligned bytes of shared memory with `count` elements, and then zeros.

        They are there after `await_copies`. It needs compute capability 8.0.
        """
        args = target.address, source.address, self.index(count * source.dtype.itemsize)
        self.effect(Op.COPY, args, target.place(Mode.COPY, (source.offset, nbytes)))

    def start_box(
        self,
        target: Pointer,
        mapped: Pointer,
        corner: Value,
        top: Value,
        left: Value,
        full: Pointer,
    ) -> None:
        """Start a bulk copy of the box that a `box_map` describes, whose bytes `full` counts.

        The box lies at the address `corner`. It is copied from (top, left) on, and zeros follow.
        """
        place = left, top, corner.cast(U32) >> 4, (corner >> 32).cast(U32)
        addresses = [x.address + x.offset for x in (target, mapped, full)]
        self.effect(Op.COPY_BOX, (*addresses, *place))

    def signal(self, what: Signal, counter: Pointer, number: Index) -> Value:
        """Act on a counter in shared memory."""
        args = counter.address + counter.offset, self.index(number)
        return self.emit(Op.SIGNAL, VarType.Bool, args, what)

    def await_phase(self, counter: Pointer, parity: Value) -> None:
        """Wait until a counter's latest phase with this parity has ended."""
        with self.repeat() as again:
            again(~self.signal(Signal.TEST, counter, parity))

    def await_copies(self, *targets: Pointer, but: int = 0) -> None:
        """Wait for all groups of copies but the newest few."""
        if self.target.sm >= 80:
            arrived = tuple(touch for target in targets for touch in target.touches(Mode.ARRIVAL))
            self.sync(Step.AWAIT_COPIES, but, arrived)

    def commit_copies(self) -> None:
        """Make a group of the copies that were started since the last one."""
        if self.target.sm >= 80:
            self.sync(Step.COMMIT_COPIES)
