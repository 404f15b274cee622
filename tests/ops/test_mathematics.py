"""The element-wise functions: on special values, numbers, trees and every kind of array."""

import dataclasses
import math

import numpy as np
import pytest

import jitcore as jc
from jitcore.ops import mathematics

SPECIAL = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -3.5, math.inf, -math.inf, math.nan]
COMPOSITES = {
    "sign": lambda x: np.sign(x + (x == 0)),
    "square": np.square,
    "rcp": lambda x: 1 / x,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "safe_sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "safe_asin": lambda x: np.arcsin(np.clip(x, -1, 1)),
    "safe_acos": lambda x: np.arccos(np.clip(x, -1, 1)),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
}


@dataclasses.dataclass
class Ray:
    origin: object
    length: object


def expected(name, values):
    with np.errstate(all="ignore"):
        return COMPOSITES[name](values)


def listed(array):
    return array.numpy().tolist()


@pytest.mark.parametrize("name", ["Float16", "Float32", "Float64"])
def test_composite_functions_keep_the_type_and_numpys_special_values(t, name):
    values = np.array(SPECIAL, name.lower())
    x = getattr(t, name)(values)
    results = {key: getattr(jc, key)(x) for key in COMPOSITES}
    jc.eval(results)
    for key, result in results.items():
        rtol = 2 * np.finfo(values.dtype).eps
        np.testing.assert_allclose(
            result.numpy(), expected(key, values), rtol, strict=True, err_msg=key
        )


def test_python_numbers_give_python_numbers():
    for name in COMPOSITES:
        results = [getattr(jc, name)(x) for x in SPECIAL]
        assert {type(result) for result in results} <= {float, bool}, name
        np.testing.assert_allclose(results, expected(name, np.array(SPECIAL)), 1e-15, err_msg=name)
    assert jc.sincos(0) == (0, 1) and jc.power(2, -1) == 0.5 and jc.step(1.0, 2) == 0
    assert [type(x) for x in (jc.floor(2), jc.sign(-3), jc.clip(5, 0, 2))] == [int] * 3
    assert jc.select(False, "a", "b") == "b"
    assert (jc.lzcnt(1), jc.tzcnt(0), jc.popcnt(-1), jc.brev(1)) == (31, 32, 32, 2**31)
    assert (jc.mul_hi(2**31, 4), jc.lzcnt(2**40)) == (2, 23)


def test_integer_arrays_are_whole_and_finite(t):
    x, small = t.Int(-7, 0, 2**31 - 1), t.UInt8(0, 1, 200)
    same = [function(x) for function in (jc.floor, jc.ceil, jc.round, jc.trunc)]
    others = jc.sign(x), jc.sign(small), jc.copysign(3, x), jc.isnan(x), jc.isinf(x), jc.isfinite(x)
    jc.eval(same, others)
    assert all(type(y) is t.Int and y is not x and listed(y) == listed(x) for y in same)
    assert [listed(y) for y in others] == [
        [-1, 1, 1], [1, 1, 1], [-3, 3, 3], [False] * 3, [False] * 3, [True] * 3
    ]  # fmt: skip
    assert type(others[1]) is t.UInt8
    with pytest.raises(TypeError, match=r"sqrt.*Int32"):
        jc.sqrt(x)


def test_clip_step_and_lerp(t):
    x = t.Float16(1, 2, 3, math.nan)
    clipped, stepped = jc.clip(x, min=1.5, max=2.5), jc.step(x, 2)
    ends = jc.lerp(t.Float(1e20), t.Float(0.1), t.Float(0, 1))
    assert type(clipped) is type(stepped) is t.Float16
    np.testing.assert_array_equal(clipped.numpy(), [1.5, 2, 2.5, math.nan])
    assert listed(stepped) == [0, 1, 1, 1]
    np.testing.assert_array_equal(ends.numpy(), np.float32([1e20, 0.1]))


def test_safe_functions_have_finite_derivatives_at_the_edges(t):
    inside = 1 / math.sqrt(0.75)
    cases = {
        jc.safe_sqrt: [0, 0, 0, math.sqrt(0.5), 0.5],
        jc.safe_asin: [0, 0, 1, inside, 0],
        jc.safe_acos: [0, 0, -1, -inside, 0],
    }
    for function, want in cases.items():
        x = t.Float(-2, -1, 0, 0.5, 1)
        jc.enable_grad(x)
        jc.backward(function(x))
        np.testing.assert_allclose(jc.grad(x).numpy(), want, 1e-6)


@pytest.mark.parametrize("kind", ["Array2f", "TensorXf", "CoopVec"])
def test_functions_work_on_every_kind_of_array(t, kind):
    values = np.float32(SPECIAL).reshape(2, 5)
    x = jc.coop.CoopVec(*map(t.Float, values)) if kind == "CoopVec" else getattr(t, kind)(values)
    results = [(getattr(jc, name)(x), expected(name, values)) for name in COMPOSITES]
    results += [
        (jc.clip(x, -1, 2), np.clip(values, -1, 2)),
        (jc.step(x, 1), ~(values < 1)),
        (jc.lerp(0, x, 0.5), values / 2),
        (jc.atan2(x, 2), np.arctan2(values, 2)),
    ]
    bits = jc.reinterpret_array(t.UInt, x)
    jc.eval(results, bits)
    for got, want in results:
        np.testing.assert_allclose(got.numpy(), want, 1e-6)
    np.testing.assert_array_equal(bits.numpy(), values.view(np.uint32))
    assert jc.allclose(x, x * 1.0001, equal_nan=True) and not jc.allclose(x, x)


def test_functions_map_over_trees(t):
    mask, x = t.Bool(True, False), t.Float(-1, 4)
    near, far = Ray(t.Array2f(x, 0), x), Ray(t.Array2f(7, 8), 9)
    chosen = jc.select(mask, near, far)
    assert listed(chosen.origin) == [[-1, 7], [0, 8]] and listed(chosen.length) == [-1, 9]
    merged = jc.select(mask, {"a": x, "b": None}, {"b": None, "a": 0})
    assert listed(merged["a"]) == [-1, 0] and merged["b"] is None
    first, (second, third) = jc.maximum((x, [-x, -5]), 0)
    assert (listed(first), listed(second), third) == ([0, 4], [1, 0], 0)
    with pytest.raises(ValueError, match=r"select.*tuple of 2.*tuple of 3"):
        jc.select(mask, (x, x), (x, x, x))


def test_a_list_beside_an_array_holds_elements_or_components(t):
    x = t.Float(-1, 4)
    assert listed(jc.maximum(x, [0, 5])) == [0, 5]
    assert listed(jc.maximum(t.Array2f(0, 1), [x, -x])) == [[0, 4], [1, 1]]


def test_reinterpreting_keeps_the_bits_and_refuses_another_size(t):
    assert listed(jc.reinterpret_array(t.Float64, t.Int64(-(2**62)))) == [-2.0]
    with pytest.raises(TypeError, match=r"Float32 and UInt64"):
        jc.reinterpret_array(t.UInt64, t.Float(1))
    with pytest.raises(TypeError, match="expected an array type"):
        jc.reinterpret_array(np.uint32, t.Float(1))


def test_allclose_takes_arrays_lists_numbers_and_trees(t):
    x = t.Float(1, 2)
    assert jc.allclose(x, [1, 2]) is True and jc.allclose(np.array([1, 2]), x)
    assert jc.allclose(x, 1.5, atol=0.5) and not jc.allclose(x, 1)
    assert jc.allclose([x, x + 2], np.array([[1, 2], [3, 4]]))
    assert jc.allclose(Ray(x, 3), Ray([1, 2], 3)) and not jc.allclose({"a": x}, {"a": -x})
    assert jc.allclose(t.Array2f(x, 5), [[1, 2], 5]) and jc.allclose(t.Float(), [])
    assert jc.allclose(t.TensorXf([[1, 2], [1, 2]]), [1, 2])
    assert jc.allclose(1, 1 + 1e-6) and not jc.allclose(np.ones(2), [1, 1.1])
    with pytest.raises(Exception, match=r"2.*3|3.*2"):
        jc.allclose(x, [1, 2, 3])


def test_allclose_takes_its_tolerance_from_the_less_precise_type(t):
    assert jc.allclose(t.Float16(1), t.Float64(1.05)) and not jc.allclose(t.Float(1), 1.05)
    assert jc.allclose(t.Float(1), 1.0005) and not jc.allclose(t.Float64(1), 1.0005)
    assert not jc.allclose(t.Float(1), 1.0005, rtol=1e-4)


def test_allclose_is_not_fooled_by_infinities_or_wrapping(t):
    assert jc.allclose(t.Float(math.inf), math.inf) and not jc.allclose(t.Float(1), math.inf)
    assert not jc.allclose(t.Float(-math.inf), math.inf)
    assert jc.allclose(t.UInt(1), t.UInt(2), atol=1) and not jc.allclose(t.UInt(0), 2**32 - 1)
    assert not jc.allclose(t.Bool(True, False), True)


def test_every_function_is_exported_under_its_own_name_with_a_docstring():
    for name in filter(vars(mathematics).__contains__, jc.__all__):
        value = getattr(jc, name)
        assert isinstance(value, float) or (value.__name__ == name and value.__doc__), name


def test_a_relative_gradient_has_the_value_one(t):
    jc.enable_grad(x := t.Float(4, 0, -0.5))
    jc.backward(y := jc.func(jc.relative_grad)(x))
    assert (list(y), list(x.grad)) == ([1, 1, 1], [0.25, 0, -2])
