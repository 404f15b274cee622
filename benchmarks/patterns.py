"""Ways in which renderers and simulations reach memory."""

import numpy as np
from harness import add, assert_close, uniform, written_for

TARGET = 1.0, 1.0
PEERS = "numpy", "torch"


def workload(builder):
    add(builder.__name__, "patterns", builder, TARGET)


def indices(size, count):
    return np.random.default_rng(1).integers(0, size, count, dtype=np.uint32)


def checked(lib, compute, want):
    return lambda: lib.evaluated(compute()), lambda r: assert_close(np.array(r), want, 1e-4)


@workload
def many_arrays(lib):
    """Sixteen arrays in, and sixteen out."""
    host = uniform(0, (16, lib.size(20, 22)))
    state = [lib.upload(lib.types.Float, row) for row in host]
    return checked(lib, lambda: [x * state[0] + 1 for x in state], host * host[0] + 1)


@workload
def gather_vectors(lib):
    t, table, index = lib.types, uniform(0, (1 << 16, 3)), indices(1 << 16, lib.size(22, 25))
    source, where = lib.upload(t.Float, table.ravel()), lib.upload(t.UInt32, index)
    return checked(lib, lambda: lib.ops.gather(t.Array3f, source, where), table[index].T)


@workload
def splat_pixels(lib):
    """A scatter-add of four channels."""
    jc, t, n, size = lib.ops, lib.types, lib.size(22, 25), 1 << 16
    host, index = uniform(0, n), indices(size, n)
    x, where = lib.upload(t.Float, host), lib.upload(t.UInt32, index)

    def splat():
        film = jc.zeros(t.Float, 4 * size)
        jc.scatter_add(film, t.Array4f(x, 2 * x, 3 * x, 4 * x), where)
        return film

    return checked(lib, splat, np.outer(np.bincount(index, host, size), [1, 2, 3, 4]).ravel())


@workload
def splat_samples(lib):
    """A scatter-add in which 64 neighbouring lanes share a pixel."""
    jc, t, host = lib.ops, lib.types, uniform(0, lib.size(22, 26))
    x = lib.upload(t.Float, host)

    def splat():
        film = jc.zeros(t.Float, len(host) // 64)
        jc.scatter_add(film, x * x, jc.arange(t.UInt32, len(host)) // 64)
        return film

    return checked(lib, splat, np.square(host).reshape(-1, 64).sum(1))


@workload
def sphere_tracing(lib):
    """A loop whose condition and body evaluate the same distance function."""
    jc, host = lib.ops, uniform(0, lib.size(18, 24), -1, 1)
    x = lib.upload(lib.types.Float, host)

    def distance(xp, z):
        across = x if xp is jc else host
        return (3 + across * across + 0.3 * xp.sin(z * 3) * xp.sin(across * 9) - z) * 0.2

    def march():
        start = (jc.zeros(lib.types.Float, len(host)),)
        return jc.while_loop(
            start, lambda z: distance(jc, z) > 1e-3, lambda z: (z + distance(jc, z),)
        )[0]

    def check(z):
        assert np.abs(distance(np, z.numpy()) - 5e-4).max() < 6e-4

    return lambda: lib.evaluated(march()), check


@workload
def interleave(lib):
    host = uniform(0, (3, lib.size(22, 25)))
    vectors = lib.upload(lib.types.Array3f, host)
    return checked(lib, lambda: lib.ops.ravel(vectors), host.T.ravel())


@workload
def stencil(lib):
    def laplacian(x):
        return x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1] - 4 * x[1:-1, 1:-1]

    host = uniform(0, (lib.size(11, 13),) * 2)
    grid = lib.upload(lib.types.TensorXf, host)
    return checked(lib, lambda: laplacian(grid), laplacian(host))


@workload
def nearest_point(lib):
    """A loop over a shared list, as over a scene's objects, which some lanes leave early."""
    jc, t, n = lib.ops, lib.types, lib.size(16, 22)
    listed, host, counts = uniform(0, (64, 3)), uniform(1, (3, n)), indices(64, n) + 1
    points, origin = lib.upload(t.Float, listed.ravel()), lib.upload(t.Array3f, host)
    count, want = lib.upload(t.UInt32, counts), np.full(n, 9, np.float32)
    for i, point in enumerate(listed):
        np.minimum(want, np.square(host.T - point).sum(1), out=want, where=i < counts)

    def body(i, best):
        return i + 1, jc.minimum(best, jc.squared_norm(jc.gather(t.Array3f, points, i) - origin))

    def search():
        return jc.while_loop((t.UInt32(0), t.Float(9)), lambda i, _: i < count, body)[1]

    return checked(lib, search, want)


@workload
def hash_grid_gradient(lib):
    """Sixteen levels of two features, or 256 reads and as many scatter-adds in each lane."""
    jc, t, host = lib.ops, lib.types, uniform(0, (3, lib.size(16, 22)))
    grid = lib.nn.HashGridEncoding(t.Float, 3, n_levels=16, n_features_per_level=2)
    grid.set_params(jc.opaque(t.Float, 0.5, len(grid.params)))
    points = lib.upload(t.Array3f, host)
    jc.enable_grad(grid.params)

    def step():
        jc.clear_grad(grid.params)
        jc.backward(sum(feature * feature for feature in grid(points)))
        return lib.evaluated(jc.grad(grid.params))

    return step, lambda r: assert_close(r.numpy().sum(dtype=float), 32 * host.shape[1], 1e-4)


def row_sums(lib, length):
    host = uniform(0, (lib.size(22, 26) // length, length))
    rows = lib.upload(lib.types.TensorXf, host)
    return checked(lib, lambda: lib.ops.sum(rows, axis=1), host.sum(1))


for length in 16, 1024:
    add(
        f"sum_rows_of_{length}",
        "patterns",
        lambda lib, length=length: row_sums(lib, length),
        TARGET,
    )


@workload
def sort(lib):
    host = uniform(0, lib.size(20, 24))
    keys = lib.upload(lib.types.Float, host)
    return checked(lib, lambda: lib.ops.sort(keys), np.sort(host))


def ordering(lib, name, length, dtype=np.float32):
    """`sort` or `argsort` of rows, or of one flat array."""
    host = np.random.default_rng(0).random(lib.size(20, 24), dtype)
    host = host[: len(host) // length * length].reshape(-1, length) if length else host
    want = getattr(np, name)(host, kind="stable")
    if lib.is_jit:
        keys = lib.upload(lib.types.TensorXf if dtype is np.float32 else lib.types.TensorXf64, host)
        return checked(lib, lambda: getattr(lib.ops, name)(keys), want)
    if lib.name != PEERS[lib.gpu]:
        raise NotImplementedError
    if not lib.gpu:
        kind = "stable" if name == "argsort" else None
        return lambda: getattr(np, name)(host, kind=kind), lambda r: assert_close(r, want, 0)
    keys = lib.torch.tensor(host, device="cuda")
    return (
        lambda: lib.torch.sort(keys, stable=True)[name == "argsort"],
        lambda r: assert_close(r.cpu(), want, 0),
    )


written_for("torch", "sort")(lambda lib: ordering(lib, "sort", 0))

for name, arguments in {
    "argsort": ("argsort", 0),
    "sort_f64": ("sort", 0, np.float64),
    "argsort_f64": ("argsort", 0, np.float64),
    "sort_rows_of_16": ("sort", 16),
    "sort_rows_of_1000": ("sort", 1000),
}.items():

    def builder(lib, arguments=arguments):
        return ordering(lib, *arguments)

    add(name, "sorting", builder, (None, 0.77), PEERS)
    for library in PEERS:
        written_for(library, name)(builder)
