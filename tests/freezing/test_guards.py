"""A frozen function that has settled on one recording still notices every change."""

import copy
import dataclasses
import enum
import gc
import sys
import types
import warnings
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import jitcore as jc
from jitcore.freezing import frozen

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GAIN = 2.0


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int = 1000


class Base:
    bias = 3


class Model(Base):
    def __init__(self):
        self.items, self.table, self.inner = [1, 2], {"a": 1, "b": 5}, Slotted()
        self.host, self.zero, self.spare = np.ones(2), 0.0, [1, 2]

    def value(self):
        alias = self.items is self.spare
        listed = sum(self.items) + next(iter(self.table.values())) + self.inner.size
        return float(listed + alias + self.bias + self.host[1] + np.copysign(1, self.zero) + part())


def part(a=1, *, b=1):
    return a * b * GAIN


CHANGES = {
    "element": lambda m, _: m.items.__setitem__(1, 7),
    "length": lambda m, _: m.items.append(7),
    "alias": lambda m, _: setattr(m, "spare", m.items),
    "order": lambda m, _: m.table.update(a=m.table.pop("a")),
    "slot": lambda m, _: setattr(m.inner, "size", 1001),
    "ndarray": lambda m, _: m.host.fill(4),
    "sign": lambda m, _: setattr(m, "zero", -0.0),
    "shadow": lambda m, _: setattr(m, "bias", 9),
    "base": lambda _, patch: patch.setattr(Base, "bias", 9),
    "override": lambda _, patch: patch.setattr(Model, "bias", 9, raising=False),
    "method": lambda _, patch: patch.setattr(Model, "value", lambda self: 0.5),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
    "default": lambda _, patch: patch.setattr(part, "__defaults__", (5,)),
    "keyword": lambda _, patch: patch.setitem(part.__kwdefaults__, "b", 5),
    "code": lambda _, patch: patch.setattr(part, "__code__", (lambda a, *, b: 50).__code__),
}


def settle(call):
    for _ in range(5):
        call()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_many_replays_records_again(t, change, monkeypatch):
    model, x = Model(), t.Float(0, 1)
    shifted = jc.freeze(lambda x: x + model.value())
    settle(lambda: shifted(x))
    before = model.value()
    CHANGES[change](model, monkeypatch)
    assert model.value() != before
    assert list(shifted(x)) == [model.value(), model.value() + 1]


def test_other_arrays_closures_and_flags_are_noticed(t):
    x, y, offset = t.Float(1, 2), t.Float(3, 4), 0
    add = jc.freeze(lambda a, b: a + b + offset)
    for a, b in (x, x), (t.Float(1, 2, 3), t.Float(1)), (t.Int32(1, 2), y), (y, x):
        settle(lambda: add(x, y))
        assert list(add(a, b)) == list(a + b)
    offset = 1
    settle(lambda: add(x, y))
    assert list(add(x, y)) == [5, 7]
    count = add.n_recordings
    with jc.scoped_set_flag(jc.JitFlag.FastMath):
        add(x, y)
    assert add.n_recordings == count + 1


def test_a_settled_call_records_nothing_and_holds_no_array(t, monkeypatch):
    model = Model()
    shifted = jc.freeze(lambda x: x + model.value())
    settle(lambda: shifted(t.Float(0, 1)))
    monkeypatch.setattr(frozen, "record", None)
    x = t.Float(1, 2)
    assert list(shifted(x)) == [model.value() + 1, model.value() + 2]
    weak = weakref.ref(x)
    del x
    gc.collect()
    assert weak() is None


def test_calls_that_alternate_each_keep_a_guard(t, monkeypatch):
    scale = jc.freeze(lambda x, k=1: x * k)
    x, y = t.Float(1, 2), t.Float(1, 2, 3)
    settle(lambda: (scale(x), scale(y), scale(x, 2), scale(x, k=3)))
    monkeypatch.setattr(frozen, "record", None)
    assert [z[-1] for z in (scale(x, k=3), scale(y), scale(x, 2), scale(x))] == [6, 3, 4, 2]


class Buildable:
    @classmethod
    def by_base(cls):
        return cls().factor


class Scaled(Buildable):
    def __init__(self):
        self.factor = GAIN

    def kept(self):
        return self.factor

    def by_type(self):
        return type(self)().factor

    @classmethod
    def by_class(cls):
        return cls().factor


@pytest.mark.parametrize(
    ("read", "recordings"),
    [
        (lambda s: s.kept(), 1),
        (lambda s: s.by_type(), 2),
        (lambda s: s.by_class(), 2),
        (lambda s: s.by_base(), 2),
        (lambda s: s.__class__().factor, 2),
        (lambda s: Scaled().factor, 2),
    ],
)
def test_what_a_constructor_reads_counts_if_it_can_run(t, read, recordings, monkeypatch):
    instance = Scaled()
    scale = jc.freeze(lambda x: x * read(instance))
    settle(lambda: scale(t.Float(1)))
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert scale(t.Float(1))[0] == read(instance)
    assert scale.n_recordings == recordings


class Ray(NamedTuple):
    length: float

    def scaled(self):
        return self.length * GAIN


class Unit(enum.Enum):
    METRE = 1

    def scaled(self):
        return GAIN


class Options(dict):
    pass


def by_import(_):
    from jitcore_test_settings import factor

    return factor


def by_pattern(state):
    match state.plain:
        case Scaled(factor=found):
            return found


READS = {
    "a method of a named tuple": lambda state: state.ray.scaled(),
    "a method of an enum": lambda state: state.unit.scaled(),
    "an attribute of a dict": lambda state: state.options.factor,
    "a weak reference": lambda state: state.weak().factor,
    "a copy": lambda state: copy.copy(state.plain),
    "an import": by_import,
    "a class pattern": by_pattern,
}


@pytest.mark.parametrize("way", READS)
def test_state_that_is_read_in_a_roundabout_way_counts(t, way, monkeypatch):
    plain, options, module = Scaled(), Options(), types.ModuleType("jitcore_test_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    state = types.SimpleNamespace(
        ray=Ray(1), unit=Unit.METRE, options=options, plain=plain, weak=weakref.ref(plain)
    )
    read = READS[way]
    frozen_read = jc.freeze(lambda x: (x + 1, read(state)))
    for gain in 2.0, 5.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        plain.factor = options.factor = module.factor = gain
        for _ in range(5):
            _, found = frozen_read(t.Float(1))
            assert getattr(found, "factor", found) == gain
    assert frozen_read.n_recordings == 2


@pytest.mark.parametrize("decorate", [jc.freeze, jc.fragment])
def test_new_arrays_follow_the_default_back_end(decorate):
    function, before = decorate(lambda x: (x + 1, jc.arange(jc.Float, 2))), jc.Float
    x = jc.Float(1, 2)
    try:
        for name in "reference", "reference", "llvm", "reference":
            jc.set_backend(name)
            assert type(function(x)[1]) is jc.Float
    finally:
        jc.set_backend(jc.backend_v(before))


@pytest.mark.parametrize("decorate", [jc.freeze, jc.fragment])
@pytest.mark.parametrize(("reduces", "expected"), [(False, 12), (True, 4)])
def test_writes_count_alike_in_a_loop_whose_lanes_agree(t, decorate, reduces, expected):
    warnings.filterwarnings("ignore", "the fragment")

    @decorate
    def step(count, x):
        jc.scatter_add(count, t.UInt32(1), t.UInt32(0))
        return x + jc.sum(x) if reduces else x * 2

    for _ in range(2):
        count, state = jc.zeros(t.UInt32, 2), (t.UInt32(0), t.Float(1, 2, 3))
        jc.while_loop(
            state,
            lambda i, x: i < 4,
            lambda i, x, count=count: (i + 1, step(count, x)),
            mode="evaluated",
        )
        assert count[0] == expected


def test_a_function_may_be_named_like_the_option(t):
    def state_fn(x):
        return x + 1

    function, x = jc.freeze(state_fn), t.Float(1, 2)
    assert [function(x)[0] for _ in range(3)] == [2, 2, 2] and function.n_recordings == 1
