"""Faults and limits that only a real GPU and its driver can show."""

import numpy as np
import pytest

import jitcore as jc
from jitcore.backends import devices

pytestmark = pytest.mark.parametrize("native", ["cuda"], indirect=True)


def test_memory_that_the_card_lacks_is_refused_after_the_pool_is_released(native):
    pool = devices.device(native.backend).pool
    jc.eval(jc.arange(native.Float, 1 << 20))
    assert pool.idle
    with pytest.raises(MemoryError, match="cannot allocate"):
        pool.allocate(jc.VarType.UInt8, 1 << 40)
    assert not pool.idle and list(native.Float(1, 2) + 1) == [2, 3]


def test_byte_offsets_reach_past_four_gibibytes(native):
    size = (1 << 29) + 5
    try:
        jc.eval(x := jc.arange(native.UInt64, size))
    except MemoryError:
        pytest.skip("the card lacks the memory")
    jc.scatter_add(x, 7, native.UInt32(size - 2))
    assert list(jc.gather(native.UInt64, x, [3, size - 2, size - 1])) == [3, size + 5, size - 1]
    assert (x[size - 1], jc.sum(x).item()) == (size - 1, size * (size - 1) // 2 + 7)
    del x
    jc.flush_malloc_cache()


@pytest.mark.parametrize("shape", [(1, 5_000_011), (700, 9001)])
def test_more_tiles_than_the_card_holds_sort_stably(native, shape):
    values = np.random.default_rng(0).normal(size=shape).round(3)
    order = jc.argsort(native.TensorXf64(values)).numpy()
    assert (order == np.argsort(values, kind="stable")).all()


def test_the_driver_says_what_it_cannot_assemble(native):
    driver = pytest.importorskip("jitcore.backends.cuda.driver")
    ptx = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry kernel() { nonsense; }"
    with devices.device(native.backend).context, pytest.raises(RuntimeError, match="nonsense"):
        driver.assemble(ptx)
    assert list(native.Float(1, 2) * 3) == [3, 6]
