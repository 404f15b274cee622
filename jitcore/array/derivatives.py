"""Derivatives of trees of arrays: tracking them, propagating them, and reading them."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from jitcore.array import elements
from jitcore.array.elements import Element
from jitcore.array.kinds import ScalarBase, is_array, is_tensor, unshaped
from jitcore.autodiff import gradients, isolation, tape, terms, traversal
from jitcore.autodiff.tape import Flow, Vertex
from jitcore.autodiff.terms import Partial, Sum, Term
from jitcore.autodiff.variable import Variable
from jitcore.ir.ops import Op
from jitcore.tracing import regions
from jitcore.tracing.flags import Setting
from jitcore.trees import branch, listed, map_tree, variables

T = TypeVar("T")
V = TypeVar("V", bound=Variable)
_NO_PLACE = (
    "a number such as x[i] holds no gradient. Read x.grad[i], or seed the slice x[i : i + 1]"
)


class ADFlag(enum.IntFlag):
    """What a traversal clears behind it, and whether it accepts arrays without derivatives."""

    ClearNone = 0
    ClearEdges = 1  # The graph itself, which frees the values that it holds.
    ClearInput = 2  # The gradients from which it started.
    ClearInterior = 4  # The gradients that it passed on.
    ClearVertices = ClearInput | ClearInterior
    AllowNoGrad = 8
    Default = ClearEdges | ClearVertices


def _map_elements(function: Callable[[Element], object], tree: T) -> T:
    """A tree with `function(x)` for each Element. What holds none is shared, not copied."""
    if type(tree) is Element:
        return cast(T, function(cast(Element, tree)))
    if not elements.sources or is_array(tree) or (level := branch(tree, True)) is None:
        return tree
    children = [_map_elements(function, child) for child in level.children]
    return tree if all(map(operator.is_, children, level.children)) else level.join(children)


def with_arrays(tree: T) -> T:
    """A tree with arrays in place of the numbers that have derivatives."""
    return _map_elements(lambda x: elements.as_array(x) if elements.is_varying(x) else x, tree)


def widened(tree: Any) -> Any:
    """A tree in which a component of width 1 is spread over the lanes of its nested array."""
    if is_array(tree):
        is_uneven = hasattr(type(tree), "_widen") and not tree._is_even()
        return type(tree)(tree)._widen() if is_uneven else tree
    if (level := branch(tree, True)) is None:
        return tree
    children = list(map(widened, level.children))
    return tree if all(map(operator.is_, children, level.children)) else level.join(children)


def _variables(args: tuple[object, ...]) -> Iterator[Variable]:
    return variables(list(map(listed, args)))


def enable_grad(*args: object) -> None:
    """Track the derivatives of what is computed from the float arrays in these trees."""
    trees = list(map(listed, args))
    for variable, wide in zip(variables(trees), variables(widened(trees)), strict=True):
        if wide._node is not variable._node and tape.vertex_of(variable) is None:
            variable._rebind(wide)  # So that each lane has a gradient of its own.
        tape.enable(variable)


def disable_grad(*args: object) -> None:
    """Stop tracking the derivatives of the arrays in these trees."""
    for variable in _variables(args):
        variable._vertex = None


def set_grad_enabled(arg: object, value: bool, /) -> None:
    """`enable_grad` or `disable_grad`."""
    (enable_grad if value else disable_grad)(arg)


def grad_enabled(*args: object) -> bool:
    """Whether the derivative of any array in these trees is tracked."""
    return any(map(tape.is_active, variables(with_arrays(list(map(listed, args))))))


def detach(arg: T, preserve_type: bool = True) -> T:
    """The same values, as constants. Every float type is differentiable, so the type stays."""
    arg = listed(arg)
    if elements.sources:
        arg = _map_elements(float, arg)
    result: T = map_tree(lambda variable: variable._of(regions.for_copy(variable._node)), arg)
    return result


def _aligned(name: str, target: Any, source: Any) -> object:
    """`source` in the form of the array `target`, to which it broadcasts."""
    flat = unshaped(target)
    if is_tensor(target) and type(source) is type(flat) and len(source) == len(flat):
        source = type(target)(source, target.shape)
    # A gradient is at least a Float32, so a small one must not be rounded on its way in.
    wide = [x._astype(x._dtype.wide) if is_array(x) else x for x in (detach(target), source)]
    result = wide[0]._apply(Op.SELECT, False, *wide)
    if result is NotImplemented:
        raise TypeError(f"{name}: expected an array or a number, got {type(source).__name__}")
    ours, theirs = branch(target), branch(result)
    reshaped = ours and theirs and ours.extra != theirs.extra
    if getattr(result, "_kind", None) is not target._kind or reshaped:
        raise ValueError(
            f"{name}: a {type(source).__name__} of shape {result.shape} does not fit a "
            f"{type(target).__name__} of shape {target.shape}"
        )
    return result


def paired(name: str, target: Any, source: object) -> Iterator[tuple[Variable, Term]]:
    """Each float variable of `target`, with its counterpart in a tree that broadcasts to it."""
    if is_array(target):
        if not isinstance(target, type) and target._dtype.is_float:
            values = map(Term._like, variables(_aligned(name, target, source)))
            yield from zip(variables(target), values)
    elif (ours := branch(target, True)) is not None:
        theirs = None if is_array(source) else branch(source, True)
        is_alike = theirs is None or theirs.extra == ours.extra
        if not is_alike and isinstance(target, Mapping) and isinstance(source, Mapping):
            if set(source) != set(target):
                raise ValueError(f"{name}: the keys differ: {list(target)} and {list(source)}")
            pairs: Iterable[tuple[object, object]] = [(target[key], source[key]) for key in target]
        elif theirs is not None and not is_alike:
            raise ValueError(
                f"{name}: the trees differ: one has {ours.extra}, the other {theirs.extra}"
            )
        else:
            pairs = zip(ours.children, theirs.children if theirs else itertools.repeat(source))
        found = (pair for child, other in pairs for pair in paired(name, child, other))
        # An array that an object holds twice, as all layers hold a packed buffer, is one parameter.
        is_container = type(target) is dict or isinstance(target, list | tuple)
        yield from found if is_container else {id(pair[0]): pair for pair in found}.values()


def replace_grad(value: Any, derivative: Any, /) -> Any:
    """An array with the values of the first argument and the derivative of the second."""
    derivative = with_arrays(derivative)
    if is_array(derivative) or is_array(value):
        highest = derivative if is_array(derivative) else value
        result = detach(highest._apply(Op.SELECT, True, value, derivative))
        if not result._dtype.is_float:
            raise TypeError(f"replace_grad: expected float arrays, got {type(result).__name__}")
    else:
        result = detach(value)
    for variable, source in paired("replace_grad", result, derivative):
        variable._rebind(tape.record(Op.CAST, variable._node, [tape.tracked(source)]))
    return result


def as_gradient(like: V, value: Term | None) -> V:
    """A gradient in the type of the array that it belongs to. None stands for zero."""
    node = like._node
    if value is None:
        return like._like(terms.constant(node, node.dtype, 0).spread(node.width, node.length))
    return like._like(value.cast(node.dtype))


def _read(variable: Variable) -> Term | None:
    vertex = tape.vertex_of(variable)
    return None if vertex is None else gradients.read(vertex)


def wide_grad(array: Any) -> Any:
    """The gradient of a flat array as it was summed: in Float32 for a Float16 one."""
    value = _read(array) or terms.zero(array._node)
    return array._as(value._node.dtype)._like(value)


def grad(arg: T, preserve_type: bool = True) -> T:
    """The gradients of a tree: zero where there is none. A Float16 gradient is rounded here."""
    arg = listed(arg)
    return _gradients_like(arg, _read)


def _gradients_like(tree: T, find: Callable[[Variable], Term | None]) -> T:
    """A tree with what `find` gives for each array, and zeros for numbers."""

    def read(leaf: Variable | ScalarBase | float) -> object:
        if isinstance(leaf, ScalarBase):
            return leaf._zeros()
        if elements.is_varying(leaf):
            raise TypeError(_NO_PLACE)
        if type(leaf) is Element:
            return 0.0
        if not isinstance(leaf, Variable):
            return leaf if isinstance(leaf, enum.Enum) else type(leaf)(0)
        return as_gradient(leaf, find(leaf))

    result: T = map_tree(read, tree, (Variable, ScalarBase, int, float))
    return result


def _given(name: str, target: object, source: object) -> list[tuple[Vertex, Sum]]:
    if elements.holds_any(target):
        raise TypeError(_NO_PLACE)
    found = []
    for variable, value in paired(name, listed(target), listed(source)):
        if (vertex := tape.vertex_of(variable)) is not None:
            found.append((vertex, Sum()))
            found[-1][1].add(Partial(value).fitted(vertex))
    return found


def set_grad(target: object, source: object) -> None:
    """Replace the gradients of the tracked arrays in `target`. `source` broadcasts to them."""
    for vertex, arrived in _given("set_grad", target, source):
        part = arrived.settle(vertex)
        gradients.replace(vertex, part and part.dense())


def accum_grad(target: object, source: object) -> None:
    """Add to the gradients of the tracked arrays in `target`."""
    for vertex, arrived in _given("accum_grad", target, source):
        if gradients.is_foreign(vertex):
            traversal.expect_deposits()
            gradients.deposit(vertex, arrived)
        else:
            arrived.parts = {w: traversal.masked(part) for w, part in arrived.parts.items()}
            gradients.accumulate(vertex, arrived)


def clear_grad(*args: object) -> None:
    """Set the gradients of the arrays in these trees to zero."""
    for vertex in filter(None, map(tape.vertex_of, _variables(args))):
        gradients.replace(vertex, None)


def _vertices(trees: tuple[object, ...]) -> frozenset[Vertex]:
    return frozenset(filter(None, map(tape.vertex_of, _variables(trees))))


@contextlib.contextmanager
def suspend_grad(*args: object, when: bool = True) -> Iterator[None]:
    """Within this block and thread, treat these arrays as constants; without any, all arrays."""
    current = tape.state.visibility
    changed = current.hiding(_vertices(args)) if args else tape.NOTHING
    with tape.seeing(changed if when else current):
        yield


@contextlib.contextmanager
def resume_grad(*args: object, when: bool = True) -> Iterator[None]:
    """Within this block and thread, undo `suspend_grad` for these arrays; without any, for all."""
    current = tape.state.visibility
    changed = current.showing(_vertices(args)) if args else tape.EVERYTHING
    with tape.seeing(changed if when else current):
        yield


@contextlib.contextmanager
def isolate_grad(when: bool = True) -> Iterator[None]:
    """Within this block and thread, `backward` stops at the arrays from before the block.

    Its end passes on all that has reached them, so several calls share one pass through the rest.
    """
    block = isolation.Isolation()
    with Setting(isolation.state, "innermost", block if when else isolation.state.innermost):
        yield
    if block.waiting:
        traversal.backward_from(block.waiting, _options(ADFlag.Default, False))


def _ends(name: str, tree: object, flags: int) -> list[Vertex]:
    vertices = map(tape.tracked, variables(with_arrays(listed(tree))))
    found = [vertex for vertex in vertices if vertex and vertex.active]
    if not found and not flags & ADFlag.AllowNoGrad:
        raise RuntimeError(
            f"{name}: the argument has no derivative: it depends on no array on which enable_grad "
            "was called, or tracking is suspended. If that is intended, pass "
            "flags=ADFlag.Default | ADFlag.AllowNoGrad"
        )
    return found


@functools.cache
def _options(flags: int, create_graph: bool) -> traversal.Options:
    edges = bool(flags & ADFlag.ClearEdges) and not create_graph
    inputs, interior = bool(flags & ADFlag.ClearInput), bool(flags & ADFlag.ClearInterior)
    return traversal.Options(edges, inputs, interior, create_graph)


def _seeds(vertices: list[Vertex], given: Callable[[Vertex], Term | None]) -> traversal.Seeds:
    seeds: dict[Vertex, list[Partial]] = {}
    for vertex in vertices:
        if (value := given(vertex)) is not None:
            seeds[vertex] = [Partial(value, sparse=True)]
        else:
            seeds.setdefault(vertex, []).append(Partial(terms.constant(vertex, vertex.dtype, 1)))
    return seeds


def _targets(args: tuple[object, ...], flags: int) -> tuple[object, int]:
    """The tree and the flags of `backward_to` or `forward_to`, which may follow one tree."""
    if len(args) == 2 and isinstance(args[1], int):
        return listed(args[0]), args[1]
    return listed(args[0]) if len(args) == 1 else args, flags


def gradients_among(tree: T, found: Mapping[Vertex, Term | None]) -> T:
    """A tree with the gradients that a sweep has found, each with a handle of its own vertex."""

    def find(variable: Variable) -> Term | None:
        value = found.get(vertex) if (vertex := tape.vertex_of(variable)) else None
        return value and Term._like(tape.variable_of(value._node, tape.tracked(value)))

    return _gradients_like(tree, find)


def _brought(tree: object, results: traversal.Results) -> object:
    for vertex in filter(None, map(tape.vertex_of, variables(tree))):
        gradients.read(vertex)  # Which refuses one that is not to be had.
    return gradients_among(tree, results)


def backward(arg: object, flags: int = ADFlag.Default, *, create_graph: bool = False) -> None:
    """Add the gradient of the sum of all elements of `arg` to the arrays that it depends on.

    With `create_graph`, the graph stays, and the gradients can be differentiated in turn.
    """
    seeds = _seeds(_ends("backward", widened(listed(arg)), flags), lambda _: None)
    traversal.backward_from(seeds, _options(flags, create_graph))


def backward_from(arg: object, flags: int = ADFlag.Default, *, create_graph: bool = False) -> None:
    """Like `backward`, but weighted by the gradients that `arg` has been given, if any."""
    ends = _ends("backward_from", arg, flags)
    # A leaf's own gradient is where the result goes: what it was given is there already.
    ends = [vertex for vertex in ends if any(vertex.inputs) or vertex.flow is not Flow.SEED]
    seeds = _seeds(ends, lambda vertex: gradients.stored(vertex) if any(vertex.inputs) else None)
    traversal.backward_from(seeds, _options(flags, create_graph))


def backward_to(*args: object, flags: int = ADFlag.Default, create_graph: bool = False) -> Any:
    """Pass the gradients given with `set_grad` back to these arrays alone.

    Returns what this call has brought them. That is also added to their `.grad`.
    """
    tree, flags = _targets(args, flags)
    ends = _ends("backward_to", tree, flags)
    return _brought(tree, traversal.backward_to(ends, _options(flags, create_graph)))


def forward(arg: object, flags: int = ADFlag.Default, *, create_graph: bool = False) -> None:
    """Give the final results that depend on `arg` their derivatives as all its elements grow."""
    seeds = _seeds(list(dict.fromkeys(_ends("forward", arg, flags))), lambda _: None)
    traversal.forward_from(seeds, _options(flags, create_graph))


def forward_from(arg: object, flags: int = ADFlag.Default, *, create_graph: bool = False) -> None:
    """Like `forward`, but in the direction of the gradients that `arg` has been given, if any."""
    seeds = _seeds(list(dict.fromkeys(_ends("forward_from", arg, flags))), gradients.stored)
    traversal.forward_from(seeds, _options(flags, create_graph))


def forward_to(*args: object, flags: int = ADFlag.Default, create_graph: bool = False) -> Any:
    """Pass the gradients given with `set_grad` forward to these arrays.

    Returns what this call has brought them. That is also added to their `.grad`.
    """
    tree, flags = _targets(args, flags)
    ends = _ends("forward_to", tree := with_arrays(tree), flags)
    return _brought(tree, traversal.forward_to(ends, _options(flags, create_graph)))
