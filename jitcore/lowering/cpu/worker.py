"""The program of a CPU's worker thread. A vector is a packet, with an element for each lane.

A launch cuts its lanes into chunks. Each thread that takes part runs the program once to work on
chunks. When all have finished, it runs once more for each of them, in turn, to merge their results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op, Vote
from jitcore.ir.passes import Supports
from jitcore.lowering.axes import quotient
from jitcore.lowering.code import U32, Index, Shuffle
from jitcore.lowering.cpu.job import LOCKS, Field, Layout, Post
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.pointers import Mode, Pointer, Space
from jitcore.lowering.warps import Warps

U64, BYTE = VarType.UInt64, VarType.UInt8
LINE = 64  # The bytes in a line of the cache.

_FUEL = 1 << 21
"""The cost that a thread works off between two questions whether it should stop."""


def held_as(dtype: VarType) -> VarType:
    """The type of a value in a register, where a 16-bit float is the equal Float32."""
    return dtype.wide if dtype.is_half else dtype


def _for_width(code: Worker, width: int, body: Callable[..., object], *args: Hashable) -> None:
    body(code, *args)


class Chunk(NamedTuple):
    """Whole packets, or else the one at the end of a launch that is partly filled."""

    number: Value
    start: Value
    stop: Value
    partial: Value

    def share(self, tasks: Value, lanes: Value) -> tuple[Value, Value]:
        """The ends of as large a part of some tasks as the chunk has of the lanes."""
        return quotient(self.start * tasks, lanes), quotient(self.stop * tasks, lanes)


class Worker(Warps):
    """`cost` is about the number of instructions for 16 lanes, and decides the size of chunks."""

    def __init__(
        self, kernel: Kernel, target: Target, supports: Supports, width: int = 1, cost: int = 1
    ) -> None:
        super().__init__(supports)
        self.target, self.width, self.cost = target, width, cost
        self.layout, self.scratch_bytes = Layout.of(kernel), LINE
        self._temporaries: dict[int, Pointer] = {}
        self._arguments = len(Field) + kernel.buffers
        self._sizes = self._arguments + kernel.arguments
        pool, self.thread, self._first_chunk = (self.emit(Op.PARAMETER, U64) for _ in range(3))
        self._pool = Pointer(pool, U64, Space.GLOBAL)
        self.first_scratch = self.pointer(Field.SCRATCH, BYTE)
        self.own_scratch = self.first_scratch + self.thread * self.word(Field.STRIDE)
        self._fuel = self.private(VarType.Int64, 1)
        self._fuel.store(_FUEL)

    def index(self, number: Index) -> Value:
        """A value as it is, or a number as a UInt64, which addresses need not widen."""
        return number if isinstance(number, Value) else self.literal(U64, number)

    def buffer(self, slot: Index, dtype: VarType, space: Space = Space.GLOBAL) -> Pointer:
        return self.pointer(slot + len(Field), dtype, space)

    def size(self, slot: int, dtype: VarType = U32) -> Value:
        return self.word(self._sizes + self.layout.sized.index(slot), dtype)

    def argument(self, position: int, dtype: VarType) -> Value:
        return self.word(self._arguments + position, dtype)

    def number(self, instr: Instr) -> Value:
        """A kernel's LITERAL or ARGUMENT."""
        is_literal = instr.op is Op.LITERAL
        return self.copy(instr, ()) if is_literal else self.argument(instr.attr, instr.dtype)

    def copy_offset(self, slot: int) -> Value:
        """Where in scratch memory a thread's private copy of a buffer lies, or 0."""
        position = len(self.layout.sized) + list(self.layout.private).index(slot)
        return self.word(self._sizes + position)

    def scratch(self, dtype: VarType, count: int) -> Pointer:
        """New memory of this thread's, on a line of the cache. Unlike `private`, it may be large,
        and it lasts until the results are merged."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * dtype.itemsize // LINE) * LINE
        return (self.own_scratch + start).view(dtype)

    def temporary(self, dtype: VarType, count: int) -> Pointer:
        """Scratch memory that the next `temporary` may share."""
        if (nbytes := count * dtype.itemsize) not in self._temporaries:
            self._temporaries[nbytes] = self.scratch(dtype, count)
        return self._temporaries[nbytes].view(dtype)

    def hold(self, place: Pointer, value: Value) -> None:
        """Store a value as registers hold it."""
        place.store(value.cast(place.dtype))

    def held(self, place: Pointer, dtype: VarType, length: int = 0) -> Value:
        """Load what `hold` has stored, which needs no rounding."""
        value = place.load(length)
        return self.emit(Op.NARROW, dtype, (value,), None, length) if dtype.is_half else value

    def common(self, dtype: VarType, count: int) -> Pointer:
        """New memory that all threads reach."""
        return (self.first_scratch + self.scratch(dtype, count).offset).view(dtype)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self.when(self._first_chunk.bitcast(VarType.Int64) >= 0)

    def merging(self) -> contextlib.AbstractContextManager[None]:
        return self.when(self._first_chunk.bitcast(VarType.Int64) < 0)

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Chunk]:
        """The loop over the chunks that this thread gets. It belongs inside `working`."""
        current = self.variable(self._first_chunk)
        with self.repeat() as again:
            lanes, size, number = self.word(Field.LANES), self.word(Field.CHUNK), current.value
            whole = lanes & 2**64 - self.width
            start = (number * size).apply(Op.MIN, whole)
            stop = select(start == whole, lanes, (start + size).apply(Op.MIN, whole))
            yield Chunk(number, start, stop, start == whole)
            current.value = following = self._pool.atomic(Op.ADD, 1)
            again(following < self.word(Field.CHUNKS))

    @contextlib.contextmanager
    def packets(self) -> Iterator[Value]:
        """All that a simple program needs: a loop over the first lanes of this thread's packets."""
        with (
            self.working(),
            self.chunks() as chunk,
            self.count(chunk.start, chunk.stop, self.width) as start,
        ):
            yield start
            self.spend(self.cost)

    def spend(self, cost: int) -> None:
        """Account for some work, and now and then stop if the user has interrupted the launch."""
        self._fuel.store(left := self._fuel.load() - cost)
        with self.when(left < 0, rare=True):
            self._fuel.store(_FUEL)
            self._ask(Post.POLL)

    @contextlib.contextmanager
    def interruptible(self, cost: int) -> Iterator[Callable[[Value], None]]:
        """A `repeat` whose turns `spend`. It is left for the call, or LLVM would keep its state in
        memory."""
        goes_on = self.variable(self.literal(VarType.Bool, False))
        with self.repeat() as resume:
            with self.repeat() as again:
                wishes: list[Value] = []
                yield wishes.append
                goes_on.value = wishes[0]
                self._fuel.store(left := self._fuel.load() - cost)
                again(wishes[0] & (left >= 0))
            self.spend(0)
            resume(goes_on.value)

    def keep_order(self, chunk: Chunk) -> None:
        """Wait until all earlier chunks have come here. What they wrote before can then be read."""
        self._ask(Post.KEEP_ORDER, chunk.number)

    @contextlib.contextmanager
    def locked(self, number: Value) -> Iterator[None]:
        """Hold one of the pool's locks, for a moment only: other threads spin meanwhile."""
        locks = Pointer(self._pool[Post.LOCKS], U64, Space.VOLATILE)
        lock = locks.step(number % LOCKS, LINE // 8)
        with self.repeat() as again:
            with self.repeat() as still:
                still(lock.load() != 0)
            again(lock.compare_and_swap(self.index(0), self.index(1)) != 0)
        yield
        lock.atomic(Op.AND, 0)

    def _ask(self, service: Post, *args: Value) -> None:
        self.effect(Op.SERVICE, (self._pool[service], self._pool.address, self.thread, *args))

    def call(self, body: Callable[..., object], *args: Hashable) -> None:
        """Pointers that differ only in their offsets share one function."""
        flat = [self.flat(x) if isinstance(x, Pointer) else x for x in args]
        super().call(_for_width, self.width, body, *flat)

    def flat(self, pointer: Pointer) -> Pointer:
        """The same pointer, with all of its offset in its address."""
        operands = pointer.address, self.literal(VarType.Int64, pointer.offset)
        address = self.emit(Op.OFFSET, U64, operands, 1) if pointer.offset else pointer.address
        return replace(pointer, address=address, offset=0)

    def pointer_if(self, condition: Value, a: Pointer, b: Pointer) -> Pointer:
        address = select(condition, self.flat(a).address, self.flat(b).address)
        return replace(a, address=address, offset=0)

    def side(self, dtype: VarType) -> int:
        """The elements in a SIMD register."""
        return self.target.vector_bytes // held_as(dtype).itemsize

    def sequence(self, numbers: Iterable[int], dtype: VarType = U32) -> Value:
        bits = tuple(map(dtype.encode, numbers))
        return self.emit(Op.CONSTANTS, dtype, (), bits, len(bits))

    @property
    def lane(self) -> Value:
        """Each lane's place in the packet."""
        return self.sequence(range(self.width))

    def permute(self, a: Value, b: Value, positions: Iterable[int]) -> Value:
        """The elements at these positions, where those of `b` follow those of `a`."""
        chosen = tuple(positions)
        return self.emit(Op.PERMUTE, a.dtype, (a, b), chosen, len(chosen))

    def shuffle(
        self, value: Value, how: Shuffle, distance: Index, members: Value | None = None
    ) -> Value:
        """The value that another lane holds. Only FROM takes a distance that is not a number."""
        if not value.length:
            return value
        if isinstance(distance, Value):
            return self.emit(Op.ELEMENT, value.dtype, (value, distance))
        if how is Shuffle.FROM:
            return value[distance]
        lanes, step = range(value.length), -distance if how is Shuffle.UP else distance
        others = [i ^ step if how is Shuffle.XOR else i + step for i in lanes]
        return self.permute(value, value, [x if x in lanes else i for i, x in zip(lanes, others)])

    def ballot(self, condition: Value, members: Value | None = None) -> Value:
        """A bit for each lane in which the condition holds: a UInt32, or if need be a UInt64."""
        condition = self.splat(condition, condition.length or self.width)
        return self.emit(Op.BALLOT, U64 if condition.length > 32 else U32, (condition,))

    @contextlib.contextmanager
    def each(self, bits: Value) -> Iterator[Value]:
        """A loop over the lanes that a `ballot` has."""
        left = self.variable(bits)
        with self.when(bits != 0), self.repeat() as again:
            yield left.value.apply(Op.TZCNT)
            left.value &= left.value - 1
            again(left.value != 0)

    def mask(self, bits: Value, length: int) -> Value:
        """The inverse of `ballot`."""
        return self.emit(Op.MASK, VarType.Bool, (bits,), None, length)

    def _runs(self, followers: Value) -> tuple[Value, list[Value]]:
        """One number has the bits of all lanes, so this needs no vector arithmetic."""
        reaches = [followers >> 1]
        for distance in self._distances[:-1]:
            reaches.append(reaches[-1] & reaches[-1] >> distance)
        return self.mask(~followers, self.width), [self.mask(x, self.width) for x in reaches]

    def any(self, condition: Value, among: Vote = Vote.WARP) -> Value:
        return self.ballot(condition) != 0 if condition.length else condition

    def all(self, condition: Value) -> Value:
        return self.ballot(condition) == 2**condition.length - 1 if condition.length else condition

    def fold(self, op: Op, vector: Value) -> Value:
        """All elements of a vector, whose length is a power of two, combined pairwise."""
        while (half := vector.length // 2) > 1:
            vector = vector[:half].apply(op, vector[half:])
        return vector[0].apply(op, vector[1]) if half else vector[0]

    def first(self, count: Value, length: int) -> Value:
        """A mask for as many elements of a vector, or for all."""
        return self.sequence(range(length)) < count.cast(U32)

    def store_first(self, count: Value, *stores: tuple[Pointer, Value]) -> None:
        """Store as many elements of each vector, or all. Some processors are slow with a mask."""

        def store(when: Value | bool) -> None:
            for place, vector in stores:
                place.store(vector, when)

        length = stores[0][1].length
        self.either(count >= length, lambda: store(True), lambda: store(self.first(count, length)))

    def blend(self, place: Pointer, mask: Value, value: Value) -> Value:
        """`hold` a vector where the mask is true, in memory of this thread's. Gives all of it.

        The load is volatile, or LLVM would make a masked store of this.
        """
        place, length = place.view(space=Space.VOLATILE), mask.length or self.width
        self.hold(place, blended := select(mask, value, self.held(place, value.dtype, length)))
        return blended

    def stream(self, pointer: Pointer, value: Value) -> None:
        """Store whole, aligned lines past the caches, which saves reading them."""
        args = pointer.address, value, self.literal(VarType.Bool, True)
        self.emit(Op.PUT, pointer.dtype, args, pointer.place(Mode.WRITE, True), value.length)

    def prefetch(self, pointer: Pointer, count: int = 1, level: int = 2) -> None:
        """Ask for elements, which need not exist, in the cache of this level."""
        for offset in range(0, count * pointer.dtype.itemsize, LINE):
            line = pointer.view(BYTE) + offset
            self.effect(Op.PREFETCH, (line.address,), line.place(Mode.READ, level))
