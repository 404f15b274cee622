"""Where there is no GPU, `ptxas` checks what the interpreter of PTX is lenient about.

It gets the kernels of the simulated cards, and from the other tests each CPU kernel that has an op
on new types. Of those, it assembles the ones with a form of instruction that it has not seen for
their architecture. With JITCORE_TEST_PTXAS=all it gets every kernel, for all architectures.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import zlib
from pathlib import Path

import pytest

import jitcore as jc
from jitcore.backends import devices
from jitcore.backends.cuda import emitter, targets
from jitcore.ir.ops import Op
from tests.ptx.selection import model_for

TARGETS = [targets.choose(12080, sm) for sm in (75, 80, 90, 120)]
_EVERYTHING = os.environ.get("JITCORE_TEST_PTXAS") == "all"
_NUMBER = re.compile(r"(?<=%[a-z])\d+|(?<=[ \[+{L])-?\d\w*")
_seen, _lowered = collections.defaultdict(set), collections.defaultdict(set)


@functools.cache
def find_ptxas():
    """The one on the path, or that of the nvidia-cuda-nvcc wheel."""
    wheels = Path(sysconfig.get_paths()["purelib"]).glob("nvidia/*/bin/ptxas")
    return shutil.which("ptxas") or next(map(str, wheels), None)


def _architecture(text):
    name, sm = re.search(r"\.target (sm_(\d+)a?)", text).groups()
    return name if int(sm) >= 75 else "sm_75"


def report_on(text, optimization=0):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        options = [
            "-v",
            f"-O{optimization}",
            *["-c"] * ("setmaxnreg" not in text),
            "-arch",
            _architecture(text),
            "kernel.ptx",
        ]
        done = subprocess.run([find_ptxas(), *options], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, f"{options}: {done.stderr}"
    return done.stderr


def assemble(kernel, target, optimization=0):
    """Generate PTX and assemble it. Returns the text, its facts, and the assembler's report."""
    text, facts = emitter.generate(kernel, target)
    assert facts["shared"] <= target.shared_bytes
    return text, facts, report_on(text, optimization)


def _assemble_if_new(text):
    """A kernel that would take seconds is left for a shorter one with the same forms."""
    forms = {x for x in _NUMBER.sub("0", text).splitlines() if not x.lstrip().startswith(".")}
    seen = _seen[_architecture(text)]
    if find_ptxas() and (_EVERYTHING or (text.count("\n") <= 4000 and not forms <= seen)):
        report_on(text)
        seen |= forms


def _typed_ops(kernel):
    operand = [kernel.instrs[x.args[0]].dtype if x.args else None for x in kernel.instrs]
    return {(x.op, x.dtype, dtype, x.length > 0) for x, dtype in zip(kernel.instrs, operand)}


@contextlib.contextmanager
def assembling(driver):
    """Check the kernels that a simulated card compiles within the block."""
    texts = []
    driver.compiled = texts.append
    yield
    for text in texts:
        _assemble_if_new(text)


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that are compiled for the CPU during a test, or read from the disk cache."""
    kernels, device = [], devices.device(jc.JitBackend.LLVM)
    load = device.load
    monkeypatch.setattr(device, "load", lambda k, binary: kernels.append(k) or load(k, binary))
    return kernels


@pytest.fixture(autouse=True)
def assemble_for_the_gpu(request, compiled):
    yield
    test = request.node.nodeid
    compiled = [k for k in compiled if not k.find(Op.MATMUL, Op.SORT)]  # Planned for a CPU.
    if not compiled or not find_ptxas() or jc.has_backend(jc.JitBackend.CUDA):
        return
    if _EVERYTHING:
        for kernel, target in itertools.product(compiled, TARGETS):
            assemble(kernel, target)
    elif not ({"t", "native"} & set(request.fixturenames) and model_for(test)):
        target = TARGETS[zlib.crc32(request.path.name.encode()) % len(TARGETS)]
        for kernel in compiled:
            if not (ops := _typed_ops(kernel)) <= _lowered[target]:
                _lowered[target] |= ops
                text, facts = emitter.generate(kernel, target)
                assert facts["shared"] <= target.shared_bytes
                _assemble_if_new(text)
