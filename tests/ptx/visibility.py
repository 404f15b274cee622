"""Finding reads of global memory that need not see an earlier write of the same launch.

Another block sees a plain write only if the writer's block *publishes* it with a fence or a
release, and the reader's block has had a fence or an acquire since. `ld.global.nc` sees no write.
"""

import numpy as np

from tests.ptx.memory import reserved
from tests.ptx.table import Fault

_CELL = 4  # Bytes. Narrower writes are not followed.
_NEVER = 2**31 - 1


class Writes:
    """Who wrote each cell of a card's memory, and when that was published."""

    def __init__(self, nbytes):
        self.writers, self.published = (np.frombuffer(reserved(nbytes), np.int32) for _ in range(2))
        self.now = 0

    def advance(self, steps=1):
        """The first of so many new numbers. They serve as times, and as the names of blocks."""
        self.now += steps
        return self.now - steps + 1


class Visibility:
    def __init__(self, machine):
        launch, self.machine = machine.launch, machine
        self.writes, self.first = launch.card.writes, launch.first_name
        self.names = (self.first + machine.numbers).astype(np.int32)[machine.block_of]
        self.acquired, self.barriers = np.zeros((2, machine.blocks), np.int32)
        self._unpublished = []

    def write(self, places, nbytes, threads):
        if nbytes >= _CELL:
            cells = self.writes.writers.reshape(-1, nbytes // _CELL)
            cells[places] = self.names[threads, None]
            self.machine.launch.has_written = True
            if self.machine.launch.publishes:
                self.writes.published.reshape(cells.shape)[places] = _NEVER
                self._unpublished.append((places, nbytes, threads, self.writes.advance()))

    def read(self, places, nbytes, threads, coherent=True):
        launch, count = self.machine.launch, max(1, nbytes // _CELL)
        if not launch.has_written:
            return
        places = places if nbytes >= _CELL else places * nbytes // _CELL
        writers = self.writes.writers.reshape(-1, count).take(places, 0)
        if not np.count_nonzero(stale := writers >= self.first):
            return
        why = "through the read-only cache what this launch has written"
        if coherent:
            why = "what another block has written, without a fence on both sides"
            stale &= writers != self.names[threads, None]
        if coherent and launch.publishes:
            acquired = self.acquired[self.machine.block_of[threads], None]
            stale &= self.writes.published.reshape(-1, count).take(places, 0) >= acquired
        if np.count_nonzero(stale):
            reader = self.machine.describe(threads[stale.any(1).argmax()])
            raise Fault(f"a race in global memory: {reader} reads {why}")

    def barrier(self, mask):
        self.barriers[self._blocks(mask)] = self.writes.advance()

    def _blocks(self, mask):
        return self.machine.full(mask).reshape(self.machine.blocks, -1).any(1)

    def fence(self, mask, release=True, acquire=True):
        """A warp publishes its own writes, and those of its block before their last barrier."""
        m, now, blocks = self.machine, self.writes.advance(), self._blocks(mask)
        if acquire:
            self.acquired[blocks] = now
        if release:
            warps, limits = m.full(mask).reshape(-1, 32).any(1), self.barriers * blocks
            pending, self._unpublished = self._unpublished, []
            for places, nbytes, threads, time in pending:
                due = warps[threads >> 5] | (time < limits[m.block_of[threads]])
                self.writes.published.reshape(-1, nbytes // _CELL)[places[due]] = now
                if not due.all():
                    self._unpublished.append((places[~due], nbytes, threads[~due], time))
