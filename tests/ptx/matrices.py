"""Tensor cores, and the instructions that move their fragments.

Lane 4g + t holds part of row g of each 8-row tile: the t-th quarter. A matrix's registers go
through its tiles down and then across.
"""

import functools

import numpy as np

from tests.ptx.accesses import locate, store, table_of
from tests.ptx.numbers import F16, F32, F64, PRED, TYPES, U8, U16, U32, U64, decode, encode
from tests.ptx.table import Fault, row
from tests.ptx.warps import whole_warpgroups, whole_warps

_MOVE = (
    r"\.sync\.aligned(?=.*\.m8n8)(?:\.m8n8)?\.x(?P<count>[124])(?:\.m8n8)?(?P<trans>\.trans)?"
    r"(?:\.m8n8)?(?:\.(?P<space>shared)(?:::cta)?)?\.b16"
)


def _rows(m, mask, space, address, count):
    """The lanes that give the address of a row, and those rows' places."""
    threads = m.active(mask)
    if m.module.architecture.sm <= 75:  # There, the other lanes need valid addresses too.
        locate(m, space, address, 16, threads)
    givers = threads[threads & 31 < 8 * count]
    space, places = locate(m, space, address, 16, givers)
    if space != "shared":
        raise Fault(f"expected an address in shared memory, got one in {space} memory")
    return threads, givers, places


@row(rf"ldmatrix{_MOVE}", since=75, ready=whole_warps)
def _load_matrices(count, trans, space):
    def step(m, mask, d, address):
        threads, givers, places = _rows(m, mask, space, address, int(count))
        m.races.read(places, 16, givers, whole_warp=True)
        tiles = table_of(m, "shared", U16, 8).take(places, 0).reshape(-1, int(count), 8, 8)
        tiles = np.ascontiguousarray(tiles.transpose((1, 0, 3, 2) if trans else (1, 0, 2, 3)))
        for name, tile in zip(d, tiles, strict=True):
            m.put(name, m.spread(tile.ravel().view(U32), threads), mask)

    return step


@row(rf"stmatrix{_MOVE}", since=90, ready=whole_warps)
def _store_matrices(count, trans, space):
    def step(m, mask, address, sources):
        threads, givers, places = _rows(m, mask, space, address, int(count))
        tiles = _registers(m, sources, U32, threads).view(U16).reshape(int(count), -1, 8, 8)
        rows = tiles.transpose((1, 0, 3, 2) if trans else (1, 0, 2, 3)).reshape(-1, 8)
        store(m, "shared", places, rows, givers, whole_warp=True)

    return step


@row(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", since=75, ready=whole_warps)
def _transpose():
    def step(m, mask, d, a):
        tiles = m.get(a, U32).view(U16).reshape(-1, 8, 8)
        m.put(d, tiles.swapaxes(1, 2).ravel().view(U32), mask)

    return step


def _registers(m, names, dtype, threads):
    values = np.array([m.get(name, dtype) for name in names])
    return values if len(threads) == m.size else values.take(threads, 1)


def _numbers(bits, kind):
    """Tensor cores ignore the low 13 bits of a tf32."""
    if kind == "tf32":
        bits = bits.view(U32) & 0xFFFFE000
    return decode(bits.view(TYPES[kind]), kind).astype(F64)


def _factor(registers, kind, rows, cols):
    """Each warp's matrix, from its fragments of A, or of B transposed."""
    warps = registers.shape[1] // 32
    tiles = _numbers(registers, kind).reshape(len(registers) * 8 // rows, rows // 8, warps, 8, -1)
    return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, rows, cols)


def _accumulator(registers, kind, rows, cols):
    """Here a lane has two neighbours of a tile, in one register or in two."""
    if kind == "f16":
        return _factor(registers, kind, rows, cols)
    tiles = registers.view(TYPES[kind]).reshape(cols // 8, rows // 8, 2, -1, 8, 4)
    return tiles.transpose(3, 1, 4, 0, 5, 2).reshape(-1, rows, cols)


def _fragments(sums, kind):
    """The inverse of `_accumulator`. Tensor cores truncate their sums of Float32."""
    warps, rows, cols = sums.shape
    rounded = encode(sums, kind, "rz" if kind == "f32" else "rn")
    if kind == "f32":
        rounded = np.where(abs(sums) >= 2.0**128, sums.astype(F32), rounded)
    tiles = rounded.reshape(warps, rows // 8, 8, cols // 8, 4, 2)
    if rounded.dtype == F16:
        return (
            np.ascontiguousarray(tiles.transpose(3, 1, 0, 2, 4, 5))
            .view(U32)
            .reshape(-1, 32 * warps)
        )
    return np.ascontiguousarray(tiles.transpose(3, 1, 5, 0, 2, 4)).reshape(-1, 32 * warps)


_SHAPES = {
    ("f16", 16, 8): 75,
    ("f16", 16, 16): 80,
    ("bf16", 16, 8): 80,
    ("bf16", 16, 16): 80,
    ("tf32", 16, 4): 80,
    ("tf32", 16, 8): 80,
    ("f64", 8, 4): 80,
    **{("f64", 16, k): 90 for k in (4, 8, 16)},
}
"""The first compute capability with an `mma` of this type, m and k."""
_SUMS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",), "f64": ("f64",)}


@row(
    r"mma\.sync\.aligned\.m(?P<rows>8|16)n8k(?P<depth>\d+)\.row\.col(?:\.rn)?"
    r"\.(?P<sums>f16|f32|f64)\.(?P<kind>b?f16|tf32|f64)\.(?P=kind)\.(?P=sums)",
    ready=whole_warps,
)
def _multiply(rows, depth, sums, kind, require):
    rows, depth, bits = int(rows), int(depth), U64 if kind == "f64" else U32
    if (kind, rows, depth) not in _SHAPES or sums not in _SUMS[kind]:
        raise Fault("there is no mma of this shape and type")
    require(_SHAPES[kind, rows, depth])

    def step(m, mask, d, a, b, c):
        threads = m.active(mask)
        a = _factor(_registers(m, a, bits, threads), kind, rows, depth)
        b = _factor(_registers(m, b, bits, threads), kind, 8, depth)
        c = _accumulator(_registers(m, c, bits, threads), sums, rows, 8)
        for name, values in zip(d, _fragments(a @ b.swapaxes(1, 2) + c, sums), strict=True):
            m.put(name, m.spread(values, threads), mask)

    return step


# Warpgroups


@functools.cache
def _pieces(high, leading, size, transposed):
    """The offsets of the 16-byte pieces of a matrix that has `size` rows or columns besides k.

    They are by row and piece along k, or if it is transposed by k and piece along the rows.
    `high` is the upper word of the descriptor.
    """
    width, stride = (16, 128, 64, 32)[high >> 30], (high & 0x3FFF) << 4
    if transposed:
        k, piece = np.ogrid[:16, : size // 8]
        if width == 16:
            return piece * stride + k % 8 * 16 + k // 8 * leading
        return 16 * piece % width + 16 * piece // width * leading + k % 8 * width + k // 8 * stride
    line, piece = np.ogrid[:size, :2]
    return line % 8 * width + line // 8 * stride + piece * (leading if width == 16 else 16)


def _described(m, descriptor, firsts, kind, size, transposed):
    """Each warpgroup's matrix, with k as the last axis, and the places that it is read from."""
    words = m.get(descriptor, U64)[firsts[:, None] + np.arange(128)]
    if np.count_nonzero(words != words[:, :1]):
        raise Fault("the threads of a warpgroup have different descriptors")
    addresses = []
    for word in words[:, 0].tolist():
        if word & 0x3FF1C000C000C000 or word >> 49 & 7:
            raise Fault(f"the descriptor {word:#x} has reserved bits or a base offset")
        start, leading = (word & 0x3FFF) << 4, (word >> 16 & 0x3FFF) << 4
        plain = start + _pieces(word >> 32, leading, size, transposed).ravel()
        addresses.append(plain ^ (plain >> 3 & (0, 0x70, 0x30, 0x10)[word >> 62]))
    places = m.spaces["shared"].locate(np.array(addresses), 16, firsts[:, None]) >> 4
    values = _numbers(table_of(m, "shared", U8, 16).take(places, 0), kind)
    if transposed:
        return values.reshape(len(firsts), 16, size).swapaxes(1, 2), places
    return values.reshape(len(firsts), size, -1), places


def _unchanged(m, names, before, threads):
    """Whether registers hold in these threads what they did in a copy of `m.registers`."""
    for name in names:
        old, new = before.get(name), m.registers.get(name)
        if old is not new and (old is None or old[threads].tobytes() != new[threads].tobytes()):
            return False
    return True


class _Sums:
    """Accumulators while products are under way. Their registers hold poison until then."""

    def __init__(self, m, names):
        self.values = np.zeros((len(names), m.size), U32)
        self.pending = np.zeros(m.size, int)


def _fence_of(m, first):
    return "wgmma.fence", first


@row(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<cols>\d+)k(?P<depth>8|16)"
    r"\.(?P<sums>f16|f32)\.(?P<kind>b?f16|tf32)\.(?P=kind)",
    ready=whole_warpgroups,
)
def _multiply_by_warpgroup(cols, depth, sums, kind, require):
    require(90, specific=True)
    cols, depth = int(cols), int(depth)
    if cols % 8 or cols > 256 or depth * TYPES[kind].itemsize != 32 or sums not in _SUMS[kind]:
        raise Fault("there is no wgmma of this shape and type")

    def step(m, mask, d, a, b, adds, a_sign, b_sign, *flips):
        threads, held = m.active(mask), a if type(a) is tuple else ()
        firsts, flips = threads[::128], [bool(int(flip)) for flip in flips]
        if len(flips) != (0 if kind == "tf32" else 1 if held else 2):
            raise Fault("this wgmma takes another number of operands")
        state = m.state.get(d) or m.state.setdefault(d, _Sums(m, d))
        idle = threads[state.pending[threads] == 0]
        for first in firsts.tolist():
            fenced = m.state.get(_fence_of(m, first))
            written = held if state.pending[first] else d + held
            if fenced is None or not _unchanged(m, written, fenced, slice(first, first + 128)):
                raise Fault("registers of a wgmma were written with no wgmma.fence afterwards")
        if idle.size:
            state.values[:, idle] = _registers(m, d, U32, idle)
        right, places = _described(m, b, firsts, kind, cols, any(flips[-1:]))
        places = np.repeat(places, 4, 0)  # By warp.
        if held:
            left = _factor(_registers(m, a, U32, threads), kind, 16, depth).reshape(-1, 64, depth)
        else:
            left, more = _described(m, a, firsts, kind, 64, any(flips[:1]))
            more = more.reshape(-1, 16, 4, 2).swapaxes(1, 2) if any(flips[:1]) else more
            places = np.concatenate([places, more.reshape(len(places), -1)], 1)
        product = (left @ right.swapaxes(1, 2)).reshape(-1, 16, cols) * (int(a_sign) * int(b_sign))
        old = _accumulator(state.values.take(threads, 1), sums, 16, cols)
        kept = m.get(adds, PRED)[threads[::32], None, None]
        state.values[:, threads] = _fragments(np.where(kept, old + product, product), sums).view(
            U32
        )
        state.pending[threads] += 1
        for name in d if idle.size else ():
            m.put(name, m.poison(U32), mask)
        readers = np.repeat(threads[::32], places.shape[1]).reshape(len(firsts), -1)
        places = places.reshape(len(firsts), -1)
        for each in zip(places, readers):
            m.races.borrow(*each)
        before = {name: m.registers.get(name) for name in d + held}

        def finish(due):
            if not _unchanged(m, before, before, due):
                raise Fault("registers of a wgmma were written while it was under way")
            for each in zip(places[due[firsts]], readers[due[firsts]]):
                m.races.give_back(*each)
            state.pending -= due
            if np.count_nonzero(done := due & (state.pending == 0)):
                for name, values in zip(d, state.values.copy(), strict=True):
                    m.put(name, values, None if done.all() else done)
                for first in firsts[done[firsts]].tolist():  # This write needs no fence.
                    m.state[_fence_of(m, first)].update({name: m.registers[name] for name in d})

        m.products.start(mask, finish)

    return step


@row(r"wgmma\.(?P<name>fence|commit_group|wait_group)\.sync\.aligned", ready=whole_warpgroups)
def _order_products(name, require):
    require(90, specific=True)

    def fence(m, mask):
        firsts = m.active(mask)[::128].tolist()
        m.state.update(dict.fromkeys((_fence_of(m, first) for first in firsts), m.registers.copy()))

    return {
        "fence": fence,
        "commit_group": lambda m, mask: m.products.commit(mask),
        "wait_group": lambda m, mask, allowed: m.products.wait(mask, int(allowed, 0)),
    }[name]


@row(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", since=90, ready=whole_warpgroups)
def _share_registers():
    return lambda m, mask, count: None
