"""The derivatives of loops and branches: regions of their own, which replay the recorded body.

Forward mode carries tangents beside the state. Reverse mode carries cotangents, and a sum for each
value that the body captured. It needs the states of a loop last to first, so it runs the loop once
more and keeps the latest ones, as `states.py` says. If they were not all, it computes the earlier
ones again, from checkpoints that it has left on the way.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from jitcore.autodiff import local_rules, primitives, region_tracing, states
from jitcore.autodiff.bodies import WRITES, Body, Target, is_sum, is_write
from jitcore.autodiff.local import Local
from jitcore.autodiff.primitives import WRITE_INDEX, WRITE_MASK
from jitcore.autodiff.replay import Replay, Source, outer_nodes
from jitcore.autodiff.sweep import Claims, Log, Rule, Sweep
from jitcore.autodiff.tape import Typed, Vertex, dependents
from jitcore.autodiff.terms import Partial, Sum, Term, buffer, constant, everywhere, lane, select
from jitcore.autodiff.transposes import pull_written, push_written
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import MAX_LANES, Access, Fault, Op, ReduceOp
from jitcore.tracing import lanes, memory, regions
from jitcore.tracing.memory import LocalMemory

_UINT = VarType.UInt32
_Next = tuple[Sequence[Term], Term | None]


def _run(
    enter: Term,
    initial: Sequence[Term],
    body: Callable[[list[Term]], _Next],
    bound: int | None = None,
) -> list[Term]:
    results = region_tracing.region(
        enter, initial, lambda xs: body(list(map(Term._like, xs))), bound
    )
    return list(map(Term._like, results))


class _Derivative:
    """What both modes share. A Partial is carried as two terms: its value, and its lanes."""

    def __init__(
        self, sweep: Sweep, whole: Vertex, given: Sequence[Partial | None], pulls: bool
    ) -> None:
        self.sweep, self.whole = sweep, whole
        self.body: Body = whole.attr
        # The width of a region inside one that is still being traced is not final.
        widths = [part.value._node.width for part in given if part and part.value._node.scope]
        self.width, count = max([whole.width, *widths]), len(self.body.params)
        self.initial = [sweep.saved(whole, i).spread(self.width) for i in range(count)]
        self.enter = sweep.linked(whole, count, None).spread(self.width)
        self.captured, self.outer = list(whole.inputs[count:]), outer_nodes(whole)
        self.versions = [loan.slot for loan in self.body.loans]
        self.sources = [Source(self.outer[x.origin], x.origin.attr) for x in self.body.loans]
        for source in self.sources:
            if source.origin.dtype.is_float:
                local_rules.shadow(sweep, source.origin, self.width if pulls else 0)
        logs = [sweep.logs.get(source.origin) for source in self.sources]
        self.sources = [x._replace(log=log and log.token) for x, log in zip(self.sources, logs)]
        for log in filter(None, logs):
            self.enter &= log.is_whole
        # The memory that it has to copy from a snapshot, since no loop around it has kept a log.
        self.copied = [i for i, log in enumerate(logs) if log is None and self.body.needs_loans]
        self.may_log = bool(self.copied) and not (sweep.create_graph or self.body.copies)

    def restore(self, logs: bool = False) -> None:
        """Have the next replays work on copies of local memory as it was before the region."""
        for position in self.copied:
            loan, linked = self.body.loans[position], self.sweep.create_graph
            snapshot, version = self.outer[loan.snapshot], self.whole.inputs[loan.slot]
            kept = Local(LocalMemory.at(snapshot), version if linked else None, tracks=linked)
            copy = kept.copy(snapshot.attr + (logs and states.log_room(loan, len(self.copied))))
            self.sources[position] = Source(copy.origin, snapshot.attr, copy, logs)
            if snapshot.dtype.is_float:
                self.sweep.shadows[copy.origin] = self.sweep.shadows[self.outer[loan.origin]]

    def counts(self, state: Sequence[Term]) -> list[tuple[Source, Term]]:
        """The copies, and how much of the log of each is used."""
        return [(self.sources[i], state[self.versions[i]]) for i in self.copied]

    def emptied(self, state: Sequence[Term], where: Term) -> list[Term]:
        """The same state, but with the logs empty in some lanes."""
        slots = {self.versions[position] for position in self.copied}
        return [select(where, 0, x) if i in slots else x for i, x in enumerate(state)]

    def publish_logs(self, state: Sequence[Term], again: Term) -> tuple[Term, Term]:
        """Let inner regions read the logs. Gives the lanes that may, and `again` with a check."""
        fits = everywhere(self.whole)
        for source, count in self.counts(state):
            assert source.copy is not None
            fits &= (has_room := count <= source.room)
            self.sweep.logs[source.origin] = Log(source.copy.memory.chain.token, has_room)
            half = constant(self.whole, _UINT, source.room // 2)._node
            report = (~has_room)._node, Fault.MANY_READS, half, half
            again = Term._of(memory.check((again & has_room)._node, *report))
        return fits, again

    def start_in_order(self) -> None:
        """Prepare for `in_order`. Its logs spare each inner region a copy of the memory."""
        nested = any(step.op is Op.REGION and step.attr.loans for step in self.body.steps)
        self.restore(logs=self.may_log and nested and self.body.again is not None)

    def in_order(self, state: list[Term]) -> tuple[Replay, Term | None]:
        """The replay of an iteration that comes after the one before, and whether to go on."""
        if not any(source.logs for source in self.sources):
            return (copy := self.replay(state)), copy.again()
        copy = self.replay(self.emptied(state, everywhere(self.whole)))
        return copy, self.publish_logs(copy.nexts(), _again(copy))[1]

    def carry(self, part: Partial | None, like: Typed, dtype: VarType) -> list[Term]:
        if part is None:
            part = Partial(constant(like, dtype, 0), ~everywhere(like))
        part = part.guarded()
        value = part.by_lane().cast(dtype).spread(self.width, like.length)
        return [value, part.mask().spread(self.width)]

    def carry_state(self, parts: Sequence[Partial | None]) -> list[Term]:
        params = [self.body.params[i] for i in self.body.moving]
        return [x for part, p in zip(parts, params) for x in self.carry(part, p, p.dtype.wide)]

    def replay(self, state: list[Term]) -> Replay:
        return Replay(self.sweep, self.whole, state, self.width, self.sources)

    def overwrites(self) -> list[Target]:
        """The arrays with a derivative in which a later write may hide an earlier one."""
        written = [target for target in self.body.targets if target in self.sweep.memories]
        return [target for target in written if ReduceOp.Identity in target.combines]

    def note_writers(self, step: Vertex) -> None:
        """Keep the highest and the lowest lane that overwrites each element."""
        target, position = step.attr.target, lane(step, self.width)
        index, mask = self.sweep.saved(step, WRITE_INDEX), self.sweep.saved(step, WRITE_MASK)
        if target not in self.sweep.claims:
            arrays = [region_tracing.zeros(target, _UINT, target.width) for _ in Claims._fields]
            self.sweep.claims[target] = Claims(*map(Term._like, arrays))
        claims = self.sweep.claims[target]
        for array, value in (claims.highest, position), (claims.inverted_lowest, ~position):
            primitives.scatter(array, [(value, index)], mask, Access(combine=ReduceOp.Max))

    def no_collision(self) -> Term | None:
        """A mask that is true, but whose computation fails if lanes overwrote each other."""
        fine = everywhere(self.whole)
        if self.whole.scope is not None or not self.sweep.claims:
            return None
        for highest, inverted_lowest, _ in self.sweep.claims.values():
            count = (~inverted_lowest < highest).cast(_UINT).reduce()
            report = count._node, count._node
            fine = Term._of(memory.check(fine._node, (count > 0)._node, Fault.COLLISION, *report))
        return fine


def _partials(carried: Sequence[Term]) -> list[Partial]:
    return [Partial(value, mask) for value, mask in zip(carried[::2], carried[1::2])]


class _Forward(_Derivative):
    def __init__(self, sweep: Sweep, whole: Vertex, tangents: list[Partial | None]) -> None:
        super().__init__(sweep, whole, tangents, pulls=False)
        self.tangents = tangents

    def _step(self, carried: list[Term]) -> _Next:
        count, moving = len(self.initial), self.body.moving
        (copy, again), inner = self.in_order(carried[:count]), self.sweep.nested(set())
        given = list(zip([copy.params[i] for i in moving], _partials(carried[count:])))
        for vertex, part in [*given, *zip(copy.captures, self.tangents[count:])]:
            if vertex is not None and part is not None:
                inner.tangents[vertex] = part.fitted(vertex)
        for step in copy.steps:
            if step.op not in WRITES:
                inner.tangents[step] = inner.push(step, always=is_write(step))
            elif (array := inner.memories.get(step.attr.target)) is not None:
                if step.attr.target in self.overwrites():
                    self.note_writers(step)
                push_written(inner, step, inner.tangents_of(step.inputs), array)
        tangents = self.carry_state(inner.tangents_of(map(copy.exit, moving)))
        return [*copy.nexts(), *tangents], again

    def run(self) -> dict[int | Target, Partial]:
        tangents = self.carry_state([self.tangents[i] for i in self.body.moving])
        self.start_in_order()
        final = _run(self.enter, [*self.initial, *tangents], self._step, self.body.max_iterations)
        final_tangents = _partials(final[len(self.initial) :])
        results: dict[int | Target, Partial] = dict(zip(self.body.moving, final_tangents))
        if self.whole.scope is None:
            fine = self.no_collision()
            for target, array in self.sweep.memories.items():
                results[target] = Partial(array, sparse=True).where(fine)
        return results


class _Reverse(_Derivative):
    """The adjoint state is the cotangents of the parameters, then the sums for the captures."""

    def __init__(
        self, sweep: Sweep, whole: Vertex, cotangents: dict[int | Target, Partial]
    ) -> None:
        given = [cotangents.get(i) for i in whole.attr.moving]
        super().__init__(sweep, whole, given, pulls=True)
        self.summed = {
            i: source
            for i, (source, table) in enumerate(zip(self.captured, self.body.tables))
            if source is not None and sweep.wants(source) and not table
        }
        self.zero = constant(whole, _UINT, 0).spread(self.width)
        self.cotangents = self.carry_state(given)
        self.sums = [x for v in self.summed.values() for x in self.carry(None, v, v.dtype.wide)]

    def _pull_write(self, inner: Sweep, step: Vertex) -> None:
        target, mask = step.attr.target, inner.saved(step, WRITE_MASK)
        if target in self.overwrites():
            # Going backwards, the first write to an element is the one that counts.
            self.note_writers(step)
            index = inner.saved(step, WRITE_INDEX)
            visits = primitives.update(inner.claims[target].visits, index, mask)
            mask &= Term._like(visits) == 0
        if target in inner.memories:
            pull_written(inner, step, Partial(inner.memories[target], sparse=True), mask)

    def _step(self, copy: Replay, adjoint: list[Term]) -> list[Term]:
        """The adjoint state before an iteration, from the one after it."""
        wanted = {vertex for vertex in copy.params if vertex}
        captures = zip(copy.captures, self.captured)
        wanted |= {vertex for vertex, source in captures if vertex and self.sweep.wants(source)}
        inner, count = self.sweep.nested(dependents(wanted, copy.steps)), len(self.cotangents)
        for position, part in zip(self.body.moving, _partials(adjoint[:count])):
            inner.give(copy.exit(position), part)
        for step in reversed(copy.steps):
            if step.op in WRITES:
                self._pull_write(inner, step)
            elif step in inner.sums or is_write(step):
                inner.pull(step, inner.sums.pop(step, Sum()))

        def arrived(vertex: Vertex | None) -> Partial | None:
            return inner.sums[vertex].settle(vertex) if vertex and vertex in inner.sums else None

        result = self.carry_state([arrived(copy.params[i]) for i in self.body.moving])
        for (position, like), so_far in zip(self.summed.items(), _partials(adjoint[count:])):
            value, active = so_far.value, so_far.mask()
            if (new := arrived(copy.captures[position])) is not None:
                part = new.guarded()
                value, active = value + part.dense().cast(like.dtype.wide), active | part.mask()
            result += [value, active]
        return result

    def _branch(self, adjoint: list[Term]) -> _Next:
        state = [Term._like(primitives.pin(value)) for value in self.initial]
        self.restore()
        return self._step(self.replay(state), adjoint), None

    def _sum(self, carried: list[Term]) -> _Next:
        """An iteration of a loop that `is_sum`, whose adjoint can run first to last."""
        count = len(self.initial)
        copy, again = self.in_order(carried[:count])
        cotangents = [Term._like(primitives.pin(term)) for term in self.cotangents]
        adjoint = self._step(copy, [*cotangents, *carried[count:]])
        return [*copy.nexts(), *adjoint[len(cotangents) :]], again

    def _count(self, state: list[Term], limit: Term, enter: Term) -> list[Term]:
        """Run the loop for at most `limit` iterations. Gives their number, and the state."""

        def ahead(values: list[Term]) -> _Next:
            done, copy = values[0] + 1, self.replay(values[1:])
            return [done, *copy.nexts()], (done < limit) & _again(copy)

        self.restore()
        return _run(enter, [self.zero, *state], ahead)

    def _last(self, carried: list[Term]) -> _Next:
        """Run the loop from its start, and go back over iteration `end - 1`, without storage."""
        end, *adjoint = carried
        _, *state = self._count(self.initial, end - 1, end > 1)
        return [end - 1, *self._step(self.replay(state), adjoint)], end > 1

    def _logged(self, carried: list[Term]) -> _Next:
        """Run the loop from its start up to `limit`, and go back as far as its logs reach.

        They are emptied whenever one is half full, so an iteration has at least the other half.
        """
        (limit, *adjoint), count = carried, len(self.initial)
        always = everywhere(self.whole)

        def ahead(values: list[Term]) -> _Next:
            (done, start), state, first = values[:2], values[2:-count], values[-count:]
            halves = (used > source.room // 2 for source, used in self.counts(state))
            is_full = functools.reduce(operator.or_, halves)
            copy = self.replay(state := self.emptied(state, is_full))
            kept = [select(is_full, *pair) for pair in zip([done, *state], [start, *first])]
            return [done + 1, kept[0], *copy.nexts(), *kept[1:]], (done + 1 < limit) & _again(copy)

        self.restore(logs=True)
        initial = self.emptied(self.initial, always)
        end, start, *both = _run(always, [self.zero, self.zero, *initial, *initial], ahead)
        fits, again = self.publish_logs(both, start > 0)
        for position in self.copied:
            origin, size, *_ = self.sources[position]
            self.sources[position] = Source(origin, size, log=self.sweep.logs[origin].token)
        return [start, *self._stored(adjoint, fits, both[count:], end - start)], again

    def _stored(
        self, adjoint: list[Term], enter: Term, initial: list[Term], limit: Term | None = None
    ) -> list[Term]:
        """Run the loop, and go back over its states in stretches of `room`.

        Lanes that compute together go back through the same iteration at the same time, as they
        went forward. What they read and write is then as close together as it was. The first
        stretch takes all the states that are stored, and each later one ends at a checkpoint.
        """
        room = states.room(self.body, min((x.room for x in self.sources if x.log), default=0))
        is_split = (
            self.sweep.may_split and not regions.is_symbolic() and states.is_split(self.whole)
        )
        latest, always = states.Store(self.initial, room), everywhere(self.whole)
        first = states.Store(self.initial, room, in_arrays=True) if is_split else latest
        checkpoints = states.Store(self.initial, -(-room // (16 if is_split else 2)), is_split)

        def ahead(values: list[Term]) -> _Next:
            _, done, *state = values
            place = done & (room - 1)
            first.write(place, state, always)
            checkpoints.write(done // room, state, (place == 0) & (done < checkpoints.room * room))
            copy = self.replay(state)
            again = _again(copy) if limit is None else done + 1 < limit
            return [done + 1, done + 1, *copy.nexts()], again

        def state_at(at: Term) -> list[Term]:
            if first is latest:
                return latest.read(at & (room - 1), always)
            is_late, place = at >= first_oldest, at & (room - 1)
            pairs = zip(first.read(place, is_late), latest.read(place, ~is_late))
            return [select(is_late, *pair) for pair in pairs]

        def stretch(carried: list[Term]) -> _Next:
            end, oldest, *adjoint = carried  # A lane has the states from `oldest` to `end`.
            top, stop = _largest(end), _largest(oldest)

            def back(values: list[Term]) -> _Next:
                at = values[0] - 1

                def step(adjoint: list[Term]) -> _Next:
                    return self._step(self.replay(state_at(at)), adjoint), None

                return [at, *_run(at < end, values[1:], step)], at > stop

            def refill(values: list[Term]) -> _Next:
                done, *state = values
                latest.write(done & (room - 1), state, always)
                return [done + 1, *self.replay(state).nexts()], done + 1 < stop

            _, *adjoint = _run(top > stop, [top, *adjoint], back)
            is_spent = (end > stop) & (stop > 0)  # The other lanes still have their latest states.
            before = (stop._apply(Op.MAX, stop, 1) - 1) // room
            nearest = stop._apply(Op.MIN, before, checkpoints.room - 1)
            _run(is_spent, [nearest * room, *checkpoints.read(nearest, is_spent)], refill)
            end = end._apply(Op.MIN, end, stop)
            return [end, before * room, *adjoint], end > 0

        # The second count is not read afterwards, so it can stay the same in all lanes.
        end = _run(enter, [self.zero, self.zero, *initial], ahead)[0]
        first_oldest = end._apply(Op.MAX, end, room) - room
        if is_split:
            self.body.schedule_results()
        return _run(enter, [end, first_oldest, *adjoint], stretch)[2:]

    def run(self) -> list[tuple[Vertex | None, Partial]]:
        adjoint, endless = [*self.cotangents, *self.sums], self.zero + MAX_LANES
        may_store = states.room(self.body) > 1 and not self.sweep.create_graph
        if self.body.again is None:
            adjoint = _run(self.enter, adjoint, self._branch)
        elif is_sum(self.body) and not self.overwrites():
            start = [*self.initial, *self.sums]
            self.start_in_order()
            final = _run(self.enter, start, self._sum, self.body.max_iterations)
            adjoint = [*self.cotangents, *final[len(self.initial) :]]
        elif may_store and not self.copied:
            adjoint = self._stored(adjoint, self.enter, self.initial)
        elif may_store and self.may_log:
            adjoint = _run(self.enter, [endless, *adjoint], self._logged)[1:]
        else:
            end = self._count(self.initial, endless, self.enter)[0]
            adjoint = _run(self.enter, [end, *adjoint], self._last)[1:]
        sources = [*(self.whole.inputs[i] for i in self.body.moving), *self.summed.values()]
        return list(zip(sources, _partials(adjoint)))


def _again(copy: Replay) -> Term:
    again = copy.again()
    assert again is not None
    return again


def _largest(count: Term) -> Term:
    return Term._of(lanes.largest(count._node))


def _pull(sweep: Sweep, whole: Vertex, cotangents: dict[int | Target, Partial]) -> None:
    inner = sweep
    if whole.scope is None:
        memories = {key: g.dense() for key, g in cotangents.items() if isinstance(key, Target)}
        inner = replace(sweep, memories=memories, claims={})
    derivative = _Reverse(inner, whole, cotangents)
    if not cotangents and inner.memories.keys().isdisjoint(whole.attr.targets):
        return
    results = derivative.run()
    if not regions.is_symbolic():
        results += [(table, Partial(array, sparse=True)) for table, array in sweep.tables.items()]
        sweep.tables.clear()
    fine = derivative.no_collision()
    for source, part in results:
        sweep.give(source, part.where(fine))


def _push(
    sweep: Sweep, whole: Vertex, tangents: list[Partial | None]
) -> dict[int | Target, Partial]:
    if whole.scope is None:
        sweep = replace(
            sweep, memories={t: buffer(t) for t in whole.attr.differentiable}, claims={}
        )
    return _Forward(sweep, whole, tangents).run()


RULE = Rule(_pull, _push, lanewise=False)
