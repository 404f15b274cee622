"""What CUDA and PTX allow a card to do, forced on one that happens not to do it."""

import re

import numpy as np
import pytest

import jitcore as jc

pytestmark = pytest.mark.parametrize("native", ["cuda"], indirect=True)

PAIR_STORE = r"(@%p\d+ st\.volatile\.global)\.v2\.b64 \[(%d\d+)\], \{(\S+), (\S+)\};"
FIRST, SECOND = r"\1.b64 [\2], \3;", r"\1.b64 [\2+8], \4;"
PAUSE = " nanosleep.u32 20000; "


@pytest.fixture
def rewrite(native, monkeypatch, tmp_path):
    """A function that has a pattern replaced in all later PTX. It returns a list of the counts."""
    driver = pytest.importorskip("jitcore.backends.cuda.driver")
    assemble = driver.assemble
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))

    def install(pattern, replacement):
        counts = []

        def rewritten(ptx):
            ptx, count = re.subn(pattern, replacement, ptx)
            counts.append(count)
            return assemble(ptx)

        monkeypatch.setattr(driver, "assemble", rewritten)
        return counts

    jc.flush_kernel_cache()
    yield install
    jc.flush_kernel_cache()


def check_sums(native, size):
    values = np.random.default_rng(size).integers(0, 1 << 40, size, np.uint64)
    x = native.UInt64(values)
    jc.eval(sums := jc.cumsum(x), total := jc.sum(x), shifted := jc.prefix_sum(x + 1))
    np.testing.assert_array_equal(sums.numpy(), np.cumsum(values))
    np.testing.assert_array_equal(shifted.numpy(), np.cumsum(values + 1) - values - 1)
    assert total.item() == values.sum()


@pytest.mark.parametrize("steps", [(FIRST, SECOND), (SECOND, FIRST)], ids=["01", "10"])
def test_the_halves_of_a_vector_may_be_stored_apart(native, rewrite, steps):
    counts = rewrite(PAIR_STORE, PAUSE.join(steps))
    check_sums(native, 3_000_001)
    assert any(counts)


def test_blocks_may_start_in_any_order(native, rewrite):
    backwards = r"\g<0> not.b32 \1, \1; { .reg .b32 n; mov.b32 n, %nctaid.x; add.u32 \1, \1, n; }"
    counts = rewrite(r"mov\.b32 (%r\d+), %ctaid\.x;", backwards)
    check_sums(native, 20_000_001)  # More blocks than a card holds at once.
    assert jc.sum(jc.arange(native.UInt64, 1 << 20)).item() == (1 << 19) * ((1 << 20) - 1)
    assert any(counts)
