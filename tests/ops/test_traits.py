"""Questions about types, and the limits of the float types."""

import ml_dtypes
import numpy as np
import pytest

import jitcore as jc
from jitcore import llvm as t
from jitcore import scalar as s

ANSWERS = {
    t.Float16: "arithmetic signed float half",
    t.Array3u: "arithmetic integral unsigned vector",
    t.Array22b: "mask unsigned vector",
    t.TensorXi64: "arithmetic integral signed tensor",
    t.Complex2f64: "arithmetic signed float complex special",
    t.Quaternion4f: "arithmetic signed float quaternion special",
    t.Matrix3f: "arithmetic signed float matrix special",
    float: "arithmetic signed float",
    int: "arithmetic signed integral",
    bool: "mask unsigned",
    str: "",
}


@pytest.mark.parametrize("kind", ANSWERS, ids=lambda kind: kind.__name__)
def test_each_question_has_one_answer_for_a_type_and_its_instances(kind):
    ours = ["array", "jit", "diff", "dynamic"] * issubclass(kind, jc.ArrayBase)
    for arg in kind, kind(1):
        true = {x[3:-2] for x in jc.__all__ if x.startswith("is_") and getattr(jc, x)(arg)}
        assert true == {*ANSWERS[kind].split(), *ours}


def test_sizes_and_related_types():
    kinds = t.Float, t.Array0f, t.ArrayXf, t.Matrix3f, t.TensorXf, 1.0
    assert list(map(jc.depth_v, kinds)) == [1, 2, 2, 3, 0, 0]
    assert list(map(jc.size_v, kinds)) == [jc.Dynamic, 0, jc.Dynamic, 3, 0, 1]
    assert jc.itemsize_v(t.Array2f64) == 8 and jc.scalar_t(t.Matrix2f) is float
    assert jc.leaf_t(t.Matrix2f16) is t.Float16 and jc.matrix_t(t.Array33f) is t.Matrix3f
    assert jc.uint_array_t(t.Array3f64) is t.Array3u64 and jc.int_array_t(t.Float16) is t.Int16
    assert jc.float_array_t(t.TensorXu) is t.TensorXf and jc.float64_array_t(1) is float
    assert jc.expr_t(t.Float, t.Array3u) is t.Array3f and jc.expr_t(1, 2.0) is float
    assert jc.replace_type_t(t.Array1f, jc.VarType.Int8) is t.Array1i8
    assert jc.replace_shape_t(t.Matrix3f, (4, 4, -1)) is t.Matrix4f
    assert jc.replace_shape_t(t.Float64, (4, -1), "quaternion") is t.Quaternion4f64
    with pytest.raises(TypeError, match=r"no matrix type of the shape \(5, 5, -1\)"):
        jc.replace_shape_t(t.Matrix3f, (5, 5, -1))


def test_a_vector_may_have_no_components():
    assert len(t.Array0f(1) + jc.zeros(t.Array0f, 3)) == 0 and jc.sum(t.Array0f())[0] == 0


@pytest.mark.parametrize("kind", [t.Float16, t.BFloat16, t.Float, t.Float64])
def test_the_limits_of_floats_are_numpys(kind):
    info = ml_dtypes.finfo(jc.type_v(kind).numpy)
    limits = 2 * jc.epsilon(kind), jc.smallest(kind), jc.largest(kind), jc.one_minus_epsilon(kind)
    assert limits == (float(info.eps), float(info.tiny), float(info.max), 1 - float(info.epsneg))
    edge = jc.recip_overflow(kind)
    around = kind(edge, edge + float(info.smallest_subnormal))
    assert np.isinf((1 / around).numpy().astype(float)).tolist() == [True, False]
    with pytest.raises(TypeError, match="got Int32"):
        jc.epsilon(t.Int32)


def test_small_functions():
    assert list(jc.log2i(t.UInt64(1, 9, 2**40))) == [0, 3, 40] and jc.log2i(8) == 3
    assert jc.mul_wide(t.Int32(-5), t.UInt32(2**31))[0] == -5 * 2**31
    assert jc.mul_wide(t.UInt32(2**32 - 1), 2**32 - 1)[0] == (2**32 - 1) ** 2
    assert list(jc.mulsign(2, t.Float(-1, 0))) == [-2, 2]
    assert jc.allclose([jc.deg2rad(t.Int(90)), jc.rad2deg(jc.pi)], [np.pi / 2, 180])
    assert jc.allclose(jc.sincosh(t.Float(1)), (np.sinh(1), np.cosh(1)))
    assert jc.ones_like({"v": t.Array2f([1, 2], 3)})["v"].numpy().tolist() == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("trait", "vector", "matrix", "tensor"),
    [
        (jc.value_t, float, s.Array3f, int),
        (jc.leaf_t, s.Array3f, s.Array3f, s.ArrayXi),
        (jc.array_t, s.Array3f, s.Array33f, s.ArrayXi),
        (jc.mask_t, s.Array3b, s.Array33b, s.TensorXb),
        (jc.matrix_t, s.Matrix3f, s.Matrix3f, None),
        (jc.tensor_t, s.TensorXf, s.TensorXf, s.TensorXi),
        (jc.depth_v, 1, 2, 0),
        (jc.is_dynamic_v, False, False, True),
        (jc.backend_v, *[jc.JitBackend.Invalid] * 3),
        (lambda x: jc.replace_shape_t(x, (2,), "array"), s.Array2f, s.Array2f, s.Array2i),
    ],
)
def test_the_traits_of_scalar_types_stay_on_the_host(trait, vector, matrix, tensor):
    assert [trait(x) for x in (s.Array3f, s.Matrix3f(1), s.TensorXi)] == [vector, matrix, tensor]
