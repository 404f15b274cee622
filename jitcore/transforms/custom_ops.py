"""Operations whose derivatives the user writes."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple
from weakref import ref

from jitcore.array.base import ArrayBase
from jitcore.array.derivatives import as_gradient, detach, paired, with_arrays
from jitcore.array.kinds import is_subtype
from jitcore.autodiff import gradients, tape
from jitcore.autodiff.sweep import Sweep
from jitcore.autodiff.tape import Flow, Mark, Vertex
from jitcore.autodiff.terms import Partial, Term, total
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.trees import map_tree, variables


@dataclass
class _Exchange:
    """The derivatives that one call of `forward` or `backward` reads and writes, by position."""

    method: str
    operation: _Operation
    given: Mapping[int, Partial | None]
    written: dict[int, list[Partial]] = field(default_factory=dict)

    def read(self, form: object) -> object:
        def value(blank: object) -> object:
            if not isinstance(blank, Variable):
                return 0
            part = self.given.get(self.operation.positions[id(blank)])
            return as_gradient(blank, part and Term._of(part.dense()._node))

        return map_tree(value, form, (Variable, Number))

    def write(self, name: str, form: object, source: object) -> None:
        for blank, value in paired(name, form, source):
            position = self.operation.positions[id(blank)]
            self.written.setdefault(position, []).append(Partial(Term._of(value._node)))


class _Implicit(NamedTuple):
    """What `eval` declares besides its arguments and its result."""

    inputs: list[Variable]
    outputs: list[Variable]


class CustomOp:
    """The base of operations with derivatives of their own. Apply one with `jitcore.custom`.

    A subclass defines `eval`, and `forward` or `backward` for the modes that it supports. What
    those need of the inputs, `eval` keeps in attributes.
    """

    _exchange: _Exchange | None = None
    _implicit: _Implicit | None = None

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result from the detached arguments."""
        raise NotImplementedError(f"{self.name()} defines no eval()")

    def forward(self) -> None:
        """Call `set_grad_out` with the tangent of the result, computed from `grad_in`."""
        raise NotImplementedError(f"{self.name()} defines no forward(), which forward mode needs")

    def backward(self) -> None:
        """Call `set_grad_in` with the cotangents of the arguments, computed from `grad_out`."""
        raise NotImplementedError(f"{self.name()} defines no backward(), which reverse mode needs")

    def name(self) -> str:
        """What errors call this operation."""
        return type(self).__name__

    def _during(self, method: str, name: str) -> _Exchange:
        if self._exchange is None or self._exchange.method != method:
            raise RuntimeError(f"{self.name()}: {name}() can be called only from {method}()")
        return self._exchange

    def grad_in(self, key: str | int, /) -> Any:
        """In `forward`: the tangent of an argument, by name or by position in `*args`."""
        exchange = self._during("forward", "grad_in")
        return exchange.read(exchange.operation.argument(key))

    def set_grad_out(self, value: object, /) -> None:
        """In `forward`: add to the tangent of the result."""
        exchange = self._during("forward", "set_grad_out")
        exchange.write("set_grad_out", exchange.operation.result, value)

    def grad_out(self) -> Any:
        """In `backward`: the cotangent of the result."""
        exchange = self._during("backward", "grad_out")
        return exchange.read(exchange.operation.result)

    def set_grad_in(self, key: str | int, value: object, /) -> None:
        """In `backward`: add to the cotangent of an argument."""
        exchange = self._during("backward", "set_grad_in")
        exchange.write("set_grad_in", exchange.operation.argument(key), value)

    def _declared(self) -> _Implicit:
        if self._implicit is None:
            raise RuntimeError(f"{self.name()}: inputs and outputs cannot be added after eval()")
        return self._implicit

    def add_input(self, tree: object, /) -> None:
        """In `__init__` or `eval`: declare an input that is no argument.

        `forward` reads its tangent with `jitcore.grad`, and `backward` uses `jitcore.accum_grad`.
        """
        self._declared().inputs.extend(variables(tree))

    def add_output(self, tree: object, /) -> None:
        """In `__init__` or `eval`: declare an output that is not returned.

        `forward` uses `jitcore.accum_grad` on it, and `backward` reads it with `jitcore.grad`.
        """
        self._declared().outputs.extend(variables(tree))


def _keyed(op: CustomOp, arguments: dict[str, Any]) -> dict[str | int, object]:
    """The arguments by name, and the members of `*args` and `**kwargs` by their own keys."""
    members: dict[str | int, object] = {}
    for name, parameter in inspect.signature(op.eval).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            members.update(enumerate(arguments[name]))
        elif parameter.kind is parameter.VAR_KEYWORD:
            members.update(arguments[name])
    return arguments | members


def _blank(array: ArrayBase) -> ArrayBase:
    """Zeros in the type of an array's gradient. That of a vector has to suit its matrices."""
    zeros: ArrayBase = map_tree(lambda x: as_gradient(x, None), array)
    is_narrow = array._dtype.is_half and not any(x._node.length for x in variables(array))
    return zeros._astype(array._dtype.wide) if is_narrow else zeros


def _symbolic(op: CustomOp) -> list[Variable]:
    return [variable for variable in variables(vars(op)) if variable._node.scope is not None]


class _Operation:
    """The attribute of a CUSTOM vertex. Of arguments and results it keeps only zeros like them."""

    def __init__(self, op: CustomOp, arguments: dict[str, object], result: object) -> None:
        self.op = op
        blanks, self.result = map_tree(_blank, (arguments, result), ArrayBase)
        self.arguments = _keyed(op, blanks)
        self.positions = {
            id(blank): position
            for tree in (blanks, self.result)
            for position, blank in enumerate(variables(tree))
        }
        # The implicit ones, by position.
        self.inputs: dict[int, ref[Vertex]] = {}
        self.outputs: dict[int, ref[Vertex]] = {}

    def argument(self, key: str | int) -> object:
        if key not in self.arguments:
            raise KeyError(f"{self.op.name()}: expected one of {list(self.arguments)}, got {key!r}")
        return self.arguments[key]

    def _instance(self, vertex: Vertex) -> CustomOp:
        """The user's object. Where a region is replayed, a copy that holds the replayed values."""
        kept = {x._node: new for x, new in zip(_symbolic(self.op), vertex.saved) if new}
        if all(old is new for old, new in kept.items()):
            return self.op
        op = copy.copy(self.op)
        vars(op).update(map_tree(lambda x: x._of(kept.get(x._node, x._node)), vars(op)))
        return op

    def _call(
        self, sweep: Sweep, vertex: Vertex, method: str, given: Mapping[int, Partial | None]
    ) -> dict[int, Partial]:
        op, exchange = self._instance(vertex), _Exchange(method, self, given)
        forward = method == "forward"
        read, write = (self.inputs, self.outputs) if forward else (self.outputs, self.inputs)
        op._exchange = exchange
        try:
            with _lent(read, given), _lent(write, {}), tape.seeing(tape.EVERYTHING):
                getattr(op, method)()
                for position, weak in write.items():
                    if (end := weak()) is not None and (value := gradients.stored(end)) is not None:
                        exchange.written[position] = [Partial(Term._of(value._node))]
        finally:
            op._exchange = None
        results = {i: part for i, parts in exchange.written.items() if (part := total(parts))}
        if not sweep.create_graph:
            return results
        # The rules saw detached values, so their results would seem to be constants.
        sources = [*vertex.inputs, *(tape.tracked(part.value) for part in given.values() if part)]
        reason = f"{op.name()}: a CustomOp has no derivatives beyond the first"
        for position, part in results.items():
            refused: Variable = tape.record(Mark.REFUSED, part.value._node, sources, attr=reason)
            results[position] = Partial(Term._like(refused))
        return results

    def pull(self, sweep: Sweep, vertex: Vertex, cotangents: dict[int, Partial]) -> None:
        sparse = any(part.flattened().sparse for part in cotangents.values())
        for position, part in self._call(sweep, vertex, "backward", cotangents).items():
            sweep.give(vertex.inputs[position], part._replace(sparse=sparse))

    def push(
        self, sweep: Sweep, vertex: Vertex, tangents: list[Partial | None]
    ) -> dict[int, Partial]:
        return self._call(sweep, vertex, "forward", dict(enumerate(tangents)))


@contextlib.contextmanager
def _lent(vertices: dict[int, ref[Vertex]], parts: Mapping[int, Partial | None]) -> Iterator[None]:
    """Let `jitcore.grad` see these derivatives in place of the stored ones."""
    alive = {i: vertex for i, weak in vertices.items() if (vertex := weak()) is not None}
    before = [(vertex, gradients.stored(vertex), vertex.flow) for vertex in alive.values()]
    for position, vertex in alive.items():
        part = parts.get(position)
        gradients.store(vertex, part and part.dense(), Flow.SEED)
    try:
        yield
    finally:
        for state in before:
            gradients.store(*state)


def custom(kind: type[CustomOp], /, *args: object, **kwargs: object) -> Any:
    """Call `eval` of a new instance of a CustomOp subclass, and attach its derivative rules."""
    if not is_subtype(kind, CustomOp):
        raise TypeError(f"custom: expected a subclass of CustomOp, got {kind!r}")
    args, kwargs = with_arrays((args, kwargs))
    op = kind.__new__(kind)
    op._implicit = hidden_inputs, hidden_outputs = _Implicit([], [])
    kind.__init__(op)
    bound = inspect.signature(op.eval).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    inputs = [tape.tracked(variable) for variable in variables(arguments)]
    result = detach(op.eval(*detach(args), **detach(kwargs)))
    op._implicit = None
    if regions.is_symbolic() and (hidden_inputs or hidden_outputs):
        raise RuntimeError(
            f"{op.name()}: add_input and add_output do not work in a symbolic loop or branch. Pass "
            "the arrays as arguments and results, or use mode='evaluated'"
        )
    extra = list(dict.fromkeys(filter(None, map(tape.tracked, hidden_inputs))))
    outputs = list(variables(result))
    if not (any(inputs) or extra) or not (outputs or hidden_outputs):
        return result
    operation = _Operation(op, arguments, result)
    operation.inputs = {i: ref(source) for i, source in enumerate(extra, len(inputs))}
    like = (outputs or hidden_outputs)[0]._node
    kept = [variable._node for variable in _symbolic(op)]
    inside = kept or any(x._node.scope for x in (*variables(arguments), *outputs))
    scope = regions.current_scope(like.device).scope if inside else None
    whole = Vertex(Mark.CUSTOM, like, scope, [*inputs, *extra], kept, operation)
    for position, output in enumerate([*outputs, *hidden_outputs]):
        attached: Variable = tape.record(Op.RESULT, output._node, [whole], attr=position)
        output._node, output._vertex = attached._node, attached._vertex
        if position >= len(outputs) and (vertex := tape.vertex_of(output)) is not None:
            operation.outputs[position] = ref(vertex)
    return result
