"""How many threads run a kernel on the CPU, and what each may keep to itself."""

from __future__ import annotations

import operator
import os

MAX_THREADS = 1024


def _processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


_count = min(_processors(), MAX_THREADS)
_expand_threshold = 1 << 21


def thread_count() -> int:
    """The most threads that a CPU kernel uses: at first, one per processor that is available."""
    return _count


def set_thread_count(size: int, /) -> None:
    """Run CPU kernels on at most `size` threads. With 0 or 1, the calling thread works alone."""
    global _count
    size = operator.index(size)
    if not 0 <= size <= MAX_THREADS:
        raise ValueError(f"the thread count must be between 0 and {MAX_THREADS}, got {size}")
    _count = max(size, 1)


def expand_threshold() -> int:
    """The most elements of a `scatter_reduce` target of which CPU threads may keep own copies."""
    return _expand_threshold


def set_expand_threshold(size: int, /) -> None:
    """Let each CPU thread combine into its own copy of a target of up to `size` elements.

    That spares atomic operations, and takes memory for every thread.
    """
    global _expand_threshold
    if operator.index(size) < 0:
        raise ValueError(f"the threshold is a number of elements, got {size}")
    _expand_threshold = int(size)
