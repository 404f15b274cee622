"""What could hang or crash runs in a process of its own, under a timeout."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals and fork")

_START = """
import logging, os, resource, signal, sys, tempfile, threading, time
import jitcore as jc
from jitcore.llvm import Float, UInt32

def endless(lanes):
    jc.eval(jc.while_loop((jc.opaque(Float, 1, lanes),), lambda x: x > 0, lambda x: (x + 1,)))

def compile_during(action):
    # `action` starts while another thread holds the lock, and has yet to log its compilation.
    started, device = threading.Event(), type(Float._device())
    compile = device.compile
    device.compile = lambda *args: (started.set(), time.sleep(0.2), compile(*args))[-1]
    thread = threading.Thread(target=lambda: jc.eval(jc.arange(Float, 9) * os.getpid()))
    thread.start()
    started.wait()
    action()
    thread.join()
"""

PROGRAMS = {
    "a fork while another thread compiles": """
        def fork():
            if not os.fork():
                os._exit(jc.sum(jc.arange(UInt32, 10**6) & 1)[0] != 500_000)
            assert os.wait()[1] == 0
        compile_during(fork)
    """,
    "logging an array while another thread compiles": """
        logging.basicConfig(level=logging.INFO)
        x = Float(1, 2)
        compile_during(lambda: logging.info("%s", x))
    """,
    "Ctrl-C in an endless loop": """
        jc.launch_hooks.add(
            before=lambda launch: launch["type"] is jc.KernelType.JIT and signal.setitimer(0, 0.1)
        )
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for lanes in 1, 100_000:
            try:
                endless(lanes)
            except KeyboardInterrupt:
                continue
            raise AssertionError
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """,
    "threads that share a lazy array": """
        from concurrent.futures import ThreadPoolExecutor
        table = jc.arange(Float, 10) * 2
        def work(k):
            counts = jc.zeros(Float, 4)
            jc.scatter_add(counts, jc.gather(Float, table, k % 10), jc.arange(UInt32, 400) % 4)
            return counts[0] == 200 * (k % 10)
        sys.setswitchinterval(1e-5)
        assert all(ThreadPoolExecutor(4).map(work, range(100)))
    """,
    "exit with work pending and running": """
        x = jc.zeros(Float, 4)
        jc.scatter(x, 1, UInt32(0, 1))
        threading.Thread(target=endless, args=(100_000,), daemon=True).start()
        time.sleep(0.3)
        sys.exit()
    """,
    "a long trace that is dropped": """
        x = jc.arange(Float, 8)
        for _ in range(100_000):
            x = x * 1.5
        del x
    """,
    "a full disk under the cache": """
        os.environ["JITCORE_CACHE_DIR"] = (folder := tempfile.TemporaryDirectory()).name
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert list(Float(1, 2) - 3) == [-2, -1] and not os.listdir(folder.name)
    """,
    "processes that fill one cache": """
        os.environ["JITCORE_CACHE_DIR"] = (folder := tempfile.TemporaryDirectory()).name
        def work():
            return all(sum([x := UInt32(0, 1)] * k, x)[1] == k + 1 for k in range(1, 9))
        for _ in range(3):
            os.fork() or os._exit(not work())
        assert [os.wait()[1] for _ in range(3)] == [0] * 3 and len(os.listdir(folder.name)) == 8
        jc.set_flag(jc.JitFlag.KernelHistory, True)
        assert work() and all(record["cache_disk"] for record in jc.kernel_history())
    """,
}
if sys.platform == "linux":
    PROGRAMS["a cap on memory"] = """
        def ramp(megabytes):
            return jc.arange(UInt32, megabytes << 18) ^ 1
        def error_of(action):
            try:
                action()
            except Exception as error:
                return type(error)
        jc.eval(ramp(8))
        held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + (200 << 20),) * 2)
        assert ramp(120)[-1] == (120 << 18) - 2
        assert ramp(140)[-1] == (140 << 18) - 2  # It fits once the pool has let go of the last.
        assert error_of(ramp(1000).numpy) is MemoryError
        assert error_of(lambda: jc.opaque(Float, 0, 2**32 - 1)) is MemoryError
        assert error_of(lambda: jc.opaque(Float, 0, 2**32)) is ValueError
        assert error_of(lambda: Float(range(2**40))) is ValueError
        assert error_of(lambda: jc.alloc_local(Float, 10**12)) is ValueError
    """


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_process_survives(name, monkeypatch):
    if "RLIMIT_AS" in PROGRAMS[name]:
        # Else glibc reserves 64 MiB of addresses for each worker, however late that starts.
        monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    afterwards = "assert list(Float(1, 2) * 3) == [3, 6]"
    source = _START + textwrap.dedent(PROGRAMS[name]) + afterwards
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()
