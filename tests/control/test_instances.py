"""Calling the methods of another Python object in each lane."""

import pytest

import jitcore as jc


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


class Shift(Scale):
    def apply(self, x):
        return x + self.factor


def test_methods_attributes_and_dispatch_have_derivatives(t):
    objects, x = [Scale(t.Float(2)), Shift(t.Float(10))], t.Float(1, 2, 3)
    jc.enable_grad(objects)
    lanes = jc.Instances(objects, t.UInt32(0, 1, 0))
    jc.backward(found := lanes.apply(x))
    assert list(found) == [2, 12, 6] and [each.factor.grad[0] for each in objects] == [4, 1]
    assert list(lanes.factor) == [2, 10, 2]
    twice = jc.dispatch(lanes, lambda self, x, active: self.apply(self.apply(x)), x, active=x > 1)
    assert list(twice) == [0, 22, 12]
    with pytest.raises(AttributeError, match="'factr'"):
        lanes.factr  # noqa: B018


def test_instances_pass_through_loops_and_freezing_sees_their_changes(t):
    objects = [Scale(2.0), Shift(t.Float(10))]
    first, second = (jc.Instances(objects, t.UInt32(i, 1 - i)) for i in range(2))

    def turn(i, lanes, x):
        return i + 1, jc.select(i == 0, second, first), lanes.apply(x)

    @jc.freeze
    def run(x):
        return jc.while_loop((t.UInt32(0), first, x), lambda i, *_: i < 2, turn)[2]

    assert [list(run(t.Float(1, 1))) for _ in range(3)] == [[12, 22]] * 3
    objects[0].factor, objects[1].factor = 3.0, t.Float(20)
    assert list(run(t.Float(1, 1))) == [23, 63]


def test_an_attribute_that_is_a_python_number_gives_an_array(t):
    assert list(jc.Instances([1 + 2j, 3.5], t.UInt(1, 0, 1)).real) == [3.5, 1, 3.5]


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_the_lanes_of_none_get_zeros(t, mode):
    class Light:
        power = 3

        def emit(self, x):
            return x * self.power + 1

    lights, x = jc.Instances([None, Light()], t.UInt(1, 0, 1)), t.Float(1, 2, 3)
    jc.enable_grad(x)
    emitted = lights.emit(x, mode=mode)
    assert list(emitted) == list(jc.dispatch(lights, Light.emit, x, mode=mode)) == [4, 0, 10]
    jc.backward(emitted)
    assert list(x.grad) == list(lights.power) == [3, 0, 3]


def test_a_method_keeps_its_own_mode_and_label(t):
    class Material:
        def shade(self, x, mode=1, label=0):
            return x * mode + label

    materials = jc.Instances([Material(), None], t.UInt(0, 1))
    assert list(materials.shade(t.Float(2, 2), mode=3, label=1)) == [7, 0]
