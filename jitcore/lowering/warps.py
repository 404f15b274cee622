"""What the lanes of a warp compute together. On a CPU, the warp is a SIMD packet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import sized
from jitcore.ir.ops import MAX_LANES, Op
from jitcore.lowering.code import U32, Code, Index, Shuffle
from jitcore.lowering.memory import Pointer


class Write(NamedTuple):
    """Values for the elements from an index on, in the lanes of a mask."""

    at: Value
    values: list[Value]
    mask: Value


class Warps(Code, ABC):
    """A program whose lanes exchange values. `members` has a bit for each lane that takes part."""

    width: int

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

    def _followers(self, write: Write, members: Value | None) -> Value:
        """A bit for each lane that writes where the one below it does."""
        key = select(write.mask, write.at, MAX_LANES)  # Which is no index.
        repeats = write.mask & (key == self.shuffle(key, Shuffle.UP, 1, members))
        votes = self.ballot(repeats, members)
        return votes & (~votes.like(1) if members is None else members << 1)

    def merge_runs(self, op: Op, writes: list[Write], members: Value | None = None) -> list[Write]:
        """Writes with the same effect, in which the first lane of a run of equal indices stands
        for all. Updates of one address take turns, as when samples add to a pixel.

        It is done only if that spares half of the lanes of the first write.
        """
        first = self._followers(writes[0], members)
        results = [[self.variable(x) for x in (*write.values, write.mask)] for write in writes]
        with self.when(first.apply(Op.POPCNT) >= self.width // 2):
            for write, (*totals, mask) in zip(writes, results):
                followers = first if write is writes[0] else self._followers(write, members)
                onward = followers >> self.lane.cast(followers.dtype)
                rest = (~(onward >> 1)).apply(Op.TZCNT).cast(U32)  # Of this run.
                for total, value in zip(totals, write.values):
                    for distance in self._distances:
                        further = self.shuffle(value, Shuffle.DOWN, distance, members)
                        value = select(rest >= distance, value.apply(op, further), value)
                    total.value = value
                mask.value = write.mask & (onward & 1 == 0)
        return [
            Write(write.at, [total.value for total in totals], mask.value)
            for write, (*totals, mask) in zip(writes, results)
        ]


def combine_by_swapping(code: Code, place: Pointer, op: Op, value: Value, when: Value) -> None:
    """An atomic update for which there is no instruction. It tries until nobody interferes."""
    bits = sized("u", value.dtype.bits)
    with code.when(when):
        seen = code.variable(place.poll())
        with code.repeat() as again:
            wanted = (old := seen.value).apply(op, value)
            changes = wanted.bitcast(bits) != old.bitcast(bits)
            seen.value = found = place.compare_and_swap(old, wanted, changes)
            again(changes & (found.bitcast(bits) != old.bitcast(bits)))
