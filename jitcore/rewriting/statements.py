"""Running the `while` and `if` statements that `@syntax` has rewritten."""

from __future__ import annotations

import contextlib
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from jitcore.array.base import ArrayBase
from jitcore.control import bodies
from jitcore.control.bodies import Mode
from jitcore.control.captures import Captures
from jitcore.control.cases import Branch, Labelled
from jitcore.control.loops import Loop
from jitcore.control.parts import (
    UNBOUND,
    Part,
    refill,
    same_arrays,
)
from jitcore.control.state import Inputs
from jitcore.random.generator import Generator
from jitcore.random.pcg import PCG32
from jitcore.rewriting.recompilation import RUNTIME, SITES
from jitcore.rewriting.sites import Place, Site, find_places
from jitcore.tracing.flags import JitFlag

T = TypeVar("T")


class Hints(NamedTuple):
    """The keywords of `hint` that count when a statement runs."""

    mode: Mode = None
    label: str | None = None
    strict: bool = True
    max_iterations: int | None = None
    compress: bool | None = None


_NO_HINTS = Hints()


def python_condition(site: Site, condition: T, hints: Hints = _NO_HINTS) -> T:
    """The condition of a statement with a jump in it, which only Python can take."""
    if bodies.is_scalar("hint", condition, hints.mode):
        return condition
    assert site.jump is not None
    keyword, line = site.jump
    raise SyntaxError(
        f"'{keyword}' cannot depend on the array condition in line {site.line}, on which lanes may "
        "disagree. Keep a Bool such as `active` in its place. If the condition has one element, "
        "wrap it in bool() or in hint(..., mode='scalar')",
        (site.filename, line, None, linecache.getline(site.filename, line)),
    )


def run_if(
    site: Site,
    condition: Any,
    then: FunctionType,
    otherwise: FunctionType,
    hints: Hints = _NO_HINTS,
) -> None:
    if bodies.is_scalar("if", condition, hints.mode):
        (then if condition else otherwise)()
        return
    name = _title("if", site, hints.label)

    def attempt(state: _State, evaluated: bool) -> None:
        kept = [place for place in state.places if place.label not in site.temporary]

        def case(block: FunctionType, *values: object) -> Labelled:
            with state.holding(values):
                block()
                return [(place.label, place.get()) for place in kept]

        cases = [functools.partial(case, block) for block in (then, otherwise)]
        captures = _captures(name, site, (then, otherwise))
        branch = Branch(name, state.inputs(condition), hints.strict, condition, captures)
        state.store(kept, branch.either(cases, ("one branch", "the other"), evaluated))

    _settle(attempt, site, (then, otherwise), hints.mode, is_loop=False)


def run_while(site: Site, cond: FunctionType, body: FunctionType, hints: Hints = _NO_HINTS) -> None:
    while bodies.is_scalar("while", condition := cond(), hints.mode):
        if not condition:
            return
        body()
    name = _title("while", site, hints.label)

    def attempt(state: _State, evaluated: bool) -> None:
        conditions = []

        def iterate(*values: object) -> list[object]:
            with state.holding(values):
                body()
                conditions.append(cond())
                return [place.get() for place in state.places]

        inputs, captures = state.inputs(condition), _captures(name, site, (cond, body))
        loop = Loop(name, inputs, lambda *_: conditions.pop(), iterate, hints.strict, captures)
        state.store(state.places, loop.run(condition, evaluated, hints.max_iterations))

    _settle(attempt, site, (cond, body), hints.mode, is_loop=True)


def _captures(name: str, site: Site, blocks: Sequence[FunctionType]) -> Captures:
    """Watch what only the functions called by a statement assign, such as a global."""
    return Captures(name, blocks, _ignored(site.excluded), are_blocks=True)


@functools.lru_cache(256)
def _ignored(excluded: frozenset[str]) -> set[str]:
    return {RUNTIME, SITES, *(path.rpartition(".")[2] for path in excluded)}


def _title(keyword: str, site: Site, label: str | None) -> str:
    return f"{bodies.title(keyword, label)} in line {site.line}"


class _Retrace(Exception):
    """A block changed something that was thought to be constant."""


def _settle(
    attempt: Callable[[_State, bool], None],
    site: Site,
    blocks: Sequence[FunctionType],
    mode: Mode,
    is_loop: bool,
) -> None:
    """Trace a statement until its state includes all that it changes."""

    def run(evaluated: bool) -> None:
        while True:
            with contextlib.suppress(_Retrace):
                state = _State(site, find_places(site, blocks), evaluated, is_loop)
                return attempt(state, evaluated)

    bodies.in_mode(mode, JitFlag.SymbolicLoops if is_loop else JitFlag.SymbolicConditionals, run)


class _State:
    """The places that are the state of a statement, and those that it is thought only to read.

    The latter are left alone: they stay outer values, which a block may reduce, and other threads
    may go on using them. Evaluated blocks cannot be taken back, so for them all places are state.
    """

    def __init__(
        self, site: Site, found: dict[Place, Part], evaluated: bool, is_loop: bool
    ) -> None:
        self.site, self.found, self.is_loop = site, found, is_loop
        # A branch takes the function's variables in order to pin them.
        wanted = site.changing if is_loop else site.changing | site.local
        chosen = {p for p in found if evaluated or p.assigned or p.stored or p.label in wanted}
        chosen |= {place for place, part in found.items() if _holds_generator(part)}
        self.temporaries = [
            place
            for place, part in found.items()
            if is_loop and (place.label in site.temporary or part.source is UNBOUND)
        ]
        taken = {key for place in chosen for key in _objects(found[place])}
        others = [place for place in found if place not in chosen]
        self.constants = [place for place in others if taken.isdisjoint(_objects(found[place]))]
        left_out = {*self.temporaries, *self.constants}
        self.places = [place for place in found if place not in left_out]

    def inputs(self, condition: ArrayBase) -> Inputs:
        shared = [slot for slot, place in enumerate(self.places) if not place.assigned]
        values = [place.get() for place in self.places]
        return Inputs(values, [place.label for place in self.places], condition, shared)

    @contextlib.contextmanager
    def holding(self, values: Sequence[object]) -> Iterator[None]:
        """Have the places hold a block's copies, and afterwards put everything back."""
        changed = set()
        stores = [(p, own, dict(own)) for p in self.constants for own in _stores(self.found[p])]
        try:
            for place, value in zip(self.places, values):
                place.set(value)
            yield
        finally:
            for place, own, before in stores:
                if len(own) != len(before) or any(own.get(k) is not v for k, v in before.items()):
                    changed.add(place.label)
                    refill(own, before, list(before.values()))
            for place in self.constants:
                if self.found[place].revert() or place.get() is not self.found[place].source:
                    changed.add(place.label)
            for place, part in self.found.items():
                place.set(part.source)
        if changed:
            self.site.changing.update(changed)
            raise _Retrace

    def store(self, places: Sequence[Place], values: Sequence[object]) -> None:
        for place, value in zip(places, values):
            # What is unchanged keeps its object, which may have changed under another name. Only
            # the variables of a loop are independent even of their aliases.
            own = place.assigned or place.stored or (place.is_variable and self.is_loop)
            old = self.found[place]
            is_other = own or value is place.get() or type(value) is not type(old.source)
            if is_other or not same_arrays(old, Part(value, "")):
                place.set(value)


def _holds_generator(root: Part) -> bool:
    return any(isinstance(part.source, Generator | PCG32) for part in root.walk())


def _stores(root: Part) -> list[dict[str, object]]:
    """The attributes of the modules and optimizers in a tree, which `Part.revert` leaves alone."""
    sealed = (part.source for part in root.walk() if part.is_sealed and part.has_identity)
    return [vars(thing) for thing in sealed if hasattr(thing, "__dict__")]


def _objects(root: Part) -> list[int]:
    return [id(part.source) for part in root.walk() if part.is_variable or part.has_identity]
