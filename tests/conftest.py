"""Fixtures: every back end in turn, a private kernel cache, and a leak check after each test."""

import contextlib
import gc
import os
import sys
import tempfile
import time
from types import SimpleNamespace

import hypothesis
import pytest

os.environ["JITCORE_VERIFY"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="jitcore-tests-")
os.environ["JITCORE_CACHE_DIR"] = _cache.name

import jitcore as jc  # noqa: E402
from jitcore.backends import devices  # noqa: E402
from jitcore.catalog import types_of  # noqa: E402
from jitcore.ops import fragments  # noqa: E402
from jitcore.runtime import commands  # noqa: E402
from jitcore.tracing import node, regions  # noqa: E402
from tests.assembling import assemble_for_the_gpu, assembling, compiled  # noqa: E402, F401
from tests.ptx import selection  # noqa: E402
from tests.ptx.table import Exhausted  # noqa: E402

CAN_SIMULATE = sys.platform == "linux"
if CAN_SIMULATE:
    from tests.ptx.device import install, simulated

    if model := os.environ.get("JITCORE_TEST_GPU"):
        install(model)
else:
    collect_ignore = ["ptx"]

hypothesis.settings.register_profile(
    "jitcore",
    deadline=None,
    database=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jitcore")

BACKENDS = {
    "reference": jc.JitBackend.Reference,
    "llvm": jc.JitBackend.LLVM,
    "cuda": jc.JitBackend.CUDA,
}


def _types(request):
    """Where there is no GPU, some tests get a simulated one."""
    name, backend = request.param, BACKENDS[request.param]
    with contextlib.ExitStack() as stack:
        if not jc.has_backend(backend):
            model = name == "cuda" and CAN_SIMULATE and selection.model_for(request.node.nodeid)
            if not model:
                pytest.skip(f"no {name} back end on this machine")
            driver = stack.enter_context(simulated(model, selection.ALLOWANCE))
            stack.enter_context(assembling(driver))
            request.node.add_report_section("setup", "GPU", f"simulated {model}")
        yield SimpleNamespace(backend=backend, name=name, **types_of(backend))


@pytest.fixture(params=BACKENDS)
def t(request):
    """The array types of each back end in turn: `t.Float`, `t.TensorXf`, ..."""
    yield from _types(request)


@pytest.fixture(params=["llvm", "cuda"])
def native(request):
    """Like `t`, for the back ends that generate code."""
    yield from _types(request)


@pytest.fixture(params=["symbolic", "evaluated"])
def mode(request):
    """Each mode in turn, as the default of all control flow."""
    flags = jc.JitFlag.SymbolicLoops, jc.JitFlag.SymbolicConditionals, jc.JitFlag.SymbolicCalls
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.enter_context(jc.scoped_set_flag(flag, request.param == "symbolic"))
        yield request.param


@pytest.fixture
def launches():
    """A function that gives the traced kernels launched since it was last called."""
    jc.kernel_history_clear()
    with jc.scoped_set_flag(jc.JitFlag.KernelHistory):
        yield lambda *types: jc.kernel_history(types or [jc.KernelType.JIT])
    jc.kernel_history_clear()


def _alive():
    node.forget_literals()
    commands.constants.clear()
    fragments.forget()
    nodes = sum(type(x) is node.Node for x in gc.get_objects())
    return nodes, sum(device.pool.used for device in devices.started.values())


def pytest_runtest_setup():
    # The leak check walks all objects, so hide those of imports and caches from it.
    if len(gc.get_objects()) > 20_000:
        _alive()
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that passes leaves no node, no buffer, no open region and no unreported fault."""
    nodes, used = _alive()
    try:
        result = yield
    except Exhausted:
        pytest.skip("too large for a simulated GPU")
    jc.sync_thread()
    assert not regions.is_symbolic()
    after = _alive()
    if after[0] > nodes or after[1] > used:
        gc.collect()  # A caught exception is a cycle through its frames.
        time.sleep(0.1)  # JAX lets go of shared memory on a thread of its own,
        jc.sync_thread()  # and a GPU keeps such memory until here.
        after = _alive()
    assert after[0] <= nodes, f"{after[0] - nodes} nodes leaked"
    assert after[1] <= used, f"{after[1] - used} bytes leaked"
    return result
