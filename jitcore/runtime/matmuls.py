"""Launching matrix products, each together with the element-wise code that follows it.

A product is a lazy MATMUL node whose operands are in memory. An evaluation computes those behind
its roots before anything else, so no other kernel ever holds one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, cast
from weakref import ref

from jitcore.backends.buffers import Buffer
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.fragments import Fragment
from jitcore.ir.functions import LOOPING
from jitcore.ir.gemm import MAP_WORDS, Gemm, Tiling, column
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.runtime import cache, commands
from jitcore.runtime.planning import operands
from jitcore.runtime.walk import Code, code_of
from jitcore.tracing.indices import views_of
from jitcore.tracing.node import FREE, LITERAL, LOAD, Node, fresh
from jitcore.tracing.views import View

_MATMUL, _GATHER, _CALL, _REGION, _CAST = Op.MATMUL, Op.GATHER, Op.CALL, Op.REGION, Op.CAST
_BUDGET = 200  # The most instructions behind one value that follows a product.
_SCALAR = View(())

lazy: set[ref[Node]] = set()
"""The products that are yet to be computed."""


class Job(Hashable, Protocol):
    """The shapes of the products of one launch. It is the attribute of a MATMUL node."""

    tiling: Tiling
    passes: int  # Through the table.
    bias: View | None

    def across(self, view: View) -> int | None:
        """How far a view of the result's size moves along a row. None if it has no such steps."""

    def table(self, views: Sequence[View | None]) -> NDArray:
        """The table, for further matrices that are read through these views, or as they are."""


def product(job: Job, dtype: VarType, size: int, factors: tuple[Node, ...]) -> Node:
    """The node of A, B and perhaps a bias, all of which are evaluated."""
    node = fresh(_MATMUL, dtype, 0, job, factors, size, factors[0].device, None)
    lazy.add(ref(node, lazy.discard))
    return node


def view_of(node: Node) -> View | None:
    """The view, if a node is no more than one of an array."""
    if node.op is not _GATHER or node.args[2].op is not LITERAL or not node.args[2].attr:
        return None
    return None if node.attr.checked or node.scope else views_of.get(node.args[1])


def compute(roots: list[Node]) -> None:
    """Run the products behind some nodes, and take those that this evaluates out of the list."""
    if len(roots) == 1 and roots[0].op is _MATMUL:
        _store(roots[0], [roots.pop()])
        return
    users, found = _graph(roots)
    wanted = set(map(id, roots))
    for weak in found:
        if getattr(weak(), "op", None) is _MATMUL:  # A launch hook may have evaluated it.
            _store(*_outputs(_followers(weak, users), wanted))
    roots[:] = [node for node in roots if node.op is not LOAD]


def _graph(roots: list[Node]) -> tuple[dict[int, list[ref[Node]]], list[ref[Node]]]:
    """The users of each lazy node, by its id, and the products. Neither keeps a node alive."""
    users: dict[int, list[ref[Node]]] = {id(node): [] for node in roots}
    found, todo = [], [*dict.fromkeys(roots)]
    while todo:
        node = todo.pop()
        if node.op is _MATMUL:
            found.append(ref(node))
        for arg in (*operands(node), *node.attr.siblings()) if node.op is _REGION else node.args:
            if arg.args and arg.runs != FREE:
                if id(arg) not in users:
                    todo.append(arg)
                users.setdefault(id(arg), []).append(ref(node))
    return users, found


def _is_plain(instr: Instr | Node) -> bool:
    loops = (instr.op, instr.dtype.is_float) in LOOPING
    return instr.op.elementwise and not instr.length and not loops


def _cost_of_call(fragment: Fragment) -> int:
    fits = all(instr.op is LITERAL or _is_plain(instr) for instr in fragment.own())
    return fragment.size if fits else _BUDGET


def _followers(product: ref[Node], users: dict[int, list[ref[Node]]]) -> dict[Node, int]:
    """A product and what its kernel can compute from it, in order, each with its uses there."""
    first = cast(Node, product())
    inside, costs, todo = {first: 0}, {id(first): 1}, [*users[id(first)]]
    for weak in todo:
        if (node := weak()) is not None and node.op is not LOAD:
            known = len(inside)
            _cost(node, first, inside, costs, 0)
            for follower in [*inside][known:]:
                todo += users.get(id(follower), ())
    return inside


def _cost(
    node: Node, first: Node, inside: dict[Node, int], costs: dict[int, int], depth: int
) -> int:
    """How many instructions a product's kernel needs for a node, and `_BUDGET` if it cannot."""
    op, cost = node.op, costs.get(id(node), _BUDGET)
    if id(node) in costs or depth > _BUDGET or node.width not in (1, first.width) or node.scope:
        return cost
    if op is LITERAL or op is LOAD:
        return 0
    if view := view_of(node):
        if node.args[0].args[0].op is LOAD and first.attr.across(view) is not None:
            return 1
    elif _is_plain(node) or (op is _CALL and node.attr.size < _BUDGET):
        cost = _cost_of_call(node.attr) if op is _CALL else 1
        for arg in node.args:
            cost += _cost(arg, first, inside, costs, depth + 1) if cost < _BUDGET else 0
        for arg in node.args if cost < _BUDGET else ():
            if arg in inside:
                inside[arg] += 1
                inside[node] = 0
    costs[id(node)] = cost
    return cost


def _outputs(inside: dict[Node, int], wanted: set[int]) -> tuple[Node, list[Node]]:
    """The product, and which of its followers to store so that it is never computed again.

    Reference counts tell what is held from outside: by the user, the tape, or other nodes.
    """
    counts = [*map(sys.getrefcount, inside)]  # The dict and the call hold one reference each.
    first, outputs, held = next(iter(inside)), [], []
    dependent: set[Node] = set()  # These would need the product again.
    for (node, uses), count in zip(inside.items(), counts):
        if id(node) in wanted:
            outputs.append(node)
        elif node is first or not dependent.isdisjoint(node.args):
            if count - 2 > uses:
                held.append(node)
            else:
                dependent.add(node)
    return first, outputs + ([first] if len(held) > 1 else held)


class _Listing:
    """The code of a product's kernel, and the views through which it reads further matrices."""

    def __init__(self, job: Job, dtype: VarType, biased: bool) -> None:
        """It starts with the product of factors of this type, which is `self.product`."""
        self.job, self.dtype = job, dtype
        self.instrs: list[Instr] = []
        self.numbers: list[int] = []
        self.views: list[View | None] = []
        self.buffers: list[Buffer] = []  # Of the matrices after the bias.
        self._values: dict[Node, int] = {}
        self.product = self._emit(Op.INPUT, dtype.wide)
        if biased:
            bias = self.cast(self._read(dtype, job.bias), dtype.wide)
            self.product = self._emit(Op.ADD, dtype.wide, None, self.product, bias)

    def _emit(self, op: Op, dtype: VarType, attr: object = None, *args: int) -> int:
        self.instrs.append(Instr(op, dtype, 0, attr, args))
        return len(self.instrs) - 1

    def cast(self, value: int, dtype: VarType) -> int:
        return value if self.instrs[value].dtype is dtype else self._emit(_CAST, dtype, None, value)

    def add(self, node: Node) -> int:
        if node.op is LITERAL:
            self.numbers.append(node.attr)
            return self._emit(LITERAL, node.dtype)
        if node in self._values:
            return self._values[node]
        if node.op is _MATMUL:
            value = self.cast(self.product, node.dtype)
        elif node.op is LOAD:
            self.buffers.append(node.buffer)
            value = self._read(node.dtype, _SCALAR if node.width == 1 else None)
        elif node.op is _GATHER:
            self.buffers.append(node.args[0].args[0].buffer)
            value = self._read(node.dtype, views_of[node.args[1]])
        else:
            value = self._emit(node.op, node.dtype, node.attr, *map(self.add, node.args))
        return self._values.setdefault(node, value)

    def _read(self, dtype: VarType, view: View | None) -> int:
        self.views.append(view)
        varies = view is None or self.job.across(view)
        return self._emit(LOAD if varies else Op.UNIFORM, dtype, 1 + len(self.views))

    def finish(self, *results: int) -> _Launch:
        job, operands = self.job, 2 + len(self.views)
        self._emit(_MATMUL, self.dtype, Gemm(job.tiling.form, operands, len(results)), *results)
        code, width = code_of(tuple(self.instrs)), column(operands + 1)
        return _Launch(job, self.dtype, code, self.numbers, (job, *self.views), width)


_Key = tuple[Job, *tuple[View | None, ...]]


class _Launch(NamedTuple):
    job: Job
    dtype: VarType
    code: Code
    numbers: list[int]
    key: _Key  # Of the table.
    width: int  # Of a row in it.

    def run(self, device: Device, buffers: list[Buffer]) -> None:
        """Run it on the operands and results of all groups."""
        job, dtype, code, numbers, key, width = self
        table = spare = commands.constant(device, key, _table)
        if job.tiling.cut:
            spare = commands.allocate(device, dtype.wide, job.tiling.spare)
        buffers, lanes = (
            [table, spare, *buffers],
            (table.size - 2 * MAP_WORDS) // width * job.passes,
        )
        found = cache.lookup(device, code, tuple(numbers), len(buffers))
        commands.launch(device, found, lanes, buffers)


@functools.lru_cache(1024)
def _alone(job: Job, dtype: VarType, biased: bool, result: VarType) -> _Launch:
    """The launch of a product that no code follows."""
    listing = _Listing(job, dtype, biased)
    return listing.finish(listing.cast(listing.product, result))


def _table(key: _Key) -> NDArray:
    return key[0].table(key[1:])


def _store(node: Node, outputs: list[Node]) -> None:
    device, factors = node.device, node.args
    buffers, results = [factor.buffer for factor in factors], []
    if outputs == [node]:
        launch = _alone(node.attr, factors[0].dtype, len(factors) > 2, node.dtype)
    else:
        listing = _Listing(node.attr, factors[0].dtype, len(factors) > 2)
        launch = listing.finish(*map(listing.add, outputs))
        buffers += listing.buffers
    for output in outputs:
        results.append(commands.allocate(device, output.dtype, node.width))
    launch.run(device, buffers + results)
    for output, buffer in zip(outputs, results):
        output.become(buffer)
    if node.op is LOAD:
        lazy.discard(ref(node))


def multiply_groups(job: Job, factors: Sequence[Node], sizes: Sequence[int]) -> list[Buffer]:
    """The results of a job that has A, B and perhaps a bias for each of these sizes."""
    device, dtype, count = factors[0].device, factors[0].dtype, len(factors) // len(sizes)
    results = [commands.allocate(device, dtype, size) for size in sizes]
    if any(sizes):
        # The kernel depends on the number of buffers, so that grows in large steps.
        room = 1 if len(sizes) == 1 else 2 << (max(len(sizes) - 1, 4).bit_length() & ~1)
        buffers, used = results[:1] * ((count + 1) * room), (count + 1) * len(sizes)
        for slot in range(count):
            buffers[slot : used : count + 1] = [node.buffer for node in factors[slot::count]]
        buffers[count : used : count + 1] = results
        _alone(job, dtype, count > 2, dtype).run(device, buffers)
    return results
