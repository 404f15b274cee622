"""Writing the ops that a target lacks in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jitcore.ir.builder import Builder, Value, rewrite
from jitcore.ir.dtypes import VarType
from jitcore.ir.functions import DECOMPOSITIONS, HALF_FORMS, LOOPING
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Op, Precision

Supports = Callable[[Op, VarType, VarType, bool], bool]
"""Whether a target emits an element-wise op itself, given the op, the type of its last operand,
the type of its result, and whether it may approximate."""

# These count or move bits, so that their result depends on the size of the type.
_SIZE_DEPENDENT = {Op.POPCNT, Op.LZCNT, Op.TZCNT, Op.BREV, Op.MULHI, Op.CAST}
# For a 16-bit result, the approximate instruction for these is as good as an exact one.
_POWERS = {Op.EXP2: 1.0, Op.EXP: math.log2(math.e)}
_LEVELLING = {Op.TANH, Op.ERF}  # Their short forms hold for arguments of any size.


class Decomposer(Builder):
    """A Builder that recursively expands the ops that the target lacks, as they are emitted."""

    def __init__(self, supports: Supports, vectors: bool = True) -> None:
        super().__init__()
        self.supports, self._vectors = supports, vectors

    def emit(
        self,
        op: Op,
        dtype: VarType,
        args: Sequence[Value] = (),
        attr: object = None,
        length: int = 0,
    ) -> Value:
        if not op.elementwise:
            return super().emit(op, dtype, args, attr, length)
        source = args[-1].dtype
        if attr and self._approximates(op, source, dtype, attr):
            return super().emit(op, dtype, args, attr, length)
        if self._has(op, source, dtype, length):
            return super().emit(op, dtype, args, None, length)
        if length and not self._vectors and (op, source.is_float) not in LOOPING:
            return super().emit(op, dtype, args, attr, length)
        if (folded := self._fold(op, dtype, args)) is None:
            folded = self._expand(op, dtype, args, attr, length)
        return super().emit(Op.BROADCAST, dtype, (folded,), None, length)

    def _has(self, op: Op, source: VarType, dtype: VarType, length: int) -> bool:
        return self.supports(op, source, dtype, False)

    def _approximates(self, op: Op, source: VarType, dtype: VarType, attr: Any) -> bool:
        allowed = bool(attr and Precision.APPROXIMATE in attr)
        return allowed and self.supports(op, source, dtype, True)

    def _expand(
        self, op: Op, dtype: VarType, args: Sequence[Value], attr: object, length: int
    ) -> Value:
        source = args[-1].dtype
        if source.bits < 32 and op not in _SIZE_DEPENDENT:
            wide = [arg.cast(source.wide) for arg in args]
            if op is Op.SELECT:
                wide[0] = args[0]
            result = dtype if op.comparison else source.wide
            if source.is_half and not self._approximates(op, result, result, attr):
                if op in _POWERS and self.supports(Op.EXP2, result, result, True):
                    exponent, rough = wide[0] * _POWERS[op], Precision.APPROXIMATE
                    return self.emit(Op.EXP2, result, (exponent,), rough, length).cast(dtype)
                if op in HALF_FORMS and (source.narrow_range or op in _LEVELLING):
                    return HALF_FORMS[op](*wide).cast(dtype)
            return self.emit(op, result, wide, attr, length).cast(dtype)
        if length and (op, source.is_float) in LOOPING:
            # A loop has one condition per lane, so each element needs a loop of its own.
            elements = [[arg[i] for arg in args] for i in range(length)]
            results = [self.emit(op, dtype, operands, attr) for operands in elements]
            return self.emit(Op.PACK, dtype, results, length=length)
        return DECOMPOSITIONS[op](*args, dtype) if op is Op.CAST else DECOMPOSITIONS[op](*args)


def decompose(kernel: Kernel, supports: Supports, vectors: bool) -> Kernel:
    """Expand every element-wise op that the target does not support, on `vectors` too if asked.

    An op keeps its Precision only if the target may approximate it.
    """
    return rewrite(kernel, lambda *_: None, Decomposer(supports, vectors))
