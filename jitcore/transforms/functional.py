"""Derivatives of functions: `vjp`, `jvp` and `value_and_grad`.

Each call differentiates by vertices of its own, which nothing else can name. So nested calls
cannot confuse their perturbations, and no `.grad` takes part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from jitcore.array.derivatives import gradients_among, paired, widened, with_arrays
from jitcore.array.kinds import ScalarBase, is_array
from jitcore.autodiff import tape
from jitcore.autodiff.spans import Given, Span
from jitcore.autodiff.terms import Partial, constant
from jitcore.autodiff.variable import Variable
from jitcore.ops.mathematics import is_float
from jitcore.trees import Role, branch, kind_of, map_tree, variables

T = TypeVar("T")


def _entry(variable: Variable) -> Variable:
    node = variable._node
    if not node.dtype.is_float:
        return variable._like(variable)
    return variable._like(tape.own(node, tape.leaf(node, tape.tracked(variable))))


def _entered(name: str, tree: Any) -> object:
    """An argument with new vertices. What holds no floats stays itself, as a generator must."""
    if isinstance(tree, float) or (isinstance(tree, np.ndarray | ScalarBase) and is_float(tree)):
        raise TypeError(
            f"{name}: expected arrays to differentiate by, got a {type(tree).__name__} on the "
            "host. Make it a Float or a tensor, or let the function capture it as a constant"
        )
    if is_array(tree) and not isinstance(tree, type):
        return map_tree(_entry, tree)
    if hasattr(type(tree), "_serve"):  # An optimizer would take new vertices for an edit.
        tree = dict(tree)
    if (level := branch(tree, True)) is None:
        return tree
    kind = kind_of(type(tree))
    if kind is None or kind.role is Role.CONTAINER:
        children = [_entered(name, child) for child in level.children]
        return (
            tree if all(a is b for a, b in zip(children, level.children)) else level.join(children)
        )
    # The numbers in an object are its settings, and an array that it holds twice is one parameter.
    entries = {x: _entry(x) for x in variables(tree) if x._node.dtype.is_float}
    return map_tree(lambda x: x._like(entries.get(x, x)), tree) if entries else tree


def _copied(tree: T) -> T:
    return map_tree(lambda x: x._like(x), tree)


class _Call(Generic[T]):
    """One call of a function, with what it takes to differentiate that."""

    def __init__(self, name: str, f: Callable[..., T], xs: Sequence[object]) -> None:
        self.start = tape.now()
        arguments = [_entered(name, x) for x in widened(with_arrays(xs))]
        self.inputs = _copied(arguments)  # The function may change its own in place.
        self.entries = set(filter(None, map(tape.vertex_of, variables(self.inputs))))
        with tape.seeing(tape.state.visibility.including(self.start)):
            result = widened(with_arrays(f(*arguments)))
            self.outputs: T = map_tree(lambda x: x._like(_visible(x)), result)
        self.ends = list(filter(None, map(tape.vertex_of, variables(self.outputs))))
        self.span = self.recorded()

    def recorded(self) -> Span:
        return Span(self.start, self.entries, self.ends)

    def value(self) -> T:
        """The result, which has a derivative only if it depends on a tracked array outside."""
        linked = tape.dependents(self.span.outer, self.span.inner)
        return map_tree(
            lambda x: x._like(x) if tape.tracked(x) in linked else x._of(x._node), self.outputs
        )


def _visible(variable: Variable) -> Variable:
    return variable if tape.tracked(variable) else Variable._of(variable._node)


def _given(name: str, target: object, source: object) -> Given:
    pairs = ((tape.vertex_of(variable), value) for variable, value in paired(name, target, source))
    return [(vertex, Partial(value, sparse=True)) for vertex, value in pairs if vertex]


def vjp(f: Callable[..., T], /, *xs: object) -> tuple[T, Callable[[object], tuple[Any, ...]]]:
    """`f(*xs)`, and a function from a cotangent of that to a tuple of one gradient per argument.

    The cotangent is a tree like the result, or broadcasts to it. The pullback can be called any
    number of times.
    """
    call = _Call("vjp", f, xs)

    def pullback(dy: object, /) -> tuple[object, ...]:
        found = call.recorded().pull(_given("vjp", call.outputs, dy))
        return tuple(gradients_among(call.inputs, found))

    return call.value(), pullback


def jvp(f: Callable[..., T], xs: Any, dxs: Any, /) -> tuple[T, T]:
    """`f(*xs)`, and its derivative as the arguments move along `dxs`.

    `xs` and `dxs` are tuples or lists with an entry per argument. Anything else is one argument.
    """
    if type(xs) not in (tuple, list):
        xs, dxs = [xs], [dxs]
    if type(dxs) not in (tuple, list) or len(dxs) != len(xs):
        got = len(dxs) if type(dxs) in (tuple, list) else f"a {type(dxs).__name__}"
        raise ValueError(
            f"jvp: expected a tuple of {len(xs)} tangents, one per argument, got {got}"
        )
    call = _Call("jvp", f, xs)
    found = call.span.push(_given("jvp", call.inputs, list(dxs)), call.ends)
    return call.value(), gradients_among(call.outputs, found)


def value_and_grad(
    f: Callable[..., T], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[T, Any]]:
    """A function that gives `f(...)`, and the gradient of the sum of its elements.

    That is by the positional argument `argnums`, or a tuple for several. With `has_aux`, `f`
    returns a pair, of which only the first is differentiated.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f, updated=())
    def differentiated(*args: object, **kwargs: object) -> tuple[T, object]:
        count = len(args)
        if not all(-count <= position < count for position in positions):
            raise TypeError(f"value_and_grad: argnums is {argnums}, but got {count} by position")
        chosen = list(dict.fromkeys(position % count for position in positions))

        def partial(*xs: object) -> T:
            given = dict(zip(chosen, xs))
            return f(*[given.get(i, x) for i, x in enumerate(args)], **kwargs)

        call = _Call("value_and_grad", partial, [args[i] for i in chosen])
        found = call.span.pull(_ones(call.outputs, has_aux))
        by_position = dict(zip(chosen, gradients_among(call.inputs, found)))
        grads = tuple(by_position[position % count] for position in positions)
        return call.value(), grads[0] if isinstance(argnums, int) else grads

    return differentiated


def _ones(result: object, has_aux: bool) -> Given:
    if has_aux:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"value_and_grad: has_aux expects a pair, got {type(result).__name__}")
        result = result[0]
    arrays = [x for x in variables(result) if x._node.dtype.is_float]
    if not arrays:
        raise TypeError(
            f"value_and_grad: expected a float array as the result, got {type(result).__name__}. "
            "A value that has left jitcore has no derivative"
        )
    ends = filter(None, map(tape.vertex_of, arrays))
    return [(vertex, Partial(constant(vertex, vertex.dtype.wide, 1))) for vertex in ends]
