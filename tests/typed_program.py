"""A user's program, for `mypy --strict`. An ignore comment marks a mistake that it has to find."""

from typing import TYPE_CHECKING, TypeVar, assert_type

import jitcore as jc
from jitcore import Array3f, Float, TensorXf, TensorXu, UInt32, coop, nn
from jitcore.opt import Adam

T = TypeVar("T")


def holds(kind: type[T], value: T) -> None:
    """What the type checker accepts must be true at run time too."""
    assert type(value) is kind, f"expected {kind}, got {type(value)}"


def advance(origin: Array3f, direction: Array3f, t: Float) -> Array3f:
    return origin + t * direction


@jc.syntax
def halve(x: Float) -> Float:
    while x > 1:
        x /= 2
    return x


@jc.freeze
def double(x: Float) -> Float:
    return x * 2


@jc.freeze(limit=1)
def triple(x: Float) -> Float:
    return x * 3


x, i, v = Float(1, 4), jc.arange(UInt32, 2), Array3f(1, 2, 3)
holds(Float, assert_type(x + 1, Float))
holds(Float, assert_type(1 / (2.5 - x) ** 2, Float))
holds(Float, assert_type(jc.sin(x), Float))
holds(Float, assert_type(jc.zeros(Float, 3), Float))
holds(Float, assert_type(jc.linspace(dtype=Float, start=0, stop=1, num=2), Float))
holds(Float, assert_type(jc.gather(Float, x, i), Float))
holds(Float, assert_type(halve(x), Float))
holds(Float, assert_type(v.z, Float))
holds(Float, assert_type(TensorXf([[1]]).array, Float))
holds(UInt32, assert_type((i + i) * 3 >> 1, UInt32))
holds(Array3f, assert_type(x * v, Array3f))
holds(Array3f, assert_type(jc.full(Array3f, 1, 2), Array3f))
holds(Array3f, advance(v, v, x))
holds(Float, assert_type(jc.mean(jc.maximum(jc.fma(x, x, 1), 0.5)), Float))
holds(Float, assert_type(jc.roll(jc.cumsum(x), 1), Float))
holds(TensorXf, assert_type(jc.sum(TensorXf([[1]]), axis=0), TensorXf))
holds(TensorXu, assert_type(jc.transpose(TensorXu([[1]])), TensorXu))
holds(Float, assert_type(jc.if_stmt((x,), x > 1, halve, halve), Float))
holds(Float, assert_type(jc.vjp(halve, x)[0].grad, Float))
holds(Float, jc.sum(v) + jc.mean(i))
holds(jc.Bool, assert_type((x > 1) & (i == 0), jc.Bool))
holds(float, assert_type(x[0] + x[1:].item(), float))
holds(Float, i * 0.5)
holds(Float, i / 2)
holds(Float, i * x)
holds(Float, assert_type(double(x) + triple(x), Float))
holds(UInt32, assert_type(jc.while_loop((i,), lambda i: i < 3, lambda i: (i + 1,))[0], UInt32))
holds(UInt32, assert_type(jc.scatter_inc(UInt32(i), 0), UInt32))
holds(jc.Bool, assert_type(jc.any(jc.isnan(x)), jc.Bool))
holds(jc.TensorXb, assert_type(jc.isfinite(TensorXf([1])), jc.TensorXb))
holds(UInt32, assert_type(jc.argsort(x) + jc.argmax(x) + jc.count(x > 1), UInt32))
holds(UInt32, assert_type(jc.select(x > 1, i, jc.concat([i[1:], i[:1]])), UInt32))
holds(Float, assert_type(jc.select(x > 1, 0, jc.prefix_reduce(jc.ReduceOp.Max, x)), Float))
holds(Array3f, assert_type(jc.select(x > 1, jc.cross(v, v), jc.normalize(v)), Array3f))
holds(Float, assert_type(jc.dot(v, v) + jc.norm(v) + v[0] + next(iter(v)), Float))
holds(TensorXu, assert_type(jc.stack([i, i]), TensorXu))
holds(Float, assert_type(jc.opaque(jc.opaque(Float, 1)), Float))
holds(Float, assert_type(coop.cast(coop.CoopVec(i), Float)[0], Float))
holds(Float, next(iter(coop.CoopVec(x))))

# Where the type depends on promotion or on an axis, it must be left open.
greater, chosen = jc.maximum(x, jc.Float64(1)), jc.select(x > 1, i, x)
joined, product = jc.concat([i, x]), jc.dot(v, jc.Array3f64(v))
of_lanes, flat = jc.sum(v, axis=1), jc.concat([TensorXf([1])], axis=None)
holds(jc.Float64, greater)
holds(jc.Float64, product)
holds(Float, chosen)
holds(Float, joined)
holds(Float, flat)
holds(Array3f, of_lanes)
v.x = 0
assert_type(double.n_recordings, int)
assert_type(jc.allclose(x, x), bool)

A = assert_type(coop.pack(TensorXf([[1, 2]])), coop.MatrixView)
vector: coop.CoopVec[Float] = coop.CoopVec(x, x)
holds(Float, assert_type((A @ vector)[0], Float))
assert_type(coop.matvec(A, coop.CoopVec(x, x)), coop.CoopVec)
Adam(lr=0.1, params=nn.Sequential(nn.Linear(2, 2), nn.ReLU()).alloc(TensorXf))

if TYPE_CHECKING:
    from jitcore.cuda import Float16, set_device

    assert_type(Float16(1) * 2, Float16)
    assert_type(jc.llvm.Array3f(0).y, jc.llvm.Float32)
    assert_type((jc.scalar.Matrix3f(1).T * 2).T, jc.scalar.Matrix3f)
    assert_type(jc.quat_apply(jc.scalar.Quaternion4f(1), jc.scalar.Array3f(1)).x, float)
    set_device("0")  # type: ignore[arg-type]
    advance(x, v, x)  # type: ignore[arg-type]
    jc.linspace(Float, 0, 1)  # type: ignore[call-arg]
    assert_type(jc.rng(1).normal(jc.Array3bf16, 5).x, jc.BFloat16)
    assert_type(nn.Tanh()(nn.Linear(2, 2)(coop.CoopVec(x, x))), coop.CoopVec)
    assert_type(jc.square({"x": x}), dict[str, Float])
    assert_type(jc.PCG32(2).next_uint32(), UInt32)
    assert_type(jc.PCG32(2).next_float32_normal(), Float)
    assert_type(coop.pack(nn.Linear(2, 2)), nn.Linear)
    advance(v, v, jc.isnan(x))  # type: ignore[arg-type]
    double(v)  # type: ignore[arg-type]
    x + "a"  # type: ignore[operator]
    jc.sin("a")  # type: ignore[type-var]
    jc.maximum(x, None)  # type: ignore[call-overload]
    jc.sum(x, axis="rows")  # type: ignore[arg-type]
    jc.gather(Float, x, 0.5)  # type: ignore[arg-type]
    Adam(lr="fast")  # type: ignore[arg-type]
    jc.rng(1).random("Float", 3)  # type: ignore[arg-type]
    jc.PCG32(2).next_uint32("a")  # type: ignore[arg-type]
    coop.matvec([[1, 2]], coop.CoopVec(x, x))  # type: ignore[arg-type]
    nn.Linear(2, 2).alloc(Float)  # type: ignore[arg-type]
    jc.Flaot(1)  # type: ignore[attr-defined]
