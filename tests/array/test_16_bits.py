"""BFloat16, Int16 and UInt16, against references that share no code with the package."""

import copy
import io
import math
import operator
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import jitcore as jc
from jitcore import VarType, coop, nn, opt
from jitcore.ir.builder import Builder
from jitcore.ir.functions import arithmetic
from jitcore.ir.ops import Op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BITS = np.arange(1 << 16, dtype=np.uint16)
INTEGERS = {"Int16": np.int16, "UInt16": np.uint16}
SMALL = INTEGERS | {"BFloat16": bfloat16}


def exact(x):
    """The values of BFloat16 elements, from their bits."""
    values = x if isinstance(x, np.ndarray) else x.numpy()
    assert values.dtype == bfloat16
    with np.errstate(invalid="ignore"):
        return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(float)


EVERY = exact(BITS.view(bfloat16))
_LADDER = np.append(EVERY[:0x7F80], 2.0**128)


def nearest(values):
    """Rounded to BFloat16 by looking the neighbours up."""
    size = np.minimum(np.abs(values), _LADDER[-1])
    above = np.searchsorted(_LADDER, size).clip(1, len(_LADDER) - 1)
    middle = (_LADDER[above - 1] + _LADDER[above]) / 2
    chosen = above - ((size < middle) | (size == middle) & (above % 2 == 1))
    return np.where(np.isnan(values), np.nan, np.copysign(EVERY[chosen], values))


def assert_same(got, want, name=""):
    np.testing.assert_array_equal(got, want, name)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0])), name


def noise(seed, shape, low=-1, high=1):
    return nearest(np.random.default_rng(seed).uniform(low, high, shape))


EXACT = {"abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "round": np.rint}
EXACT |= {"trunc": np.trunc, "rcp": np.reciprocal, "square": np.square}
CLOSE = {name: getattr(np, name) for name in "exp exp2 log log2 cbrt".split()}  # noqa: SIM905
for _name in "sin", "cos", "tan", "sinh", "cosh", "tanh":
    CLOSE |= {_name: getattr(np, _name), f"a{_name}": getattr(np, f"arc{_name}")}
CLOSE |= {"erf": special.erf, "erfinv": special.erfinv, "rsqrt": lambda x: 1 / np.sqrt(x)}
CLOSE |= {"lgamma": lambda x: special.gammaln(np.where(np.isinf(x), np.inf, x))}


def assert_rounded(got, want, name, floor=0):
    """Correctly rounded, but for an error of float32 before the rounding."""
    error = 2.0**-13 if name in ("tanh", "erf") else 2.0**-20  # These share Float16's short forms.
    slack = np.where(np.isfinite(want), (np.abs(want) + floor) * error + 2.0**-148, 0)
    right = (nearest(want - slack) <= got) & (got <= nearest(want + slack))
    wrong = np.flatnonzero(~(right | np.isnan(got) & np.isnan(want)))[:4]
    assert not len(wrong), f"{name} at {wrong}: got {got[wrong]}, expected {want[wrong]}"


def test_unary_functions_are_right_for_every_bfloat16(native):
    x = native.BFloat16(BITS.view(bfloat16))
    results = {name: getattr(jc, name)(x) for name in EXACT | CLOSE}
    jc.eval(results)
    for name, function in EXACT.items():
        assert_same(exact(results[name]), nearest(function(EVERY)), name)
    for name, function in CLOSE.items():
        assert_rounded(exact(results[name]), function(EVERY), name, 4 * (name == "lgamma"))


def test_binary_operations_round_once(t):
    rng = np.random.default_rng(0)
    near = BITS + rng.integers(-1200, 1200, len(BITS)).astype(np.uint16)
    first, second = np.tile(BITS, 2), np.concatenate([rng.permutation(BITS), near])
    x, y = t.BFloat16(first.view(bfloat16)), t.BFloat16(second.view(bfloat16))
    a, b = EVERY[first], EVERY[second]
    for op in operator.add, operator.sub, operator.mul, operator.truediv, operator.mod:
        assert_same(exact(op(x, y)), nearest(op(a, b)), op.__name__)
    for op in operator.lt, operator.le, operator.eq, operator.ne:
        np.testing.assert_array_equal(op(x, y).numpy(), op(a, b))
    for name, function in ("power", np.power), ("atan2", np.arctan2), ("hypot", np.hypot):
        plain = ~np.isnan(a + b)
        assert_rounded(exact(getattr(jc, name)(x, y))[plain], function(a, b)[plain], name)
    assert_rounded(exact(jc.fma(x, y, x)), a * b + a, "fma")


def test_conversions_to_bfloat16_round_once(t):
    ties = (_LADDER[:-1] + _LADDER[1:]) / 2
    for kind, dtype in (t.Float32, np.float32), (t.Float64, np.float64):
        middle = ties.astype(dtype)
        values = np.concatenate([middle, -np.nextafter(middle, 0), np.nextafter(middle, np.inf)])
        for converted in t.BFloat16(kind(values)), t.BFloat16(values):
            assert_same(exact(converted), nearest(values.astype(float)))
    for number in values[::997].tolist():
        assert t.BFloat16(number).item() == nearest(number)
    for kind in t.Int32, t.UInt32, t.Int64, t.UInt64:
        low, high = kind._dtype.limits
        whole = [int(tie) for tie in ties if 2**10 < tie < high]
        cases = {n + step: nearest(n * (1 + step * 2.0**-30)) for n in whole for step in (-1, 0, 1)}
        cases |= {-n: -want for n, want in cases.items() if low} | {high: high + 1, low: low}
        given = kind(list(cases))
        for converted in t.BFloat16(given), t.BFloat16(given.numpy()):
            assert exact(converted).tolist() == list(cases.values())
    nans = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFF8000]).view(np.float32)
    assert np.isnan(exact(t.BFloat16(t.Float(nans)))).all()


def test_every_value_converts_to_the_other_16_bit_types(t):
    sources = {name: BITS.view(dtype) for name, dtype in (SMALL | {"Float16": np.float16}).items()}
    for name, values in sources.items():
        x, wide = getattr(t, name)(values), values.astype(float)
        assert_same(t.Float64(x).numpy(), wide, name)
        assert_same(exact(t.BFloat16(x)), nearest(wide), name)
        assert_same(t.Float16(x).numpy(), wide.astype(np.float16), name)
        for other, dtype in INTEGERS.items():
            limited = np.nan_to_num(wide).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            want = (values if name in INTEGERS else limited).astype(dtype)
            np.testing.assert_array_equal(getattr(t, other)(x).numpy(), want, strict=True)
        numbers = ~np.isnan(wide)
        assert np.array_equal(jc.reinterpret_array(t.UInt16, x).numpy()[numbers], BITS[numbers])
        assert_same(jc.reinterpret_array(type(x), t.UInt16(BITS)).numpy().astype(float), wide)


def test_a_target_without_bfloat16_instructions_converts_with_integers():
    def convert(bits, source, dtype):

        return arithmetic.cast(Builder().emit(Op.LITERAL, source, attr=bits), dtype).bits

    for upper in 0, 1, 0x3F80, 0x3F81, 0x807F, 0x7F7F, 0x7F80, 0xFF80, 0x7FFF, 0xFFFF:
        assert convert(upper, VarType.BFloat16, VarType.Float32) == upper << 16
        for lower in 0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF:
            value = np.uint32([upper << 16 | lower]).view(np.float32).astype(float)
            got = convert(upper << 16 | lower, VarType.Float32, VarType.BFloat16)
            assert_same(EVERY[[got]], nearest(value))


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_operations_are_right_for_every_value(native, name):
    a = BITS.view(INTEGERS[name])
    b = np.random.default_rng(0).permutation(a) >> (BITS % 16).astype(a.dtype)
    x, y = getattr(native, name)(a), getattr(native, name)(b)
    names = "add sub mul floordiv mod and_ or_ xor lshift rshift lt eq"
    cases = {op: (getattr(operator, op)(x, y), getattr(operator, op)(a, b)) for op in names.split()}
    digits = BITS[:, None] >> np.arange(16) & 1
    cases |= {
        "neg": (-x, -a),
        "abs": (abs(x), abs(a)),
        "by a constant": (x // 7 + x % 10, a // 7 + a % 10),
        "popcnt": (jc.popcnt(x), digits.sum(1)),
        "tzcnt": (jc.tzcnt(x), (digits.cumsum(1) == 0).sum(1)),
        "lzcnt": (jc.lzcnt(x), (digits[:, ::-1].cumsum(1) == 0).sum(1)),
        "brev": (jc.brev(x), (digits[:, ::-1] @ (1 << np.arange(16))).astype(a.dtype)),
        "mul_hi": (jc.mul_hi(x, y), a.astype(np.int64) * b >> 16),
    }
    jc.eval([got for got, _ in cases.values()])
    for op, (got, want) in cases.items():
        np.testing.assert_array_equal(got.numpy(), want, op)


def test_promotion_loses_no_sign_and_no_range(t):
    sums = """
        Float16 BFloat16 Float32, BFloat16 Float32 Float32, BFloat16 Int64 BFloat16,
        Int16 UInt16 Int32, Int8 UInt16 Int32, UInt8 Int16 Int16, UInt8 UInt16 UInt16,
        UInt16 Int32 Int32, Int16 UInt32 UInt32, UInt16 Float16 Float16
    """
    for a, b, result in ([getattr(t, name) for name in row.split()] for row in sums.split(",")):
        assert type(a(1) + b(1)) is type(b(1) * a(1)) is result
    assert type(jc.fma(t.Float16(1), t.BFloat16(1), t.Float16(1))) is t.Float32
    assert type(jc.dot(t.Array2f16(1), t.Array2bf16(1))) is t.Float32
    assert (t.UInt16(65535) * t.Float16(0.5)).item() == 32768
    assert (t.Int32(257) - t.BFloat16(256)).item() == 1
    assert jc.maximum(t.Int16(-1), t.UInt16(65535)).item() == 65535
    assert jc.minimum(t.Int16(-1), t.UInt32(1)).item() == -1
    assert (t.Int16(257) > t.BFloat16(256)).item() and (t.Int16(2049) > t.Float16(2048)).item()
    assert (t.BFloat16(2) * 2.0**100).item() == 2.0**101 and type(
        t.BFloat16(2) * 1e-30
    ) is t.BFloat16
    assert type(t.Int16(1) / 2) is t.Float32
    assert type(t.BFloat16(1) + np.ones(2, bfloat16)) is type(t.BFloat16(1) + bfloat16(2))
    assert jc.sqrt(bfloat16(4)) == 2 and list(t.Int(1) * [bfloat16(0.5)]) == [0.5]
    with pytest.raises(OverflowError, match="Int16"):
        t.Int16(1) + 40000


@pytest.mark.parametrize("name", SMALL)
def test_gathers_and_scatters(t, name):
    kind, rng = getattr(t, name), np.random.default_rng(0)
    low = 0 if name == "UInt16" else -100
    start, values = (rng.integers(low, 100, n).astype(SMALL[name]) for n in (7, 3001))
    index = rng.integers(0, 6, len(values))
    assert np.array_equal(jc.gather(kind, kind(start), index).numpy(), start[index])
    target = kind(start)
    jc.scatter(target, kind(values[:3]), [5, 0, 6])
    assert list(target) == [values[1], *start[1:5], values[0], values[2]]
    ufuncs = {"Add": np.add, "Min": np.minimum, "Max": np.maximum, "Mul": np.multiply}
    ufuncs |= {"And": np.bitwise_and, "Or": np.bitwise_or} if name in INTEGERS else {}
    for op, ufunc in ufuncs.items():
        n, target = len(values) if op == "Add" else 11, kind(start)
        jc.scatter_reduce(jc.ReduceOp[op], target, kind(values[:n]), index[:n])
        ufunc.at(want := start.astype(np.int64), index[:n], values[:n].astype(np.int64))
        assert np.array_equal(target.numpy(), want.astype(start.dtype)), op


@pytest.mark.parametrize("name", SMALL)
def test_reductions_scans_and_sorting(t, name):
    kind, rng = getattr(t, name), np.random.default_rng(1)
    high = 256 if name == "BFloat16" else 30000
    whole = rng.integers(0 if name == "UInt16" else -high // 2, high, 1005)
    x, rounded = kind(whole), nearest if name == "BFloat16" else np.asarray
    grid = jc.tensor_t(x)(x, (15, 67))
    cases = {
        "sum": (jc.sum(x), rounded(whole.sum())),
        "cumsum": (jc.cumsum(x), rounded(whole.cumsum())),
        "dot": (jc.dot(x[:50], x[:50]), rounded(whole[:50] @ whole[:50])),
        "blocks": (jc.block_sum(x, 67), rounded(whole.reshape(15, 67).sum(1))),
        "columns": (jc.sum(grid, axis=0), rounded(whole.reshape(15, 67).sum(0))),
        "min": (jc.min(x), whole.min()),
        "argmax": (jc.argmax(x), whole.argmax()),
        "sort": (jc.sort(x), np.sort(whole)),
        "argsort": (jc.argsort(x), np.argsort(whole, kind="stable")),
        "rows": (jc.sort(grid), np.sort(whole.reshape(15, 67))),
    }
    for op, (got, want) in cases.items():
        np.testing.assert_array_equal(got.numpy().astype(float), want, op)
    assert jc.mean(x).item() == pytest.approx(whole.mean(), rel=2**-8)
    assert type(jc.sort(x)) is type(jc.min(x)) is kind and jc.sum(kind()).item() == 0


@pytest.mark.parametrize("name", SMALL)
def test_loops_fragments_and_frozen_functions(t, name):
    kind = getattr(t, name)
    triple = jc.fragment(lambda x: x * 3)

    @jc.freeze
    def run(x, trips):
        local = jc.alloc_local(kind, 2, jc.zeros(kind, 3))
        local.write(x, trips % 2)
        state = jc.while_loop((x, trips), lambda x, n: n > 0, lambda x, n: (triple(x), n - 1))
        return state[0] + local.read(t.UInt32(1))

    for start in 1, 5, 7:
        want = np.full(3, start, SMALL[name])
        for i in range(11):
            want[np.array([0, 3, 11]) > i] *= SMALL[name](3)
        want[1:] += SMALL[name](start)
        assert np.array_equal(run(kind([start] * 3), t.UInt32(0, 3, 11)).numpy(), want)
    assert run.n_recordings == 1


def test_derivatives_are_summed_in_float32_and_rounded_once(t):
    values = noise(0, 3000, 0.5, 2)
    x, shared = t.BFloat16(values), t.BFloat16(1)
    jc.enable_grad(x, shared)
    jc.backward(jc.sin(x) * shared * 2.0**-100)
    assert_rounded(exact(x.grad), np.cos(values) * 2.0**-100, "reverse")
    assert_rounded(exact(shared.grad), nearest(np.sin(values)).sum(keepdims=True) * 2.0**-100, "")
    _, tangent = jc.jvp(jc.log, (t.TensorXbf16(values),), (t.TensorXbf16(values * 0 + 3),))
    assert_rounded(exact(tangent), 3 / values, "forward")


@pytest.mark.parametrize("rows, cols, packed", [(3, 5, False), (9, 4, True)])
def test_products_sum_in_float32_and_need_no_scale(t, rows, cols, packed):
    shapes = (rows, cols), rows, (cols, 45), (rows, 45)
    w, b, x, g = (noise(seed, shape) for seed, shape in enumerate(shapes))
    g *= 2.0**-80

    def layer(w, b, x):
        w, b = coop.pack(w, b) if packed else (w, b)
        return t.TensorXbf16(coop.matvec(w, coop.CoopVec(x), b))

    def check(got, want, roundings=1):
        np.testing.assert_allclose(exact(got), want, 2**-8, roundings * 2**-9 * abs(want).max())

    arrays = tuple(map(t.TensorXbf16, (w, b, x)))
    y, pullback = jc.vjp(layer, *arrays)
    assert_rounded(exact(y).ravel(), (w @ x + b[:, None]).ravel(), "matvec", floor=cols)
    for got, want in zip(pullback(t.TensorXbf16(g)), (g @ x.T, g.sum(1), w.T @ g)):
        check(got, want, 0.01)
    check(jc.jvp(layer, arrays, arrays)[1], 2 * w @ x + b[:, None], 2)
    for kind in t.TensorXbf16, t.TensorXf:
        total = jc.zeros(kind, (rows, cols))
        coop.outer_product_accumulate(total, *(coop.CoopVec(t.TensorXbf16(v)) for v in (g, x)))
        check(t.TensorXbf16(total), g @ x.T, 0.01)


def network(t, tensor):
    flat = jc.array_t(tensor)
    grid = nn.HashGridEncoding(flat, dimension=2, n_levels=2, hashmap_size=2**8, base_resolution=6)
    layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 16), nn.ReLU(), nn.Linear(-1, 1)
    return nn.pack(nn.Sequential(*layers, nn.Cast(t.Float)).alloc(tensor), layout="training")


def test_a_network_trains_and_resumes_from_files(native, tmp_path):
    t, net, rng = native, network(native, native.TensorXbf16), jc.rng(seed=0)
    adam = opt.Adam(lr=0.02, params=net)

    @jc.freeze
    def step():
        p = rng.random(t.Array2f, (2, 512))
        (y,) = net(nn.CoopVec(p))
        loss = jc.mean(jc.square(y - jc.sin(6 * p.x) * p.y))
        jc.backward(loss)
        adam.step()
        return loss

    for i in range(200):
        adam.set_learning_rate(0.02 * (1 - i / 200))
        loss = step()
    assert loss.item() < 1e-3 and type(net["weights"]) is t.BFloat16

    net.save(path := tmp_path / "net.safetensors")
    assert b'"BF16"' in path.read_bytes() and b'"jitcore.format_version":"2"' in path.read_bytes()
    wide = network(t, t.TensorXf).load(path)
    wide.save(path)
    for other in wide, network(t, t.TensorXbf16).load(path), pickle.loads(pickle.dumps(net)):
        assert all(list(other[key]) == list(net[key]) for key in net)
    opt.save_checkpoint(path, net=net, opt=adam)
    fresh = network(t, t.TensorXbf16)
    opt.load_checkpoint(path, net=fresh, opt=opt.Adam(lr=1, params=fresh))
    assert list(fresh["weights"]) == list(net["weights"])


def test_small_steps_add_up_in_a_float32_copy(t):
    sgd = opt.SGD(lr=2**-12, params={"x": t.BFloat16(1, 2)})
    for _ in range(64):
        jc.backward(sgd["x"])
        sgd.step()
    assert list(sgd["x"]) == [1 - 2**-6, 2 - 2**-6]


@pytest.mark.parametrize("name", SMALL)
def test_numpy_dlpack_pickles_and_printing(t, name):
    values = np.array([[1, 2, 3], [200, 0, 7]], SMALL[name])
    x = jc.tensor_t(getattr(t, name))(values)
    shared = jc.from_dlpack(values, copy=False)
    twins = jc.from_dlpack(x, copy=False), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)
    for twin in x, shared, jc.from_dlpack(values.T).T, *twins:
        assert np.asarray(twin).dtype == values.dtype and np.array_equal(twin.numpy(), values)
    values[0, 0] = 9
    assert shared.array[0] == 9 and jc.allclose(x[1], values[1])
    jc.print("{} {:.1f}", x[1], x.array[3:4], file=(out := io.StringIO()))
    assert out.getvalue() == "[200, 0, 7] [200.0]\n" and repr(x[1]) == "[200, 0, 7]"


def test_numpys_functions_take_bfloat16_as_float32(t):
    x = jc.ones(t.BFloat16, 1000)
    assert np.sum(x) == np.add.reduce(x) == np.dot(x, x) == np.cumsum(x)[-1] == 1000
    np.save(file := io.BytesIO(), x)
    assert np.load(io.BytesIO(file.getvalue())).tolist() == [1] * 1000 and np.mean(x) == 1


def test_a_pickled_member_keeps_its_meaning_whatever_its_rank():
    # What `pickle` stores of an enumeration, on the Pythons that store the value.
    assert VarType(("int32", "i", 3)) is VarType.Int32
    assert VarType(("float16", "e", 7)) is VarType.Float16


def test_random_numbers(t):
    rng, pcg = jc.rng(seed=1), t.PCG32(20000)
    for x in rng.random(t.BFloat16, 20000), pcg.next_float(t.BFloat16):
        assert 0 <= exact(x).min() < exact(x).max() < 1 and abs(exact(x).mean() - 0.5) < 0.01
    for x in rng.normal(t.Array2bf16, 10000), pcg.next_float_normal(t.BFloat16):
        assert abs(exact(x).mean()) < 0.03 and abs(exact(x).std() - 1) < 0.03
    assert set(rng.integers(t.Int16, 500, -32768, -32765)) == {-32768, -32767, -32766}
    assert set(rng.integers(t.UInt16, 500, 65534, 65535, endpoint=True)) == {65534, 65535}


@pytest.mark.parametrize("suffix", ["f16", "bf16", "f64"])
def test_textures_of_every_float_type_blend_in_float32_or_better(t, suffix):
    texels = noise(0, (3, 300, 2), 0.5, 1)
    texture, plain = getattr(t, f"Texture2{suffix}")(texels), t.Texture2f(texels)
    position = t.Array2f(np.random.default_rng(0).random((2, 40)))
    assert jc.allclose(texture.eval(position), plain.eval(position), rtol=1e-6)
    assert jc.type_v(texture.tensor()).suffix == suffix
    coarse = t.Array2bf16(position)
    want = plain.eval(t.Array2f(coarse)).numpy().astype(float)
    assert_rounded(exact(texture.eval(coarse)).ravel(), want.ravel(), suffix)
    assert math.prod(pickle.loads(pickle.dumps(texture)).shape) == texels.size
