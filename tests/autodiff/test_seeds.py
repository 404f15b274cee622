"""Which gradients a traversal starts from, and which it returns."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import jitcore as jc

from .support import leaf, read

pytestmark = pytest.mark.parametrize("t", ["reference"], indirect=True)
KEEP = jc.ADFlag.ClearVertices


def reverse(y, x, **options):
    jc.set_grad(y, 1)
    return jc.backward_to(x, **options)


def forward(y, x, **options):
    jc.set_grad(x, 1)
    return jc.forward_to(y, **options)


@pytest.mark.parametrize("second", [reverse, forward])
@pytest.mark.parametrize("first", [reverse, forward])
def test_each_call_returns_its_own_result(t, first, second):
    x = leaf(t.Float, 2)
    slope = first(x**4, x, create_graph=True)
    curvature = second(slope, x, create_graph=True)
    assert_array_equal(read([slope, curvature, first(curvature, x)]), [[32], [48], [48]])


@pytest.mark.parametrize("mode", [reverse, forward])
def test_an_earlier_result_is_no_seed_beside_a_new_one(t, mode):
    x, w = leaf(t.Float, 2), leaf(t.Float, 5)
    y = x * w
    z = y * y
    found = [mode(*pair, flags=KEEP) for pair in [(y, x), (y, w), (z, y), (z, x), (y, x), (z, w)]]
    assert_array_equal(read(found), [[5], [2], [20], [100], [5], [40]])


def test_a_result_in_the_interior_does_not_join_the_next_backward_pass(t):
    x = leaf(t.Float, 2)
    y = x * 3
    reverse(y * y, y)
    jc.backward(y)
    assert x.grad.item() == 3


def test_the_stored_gradient_still_adds_up(t):
    x = leaf(t.Float, 2)
    assert [reverse(x * k, x).item() for k in (3, 4)] == [3, 4]
    assert x.grad.item() == 7


def test_seeds_on_unnamed_values_count_once(t):
    x = leaf(t.Float, 2, 3)
    y = x * x
    jc.set_grad(y * 2, 1)
    jc.accum_grad(x[1:], 10)
    del y
    assert_array_equal(jc.backward_to(x).numpy(), [8, 22])
    assert_array_equal(reverse(x * 5, x).numpy(), [5, 5])
    jc.set_grad(x * x, 1)  # Never used, and no leak.


def test_a_used_seed_does_not_outlive_its_array(t):
    x = leaf(t.Float, 2)
    for _ in range(2):
        assert reverse(x * x, x, flags=jc.ADFlag.ClearNone).item() == 4


def test_threads_add_to_one_weight(t):
    w, index = leaf(t.Float, 1, 2), t.UInt32(1, 1, 0)

    def work(factor):
        for _ in range(40):
            jc.backward(w * 2)
            jc.backward(jc.gather(t.Float, w, index))
            assert reverse(w * factor, w).numpy().tolist() == [factor] * 2
            jc.eval(w.grad)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [2, 3, 4]))
    finally:
        sys.setswitchinterval(interval)
    assert w.grad.numpy().tolist() == [720, 840]


def test_a_traversal_ends_at_what_was_enqueued_in_the_other_direction(t):
    jc.enable_grad(x := t.Float(1, 2), other := t.Float(3))
    y, aside = x * x * other, x * 100
    jc.set_grad(x, 1)
    jc.enqueue(jc.ADMode.Backward, y)
    jc.traverse(jc.ADMode.Forward, jc.ADFlag.ClearInput)
    assert (list(y.grad), list(aside.grad)) == ([6, 12], [0, 0])
    jc.set_grad(y, 1)
    jc.enqueue(jc.ADMode.Forward, other)
    jc.traverse(jc.ADMode.Backward)
    assert (list(other.grad), list(x.grad)) == ([5], [0, 0])


def test_a_traversal_starts_from_what_was_enqueued_with_a_gradient(t):
    jc.enable_grad(x := t.Float(1, 2))
    y, unseeded = x * x, x * 100
    jc.set_grad(y, 3)
    jc.enqueue(jc.ADMode.Backward, y, [y, unseeded])
    jc.traverse(jc.ADMode.Backward)
    jc.traverse(jc.ADMode.Backward)
    assert list(x.grad) == [6, 12]
    z = 2 * x
    jc.enqueue(jc.ADMode.Forward, x)
    jc.traverse(jc.ADMode.Forward)
    assert list(z.grad) == [12, 24]


def test_a_component_of_width_1_counts_in_every_lane_of_its_vector(t):
    def vector(s):
        return t.Array2f(t.Float(1, 2, 3), s * s)

    jc.enable_grad(s := t.Float(2))
    jc.backward([vector(s)])
    assert s.grad.item() == jc.value_and_grad(vector)(s)[1].item() == 12
    assert jc.vjp(vector, s)[1](1)[0].item() == 12


def test_a_component_of_width_1_has_a_gradient_in_every_lane(t):
    p, scale = t.Array2f(t.Float(1, 2), 0), t.Float(3, 4)
    assert list(jc.value_and_grad(lambda p: p * scale)(p)[1].y) == [3, 4]
    jc.enable_grad({"p": p})
    jc.backward(p * scale)
    assert list(p.grad.y) == [3, 4]
