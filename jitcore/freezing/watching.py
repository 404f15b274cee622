"""Watching which code a call runs, through `sys.settrace`, beside any debugger or coverage tool."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar, cast

from jitcore.freezing.purity import EFFECTS, Origin, origin_of_code
from jitcore.freezing.usage import Usage
from jitcore.trees.kinds import readers

T = TypeVar("T")
_Tracer = Callable[[FrameType, str, object], "_Tracer | None"]

_RUNTIME = "jitcore.runtime", "jitcore.backends"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Watch:
    """Traces one call. Afterwards, `usage` has the names on the lines that ran."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.lines: dict[int, tuple[CodeType, set[int]]] = {}  # Of the user's code.
        self.effect: str | None = None  # That of one of our functions.
        self.is_complete = False  # Not if a debugger took over.
        self._trusted: dict[int, CodeType] = {}
        self._open = 0
        self._outer: _Tracer | None = None

    def run(self, function: Callable[[], T]) -> T:
        self._outer, outer_reader = cast("_Tracer | None", sys.gettrace()), readers.callback
        readers.callback = self._read
        tracer = self._alongside if self._outer else self._tracer()
        sys.settrace(tracer)
        try:
            return _call(function)
        finally:
            if (current := sys.gettrace()) == tracer:
                sys.settrace(self._outer)
            readers.callback = outer_reader
            # Nothing is reported at the prompt of a debugger, not even our own call.
            started = id(_call.__code__) in self._trusted
            self.is_complete = current == tracer and started and not self._open
            for code, lines in self.lines.values():
                self.usage.add(code, lines)

    def _read(self, item: object, whole: bool) -> None:
        (self.usage.mapped if whole else self.usage.walked).add(type(item))

    def _tracer(self) -> _Tracer | None:
        trusted, entered = self._trusted, self._entered

        def tracer(frame: FrameType, event: str, arg: object) -> _Tracer | None:
            return None if id(frame.f_code) in trusted else entered(frame, None)

        return tracer

    def _alongside(self, frame: FrameType, event: str, arg: object) -> _Tracer | None:
        mine = sys.gettrace()
        theirs = self._outer and self._outer(frame, event, arg)
        if sys.gettrace() is self._outer:  # A tracer in C puts itself back.
            sys.settrace(mine)
        return theirs if id(frame.f_code) in self._trusted else self._entered(frame, theirs)

    def _entered(self, frame: FrameType, theirs: _Tracer | None) -> _Tracer | None:
        """Note a call. Returns the tracer of its lines, which passes them on to `theirs`."""
        code = frame.f_code
        origin = origin_of_code(code, frame.f_globals)
        if origin is Origin.FOREIGN:
            if id(code) not in self.usage.codes and not _is_background(frame):
                self.usage.codes[id(code)] = code
            return theirs
        if origin is Origin.OURS and EFFECTS & {code.co_name, code.co_qualname}:
            caller = frame.f_back
            if caller and id(caller.f_code) in self.lines:
                self.effect = self.effect or f"it calls {code.co_qualname}"
            return theirs
        if origin is not Origin.USER:
            self._trusted[id(code)] = code
            return theirs
        if id(code) not in self.lines and _is_background(frame):
            return theirs
        self._open += 1
        frame.f_trace_lines = True
        return _Lines(self, self.lines.setdefault(id(code), (code, set()))[1], theirs)


class _Lines:
    """The tracer of one frame."""

    __slots__ = ("lines", "theirs", "watch")

    def __init__(self, watch: Watch, lines: set[int], theirs: _Tracer | None) -> None:
        self.watch, self.lines, self.theirs = watch, lines, theirs

    def __call__(self, frame: FrameType, event: str, arg: object) -> _Tracer | None:
        self.lines.add(frame.f_lineno)
        if event == "return":
            self.watch._open -= 1
        if self.theirs is not None:
            self.theirs = self.theirs(frame, event, arg) or self.theirs
        return self


def _call(function: Callable[[], T]) -> T:
    return function()


def _is_background(start: FrameType) -> bool:
    """Whether a frame runs for the compiler, the kernel cache or a launch hook."""
    frame = start.f_back
    while frame is not None and frame.f_code is not _call.__code__:
        if _module(frame).startswith(_RUNTIME):
            return True
        frame = frame.f_back
    return False
