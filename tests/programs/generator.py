"""Programs as plain data. Any numbers make a valid program, so failures shrink freely."""

import random
from typing import NamedTuple

DTYPES = ["Float32", "Int32", "UInt32", "Float16", "Float64", "Bool", "Int64", "UInt64"]
DTYPES += ["Int8", "UInt8", "Int16", "UInt16", "BFloat16"]
WIDTHS = [5, 2, 3, 1, 0, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257]
WIDE = [127, 128, 129, 511, 512, 513, 1023, 1024, 1025, 2049, 4100]
REGISTERS = 8
SIZE = 10  # The most statements in a program, unless more are asked for.

SIMPLE = {
    "operate": 8, "in_place": 2, "select": 2, "bitcast": 1, "alias": 1, "copy": 2, "reset": 2,
    "gather": 4, "scatter": 3, "scatter_reduce": 4, "increment": 1, "reduce": 2, "scan": 1,
    "compress": 1, "slice": 1, "assign_slice": 1, "local": 2, "matvec": 2,
    "eval": 2, "schedule": 1, "read": 1, "multiply_add": 2, "rearrange": 2, "formula": 1,
}  # fmt: skip
"""The kinds of statement, with their relative frequencies."""

BLOCKS = {"loop": 1, "branch": 2, "switch": 3, "frozen": 1, "fragment": 1, "derive": 1}
"""The kinds of statement that hold blocks of others, and how many."""

SMOOTH = ["operate", "select", "gather", "scatter", "scatter_reduce", "reduce", "scan", "matvec"]
SMOOTH += ["copy", "reset", "eval", "loop", "branch", "switch", "fragment", "local"]
"""The kinds that have a meaning in the block of a `derive`."""

MIXES = {
    "arithmetic": "operate in_place multiply_add select bitcast copy reset",
    "formulas": "formula",
    "memory": "operate alias copy reset gather scatter scatter_reduce increment reduce rearrange "
    "eval schedule read",
    "control": "operate in_place gather scatter scatter_reduce local matvec eval "
    "loop branch switch",
    "derivatives": "copy derive",
    "freezing": "in_place alias gather scatter scatter_reduce reduce eval loop derive "
    "frozen frozen",
    "fragments": "operate in_place alias reset gather scatter scatter_reduce reduce scan local "
    "matvec rearrange loop branch derive fragment fragment",
    "everything": " ".join([*SIMPLE, *BLOCKS]),
}


class Statement(NamedTuple):
    """`target` and `a`, `b`, `c` pick registers, and `option` a variant, all modulo the choices."""

    kind: str
    target: int
    a: int
    b: int
    c: int
    option: int
    blocks: tuple = ()

    def __repr__(self):
        return f"Statement{self[:] if self.blocks else self[:-1]}"


class Program(NamedTuple):
    """Registers take turns at the two `widths` and at the `dtypes`. `seed` gives their values.

    With several `threads`, the CPU also cuts narrow kernels into chunks. Further `runs` have other
    Python numbers, which makes them arguments of the kernels. A `hasty` program is treated as a
    long one is: every stretch of its tape is a segment, and every plan is searched for chains.
    """

    widths: tuple
    dtypes: tuple
    seed: int
    statements: list
    contract: bool = False
    threads: int = 1
    runs: int = 1
    hasty: bool = False


def pick(choices, number):
    choices = choices.split() if isinstance(choices, str) else list(choices)
    return choices[number % len(choices)]


def _block(rng, kinds, depth, budget):
    """This many statements, counting those that they hold."""
    statements = []
    while budget:
        weights = SIMPLE | dict.fromkeys(BLOCKS, 3 * (depth > 0 and budget > 1))
        (kind,) = rng.choices(kinds, [weights[kind] for kind in kinds])
        numbers = [rng.randrange(REGISTERS) for _ in range(4)] + [rng.randrange(5040)]
        count, inner = BLOCKS.get(kind, 0), SMOOTH if kind == "derive" else kinds
        held = rng.randint(1, budget - 1) if count else 0
        owners = [rng.randrange(count) for _ in range(held)]
        blocks = [_block(rng, inner, depth - 1, owners.count(i)) for i in range(count)]
        statements.append(Statement(kind, *numbers, tuple(blocks)))
        budget -= 1 + held
    rng.shuffle(statements)
    return statements


def size(statements):
    return sum(1 + sum(map(size, s.blocks)) for s in statements)


def generate(seed, mix=None, limit=SIZE):
    """The program of this number, nested up to three deep. The mixes take turns by default."""
    rng, kinds = random.Random(seed), MIXES[mix or list(MIXES)[seed % len(MIXES)]].split()
    return Program(
        widths=tuple(rng.choice(WIDTHS if rng.random() < 0.85 else WIDE) for _ in range(2)),
        dtypes=tuple(rng.choices(DTYPES, k=3)),
        seed=rng.randrange(1000),
        statements=_block(rng, kinds, 3, rng.randint(1, limit)),
        contract=rng.random() < 0.5,
        threads=rng.choice([1, 1, 2, 5]),
        runs=1 + (rng.random() < 0.1),
        hasty=rng.random() < 0.5,
    )


def _simpler_blocks(statements):
    for i, s in enumerate(statements):
        for replacement in [], *s.blocks:
            yield [*statements[:i], *replacement, *statements[i + 1 :]]
    for i, s in enumerate(statements):
        for j, block in enumerate(s.blocks):
            for simpler in _simpler_blocks(block):
                blocks = (*s.blocks[:j], simpler, *s.blocks[j + 1 :])
                yield [*statements[:i], s._replace(blocks=blocks), *statements[i + 1 :]]


def _simpler(program):
    for statements in _simpler_blocks(program.statements):
        yield program._replace(statements=statements)
    for name, plain in Program._field_defaults.items():
        if getattr(program, name) != plain:
            yield program._replace(**{name: plain})
    for width in 2, 5, 33:
        first, second = program.widths
        for widths in {(min(first, width), second), (first, min(second, width))} - {program.widths}:
            yield program._replace(widths=widths)


def shrink(program, fails):
    """A program that still `fails`, but no longer if a statement, a setting or lanes are taken."""
    while simpler := next(filter(fails, _simpler(program)), None):
        program = simpler
    return program
