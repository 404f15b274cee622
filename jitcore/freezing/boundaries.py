"""The arrays and gradients that enter and leave a frozen call.

A replay builds no tape. It can stand in for a call whose inputs are leaves or have been cleared by
a traversal. Its results refuse the derivatives that would have to pass between call and caller.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from jitcore.autodiff import tape, traversal
from jitcore.autodiff.tape import Handle, Mark, Vertex
from jitcore.autodiff.variable import Variable, isolate
from jitcore.freezing.guards import Guard
from jitcore.ir.ops import Op
from jitcore.runtime.script import Script, listed
from jitcore.tracing.node import LOAD, Node, make
from jitcore.trees.evaluation import eval, make_opaque

_REPLAYED = (
    "a derivative cannot pass through a replay of a frozen function. Call backward inside it, "
    "detach its result, or freeze it with enabled=False"
)


def _is_attached(handle: Handle, held: Container[Vertex] | None = None) -> bool:
    """Whether an array or its gradient depends on one that somebody holds, or that is `held`."""
    vertex = handle.vertex
    assert vertex is not None
    if handle.link is not None or vertex.owner() is not handle:
        return True
    if vertex.op is Mark.LEAF or tape.is_spent(vertex):
        return False
    return any(
        (source.owner() is not None if held is None else source in held)
        and not tape.is_spent(source)
        for source in tape.reachable(vertex.sources(), Vertex.sources)
    )


def _status(variable: Variable) -> tuple[bool, ...] | None:
    """All about an array's place on the tape that steers a call."""
    handle = variable._vertex
    if handle is None or (vertex := handle.vertex) is None:
        return None
    if vertex.grad is not None and vertex.grad.op is not LOAD:
        make_opaque(gradient := Variable._of(vertex.grad))
        vertex.grad = gradient._node
    tracked = tape.tracked(variable) is not None
    used = bool(vertex.live_users())
    return tracked and _is_attached(handle), tracked, vertex.op is Mark.LEAF, vertex.flow, used


def _settle(variables: Iterable[Variable]) -> None:
    make_opaque(*[x for x in variables if x._node.op is not LOAD])


def _parts(node: Node) -> tuple[Node, ...]:
    """The nodes that hold the buffers of a value."""
    return node.args if node.length else (node,)


def _vector(*parts: Node) -> Node:
    return make(Op.PACK, parts[0].dtype, parts, None, len(parts))


def _handles(handles: list[Handle], new: Iterable[tuple[Node, Mark]]) -> list[Handle]:
    """The handles of the inputs, and then new ones, which are a LEAF, CLEARED or REFUSED."""
    sources = [handle.vertex for handle in handles]
    cleared = None
    for node, mark in new:
        if mark is Mark.LEAF:
            vertex = tape.leaf(node)
        elif mark is Mark.REFUSED:
            vertex = Vertex(mark, node, None, [handle.vertex for handle in handles], (), _REPLAYED)
        else:
            if cleared is None:  # From all that it may have come from.
                traversal.cut_off(filter(None, sources), cleared := traversal.cleared_vertex(node))
            vertex = Vertex(Op.BROADCAST, node, None, [cleared])
        handles.append(Handle(None).adopt(vertex))
    return handles


def _state(vertex: Vertex) -> tuple[object, ...]:
    return vertex.grad, vertex.flow, vertex.inputs


class _Input(NamedTuple):
    """An array before a call."""

    array: Variable
    node: Node
    handle: Any
    status: tuple[bool, ...] | None
    grad: Node | None


class Boundary:
    """Puts the arrays of an image into memory before a call, and looks at them again after it."""

    def __init__(self, arrays: Sequence[Variable]) -> None:
        _settle(arrays)
        self._inputs: dict[int, _Input] = {}
        for x in arrays:
            status, vertex = _status(x), tape.vertex_of(x)
            grad = vertex.grad if vertex else None
            self._inputs[id(x)] = _Input(x, x._node, x._vertex, status, grad)
        values = (node for x in self._inputs.values() for node in (x.node, x.grad) if node)
        self.nodes = list(dict.fromkeys(part for node in values for part in _parts(node)))
        vertices = filter(None, map(tape.vertex_of, arrays))
        self._states = {v: _state(v) for v in tape.reachable(vertices, Vertex.live_users)}
        self._handles: dict[Handle, str] = {}  # What a script calls those that the call used,
        self.names: dict[Node, str] = {}  # and their nodes.

    def changed(self) -> list[Variable]:
        """The arrays that have a new value or a new derivative."""
        inputs = self._inputs.values()
        return [x for x, node, old, *_ in inputs if x._node is not node or x._vertex is not old]

    def widths(self) -> dict[int, int]:
        return {key: x.node.width for key, x in self._inputs.items()}

    def check(self, guard: Guard, arrays: Sequence[Variable], labels: Sequence[str]) -> None:
        """Have a script put its counterparts of these arrays into memory, and check them."""
        names = [guard.names[id(x)] for x in arrays]
        if names:
            lazy = " or ".join(f"{name}._node.op is not {guard.constant(LOAD)}" for name in names)
            guard.lines.append(f"if {lazy}: {guard.call(_settle, listed(names))}")
        owners = collections.defaultdict(list)
        for x, name, label in zip(arrays, names, labels):
            _, node, handle, status, grad = self._inputs[id(x)]
            owners[node].append(f"id({name})")
            self._check_node(guard, f"{name}._node", node, label, is_sized=True)
            if status is None:
                guard.refuse(f"{name}._vertex is not None and {name}._vertex.vertex", label)
            elif handle in self._handles:
                guard.refuse(f"{name}._vertex is not {self._handles[handle]}", label)
            else:
                guard.refuse(f"{guard.call(_status, name)} != {guard.constant(status)}", label)
                self._handles[handle] = own = guard.local(f"{name}._vertex")
                guard.refuse(f"{own}.vertex.grad is {'' if grad else 'not '}None", label)
                if grad is not None:
                    self._check_node(guard, f"{own}.vertex.grad", grad, label, is_sized=False)
        # Arrays with different nodes are different arrays.
        shared = [group for node, group in owners.items() if len(group) > 1 or node.length]
        guard.refuse_aliases([each for group in shared for each in group])
        guard.refuse_aliases(list(self.names.values()))
        guard.refuse_aliases(list(self._handles.values()))

    def _check_node(
        self, guard: Guard, source: str, node: Node, label: str, is_sized: bool
    ) -> None:
        if node.length:
            guard.refuse(f"{source}.length != {node.length}", label)
            for i, part in enumerate(node.args):
                self._check_node(guard, f"{source}.args[{i}]", part, label, is_sized=False)
        elif node in self.names:
            guard.refuse(f"{source} is not {self.names[node]}", label)
        else:
            self.names[node] = name = guard.local(source)
            device, dtype = guard.constant(node.device), guard.constant(node.dtype)
            width = "" if is_sized else f" or {name}.width != {node.width}"
            guard.refuse(
                f"{name}.device is not {device} or {name}.dtype is not {dtype}{width}", label
            )

    def spare(self, guard: Guard, node: Node) -> str | None:
        """An expression for whether nobody holds an input but arrays that the call changes."""
        owners = [guard.names[id(x)] for x in self.changed() if self._inputs[id(x)].node is node]
        return guard.call(isolate, *owners) if owners else None

    def _fresh(self, arrays: Iterable[Variable]) -> dict[Any, Variable]:
        """One array for each new handle, oldest first."""
        found = [x for x in arrays if tape.vertex_of(x) and x._vertex not in self._handles]
        return {x._vertex: x for x in sorted(found, key=lambda x: x._vertex.vertex.order)}

    def is_crossed(self, arrays: Iterable[Variable], reachable: Iterable[Variable]) -> bool:
        """Whether the call reached into the caller's tape, or left gradients on it."""
        inside = {handle.vertex for handle in self._handles}
        linked = {handle for handle in self._handles if handle.link is not None}
        return (
            any(
                x.status and x.status[0] for x in self._inputs.values() if x.handle in self._handles
            )
            or any(_state(v) != state for v, state in self._states.items() if v not in inside)
            or (bool(linked) and any(x._vertex in linked for x in reachable))
            or any(_is_attached(handle, ()) for handle in self._fresh(arrays))
        )

    def attached(self, arrays: Iterable[Variable], reachable: Iterable[Variable]) -> set[Vertex]:
        """The vertices of those `arrays` through which the caller could differentiate the call."""
        fresh = [handle for handle in self._fresh(arrays) if handle.vertex.op is not Mark.LEAF]
        held = {vertex for x in (reachable if fresh else ()) if (vertex := tape.vertex_of(x))}
        return {handle.vertex for handle in fresh if _is_attached(handle, held)}

    def write(
        self, script: Script, arrays: dict[str, Variable], attached: Container[Vertex]
    ) -> list[Node]:
        """Evaluate these arrays and all new gradients, and have a script assign them.

        Returns the nodes that hold them, which the script finds in `output0` and so on.
        """
        nodes: dict[Node, int] = {}

        def value(node: Node) -> str:
            names = [f"output{nodes.setdefault(part, len(nodes))}" for part in _parts(node)]
            return script.call(_vector, *names) if node.length else names[0]

        def mark(vertex: Vertex) -> str:
            inner = Mark.REFUSED if vertex in attached else Mark.CLEARED
            return script.constant(Mark.LEAF if vertex.op is Mark.LEAF else inner)

        fresh = self._fresh(arrays.values())
        handles: dict[Any, str] = self._handles.copy()
        handles |= {handle: f"handles[{i}]" for i, handle in enumerate(fresh, len(handles))}
        gradients = [
            (name, vertex.grad and Variable._of(vertex.grad), vertex.flow)
            for handle, name in handles.items()
            if _state(vertex := handle.vertex) != self._states.get(vertex)
        ]
        eval(list(arrays.values()), gradients)
        if fresh:
            new = listed(f"({value(x._node)}, {mark(h.vertex)})" for h, x in fresh.items())
            given = listed(self._handles.values())
            script.lines.append(f"handles = {script.call(_handles, given, new)}")
        for name, x in arrays.items():
            script.lines.append(f"{name}._node = {value(x._node)}")
            script.lines.append(f"{name}._vertex = {handles.get(x._vertex)}")
        for name, grad, flow in gradients:
            script.lines.append(f"{name}.vertex.grad = {grad and value(grad._node)}")
            script.lines.append(f"{name}.vertex.flow = {script.constant(flow)}")
        return list(nodes)
