"""The scheduling walk: from a kernel's nodes to its code, which is the cache key, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jitcore.ir.dtypes import VarType
from jitcore.ir.fragments import in_order, inline
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.runtime.planning import operands
from jitcore.runtime.recomputation import KEEP
from jitcore.tracing.node import LITERAL, LOAD, Node

Code = list[Any]
"""A kernel in prefix notation, which takes one look at each node and no object of its own.

An instruction is a header, `op, dtype, length, attr, number of operands`, and then its operands,
from the last to the first. An operand is an instruction, the position of one that came before, or
the type of a number.
"""

_HEADER, _ATTR = 5, 3
_SPECIAL = {LOAD, Op.MEMORY, Op.OPEN, Op.REGION, Op.REDUCE, Op.SCAN, Op.COMMIT, Op.INPUT}
_STORE, _UNIFORM, _COMMIT = Op.STORE, Op.UNIFORM, Op.COMMIT
_MEMORY, _OPEN, _REGION, _ARGUMENT = Op.MEMORY, Op.OPEN, Op.REGION, Op.ARGUMENT


class NeedsPlan(Exception):
    """The nodes may not fit in one kernel."""


class Walk:
    """The kernel that stores `sinks`, and what its launch needs."""

    __slots__ = ("buffers", "code", "numbers", "opens", "outputs", "planned", "repeats", "values")

    def __init__(self, sinks: list[Node], lanes: int, planned: bool) -> None:
        self.planned = planned
        self.code: Code = []
        self.numbers: list[int] = []
        self.buffers: list[Any] = []  # None where the launch has to allocate.
        self.outputs: dict[Node, int] = {}  # With their slots.
        self.opens: dict[Node, int] = {}
        self.values: dict[Node, int] = {}  # With their positions in the code.
        self.repeats: list[Node] = []  # Nodes that an earlier kernel computed too.
        try:
            for sink in sinks:
                self._sink(sink)
        except NeedsPlan:
            self.abandon()
            raise
        for node in self.repeats:
            if node.runs == KEEP and node.width == lanes and node not in self.outputs:
                self._sink(node)

    def abandon(self) -> None:
        """Take back the note that the nodes have been computed."""
        for node in self.values.keys() - self.repeats:
            node.runs = 0

    def _sink(self, node: Node) -> None:
        op, code = node.op, self.code
        args, start = node.args if op.sink else (node,), len(code)
        code += op if op.sink else _STORE, node.dtype, 0, None, len(args)
        self._visit([*args])
        if op is _COMMIT:
            self.outputs[node] = self.opens[args[1]]
            return
        slot = self.outputs[node] = len(self.buffers)
        self.buffers.append(None)
        code[start + _ATTR] = (slot, node.attr) if op.sink else slot

    def _visit(self, todo: list[Node]) -> None:
        values, code, numbers = self.values, self.code, self.numbers
        while todo:
            node = todo.pop()
            op = node.op
            if op is LITERAL:
                code.append(node.dtype)
                numbers.append(node.attr)
            elif node in values:
                code.append(values[node])
            else:
                attr, args = node.attr, node.args
                if op in _SPECIAL:
                    op, attr, args = self._translate(node)
                values[node] = len(code)
                code += op, node.dtype, node.length, attr, len(args)
                todo += args
                if not node.runs:
                    node.runs = 1
                elif args:
                    self.repeats.append(node)

    def _translate(self, node: Node) -> tuple[Op, Any, tuple[Node, ...]]:
        """The op, attribute and operands in a kernel. Raises if the node needs another kernel."""
        op, slot = node.op, len(self.buffers)
        if op is LOAD:
            self.buffers.append(node.buffer)
            return _UNIFORM if node.width == 1 else op, slot, ()
        if op is _REGION and (self.planned or not node.attr.siblings()):
            return op, node.attr.count, operands(node)
        if op is Op.INPUT:
            raise RuntimeError("the arguments of a fragment have no values while it is traced")
        if op is _MEMORY and node.args[0].op is LOAD:
            self.buffers.append(node.args[0].buffer)
        elif op is _OPEN and not node.args:
            raise RuntimeError(
                "this value cannot be computed: it needs a write that has already run, or whose "
                "kernel was interrupted"
            )
        elif op is _OPEN and node.args[0].op in (LOAD, LITERAL):
            self.buffers.append(None)
            self.opens[node] = slot
        else:
            raise NeedsPlan
        return op, slot, ()


def _items(code: Code) -> Iterator[tuple[int, Any]]:
    """The headers, as lists, and the other operands, each with its position."""
    at = 0
    while at < len(code):
        is_header = isinstance(code[at], Op)
        yield at, code[at : at + _HEADER] if is_header else code[at]
        at += _HEADER if is_header else 1


def number_types(code: Code) -> list[VarType]:
    return [item for _, item in _items(code) if isinstance(item, VarType)]


def _operands(code: Code) -> tuple[list[int], dict[int, list[int]]]:
    """The positions of the sinks, and for each instruction those of its operands, in order."""
    sinks: list[int] = []
    operands: dict[int, list[int]] = {}
    waiting: list[list[int]] = []  # Where the coming items belong.
    for at, item in _items(code):
        (waiting.pop() if waiting else sinks).append(item if isinstance(item, int) else at)
        if isinstance(item, list):
            waiting += [operands.setdefault(at, [])] * item[-1]
    return sinks, {at: found[::-1] for at, found in operands.items()}


def instructions(code: Code, numbers: list[int], arguments: Mapping[int, int]) -> list[Instr]:
    """Each after its operands. The numbers are literals, unless `arguments` has their position."""
    places = (at for at, item in _items(code) if isinstance(item, VarType))
    leaves = {
        at: (_ARGUMENT, code[at], 0, arguments[i]) if i in arguments else (LITERAL, code[at], 0, x)
        for i, (at, x) in enumerate(zip(places, numbers))
    }
    sinks, operands = _operands(code)
    graph = {at: Instr(*leaf, ()) for at, leaf in leaves.items()}
    for at, args in operands.items():
        op, dtype, length, attr = code[at : at + _HEADER - 1]
        graph[at] = Instr(op, dtype, length, attr, tuple(args))
    return inline(in_order(graph, sinks))
