"""Operations with derivatives of their own."""

import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from tests.autodiff.support import check_derivatives, leaf, noise


class Product(jc.CustomOp):
    def eval(self, x, y):
        assert not jc.grad_enabled(x, y)
        self.x, self.y = x, y
        return x * y

    def forward(self):
        self.set_grad_out(self.grad_in("x") * self.y + self.x * self.grad_in("y"))

    def backward(self):
        self.set_grad_in("x", self.grad_out() * self.y)
        self.set_grad_in("y", self.grad_out() * self.x)


class Trees(jc.CustomOp):
    def eval(self, *arrays, **named):
        return {"sum": arrays[0] + named["pair"][1], "label": "text", "twice": 2 * arrays[1]}

    def backward(self):
        out = self.grad_out()
        self.set_grad_in(0, out["sum"])
        self.set_grad_in(1, 2 * out["twice"])
        self.set_grad_in("pair", (0, out["sum"].x + out["sum"].y))


def test_both_modes_with_arrays_tensors_and_width_one(t):
    check_derivatives(t, lambda x, y: jc.sin(jc.custom(Product, x * x, y=y)), noise(0, 5), [0.4])
    check_derivatives(t, lambda x, y: jc.custom(Product, x, y), noise(1, 2, 3), noise(2, 2, 3))


def test_inside_a_loop(t):
    def power(x, y):
        body = lambda k, z: (k + 1, jc.custom(Product, jc.sin(z), y))  # noqa: E731
        return jc.while_loop((t.UInt32(0, 1, 2), x), lambda k, z: k < 3, body)[1]

    check_derivatives(t, power, noise(3, 3), [0.7])


def test_trees_and_variadic_arguments(t):
    point, x, y = leaf(t.Array2f, 1, 2), leaf(t.Float, 3), leaf(t.Float, 4)
    result = jc.custom(Trees, point, x, pair=(x, y))
    assert result["label"] == "text"
    jc.backward(result)
    assert_array_equal(point.grad.numpy(), [[1], [1]])
    assert (x.grad.item(), y.grad.item()) == (2, 2)


def test_implicit_inputs_and_outputs(t):
    def function(x, s):
        scale, extra = s * s, t.Float64(0)

        class Scale(jc.CustomOp):
            def eval(self, x):
                self.x, self.scale = x, jc.detach(scale)
                extra[:] = 3 * self.scale
                self.add_input(scale)
                self.add_output(extra)
                return x * scale

            def forward(self):
                self.set_grad_out(self.grad_in("x") * self.scale + self.x * scale.grad)
                jc.accum_grad(extra, 3 * scale.grad)

            def backward(self):
                self.set_grad_in("x", self.grad_out() * self.scale)
                jc.accum_grad(scale, jc.sum(self.grad_out() * self.x) + 3 * extra.grad)

        return jc.custom(Scale, x), extra

    check_derivatives(t, function, noise(4, 5), [0.4])


def test_a_rule_may_differentiate(t):
    class Recomputed(jc.CustomOp):
        def eval(self, x):
            self.x = x
            return x**3

        def backward(self):
            x = leaf(t.Float, self.x)
            jc.backward(x**3 * self.grad_out())
            self.set_grad_in("x", x.grad)

    x = leaf(t.Float, 1, 2)
    jc.backward(jc.custom(Recomputed, x) * 2)
    assert_array_equal(x.grad.numpy(), [6, 24])


def test_missing_rules_and_second_derivatives_are_refused(t):
    x = leaf(t.Float, 1, 2)
    x.grad = 1
    with pytest.raises(NotImplementedError, match="Trees defines no forward"):
        jc.forward_to(jc.custom(Trees, x, x, pair=(x, x)))
    jc.backward(jc.custom(Product, x, x), create_graph=True)
    with pytest.raises(RuntimeError, match="no derivatives beyond the first"):
        jc.backward(x.grad + x)


def test_starred_arguments_go_by_their_name_too(t):
    class Product(jc.CustomOp):
        def eval(self, *factors, **more):
            self.values = (*factors, more["c"])
            return factors[0] * factors[1] * more["c"]

        def backward(self):
            (a, b, c), g = self.values, self.grad_out()
            self.set_grad_in("factors", (g * b * c, g * a * c))
            self.set_grad_in("more", {"c": g * a * b})

    a, b, c = arrays = t.Float(2), t.Float(3), t.Float(5)
    jc.enable_grad(arrays)
    jc.backward(jc.custom(Product, a, b, c=c))
    assert [x.grad[0] for x in arrays] == [15, 10, 6]


def test_the_tangent_of_a_number_is_zero(t):
    x = leaf(t.Float, 1, 2)
    y = jc.custom(Product, x, 3.0)
    jc.forward(x)
    assert list(y.grad) == [3, 3]


def test_the_constructor_may_declare_an_input(t):
    gain = leaf(t.Float, 2)

    class Scale(jc.CustomOp):
        def __init__(self):
            self.add_input(gain)

        def eval(self, x):
            self.x = x
            return x * gain

        def backward(self):
            jc.accum_grad(gain, self.grad_out() * self.x)

    jc.backward(jc.custom(Scale, t.Float(3, 4)))
    assert gain.grad.item() == 7


def test_the_gradients_of_16_bits_are_not_rounded_on_their_way(t):
    class Scale(jc.CustomOp):
        def eval(self, x):
            return x * 2**12

        def backward(self):
            self.set_grad_in("x", self.grad_out() * 2**12)

    x = t.Array2f16(1, 2)
    jc.enable_grad(x)
    jc.backward(t.Float(jc.custom(Scale, x).y) * 2.0**-26)
    assert x.grad.y.item() == 2.0**-14
