import functools
import inspect
import linecache
import traceback
from dataclasses import dataclass

import pytest

import jitcore as jc
from jitcore import hint as steer
from jitcore import nn, opt

TOTAL = None


def classify(n, zero):
    steps = zero + 0
    while n != 1:
        half = n // 2
        if n % 2 == 0:
            n = half
        elif n == 5:
            n = n - 4
        else:
            for k in range(3):
                steps = steps + k
            n = 3 * n + 1
        steps += 1
    else:
        steps = steps * 2
    return steps


def test_lanes_do_what_python_does_with_numbers(t, mode):
    rewritten, starts = jc.syntax(classify), [1, 2, 3, 6, 5]
    want = [classify(n, 0) for n in starts]
    assert [rewritten(n, 0) for n in starts] == want
    assert list(rewritten(t.Int32(starts), t.Int32(0))) == want


def test_python_conditions_keep_jumps_and_unbound_variables():
    @jc.syntax
    def search(items, flag=False, *, stop=9):
        """Doc."""
        i: int = 0
        while items:
            i += 1
            if (item := items.pop()) == stop:
                return "stopped"
            if item < 0:
                continue
            if item == 0:
                break
        if flag:
            found: int = i
        return found

    @jc.syntax
    def numbers(n):
        while n:
            if n % 2:
                yield n
            n -= 1

    assert search([5, 0, -1, 2], True) == 3 and search([9]) == "stopped"
    assert list(numbers(4)) == [3, 1] and search.__doc__ == "Doc."
    with pytest.raises(UnboundLocalError):
        search([])


def test_jumps_on_array_conditions_are_refused_at_their_line(t):
    @jc.syntax
    def leave(x):
        while x < 3:
            if len(x) > 5:
                break

    @jc.syntax
    def pick(x):
        if x > 0:
            return x

    for function, keyword in (leave, "break"), (pick, "return"):
        with pytest.raises(SyntaxError, match=f"'{keyword}' cannot depend on the array") as caught:
            function(t.Float(1, 2))
        assert keyword in caught.value.text


def test_temporaries_may_differ_and_do_not_outlive_their_block(t, mode):
    @jc.syntax
    def f(x, use):
        scratch = "text"
        if x > 1:
            scratch, only = x * 2, x
            y = scratch
        else:
            y = -x
        for _ in range(2):
            while y < 3:
                scratch = 2
                y = y + scratch
        return only if use else y

    assert list(f(t.Float(1, 2), False)) == [3, 4]
    with pytest.raises(UnboundLocalError, match="only"):
        f(t.Float(1, 2), True)


def test_python_values_that_would_differ_between_lanes_are_refused(t):
    @jc.syntax
    def f(x, strict):
        count = 0
        while jc.hint(x < 3, strict=strict, label="grow", max_iterations=3):
            x, count = x + 1, count + 1
        return x

    with pytest.raises(RuntimeError, match=r"while 'grow' in line \d+: 'count' is 0 .* is 1"):
        f(t.Float(0, 1), True)
    assert list(f(t.Float(0, 1), False)) == [3, 3]


@dataclass
class Tally:
    count: object


def test_state_includes_whatever_the_body_changes(t, mode):
    def bump(tally, x):
        tally.count = tally.count + 1
        x *= 2

    @jc.syntax
    def f(i, tally, x, v, items, bins):
        alias = tally
        while i < 2:
            if i == 1:
                bump(tally, x)
                jc.scatter_add(bins, 1, 2)
            else:
                v.y = v.y + 1
                jc.scatter_add(bins, 1, 0)
            items[0] += alias.count
            x[i == 0] += 1
            i = i + 1

    state = Tally(t.Int32(0)), t.Float(1, 1, 1), t.Array2f(0), [t.Int32(0)], jc.zeros(t.Int32, 4)
    for _ in range(2):  # The second call knows from the first what changes.
        f(t.Int32(0, 1, 2), *state)
    tally, x, v, items, bins = state
    assert (list(tally.count), list(x), list(v.y)) == ([2, 2, 0], [10, 4, 1], [2, 0, 0])
    assert list(items[0]) == [4, 3, 0] and list(bins) == [2, 0, 4, 0]


def test_generators_are_found_through_objects_methods_and_closures(t, mode):
    class Sampler:
        __slots__ = ("rng",)

        def draw(self):
            return self.rng.next_uint32()

    @jc.syntax
    def f(i, sampler, draw):
        rng = sampler.rng

        def helper():
            return rng.next_uint32()

        while i < 1:
            helper(), draw(), rng.next_uint32()
            i += 1

    sampler, twin = Sampler(), t.PCG32(2)
    sampler.rng = t.PCG32(2)
    f(t.Int32(0, 1), sampler, sampler.draw)
    draws = [list(twin.next_uint32()) for _ in range(4)]
    assert list(sampler.draw()) == [draws[3][0], draws[0][1]]


def test_a_condition_may_draw_and_assign(t, mode):
    @jc.syntax
    def reject(rng):
        while (u := rng.next_float32()) < 0.5:
            pass
        return u

    twin = t.PCG32(4)
    columns = zip(*[list(twin.next_float32()) for _ in range(12)])
    assert list(reject(t.PCG32(4))) == [next(u for u in column if u >= 0.5) for column in columns]


def test_what_a_loop_only_reads_may_be_reduced_and_indexed(t):
    @jc.syntax
    def f(i, weights):
        total = t.Float(0)
        while i < 3:
            total += jc.gather(t.Float, weights / jc.sum(weights), i) + weights[0]
            i += 1
        return total

    assert list(f(t.UInt32(0, 2, 3), t.Float(1, 1, 2))) == [4, 1.5, 0]


def test_methods_with_super_private_names_and_new_attributes(t, mode):
    class Base:
        def step(self):
            return 2

    class Walker(Base):
        def __init__(self):
            self.__steps, self.side = t.Int32(0), None

        def step(self):
            self.__steps = self.__steps + 1

        @jc.syntax
        def walk(self, x):
            __limit = 4
            while x < __limit:
                x = x + super().step()
                self.step()
            if x > 4:
                self.side, self.fresh = t.Int32(1), x
            else:
                self.side, self.fresh = t.Int32(-1), -x
            return self.__steps

        @jc.syntax
        @staticmethod
        def flip(x):
            if x < 0:
                x = -x
            return x, Walker

    walker = Walker()
    assert list(walker.walk(t.Int32(0, 3))) == [2, 1]
    assert list(walker.side) == [-1, 1] and list(Walker.flip(walker.fresh)[0]) == [4, 5]


def test_globals_nonlocals_and_recursion(t):
    global TOTAL
    TOTAL, other = t.Int32(0), t.Int32(0)

    @jc.syntax
    def f(x, depth):
        nonlocal other
        if x > depth:
            global TOTAL
            TOTAL = TOTAL + x
            other = other + 1
        if depth:
            f(x, depth - 1)

    f(t.Int32(0, 1, 2), 1)
    total, TOTAL = TOTAL, None
    assert list(total) == [0, 1, 4] and list(other) == [0, 1, 2]


def test_decorators_above_and_below_run_once(t):
    def doubled(function):
        @functools.wraps(function)
        def wrapper(x):
            return function(x) * 2

        return wrapper

    @doubled
    @jc.syntax
    @doubled
    def magnitude(x):
        if x < 0:
            x = -x
        return x

    assert list(magnitude(t.Float(-1, 2))) == [4, 8]


def test_recursive_rewrites_inner_functions(t):
    def f(x):
        def inner():
            nonlocal x
            if x < 0:
                x = -x

        inner()
        return x

    assert list(jc.syntax(recursive=True)(f)(t.Float(-1, 2))) == [1, 2]
    with pytest.raises(ValueError, match="no truth value"):
        jc.syntax(f)(t.Float(-1, 2))


def count_in_global():
    TOTAL.count += 1


def test_hints(t):
    global TOTAL
    TOTAL = Tally(t.Int32(0))

    @jc.syntax
    def f(x, mode):
        log, traces = [], 0
        while steer(x < 2, mode=mode, include=[TOTAL], exclude=[traces]):
            count_in_global()
            traces += 1
            x = x + 1
        if jc.hint(jc.all(x == 2), mode="scalar"):
            log.append(traces)
            return log

    assert f(t.Int32(0, 1), "symbolic") == [1] and f(t.Int32(0, 1), "evaluated") == [2]
    tally, TOTAL = TOTAL, None
    assert list(tally.count) == [4, 2] and jc.hint(3, label="x") == 3


CELL = """import jitcore as jc
@jc.syntax
def f(x):
    while x < 3:
        if x > 1:
            x = x + missing
"""


def test_tracebacks_show_the_lines_of_a_notebook_cell(t, monkeypatch):
    name, space = "<ipython-input-1-abc>", {}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    exec(compile(CELL, name, "exec"), space)
    with pytest.raises(NameError, match="missing") as caught:
        space["f"](t.Float(1, 2))
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == name]
    assert [(frame.name, frame.lineno) for frame in frames] == [("f", 4), ("f", 5), ("f", 6)]
    assert frames[-1].line == "x = x + missing"
    innermost, line = list(traceback.walk_tb(caught.tb))[-1]
    shown = inspect.getsourcelines(innermost)[0][line - innermost.f_code.co_firstlineno]
    assert shown.strip() == "x = x + missing"  # As IPython finds it.


def test_printing_shows_the_function_before_and_after(capsys):
    jc.syntax(classify, print_code=True, print_ast=True)
    printed = capsys.readouterr().out
    assert "while n != 1" in printed and "run_while" in printed and "FunctionDef(" in printed


def test_a_statement_leaves_shared_objects_in_place_for_other_threads(t):
    class Scene:
        pass

    scene, seen = Scene(), []
    scene.scale = scale = t.Float(2, 3)

    @jc.syntax
    def f(x):
        while x < 9:
            if x > 0:
                seen.append(vars(scene)["scale"].state)
                x = x * scene.scale
        return x

    assert list(f(t.Float(1, 1))) == [16, 9] and scene.scale is scale
    assert seen == [jc.VarState.Evaluated]


def test_attributes_that_are_no_fields_of_a_dataclass_are_state_too(t, mode):
    @dataclass
    class Counter:
        def __post_init__(self):
            self.n = t.Int32(0)

        def tick(self):
            self.n = self.n + 1

    @jc.syntax
    def f(counter, limit):
        while counter.n < limit:
            counter.tick()

    counter = Counter()
    f(counter, t.Int32(1, 3))
    assert list(counter.n) == [1, 3]


def test_a_wrapper_of_the_users_own_is_rewritten_itself(t):
    @jc.syntax
    @functools.wraps(abs)
    def wrapper(x):
        if x < -1:
            x = abs(x)
        return x

    assert list(wrapper(t.Float(-1, -2))) == [-1, 2]


def test_other_statements_may_surround_and_fill_the_blocks(t, mode):
    @jc.syntax
    def f(x, kind):
        found, text = (
            {},
            """
unindented""",
        )
        try:
            match kind:
                case {"factor": factor}:
                    if x > 1:
                        import math

                        with jc.scoped_set_flag(jc.JitFlag.Contract, False):
                            found["y"] = sum([(last := x * k) for k in range(factor)]) * math.e**0
                        del last
                    else:
                        try:
                            found["y"] = kind["missing"]
                        except KeyError as error:
                            found["y"] = x * len(error.args)
        finally:
            return found["y"], text  # noqa: B012

    y, text = f(t.Float(1, 2), {"factor": 3})
    assert list(y) == [1, 6] and text == "\nunindented"


def test_a_fresh_generator_is_state_of_a_loop_and_its_branches(t, mode):
    @jc.syntax
    def f(i, rng):
        a = b = t.Float(0)
        while i < 2:
            if i >= 0:
                a, b = b, rng.random(t.Float, 2)
            i += 1
        return a, b, rng.random(t.Float, 2)

    assert len({x for draws in f(t.Int32(0, 0), jc.rng(3)) for x in draws}) == 6


def test_derivatives_pass_through_state_captures_and_writes(t, mode):
    @jc.syntax
    def f(x, scale, table, out):
        i, y, lane = t.UInt32(0), x + 0, jc.arange(t.UInt32, 3)
        while jc.hint(i < lane, max_iterations=2):
            if i == 0:
                y *= x
            else:
                y = y * scale + jc.switch(i, [lambda: x, lambda: jc.gather(t.Float, table, 1)])
                jc.scatter_add(out, y, 3)
            i += 1
        return y  # x, x^2 and x^2 * scale + table[1], which is also in `out`.

    x, scale, table, out = t.Float(1, 2, 3), t.Float(5), t.Float(7, 8), jc.zeros(t.Float, 4)
    jc.enable_grad(x, scale, table)
    jc.backward(jc.sum(f(x, scale, table, out)) + jc.sum(out))
    assert [list(jc.grad(v)) for v in (x, scale, table)] == [[1, 4, 60], [18], [0, 2]]


def test_a_misspelt_hint_is_refused_on_a_statement_with_a_jump_too():
    @jc.syntax
    def first(flag):
        if jc.hint(flag, lable="early"):
            return 1
        return 2

    with pytest.raises(TypeError, match="lable"):
        first(True)


def test_a_captured_module_or_optimizer_that_replaces_its_arrays_is_state(t, mode):
    class Total(nn.Module):
        def __init__(self):
            self.sum = t.Float(0, 0)

        def __call__(self, x):
            self.sum = self.sum + x

    total, descent = Total(), opt.SGD(0.25, {"x": t.Float(8, 16)})

    @jc.syntax
    def run(i, wanted):
        while i < 3:
            total(1)
            i += 1
        if wanted:
            descent.step()

    for wanted in True, False, True:
        jc.backward(descent["x"] ** 2)
        run(t.UInt32(0, 1), jc.opaque(t.Bool, wanted))
    assert (list(total.sum), list(descent["x"])) == ([9, 6], [2, 4])
