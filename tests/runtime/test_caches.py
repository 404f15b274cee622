"""Kernels are compiled once: across values, steps and processes."""

import errno
import json
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitcore as jc
from jitcore.runtime import cache, disk, plans


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Empty caches."""
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_entries", {})
    return tmp_path / "cache"


def compilations(records):
    return sum(not record["cache_hit"] for record in records)


def source_of_kernel(t, launches):
    jc.flush_kernel_cache()
    assert list(t.Float(1, 2) * 3) == [3, 6]
    (record,) = launches()
    return "disk" if record["cache_disk"] else "memory" if record["cache_hit"] else "compiler"


def test_widths_and_addresses_are_no_part_of_a_kernel(t, launches, folder):
    for n in 2, 100, 37:
        assert_array_equal((t.Float(np.arange(n)) * 3).numpy(), np.arange(n) * 3)
    assert compilations(launches()) == 1


def test_changing_numbers_become_arguments_with_the_same_results(t, launches, folder):
    x, k = t.Float(np.linspace(-3, 3, 50)), t.Int32(np.arange(-25, 25))

    def step(i):
        results = (x * (i / 7.1) + 0.3) / (i + 0.5), k // i + k % 5
        jc.eval(results)
        return [result.numpy() for result in results]

    as_arguments = [step(i) for i in range(2, 30)]
    assert compilations(launches()) == 2
    jc.flush_kernel_cache()
    for a, b in zip(step(29), as_arguments[-1]):
        assert_array_equal(a, b)


def test_equal_numbers_share_an_argument_until_they_differ(t, launches, folder):
    x = t.Float(1, 2)
    steps = [(2, 2, 2), (3, 3, 2), (4, 4, 2), (5, 6, 2), (7, 7, 7), (2, 2, 2), (8, 9, 10)]
    for a, b, c in steps:
        assert list((x * a + b) * c + 1) == [(a + b) * c + 1, (2 * a + b) * c + 1]
    assert [not record["cache_hit"] for record in launches()] == [1, 1, 0, 1, 0, 0, 0]


def test_integers_that_change_in_turn_compile_a_bounded_number_of_times(t, launches, folder):
    terms = [5] * 12
    for i in range(24):
        terms[i % 12] += 1
        assert sum(terms, t.Int32(0, 1))[0] == sum(terms)
    assert compilations(launches()) == cache.MAX_COMPILATIONS


def test_the_memory_cache_is_bounded(t, folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 8)
    x, loaded = t.Int32(0, 1), weakref.WeakSet()
    for count in range(1, 13):
        assert sum([x] * count, x)[1] == count + 1
        loaded.update(program.launcher for program in cache.programs())
    assert 0 < len(loaded) == len(cache.programs()) <= 8


def test_a_second_process_compiles_nothing(t, folder):
    script = """if True:
        import json, jitcore as jc
        jc.set_flag(jc.JitFlag.KernelHistory, True)
        total = jc.sum(jc.Float(1, 2, 3) * 2).item()
        print(json.dumps([total, *(k["cache_disk"] for k in jc.kernel_history())]))"""
    environment = os.environ | {"JITCORE_BACKEND": t.name}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in "12"]
    assert [json.loads(run) for run in runs] == [[12, False], [12, True]]


def another_kernels_file(path):
    return next(p for p in path.parent.iterdir() if p != path).read_bytes()


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "garbage": lambda path: path.write_bytes(bytes(range(256)) * 9),
    "foreign": lambda path: path.write_bytes(another_kernels_file(path)),
    "a pickle": lambda path: path.write_bytes(b"cos\nabort\n(tR."),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(t, launches, folder, damage):
    assert source_of_kernel(t, launches) == "compiler"
    (path,) = folder.iterdir()
    jc.eval(t.Float(1, 2) - 3)
    launches()
    DAMAGE[damage](path)
    assert [source_of_kernel(t, launches) for _ in "12"] == ["compiler", "disk"]


def test_a_cache_folder_that_is_a_file_only_costs_compilations(t, launches, folder):
    folder.write_text("mine")
    assert [source_of_kernel(t, launches) for _ in "12"] == ["compiler", "compiler"]
    assert folder.read_text() == "mine"


def test_another_version_shares_no_file(t, launches, folder, monkeypatch):
    assert source_of_kernel(t, launches) == "compiler"
    monkeypatch.setattr(disk, "_generator_version", lambda: b"another")
    assert [source_of_kernel(t, launches) for _ in "12"] == ["compiler", "disk"]


def test_the_cache_is_private_to_its_user(t, launches, folder, monkeypatch):
    assert source_of_kernel(t, launches) == "compiler"
    assert [path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())] == [0, 0]
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert source_of_kernel(t, launches) == "compiler"


def test_a_read_only_cache_is_still_read(t, launches, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    assert source_of_kernel(t, launches) == "compiler"
    with monkeypatch.context() as patch:
        for name in "open", "utime":  # Permissions would not bind the superuser.
            patch.setattr(os, name, refuse)
        assert source_of_kernel(t, launches) == "disk"
        assert list(t.Float(1, 2) - 3) == [-2, -1] and len(os.listdir(folder)) == 1


def test_trimming_passes_over_a_file_that_vanishes_meanwhile(folder, monkeypatch):
    folder.mkdir()
    (folder / "old.kernel").write_text("code")
    monkeypatch.setattr(type(folder), "glob", lambda *_: [folder / "gone", folder / "old.kernel"])
    monkeypatch.setattr(disk, "CAPACITY", 0)
    disk.trim()
    assert not os.listdir(folder)


def test_trimming_removes_the_oldest_kernels_and_nothing_else(folder, monkeypatch):
    folder.mkdir()
    for age, name in enumerate(["new.kernel", "old.kernel", "notes.txt"]):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age, 1000 - age))
    monkeypatch.setattr(disk, "CAPACITY", 150)
    disk.trim()
    assert sorted(path.name for path in folder.iterdir()) == ["new.kernel", "notes.txt"]


def test_history_describes_each_launch_once(t, launches):
    jc.eval(t.Float(1, 2, 3) + 5)
    (record,) = jc.kernel_history()
    assert (record["type"], record["backend"], record["size"]) == (jc.KernelType.JIT, t.backend, 3)
    assert record["ir"] and record["operation_count"] > 0 and record["execution_time"] >= 0
    with jc.scoped_set_flag(jc.JitFlag.KernelHistory, False):
        jc.eval(t.Float(1, 2, 3) + 5)
    assert not jc.kernel_history()


def test_flags_are_scoped_and_per_thread():
    seen = []
    with pytest.raises(ZeroDivisionError), jc.scoped_set_flag(jc.JitFlag.FastMath):
        thread = threading.Thread(target=lambda: seen.append(jc.flag(jc.JitFlag.FastMath)))
        thread.start()
        thread.join()
        seen.append(jc.flag(jc.JitFlag.FastMath))
        raise ZeroDivisionError
    assert [*seen, jc.flag(jc.JitFlag.FastMath)] == [False, True, False]
    with pytest.raises(TypeError, match="JitFlag"):
        jc.set_flag("FastMath", True)


def test_without_contraction_a_product_rounds_before_the_sum(t):
    x = t.Float(np.full(2, 1 + 2**-12))
    with jc.scoped_set_flag(jc.JitFlag.Contract, False):
        traced_without = x * x - 1
    assert traced_without[0] == 2**-11
    launched_without = x * x - 1
    with jc.scoped_set_flag(jc.JitFlag.Contract, False):
        assert launched_without[0] == 2**-11


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_views_with_other_offsets_share_a_plan_and_read_their_own_elements(t):
    values = np.arange(42, dtype=np.float32).reshape(6, 7)
    x = t.TensorXf(values)

    def check(a, b):
        for xp, array in (np, values), (jc, x):
            results.append(xp.roll(array, a, 1) * 3 + xp.roll(array, b, 1))
        assert_array_equal(results.pop(), results.pop())

    results = []
    check(1, 2)
    count = len(plans._plans)
    for shifts in (3, 5), (2, 1), (1, 2), (6, 3):
        check(*shifts)
    assert len(plans._plans) == count
    check(4, 4)
