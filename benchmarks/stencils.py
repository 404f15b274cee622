"""Stencils, written once with slices, `roll`, `pad` and `stack` for jitcore, JAX and NumPy.

JAX compiles a step with `jit`, and jitcore replays it with `freeze`.
"""

import functools
import itertools

import numpy as np
from harness import add, assert_close, uniform, written_for

AROUND = slice(None, -2), slice(1, -1), slice(2, None)
INSIDE = AROUND[1]
D2Q9 = list(itertools.product((-1, 0, 1), repeat=2))
D3Q19 = [e for e in itertools.product((-1, 0, 1), repeat=3) if 0 in e]
WEIGHTS = {2: (4 / 9, 1 / 9, 1 / 36), 3: (1 / 3, 1 / 18, 1 / 36)}  # By a velocity's squared length.
BINOMIAL = 1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16


def assigned(x, key, value):
    """A copy of `x` after `x[key] = value`."""
    if hasattr(x, "at"):
        return x.at[key].set(value)
    x = x.copy() if isinstance(x, np.ndarray) else type(x)(x)
    x[key] = value
    return x


def neighbours(p):
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]


def jacobi_roll(xp, p):
    return 0.25 * sum(xp.roll(p, shift, axis) for axis in (0, 1) for shift in (1, -1))


def jacobi_pad(xp, p, mode="edge"):
    return 0.25 * neighbours(xp.pad(p, [(1, 1), (1, 1)] + [(0, 0)] * (p.ndim - 2), mode))


def jacobi_concat(xp, p):
    p = xp.concat([p[-1:], p, p[:1]], axis=0)
    return 0.25 * neighbours(xp.concat([p[:, -1:], p, p[:, :1]], axis=1))


def jacobi_assign(xp, p):
    return assigned(p, np.s_[1:-1, 1:-1], 0.25 * neighbours(p))


def jacobi_buffers(xp, p, other):
    return assigned(other, np.s_[1:-1, 1:-1], 0.25 * neighbours(p))


def jacobi_neumann(xp, p):
    p = jacobi_assign(xp, p)
    for edge, inner in (0, 1), (-1, -2):
        p = assigned(p, edge, p[inner])
        p = assigned(p, np.s_[:, edge], p[:, inner])
    return p


def eight_steps(xp, p, step):
    for _ in range(8):
        p = step(xp, p)
    return p


def red_black(xp, p):
    for i, j in (1, 1), (2, 2), (1, 2), (2, 1):
        rows, columns = np.s_[i:-1:2, j:-1:2]
        near = p[i - 1 : -2 : 2, columns] + p[i + 1 :: 2, columns]
        near = near + p[rows, j - 1 : -2 : 2] + p[rows, j + 1 :: 2]
        p = assigned(p, (rows, columns), 0.25 * near)
    return p


def restrict(xp, p):
    return 0.25 * (p[::2, ::2] + p[1::2, ::2] + p[::2, 1::2] + p[1::2, 1::2])


def wave(xp, u, before):
    inner = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * (neighbours(u) - 4 * u[1:-1, 1:-1])
    return assigned(before, np.s_[1:-1, 1:-1], inner)


def seven_point(xp, p):
    faces = [key for key in itertools.product(AROUND, repeat=3) if key.count(INSIDE) == 2]
    return sum(p[key] for key in faces) - 5 * p[1:-1, 1:-1, 1:-1]


def box(xp, p):
    keys = itertools.product(AROUND, repeat=3)
    return sum(0.5 ** key.count(INSIDE) * p[key] for key in keys)


def box_roll(xp, p):
    shifts = itertools.product((-1, 0, 1), repeat=3)
    return sum(0.5 ** e.count(0) * xp.roll(p, e, (0, 1, 2)) for e in shifts)


def blur(xp, p):
    rows, columns = p.shape[:2]
    p = xp.pad(p, [(2, 2), (2, 2)] + [(0, 0)] * (p.ndim - 2), "reflect")
    p = sum(w * p[i : i + rows] for i, w in enumerate(BINOMIAL))
    return sum(w * p[:, i : i + columns] for i, w in enumerate(BINOMIAL))


def gradient(xp, p, axis):
    return xp.stack([xp.roll(p, -1, a) - xp.roll(p, 1, a) for a in range(p.ndim)], axis)


def transposed(xp, p):
    return p + 0.5 * p.T


def permuted(xp, p, axes):
    return xp.transpose(p, axes)


def broadcast(xp, p):
    return p * p[0] + p[:, :1]


def boltzmann(xp, f, velocities, axis):
    """Streaming and collision, with the populations along the first or the last axis."""
    axes = tuple(range(f.ndim - 1))
    f = [xp.roll(f[..., k] if axis else f[k], e, axes) for k, e in enumerate(velocities)]
    density = sum(f)
    u = [sum(e[a] * g for e, g in zip(velocities, f)) / density for a in axes]
    square, relaxed = sum(x * x for x in u), []
    for e, g in zip(velocities, f):
        s, weight = sum(a * x for a, x in zip(e, u)), WEIGHTS[len(e)][np.dot(e, e)]
        relaxed.append(g + 1.2 * (weight * density * (1 + 3 * s + 4.5 * s * s - 1.5 * square) - g))
    return xp.stack(relaxed, axis)


def _compiled(lib, function, adjoint):
    """The step as the library runs it fastest. With `adjoint`, the gradient of its squares."""
    if lib.is_jit:
        xp = transforms = lib.ops
    else:
        import jax as transforms
        import jax.numpy as xp

    def step(*arrays):
        return function(xp, *arrays)

    def gradient(x):
        y, pull = transforms.vjp(step, x)
        return pull(y)[0]

    return (xp.freeze if lib.is_jit else transforms.jit)(gradient if adjoint else step)


def build(function, shapes, lib, arrays=1, dtype=np.float32, adjoint=False):
    host = [uniform(seed, shapes[lib.gpu], 1, 2).astype(dtype) for seed in range(arrays)]
    compiled = _compiled(lib, function, adjoint)

    def check(result):
        want = function(np, *host)
        if adjoint:  # The function is linear, so x . F^T F x = |F x|^2.
            result, want = np.sum(np.asarray(result) * host[0], dtype=float), np.sum(want**2.0)
        assert_close(np.asarray(result), want, 1e-4)

    if lib.is_jit:
        kind = lib.types.TensorXf64 if dtype is np.float64 else lib.types.TensorXf
        given = [lib.upload(kind, values) for values in host]
        return lambda: lib.evaluated(compiled(*given)), check
    import jax

    jax.config.update("jax_enable_x64", True)
    given = jax.device_put(host, jax.devices("gpu" if lib.gpu else "cpu")[0])
    return lambda: compiled(*given).block_until_ready(), check


def _with(function, **settings):
    return functools.partial(function, **settings)


# On the CPU, and on the GPU.
PLANE, ODD, CUBE = (
    [(2000,) * 2, (4000,) * 2],
    [(1023, 1537), (4099, 3001)],
    [(130,) * 3, (258,) * 3],
)
IMAGE = [(1080, 1920, 3), (2160, 3840, 3)]
MODES = "constant", "edge", "wrap", "reflect", "symmetric"

CASES = {
    "jacobi_roll": (jacobi_roll, PLANE),
    **{f"jacobi_{mode}": (_with(jacobi_pad, mode=mode), PLANE) for mode in MODES},
    "jacobi_concat": (jacobi_concat, PLANE),
    "jacobi_assign": (jacobi_assign, PLANE),
    "jacobi_buffers": (jacobi_buffers, PLANE, {"arrays": 2}),
    "jacobi_neumann": (jacobi_neumann, PLANE),
    "jacobi_odd": (jacobi_pad, ODD),
    "jacobi_f64": (jacobi_pad, ODD, {"dtype": np.float64}),
    "jacobi_rgb": (jacobi_pad, IMAGE),
    "jacobi_8_rolled": (_with(eight_steps, step=jacobi_roll), PLANE),
    "jacobi_8_assigned": (_with(eight_steps, step=jacobi_assign), PLANE),
    "red_black": (red_black, PLANE),
    "restrict": (restrict, PLANE),
    "wave": (wave, PLANE, {"arrays": 2}),
    "7_point": (seven_point, CUBE),
    "27_point": (box, CUBE),
    "27_point_roll": (box_roll, CUBE),
    "blur": (blur, ODD),
    "blur_rgb": (blur, IMAGE),
    "gradient_first": (_with(gradient, axis=0), CUBE),
    "gradient_last": (_with(gradient, axis=-1), CUBE),
    "transposed": (transposed, PLANE),
    "transpose_odd": (_with(permuted, axes=(1, 0)), ODD),
    "transpose_cube": (_with(permuted, axes=(2, 1, 0)), CUBE),
    "transpose_rgb": (_with(permuted, axes=(2, 0, 1)), IMAGE),
    "broadcast": (broadcast, PLANE),
    "d2q9": (_with(boltzmann, velocities=D2Q9, axis=0), [(9, 500, 500), (9, 2000, 2000)]),
    "d2q9_last": (_with(boltzmann, velocities=D2Q9, axis=-1), [(500, 500, 9), (2000, 2000, 9)]),
    "d3q19": (_with(boltzmann, velocities=D3Q19, axis=0), [(19, 64, 64, 64), (19, 128, 128, 128)]),
    "adjoint_roll": (jacobi_roll, PLANE, {"adjoint": True}),
    "adjoint_edge": (jacobi_pad, PLANE, {"adjoint": True}),
    "adjoint_assign": (jacobi_assign, PLANE, {"adjoint": True}),
    "adjoint_7_point": (seven_point, CUBE, {"adjoint": True}),
}

for name, (function, shapes, *options) in CASES.items():
    builder = functools.partial(build, function, shapes, **dict(*options))
    add(name, "stencils", builder, (1.0, 1.0), peer=("jax", "jax"))
    written_for("jax", name)(builder)
