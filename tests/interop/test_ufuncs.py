import numpy as np
import pytest

import jitcore as jc
from jitcore.interop import ufuncs

A = np.float32([0.25, -0.5, 0, 1.5, np.nan, np.inf, -2.5])
B = np.float32([2, 3, -1, 0.5, 1, 2, 0])
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "invert"}


def test_every_ufunc_of_the_tables_is_lazy_and_agrees_with_numpy(t, launches):
    cases = []
    for name in sorted({*ufuncs._OPERATORS, *ufuncs._FUNCTIONS} - {"matmul", "divmod"}):
        ufunc, kind = getattr(np, name), t.Int32 if name in BITWISE else t.Float
        values = (np.int32([5, -3, 0]), np.int32([1, 2, 3])) if name in BITWISE else (A, B)
        with np.errstate(all="ignore"):
            expected = ufunc(*values[: ufunc.nin])
        cases.append((name, ufunc(*map(kind, values[: ufunc.nin])), expected))
        if ufunc.nin == 2:
            cases.append((name, ufunc(values[0], kind(values[1])), expected))
    assert not launches() and all(isinstance(result, jc.ArrayBase) for _, result, _ in cases)
    jc.eval(cases)
    for name, result, expected in cases:
        np.testing.assert_allclose(result.numpy(), expected, 1e-6, err_msg=name, strict=True)


def test_ufuncs_keep_the_kind_and_the_derivative(t):
    x = t.Float(1, 2)
    jc.enable_grad(x)
    y = np.float32(2) * np.sin(x)
    jc.backward(y)
    assert np.allclose(x.grad, 2 * np.cos([1, 2])) and type(y) is t.Float
    assert type(np.exp(t.Array3f(1, 2, 3))) is t.Array3f
    assert (np.ones((2, 1), np.float32) - t.TensorXf([1, 2, 3])).shape == (2, 3)
    assert (np.ones((2, 3), np.float32) @ t.TensorXf([1, 2, 3])).numpy().tolist() == [6, 6]
    assert [list(part) for part in np.divmod(t.Int32(7, -7), 2)] == [[3, -4], [1, 1]]
    assert np.sqrt(t.Int32(2, 4)).numpy().tolist() == [2**0.5, 2]


def test_what_the_tables_lack_is_computed_by_numpy(t):
    x, total = t.Float(1, 2, 3), np.ones(3)
    total += x
    assert type(total) is np.ndarray and total.tolist() == [2, 3, 4]
    assert (np.sum(x), np.mean(x), np.max(x), np.all(x > 0)) == (6, 2, 3, True)
    assert np.add.accumulate(x).tolist() == [1, 3, 6]
    assert np.add(x, 1, dtype=np.float64).dtype == np.float64
    assert np.add(x, 1, where=x > 2, out=np.zeros(3)).tolist() == [0, 0, 4]
    np.testing.assert_array_equal(np.log1p(x), np.log1p(x.numpy()))
    np.testing.assert_allclose(x, t.Float(1, 2, 3))
    matrix = t.Matrix2f(1, 2, 3, 4)
    assert np.multiply(matrix, matrix).ravel().tolist() == [1, 4, 9, 16]


def test_numpy_neither_writes_to_an_array_nor_drops_its_derivative(t):
    x = t.Float(1, 2)
    with pytest.raises(TypeError, match="cannot write"):
        np.add(x, 1, out=x)
    with pytest.raises(TypeError, match="cannot write"):
        np.add.at(x, [0], 1)
    jc.enable_grad(x)
    with pytest.raises(TypeError, match="derivative"):
        np.fmod(x, 2)
    assert np.sum(x) == 3 and np.allclose(x, [1, 2])
