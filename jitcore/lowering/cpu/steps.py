"""By how much a value likely grows from lane to lane: `lane % n` by 1, and `lane // n` by 0."""

from __future__ import annotations

from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op

_FAR = 2**31
_DIVISIONS = {Op.FLOORDIV, Op.QUOTIENT, Op.SHR, Op.MULHI}
_COPIES = {Op.PARAM: 1, Op.PIN: 1, Op.CHECK: 0}  # With the operand that they stand for.


def _factor(kernel: Kernel, instr: Instr) -> int | None:
    """The literal that an integer is multiplied with."""
    *_, a, b = (kernel.literal(arg) for arg in instr.args)
    if instr.op is Op.SHL:
        return None if b is None or b >= instr.dtype.bits else 1 << b
    bits = b if a is None else a
    if bits is None or not instr.dtype.is_integer:
        return None
    half = 1 << instr.dtype.bits - 1
    return (bits + half) % (2 * half) - half


def _derive(kernel: Kernel, instr: Instr, steps: list[int]) -> int:
    op = instr.op
    if op in (Op.MUL, Op.SHL):
        factor = _factor(kernel, instr)
        if factor is None:
            return any(steps) * (_FAR if instr.dtype.is_integer else 1)
        return max(min(sum(steps) * factor, _FAR), -_FAR)
    if op in _DIVISIONS or op.comparison:
        return 0
    if op in (Op.SUB, Op.NEG):
        steps[-1] *= -1
    return sum(steps) if op in (Op.ADD, Op.SUB) else max(steps, key=abs)


def find_steps(kernel: Kernel, varying: set[int]) -> dict[int, int]:
    """The steps of the values that are made from the lane's index, or from a loop's state that
    starts out alike. A step of 0 is unlikely if an operand has none."""
    steps: dict[int, int] = {}
    for value in sorted(varying):
        op, _, length, _, args = instr = kernel.instrs[value]
        if op is Op.LANE:
            steps[value] = 1
        elif op in _COPIES and (source := args[_COPIES[op]]) in steps:
            steps[value] = steps[source]
        elif op in (Op.PARAM, Op.GATHER) and (args[1] not in varying or steps.get(args[1]) == 0):
            steps[value] = 0
        elif op.elementwise and not length and not steps.keys().isdisjoint(args):
            step = _derive(kernel, instr, [steps.get(arg, 0) for arg in args])
            if step or all(arg in steps or arg not in varying for arg in args):
                steps[value] = step
    return steps
