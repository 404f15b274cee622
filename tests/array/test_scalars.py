"""The types of `jitcore.scalar`: alone, beside arrays, and inside traced code."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jitcore as jc
from jitcore import scalar as s

ROWS = [[1, 2, 3], [4, 5, 6], [7, 8, 10]]


def value_of(expression, t=None):
    v, m, x = s.Array3f(1, 2, 3), s.Matrix3f(ROWS), s.ArrayXf(3, 1, 2, 5)
    image = s.TensorXf([[1, 2], [3, 4]])
    *statements, last = expression.split("; ")
    names = {"jc": jc, "s": s, "t": t, "np": np, "v": v, "m": m, "x": x, "image": image}
    exec("\n".join(statements), names)
    return eval(last, names)


ALONE = {
    "s.Array3f()": ("Array3f", [0, 0, 0]),
    "s.Matrix2f(2)": ("Matrix2f", [[2, 0], [0, 2]]),
    "s.Matrix4f(m)[2:, 2:]": ("Array22f", [[10, 0], [0, 1]]),
    "s.Array3i(v * 1.5)": ("Array3i", [1, 3, 4]),
    "s.Array3u(1, 2, 3) - 2": ("Array3u", [2**32 - 1, 0, 1]),
    "2 / v.zyx": ("Array3f", [2 / 3, 1, 2]),
    "np.array([1, 2, 3]) * v": ("Array3f", [1, 4, 9]),
    "v > 1": ("Array3b", [False, True, True]),
    "v.y": ("float", 2),
    "m[1]": ("Array3f", [4, 5, 6]),
    "m @ v": ("Array3f", [14, 32, 53]),
    "(jc.rcp(m) @ m).T": ("Matrix3f", np.eye(3)),
    "jc.det(m)": ("float", -3),
    "jc.sum(m)": ("Array3f", [12, 15, 19]),
    "jc.sum(m, axis=-1)": ("Array3f", [6, 15, 25]),
    "jc.max(m, None)": ("float", 10),
    "jc.prod(s.Array2u(640, 480))": ("int", 307200),
    "jc.all(v > 0)": ("bool", True),
    "jc.normalize(jc.cross(v, [0, 0, 1]))": ("Array3f", np.array([2, -1, 0]) / 5**0.5),
    "jc.sin(v)": ("Array3f", np.sin([1, 2, 3])),
    "jc.select(v > 1, v, -1)": ("Array3f", [-1, 2, 3]),
    "jc.sqrt(s.Complex2f(-4, 0)) * 1j": ("Complex2f", -2),
    "jc.quat_apply(jc.rotate(s.Quaternion4f, [0, 0, 1], jc.pi / 2), v)": ("Array3f", [-2, 1, 3]),
    "jc.svd(m)[1]": ("Array3f", np.linalg.svd(ROWS)[1]),
    "jc.reverse(v)": ("Array3f", [3, 2, 1]),
    "jc.ravel(m)": ("ArrayXf", np.ravel(ROWS, "F")),
    "jc.zeros(s.Array2i, 9)": ("Array2i", [0, 0]),
    "jc.ones(s.ArrayXi, 3)": ("ArrayXi", [1, 1, 1]),
    "jc.arange(s.ArrayXu, 3)": ("ArrayXu", [0, 1, 2]),
    "jc.meshgrid(x[:2], x[2:])[1]": ("ArrayXf", [2, 2, 5, 5]),
    "jc.cumsum(jc.sort(x))": ("ArrayXf", [1, 3, 6, 11]),
    "jc.prefix_sum(jc.flip(x)) + jc.roll(x, 1)": ("ArrayXf", [5, 8, 8, 10]),
    "s.Array34f(v)[1]": ("Array4f", [2, 2, 2, 2]),
    "jc.var([1, 2, 6]) + jc.median(2)": ("float", 20 / 3),
    "jc.gather(s.ArrayXf, x, s.ArrayXu(3, 0))": ("ArrayXf", [5, 3]),
    "jc.scatter_add(x, 1, [0, 0]); x": ("ArrayXf", [5, 1, 2, 5]),
    "jc.mean(image @ image, 0)": ("TensorXf", [11, 16]),
    "image.array[1] = 0; image": ("TensorXf", [[1, 0], [3, 4]]),
    "w = v; w += 1; v.x = 0; v.yz *= 2; w": ("Array3f", [0, 6, 8]),
    "w = jc.copy([v])[0]; w[w > 1] = -w; w + v": ("Array3f", [2, 0, 0]),
    "m[0][1] = 0; m[1].x = 0; m[2, 2] = 0; m[:2, :2]": ("Array22f", [[1, 0], [0, 5]]),
    "v[v > 1] += v; c = s.Complex2f(); c.imag = v.z; c": ("Complex2f", 6j),
    "jc.matmul(m, v)": ("Array3f", [14, 32, 53]),
    "np.from_dlpack(m)": ("ndarray", ROWS),
    "jc.dda.integrate(v.xy * 0, v.xy, 9, 0, [1, 2], image)": ("float", 2.5 * 5**0.5),
    "g = h = s.PCG32(); g += 1; h.next_uint32()": ("int", 3895364073),
    "jc.grad(v)": ("Array3f", [0, 0, 0]),
    "s.Texture1f(image).eval(s.Array1f(0.5))": ("Array2f", [2, 3]),
    "g = s.PCG32(); g.next_uint32(); (g + 1).prev_uint32()": ("int", 3895364073),
    "s.Philox4x32(1, 2).next_uint32x4().xy": ("Array2u", [349773609, 1217994563]),
    "s.Philox4x32(1, 2, 3).next_float32x4_normal().zw": ("Array2f", [0.796431, 0.236408]),
    "jc.rng(1).uniform(s.Array3f, 3, v, v)": ("Array3f", [1, 2, 3]),
}


@pytest.mark.parametrize("expression", ALONE)
def test_alone_they_give_values_on_the_host(expression, launches):
    result, (name, expected) = value_of(expression), ALONE[expression]
    assert type(result).__name__ == name and not jc.is_jit_v(result)
    np.testing.assert_allclose(np.asarray(result), expected, 1e-5, 1e-5, strict=False)
    assert np.shape(result) == np.shape(expected) or name == "Complex2f"
    assert not launches()


BESIDE = {
    "t.Float(1, 2, 3) * v": ("Array3f", [[1, 2, 3], [2, 4, 6], [3, 6, 9]]),
    "m @ t.Array3f(1)": ("Array3f", [[6], [15], [25]]),
    "t.Matrix3f(m) @ v": ("Array3f", [[14], [32], [53]]),
    "jc.dot(v, t.Array3f([1, 0], 1, 1))": ("Float32", [6, 5]),
    "jc.select(t.Bool(True, False), v.xy, 0)": ("Array2f", [[1, 0], [2, 0]]),
    "p = q = t.Array3f(1); p += v; q": ("Array3f", [[2], [3], [4]]),
    "p = t.Array2f([5, 6], 7); p[p.x > 5] = v.xy; p": ("Array2f", [[5, 1], [7, 2]]),
    "p = t.Array3f([5, 6], 7, 8); p[v > 1] = 0; p": ("Array3f", [[5, 6], [0, 0], [0, 0]]),
    "t.Matrix2f(m)[1]": ("Array2f", [[4], [5]]),
    "t.Texture1f(image).eval(s.Array1f(0.5))": ("Array2f", [[2], [3]]),
    "jc.reshape(t.TensorXf(image), s.Array2u(1, 4))": ("TensorXf", [[1, 2, 3, 4]]),
    "jc.tile((t.Float(1), v), 2)[0]": ("Float32", [1, 1]),
    "p = t.Array2f(0); jc.enable_grad(p); p.grad = v.xy; p.grad": ("Array2f", [[1], [2]]),
    "t.TensorXf(image) * v.xy": ("TensorXf", [[1, 4], [3, 8]]),
    "y = jc.zeros(t.Float, 6); jc.scatter(y, v, 1); y": ("Float32", [0, 0, 0, 1, 2, 3]),
    "jc.slice(t.Array2f([5, 6], 7), 1) + t.Float(0)": ("Array2f", [[6], [7]]),
    "y = t.Float(2, 3); jc.enable_grad(y); jc.backward(v * y[1]); y.grad": ("Float32", [0, 6]),
}


def test_beside_an_array_they_are_the_same_in_every_lane(t):
    for expression, (name, expected) in BESIDE.items():
        result = value_of(expression, t)
        assert type(result) is getattr(t, name), expression
        assert result.numpy().tolist() == expected, expression


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("s.Array3f(1, 2)", TypeError),
        ("s.Array2f(jc.llvm.Array2f([1, 2], 3))", TypeError),
        ("s.Array2u(-1)", OverflowError),
        ("v + v.xy", ValueError),
        ("bool(v > 0)", ValueError),
        ("v.w", AttributeError),
        ("v[3]", IndexError),
        ("y = jc.llvm.Float(1, 2); jc.enable_grad(y); s.Array2f(y)", TypeError),
        ("y = jc.llvm.Float(1); jc.enable_grad(y); v.x = y; v", TypeError),
    ],
)
def test_what_makes_no_sense_is_refused(expression, error):
    with pytest.raises(error):
        value_of(expression)


def test_they_compute_inside_a_loop_and_pass_through_it(t, mode):
    def body(i, total, v):
        return i + 1, total + jc.norm(jc.exp(v * 0)) * jc.sum(s.ArrayXf(1, 2)), v * 1

    state = t.UInt32(0, 1), t.Float(0), s.Array4f(1, 2, 3, 4)
    _, total, v = jc.while_loop(state, lambda i, *_: i < 2, body)
    assert list(total) == [12, 6] and list(v) == [1, 2, 3, 4]


def test_a_symbolic_body_may_change_only_its_own(t):
    outer = s.Matrix2f(1)

    def branch(x):
        own = outer * 2
        own[0].y += 3
        with pytest.raises(RuntimeError, match="only once"):
            outer[0].y += 3
        return x + own[0, 1]

    assert list(jc.if_stmt((t.Float(1),), t.Bool(True, False), branch, lambda x: x)) == [4, 1]


def test_a_symbolic_body_may_draw_only_from_its_own_generator(t):
    outer, texture = s.PCG32(), s.Texture1f(s.TensorXf([[2], [4]]))

    def branch(x):
        assert outer.state == s.PCG32().state
        with pytest.raises(RuntimeError, match="only once"):
            outer.next_float32()
        return x + texture.eval([0.5])[0] + (s.PCG32().next_float32() < 1)

    assert list(jc.if_stmt((t.Float(1),), t.Bool(True, False), branch, lambda x: x)) == [5, 1]


def test_a_checkpoint_sees_one_as_it_was(t):
    scale, x = s.Array2f(2, 3), t.Float(1)
    jc.enable_grad(x)
    y = jc.checkpoint(lambda x: x * scale.x)(x)
    scale.x = 5
    jc.backward(y)
    assert (x.grad.item(), scale.x) == (2, 5)


def test_a_frozen_function_replays_no_stale_host_value(native):
    generator, twin, rng = s.PCG32(), s.PCG32(), jc.rng(1)
    reads = jc.freeze(lambda x: x * s.TensorXf(native.TensorXf(x + 1)).array[0])
    draws = jc.freeze(lambda x: x * generator.next_float32())
    samples = jc.freeze(lambda x, rng: x * rng.random(s.Array1f, 1).x)
    with pytest.warns(RuntimeWarning):
        assert [reads(native.Float(i, 0))[0] for i in range(4)] == [0, 2, 6, 12]
        assert all(draws(native.Float(1, 0))[0] == twin.next_float32() for _ in range(4))
        assert len({samples(native.Float(1, 0), rng)[0] for _ in range(4)}) == 4


@pytest.mark.parametrize("cache", [jc.freeze, jc.fragment])
def test_a_cached_function_sees_them_change(native, cache):
    captured, given, x = s.Array2f(1, 2), s.Array2f(3, 4), native.Float(1, 2)
    function = cache(lambda x, v: x * jc.dot(v, captured))
    for changed in given, captured, given:
        for _ in range(3):
            assert function(x, given)[0] == np.dot(given, captured)
        changed.x += 1


def test_one_ray_crosses_a_grid_on_the_host():
    def visit(cells, cell, enters, leaves, active):
        return [*cells, (*cell, leaves.x)], len(cells) < 2

    ray = s.Array2f(-1, 0.75), s.Array2f(1, 0), jc.inf
    cells = jc.dda.dda(*ray, s.Array2u(2, 4), s.Array2f(0), s.Array2f(1), visit, [])
    assert cells == [(1, 0, 1), (1, 1, 1), (1, 2, 1)]


def test_they_are_copied_pickled_and_printed():
    @dataclasses.dataclass
    class Camera:
        size: s.Array2u
        pose: s.Matrix4f

    assert repr(jc.ones(Camera, 5).size) == "[1, 1]"
    for original in s.Matrix2f(1, 2, 3, 4), s.Complex2f(1, 2), s.ArrayXi(7), s.TensorXf(3):
        for twin in pickle.loads(pickle.dumps(original)), copy.copy(original):
            twin *= 2
            assert type(twin) is type(original) and jc.allclose(twin, original * 2)
    generator = s.PCG32()
    twins = copy.copy(generator), pickle.loads(pickle.dumps(generator))
    assert len({x.next_float32() for x in (generator, *twins)}) == 1
    assert pickle.loads(pickle.dumps(jc.norm)) is jc.norm


def test_they_start_no_compiler():
    script = (
        "import sys, jitcore as jc; from jitcore.scalar import Array3f, TensorXf;"
        "print(jc.norm(jc.sin(Array3f(0))), jc.sum(TensorXf([1, 2])), 'llvmlite' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0.0 3 False\n"


def test_they_are_saved_with_modules_and_checkpoints(tmp_path):
    def state(value):
        net = jc.nn.Module()
        net.low, net.size = s.Array3f(value, 0, 0), s.Array2u(value)
        return {"net": net, "pose": s.Matrix2f(value)}

    saved, loaded = state(7), state(0)
    jc.opt.save_checkpoint(tmp_path / "all", **saved)
    jc.opt.load_checkpoint(tmp_path / "all", **loaded)
    assert list(loaded["net"].low) == [7, 0, 0] and list(loaded["pose"][1]) == [0, 7]
    saved["net"].save(tmp_path / "net")
    size = state(0)["net"].load(tmp_path / "net").size
    assert type(size) is s.Array2u and list(size) == [7, 7]


def test_they_go_into_cooperative_vectors(t):
    assert jc.nn.CoopVec(t.Float(1, 2), s.Array2f(3, 4)).numpy()[:, 1].tolist() == [2, 3, 4]


def test_a_derivative_by_one_is_refused(t):
    with pytest.raises(TypeError, match="Array2f on the host"):
        jc.value_and_grad(lambda v: v * t.Float(1))(s.Array2f(3, 4))
