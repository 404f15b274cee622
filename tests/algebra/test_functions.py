"""dot, cross, norms and traces, and the traits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc


def test_vectors(t):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 5))
    v, w = t.Array3f(a), t.Array3f(b)
    cases = [
        (jc.dot(v, w), (a * b).sum(0)),
        (jc.dot(v, [0, 2, 0]), 2 * a[1]),
        (jc.dot(list(v), list(w)), (a * b).sum(0)),
        (jc.cross(v, w), np.cross(a, b, axis=0)),
        (jc.cross([0, 0, 1], v), np.cross([0, 0, 1], a, axis=0)),
        (jc.squared_norm(v), (a * a).sum(0)),
        (jc.norm(v), np.linalg.norm(a, axis=0)),
        (jc.normalize(v), a / np.linalg.norm(a, axis=0)),
        (jc.normalize(t.Complex2f(3, 4)), [0.6 + 0.8j]),
        (jc.dot(t.Quaternion4f(1, 2, 3, 4), t.Quaternion4f(1, 2, 3, 4)), [30]),
        (jc.norm(t.Array2i(3, 4)), [5]),
    ]
    jc.eval([result for result, _ in cases])
    for result, expected in cases:
        assert_allclose(result.numpy(), expected, atol=1e-5)
    with pytest.raises(TypeError, match="Array2f and Array3f"):
        jc.cross(t.Array2f(1), v)


def test_flat_arrays_tensors_and_lists(t):
    assert jc.dot(t.Float(1, 2), t.Float(3, 4)).item() == 11
    assert_allclose(jc.normalize(t.Float(3, 4)), [0.6, 0.8], 1e-6)
    tensor = t.TensorXf([[3, 4], [0, 12]])
    assert jc.norm(tensor).item() == 13
    assert_array_equal(jc.norm(tensor, axis=1, keepdims=True), [[5], [12]])
    assert (jc.dot([1, 2], (3, 4)), jc.norm([3, 4])) == (11, 5)


def test_float16_lengths_do_not_overflow(t):
    length = jc.norm(t.Array2f16(300, 400))
    assert (type(length), length.item()) == (t.Float16, 500)


@pytest.mark.parametrize("offset", [0, 1, -2, 7])
def test_trace_sums_a_diagonal(t, offset):
    values = np.arange(24).reshape(2, 3, 4)
    assert_array_equal(jc.trace(t.TensorXf(values), offset), np.trace(values, offset, 1, 2))
    square = values[0, :, :3]
    assert jc.trace(t.Matrix3f(square), offset=offset).item() == np.trace(square, offset)


def test_traits_take_types_instances_and_numbers(t):
    rows = [
        (jc.value_t, [float, t.Float, t.Array2f, t.Float, int, float]),
        (jc.mask_t, [t.Bool, t.Array3b, type(t.Matrix2f(1) == 1), t.Array2b, t.TensorXb, bool]),
        (jc.array_t, [t.Float, t.Array3f, type(t.Matrix2f(1).array), t.Array2f, t.Int, float]),
        (jc.tensor_t, [*[t.TensorXf] * 4, t.TensorXi, None]),
        (jc.float32_array_t, [t.Float, t.Array3f, t.Matrix2f, t.Complex2f, t.TensorXf, float]),
        (jc.type_v, [*[jc.VarType.Float32] * 4, jc.VarType.Int32, None]),
        (jc.backend_v, [*[t.backend] * 5, jc.JitBackend.Invalid]),
        (jc.is_array_v, [*[True] * 5, False]),
        (jc.is_float_v, [*[True] * 4, False, True]),
    ]
    kinds = t.Float, t.Array3f, t.Matrix2f, t.Complex2f, t.TensorXi, float
    for trait, expected in rows:
        assert [trait(kind) for kind in kinds] == [trait(kind(1)) for kind in kinds] == expected
    assert [jc.uint32_array_t(t.Array3f), jc.int32_array_t(1.0)] == [t.Array3u, int]
    assert not any(map(jc.is_array_v, (None, t.PCG32, jc.ArrayBase, np.zeros(1))))


def test_the_parts_of_complex_numbers_in_trees(t):
    tree = {"z": t.Complex2f(1, 2), "host": np.array([3j])}
    conjugate = jc.conj(tree)
    assert [list(x) for x in jc.imag(conjugate).values()] == [[-2], [-3]]
    assert type(jc.diag(t.Array2i(1, 2))) is t.Matrix2f


def test_the_dot_product_of_a_matrix_and_a_vector_combines_its_rows(t):
    m, v = t.Matrix2f(1, 2, 3, 4), t.Array2f(10, 1)
    assert jc.dot(m, v).numpy().tolist() == jc.dot(v, m).numpy().tolist() == [[13], [24]]
