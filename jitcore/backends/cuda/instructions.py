"""From the lower level to PTX: a rule for each op that is not element-wise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from jitcore.backends.cuda import arithmetic
from jitcore.backends.cuda.hiding import hidden_operands
from jitcore.backends.cuda.ptx import PREFIXES, Assembly, Registers, braces, kind, kind_of, suffix
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Instr
from jitcore.ir.ops import Op, Vote
from jitcore.lowering.barriers import place_barriers
from jitcore.lowering.code import Function, Shuffle, touches, without_dead
from jitcore.lowering.gpu.block import ALL_LANES, Block, Signal, Step
from jitcore.lowering.gpu.waits import place_waits
from jitcore.lowering.pointers import Mode, Space

MAX_LOCAL_BYTES = 500 << 10  # Of 512 KiB; the assembler needs some for spills.

_SPACES = {
    Space.GLOBAL: ".global",
    Space.READ_ONLY: ".global.nc",
    Space.VOLATILE: ".volatile.global",
    Space.SHARED: ".shared",
    Space.PRIVATE: ".local",
    Space.CONSTANT: ".const",
    Space.ANYWHERE: "",
}
_STEPS = {
    Step.FENCE: "membar.gl",
    Step.COMMIT_COPIES: "cp.async.commit_group",
    Step.AWAIT_COPIES: "cp.async.wait_group",
    Step.OPEN_PRODUCTS: "wgmma.fence.sync.aligned",
    Step.COMMIT_PRODUCTS: "wgmma.commit_group.sync.aligned",
    Step.RELEASE_PRODUCTS: "wgmma.commit_group.sync.aligned",
    Step.AWAIT_PRODUCTS: "wgmma.wait_group.sync.aligned",
    Step.FENCE_BULK: "fence.proxy.async",
    Step.MEET_HELPERS: "bar.sync 0",
    Step.FEWER_REGISTERS: "setmaxnreg.dec.sync.aligned.u32",
    Step.MORE_REGISTERS: "setmaxnreg.inc.sync.aligned.u32",
}
_SIGNALS = {
    Signal.START: "mbarrier.init.shared.b64",
    Signal.ARRIVE: "mbarrier.arrive.shared.b64 _,",
    Signal.EXPECT: "mbarrier.arrive.expect_tx.shared.b64 _,",
    Signal.TEST: "mbarrier.try_wait.parity.shared.b64 {},",
    Signal.FENCE_MAP: "fence.proxy.tensormap::generic.acquire.sys",
}
_SHUFFLES = {Shuffle.FROM: "idx", Shuffle.UP: "up", Shuffle.DOWN: "down", Shuffle.XOR: "bfly"}
_ATOMICS = {Op.ADD: "add.{u}", Op.MOD: "inc.{u}", Op.MIN: "min.{t}", Op.MAX: "max.{t}"}
_ATOMICS |= {op: f"{op.name.lower()}.{{b}}" for op in (Op.AND, Op.OR, Op.XOR)}
_RELATIONS = {Op.EQ: "eq", Op.NE: "neu", Op.LT: "lt", Op.LE: "le"}
_SELECT_BITS = 0xCA  # The truth table of `a ? b : c`, for lop3.


class Emitter(Assembly):
    """Writes a program as PTX. Each rule takes an instruction and the registers of its operands,
    and gives those of its result."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.target)
        self.indirect, self.local_bytes = block.words.indirect, 0
        self._barrier_operands = (1, block.threads) if block.helpers else (0,)
        self.globals: list[str] = []
        self.locals: list[str] = []
        self._functions: dict[Function, str] = {}
        self._parameters: list[str] = []
        self._labels: list[str] = []
        self._instrs: Sequence[Instr] = ()
        self._uses, self._value = Counter[int](), 0
        # Whether tensor cores read shared memory, and whether it may have changed since a fence.
        self._fences = self._written = False

    def write(self, instrs: Sequence[Instr]) -> None:
        self._instrs, values, hidden = instrs, list[Registers](), hidden_operands(instrs)
        self._uses = Counter([arg for instr in instrs for arg in instr.args])
        self._fences |= any(instr.op is Op.MMA_ASYNC for instr in instrs)
        for self._value, instr in enumerate(instrs):
            args = [values[arg] for arg in instr.args]
            for position in hidden.get(self._value, ()):
                once = {register: self.hide(register) for register in dict.fromkeys(args[position])}
                args[position] = [once[register] for register in args[position]]
            if instr.op.elementwise:
                values.append(arithmetic.compute(self, instr, self._operands(instr), args))
                continue
            values.append(RULES[instr.op](self, instr, *args) or [])
            self._written |= any(x.mode in (Mode.WRITE, Mode.ARRIVAL) for x in touches(instr))

    def _operands(self, instr: Instr) -> list[Instr]:
        return [self._instrs[arg] for arg in instr.args]

    def _literal(self, instr: Instr) -> Registers:
        dtype, bits = instr.dtype, instr.attr
        if dtype.is_integer and kind(dtype) == "b32":
            return [str(int(dtype.decode(bits)) % 2**32)]
        return [self.copy(hex(bits), kind(dtype))]

    def _guard(self, instr: Instr, position: int, mask: Registers) -> str | None:
        operand = self._instrs[instr.args[position]]
        return None if operand.op is Op.LITERAL and operand.attr else mask[0]

    def _at(self, address: Registers, offset: int) -> str:
        """An address as an operand, which has only 32 bits for a constant offset."""
        if abs(offset) >= 2**31:
            return f"[{self.make('b64', 'add.s64', address[0], offset)}]"
        return f"[{address[0]}+{offset}]" if offset else f"[{address[0]}]"

    def _offset(self, instr: Instr, address: Registers, index: Registers) -> Registers:
        if kind(instr.dtype) == "b32":
            return [self.make("b32", "mad.lo.u32", *index, instr.attr, *address)]
        # The assembler makes one instruction of these two, and four of a `mad.wide`.
        name = "mul.lo.u64" if kind_of(index[0]) == "b64" else "mul.wide.u32"
        return [self.make("b64", "add.s64", *address, self.make("b64", name, *index, instr.attr))]

    def _pieces(self, instr: Instr, registers: Registers) -> list[tuple[str, int, str]]:
        """The type, the offset and the registers of each access, which has at most 16 bytes."""
        dtype, paired = instr.dtype, instr.length and instr.dtype.bits == 16
        size = 4 if paired else dtype.itemsize
        name = f"b{8 * size}" if size > 1 else "s8" if dtype.is_signed else "u8"
        count, pieces = min(4, 16 // size), []
        for first in range(0, len(registers), count):
            part = registers[first : first + count]
            vector = f".v{len(part)}" * (len(part) > 1)
            pieces.append((f"{vector}.{name}", first * size, braces(part) if vector else part[0]))
        return pieces

    def _load(
        self, instr: Instr, space: str, address: Registers, offset: int, when: str | None = None
    ) -> Registers:
        held = VarType.UInt8 if instr.dtype is VarType.Bool else instr.dtype
        results = self.registers(held, instr.length)
        for register in results if when else ():
            self.assign(register, 0)
        for name, further, part in self._pieces(instr, results):
            self.do(f"ld{space}{name}", part, self._at(address, offset + further), when=when)
        return results if held is instr.dtype else [self.from_words("pred", [x]) for x in results]

    def _fetch(self, instr: Instr, address: Registers, mask: Registers) -> Registers:
        space, offset, _, polls = instr.attr
        name = ".volatile" * bool(polls and space is not Space.VOLATILE) + _SPACES[space]
        return self._load(instr, name, address, offset, self._guard(instr, 1, mask))

    def _put(self, instr: Instr, address: Registers, value: Registers, mask: Registers) -> None:
        (space, offset, *_), when = instr.attr, self._guard(instr, 2, mask)
        value = [self.to_words(x)[0] for x in value] if instr.dtype is VarType.Bool else value
        for name, further, part in self._pieces(instr, value):
            self.do(
                f"st{_SPACES[space]}{name}", self._at(address, offset + further), part, when=when
            )

    def _word(self, instr: Instr, position: Registers) -> Registers:
        space, base = ".param", "words"
        if self.indirect:
            space, base = ".global.nc", self.make("b64", "ld.param.b64", "[words]")
        if position[0].isdigit():
            return self._load(instr, space, [base], 8 * int(position[0]))
        distance = self.make("b64", "mul.wide.u32", *position, 8)
        address = self.make("b64", "add.s64", self.copy(base, "b64"), distance)
        return self._load(instr, space, [address], 0)

    def _private(self, instr: Instr) -> Registers:
        self.local_bytes += instr.attr
        if self.local_bytes > MAX_LOCAL_BYTES:
            raise MemoryError(
                f"a GPU thread has {MAX_LOCAL_BYTES} bytes of local memory, and this kernel needs "
                "more. Use smaller local arrays, or evaluate in between"
            )
        self.locals.append(
            f"    .local .align 16 .b8 {(name := self.fresh('local'))}[{instr.attr}];"
        )
        return [self.copy(name, "b64")]

    def _table(self, instr: Instr) -> Registers:
        (dtype, bits), name = instr.attr, self.fresh("table")
        self.globals.append(f".const .b{dtype.bits} {name}[{len(bits)}] = {braces(bits)};")
        return [self.copy(name, "b64")]

    def _atomic(
        self, instr: Instr, address: Registers, mask: Registers, *values: Registers
    ) -> Registers:
        (space, offset, _, op), dtype, when = instr.attr, instr.dtype, self._guard(instr, 1, mask)
        types = {"t": suffix(dtype), "u": suffix(dtype).replace("s", "u"), "b": kind(dtype)}
        name, ending = ("cas.{b}" if op is None else _ATOMICS[op]).format(**types).split(".")
        name = f"{_SPACES[space]}.{name}{f'.v{instr.length}' * bool(instr.length)}.{ending}"
        operands = [braces(x) if instr.length else x[0] for x in values]
        if op is not None and not self._uses[self._value]:
            self.do(f"red{name}", self._at(address, offset), *operands, when=when)
            return []
        result = self.copy(0, kind(dtype)) if when else self.register(kind(dtype))
        self.do(f"atom{name}", result, self._at(address, offset), *operands, when=when)
        return [result]

    def _tiles(self, instr: Instr, address: Registers, value: Registers | None = None) -> Registers:
        _, offset, _, transposed = instr.attr
        tiles, place = value or self.registers(instr.dtype, instr.length), self._at(address, offset)
        name = f"matrix.sync.aligned.m8n8.x{len(tiles)}{'.trans' * transposed}.shared.b16"
        self.do(
            *((f"st{name}", place, braces(tiles)) if value else (f"ld{name}", braces(tiles), place))
        )
        return tiles

    def _copy(self, instr: Instr, target: Registers, source: Registers, size: Registers) -> None:
        offset, nbytes = instr.attr.detail
        places = self._at(target, instr.attr.offset), self._at(source, offset)
        self.do(f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global", *places, nbytes, *size)

    def _copy_box(self, instr: Instr, *args: Registers) -> None:
        (target,), (mapped,), (counter,), *place = args
        name = f"cp.async.bulk.tensor.{len(place)}d.shared::cluster.global"
        source = f"[{mapped}, {braces(self.copy(x) for (x,) in place)}]"
        self.do(f"{name}.mbarrier::complete_tx::bytes", f"[{target}]", source, f"[{counter}]")

    def _signal(self, instr: Instr, counter: Registers, number: Registers) -> Registers:
        result = self.register("pred")
        self.do(_SIGNALS[instr.attr].format(result), self._at(counter, 0), *number)
        return [result]

    def _sync(self, instr: Instr) -> None:
        step, groups, _ = instr.attr
        self.do(_STEPS[step], *[groups] * (groups is not None))

    def _barrier(self, instr: Instr) -> None:
        if instr.attr is Vote.WARP:
            self.do("bar.warp.sync", ALL_LANES)
            return
        if self._fences and self._written:
            self.do("fence.proxy.async.shared::cta")
        self.do("bar.sync", *self._barrier_operands)
        self._written = False

    def _shuffle(
        self, instr: Instr, value: Registers, distance: Registers, members: Registers
    ) -> Registers:
        name, bound = f"shfl.sync.{_SHUFFLES[instr.attr]}.b32", 31 * (instr.attr is not Shuffle.UP)

        def moved(register: str) -> str:
            words = self.to_words(register)
            words = [self.make("b32", name, x, *distance, bound, *members) for x in words]
            return self.from_words(kind_of(register), words)

        return list(map(moved, value))

    def _any(self, instr: Instr, condition: Registers) -> Registers:
        if instr.attr is Vote.WARP:
            return [self.make("pred", "vote.sync.any.pred", *condition, ALL_LANES)]
        return [self.make("pred", "bar.red.or.pred", 0, *condition)]

    def _mma(self, instr: Instr, total: Registers, *factors: Registers) -> Registers:
        row, sums, results = instr.attr, suffix(instr.dtype), self.registers(*instr[1:3])
        registers = [register for factor in factors for register in factor]
        left = len(registers) * row.rows // (row.rows + 8)
        types = f"{sums}.{row.factors}.{row.factors}.{sums}"
        name = f"mma.sync.aligned.m{row.rows}n8k{row.depth}.row.col.{types}"
        self.do(name, *map(braces, (results, registers[:left], registers[left:], total)))
        return results

    def _wgmma(self, instr: Instr, *args: Registers) -> None:
        (factors, depth, transposed, _), (total, a, b, adds) = instr.attr, args
        shape, types = (
            f"m64n{2 * instr.length}k{depth}",
            f"{suffix(instr.dtype)}.{factors}.{factors}",
        )
        flags = [str(int(flag)) for flag in (1, 1, *transposed * (depth == 16))]
        operands = braces(total), braces(a) if len(a) > 1 else a[0], *b, *adds, *flags
        self.do(f"wgmma.mma_async.sync.aligned.{shape}.{types}", *operands)

    def _blend(self, instr: Instr, *args: Registers) -> Registers:
        ending = suffix(self._instrs[instr.args[0]].dtype)
        name = f"set.{_RELATIONS[instr.attr]}.u32.{ending}x2"
        return [
            self.make("b32", "lop3.b32", self.make("b32", name, x, y), a, b, _SELECT_BITS)
            for x, y, a, b in zip(*args)
        ]

    def _pack(self, instr: Instr, *parts: Registers) -> Registers:
        operands = self._operands(instr)
        if all(operand.length and operand.length % 2 == 0 for operand in operands):
            return [register for part in parts for register in part]
        elements = [self.elements(part, x.dtype, x.length) for x, part in zip(operands, parts)]
        return self.packed([element for part in elements for element in part], instr.dtype)

    def _extract(self, instr: Instr, vector: Registers) -> Registers:
        start, stop = instr.attr, instr.attr + max(instr.length, 1)
        if instr.dtype.bits != 16:
            return vector[start:stop]
        pairs = vector[start // 2 : (stop + 1) // 2]
        if instr.length and start % 2 == 0:
            return pairs
        elements = self.elements(pairs, instr.dtype, 2 * len(pairs))[start % 2 :][: stop - start]
        return self.packed(elements, instr.dtype) if instr.length else elements

    def _regroup(self, instr: Instr, value: Registers) -> Registers:
        words = [word for register in value for word in self.to_words(register)]
        if instr.dtype.bits < 64:
            return words
        return [self.join("b64", low, high) for low, high in zip(words[::2], words[1::2])]

    def _variable(self, instr: Instr, initial: Registers | None = None) -> Registers:
        return list(map(self.copy, initial)) if initial else self.registers(*instr[1:3])

    def _set(self, instr: Instr, variable: Registers, value: Registers) -> None:
        for target, source in zip(variable, value):
            self.assign(target, source)

    def _label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self._written = True

    def _if(self, instr: Instr, condition: Registers) -> None:
        self._labels.append(self.fresh("L"))
        self.do("bra", self._labels[-1], when=f"!{condition[0]}")

    def _else(self, instr: Instr) -> None:
        other, self._labels[-1] = self._labels[-1], self.fresh("L")
        self.do("bra", self._labels[-1])
        self._label(other)

    def _loop(self, instr: Instr) -> None:
        self._labels.append(self.fresh("L"))
        self._label(self._labels[-1])
        self.lines += ['    .pragma "nounroll";'] * (not instr.attr.unrolled)

    def _end(self, instr: Instr, again: Registers | None = None) -> None:
        if again:
            self.do("bra", self._labels.pop(), when=again[0])
        else:
            self._label(self._labels.pop())

    def _invoke(self, instr: Instr, *args: Registers) -> None:
        passed = [x if x[0] == "%" else self.copy(x) for arg in args for x in arg]
        if instr.attr not in self._functions:
            outside = self.lines, self._instrs, self._uses
            names = [f"{PREFIXES[kind_of(x)]}_in{i}" for i, x in enumerate(passed)]
            declared = ", ".join(f".reg .{kind_of(name)} {name}" for name in names)
            self.lines, self._parameters = [], names
            self.write(instr.attr.instrs)
            self._functions[instr.attr] = self.fresh("function")
            self.globals += [f".func {self._functions[instr.attr]}({declared})", *self.body()]
            self.lines, self._instrs, self._uses = outside
        self.do("call", self._functions[instr.attr], f"({', '.join(passed)})")


def _special(name: str) -> Callable[[Emitter, Instr], Registers]:
    return lambda asm, instr: [asm.copy(name, "b32")]


RULES: dict[Op, Callable[..., Registers | None]] = {
    Op.LITERAL: Emitter._literal,
    Op.PACK: Emitter._pack,
    Op.EXTRACT: Emitter._extract,
    Op.THREAD_ID: _special("%tid.x"),
    Op.BLOCK_ID: _special("%ctaid.x"),
    Op.BLOCKS: _special("%nctaid.x"),
    Op.WORD: Emitter._word,
    Op.BUFFER: Emitter._word,
    Op.SHARED: _special("shared"),
    Op.PRIVATE: Emitter._private,
    Op.TABLE: Emitter._table,
    Op.OFFSET: Emitter._offset,
    Op.FETCH: Emitter._fetch,
    Op.PUT: Emitter._put,
    Op.ATOMIC: Emitter._atomic,
    Op.FETCH_TILES: Emitter._tiles,
    Op.PUT_TILES: Emitter._tiles,
    Op.COPY: Emitter._copy,
    Op.PREFETCH: lambda asm, instr, x: asm.do("prefetch.global.L2", asm._at(x, instr.attr.offset)),
    Op.COPY_BOX: Emitter._copy_box,
    Op.SIGNAL: Emitter._signal,
    Op.SYNC: Emitter._sync,
    Op.BARRIER: Emitter._barrier,
    Op.PRESENT: lambda asm, instr: [asm.make("b32", "activemask.b32")],
    Op.SHUFFLE: Emitter._shuffle,
    Op.BALLOT: lambda asm, instr, x, members: [
        asm.make("b32", "vote.sync.ballot.b32", *x, *members)
    ],
    Op.ANY: Emitter._any,
    Op.WARP_REDUCE: lambda asm, instr, x, members: [
        asm.make("b32", f"redux.sync.{instr.attr.name.lower()}.{suffix(instr.dtype)}", *x, *members)
    ],
    Op.MMA: Emitter._mma,
    Op.MMA_ASYNC: Emitter._wgmma,
    Op.LIMIT: lambda asm, instr, x, y: [asm.make("b32", "min.xorsign.abs.f32", e, *y) for e in x],
    Op.RECIPROCAL: lambda asm, instr, x: [asm.make("b32", "rcp.approx.ftz.f32", e) for e in x],
    Op.BLEND: Emitter._blend,
    Op.REGROUP: Emitter._regroup,
    Op.OPAQUE: lambda asm, instr, value: [
        asm.hide(asm.make("b64", "cvta.local.u64", x) if instr.attr else x) for x in value
    ],
    Op.VARIABLE: Emitter._variable,
    Op.GET: Emitter._variable,
    Op.SET: Emitter._set,
    Op.IF: Emitter._if,
    Op.ELSE: Emitter._else,
    Op.LOOP: Emitter._loop,
    Op.END: Emitter._end,
    Op.INVOKE: Emitter._invoke,
    Op.PARAMETER: lambda asm, instr: [asm._parameters.pop(0) for _ in asm.registers(*instr[1:3])],
}


def render(block: Block) -> tuple[str, dict[str, int]]:
    """The PTX of a program, and the facts that its launcher needs."""
    instrs = place_barriers(place_waits(without_dead(block.instrs)))
    (emitter := Emitter(block)).write(instrs)
    # Told that a block has a processor to itself, the assembler spends no time on saving registers.
    alone = 2 * block.shared_bytes > block.target.shared_bytes
    blocks = 1 if alone else block.blocks_wanted
    parameter_bytes = 8 if block.words.indirect else 8 * block.words.total
    lines = [
        ".version {}.{}".format(*block.target.ptx),
        f".target {block.target.architecture}",
        ".address_size 64",
        ".extern .shared .align 1024 .b8 shared[];",
        *emitter.globals,
        f".visible .entry kernel(.param .align 8 .b8 words[{parameter_bytes}])",
        f".maxntid {block.threads + block.helpers}",
        *[f".minnctapersm {blocks}"] * bool(blocks),
        *emitter.body(emitter.locals),
    ]
    facts = {
        "operations": len(instrs),
        "threads": block.threads + block.helpers,
        "shared": block.shared_bytes,
    }
    return "\n".join([*lines, ""]), facts | block.facts
