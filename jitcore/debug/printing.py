"""`print` and `assert_true`, which also work inside symbolic loops and branches.

There, each lane that comes by draws a slot from a counter and writes its values to that slot. The
evaluation that runs the region reads the slots back.
"""

from __future__ import annotations

import builtins
import functools
import io
import re
import string
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TextIO

import numpy as np

from jitcore import trees
from jitcore.array import text
from jitcore.array.base import ArrayBase
from jitcore.array.flat import wrap
from jitcore.array.hints import Mask
from jitcore.array.kinds import is_tensor
from jitcore.autodiff.variable import Variable
from jitcore.ir.dtypes import NDArray, VarType
from jitcore.ir.ops import Access, Fault, Op
from jitcore.runtime import commands, scheduler
from jitcore.tracing import callers, memory, regions
from jitcore.tracing.flags import flags
from jitcore.tracing.node import Node, broadcast, common_width, elementwise, fresh, literal, lock
from jitcore.tracing.pending import pending

CAPACITY = 1 << 16
"""The slots of a symbolic print, unless its `limit` asks for more."""

_UINT = VarType.UInt32
_THREAD_ID = object()


def _pieces(tree: object) -> Iterator[object]:
    """The text of a tree, with its arrays left as they are."""
    symbolic = [variable._node.scope is not None for variable in trees.variables(tree)]
    if isinstance(tree, ArrayBase) or tree is _THREAD_ID:
        yield tree
    elif (level := trees.branch(tree)) is None or not symbolic:
        yield repr(tree)
    elif hasattr(tree, "_split") and not any(symbolic):
        yield repr(tree)  # Modules and the like describe themselves better.
    else:
        keys = [f"{key!r}: " for key in tree] if isinstance(tree, dict) else []
        if fields := trees.field_names(tree):
            keys = [f"{name}=" for name in fields]
        brackets: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}
        around = brackets.get(type(tree), f"{type(tree).__name__}()")
        yield around[:-1]
        for i, child in enumerate(level.children):
            yield ", " * (i > 0) + (keys[i] if keys else "")
            yield from _pieces(child)
        yield around[-1]


def _parse(
    fmt: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> Iterator[tuple[object, str]]:
    """Strings and arrays, each with its format specification."""
    formatter, kwargs = string.Formatter(), {"thread_id": _THREAD_ID} | kwargs
    automatic = iter(range(sys.maxsize))
    for words, field, spec, conversion in formatter.parse(fmt):
        yield words, ""
        if field is None:
            continue
        if field.endswith("="):
            yield field, ""
        # A field without a name, as in `{}` or `{.x}`, takes the next position.
        name = re.sub(r"^(?=[.[]|$)", lambda _: str(next(automatic)), field.removesuffix("="))
        try:
            value = formatter.get_field(name, args, kwargs)[0]
        except LookupError:
            raise ValueError(f"the format {fmt!r} has no argument for {{{field}}}") from None
        pieces = list(_pieces(value))
        if len(pieces) == 1 and isinstance(pieces[0], str):
            yield builtins.format(formatter.convert_field(value, conversion), spec or ""), ""
        else:
            yield from ((piece, spec or "") for piece in pieces)


class _Message:
    """A format with its arguments, and the lanes for which it is wanted."""

    def __init__(self, parts: list[tuple[object, str]], active: object, limit: int) -> None:
        arrays = [part for part, _ in parts if isinstance(part, ArrayBase)]
        nodes = [node for array in arrays for node in text.leaves(array)]
        self.mask, self.limit = _mask(active), limit
        self.symbolic = regions.is_symbolic()
        self.columns: list[Node] = []
        # Strings, and for each array its columns, the axes across them and its specification.
        self.parts: list[str | tuple[slice | None, tuple[int, ...], str]] = []
        lanes = 1
        if self.mask is not None:
            lanes = common_width([self.mask, *(node for node in nodes if node.scope is not None)])
        if lanes == 1 and not self.symbolic:  # A print must not widen the region around it.
            lanes = max((node.width for node in nodes), default=1)
        self.lanes = lanes
        for part, spec in parts:
            self._add(part, spec)

    def _is_per_lane(self, array: ArrayBase, nodes: list[Node]) -> bool:
        """Whether an array has a value for each of the message's lanes. Others are shown whole."""
        if any(node.scope is not None for node in nodes):
            return True
        if self.mask is None or common_width(nodes) not in (1, self.lanes):
            return False
        return not (is_tensor(array) and self.mask.width == 1)

    def _add(self, part: object, spec: str) -> None:
        if not isinstance(part, ArrayBase):
            self.parts.append((None, (), spec) if part is _THREAD_ID else str(part))
            return
        nodes, start = text.leaves(part), len(self.columns)
        if self._is_per_lane(part, nodes):
            self.columns += nodes
            self.parts.append((slice(start, len(self.columns)), text.layout(part)[1], spec))
        else:
            self.parts.append(text.array_text(part, self.limit, spec))

    def _text(self, columns: list[text.Column], lane: text.Column, count: int) -> str:
        def show(which: slice | None, across: tuple[int, ...], spec: str) -> str:
            chosen = [lane] if which is None else columns[which]
            return text.table(chosen, (count,), across, self.limit, spec)

        return "".join(part if isinstance(part, str) else show(*part) for part in self.parts)

    def now(self) -> str | None:
        """The text, or None if no lane is active."""
        if self.mask is None:
            return self._text([], int, self.lanes)
        scheduler.evaluate([self.mask, *self.columns])
        lanes = np.flatnonzero(np.broadcast_to(scheduler.read(self.mask), self.lanes))
        columns = [_reordered(text.column(node), lanes) for node in self.columns]
        return self._text(columns, lanes.item, len(lanes)) if len(lanes) else None

    def later(self, deliver: Callable[[str], None]) -> None:
        """Have the next evaluation call `deliver` with the text, if any lane was active."""
        assert self.mask is not None
        mask, device = broadcast(self.mask, self.lanes), self.mask.device
        capacity, zero = max(self.limit, CAPACITY), literal(device, _UINT, 0)
        cells = [Variable._of(zero)]
        slot = memory.update(cells[0], zero, mask)
        fits = elementwise(Op.AND, mask, elementwise(Op.LT, slot, literal(device, _UINT, capacity)))
        # A region does not know its width yet, so this takes that of whichever kernel runs it.
        lane = fresh(Op.LANE, _UINT, 0, None, (), 1, device, None)
        for node in (lane, *self.columns):
            cells.append(Variable._of(broadcast(literal(device, node.dtype, 0), capacity)))
            memory.scatter(cells[-1], [(node, slot)], fits, Access(checked=False))
        self.mask, self.columns = None, []
        pending.reports.append(functools.partial(self._collect, cells, deliver, callers.caller()))

    def _collect(
        self, cells: list[Variable], deliver: Callable[[str], None], line: tuple[str, int]
    ) -> None:
        counter, *slots = (cell._node for cell in cells)
        if not (total := int(_peek(counter, 1)[0])):
            return
        count = min(total, slots[0].width)
        lanes, *values = (_peek(node, count) for node in slots)
        order = np.argsort(lanes, kind="stable")
        deliver(self._text([column[order].item for column in values], lanes[order].item, count))
        if count < total:
            warnings.warn_explicit(
                f"this symbolic print kept {count} of its {total} outputs, in no defined choice. "
                "Narrow it down with active=..., or raise limit=...",
                RuntimeWarning,
                *line,
            )


def _reordered(column: text.Column, lanes: NDArray) -> text.Column:
    return lambda at: column(int(lanes[at]))


def _peek(node: Node, count: int) -> NDArray:
    """Read, but leave a fault to the next read-back: the print may be there to explain it."""
    with lock:
        scheduler.evaluate((node,))
        node = scheduler.opaque(node)
        return node.device.download(node.buffer, 0, count)


def _mask(active: object) -> Node | None:
    """The active lanes. None if neither an array nor control flow has a say."""
    if isinstance(active, ArrayBase):
        if active._dtype is not VarType.Bool:
            raise TypeError(f"expected a Bool array or a bool, got {type(active).__name__}")
        either = functools.partial(elementwise, Op.OR)
        return regions.restrict(functools.reduce(either, text.leaves(active)))
    around = [frame.scope for frame in regions.stack.frames] + regions.stack.masks
    return regions.restrict(literal(around[0].device, VarType.Bool, True)) if around else None


def print(
    fmt: object,
    /,
    *args: object,
    active: ArrayBase | bool | np.bool_ = True,
    end: str = "\n",
    file: TextIO | None = None,
    limit: int = text.LIMIT,
    mode: str = "auto",
    **kwargs: object,
) -> None:
    """Print arrays or trees of them, also from inside symbolic loops and branches.

    `fmt` is a format string for `args` and `kwargs`, or else the one value to print. `{x=}` repeats
    the name, `{:.2f}` formats each element, and `{thread_id}` lists the lanes. Only `active` lanes
    are shown, and nothing if there are none. An array longer than `limit` shows only its ends.

    Inside a symbolic loop or branch, or with `mode="symbolic"`, the text appears with the next
    evaluation, ordered by lane and then by iteration. `mode="evaluate"` insists on printing now.
    """
    if mode not in ("auto", "symbolic", "evaluate"):
        raise ValueError(f"print: expected the mode 'auto', 'symbolic' or 'evaluate', got {mode!r}")
    commands.forgo_replay("it prints")
    if not isinstance(fmt, str):
        if args:
            raise TypeError(f"print: expected a format string first, got {type(fmt).__name__}")
        fmt, args = "{}", (fmt,)
    if not isinstance(active, ArrayBase):
        if np.ndim(active):
            raise TypeError(f"print: active is a Bool array or a bool, got {type(active).__name__}")
        if not active:
            return
    parts = list(_parse(fmt, args, kwargs))
    arrays = [part for part, _ in parts if isinstance(part, ArrayBase)]
    if mode == "symbolic" and arrays and not isinstance(active, ArrayBase):
        active = wrap(Variable._of(literal(text.leaves(arrays[0])[0].device, VarType.Bool, True)))
    message = _Message(parts, active, limit)

    def write(words: str) -> None:
        (sys.stdout if file is None else file).write(words + end)

    if message.mask is not None and mode != "evaluate" and (message.symbolic or mode != "auto"):
        message.later(write)
        return
    if pending.reports:
        scheduler.evaluate()  # Earlier prints come first.
    if (words := message.now()) is not None:
        write(words)


def format(fmt: object, /, *args: object, limit: int = text.LIMIT, **kwargs: object) -> str:
    """The text that `print` would write, without the end of the line."""
    if regions.is_symbolic():
        raise RuntimeError("format: a symbolic loop or branch has no values yet. Use print there")
    words = io.StringIO()
    print(fmt, *args, end="", file=words, limit=limit, **kwargs)  # type: ignore[arg-type]
    return words.getvalue()


def assert_true(
    cond: Mask,
    fmt: str | None = None,
    *args: object,
    tb_depth: int = 3,
    tb_skip: int = 0,
    limit: int = text.LIMIT,
    **kwargs: object,
) -> None:
    """Under `JitFlag.Debug`, raise AssertionError if `cond` is false anywhere. Else do nothing.

    The message is formatted as by `print`, for the lanes that fail. Inside a symbolic loop or
    branch the next evaluation raises the error, and names the line. In a frozen function the next
    read-back does, without the values. `tb_depth` and `tb_skip` are accepted, and change nothing.
    """
    if not flags.debug or (not isinstance(cond, ArrayBase) and np.all(cond)):
        return
    failed = ~cond if isinstance(cond, ArrayBase) else True
    note = "!" if fmt is None else f": {fmt}"
    if commands.current.listener is not None and (mask := _mask(failed)) is not None:
        zero, cell = literal(mask.device, _UINT, 0), Variable._of(literal(mask.device, _UINT, 0))
        report = memory.check(zero, mask, Fault.ASSERTION, zero, zero, note)
        memory.scatter(cell, [(report, zero)], mask, Access(checked=False))
        pending.reports.append(lambda: cell)  # Keeps the write alive until it has run.
        return
    message = _Message(list(_parse("Assertion failure" + note, args, kwargs)), failed, limit)
    where = " (traced at {}:{})".format(*callers.caller()) if message.symbolic else ""

    def fail(words: str) -> None:
        raise AssertionError(words + where)

    if message.symbolic:
        message.later(fail)
    elif (words := message.now()) is not None:
        fail(words)
