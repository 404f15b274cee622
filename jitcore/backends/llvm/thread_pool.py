"""The threads that run a launch. They wait, wake and share out chunks in native code.

The caller is thread 0. It opens a gate, wakes the workers, and starts on the chunks itself. When
none is left it closes the gate, and waits only for the workers that came through in time.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from string import Template

import numpy as np

from jitcore.backends.llvm import engine
from jitcore.backends.llvm.threads import MAX_THREADS
from jitcore.ir.dtypes import NDArray
from jitcore.lowering.cpu.job import LOCKS, MAX_CHUNKS, Field, Post

_PYTHON = """
    PyEval_SaveThread PyEval_RestoreThread PyErr_CheckSignals PyThread_start_new_thread
    PyObject_CallNoArgs Py_DecRef PyThread_allocate_lock
    PyThread_acquire_lock_timed PyThread_release_lock
"""
_NAP = "call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 20, i32 0)"
_YIELD = "call i32 @SwitchToThread()"  # Windows sleeps for a millisecond at least, and often 15.


def _define(name: str, library: ctypes.CDLL) -> None:
    engine.define(name, ctypes.cast(library[name], ctypes.c_void_p).value or 0)


@functools.cache
def _runtime() -> tuple[Callable[..., int], Callable[..., None], engine.Library]:
    for name in _PYTHON.split():
        _define(name, ctypes.pythonapi)
    if windows := sys.platform == "win32":
        _define("SwitchToThread", ctypes.CDLL("kernel32"))
    target = engine.host()
    text = Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        {word.name: word.value for words in (Field, Post) for word in words},
        MAX_THREADS=MAX_THREADS,
        TICKS=100 if windows else 100_000,  # A tenth of a second.
        NAP=_YIELD if windows else _NAP,
        PAUSE="call void @llvm.x86.sse2.pause()" if target.is_x86 else "fence seq_cst",
    )
    library = engine.Library(engine.assemble(text, target, effort=0), target)
    # These are called with the GIL, and ctypes raises what a signal handler left behind.
    spawn = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
    launch = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
    return spawn(library.address("spawn")), launch(library.address("launch")), library


def _aligned(memory: NDArray) -> int:
    return int(-(-memory.ctypes.data // 64) * 64)


class ThreadPool:
    """Threads and their scratch memory, for one launch at a time."""

    def __init__(self) -> None:
        self._spawn, launch, _ = _runtime()
        memory = np.zeros(64 * (3 + LOCKS + MAX_THREADS) + 8 * MAX_CHUNKS, np.uint8)
        # Workers never end, so what they look at must outlive even the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((memory, _runtime())))
        self._address = _aligned(memory) + 64 * LOCKS
        ctypes.c_uint64.from_address(self._address + 8 * Post.LOCKS).value = _aligned(memory)
        self.launch = functools.partial(launch, ctypes.c_void_p(self._address))
        self.size = self.capacity = self.scratch = 0
        self.spawn(1)

    def spawn(self, threads: int) -> int:
        """Grow to this many threads, and return how many of them there are."""
        while self.size < threads:
            self.size += 1  # First, so that an interruption cannot put two threads in one slot.
            if not self._spawn(self._address, self.size - 1):
                self.size -= 1
                return self.size
        return threads

    def reserve(self, nbytes: int) -> None:
        """Make `scratch` the address of this many bytes."""
        self.capacity = 0
        self._memory = np.empty(nbytes + 64, np.uint8)
        self.scratch, self.capacity = _aligned(self._memory), nbytes


idle: list[ThreadPool] = []
"""There is more than one only if a signal handler has launched a kernel during another."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle.clear)
