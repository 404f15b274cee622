"""Running a kernel. A register is an array over the threads of several blocks.

Threads that branch apart form groups, and the group that is furthest back in the code runs first,
so they join again as early as they can. A group that waits, at a barrier or in a loop that polls
memory, lets the others run. If none can, the kernel would hang.
"""

import functools
import math
import random
import re

import numpy as np

from tests.ptx import accesses, arithmetic, bulk, matrices, warps  # noqa: F401 (They add the rows.)
from tests.ptx.memory import SHARED_START, Divided, Global
from tests.ptx.numbers import POISON, PRED, U32, from_bits, literal, unsigned
from tests.ptx.races import Races
from tests.ptx.table import Exhausted, Fault, row
from tests.ptx.visibility import Visibility, Writes

_MAX_THREADS = 1 << 14  # That run together, unless more have to be resident.
_MAX_BYTES = 64 << 20  # Of their registers and local memory.
_THREADS_PER_UNIT = 2048  # For so many, NumPy takes as long over an instruction as Python does.
_MAX_POLLS = 2000  # In a row, while no thread writes to memory.


class Card:
    """What outlasts a launch."""

    def __init__(self, nbytes):
        self.memory, self.writes = Global(nbytes), Writes(nbytes)
        self.allowance = math.inf  # In instructions on few threads, of about 10 microseconds each.

    def spend(self, work):
        self.allowance -= work
        if self.allowance < 0:
            raise Exhausted


class Groups:
    """Asynchronous operations, which finish only when a thread waits for their group."""

    def __init__(self, machine):
        self._machine, self._pending = machine, []
        self._committed = np.zeros(machine.size, np.int32)

    def start(self, mask, finish):
        """`finish` will be called with the mask of the threads for which it is due."""
        self._pending.append((self._machine.full(mask), self._committed, finish))

    def commit(self, mask):
        self._committed = self._committed + self._machine.full(mask)

    def __bool__(self):
        return bool(self._pending)

    def wait(self, mask, allowed):
        limit, pending, self._pending = self._committed - allowed, self._pending, []
        for threads, group, finish in pending:
            due = threads & (group < limit) & self._machine.full(mask)
            if np.count_nonzero(due):
                finish(due)
            if np.count_nonzero(rest := threads ^ due):
                self._pending.append((rest, group, finish))


class Machine:
    """Some blocks of a launch. Their threads are numbered through, in whole warps."""

    def __init__(self, launch, numbers):
        self.launch, self.module, self.numbers = launch, launch.module, np.array(numbers)
        self.blocks, self.warps = len(numbers), -(-int(np.prod(launch.block)) // 32)
        self.size = 32 * self.warps * self.blocks
        self.threads = np.arange(self.size)
        self.block_of, self.tid = np.divmod(self.threads, 32 * self.warps)
        self.exists = self.tid < np.prod(launch.block)
        self.alive, self._everyone = self.exists, np.ones(self.size, bool)
        self.function, self.registers, self._constants = launch.function, {}, {}
        self.copies, self.products, self.sends = Groups(self), Groups(self), Groups(self)
        self.visibility = Visibility(self)
        self.state = {}  # Whatever else rows keep, each under a key of its own.
        self.polled = False  # Whether a thread has read what another may be about to write.
        self.stores = 0
        self._instruction, self._history = None, {}

    @functools.cached_property
    def spaces(self):
        module, launch, one = self.module, self.launch, np.zeros(self.size, int)
        shared = module.sizes["shared"] + launch.shared_bytes
        return {
            "global": launch.card.memory,
            "shared": Divided("shared", SHARED_START, shared, self.block_of),
            "local": Divided("local", 0, module.sizes["local"], self.threads),
            "const": Divided("const", 0, module.sizes["const"], one, module.constants),
            "param": Divided("param", 0, module.sizes["param"], one, launch.parameters),
        }

    @functools.cached_property
    def races(self):
        grain = min(map(accesses.grain, self.module.opcodes))
        return Races(self, self.spaces["shared"].data.size, grain)

    def describe(self, thread):
        tid = self.tid[thread]
        return f"warp {tid // 32}, lane {tid % 32} of block {self.numbers[self.block_of[thread]]}"

    def remember(self, time):
        self._history[time] = self._instruction

    def origin_of(self, time):
        return f"\n    {self._history[time].text}" if time in self._history else ""

    # Registers

    def full(self, mask):
        return self._everyone if mask is None else mask

    def active(self, mask):
        return self.threads if mask is None else mask.nonzero()[0]

    def get(self, name, dtype):
        value = self.registers.get(name)
        if value is None:
            value = self._constants.get((name, dtype))
            return self._other(name, dtype) if value is None else value
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            raise Fault(f"{name} has {8 * value.itemsize} bits, and is read as {dtype}")
        return value.view(dtype)

    def get_truncated(self, name, dtype):
        """An integer from a register that may be wider."""
        declared = self.function.type_of(name)
        if declared is None or declared.itemsize <= dtype.itemsize:
            return self.get(name, dtype)
        return self.get(name, declared).astype(unsigned(dtype)).view(dtype)

    def _other(self, name, dtype):
        if name[0] == "!":
            return ~self.get(name[1:], dtype)
        if self.function.type_of(name) is not None:
            return self.poison(dtype)
        if name in self.module.symbols:
            value = self.module.symbols[name]
        else:
            value = self._special(name) if name[0] == "%" else literal(name, dtype)
        value = self._constants[name, dtype] = np.full(self.size, value).astype(dtype, copy=False)
        return value

    def poison(self, dtype):
        if dtype not in self._constants:
            self._constants[dtype] = np.full(self.size, from_bits(POISON, dtype))
        return self._constants[dtype]

    def _special(self, name):
        launch, lane = self.launch, self.tid % 32
        if match := re.fullmatch(r"%(n?)(tid|ctaid)\.([xyz])", name):
            shape = launch.block if match[2] == "tid" else launch.grid
            index = self.tid if match[2] == "tid" else self.numbers[self.block_of]
            axis = "xyz".index(match[3])
            return shape[axis] if match[1] else index // int(np.prod(shape[:axis])) % shape[axis]
        values = {
            "%laneid": lane,
            "%lanemask_eq": 1 << lane,
            "%lanemask_lt": (1 << lane) - 1,
            "%lanemask_le": (2 << lane) - 1,
            "%lanemask_gt": -(2 << lane),
            "%lanemask_ge": -(1 << lane),
            "%dynamic_smem_size": launch.shared_bytes,
        }
        if name not in values:
            raise Fault(
                f"{name} is not declared, nor a special register that the interpreter knows"
            )
        return values[name]

    def put(self, name, value, mask):
        """Arrays are never changed once they are in a register."""
        if mask is not None:
            value = np.where(mask, value, self.get(name, value.dtype) if name != "_" else value)
        self.registers[name] = value

    def put_extended(self, name, value, mask):
        """Write an integer to a register that may be wider."""
        declared = self.function.type_of(name)
        if declared is not None and declared.itemsize > value.itemsize:
            value = value.astype(declared)
        self.put(name, value, mask)

    def spread(self, values, threads):
        """The values of some threads, as an array over all."""
        if len(threads) == self.size:
            return np.ascontiguousarray(values)
        result = np.zeros(self.size, values.dtype)
        result[threads] = values
        return result

    # Control

    def _simplest(self, mask):
        """None for all threads, and False for none."""
        count = np.count_nonzero(mask)
        return None if count == self.size else mask if count else False

    def _join(self, groups, position, mask):
        groups[position] = self._simplest(groups[position] | mask) if position in groups else mask

    def run(self, mask):
        """Run the current function until these threads have returned."""
        running, waiting = {0: self._simplest(self.full(mask))}, {}
        fruitless = 0
        while running or waiting:
            if not running:
                progress = self._resume(running, waiting)
                fruitless = 0 if progress != self.state.get("progress") else fruitless + 1
                self.state["progress"] = progress
                if not running or fruitless > _MAX_POLLS:
                    self._hang(waiting or running)
            position = min(running)
            stop = self._run_group(position, running.pop(position), running, waiting)
            self.launch.card.spend((stop - position) * (1 + self.size / _THREADS_PER_UNIT))

    def _resume(self, running, waiting):
        """Let those threads go on that need not wait any longer."""
        for position, mask in list(waiting.items()):
            instruction = self._instruction = self.function.code[position]
            if not instruction.ready or self._ready(instruction, mask) is not False:
                running[position] = waiting.pop(position)
        return self.stores

    def _hang(self, groups):
        places = [
            f"\n    {np.count_nonzero(self.full(mask))} threads, from "
            f"{self.describe(self.active(mask)[0])} on, at {self.function.code[position].text}"
            for position, mask in groups.items()
        ]
        raise Fault(f"threads wait for others that never come:{''.join(places)}")

    def _guarded(self, instruction, mask):
        guard = self.get(instruction.guard, PRED)
        return self._simplest(guard if mask is None else guard & mask)

    def _ready(self, instruction, mask):
        """The threads that may pass an instruction that waits."""
        active = self._guarded(instruction, mask) if instruction.guard else mask
        if active is False:
            return mask
        ready = instruction.ready(self, active, *instruction.operands)
        if ready is active:
            return mask
        return self._simplest(self.full(mask) & (ready | ~self.full(active)))

    def _run_group(self, position, mask, running, waiting):
        """Run until the group branches, waits or meets another. Says where that is."""
        code = self.function.code
        stop = min(running, default=len(code))
        while position < stop:
            step, ready, guard, operands, _ = instruction = self._instruction = code[position]
            if ready:
                if position in waiting:
                    mask = self._simplest(mask | waiting.pop(position))
                passing = self._ready(instruction, mask)
                if passing is False:
                    waiting[position] = mask
                    return position
                if passing is not mask and np.count_nonzero(
                    rest := self.full(mask) ^ self.full(passing)
                ):
                    waiting[position], mask = rest, passing
            active = self._guarded(instruction, mask) if guard else mask
            position += 1
            if active is False:
                continue
            if type(step) is not str:
                step(self, active, *operands)
                continue
            if guard and (rest := self._simplest(self.full(mask) ^ self.full(active))) is not False:
                self._join(running, position, rest)
            if step == "bra":
                target = self.function.labels[operands[0]]
                spins = target < position and self._loops()
                self._join(waiting if spins else running, target, active)
            elif self.function is self.launch.function:
                self.alive = self.alive & ~self.full(active)
            return position
        if position < len(code):
            self._join(running, position, mask)
        return position

    def _loops(self):
        """Whether the loop of a backward jump seems to wait for another thread's write."""
        spins = self.polled and self.state.get("stores") == self.stores
        self.polled, self.state["stores"] = False, self.stores
        return spins

    def call(self, mask, results, name, arguments):
        caller, callee = (self.function, self.registers), self.module.functions[name]
        pairs = zip(callee.parameters, arguments, strict=True)
        self.registers = {new: self.get(old, callee.type_of(new)) for new, old in pairs}
        self.function = callee
        self.run(mask)
        values = [self.get(each, callee.type_of(each)) for each in callee.results]
        self.function, self.registers = caller
        for register, value in zip(results, values, strict=True):
            self.put(register, value, mask)


@row(r"call(?:\.uni)?")
def _call():
    def step(m, mask, *operands):
        results, name, *arguments = operands if type(operands[0]) is tuple else ((), *operands)
        m.call(mask, results, name, arguments[0] if arguments else ())

    return step


class Launch:
    def __init__(self, module, function, card, grid, block, shared_bytes, parameters):
        self.module, self.function, self.card = module, function, card
        self.first_name, self.has_written = card.writes.advance(int(np.prod(grid))), False
        self.publishes = any(map(accesses.publishes, module.opcodes))
        self.grid, self.block = grid, block
        self.shared_bytes, self.parameters = shared_bytes, parameters

    def run(self, resident):
        """Blocks start in a shuffled order. At least `resident` of them run at once."""
        order = list(range(int(np.prod(self.grid))))[::-1]
        if len(order) > 2:
            random.Random(len(order)).shuffle(order)
        per_thread = U32.itemsize * len(self.function.code) + self.module.sizes["local"]
        threads = min(_MAX_THREADS, _MAX_BYTES // per_thread)
        most = min(threads // int(np.prod(self.block)), (2 << 20) // max(1, self.shared_bytes))
        # Blocks that may wait for each other should not find all the others running.
        count = resident if any(map(accesses.is_strong_load, self.module.opcodes)) else most
        while order:
            count = max(resident, min(count, most))
            machine = Machine(self, order[:count])
            try:
                with np.errstate(all="ignore"):
                    machine.run(machine.exists)
                if machine.products or machine.sends:
                    raise Fault("a block exits while its shared memory may still be being read")
            except Exception as error:
                kind = "" if isinstance(error, Fault) else f"{type(error).__name__}: "
                raise Fault(f"{kind}{error}\n  at {machine._instruction.text}") from error
            finally:
                vars(machine).clear()  # It is in cycles, and large.
            order, count = order[count:], 2 * count
