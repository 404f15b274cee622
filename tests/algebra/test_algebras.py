"""Complex numbers, quaternions and matrices, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitcore as jc

POINTS = np.complex64(
    [1 + 2j, -0.5 + 0.25j, -3 - 1j, 1e-4 + 2e-4j, 0.9 - 0.01j, complex(-2, 0), complex(-2, -0.0)]
)


def check(cases, rtol=2e-5, atol=0):
    jc.eval([result for result, _ in cases])
    for position, (result, expected) in enumerate(cases):
        assert_allclose(result.numpy(), expected, rtol, atol, err_msg=f"case {position}")


def test_complex_arithmetic(t):
    a, b = POINTS.astype("D"), POINTS[::-1].astype("D") + 1
    z, w, x = t.Complex2f(a), t.Complex2f(b), t.Float(b.real)
    check(
        [
            (z * w, a * b),
            (z / w, a / b),
            ((z * 1e25) / (w * 1e25), a / b),
            (1 - z, 1 - a),
            (z + b, a + b),
            (x * z + x, b.real * a + b.real),
            (x / z, b.real / a),
            (2j * z - 1j, 2j * a - 1j),
            (jc.rcp(z), 1 / a),
            (jc.fma(z, w, 3), a * b + 3),
            (abs(z), abs(a)),
            (z**5, a**5),
            (z**-2, a**-2),
            (z**0, a**0),
            (z**w, a**b),
            (2**z, 2**a),
            (jc.select(x > 1, z, 1), np.where(b.real > 1, a, 1)),
            (t.Complex2f(0) ** 0.5, [0]),
        ]
    )
    assert type(z == w) is t.Array2b
    assert jc.allclose(z, a)
    assert complex(t.Complex2f(1, 2)) == 1 + 2j


def test_complex_functions_take_the_principal_branch(t):
    names = "sqrt exp exp2 log log2 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
    z, exact = t.Complex2f(POINTS), POINTS.astype("D")
    check([(getattr(jc, name)(z), getattr(np, name)(exact)) for name in names.split()])


def test_complex_overflow_and_division_by_zero_or_infinity(t):
    real, z = np.complex64([100, -100]), np.complex64([0, np.inf, complex(1, -np.inf)])
    with np.errstate(all="ignore"):
        cases = [((2 + 3j) / t.Complex2f(z), (2 + 3j) / z)]
        for name, x in [("exp", real), ("sinh", real), ("cosh", real), ("sin", real * 1j)]:
            cases.append((getattr(jc, name)(t.Complex2f(x)), getattr(np, name)(x)))
    for result, expected in cases:
        assert_allclose(result.numpy().view("f"), expected.view("f"), atol=1e-40)


def test_complex_numbers_print_as_such(t, capsys):
    z = t.Complex2f([1, -0.5], 2)
    assert (repr(z), f"{z:.1f}") == ("[1+2j, -0.5+2j]", "[1.0+2.0j, -0.5+2.0j]")
    jc.print(z, active=z.real < 0)
    assert capsys.readouterr().out == "[-0.5+2j]\n"


def test_what_has_no_complex_meaning_is_refused(t):
    for value in t.Complex2f(1, 2), t.Quaternion4f(1, 2, 3, 4):
        for function in jc.floor, jc.erf, jc.cbrt, lambda z: z < 1, lambda z: jc.maximum(z, 0):
            with pytest.raises(TypeError, match=f"not defined for {type(value).__name__}"):
                function(value)
        with pytest.raises(TypeError, match=f"product of a {type(value).__name__}"):
            jc.scatter_reduce(jc.ReduceOp.Mul, value, 2, 0)
    assert_array_equal(jc.floor(t.Complex2f(1.5, 2.5).array), [[1], [2]])


def test_quaternions(t):
    i, j, k = (t.Quaternion4f(*row) for row in np.eye(4)[:3])
    values = np.random.default_rng(0).normal(size=(2, 4, 5))
    p, q = map(t.Quaternion4f, values)
    one = np.array([[0], [0], [0], [1]])
    check(
        [
            (i * j, k.numpy()),
            (j * i, -k.numpy()),
            (i * j * k, -one),
            (p * q / q, values[0]),
            (p + 1, values[0] + one),
            (abs(p * q), np.linalg.norm(values, axis=1).prod(0)),
            (jc.square(jc.sqrt(p)), values[0]),
            (jc.exp(jc.log(p)), values[0]),
            (p**1.5 * p**0.5, (p * p).numpy()),
            (jc.exp(k * (np.pi / 2)), k.numpy()),
            (jc.exp(t.Quaternion4f(1)), np.e * one),
            (jc.sqrt(t.Quaternion4f(-4)), 2 * i.numpy()),
            (p.imag, values[0, :3]),
        ],
        atol=1e-5,
    )


@pytest.mark.parametrize("size", [2, 3, 4])
def test_matrix_algebra(t, size):
    kind, vector = getattr(t, f"Matrix{size}f"), getattr(t, f"Array{size}f")
    random = np.random.default_rng(size)
    a, b = random.normal(size=(2, 5, size, size)) + 3 * np.eye(size)
    v, s = random.normal(size=(5, size)), random.normal(size=(5, 1, 1))
    m, n = kind(np.moveaxis(a, 0, -1)), kind(np.moveaxis(b, 0, -1))
    x, scalar = vector(v.T), t.Float(s.ravel())
    cases = [
        (m @ n, a @ b),
        (m * n, a @ b),
        (m.T, a.mT),
        (m @ x, np.einsum("nij,nj->ni", a, v)),
        (x @ m, np.einsum("nij,ni->nj", a, v)),
        (x * m, np.einsum("nij,ni->nj", a, v)),
        (b[0].astype("f") @ m, b[0] @ a),
        (scalar * m + scalar, s * a + s * np.eye(size)),
        (jc.rcp(m), np.linalg.inv(a)),
        (m / n, a @ np.linalg.inv(b)),
        (m**3, a @ a @ a),
        (m.array * n.array, a * b),
        (jc.maximum(m, 1), np.maximum(a, 1)),
        (jc.select(scalar > 0, m, 1), np.where(s > 0, a, np.eye(size))),
        (jc.det(m), np.linalg.det(a)),
        (jc.trace(m), np.trace(a, axis1=1, axis2=2)),
    ]
    check([(result, np.moveaxis(expected, 0, -1)) for result, expected in cases], 1e-4, 1e-4)


def test_matrix_construction_and_entries(t):
    rows = [[1, 2], [3, 4]]
    sources = (1, 2, 3, 4), (rows,), rows, (np.array(rows),), (t.TensorXf(rows),)
    for args in sources:
        assert_array_equal(t.Matrix2f(*args).numpy()[..., 0], rows)
    m = t.Matrix3f(t.Matrix2f(rows))
    m[2, 0] = 7
    m[1].z = 8
    assert_array_equal(m.numpy()[..., 0], [[1, 2, 0], [3, 4, 8], [7, 0, 1]])
    assert_array_equal(m[:, 0], [[1], [3], [7]])
    m[t.Bool(False, True)] = 2
    assert_array_equal(m.numpy()[..., 1], 2 * np.eye(3))
    assert (m == m).shape == (3, 3, 2)
    with pytest.raises(ValueError, match="Matrix3f and a Array2f"):
        m @ t.Array2f(1)
    with pytest.raises(TypeError, match="Matrix3f and Array3f"):
        m + t.Array3f(1)
    with pytest.raises(TypeError, match="whole powers"):
        m**0.5


def test_derivatives_pass_through_the_algebras(t):
    z, q, m = t.Complex2f(0, 2), t.Quaternion4f(1), t.Matrix2f(1, 2, 3, 4)
    jc.enable_grad(z, q, m)
    jc.backward(jc.sqrt(1 / z).real + jc.exp(q).y + jc.det(m))
    slope = -0.5 * (2j) ** -1.5
    check(
        [
            (z.grad, [slope.conjugate()]),
            (q.grad, [[0], [np.e], [0], [0]]),
            (m.grad, [[[4], [-3]], [[-2], [1]]]),
        ],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "function",
    [jc.sign, jc.isinf, jc.safe_sqrt, jc.safe_asin, jc.safe_acos, lambda x: jc.step(x, 0.25)],
)
def test_functions_that_select_treat_all_entries_of_a_matrix_alike(t, function):
    entries = np.array([[0.5, np.inf, 0], [-3, 0, -0.5], [0, 2, -2]])
    result = function(t.Matrix3f(entries))
    assert_allclose(result.numpy().ravel(), function(t.Float(entries.ravel())).numpy())
    assert type(result) is (jc.mask_t(t.Matrix3f) if function is jc.isinf else t.Matrix3f)


def test_a_matrix_is_no_condition(t):
    with pytest.raises(TypeError, match="expected a Bool condition"):
        jc.select(t.Matrix2f(1), 1, 0)


def test_a_product_in_place_changes_the_matrix(t):
    m = alias = t.Matrix2f(1, 2, 3, 4)
    m @= m
    assert alias.numpy().ravel().tolist() == [7, 10, 15, 22]


def test_a_matrix_of_vectors_is_several_matrices_side_by_side(t):
    unit = np.eye(4)[..., None, None]
    values = np.random.default_rng(0).random((4, 4, 3, 2)) + unit
    m, plain, stokes = t.Matrix43f(values), t.Matrix4f(values[:, :, 0]), t.Array43f(values[0])
    stack = np.moveaxis(values, (0, 1), (2, 3))
    for result, kind, expected in [
        (m @ m.T, t.Matrix43f, np.einsum("ikcn,jkcn->ijcn", values, values)),
        (plain @ m + 1, t.Matrix43f, np.einsum("ikn,kjcn->ijcn", values[:, :, 0], values) + unit),
        (m @ stokes, t.Array43f, np.einsum("ikcn,kcn->icn", values, values[0])),
        (jc.rcp(m), t.Matrix43f, np.moveaxis(np.linalg.inv(stack), (2, 3), (0, 1))),
        (jc.det(m), t.Array3f, np.linalg.det(stack)),
        (jc.diag(jc.diag(m)), t.Matrix43f, values * unit),
        (jc.sum(m.array, axis=2), t.Array44f, values.sum(2)),
        (jc.transpose(stokes), t.Array34f, values[0].swapaxes(0, 1)),
        (
            jc.gather(t.Array43f, jc.ravel(stokes, "C"), 0),
            t.Array43f,
            values.ravel()[:12].reshape(4, 3, 1),
        ),
    ]:
        assert type(result) is kind
        np.testing.assert_allclose(result.numpy(), expected, 1e-4, 1e-5)


def test_the_logarithm_of_no_rotation_has_second_derivatives(t):
    def logarithm(x):
        return jc.log(t.Quaternion4f(x, 0, 0, 1)).x

    assert logarithm(t.Float(0)).item() == 0
    slope, curvature = jc.jvp(lambda x: jc.value_and_grad(logarithm)(x)[1], (t.Float(0),), (1,))
    assert (slope.item(), curvature.item()) == (1, 0)
