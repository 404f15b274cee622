"""What all optimizers share: the mapping of parameters, learning rates and the course of a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase, Operand, array_type
from jitcore.array.flat import FlatArray, flat_type
from jitcore.array.hints import Index
from jitcore.array.nested.vectors import Nested
from jitcore.array.tensor import Tensor
from jitcore.ir.dtypes import VarType
from jitcore.ops import creation, reductions
from jitcore.ops.fragments import traced_once
from jitcore.ops.mathematics import select
from jitcore.opt import binding, rounds
from jitcore.opt.averaging import reindex_averages
from jitcore.opt.parameter import Arrays, Parameter, precise
from jitcore.opt.reindexing import reindexed
from jitcore.opt.schedules import Schedule
from jitcore.opt.state import Rate, Stateful, aligned, shaped_like
from jitcore.parameters import links
from jitcore.parameters.links import Link
from jitcore.parameters.naming import Network
from jitcore.runtime import commands, scheduler
from jitcore.tracing import regions
from jitcore.trees import evaluation, variables

State = dict[str, ArrayBase]
LearningRate = float | ArrayBase | Schedule
Parameters = Mapping[str, object] | Sequence[Mapping[str, object]] | None


_Move = tuple[Arrays, bool, ArrayBase, ArrayBase, object, object]  # The arguments of `_moved`.


class StateNames(NamedTuple):
    """The arrays that a rule keeps for each parameter. All start at 0."""

    moments: tuple[str, ...]  # As wide as the parameter.
    clocks: tuple[str, ...] = ()  # Of width 1.


class Optimizer(Stateful, MutableMapping[str, Any]):
    """A mapping of names to the arrays that are being optimized, and a tree of all its state.

    `params` is a module, a mapping of names to arrays or to modules, or a list of modules.
    `opt[name] = x` stores a copy with gradients enabled. Compute a loss from `opt[name]` or with
    the modules, call `backward`, and `step()` replaces the array in both with the next value.
    Assigning again keeps the momentum, unless the shape changes.

    `lr` is the learning rate: a number, an array or a schedule. With `mask_updates`, an element
    whose gradient is exactly 0 keeps its value and its momentum. With `promote_fp16`, the steps of
    a 16-bit parameter add up in a float32 copy, so that small ones are not rounded away.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__
    _transient = ("_round",)
    _round: list[None] | None = None  # See `rounds.py`.
    _shape: tuple[int, ...]  # During `_advance`, that of the parameter, whose arrays are flat.

    def __init__(
        self,
        lr: LearningRate,
        params: Parameters = None,
        *,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        self.mask_updates = mask_updates
        self.promote_fp16 = promote_fp16
        self._rate = Rate.of(lr)
        self._parameters: dict[str, Parameter] = {}
        self.update(params)

    def _state_names(self) -> StateNames:
        raise NotImplementedError

    def _advance(
        self, value: ArrayBase, gradient: ArrayBase, rate: ArrayBase, state: State
    ) -> ArrayBase:
        """The next value. Replaces the entries of `state` with theirs."""
        raise NotImplementedError

    def _takes(self, key: str, value: ArrayBase, in_module: bool) -> bool:
        """Whether the rule suits a parameter."""
        return True

    def _promotes(self, value: ArrayBase) -> bool:
        return self.promote_fp16 and value._dtype.is_half

    def _find(self, key: str) -> Parameter:
        if key not in self._parameters:
            raise KeyError(f"{type(self).__name__} has no parameter {key!r}, only {list(self)}")
        return self._parameters[key]

    def _current(self, key: str) -> Parameter:
        """A parameter, after taking over what was done to it in a module or in place."""
        parameter = self._find(key)
        if (found := parameter.replacement()) is not None:
            self._assign(key, found, keep=links.is_leaf(found) or not parameter.is_tracked())
        elif parameter.is_edited():
            self._assign(key, parameter.value)
        return parameter

    def _assign(self, key: str, value: ArrayBase, *, keep: bool = False) -> None:
        """Make a copy of an array a parameter's value, or with `keep`, the array itself."""
        old = self._parameters.get(key)
        if not keep:
            if old and type(value) is not type(old.value) and value is not old.replacement():
                old.links = ()  # The modules keep their type, and `update` converts.
            value = derivatives.detach(value)
            if isinstance(value, Nested):
                value._widen()
        if old is None:
            self._parameters[key] = Parameter(value, None, {}, {})
            self._rate.store(value)
        parameter = self._parameters[key]
        if is_new := old is None or _form(old.value) != _form(value):
            evaluation.make_opaque(value)
            parameter.master = None
            self._clear(parameter, value)
        (parameter.hold if keep else parameter.track)(value)
        parameter.is_rounded = is_new

    def __getitem__(self, key: str) -> Any:
        parameter = self._current(key)
        if parameter.links:
            links.lent.update(parameter.links)
        return parameter.value

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self._find(key)
        del self._parameters[key]

    def __contains__(self, key: object) -> bool:
        return key in self._parameters

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __repr__(self) -> str:
        settings = "".join(f", {k}={v}" for k, v in vars(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}(lr={self.lr}, params={list(self)}{settings})"

    def update(self, params: Parameters = None, **arrays: object) -> None:  # type: ignore[override]
        """Assign all the entries of a mapping, such as a module, and the keyword arguments.

        From then on, each step updates the modules that hold them. If one does not fit, nothing
        changes.
        """
        entries = binding.entries(self, params, arrays)
        for key, value, _ in entries:
            if not (isinstance(value, FlatArray | Nested | Tensor) and value._dtype.is_float):
                raise TypeError(
                    f"parameter {key!r} must be a float array or tensor, got {type(value).__name__}"
                )
            if 0 in value.shape:
                raise ValueError(f"parameter {key!r} is empty: its shape is {value.shape}")
        taken = [x for x in entries if self._takes(x.key, x.value, bool(x.links))]
        if entries and not taken:
            raise ValueError(f"{type(self).__name__} suits none of {[x.key for x in entries]}")
        for key, value, held in taken:
            if key in self._parameters and held is not None:
                self._parameters[key].links = ()
            is_new = key not in self._parameters
            self._assign(key, value)
            if held:
                self._link(key, held)
            elif is_new:
                self._parameters[key].follow(value)
        # Or each kernel that uses a clipped value would clip it, and be compiled again for that.
        nodes = [x._node for key, *_ in taken for x in variables(self._parameters[key].value)]
        if not regions.is_symbolic() and (lazy := [node for node in nodes if node.args]):
            scheduler.evaluate(lazy)

    def _link(self, key: str, held: Sequence[Link]) -> None:
        self._parameters[key].links = tuple(held)
        self._parameters[key].hand_out()

    def _serve(self, module: Network) -> None:
        """What `module.update(self)` does."""
        binding.serve(self, module)

    @property
    def lr(self) -> Any:
        """The default learning rate, as `learning_rate()` and `set_learning_rate(lr)` have it."""
        return self.learning_rate()

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        self.set_learning_rate(value)

    def learning_rate(self, key: str | None = None) -> Any:
        """The default learning rate, or a parameter's own one, which may be None.

        A number is read back from the device.
        """
        rate = self._rate if key is None else self._find(key).rate
        return None if rate is None else rate.given()

    def set_learning_rate(
        self,
        value: LearningRate | Mapping[str, LearningRate | None] | None = None,
        /,
        **rates: LearningRate | None,
    ) -> None:
        """Set the default learning rate, or with a mapping or keywords, those of parameters.

        None returns a parameter to the default. A new rate compiles and records nothing.
        """
        if isinstance(value, Mapping):
            rates = {**value, **rates}
            value = None
        changes = [(self._find(k), v if v is None else Rate.of(v)) for k, v in rates.items()]
        if value is not None:
            self._rate = Rate.of(value)
            if self._parameters:
                self._rate.store(next(iter(self._parameters.values())).value)
        for parameter, rate in changes:
            parameter.rate = rate
            if rate is not None:
                rate.store(parameter.value)

    def reset(self, key: str | None = None) -> None:
        """Forget the momentum and the step count of one parameter, or of all."""
        for name in self._parameters if key is None else [key]:
            parameter = self._current(name)
            self._clear(parameter, parameter.value)

    def reindex(self, keys: str | Iterable[str], index: Index) -> None:
        """Make row `i` of these parameters the old row `index[i]`, to split, reorder or prune them.

        A row is a lane, or an entry of a tensor's first axis, and a mask keeps those where it is
        true. Momentum, rates for each row and gradients that wait for their step go along.
        """
        names = dict.fromkeys([keys] if isinstance(keys, str) else keys)
        parameters = {key: self._current(key) for key in names}
        changes = [reindexed(key, parameter, index) for key, parameter in parameters.items()]
        evaluation.eval(changes)
        commands.sync_thread()  # An index that is out of range raises before anything has changed.
        reindex_averages(self, {key: x.value for key, x in parameters.items()}, index)
        for parameter, change in zip(parameters.values(), changes):
            change.apply(parameter)

    def _clear(self, parameter: Parameter, value: ArrayBase) -> None:
        moments, clocks = self._state_names()
        wide = precise(value, parameter.master)
        parameter.master = wide if self._promotes(value) else None
        parameter.moments = {name: creation.zeros_like(wide) for name in moments}
        parameter.clocks = {name: flat_type(wide)(0) for name in clocks}
        evaluation.make_opaque(parameter.master, parameter.moments, parameter.clocks)

    def _ready(self) -> dict[str, Parameter]:
        """The parameters that a step moves. Raises if a gradient has gone astray."""
        binding.follow_packing(self)
        ready = {}
        for key, parameter in self._parameters.items():
            found = parameter.replacement()
            if found is None:
                is_lost = parameter.is_edited()
            elif not (is_lost := parameter.is_tracked() and not links.is_leaf(found)):
                self._assign(key, found, keep=True)
            if is_lost:
                raise RuntimeError(
                    f"step: {key!r} was changed in place, or by a loop or a branch, after it was "
                    "fetched, and has lost its gradient. Compute with `x = x + ...` instead of "
                    "`x += ...`, or fetch it again, with `opt[name]` or `net.update(opt)`"
                )
            if parameter.is_bypassed():
                raise RuntimeError(
                    f"step: {key!r} has no gradient, because the loss was computed from an array "
                    "that it had before, or was copied from. Fetch it anew for each loss, with "
                    "`opt[name]` or `net.update(opt)`, or detach the old array"
                )
            if not parameter.links or parameter.is_tracked():
                ready[key] = parameter
        binding.refuse_idle(self)
        return ready

    def step(
        self, *, eval: bool = True, grad_scale: Operand | None = None, active: Operand | None = None
    ) -> None:
        """Move every parameter against its gradient, times `grad_scale`, and clear the gradient.

        Where the mask `active` is false, nothing else changes. With `eval=False` the new state is
        computed by the next evaluation.
        """
        ready = self._ready()
        self._step(ready, [each.gradient() for each in ready.values()], grad_scale, active, eval)

    def _step(
        self,
        ready: dict[str, Parameter],
        gradients: list[ArrayBase],
        scale: Operand | None,
        active: Operand | None,
        eval: bool = True,
    ) -> None:
        if scale is None:
            rounds.refuse_scaled(ready)
        moves = []
        for (key, parameter), gradient in zip(ready.items(), gradients):
            value = parameter.value
            rate = aligned("learning rate", (parameter.rate or self._rate).value, key, value)
            factors = aligned("scale", scale, key, value), aligned("mask", active, key, value)
            old = parameter.arrays(), parameter.is_rounded
            moves.append((*old, gradient, rate, *factors))
        results = _all_moved((self._settings(), moves))
        for parameter, result in zip(ready.values(), results):
            parameter.master, parameter.moments, parameter.clocks = result[1:]
            parameter.track(result.value)
            parameter.is_rounded = True
        rates = [rate for rate in (self._rate, *(x.rate for x in ready.values())) if rate]
        for rate in rates:
            rate.advance()
        (evaluation.eval if eval else evaluation.schedule)(
            results, [(x.value, x.count) for x in rates]
        )

    def _moved(
        self,
        old: Arrays,
        is_rounded: bool,
        gradient: ArrayBase,
        rate: ArrayBase,
        scale: Any,
        active: Any,
    ) -> Arrays:
        """The arithmetic of a step: a pure function of these arrays and the public settings.

        `scale` and `active` may be None.
        """
        # The pass is bound by memory, so it reads the value only if that may have been assigned.
        master, self._shape = old.master, old.value.shape
        before = master if is_rounded and master is not None else precise(old.value, master)
        scalar = flat_type(before)
        moments, clocks = self._state_names()
        # A setting such as `momentum` may have changed which entries the rule needs.
        known = old.moments
        state = {n: known[n] if n in known else creation.zeros_like(before) for n in moments}
        state |= old.clocks
        new = dict(state)
        scaled = gradient if scale is None else gradient * _as_factor(scalar, scale)
        after = self._advance(before, scaled, _as_factor(scalar, rate), new)
        moving = gradient != 0 if self.mask_updates else None
        if active is not None:
            is_array = isinstance(active, ArrayBase)
            active = active._astype(VarType.Bool) if is_array else scalar._as(VarType.Bool)(active)
            moving = active if moving is None else active & moving
            counts = active if active.shape == (1,) else reductions.any(active, axis=None)
            new |= {name: select(counts, new[name], state[name]) for name in clocks}
        if moving is not None:
            after = select(moving, after, before)
            new |= {name: select(moving, new[name], state[name]) for name in moments}
        return Arrays(
            shaped_like(old.value, after),
            after if self._promotes(old.value) else None,
            {name: new[name] for name in moments},
            {name: new[name] for name in clocks},
        )


@traced_once
def _all_moved(
    job: tuple[Optimizer, list[_Move]],
) -> list[Arrays]:
    rule, moves = job
    return [rule._moved(*move) for move in moves]


def _form(array: ArrayBase) -> object:
    """What a parameter's momentum depends on."""
    return array._as(array._dtype.wide), array.shape


def _as_factor(scalar: type[FlatArray], factor: ArrayBase | float) -> ArrayBase:
    """A number or an array as a constant factor, with the elements of a flat type."""
    if not isinstance(factor, ArrayBase):
        return scalar(float(factor))
    kind: type[ArrayBase] = factor._kind
    return array_type(kind, scalar._dtype, scalar._backend)(factor)
