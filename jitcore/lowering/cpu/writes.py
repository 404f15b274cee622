"""Writing a record for each lane: as whole packets where the indices allow it, or else in turn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitcore.ir.builder import Value, select
from jitcore.ir.ops import Op
from jitcore.lowering.code import Arm
from jitcore.lowering.cpu import lanewise
from jitcore.lowering.cpu.fields import interleave
from jitcore.lowering.cpu.lanewise import Action
from jitcore.lowering.cpu.sites import Site
from jitcore.lowering.pointers import Pointer
from jitcore.lowering.warps import Write

Case = tuple[Value, Arm]
"""A way to write, and the condition under which it is right."""


def scattered(site: Site, action: Action, fields: list[Value], exclusive: Value, few: bool) -> None:
    """Lane by lane. If the kernel has `few` writes, a run of equal indices is first combined into
    one, and a whole packet is overwritten without a call."""
    code, write = site.packet.code, Write(site.at, fields, site.mask)

    def in_turn(write: Write) -> None:
        chosen = action
        if len(fields) == 1 and not fields[0].length:  # Only merged runs differ by lane.
            is_merged = bool(write.values[0].length)
            chosen = Action(action.op, int(is_merged), dense=not is_merged)
        packets = interleave(code, write.values)
        lanewise.access(code, chosen, site.base, site.at, packets, write.mask, exclusive)

    def all_lanes() -> None:
        (site.base + site.at).store(code.splat(fields[0], code.width))

    if few and action.op:
        followers = code.followers(write)
        merged = partial(code.merged, action.op, write, followers)
        code.either(code.merging_pays(followers), lambda: in_turn(merged()), lambda: in_turn(write))
    elif few and len(fields) == 1 and site.at.length:
        code.either(code.all(site.mask), all_lanes, lambda: in_turn(write))
    else:
        in_turn(write)


def alike(site: Site, op: Op, fields: list[Value], neutral: Value, exclusive: Value) -> Case:
    """Where all lanes name one element, one write does for them all."""
    code = site.packet.code
    holds, element = exclusive.like(True), site.at
    if site.at.length:
        holds, element = site._replace(lenient=True).spaced(0)

    def update() -> None:
        totals = [code.fold(op, select(site.mask, field, neutral)) for field in fields]
        record = code.pack(totals) if len(totals) > 1 else totals[0]
        code.call(lanewise.update, op, site.base + element, record, exclusive)

    return holds, update


def at_once(
    site: Site, op: Op | None, fields: list[Value], store: Callable[[Pointer, list[Value]], None]
) -> list[Case]:
    """For a step of 1, or of a record. `store` overwrites whole packets in a row."""
    packet, code, step = site.packet, site.packet.code, site.step or 1
    packets = interleave(code, fields) if step > 1 else fields

    def write(start: Pointer, when: Value | bool) -> None:
        if when is True and not op and len(fields) == step:
            return store(start, packets)
        for i, data in enumerate(packets):
            place = start + i * (code.width if step > 1 else 1)
            lanewise.plainly(op, place, code.splat(data, code.width), when)

    if run := site.adjacent():
        lanes, is_full = packet.active, packet.is_full
    else:
        run, lanes, is_full = site.run(step, len(fields)), site.mask, code.all(site.mask)
    cases: list[Case] = [(run.holds & is_full, partial(write, run.place, True))]
    if step == 1 and lanes.length and code.target.masks(site.base.dtype.itemsize):
        cases.append((run.holds, partial(write, run.place, lanes)))
    return cases
