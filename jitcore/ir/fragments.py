"""Fragments: pieces of trace that one CALL stands for, and their inlining into a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op

_CALLS = Op.CALL, Op.CALL_WRITES


@dataclass(frozen=True, eq=False, slots=True)
class Fragment:
    """One result of a traced function. Caches compare fragments by identity.

    All results of a function share `instrs`, so that common work is inlined once. A call takes only
    the operands that its own result needs, so unused results cost nothing.
    """

    instrs: Sequence[Instr] = field(repr=False)
    result: int
    params: tuple[int, ...]  # The instructions that the operands stand for.
    size: int  # The length of `own()`.
    has_loop: bool

    def own(self) -> list[Instr]:
        """The instructions between its operands and its result."""
        needed = {self.result}
        for at in range(self.result, -1, -1):
            if at in needed and at not in self.params:
                needed.update(self.instrs[at].args)
        return [self.instrs[at] for at in needed.difference(self.params)]


def in_order(graph: Mapping[int, Instr], sinks: Iterable[int]) -> list[Instr]:
    """Sort a graph topologically and renumber it, keeping only what the sinks depend on."""
    instrs: list[Instr] = []
    values: dict[int, int] = {}
    todo = [*sinks][::-1]
    while todo:
        at = todo.pop()
        if at in values:
            continue
        op, dtype, length, attr, args = graph[at]
        # First operands go first, which keeps few values alive in a long sum, and numbers last.
        if missing := [arg for arg in args[::-1] if arg not in values]:
            todo += at, *sorted(missing, key=lambda arg: graph[arg].op not in _NUMBERS)
        else:
            values[at] = len(instrs)
            instrs.append(Instr(op, dtype, length, attr, tuple([values[arg] for arg in args])))
    return instrs


def redirected(instrs: Iterable[Instr], replacements: Mapping[int, int]) -> dict[int, Instr]:
    """Instructions as a graph for `in_order`, in which some operands are replaced by others."""
    return {
        value: Instr(*instr[:4], tuple([replacements.get(arg, arg) for arg in instr.args]))
        for value, instr in enumerate(instrs)
    }


_NUMBERS = Op.LITERAL, Op.ARGUMENT


@dataclass(slots=True)
class _Instance:
    """One use of a traced function: the values of its parameters, and of what was inlined."""

    params: dict[int, int] = field(default_factory=dict)
    values: dict[int, int] = field(default_factory=dict)


class _Inliner:
    """Builds a graph without duplicates, so that a derivative reuses the forward computation."""

    def __init__(self) -> None:
        self.graph: dict[int, Instr] = {}
        self._known: dict[Instr, int] = {}
        # By the id of the instructions, then by a parameter and its value.
        self._instances: dict[int, dict[tuple[int, int], list[_Instance]]] = {}

    def add(self, instr: Instr, args: tuple[int, ...]) -> int:
        if instr.op in _CALLS:
            return self._call(instr.attr, args)
        instr, value = Instr(*instr[:4], args), len(self.graph)
        if not instr.op.unique and (value := self._known.setdefault(instr, value)) in self.graph:
            return value
        self.graph[value] = instr
        if instr.op is Op.AFTER and (region := self.graph[args[1]]).op is Op.REGION:
            # As in the trace, a region makes only the writes that somebody reads.
            tokens = () if args[0] in region.args else args[:1]
            self.graph[args[1]] = region._replace(args=region.args + tokens)
        return value

    def _instance(self, fragment: Fragment, given: dict[int, int]) -> _Instance:
        """Find an earlier use of the function with compatible operands, or start a new one."""
        index = self._instances.setdefault(id(fragment.instrs), {})
        for known in (each for pair in given.items() for each in index.get(pair, [])[-_RECENT:]):
            if all(known.params.get(param, value) == value for param, value in given.items()):
                break
        else:
            known = _Instance()
        for pair in given.items() - known.params.items():
            index.setdefault(pair, []).append(known)
        known.params |= given
        return known

    def _call(self, fragment: Fragment, args: tuple[int, ...]) -> int:
        given = dict(zip(fragment.params, args))
        values, todo = self._instance(fragment, given).values, [fragment.result]
        while todo:
            at = todo.pop()
            if at in values:
                continue
            instr = fragment.instrs[at]
            if missing := [arg for arg in instr.args if arg not in values and arg not in given]:
                todo += at, *missing
            else:
                operands = [given[arg] if arg in given else values[arg] for arg in instr.args]
                values[at] = self.add(instr, tuple(operands))
        return values[fragment.result]


_RECENT = 8
"""How many instances with one operand in common are tried. A miss only repeats some work."""


def inline(instrs: list[Instr]) -> list[Instr]:
    """The same instructions, with each call replaced by what it stands for."""
    if not any(instr.op in _CALLS for instr in instrs):
        return instrs
    inliner = _Inliner()
    values: list[int] = []
    for instr in instrs:
        values.append(inliner.add(instr, tuple([values[arg] for arg in instr.args])))
    sinks = [value for value, instr in zip(values, instrs) if instr.op.sink]
    return in_order(inliner.graph, sinks)
