"""`wrap("torch", "jitcore")`: jitcore functions as operations of PyTorch."""

import _thread
import copy
import io
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import jitcore as jc
from jitcore.backends.buffers import Pool

torch = pytest.importorskip("torch")
proxy_tensor = pytest.importorskip("torch.fx.experimental.proxy_tensor")
symbolic_shapes = pytest.importorskip("torch.fx.experimental.symbolic_shapes")
wrap = jc.wrap("torch", "jitcore")
by_rows = jc.wrap("torch", "jitcore", rowwise=0)
close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")


@dataclass
class Pair:
    a: object
    b: object


def curve(x, w):
    """This is jitcore code and PyTorch code."""
    return x * x * w / (1 + w * x)


def eikonal(f, x, w):
    y = f(x, w)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return torch.autograd.grad(y.square().sum() + slope.square().sum(), (x, w))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.f = torch.nn.Parameter(torch.tensor([0.5, 2.0])), by_rows(curve)

    @wrap
    def doubled(self, x):
        return x * 2

    def forward(self, x):
        return self.f(x, self.w)


@pytest.fixture
def rand(on):
    torch.manual_seed(0)
    return lambda *shape: torch.rand(shape, device=on.device, dtype=torch.float64).requires_grad_()


@pytest.fixture
def gpu(on):
    """For tests with CUDA graphs, which keep their arrays for good."""
    if on.device != "cuda":
        pytest.skip("needs a GPU")
    return on


def noisy():
    """A function that is not pure, and the factors that it has drawn."""
    rng, drawn = np.random.default_rng(0), []

    def function(x, w):
        drawn.append(rng.random())
        return curve(x, w) * drawn[-1]

    return wrap(function), drawn


def test_trees_pass_gradcheck_in_both_modes_and_to_second_order(on, rand):
    @jc.wrap(source="torch", target="drjit")
    def function(pair, count, *, scale):
        a, b = pair.a.array, pair.b["b"].array
        a += 1
        return {"y": jc.sin(a) * b * scale, "same": (pair.b["b"], count + 1), "zero": b * 0}, "text"

    def flat(a, b):
        result, text = function(Pair(a, {"b": b}), torch.tensor(2, device=on.device), scale=2)
        assert text == "text" and result["same"][1].item() == 3
        return result["y"], result["same"][0], result["zero"]

    a, b = rand(2), rand(1)
    close(flat(a, b)[0], torch.sin(a + 1) * b * 2)
    quick = {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(flat, (a, b), check_forward_ad=True, **quick)
    assert torch.autograd.gradgradcheck(lambda *xs: flat(*xs)[0], (a, b), **quick)


@pytest.mark.parametrize("is_pure", [True, False])
def test_derivatives_of_the_third_order(rand, is_pure):
    f, drawn = (wrap(curve), [1]) if is_pure else noisy()
    x, w = rand(3), rand(3)
    ours, theirs = f(x, w), curve(x, w) * drawn[0]
    for by in x, w, x:
        ours, theirs = (
            torch.autograd.grad(y.square().sum(), by, create_graph=True)[0] for y in (ours, theirs)
        )
        close(ours, theirs)
    assert len(drawn) == 1


def test_a_step_is_replayed_without_copies(rand, launches, monkeypatch):
    f, w = wrap(curve), rand(2)
    monkeypatch.delattr(Pool, "adopt")
    eikonal(f, rand(5, 2), w)
    traces, x = f.n_traces, rand(5, 2)
    launches()
    close(eikonal(f, x, w), eikonal(curve, x, w))
    assert f.n_traces == traces and not launches(jc.KernelType.Memcpy)
    y = f(x, w)
    assert y.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


def test_only_the_gradients_that_a_pass_needs_are_computed(rand, launches):
    f, x, w = wrap(curve), rand(5, 2), rand(2)
    counts = []
    for inputs in (x, w), x:
        y = f(x, w).sum()
        launches()
        torch.autograd.grad(y, inputs)
        counts.append(sum(kernel["operation_count"] for kernel in launches()))
    assert counts[1] < counts[0]


def test_a_derivative_is_that_of_the_state_at_its_call(on, rand):
    state = SimpleNamespace(power=1, gain=on.TensorXf64([1]))
    f, x = wrap(lambda x: x**state.power * state.gain), rand(2)
    for step in range(6):
        total = 0
        for state.power in 2, 3:
            state.gain = on.TensorXf64([step])
            total = total + f(x).sum()
            state.gain[0] = -1
        state.power = 0
        close(torch.autograd.grad(total, x)[0], step * (2 * x + 3 * x**2))
    assert f.n_traces == 4
    state.power = 2
    y = f(x).sum()
    state.power = 0
    with pytest.raises(RuntimeError, match=r"state\.power has changed"):
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()


def test_a_function_with_effects_runs_once_in_each_call(on, rand):
    rng, seen = jc.rng(seed=1), []

    @wrap
    def function(x):
        seen.append(x)
        return x * rng.random(on.TensorXf64, x.shape)

    x, values = rand(3), []
    for _ in range(3):
        y = function(x)
        close(torch.autograd.grad(y.sum(), x)[0] * x, y)
        values.append(x.tolist())
        x.data.add_(1)
    assert [x.numpy().tolist() for x in seen] == values


def test_a_program_may_change_its_arguments_and_results_in_place(on):
    f = wrap(lambda x: jc.exp(x) * x)
    for _ in range(3):
        x = torch.tensor([1.0, 2.0], device=on.device, requires_grad=True)
        y = f(x)
        with torch.no_grad():
            x.zero_()
        y.mul_(2).sum().backward()
        np.testing.assert_allclose(x.grad.cpu(), 2 * np.exp([1, 2]) * [2, 3], 1e-6)


def test_a_late_change_of_an_argument_is_refused(rand):
    f, x = wrap(jc.sin), rand(2)
    f(x).sum().backward()
    y = f(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_results_share_no_memory_with_anything(on):
    table = on.TensorXf([1, 2])
    f, x = (
        wrap(lambda x: (x, table, y := x + 1, y, on.Float(5, 6))),
        torch.tensor([3.0, 4.0], device=on.device),
    )
    for _ in range(2):
        for result, values in zip(f(x), ([3, 4], [1, 2], [4, 5], [4, 5], [5, 6])):
            assert result.tolist() == values
            result.zero_()


def test_strided_misaligned_and_empty_tensors(rand):
    f, w = wrap(curve), rand(3)
    for x in rand(3, 4).T, rand(5, 3)[1:], rand(1, 3).expand(4, 3), rand(0, 3):
        close(eikonal(f, x, w), eikonal(curve, x, w))
    with pytest.raises(TypeError, match="complex128"):
        f(w * 1j, w)


def test_a_gradient_may_be_sparse(rand):
    x = rand(3, 2)
    rows = torch.tensor([1], device=x.device)
    torch.nn.functional.embedding(rows, wrap(lambda x: x * 2)(x), sparse=True).sum().backward()
    assert x.grad.tolist() == [[0, 0], [2, 2], [0, 0]]


def test_captured_parameters_get_gradients_from_backward_alone(on, rand):
    gain, x = on.TensorXf64([2]), rand(3)
    jc.enable_grad(gain)
    f = wrap(lambda x: x * x * gain)
    (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    slope.sum().backward()
    assert gain.grad.item() == pytest.approx(2 * x.sum().item()) and x.grad.tolist() == [4] * 3
    with pytest.raises(RuntimeError, match="cannot reach the arrays"):
        torch.func.jacrev(f)(x)


def test_wrapped_calls_nest(rand):
    w, x = rand(2), rand(2)
    inner = jc.wrap("jitcore", "torch")(lambda x: wrap(jc.sin)(x * w))
    y = wrap(lambda x: inner(x + 1) * 2)(x)
    torch.autograd.backward(y.sum())
    slope = 2 * torch.cos((x + 1) * w)
    close((y, x.grad, w.grad), (2 * torch.sin((x + 1) * w), slope * w, slope * (x + 1)))


def test_a_bad_index_is_raised_by_a_later_call_at_the_latest(on):
    f = wrap(lambda x, i: jc.gather(on.Float, x.array, i.array))
    x, good = torch.ones(2, device=on.device), torch.tensor([1], device=on.device).int()
    f(x, good)
    with pytest.raises(IndexError, match="7"):
        f(x, good * 7).cpu()
        f(x, good)
    assert f(x, good).item() == 1


F = torch.func
TRANSFORMS = {
    "grad": lambda f, x, w: F.grad(lambda *xs: f(*xs).sum(), (0, 1))(x, w),
    "vjp": lambda f, x, w: F.vjp(f, x, w)[1](x),
    "jvp": lambda f, x, w: F.jvp(f, (x, w), (x, w)),
    "jacrev": lambda f, x, w: F.jacrev(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: F.hessian(lambda x: f(x, w).sum())(x),
    "forward twice": lambda f, x, w: F.jacfwd(F.jacfwd(lambda x: f(x, w)))(x),
    "ensemble": lambda f, x, w: F.vmap(f, (None, 1))(x, x.T),
    "per point": lambda f, x, w: F.vmap(F.grad(lambda p: f(p[None], w).sum()))(x),
    "per sample": lambda f, x, w: F.vmap(F.grad(lambda w, p: f(p[None], w).sum()), (None, 0))(w, x),
    "vectorize": lambda f, x, w: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
    "no slices": lambda f, x, w: F.vmap(lambda p: f(p[None], w))(x[:0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_torch_func(rand, name):
    x, w = rand(3, 2), rand(2)
    for decorator in wrap, by_rows:
        close(TRANSFORMS[name](decorator(curve), x, w), TRANSFORMS[name](curve, x, w))


def test_vmap_over_rows_is_one_call_and_a_backward_pass_goes_through_it(rand, launches):
    x, w, f = rand(50, 2), rand(2), by_rows(curve)
    ours, theirs = (TRANSFORMS["per point"](g, x, w).square().sum() for g in (f, curve))
    assert len(launches()) == 2
    close(torch.autograd.grad(ours, w), torch.autograd.grad(theirs, w))


def test_an_impure_function_has_a_jacobian_but_no_derivative_through_vmap(rand):
    (f, drawn), x, w = noisy(), rand(2, 2), rand(2)
    close(F.jacrev(f)(x, w), F.jacrev(curve)(x, w) * drawn[0])
    with pytest.raises(RuntimeError, match="not known to be pure"):
        TRANSFORMS["per point"](f, x, w)


def test_changing_numbers_of_rows_are_replayed(rand):
    f, w = by_rows(curve), rand(2)
    for size in range(70, 90):
        x, traces = rand(size, 2), f.n_traces
        close(eikonal(f, x, w), eikonal(curve, x, w))
        assert size < 80 or f.n_traces == traces
    for size in range(90, 93):  # Each several times, as for finite differences.
        for _ in range(16):
            f(rand(size, 2), w)
    assert f.n_traces == traces
    for _ in range(64):
        y = f(x, w)
    assert f.n_traces == traces + 1 and y.untyped_storage().nbytes() < 2560
    with pytest.raises(ValueError, match=r"rows from a rowwise function.*\(2,\)"):
        by_rows(lambda x: jc.sum(x, axis=0))(x)


def test_autocast_gives_the_function_half_precision(on):
    x = torch.ones(2, 2, device=on.device, requires_grad=True)
    with torch.autocast(on.device, torch.bfloat16):
        y = wrap(jc.square)(x @ x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and x.grad.tolist() == [[16, 16]] * 2


def test_a_module_is_copied_saved_and_run_by_other_threads(on):
    layer, x, file = Layer().to(on.device), torch.ones(3, 2, device=on.device), io.BytesIO()
    results = [layer(x)]
    torch.save(layer, file)
    file.seek(0)
    others = copy.deepcopy(layer), torch.load(file, weights_only=False)
    threads = [threading.Thread(target=lambda f=f: results.append(f(x))) for f in others]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    close(results, [curve(x, layer.w)] * 3)


def test_distributed_data_parallel(on):
    layer, x = Layer().to(on.device), torch.ones(3, 2, device=on.device)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(3):
            parallel(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    close(layer.w.grad, 9 / (1 + layer.w) ** 2)


@pytest.fixture
def compile_whole(on):
    backend = "inductor" if on.device == "cuda" else "aot_eager"
    return lambda f, **options: torch.compile(f, fullgraph=True, **{"backend": backend} | options)


def test_one_compiled_graph_serves_all_batch_sizes(on, compile_whole):
    layer = Layer().to(on.device)
    flat = wrap(lambda x: {"all": x.array, "count": 2, "sum": Pair(jc.sum(x, axis=0), None)})

    def loss(x, f=layer, flat=flat):
        parts = flat(f(f.doubled(x)))
        return parts["all"][1:].square().sum() * parts["count"] + parts["sum"].a[0]

    fast = compile_whole(loss, dynamic=True)
    for size in 3, 5, 8:
        x = torch.rand(size, 2, device=on.device, requires_grad=True)
        with torch.compiler.set_stance("default" if size == 3 else "fail_on_recompile"):
            ours = torch.autograd.grad(fast(x), (x, layer.w))
        close(ours, torch.autograd.grad(loss(x), (x, layer.w)))


def test_compiled_calls_of_an_impure_function_keep_their_own_tapes(rand, compile_whole):
    (f, drawn), x, w = noisy(), rand(2), rand(2)
    fast = compile_whole(lambda x: f(x, w=w) + f(x, w=w))
    ys = fast(x), fast(x)
    assert len(set(drawn)) == len(drawn) == 4
    for y, factor in zip(ys, (sum(drawn[:2]), sum(drawn[2:]))):
        close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(curve(x, w).sum() * factor, x))


@pytest.mark.parametrize("name", ["jvp", "hessian"])
def test_make_fx_records_calls_and_derivatives(rand, name):
    trace, transform, f = proxy_tensor.make_fx, TRANSFORMS[name], by_rows(curve)
    graph = trace(lambda x, w: transform(f, x, w))(rand(3, 2), rand(2))
    x, w = rand(3, 2), rand(2)
    close(graph(x, w), transform(curve, x, w))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_a_graph_may_copy_what_it_saves_for_a_pure_function(rand):
    """`linearize` does, as hooks for saved tensors may under `torch.compile`."""
    x, w = rand(2).detach(), rand(2).detach()
    close(F.linearize(wrap(curve), x, w)[1](w, x), F.jvp(curve, (x, w), (w, x))[1])
    with pytest.raises(RuntimeError, match="more than its arguments"):
        F.linearize(noisy()[0], x, w)[1](w, x)


def test_fake_tensors_may_have_a_size_that_depends_on_data(on):
    with torch._subclasses.FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv()):
        x = torch.empty(5, 2, device=on.device)
        chosen = x[x[:, 0] > 0]
        assert str(wrap(lambda x: x.T)(chosen).shape[1]) == str(chosen.shape[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore:Accessing the data pointer")
def test_what_would_miss_a_call_is_refused(rand):
    y = (f := wrap(jc.sin))(x := rand(2))
    with pytest.raises(RuntimeError, match="cannot record sin"):
        torch.jit.trace(lambda x: f(x), x)
    with pytest.raises(RuntimeError, match="cannot record sin"):
        proxy_tensor.make_fx(lambda seed: torch.autograd.grad(y, x, seed))(x)
    with pytest.raises(TypeError, match="memory of its own"):
        f(torch._subclasses.FakeTensorMode().from_tensor(x))


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiled_code_may_run_the_backward_pass_of_a_plain_call(rand):
    x, w = rand(2), rand(2)
    y = wrap(curve)(x, w)
    torch.compile(lambda: y.sum().backward(), backend="eager")()
    close(x.grad, torch.autograd.grad(curve(x, w).sum(), x)[0])


def test_a_step_runs_on_the_current_stream_without_waiting(gpu):
    f, x, w = wrap(curve), torch.zeros(9, 2, device="cuda"), torch.ones(2, device="cuda")
    x.requires_grad_(), w.requires_grad_()
    eikonal(f, x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        eikonal(f, x + 1, w)
        torch.cuda._sleep(400_000_000)
        found = eikonal(f, late := x + 2, w)
        assert not stream.query()
        close(found, eikonal(curve, late, w))


@pytest.mark.parametrize("warm_ups", [0, 2])
def test_a_step_is_captured_in_a_cuda_graph(gpu, warm_ups):
    from jitcore.interop.pytorch import replays

    offsets = gpu.TensorXf([1, 2]) * 2
    f = wrap(lambda x, w: curve(x, w) * gpu.TensorXf([3, 4]) + jc.sum(x * offsets, axis=None))

    def plain(x, w):
        return curve(x, w) * x.new_tensor([3, 4]) + (x * x.new_tensor([2, 4])).sum()

    x, w = (torch.rand(shape, device="cuda", requires_grad=True) for shape in ((999, 2), 2))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(warm_ups):
            eikonal(f, x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = eikonal(f, x, w)
    del f
    jc.flush_kernel_cache(), jc.flush_malloc_cache(), jc.eval(gpu.Float(5, 6) + 1)
    for _ in range(2):
        x.data.uniform_()
        graph.replay()
        close(found, eikonal(plain, x, w), rtol=1e-4, atol=0)
    replays._in_graphs.clear(), jc.backends.devices.device(gpu.backend)._in_graphs.clear()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_impure_function_is_not_captured(gpu):
    x = torch.ones(2, device="cuda")
    with (
        pytest.raises(RuntimeError, match="no CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        noisy()[0](x, x)
    jc.backends.devices.device(gpu.backend)._in_graphs.clear()


def test_the_thread_of_a_backward_pass_keeps_no_fragment_from_being_traced(on):
    """On a GPU it is one of PyTorch's own, which Python never sees end."""
    x = torch.ones(2, device=on.device, requires_grad=True)
    y, done, leave = wrap(jc.square)(x).sum(), threading.Event(), threading.Event()
    _thread.start_new_thread(lambda: (y.backward(), done.set(), leave.wait()), ())
    assert done.wait(60) and x.grad.tolist() == [2, 2]
    twice = jc.fragment(lambda x: x * 2)
    found = list(twice(jc.llvm.Float(1, 2)))
    leave.set()
    assert found == [2, 4] and twice.n_traces == 1
