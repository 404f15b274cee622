"""The package as a user meets it: its names, its import, its types and its wheel."""

import ast
import importlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jitcore as jc
from jitcore.catalog import TYPES

ROOT = Path(__file__).parent.parent

# Programs depend on these. Add to them with care, and never take one away.
ARRAYS = """
    Bool Int8 UInt8 Int32 UInt32 Int64 UInt64 Float16 Float32 Float64 Int UInt Float Array2f
    Array2f16 Array2f64 Array2i Array2u Array2b Array3f Array3f16 Array3f64 Array3i Array3u Array3b
    Array4f Array4f16 Array4f64 Array4i Array4u Array4b ArrayXf ArrayXf16 ArrayXf64 ArrayXi ArrayXu
    ArrayXb Matrix2f Matrix3f Matrix4f Complex2f Quaternion4f TensorXf TensorXf16 TensorXf64
    TensorXi TensorXu TensorXb PCG32 Texture1f Texture2f Texture3f
    Int16 UInt16 BFloat16 Array2bf16 Array3bf16 Array4bf16 ArrayXbf16 TensorXbf16 TensorXi8
    TensorXu8 TensorXi16 TensorXu16 TensorXi64 TensorXu64 Texture1f16 Texture2f16 Texture3f16
    Texture1bf16 Texture2bf16 Texture3bf16 Texture1f64 Texture2f64 Texture3f64
    Array0b Array0i8 Array0u8 Array0i Array0u Array0i64 Array0u64 Array0f16 Array0bf16 Array0f
    Array0f64 Array1b Array1i8 Array1u8 Array1i Array1u Array1i64 Array1u64 Array1f16 Array1bf16
    Array1f Array1f64 Array2i8 Array2u8 Array2i64 Array2u64 Array3i8 Array3u8 Array3i64 Array3u64
    Array4i8 Array4u8 Array4i64 Array4u64 ArrayXi8 ArrayXu8 ArrayXi64 ArrayXu64 Array22f16
    Array22bf16 Array22f Array22f64 Array22b Array33f16 Array33bf16 Array33f Array33f64 Array33b
    Array44f16 Array44bf16 Array44f Array44f64 Array44b Matrix2f16 Matrix2bf16 Matrix2f64 Matrix3f16
    Matrix3bf16 Matrix3f64 Matrix4f16 Matrix4bf16 Matrix4f64 Complex2f16 Complex2bf16 Complex2f64
    Quaternion4f16 Quaternion4bf16 Quaternion4f64
    Philox4x32 Texture1f8u Texture2f8u Texture3f8u Event
"""
FLOATS = ["f", "f16", "bf16", "f64"]
ARRAYS += "".join(f"Array{n}{x} " for n in (34, 41, 43, 334, 441, 443, 444) for x in [*FLOATS, "b"])
ARRAYS += "".join(f"Matrix{n}{x} " for n in (34, 41, 43, 44) for x in FLOATS)
MAIN = """
    geometry
    coop nn opt llvm cuda ArrayBase VarState VarType matmul grouped_matmul segment_reduce zeros ones
    full empty opaque arange linspace meshgrid zeros_like rng from_dlpack eval schedule make_opaque
    sync_thread has_backend JitBackend set_flag flag scoped_set_flag JitFlag thread_count
    set_thread_count flush_malloc_cache flush_kernel_cache freeze
    fragment fma abs minimum maximum fmin fmax
    clip select sqrt cbrt rcp rsqrt square floor ceil round trunc sign copysign step lerp hypot
    power exp exp2 log log2 sin cos sincos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    erf erfinv lgamma safe_sqrt safe_acos safe_asin isnan isinf isfinite allclose pi two_pi inv_pi
    inf nan reinterpret_array popcnt lzcnt tzcnt brev mul_hi dot cross norm squared_norm normalize
    det trace gather scatter scatter_add scatter_reduce scatter_inc ReduceOp ReduceMode compress
    binary_search alloc_local Local FilterMode WrapMode sum prod min max mean all any none count
    argmin argmax prefix_sum cumsum block_sum sort argsort width shape ravel unravel reshape concat
    stack squeeze expand_dims tile repeat transpose moveaxis copy pad roll diff flip backend_v
    type_v value_t mask_t array_t tensor_t uint32_array_t int32_array_t float32_array_t is_array_v
    is_float_v while_loop if_stmt switch syntax hint enable_grad disable_grad grad_enabled grad
    set_grad accum_grad clear_grad replace_grad detach backward backward_from backward_to forward
    forward_from forward_to suspend_grad resume_grad ADFlag CustomOp custom wrap kernel_history
    kernel_history_clear KernelType launch_hooks whos graphviz set_label print assert_true
    vjp jvp value_and_grad checkpoint
    ones_like empty_like identity sincosh deg2rad rad2deg mulsign four_pi inv_two_pi inv_four_pi
    sqrt_pi sqrt_two_pi sqrt_four_pi inv_sqrt_pi inv_sqrt_two_pi inv_sqrt_four_pi sqrt_two
    inv_sqrt_two e log_two inv_log_two newaxis epsilon one_minus_epsilon smallest largest
    recip_overflow mul_wide log2i abs_dot frob diag real imag conj arg unit_angle sphdir sh_eval
    rotate slerp quat_apply quat_to_matrix matrix_to_quat quat_to_euler euler_to_quat polar_decomp
    transform_compose transform_decompose linear_to_srgb srgb_to_linear linear_srgb_to_oklab
    oklab_to_linear_srgb var std median reduce prefix_reduce block_reduce block_prefix_reduce
    block_prefix_sum swapaxes reverse split array_split take take_interp slice slice_index hstack
    vstack dstack column_stack is_arithmetic_v is_integral_v is_signed_v is_unsigned_v is_mask_v
    is_half_v is_complex_v is_quaternion_v is_matrix_v is_tensor_v is_special_v is_vector_v is_jit_v
    is_diff_v is_dynamic_v is_struct_v depth_v size_v itemsize_v Dynamic scalar_t leaf_t detached_t
    expr_t replace_type_t int_array_t int8_array_t int64_array_t uint_array_t uint8_array_t
    uint64_array_t float_array_t float16_array_t float64_array_t matrix_t replace_shape_t
    set_grad_enabled format assert_false assert_equal assert_allclose LogLevel log_level
    set_log_level profile_mark profile_range
    svd eigh solve outer resample convolve Instances dispatch enqueue traverse ADMode set_backend
    dda random scatter_exch scatter_cas isolate_grad
    scalar AnyArray func flush_thread expand_threshold set_expand_threshold row_stack opaque_width
    diff_array_t reinterpret_array_t relative_grad profile_enable whos_ad graphviz_ad
"""
COOP = """
    CoopVec MatrixView accumulate cast matvec outer_product_accumulate pack unpack view zeros_like
"""
NN = """
    Module Sequential Linear Cast ScaleAdd ReLU LeakyReLU Sigmoid Softplus Tanh Exp Exp2 SinEncode
    TriEncode HashGridEncoding HashEncodingLayer PermutoEncoding
    SiLU Squareplus Sine Frequency TriangleWave OneBlob SphericalHarmonics Grid Composite
"""
OPT = """
    Optimizer SGD RMSProp Adam AdamW GradScaler save_checkpoint load_checkpoint
    Muon EMA Schedule cosine_decay exponential_decay piecewise_constant warm_up
"""
SURFACE = {
    "jitcore": ARRAYS + MAIN,
    "jitcore.coop": COOP,
    "jitcore.nn": COOP + NN,
    "jitcore.opt": OPT,
    "jitcore.dda": "dda integrate",
    "jitcore.random": "Generator",
    "jitcore.geometry": "Mesh Hit Nearest NeighborGrid",
    "jitcore.llvm": ARRAYS,
    "jitcore.llvm.ad": ARRAYS,
    "jitcore.auto.ad": ARRAYS + MAIN,
    "jitcore.scalar": ARRAYS.replace("Event", ""),
    "jitcore.cuda": ARRAYS + "set_device",
}


def python(*args, **options):
    run = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize("name", SURFACE)
def test_the_public_names_are_these(name):
    module, expected, imported = importlib.import_module(name), sorted(SURFACE[name].split()), {}
    exec(f"from {name} import *", imported)
    assert sorted(module.__all__) == sorted(imported.keys() - {"__builtins__"}) == expected
    assert set(expected) <= set(dir(module))
    with pytest.raises(AttributeError, match="Flaot"):
        module.Flaot  # noqa: B018


def test_importing_starts_no_back_end_and_loads_no_optional_package():
    loaded = python("-c", "import jitcore, sys; print(*sys.modules)", cwd=ROOT).split()
    slow = {"llvmlite", "cuda", "torch", "jax", "graphviz", "safetensors", "ml_dtypes"}
    slow |= {"jitcore.nn", "jitcore.opt", "jitcore.geometry"}
    assert not slow & set(loaded)


def test_modules_load_on_first_use_even_in_a_frozen_function_or_a_pickle():
    script = """
import gc, pickle, jitcore as jc
from jitcore.llvm.ad import Float
f = jc.freeze(lambda x: jc.coop.CoopVec(x, x)[1] * jc.scalar.Array1f(2).x)
print(f(Float(1, 2)), pickle.loads(pickle.dumps(f(Float(3, 4)))), f.n_recordings, gc.isenabled())
"""
    assert python("-W", "error", "-c", script, cwd=ROOT) == "[2, 4] [6, 8] 1 True\n"


def declarations(stub):
    paths = (ROOT / "jitcore" / name for name in (stub, "_common_types.pyi"))
    return [statement for path in paths for statement in ast.parse(path.read_text()).body]


def test_the_stub_declares_the_types_that_exist():
    body = declarations("llvm.pyi")
    classes = [x for x in body if isinstance(x, ast.ClassDef) and x.bases]
    bases = {x.name: ast.unparse(x.bases[0 if x.name[0] == "_" else -1]) for x in classes}
    aliases = {x.targets[0].id: ast.unparse(x.value) for x in body if isinstance(x, ast.Assign)}
    assert {name for name in bases | aliases if name[0] != "_"} == set(TYPES)
    for name, (kind, _) in TYPES.items():
        assert getattr(jc.llvm, name).__name__ == aliases.get(name, name)
        base = aliases.get(name, name)
        while base in bases:
            base = bases[base].partition("[")[0]
        named = next(x for x in kind.__mro__ if hasattr(sys.modules[x.__module__], x.__name__))
        assert base == f"{named.__module__.split('.')[-1]}.{named.__name__}"


def test_the_stub_of_the_scalar_types_declares_them_all():
    body = declarations("scalar.pyi")
    aliases = {x.targets[0].id: x.value.id for x in body if isinstance(x, ast.Assign)}
    classes = {x.name: x.name for x in body if isinstance(x, ast.ClassDef) and x.bases}
    assert aliases | classes == {x: getattr(jc.scalar, x).__name__ for x in jc.scalar.__all__}


def test_the_readme_and_a_program_pass_a_strict_type_check(tmp_path):
    pytest.importorskip("mypy")
    program = ROOT / "tests" / "typed_program.py"
    options = "--strict", "--follow-imports=silent", f"--cache-dir={os.devnull}"
    example = tmp_path / "readme.py"
    example.write_text((ROOT / "README.md").read_text().split("```python")[1].split("```")[0])
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    python("-m", "mypy", *options, program, example, cwd=tmp_path, env=environment)
    python("-m", "tests.typed_program", cwd=ROOT)


def test_the_wheel_is_pure_and_holds_the_package_alone(tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    with zipfile.ZipFile(tmp_path / f"jitcore-{jc.__version__}-py3-none-any.whl") as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "jitcore").rglob("*.*") if "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert {Path(name).suffix for name in packed} == {".py", ".pyi", ".ll", ".typed"}


def test_the_back_end_of_the_plain_names_can_be_set():
    script = (
        "import jitcore as jc; jc.Float; jc.set_backend('reference'); print(jc.backend_v(jc.Float))"
    )
    assert python("-c", script, cwd=ROOT).strip() == "JitBackend.Reference"
