"""From the lower level to LLVM text: a rule for each op that is not element-wise.

No LLVM pass runs on the text, so variables become phis here, and addresses stay pointers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitcore.backends.llvm import arithmetic, formats
from jitcore.backends.llvm.formats import IN_MEMORY, IN_REGISTER
from jitcore.backends.llvm.writer import Function, Reg, type_name
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op
from jitcore.lowering.code import Function as Callee
from jitcore.lowering.code import without_dead
from jitcore.lowering.cpu.target import Target
from jitcore.lowering.cpu.worker import Worker
from jitcore.lowering.pointers import Space

_ATOMICS = {(Op.ADD, "f"): "fadd", (Op.MIN, "u"): "umin", (Op.MAX, "u"): "umax"}
_BLOCK_SIZE = 256  # In element-wise ops. A store, or the load of a vector, counts as two.
_ON_WIDE_MASKS = {Op.AND, Op.OR, Op.XOR, Op.NOT, Op.BROADCAST, Op.VARIABLE, Op.SET, Op.GET}


class _Open(NamedTuple):
    """A branch or a loop whose END has yet to come."""

    label: str  # Where the ways join.
    source: str  # The block from which the other way comes there.
    variables: dict[int, Reg]  # Those that are set inside, as that way leaves them.
    start: int = 0  # The position of an IF, or the line of a loop's first phi.


def _set_inside(instrs: Sequence[Instr]) -> dict[int, set[int]]:
    """For each IF and LOOP, the variables that it sets and that are known after it."""
    found: dict[int, set[int]] = {}
    stack: list[int] = []
    for value, instr in enumerate(instrs):
        if not instr.op.sink:
            continue
        if instr.op is Op.SET:
            variable = instr.args[0]
            leaves = not instrs[variable].args  # It outlasts the branch that declares it.
            for construct in reversed(stack):
                if construct > variable or leaves:
                    found[construct].add(variable)
                if construct < variable:
                    break
        elif instr.op in (Op.IF, Op.LOOP):
            found[value] = set()
            stack.append(value)
        elif instr.op is Op.END:
            stack.pop()
    return found


def _as(reg: Reg, kind: str) -> Reg:
    """An address as a pointer or as an integer."""
    return reg.to("inttoptr" if kind == "ptr" else "ptrtoint", kind)


class Emitter(Function):
    """One function. Each rule takes an instruction and its operands, and gives its result."""

    def __init__(self, target: Target, kinds: Sequence[str], caller: Emitter | None = None) -> None:
        super().__init__(caller)
        self.target, self.job = target, self.fresh("ptr", 0)
        self.params, self._kinds = [self.job], iter(kinds)
        self._callees: dict[Callee, str] = caller._callees if caller else {}
        self._open: list[_Open] = []
        self._variables: dict[int, Reg] = {}
        self._regs: list[Reg] = []
        # Without mask registers, a vector of Booleans is held as 0 or -1 in 32 bits each. LLVM
        # would pack it into bytes for logic, and to carry it from one block to another.
        self._widened = None if target.has("avx512f") else VarType.Bool
        self._masks: dict[
            int, tuple[str, Reg]
        ] = {}  # Those, as bits, with the block that has them.

    def write(self, instrs: Sequence[Instr]) -> None:
        self._instrs, self._sets, regs = instrs, _set_inside(instrs), self._regs
        unused: dict[int, Reg] = {}
        block, size = self.block, 0
        for self._value, instr in enumerate(instrs):
            if self.block is not block:
                block, size, unused = self.block, 0, {}
            op, dtype, length, _, args = instr
            is_mask = length > 0 and dtype is self._widened
            if is_mask or not self._masks.keys().isdisjoint(args):
                operands = [self._operand(x, is_mask and op in _ON_WIDE_MASKS) for x in args]
            else:
                operands = [*map(regs.__getitem__, args)]
            rule = Emitter._compute if op.elementwise else RULES[op]
            result = rule(self, instr, *operands) or self.job
            if is_mask:
                self._masks[self._value] = self.block if result.kind == "i1" else "", result
                result = result.to("sext", "i32") if result.kind == "i1" else result
            regs.append(result)
            for arg in args:
                unused.pop(arg, None)
            if op.elementwise and not result.is_constant:
                unused[self._value], size = result, size + 1
            elif op is Op.PUT or (op is Op.FETCH and length):
                size += 2
            if size >= _BLOCK_SIZE and self.block is block:
                self._end_basic_block(unused)
        self.line("ret void")

    def _operand(self, value: int, wide: bool) -> Reg:
        reg = self._regs[value]
        if wide:
            return reg.to("sext", "i32") if reg.kind == "i1" else reg
        if value not in self._masks:
            return reg
        block, bits = self._masks[value]
        return bits if block == self.block else reg.test("slt", 0)

    def _end_basic_block(self, unused: dict[int, Reg]) -> None:
        """A branch that is never taken. LLVM's time is quadratic in the length of a block.

        It uses what nothing has used yet, or LLVM would move all that into the next block.
        """
        with self.when(self.assign("i64", 0, f"load volatile i64, {self.job}").test("eq", 0), True):
            for reg in unused.values():
                self.line(f"store volatile {reg}, {self.job}")

    def _compute(self, instr: Instr, *args: Reg) -> Reg:
        source = self._instrs[instr.args[-1]].dtype
        if source is VarType.UInt64 and not (
            instr.op is Op.SELECT and args[1].kind == args[2].kind
        ):
            args = tuple([_as(x, "i64") if x.kind == "ptr" else x for x in args])
        if instr.op is Op.CAST and source.is_integer and not (self._open or args[0].is_constant):
            # Or LLVM would pass over the whole function once for each other use of this number.
            args = (self.assign(args[0].kind, args[0].width, f"freeze {args[0]}"),)
        result = arithmetic.compute(instr.op, source, instr.dtype, args, self.target)
        return result.splat(instr.length)

    def _parameter(self, instr: Instr) -> Reg:
        self.params.append(self.fresh(next(self._kinds), instr.length))
        return self.params[-1]

    def _word(self, instr: Instr, position: Reg) -> Reg:
        kind = "ptr" if instr.op is Op.BUFFER else IN_MEMORY[instr.dtype]
        address = self.job.at("i64", position.resized("i64"))
        word = self.assign(kind, 0, f"load {kind}, {address}, align 8, !invariant.load !{{}}")
        return formats.from_memory(word, instr.dtype, self.target)

    def _private(self, instr: Instr) -> Reg:
        reg = self.fresh("ptr", 0)
        self.lines[0] += f"\n  {reg.name} = alloca [{instr.attr} x i8], align 16"
        return reg

    def _table(self, instr: Instr) -> Reg:
        (dtype, entries), name = instr.attr, f"@table.{len(self._declarations)}"
        kind = f"i{dtype.bits}"
        text = ", ".join(f"{kind} {bits}" for bits in entries)
        self._declarations[name] = f"{name} = private constant [{len(entries)} x {kind}] [{text}]"
        return Reg(self, "ptr", 0, name)

    def _constants(self, instr: Instr) -> Reg:
        items = [formats.literal(self, instr.dtype, bits) for bits in instr.attr]
        return Reg(self, items[0].kind, len(items), f"<{', '.join(map(str, items))}>")

    def _offset(self, instr: Instr, address: Reg, index: Reg) -> Reg:
        element, base = f"[{instr.attr} x i8]", _as(address, "ptr")
        if self._instrs[instr.args[1]].dtype.is_signed:
            return base.at(element, index)
        if index.width and index.kind == "i32":
            # Gathers take signed indices, so these count from the middle of the range.
            return base.at(element, 2**31).at(element, index.op("xor", 2**31))
        return base.at(element, index.resized("i64"))

    def _address(self, instr: Instr, address: Reg) -> Reg:
        """LLVM finds the base and the indices of a gather only within its own block."""
        source, offset = self._instrs[instr.args[0]], instr.attr.offset
        if address.width and source.op is Op.OFFSET:
            base, index = (self._regs[arg] for arg in source.args)
            return self._offset(source, _as(base, "ptr").at("i8", offset), index)
        return _as(address, "ptr").at("i8", offset) if offset else _as(address, "ptr")

    def _guarded(self, mask: Reg, access: Callable[[], Reg | None]) -> Reg | None:
        if mask.name == "1":
            return access()
        before = self.block
        with self.when(mask):
            result, inside = access(), self.block
        return result and self._phi(result, inside, result.like(0).splat(result.width), before)

    def _masked(self, name: str, data: Reg, address: Reg, mask: Reg) -> Reg | None:
        """A masked load or gather, where `data` is for the other lanes, or a store or scatter."""
        function = f"llvm.masked.{name}.{data.suffix}.{address.suffix}"
        args = address, self.constant("i32", 1), mask.splat(data.width)
        if name in ("load", "gather"):
            return self.call(data.kind, data.width, function, *args, data)
        self.call_void(function, data, *args)
        return None

    def _fetch(self, instr: Instr, address: Reg, mask: Reg) -> Reg:
        kind, address = IN_MEMORY[instr.dtype], self._address(instr, address)
        if address.width or mask.width:
            zero = self.constant(kind, 0).splat(instr.length or address.width)
            stored = self._masked("gather" if address.width else "load", zero, address, mask)
        else:
            volatile = "volatile " * bool(instr.attr.detail or instr.attr.space is Space.VOLATILE)
            text = f"load {volatile}{type_name(kind, instr.length)}, {address}, align 1"
            stored = self._guarded(mask, lambda: self.assign(kind, instr.length, text))
        assert stored
        return formats.from_memory(stored, instr.dtype, self.target)

    def _put(self, instr: Instr, address: Reg, value: Reg, mask: Reg) -> None:
        stored = formats.to_memory(value, instr.dtype, self.target)
        address = self._address(instr, address)
        if width := address.width or mask.width:
            name = "scatter" if address.width else "store"
            self._masked(name, stored.splat(width), address, mask)
        else:
            ending = "64, !nontemporal !{i32 1}" if instr.attr.detail else "1"
            self._guarded(mask, lambda: self.line(f"store {stored}, {address}, align {ending}"))

    def _atomic(self, instr: Instr, address: Reg, mask: Reg, *values: Reg) -> Reg | None:
        op, dtype, address = instr.attr.detail, instr.dtype, self._address(instr, address)

        kind = values[0].kind
        order = "seq_cst" if instr.attr.space is Space.VOLATILE else "monotonic"

        def update() -> Reg:
            if op is None:
                old, new = (x.to("bitcast", f"i{dtype.bits}") for x in values)
                text = f"cmpxchg {address}, {old}, {new} {order} {order}"
                pair = self.assign(f"{{{new.kind}, i1}}", 0, text)
                return self.assign(new.kind, 0, f"extractvalue {pair}, 0").to("bitcast", kind)
            name = _ATOMICS.get((op, dtype.kind), op.name.lower())
            return self.assign(kind, 0, f"atomicrmw {name} {address}, {values[0]} {order}")

        return self._guarded(mask, update)

    def _prefetch(self, instr: Instr, address: Reg) -> None:
        hints = (self.constant("i32", x) for x in (0, 4 - instr.attr.detail, 1))
        self.call_void("llvm.prefetch.p0", self._address(instr, address), *hints)

    def _service(self, instr: Instr, function: Reg, *args: Reg) -> None:
        call = f"call i1 {_as(function, 'ptr').name}({', '.join(map(str, args))})"
        stop, onward = self.label(), self.label()
        self.fork(self.assign("i1", 0, call), stop, onward)
        self.start(stop)
        self.line("ret void")
        self.start(onward)

    def _pack(self, instr: Instr, *parts: Reg) -> Reg:
        if len(parts) > 1 and any(part.width for part in parts):
            middle = len(parts) // 2
            a, b = self._pack(instr, *parts[:middle]), self._pack(instr, *parts[middle:])
            size = max(a.width, b.width)
            positions = [*range(a.width), *range(size, size + b.width)]
            a, b = (
                x if x.width == size else x.shuffle(x, [i % x.width for i in range(size)])
                for x in (a, b)
            )
            return a.shuffle(b, positions)
        if parts[0].width:
            return parts[0]
        vector = Reg(self, parts[0].kind, len(parts), "poison")
        for i, x in enumerate(parts):
            vector = self.assign(x.kind, vector.width, f"insertelement {vector}, {x}, i32 {i}")
        return vector

    def _extract(self, instr: Instr, vector: Reg) -> Reg:
        if not instr.length:
            return vector.element(instr.attr)
        return vector.shuffle(vector, range(instr.attr, instr.attr + instr.length))

    def _regroup(self, instr: Instr, value: Reg) -> Reg:
        stored = formats.to_memory(value, self._instrs[instr.args[0]].dtype, self.target)
        regrouped = stored.reinterpreted(IN_MEMORY[instr.dtype], instr.length)
        return formats.from_memory(regrouped, instr.dtype, self.target)

    def _ballot(self, instr: Instr, condition: Reg) -> Reg:
        return condition.reinterpreted(f"i{condition.width}", 0).resized(IN_REGISTER[instr.dtype])

    def _mask(self, instr: Instr, bits: Reg) -> Reg:
        return bits.resized(f"i{instr.length}").reinterpreted("i1", instr.length)

    def _variable(self, instr: Instr, initial: Reg | None = None) -> None:
        if initial:
            self._variables[self._value] = initial

    def _set(self, instr: Instr, _: Reg, value: Reg) -> None:
        old = self._variables.get(instr.args[0], value)
        self._variables[instr.args[0]] = _as(value, old.kind)

    def _changing(self, construct: int) -> dict[int, Reg]:
        return {
            x: self._variables[x] for x in sorted(self._sets[construct]) if x in self._variables
        }

    def _phi(self, a: Reg, left: str, b: Reg, right: str) -> Reg:
        return self.assign(
            a.kind, a.width, f"phi {a.type} [{a.name}, %{left}], [{b.name}, %{right}]"
        )

    def _if(self, instr: Instr, condition: Reg) -> None:
        then, after = self.label(), self.label()
        source = self.fork(condition, then, after, instr.attr.rare)
        self._open.append(_Open(after, source, self._changing(self._value), self._value))
        self.start(then)

    def _else(self, instr: Instr) -> None:
        other, _, before, construct = self._open.pop()
        after = self.label()
        self._open.append(_Open(after, self.jump(after), self._changing(construct)))
        self._variables.update(before)
        self.start(other)

    def _loop(self, instr: Instr) -> None:
        head, initial = self.label(), self._changing(self._value)
        source = self.jump(head)
        self.start(head)
        self._open.append(_Open(head, source, initial, len(self.lines)))
        for variable, reg in initial.items():
            text = f"phi {reg.type} [{reg.name}, %{source}]"
            self._variables[variable] = self.assign(reg.kind, reg.width, text)

    def _end(self, instr: Instr, again: Reg | None = None) -> None:
        (label, source, others, phis), variables = self._open.pop(), self._variables
        if again:
            latch = self.fork(again, label, after := self.label())
            for line, variable in enumerate(others, phis):
                self.lines[line] += f", [{variables[variable].name}, %{latch}]"
            self.start(after)
        else:
            inside = self.jump(label)
            self.start(label)
            for variable, other in others.items():
                variables[variable] = self._phi(variables[variable], inside, other, source)

    def _invoke(self, instr: Instr, *args: Reg) -> None:
        if instr.attr not in self._callees:
            callee = Emitter(self.target, [arg.kind for arg in args], self)
            callee.write(instr.attr.instrs)
            name = f"function.{len(self._helpers)}"
            self._callees[instr.attr] = self._helpers.setdefault(
                callee._definition(callee.params), name
            )
        self.line(
            f"call void @{self._callees[instr.attr]}({', '.join(map(str, (self.job, *args)))})"
        )


RULES: dict[Op, Callable[..., Reg | None]] = {
    Op.LITERAL: lambda code, instr: formats.literal(code, instr.dtype, instr.attr),
    Op.CONSTANTS: Emitter._constants,
    Op.PACK: Emitter._pack,
    Op.EXTRACT: Emitter._extract,
    Op.ELEMENT: lambda code, instr, vector, position: vector.element(position),
    Op.PERMUTE: lambda code, instr, a, b: a.shuffle(b, instr.attr),
    Op.REGROUP: Emitter._regroup,
    Op.NARROW: lambda code, instr, a: a,
    Op.BALLOT: Emitter._ballot,
    Op.MASK: Emitter._mask,
    Op.WORD: Emitter._word,
    Op.BUFFER: Emitter._word,
    Op.PRIVATE: Emitter._private,
    Op.TABLE: Emitter._table,
    Op.OFFSET: Emitter._offset,
    Op.FETCH: Emitter._fetch,
    Op.PUT: Emitter._put,
    Op.ATOMIC: Emitter._atomic,
    Op.PREFETCH: Emitter._prefetch,
    Op.SERVICE: Emitter._service,
    Op.VARIABLE: Emitter._variable,
    Op.GET: lambda code, instr, _: code._variables[instr.args[0]],
    Op.SET: Emitter._set,
    Op.IF: Emitter._if,
    Op.ELSE: Emitter._else,
    Op.LOOP: Emitter._loop,
    Op.END: Emitter._end,
    Op.INVOKE: Emitter._invoke,
    Op.PARAMETER: Emitter._parameter,
}


def render(worker: Worker) -> tuple[str, dict[str, int]]:
    """The LLVM text of a program, and the facts that its launcher needs."""
    emitter = Emitter(worker.target, ["ptr", "i64", "i64"])
    emitter.write(instrs := without_dead(worker.instrs))
    facts = {"width": worker.width, "cost": worker.cost, "scratch": worker.scratch_bytes}
    return emitter.module("kernel", emitter.params), facts | {"operations": len(instrs)}
