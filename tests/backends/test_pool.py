"""The pool, over an allocator that never refuses."""

import itertools
import random
import weakref
from types import SimpleNamespace

import pytest

from jitcore.backends import buffers
from jitcore.ir.dtypes import VarType

MIB = 1 << 20


class System:
    """It checks that live buffers never overlap, and lie in memory that has not been released."""

    def __init__(self):
        self.pool = buffers.Pool(self.acquire, self.release, "test")
        self.held, self.live = {}, weakref.WeakSet()
        self.end = self.calls = self.most_live = self.most_held = 0

    def acquire(self, nbytes):
        address, self.end, self.calls = self.end, self.end + nbytes, self.calls + 1
        self.held[address] = nbytes
        return address

    def release(self, address, nbytes):
        assert self.held.pop(address) == nbytes
        assert not any(address <= buffer.address < address + nbytes for buffer in self.live)
        self.calls += 1

    def __call__(self, mebibytes):
        new = self.pool.allocate(VarType.UInt8, int(mebibytes * MIB))
        start, stop = new.address, new.address + new.size
        assert any(base <= start and stop <= base + size for base, size in self.held.items())
        assert not any(b.address < stop and start < b.address + b.size for b in self.live)
        self.live.add(new)
        assert self.pool.reserved == sum(self.held.values())
        self.most_live = max(self.most_live, sum(buffer.size for buffer in self.live))
        self.most_held = max(self.most_held, self.pool.reserved)
        return new


@pytest.mark.parametrize(
    "sizes",
    [
        range(100, 1024, 9),
        range(1024, 100, -9),
        [*range(200, 1024, 70)] * 5,
        random.Random(0).choices(range(100, 1024), k=200),
    ],
)
def test_temporaries_of_changing_sizes_do_not_pile_up(sizes):
    allocate = System()
    kept = allocate(3072)
    for size in sizes:
        allocate(size)
    assert allocate.most_held <= 1.3 * allocate.most_live
    del kept


def test_arrays_that_are_replaced_by_others_do_not_pile_up():
    allocate, arrays, rng = System(), {}, random.Random(0)
    for step in range(300):
        arrays[step % 8] = allocate(rng.uniform(128, 768))
    assert allocate.most_held <= 1.4 * allocate.most_live


def test_small_arrays_do_not_pile_up():
    allocate = System()
    for size in range(5, 15):
        arrays = [allocate(size) for _ in range(60)]
        del arrays
    assert allocate.most_held <= 1.4 * allocate.most_live


@pytest.mark.parametrize("seed", range(8))
def test_a_step_that_repeats_stops_calling_the_system(seed):
    allocate, arrays, rng = System(), {}, random.Random(seed)
    sizes = [2 ** rng.uniform(-3, 9.5) for _ in range(12)]
    step = [(rng.randrange(10), rng.choice(sizes)) for _ in range(60)]
    calls = []
    for _ in range(15):
        for name, size in step:
            arrays[name] = allocate(size)
        calls.append(allocate.calls)
    assert calls[-1] == calls[-5]
    arrays.clear()
    allocate.pool.flush()
    assert not allocate.held and allocate.pool.reserved == allocate.pool.idle == 0


def test_many_arrays_of_one_size_take_few_calls_and_are_all_released():
    allocate = System()
    arrays = [allocate(1) for _ in range(1000)]
    assert allocate.calls < 70 and allocate.most_held <= 1.07 * allocate.most_live
    del arrays
    allocate.pool.flush()
    assert not allocate.held


def test_phases_of_a_step_share_their_memory():
    allocate, calls = System(), []
    for _, size in itertools.product(range(4), (1024, 700, 300)):
        arrays = [allocate(size) for _ in range(4096 // size)]
        del arrays
        calls.append(allocate.calls)
    assert calls[-1] == calls[3] and allocate.most_held <= 1.3 * allocate.most_live


def test_memory_that_stays_idle_is_released_and_what_a_step_uses_is_not(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(buffers, "time", clock)
    allocate = System()
    allocate(4096)
    for _ in range(30):
        allocate(512)
        clock.now += 1
        allocate.pool.tidy()
    assert (allocate.pool.reserved, allocate.calls) == (512 * MIB, 3)


def test_retired_memory_is_never_reused_and_does_not_pile_up():
    allocate, retired = System(), set()
    allocate(1024)
    for _ in range(100):
        buffer = allocate(64)
        assert buffer.address not in retired and buffer.is_private
        allocate.pool.retire(buffer)
        retired.add(buffer.address)
        assert not buffer.is_private
    assert allocate.most_held <= 1536 * MIB
