"""Private copies: each thread scatters into its own, and adds that to the target at the end."""

from __future__ import annotations

from jitcore.ir.builder import Value, select
from jitcore.ir.dtypes import Number, VarType, sized
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, ReduceOp
from jitcore.lowering.cpu.job import Field
from jitcore.lowering.cpu.lanewise import plainly
from jitcore.lowering.cpu.worker import LINE, U64, Worker
from jitcore.lowering.pointers import Pointer

_STRIPE = 8192  # The bytes that are merged under one lock.
_ON_BYTES = {Op.ADD: Op.OR, Op.MUL: Op.AND}


def stored(dtype: VarType) -> VarType:
    """The type as which elements move without being converted."""
    return sized("u", dtype.bits) if dtype.is_half or dtype is VarType.Bool else dtype


def operation(combine: ReduceOp, dtype: VarType) -> Op | None:
    """The op that combines elements of the `stored` type."""
    if combine is ReduceOp.Identity:
        return None
    return _ON_BYTES.get(combine.op, combine.op) if dtype is VarType.Bool else combine.op


def neutral(combine: ReduceOp, dtype: VarType) -> Number:
    # Adding 0.0 would turn an untouched -0.0 into 0.0.
    return -0.0 if combine is ReduceOp.Add else combine.neutral(dtype)


def exists(code: Worker, memory: Instr) -> Value:
    """Whether the launch has given the threads copies."""
    if memory.op is Op.OPEN and memory.attr in code.layout.private:
        return code.copy_offset(memory.attr) != 0
    return code.literal(VarType.Bool, False)


def _copy(code: Worker, memory: Instr) -> Pointer:
    return (code.own_scratch + code.copy_offset(memory.attr)).view(stored(memory.dtype))


def target(code: Worker, memory: Instr) -> Pointer:
    """What a thread accesses for a MEMORY or an OPEN."""
    buffer, has_copy = code.buffer(memory.attr, stored(memory.dtype)), exists(code, memory)
    return buffer if has_copy.bits == 0 else code.pointer_if(has_copy, _copy(code, memory), buffer)


def clear(code: Worker, memory: Instr) -> None:
    dtype, size = stored(memory.dtype), code.size(memory.attr, U64)
    empty = neutral(code.layout.private[memory.attr], memory.dtype)
    line = code.full(dtype, LINE // dtype.itemsize, empty)
    with code.when(exists(code, memory)), code.count(0, size, line.length) as start:
        (_copy(code, memory) + start).store(line)


def merge(code: Worker, memory: Instr) -> None:
    """All threads merge at once. Each starts at another stripe, so that few have to wait."""
    dtype, size = stored(memory.dtype), code.size(memory.attr, U64)
    op = operation(code.layout.private[memory.attr], memory.dtype)
    length, line = _STRIPE // dtype.itemsize, LINE // dtype.itemsize
    with code.when(exists(code, memory)):
        stripes = (size + (length - 1)) // length
        first = (stripes * code.thread).apply(Op.QUOTIENT, code.word(Field.THREADS))
        with code.count(first, first + stripes) as turn:
            stripe = select(turn < stripes, turn, turn - stripes)
            start, stop = stripe * length, ((stripe + 1) * length).apply(Op.MIN, size)
            with code.locked(stripe), code.count(start, stop, line) as at:
                own = (_copy(code, memory) + at).load(line)
                plainly(op, code.buffer(memory.attr, dtype) + at, own)
