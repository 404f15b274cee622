"""The scalar ops that are not element-wise. Each rule computes one of the thread's lanes."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.ir.builder import Value, select
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import U32
from jitcore.lowering.gpu import words
from jitcore.lowering.gpu.context import Context
from jitcore.lowering.pointers import Pointer, Space
from jitcore.lowering.warps import exchange

# Each takes the context, the instruction, the lane's position in its thread, and the operands.
# A token stands for the pointer to its memory.
Rule = Callable[..., Value | Pointer | None]


def _buffer(context: Context, instr: Instr, lane: int = 0) -> Pointer:
    space = Space.GLOBAL if instr.op is Op.OPEN or instr.op.sink else Space.READ_ONLY
    return context.block.buffer(instr.attr, instr.dtype, space)


def _own_element(context: Context, instr: Instr, lane: int) -> Pointer:
    """The address of a lane's element in a buffer."""
    if context.stride is None:
        return _buffer(context, instr) + context.lanes[lane]
    first = _buffer(context, instr) + context.lanes[0]
    return first.step(context.stride, lane) if lane else first


def store(context: Context, instr: Instr, lane: int, value: Value) -> None:
    _own_element(context, instr, lane).store(value, context.active[lane])


def _local(context: Context, instr: Instr, lane: int, value: Value, mask: Value) -> Pointer:
    memory = context.block.private(instr.dtype, instr.attr)
    if context.kernel.literal(instr.args[1]) != 0:
        with context.block.count(0, instr.attr) as index:
            memory[index] = value
    return memory


def _largest(context: Context, instr: Instr, lane: int, value: Value, mask: Value) -> Value:
    block = context.block
    if block.target.sm < 80:
        return value
    return block.warp_reduce(Op.MAX, select(mask, value, 0), block.present())


def report(context: Context, instr: Instr) -> None:
    """Report a failed CHECK to the host, for the last of the thread's lanes that failed it."""
    block, lanes = context.block, zip(*(context.scalars[arg] for arg in instr.args[1:]))
    a, b, failed = next(lanes)
    for own_a, own_b, fails in lanes:
        a, failed = select(fails, own_a, a), failed | fails
        b = b if own_b.index == b.index else select(fails, own_b, b)
    # One store keeps the reports of two threads apart. PTX does not promise that, but a mix of two
    # would still raise one lane's exception, with the other's number in its message.
    parts = block.regroup(a, U32), b.cast(U32), block.index(instr.attr.code)
    block.pointer(words.FAULT, U32).store(block.pack(parts), failed)


def _update(context: Context, instr: Instr, lane: int, memory: Pointer, *operands: Value) -> Value:
    *values, index, mask = operands
    if values:
        return exchange(context.block, memory + index, mask, *values)
    return (memory + index).atomic(Op.ADD, 1, mask)


def _choose(context: Context, instr: Instr, lane: int, turn: Value, *options: Value) -> Value:
    """The option for a turn of a rolled loop: from a table of numbers, or by a tree of selects."""
    numbers = [option.bits for option in options if option.bits is not None]
    if len(numbers) == len(options):
        return context.block.table(instr.dtype, numbers)[turn]
    left, bit = list(options), 1
    while len(left) > 1:
        pairs = [select(turn & bit != 0, b, a) for a, b in zip(left[::2], left[1::2])]
        left, bit = pairs + left[2 * len(pairs) :], 2 * bit
    return left[0]


def _gather(
    context: Context, instr: Instr, lane: int, memory: Pointer, index: Value, mask: Value
) -> Value:
    return (memory + index).load(when=mask)


RULES: dict[Op, Rule] = {
    Op.LITERAL: lambda context, instr, lane: context.block.copy(instr, ()),
    Op.ARGUMENT: lambda context, instr, lane: context.block.argument(instr.attr, instr.dtype),
    Op.LANE: lambda context, instr, lane: context.lanes[lane],
    Op.ACTIVE: lambda context, instr, lane: context.active[lane],
    Op.LOAD: lambda context, instr, lane: _own_element(context, instr, lane).load(
        when=context.active[lane]
    ),
    Op.UNIFORM: lambda context, instr, lane: _buffer(context, instr).load(),
    Op.MEMORY: _buffer,
    Op.OPEN: _buffer,
    Op.LOCAL: _local,
    Op.SIZE: lambda context, instr, lane, memory: context.block.size(
        context.instrs[context.origins[instr.args[0]]].attr
    ),
    Op.GATHER: _gather,
    Op.READ: _gather,
    Op.WRITE: lambda context, instr, lane, memory, value, index, mask: (memory + index).store(
        value, mask
    ),
    Op.UPDATE: _update,
    Op.CHECK: lambda context, instr, lane, value, *_: value,
    Op.LARGEST: _largest,
    Op.SCOPE: lambda context, instr, lane, *_: context.block.literal(instr.dtype, True),
    Op.PIN: lambda context, instr, lane, scope, value: value,
    Op.RESULT: lambda context, instr, lane, region, param: param,
    Op.CHOOSE: _choose,
    Op.STORE: store,
}
