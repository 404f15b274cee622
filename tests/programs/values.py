"""The numbers that programs start from, many of them at the edges of their types."""

import ml_dtypes
import numpy as np

from tests.programs.generator import pick


def family(dtype):
    return "f" if "Float" in dtype else "i" if "Int" in dtype else "b"


def special_values(dtype):
    kind = np.dtype(dtype.lower())
    if kind.kind == "b":
        return np.array([False, True])
    if family(dtype) == "f":
        info = ml_dtypes.finfo(kind)
        edges = [info.max, info.tiny, info.smallest_subnormal, np.inf, -np.inf, np.nan]
        return np.array([2, 0, -0.0, 1, -1, 0.5, -2.5, 0.1, 255.5, 2.0**31, *edges], float).astype(
            kind
        )
    info = np.iinfo(kind)
    numbers = [2, 0, 1, 3, 7, -1, -3, info.bits - 1, info.bits, info.max, info.min]
    return np.array([number % 2**64 for number in numbers], np.uint64).astype(kind)


def random_values(dtype, width, seed):
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        plain, special = rng.normal(0, 20, width), rng.choice(special_values(dtype), width)
    plain = plain if family(dtype) == "f" else plain.astype(np.int64) >> 4 * (dtype == "Bool")
    return np.where(rng.random(width) < 0.3, special, plain.astype(special.dtype))


def number(dtype, choice):
    with np.errstate(all="ignore"):
        return pick(special_values(dtype), choice).item()
