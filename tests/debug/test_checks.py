"""Assertions, formatted text, the log's level and a profiler's marks."""

import logging

import pytest

import jitcore as jc
from jitcore.llvm import Float


def test_assertions_show_the_values():
    x = Float(1, 2)
    jc.assert_allclose(x, [1, 2.000001])
    with pytest.raises(AssertionError, match=r"(?s)note.*actual: \[1, 2\].*desired: \[1, 3\]"):
        jc.assert_allclose(x, Float(1, 3), err_msg="note")
    with jc.scoped_set_flag(jc.JitFlag.Debug):
        jc.assert_false(x > 2)
        with pytest.raises(AssertionError, match=r"got \[2\]"):
            jc.assert_equal(x, 1, "got {}", x)
        with pytest.raises(AssertionError):
            jc.assert_false(True)


def test_format_gives_what_print_writes():
    assert jc.format("{} {y=:.1f}", Float(1, 2), y=Float(3)) == "[1, 2] y=[3.0]"


def test_the_level_is_that_of_the_logger(caplog):
    caplog.set_level(logging.WARNING, "jitcore")
    assert jc.log_level() is jc.LogLevel.Warn
    for level in jc.LogLevel:
        jc.set_log_level(level)
        assert jc.log_level() is level
        assert logging.getLogger("jitcore").isEnabledFor(logging.INFO) == (level >= 3)


def test_marks_reach_nvtx(monkeypatch):
    nvtx, seen = pytest.importorskip("nvtx"), []
    annotate = nvtx.annotate
    monkeypatch.setattr(nvtx, "mark", seen.append)
    monkeypatch.setattr(nvtx, "annotate", lambda text: seen.append(text) or annotate(text))
    with jc.profile_range("step"):
        jc.profile_mark("half")
    assert seen == ["step", "half"]


def test_assert_equal_compares_trees():
    with jc.scoped_set_flag(jc.JitFlag.Debug):
        jc.assert_equal([Float(1, 2), 3], [Float(1, 2), 3])
        with pytest.raises(AssertionError):
            jc.assert_equal({"a": Float(1, 2)}, {"a": Float(1, 3)})
