"""Moving NumPy data in and out of cooperative vectors."""

import numpy as np
from ml_dtypes import bfloat16

from jitcore import coop
from jitcore.ir.dtypes import from_numpy

FLOATS = [np.float16, bfloat16, np.float32, np.float64]
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 3e-6, "float64": 1e-14}


def noise(seed, shape, dtype):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(dtype)


def flat_type(t, dtype):
    return getattr(t, from_numpy(np.dtype(dtype)).name)


def to_tensor(t, values):
    return getattr(t, f"TensorX{from_numpy(values.dtype).suffix}")(values)


def to_vector(t, rows):
    return coop.CoopVec([flat_type(t, rows.dtype)(row) for row in rows])


def assert_close(result, want, precision=None):
    """Every element agrees to the precision of the result's type, relative to the largest."""
    got = result.numpy()
    assert got.shape == np.shape(want)
    tolerance = _TOLERANCES[np.dtype(precision or got.dtype).name] * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got.astype(float), np.asarray(want, float), 0, float(tolerance))
