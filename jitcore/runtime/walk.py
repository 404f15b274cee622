"""Listing the nodes of one kernel as instructions, which are the key of the kernel cache."""

from __future__ import annotations

import functools
from collections.abc import Container

from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.tracing.graph import origin_of, postorder
from jitcore.tracing.node import LITERAL, LOAD, STATE, Node


class Code:
    """A kernel without addresses or widths. Each use of a number is a LITERAL without a value."""

    def __init__(self, instrs: tuple[Instr, ...]) -> None:
        self.instrs = instrs


code_of = functools.lru_cache(4096)(Code)
"""Gives equal instructions the same Code, so that looking that up compares no instruction."""


class Walk:
    """The kernel that stores `sinks`, once earlier kernels have stored the nodes `stored`."""

    def __init__(self, sinks: list[Node], stored: Container[Node]) -> None:
        self._stored = stored
        self._instrs: list[Instr] = []
        self._values: dict[Node, int] = {}
        self.numbers: list[Node] = []  # For each LITERAL.
        self.buffers: list[Node] = []  # For each slot, what it reads, stores or opens.
        self.outputs: dict[Node, int] = {}  # With their slots.
        for sink in sinks:
            self._sink(sink)
        self.code = code_of(tuple(self._instrs))

    def _is_data(self, node: Node) -> bool:
        return node.op is LOAD or node in self._stored

    def _slot(self, node: Node) -> int:
        self.buffers.append(node)
        return len(self.buffers) - 1

    def _sink(self, node: Node) -> None:
        op = node.op if node.op.sink else Op.STORE
        args = node.args if node.op.sink or node.attr is STATE else (node,)
        self._visit(args)
        is_written = op is Op.COMMIT  # Its slot is that of its OPEN.
        slot = self._instrs[self._values[args[1]]].attr if is_written else self._slot(node)
        self.outputs[node] = slot
        attr = None if is_written else slot if op is Op.STORE else (slot, node.attr)
        self._add(node, op, attr, args)

    def _operands(self, node: Node) -> tuple[Node, ...]:
        is_leaf = self._is_data(node) or node.op in (Op.MEMORY, Op.OPEN)
        return () if is_leaf or node in self._values else self._needed(node)

    def _needed(self, node: Node) -> tuple[Node, ...]:
        """A region runs again for the local memory that it fills, but its writes do not."""
        if node.op is not Op.REGION:
            return node.args
        return (*node.args, *(x for x in node.attr.tokens() if origin_of(x) not in self._stored))

    def _visit(self, roots: tuple[Node, ...]) -> None:
        """First operands go first, which keeps few values alive in a long sum."""
        for node in postorder(roots, self._operands):
            if node.op is not LITERAL and node not in self._values:
                self._values[node] = self._add(node, *self._translate(node))

    def _translate(self, node: Node) -> tuple[Op, object, tuple[Node, ...]]:
        """The op, the attribute and the operands that a node has in a kernel."""
        op = node.op
        if self._is_data(node):
            return Op.UNIFORM if node.width == 1 else LOAD, self._slot(node), ()
        if op is Op.INPUT:
            raise RuntimeError("an array was evaluated or read back while a fragment was traced")
        if op is Op.OPEN and not node.args:
            raise RuntimeError(
                "this value cannot be computed: it needs a write that has already run"
            )
        if op in (Op.MEMORY, Op.OPEN):
            return op, self._slot(node.args[0] if op is Op.MEMORY else node), ()
        return op, node.attr.count if op is Op.REGION else node.attr, self._needed(node)

    def _add(self, node: Node, op: Op, attr: object, args: tuple[Node, ...]) -> int:
        instrs, values = self._instrs, []
        for arg in args:
            if arg.op is LITERAL:
                self.numbers.append(arg)
                instrs.append(Instr(LITERAL, arg.dtype, 0, None, ()))
            values.append(len(instrs) - 1 if arg.op is LITERAL else self._values[arg])
        instrs.append(Instr(op, node.dtype, node.length, attr, tuple(values)))
        return len(instrs) - 1
