"""The tape: a graph of the computations whose derivatives somebody may ask for.

A vertex holds its inputs strongly and its consumers weakly. Only arrays hold handles, and only
handles hold what a differentiable gradient was computed from, so that nothing forms a cycle.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet, ref

from jitcore.autodiff.variable import Variable
from jitcore.backends.interface import Device
from jitcore.ir.dtypes import Symbol, VarType
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.flags import Setting
from jitcore.tracing.node import Node, Scope, lock
from jitcore.tracing.pending import pending


class Mark(Symbol):
    """What a vertex stands for, where no op says so."""

    LEAF = auto()
    CLEARED = auto()  # Takes the place of the inputs along which a traversal has passed.
    REFUSED = auto()  # attr: why there is no derivative.
    VIEW = auto()  # attr: a View of each input. See `rearranging.py`.
    STORE = auto()  # A write to local memory. See `local.py`.
    CUSTOM = auto()  # attr: the user's rules.


class Flow(Flag):
    """The directions in which a stored gradient is yet to be passed on."""

    SPENT = 0
    FORWARD = auto()
    BACKWARD = auto()
    SEED = FORWARD | BACKWARD
    LOST = auto()  # It should have come through a cleared graph.


class Typed(Protocol):
    """A node or a vertex."""

    device: Device
    dtype: VarType
    width: int
    length: int


_CLEARED, _SPENT = Mark.CLEARED, Flow.SPENT
_FEW = 32  # Up to this many weak references, the dead ones are not worth dropping.
_clock, _order = itertools.count(), operator.attrgetter("order")
_new = object.__new__
_then = 0  # What `now` has returned last.
V = TypeVar("V", bound=Variable)


class _WeakList(list["ref[Vertex]"]):
    """Whoever appends calls `prune` once it is longer than `limit`."""

    limit = _FEW

    def prune(self) -> None:
        with lock:  # Other threads may append meanwhile.
            known = self[:]
            self[: len(known)] = filter(operator.call, known)
        self.limit = max(_FEW, 4 * len(self))


_unlisted = _WeakList()
"""Vertices that are not yet among the consumers of their inputs. A reverse traversal never asks."""
_note = _unlisted.append


class Vertex:
    """One computation. `saved` has the nodes that its rule needs, by position, and else None.

    It is dormant, that is not `active`, if it depends only on parameters of a loop that is still
    being traced, and that may yet become differentiable in a later iteration.
    """

    __slots__ = (
        "__weakref__", "active", "attr", "consumers", "device", "dtype", "epoch", "flow", "grad",
        "handle", "inputs", "length", "op", "order", "saved", "scope", "watcher", "width",
    )  # fmt: skip

    grad: Node | None
    handle: ref[Handle] | None
    consumers: _WeakList | None  # Read them through `users`.
    watcher: Callable[[], None] | None  # What to call when a traversal next reaches it.

    def __init__(
        self,
        op: Op | Mark,
        like: Typed,
        scope: Scope | None,
        inputs: Sequence[Vertex | None] = (),
        saved: Sequence[Node | None] = (),
        attr: Any = None,
    ) -> None:
        self.op, self.attr, self.scope = op, attr, scope
        self.inputs, self.saved = inputs, saved
        self.device, self.dtype = like.device, like.dtype
        self.width, self.length = like.width, like.length
        self.order, self.epoch = next(_clock), pending.evaluations
        self.grad = self.handle = self.consumers = self.watcher = None
        self.flow, self.active = _SPENT, False
        for source in inputs:
            if source is not None and source.active:
                self.active = True
                break
        _note(ref(self))
        if len(_unlisted) > _unlisted.limit:
            _unlisted.prune()

    def feed(self, consumer: Vertex) -> None:
        with lock:
            if self.consumers is None:
                self.consumers = _WeakList()
            self.consumers.append(ref(consumer))
            if len(self.consumers) > self.consumers.limit:
                self.consumers.prune()

    def owner(self) -> Handle | None:
        """The handle through which somebody can still read the gradient."""
        return None if self.handle is None else self.handle()

    def sources(self) -> Iterator[Vertex]:
        return filter(None, self.inputs)

    def users(self) -> Iterator[Vertex]:
        """The consumers that still depend on it, except for those in a finished region's body."""
        if _unlisted:
            _list_consumers(self)
        for weak in tuple(self.consumers or ()):
            user = weak()
            if user is None or (user.scope is not None and user.scope.refusal):
                continue
            if user.op is _CLEARED or self in user.inputs:
                yield user

    def live_users(self) -> list[Vertex]:
        """The users along whose edges no traversal has cleared the way."""
        return [user for user in self.users() if user.op is not _CLEARED]


def _list_consumers(after: Vertex) -> None:
    """Make the vertices since this one known to their inputs. Other threads may append more."""
    with lock:
        for at in range(len(_unlisted) - 1, -1, -1):
            if (user := _unlisted[at]()) is after:
                break
            for source in user.sources() if user else ():
                source.feed(user)  # type: ignore[arg-type]
            del _unlisted[at]


class Handle:
    """What arrays hold of a vertex. `link` is the vertex of its gradient, if that has one."""

    __slots__ = ("__weakref__", "link", "vertex")

    def __init__(self, vertex: Vertex | None) -> None:
        self.vertex = vertex
        self.link: Vertex | None = None

    def adopt(self, vertex: Vertex | None) -> Handle:
        """Become the handle through which the gradient of a vertex is read."""
        self.vertex = vertex
        if vertex is not None:
            vertex.handle = ref(self)
        return self


def reachable(roots: Iterable[Vertex], step: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """The roots and all that `step` leads to from them, each after its inputs."""
    found = set(roots)
    todo = list(found)
    while todo:
        for vertex in step(todo.pop()):
            if vertex not in found:
                found.add(vertex)
                todo.append(vertex)
    return sorted(found, key=_order)


def ancestors(roots: Iterable[Vertex]) -> list[Vertex]:
    """What `reachable` finds along the inputs that are active, in a third of its time."""
    found = list(seen := set(roots))
    for vertex in found:  # Which grows on the way.
        for source in vertex.inputs:
            if source is not None and source not in seen and source.active:
                seen.add(source)
                found.append(source)
    found.sort(key=_order)
    return found


def dependents(sources: Iterable[Vertex], vertices: Iterable[Vertex]) -> set[Vertex]:
    """The sources, and those of some vertices, each after its inputs, that depend on them."""
    found = set(sources)
    for vertex in vertices if found else ():
        if not found.isdisjoint(vertex.inputs):
            found.add(vertex)
    return found


class Visibility(NamedTuple):
    """Computations track the vertices made from time `since` on, and `shown`, but not `hidden`."""

    since: float = 0
    shown: frozenset[Vertex] = frozenset()
    hidden: frozenset[Vertex] = frozenset()

    def hiding(self, vertices: frozenset[Vertex]) -> Visibility:
        return self._replace(hidden=self.hidden | vertices)

    def showing(self, vertices: frozenset[Vertex]) -> Visibility:
        return Visibility(min(self.since, now()), self.shown | vertices, self.hidden - vertices)

    def including(self, start: int) -> Visibility:
        """With all that is made from that time on."""
        return self if self.since <= start else self._replace(since=start)


EVERYTHING, NOTHING = Visibility(), Visibility(math.inf)


class _State(threading.local):
    visibility = EVERYTHING


state = _State()
leaves: WeakSet[Vertex] = WeakSet()
"""While there are none, no loop can become differentiable."""


def now() -> int:
    """A time later than the `order` of every vertex so far."""
    global _then
    _then = time = next(_clock)
    return time


def latest(fewest: int) -> list[Vertex]:
    """The vertices made since the evaluation before the last one, if there are at least `fewest`.

    None is older than the last call of `now`, whose caller may rely on which vertices are older.
    """
    start = _then
    if len(_unlisted) < fewest or (count := now() - start) < fewest:
        return []
    epoch = pending.evaluations - 1
    alive = filter(None, map(operator.call, _unlisted[-count:]))
    found = [v for v in alive if v.epoch == epoch and v.order > start and v.inputs]
    return found if len(found) >= fewest else []


def seeing(visibility: Visibility) -> Setting:
    return Setting(state, "visibility", visibility)


def is_recording() -> bool:
    """False if all arrays are suspended."""
    return state.visibility.since != math.inf


def vertex_of(variable: Variable) -> Vertex | None:
    """The vertex of a variable, whether or not tracking is suspended."""
    handle: Handle | None = variable._vertex
    return None if handle is None else handle.vertex


def tracked(variable: Variable) -> Vertex | None:
    """The vertex from which a computation on this variable takes its derivative."""
    handle: Handle | None = variable._vertex
    if handle is None:
        return None
    return handle.vertex if state.visibility is EVERYTHING else visible(handle)


def visible(handle: Handle | None) -> Vertex | None:
    """The vertex of a handle, unless its tracking is suspended."""
    if handle is None or (vertex := handle.vertex) is None:
        return None
    since, shown, hidden = state.visibility
    return vertex if (vertex.order >= since or vertex in shown) and vertex not in hidden else None


def is_active(variable: Variable) -> bool:
    vertex = tracked(variable)
    return vertex is not None and vertex.active


def variable_of(node: Node, vertex: Vertex | None) -> Variable:
    """A variable for a vertex that may have others already."""
    return Variable._of(node, vertex and (vertex.owner() or Handle(None).adopt(vertex)))


def own(node: Node, vertex: Vertex) -> Variable:
    """The variable for a new vertex."""
    return Variable._of(node, Handle(None).adopt(vertex))


def record(
    op: Op | Mark,
    node: Node,
    inputs: Sequence[Vertex | None],
    saved: Sequence[Node | None] = (),
    attr: object = None,
    cls: type[V] = Variable,  # type: ignore[assignment]
) -> V:
    """The variable for a result, with a vertex if it can have a derivative."""
    if not (node.dtype.is_float and any(inputs)):
        return cls._of(node)
    if regions.stack.frames:
        depth = node.scope.depth if node.scope else 0
        # Folding may have lifted the value out of the region in which its derivative is defined.
        for needed in (*inputs, *saved):
            if needed and needed.scope and needed.scope.depth > depth:
                node = regions.pin(node)  # Its derivative can leave the region only as a result.
                break
    variable, handle = _new(cls), _new(Handle)  # `own`, without its four calls.
    handle.vertex = vertex = Vertex(op, node, node.scope, inputs, saved, attr)
    handle.link, vertex.handle = None, ref(handle)
    variable._node, variable._vertex = node, handle
    return variable


def enable(variable: Variable) -> None:
    """Make a float variable a leaf, unless it has a derivative already."""
    node, vertex = variable._node, tracked(variable)
    if not node.dtype.is_float or not is_recording():
        return
    if vertex is not None and vertex.active and not is_spent(vertex):
        return
    dormant = None if vertex is None or vertex.active else vertex
    variable._vertex = Handle(None).adopt(leaf(node, dormant))


def leaf(node: Node, dormant: Vertex | None = None) -> Vertex:
    """A vertex that collects a gradient, and passes it on if `dormant` should become active."""
    if dormant is None:
        vertex = Vertex(Mark.LEAF, node, node.scope)
    else:
        vertex = Vertex(Op.BROADCAST, node, node.scope, [dormant])
    vertex.active = True
    leaves.add(vertex)
    return vertex


def is_spent(vertex: Vertex) -> bool:
    """Whether traversals have cleared all that a vertex was computed from."""
    for source in vertex.inputs:
        if source is not None and source.op is not _CLEARED:
            return False
    return any(vertex.inputs)
