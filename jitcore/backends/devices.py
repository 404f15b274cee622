"""Finding and starting devices. None starts before its first use."""

from __future__ import annotations

import importlib
import logging
import os
import threading

from jitcore.backends.interface import Device, JitBackend, Unavailable

started: dict[tuple[JitBackend, int], Device] = {}
current: dict[JitBackend, Device] = {}
_failures: dict[JitBackend, str] = {}
_default: list[JitBackend] = []  # Empty until it is first needed.
_starting = threading.Lock()


def device(backend: JitBackend, index: int | None = None) -> Device:
    """A back end's device: by default, that for new arrays. Raises Unavailable with the reason."""
    if index is None:
        return current.get(backend) or current.setdefault(backend, device(backend, 0))
    with _starting:
        if (backend, index) not in started:
            started[backend, index] = _start(backend, index)
    return started[backend, index]


def _start(backend: JitBackend, index: int) -> Device:
    reason = None if index else _failures.get(backend)
    if reason is None:
        try:
            start = importlib.import_module(f"jitcore.backends.{backend.name.lower()}.device").start
            found: Device = start(index) if index else start()
            return found
        except (Unavailable, ImportError) as error:
            reason = str(error)
            if not index:
                _failures[backend] = reason
    raise Unavailable(f"the {backend.name} back end is unavailable: {reason}")


def has_backend(backend: JitBackend, /) -> bool:
    """Whether arrays of this back end can be made on this machine."""
    try:
        device(backend)
    except Unavailable:
        return False
    return True


def _named(name: str, source: str) -> JitBackend:
    choices = {b.name.lower(): b for b in JitBackend if b is not JitBackend.Invalid}
    if name.lower() not in choices:
        raise ValueError(f"{source} must be one of {', '.join(choices)}, got {name!r}")
    return choices[name.lower()]


def set_default_backend(backend: JitBackend | str) -> None:
    """Raises Unavailable if it cannot start."""
    chosen = _named(backend if isinstance(backend, str) else backend.name, "the back end")
    _default[:] = [device(chosen).backend]


def default_backend() -> JitBackend:
    """The back end that was set, or that JITCORE_BACKEND names, else the GPU, else the CPU."""
    if not _default:
        name = os.environ.get("JITCORE_BACKEND", "").strip().lower()
        name = name or ("cuda" if has_backend(JitBackend.CUDA) else "llvm")
        _default[:] = [_named(name, "JITCORE_BACKEND")]
        reason = f" (no GPU: {_failures[JitBackend.CUDA]})" if JitBackend.CUDA in _failures else ""
        logging.getLogger("jitcore").info("the default back end is %s%s", name, reason)
    return _default[0]


def defaults() -> tuple[object, ...]:
    """The back end and the GPU for new arrays, as far as they are chosen. Starts no device."""
    return *_default, current.get(JitBackend.CUDA)


def host_backend() -> JitBackend:
    """The back end for arrays in host memory. Finding it starts no GPU."""
    named = os.environ.get("JITCORE_BACKEND", "").strip().lower()
    return JitBackend.Reference if named == "reference" else JitBackend.LLVM
