"""A write to an array without a name reaches its source, or is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc

AS_IN_NUMPY = """
a[0][1] = 5; a[0][1] += 1; a[1:][0] = -1; a[1][2][3] = 7; a[::-1][0][1:][::2] *= 2
a.T[0] = 9; a.T[1][2] -= 4; a[0].T[1, 2] = 8; a[...][None][0, 1] = 3; a[:, 1][a[:, 2] > 20] += 100
a[0][[0, 2]] = 6; a[1][a[0] > 3] = 0; a.mT[1][0] = [1, 2, 3]; a[0][1] = a[1][0]
"""


@pytest.mark.parametrize("statements", AS_IN_NUMPY.strip().splitlines())
def test_chained_subscripts_of_a_tensor_assign(t, statements):
    wanted = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    a = t.TensorXf(wanted)
    for statement in statements.split("; "):
        exec(statement, {"a": wanted})
        exec(statement, {"a": a})
        assert_array_equal(a.numpy(), wanted, statement)


def test_a_named_slice_is_a_copy(t):
    a, v = t.TensorXf(np.zeros((2, 2))), t.Array3f(0)
    row, rows, pair = a[0], [a[1]], v.xy
    row[0] = 1
    rows[0][0] = 2
    row.__setitem__(1, 3)
    jc.scatter_add(row, 1, 0)
    jc.scatter_add(target=rows[0], value=1, index=1)
    row[1:][0] += 1
    pair.x = 4
    pair.yx.x = 5
    assert (list(row.array), list(rows[0].array), list(jc.ravel(pair))) == ([2, 4], [2, 1], [4, 5])
    assert not a.numpy().any() and not v.numpy().any()


def test_swizzles_and_transposes_of_nested_arrays_assign(t):
    v, m, q = t.Array3f([1, 2], [3, 4], [5, 6]), t.Matrix2f(1, 2, 3, 4), t.Quaternion4f(0)
    v.xy.x = 7
    v.zy.x += 1
    v[1:][0] = [8, 9]
    v[:, 1:][2] = -1
    jc.scatter(v.zyx.y, 0, 0)
    assert v.numpy().tolist() == [[7, 7], [0, 9], [6, -1]]
    m[0][1] = 5
    m.T[0][1] = 6
    m[:, 1][1] += 3
    m.array[0][0] = 0
    q.imag.y = 2
    assert (m.numpy().ravel().tolist(), q.numpy().ravel().tolist()) == ([0, 5, 6, 7], [0, 2, 0, 0])


def test_components_swap_in_one_statement(t):
    p, q, m = t.Array3f(1, 2, 3), t.Array2f(7, 8), t.Matrix2f(1, 2, 3, 4)
    for _ in range(2):
        p.x, p.y, p.z = p.y, p.z, p.x
    p[0], other, q.y = q.y, 5, p[0]
    assert (list(jc.ravel(p)), list(jc.ravel(q)), other) == ([8, 1, 2], [7, 3], 5)
    x = p.x
    p.x, p.y = 4, 5
    p.z = x  # A name for a component sees what an earlier statement assigned.
    assert list(jc.ravel(p)) == [4, 5, 4]
    m[0], m[1] = m[1], m[0]
    m[0, 1], m[1, 0] = m[1, 0], m[0, 1]
    assert m.numpy().ravel().tolist() == [3, 1, 4, 2]


def test_scatters_into_slices_reach_the_source(t):
    x, a, counts = jc.zeros(t.Float, 5), t.TensorXf(np.zeros((2, 2))), t.UInt32(0, 0, 4)
    jc.scatter(x[2:4], 1, 0)
    jc.scatter_add(x[::-1], 2, [0, 0])
    jc.scatter_reduce(jc.ReduceOp.Max, x[1:], 3, 0)
    jc.scatter_add(target=a.T, value=1, index=1)
    jc.scatter((a[0].array, x), (6, 7), 0)
    assert jc.scatter_inc(counts[1:], 1)[0] == 4
    assert (list(x), list(a.array), list(counts)) == ([7, 3, 1, 0, 4], [6, 0, 1, 0], [0, 0, 5])


def test_the_array_of_a_tensor_can_be_assigned(t):
    a, n, c = t.TensorXf([[1, 2], [3, 4]]), t.TensorXi([1, 2]), t.Complex2f(1, 2)
    a.array += 1
    a[0].array *= t.Float64(2)
    c.array += 1
    assert (a.numpy().tolist(), complex(c)) == ([[4, 6], [4, 5]], 2 + 3j)
    a.array = 0
    with pytest.raises(ValueError, match="3 elements"):
        a.array = t.Float(1, 2, 3)
    with pytest.raises(TypeError, match="Convert"):
        n.array += 0.5
    assert (list(a.array), list(n.array)) == ([0] * 4, [1, 2])


def test_derivatives_follow_a_chained_write(t):
    a, x = t.TensorXf(np.ones((2, 2))), t.TensorXf(3)
    jc.enable_grad(a, x)
    b = a * 2
    b[1][0] = x * x
    jc.backward(jc.sum(b))
    assert (list(a.grad.array), x.grad.item()) == ([2, 2, 0, 2], 6)


def test_a_write_that_would_be_lost_is_refused(t):
    a, x, v = t.TensorXf(np.ones((2, 2))), t.Float(1, 2), t.Array2f(1)
    lost = """a[a > 0][0] = 5; a[[0, 0]][1] = 5; (a + 1)[0][0] = 5; jc.reshape(a, (4,))[0] = 5
        (v * 2).x = 5; v[x > 1].y += 5; jc.scatter(x[x > 0], 5, 0); jc.scatter(a * 1, 5, 0)"""
    for statement in lost.replace("\n", ";").split(";"):
        with pytest.raises(TypeError, match="would be lost"):
            exec(statement.strip(), {"a": a, "x": x, "v": v, "jc": jc})
    stale = [a[0]]
    a += 1
    with pytest.raises(TypeError, match="has changed since"):
        stale.pop()[0] = 5
    assert list(a.array) == [2] * 4


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_chained_writes_in_a_loop(t, mode):
    a = t.TensorXf(np.zeros((2, 2)))

    def swizzle(i, v):
        v.yx.x += 1
        return i + 1, v

    def row(i):
        a[0][1] = 5
        return (i + 1,)

    _, v = jc.while_loop((t.Int(0, 1), t.Array2f(0)), lambda i, v: i < 2, swizzle, mode=mode)
    assert list(v.y) == [2, 1]
    with pytest.raises(TypeError, match="one subscript"):
        jc.while_loop((t.Int(0, 1),), lambda i: i < 2, row, mode=mode)


def test_a_slice_keeps_no_value_of_its_source_alive(t):
    x = jc.opaque(t.Float, 1, 64)
    part, address = x[:8], id(x._node.buffer)
    jc.eval(part)
    jc.scatter(x, 2, 0)
    jc.eval(x)
    assert id(x._node.buffer) == address and list(part) == [1] * 8


def test_chained_subscripts_of_a_flat_array_assign(t):
    x, a, v = jc.zeros(t.Float, 4), t.TensorXf(np.zeros((2, 2))), t.Array2f([1, 2], [3, 4])
    x[2:4][0] = 5
    x[::-1][:2] += 1
    a[1].array[0] = 7
    v.yx.x[1] = 9
    part = x[:2]
    part[0] = 3
    x.array += 1
    a.real += 1
    assert (list(x), list(a.array), list(v.y)) == ([1, 1, 7, 2], [1, 1, 8, 1], [3, 9])
    jc.enable_grad(x)
    for statement in "x[x > 1][0] = 0", "x[[0, 1]][0] = 0", "x.grad[0] = 0":
        with pytest.raises(TypeError, match="would be lost"):
            exec(statement, {"x": x})
