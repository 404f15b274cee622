import dataclasses
import io
import sys

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop
from jitcore.debug import printing
from jitcore.runtime import commands


@pytest.fixture
def debug():
    with jc.scoped_set_flag(jc.JitFlag.Debug):
        yield


def printed(*args, **kwargs):
    jc.print(*args, file=(file := io.StringIO()), end="", **kwargs)
    jc.eval()
    return file.getvalue()


def count_up(start, stop, visit, **options):
    def body(i):
        visit(i)
        return (i + 1,)

    return jc.while_loop((start,), lambda i: i < stop, body, **options)[0]


def test_reprs_list_the_lanes(t):
    assert repr(t.Float(1, 2.5, -0.0, jc.inf)) == "[1, 2.5, -0, inf]"
    assert repr(t.Bool(True, False)) == "[True, False]" and repr(t.Float()) == "[]"
    assert repr(t.UInt64(2**64 - 1)) == f"[{2**64 - 1}]"
    assert repr(t.TensorXf(3)) == "3" and repr(t.TensorXf(np.zeros((2, 0)))) == "[[],\n []]"
    assert repr(t.Matrix2f(1, 2, 3, 4)) == "[[[1, 2],\n  [3, 4]]]"
    assert repr(t.ArrayXf()) == "[]"
    assert f"{t.Float(0.5):.2f} {t.Float(1, 2):.1f} {t.Int(1)}" == "0.50 [1.0, 2.0] [1]"


def test_the_repr_of_a_huge_array_reads_only_its_ends(t, monkeypatch):
    counts, download = [], commands.download
    monkeypatch.setattr(commands, "download", lambda *a: (counts.append(a[-1]), download(*a))[1])
    x = jc.arange(t.Int, 10**6)
    assert repr(x) == "[0, 1, 2, .. 999994 skipped .., 999997, 999998, 999999]"
    assert repr(t.Array2i(x, 7)).endswith(
        ".. 999994 skipped ..,\n [999997, 7],\n [999998, 7],\n [999999, 7]]"
    )
    assert repr(t.TensorXi(x, (1000, 1000))).endswith("994 skipped .., 999997, 999998, 999999]]")
    assert sum(counts) < 100


def test_symbolic_values_have_reprs(t):
    seen = []

    def visit(i):
        kinds = i, t.Array2u(i, 1), t.TensorXu(i), coop.CoopVec(i, i)
        seen.extend(map(repr, kinds))

    count_up(t.UInt(0, 1), 2, visit)
    assert all("symbolic" in text for text in seen[:3]) and "CoopVec" in seen[3]


def test_print_formats_arrays_and_trees(t):
    @dataclasses.dataclass
    class Ray:
        t: object
        name: str

    x = t.Float(1, -2, 3)
    assert printed(x) == "[1, -2, 3]"
    assert printed("{} {y=} {{{}}} {:.1f}", "a", 2, x, y=x) == "a y=[1, -2, 3] {2} [1.0, -2.0, 3.0]"
    assert printed("{1} {0!r}", "a", [1, 2]) == "[1, 2] 'a'"
    assert printed({"r": [Ray(x, "a")]}) == "{'r': [Ray(t=[1, -2, 3], name='a')]}"
    assert printed(coop.CoopVec(t.Float(1, 2), 5)) == "[[1, 5],\n [2, 5]]"
    layer = jc.nn.Linear(2, 1).alloc(t.TensorXf)
    assert printed(layer) == repr(layer)
    assert "skipped" not in printed(jc.arange(t.Int, 30), limit=30)
    with pytest.raises(ValueError, match=r"no argument for \{z\}"):
        jc.print("{z}", x)


@pytest.mark.parametrize("mode", ["auto", "symbolic"])
def test_print_shows_the_active_lanes(t, mode):
    x = t.Float16(1, -2, 3)
    found = printed("{} {} {} {thread_id}", x, t.Int8(7), t.Int(4, 5), active=x > 0, mode=mode)
    assert found == "[1, 3] [7, 7] [4, 5] [0, 2]"
    assert printed(x, active=x > 9, mode=mode) == printed(x, active=False, mode=mode) == ""
    assert printed(x < 0, mode=mode) == "[False, True, False]"


def test_a_symbolic_print_waits_for_the_next_evaluation_though_nothing_else_is_alive(t, capsys):
    count_up(t.UInt(0, 1, 2), 3, lambda i: jc.print("{thread_id} {i=}", i=i))
    assert capsys.readouterr().out == ""
    jc.print("later")
    assert capsys.readouterr().out == "[0, 0, 0, 1, 1, 2] i=[0, 1, 2, 1, 2, 2]\nlater\n"
    jc.eval()
    assert capsys.readouterr().out == ""


def test_prints_follow_nested_branches_and_run_once(t, capsys):
    @jc.syntax
    def walk(i, table):
        while i < 3:
            if i == 1:
                jc.print("{} of {}", t.Array2u(i, 9), table)
            elif i == 7:
                jc.print("never")
            i += 1
        return i

    result = walk(t.UInt(1, 2), t.Int(4, 5, 6))
    assert list(result + 1) == [4, 4] and list(result * 2) == [6, 6]
    assert capsys.readouterr().out == "[[1, 9]] of [4, 5, 6]\n"


def test_a_print_does_not_widen_a_loop_of_one_lane(t, capsys):
    table = t.Int(4, 5, 6)
    assert list(count_up(t.UInt(0), 2, lambda i: jc.print("{} {}", i, table))) == [2]
    assert capsys.readouterr().out == "[0, 1] [4, 5, 6]\n"


def test_an_evaluated_loop_prints_its_active_lanes(t, capsys):
    count_up(t.UInt(0, 1), 2, jc.print, mode="evaluated")
    assert capsys.readouterr().out == "[0, 1]\n[1]\n"


def test_a_loop_that_prints_has_a_derivative(t, capsys):
    def body(i, y):
        jc.print(y)
        return i + 1, y * y

    x = t.Float(2, 3)
    jc.enable_grad(x)
    _, y = jc.while_loop((t.UInt(0, 0), x), lambda i, y: i < 2, body, max_iterations=2)
    jc.backward(y)
    assert list(x.grad) == [32, 108]
    assert capsys.readouterr().out == "[2, 4, 3, 9]\n"


def test_a_failed_trace_prints_nothing(t, capsys):
    with pytest.raises(ZeroDivisionError):
        count_up(t.UInt(0, 1), 2, lambda i: (jc.print(i), 1 / 0))
    jc.eval()
    assert capsys.readouterr().out == ""


def test_a_print_that_overflows_warns(t, monkeypatch):
    monkeypatch.setattr(printing, "CAPACITY", 4)
    with pytest.warns(RuntimeWarning, match="kept 4 of its 100"):
        assert printed(jc.full(t.Int, 1, 100), mode="symbolic", limit=4) == "[1, 1, 1, 1]"


def test_a_print_appears_before_the_fault_that_it_explains(t, capsys):
    table = t.Float(1, 2)
    count_up(t.UInt(2), 3, lambda i: jc.print("{} {}", i, jc.gather(t.Float, table, i)))
    jc.eval()
    assert capsys.readouterr().out == "[2] [0]\n"
    with pytest.raises(IndexError):
        jc.sync_thread()


def test_a_frozen_function_prints_in_every_call(t, capsys):
    frozen = jc.freeze(lambda x: jc.print("{}", x + 1))
    with pytest.warns(RuntimeWarning, match="print"):
        for start in range(3):
            frozen(t.UInt(start, 1))
    assert capsys.readouterr().out.splitlines() == ["[1, 2]", "[2, 2]", "[3, 2]"]


def test_assertions_cost_nothing_without_the_debug_flag(t, launches):
    jc.assert_true(t.Float(1, -1) > 0)
    assert not jc.eval() and not launches()


def test_an_assertion_lists_the_lanes_that_fail(t, debug):
    x = t.Float(1, -4, -2)
    jc.assert_true(x < 9)
    jc.assert_true(True)
    for condition in x > 0, t.Array2f(x, 1) > 0, t.TensorXf(x) > 0:
        with pytest.raises(AssertionError, match=r"failure: negative \[-4, -2\]$"):
            jc.assert_true(condition, "negative {}", x)
    with pytest.raises(AssertionError, match="failure!"):
        jc.assert_true(False)


def test_a_symbolic_assertion_fails_in_the_next_evaluation(t, debug):
    count_up(t.UInt(0, 5), 3, lambda i: jc.assert_true(i < 3))
    jc.eval()
    line = sys._getframe().f_lineno + 1
    count_up(t.UInt(0, 5), 3, lambda i: jc.assert_true(i < 2, "{i=}", i=i))
    with pytest.raises(AssertionError, match=rf"i=\[2\] .*test_printing.py:{line}"):
        jc.eval()
    jc.eval()


def test_a_replay_checks_assertions(t, debug):
    @jc.freeze
    def root(x):
        jc.assert_true(x >= 0, "negative")
        return count_up(t.UInt(abs(x)), 3, lambda i: jc.assert_true(i != 0, "zero"))

    assert list(root(t.Float(1, 4))) == [3, 4]
    with pytest.raises(AssertionError, match="negative"):
        root(t.Float(4, -9)).numpy()
    with pytest.raises(AssertionError, match=r"zero .*test_printing"):
        root(t.Float(0, 4)).numpy()
    assert root.n_recordings == 1
