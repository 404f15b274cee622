"""A syntax tree for a function whose source is gone, from the graph of its bytecode.

It recognises what the compiler usually makes of a statement, and may be wrong about anything else.
So the caller compiles the tree, and uses it only if that gives `equivalent` code.
"""

from __future__ import annotations

import ast
import collections
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from jitcore.rewriting import definitions
from jitcore.rewriting.bytecode import Step, graph, in_order
from jitcore.rewriting.expressions import HIDDEN, Machine, Slot, located

_JUMPS = ast.Return, ast.Raise, ast.Break, ast.Continue
_NO_EXPRESSION = "BEFORE_WITH", "LOAD_SPECIAL"
_PATIENCE = 20  # Steps for each byte of code. Looking ahead takes some of them several times.
_POPS_ITERATORS = sys.version_info >= (3, 13)


class _Bounds(NamedTuple):
    """Where a block ends, and where `continue` and `break` lead."""

    end: Step | None
    head: Step | None = None
    after: Step | None = None


class _Test(NamedTuple):
    """A condition, and the steps that follow if it holds and if it does not."""

    value: ast.expr
    then: Step
    otherwise: Step

    def leading_to(self, step: Step) -> _Test:
        if step is self.then:
            return self
        return _Test(located(ast.UnaryOp(ast.Not(), self.value), step), self.otherwise, self.then)


def decompile(code: CodeType) -> ast.FunctionDef:
    tree: ast.FunctionDef = definitions.define(code, _statements)
    return tree


def _statements(code: CodeType) -> list[ast.stmt]:
    start = graph(code)
    end = next((step for step in in_order(start) if step.name == "RETURN_NONE"), None)
    return _Decompiler(len(code.co_code) * _PATIENCE).root(start, _Bounds(end))


def _join(starts: list[Step], bounds: _Bounds) -> Step | None:
    """The first step to which all of these lead, other than by a jump."""
    first, *others = (in_order(start, bounds) for start in starts)
    common = set(first).intersection(*others)
    inner = (s for s in first if s in common and s not in bounds and s.name != "RETURN_NONE")
    return next(inner, bounds.end if bounds.end in common else None)


def _handlers(step: Step) -> Iterator[Step]:
    """The exception handlers of the `try` statements around a step, from the inside out."""
    while (step := step.handler) is not None:
        if step.name == "PUSH_EXC_INFO" and step.next.name != "WITH_EXCEPT_START":
            yield step


def _until(step: Step, *names: str) -> Step:
    while step.name not in names:
        step = step.next
    return step


def _assertion(statements: list[ast.stmt]) -> list[ast.expr] | None:
    """If these only raise what an `assert` does: its message, if it has one."""
    error = getattr(statements[0], "exc", None) if len(statements) == 1 else None
    name = getattr(getattr(error, "func", error), "id", None)
    return getattr(error, "args", []) if name == "<AssertionError>" else None


class _Decompiler:
    def __init__(self, patience: int) -> None:
        self.patience = iter(range(patience))
        self.heads: set[Step] = set()  # Of the `while` loops that have not been entered.
        self.opened: set[Step] = set()  # The handlers of the `try` statements that have.

    def root(self, start: Step, bounds: _Bounds, *stack: object) -> list[ast.stmt]:
        """A block that only the start of the function or an exception leads to."""
        order = {step: at for at, step in enumerate(in_order(start, bounds))}
        for step in order.keys() - bounds:
            back = (head for head in step.successors if order[head] <= order[step])
            self.heads.update(head for head in back if head.name != "FOR_ITER")
        return self.block(start, bounds, *stack).statements

    def block(self, start: Step, bounds: _Bounds, *stack: object) -> Machine:
        machine = Machine(list(stack))
        step: Step | None = start
        while step is not None and step is not bounds.end:
            step = self._advance(machine, step, bounds)
        return machine

    def _advance(self, machine: Machine, step: Step, bounds: _Bounds) -> Any:
        """Take a step, or the whole statement that it starts. Returns the next one, if any."""
        if step is bounds.head or step is bounds.after:
            machine.emit(ast.Continue() if step is bounds.head else ast.Break(), step)
            return None
        return self._statement(machine, step, bounds)

    def _statement(self, machine: Machine, step: Step, bounds: _Bounds) -> Any:
        handlers = [handler for handler in _handlers(step) if handler not in self.opened]
        if step in self.heads and (not handlers or step in in_order(handlers[-1], bounds)):
            return self._while(machine, step, bounds)
        if handlers:
            return self._try(machine, step, handlers[-1], bounds)
        return self._step(machine, step, bounds)

    def _step(self, machine: Machine, step: Step, bounds: _Bounds) -> Any:
        if next(self.patience, None) is None:
            raise LookupError("a loop was not recognised")
        match step.name:
            case "BRANCH":
                return self._passed(machine, step) or self._if(machine, step, bounds)
            case "FOR_ITER":
                return self._for(machine, step, bounds)
            case "BEFORE_WITH":
                return self._with(machine, machine.pop(1)[0], step.next, bounds)
            case "LOAD_SPECIAL":
                return self._with(machine, machine.pop(2)[0], _until(step, "CALL").next, bounds)
            case "RETURN_VALUE" | "RETURN_NONE":
                machine.emit(ast.Return(*machine.pop(step.name == "RETURN_VALUE")), step)
            case "RAISE_VARARGS":
                machine.emit(ast.Raise(*machine.pop(step.arg)), step)
            case "LOAD_CONST" if _forgets_exception(step):
                return step.next.next.next
            case name if name != "RERAISE":
                machine.run(step)
        return step.next

    def _passed(self, machine: Machine, step: Step) -> Any:
        """The step after a branch that is part of a comparison or of a call, if it is one."""
        test, stack = machine.stack[-1], machine.stack
        if not isinstance(test, ast.Compare):
            return None
        last = test.comparators[-1]
        if getattr(last, "id", "").startswith("<"):  # A shortcut for `any` or `all`.
            stack.pop()
            return step.other
        for depth in 2, 3:  # In `a < b < c`, `b` waits below the first result and its copy.
            if len(stack) >= depth and stack[-depth] is last:
                del stack[1 - depth :]
                vars(last)["chain"] = test
                return step.next if depth == 2 else step.next.next
        return None

    def _tests_at(self, start: Step, bounds: _Bounds, in_loop: bool) -> Iterator[_Test]:
        """The conditions that begin at a step, if it begins nothing else."""
        machine, step = Machine(), start
        while step.name != "BRANCH" or len(machine.stack) != 1:
            loops = step.name == "FOR_ITER" and len(machine.values) < 2
            if loops or step.name in _NO_EXPRESSION or not self.opened.issuperset(_handlers(step)):
                return
            try:
                step = self._step(machine, step, bounds)
            except AttributeError:  # It needs a value from before the start.
                return
            ended = machine.statements or machine.stores or not machine.values
            if step is None or step in bounds or step in self.heads or ended:
                return
        yield from self._tests(machine.stack[0], step, bounds, in_loop)

    def _tests(
        self, value: ast.expr, step: Step, bounds: _Bounds, in_loop: bool
    ) -> Iterator[_Test]:
        """A condition, and then with ever more operands of `and` and `or`."""
        test: _Test | None = _Test(value, step.next, step.other)
        while test is not None:
            yield test
            test = self._extended(test, bounds, in_loop)

    def _extended(self, test: _Test, bounds: _Bounds, in_loop: bool) -> _Test | None:
        for inner, shared in (test.then, test.otherwise), (test.otherwise, test.then):
            if inner in bounds or inner in self.heads:
                continue
            for other in self._tests_at(inner, bounds, in_loop):
                if shared not in other[1:]:
                    continue
                # An `if` inside another has the same code, and unlike `and` it takes arrays.
                nested = not in_loop and other.value.lineno != test.value.lineno
                if nested and _join([other.then, other.otherwise], bounds) in (shared, None):
                    break
                op: ast.boolop
                onward = other.then if shared is other.otherwise else other.otherwise
                if shared is test.then:
                    op, other = ast.Or(), other.leading_to(shared)
                else:
                    op, other = ast.And(), other.leading_to(onward)
                both = ast.copy_location(ast.BoolOp(op, [test.value, other.value]), test.value)
                return other._replace(value=both)
        return None

    def _if(self, machine: Machine, step: Step, bounds: _Bounds) -> Step | None:
        (value,) = machine.pop(1)
        kept = machine.stack[-1:] == [value]  # As the result of `and` or `or`.
        test = _Test(value, step.next, step.other)
        if kept:
            value.tested = True
        else:
            *_, test = self._tests(value, step, bounds, in_loop=False)
        join = _join([test.then, test.otherwise], bounds)
        if not kept:
            first = min(
                test[1:], key=lambda side: (side is join, side is not bounds.after, side.offset)
            )
            test = test.leading_to(first)
        inner = bounds._replace(end=join or bounds.end)
        then, otherwise = (self.block(side, inner, *machine.stack) for side in test[1:])
        if then.values and otherwise.values and not (then.statements or otherwise.statements):
            a, b = then.stack.pop(), otherwise.stack.pop()
            result: ast.expr = ast.IfExp(test.value, a, b)
            if kept:
                result = ast.BoolOp(
                    *((ast.Or(), [a, b]) if a is value else (ast.And(), [a, b][::-1]))
                )
            machine.stack = [*then.stack, located(result, step)]
            return join
        if join is not None and then.values:  # Two `return`s share the way out of a `with`.
            for side in then, otherwise:
                side.statements += self.block(join, bounds, *side.stack).statements
            join = None
        body, rest = then.statements, otherwise.statements
        if _assertion(rest) is not None:
            test, body, rest = test.leading_to(test.otherwise), rest, body
        statement: Any = ast.If(test.value, body, [])
        if (message := _assertion(body)) is not None:
            statement = ast.Assert(test.leading_to(test.otherwise).value, *message)
        elif not (body and isinstance(body[-1], _JUMPS)):
            statement.orelse, rest = rest, []
        machine.statements += [ast.copy_location(statement, value), *rest]
        return join

    def _loop(
        self, head: Step, leave: Step | None, bounds: _Bounds
    ) -> tuple[_Bounds, list[ast.stmt]]:
        """The bounds of a loop's body, and its `else`. Its test leads to `leave`."""
        inside = _cycle(head, bounds)
        exits = [s for step in inside for s in step.successors if s not in inside]
        reach = [in_order(start, bounds) for start in sorted(exits, key=lambda s: -s.offset)]
        counts = collections.Counter(s for order in reach for s in order if s.name != "RETURN_NONE")
        candidates = in_order(leave, bounds) if leave else [s for order in reach for s in order]
        after = max(candidates, key=counts.__getitem__, default=None)
        otherwise = self.block(leave, bounds._replace(end=after)).statements if leave else []
        return _Bounds(head, head, after), otherwise

    def _while(self, machine: Machine, head: Step, bounds: _Bounds) -> Step | None:
        self.heads.remove(head)
        inside, test = _cycle(head, bounds), None
        for found in self._tests_at(head, bounds._replace(head=head), in_loop=True):
            if (found.then in inside) != (found.otherwise in inside):
                test = found.leading_to(found.then if found.then in inside else found.otherwise)
        inner, otherwise = self._loop(head, test.otherwise if test else None, bounds)
        body = self.block(test.then, inner).statements if test else self._entered(head, inner)
        machine.emit(ast.While(test.value if test else ast.Constant(True), body, otherwise), head)
        return inner.after

    def _entered(self, start: Step, bounds: _Bounds) -> list[ast.stmt]:
        """The statements of a block, even if it starts at the head of the loop around it."""
        machine = Machine()
        if start is bounds.head:
            start = self._statement(machine, start, bounds)
        return machine.statements + self.block(start, bounds, *machine.stack).statements

    def _for(self, machine: Machine, head: Step, bounds: _Bounds) -> Any:
        loop: ast.For = ast.For(ast.Name(""), machine.pop(1)[0], [], [])
        if machine.values:  # Only a comprehension runs in the middle of an expression.
            inner = _Bounds(head, head, head.other)
        else:
            inner, loop.orelse = self._loop(head, head.other, bounds)
        target = Slot(lambda target: setattr(loop, "target", target))
        loop.body = self.block(head.next, inner, target).statements
        if not machine.values:
            machine.emit(loop, head)
            return inner.after
        empty = machine.stack[-1]
        result = definitions.comprehension(f"{type(empty).__name__}Comp", loop)
        machine.stack[-1] = ast.copy_location(located(result, head), empty)
        return head.other.next if head.other.name == "POP_TOP" and _POPS_ITERATORS else head.other

    def _with(self, machine: Machine, manager: ast.expr, start: Step, bounds: _Bounds) -> Any:
        item, after = ast.withitem(manager), _until(start.handler, "POP_EXCEPT").next
        while after.name == "POP_TOP":
            after = after.next
        target = Slot(lambda target: setattr(item, "optional_vars", target))
        inner = bounds._replace(end=after)
        body = self.block(start, inner, HIDDEN if start.name == "POP_TOP" else target)
        machine.statements.append(ast.copy_location(ast.With([item], body.statements), manager))
        return after

    def _try(self, machine: Machine, start: Step, handler: Step, bounds: _Bounds) -> Step | None:
        self.opened.add(handler)
        statement = ast.Try([], [], [], [])
        machine.emit(statement, start)
        step = handler.next
        clause = next((s for s in in_order(step) if s.name in ("BRANCH", "CHECK_EXC_MATCH")), step)
        if step.name == "POP_TOP" or (clause.name, clause.line) == ("CHECK_EXC_MATCH", step.line):
            after = end = _join([start, handler], bounds) or bounds.end
            statement.handlers = list(self._clauses(step, bounds._replace(end=end)))
        else:  # The code of `finally` is there once more for the path without an exception.
            statement.finalbody = self.root(step, _Bounds(None))
            copied = {s.position for s in in_order(step)}
            ahead = itertools.dropwhile(
                lambda s: s.position != step.position, in_order(start, bounds)
            )
            end = next(ahead)
            after = next(s for s in ahead if s.position not in copied or s.name == "RETURN_NONE")
        for line in self._entered(start, bounds._replace(end=end)):
            late = statement.handlers and line.lineno > statement.handlers[0].lineno
            (statement.orelse if late or statement.orelse else statement.body).append(line)
        return after

    def _clauses(self, step: Step | None, bounds: _Bounds) -> Iterator[ast.ExceptHandler]:
        while step is not None and step.name != "RERAISE":
            clause = located(ast.ExceptHandler(None, None, []), step)
            start, following = step, None
            if step.name != "POP_TOP":
                match = _until(step, "CHECK_EXC_MATCH")
                (clause.type,) = self.block(step, _Bounds(match)).stack
                start, following = match.next.next, match.next.other
                clause.name = start.arg
            clause.body = self.root(start.next, bounds)
            yield clause
            step = following


def _forgets_exception(step: Step) -> bool:
    """Whether this is the `error = None; del error` that ends an `except` clause."""
    store, delete = step.next, step.next.next
    deleted = delete is not None and delete.name.startswith("DELETE") and delete.arg == store.arg
    return deleted and store.name.startswith("STORE") and delete.position == store.position


def _cycle(head: Step, bounds: _Bounds) -> set[Step]:
    """The steps between the head of a loop and its next turn."""
    steps = [step for step in in_order(head, set(bounds) - {head}) if step not in bounds]
    inside, count = {head}, 0
    while count != (count := len(inside)):
        inside.update(step for step in reversed(steps) if not inside.isdisjoint(step.successors))
    return inside
