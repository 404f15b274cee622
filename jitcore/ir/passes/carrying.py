"""Reusing in a loop's next iteration what this one has computed already.

A loop tests its condition on the next state, and its body then often computes the same again, as in
`while sdf(p) > eps: p += d * sdf(p)`. If an iteration computes both `f(params)` and `f(nexts)`, the
first becomes a parameter, which starts as `f(initial)` and goes on with the second.
"""

from __future__ import annotations

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.kernel import Instr, Kernel, Region
from jitcore.ir.ops import Op
from jitcore.ir.passes.cleanup import eliminate_dead
from jitcore.ir.placement import Placement

_PURE = {Op.GATHER, Op.PACK, Op.EXTRACT, Op.MATVEC}


def _successors(kernel: Kernel, placement: Placement, loop: Region) -> dict[int, int]:
    """Map values of a loop to others that already hold their values for the next iteration."""
    body = placement.blocks[loop.scope]
    known = {kernel.instrs[value]: value for value in body}
    # The scope and the pins are the same in every iteration.
    found = {v: v for v in body if kernel.instrs[v].op in (Op.SCOPE, Op.PIN)}
    found.update(zip(loop.params, loop.nexts))
    for value in body:
        instr = kernel.instrs[value]
        inside = [arg for arg in instr.args if placement.scopes[arg] == loop.scope]
        if (instr.op.elementwise or instr.op in _PURE) and found.keys() >= set(inside):
            later = instr._replace(args=tuple([found.get(arg, arg) for arg in instr.args]))
            if later in known:
                found[value] = known[later]
    return found


def carry(kernel: Kernel) -> Kernel:
    """Turn each value that the previous iteration has computed into a parameter of its loop."""
    loops = kernel.loops()
    if not loops:
        return kernel
    placement = Placement(kernel)
    successors = {loop.scope: _successors(kernel, placement, loop) for loop in loops}
    added: dict[int, list[int]] = {loop.scope: [] for loop in loops}
    values: dict[int, Value] = {}
    initial: dict[int, Value] = {}  # What values of loops are in the first iteration.

    def replace(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value:
        if instr.op is Op.REGION and (extra := added.get(instr.args[0])):
            old = Region.of(instr)
            nexts = [*old.nexts, *(successors[old.scope][each] for each in extra)]
            operands = old.scope, old.again, *old.params, *extra, *nexts, *old.tokens
            return builder.copy(instr._replace(attr=len(nexts)), [values[v] for v in operands])
        scope = placement.scopes[value]
        if value not in successors.get(scope, ()):
            return builder.copy(instr, args)
        if instr.op in (Op.SCOPE, Op.PARAM, Op.PIN):
            initial[value] = args[0] & args[1] if instr.op is Op.SCOPE else args[1]
            return builder.copy(instr, args)
        first = [initial[v] if placement.scopes[v] == scope else values[v] for v in instr.args]
        if instr.op.masked:  # The index may be wild in lanes that do not enter.
            first[-1] &= initial[scope]
        initial[value] = builder.copy(instr, first)
        if successors[scope][value] == value or instr.op.comparison:
            return builder.copy(instr, args)
        added[scope].append(value)
        return builder.inside(Op.PARAM, values[scope], initial[value])

    def note(builder: Builder, value: int, instr: Instr, args: list[Value]) -> Value:
        return values.setdefault(value, replace(builder, value, instr, args))

    return eliminate_dead(rewrite(kernel, note))
