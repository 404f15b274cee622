"""What the lanes of a warp compute together. On a CPU, the warp is a SIMD packet."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import VarType, sized
from jitcore.ir.ops import MAX_LANES, Op
from jitcore.lowering.code import Code, Index, Shuffle
from jitcore.lowering.pointers import Pointer, Space


class Write(NamedTuple):
    """Values for the elements from an index on, in the lanes of a mask."""

    at: Value
    values: list[Value]
    mask: Value


class Warps(Code, ABC):
    """A program whose lanes exchange values. `members` has a bit for each lane that takes part."""

    width: int

    def buffer(self, slot: Index, dtype: VarType, space: Space = Space.GLOBAL) -> Pointer:
        """The start of one of the launch's buffers."""
        raise NotImplementedError

    def size(self, slot: int) -> Value:
        """The number of elements in a buffer that the launch passes."""
        raise NotImplementedError

    def argument(self, position: int, dtype: VarType) -> Value:
        """One of the launch's scalar arguments."""
        raise NotImplementedError

    @property
    @abstractmethod
    def lane(self) -> Value:
        """The place within the warp."""

    @abstractmethod
    def shuffle(
        self, value: Value, how: Shuffle, distance: Index, members: Value | None = None
    ) -> Value:
        """The value that another lane holds."""

    @abstractmethod
    def ballot(self, condition: Value, members: Value | None = None) -> Value:
        """A bit for each lane in which the condition holds."""

    @property
    def _distances(self) -> list[int]:
        return [1 << level for level in range(self.width.bit_length() - 1)]

    def warp_reduce(self, op: Op, value: Value) -> Value:
        """All lanes' values combined, in each of them."""
        for distance in reversed(self._distances):
            value = value.apply(op, self.shuffle(value, Shuffle.XOR, distance))
        return value

    def warp_scan(self, value: Value, op: Op = Op.ADD) -> Value:
        """Each lane's value combined with those of the lanes below it."""
        for distance in self._distances:
            below = self.shuffle(value, Shuffle.UP, distance)
            value = select(self.lane >= distance, below.apply(op, value), value)
        return value

    def followers(self, write: Write, members: Value | None = None) -> Value:
        """A bit for each lane that writes to the same index as the lane below it."""
        key = select(write.mask, write.at, MAX_LANES)  # Which is no index.
        repeats = write.mask & (key == self.shuffle(key, Shuffle.UP, 1, members))
        votes = self.ballot(repeats, members)
        return votes & (~votes.like(1) if members is None else members << 1)

    def _runs(self, followers: Value) -> tuple[Value, list[Value]]:
        """Whether a lane is the first of its run, and whether that goes on for each distance."""
        onward = followers >> self.lane.cast(followers.dtype)
        ends = ~onward >> 1
        return onward & 1 == 0, [ends & (1 << distance) - 1 == 0 for distance in self._distances]

    def merged(self, op: Op, write: Write, followers: Value, members: Value | None = None) -> Write:
        """A write with the same effect, in which the first lane of a run of equal indices stands
        for all. Updates of one address take turns, as when samples add to a pixel."""
        (leads, reaches), totals = self._runs(followers), []
        for value in write.values:
            for distance, goes_on in zip(self._distances, reaches):
                further = self.shuffle(value, Shuffle.DOWN, distance, members)
                value = select(goes_on, value.apply(op, further), value)
            totals.append(value)
        return Write(write.at, totals, write.mask & leads)

    def _totals(self, op: Op, write: Write) -> Write:
        """`merged`, where all lanes have the same index."""
        return Write(write.at, [self.warp_reduce(op, x) for x in write.values], self.lane == 0)

    def merging_pays(self, followers: Value) -> Value:
        """Whether enough lanes repeat an index for `merged` to be worth its shuffles."""
        pays: Value = followers.apply(Op.POPCNT) >= self.width // 2
        return pays

    def merge_runs(self, op: Op, writes: list[Write], members: Value | None = None) -> list[Write]:
        """Writes with the same effect, which are `merged` if that pays for the first."""
        first = self.followers(writes[0], members)

        def runs() -> list[Value]:
            followers = [first, *(self.followers(write, members) for write in writes[1:])]
            is_one_run = functools.reduce(operator.and_, followers) == (1 << self.width) - 2
            return self.either(
                is_one_run if members is None else is_one_run.like(False),
                lambda: _flat(self._totals(op, write) for write in writes),
                lambda: _flat(self.merged(op, *each, members) for each in zip(writes, followers)),
            )

        found = iter(self.either(self.merging_pays(first), runs, lambda: _flat(writes)))
        return [Write(at, [next(found) for _ in values], next(found)) for at, values, _ in writes]


def _flat(writes: Iterable[Write]) -> list[Value]:
    return [each for _, values, mask in writes for each in (*values, mask)]


def combine_by_swapping(code: Code, place: Pointer, op: Op, value: Value, when: Value) -> None:
    """Make an atomic update for which there is no instruction, by compare-and-swap in a loop.

    A vector must fill an aligned word.
    """
    word = place.view(sized("u", value.dtype.bits * max(value.length, 1)))

    def retyped(x: Value, dtype: VarType) -> Value:
        return code.regroup(x, dtype) if value.length else x.bitcast(dtype)

    with code.when(when):
        seen = code.variable(word.poll())
        with code.repeat() as again:
            old = seen.value
            wanted = retyped(retyped(old, value.dtype).apply(op, value), word.dtype)[0]
            seen.value = found = word.compare_and_swap(old, wanted, wanted != old)
            again((wanted != old) & (found != old))


def exchange(code: Code, place: Pointer, when: Value, *values: Value) -> Value:
    """Exchange memory for one value atomically, or with two, compare and swap. Gives the old
    value."""
    if (dtype := values[0].dtype).is_float:
        bits = sized("u", dtype.bits)
        words = (value.bitcast(bits) for value in values)
        return exchange(code, place.view(bits), when, *words).bitcast(dtype)
    found = code.variable(values[0].like(0))
    with code.when(when):
        if len(values) == 2:
            found.value = place.compare_and_swap(*values)
        else:
            found.value = place.poll()
            with code.repeat() as again:
                old = found.value
                found.value = place.compare_and_swap(old, values[0])
                again(found.value != old)
    return found.value
