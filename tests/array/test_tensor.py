"""Tensors: construction, broadcasting, and stencils that fuse."""

import operator

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest

import jitcore as jc
from tests.array.test_indexing import check, numbered, same


def test_operators_broadcast_as_in_numpy(t):
    def test(shapes):
        a, b, c = map(numbered, shapes.input_shapes)
        x, y, z = map(t.TensorXi, (a, b, c))
        same(
            jc.select(x % 2 == 0, y * 2 - x, c - z * y), np.where(a % 2 == 0, b * 2 - a, c - c * b)
        )

    check(t, hnp.mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0), test)


def test_tensors_combine_with_every_kind_of_operand(t):
    values, row = numbered((2, 3)), [1, 2, 4]
    x = t.TensorXf(values)
    for other in row, np.array(row, np.float32), t.Float(row), t.TensorXi(row):
        same(x / other, values / row)
        same(other - x, row - values)
    same(x + t.Float(2), values + 2)
    same(x * t.Array2f([1, 2, 3], 0), values * [[1, 2, 3], [0, 0, 0]])
    assert (t.TensorXf(1) + t.Float(2)).shape == ()
    assert type(t.TensorXi(values) * 0.5) is t.TensorXf
    assert type(x > 2) is t.TensorXb
    assert [type(part) for part in jc.sincos(x)] == [t.TensorXf] * 2
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2,\)"):
        x + t.Float(1, 2)


def test_in_place_operators_leave_copies_alone(t):
    x = t.TensorXf([[1, 2], [3, 4]])
    alias, copy = x, t.TensorXf(x)
    x += t.Float(10, 20)
    x[0] *= 2
    same(alias, [[22, 44], [13, 24]])
    same(copy, [[1, 2], [3, 4]])


def test_construction(t):
    assert [t.TensorXf(*args).shape for args in [(), (1,), ([[]],)]] == [(0,), (), (1, 0)]
    same(t.TensorXf(t.Float(1, 2, 3, 4), (2, 2)), [[1, 2], [3, 4]])
    same(t.TensorXf([t.Float(1, 2), t.Int32(3), [4, 5]]), [[1, 2], [3, 3], [4, 5]])
    same(t.TensorXf(t.Array2f([1, 2, 3], 0), flip_axes=True), [[1, 0], [2, 0], [3, 0]])
    with pytest.raises(ValueError, match=r"3 elements.*\(2, 2\)"):
        t.TensorXf([1, 2, 3], (2, 2))


def test_a_tensor_behaves_as_a_sequence_of_rows(t):
    values = numbered((2, 3, 4))
    x = t.TensorXi(values)
    assert len(x) == 2
    assert [row.numpy().tolist() for row in x] == values.tolist()
    same(x.T, values.T)
    same(x.mT, values.mT)
    assert (x[1, 2, 3].item(), operator.index(x[0, 0, 1]), f"{x[0, 0, 2]:02d}") == (24, 2, "03")
    assert repr(x[0, :2, :2]) == "[[1, 2],\n [5, 6]]"
    assert (x.state, (x + 1).state) == (jc.VarState.Evaluated, jc.VarState.Unevaluated)
    with pytest.raises(TypeError, match="item"):
        len(x[0, 0, 0])


def jacobi(lib, u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def with_boundaries(lib, u):
    u = jacobi(lib, u)
    u[0] = 1
    u[:, -1] = 0
    return u


def rolled(lib, u):
    return 0.25 * sum(lib.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))


def padded(lib, u):
    p = lib.pad(u * 0.25, 1, mode="edge")
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]


def fluxes(lib, u):
    across, down = lib.diff(u, axis=1)[1:-1] * 0.1, lib.diff(u, axis=0)[:, 1:-1] * 0.1
    u[1:-1, 1:-1] += lib.diff(across, axis=1) + lib.diff(down, axis=0)
    return u


STENCILS = [jacobi, with_boundaries, rolled, padded, fluxes]
GRID = np.random.default_rng(0).random((13, 18), np.float32)


@pytest.mark.parametrize("step", STENCILS)
def test_a_stencil_is_one_kernel_per_step(t, launches, step):
    u, expected = t.TensorXf(GRID), GRID.copy()
    for _ in range(3):
        u, expected = step(jc, u), step(np, expected)
        jc.eval(u)
    assert len(launches()) == 3
    np.testing.assert_allclose(u.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("step", STENCILS)
def test_a_time_loop_without_eval_stays_small(t, launches, step):
    u, expected = t.TensorXf(GRID), GRID.copy()
    for _ in range(30):
        u, expected = step(jc, u), step(np, expected)
    np.testing.assert_allclose(u.numpy(), expected, rtol=1e-4)
    kernels = launches()
    assert len(kernels) <= 30
    assert max(kernel["operation_count"] for kernel in kernels) < 400
    assert len({kernel["ir"] for kernel in kernels}) <= 4


def test_a_moving_slice_needs_no_new_kernel(t, launches):
    x, y = t.TensorXf(GRID), t.TensorXf(GRID)
    for i in range(8):
        y[i : i + 5, 1:] = (x * 2)[i : i + 5, :-1]
        same(y[i : i + 5, i + 1], 2 * GRID[i : i + 5, i])
        jc.eval(y)
        if i == 2:
            launches()
    assert all(kernel["cache_hit"] for kernel in launches())


def test_filling_row_by_row_writes_only_the_rows(t, launches):
    x = t.TensorXf(GRID) + 1
    for i in range(len(GRID)):
        x[i] = t.Float(GRID[i])
    same(x, GRID)
    jc.eval(x)
    launches()
    x[3] = 0
    jc.eval(x)
    assert [kernel["size"] for kernel in launches()] == [GRID.shape[1]]


def assigned(lib, x):
    y = x * 2
    y[::2, 3:] = x[:7, :1]
    y[1] = x[2]
    return y


LINEAR = [
    fluxes,
    padded,
    assigned,
    lambda lib, x: lib.cumsum(x, axis=0) + lib.cumsum(x, axis=1),
    lambda lib, x: lib.sum(lib.tile(x, (1, 5)), axis=1),
    lambda lib, x: lib.mean(x[:, None] + x, axis=(0, 2)),
    lambda lib, x: lib.concat([x[i] for i in [*range(13), *range(9)]]),
    lambda lib, x: lib.repeat(x.T, [2, 0, 1] * 6, 0),
]


@pytest.mark.parametrize("function", LINEAR)
def test_derivatives_of_linear_functions(t, function):
    image = function(np, GRID.astype(float))
    weights = np.random.default_rng(1).normal(size=image.shape)
    x = t.TensorXf64(np.ones_like(GRID))
    jc.enable_grad(x)
    jc.backward(jc.sum(function(jc, jc.copy(x)) * weights))
    np.testing.assert_allclose((jc.grad(x).numpy() * GRID).sum(), (image * weights).sum())
    y = function(jc, jc.copy(x))
    jc.set_grad(x, t.TensorXf64(GRID))
    np.testing.assert_allclose(jc.forward_to(y).numpy(), image)


def test_copies_have_no_derivative_while_it_is_suspended(t):
    x = t.TensorXf([[1, 2]])
    jc.enable_grad(x)
    with jc.suspend_grad():
        copies = [x[:], x.T, jc.copy(x), jc.ravel(x), jc.squeeze(x), t.TensorXf(x), x[x > 0]]
    assert not jc.grad_enabled(copies)


@pytest.mark.parametrize(
    "use",
    [jc.sum, jc.max, jc.sort, jc.ravel, repr, lambda x: x[0], lambda x: x.T, lambda x: x @ x],
)
@pytest.mark.parametrize("width", [0, 3])
def test_a_tensor_whose_lone_element_was_broadcast_refuses_every_use(t, use, width):
    x = t.TensorXf([[1]])
    elements = x.array
    elements += jc.arange(t.Float, width)
    with pytest.raises(ValueError, match=rf"{width} elements do not make a tensor of shape \(1, 1"):
        use(x)
