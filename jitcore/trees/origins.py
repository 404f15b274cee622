"""Whose a class or a function is, going by the name of its module."""

from __future__ import annotations

import functools
import site
import sys
import sysconfig
from pathlib import Path


def package_of(module: str | None) -> str:
    # For Cython's metaclass, `__module__` is a descriptor.
    return module.partition(".")[0] if isinstance(module, str) else ""


def _lies_in(package: str, *folders: str) -> bool:
    return (getattr(sys.modules.get(package), "__file__", None) or "").startswith(folders)


@functools.cache
def is_standard(module: str | None) -> bool:
    """Whether it comes with Python, and is no file of the user's with the same name."""
    package = package_of(module)
    if package not in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.endswith(".py") or _lies_in(package, sysconfig.get_path("stdlib"))


def is_inert(module: str | None) -> bool:
    """Whether its objects and functions are known to hide no array of the user's."""
    return package_of(module) in ("jitcore", "numpy") or is_standard(module)


def _is_recorded(package: str) -> bool:
    """Whether an installer lists its files beside it, as `pip install --target` does."""
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    depth = 2 if file.stem == "__init__" else 1
    if len(file.parts) <= depth:
        return False
    row = f"\n{'/'.join(file.parts[-depth:])},".encode()
    records = file.parents[depth - 1].glob("*.dist-info/RECORD")
    return any(row in b"\n" + record.read_bytes() for record in records)


@functools.cache
def _is_installed(package: str) -> bool:
    folders = *site.getsitepackages(), site.getusersitepackages()
    return package != "__main__" and (_lies_in(package, *folders) or _is_recorded(package))


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether it is inert, or installed."""
    return is_inert(module) or _is_installed(package_of(module))
