"""`syntax` works wherever a function was typed, and never on a source that is not its own."""

import ast
import code
import doctest
import functools
import linecache
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import jitcore as jc
from jitcore.rewriting.recompilation import Source

ROOT = Path(__file__).parents[2]
COLLATZ = """\
import jitcore as jc
@jc.syntax
def collatz(n):
    steps = type(n)(0)
    while n != 1:
        if n % 2 == 0:
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps

print(list(collatz(jc.UInt32(1, 6, 27))))
"""


@pytest.mark.parametrize("arguments", [["-c", COLLATZ], ["-"]], ids=["command", "pipe"])
def test_a_program_that_has_no_file(arguments):
    environment = os.environ | {"JITCORE_BACKEND": "reference", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, input=COLLATZ, text=True, capture_output=True, env=environment)
    assert done.stdout == "[0, 8, 111]\n", done.stderr


def test_the_prompt_and_doctest(capsys):
    console = code.InteractiveConsole()
    for line in COLLATZ.splitlines():
        console.push(line)
    assert capsys.readouterr().out == "[0, 8, 111]\n"
    lines = [
        (">>> " if line[:1] in "i@p" and line else "... ") + line for line in COLLATZ.splitlines()
    ]
    test = doctest.DocTestParser().get_doctest("\n".join([*lines, "[0, 8, 111]"]), {}, "", "", 0)
    assert doctest.DocTestRunner().run(test) == (0, 3)


@pytest.mark.parametrize(
    "edit", [("* 2", "* 3"), ("def", "\n\n\ndef"), ("x > 1", "x >"), ("2", "2.0")]
)
def test_a_file_that_was_edited_after_its_import(t, tmp_path, edit):
    path, text = tmp_path / "late.py", "def f(x):\n    if x > 1:\n        x = x * 2\n    return x\n"
    path.write_text(text)
    function = runpy.run_path(str(path))["f"]
    path.write_text(text.replace(*edit))
    linecache.clearcache()
    assert list(jc.syntax(function)(t.Int32(1, 2))) == [1, 4]


def typed(text):
    """The function `f` of a text that is in no file."""
    namespace = {"jc": jc, "functools": functools}
    exec(textwrap.dedent(text), namespace)
    return namespace["f"]


STATEMENTS = """
while a:|    if b:|        c += 1
while a:|    while b:|        if c:|            if d:|                c = 1|    b = 2|return c
if a:|    c = 1|elif b:|    c = 2|elif c:|    c.x[0] -= 3|else:|    c = d|return c
if a:|    while b:|        c = 1|else:|    while c:|        b = 2
if a:|    if b:|        c = 1|    else:|        c = 2|d = 3
if a and b:|    c = 1|if a or b:|    c = 2|else:|    c = 3|return c
while not a:|    a = b(a, k=1)|while a or b:|    c()
while a:|    if b:|        break|    c()|else:|    d()|return a
for i, (j, *k) in a:|    if i:|        b()|    while j:|        j = j - 1|return i
for i in a:|    if i:|        return i|    c()|raise b(1) from d
while True:|    a()|    if b:|        break|    c()|    if d:|        break|return 1
a, b = (b, a)|a, b.x, c[0] = (c, d, a + 1)|a, b, c, d = (d, c, b, a)|a.x = a.y = 2|del a, b[0]
c = a if b else d|d = a or b|a = (a < b <= c) * 2|if 0 < a < b:|    c()|return a and c
a[1:, ::-1] = b[:2] ** (-c) @ ~d[a:b]|a[:-1] *= 2|return {'k': a, **b}
a(*b, c, k=1, **d)|print(f'{a!r:>{b}} and {c:.2f}')|return [a, *b]
c = [x * a for x in b if x]|d = {k: v for k, v in c}|return any((x > a for x in d))
with a as b:|    while c:|        c = b(c)|with d():|    if a:|        return b|return c
try:|    a()|except (b, c) as error:|    d(error)|except d:|    raise|else:|    b()|return 1
try:|    while a:|        a = b()|finally:|    c()|return a
assert a, 'why'|if b:|    assert c|    d()|return (e := a())
import math|from os import path as p|global g|g = math.e + p
@a|def g(x, /, y=1, *z, k: int=2):|    nonlocal b|    b = x|c = lambda v, w=b: v + w|return g
if a is None:|    b = 1|if a not in c:|    b = 2|yield b
"""


def shape(tree):
    """The kinds of the statements, and how they nest."""
    kinds = ast.If, ast.While, ast.For, ast.With, ast.Try, ast.FunctionDef, ast.Assert, ast.Break
    blocks = [getattr(tree, name, []) for name in ("body", "orelse", "finalbody")]
    inner = [[shape(x) for x in block if isinstance(x, kinds)] for block in blocks]
    return type(tree).__name__, inner


@pytest.mark.parametrize("body", STATEMENTS.strip().splitlines())
def test_statements_are_rebuilt_as_they_were_written(body):
    text = "def f(a, b, c, d):\n" + textwrap.indent(body.replace("|", "\n"), "    ")
    # That the tree compiles to equivalent code is the condition for getting one.
    assert shape(Source(typed(text)).tree) == shape(ast.parse(text).body[0])


@pytest.mark.parametrize("name", ["path_tracer", "neural_sdf"])
def test_the_examples_need_no_source(name):
    for tree in ast.parse((ROOT / "examples" / f"{name}.py").read_text()).body:
        if "syntax" in ast.unparse(getattr(tree, "decorator_list", [])):
            tree.name, tree.decorator_list, tree.returns = "f", [], None
            tree.args = (
                ast.parse(f"def f({', '.join(x.arg for x in tree.args.args)}): 0").body[0].args
            )
            assert shape(Source(typed(ast.unparse(tree))).tree) == shape(tree)


def test_methods_closures_hints_and_wrappers_without_a_source(t):
    f = typed("""
        class Base:
            def step(self, x):
                return x + 1

        def f(limit):
            class Counter(Base):
                __calls = 0

                @jc.syntax(recursive=True)
                def run(self, x, *, scale=2):
                    def twice(y):
                        if y > 1:
                            y *= scale
                        return y

                    while jc.hint(x < limit, label="count", exclude=[self]):
                        x = super().step(x) + self.__calls
                    return twice(x)

            @jc.syntax
            @functools.wraps(Counter.run)
            def wrapper(x):
                if x < 0:
                    x = -x
                return Counter().run(x)

            return wrapper
    """)
    assert list(f(t.Int32(1, 3, 0))(t.Int32(0, 1, -5))) == [1, 6, 10]


def test_errors_name_the_line_that_was_typed(t):
    f = jc.syntax(typed("def f(x):\n    while x > 0:\n        x -= 1\n        x.missing\n"))
    with pytest.raises(AttributeError) as caught:
        f(t.Int32(1, 2))
    assert caught.traceback[-1].lineno + 1 == 4


def test_what_cannot_be_rebuilt_is_refused():
    with pytest.raises(RuntimeError, match=r"does not hold the source of 'f'.*`class`"):
        jc.syntax(typed("def f(x):\n    class Local: pass\n"))


def test_it_is_taken_from_the_text_that_a_caller_runs():
    assert typed("@jc.syntax\ndef f(x):\n    match x:\n        case [y]: return y\n")([3]) == 3


def test_an_assert_of_pytest_stays_an_assert(t):
    @jc.syntax
    def f(x):
        assert jc.all(x > 0), "positive"
        while x < 4:
            x *= 2
        assert x[0] == 4

    f(t.Int32(1, 3))
