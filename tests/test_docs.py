"""The manual's code runs, and its reference matches the docstrings."""

import functools
import importlib.util
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jitcore as jc
from jitcore.backends.cuda import arithmetic, emitter, targets
from jitcore.backends.cuda.instructions import render
from jitcore.ir.printer import format_instr, format_kernel
from jitcore.llvm import Float, UInt32
from jitcore.lowering.gpu import kernels
from tools import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torch", "jax", "cupy", "graphviz")


def program(page):
    """A page's Python blocks, each line at the number that it has in the page."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        fence = line.startswith("```")
        lines.append(line if inside and not fence else "")
        inside = line.strip() == "```python" if fence else inside
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("page", [p for p in PAGES if program(p).strip()], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    source = program(page)
    for package in OPTIONAL:
        needed = re.search(rf"^\s*(import|from) {package}\b", source, re.MULTILINE)
        if needed and importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(source, encoding="utf-8")
    # In its own process, as a reader would run it: pages set flags, hooks and thread counts.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_up_to_date():
    current = reference.PAGE.read_text(encoding="utf-8") == reference.page()
    assert current, "run `python tools/reference.py`"


def test_a_name_without_a_docstring_is_refused(monkeypatch):
    monkeypatch.setattr(reference.jitcore.zeros, "__doc__", None)
    with pytest.raises(ValueError, match="zeros has no docstring"):
        reference.page()


def test_the_architecture_page_shows_the_real_output_of_each_stage(compiled):
    def plain(text):
        return [re.sub(r"%\w+", "%", line).strip() for line in text.splitlines()]

    def trace(node):
        return node.op.name.lower() + f"({', '.join(map(trace, node.args))})" * bool(node.args)

    y = jc.gather(Float, Float(10, 20, 30), UInt32(2, 0)) * 2 + 1
    outputs, target = [trace(y._node)], targets.choose(13000, 90)
    jc.flush_kernel_cache()
    jc.eval(y)
    kernel = compiled[-1]
    thread = kernels.program(kernel, target, functools.partial(arithmetic.supports, target))
    outputs += map(format_kernel, (kernel, emitter.lower_for(kernel, target)))
    outputs += "\n".join(map(format_instr, itertools.count(), thread.instrs)), render(thread)[0]
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    for shown, output in zip(re.findall(r"```text\n(.*?)```", page, re.S), outputs, strict=True):
        lines = iter(plain(output))
        for line in plain(shown):
            assert any(real.startswith(line.removesuffix("...)")) for real in lines), line
