"""Each fault that is put into the GPU's code is noticed, with no GPU."""

import contextlib
import functools
import importlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

import pytest

import jitcore as jc
from tests.ptx.device import SimulatedGpu, replaced
from tests.ptx.mutations import MUTATIONS
from tests.ptx.selection import ALLOWANCE
from tests.ptx.workloads import WORKLOADS

PACKAGE = Path(jc.__file__).parent
FRESH = ("jitcore.lowering", "jitcore.backends.cuda")


@functools.cache
def _compiled(text, path):
    return compile(text, path, "exec")


class _Mutator(SourceFileLoader):
    def get_code(self, name):
        text = Path(self.path).read_text()
        if Path(self.path) == PACKAGE / self.mutation.file:
            text = text.replace(self.mutation.old, self.mutation.new)
        return _compiled(text, self.path)


@contextlib.contextmanager
def mutated(mutation):
    """Within the block, the GPU's modules are imported anew, and one of them is changed."""

    class Finder:
        def find_spec(name, path, target=None):
            if spec := name.startswith(FRESH) and PathFinder.find_spec(name, path):
                spec.loader = _Mutator(name, spec.origin)
                spec.loader.mutation = mutation
            return spec or None

    def remove():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(FRESH)}

    importlib.import_module("jitcore.backends.cuda.device")
    originals = remove()
    sys.meta_path.insert(0, Finder)
    try:
        with replaced(vars(jc), {"lowering": None}), replaced(vars(jc.backends), {"cuda": None}):
            yield
    finally:
        sys.meta_path.remove(Finder)
        remove()
        sys.modules.update(originals)


def run(mutation):
    """The workload, with nothing from the caches of kernels and nothing left in them."""
    jc.backends.devices.default_backend()
    with mutated(mutation), SimulatedGpu(mutation.model).in_use(10 * ALLOWANCE):
        try:
            WORKLOADS[mutation.workload]()
        finally:
            jc.flush_kernel_cache()


@pytest.fixture(autouse=True)
def _own_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name):
    mutation = MUTATIONS[name]
    assert (PACKAGE / mutation.file).read_text().count(mutation.old) == 1, "update the mutation"
    with pytest.raises(AssertionError) as caught:
        run(mutation)
    print(caught.value)
    # It is the results or the interpreter that show it, and not some check in the generator.
    assert PACKAGE not in Path(caught.traceback[-1].path).parents


def test_a_mutation_that_changes_nothing_is_not_caught():
    harmless = MUTATIONS["addition subtracts"]
    run(harmless._replace(new=harmless.old))
