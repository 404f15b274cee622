"""Whatever holds arrays is a tree: to evaluation, to derivatives and to control flow alike."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

import jitcore as jc
from jitcore import trees


class Plain:
    def __init__(self, x):
        self.name, self.x = "plain", x


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass
class Extended:
    size: int = 3

    def holding(self, x):
        self.x = x
        return self


class Tagged(list):
    def holding(self, x):
        self.x = x
        return self


def attribute(make):
    return make, lambda box: box.x, lambda box, x: setattr(box, "x", x)


def item(make, key):
    return make, lambda box: box[key], lambda box, x: box.__setitem__(key, x)


MUTABLE = {
    "object": attribute(Plain),
    "slots": attribute(Slotted),
    "namespace": attribute(lambda x: types.SimpleNamespace(x=x)),
    "extra attribute": attribute(lambda x: Extended().holding(x)),
    "attribute of a list": attribute(lambda x: Tagged([1]).holding(x)),
    "deque": item(lambda x: collections.deque([x], maxlen=2), 0),
    "UserDict": item(lambda x: collections.UserDict(x=x), "x"),
    "ChainMap": item(lambda x: collections.ChainMap({"x": x}), "x"),
    "defaultdict": item(lambda x: collections.defaultdict(list, x=x), "x"),
}
BOXES = MUTABLE | {
    "proxy": item(lambda x: types.MappingProxyType({"x": x}), "x"),
    "values": (lambda x: {"x": x}.values(), lambda box: next(iter(box)), None),
    "nested": (lambda x: Plain([{"a": Slotted((x,))}]), lambda box: box.x[0]["a"].x[0], None),
}


@pytest.mark.parametrize("name", BOXES)
def test_the_arrays_in_any_holder_are_evaluated_and_differentiated(name):
    make, get, _ = BOXES[name]
    x = jc.llvm.Float(1, 2) * 2
    box = make(x)
    assert jc.eval(box) and not jc.eval(x) and jc.width(box) == 2
    jc.enable_grad(box)
    jc.backward(x * x)
    assert list(get(jc.grad(box))) == [4, 8]
    assert not jc.grad_enabled(jc.detach(box)) and get(box) is x and jc.grad_enabled(x)
    jc.set_grad(box, 3)
    assert list(x.grad) == [3, 3]


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
@pytest.mark.parametrize("name", MUTABLE)
def test_any_holder_is_state_of_a_loop(name, mode):
    make, get, put = MUTABLE[name]
    box, limit = make(jc.llvm.Float(1, 1, 1)), jc.llvm.UInt32(0, 1, 3)

    def body(i, box):
        put(box, get(box) * 2)
        return i + 1, box

    _, result = jc.while_loop((limit * 0, box), lambda i, _: i < limit, body, mode=mode)
    assert result is box and list(get(box)) == [1, 2, 8]


def test_syntax_chooses_between_new_objects_and_carries_them(t):
    @jc.syntax
    def run(n):
        if n > 1:  # noqa: SIM108
            box = Plain(t.Float(1))
        else:
            box = Plain(t.Float(5))
        recent = collections.deque([t.Float(0), t.Float(0)], maxlen=2)
        while n > 0:
            recent.append(box.x)
            box, n = Plain(box.x * 2), n - 1
        return box.x, recent[0]

    assert [list(x) for x in run(t.UInt32(0, 1, 3))] == [[5, 10, 8], [0, 0, 2]]


def test_an_iterable_is_reduced_over_its_items():
    class Twice(Plain):
        def __iter__(self):
            return iter([self.x, self.x])

    box = Twice(jc.llvm.Float(3))
    jc.enable_grad(box)
    jc.backward(jc.sum(box))
    assert list(jc.grad(box).x) == [2]


def test_a_copy_keeps_cycles_and_shares_what_holds_no_array():
    parent = Plain(jc.llvm.Float(1))
    parent.child, parent.notes = Plain(jc.llvm.Float(2)), ["a"]
    parent.child.parent = parent
    parent.net = jc.nn.Linear(1, 1).alloc(jc.llvm.TensorXf)
    parent.net._owner = parent
    jc.enable_grad(parent)
    copy = jc.detach(parent)
    assert copy.child.parent is copy is copy.net._owner and copy.notes is parent.notes
    assert jc.grad_enabled(parent.net.weights) and not jc.grad_enabled(copy)
    assert jc.detach(idle := Plain(1)) is idle
    del parent.child, parent.net, copy.child, copy.net


def test_a_copy_computes_its_cached_properties_anew():
    class Cached(Plain):
        @functools.cached_property
        def double(self):
            return self.x * 2

    box = Cached(jc.llvm.Float(1))
    assert box.double[0] == 2 and jc.zeros_like(box).double[0] == 0


def test_a_walk_finds_and_undoes_what_a_function_rebinds():
    total, box = 1, Plain([2, 3])

    def body(step=functools.partial(lambda box: box.x.pop(), box)):  # noqa: B008
        nonlocal total
        total += step()

    before = list(trees.walk(body, trees.is_reachable, "body"))
    body()
    rebound = [place for place in before if place.get() is not place.value]
    assert [place.label for place in rebound] == ["body.total", "body.__defaults__[0].args[0].x[1]"]
    for place in rebound:
        place.set(place.value)
    assert (total, box.x) == (1, [2, 3])


def test_replacing_copies_only_the_way_to_a_change():
    shared = Plain(1.5)
    root = Plain((shared, [shared], Plain("same")))
    new = trees.replaced(root, lambda x: x * 2, float)
    assert new.x[0] is new.x[1][0] and new.x[2] is root.x[2]
    assert (new.x[0].x, shared.x) == (3, 1.5)


def test_an_iterable_takes_gradients_and_tangents():
    class Items(Plain):
        def __iter__(self):
            return iter([self.x])

    box, ones = Items(jc.llvm.Float(3)), Items(jc.llvm.Float(1))
    assert jc.jvp(lambda box: box.x**2, (box,), (ones,))[1].item() == 6
    jc.enable_grad(box)
    jc.set_grad(box, ones)
    assert box.x.grad.item() == 1


@pytest.mark.parametrize("tree", [iter, lambda xs: np.fromiter(xs, object)])
def test_iterators_and_numpy_arrays_of_arrays_are_trees(tree):
    xs = [jc.llvm.Float(1, 2) * 2, jc.llvm.Float(1, 2, 3) * 2]
    jc.eval(tree(xs))
    assert xs[1].state is jc.VarState.Evaluated
    jc.enable_grad(tree(xs))
    jc.backward(tree([x * x for x in xs]))
    assert [list(g) for g in jc.grad(tree(xs))] == [[4, 8], [4, 8, 12]]
    assert not jc.grad_enabled(jc.detach(tree(xs)))
