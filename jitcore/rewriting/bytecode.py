"""A function's bytecode as a graph, in a form that hides most of what Python's versions differ in.

The graph has no unconditional jumps, and only one copy of what the compiler duplicates: the test of
a `while`, and short endings. Two functions with equal graphs do the same.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import sys
from collections.abc import Container
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

_Parts = list[tuple[str, object]]
_NULL, _POP, _COPY = ("PUSH_NULL", None), ("POP_TOP", None), ("COPY", 1)
_IGNORED = {
    "NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL", "COPY_FREE_VARS",
    "MAKE_CELL", "END_FOR",
}  # fmt: skip
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_NONE", "RAISE_VARARGS", "RERAISE"}
_SAFE = {"LOAD_CONST", "POP_TOP", "SWAP", "COPY", "RETURN_VALUE", "RETURN_NONE"}  # Never raise.
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST", "LOAD_CLOSURE": "LOAD_FAST", "LOAD_SMALL_INT": "LOAD_CONST",
    "POP_ITER": "POP_TOP", "FORMAT_SIMPLE": "FORMAT_VALUE",
}  # fmt: skip
_SPELLED = {"BINARY_OP", "CALL_INTRINSIC_1", "LOAD_COMMON_CONSTANT", "LOAD_SPECIAL"}
_NUMBERED = {"FORMAT_VALUE", "CONVERT_VALUE"}
_CLASS_LABELS = "__qualname__", "__firstlineno__"
_NULL_FIRST = sys.version_info < (3, 13)


@dataclass(eq=False)
class Step:
    """An instruction. A BRANCH goes to `next` if it pops a true value, and else to `other`."""

    name: str
    arg: Any
    offset: int
    position: Any
    next: Any = None
    other: Any = None
    handler: Any = None  # Where an exception leads.

    @property
    def line(self) -> int:
        return self.position.lineno or 0

    @property
    def successors(self) -> list[Step]:
        return [step for step in (self.next, self.other) if step is not None]


def _parts(instruction: dis.Instruction, code: CodeType) -> _Parts:
    """The steps that an instruction stands for. The last of a conditional jump is its BRANCH."""
    name, value = instruction.opname.replace("_BORROW", ""), instruction.argval
    name, low_bit = _ALIASES.get(name, name), (instruction.arg or 0) & 1
    if name in _IGNORED or name in _JUMPS:
        return [("NOP", None)]
    if name.count("_FAST") == 2:
        first, second = (f"{verb}_FAST" for verb in name.split("_")[::2])
        return [(first, value[0]), (second, value[1])]
    if name == "RETURN_CONST":
        return [("LOAD_CONST", value), ("RETURN_VALUE", None)]
    if name == "LOAD_GLOBAL" and low_bit:
        return [_NULL, (name, value)] if _NULL_FIRST else [(name, value), _NULL]
    if name == "LOAD_METHOD" or (name == "LOAD_ATTR" and low_bit and sys.version_info >= (3, 12)):
        return [("LOAD_ATTR", value), _NULL]
    if name == "LOAD_SUPER_ATTR":
        return [(name, (value, bool((instruction.arg or 0) & 2))), *[_NULL] * low_bit]
    if name.endswith("_OR_POP"):
        return [_COPY, ("BRANCH", "IF_TRUE" in name), _POP]
    if name.startswith("POP_JUMP") and name.endswith("_NONE"):
        return [("LOAD_CONST", None), ("IS_OP", 0), ("BRANCH", "NOT" not in name)]
    if name.startswith("POP_JUMP"):
        return [("BRANCH", name.endswith("TRUE"))]
    if name == "KW_NAMES":
        return [(name, code.co_consts[instruction.arg or 0])]
    if name == "FOR_ITER":
        return [(name, None)]
    if name in _SPELLED:
        return [(name, instruction.argrepr)]
    return [(name, instruction.arg or 0 if name in _NUMBERED else value)]


def _linked(code: CodeType) -> list[Step]:
    bytecode = dis.Bytecode(code)
    steps: list[Step] = []
    starts: dict[int, Step] = {}
    targets: dict[Step, int] = {}
    for instruction in bytecode:
        at = instruction.offset
        own = [Step(*part, at, instruction.positions) for part in _parts(instruction, code)]
        if instruction.opcode in dis.hasjrel:
            targets[next((s for s in own if s.name == "BRANCH"), own[0])] = instruction.argval
        starts[at] = own[0]
        steps += own
    for step, following in itertools.pairwise(steps):
        step.next = None if step.name in _ENDS else following
    for step, target in targets.items():
        if step.name == "NOP":
            step.next = starts[target]
        elif step.name == "BRANCH" and step.arg:
            step.next, step.other = starts[target], step.next
        else:
            step.other = starts[target]
        step.arg = None
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        for step in steps:
            if entry.start <= step.offset < entry.end:
                step.handler = starts[entry.target]
    return steps


def _value(arg: object) -> object:
    """What tells apart the constants that Python takes for equal, such as 0, 0.0 and -0.0."""
    if isinstance(arg, frozenset):
        return frozenset(map(repr, arg))
    return arg.co_name if isinstance(arg, CodeType) else repr(arg)


def _skip(step: Step, lines: Container[int]) -> None:
    """Turn a step on one of these lines into a jump past the statement that it belongs to."""
    todo, seen = [step], set()
    while todo and (last := todo.pop()).line in lines and last.name != "RETURN_NONE":
        todo += [successor for successor in last.successors if successor not in seen]
        seen.add(last)
    step.name, step.next, step.other = "NOP", last, None


def _without_negation(step: Step, steps: list[Step]) -> None:
    """Branch on `is` or `in`, since the compiler may or may not fold a `not` into them."""
    branch = step.next
    while branch.name == "NOP" and branch.next is not branch:
        branch = branch.next
    if branch.name == "BRANCH":
        flipped = replace(branch, next=branch.other, other=branch.next)
        step.arg, step.next = 0, flipped
        steps.append(flipped)


def graph(code: CodeType, skipped: Container[int] = ()) -> Step:
    """The first step of some code. Statements on the `skipped` lines are left out."""
    steps = _linked(code)
    for step in steps:
        if step.name == "LOAD_CONST" and step.arg is None and step.next.name == "RETURN_VALUE":
            step.name, step.next = "RETURN_NONE", None
        elif step.next and step.next.name == "STORE_NAME" and step.next.arg in _CLASS_LABELS:
            step.arg = None  # They depend on what surrounds the class.
        elif step.name in ("IS_OP", "CONTAINS_OP") and step.arg:
            _without_negation(step, steps)
    for step in steps:
        if step.line in skipped and step.name != "RETURN_NONE":
            _skip(step, skipped)
    entry = Step("ENTRY", None, -1, steps[0].position, steps[0])
    replaced = {step: step.next for step in steps if step.name == "NOP" and step.next is not step}
    steps = [entry, *steps]
    while replaced:
        steps = [step for step in steps if step not in replaced]
        for step in steps:
            links = (_final(link, replaced) for link in (step.next, step.other, step.handler))
            step.next, step.other, step.handler = links
        known: dict[object, Step] = {}
        replaced = {}
        for step in steps:
            place = None if step.name in ("BRANCH", "RETURN_NONE") else step.position
            handler = None if step.name in _SAFE else step.handler
            key = step.name, _value(step.arg), place, step.next, step.other, handler
            if (first := known.setdefault(key, step)) is not step:
                replaced[step] = first
    return entry.next  # type: ignore[no-any-return]


def _final(step: Step | None, replaced: dict[Step, Step]) -> Step | None:
    for _ in replaced:  # The jumps of `while True: pass` never end.
        if step not in replaced:
            break
        step = replaced[step]
    return step


def _signature(code: CodeType) -> tuple[object, ...]:
    flags = code.co_flags & ~(inspect.CO_NESTED | 1 << 27)  # The latter marks a method.
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return counts, flags & 0xFFF, code.co_varnames[: counts[0] + counts[2]], code.co_freevars


def _significant(step: Step | None) -> Step | None:
    """Whether a call has a NULL depends on the module's imports, and changes nothing."""
    while step is not None and step.name == "PUSH_NULL":
        step = step.next
    return step


def equivalent(a: CodeType, b: CodeType, skipped: Container[int] = ()) -> bool:
    """Whether two functions take the same steps on every path, but for the `skipped` lines."""
    todo: list[tuple[Step | None, Step | None]] = [(graph(a, skipped), graph(b, skipped))]
    seen = set()
    while todo:
        x, y = map(_significant, todo.pop())
        if x is None or y is None:
            if x is not y:
                return False
        elif (x, y) not in seen:
            seen.add((x, y))
            if (x.name, _value(x.arg)) != (y.name, _value(y.arg)):
                return False
            if isinstance(x.arg, CodeType) and not equivalent(x.arg, y.arg, skipped):
                return False
            todo += [(x.next, y.next), (x.other, y.other)]
            todo += [] if x.name in _SAFE else [(x.handler, y.handler)]
    return _signature(a) == _signature(b)


def in_order(start: Step, stops: Container[Step | None] = ()) -> list[Step]:
    """The steps that `start` leads to without passing a stop, each before those that follow it."""
    order, seen = [], {start}
    todo = [(start, iter(() if start in stops else start.successors))]
    while todo:
        step = next((step for step in todo[-1][1] if step not in seen), None)
        if step is None:
            order.append(todo.pop()[0])
        else:
            seen.add(step)
            todo.append((step, iter(() if step in stops else step.successors)))
    return order[::-1]
