"""Removing what a kernel does not need."""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Op


def simplify_regions(kernel: Kernel) -> Kernel:
    """Inline the branches that are always taken, and replace state that never changes."""
    regions = kernel.regions()
    if not regions:
        return kernel
    carried = {param for region in regions for param in region.params}
    inlined = {
        region.scope
        for region in regions
        if kernel.literal(kernel.instrs[region.scope].args[0]) and not kernel.repeats(region)
    }
    results: dict[int, Value] = {}

    def simplify(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value | None:
        op = instr.op
        if value in inlined:
            return args[1]
        if op in (Op.PARAM, Op.PIN) and instr.args[0] in inlined:
            return args[1]
        if op is Op.PARAM and value not in carried:
            return args[1]
        if op is Op.REGION and instr.args[0] in inlined:
            results.update(zip(Region.of(instr).params, args[2 + instr.attr :]))
            return args[0]
        return results.get(instr.args[1]) if op is Op.RESULT else None

    return rewrite(kernel, simplify)


def live_values(kernel: Kernel) -> set[int]:
    """The values that the sinks need. Writes to local memory count only if that is read."""
    nexts = {p: n for region in kernel.regions() for p, n in zip(region.params, region.nexts)}
    stack, live, local = kernel.sinks(), set[int](), set(kernel.find(Op.LOCAL, Op.SNAPSHOT))
    origins = kernel.origins() if local else {}
    unread: dict[int, list[int]] = {}  # The tokens of regions, by the local memory that they name.
    while stack:
        value = stack.pop()
        if value in live:
            continue
        live.add(value)
        instr = kernel.instrs[value]
        if instr.op is Op.REGION:
            region = Region.of(instr)
            stack += region.scope, region.again
            for token in region.tokens:
                origin = origins.get(token, token)
                is_unread = origin in local and origin not in live
                (unread.setdefault(origin, []) if is_unread else stack).append(token)
        else:
            stack += instr.args
            stack += unread.pop(value, ())
        if value in nexts:
            stack.append(nexts[value])
    return live


def renumbered(kernel: Kernel, order: list[int]) -> Kernel:
    """A kernel of only these values, in this order. Regions lose the parameters left out."""
    renamed = {value: position for position, value in enumerate(order)}
    instrs: list[Instr] = []
    for value in order:
        op, dtype, length, attr, args = instr = kernel.instrs[value]
        if op is Op.REGION:
            region = Region.of(instr)
            kept = [i for i, param in enumerate(region.params) if param in renamed]
            params, nexts = ([values[i] for i in kept] for values in (region.params, region.nexts))
            tokens = [token for token in region.tokens if token in renamed]
            attr, args = len(kept), (region.scope, region.again, *params, *nexts, *tokens)
        instrs.append(Instr(op, dtype, length, attr, tuple([renamed[arg] for arg in args])))
    return kernel._replace(instrs=tuple(instrs))


def eliminate_dead(kernel: Kernel) -> Kernel:
    """Drop what no sink depends on, loop state included."""
    live = live_values(kernel)
    return kernel if len(live) == len(kernel.instrs) else renumbered(kernel, sorted(live))
