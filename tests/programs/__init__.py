"""Generated programs, which every back end must run as eager NumPy does.

`generator.generate(seed)` makes one, and `check(program, types)` compares a back end's run with
NumPy's. `tools/fuzz.py` does that at length.
"""

import contextlib
import warnings
from unittest import mock

import numpy as np

import jitcore as jc
from jitcore.autodiff import compaction, segments
from jitcore.backends.interface import Device
from jitcore.backends.llvm import launcher
from jitcore.backends.llvm.device import LLVMDevice
from jitcore.runtime import planning
from tests.programs.interpreter import Interpreter
from tests.programs.machines import Eager, Traced

_TOLERANCES = {"float32": 2e-4, "float64": 1e-10}


@contextlib.contextmanager
def _settings(program):
    """All that decides how a program is compiled and run, so that a failure can be repeated."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jc.scoped_set_flag(jc.JitFlag.Contract, program.contract))
        stack.callback(jc.set_thread_count, jc.thread_count())
        jc.set_thread_count(program.threads)
        if program.threads > 1:
            stack.enter_context(mock.patch.object(launcher, "_CHUNK_COST", 1))
        if program.hasty:
            stack.enter_context(mock.patch.multiple(segments, MIN_SEGMENT=1, MIN_STEP=1))
            stack.enter_context(mock.patch.object(compaction, "MIN_VERTICES", 1))
            stack.enter_context(mock.patch.multiple(planning, _FEW_KERNELS=0, _MAX_DEPTH=1))
        for device in Device, LLVMDevice:  # Or the GPU's assembler would refuse a CPU's kernel.
            stack.enter_context(mock.patch.object(device, "logged_reads", 256))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "the fragment")  # Some blocks cannot be traced once.
        jc.flush_kernel_cache()
        stack.callback(jc.flush_kernel_cache)
        yield


def _compare(got, want, label):
    if got.dtype == want.dtype and got.tobytes() == want.tobytes():
        return
    assert got.dtype == want.dtype, label
    if want.dtype.name == "bfloat16":  # NumPy's tests do not know its NaN.
        got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want, label, strict=True)
    if want.dtype.kind == "f":
        np.testing.assert_array_equal(*(np.signbit(x[want == 0]) for x in (got, want)), label)


def _compare_roughly(got, want, label):
    tolerance = _TOLERANCES[want.dtype.name] * (1 + np.abs(want).max(initial=0))
    np.testing.assert_allclose(got, want, 0, tolerance, False, label, strict=True)


def check(program, types):
    """Raise AssertionError unless the array types of a back end compute what NumPy does."""
    with _settings(program):
        for run in range(program.runs):
            with np.errstate(all="ignore"):
                wanted_values, wanted_slopes = Interpreter(program, Eager(), run).run()
            values, slopes = Interpreter(program, Traced(types), run).run()
            for position, pair in enumerate(zip(values, wanted_values, strict=True)):
                _compare(*pair, f"read-back {position}")
            for position, pair in enumerate(zip(slopes, wanted_slopes, strict=True)):
                _compare_roughly(*pair, f"derivative {position}")
