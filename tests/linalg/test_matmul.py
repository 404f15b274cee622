"""Matrix products of tensors, against NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc
from jitcore.runtime import commands
from tests.autodiff.support import check_derivatives, check_second_derivatives, leaf, noise

KINDS = {"float16": "TensorXf16", "float32": "TensorXf", "float64": "TensorXf64"}
LAYOUTS = list(itertools.product([False, True], repeat=3))
EDGES = [1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 72, 127, 128, 129, 136, 257]


def whole(*shape, seed=0):
    """Small whole numbers, whose sums of products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float64)


def turned(values, flag):
    return values.swapaxes(-1, -2) if flag else values


def check(got, want, dtype="float32"):
    assert got.shape == want.shape and got.numpy().dtype == dtype
    assert_array_equal(got.numpy(), want.astype(dtype))


def check_layout(kind, dtype, a, b, bias, At, Bt, Ct):
    want = turned(a @ b, Ct)
    operands = [kind(turned(a, At)), kind(turned(b, Bt))]
    if bias is not None:
        want = want + bias
        operands.append(kind(bias))
    check(jc.matmul(*operands, At=At, Bt=Bt, Ct=Ct), want, dtype)


@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS, itertools.cycle(KINDS))))
def test_every_layout_at_the_edges_of_tiles(t, layout, dtype):
    At, Bt, Ct = layout
    rng = np.random.default_rng([At, Bt, Ct])
    aligned = [(128, 128, 128), (136, 72, 264), (256, 320, 64), (8, 8, 8)]
    shapes = aligned + list(zip(*(rng.permutation(EDGES).tolist() for _ in range(3))))
    for number, (m, k, n) in enumerate(shapes):
        rows, cols = (n, m) if Ct else (m, n)
        bias = [None, whole(rows, cols), whole(cols), whole(rows, 1), whole(1)][number % 5]
        a, b = whole(m, k), whole(k, n, seed=1)
        check_layout(getattr(t, KINDS[dtype]), dtype, a, b, bias, At, Bt, Ct)


@settings(max_examples=100)
@given(data=st.data())
def test_batches_and_biases_broadcast(t, data):
    def thinned(shape):
        kept = [size if data.draw(st.booleans()) else 1 for size in shape]
        return kept[data.draw(st.integers(0, len(shape))) :]

    batch = data.draw(st.lists(st.sampled_from([2, 3, 1, 0]), max_size=3))
    m, k, n = (data.draw(st.sampled_from([5, 8, 1, 130, 0])) for _ in range(3))
    layout, dtype = data.draw(st.sampled_from(LAYOUTS)), data.draw(st.sampled_from(list(KINDS)))
    a, b = whole(*thinned(batch), m, k), whole(*thinned(batch), k, n, seed=1)
    bias = whole(*thinned(turned(a @ b, layout[2]).shape)) if data.draw(st.booleans()) else None
    check_layout(getattr(t, KINDS[dtype]), dtype, a, b, bias, *layout)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((2, 3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((0,), (0,)),
    ],
)
def test_vectors_lose_their_axis(t, shapes):
    a, b = whole(*shapes[0]), whole(*shapes[1], seed=1)
    bias = whole(*(a @ b).shape)
    check(t.TensorXf(a) @ t.TensorXf(b), a @ b)
    check(jc.matmul(t.TensorXf(a), t.TensorXf(b), t.TensorXf(bias)), a @ b + bias)


def test_operands_of_other_kinds(t):
    a, b = whole(3, 3).astype("f"), whole(3, 4).astype("f")
    x, y = t.TensorXf(a), t.TensorXf(b)
    for got in x @ b, a @ y, x @ b.tolist(), x @ t.Array3f(b), t.TensorXf16(a) @ y, jc.matmul(a, y):
        assert type(got) is t.TensorXf
        check(got, a @ b)
    check(x @ t.Float(b[:, 0]), a @ b[:, 0])
    check(jc.matmul(x, y, 2.5), a @ b + 2.5)
    check(jc.matmul(x, y, b), a @ b + b)
    check(jc.ones(t.TensorXf, (2, 3)) @ (y + 1), np.ones((2, 3)) @ (b + 1))
    assert_array_equal(jc.matmul(t.Matrix3f(a), t.Array3f(b)).numpy(), a @ b)


def test_products_keep_program_order(t):
    a = whole(4, 4)
    x = t.TensorXf(a)
    alias, copy, before, turned_before = x, t.TensorXf(x), x @ x, x.T
    x[0] = 1
    changed = np.vstack([np.ones(4), a[1:]])
    x @= turned_before
    check(alias, changed @ a.T)
    check(before, a @ a)
    check(copy, a)


def test_one_launch_takes_bias_batch_and_lazy_transposes(t, launches):
    a, b, bias = whole(2, 40, 30), whole(20, 40), whole(20)
    x, y, z = t.TensorXf(a), t.TensorXf(b), t.TensorXf(bias)
    check(jc.matmul(x.mT, y.T, z), a.mT @ b.T + bias)
    check(jc.matmul(x.mT, jc.transpose(y), At=False, Ct=True), (a.mT @ b.T).mT)
    check(jc.matmul(y.T, x, At=True), b @ a)
    assert len(launches(*jc.KernelType)) == 3
    check(jc.reshape(y.T, (20, 40)) @ x, b.T.reshape(20, 40) @ a)


def test_float16_sums_in_float32_and_rounds_once(t):
    a, b = np.ones((20, 9001)), np.ones((9001, 20))
    check(jc.matmul(t.TensorXf16(a), t.TensorXf16(b), -9000), np.ones((20, 20)), "float16")
    a, b = noise(0, 70, 300).astype("e"), noise(1, 300, 50).astype("e")
    got = (t.TensorXf16(a) @ t.TensorXf16(b)).numpy()
    assert_allclose(got, a.astype("d") @ b.astype("d"), rtol=5e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", KINDS)
def test_infinities_stay_in_their_row_and_column(t, dtype):
    a, b, kind = np.ones((19, 21)), np.ones((21, 23)), getattr(t, KINDS[dtype])
    a[1, 0], b[20, 22] = np.inf, np.nan
    for layout in LAYOUTS:
        check_layout(kind, dtype, a, b, None, *layout)


def test_float32_keeps_its_precision(t):
    a, b = noise(0, 130, 500).astype("f"), noise(1, 500, 70).astype("f")
    assert_allclose((t.TensorXf(a) @ t.TensorXf(b)).numpy(), a.astype("d") @ b, atol=3e-5)
    ones = jc.ones(t.TensorXf, 1 << 20)
    assert (ones @ (ones * 0.1)).item() == pytest.approx(0.1 * 2**20, rel=1e-5)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((500, 3, 3), (500, 3, 2), "float32"),
        ((300, 1, 2, 7), (2, 7, 3), "float16"),
        ((3, 5, 700, 3), (5, 3, 3), "float32"),
        ((140, 9001), (9001, 1), "float32"),
        ((2, 20, 9001), (9001, 17), "float32"),
    ],
)
def test_tiny_thin_and_deep_products(t, a, b, dtype):
    a, b = whole(*a), whole(*b, seed=1)
    for layout in (False, False, False), (True, True, False), (False, True, True):
        bias = whole(turned(a @ b, layout[2]).shape[-1])
        check_layout(getattr(t, KINDS[dtype]), dtype, a, b, bias, *layout)


def test_a_batch_of_any_size_has_one_row_of_the_table(t):
    a = whole(3000, 2, 8, 8)
    x = t.TensorXf(a)
    commands.constants.clear()
    check(x @ x.mT, a @ a.mT)
    assert all(node.buffer.nbytes < 1024 for node in commands.constants.values())


def test_broadcast_and_strided_vectors(t):
    a, v = whole(40, 24), whole(24)
    x, y = t.TensorXf16(a), t.TensorXf16(v)
    rows = t.TensorXf16(np.zeros((40, 1))) + y
    check(rows @ x.T, np.tile(v @ a.T, (40, 1)), "float16")
    check(x.T @ x[:, 3], a.T @ a[:, 3], "float16")
    check(x[:, 3] @ x, a[:, 3] @ a, "float16")


def test_tiny_matrices_fuse_with_their_surroundings(t, launches):
    a = whole(1000, 3, 3)
    x = t.TensorXf(a)
    check((x * 2) @ x + 1, 2 * a @ a + 1)
    assert len(launches()) == 1


def test_integers_wrap_and_booleans_combine(t):
    a, b = (whole(*shape).astype("i") * 30001 for shape in ((2, 9, 70), (70, 5)))
    check(t.TensorXi(a) @ t.TensorXi(b), a @ b, "int32")
    check(jc.matmul(t.TensorXi(a[..., :0]), t.TensorXi(b[:0]), 3), np.full((2, 9, 5), 3), "int32")
    check(t.TensorXb(a > 90003) @ t.TensorXb(b > 90003), (a > 90003) @ (b > 90003), "bool")


def test_errors_name_both_shapes(t):
    def zeros(*shape):
        return jc.zeros(t.TensorXf, shape)

    for call, message in [
        (lambda: zeros(2, 3) @ zeros(4, 5), r"\(2, 3\) and \(4, 5\)"),
        (lambda: jc.matmul(zeros(2, 3), zeros(3, 5), At=True), r"\(2, 3\) transposed and \(3, 5\)"),
        (lambda: zeros(2, 1, 3) @ zeros(4, 3, 5), r"\(2, 1, 3\) and \(4, 3, 5\)"),
        (lambda: zeros(2, 3) @ 2, r"\(2, 3\) and \(\)"),
        (lambda: jc.matmul(zeros(3), zeros(3, 2), At=True), "vector"),
        (lambda: jc.matmul(zeros(2, 3), zeros(3, 5), zeros(2)), r"\(2,\).*\(2, 5\)"),
        (lambda: jc.grouped_matmul([zeros(2, 3)], [zeros(4, 5)]), r"\(2, 3\) and \(4, 5\)"),
        (lambda: jc.grouped_matmul([zeros(2, 3)], [zeros(3, 5)], [zeros(2)]), r"\(2,\).*\(2, 5\)"),
        (lambda: jc.grouped_matmul([zeros(2, 3)], []), "1 inputs, 0 others"),
        (lambda: zeros(1 << 17, 1) @ zeros(1, 1 << 17), "elements"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for other in t.Matrix3f(1), "text":
        for pair in (zeros(3, 3), other), (other, zeros(3, 3)):
            with pytest.raises(TypeError):
                pair[0] @ pair[1]
            with pytest.raises(TypeError, match=type(other).__name__):
                jc.matmul(*pair)


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("biased", [False, True])
def test_groups_share_one_launch(t, launches, dtype, biased):
    kind, rng = getattr(t, KINDS[dtype]), np.random.default_rng(0)
    shapes = [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), *rng.choice(EDGES, (96, 3)).tolist()]
    a, b = [whole(m, k) for m, k, _ in shapes], [whole(k, n, seed=1) for _, k, n in shapes]
    biases = [[whole(n), whole(m, n), None][(m + k) % 3] for m, k, n in shapes]
    addends = [None if x is None else kind(x) for x in biases] if biased else None
    results = jc.grouped_matmul(list(map(kind, a)), list(map(kind, b)), addends)
    for got, x, y, bias in zip(results, a, b, biases, strict=True):
        check(got, x @ y + (bias if biased and bias is not None else 0), dtype)
    assert len(launches()) == 1


def test_group_counts_share_kernels(t, launches):
    a = whole(3, 3)
    x = t.TensorXf(a)
    for count in range(40):
        results = jc.grouped_matmul([x] * count, [x] * count)
        assert_array_equal([y.numpy() for y in results], [a @ a] * count)
    assert len({launch["hash"] for launch in launches()}) == 4


def test_groups_of_other_types(t):
    a = whole(3, 3).astype("i")
    (got,) = jc.grouped_matmul([t.TensorXi(a)], [a], [1])
    check(got, a @ a + 1, "int32")
    for got in jc.grouped_matmul([t.TensorXf16(a), a], [t.TensorXf(a), a]):
        check(got, a @ a)


@pytest.mark.parametrize(("At", "Bt", "Ct"), LAYOUTS)
def test_derivatives_in_every_layout(t, At, Bt, Ct):
    a, b = turned(noise(0, 2, 1, 3, 4), At), turned(noise(1, 2, 4, 5), Bt)
    bias = noise(2, 1, 3 if Ct else 5)
    check_derivatives(t, lambda *xs: jc.matmul(*xs, At=At, Bt=Bt, Ct=Ct), a, b, bias)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b, [(2, 3, 4), (4, 5)]),
        (lambda a, v: (a.T @ a) @ v, [(3, 4), (4,)]),
        (lambda a, b: a @ b, [(300, 2, 2), (300, 2, 1)]),
        (jc.matmul, [(3, 0), (0, 2), (2,)]),
        (jc.matmul, [(1, 1), (1, 1), (1,)]),
        (lambda a, b, c: jc.grouped_matmul([a, b], [b, b.T], [c, None]), [(2, 3), (3, 4), (4,)]),
    ],
)
def test_derivatives(t, function, shapes):
    check_derivatives(t, function, *(noise(i, *shape) for i, shape in enumerate(shapes)))


def test_second_derivatives(t):
    check_second_derivatives(t, jc.matmul, noise(0, 2, 3), noise(1, 3, 2), noise(2, 1, 2))


def test_float16_gradients_round_once(t):
    a, b = leaf(t.TensorXf16, np.ones((4096, 2))), leaf(t.TensorXf16, np.ones((2, 2)))
    jc.backward(t.TensorXf(a @ b) * 2.0**-26)  # Too small for float16, until it is summed.
    check(b.grad, np.full((2, 2), 2.0**-14), "float16")


def test_frozen_products_replay(t):
    @jc.freeze
    def step(x, w):
        jc.enable_grad(w := type(w)(w))
        jc.backward(jc.sum(jc.matmul(x, w, 1) @ w.T))
        return w.grad, jc.grouped_matmul([x, x.T], [jc.detach(w), x], [None, 2])

    for seed in range(3):
        a, b = whole(5, 4, seed=seed), whole(4, 3, seed=seed)
        jc.flush_malloc_cache() if seed else t.TensorXf(a) @ t.TensorXf(b)
        gradient, (first, second) = step(t.TensorXf(a), t.TensorXf(b))
        check(gradient, a.T @ np.ones((5, 4)) @ b + np.ones((4, 5)) @ (a @ b + 1))
        check(first, a @ b)
        check(second, a.T @ a + 2)
    assert step.n_recordings == 1


def test_a_symbolic_loop_multiplies_outer_values(t):
    def function(a, b):
        def body(i, total, b):
            return i + 1, total + jc.gather(t.Float64, (a @ b).array, i) ** 2, b

        state = t.UInt32(0, 2), t.Float64(0, 0), b
        return jc.while_loop(state, lambda i, *_: i < 4, body, max_iterations=4)[1]

    a, b = noise(0, 2, 3), noise(1, 3, 2)
    squares = (a @ b).ravel() ** 2
    got = function(t.TensorXf64(a), t.TensorXf64(b))
    assert_allclose(got.numpy(), [squares.sum(), squares[2:].sum()])
    check_derivatives(t, function, a, b)


def test_a_symbolic_loop_refuses_to_multiply_its_own_values(t):
    x = t.TensorXf(np.eye(2))
    with pytest.raises(RuntimeError, match="evaluated"):
        jc.while_loop((t.UInt32(0), x), lambda i, _: i < 2, lambda i, x: (i + 1, x @ x))
