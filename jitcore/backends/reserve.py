"""Idle memory that has left the pool's free lists: to be cut to other sizes, or released."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

MOST_PIECES = 64
"""No piece is cut that is a smaller part of its allocation, all of which it keeps from release."""


BARRED = -math.inf
"""The date of a block that must not be used again."""


class Block(NamedTuple):
    """A piece of idle memory."""

    since: float  # When it was found idle.
    address: int
    size: int


class Reserve:
    """Idle blocks. Each is a whole allocation or a piece of one, and adjacent pieces join again."""

    def __init__(self, release: Callable[[int, int], None]) -> None:
        self._release = release
        self._by_size: dict[int, list[Block]] = {}
        self._origins: dict[int, tuple[int, int]] = {}  # Of each piece: the allocation, its size.
        self._barred: list[Block] = []

    @property
    def nbytes(self) -> int:
        usable = sum([size * len(blocks) for size, blocks in list(self._by_size.items())])
        return usable + sum([block.size for block in self._barred])

    def add(self, block: Block) -> None:
        if block.since == BARRED:
            self._barred.append(block)
        else:
            self._by_size.setdefault(block.size, []).append(block)

    def divide(self, address: int, size: int, count: int, now: float) -> None:
        """Keep all but the first of `count` pieces of a new allocation."""
        for start in reversed(range(address, address + size * count, size)):
            self._origins[start] = address, size * count
            if start != address:
                self.add(Block(now, start, size))

    def take(self, size: int) -> int | None:
        """The address of the newest block of exactly this size."""
        blocks = self._by_size.get(size)
        if not blocks:
            return None
        if len(blocks) == 1:
            del self._by_size[size]
        return blocks.pop().address

    def _remove(self, block: Block) -> None:
        if block.since == BARRED:
            self._barred.remove(block)
        elif len(self._by_size[block.size]) == 1:
            del self._by_size[block.size]
        else:
            self._by_size[block.size].remove(block)

    def _runs(self, blocks: list[Block]) -> list[list[Block]]:
        """Blocks in groups that adjoin within one allocation."""
        runs = [[block] for block in blocks if block.address not in self._origins]
        pieces = [block for block in blocks if block.address in self._origins]
        end = None
        for block in sorted(pieces, key=lambda block: block.address):
            if block.address != end or block.address == self._origins[block.address][0]:
                runs.append([])
            runs[-1].append(block)
            end = block.address + block.size
        return runs

    def _origin(self, block: Block) -> tuple[int, int]:
        return self._origins.get(block.address, (block.address, block.size))

    def _join(self, run: list[Block]) -> None:
        """Take a run out. Only its first address is still that of a block."""
        for block in run:
            self._remove(block)
        for block in run[1:]:
            del self._origins[block.address]

    def cut(self, size: int) -> int | None:
        """The address of a block of this size, out of the smallest run that has room."""
        blocks = [block for blocks in self._by_size.values() for block in blocks]
        blocks = [block for block in blocks if block.size >= size or block.address in self._origins]
        fits = [
            (room, run)
            for run in self._runs(blocks)
            if (room := _size(run)) >= size and self._origin(run[0])[1] <= MOST_PIECES * size
        ]
        if not fits:
            return None
        room, run = min(fits)
        address, origin = run[0].address, self._origin(run[0])
        self._join(run)
        self._origins[address] = origin
        if room > size:
            self._origins[address + size] = origin
            self.add(Block(max(run).since, address + size, room - size))
        return address

    def release(self, nbytes: float, before: float = math.inf) -> None:
        """Release so many bytes of allocations that have been idle `before`, the oldest first."""
        blocks = self._barred + [block for blocks in self._by_size.values() for block in blocks]
        whole = [run for run in self._runs(blocks) if _size(run) == self._origin(run[0])[1]]
        for run in sorted(whole, key=lambda run: (max(run).since, -_size(run))):
            if nbytes <= 0 or max(run).since >= before:
                break
            self._join(run)
            self._origins.pop(run[0].address, None)
            self._release(run[0].address, _size(run))
            nbytes -= _size(run)


def _size(run: list[Block]) -> int:
    return run[0].size if len(run) == 1 else sum([block.size for block in run])
