"""Every failure is an exception, after which the library goes on working."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore.runtime import commands


@pytest.mark.parametrize(
    "index_type, bad", [("UInt32", 3), ("Int32", -1), ("Int64", 2**32), ("UInt64", 2**64 - 1)]
)
def test_a_stray_gather_raises_once_and_gives_zero(t, index_type, bad):
    result = jc.gather(t.Float, t.Float(4, 5, 6), getattr(t, index_type)([2, bad]))
    with pytest.raises(IndexError, match=f"index {bad} .* size 3"):
        result.numpy()
    assert list(result) == [6, 0]


@pytest.mark.parametrize("make", [lambda t: jc.full(t.Float, 2, 3), lambda t: jc.arange(t.UInt, 3)])
def test_sources_without_memory_are_checked_too(t, make):
    source = make(t)
    result = jc.gather(type(source), source, t.UInt32(2, 3))
    with pytest.raises(IndexError, match=r"index 3 .* size 3"):
        result.numpy()
    assert list(result) == [2, 0]


def test_a_stray_scatter_touches_nothing_else(t):
    before, target, after = (t.Float(np.zeros(256)) for _ in range(3))
    jc.scatter(target, 1, t.Int32(-1, 5, 256, 300))
    jc.eval()
    with pytest.raises(IndexError, match="size 256"):
        jc.sync_thread()
    jc.sync_thread()
    assert [x.numpy().sum() for x in (before, target, after)] == [0, 1, 0]


def test_masked_lanes_may_hold_any_index(t):
    source, index = t.Float(4, 5, 6), t.UInt32(1, 2**31)
    assert list(jc.gather(t.Float, source, index, index < 3)) == [5, 0]
    assert list(jc.gather(t.Float, t.Float(), index, index < 0)) == [0, 0]


def failing(error):
    def fail(*_):
        raise error

    return fail


def two_writes(t):
    """One write that runs in place and one that copies, in the same kernel."""
    alone, shared = t.Float(1, 2, 3), t.Float(4, 5, 6)
    other = t.Float(shared)
    for target in alone, shared:
        jc.scatter_add(target, 10, t.UInt32(0, 1))
    return alone, shared, other


@pytest.mark.parametrize("stage", ["allocation", "launch"])
def test_writes_survive_a_lack_of_memory(t, monkeypatch, stage):
    arrays = two_writes(t)
    place = (commands, "launch") if stage == "launch" else (t.Float._device().pool, "allocate")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(*place, failing(MemoryError))
        jc.eval()
    assert [list(x) for x in arrays] == [[11, 12, 3], [14, 15, 6], [4, 5, 6]]


def test_writes_survive_a_launch_that_is_interrupted(t, monkeypatch):
    alone, shared, other = two_writes(t)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commands, "launch", failing(KeyboardInterrupt))
        jc.eval()
    assert (list(shared), list(other)) == ([14, 15, 6], [4, 5, 6])
    assert list(alone) == [11, 12, 3]


def test_the_pool_releases_idle_memory_before_it_gives_up(t, monkeypatch):
    pool = t.Float._device().pool
    jc.eval(jc.arange(t.Float, 1 << 16) * 2)
    assert pool.idle
    large = jc.arange(t.Float, 1 << 19) * 2
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="cannot allocate"):
        jc.flush_malloc_cache()
        jc.eval(jc.arange(t.Float, 1 << 16) * 2)
        patch.setattr(pool, "_acquire", failing(MemoryError))
        jc.eval(large)
    assert not pool.idle
    assert_array_equal(large.numpy(), np.arange(1 << 19) * 2)


def test_mismatches_name_both_sides(t):
    with pytest.raises(ValueError, match="widths 2 and 3"):
        t.Float(1, 2) + t.Float(1, 2, 3)
    with pytest.raises(ValueError, match="got 4294967296"):
        jc.zeros(t.Float, 2**32)


@pytest.mark.parametrize("name", ["Int8", "Int32", "Int64"])
def test_no_integer_division_traps_in_any_lane(t, name):
    kind, low = getattr(t, name), np.iinfo(name.lower()).min
    # Three lanes fill no packet, and the divisor is zero in those past the end.
    a, b = kind(low, 7, -7), kind(-1, 0, 2)
    assert [list(x) for x in divmod(a, b)] == [[low, 0, -4], [0, 0, 1]]
    assert list(jc.if_stmt((a, b), b > 0, lambda a, b: a // b, lambda a, b: b)) == [-1, 0, -4]
    assert (list(a // 0), list(a // -1), (kind(low) // -1).item()) == ([0] * 3, [low, -7, 7], low)


def test_a_ptx_error_carries_the_log_of_the_driver(monkeypatch):
    driver, logs, destroyed = pytest.importorskip("jitcore.backends.cuda.driver"), [], []
    results = driver.api.CUresult

    def refuse(*_):
        logs[0][:23] = b"line 1: unknown opcode\0"
        return (results.CUDA_ERROR_INVALID_PTX,)

    stand_ins = {
        "cuLinkCreate": lambda count, options, values: (logs.append(values[0]), "state"),
        "cuLinkAddData": refuse,
        "cuGetErrorString": lambda _: (0, b"invalid PTX"),
        "cuLinkDestroy": destroyed.append,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(driver.api, name, function)
    with pytest.raises(RuntimeError, match=r"INVALID_PTX.*\nline 1: unknown opcode$"):
        driver.assemble("nonsense")
    assert destroyed == ["state"]


def test_a_kernel_that_fails_to_compile_can_be_evaluated_again(t, monkeypatch, tmp_path):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    jc.flush_kernel_cache()
    arrays = two_writes(t)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the log"):
        patch.setattr(type(t.Float._device()), "compile", failing(RuntimeError("the log")))
        jc.eval()
    assert [list(x) for x in arrays] == [[11, 12, 3], [14, 15, 6], [4, 5, 6]]


def test_names_in_control_flow_reach_no_generated_code(t, launches):
    def counted(name):
        loop = (lambda d: d[name] < 3), (lambda d: ({name: d[name] + 1},))
        step = jc.freeze(lambda **state: jc.while_loop((state,), *loop, [name], name))
        return [list(step(**{name: t.Int32(i, 9)})[0][name]) for i in range(4)]

    for name in "plain", "'\"}\n{0} */ ret; %é":
        assert counted(name) == [[3, 9]] * 4
    assert len({record["ir"] for record in launches()}) == 1
