"""Small programs that between them reach all parts of the GPU's code, each checked against NumPy.

They run on every kind of card, and they are what catches the mutations.
"""

import functools
import itertools

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore import coop, cuda

FLOATS = {
    "float16": (cuda.Float16, cuda.TensorXf16, 4e-3),
    "bfloat16": (cuda.BFloat16, cuda.TensorXbf16, 3e-2),
    "float32": (cuda.Float, cuda.TensorXf, 2e-6),
    "float64": (cuda.Float64, cuda.TensorXf64, 1e-13),
}
"""The flat type, the tensor, and the relative error of a network."""


def integers(low, high, shape, dtype):
    return np.random.default_rng(high).integers(low, high, shape).astype(dtype)


def same(*pairs):
    """Takes arrays in turn with what they should hold. One kernel computes all that it can."""
    jc.eval(pairs[::2])
    for got, want in zip(pairs[::2], pairs[1::2], strict=True):
        assert_array_equal(got.numpy(), want)


def arithmetic():
    a, b = np.float32([[1.5, -2.5, np.nan, 0, 7], [4, 0.25, 1, np.nan, 7]])
    i, n = np.int64([[-9, 5, 1 << 40, -1, 3], [1, 64, 3, 70, 63]])
    u = np.uint32([0, 6, 7, 2**32 - 1, 2**32 - 4])
    x, y, j, m, v = cuda.Float(a), cuda.Float(b), cuda.Int64(i), cuda.Int64(n), cuda.UInt32(u)
    same(
        x + y, a + b, x - y, a - b, x / y, a / b, x != y, a != b, x <= y, a <= b,
        jc.maximum(x, y), np.maximum(a, b), jc.round(x), np.round(a),
        jc.copysign(y, x - 1)[:2], np.copysign(b, a - 1)[:2], cuda.Int32(x), [1, -2, 0, 0, 7],
        j << m, i << n, j >> m, i >> n, v // 7, u // 7, cuda.Int8(v) < 0, u.astype(np.int8) < 0,
    )  # fmt: skip


def regions():
    trips = integers(0, 6, 70, np.uint32)
    limit = cuda.UInt32(trips)

    def turn(i, x):
        return i + 1, jc.if_stmt((x,), (i + limit) % 2 == 0, lambda x: x * 3, lambda x: x + 1)

    want = [
        functools.reduce(lambda x, i: x + 1 if (i + n) % 2 else 3 * x, range(n), 1) for n in trips
    ]
    same(jc.while_loop((limit * 0, cuda.Int32(1)), lambda i, x: i < limit, turn)[1], want)


def records():
    values, index = integers(1, 9, (150, 4), np.float32), np.random.default_rng(0).permutation(150)
    where, keep = cuda.UInt32(index), index % 5 != 0
    found = jc.gather(cuda.Array4f, cuda.Float(values.ravel()), where, cuda.Bool(keep))
    jc.scatter(copy := jc.zeros(cuda.Float, 600), found, where, cuda.Bool(keep))
    same(found, values[index].T * keep, copy, (values.T * (np.arange(150) % 5 != 0)).T.ravel())


def spread_records():
    """Of an odd and of an even length, which no one instruction takes."""
    index = np.random.default_rng(0).permutation(1100)
    where, keep = cuda.UInt32(index), cuda.Bool(index % 5 != 0)
    for fields in 3, 6:
        values = integers(1, 99, (1100, fields), np.int32)
        want = values.T * (np.arange(1100) % 5 != 0)
        source, copy = cuda.Int32(values.ravel()), jc.zeros(cuda.Int32, values.size)
        found = jc.gather(cuda.ArrayXi, source, where, keep, shape=(fields, 1100))
        jc.scatter(copy, found, where, keep)
        jc.scatter_add(copy, found, where)
        same(found, want[:, index], copy, 2 * want.T.ravel())


def scatters():
    """To a small target, to a large one, in runs of equal indices, and with no instruction."""
    values = integers(-9, 9, 1500, np.float32)
    runs = np.repeat(integers(0, 5000, 1500, np.uint32), integers(1, 12, 1500, int))[:1500]
    cases = [(jc.ReduceOp.Add, np.add), (jc.ReduceOp.Max, np.maximum)]
    for (op, ufunc), size in itertools.product(cases, (7, 5000)):
        target, want = jc.zeros(cuda.Float, size), np.zeros(size, np.float32)
        jc.scatter_reduce(op, target, cuda.Float(values), cuda.UInt32(runs % size))
        ufunc.at(want, runs % size, values)
        same(target, want)
    target = jc.zeros(cuda.Float, 5000)
    jc.scatter_add(target, cuda.Float(values), jc.arange(cuda.UInt32, 1500) // 64)
    same(target, np.bincount(np.arange(1500) // 64, values, 5000))
    tiny, target = np.float32(2.0**-140), jc.zeros(cuda.Float, 5000)
    jc.scatter_add(target, cuda.Float(tiny, tiny), cuda.UInt32(3, 3))
    same(target[3:4], [2 * tiny])


def reductions():
    values = integers(1, 99, 30_001, np.int32)
    x = cuda.Int32(values)
    same(jc.sum(cuda.Float(x)), values.sum(), jc.min(x), values.min())
    same(jc.max(x[1:] - 200), values[1:].max() - 200)


def reductions_along_axes():
    values = integers(0, 99, (3, 1100, 5), np.float32)
    x = cuda.TensorXf(values)
    same(*(y for axis in range(3) for y in (jc.sum(x, axis), values.sum(axis))))
    same(jc.max(jc.reshape(x, (3, -1)), 1), values.max((1, 2)))


def scans():
    values = integers(0, 1 << 40, 40_001, np.uint64)
    same(jc.cumsum(cuda.UInt64(values)), values.cumsum())
    same(jc.compress(cuda.Bool(values % 3 == 0)), np.flatnonzero(values % 3 == 0))


def sorts(size):
    values = integers(0, size // 3, size, np.uint16) * 1001
    same(jc.argsort(cuda.UInt16(values)), np.argsort(values, kind="stable"))


def network(dtype, sizes=(5, 24, 19), lanes=300):
    """The outputs and the gradients of layers with biases and ReLU."""
    (flat, tensor, tolerance), rng = FLOATS[dtype], np.random.default_rng(0)

    def noise(*shape):
        values = rng.uniform(-1, 1, shape) / shape[-1] ** (0.5 * (shape[-1] != lanes))
        return values.astype(getattr(ml_dtypes, dtype, dtype)).astype(float)

    layers = [(noise(o, i), noise(o)) for i, o in itertools.pairwise(sizes)]
    inputs, delta = [noise(sizes[0], lanes)], noise(sizes[-1], lanes)
    parameters = [(tensor(w), tensor(b)) for w, b in layers]
    jc.enable_grad(parameters)
    y = coop.CoopVec([flat(row) for row in inputs[0]])
    for (w, b), (A, bias) in zip(layers, coop.pack(parameters)):
        y = coop.matvec(A, jc.maximum(y, 0.25 * y), bias)
        inputs.append(w @ np.maximum(inputs[-1], 0.25 * inputs[-1]) + b[:, None])
    jc.backward(sum(element * flat(row) for element, row in zip(y, delta)))
    jc.eval(y, gradients := jc.grad(parameters))
    pairs = [(y, inputs.pop())]
    for (w, _), (dw, db), x in reversed(list(zip(layers, gradients, inputs))):
        pairs += [(dw, delta @ np.maximum(x, 0.25 * x).T), (db, delta.sum(1))]
        delta = np.where(x > 0, 1, 0.25) * (w.T @ delta)
    for got, want in pairs:
        error = np.linalg.norm(got.numpy().astype(float) - want) / np.linalg.norm(want)
        assert error <= 4 * tolerance, f"a relative error of {error}"


def padding():
    """A vector is held in whole tiles, and what lies past its end turns infinite here."""
    x = coop.matvec(cuda.TensorXf(np.ones((3, 2))), coop.CoopVec(cuda.Float(1, 3), cuda.Float(1)))
    same(coop.matvec(cuda.TensorXf(np.ones((1, 3))), 4 / x), [[6, 3]])


def matmul(dtype, depth=136):
    """Whole numbers, so that every order of the sums is exact. One product is misaligned."""
    tensor = FLOATS[dtype][1]
    for m, k, n, turned in (136, depth, 72, False), (40, 21, 131, True):
        a, b, bias = (integers(-2, 3, shape, float) for shape in ((m, k), (k, n), n))
        operands = (tensor(x.T if turned else x) for x in (a, b))
        got = jc.matmul(*operands, tensor(bias), At=turned, Bt=turned)
        assert_array_equal(got.numpy().astype(float), a @ b + bias)


WORKLOADS = {
    **{each.__name__: each for each in (arithmetic, regions, records, scatters, scans)},
    **{
        each.__name__: each for each in (spread_records, reductions, reductions_along_axes, padding)
    },
    **{f"sort of {size}": functools.partial(sorts, size) for size in (50, 700, 19_000)},
    **{f"{dtype} network": functools.partial(network, dtype) for dtype in FLOATS},
    "wide network": functools.partial(network, "float16", (64, 64, 16), 1100),
    **{f"{dtype} matmul": functools.partial(matmul, dtype) for dtype in FLOATS},
}
