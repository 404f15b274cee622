"""The instructions that access memory."""

import functools
import re

import numpy as np

from tests.ptx.arithmetic import LOGIC, pure
from tests.ptx.memory import WINDOWS, check_alignment
from tests.ptx.numbers import (
    F32,
    POISON,
    PRED,
    S64,
    TYPES,
    U8,
    U32,
    U64,
    decode,
    encode,
    flush,
    from_bits,
    unsigned,
)
from tests.ptx.table import Fault, row

_SPACE = r"global|shared(?:::cta)?|local|const|param"
_ORDER = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys"
_HINT = r"nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\d+B"
_QUALIFIERS = rf"(?P<qualifiers>(?:\.(?:{_SPACE}|{_ORDER}|{_HINT}))*)"
_VECTOR = r"(?:\.v(?P<count>[248]))?"
_ELEMENT = r"(?P<kind>[bus](?:8|16|32|64)|f32|f64)"
_STRONG = re.compile(r"\.(volatile|relaxed|acquire|release)")


def _space(qualifiers):
    found = re.search(r"global|shared|local|const|param", qualifiers)
    return found and found[0]


def is_strong_load(opcode):
    return opcode.startswith("ld.") and bool(_STRONG.search(opcode))


def publishes(opcode):
    fences = opcode.startswith(("membar", "fence")) and "proxy" not in opcode
    return (fences or ".release" in opcode or ".acq_rel" in opcode) and ".cta" not in opcode


def _acquires(qualifiers):
    return (".acquire" in qualifiers or ".acq_rel" in qualifiers) and ".cta" not in qualifiers


@functools.cache
def grain(opcode):
    """The fewest bytes of shared memory that an instruction may access at once."""
    name, kind = opcode.partition(".")[0], opcode.rpartition(".")[2]
    if name in ("ld", "st", "atom", "red") and _space(opcode) in ("shared", None):
        count = re.search(r"\.v(\d)", opcode) if name in ("ld", "st") else None
        return min(16, _itemsize(kind) * int(count[1] if count else 1))
    return 4 if opcode.startswith("cp.async.ca") else 16


def _itemsize(kind):
    return 4 if kind.endswith("x2") else TYPES[kind].itemsize


def addresses_of(m, address, threads):
    declared = m.function.type_of(address.base)
    if declared is None or declared.itemsize == 8:
        values = m.get(address.base, S64) + address.offset
    else:
        values = (m.get(address.base, U32) + address.offset % 2**32).astype(S64)
    return values if len(threads) == m.size else values[threads]


def locate(m, space, address, nbytes, threads):
    """The space of an access, and where in its data it is, in units of `nbytes`."""
    addresses = addresses_of(m, address, threads)
    if space is None:
        window = int(addresses[0]) >> 56 << 56
        space = next((name for name, start in WINDOWS.items() if start == window), "global")
        addresses = addresses - WINDOWS[space]
    check_alignment(addresses, nbytes)
    return space, m.spaces[space].locate(addresses, nbytes, threads) >> nbytes.bit_length() - 1


def table_of(m, space, dtype, count):
    """A space's data, in rows of `count` elements."""
    return m.spaces[space].data.view(dtype).reshape(-1, count)


def _names(operand, count):
    names = operand if type(operand) is tuple else (operand,)
    if len(names) != count:
        raise Fault(f"expected {count} registers, got {len(names)}")
    return names


def _check_width(dtype, count, require):
    if dtype.itemsize * count > 16:
        require(100)


@row(rf"ldu?{_QUALIFIERS}{_VECTOR}\.{_ELEMENT}")
def _load(qualifiers, count, kind, require):
    dtype, count, named = TYPES[kind], int(count or 1), _space(qualifiers)
    nbytes, strong = dtype.itemsize * count, bool(_STRONG.search(qualifiers))
    require(70 if strong and "volatile" not in qualifiers else 0)
    _check_width(dtype, count, require)
    coherent, acquires = ".nc" not in qualifiers, _acquires(qualifiers)

    def step(m, mask, d, address):
        threads = m.active(mask)
        space, places = locate(m, named, address, nbytes, threads)
        if space == "shared":
            m.races.read(places, nbytes, threads, atomic=strong)
        elif space == "global":
            if acquires:
                m.visibility.fence(mask, release=False)
            m.visibility.read(places, nbytes, threads, coherent)
        m.polled |= strong
        values = table_of(m, space, dtype, count).take(places, 0)
        for name, column in zip(_names(d, count), values.T):
            m.put_extended(name, m.spread(column, threads), mask)

    return step


def store(m, space, places, values, threads, whole_warp=False):
    """Write a row of `values` to each place. In shared memory, the threads have to agree."""
    table = table_of(m, space, values.dtype, values.shape[1])
    table[places] = values
    m.stores += space != "local"
    if space == "shared":
        if np.count_nonzero(lost := table.take(places, 0) != values):
            thread = m.describe(threads[lost.any(1).argmax()])
            raise Fault(f"a race in shared memory: {thread} and another write different values")
        m.races.write(places, values[0].nbytes, threads, whole_warp)


@row(rf"st{_QUALIFIERS}{_VECTOR}\.{_ELEMENT}")
def _store(qualifiers, count, kind, require):
    dtype, count, named = unsigned(TYPES[kind]), int(count or 1), _space(qualifiers)
    nbytes, strong = dtype.itemsize * count, bool(_STRONG.search(qualifiers))
    require(70 if strong and "volatile" not in qualifiers else 0)
    _check_width(dtype, count, require)
    if named in ("const", "param"):
        raise Fault(f"{named} memory cannot be written")

    def step(m, mask, address, source):
        threads = m.active(mask)
        space, places = locate(m, named, address, nbytes, threads)
        values = np.empty((m.size, count), dtype)
        for i, name in enumerate(_names(source, count)):
            values[:, i] = m.get_truncated(name, dtype)
        values = values if mask is None else values[threads]
        if space == "global" and not strong:
            m.visibility.write(places, nbytes, threads)
        elif publishes(qualifiers):
            m.visibility.fence(mask, acquire=False)
        if strong and space == "shared":
            m.races.update(places, nbytes, threads)
            table_of(m, space, dtype, count)[places] = values
            m.stores += 1
        else:
            store(m, space, places, values, threads)

    return step


@row(r"cvta(?P<back>\.to)?\.(?P<space>global|shared|local|const|param)(?:::cta)?\.u64")
def _convert_address(back, space):
    return pure(lambda a: a - WINDOWS[space] if back else a + WINDOWS[space], U64)


@row(r"prefetch\.global\.L2|prefetch\.tensormap|nanosleep\.u32")
@row(r"membar\.cta|fence(?:\.sc|\.acq_rel)?\.cta")
def _no_effect():
    return lambda m, mask, *operands: None


@row(r"membar\.(?:gl|sys)")
@row(r"fence(?:\.sc|\.acq_rel)?\.(?:gpu|sys)", since=70)
def _fence():
    return lambda m, mask: m.visibility.fence(mask)


@row(r"trap")
def _trap():
    def step(m, mask):
        raise Fault(f"{m.describe(m.active(mask)[0])} traps")

    return step


# Atomics

_UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}
_UPDATES = {
    "exch": lambda old, b: b,
    "inc": lambda old, b: np.where(old >= b, 0, old + 1),
    "dec": lambda old, b: np.where((old == 0) | (old > b), b, old - 1),
}


def _runs(places):
    """An order that sorts the places, and each one's position among those equal to it."""
    order = np.argsort(places, kind="stable")
    ordered, positions = places[order], np.arange(len(places))
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    return order, positions - np.repeat(starts, np.diff(np.r_[starts, len(places)]))


def _in_turn(data, places, update, values):
    """Apply the updates one after another. Gives what each found."""
    (order, ranks), found = _runs(places), np.empty_like(values)
    if update is np.add and data.dtype.kind != "f":
        before = np.cumsum(values[order], dtype=data.dtype) - values[order]
        found[order] = data[places[order]] + before - before[np.arange(len(ranks)) - ranks]
        np.add.at(data, places, values)
        return found
    by_rank = order[np.argsort(ranks, kind="stable")]
    for turn in np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1]):
        found[turn] = data[places[turn]]
        data[places[turn]] = update(found[turn], values[turn])
    return found


def _swap(data, places, expected, values):
    """Of the threads that expect what is there, one succeeds. Then the others find its value."""
    found, left = np.empty_like(values), np.arange(len(places))
    while left.size:
        found[left] = data[places[left]]
        left = left[found[left] == expected[left]]
        _, firsts = np.unique(places[left], return_index=True)
        data[places[left[firsts]]] = values[left[firsts]]
        left = np.delete(left, firsts)
    return found


@row(
    rf"(?P<name>atom|red){_QUALIFIERS}\.(?P<op>add|min|max|and|or|xor|exch|inc|dec|cas)"
    rf"(?:\.noftz)?{_VECTOR}\.(?P<kind>[bus](?:32|64)|b16|f32|f64|b?f16(?:x2)?)"
)
def _atomic(name, qualifiers, op, count, kind, require):
    """The threads of one instruction take their turns from the last to the first."""
    require(90 if count or "bf" in kind else 70 if kind in ("f16", "b16") else 0)
    if "f" in kind and op != "add":
        raise Fault(f"the interpreter knows no atomic {op} of floats")
    dtype, count, named = TYPES[kind], int(count or 1), _space(qualifiers)
    register, nbytes = U32 if kind.endswith("x2") else dtype, _itemsize(kind) * count
    width, update = nbytes // dtype.itemsize, _UPDATES.get(op) or _UFUNCS.get(op)
    if "bf" in kind:
        update = lambda a, b: encode(decode(a, kind) + decode(b, kind).astype(float), kind)  # noqa: E731

    def step(m, mask, *operands):
        address, *sources = operands[name == "atom" :]
        threads = m.active(mask)
        space, places = locate(m, named, address, nbytes, threads)
        if space == "shared" and count == 1:
            m.races.update(places, nbytes, threads)
        elif space != "global":
            raise Fault(f"there is no such atomic in {space} memory")
        if publishes(qualifiers):
            m.visibility.fence(mask, acquire=False)
        if _acquires(qualifiers):
            m.visibility.fence(mask, release=False)
        data = m.spaces[space].data.view(dtype)
        places = (places[::-1, None] * width + np.arange(width)).ravel()
        *expected, values = (
            np.stack([m.get(x, register)[threads[::-1]] for x in _names(source, count)], 1)
            .view(dtype)
            .ravel()
            for source in sources
        )
        before = data[places]
        if flushes := dtype == F32 and space == "global":
            values, data[places] = flush(values), flush(before)
        if op == "cas":
            found = _swap(data, places, *expected, values)
        elif name == "red" and isinstance(update, np.ufunc):
            update.at(data, places, values)
        else:
            found = _in_turn(data, places, update, values)
        if flushes:
            data[places] = flush(data[places])
        m.stores += data[places].tobytes() != before.tobytes()
        if name == "atom":
            m.polled = True
            columns = found.view(register).reshape(-1, count)[::-1].T
            for result, column in zip(_names(operands[0], count), columns):
                m.put(result, m.spread(column, threads), mask)

    return step


# Asynchronous copies


@row(r"cp\.async\.(?P<level>ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?", since=80)
def _copy(level):
    def step(m, mask, target, source, size, given=None):
        nbytes, threads = int(size, 0), m.active(mask)
        if nbytes not in ((16,) if level == "cg" else (4, 8, 16)):
            raise Fault(f"cp.async.{level} cannot copy {nbytes} bytes")
        if given and m.function.type_of(given.lstrip("!")) is PRED:
            counts = np.where(m.get(given, PRED), 0, nbytes)[threads]
        else:
            counts = m.get(given or size, U32)[threads]
        if counts.max() > nbytes:
            raise Fault(f"{counts.max()} bytes of the source are more than the copy's {nbytes}")
        addresses, memory = addresses_of(m, source, threads), m.spaces["global"]
        values = np.zeros((len(threads), nbytes), U8)
        for count in set(np.unique(counts).tolist()) - {0}:
            some = np.flatnonzero(counts == count)
            check_alignment(addresses[some], nbytes)
            rows = memory.locate(addresses[some], count, threads[some]) // nbytes
            values[some, :count] = table_of(m, "global", U8, nbytes).take(rows, 0)[:, :count]
        _, places = locate(m, "shared", target, nbytes, threads)
        m.races.write(places, nbytes, threads, in_flight=True)
        table_of(m, "shared", U32, nbytes // 4)[places] = from_bits(POISON, U32)

        def finish(due):
            some = due[threads]
            table_of(m, "shared", U8, nbytes)[places[some]] = values[some]
            m.races.arrive(places[some], nbytes, threads[some])

        m.copies.start(mask, finish)

    return step


@row(r"cp\.async\.commit_group", since=80)
def _commit_copies():
    return lambda m, mask: m.copies.commit(mask)


@row(r"cp\.async\.wait_group", since=80)
def _wait_for_copies():
    return lambda m, mask, allowed: m.copies.wait(mask, int(allowed, 0))


@row(r"cp\.async\.wait_all", since=80)
def _wait_for_all_copies():
    def step(m, mask):
        m.copies.commit(mask)
        m.copies.wait(mask, 0)

    return step


@row(r"fence\.proxy\.tensormap::generic\.acquire\.sys", since=90)
def _fence_map():
    return lambda m, mask, address, size: None


@row(r"fence\.proxy\.async(?:\.shared::cta|\.global)?", since=90)
def _fence_proxy():
    return lambda m, mask: m.races.fence_proxy(np.unique(m.active(mask) >> 5))
