"""Barriers in shared memory (`mbarrier`), and the bulk copies that signal them.

What a bulk copy brings arrives only when a thread has waited for the phase that it belongs to.
"""

import struct
from typing import NamedTuple

import numpy as np

from tests.ptx.accesses import addresses_of, locate, table_of
from tests.ptx.numbers import POISON, S32, U8, U32, U64
from tests.ptx.table import Address, Fault, row

_SCOPE = r"(?:\.(?:release|acquire|relaxed))?(?:\.cta|\.cluster)?"
_SHARED = r"(?:\.(?P<space>shared)(?:::cta|::cluster)?)?"


class _Barrier:
    def __init__(self, m, count):
        self.m, self.count, self.missing, self.nbytes, self.phase = m, count, count, 0, 0
        # Of the current phase, and of the finished ones: what is passed on, and what has to arrive.
        self._passing, self._passed = np.zeros((2, m.warps), np.int32)
        self.copies, self._copied = [], []

    def change(self, threads=None, arrivals=0, nbytes=0):
        if threads is not None:
            self._passing = np.maximum(self._passing, self.m.races.release(np.unique(threads >> 5)))
        self.missing, self.nbytes = self.missing - arrivals, self.nbytes + nbytes
        if self.missing < 0:
            raise Fault(f"more than {self.count} threads arrive in one phase of an mbarrier")
        if not self.missing and not self.nbytes:
            self.phase, self.missing, self._passed = self.phase + 1, self.count, self._passing
            self._copied, self.copies = self._copied + self.copies, []
            self.m.stores += 1

    def observe(self, threads):
        races, warps = self.m.races, np.unique(threads >> 5)
        if self._copied:
            for finish in self._copied:
                finish(threads[0])
            self._copied, self._passed = [], np.maximum(self._passed, races.release(warps[:1]))
        races.acquire(warps, self._passed)


def _barriers(m, mask, space, address):
    """Each barrier that some threads name, with those threads."""
    threads = m.active(mask)
    _, places = locate(m, space, address, 8, threads)
    for place in np.unique(places).tolist():
        if (_Barrier, place) not in m.state:
            raise Fault("the mbarrier is not initialised")
        yield m.state[_Barrier, place], threads[places == place]


@row(rf"mbarrier\.init{_SHARED}\.b64", since=80)
def _initialise(space):
    def step(m, mask, address, count):
        threads = m.active(mask)
        _, places = locate(m, space, address, 8, threads)
        for place, each in zip(places.tolist(), m.get(count, U32)[threads].tolist()):
            m.state[_Barrier, place] = _Barrier(m, each)

    return step


@row(rf"mbarrier\.inval{_SHARED}\.b64|fence\.mbarrier_init\.release\.cluster", since=80)
def _no_effect(space):
    return lambda m, mask, *operands: None


@row(rf"mbarrier\.arrive(?P<expects>\.expect_tx)?{_SCOPE}{_SHARED}\.b64", since=80)
def _arrive(expects, space, require):
    require(90 if expects else 80)

    def step(m, mask, d, address, number="1"):
        phases = np.zeros(m.size, U64)
        for barrier, threads in _barriers(m, mask, space, address):
            phases[threads], total = barrier.phase, int(m.get(number, U32)[threads].sum())
            barrier.change(threads, *((len(threads), total) if expects else (total, 0)))
        m.put(d, phases, mask)

    return step


@row(rf"mbarrier\.expect_tx{_SCOPE}{_SHARED}\.b64", since=90)
def _expect(space):
    def step(m, mask, address, nbytes):
        for barrier, threads in _barriers(m, mask, space, address):
            barrier.change(nbytes=int(m.get(nbytes, U32)[threads].sum()))

    return step


def _finished(m, mask, d, address, phase, *patience):
    """The threads whose phase is over. It is given as a parity, or as an arrival's result."""
    over, dtype = np.zeros(m.size, bool), m.function.type_of(phase) or U32
    space = None if m.function.type_of(address.base) == U64 else "shared"
    for barrier, threads in _barriers(m, mask, space, address):
        over[threads] = m.get(phase, dtype)[threads] & 1 != barrier.phase & 1
    return over


@row(rf"mbarrier\.try_wait(?:\.parity)?{_SCOPE}{_SHARED}\.b64", since=90, ready=_finished)
@row(rf"mbarrier\.test_wait(?:\.parity)?{_SCOPE}{_SHARED}\.b64", since=80)
def _wait(space):
    def step(m, mask, d, address, *operands):
        over, m.polled = _finished(m, mask, d, address, *operands), True
        for barrier, threads in _barriers(m, over, space, address) if over.any() else ():
            barrier.observe(threads)
        m.put(d, over, mask)

    return step


class TensorMap(NamedTuple):
    """The 128 bytes that describe a tensor. Their layout is ours, as a real one's is private."""

    address: int
    itemsize: int
    swizzle: int  # In bytes, or 0.
    shape: tuple[int, ...]  # From the contiguous axis on.
    strides: tuple[int, ...]  # In bytes, with that of the first axis.
    box: tuple[int, ...]

    def pack(self):
        axes = b"".join(struct.pack("<QQH", *each) for each in zip(*self[3:], strict=True))
        return (struct.pack("<QBBB", *self[:3], len(self.box)) + axes).ljust(128, b"\0")

    @classmethod
    def unpack(cls, data):
        *fields, rank = struct.unpack_from("<QBBB", data)
        if not 1 <= rank <= 5:
            raise Fault("that is no tensor map")
        return cls(*fields, *zip(*struct.iter_unpack("<QQH", data[11 : 11 + 18 * rank])))


def _box(m, thread, operand):
    """The global address of each byte of a box, or 0 outside the tensor; and the swizzle."""
    if type(operand) is not tuple:
        raise Fault("expected a tensor map with coordinates")
    space, place = locate(m, None, Address(operand[0], 0), 64, np.array([thread]))
    tensor = TensorMap.unpack(m.spaces[space].data[64 * place[0] :][:128].tobytes())
    addresses, inside = np.arange(tensor.itemsize) + tensor.address, np.ones(tensor.itemsize, bool)
    for name, size, stride, extent in zip(operand[1], *tensor[3:], strict=True):
        index = int(m.get(name, S32)[thread]) + np.arange(extent)[:, None]
        addresses = (index * stride + addresses).ravel()
        inside = ((index >= 0) & (index < size) & inside).ravel()
    if int(m.get(operand[1][0], S32)[thread]) * tensor.itemsize % 16:
        raise Fault("a box has to start at a multiple of 16 bytes")
    return addresses * inside, tensor.swizzle


def _ends(m, thread, tensor, shared, far, size):
    """Of one thread's copy: the places of its pieces in shared memory, the positions of its bytes
    in global memory, and which of the bytes those are."""
    one = np.array([thread])
    if tensor:
        addresses, swizzle = _box(m, thread, far)
    else:
        addresses = addresses_of(m, far, one)[0] + np.arange(int(m.get(size, U32)[thread]))
        swizzle = 0
        if addresses.size % 16 or addresses[0] % 16:
            raise Fault("a bulk copy needs an address and a size that are multiples of 16 bytes")
    start = int(addresses_of(m, shared, one)[0])
    if start % (128 if tensor else 16):
        raise Fault(f"the shared address {start} is not aligned for a bulk copy")
    pieces = start + np.arange(0, addresses.size, 16)
    pieces ^= pieces >> 3 & max(swizzle - 16, 0)
    inside = np.flatnonzero(addresses)
    positions = m.spaces["global"].locate(addresses[inside], 1, one) if inside.size else inside
    return m.spaces["shared"].locate(pieces, 16, one) >> 4, positions, inside


_COPY = r"cp\.async\.bulk(?P<tensor>\.tensor\.[1-5]d)?"


@row(
    rf"{_COPY}\.shared::(?:cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes", since=90
)
def _fetch(tensor):
    def start(m, barrier, thread, target, source, size):
        places, positions, inside = _ends(m, thread, tensor, target, source, size)
        values = np.zeros(16 * len(places), U8)
        values[inside] = m.spaces["global"].data[positions]
        m.races.write(places, 16, np.full(len(places), thread), in_flight=True)
        table_of(m, "shared", U64, 2)[places] = POISON

        def finish(observer):
            table_of(m, "shared", U8, 16)[places] = values.reshape(-1, 16)
            m.races.arrive(places, 16, np.full(len(places), observer), bulk=True)

        barrier.copies.append(finish)
        barrier.change(nbytes=-values.size)

    def step(m, mask, target, source, *rest):
        for barrier, threads in _barriers(m, mask, "shared", rest[-1]):
            for thread in threads.tolist():
                start(m, barrier, thread, target, source, rest[0])

    return step


@row(rf"{_COPY}\.global\.shared::cta(?:\.tile)?\.bulk_group", since=90)
def _send(tensor):
    def start(m, thread, target, source, size):
        places, positions, inside = _ends(m, thread, tensor, source, target, size)
        readers = np.full(len(places), thread)
        m.races.borrow(places, readers, whole_warp=False)
        m.spaces["global"].data[positions] = table_of(m, "shared", U8, 16)[places].ravel()[inside]
        m.sends.start(m.threads == thread, lambda due: m.races.give_back(places, readers, False))

    def step(m, mask, target, source, size=None):
        for thread in m.active(mask).tolist():
            start(m, thread, target, source, size)

    return step


@row(r"cp\.async\.bulk\.commit_group", since=90)
def _commit():
    return lambda m, mask: m.sends.commit(mask)


@row(r"cp\.async\.bulk\.wait_group(?:\.read)?", since=90)
def _wait_for_sends():
    return lambda m, mask, allowed: m.sends.wait(mask, int(allowed, 0))
