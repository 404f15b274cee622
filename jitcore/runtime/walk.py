"""The walk over one kernel: from its nodes to its code, which is the cache key, and back."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from jitcore.ir.dtypes import VarType
from jitcore.ir.fragments import in_order, inline
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.runtime.planning import extent, operands
from jitcore.runtime.recomputation import KEEP
from jitcore.tracing.node import LITERAL, LOAD, STATE, Node

_HEADER, _ATTR = 5, 3


class Code(tuple[Any, ...]):
    """A kernel in prefix notation, without addresses, widths or the values of numbers.

    An instruction is a header, `op, dtype, length, attr, number of operands`, and then its
    operands, from the last to the first. An operand is an instruction, the position of one that
    came before, or the type of a number.
    """

    def __init__(self, _: Iterable[Any]) -> None:
        self._hash = tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class Walk:
    """The kernel that stores `sinks`, once earlier kernels have stored the nodes `stored`."""

    def __init__(self, sinks: list[Node], stored: Container[Node]) -> None:
        self._stored = stored
        self._code: list[Any] = []
        self._values: dict[Node, int] = {}  # With their positions in the code.
        self.numbers: list[tuple[Node, int]] = []  # Each is an operand of a node.
        self.buffers: list[Node] = []  # For each slot, what it reads, stores or opens.
        self.outputs: dict[Node, int] = {}  # With their slots.
        for sink in sinks:
            self._sink(sink)
        lanes = extent(sinks[0])
        for node in [node for node in self._values if node.runs == KEEP and node.width == lanes]:
            if node not in self.outputs and not self._is_data(node):
                self._sink(node)
        self.code = Code(self._code)

    def _is_data(self, node: Node) -> bool:
        return node.op is LOAD or node in self._stored

    def _sink(self, node: Node) -> None:
        op, code = node.op, self._code
        start = len(code)
        code += op if op.sink else Op.STORE, node.dtype, 0, None, len(node.args) if op.sink else 1
        values = node.args if op.sink or node.attr is STATE else (node,)
        self._visit([(x, node, i) for i, x in enumerate(values)])
        if op is Op.COMMIT:
            self.outputs[node] = code[self._values[node.args[1]] + _ATTR]
            return
        slot = self.outputs[node] = len(self.buffers)
        self.buffers.append(node)
        code[start + _ATTR] = (slot, node.attr) if op.sink else slot

    def _visit(self, todo: list[tuple[Node, Node, int]]) -> None:
        values, code = self._values, self._code
        while todo:
            node, user, position = todo.pop()
            if node.op is LITERAL:
                code.append(node.dtype)
                self.numbers.append((user, position))
            elif node in values:
                code.append(values[node])
            else:
                op, attr, args = self._translate(node)
                values[node] = len(code)
                code += op, node.dtype, node.length, attr, len(args)
                todo += [(arg, node, i) for i, arg in enumerate(args)]

    def _translate(self, node: Node) -> tuple[Op, Any, tuple[Node, ...]]:
        """The op, the attribute and the operands that a node has in a kernel."""
        op, slot = node.op, len(self.buffers)
        if self._is_data(node):
            op = Op.UNIFORM if node.width == 1 else LOAD
        elif op is Op.INPUT:
            raise RuntimeError("an array was evaluated or read back while a fragment was traced")
        elif op is Op.OPEN and not node.args:
            raise RuntimeError(
                "this value cannot be computed: it needs a write that has already run"
            )
        elif op not in (Op.MEMORY, Op.OPEN):
            return op, node.attr.count if op is Op.REGION else node.attr, operands(node)
        self.buffers.append(node.args[0] if op is Op.MEMORY else node)
        return op, slot, ()


def _items(code: Code) -> Iterator[tuple[int, Any]]:
    """The headers, as lists, and the other operands, each with its position."""
    at = 0
    while at < len(code):
        is_header = isinstance(code[at], Op)
        yield at, [*code[at : at + _HEADER]] if is_header else code[at]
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
        at: (Op.ARGUMENT, code[at], 0, arguments[i])
        if i in arguments
        else (LITERAL, code[at], 0, x)
        for i, (at, x) in enumerate(zip(places, numbers))
    }
    sinks, operands = _operands(code)
    graph = {at: Instr(*leaf, ()) for at, leaf in leaves.items()}
    for at, args in operands.items():
        op, dtype, length, attr = code[at : at + _HEADER - 1]
        graph[at] = Instr(op, dtype, length, attr, tuple(args))
    return inline(in_order(graph, sinks))
