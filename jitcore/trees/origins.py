"""Whose a class or a function is, going by the name of its module."""

from __future__ import annotations

import functools
import site
import sys
import sysconfig


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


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


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether it is inert, or installed."""
    package = package_of(module)
    installed = *site.getsitepackages(), site.getusersitepackages()
    return is_inert(module) or (package != "__main__" and _lies_in(package, *installed))
