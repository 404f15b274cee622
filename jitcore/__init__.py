"""jitcore: a tracing JIT for array code and small neural networks, on GPUs and CPUs.

The array types in this module are those of the GPU if there is one, else of the CPU.
`jitcore.llvm` and `jitcore.cuda` have the types of one back end.
"""

# ruff: noqa: E402, F405, I001
import gc as _gc
import importlib as _importlib
import sys as _sys
import typing as _typing

# Most of the package loads here. Collections would find no garbage, and add a fifth to the time.
_collects = _gc.isenabled()
_gc.disable()
try:
    from jitcore import catalog as _types
    from jitcore import lazy as _lazy
    from jitcore.freezing import frozen as _frozen  # noqa: F401
    from jitcore.interop import ufuncs as _ufuncs  # noqa: F401  Registers its handlers.
finally:
    if _collects:
        _gc.enable()

from jitcore.backends import devices as _devices
from jitcore.array.base import ArrayBase, VarState
from jitcore.ops.creation import zeros, ones, full, empty, opaque, zeros_like, ones_like, empty_like
from jitcore.ops.ranges import arange, linspace, meshgrid
from jitcore.array.derivatives import (
    enable_grad, disable_grad, grad_enabled, grad, set_grad, accum_grad, clear_grad, replace_grad,
    detach, backward, backward_from, backward_to, forward, forward_from, forward_to, suspend_grad,
    resume_grad, isolate_grad, ADFlag, set_grad_enabled,
)  # fmt: skip
from jitcore.ops.closeness import allclose
from jitcore.trees.evaluation import eval, schedule, make_opaque, flush_thread
from jitcore.interop.exchange import from_dlpack
from jitcore.algebra.functions import (
    dot, cross, norm, squared_norm, normalize, det, trace, abs_dot, frob, diag, identity, real,
    imag, conj, arg,
)  # fmt: skip
from jitcore.algebra.decompositions import svd, eigh, solve, outer
from jitcore.algebra.directions import unit_angle, sphdir, sh_eval
from jitcore.algebra.rotations import (
    rotate, slerp, quat_apply, quat_to_matrix, matrix_to_quat, quat_to_euler, euler_to_quat,
    polar_decomp, transform_compose, transform_decompose,
)  # fmt: skip
from jitcore.catalog import matrix_t, replace_shape_t
from jitcore.ops.constants import (
    pi, two_pi, four_pi, inv_pi, inv_two_pi, inv_four_pi, sqrt_pi, sqrt_two_pi, sqrt_four_pi,
    inv_sqrt_pi, inv_sqrt_two_pi, inv_sqrt_four_pi, sqrt_two, inv_sqrt_two, e, log_two, inv_log_two,
    inf, nan, newaxis, epsilon, one_minus_epsilon, smallest, largest, recip_overflow,
)  # fmt: skip
from jitcore.ops.colors import (
    linear_to_srgb, srgb_to_linear, linear_srgb_to_oklab, oklab_to_linear_srgb,
)  # fmt: skip
from jitcore.ops.filters import resample, convolve
from jitcore.control.instances import Instances, dispatch
from jitcore.transforms.queueing import ADMode, enqueue, traverse
from jitcore.ops.statistics import var, std, median
from jitcore.ops.splitting import (
    split, array_split, take, take_interp, slice_index, reverse, hstack, vstack, dstack,
    column_stack, row_stack,
)  # fmt: skip
from jitcore.ops.splitting import slice_lanes as slice
from jitcore.debug.checks import assert_false, assert_equal, assert_allclose
from jitcore.debug.logs import (
    LogLevel, log_level, set_log_level, profile_mark, profile_range, profile_enable,
)  # fmt: skip
from jitcore.debug.graphs import whos, graphviz, whos_ad, graphviz_ad
from jitcore.array.labels import set_label
from jitcore.linalg.matmul import matmul, grouped_matmul
from jitcore.ops.mathematics import (
    fma, abs, minimum, maximum, fmin, fmax, clip, select, sqrt, cbrt, rcp, rsqrt, square, floor,
    ceil, round, trunc, sign, copysign, step, lerp, hypot, power, exp, exp2, log, log2, sin, cos,
    sincos, tan, asin, acos, atan, atan2, sinh, cosh, tanh, asinh, acosh, atanh, erf, erfinv,
    lgamma, safe_sqrt, safe_acos, safe_asin, isnan, isinf, isfinite, sincosh, deg2rad, rad2deg,
    popcnt, lzcnt, tzcnt, brev, mul_hi, reinterpret_array, mul_wide, log2i, mulsign, relative_grad,
)  # fmt: skip
from jitcore.ops.gather_scatter import (
    gather, scatter, scatter_add, scatter_reduce, scatter_inc, scatter_exch, scatter_cas,
    ReduceMode,
)  # fmt: skip
from jitcore.debug.printing import print, format, assert_true
from jitcore.random.generator import rng
from jitcore.ops.reductions import sum, prod, min, max, mean, all, any, none, count, reduce
from jitcore.ops.scans import (
    compress, prefix_sum, cumsum, block_sum, prefix_reduce, block_reduce, block_prefix_reduce,
    block_prefix_sum,
)  # fmt: skip
from jitcore.ops.segments import segment_reduce
from jitcore.ops.shapes import (
    width, shape, ravel, unravel, reshape, concat, stack, squeeze, expand_dims, transpose, moveaxis,
    copy, swapaxes, opaque_width,
)  # fmt: skip
from jitcore.ops.rearranging import tile, repeat, pad, roll, diff, flip
from jitcore.ops.sorting import argmin, argmax, sort, argsort
from jitcore.textures.texture import FilterMode, WrapMode
from jitcore.ops.traits import (
    is_array_v, is_float_v, is_arithmetic_v, is_integral_v, is_signed_v, is_unsigned_v, is_mask_v,
    is_half_v, is_complex_v, is_quaternion_v, is_matrix_v, is_tensor_v, is_special_v, is_vector_v,
    is_jit_v, is_diff_v, is_dynamic_v, is_struct_v, backend_v, type_v, depth_v, size_v, itemsize_v,
    Dynamic, value_t, mask_t, array_t, tensor_t, scalar_t, leaf_t, detached_t, expr_t,
    replace_type_t, int_array_t, int8_array_t, int32_array_t, int64_array_t, uint_array_t,
    uint8_array_t, uint32_array_t, uint64_array_t, float_array_t, float16_array_t, float32_array_t,
    float64_array_t, diff_array_t, reinterpret_array_t,
)  # fmt: skip
from jitcore.backends.devices import has_backend
from jitcore.backends.interface import JitBackend
from jitcore.backends.llvm.threads import (
    thread_count, set_thread_count, expand_threshold, set_expand_threshold,
)  # fmt: skip
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import ReduceOp
from jitcore.runtime.cache import flush_kernel_cache
from jitcore.runtime.commands import sync_thread, flush_malloc_cache
from jitcore.runtime.history import kernel_history, kernel_history_clear, KernelType
from jitcore.runtime.hooks import launch_hooks
from jitcore.tracing.flags import set_flag, scoped_set_flag, JitFlag
from jitcore.debug.switches import flag
from jitcore.transforms.checkpointing import checkpoint
from jitcore.control.branches import if_stmt, switch
from jitcore.transforms.custom_ops import CustomOp, custom
from jitcore.interop.frameworks import wrap
from jitcore.freezing.fragment import fragment, func
from jitcore.transforms.functional import vjp, jvp, value_and_grad
from jitcore.freezing.frozen import freeze
from jitcore.control.local import alloc_local, Local
from jitcore.control.loops import while_loop
from jitcore.rewriting.rewriter import syntax, hint
from jitcore.control.search import binary_search

__version__ = "0.1.0"
AnyArray = ArrayBase

# tools/reference.py takes its sections from the comments.
__all__ = [
    # Modules
    "coop", "nn", "opt", "geometry", "dda", "random", "llvm", "cuda", "scalar",
    # Arrays
    "ArrayBase", "AnyArray",
    "Bool", "Int8", "UInt8", "Int16", "UInt16", "Int32", "UInt32", "Int64", "UInt64",
    "Float16", "BFloat16", "Float32", "Float64", "Int", "UInt", "Float", "VarState", "VarType",
    # Nested arrays
    "Array2f", "Array2b", "Array2i8", "Array2u8", "Array2i", "Array2u", "Array2i64", "Array2u64",
    "Array2f16", "Array2bf16", "Array2f64",
    "Array3f", "Array3b", "Array3i8", "Array3u8", "Array3i", "Array3u", "Array3i64", "Array3u64",
    "Array3f16", "Array3bf16", "Array3f64",
    "Array4f", "Array4b", "Array4i8", "Array4u8", "Array4i", "Array4u", "Array4i64", "Array4u64",
    "Array4f16", "Array4bf16", "Array4f64",
    "ArrayXf", "ArrayXb", "ArrayXi8", "ArrayXu8", "ArrayXi", "ArrayXu", "ArrayXi64", "ArrayXu64",
    "ArrayXf16", "ArrayXbf16", "ArrayXf64",
    "Array1f", "Array1b", "Array1i8", "Array1u8", "Array1i", "Array1u", "Array1i64", "Array1u64",
    "Array1f16", "Array1bf16", "Array1f64",
    "Array0f", "Array0b", "Array0i8", "Array0u8", "Array0i", "Array0u", "Array0i64", "Array0u64",
    "Array0f16", "Array0bf16", "Array0f64",
    "Array22f", "Array22f16", "Array22bf16", "Array22f64", "Array22b", "Array33f", "Array33f16",
    "Array33bf16", "Array33f64", "Array33b", "Array44f", "Array44f16", "Array44bf16", "Array44f64",
    "Array44b", "Array34f", "Array34f16", "Array34bf16", "Array34f64", "Array34b", "Array41f",
    "Array41f16", "Array41bf16", "Array41f64", "Array41b", "Array43f", "Array43f16", "Array43bf16",
    "Array43f64", "Array43b", "Array334f", "Array334f16", "Array334bf16", "Array334f64",
    "Array334b", "Array441f", "Array441f16", "Array441bf16", "Array441f64", "Array441b",
    "Array443f", "Array443f16", "Array443bf16", "Array443f64", "Array443b", "Array444f",
    "Array444f16", "Array444bf16", "Array444f64", "Array444b",
    "Matrix2f", "Matrix2f16", "Matrix2bf16", "Matrix2f64", "Matrix3f", "Matrix3f16", "Matrix3bf16",
    "Matrix3f64", "Matrix4f", "Matrix4f16", "Matrix4bf16", "Matrix4f64", "Complex2f", "Complex2f16",
    "Complex2bf16", "Complex2f64", "Quaternion4f", "Quaternion4f16", "Quaternion4bf16",
    "Quaternion4f64", "Matrix34f", "Matrix34f16", "Matrix34bf16", "Matrix34f64", "Matrix41f",
    "Matrix41f16", "Matrix41bf16", "Matrix41f64", "Matrix43f", "Matrix43f16", "Matrix43bf16",
    "Matrix43f64", "Matrix44f", "Matrix44f16", "Matrix44bf16", "Matrix44f64",
    # Tensors
    "TensorXf", "TensorXf16", "TensorXbf16", "TensorXf64", "TensorXi", "TensorXu", "TensorXb",
    "TensorXi8", "TensorXu8", "TensorXi16", "TensorXu16", "TensorXi64", "TensorXu64",
    "matmul", "grouped_matmul", "segment_reduce",
    # Creation
    "zeros", "ones", "full", "empty", "opaque", "arange", "linspace", "meshgrid", "zeros_like",
    "PCG32", "Philox4x32", "rng", "from_dlpack",
    "ones_like", "empty_like", "identity",
    # Evaluation
    "eval", "schedule", "make_opaque", "sync_thread", "has_backend", "JitBackend", "set_flag",
    "flag", "scoped_set_flag", "JitFlag", "thread_count", "set_thread_count", "flush_malloc_cache",
    "flush_kernel_cache", "freeze", "fragment", "func", "set_backend", "flush_thread",
    "expand_threshold", "set_expand_threshold", "Event",
    # Mathematics
    "fma", "abs", "minimum", "maximum", "fmin", "fmax", "clip", "select", "sqrt", "cbrt", "rcp",
    "rsqrt", "square", "floor", "ceil", "round", "trunc", "sign", "copysign", "step", "lerp",
    "hypot", "power", "exp", "exp2", "log", "log2", "sin", "cos", "sincos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfinv", "lgamma",
    "safe_sqrt", "safe_acos", "safe_asin", "isnan", "isinf", "isfinite", "allclose",
    "sincosh", "deg2rad", "rad2deg", "mulsign",
    # Constants
    "pi", "two_pi", "four_pi", "inv_pi", "inv_two_pi", "inv_four_pi", "sqrt_pi", "sqrt_two_pi",
    "sqrt_four_pi", "inv_sqrt_pi", "inv_sqrt_two_pi", "inv_sqrt_four_pi", "sqrt_two",
    "inv_sqrt_two", "e", "log_two", "inv_log_two", "inf", "nan", "newaxis", "epsilon",
    "one_minus_epsilon", "smallest", "largest", "recip_overflow",
    # Bits
    "reinterpret_array", "popcnt", "lzcnt", "tzcnt", "brev", "mul_hi",
    "mul_wide", "log2i",
    # Geometry
    "dot", "cross", "norm", "squared_norm", "normalize", "det", "trace",
    "abs_dot", "frob", "diag", "real", "imag", "conj", "arg", "unit_angle", "sphdir", "sh_eval",
    "rotate", "slerp", "quat_apply", "quat_to_matrix", "matrix_to_quat", "quat_to_euler",
    "euler_to_quat", "polar_decomp", "transform_compose", "transform_decompose",
    "svd", "eigh", "solve", "outer",
    # Images
    "linear_to_srgb", "srgb_to_linear", "linear_srgb_to_oklab", "oklab_to_linear_srgb",
    "resample", "convolve",
    # Memory
    "gather", "scatter", "scatter_add", "scatter_reduce", "scatter_inc", "ReduceOp", "ReduceMode",
    "scatter_exch", "scatter_cas",
    "compress", "binary_search", "alloc_local", "Local", "Texture1f", "Texture2f", "Texture3f",
    "Texture1f16", "Texture2f16", "Texture3f16", "Texture1bf16", "Texture2bf16", "Texture3bf16",
    "Texture1f64", "Texture2f64", "Texture3f64", "Texture1f8u", "Texture2f8u", "Texture3f8u",
    "FilterMode", "WrapMode",
    # Reductions
    "sum", "prod", "min", "max", "mean", "all", "any", "none", "count", "argmin", "argmax",
    "prefix_sum", "cumsum", "block_sum", "sort", "argsort",
    "var", "std", "median", "reduce", "prefix_reduce", "block_reduce", "block_prefix_reduce",
    "block_prefix_sum",
    # Shapes
    "width", "shape", "ravel", "unravel", "reshape", "concat", "stack", "squeeze", "expand_dims",
    "tile", "repeat", "transpose", "moveaxis", "copy", "pad", "roll", "diff", "flip",
    "swapaxes", "reverse", "split", "array_split", "take", "take_interp", "slice", "slice_index",
    "hstack", "vstack", "dstack", "column_stack", "row_stack", "opaque_width",
    # Traits
    "is_array_v", "is_float_v", "is_arithmetic_v", "is_integral_v", "is_signed_v", "is_unsigned_v",
    "is_mask_v", "is_half_v", "is_complex_v", "is_quaternion_v", "is_matrix_v", "is_tensor_v",
    "is_special_v", "is_vector_v", "is_jit_v", "is_diff_v", "is_dynamic_v", "is_struct_v",
    "backend_v", "type_v", "depth_v", "size_v", "itemsize_v", "Dynamic", "value_t", "mask_t",
    "array_t", "tensor_t", "scalar_t", "leaf_t", "detached_t", "expr_t", "replace_type_t",
    "int_array_t", "int8_array_t", "int32_array_t", "int64_array_t", "uint_array_t",
    "uint8_array_t", "uint32_array_t", "uint64_array_t", "float_array_t", "float16_array_t",
    "float32_array_t", "float64_array_t", "matrix_t", "replace_shape_t", "diff_array_t",
    "reinterpret_array_t",
    # Control flow
    "while_loop", "if_stmt", "switch", "syntax", "hint", "Instances", "dispatch",
    # Derivatives
    "enable_grad", "disable_grad", "grad_enabled", "grad", "set_grad", "accum_grad", "clear_grad",
    "replace_grad", "detach", "backward", "backward_from", "backward_to", "forward", "forward_from",
    "forward_to", "suspend_grad", "resume_grad", "ADFlag", "CustomOp", "custom", "wrap",
    "vjp", "jvp", "value_and_grad", "checkpoint",
    "set_grad_enabled", "isolate_grad", "enqueue", "traverse", "ADMode", "relative_grad",
    # Inspection
    "kernel_history", "kernel_history_clear", "KernelType", "launch_hooks", "whos", "graphviz",
    "set_label", "print", "assert_true",
    "format", "assert_false", "assert_equal", "assert_allclose", "LogLevel", "log_level",
    "set_log_level", "profile_mark", "profile_range", "profile_enable", "whos_ad", "graphviz_ad",
]  # fmt: skip

globals().update(_types.taking_scalars(globals()))

auto = ad = _sys.modules["jitcore.auto"] = _sys.modules["jitcore.auto.ad"] = _sys.modules[__name__]

if _typing.TYPE_CHECKING:
    from jitcore import coop, cuda, dda, geometry, llvm, nn, opt, random, scalar
    from jitcore.llvm import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in _lazy.MODULES:
            return _importlib.import_module(f"jitcore.{name}")
        # Choosing the back end starts the CUDA driver, so it waits until a type is asked for.
        if name not in _types.TYPES:
            raise AttributeError(f"module 'jitcore' has no attribute {name!r}")
        globals().update(_types.types_of(_devices.default_backend()))
        return globals()[name]


def set_backend(backend: JitBackend | str, /) -> None:
    """Make the types in this module those of "cuda" or "llvm". Those imported before stay."""
    _devices.set_default_backend(backend)
    globals().update(_types.types_of(_devices.default_backend()))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
