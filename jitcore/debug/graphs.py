"""Labels, and views of the live trace. A label never reaches a kernel."""

from __future__ import annotations

import gc
import html
import importlib
from typing import Any
from weakref import WeakKeyDictionary

from jitcore import trees
from jitcore.array.kinds import unshaped
from jitcore.autodiff.variable import Variable
from jitcore.backends import devices
from jitcore.tracing.node import LITERAL, LOAD, Node, forget_literals, fresh, lock

_labels: WeakKeyDictionary[Node, str] = WeakKeyDictionary()


def set_label(value: object = None, label: str | None = None, /, **named: object) -> None:
    """Name an array for `whos` and `graphviz`: `set_label(x, "x")`, or `set_label(x=x, y=y)`.

    The arrays in a tree get their keys or positions appended. A label belongs to the value, so
    copies share it and `x += 1` loses it. None removes it.
    """
    if not isinstance(label, str | None):
        raise TypeError(f"set_label: expected a string as the label, got {type(label).__name__}")
    for name, tree in named.items():
        set_label(tree, name)
    value = unshaped(value)
    if isinstance(value, Variable):
        node = value._node
        if node.op is LITERAL:  # All equal literals are one node, which must not get the label.
            node = fresh(LITERAL, node.dtype, 0, node.attr, (), node.width, node.device, None)
            value._node = node
        _labels.pop(node, None)
        if label is not None:
            _labels[node] = label
    elif (level := trees.branch(value)) is not None:
        keys = list(value) if isinstance(value, dict) else trees.field_names(value)
        for key, child in zip(keys or range(len(level.children)), level.children):
            set_label(child, label if label is None else f"{label}_{key}")


def label_of(array: Any) -> str | None:
    """The label of an array of any kind. A nested one takes it from its first component."""
    array = unshaped(array)
    if isinstance(array, Variable):
        return _labels.get(array._node)
    first = label_of(array[0]) if len(array) else None
    return first[:-2] if first is not None and first.endswith("_0") else None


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
            label = repr(_labels.get(node, ""))[1:-1]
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
            words = [_escaped(_labels[node])] if node in _labels else []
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
