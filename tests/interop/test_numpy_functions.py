"""NumPy's functions keep the derivative of a tracked array, or refuse it."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitcore as jc
from jitcore.interop import counterparts

pytestmark = pytest.mark.parametrize("t", ["reference"], indirect=True)

ANY_SHAPE = """
    sum(x); sum(x, -1); sum(x, axis=0, keepdims=True); sum(x, dtype=None); prod(x, axis=0); mean(x)
    mean(x, axis=-1, keepdims=True); min(x); amin(x, 0); max(x, axis=-1); amax(x); var(x)
    std(x, axis=0, ddof=1); average(x); average(x, -1, [1, 2, 3]); linalg.norm(x)
    linalg.norm(x, axis=0); linalg.norm(x, 1, -1); linalg.norm(x, inf, 0, True); cumsum(x)
    cumsum(x, axis=0); sort(x); sort(x, axis=None); where(x > 0, x, 0); where([1, 0, 1], 2.0, x)
    clip(x, -0.3, 0.4); clip(x, None, [0, 1, -1]); clip(x, min=0); stack([x, x * x], axis=-1)
    concatenate([x, ones(x.shape)]); concatenate((x, x), axis=None); vstack([x, x]); hstack([x, x])
    column_stack([x, x]); append(x, [1.5, 2]); dot(x, [1.0, 2, 3]); dot(2, x); vdot(x, x)
    inner(x, x); outer(x, [1, 2]); cross(x, [1.0, 2, 3]); reshape(x, (3, -1)); ravel(x, "F")
    take(x, [2, 0]); take(x, 1, axis=-1); swapaxes(x, 0, -1); broadcast_to(x, (2, *x.shape))
    atleast_1d(x); atleast_2d(x); copy(x); real(x); full_like(x, 2) * x; squeeze(x)
    expand_dims(x, 1); transpose(x); moveaxis(x, 0, -1); tile(x, 2); repeat(x, 2); pad(x, 1)
    roll(x, 1); diff(x); flip(x); trace(outer(x, x)); add.reduce(x); maximum.reduce(x, axis=None)
    add.accumulate(x); flipud(x); fliplr(atleast_2d(x)); polyval([3, 2, 1], x)
"""
CALLS = [call.strip() for line in ANY_SHAPE.strip().splitlines() for call in line.split(";")]


def test_the_calls_cover_the_table(t):
    names = {call.partition("(")[0] for call in CALLS}
    assert {eval(name, vars(np)) for name in names} >= counterparts.TABLE.keys()


@pytest.mark.filterwarnings("ignore:this line has compiled")
@pytest.mark.parametrize(
    ("kind", "shape"), [("Float64", (3,)), ("Array2f64", (2, 3)), ("TensorXf64", (2, 3))]
)
def test_values_and_derivatives_are_those_of_numpy(t, kind, shape):
    point, direction = np.random.default_rng(0).uniform(-1, 1, (2, *shape))
    x, dx = getattr(t, kind)(point), getattr(t, kind)(direction)
    for call in CALLS:
        f = eval(f"lambda x: {call}", dict(vars(np)))
        wanted = f(point), (f(point + 1e-6 * direction) - f(point - 1e-6 * direction)) / 2e-6
        for got, expected in zip(jc.jvp(f, x, dx), wanted):
            assert got.shape in (expected.shape, expected.shape or (1,)), call
            assert_allclose(got.numpy(), expected, 1e-6, 1e-8, err_msg=call)


def tracked(array):
    jc.enable_grad(array)
    return array


def test_results_keep_the_kind_of_array(t):
    x, v = tracked(t.Float(1, 2)), tracked(t.Array2f([1, 2], [3, 4]))
    assert type(np.mean(x)) is type(np.linalg.norm(v, axis=0)) is t.Float
    assert type(np.roll(v, 1)) is type(np.clip(v, 0, 1)) is t.Array2f
    assert np.sum(tracked(t.Matrix2f(1, 2, 3, 4))).item() == 10


def test_arrays_without_a_derivative_give_numpys_own_results(t):
    x = tracked(t.Float(1, 2))
    spent = x * x
    jc.backward(spent)
    for array in t.Float(1, 4), spent:
        assert type(np.mean(array)) is np.float32
        assert np.percentile(array, [0, 100]).tolist() == [1, 4]
    with jc.suspend_grad():
        assert type(np.stack([x, x])) is np.ndarray


REFUSED = """
    fft.fft(x); mean([x, x]); linalg.norm([x, x]); stack([[x], [x]]) + sum([x], 0); interp(x, x, x)
    multiply.outer(x, x); add(x, 1, out=zeros(2)); copyto(zeros(2), x)
    sum(x, 0, keepdims=True, initial=1); linspace(0, x[0], 3); modf(x[0])
"""


def test_what_numpy_would_compute_is_refused(t):
    x = tracked(t.Float(1, 2))
    for call in REFUSED.strip().replace("\n", ";").split(";"):
        with pytest.raises(TypeError, match="would lose the derivative"):
            eval(call.strip(), vars(np) | {"x": x, "fft": np.fft})


def test_scipy_refuses_a_tracked_array_too(t):
    linalg = pytest.importorskip("scipy.linalg")
    x = tracked(t.Float(3, 4))
    with pytest.raises(TypeError, match=r"scipy\.norm would lose the derivative"):
        linalg.norm(x)
    assert linalg.norm(jc.detach(x)) == 5


def test_a_number_from_numpy_is_refused_only_when_it_is_differentiated(t):
    x = tracked(t.Float(1, 2))
    assert f"{np.median(x):.1f}" == "1.5"
    with pytest.raises(RuntimeError, match="median"):
        jc.backward(x - np.median(x))
    with pytest.raises(RuntimeError, match="median"):
        jc.jvp(lambda x: x - np.median(x), x, 1)


def test_looking_at_a_tracked_array(t):
    x = tracked(t.Float(1, 2))
    assert np.allclose(x, [1, 2]) and np.array_equal([x, x], [[1, 2]] * 2)
    assert (np.shape(x), np.shape([x]), np.argmax(x), np.count_nonzero(x)) == ((2,), (1, 2), 1, 2)
    assert np.asarray([x]).tolist() == [[1, 2]] and np.histogram(x, 2)[0].tolist() == [1, 1]
    assert np.mean(x) == pytest.approx(1.5) and round(np.mean(x), 1) == 1.5
    assert_allclose([x, x], [[1, 2]] * 2)
    np.testing.assert_array_almost_equal(x, x)
    np.savetxt(io.StringIO(), x)
    plotting = {"__name__": "matplotlib.cbook", "np": np, "x": x}
    assert type(eval("np.column_stack(np.broadcast_arrays(x, x))", plotting)) is np.ndarray


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (np.log1p, lambda x: 1 / (1 + x)),
        (np.expm1, np.exp),
        (lambda x: np.logaddexp(x, 0), lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_functions_without_a_counterpart_stay_accurate_near_zero(t, function, slope):
    values = np.array([-0.9, -1e-9, 0, 1e-5, 0.5, 30])
    x = t.Float(values)
    jc.enable_grad(x)
    jc.backward(y := function(x))
    assert np.allclose(y.numpy(), function(values), rtol=1e-5, atol=0)
    assert np.allclose(x.grad.numpy(), slope(values), rtol=1e-5, atol=0)


def test_functions_are_traced_in_a_symbolic_body(t):
    x = t.Float(-1, 1, 5)
    y = jc.if_stmt((x,), x > 0, lambda x: np.where(x > 0, np.clip(x, 0, 2), 9), lambda x: x)
    assert list(y) == [-1, 1, 2]
