import logging
import sys
import warnings

import pytest

import jitcore as jc
from jitcore.runtime import diagnostics


def test_the_debug_flag_names_the_line_of_a_bad_access(t):
    x, bad = t.Float(1, 2), t.UInt(0, 7)

    def scatter():
        jc.scatter(y := t.Float(x), 1, bad)
        return y

    first = sys._getframe().f_lineno
    accesses = {
        first - 3: scatter,
        first + 3: lambda: jc.gather(t.Float, x, bad),
        first + 4: lambda: jc.gather(t.Float, x, bad),
        first + 5: lambda: jc.gather(t.UInt, jc.arange(t.UInt, 2), bad),
        first + 6: lambda: jc.scatter_inc(t.UInt(0, 0), bad),
        first + 7: lambda: jc.alloc_local(t.Float, 2, t.Float(0)).read(bad),
        first + 8: lambda: jc.switch(bad, [abs, abs], x),
    }
    with jc.scoped_set_flag(jc.JitFlag.Debug):
        for _ in ("compiled", "from the disk cache"):
            jc.flush_kernel_cache()
            for line, access in accesses.items():
                with pytest.raises(IndexError, match=rf"index 7 .*diagnostics.py:{line}\)"):
                    access().numpy()
    with pytest.raises(IndexError, match=r"size 2$"):
        jc.gather(t.Float, x, bad).numpy()


def test_print_ir_shows_a_kernel_before_and_after_its_passes(native, capsys):
    x = native.Float(1, 2)
    for _ in ("compiled", "cached"):
        with jc.scoped_set_flag(jc.JitFlag.PrintIR):
            jc.eval(x * x + 3)
        before, after = capsys.readouterr().out.split("After its passes")
        assert "mul" in before and "fma" not in before and "fma" in after


def test_compilations_and_disk_hits_are_logged(t, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    with caplog.at_level(logging.DEBUG, "jitcore"):
        for _ in range(2):
            jc.flush_kernel_cache()
            jc.eval(t.Float(1, 2) + 5)
            jc.eval(t.Float(1, 2) + 5)
    events = [text.split()[0] for text in caplog.messages if "kernel" in text]
    assert events == ["compiled", "read"]


def test_the_log_tells_why_a_line_needs_another_kernel(t, caplog):
    x, y = t.Float(1, 2), t.Float(3, 4)
    steps = {
        "the first kernel of this line": lambda: (x - y) * 2,
        "changed (2 to 3), and": lambda: (x - y) * 3,
        "it has 1 more Float32 sqrt": lambda: jc.sqrt(x - y) * 3,
        "1 more Float32 uniform, 1 fewer Float32 load": lambda: (x - jc.opaque(t.Float, 1)) * 3,
        "where an earlier kernel of this line had `%": lambda: x * 3 - y,
    }
    jc.flush_kernel_cache()
    diagnostics._recent.clear()
    with caplog.at_level(logging.DEBUG, "jitcore"):
        for reason, step in steps.items():
            jc.eval(step())
            assert reason in caplog.messages[-1] and f"at {__file__}:" in caplog.messages[-1]


def test_an_unwritable_cache_is_logged_once(t, caplog, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    jc.flush_kernel_cache()
    assert list(t.Float(1, 2) + 5) == [6, 7] and list(t.Float(1, 2) * 5) == [5, 10]
    assert sum("cannot write" in text for text in caplog.messages) == 1


def test_a_line_that_keeps_compiling_is_warned_of_once(t, tmp_path, monkeypatch):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(diagnostics, "TOLERATED_COMPILATIONS", 5)
    monkeypatch.setattr(diagnostics, "_warned", set())
    diagnostics._compilations.clear()
    jc.flush_kernel_cache()

    def run(depth, x):
        for _ in range(depth):
            x = x * x
        jc.eval(x)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(20):
            jc.eval(t.Float(1, 2) * (step + 2.5))  # A changing number is no reason.
        for depth in range(1, 5):  # Nor are different callers of one helper.
            run(depth, t.Float(1, 2))
            run(depth, t.Int(1, 2))
        assert not caught
        for depth in range(1, 9):
            run(depth, t.UInt(1, 2))
    (warning,) = caught
    assert "6 different kernels" in str(warning.message) and warning.filename == __file__
