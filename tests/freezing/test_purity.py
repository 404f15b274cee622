"""Only a call that is known to be pure is replayed. Any other runs as it is, and says why once."""

import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import datetime
import enum
import fractions
import functools
import io
import itertools
import logging
import math
import operator
import os
import pathlib
import queue
import random
import sys
import threading
import time
import types
import typing
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import jitcore as jc
from jitcore.llvm import Float

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@contextlib.contextmanager
def warnings_of_freeze():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def first(frozen, *args):
    return frozen(Float(1, 1), *args)[0]


# State that changes between calls. Each case gives how to read it, and how to set it to a number.


class Settings:
    gain = 0

    def _scaled(self, offset):
        return self.gain + offset

    scaled = functools.partialmethod(_scaled, offset=0)
    seen = property(operator.attrgetter("gain"))

    @functools.singledispatchmethod
    def dispatched(self, _):
        return self.gain

    def __getitem__(self, _):
        return self.gain

    def __float__(self):
        return float(self.gain)

    def __iter__(self):
        yield self.gain

    def __repr__(self):
        return str(self.gain)

    def __array__(self, dtype=None, copy=None):
        return np.array([self.gain], dtype)

    def __getattr__(self, name):
        if name != "alias":
            raise AttributeError(name)
        return self.gain


def of_settings(read):
    def case(_):
        settings = Settings()
        return functools.partial(read, settings), functools.partial(setattr, settings, "gain")

    return case


def held(make, read, put):
    def case(_):
        holder = make()
        return functools.partial(read, holder), functools.partial(put, holder)

    return case


def set_value(member, value):
    member.value[0] = value


def environment(patch):
    return lambda: float(os.environ["GAIN"]), lambda v: patch.setenv("GAIN", str(v))


def module_hook(_):
    module, box = types.ModuleType("settings"), [0]
    module.__getattr__ = lambda name: box[0]
    return lambda: module.anything, functools.partial(operator.setitem, box, 0)


def cleared_cache(size):
    def case(_):
        box = [0]
        cached = functools.lru_cache(size)(lambda: box[0])
        return cached, lambda v: (box.__setitem__(0, v), cached.cache_clear(), cached())

    return case


def builtin(patch):
    patch.setattr("builtins.some_gain", 0, raising=False)
    return lambda: some_gain, lambda v: patch.setattr("builtins.some_gain", v)  # noqa: F821


def descriptor(_):
    box = [0]

    class Field:
        def __get__(self, instance, owner):
            return box[0]

    class Meta(type):
        value = Field()

    kind = Meta("Kind", (), {})
    return lambda: kind.value, functools.partial(operator.setitem, box, 0)


def object_as_key(_):
    keys = [Settings() for _ in range(9)]
    table, box = {key: i for i, key in enumerate(keys)}, [None]
    return lambda: table[box[0]], lambda v: box.__setitem__(0, keys[v])


def set_gain(holder, v):
    holder.gain = v


def set_first(holder, v):
    holder[0] = v


def set_tracked(holder, v):
    jc.enable_grad(x := Float(v))
    holder[0] = x[0]


def rewrite(file, v):
    file.seek(0)
    file.write(str(v))


FOLLOWED = {
    "partialmethod": of_settings(lambda s: s.scaled()),
    "getattr": of_settings(lambda s: getattr(s, "GAIN".lower())),
    "getattr with a default": of_settings(lambda s: getattr(s, "gain", None)),
    "getattr of a call": of_settings(lambda s: getattr(s.__dict__.get("no", s), "GAIN".lower())),
    "vars": of_settings(lambda s: vars(s)["GAIN".lower()]),
    "format": of_settings(lambda s: float("{0.gain}".format(s))),  # noqa: UP030, UP032
    "bound format": of_settings(lambda s, get="{0.gain}".format: float(get(s))),
    "attrgetter": of_settings(lambda s, get=operator.attrgetter("gain"): get(s)),
    "property in C": of_settings(lambda s: s.seen),
    "subscript": of_settings(lambda s: s[0]),
    "float": of_settings(float),
    "iteration": of_settings(sum),
    "repr": of_settings(lambda s: float(f"{s}")),
    "__array__": of_settings(lambda s: Float(np.asarray(s))),
    "__getattr__": of_settings(lambda s: s.alias),
    "copy": of_settings(lambda s: copy.deepcopy(s).gain),
    "module hook": module_hook,
    "cache": cleared_cache(None),
    "bounded cache": cleared_cache(4),
    "descriptor": descriptor,
    "builtin": builtin,
    "value of an enum": held(
        lambda: enum.Enum("Own", {"A": [0]}).A, lambda a: a.value[0], set_value
    ),
    "object as key": object_as_key,
    "text of a namespace": held(SimpleNamespace, lambda s: int(f"{s}"[-2]), set_gain),
    "equal namespaces": held(
        SimpleNamespace, lambda s: 2 + (s == SimpleNamespace(gain=3)), set_gain
    ),
    "attribute of an array": held(lambda: type("Own", (Float,), {})(1), lambda x: x.gain, set_gain),
    "long list": held(lambda: [0] * 50, sum, set_first),
    "UserDict": held(collections.UserDict, lambda d: d[0], set_first),
    "ChainMap": held(collections.ChainMap, lambda d: d[0], set_first),
    "bytearray": held(lambda: bytearray(1), sum, set_first),
    "set": held(set, sum, lambda s, v: (s.clear(), s.add(v))),
    "function attribute": held(lambda: lambda: 0, lambda f: f.gain, set_gain),
    "class attribute": held(lambda: type("Kind", (), {}), lambda kind: kind().gain, set_gain),
}
UNKNOWN = {
    "environment": environment,
    "getenv": lambda patch: (lambda: float(os.getenv("GAIN")), environment(patch)[1]),
    "eval": of_settings(lambda s: eval("s.gain", {"s": s})),
    "ContextVar": held(
        lambda: contextvars.ContextVar("v"), lambda c: c.get(), lambda c, v: c.set(v)
    ),
    "queue": held(queue.Queue, lambda q: q.get(), lambda q, v: q.put(v)),
    "thread-local": held(threading.local, lambda local: local.gain, set_gain),
    "stream": held(io.StringIO, lambda file: float(file.getvalue()), rewrite),
    "tracked element": held(lambda: [0], lambda box: box[0] * 1, set_tracked),
    "object array": held(lambda: np.zeros(1, object), sum, set_first),
    "masked array": held(lambda: np.ma.zeros(1), lambda a: float(a[0]), set_first),
}
EITHER = {
    "singledispatch": of_settings(lambda s: s.dispatched(0)),
    "methodcaller": of_settings(lambda s, f=operator.methodcaller("_scaled", 0): f(s)),
    "proxy": of_settings(lambda s: weakref.proxy(s).gain),
    "globals": lambda patch: (
        lambda: globals()["LATE"],
        lambda v: patch.setitem(globals(), "LATE", v),
    ),
}


@pytest.mark.parametrize("name", FOLLOWED | UNKNOWN | EITHER)
def test_no_state_is_stale(name, monkeypatch):
    read, put = (FOLLOWED | UNKNOWN | EITHER)[name](monkeypatch)
    frozen = jc.freeze(lambda x: x * read())
    with warnings_of_freeze() as caught:
        for value in 2, 2, 2, 2, 3, 3, 2:
            put(value)
            assert first(frozen) == value
    if name not in EITHER:
        assert len(caught) == (name in UNKNOWN), [str(each.message) for each in caught]
        assert frozen.n_cached_recordings == (0 if name in UNKNOWN else 2)


def test_a_file_is_read_in_every_call(tmp_path):
    path = tmp_path / "gain"
    readers = pathlib.Path.read_text, np.loadtxt, lambda path: np.fromfile(path, sep=" ")[0]
    for read in readers:
        frozen = jc.freeze(lambda x, read=read: x * float(read(path)))
        with pytest.warns(RuntimeWarning, match="not known to be pure"):
            for value in 2, 3, 4:
                path.write_text(str(value))
                assert first(frozen) == value


def by_import():
    from time import perf_counter_ns

    return perf_counter_ns()


FRESH = {
    "clock": lambda: time.perf_counter_ns(),
    "clock by import": by_import,
    "clock by name": lambda: getattr(time, "PERF_COUNTER_NS".lower())(),
    "clock as a default": lambda now=time.perf_counter_ns: now(),
    "datetime": lambda: datetime.datetime.now().microsecond,
    "iterator": functools.partial(next, itertools.count()),
    "bound iterator": itertools.count().__next__,
    "generator": functools.partial(next, (i for i in range(99))),
    "random": lambda: random.getrandbits(20),
    "numpy.random": lambda: np.random.randint(1 << 20),
    "new generator": lambda: int(np.random.default_rng().integers(1 << 20)),
    "urandom": lambda: int.from_bytes(os.urandom(3)),
}


@pytest.mark.parametrize("name", FRESH)
def test_what_is_new_each_time_is_fetched_each_time(name):
    source = FRESH[name]
    frozen = jc.freeze(lambda x: x * (source() % (1 << 20)))
    with pytest.warns(RuntimeWarning, match="not known to be pure") as caught:
        assert len({first(frozen) for _ in range(5)}) >= 4
    assert [each.filename for each in caught] == [__file__]


# Effects


def test_counters_lists_and_prints_see_every_call(capsys):
    calls, log, counts, state = 0, [], collections.Counter(), SimpleNamespace(steps=0)

    def count(x):
        nonlocal calls
        calls += 1

    def tally(x):
        state.steps += 1

    effects = {
        "changes calls": count,
        "changes state.steps": tally,
        "changes log": lambda x: log.append(x * 2),
        "changes counts": lambda x: counts.update(["a"]),
        "uses print": lambda x: print("step"),
    }
    for reason, effect in effects.items():
        frozen = jc.freeze(effect, warn_after=5)
        with pytest.warns(RuntimeWarning, match=reason) as caught:
            for _ in range(8):
                frozen(Float(1, 1))
        assert len(caught) == 1
    assert calls == state.steps == len(log) == counts["a"] == 8
    assert capsys.readouterr().out == "step\n" * 8


def test_a_function_that_never_settles_is_recorded_ever_more_rarely():
    frozen, x = jc.freeze(lambda x, i: i), Float(1)
    with pytest.warns(RuntimeWarning, match="because i changes") as caught:
        assert [frozen(x, i) for i in range(400)] == list(range(400))
    assert len(caught) == 1 and frozen.n_recordings < 80


def test_state_that_comes_round_again_is_replayed():
    state = SimpleNamespace(buffers=[Float(1, 2), Float(0, 0)], front=0)

    @jc.freeze
    def step():
        state.buffers[1 - state.front] = state.buffers[state.front] * 2
        state.front = 1 - state.front

    for _ in range(7):
        step()
    assert (state.front, list(state.buffers[1]), step.n_recordings) == (1, [128, 256], 2)


def test_a_logger_counts_only_if_it_speaks(caplog):
    log = logging.getLogger("purity")
    frozen = jc.freeze(lambda x: (log.debug("step"), x + 1)[1])
    assert [first(frozen) for _ in range(3)] == [2] * 3 and frozen.n_cached_recordings == 1
    with caplog.at_level("DEBUG", "purity"), pytest.warns(RuntimeWarning, match="Logger"):
        assert [first(frozen) for _ in range(3)] == [2] * 3
    assert caplog.messages == ["step"] * 3


def test_lines_that_do_not_run_do_not_count(capsys):
    options = {"verbose": False, "folder": pathlib.Path("out")}

    @jc.freeze
    def step(x):
        assert len(x) == 2
        if options["verbose"]:
            print(time.time())
        return x + 1

    assert [first(step) for _ in range(3)] == [2] * 3 and step.n_cached_recordings == 1
    options["verbose"] = True
    with pytest.warns(RuntimeWarning, match="not known to be pure"):
        first(step), first(step)
    assert capsys.readouterr().out.count("\n") == 2


def test_what_only_the_first_call_does_is_no_obstacle():
    state = SimpleNamespace(start=None)

    @jc.freeze
    def step(x):
        if state.start is None:
            state.start = time.time()
        return x + 1

    assert [first(step) for _ in range(4)] == [2] * 4 and step.n_cached_recordings == 1


def test_our_own_effects_are_made_in_every_call(tmp_path):
    net = jc.nn.Linear(1, 1).alloc(jc.llvm.TensorXf)
    path = str(tmp_path / "net")

    def load(x):
        return Float(net.load(path).weights.array)

    with pytest.warns(RuntimeWarning, match="calls Module.load"):
        frozen = jc.freeze(load)
        for value in 1, 2, 3:
            other = copy.deepcopy(net)
            other["weights"] = [[value]]
            other.save(path)
            assert first(frozen) == value
    frozen = jc.freeze(lambda: jc.set_flag(jc.JitFlag.FastMath, True))
    with pytest.warns(RuntimeWarning, match="flag"):
        for _ in range(3):
            with jc.scoped_set_flag(jc.JitFlag.FastMath, False):
                frozen()
                assert jc.flag(jc.JitFlag.FastMath)


def test_a_function_that_reads_back_runs_as_it_is(t):
    frozen = jc.freeze(lambda x: x * x[0] if x[1] > 0 else x)
    with pytest.warns(RuntimeWarning, match="reads an array back"):
        assert [frozen(t.Float(v, v - 2))[0] for v in (3, 4, 2)] == [9, 16, 2]


@pytest.mark.parametrize(
    ("make", "open_up"),
    [
        (lambda x: (x * k for k in (1, 2)), list),
        (lambda x: map(abs, [x]), list),
        (lambda x: zip([x], "a"), lambda pairs: [next(pairs)[0]]),
        (lambda x: lambda: [x], operator.call),
        (lambda x: functools.partial(list, [x]), operator.call),
        (lambda x: {"x": x}.values(), list),
    ],
)
def test_results_that_cannot_be_made_anew_come_from_the_function(make, open_up):
    frozen = jc.freeze(make)
    with pytest.warns(RuntimeWarning, match="returns or stores"):
        assert [open_up(frozen(Float(v, v)))[0][0] for v in (1, 2, 3)] == [1, 2, 3]


def test_mutable_results_are_new_in_every_call():
    @jc.freeze
    def build():
        loop = SimpleNamespace(table=collections.defaultdict(list, a=[1]))
        loop.itself = loop
        return [[], {}, {1}, np.zeros(2), bytearray(1), collections.deque([1], 2), loop]

    results = [build() for _ in range(3)]
    for each in results:
        assert repr(each) == repr(build.__wrapped__()) and each[-1].itself is each[-1]
        each[0].append(1), each[1].update(a=1), each[2].clear(), each[3].fill(1)
        each[4].append(1), each[5].append(2), each[6].table["a"].append(2)
    assert build.n_recordings == 1


def test_host_arrays_in_a_result_keep_their_aliasing():
    same, part = jc.freeze(lambda host: host), jc.freeze(lambda host: host[1:])
    with pytest.warns(RuntimeWarning, match="ndarray"):
        for _ in range(3):
            assert same(host := np.zeros(2)) is host and part(host).base is host


def test_keys_that_are_equal_but_of_other_types_differ():
    kinds = jc.freeze(lambda keys: repr(list(keys)), warn_after=99)
    for make in dict.fromkeys, set, frozenset, lambda keys: {tuple(keys): 0}:
        for key in 2 * [1, 1.0, True, 0.0, -0.0]:
            assert kinds(make([key])) == repr(list(make([key])))


# Pure code


@dataclasses.dataclass(frozen=True, slots=True)
class Ray:
    origin: typing.Any
    scales: list = dataclasses.field(default_factory=lambda: [2])

    def __post_init__(self):
        object.__setattr__(self, "origin", self.origin + 1)


class Hit(typing.NamedTuple):
    t: typing.Any


class Mode(enum.IntEnum):
    FAST = 2


class Base:
    def __init__(self, x):
        self.x = x

    @staticmethod
    def double(x):
        return x * 2

    @functools.cached_property
    def doubled(self):
        return self.double(self.x)


class Derived(Base):
    def __init__(self, x):
        super().__init__(x + 1)


@contextlib.contextmanager
def quietly():
    with jc.suspend_grad(), contextlib.suppress(KeyError):
        yield


@jc.syntax
def halved(x):
    while x > 0.3:
        if x > 0:
            x = x / 2
    return x


def with_inner_syntax(x):
    @jc.syntax
    def outer(x):
        @jc.syntax
        def inner(y):
            if y > 2:
                y = y * x
            return y

        return inner(x)

    return outer(x)


@functools.cache
def taps(dimensions):
    return list(itertools.product(range(2), repeat=dimensions))


def in_context(x):
    with quietly():
        return x + 1


def with_imports(x):
    import math as maths

    from jitcore import sqrt

    return sqrt(x) * maths.pi


class Square(jc.CustomOp):
    def eval(self, x):
        self.x = x
        return x * x

    def backward(self):
        self.set_grad_in("x", 2 * self.x * self.grad_out())


def custom_gradient(x):
    x = Float(x)
    jc.enable_grad(x)
    jc.backward(jc.custom(Square, x))
    return x.grad


def with_slice(x):
    table = jc.zeros(jc.llvm.TensorXf, (2, 2))
    table[0][1] = 5
    return x + table[0].array


TABLE = np.arange(6.0).reshape(2, 3)
SINE = jc.checkpoint(lambda y: jc.sin(y) * y)
GRADIENT = jc.value_and_grad(lambda y: jc.sum(SINE(y)))
PURE = {
    "math": lambda x: x * math.sqrt(math.prod([2, 8])) + math.inf,
    "itertools": lambda x: sum(x * a * b for a, b in itertools.product(range(3), repeat=2)),
    "functools": lambda x: functools.reduce(operator.add, map(functools.partial(pow, x), [1, 2])),
    "builtins": lambda x: (
        x * max(sorted([2, 1], key=abs)) * len(f"{x.shape}") * isinstance(x, Float)
    ),
    "numpy": lambda x: x * Float(np.linalg.norm(TABLE, axis=1)) + float(np.sin(TABLE).mean()),
    "numpy types": lambda x: x * np.finfo(np.float32).eps * np.r_[1, 2].sum() * np.add.reduce([1]),
    "names of numpy": lambda x: x * np.pi + jc.rng(seed=1).random(Float, 2),
    "dataclass": lambda x: dataclasses.replace(Ray(x), scales=[3]).origin * Ray(x).scales[0],
    "named tuple": lambda x: Hit(x)._replace(t=x * 2).t,
    "enum": lambda x: x * Mode.FAST.value * int(Mode(2)),
    "classes": lambda x: Derived(x).doubled,
    "collections": lambda x: x * collections.Counter("aa")["a"] * float(fractions.Fraction(1, 2)),
    "copy": lambda x: copy.copy(x) + copy.deepcopy([x])[0],
    "typing": lambda x: typing.cast(list[Float], [x])[0] + 1,
    "context manager": in_context,
    "imports": with_imports,
    "syntax": halved,
    "inner syntax": with_inner_syntax,
    "nested": jc.freeze(halved),
    "cache": lambda x: x * len(taps(2)),
    "custom op": custom_gradient,
    "value_and_grad": lambda x: jc.value_and_grad(lambda y: jc.sum(y * y * TABLE[0, 1]))(x)[1],
    "checkpoint": lambda x: GRADIENT(x)[1],
    "write to a slice": with_slice,
}


@pytest.mark.parametrize("name", PURE)
def test_pure_code_is_replayed(name):
    function = PURE[name]
    function(Float(1, 1))
    frozen = jc.freeze(function)
    for value in 1, 2, 3:
        assert list(frozen(Float(value, 5))) == list(function(Float(value, 5)))
    assert frozen.n_recordings == frozen.n_cached_recordings == 1


def test_attributes_that_only_our_functions_read_count(t):
    state = Base(t.Float(1, 2))
    state.frame, state.file = 0, io.StringIO()
    width = jc.freeze(lambda: (jc.eval(state), jc.width(state))[1])
    for count in 2, 2, 2, 3, 3:
        state.x, state.frame = jc.zeros(t.Float, count), state.frame + 1
        assert width() == count
    assert width.n_recordings == 2
    copied = jc.freeze(lambda: jc.detach(state))
    for frame in 1, 1, 1, 2, 2:
        state.x, state.frame = t.Float(frame), frame
        result = copied()
        assert (result.x[0], result.frame, result.file) == (frame, frame, state.file)
    assert copied.n_recordings == 2


def test_asking_for_one_attribute_leaves_the_others_out():
    state = Base(2)
    state.file = io.StringIO()
    frozen = jc.freeze(lambda x: x * getattr(state, "gain", 1) * hasattr(state.x, "real"))
    for state.frame in range(3):
        assert first(frozen) == 1
    state.gain = 3
    assert first(frozen) == 3 and frozen.n_cached_recordings == 2


def test_constants_are_taken_on_trust():
    table, log = np.ones(2), logging.getLogger("purity")
    cases = {
        "function": (lambda x: x * bool(time.time()), [time.time]),
        "module": (lambda x: x * bool(time.time()), [time]),
        "object": (lambda x: x * ("NO SUCH THING" not in os.environ), [os.environ]),
        "method": (lambda x: (log.isEnabledFor(0), x * 1)[1], [log.isEnabledFor]),
        "own function": (lambda x: x * bool(by_import()), [by_import]),
        "of a callee": (jc.freeze(lambda x: x * bool(by_import()), constants=[by_import]), []),
        "array": (lambda x: x * Float(table), [table]),
    }
    for function, constants in cases.values():
        frozen = jc.freeze(function, constants=constants)
        assert [first(frozen) for _ in range(3)] == [1] * 3
        assert frozen.n_recordings == frozen.n_cached_recordings == 1
    with pytest.raises(TypeError, match="expected a list"):
        jc.freeze(abs, constants=table)


def test_a_constant_excuses_nothing_else():
    state, gain = Base(2), functools.singledispatch(lambda _: 0)
    gain.register(int, lambda _, state=state: state.x)
    frozen = jc.freeze(lambda x: x * gain(0) * bool(time.time()), constants=[time.time])
    with warnings_of_freeze():
        for state.x in 6 * [2] + [3]:
            assert first(frozen) == state.x


def test_the_result_of_state_fn_counts_in_full(monkeypatch):
    version = Base(0)
    frozen = jc.freeze(
        lambda x: x * float(os.environ["GAIN"]), constants=[os.environ], state_fn=lambda _: version
    )
    for version.x in 2, 2, 3, 3:
        monkeypatch.setenv("GAIN", str(version.x))
        assert first(frozen) == version.x
    assert frozen.n_cached_recordings == 2


# Other tools


def test_a_tracer_and_a_profiler_go_on_seeing_everything():
    def step(x, impure):
        y = x + 1
        if impure:
            time.time()
        return y

    def tracer(frame, event, arg):
        if frame.f_code is step.__code__:
            events.append((event, frame.f_lineno - step.__code__.co_firstlineno))
            return tracer

    frozen, events, before = jc.freeze(step), [], sys.gettrace()
    sys.settrace(tracer)
    try:
        with cProfile.Profile() as profile:
            assert [first(frozen, False) for _ in range(3)] == [2] * 3
        assert sys.gettrace() is tracer
        assert events == [("call", 0), ("line", 1), ("line", 2), ("line", 4), ("return", 4)]
        with pytest.warns(RuntimeWarning, match="time.time"):
            first(frozen, True), first(frozen, True)
    finally:
        sys.settrace(before)
    assert [entry.callcount for entry in profile.getstats() if entry.code is step.__code__] == [1]


def test_a_call_from_which_a_debugger_takes_over_is_not_kept():
    before, stop = sys.gettrace(), functools.partial(sys.settrace, None)
    frozen = jc.freeze(lambda x: (stop(), x + 1)[1], constants=[stop])
    try:
        assert first(frozen) == 2 and frozen.n_cached_recordings == 0
    finally:
        sys.settrace(before)
