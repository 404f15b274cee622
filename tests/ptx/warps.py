"""What the threads of a warp or of a block do together."""

import numpy as np

from tests.ptx.arithmetic import LOGIC
from tests.ptx.numbers import PRED, TYPES, U8, U32
from tests.ptx.table import Fault, row


def ballot(flags):
    """For each thread, a bit for each flag in its warp."""
    return np.packbits(flags, bitorder="little").view(U32).repeat(32)


def _together(m, mask, count):
    """The threads whose whole group of `count` is there."""
    if mask is None:
        return None
    there = (mask | ~m.exists).reshape(m.blocks, -1)
    padded = np.pad(there, ((0, 0), (0, -there.shape[1] % count))) if count > 32 else there
    whole = padded.reshape(-1, count).all(1).repeat(count).reshape(m.blocks, -1)
    return whole[:, : there.shape[1]].ravel()


def whole_warps(m, mask, *operands):
    return _together(m, mask, 32)


def whole_warpgroups(m, mask, *operands):
    if m.warps % 4 and (m.full(mask) & (m.tid >= m.warps // 4 * 128)).any():
        raise Fault(f"a block of {m.warps} warps does not consist of warpgroups")
    return _together(m, mask, 128)


def members(m, mask, *operands):
    """The threads for which all are there that the last operand names."""
    if mask is None and operands[-1] in ("0xffffffff", "-1"):
        return None
    named = m.get(operands[-1], U32)
    if (strangers := m.full(mask) & (named >> (m.threads & 31) & 1 == 0)).any():
        raise Fault(f"{m.describe(strangers.argmax())} is not in its own mask of members")
    return named & ~ballot(m.full(mask) | ~m.exists) == 0


def _among(m, mask, named):
    """For each thread, a row that says which lanes take part with it."""
    bits = m.get(named, U32) & ballot(m.full(mask))
    return np.unpackbits(bits.view(U8), bitorder="little").view(bool).reshape(-1, 32, 32)


@row(r"activemask\.b32")
def _active():
    return lambda m, mask, d: m.put(d, ballot(m.full(mask)), mask)


@row(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", ready=members)
def _shuffle(mode):
    def step(m, mask, d, a, b, c, named):
        lane, b, c = m.threads & 31, m.get(b, U32) & 31, m.get(c, U32)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        inside = source >= bound if mode == "up" else source <= bound
        source = np.where(inside, source, lane)
        values = m.get(a, U32).take(m.threads - lane + source)
        if mask is not None or named != "0xffffffff":
            there = (m.get(named, U32) & ballot(m.full(mask))) >> source & 1
            values = np.where(there, values, m.poison(U32))
        for name, result in zip(d.split("|"), (values, inside)):
            m.put(name, result, mask)

    return step


@row(r"vote\.sync\.(?P<mode>all|any|uni)\.pred", ready=members)
@row(r"vote\.sync\.(?P<mode>ballot)\.b32", ready=members)
def _vote(mode):
    def step(m, mask, d, a, named):
        voters = m.get(named, U32) & ballot(m.full(mask))
        ayes = ballot(m.get(a, PRED)) & voters
        some, every = ayes != 0, ayes == voters
        m.put(d, {"ballot": ayes, "any": some, "all": every, "uni": every | ~some}[mode], mask)

    return step


@row(r"match\.(?P<mode>any|all)\.sync\.(?P<kind>b32|b64)", since=70, ready=members)
def _match(mode, kind):
    def step(m, mask, d, a, named):
        values = m.get(a, TYPES[kind]).reshape(-1, 32)
        voters = m.get(named, U32) & ballot(m.full(mask))
        equal = np.packbits(values[:, :, None] == values[:, None], bitorder="little").view(U32)
        equal &= voters
        results = [equal] if mode == "any" else [equal * (equal == voters), equal == voters]
        for name, result in zip(d.split("|"), results):
            m.put(name, result, mask)

    return step


@row(r"redux\.sync\.(?P<op>add|min|max)\.(?P<kind>[us]32)", since=80, ready=members)
@row(r"redux\.sync\.(?P<op>and|or|xor)\.(?P<kind>b32)", since=80, ready=members)
def _reduce(op, kind):
    dtype, limits = TYPES[kind], np.iinfo(TYPES[kind])
    ufunc = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}[op]
    neutral = dtype.type({"min": limits.max, "and": limits.max, "max": limits.min}.get(op, 0))

    def step(m, mask, d, a, named):
        terms = np.where(_among(m, mask, named), m.get(a, dtype).reshape(-1, 1, 32), neutral)
        m.put(d, ufunc.reduce(terms, 2, dtype).ravel(), mask)

    return step


@row(r"elect\.sync", since=90, ready=members)
def _elect():
    def step(m, mask, d, named):
        voters = m.get(named, U32)
        leader = np.bitwise_count((voters & -voters) - 1).astype(U32)
        for name, result in zip(d.split("|"), (leader, leader == m.threads & 31)):
            m.put(name, result, mask)

    return step


@row(r"bar\.warp\.sync", ready=members)
def _warp_barrier():
    return lambda m, mask, named: m.races.order_warps(np.unique(m.active(mask) >> 5))


# Barriers of blocks

_BARRIER = r"bar(?:rier)?(?:\.cta)?"


def _whole_blocks(m, mask, *operands):
    """All threads have to be at the same instruction, but for whole warps that have exited."""
    if mask is None:
        return None
    gone = ~m.alive.reshape(-1, 32).any(1).repeat(32)
    return _together(m, mask | gone, 32 * m.warps)


class _Counted:
    """The barriers that wait for a given number of threads, which may be at any instruction."""

    def __init__(self, m):
        self.m, self.arrived = m, {}  # The warps, and what they pass on, by block and barrier.
        self.inside, self.free = np.zeros((2, m.size // 32), bool)

    @classmethod
    def of(cls, m):
        return m.state.get(cls) or m.state.setdefault(cls, cls(m))

    def arrive(self, warps, barrier, count, waits):
        m = self.m
        for warp in warps:
            number, expected = (int(m.get(x, U32)[32 * warp]) for x in (barrier, count))
            if number > 15 or expected % 32:
                raise Fault(f"there is no barrier {number} for {expected} threads")
            arrivals = self.arrived.setdefault((warp // m.warps, number), [])
            arrivals.append((warp, waits, m.races.release(np.array([warp]))))
            self.inside[warp] = waits
            if 32 * len(arrivals) == expected:
                waiting = np.array([each for each, waits, _ in arrivals if waits], int)
                m.races.acquire(waiting, np.max([passed for *_, passed in arrivals], 0))
                self.free[waiting] = True
                m.stores += 1
                arrivals.clear()


def _at_barrier(m, mask, barrier, count=None):
    if count is None:
        return _whole_blocks(m, mask)
    counted = _Counted.of(m)
    there = m.full(mask).reshape(-1, 32).all(1)
    counted.arrive(np.flatnonzero(there & ~counted.inside), barrier, count, True)
    return counted.free.repeat(32)


@row(rf"{_BARRIER}\.sync(?:\.aligned)?", ready=_at_barrier)
def _block_barrier():
    def step(m, mask, barrier, count=None):
        m.visibility.barrier(mask)
        if count is None:
            m.races.order_blocks(mask)
        else:
            counted, warps = _Counted.of(m), m.full(mask)[::32]
            counted.inside[warps] = counted.free[warps] = False

    return step


@row(rf"{_BARRIER}\.arrive(?:\.aligned)?", ready=whole_warps)
def _arrive():
    def step(m, mask, barrier, count):
        _Counted.of(m).arrive(m.active(mask)[::32] >> 5, barrier, count, False)

    return step


@row(rf"{_BARRIER}\.red\.(?P<op>and|or)(?:\.aligned)?\.pred", ready=_whole_blocks)
@row(rf"{_BARRIER}\.red\.(?P<op>popc)(?:\.aligned)?\.u32", ready=_whole_blocks)
def _block_vote(op):
    def step(m, mask, d, barrier, a):
        voters = m.full(mask).reshape(m.blocks, -1)
        ayes = (m.get(a, PRED).reshape(m.blocks, -1) & voters).sum(1, U32)
        result = {"popc": ayes, "or": ayes > 0, "and": ayes == voters.sum(1)}[op]
        m.put(d, result.repeat(32 * m.warps), mask)
        m.races.order_blocks(mask)
        m.visibility.barrier(mask)

    return step
