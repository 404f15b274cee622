"""The instructions that a thread computes from its own registers."""

import operator

import numpy as np

from tests.ptx.numbers import (
    F32,
    F64,
    POISON,
    PRED,
    S32,
    TYPES,
    U8,
    U16,
    U32,
    U64,
    decode,
    encode,
    flush,
    fma,
    from_bits,
    odd_sum,
    unsigned,
)
from tests.ptx.table import Fault, row

INTEGER = r"(?P<kind>[us](?:16|32|64))"
BITS = r"(?P<kind>b(?:16|32|64))"
FLOAT = r"(?P<kind>f32|f64|b?f16(?:x2)?)"
ANY = r"(?P<kind>[bus](?:16|32|64)|f32|f64)"
FTZ, SAT = r"(?P<ftz>\.ftz)?", r"(?P<sat>\.sat)?"


def pure(function, *types):
    """The step `d = function(a, b, ...)`, with operands of these types."""
    if len(types) == 1:
        (x,) = types
        return lambda m, mask, d, a: m.put(d, function(m.get(a, x)), mask)
    if len(types) == 2:
        x, y = types
        return lambda m, mask, d, a, b: m.put(d, function(m.get(a, x), m.get(b, y)), mask)

    def step(m, mask, d, *sources):
        m.put(d, function(*[m.get(*each) for each in zip(sources, types, strict=True)]), mask)

    return step


def alike(function, kind, count):
    return pure(function, *[TYPES[kind]] * count)


# Moves and logic


@row(rf"mov\.(?:{ANY}|pred)")
def _move(kind):
    dtype = TYPES[kind or "pred"]

    def step(m, mask, d, a):
        if type(a) is tuple:
            part = TYPES[f"u{8 * dtype.itemsize // len(a)}"]
            joined = np.empty(m.size * len(a), part)
            for i, name in enumerate(a):
                joined[i :: len(a)] = m.get(name, part)
            m.put(d, joined.view(dtype), mask)
        elif type(d) is tuple:
            parts = m.get(a, dtype).view(f"u{dtype.itemsize // len(d)}")
            for i, name in enumerate(d):
                m.put(name, parts[i :: len(d)].copy(), mask)
        else:
            m.put(d, m.get(a, dtype), mask)

    return step


@row(rf"selp\.{ANY}")
def _select(kind):
    return pure(lambda a, b, c: np.where(c, a, b), TYPES[kind], TYPES[kind], PRED)


LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@row(r"(?P<name>and|or|xor|not)\.(?P<kind>pred|b16|b32|b64)")
def _logic(name, kind):
    return alike(LOGIC[name], kind, LOGIC[name].nin)


@row(r"lop3\.b32")
def _truth_table():
    def step(m, mask, d, *operands):
        *inputs, table = operands
        choices = [(~x, x) for x in (m.get(name, U32) for name in inputs)]
        result = np.zeros(m.size, U32)
        for i in range(8):
            if int(table, 0) >> i & 1:
                result |= choices[0][i >> 2] & choices[1][i >> 1 & 1] & choices[2][i & 1]
        m.put(d, result, mask)

    return step


def _joined(low, high):
    return high.astype(U64) << 32 | low


@row(r"prmt\.b32")
def _permute():
    def permute(a, b, selectors):
        both, result = _joined(a, b), np.zeros_like(a)
        for i in range(4):
            byte = (both >> 8 * (selectors >> 4 * i & 7)).astype(U32) & 0xFF
            result |= np.where(selectors >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
        return result

    return alike(permute, "b32", 3)


@row(rf"shl\.{BITS}")
def _shift_left(kind):
    dtype = TYPES[kind]  # NumPy, like PTX, shifts everything out if the amount is too large.
    return pure(lambda a, n: a << np.minimum(n, 64).astype(dtype, copy=False), dtype, U32)


@row(r"shr\.(?P<kind>[bus](?:16|32|64))")
def _shift_right(kind):
    dtype = TYPES[kind]
    return pure(lambda a, n: a >> np.minimum(n, 64).astype(dtype, copy=False), dtype, U32)


@row(r"shf\.(?P<way>[lr])\.(?P<mode>clamp|wrap)\.b32")
def _funnel(way, mode):
    def shift(low, high, amount):
        amount = np.minimum(amount, 32) if mode == "clamp" else amount & 31
        both = _joined(low, high)
        return (both << amount >> 32 if way == "l" else both >> amount).astype(U32)

    return alike(shift, "b32", 3)


def _ones(count, dtype):
    return ~(~dtype.type(0) << count.astype(dtype))


@row(r"bfe\.(?P<kind>[us](?:32|64))")
def _extract(kind):
    dtype, bits = unsigned(TYPES[kind]), int(kind[1:])

    def extract(a, start, length):
        start, length = start & 0xFF, length & 0xFF
        inside = _ones(np.minimum(length, bits - np.minimum(start, bits)), dtype)
        field = a >> start.astype(dtype) & inside
        if kind[0] == "u":
            return field
        sign = a >> np.minimum(start + length - 1, bits - 1).astype(dtype) & 1
        return np.where((sign != 0) & (length != 0), field | ~inside, field)

    return pure(extract, dtype, U32, U32)


@row(r"bfi\.(?P<kind>b32|b64)")
def _insert(kind):
    dtype = TYPES[kind]

    def insert(field, base, start, length):
        start = (start & 0xFF).astype(dtype)
        inside = _ones(length & 0xFF, dtype) << start
        return base & ~inside | field << start & inside

    return pure(insert, dtype, dtype, U32, U32)


def _bit_length(a):
    for distance in 1, 2, 4, 8, 16, 32:
        a = a | a >> distance
    return np.bitwise_count(a).astype(U32)


_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)
_COUNTS = {
    "popc": lambda a: np.bitwise_count(a).astype(U32),
    "clz": lambda a: 8 * a.itemsize - _bit_length(a),
    "brev": lambda a: _REVERSED[a.view(U8)].view(a.dtype).byteswap(),
    "bfind": lambda a: _bit_length(a) - 1,
}


@row(r"(?P<name>popc|clz|brev)\.(?P<kind>b32|b64)")
@row(r"(?P<name>bfind)\.(?P<kind>u32|u64)")
def _count(name, kind):
    return alike(_COUNTS[name], kind, 1)


# Integers


def _quotient(a, b):
    """Rounded toward zero."""
    return np.where(b == 0, from_bits(POISON, a.dtype), (a - np.fmod(a, b)) // b)


_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": lambda a, b: np.where(b == 0, from_bits(POISON, a.dtype), np.fmod(a, b)),
}


@row(rf"(?P<name>add|sub|mul\.lo|min|max|div|rem)\.{INTEGER}")
def _integers(name, kind):
    return alike(_INTEGERS[name], kind, 2)


@row(r"(?P<name>neg|abs)\.(?P<kind>s16|s32|s64)")
def _integer_sign(name, kind):
    return alike(getattr(operator, name), kind, 1)


def _wide(a, b):
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


def _high(a, b):
    if a.itemsize < 8:
        return (_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(U64), b.view(U64), 2**32 - 1
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    high = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@row(rf"(?P<name>mul|mad)\.(?P<part>lo|hi|wide)\.{INTEGER}")
def _product(name, part, kind):
    dtype, multiply = TYPES[kind], {"lo": np.multiply, "hi": _high, "wide": _wide}[part]
    if name == "mul":
        return alike(multiply, kind, 2)
    addend = TYPES[f"{kind[0]}{16 * dtype.itemsize}"] if part == "wide" else dtype
    return pure(lambda a, b, c: multiply(a, b) + c, dtype, dtype, addend)


# Floats


def _saturated(values):
    return np.where(values > 0, np.minimum(values, 1), 0)


def floating(function, kind, count, rounding=None, ftz=None, sat=None):
    """A step that decodes its operands, and rounds what `function` makes of them."""

    def compute(*operands):
        operands = [decode(each, kind) for each in operands]
        result = function(*(map(flush, operands) if ftz else operands))
        result = encode(_saturated(result) if sat else result, kind, rounding or "rn")
        return flush(result) if ftz and "bf" not in kind else result

    def packed(*operands):
        return compute(*[each.view(TYPES[kind]) for each in operands]).view(U32)

    return alike(packed, "b32", count) if kind.endswith("x2") else alike(compute, kind, count)


_EXACT = {
    "add": lambda a, b: odd_sum(a.astype(F64), b.astype(F64)),
    "sub": lambda a, b: odd_sum(a.astype(F64), -b.astype(F64)),
    "mul": lambda a, b: np.multiply(a, b, dtype=F64),
}
_NEAREST = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


@row(rf"(?P<name>add|sub|mul)(?:\.rn)?{FTZ}{SAT}\.{FLOAT}")
@row(rf"(?P<name>add|sub|mul)\.(?P<rounding>rz|rm|rp){FTZ}{SAT}\.(?P<kind>f32)")
def _arithmetic(name, ftz, sat, kind, require, rounding=None):
    require(90 if "bf" in kind else 0)
    if kind in ("f16", "f32", "f64") and not (ftz or sat or rounding):
        return alike(_NEAREST[name], kind, 2)
    function = (_EXACT if rounding or "bf" in kind else _NEAREST)[name]
    if rounding == "rm" and name != "mul":  # Terms that cancel give -0.
        return floating(lambda a, b: -function(-a, -b), kind, 2, rounding, ftz, sat)
    return floating(function, kind, 2, rounding, ftz, sat)


def _rectified(values):
    return np.where(values <= 0, 0, values)


@row(rf"(?:fma|mad)\.rn{FTZ}{SAT}(?P<relu>\.relu)?\.{FLOAT}")
def _fused(ftz, sat, relu, kind, require):
    require(80 if relu or "bf" in kind else 0)
    function = (lambda *operands: _rectified(fma(*operands))) if relu else fma
    return floating(function, kind, 3, None, ftz, sat)


_FUNCTIONS = {
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@row(rf"(?P<name>sqrt|rcp)\.rn{FTZ}\.(?P<kind>f32|f64)")
@row(rf"(?P<name>sqrt|rcp|rsqrt|ex2|lg2|sin|cos|tanh)\.approx{FTZ}\.(?P<kind>f32)")
@row(rf"(?P<name>ex2|tanh)\.approx{FTZ}\.(?P<kind>b?f16(?:x2)?)", since=75)
def _function(name, ftz, kind, require):
    """An approximation is as good here as it can be."""
    require(90 if "bf" in kind else 75 if name == "tanh" else 0)
    return floating(lambda x: _FUNCTIONS[name](x.astype(F64)), kind, 1, None, ftz)


@row(rf"div\.(?:rn|full|approx){FTZ}\.(?P<kind>f32)")
@row(rf"div\.rn{FTZ}\.(?P<kind>f64)")
def _divide(ftz, kind):
    return floating(np.divide, kind, 2, None, ftz)


@row(rf"(?P<name>neg|abs){FTZ}\.{FLOAT}")
def _float_sign(name, ftz, kind, require):
    require(80 if "bf" in kind else 0)
    return floating(getattr(operator, name), kind, 1, None, ftz)


@row(r"copysign\.(?P<kind>f32|f64)")
def _copysign(kind):
    return alike(lambda sign, size: np.copysign(size, sign), kind, 2)


@row(rf"(?P<name>min|max){FTZ}(?P<nan>\.NaN)?\.{FLOAT}")
def _extreme(name, ftz, nan, kind, require):
    require(80 if nan or "16" in kind else 0)
    if nan and kind == "f64":
        raise Fault("there is no .NaN for f64")
    beats = np.less if name == "min" else np.greater

    def extreme(a, b):
        first = beats(a, b) | ((a == b) & (np.signbit(a) == (name == "min")))
        return np.where(first | (a != a if nan else b != b), a, b)

    return floating(extreme, kind, 2, None, ftz)


@row(r"min\.xorsign\.abs\.f32", since=86)
def _least_magnitude():
    def least(a, b):
        size = np.fmin(np.abs(a), np.abs(b))
        return np.where(np.signbit(a) != np.signbit(b), -size, size)

    return floating(least, "f32", 2, None, None)


# Comparisons

_RELATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_RELATION = rf"(?P<relation>{'|'.join(_RELATIONS)})"


@row(rf"setp\.{_RELATION}(?:\.(?P<logic>and|or|xor))?\.(?P<kind>[busf](?:16|32|64)|bf16)")
def _compare(relation, logic, kind, require):
    require(90 if "bf" in kind else 0)
    holds, dtype = _RELATIONS[relation], TYPES[kind]

    def compare(a, b):
        return holds(decode(a, kind), decode(b, kind))

    if logic:
        return pure(lambda a, b, c: LOGIC[logic](compare(a, b), c), dtype, dtype, PRED)
    return alike(compare if kind == "bf16" else holds, kind, 2)


@row(rf"set\.{_RELATION}\.(?P<result>[us]32|b?f16x2)\.(?P<kind>b?f16x2)")
@row(rf"set\.{_RELATION}\.(?P<result>[usf]32)\.{ANY}")
def _compare_to_number(relation, result, kind, require):
    require(90 if "bf" in kind else 0)
    packed = kind.endswith("x2")

    def compare(*operands):
        holds = _RELATIONS[relation](*(decode(each.view(TYPES[kind]), kind) for each in operands))
        if "f" in result:
            return encode(holds.astype(F32), result).view(U32)
        return (-holds.astype(U16 if packed else U32)).view(U32)

    return alike(compare, "b32" if packed else kind, 2)


# Conversions

_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_WHOLE, _REAL = r"[us](?:8|16|32|64)", r"f16|bf16|f32|f64"


def conversion(function, source):
    """The registers of a conversion may be wider than its integer types."""
    dtype = TYPES[source]
    return lambda m, mask, d, a: m.put_extended(d, function(m.get_truncated(a, dtype)), mask)


@row(rf"cvt{SAT}\.(?P<kind>{_WHOLE})\.(?P<source>{_WHOLE})")
def _resize(sat, kind, source):
    new, old = np.iinfo(TYPES[kind]), np.iinfo(TYPES[source])
    limits = max(new.min, old.min), min(new.max, old.max)
    return conversion(lambda a: (a.clip(*limits) if sat else a).astype(TYPES[kind]), source)


@row(rf"cvt\.(?P<rounding>r[nzmp]i)(?:\.sat)?\.(?P<kind>{_WHOLE})\.(?P<source>{_REAL})")
def _to_integer(rounding, kind, source, require):
    require(90 if source == "bf16" else 0)
    dtype, limits = TYPES[kind], np.iinfo(TYPES[kind])
    for_nan = from_bits(1 << limits.bits - 1 if "64" in kind + source else 0, dtype)

    def convert(a):
        whole = _TO_INTEGRAL[rounding](decode(a, source).astype(F64))
        inside = np.maximum(whole, limits.min).astype(dtype)
        return np.where(whole != whole, for_nan, np.where(whole >= limits.max, limits.max, inside))

    return conversion(convert, source)


@row(rf"cvt\.(?P<rounding>rn)\.(?P<kind>{_REAL})\.(?P<source>{_WHOLE})")
@row(rf"cvt\.(?P<rounding>r[zmp])\.(?P<kind>{_REAL})\.(?P<source>[us](?:8|16|32))")
def _from_integer(rounding, kind, source, require):
    require(90 if kind == "bf16" else 0)

    def convert(a):
        if a.itemsize < 8 or kind == "f64":
            return encode(a.astype(F64), kind, rounding)
        return encode(odd_sum((a >> 32 << 32).astype(F64), (a & 2**32 - 1).astype(F64)), kind)

    return conversion(convert, source)


@row(rf"cvt\.(?P<rounding>r[nzmp]i){FTZ}\.(?P<kind>{_REAL})\.(?P=kind)")
def _to_integral(rounding, ftz, kind, require):
    require(90 if kind == "bf16" else 0)
    return floating(_TO_INTEGRAL[rounding], kind, 1, None, ftz)


@row(
    rf"cvt(?:\.(?P<rounding>r[nzmp]))?(?P<relu>\.relu)?{SAT}\.(?P<kind>{_REAL})\.(?P<source>{_REAL})"
)
def _between_floats(rounding, relu, sat, kind, source, require):
    if "bf16" in (kind, source):
        require(80 if "f32" in (kind, source) else 90)
    require(80 if relu else 0)
    if not rounding and TYPES[kind].itemsize < TYPES[source].itemsize:
        raise Fault("a narrowing conversion has to name its rounding")
    limit = _rectified if relu else _saturated if sat else lambda values: values
    return alike(lambda a: encode(limit(decode(a, source)), kind, rounding or "rn"), source, 1)


@row(r"cvt\.(?P<rounding>rn|rz)(?P<relu>\.relu)?\.(?P<kind>b?f16x2)\.f32", since=80)
def _to_pair(rounding, relu, kind):
    def convert(high, low):
        both = np.stack([low, high], 1).ravel()
        return encode(_rectified(both) if relu else both, kind, rounding).view(U32)

    return alike(convert, "f32", 2)


@row(r"cvt\.(?P<rounding>rna)\.tf32\.f32", since=80)
@row(r"cvt\.(?P<rounding>rn|rz)\.tf32\.f32", since=90)
def _to_tf32(rounding):
    def convert(a):
        bits = a.view(U32)
        bias = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[rounding]
        return np.where(a != a, 0x7FFFE000, (bits + bias) & 0xFFFFE000).view(S32)

    return alike(convert, "f32", 1)
