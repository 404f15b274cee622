"""The disk cache of kernels.

A file holds a SHA-256 sum, a line of JSON, the kernel's text and its machine code. Since that code
is run, a file counts only if the sum is right and nobody but this user can have written it. Any
failure is a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import threading
from pathlib import Path

from jitcore.backends.interface import Binary
from jitcore.ir.kernel import Kernel
from jitcore.runtime import diagnostics

CAPACITY = 512 << 20
"""Bytes. Beyond this the files that were used least recently are removed."""

_SUFFIX = ".kernel"


def folder() -> Path:
    """JITCORE_CACHE_DIR, or else `jitcore` in the user's cache folder."""
    if chosen := os.environ.get("JITCORE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jitcore"


@functools.cache
def _generator_version() -> bytes:
    """A sum of the source of the code generator, so that no change to it meets old kernels."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for layer in "ir", "lowering", "backends":
        for path in sorted(package.glob(f"{layer}/**/*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def key(fingerprint: str, kernel: Kernel) -> str:
    return hashlib.sha256(_generator_version() + f"{fingerprint}\n{kernel}".encode()).hexdigest()


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _private(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)


def read(name: str) -> Binary | None:
    path = folder() / (name + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    header, rest = payload.split(b"\n", 1)
    length, facts = json.loads(header)
    return Binary(rest[:length].decode(), rest[length:], facts)


def write(name: str, binary: Binary) -> None:
    text = binary.text.encode()
    payload = json.dumps([len(text), binary.facts]).encode() + b"\n" + text + binary.code
    # Written aside and then renamed, so that other processes never see half a file.
    draft = folder() / f"{name}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}"
    try:
        draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda path, mode: os.open(path, mode, 0o600)) as file:
            file.write(_checksum(name, payload) + payload)
        draft.replace(draft.with_name(name + _SUFFIX))
        if name.startswith("00"):  # One write in 256, however short the processes are.
            trim()
    except OSError as error:
        _report_unwritable(draft.parent, error.strerror)
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def _report_unwritable(path: Path, reason: str | None) -> None:
    text = f"cannot write to the kernel cache {path} ({reason}). Set JITCORE_CACHE_DIR to another"
    diagnostics.messages.append((logging.WARNING, text))


def trim() -> None:
    """Remove the files that were used least recently, until the rest fits."""
    files = []
    for path in folder().glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # Another process has renamed or removed it.
            files.append((path.stat(), path))
    excess = sum(status.st_size for status, _ in files) - CAPACITY
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
