"""The live trace as a table or a graph."""

from __future__ import annotations

import gc
import html
import importlib
from typing import Any

from jitcore.array.labels import labels
from jitcore.backends import devices
from jitcore.tracing.node import LITERAL, LOAD, Node, forget_literals, lock


def _live_nodes() -> dict[Node, int]:
    """All nodes, numbered. Asking the collector spares tracing from keeping a list."""
    forget_literals()
    nodes = [item for item in gc.get_objects() if type(item) is Node]
    return {node: number for number, node in enumerate(nodes)}


def _type(node: Node) -> str:
    return node.dtype.name + (f"[{node.length}]" if node.length else "")


def _content(node: Node) -> str:
    if node.op is LITERAL:
        return f"literal {node.dtype.decode(node.attr):.9g}"
    return "evaluated" if node.op is LOAD else node.op.name.lower()


def whos(as_string: bool = False) -> str | None:
    """Print a table of all live values, evaluated or not, and the memory in use on each device.

    With `as_string` the text is returned instead.
    """
    rows = [("ID", "Device", "Type", "Width", "Content", "Bytes", "Label")]
    with lock:
        for node, number in _live_nodes().items():
            size = f"{node.buffer.nbytes:,}" if node.op is LOAD else ""
            label = repr(labels.get(node, ""))[1:-1]
            known = str(node.device), _type(node), str(node.width), _content(node)
            rows.append((str(number), *known, size, label))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{each}: {each.pool.used:,} bytes in use" for each in devices.started.values()]
    if as_string:
        return "\n".join(lines)
    print(*lines, sep="\n")
    return None


def _escaped(label: str) -> str:
    """A label as the text of a quoted DOT string, in which Graphviz also reads HTML entities."""
    printable = "".join(letter if letter.isprintable() else " " for letter in label)
    return html.escape(printable).replace("\\", "\\\\")


def graphviz(as_string: bool = False) -> Any:
    """The graph of all live values, as a `graphviz.Source`, which a notebook shows inline.

    Evaluated values are shaded. With `as_string` the result is DOT text, which needs no package.
    """
    lines = ["digraph jitcore {", "  node [shape=box, fontname=monospace];"]
    with lock:
        numbers = _live_nodes()
        for node, number in numbers.items():
            words = [_escaped(labels[node])] if node in labels else []
            words += [_content(node), f"{_type(node)}, width {node.width}"]
            caption, style = "\\n".join(words), ", style=filled" * (node.op is LOAD)
            lines.append(f'  {number} [label="{caption}"{style}];')
            lines += [f"  {numbers[arg]} -> {number};" for arg in node.args if arg in numbers]
    source = "\n".join([*lines, "}", ""])
    if as_string:
        return source
    try:
        return importlib.import_module("graphviz").Source(source)
    except ImportError as error:
        raise ImportError(
            "graphviz() needs the graphviz package: `pip install graphviz`, or pass as_string=True"
        ) from error
