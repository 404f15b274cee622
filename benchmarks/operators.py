"""Whole-tensor operators: matrix products and reductions over segments."""

import functools

import numpy as np
from harness import add, assert_close, uniform, written_for

PEERS = ("numpy", "torch")
REDUCTIONS = ["sum", "mean", "min", "max"]


def _tensor(lib, values):
    """Host values where the library computes."""
    if lib.name == "jitcore":
        kind = lib.types.TensorXf16 if values.dtype == np.float16 else lib.types.TensorXf
        return lib.upload(kind, values)
    if lib.name != PEERS[lib.gpu]:
        raise NotImplementedError
    return lib.torch.tensor(values, device="cuda") if lib.gpu else values


def _host(result):
    return np.asarray(result.cpu() if hasattr(result, "cpu") else result)


def _operands(lib, seed, a, b, bias):
    """Float16 on the GPU and float32 on the CPU, with the check of their product."""
    dtype, tolerance = (np.float16, 1e-3) if lib.gpu else (np.float32, 1e-5)
    host = [uniform(3 * seed + i, x, -1, 1).astype(dtype) for i, x in enumerate((a, b, bias))]

    def check(result):
        x, y, z = (values.astype(np.float32) for values in host)
        assert_close(_host(result), x @ y + z, tolerance)

    return [_tensor(lib, values) for values in host], check


def _numpy_product(a, b, bias):
    result = a @ b
    result += bias
    return result


def batched(batch, side, lib):
    (a, b, bias), check = _operands(lib, 0, *[(batch, side, side)] * 3)
    if lib.name == "torch":
        return lambda: lib.torch.baddbmm(bias, a, b), check
    if lib.is_jit:
        return lambda: lib.evaluated(lib.ops.matmul(a, b, bias)), check
    return lambda: _numpy_product(a, b, bias), check


def plain(a, b, lib, transposed=False):
    """`a @ b`, or `a.T @ b`."""
    dtype, tolerance = (np.float16, 1e-3) if lib.gpu else (np.float32, 1e-5)
    host = [uniform(seed, shape, -1, 1).astype(dtype) for seed, shape in enumerate((a, b))]
    x, y = (_tensor(lib, values) for values in host)

    def check(result):
        left, right = (values.astype(np.float32) for values in host)
        assert_close(_host(result), (left.T if transposed else left) @ right, tolerance)

    def step():
        result = (x.T if transposed else x) @ y
        return lib.evaluated(result) if lib.is_jit else result

    return step, check


def grouped(lib):
    shapes = np.random.default_rng(0).integers(16, 129, (100, 3)).tolist()
    cases = [_operands(lib, i, (m, k), (k, n), (n,)) for i, (m, k, n) in enumerate(shapes)]
    groups = [operands for operands, _ in cases]

    def check(results):
        for (_, check_group), result in zip(cases, results, strict=True):
            check_group(result)

    if lib.is_jit:
        return functools.partial(lib.ops.grouped_matmul, *zip(*groups)), check
    if lib.gpu:
        return lambda: [lib.torch.addmm(bias, a, b) for a, b, bias in groups], check
    return lambda: [_numpy_product(*group) for group in groups], check


def _numpy_segments(x, index, size):
    """No segment may be empty."""
    order = np.argsort(index)
    rows, starts = x[order], np.searchsorted(index[order], np.arange(size))
    sums, low, high = (f.reduceat(rows, starts) for f in (np.add, np.minimum, np.maximum))
    return np.hstack([sums, sums / np.bincount(index)[:, None].astype(x.dtype), low, high])


def segments(lib):
    rows = lib.size(17, 20)
    size, values = rows // 64, uniform(0, (rows, 32), -1, 1)
    owners, x = np.random.default_rng(1).permutation(rows) % size, _tensor(lib, values)

    def check(result):
        parts = result if isinstance(result, list) else [result]
        assert_close(
            np.hstack([_host(x) for x in parts]), _numpy_segments(values, owners, size), 1e-5
        )

    if lib.is_jit:
        index = lib.upload(lib.types.UInt32, owners)
        return lambda: lib.evaluated(lib.ops.segment_reduce(x, index, size, REDUCTIONS)), check
    if not lib.gpu:
        return lambda: _numpy_segments(x, owners, size), check
    index = lib.torch.tensor(owners, device="cuda")[:, None].expand(x.shape)
    zeros, names = x.new_zeros(size, 32), ["sum", "mean", "amin", "amax"]
    return lambda: [zeros.scatter_reduce(0, index, x, n, include_self=False) for n in names], check


for name, builder, target in [
    ("matmul_64x256", functools.partial(batched, 64, 256), (0.6, 0.95)),
    ("matmul_2048", functools.partial(batched, 1, 2048), (0.6, 0.95)),
    ("matmul_4096", functools.partial(plain, (4096, 4096), (4096, 4096)), (0.6, 0.95)),
    ("matmul_odd", functools.partial(plain, (2047, 2051), (2051, 2049)), (0.6, 0.95)),
    ("matmul_tall", functools.partial(plain, (2**20, 64), (64, 64)), (0.6, 0.95)),
    (
        "matmul_deep",
        functools.partial(plain, (2**20, 64), (2**20, 64), transposed=True),
        (0.6, 0.95),
    ),
    ("matmul_20000x16", functools.partial(plain, *[(20_000, 16, 16)] * 2), (0.9, 0.95)),
    ("matrix_vector", functools.partial(plain, (8192, 8192), (8192,)), (0.9, 0.95)),
    ("vector_matrix", functools.partial(plain, (8192,), (8192, 8192)), (0.9, 0.95)),
    ("grouped_matmul", grouped, (None, 1.0)),
    ("segment_reduce", segments, (None, 1.5)),
]:
    add(name, "operators", builder, target, peer=PEERS)
    for library in PEERS:
        written_for(library, name)(builder)
