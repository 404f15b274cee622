"""Traced calls, from a list of tensors to another, and their derivatives, which are such calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitcore.array import derivatives
from jitcore.array.base import array_type
from jitcore.array.derivatives import ADFlag
from jitcore.array.flat import FlatArray
from jitcore.array.indexing.layout import widened
from jitcore.array.tensor import Tensor, shaped
from jitcore.autodiff import tape
from jitcore.autodiff.spans import Span
from jitcore.autodiff.terms import Partial
from jitcore.tracing.node import Node

_KEEP_GRAPH = ADFlag.ClearVertices | ADFlag.AllowNoGrad  # PyTorch may come by again.


class Step(NamedTuple):
    """One differentiation. Its inputs are those of the call, and then one seed for each of `given`.

    In reverse mode, `given` are positions of outputs and `wanted` of inputs. Forward mode has them
    the other way round. With `accumulates`, tracked arrays that the call captured get gradients.
    """

    is_reverse: bool
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    accumulates: bool = False


def count_seeds(steps: Sequence[Step]) -> int:
    return sum(len(step.given) for step in steps)


def tensor_on(node: Node, shape: Sequence[int]) -> Tensor:
    return shaped(array_type(FlatArray, node.dtype, node.device.backend)._of(node), tuple(shape))


def _vertices(tensors: Sequence[Tensor]) -> list[tape.Vertex]:
    return [vertex for x in tensors if (vertex := tape.vertex_of(x.array))]


class Tape(NamedTuple):
    """A call that began at the time `start`. Those of its inputs that are tracked are leaves."""

    start: int
    inputs: list[Tensor]
    outputs: list[Tensor]

    def nodes(self) -> list[Node]:
        return [widened(y.array, math.prod(y.shape))._node for y in self.outputs]

    def has_parameters(self) -> bool:
        """Whether the outputs depend on tracked arrays other than the inputs."""
        return bool(Span(self.start, {*_vertices(self.inputs)}, _vertices(self.outputs)).outer)

    def derivative(self, step: Step, seeds: list[Tensor], is_final: bool) -> Tape:
        """Unless it `is_final`, the result can be differentiated in turn."""
        sources, ends = (self.inputs, self.outputs)[:: -1 if step.is_reverse else 1]
        given, wanted = [sources[i] for i in step.given], [ends[i] for i in step.wanted]
        if not is_final:
            derivatives.enable_grad(seeds)
        if step.accumulates:
            weighted = [y * seed for y, seed in zip(given, seeds)]
            derivatives.backward(weighted, _KEEP_GRAPH, create_graph=not is_final)
            results = derivatives.grad(wanted)
            derivatives.clear_grad(self.inputs, seeds)
            return Tape(self.start, self.inputs + seeds, results)
        pairs = ((tape.vertex_of(x), seed) for x, seed in derivatives.paired("wrap", given, seeds))
        parts = [(vertex, Partial(seed, sparse=True)) for vertex, seed in pairs if vertex]
        entries, outputs = (wanted, given) if step.is_reverse else (given, wanted)
        span = Span(self.start, {*_vertices(entries)}, _vertices(outputs))
        with derivatives.suspend_grad(when=is_final):
            found = span.pull(parts) if step.is_reverse else span.push(parts, _vertices(wanted))
            results = derivatives.gradients_among(wanted, found)
        return Tape(self.start, self.inputs + seeds, results)
