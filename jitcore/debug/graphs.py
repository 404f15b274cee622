"""The live trace, and the tape of derivatives, as a table or a graph."""

from __future__ import annotations

import gc
import html
import importlib
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from jitcore.array.labels import labels, number_of
from jitcore.autodiff.tape import Vertex, vertex_of
from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.tracing.node import LITERAL, LOAD, Node, forget_literals, lock

if TYPE_CHECKING:
    from graphviz import Source

T = TypeVar("T")


def _live(kind: type[T]) -> list[T]:
    """Asking the collector spares tracing from keeping a list."""
    forget_literals()
    return [item for item in gc.get_objects() if type(item) is kind]


def _type(node: Node | Vertex) -> str:
    return node.dtype.name + (f"[{node.length}]" if node.length else "")


def _content(node: Node) -> str:
    if node.op is LITERAL:
        return f"literal {node.dtype.decode(node.attr):.9g}"
    return "evaluated" if node.op is LOAD else node.op.name.lower()


def _table(rows: list[tuple[str, ...]], footer: Iterable[str], as_string: bool) -> str | None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *footer]
    if as_string:
        return "\n".join(lines)
    print(*lines, sep="\n")
    return None


def whos(as_string: bool = False) -> str | None:
    """Print a table of all live values, evaluated or not, and the memory in use on each device.

    With `as_string` the text is returned instead. A flat array's `.index` is its ID.
    """
    rows: list[tuple[str, ...]] = [("ID", "Device", "Type", "Width", "Content", "Bytes", "Label")]
    with lock:
        for node in _live(Node):
            size = f"{node.buffer.nbytes:,}" if node.op is LOAD else ""
            label = repr(labels.get(node, ""))[1:-1]
            known = str(node.device), _type(node), str(node.width), _content(node)
            rows.append((str(number_of(node)), *known, size, label))
    used = [f"{each}: {each.pool.used:,} bytes in use" for each in devices.started.values()]
    return _table(rows, used, as_string)


def _vertices() -> dict[Vertex, str]:
    """The tape in its order, with the labels of the arrays that each vertex belongs to."""
    found = dict.fromkeys(sorted(_live(Vertex), key=operator.attrgetter("order")), "")
    for item in gc.get_objects():
        is_labelled = issubclass(type(item), Variable) and getattr(item, "_node", item) in labels
        if is_labelled and (vertex := vertex_of(item)) in found:
            found[vertex] = labels[item._node]
    return found


def whos_ad(as_string: bool = False) -> str | None:
    """Like `whos`, for the computations that derivatives need. `.index_ad` is an array's ID."""
    rows: list[tuple[str, ...]] = [("ID", "Type", "Width", "Content", "From", "Gradient", "Label")]
    with lock:
        for vertex, label in _vertices().items():
            known = str(number_of(vertex)), _type(vertex), str(vertex.width), vertex.op.name.lower()
            inputs = " ".join(str(number_of(source)) for source in vertex.sources())
            rows.append((*known, inputs, "stored" * (vertex.grad is not None), repr(label)[1:-1]))
    return _table(rows, (), as_string)


def _escaped(label: str) -> str:
    """A label as the text of a quoted DOT string, in which Graphviz also reads HTML entities."""
    printable = "".join(letter if letter.isprintable() else " " for letter in label)
    return html.escape(printable).replace("\\", "\\\\")


def _box(item: Node | Vertex, words: Sequence[str], shaded: bool, inputs: Iterable[object]) -> str:
    """The DOT text of one value, and of the edges that lead to it."""
    lines = (*map(_escaped, filter(None, words)), f"{_type(item)}, width {item.width}")
    caption, number = "\\n".join(lines), number_of(item)
    box = f'  {number} [label="{caption}"{", style=filled" * shaded}];\n'
    return box + "".join(f"  {number_of(source)} -> {number};\n" for source in inputs)


def _graph(boxes: Iterable[str], as_string: bool) -> Source:
    source = f"digraph jitcore {{\n  node [shape=box, fontname=monospace];\n{''.join(boxes)}}}\n"
    if as_string:
        return source
    try:
        return importlib.import_module("graphviz").Source(source)
    except ImportError as error:
        raise ImportError(
            "graphviz() needs the graphviz package: `pip install graphviz`, or pass as_string=True"
        ) from error


def graphviz(as_string: bool = False) -> Source:
    """The graph of all live values, as a `graphviz.Source`, which a notebook shows inline.

    Evaluated values are shaded. With `as_string` the result is DOT text, which needs no package.
    """
    with lock:
        nodes = dict.fromkeys(_live(Node))
        boxes = [
            _box(
                x,
                (labels.get(x, ""), _content(x)),
                x.op is LOAD,
                filter(nodes.__contains__, x.args),
            )
            for x in nodes
        ]
    return _graph(boxes, as_string)


def graphviz_ad(as_string: bool = False) -> Source:
    """Like `graphviz`, for what `whos_ad` lists. Those that hold a gradient are shaded."""
    with lock:
        boxes = [
            _box(x, (label, x.op.name.lower()), x.grad is not None, x.sources())
            for x, label in _vertices().items()
        ]
    return _graph(boxes, as_string)
