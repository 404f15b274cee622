"""Which parameters of an optimizer are which of a module. `parameters/links.py` has the means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from jitcore.array import derivatives
from jitcore.array.base import ArrayBase
from jitcore.coop.views import ROW_MAJOR, MatrixView
from jitcore.ops import creation
from jitcore.opt.parameter import Parameter, precise
from jitcore.parameters import assignment, links, naming
from jitcore.parameters.links import Link
from jitcore.parameters.naming import Network
from jitcore.trees import evaluation


class Owner(Protocol):
    """What this file needs of an optimizer."""

    _parameters: dict[str, Parameter]

    def _current(self, key: str) -> Parameter: ...
    def _assign(self, key: str, value: ArrayBase) -> None: ...


class Entry(NamedTuple):
    key: str
    value: Any
    links: tuple[Link, ...] | None  # None keeps those that the key has.


def _keys_by_link(opt: Owner) -> dict[Link, str]:
    return {link: key for key, parameter in opt._parameters.items() for link in parameter.links}


def _is_unused(held: Sequence[Link], module: object = None) -> bool:
    """Whether links lead into networks that are gone, or to layers that this one has replaced."""
    return all(
        link.is_abandoned or (link.belongs_to(module) and not link.starts_at(module))
        for link in held
    )


def entries(opt: Owner, params: Any, arrays: Mapping[str, object]) -> list[Entry]:
    """What the arguments of `opt.update` assign."""
    items: list[tuple[str, object]]
    if params is None or naming.is_module(params):
        items = [] if params is None else [("", params)]
    elif hasattr(params, "keys"):
        items = [(key, params[key]) for key in params.keys()]  # noqa: SIM118
    elif isinstance(params, list | tuple) and all(map(naming.is_module, params)):
        items = [("" if net.prefix else str(i), net) for i, net in enumerate(params)]
    else:
        raise TypeError(
            "expected a module, a list of modules or a mapping of names to arrays, got "
            f"{type(params).__name__}"
        )
    items += arrays.items()
    if all(key in opt._parameters and isinstance(value, ArrayBase) for key, value in items):
        return [Entry(key, value, None) for key, value in items]
    new = [x for key, x in items if isinstance(x, ArrayBase) and key not in opt._parameters]
    keys, holders = _keys_by_link(opt), links.holders(new)
    held = {key: each.links for key, each in opt._parameters.items()}
    result = []
    for key, value in items:
        if not naming.is_module(value):
            found = tuple(link for link in holders.get(id(value), ()) if link not in keys)
            keys |= dict.fromkeys(found, key)
            result.append(Entry(key, value, found or None))
            continue
        naming.require_weights(type(opt).__name__, value)
        for name, group in naming.with_aliases(value).items():
            found = links.for_training(value, group.places)
            name = f"{key}.{name}" if key else name
            if (known := next((keys[link] for link in found if link in keys), None)) is None:
                if held.get(name) and not _is_unused(held[name], value):
                    raise ValueError(
                        f"{name!r} is already a parameter of another network. To train both, name "
                        "them: opt.update(a=first, b=second), or give each a prefix. To copy "
                        "weights, call first.update(second)"
                    )
                known, held[name] = name, ()
            held[known] = links.joined(held.get(known, ()), found)
            keys |= dict.fromkeys(found, known)
            result.append(Entry(known, group.array, held[known]))
    return result


def serve(opt: Owner, module: Network) -> None:
    """Give a module the optimizer's values. It goes on getting those that no other module does."""
    follow_packing(opt)
    parameters = {key: opt._current(key) for key in opt._parameters}
    served = [
        key for key, each in parameters.items() if each.links and each.links[0].starts_at(module)
    ]
    if not served or not all(each.links for each in parameters.values()):
        served = _match(opt, module, parameters)
    for key in served:
        if parameters[key].is_tracked():
            parameters[key].hand_out()
        else:
            opt._assign(key, parameters[key].value)


def _match(opt: Owner, module: Network, parameters: dict[str, Parameter]) -> list[str]:
    """The keys that are linked to a module, by now or before. It gets copies of the others."""
    keys, own = _keys_by_link(opt), naming.with_aliases(module)
    settled: dict[str, str] = {}
    for name, group in own.items():
        linked = [keys[link] for link in links.to_all(group.places) if link in keys]
        given = parameters.get(name)
        if linked or (given and _is_unused(given.links, module) and _suits(name, given, group)):
            settled[name] = linked[0] if linked else name
    if len(settled) < len(own):
        if not parameters:
            raise ValueError("update: the optimizer has no parameters. Call opt.update(net) first")
        rest = {key: each.value for key, each in parameters.items() if key not in settled.values()}
        elsewhere = [key for key in rest if not _is_unused(parameters[key].links)]
        for parameter in parameters.values():
            links.lent.update(parameter.links)
        assignment.update(module, rest, settled, elsewhere)
        for parameter in parameters.values():
            links.lent.difference_update(parameter.links)
    for name, key in settled.items():
        found = links.for_training(module, own[name].places)
        kept = () if keys.keys().isdisjoint(found) else parameters[key].links
        parameters[key].links = links.joined(kept, found)
    return list(settled.values())


def _suits(name: str, parameter: Parameter, group: naming.Group) -> bool:
    """Whether the very array of a parameter can stand in these places."""
    views = [link.owner for link in parameter.links if isinstance(link.owner, MatrixView)]
    others = [place.value for place in group.places if isinstance(place.value, MatrixView)]
    is_plain = [all(view.layout == ROW_MAJOR for view in side) for side in (views, others)]
    if views and others and is_plain[0] != is_plain[1]:
        raise ValueError(f"update: {name!r} is packed on one side, and unpacked on the other")
    return type(parameter.value) is type(group.array) and parameter.value.shape == group.array.shape


def refuse_idle(opt: Owner) -> None:
    """Raise if there is no gradient, and it is plain that the optimizer trains the wrong thing."""
    parameters = opt._parameters.values()
    if any(each.has_gradient() or each.displaced for each in parameters):
        return
    if all(each.links and _is_unused(each.links) for each in parameters):
        state = "the network of this optimizer is gone" if parameters else "there are no parameters"
        raise RuntimeError(f"step: {state}. Call opt.update(net) with the one to train")
    copies = (links.packed.get(link) for each in parameters for link in each.links)
    if any((net := copy[0]()) and not derivatives.grad_enabled(net) for copy in copies if copy):
        raise RuntimeError(
            "step: no parameter has a gradient, and the packed copy of the network passes none "
            "back. Call nn.pack outside suspend_grad, or pack before making the optimizer"
        )


def follow_packing(opt: Owner) -> None:
    """After `net = nn.pack(net)`, make one parameter of the matrices that now share a buffer."""
    if not links.packed:
        return
    buffers: dict[int, tuple[Network, dict[str, MatrixView]]] = {}
    for key, parameter in opt._parameters.items():
        for link in parameter.links if _is_unused(parameter.links) else ():
            module, view = links.packed_view(link)
            if module is not None and view is not None:
                buffers.setdefault(id(view.buffer), (module, {}))[1][key] = view
    for module, views in buffers.values():
        _merge(opt, module, views)


def _merge(opt: Owner, module: Network, views: dict[str, MatrixView]) -> None:
    buffer = next(iter(views.values())).buffer
    name, group = next(x for x in naming.with_aliases(module).items() if x[1].array is buffer)
    parts = {key: opt._current(key) for key in views}
    first = next(iter(parts.values()))
    held = links.to_all(group.places)
    if not _keys_by_link(opt).keys().isdisjoint(held):  # `opt.update(net)` has added it.
        return
    stored = sum(g.array is buffer for g in naming.named(module, by_buffer=False).values())
    is_whole = len(parts) == stored and (name in parts or name not in opt._parameters)
    if not is_whole or any(part.rate is not None for part in parts.values()):
        raise RuntimeError(
            "the network was packed after its optimizer was made, which gives its matrices rates "
            "or names that one buffer cannot have. Call nn.pack first, and then make the optimizer"
        )

    def gathered(arrays: list[Any]) -> ArrayBase:
        zeros = creation.zeros(type(arrays[0]), len(buffer))
        return assignment.filled(zeros, list(zip(views.values(), arrays)))

    wide = gathered([precise(part.value, part.master) for part in parts.values()])
    merged = Parameter(
        type(buffer)(wide),
        None if first.master is None else wide,
        {n: gathered([part.moments[n] for part in parts.values()]) for n in first.moments},
        first.clocks,
        links=links.for_training(module, group.places),
    )
    if links.is_leaf(buffer):  # It has been given new weights since.
        merged.hold(buffer)
    else:
        merged.track(merged.value)
        if any(part.has_gradient() for part in parts.values()):
            gradient = gathered([part.gradient() for part in parts.values()])
            derivatives.set_grad(merged.value, gradient)
    evaluation.schedule(merged)
    opt._parameters = {k: each for k, each in opt._parameters.items() if k not in parts}
    opt._parameters[name] = merged


_restored: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
"""Parameters from pickles and deep copies, by the ids of the values that they came with."""


def rejoin_optimizer(opt: Owner) -> None:
    """Link a restored optimizer to the modules that were restored with it, and before it."""
    parameters = getattr(opt, "_parameters", {}).values()
    holders = links.holders([parameter.value for parameter in parameters])
    for parameter in parameters:
        parameter.links = holders[id(parameter.value)]
        parameter.track(parameter.value)
        _restored[id(parameter.value)] = parameter


def rejoin_module(module: Network) -> None:
    """Link a restored module to the optimizers that were restored with it, and before it."""
    links.modules[id(module)] = module
    for array, held in naming.with_aliases(module).values() if _restored else ():
        if (parameter := _restored.get(id(array))) is not None and parameter.value is array:
            parameter.links = links.joined(parameter.links, links.for_training(module, held))
            parameter.track(array)
