"""Functions that reshape, join and rearrange arrays, against NumPy."""

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest

import jitcore as jc
from jitcore.array.indexing import layout
from tests.array.test_indexing import check, numbered, same

MODES = ["constant", "edge", "wrap", "reflect", "symmetric"]


@st.composite
def calls(draw, shape):
    """A function of a library and an array of this shape."""
    ndim, small = len(shape), st.integers(0, 3)
    axis, other = (draw(st.integers(-ndim, ndim - 1)) for _ in range(2))
    count, shift = draw(small), draw(st.integers(-9, 9))
    order, layout = draw(st.permutations(range(ndim))), draw(st.sampled_from("CF"))
    widths = draw(st.lists(st.tuples(small, small), min_size=ndim, max_size=ndim))
    counts = draw(st.lists(small, min_size=shape[axis], max_size=shape[axis]))
    reps = draw(st.lists(st.integers(0, 2), min_size=1, max_size=3))
    mode = draw(st.sampled_from(MODES)) if 0 not in shape else "constant"
    functions = [
        lambda lib, x: lib.roll(x, shift, axis),
        lambda lib, x: lib.roll(x, (shift, count), (axis, other)),
        lambda lib, x: lib.roll(x, shift),
        lambda lib, x: lib.flip(x, axis),
        lambda lib, x: lib.flip(x),
        lambda lib, x: lib.pad(x, widths, mode),
        lambda lib, x: lib.pad(x, widths[0], constant_values=(7, 8)),
        lambda lib, x: lib.diff(x * x, count, axis),
        lambda lib, x: lib.diff(x, count, axis, prepend=0, append=x),
        lambda lib, x: lib.tile(x, reps),
        lambda lib, x: lib.repeat(x, count),
        lambda lib, x: lib.repeat(x, counts, axis),
        lambda lib, x: lib.transpose(x, order),
        lambda lib, x: lib.moveaxis(x, axis, other),
        lambda lib, x: lib.reshape(x, shape[::-1], order=layout),
        lambda lib, x: lib.concat([x, x + 1, x[...]], axis=axis),
        lambda lib, x: lib.stack([x, -x], axis),
        lambda lib, x: lib.expand_dims(x, axis),
        lambda lib, x: lib.squeeze(x)[None],
    ]
    return draw(st.sampled_from(functions))


def test_chains_of_functions_agree_with_numpy(t):
    def test(data):
        values = numbered(data.draw(hnp.array_shapes(max_dims=3, min_side=0, max_side=4)))
        x = t.TensorXi(values)
        for _ in range(data.draw(st.integers(1, 3))):
            if values.size < 200:
                call = data.draw(calls(values.shape))
                x, values = call(jc, x), call(np, values)
        same(x, values)

    check(t, st.data(), test, reference=200, native=20)


@pytest.mark.parametrize("mode", MODES)
def test_padding_may_be_wider_than_the_array(t, mode):
    same(jc.pad(t.Int32(1, 2, 3), (8, 9), mode), np.pad([1, 2, 3], (8, 9), mode))


def test_index_division_is_exact_up_to_31_bits(t):
    divisors = [2, 3, 7, 641, 65537, 2**30 + 1, 2**31 - 1]
    for divisor in divisors:
        last = (2**31 - 1) // divisor * divisor
        values = np.array([0, divisor - 1, divisor, last - 1, last, 2**31 - 1])
        same(layout.quotient(t.UInt32(values), divisor, 2**31), values // divisor)


def test_rearranging_fuses_into_one_kernel(t, launches):
    def program(lib, x):
        joined = lib.concat([lib.transpose(x * 2), lib.flip(lib.reshape(x, (4, 3)), 0)], axis=1)
        return lib.roll(joined, 1, 1) + lib.tile(x[0, :3], 2)

    same(program(jc, t.TensorXi(numbered((3, 4)))), program(np, numbered((3, 4))))
    assert len(launches()) == 1


def test_flat_arrays_stay_flat(t):
    x, values = t.Int32(1, 2, 4), np.array([1, 2, 4])
    for call in [
        lambda lib, x: lib.concat([x, x[:0], x[:1]]),
        lambda lib, x: lib.tile(x, 2),
        lambda lib, x: lib.repeat(x, x),
        lambda lib, x: lib.diff(lib.roll(lib.flip(lib.pad(x, 1)), 2)),
        lambda lib, x: lib.concat([x] * 40),
    ]:
        assert type(call(jc, x)) is t.Int32
        same(call(jc, x), call(np, values))
    same(jc.reshape(x, (-1, 1)), values[:, None])
    same(jc.stack([x, t.Float(0.5)], axis=1), [[1, 0.5], [2, 0.5], [4, 0.5]])
    same(jc.reshape(t.Int32, x, 2, shrink=True), [1, 2])


def test_ravel_and_unravel(t):
    vectors, matrices = t.Array3f([1, 2], 3, [5, 6]), t.Matrix2f([1, 5], 2, 3, 4)
    for array in vectors, matrices:
        for order, numpy_order in ("A", "F"), ("C", "C"):
            flat = jc.ravel(array, order)
            same(flat, array.numpy().ravel(numpy_order))
            same(jc.unravel(type(array), flat, order), array.numpy())
    same(jc.ravel(t.TensorXf(vectors), "F"), [1, 3, 5, 2, 3, 6])
    same(jc.reshape(t.Array2f, vectors, (2, -1)), [[1, 5, 3], [3, 2, 6]])
    same(jc.reshape(t.TensorXf, vectors, (2, 3)), [[1, 3, 5], [2, 3, 6]])
    same(jc.ravel(jc.unravel(t.Array3f, t.Float())), [])
    same(jc.transpose(matrices), matrices.numpy().swapaxes(0, 1))
    with pytest.raises(ValueError, match=r"4 elements .*\(3, -1\)"):
        jc.unravel(t.Array3f, t.Float(1, 2, 3, 4))


def test_a_result_that_is_overwritten_is_not_cleared_first(t, launches):
    vectors = t.Array3f(np.arange(12).reshape(3, 4))
    assert list(jc.ravel(vectors)) == [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    assert not launches(jc.KernelType.Memset)
    zeros = jc.zeros(t.Float, 12)  # Which gets the memory of that result.
    jc.scatter(zeros, 1, t.UInt32(0, 1))
    assert list(zeros) == [1, 1] + [0] * 10


def test_nested_arrays_and_trees(t):
    values = np.array([[1, 2], [3, 3], [5, 7]])
    x = t.Array3i(values[0], 3, values[2])
    for call in [
        lambda lib, x: lib.tile(x, 2),
        lambda lib, x: lib.repeat(x, 2, -1),
        lambda lib, x: lib.flip(x),
        lambda lib, x: lib.roll(x, 1),
        lambda lib, x: lib.concat([x, x], axis=1),
    ]:
        assert type(call(jc, x)) is t.Array3i
        same(call(jc, x), call(np, values))
    assert type(jc.diff(x, axis=0)) is t.Array2i
    same(jc.diff(x, axis=0), np.diff(values, axis=0))
    same(jc.concat([x, x]), np.concat([values, values]))
    tree = {"a": (t.Float(1, 2), "label")}
    assert jc.tile(tree, 2)["a"][1] == "label"
    same(jc.repeat(tree, 2)["a"][0], [1, 1, 2, 2])
    same(jc.concat([{"a": t.Float(1)}, {"a": t.Float(2, 3)}])["a"], [1, 2, 3])


def test_width_shape_and_copy(t):
    x, tensor = t.Float(1, 2, 3), t.TensorXf(numbered((2, 3)))
    assert [jc.width(arg) for arg in (x, tensor, [x, t.Float(1)], 1.5, [])] == [3, 6, 3, 1, 0]
    assert [jc.shape(arg) for arg in (t.Array2f(x, 0), [x, x], 1)] == [(2, 3), (2, 3), ()]
    copied = jc.copy({"x": x, "tensor": tensor})
    x[0], tensor[0] = 9, 9
    same(copied["x"], [1, 2, 3])
    same(copied["tensor"], numbered((2, 3)))


def test_results_never_alias_their_operand(t):
    x = t.TensorXi([[1, 2]])
    for result in [
        *(jc.squeeze(x), jc.expand_dims(x, 0), jc.reshape(x, 2), jc.ravel(x), jc.tile(x, 1)),
        *(jc.pad(x, 0), jc.diff(x, 0), jc.concat([x]), jc.sum(x, axis=()), jc.cumsum(x), x.T, x[:]),
    ]:
        result += 1
    same(x, [[1, 2]])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: jc.reshape(x, (4, -1)), r"6 elements .*\(4, -1\)"),
        (lambda x: jc.concat([x, x.T]), r"\(2, 3\), \(3, 2\)"),
        (lambda x: jc.stack([x, x.T]), r"\(2, 3\), \(3, 2\)"),
        (lambda x: jc.concat([]), "at least one"),
        (lambda x: jc.squeeze(x, 0), "size 1"),
        (lambda x: jc.transpose(x, [0]), "all axes"),
        (lambda x: jc.pad(x, -1), "negative"),
        (lambda x: jc.pad(x, 1, "mean"), "'mean'"),
        (lambda x: jc.repeat(x, [1, -1], 0), "-1"),
        (lambda x: jc.repeat(x, [1, 2], 1), "3 integer counts"),
        (lambda x: jc.width(x, x[0]), "6 and 3"),
    ],
)
def test_errors_name_the_shapes(t, call, message):
    with pytest.raises(ValueError, match=message):
        call(t.TensorXf(numbered((2, 3))))


def test_an_opaque_width_is_in_memory(t):
    size = jc.opaque_width([t.Float(1), t.Array2f([1, 2, 3], 0)])
    assert (type(size), size.state, size.item()) == (t.UInt32, jc.VarState.Evaluated, 3)
