"""gather and the scatters, on flat arrays, nested arrays, tensors and trees."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore.backends.llvm.launcher import Launcher
from jitcore.catalog import types_of


def test_indices_come_in_any_integer_form(t):
    source = t.Float(10, 11, 12, 13)
    kinds = t.Int8, t.UInt8, t.Int, t.UInt, t.Int64, t.UInt64, t.TensorXi, list, tuple, np.int16
    results = [jc.gather(t.Float, source, kind([3, 1])) for kind in kinds]
    jc.eval(results)
    assert [list(result) for result in results] == [[13, 11]] * len(kinds)
    assert list(jc.gather(t.Float, source, np.int64(2), mode=jc.ReduceMode.Direct)) == [12]
    assert list(jc.gather(t.Float, source, [-1, 2], [False, True])) == [0, 12]
    assert len(jc.gather(t.Float, source, [])) == 0


@pytest.mark.parametrize("index", [4, -1, [0, 4], np.array([-2, 1]), 2**70])
def test_known_stray_indices_raise_at_once(t, index):
    array = t.Float(1, 2, 3, 4)
    with pytest.raises(IndexError, match="size 4"):
        jc.gather(t.Float, array, index)
    with pytest.raises(IndexError, match="size 4"):
        jc.scatter_add(array, 1, index)
    jc.scatter(array, 1, index, False)
    assert list(array) == [1, 2, 3, 4]


def test_a_record_index_whose_product_wraps_touches_nothing(t):
    array, index = jc.arange(t.Float, 6), t.UInt32(1, 0x55555556)
    with pytest.raises(IndexError, match="1431655766"):
        jc.gather(t.Array3f, array, index).numpy()
    jc.scatter(array, t.Array3f(9), index)
    with pytest.raises(IndexError, match="1431655766"):
        array.numpy()
    assert list(array) == [0, 1, 2, 9, 9, 9]


def test_nested_types_interleave_in_one_kernel(t, launches):
    source, target = t.Float(np.arange(12)), t.Float(np.zeros(12))
    index = t.Int(2, 0)
    points = jc.gather(t.Array3f, source, index, t.Bool(True, False))
    matrices = jc.gather(t.Matrix2f, source, index)
    fives = jc.gather(t.ArrayXf, source, index // 2, shape=(5, 2))
    jc.scatter_add(target, t.Array3f(points.x, 1, 2), index)
    jc.eval(points, matrices, fives)
    assert len(launches()) == 1
    assert_array_equal(points, [[6, 0], [7, 0], [8, 0]])
    assert_array_equal(matrices.numpy()[..., 0], [[8, 9], [10, 11]])
    assert_array_equal(fives.numpy().T, [range(5, 10), range(5)])
    assert list(target) == [0, 1, 2, 0, 0, 0, 6, 1, 2, 0, 0, 0]


def test_nested_arrays_and_trees_are_accessed_array_by_array(t):
    @dataclasses.dataclass
    class Particle:
        position: t.Array2f
        kind: t.Int
        label: str

    particles = Particle(t.Array2f([1, 2, 3], 7), t.Int(4, 5, 6), "dust")
    picked = jc.gather(Particle, particles, [2, 0])
    assert (list(picked.kind), picked.label) == ([6, 4], "dust")
    assert_array_equal(picked.position, [[3, 1], [7, 7]])
    jc.scatter_add(particles, picked, [0, 1])
    assert_array_equal(particles.position, [[4, 3, 3], [14, 14, 7]])
    a, b = t.Int(1, 0), t.Int(5, 6)
    jc.scatter({"a": a, "b": b}, {"b": a, "a": b}, a)
    assert (list(a), list(b)) == ([6, 5], [0, 1])


def test_tensors_are_accessed_as_their_flat_arrays(t):
    tensor = t.TensorXf([[1, 2], [3, 4]])
    jc.scatter(tensor, 9, 2)
    assert list(jc.gather(t.Float, tensor, [2, 3])) == [9, 4]
    assert_array_equal(jc.gather(t.TensorXf, tensor, t.TensorXu([[3], [2]])), [[4], [9]])


def test_every_reduce_op_counts_collisions(t):
    ufuncs = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    ufuncs |= {"And": np.bitwise_and, "Or": np.bitwise_or}
    values, index = [3, 6, -5], [0, 0, 1]
    targets = {name: t.Int(7, 4) for name in ufuncs}
    for name, target in targets.items():
        jc.scatter_reduce(jc.ReduceOp[name], target, t.Int(values), index)
    for name, target in targets.items():
        expected = np.array([7, 4])
        ufuncs[name].at(expected, index, values)
        assert_array_equal(target, expected)


def test_float16_sums_round_once(t):
    target = t.Float16(0, 0)
    # Each term is too small for float16.
    jc.scatter_add(target, jc.full(t.Float, 2.0**-26, 1024), 0)
    jc.scatter_add(target, 2.0**-26, jc.ones(t.UInt32, 1024))
    assert list(target) == [2.0**-16] * 2


def test_scatter_inc_hands_out_distinct_counts(t):
    counters = t.UInt32(5, 0)
    found = jc.scatter_inc(counters, 0, t.Bool(True, False, True, True))
    assert sorted(found.numpy()[[0, 2, 3]]) == [5, 6, 7]
    assert list(counters) == [8, 0]


def test_writes_fuse_and_work_in_place(t, launches):
    flat, nested, index = t.Float(np.zeros(6)), t.Array2f(np.zeros((2, 3))), t.UInt32(0, 1)
    buffers = [id(array._node.buffer) for array in (flat, *nested)]
    for _ in range(3):
        jc.scatter_add(flat, t.Array3f(1, 2, 3), index)
        jc.scatter_add(nested, [1, 2], index)
    jc.eval()
    assert len(launches()) == 1
    assert [id(array._node.buffer) for array in (flat, *nested)] == buffers
    assert list(flat) + list(nested.y) == [3, 6, 9] * 2 + [6, 6, 0]


def test_mismatches_name_both_sides(t):
    floats = t.Float(1, 2, 3)
    refused = [
        ("Int32 from a Float32", lambda: jc.gather(t.Int, floats, 0)),
        ("Float32 from a Array3f", lambda: jc.gather(t.Float, t.Array3f(1), 0)),
        ("integers, got Float32", lambda: jc.gather(t.Float, floats, floats)),
        ("integers, got float64", lambda: jc.gather(t.Float, floats, 1.0)),
        ("Bool array, got Float32", lambda: jc.gather(t.Float, floats, 0, floats)),
        ("shape=", lambda: jc.gather(t.ArrayXf, floats, 0)),
        ("Int32 into a Float32", lambda: jc.scatter(floats, t.Int(1), 0)),
        ("got ndarray", lambda: jc.scatter(np.zeros(3), floats, 0)),
        ("Or is not defined for Float32", lambda: jc.scatter_reduce(jc.ReduceOp.Or, floats, 1, 0)),
        ("Add is not defined for Bool", lambda: jc.scatter_add(t.Bool(True), True, 0)),
        ("got Float32", lambda: jc.scatter_inc(floats, 0)),
    ]
    for message, call in refused:
        with pytest.raises(TypeError, match=message):
            call()
    pair = (floats, t.Float(4, 5, 6))
    with pytest.raises(ValueError, match="widths 3 and 2"):
        jc.scatter(pair, (0, floats), [0, 1])
    assert list(floats) == [1, 2, 3]


def test_back_ends_do_not_mix(native):
    other = types_of(jc.JitBackend.Reference)
    with pytest.raises(TypeError, match=f"{native.name}.Float32 and .*reference.UInt32"):
        jc.gather(native.Float, native.Float(1, 2), other["UInt32"](0))
    with pytest.raises(TypeError, match="different back ends"):
        jc.gather(other["Float"], native.Float(1, 2), 0)


def test_records_are_accessed_under_control_flow(t):
    source, flat, nested = jc.arange(t.Float, 6), jc.zeros(t.Float, 6), jc.zeros(t.Array2f, 3)

    def body(i):
        pair = jc.gather(t.Array2f, source, i)
        for target in flat, nested, nested:
            jc.scatter_add(target, pair, i)
        return (i + 1,)

    jc.while_loop((t.UInt32(1, 2, 9),), lambda i: i < 3, body)
    assert list(flat) == [0, 0, 2, 3, 8, 10]
    assert_array_equal(nested, [[0, 4, 16], [0, 6, 20]])


def test_derivatives_pass_through_records(t):
    source, x, target = t.Float(1, 2, 3, 4), t.Float(5), jc.zeros(t.Float16, 4)
    jc.enable_grad(source, x)
    pair = jc.gather(t.Array2f, source, [1, 1])
    jc.scatter_add(target, t.Array2f(pair.y, x), [0, 1])
    jc.backward(target * t.Float16(1, 2, 3, 4))
    assert (list(source.grad), list(x.grad)) == ([0, 0, 0, 4], [6])


@pytest.mark.parametrize("kind", ["Int32", "UInt64"])
def test_exchanges_hand_each_value_on_exactly_once(t, kind):
    lanes = 50_000 if t.name == "llvm" else 300
    slots, lane = getattr(t, kind)(7, 8, 9), jc.arange(t.UInt32, lanes)
    old = jc.scatter_exch(slots, lane + 10, lane % 2, lane != 5)
    jc.eval(old)
    assert old[5] == 0 and slots[2] == 9
    assert sorted([*old.numpy(), *slots.numpy()]) == [
        0,
        7,
        8,
        9,
        *range(10, 15),
        *range(16, lanes + 10),
    ]


@pytest.mark.parametrize("kind", ["Float32", "Float64"])
def test_floats_are_exchanged_and_compared_by_their_bits(t, kind):
    slots, lane = getattr(t, kind)(np.nan, -0.0, 1.5), jc.arange(t.UInt32, 3)
    old, won = jc.scatter_cas(slots, type(slots)(np.nan, 0, 1.5), 7.25, lane)
    assert (repr(old), list(won)) == ("[nan, -0, 1.5]", [True, False, True])
    assert repr(jc.scatter_exch(slots, np.nan, lane, lane > 0)) == "[0, -0, 7.25]"
    assert repr(slots) == "[7.25, nan, nan]"
    jc.enable_grad(old)
    with pytest.raises(TypeError, match="no derivative"):
        jc.scatter_exch(slots, old, lane)


def test_one_lane_wins_each_compare_and_swap_in_a_hash_table(t):
    table, keys = jc.zeros(t.UInt32, 64), t.UInt32(np.arange(200) % 50 * 8 + 1)

    def probe(slot, done, wins):
        old, won = jc.scatter_cas(table, 0, keys, slot)
        return (slot + 1) % 64, won | (old == keys), wins + t.UInt32(won)

    state = keys % 64, t.Bool(False), t.UInt32(0)
    assert jc.sum(jc.while_loop(state, lambda _, done, wins: ~done, probe)[2])[0] == 50
    assert sorted(table.numpy()) == [0] * 14 + list(range(1, 400, 8))
    with pytest.raises(TypeError, match="got floats"):
        jc.scatter_cas(table, 0.5, 1, 0)
    old, won = jc.scatter_cas(table, [0, 0], t.UInt32(1, 2), 0, False)
    assert (list(old), list(won)) == ([0, 0], [False, False])
    with pytest.raises(IndexError):
        jc.scatter_exch(table, 1, t.UInt32(0, 64)).numpy()


def test_the_expand_threshold_decides_whether_threads_keep_copies(monkeypatch):
    placed, place = [], Launcher._place_copies
    monkeypatch.setattr(
        Launcher, "_place_copies", lambda *a: placed.append(place(*a)) or placed[-1]
    )
    before, threads = jc.expand_threshold(), jc.thread_count()
    try:
        jc.set_thread_count(2)
        for threshold in 63, 64:
            jc.set_expand_threshold(threshold)
            counts = jc.zeros(jc.llvm.UInt32, 64)
            jc.scatter_add(counts, 1, jc.arange(jc.llvm.UInt32, 1 << 20) * 7 % 64)
            assert list(counts) == [1 << 14] * 64
            assert any(placed.pop()[1]) == (threshold == 64)
    finally:
        jc.set_expand_threshold(before)
        jc.set_thread_count(threads)
