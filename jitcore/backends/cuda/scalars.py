"""The scalar ops that are not element-wise. Each rule computes one of the thread's lanes."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.backends.cuda.assembly import at, braces, kind
from jitcore.backends.cuda.context import Context
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.gpu import words

# Each takes the context, the instruction, the lane's position in its thread, and the operands.
# A token stands for the base address of its memory.
Rule = Callable[..., str | None]
_SPACES = {Op.MEMORY: "global.nc", Op.OPEN: "global", Op.LOCAL: "local"}


def _buffer(context: Context, instr: Instr, lane: int = 0) -> str:
    return context.word(context.words.address(instr.attr))


def _own_element(context: Context, instr: Instr, lane: int) -> str:
    first = context.asm.element(_buffer(context, instr), context.lanes[0], instr.dtype.itemsize)
    return at(first, lane * context.resources.threads * instr.dtype.itemsize)


def _load(context: Context, instr: Instr, lane: int) -> str:
    address = _own_element(context, instr, lane)
    return context.load("global.nc", instr.dtype, address, context.active[lane])


def _store(context: Context, instr: Instr, lane: int, value: str) -> None:
    address = _own_element(context, instr, lane)
    context.store("global", instr.dtype, address, value, context.active[lane])


def _origin(context: Context, instr: Instr) -> Instr:
    return context.instrs[context.origins[instr.args[0]]]


def _size(context: Context, instr: Instr, lane: int, base: str) -> str:
    return context.word(context.words.size(_origin(context, instr).attr), VarType.UInt32)


def _gather(context: Context, instr: Instr, lane: int, base: str, index: str, mask: str) -> str:
    address = at(context.asm.element(base, index, instr.dtype.itemsize))
    return context.load(_SPACES[_origin(context, instr).op], instr.dtype, address, mask)


def _write(
    context: Context, instr: Instr, lane: int, base: str, value: str, index: str, mask: str
) -> None:
    address = at(context.asm.element(base, index, instr.dtype.itemsize))
    context.store(_SPACES[_origin(context, instr).op], instr.dtype, address, value, mask)


def _increment(context: Context, instr: Instr, lane: int, base: str, index: str, mask: str) -> str:
    address, name = context.asm.element(base, index, instr.dtype.itemsize), f"u{instr.dtype.bits}"
    return context.asm.make(kind(instr.dtype), f"atom.global.add.{name}", at(address), 1, when=mask)


def _local(context: Context, instr: Instr, lane: int, value: str, mask: str) -> str:
    asm, itemsize = context.asm, instr.dtype.itemsize
    base = asm.copy(asm.reserve_local(instr.attr * itemsize), "b64")
    if context.kernel.literal(instr.args[1]) != 0:
        with asm.count(0, instr.attr) as index:
            context.store("local", instr.dtype, at(asm.element(base, index, itemsize)), value)
    return base


def _largest(context: Context, instr: Instr, lane: int, value: str, mask: str) -> str:
    asm = context.asm
    if asm.target.sm < 80:
        return value
    present = asm.make("b32", "activemask.b32")
    return asm.make("b32", "redux.sync.max.u32", asm.select(mask, value, 0), present)


def _check(
    context: Context, instr: Instr, lane: int, value: str | None, a: str, b: str, failed: str
) -> str | None:
    # One store keeps the reports of two lanes apart. PTX does not promise that, but a mix of two
    # would still raise one lane's exception, with the other's number in its message.
    report = braces([*context.asm.to_words(a), context.asm.to_words(b)[0], instr.attr.code])
    context.asm.do("st.global.v4.b32", at(context.word(words.FAULT)), report, when=failed)
    return value


def _choose(context: Context, instr: Instr, lane: int, turn: str, *options: str) -> str:
    asm, dtype = context.asm, instr.dtype
    numbers = [context.kernel.literal(option) for option in instr.args[1:]]
    if None not in numbers:
        table = asm.copy(asm.constants(dtype.bits, numbers), "b64")
        return context.load("const", dtype, at(asm.element(table, turn, dtype.itemsize)))
    left, bit = list(options), 1
    while len(left) > 1:
        odd = asm.test("ne", asm.u32("and", turn, bit), 0)
        pairs = [asm.select(odd, b, a) for a, b in zip(left[::2], left[1::2])]
        left, bit = pairs + left[2 * len(pairs) :], 2 * bit
    return left[0]


RULES: dict[Op, Rule] = {
    Op.LITERAL: lambda context, instr, lane: context.literal(instr.dtype, instr.attr),
    Op.ARGUMENT: lambda context, instr, lane: context.word(
        context.words.argument(instr.attr), instr.dtype
    ),
    Op.LANE: lambda context, instr, lane: context.lanes[lane],
    Op.ACTIVE: lambda context, instr, lane: context.active[lane],
    Op.LOAD: _load,
    Op.UNIFORM: lambda context, instr, lane: context.load(
        "global.nc", instr.dtype, at(_buffer(context, instr))
    ),
    Op.MEMORY: _buffer,
    Op.OPEN: _buffer,
    Op.LOCAL: _local,
    Op.SIZE: _size,
    Op.GATHER: _gather,
    Op.READ: _gather,
    Op.WRITE: _write,
    Op.INCREMENT: _increment,
    Op.CHECK: _check,
    Op.LARGEST: _largest,
    Op.SCOPE: lambda context, instr, lane, *_: context.literal(VarType.Bool, 1),
    Op.PIN: lambda context, instr, lane, scope, value: value,
    Op.RESULT: lambda context, instr, lane, region, param: param,
    Op.CHOOSE: _choose,
    Op.STORE: _store,
}
