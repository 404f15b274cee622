"""The trees that pass through a loop or a branch, on their way in and out.

A body works on a copy of its inputs. What it returns is compared with what came before, and an
object that it hands back, changed in place or not, stands for the caller's own again.
"""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from jitcore.array.base import ArrayBase
from jitcore.autodiff.variable import Variable
from jitcore.control.parts import (
    Part,
    leaves,
    overwrite,
    refill,
    same,
)
from jitcore.random.control_flow import is_generator, keep_generators, move_generators
from jitcore.tracing.node import lock


class Inputs:
    """What the caller passed along with a condition or an index.

    An object that occurs twice gives two independent copies, but for a container that occurs only
    in the slots listed in `shared`. That is one part, and one of `aliased`.
    """

    def __init__(
        self,
        values: Sequence[object],
        labels: Sequence[str],
        condition: ArrayBase,
        shared: Collection[int] = (),
    ) -> None:
        self.has_generators = move_generators(values, condition)
        self.parts = [Part(value, label) for value, label in zip(values, labels)]
        self.shared = shared
        self.aliased: set[Part] = set()
        seen: dict[int, Part] = {}
        for slot in shared:
            self.parts[slot] = self._share(self.parts[slot], seen)
        self.leaves = leaves(self.parts)

    def _share(self, part: Part, seen: dict[int, Part]) -> Part:
        first = seen.setdefault(id(part.source), part) if part.has_identity else part
        if first is part:
            part.children = [self._share(child, seen) for child in part.children]
        else:
            self.aliased.add(first)
        return first

    def copy(self, values: Sequence[Variable], like: Sequence[Part] = ()) -> Copy:
        """Trees for a body to work on, with these values in their arrays."""
        built: dict[int, object] = {}
        copies = [
            Part(part.build(built if slot in self.shared else None), part.path)
            for slot, part in enumerate(like or self.parts)
        ]
        return Copy(self, copies, values)

    def refresh(self) -> None:
        """Take up what has happened to the caller's arrays since the snapshot."""
        for leaf in self.leaves:
            if not same(leaf.value, leaf.source):
                leaf.value = Variable._like(leaf.source)

    @contextlib.contextmanager
    def exclusive(self, evaluated: bool) -> Iterator[None]:
        """Keep other threads from the generators. Not from an evaluated body, which may wait."""
        if evaluated or not self.has_generators:
            yield
            return
        with lock:
            self.refresh()
            yield

    @contextlib.contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """Take back the writes that were handed back, if their region is abandoned."""
        values = [leaf.value for leaf in self.leaves]
        try:
            yield
        except BaseException:
            for leaf, value in zip(self.leaves, values):
                if leaf.value is not value:
                    leaf.value = value
                    overwrite(leaf.source, value)
            raise


class Copy:
    """The trees on which one call of a body works."""

    def __init__(self, inputs: Inputs, parts: list[Part], values: Sequence[Variable]) -> None:
        self.trees = [part.source for part in parts]
        self.parts = parts  # Which keeps the ids below from being reused.
        self.origins: dict[int, Part] = {}
        for root, copied in zip(inputs.parts, parts):
            for part, copy in zip(root.walk(), copied.walk()):
                if part.is_variable or part.level is not None:
                    self.origins.setdefault(id(copy.source), part)
        self.variables: list[Variable] = []
        for leaf, value in zip(leaves(parts), values):
            overwrite(leaf.source, value)
            del leaf.value  # Or a scatter could not work in place.
            self.variables.append(leaf.source)

    def snapshot(self, tree: object, path: str) -> Part:
        """A tree that the body gave, linked to the inputs whose copies it contains.

        The snapshot is of a copy, so that it keeps none of the body's own objects alive.
        """
        given = Part(tree, path)
        root = Part(given.build(), path)
        for part, original in zip(root.walk(), given.walk()):
            part.origin = self.origins.get(id(original.source))
            if part.is_variable:
                part.value = original.value
        return root

    def hand_back(self, variable: Variable, value: Variable) -> None:
        """Pass the writes to one of these arrays on to the caller's. `value` is what they left."""
        origin = self.origins[id(variable)]
        if same(origin.value, value):
            return
        if origin.source._node not in (origin.value._node, value._node):
            raise RuntimeError(
                f"'{origin.path}' is written under two names in one body, and each would miss the "
                "writes of the other. Pass the array once, or capture it everywhere"
            )
        overwrite(origin.source, value)
        origin.value = Variable._like(value)


def finish(outputs: Sequence[Part]) -> list[object]:
    """The trees that `outputs` describe, made of the caller's objects where they stand for one."""
    changed = {
        part.origin
        for root in outputs
        for part in root.walk()
        if part.origin is not None and (part.has_identity or _is_changed(part))
    }
    # An object in two slots is two variables. It can follow one of them, but not both.
    claims: dict[int, int] = defaultdict(int)
    for origin in changed:
        claims[id(origin.source)] += 1
    results = [_finish(part, claims) for part in outputs]
    keep_generators(results)
    return results


def _is_changed(part: Part) -> bool:
    return part.is_variable and part.origin is not None and not same(part.value, part.origin.value)


def _finish(part: Part, claims: dict[int, int]) -> object:
    """Build one output. `claims` counts, by id, the outputs that would change each input object."""
    origin = part.origin
    if part.is_variable:
        own_claims = int(_is_changed(part))
        if origin is None or claims[id(origin.source)] != own_claims:
            return type(part.source)._like(part.value)
        if own_claims:
            origin.source._rebind(part.value)
        return origin.source
    if part.level is None:
        return part.source
    if origin is not None and part.is_sealed:
        return origin.source if _update_sealed(part, origin, claims) else part.build()
    children = [_finish(child, claims) for child in part.children]
    if origin is None or origin.level is None:
        return part.level.join(children)
    before = [child.source for child in origin.children]
    if part.level.extra == origin.level.extra and all(map(operator.is_, children, before)):
        return origin.source
    if claims[id(origin.source)] != 1:
        return part.level.join(children)
    refill(origin.source, part.level.extra, children)
    return origin.source


def _update_sealed(part: Part, origin: Part, claims: dict[int, int]) -> bool:
    """Update the caller's nested array, tensor or generator, unless another slot has a claim."""
    assert part.level is not None and origin.level is not None
    pairs = list(zip(leaves([part]), leaves([origin])))
    if part.level.extra != origin.level.extra or len(part.children) != len(origin.children):
        return False
    if any(claims[id(old.source)] > _is_changed(new) for new, old in pairs):
        return False
    for new, old in pairs:
        if not same(new.value, old.value):
            is_moved = not (same(old.source, old.value) or same(old.source, new.value))
            if is_moved and is_generator(origin.source):
                raise RuntimeError(
                    f"the generator '{origin.path}' has repeated its numbers: another thread, or "
                    "the body under another name, drew from it meanwhile. Give each its own"
                )
            old.source._rebind(new.value)
    return True
