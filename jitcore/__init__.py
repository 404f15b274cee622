"""jitcore: a tracing JIT for array code and small neural networks, on GPUs and CPUs.

The array types in this module are those of the GPU if there is one, else of the CPU.
`jitcore.llvm` and `jitcore.cuda` have the types of one back end.
"""

# ruff: noqa: F405, I001
import typing as _typing

from jitcore import coop, cuda, geometry, llvm, nn, opt
from jitcore import pickling as _pickling  # noqa: F401  Registers its handlers.
from jitcore import catalog as _types
from jitcore.interop import ufuncs as _ufuncs  # noqa: F401  Likewise.
from jitcore.backends import devices as _devices
from jitcore.array.base import ArrayBase, VarState
from jitcore.ops.creation import zeros, ones, full, empty, opaque, zeros_like
from jitcore.ops.ranges import arange, linspace, meshgrid
from jitcore.array.derivatives import (
    enable_grad, disable_grad, grad_enabled, grad, set_grad, accum_grad, clear_grad, replace_grad,
    detach, backward, backward_from, backward_to, forward, forward_from, forward_to, suspend_grad,
    resume_grad, ADFlag,
)  # fmt: skip
from jitcore.ops.closeness import allclose
from jitcore.trees.evaluation import eval, schedule, make_opaque
from jitcore.interop.exchange import from_dlpack
from jitcore.algebra.functions import dot, cross, norm, squared_norm, normalize, det, trace
from jitcore.debug.graphs import whos, graphviz
from jitcore.array.labels import set_label
from jitcore.linalg.functions import matmul, grouped_matmul
from jitcore.ops.mathematics import (
    fma, abs, minimum, maximum, fmin, fmax, clip, select, sqrt, cbrt, rcp, rsqrt, square, floor,
    ceil, round, trunc, sign, copysign, step, lerp, hypot, power, exp, exp2, log, log2, sin, cos,
    sincos, tan, asin, acos, atan, atan2, sinh, cosh, tanh, asinh, acosh, atanh, erf, erfinv,
    lgamma, safe_sqrt, safe_acos, safe_asin, isnan, isinf, isfinite, pi, two_pi, inv_pi, inf, nan,
    popcnt, lzcnt, tzcnt, brev, mul_hi, reinterpret_array,
)  # fmt: skip
from jitcore.ops.gather_scatter import (
    gather, scatter, scatter_add, scatter_reduce, scatter_inc, ReduceMode,
)  # fmt: skip
from jitcore.debug.printing import print, assert_true
from jitcore.random.generator import rng
from jitcore.ops.reductions import sum, prod, min, max, mean, all, any, none, count
from jitcore.ops.scans import compress, prefix_sum, cumsum, block_sum
from jitcore.ops.segments import segment_reduce
from jitcore.ops.shapes import (
    width, shape, ravel, unravel, reshape, concat, stack, squeeze, expand_dims, transpose, moveaxis,
    copy,
)  # fmt: skip
from jitcore.ops.rearranging import tile, repeat, pad, roll, diff, flip
from jitcore.ops.sorting import argmin, argmax, sort, argsort
from jitcore.textures.texture import FilterMode, WrapMode
from jitcore.ops.traits import (
    backend_v, type_v, value_t, mask_t, array_t, tensor_t, uint32_array_t, int32_array_t,
    float32_array_t, is_array_v, is_float_v,
)  # fmt: skip
from jitcore.backends.devices import has_backend
from jitcore.backends.interface import JitBackend
from jitcore.backends.llvm.threads import thread_count, set_thread_count
from jitcore.ir.dtypes import VarType
from jitcore.ir.ops import ReduceOp
from jitcore.runtime.cache import flush_kernel_cache
from jitcore.runtime.commands import sync_thread, flush_malloc_cache
from jitcore.runtime.history import kernel_history, kernel_history_clear, KernelType
from jitcore.runtime.hooks import launch_hooks
from jitcore.tracing.flags import set_flag, flag, scoped_set_flag, JitFlag
from jitcore.transforms.checkpointing import checkpoint
from jitcore.control.branches import if_stmt, switch
from jitcore.transforms.custom_ops import CustomOp, custom
from jitcore.interop.frameworks import wrap
from jitcore.freezing.fragment import fragment
from jitcore.transforms.functional import vjp, jvp, value_and_grad
from jitcore.freezing.frozen import freeze
from jitcore.control.local import alloc_local, Local
from jitcore.control.loops import while_loop
from jitcore.rewriting.rewriter import syntax, hint
from jitcore.control.search import binary_search

__version__ = "0.1.0"

# tools/reference.py takes its sections from the comments.
__all__ = [
    # Modules
    "coop", "nn", "opt", "geometry", "llvm", "cuda",
    # Arrays
    "ArrayBase", "Bool", "Int8", "UInt8", "Int16", "UInt16", "Int32", "UInt32", "Int64", "UInt64",
    "Float16", "BFloat16", "Float32", "Float64", "Int", "UInt", "Float", "VarState", "VarType",
    # Nested arrays
    "Array2f", "Array2f16", "Array2bf16", "Array2f64", "Array2i", "Array2u", "Array2b",
    "Array3f", "Array3f16", "Array3bf16", "Array3f64", "Array3i", "Array3u", "Array3b",
    "Array4f", "Array4f16", "Array4bf16", "Array4f64", "Array4i", "Array4u", "Array4b",
    "ArrayXf", "ArrayXf16", "ArrayXbf16", "ArrayXf64", "ArrayXi", "ArrayXu", "ArrayXb",
    "Matrix2f", "Matrix3f", "Matrix4f", "Complex2f", "Quaternion4f",
    # Tensors
    "TensorXf", "TensorXf16", "TensorXbf16", "TensorXf64", "TensorXi", "TensorXu", "TensorXb",
    "TensorXi8", "TensorXu8", "TensorXi16", "TensorXu16", "TensorXi64", "TensorXu64",
    "matmul", "grouped_matmul", "segment_reduce",
    # Creation
    "zeros", "ones", "full", "empty", "opaque", "arange", "linspace", "meshgrid", "zeros_like",
    "PCG32", "rng", "from_dlpack",
    # Evaluation
    "eval", "schedule", "make_opaque", "sync_thread", "has_backend", "JitBackend", "set_flag",
    "flag", "scoped_set_flag", "JitFlag", "thread_count", "set_thread_count", "flush_malloc_cache",
    "flush_kernel_cache", "freeze", "fragment",
    # Mathematics
    "fma", "abs", "minimum", "maximum", "fmin", "fmax", "clip", "select", "sqrt", "cbrt", "rcp",
    "rsqrt", "square", "floor", "ceil", "round", "trunc", "sign", "copysign", "step", "lerp",
    "hypot", "power", "exp", "exp2", "log", "log2", "sin", "cos", "sincos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfinv", "lgamma",
    "safe_sqrt", "safe_acos", "safe_asin", "isnan", "isinf", "isfinite", "allclose", "pi", "two_pi",
    "inv_pi", "inf", "nan",
    # Bits
    "reinterpret_array", "popcnt", "lzcnt", "tzcnt", "brev", "mul_hi",
    # Geometry
    "dot", "cross", "norm", "squared_norm", "normalize", "det", "trace",
    # Memory
    "gather", "scatter", "scatter_add", "scatter_reduce", "scatter_inc", "ReduceOp", "ReduceMode",
    "compress", "binary_search", "alloc_local", "Local", "Texture1f", "Texture2f", "Texture3f",
    "Texture1f16", "Texture2f16", "Texture3f16", "Texture1bf16", "Texture2bf16", "Texture3bf16",
    "Texture1f64", "Texture2f64", "Texture3f64", "FilterMode", "WrapMode",
    # Reductions
    "sum", "prod", "min", "max", "mean", "all", "any", "none", "count", "argmin", "argmax",
    "prefix_sum", "cumsum", "block_sum", "sort", "argsort",
    # Shapes
    "width", "shape", "ravel", "unravel", "reshape", "concat", "stack", "squeeze", "expand_dims",
    "tile", "repeat", "transpose", "moveaxis", "copy", "pad", "roll", "diff", "flip",
    # Traits
    "backend_v", "type_v", "value_t", "mask_t", "array_t", "tensor_t", "uint32_array_t",
    "int32_array_t", "float32_array_t", "is_array_v", "is_float_v",
    # Control flow
    "while_loop", "if_stmt", "switch", "syntax", "hint",
    # Derivatives
    "enable_grad", "disable_grad", "grad_enabled", "grad", "set_grad", "accum_grad", "clear_grad",
    "replace_grad", "detach", "backward", "backward_from", "backward_to", "forward", "forward_from",
    "forward_to", "suspend_grad", "resume_grad", "ADFlag", "CustomOp", "custom", "wrap",
    "vjp", "jvp", "value_and_grad", "checkpoint",
    # Inspection
    "kernel_history", "kernel_history_clear", "KernelType", "launch_hooks", "whos", "graphviz",
    "set_label", "print", "assert_true",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from jitcore.llvm import *  # noqa: F403
else:

    def __getattr__(name: str) -> type:
        # Choosing the back end starts the CUDA driver, so it waits until a type is asked for.
        if name not in _types.TYPES:
            raise AttributeError(f"module 'jitcore' has no attribute {name!r}")
        globals().update(_types.types_of(_devices.default_backend()))
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
