"""What loads on first use, and what has to stand in for it until then."""

from __future__ import annotations

import functools
import importlib
import sys

from jitcore.array.protocols import HANDLERS

MODULES = {"coop", "cuda", "dda", "geometry", "llvm", "nn", "opt", "pickling", "random", "scalar"}


def _after_loading_pickling(name: str, *args: object) -> object:
    importlib.import_module("jitcore.pickling")  # It replaces these handlers.
    return HANDLERS[name](*args)


for _name in "__reduce__", "Module.__deepcopy__":
    HANDLERS[_name] = functools.partial(_after_loading_pickling, _name)

# Python stores a function or an enumeration, such as a layer's `self.act = jc.tanh`, by the file
# that defines it. Pickles of version 1 name these files, whose public names are all in `jitcore`.
_MOVED = {
    "array": """
        closeness creation evaluation geometry inspection.graphs inspection.printing
        interop.exchange linear.functions mathematics memory parallel.reductions parallel.scans
        parallel.segments parallel.sorting random.generator ranges rearranging shapes textures
        traits
    """,
    "transforms": """
        control.branches control.local control.loops control.search frameworks freezing.frozen
        rewriting.rewriter
    """,
}
sys.modules.update(
    {
        f"jitcore.{folder}.{name}": sys.modules["jitcore"]
        for folder, names in _MOVED.items()
        for name in names.split()
    }
)
