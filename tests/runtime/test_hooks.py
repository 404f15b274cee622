"""Callbacks around launches."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jitcore as jc
from jitcore.runtime import commands


def fail(record):
    raise ZeroDivisionError


def test_hooks_nest_around_each_launch(t, launches):
    seen, x = [], t.Float(1, 2, 3)

    def note(label):
        return lambda record: seen.append((label, record))

    with jc.launch_hooks.add(note("a"), note("A")), jc.launch_hooks.add(note("b"), note("B")):
        assert len(jc.launch_hooks) == 2
        jc.eval(x + 1)
    jc.eval(x + 2)
    assert "".join(label for label, _ in seen) == "abBA"
    remembered = launches()[0]
    assert remembered.pop("execution_time") >= 0
    assert all(record == remembered for _, record in seen)
    assert (remembered["size"], remembered["backend"]) == (3, t.backend)


def test_replays_and_products_are_seen(t):
    frozen, x = jc.freeze(lambda x: x @ x + 1), t.TensorXf(np.eye(3))
    names = []
    with jc.launch_hooks.add(after=lambda record: names.append(record["name"].split("_")[0])):
        frozen(x), frozen(x)
    assert names == ["matmul"] * 2 and frozen.n_recordings == 1


def test_an_emptied_chain_builds_no_records(t, monkeypatch):
    hook = jc.launch_hooks.add(fail)
    hook.remove(), hook.remove()
    monkeypatch.setattr(commands, "_observe", None)
    assert (t.Float(1, 2) + 1).numpy().tolist() == [2, 3]


def test_a_hook_may_remove_itself_and_launch(t):
    seen, x = [], t.Float(1, 2)
    once = jc.launch_hooks.add(lambda _: once.remove(), lambda _: seen.append("once"))
    with jc.launch_hooks.add(after=lambda _: seen.append((x * 5)[1])):
        jc.eval(x + 1), jc.eval(x + 2)
    assert seen == [10, "once", 10]


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_hook_that_raises_loses_no_write(t, side, frozen):
    def bump(x):
        jc.scatter_add(x, 1, t.UInt32(0, 0, 1))
        jc.eval(x)

    x, bump, depth = t.Float(0, 0, 0), jc.freeze(bump, enabled=frozen), []
    bump(x)
    outer = jc.launch_hooks.add(depth.append, lambda _: depth.pop())
    with outer, jc.launch_hooks.add(**{side: fail}), pytest.raises(ZeroDivisionError):
        bump(x)
    assert x.numpy().tolist() == [4, 2, 0] and not depth


def test_callbacks_are_checked():
    with pytest.raises(TypeError, match="function"):
        jc.launch_hooks.add(3)


def test_nvtx_ranges_name_the_launches(t, launches, monkeypatch):
    events = []
    nvtx = SimpleNamespace(
        push_range=lambda name, domain: events.append(name),
        pop_range=lambda domain: events.append(None),
    )
    monkeypatch.setitem(sys.modules, "nvtx", nvtx)
    with jc.launch_hooks.add_nvtx():
        jc.eval(jc.sum(t.Float(1, 2)))
    assert events == [f"reduce_{launches()[0]['hash'][:8]}", None]
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(ImportError, match="pip install nvtx"):
        jc.launch_hooks.add_nvtx()


def test_the_real_nvtx_package_takes_the_ranges(t):
    pytest.importorskip("nvtx")
    with jc.launch_hooks.add_nvtx():
        assert (t.Float(1, 2) + 1).numpy().tolist() == [2, 3]
