"""Reading and writing safetensors files. docs/training.md describes what they hold."""

from __future__ import annotations

import contextlib
import os
import stat
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jitcore.ir.dtypes import NDArray, VarType

VERSION = 2
VERSION_KEY = "jitcore.format_version"
PARTS_KEY = "jitcore.checkpoint"
FilePath = str | os.PathLike[str]

NAMES = {x: f"{'B' if x.dropped else ''}{x.kind.upper()}{x.bits}" for x in VarType}
NAMES[VarType.Bool] = "BOOL"
"""What the format calls each type."""
_TYPES = {name: dtype for dtype, name in NAMES.items()}


class Contents(NamedTuple):
    tensors: dict[str, NDArray]
    metadata: dict[str, str]


def write(path: FilePath, contents: Contents) -> None:
    import safetensors.numpy

    # The library writes an array's memory as it lies.
    tensors = {name: np.asarray(values, order="C") for name, values in contents.tensors.items()}
    _replace(Path(path).resolve(), safetensors.numpy.save(tensors, contents.metadata))


def _replace(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer dies."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(f"cannot write {path}: it exists, and is no regular file")
    temporary, mode = (
        path.with_name(f".{uuid.uuid4().hex}.tmp"),
        old.st_mode & 0o600 if old else 0o666,
    )
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(contents)
            file.flush()
            if old:
                _copy_permissions(path, old, temporary)
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, old: os.stat_result, target: Path) -> None:
    """Copy a file's owner, group, access list and mode, without giving another group its rights."""
    if hasattr(os, "chown"):
        for owner in -1, old.st_uid:
            with contextlib.suppress(OSError):
                os.chown(target, owner, old.st_gid)
    is_same_group = target.stat().st_gid == old.st_gid
    if hasattr(os, "getxattr"):
        name = "system.posix_acl_access"
        with contextlib.suppress(OSError):  # The folder may have handed one down.
            os.removexattr(target, name)
        with contextlib.suppress(OSError):
            if is_same_group:
                os.setxattr(target, name, os.getxattr(source, name))
    target.chmod(stat.S_IMODE(old.st_mode) & (0o7777 if is_same_group else 0o707))


def read(path: FilePath) -> Contents:
    import safetensors

    Path(path).open("rb").close()  # For Python's own errors, which name the file.
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            metadata, names = file.metadata() or {}, list(file.keys())
            if (version := metadata.get(VERSION_KEY, "1")) not in map(str, range(1, VERSION + 1)):
                raise ValueError(
                    f"{path} has format version {version}, but this jitcore reads up to version "
                    f"{VERSION}. Upgrade jitcore"
                )
            for name in names:
                if (kind := file.get_slice(name).get_dtype()) not in _TYPES:
                    raise ValueError(f"{name!r} in {path} is {kind}. Expected one of {[*_TYPES]}")
                _ = _TYPES[kind].numpy  # The library asks NumPy for it by name.
            return Contents({name: file.get_tensor(name) for name in names}, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from None
