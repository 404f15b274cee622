"""By how much a value grows from one lane to the next, which decides how an index is accessed."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.kernel import Instr, Kernel
from jitcore.ir.ops import Op

_LINEAR = {Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.SHL, Op.BITCAST, Op.CAST, Op.BROADCAST}
_DIVISIONS = {Op.QUOTIENT, Op.SHR, Op.MULHI}


class Step(NamedTuple):
    """Unless it is `sure`, a guess that holds for most packets: `lane % n` has 1, `lane // n` 0."""

    size: int
    sure: bool


_SAME, _UNKNOWN = Step(0, True), Step(0, False)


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


def _derive(kernel: Kernel, instr: Instr, operands: list[Step]) -> Step:
    op, sizes = instr.op, [step.size for step in operands]
    sure = op in _LINEAR and instr.dtype.is_integer and instr.dtype.bits == 32
    sure = sure and all(step.sure for step in operands)
    if op in (Op.MUL, Op.SHL):
        if (factor := _factor(kernel, instr)) is None:
            return Step(int(any(sizes)), False)
        size = sum(sizes) * factor
        return Step(size, sure) if abs(size) < 2**31 else Step(2**31, False)
    if op in _DIVISIONS or op.comparison:
        return _UNKNOWN
    if op in (Op.SUB, Op.NEG):
        sizes[-1] *= -1
    return Step(sum(sizes) if op in (Op.ADD, Op.SUB) else max(sizes, key=abs), sure)


def find_steps(kernel: Kernel, varying: set[int]) -> dict[int, Step]:
    """The steps of the values that are made from the lane's index or from a loop's state."""
    steps: dict[int, Step] = {}
    for value in sorted(varying):
        op, _, length, _, args = instr = kernel.instrs[value]
        if op is Op.LANE:
            steps[value] = Step(1, True)
        elif op is Op.PARAM:
            steps[value] = steps.get(args[1], _UNKNOWN)._replace(sure=False)
        elif op is Op.PIN and args[1] in steps:
            steps[value] = steps[args[1]]
        elif op is Op.CHECK and args[0] in steps:
            steps[value] = steps[args[0]]._replace(sure=False)
        elif op.elementwise and not length and not steps.keys().isdisjoint(args):
            operands = [steps.get(arg, _UNKNOWN) if arg in varying else _SAME for arg in args]
            steps[value] = _derive(kernel, instr, operands)
    return steps
