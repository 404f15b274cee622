"""Textures, local arrays, scatters, sparse products and costly scalar functions."""

import numpy as np
from harness import add, assert_close, uniform
from patterns import checked, indices


def workload(builder):
    add(builder.__name__, "accesses", builder)


def texture(lib, shape):
    """Linear look-ups at random places. The texels are linear in x, so that the results are."""
    *sizes, channels = shape
    t, points = lib.types, uniform(0, (len(sizes), lib.size(20, 24)), 0.1, 0.9)
    ramp = np.outer((np.arange(sizes[-1]) + 0.5) / sizes[-1], np.arange(channels) + 1)
    texels = t.TensorXf(np.broadcast_to(ramp, shape).astype(np.float32, order="C"))
    image = getattr(t, f"Texture{len(sizes)}f")(texels, use_accel=False)
    where = lib.upload(getattr(t, f"Array{len(sizes)}f"), points)
    return checked(lib, lambda: image.eval(where), np.outer(np.arange(channels) + 1, points[0]))


@workload
def texture_rgb(lib):
    return texture(lib, (512, 512, 3))


@workload
def texture_rgba(lib):
    return texture(lib, (512, 512, 4))


@workload
def texture_volume(lib):
    return texture(lib, (64, 64, 64, 1))


@workload
def local_histogram(lib):
    """Each lane counts 32 numbers into 16 bins of its own, and reads one of them."""
    jc, t, host = lib.ops, lib.types, indices(1 << 32, lib.size(17, 22))
    seeds = lib.upload(t.UInt32, host)

    def body(i, bins):
        slot = seeds * (2 * i + 1) >> 28
        bins.write(bins.read(slot) + 1, slot)
        return i + 1, bins

    def count():
        bins = jc.alloc_local(t.Float, 16, value=t.Float(0))
        start = jc.zeros(t.UInt32, len(host)), bins
        return jc.while_loop(start, lambda i, _: i < 32, body)[1].read(seeds & 15)

    want = sum(host * np.uint32(2 * i + 1) >> 28 == host & 15 for i in range(32))
    return checked(lib, count, want)


@workload
def permutation(lib):
    jc, t, host = lib.ops, lib.types, uniform(0, lib.size(20, 25))
    order = np.random.default_rng(1).permutation(len(host)).astype(np.uint32)
    x, where = lib.upload(t.Float, host), lib.upload(t.UInt32, order)

    def permute():
        target = jc.empty(t.Float, len(host))
        jc.scatter(target, x, where)
        return target

    return checked(lib, permute, host[np.argsort(order)])


def reduction(lib, name, ufunc, bits):
    jc, t, host = lib.ops, lib.types, uniform(0, lib.size(21, 25))
    index, want = indices(1 << bits, len(host)), np.zeros(1 << bits, np.float32)
    x, where = lib.upload(t.Float, host), lib.upload(t.UInt32, index)
    ufunc.at(want, index, host)

    def scatter():
        target = jc.zeros(t.Float, len(want))
        jc.scatter_reduce(getattr(jc.ReduceOp, name), target, x, where)
        return target

    return checked(lib, scatter, want)


@workload
def scatter_add_small(lib):
    return reduction(lib, "Add", np.add, 12)


@workload
def scatter_add_large(lib):
    return reduction(lib, "Add", np.add, 22)


@workload
def scatter_max(lib):
    return reduction(lib, "Max", np.maximum, 18)


@workload
def sparse_product(lib):
    """A matrix in compressed rows of 1 to 16 entries, times a vector."""
    jc, t, n = lib.ops, lib.types, lib.size(17, 22)
    starts = np.concatenate([[0], np.cumsum(indices(16, n) + 1)]).astype(np.uint32)
    entries, columns, vector = uniform(0, starts[-1]), indices(n, starts[-1]), uniform(1, n)
    first, last, at = (lib.upload(t.UInt32, x) for x in (starts[:-1], starts[1:], columns))
    a, x = lib.upload(t.Float, entries), lib.upload(t.Float, vector)

    def body(k, total):
        term = jc.gather(t.Float, a, k) * jc.gather(t.Float, x, jc.gather(t.UInt32, at, k))
        return k + 1, total + term

    def product():
        return jc.while_loop((t.UInt32(first), t.Float(0)), lambda k, _: k < last, body)[1]

    return checked(lib, product, np.add.reduceat(entries * vector[columns], starts[:-1]))


def function(lib, kind, ours, numpys):
    host = uniform(0, (2, lib.size(20, 25)), 1, 9) ** [[3], [1]]
    operands = [lib.upload(kind, x.astype(kind(0).numpy().dtype)) for x in host]
    want = numpys(*[x.numpy() for x in operands])
    return lambda: lib.evaluated(ours(*operands)), lambda r: assert_close(r.numpy(), want, 1e-5)


@workload
def power(lib):
    return function(lib, lib.types.Float, lib.ops.power, np.power)


@workload
def rsqrt(lib):
    return function(lib, lib.types.Float, lambda x, _: lib.ops.rsqrt(x), lambda x, _: x**-0.5)


@workload
def signed_division(lib):
    def quotients(x, y):
        return x // y + x // 7

    return function(lib, lib.types.Int32, quotients, quotients)
