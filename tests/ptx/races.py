"""Finding races in shared memory, whichever way the threads happened to be interleaved.

Every access leaves a *stamp* with its time and its lane. `known[v, w]` is the time before which all
that warp `w` of the block did is ordered before what warp `v` does now. Barriers advance it, and
that of a warp advances `known[v, v]`. Two accesses race if at least one writes, they are not both
atomic, they come from different threads, and the earlier one's time is not yet known to the later.
"""

import numpy as np

from tests.ptx.table import Fault

SEVERAL = 32
"""In place of a lane: more than one of the warp's, or the warp as a whole."""

_BULK = 33  # In place of a lane: a bulk copy, whose writes need no proxy fence.
_LANES = 64  # A stamp is time * _LANES + lane, and 0 if there has been no access.
_IN_FLIGHT = 2**31 - 1
_MAX_UNRECORDED = 512


class Races:
    def __init__(self, machine, nbytes, grain):
        """No access is smaller than `grain` bytes."""
        self.machine, self.grain, self.warps = machine, grain, machine.warps
        self.now = _LANES
        self.known = np.full((machine.size // 32, self.warps), self.now, np.int32)
        # The time before which a warp's writes are visible to asynchronous instructions.
        self.fenced = np.full((machine.blocks, self.warps), self.now, np.int32)
        cells = nbytes // grain
        self.writes, self.writers = np.zeros(cells, np.int32), np.zeros(cells, np.int8)
        self.reads, self.atomics = (np.zeros((self.warps, cells), np.int32) for _ in range(2))
        self.borrowed = np.zeros(nbytes // 16, np.int16)  # By so many unfinished `wgmma`.
        self.copying = self.borrowing = 0
        # What happened since the last barrier of all blocks. Most reads never need a stamp.
        self._unrecorded, self._has_reads, self._has_writes, self._has_atomics = (
            [],
            False,
            False,
            False,
        )

    def tick(self):
        self.now += _LANES
        return self.now

    def order_warps(self, warps):
        """A barrier within each of these warps."""
        self.known[warps, warps % self.warps] = self.tick()

    def order_blocks(self, mask):
        if mask is None:
            self.known[:] = self.tick()
            self._unrecorded.clear()
            self._has_reads = self._has_writes = self._has_atomics = False
        else:
            self.known[mask[::32]] = self.tick()

    def release(self, warps):
        """What these warps of one block pass on to whoever `acquire`s it."""
        passed = self.known[warps].max(0)
        passed[warps % self.warps] = self.tick()
        return passed

    def acquire(self, warps, passed):
        self.known[warps] = np.maximum(self.known[warps], passed)

    def fence_proxy(self, warps):
        blocks = warps // self.warps
        np.maximum.at(self.fenced, blocks, self.known[warps])
        self.fenced[blocks, warps % self.warps] = self.tick()

    def _cells(self, array, nbytes):
        return array.reshape(*array.shape[:-1], -1, nbytes // self.grain)

    def _fail(self, racing, what, threads, others, stamps):
        """The first of `racing`, whose last two axes are the accesses and their cells."""
        first = np.unravel_index(racing.argmax(), racing.shape)
        other, stamp = np.broadcast_to(others, racing.shape)[first], stamps[first]
        who = f"warp {other}" + f", lane {stamp % _LANES}" * int(stamp % _LANES < SEVERAL)
        why = "an asynchronous copy that it has not waited for" if stamp == _IN_FLIGHT else what
        culprit = self.machine.origin_of(stamp - stamp % _LANES)
        raise Fault(
            f"a race in shared memory: {self.machine.describe(threads[first[-2]])} meets {why} "
            f"by {who}, with no barrier in between{culprit}"
        )

    def _after_writes(self, places, nbytes, threads, lanes):
        if not (self._has_writes or self.copying):
            return
        stamps = self._cells(self.writes, nbytes).take(places, 0)
        writers = self._cells(self.writers, nbytes).take(places, 0)
        warps = (threads >> 5)[:, None]
        racing = stamps >= self.known.take(warps * self.warps + writers)
        if np.count_nonzero(racing):
            own = (writers == warps % self.warps) & (stamps % _LANES == lanes[:, None])
            racing &= ~(own & (lanes < SEVERAL)[:, None])
            if np.count_nonzero(racing):
                self._fail(racing, "a write", threads, writers, stamps)

    def _after(self, table, what, places, nbytes, threads, lanes):
        stamps = self._cells(table, nbytes).take(places, 1)
        racing = stamps >= self.known[threads >> 5].T[:, :, None]
        if np.count_nonzero(racing):
            own = (threads >> 5) % self.warps, np.arange(len(threads))
            racing[own] &= (stamps[own] % _LANES != lanes[:, None]) | (lanes == SEVERAL)[:, None]
            if np.count_nonzero(racing):
                self._fail(racing, what, threads, np.arange(self.warps)[:, None, None], stamps)

    def _record(self, table, places, nbytes, threads, lanes, now, known):
        """`known` is the time of the last barrier of each thread's warp."""
        cells, index = self._cells(table, nbytes), ((threads >> 5) % self.warps, places)
        old, new = cells[index], (now + lanes)[:, None]
        cells[index] = new
        several = (cells[index] != new) | ((old >= known[:, None]) & (old % _LANES != new % _LANES))
        if np.count_nonzero(several):
            access, cell = np.nonzero(several)
            cells[index[0][access], places[access], cell] = now + SEVERAL

    def _own_barriers(self):
        warps = np.arange(len(self.known))
        return self.known[warps, warps % self.warps]

    def _after_reads(self, places, nbytes, threads, lanes):
        self._record_reads()
        if self._has_reads:
            self._after(self.reads, "a read", places, nbytes, threads, lanes)
        if self.borrowing and (busy := np.flatnonzero(self.borrowed[places * nbytes // 16])).size:
            raise Fault(
                f"a race in shared memory: {self.machine.describe(threads[busy[0]])} writes what "
                "an asynchronous instruction may still be reading"
            )

    def _record_reads(self):
        if self._unrecorded:
            known = self._own_barriers()
            for places, nbytes, threads, lanes, now in self._unrecorded:
                self._record(self.reads, places, nbytes, threads, lanes, now, known[threads >> 5])
            self._has_reads = True
            self._unrecorded.clear()

    def _begin(self, threads, whole_warp):
        self.machine.remember(self.tick())
        return np.full(len(threads), SEVERAL) if whole_warp else threads & 31

    def read(self, places, nbytes, threads, whole_warp=False, atomic=False):
        """`places` count units of `nbytes` from the start of the first block's memory."""
        lanes = self._begin(threads, whole_warp)
        self._after_writes(places, nbytes, threads, lanes)
        if not atomic:
            if self._has_atomics:
                self._after(self.atomics, "an atomic", places, nbytes, threads, lanes)
            self._unrecorded.append((places, nbytes, threads, lanes, self.now))
            if len(self._unrecorded) > _MAX_UNRECORDED:
                self._record_reads()

    def update(self, places, nbytes, threads):
        lanes = self._begin(threads, False)
        self._after_writes(places, nbytes, threads, lanes)
        self._after_reads(places, nbytes, threads, lanes)
        known = self._own_barriers()[threads >> 5]
        self._record(self.atomics, places, nbytes, threads, lanes, self.now, known)
        self._has_atomics = True

    def write(self, places, nbytes, threads, whole_warp=False, in_flight=False):
        lanes = self._begin(threads, whole_warp)
        self._after_writes(places, nbytes, threads, lanes)
        self._after_reads(places, nbytes, threads, lanes)
        if self._has_atomics:
            self._after(self.atomics, "an atomic", places, nbytes, threads, lanes)
        self._stamp(
            places, nbytes, threads, _IN_FLIGHT if in_flight else (self.now + lanes)[:, None]
        )
        self.copying += in_flight * len(places)

    def arrive(self, places, nbytes, threads, bulk=False):
        """The end of a `write` that was in flight."""
        lanes = self._begin(threads, bulk) + bulk * (_BULK - SEVERAL)
        self._stamp(places, nbytes, threads, (self.now + lanes)[:, None])
        self.copying -= len(places)

    def _stamp(self, places, nbytes, threads, stamps):
        self._cells(self.writes, nbytes)[places] = stamps
        self._cells(self.writers, nbytes)[places] = ((threads >> 5) % self.warps)[:, None]
        self._has_writes = True

    def borrow(self, places, threads, whole_warp=True):
        """An asynchronous instruction starts to read these pieces of 16 bytes."""
        self._after_writes(places, 16, threads, self._begin(threads, whole_warp))
        stamps = self._cells(self.writes, 16).take(places, 0)
        writers = self._cells(self.writers, 16).take(places, 0)
        blocks = (threads >> 5) // self.warps
        unfenced = stamps >= self.fenced.take(blocks[:, None] * self.warps + writers)
        if np.count_nonzero(unfenced) and np.count_nonzero(stamps[unfenced] % _LANES != _BULK):
            raise Fault(
                "shared memory is read asynchronously with no fence.proxy.async after a write"
            )
        self.borrowed[places] += 1
        self.borrowing += 1

    def give_back(self, places, threads, whole_warp=True):
        self.borrowed[places] -= 1
        self.borrowing -= 1
        lanes = self._begin(threads, whole_warp)
        self._unrecorded.append((places, 16, threads, lanes, self.now))
