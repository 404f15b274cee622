"""The public functions: trees, clearing, and suspension."""

import dataclasses
import enum
import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore import ADFlag
from jitcore.autodiff.tape import Vertex
from jitcore.tracing.node import Node

from .support import leaf, read

pytestmark = pytest.mark.parametrize("t", ["reference"], indirect=True)


def chain(t):
    x = leaf(t.Float, 1, 2)
    y = x * x
    return x, y, y * 3


def assert_gradients(arrays, *wanted):
    assert_array_equal(read(jc.grad(list(arrays))), wanted)


@pytest.mark.parametrize(
    ("flags", "interior", "start"),
    [(ADFlag.Default, 0, 0), (ADFlag.ClearNone, 3, 1), (ADFlag.ClearInput, 3, 0), (4, 0, 1)],
)
def test_flags_choose_the_gradients_that_stay(t, flags, interior, start):
    arrays = chain(t)
    jc.backward(arrays[2], flags)
    assert_gradients(arrays, [6, 12], [interior] * 2, [start] * 2)


def test_forward_leaves_gradients_at_the_ends(t):
    arrays = chain(t)
    jc.forward(arrays[0])
    assert_gradients(arrays, [0, 0], [0, 0], [6, 12])


def test_only_the_from_functions_use_a_given_gradient(t):
    for function, start, end, factor in [
        (jc.backward, 2, 0, 1), (jc.backward_from, 2, 0, 5),
        (jc.forward, 0, 2, 1), (jc.forward_from, 0, 2, 5),
    ]:  # fmt: skip
        arrays = chain(t)
        arrays[start].grad = 5
        function(arrays[start])
        assert_gradients([arrays[end]], [6 * factor, 12 * factor])


def test_the_to_functions_stop_at_their_arguments_and_can_go_on_from_there(t):
    x, y, z = chain(t)
    z.grad = 1
    assert_array_equal(jc.backward_to(y).numpy(), [3, 3])
    assert_gradients([x], [0, 0])
    assert_array_equal(jc.backward_to(x).numpy(), [6, 12])
    x, y, z = chain(t)
    x.grad = 1
    assert_array_equal(read(jc.forward_to(y, z)), [[2, 4], [6, 12]])


def test_a_leaf_among_the_outputs_counts_once(t):
    x, y, _ = chain(t)
    jc.set_grad((x, y), 5)
    jc.backward_from((x, y))
    assert_gradients([x], [15, 25])


def test_gradients_add_up_until_they_are_cleared(t):
    x, _, z = chain(t)
    for _ in range(2):
        jc.backward(z, ADFlag.ClearNone)
    jc.accum_grad(x, t.Float(1, 0))
    assert_gradients([x], [13, 24])
    jc.clear_grad(x)
    assert_gradients([x], [0, 0])


def test_a_cotangent_is_not_mistaken_for_a_tangent(t):
    x, w = leaf(t.Float, 1, 2), leaf(t.Float, 3, 4)
    jc.backward(w * w)
    x.grad = 1
    assert_array_equal(jc.forward_to(x * w).numpy(), [3, 4])
    assert_gradients([w], [6, 8])


def test_forward_from_one_input_leaves_the_edges_of_the_others(t):
    x, w = leaf(t.Float, 1, 2), leaf(t.Float, 3, 4)
    y = x * w
    jc.forward(x)
    jc.forward(w)
    assert_gradients([y], [4, 6])


def test_forward_again_ignores_the_results_of_the_last_time(t):
    x, results = leaf(t.Float, 1, 2), []
    for factor in 2, 3:
        results.append(x * factor)
        jc.forward(x)
    assert_gradients(results, [2, 2], [3, 3])


AGAIN = {
    "backward": lambda x, y, z: jc.backward(z),
    "through": lambda x, y, z: jc.backward(y + x),
    "backward_to": lambda x, y, z: (jc.set_grad(z, 1), jc.backward_to(x)),
    "backward_to the interior": lambda x, y, z: (jc.set_grad(z, 1), jc.backward_to(y)),
    "forward": lambda x, y, z: jc.forward(x),
    "forward in part": lambda x, y, z: (w := y + x, jc.forward(x), w.grad),
    "forward_to": lambda x, y, z: (jc.set_grad(x, 1), jc.forward_to(z + x)),
}


@pytest.mark.parametrize("again", AGAIN)
@pytest.mark.parametrize("first", ["backward", "forward"])
def test_a_second_traversal_of_a_cleared_graph_is_refused(t, first, again):
    x, y, z = chain(t)
    jc.backward(z) if first == "backward" else jc.forward(x)
    with pytest.raises(RuntimeError, match="earlier traversal has cleared"):
        AGAIN[again](x, y, z)


def test_a_cleared_value_can_become_a_leaf(t):
    _, y, z = chain(t)
    jc.backward(z)
    jc.enable_grad(y)
    jc.backward(y * y)
    assert_gradients([y], [2, 8])


@pytest.mark.parametrize("name", ["backward", "backward_to", "forward_from", "forward_to"])
def test_a_value_without_a_derivative_is_an_error_unless_allowed(t, name):
    with pytest.raises(RuntimeError, match=f"{name}: the argument has no derivative"):
        getattr(jc, name)(t.Float(1))
    getattr(jc, name)(t.Float(1), flags=ADFlag.Default | ADFlag.AllowNoGrad)


@dataclasses.dataclass
class Scene:
    point: object
    image: object
    extra: object


def test_trees(t):
    scene = Scene(
        t.Array2f([1, 2], [3, 4]), t.TensorXf(np.ones((2, 2))), {"n": t.UInt32(7), "k": 2}
    )
    jc.enable_grad(scene)
    assert jc.grad_enabled(scene.image)
    assert not jc.grad_enabled(scene.extra, jc.detach(scene))
    jc.set_grad(scene, 1)
    jc.accum_grad(scene, Scene(t.Array2f(10, 20), np.array([1.0, 2]), 0))
    jc.backward((scene.point.x * 2, scene.image))
    gradient = jc.grad(scene)
    assert_array_equal(gradient.point.numpy(), [[13, 13], [21, 21]])
    assert_array_equal(gradient.image.numpy(), [[3, 4], [3, 4]])
    assert (gradient.extra["n"].item(), gradient.extra["k"]) == (0, 0)
    jc.disable_grad(scene)
    assert not jc.grad_enabled(scene)


def test_a_given_gradient_has_to_fit(t):
    one = leaf(t.Float, 1)
    one.grad = t.Float(1, 2, 3)
    assert_gradients([one], [6])
    with pytest.raises(ValueError, match="widths 2 and 3"):
        jc.set_grad(leaf(t.Float, 1, 2), t.Float(1, 2, 3))
    with pytest.raises(ValueError, match=r"\(3, 2\).*\(1, 2\)"):
        jc.set_grad(leaf(t.TensorXf, np.ones((1, 2))), t.TensorXf(np.ones((3, 2))))


def test_replace_grad_takes_the_value_of_one_and_the_derivative_of_the_other(t):
    x, y, _ = chain(t)
    other = leaf(t.Float, 5)
    mixed = jc.replace_grad(other, y)
    jc.backward(mixed * mixed)
    assert_array_equal(mixed.numpy(), [5, 5])
    assert_gradients([x], [20, 40])
    assert_gradients([other], [0])


def test_suspension_nests_and_can_be_selective(t):
    x, y = leaf(t.Float, 2), leaf(t.Float, 3)
    with jc.suspend_grad():
        results = [x * y, t.Float(x), leaf(t.Float, 1)]
        with jc.resume_grad(x):
            by_x = x * y * 1.5
        with jc.resume_grad(), jc.suspend_grad(x), jc.suspend_grad(when=False):
            by_y = x * y
    assert not jc.grad_enabled(results)
    jc.backward(by_x + by_y)
    assert_gradients([x, y], [4.5], [2])


def test_suspension_concerns_one_thread(t):
    x, results = leaf(t.Float, 2), []
    with jc.suspend_grad():
        thread = threading.Thread(target=lambda: results.append(x * x))
        thread.start()
        thread.join()
    assert jc.grad_enabled(results)


def test_a_long_chain_needs_no_recursion(t):
    y = x = leaf(t.Float, 1, 2)
    for _ in range(3000):
        y = y + 1
    jc.backward(y)
    assert_gradients([x], [1, 1])


def count(kind):
    return sum(type(x) is kind for x in gc.get_objects())


def test_training_for_ever_does_not_grow(t):
    table, index, sizes = leaf(t.Float, 1, 2, 3), t.UInt32(0, 2, 2), []
    for step in range(100):
        loss = jc.sum(jc.gather(t.Float, table, index) ** 2)
        jc.backward(loss)
        jc.eval(table.grad, loss)
        if step in (10, 99):
            sizes.append((count(Vertex), count(Node)))
    assert sizes[0] == sizes[1]
    assert not table._vertex.vertex.live_users()
    assert len(table._vertex.vertex.consumers) < 40


def test_a_differentiable_gradient_makes_no_reference_cycle(t):
    before = count(Vertex)
    gc.disable()
    try:
        x = leaf(t.Float, 1, 2)
        y = jc.exp(x)
        jc.forward(x, create_graph=True)
        jc.backward(y * y, create_graph=True)
        del x, y
        assert count(Vertex) == before
    finally:
        gc.enable()


def test_a_tensor_takes_a_flat_gradient_in_row_major_order(t):
    x = t.TensorXf([[1, 2], [3, 4]])
    jc.enable_grad(x)
    jc.set_grad(x, t.Float(3, 4, 5, 6))
    jc.accum_grad(x, t.Float(10, 20))
    assert x.grad.numpy().tolist() == [[13, 24], [15, 26]]


def test_the_gradient_of_a_tree_keeps_its_enumerations(t):
    kind = enum.IntEnum("Kind", "diffuse mirror").mirror
    assert jc.grad({"kind": kind, "bounces": 3}) == {"kind": kind, "bounces": 0}


def test_a_second_forward_pass_through_a_cleared_product_is_refused(t):
    x, y = t.Float(2), t.Float(3)
    jc.enable_grad(x, y)
    z = jc.sin(x * y)
    jc.forward(x)
    jc.clear_grad(z)
    with pytest.raises(RuntimeError, match="cleared"):
        jc.forward(y)


def test_a_small_gradient_given_to_a_float16_array_is_not_rounded(t):
    x = t.Float(1)
    jc.enable_grad(x)
    jc.set_grad(t.Float16(x), 1e-10)
    assert jc.backward_to(x).item() == pytest.approx(1e-10, rel=1e-6, abs=0)
