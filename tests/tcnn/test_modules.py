"""What the modules do beyond tinycudann, what its clients ask of them, and what they refuse."""

import copy
import io
import itertools
import sys
import types

import numpy as np
import pytest

import jitcore as jc

torch = pytest.importorskip("torch")

from jitcore import tcnn  # noqa: E402
from tests.tcnn.recording import PLANE, composite, grid, mlp, part  # noqa: E402


def randomised(module, device, scale=0.5):
    torch.manual_seed(0)
    module.params.data.uniform_(-scale, scale)
    return module.to(device)


def field(device, **settings):
    encoding = grid(n_levels=2, n_features_per_level=1)
    return randomised(tcnn.NetworkWithInputEncoding(2, 3, encoding, mlp(), **settings), device)


def overlapping(*nested):
    return composite(*({"dims_to_encode_begin": 0, "n_dims_to_encode": 1} | x for x in nested))


WAVES = overlapping(part("Frequency", n_frequencies=1), part("OneBlob", n_bins=3))
SPHERE = part("SphericalHarmonics", degree=3)
RAMPS = overlapping(
    grid(n_levels=1, interpolation="Smoothstep"), part("TriangleWave", n_frequencies=1)
)


@pytest.mark.parametrize(
    ("encoding", "activation", "output_activation"),
    [(WAVES, "Softplus", "Sine"), (SPHERE, "Squareplus", "SiLU"), (RAMPS, "Tanh", "Exponential")],
)
def test_three_derivatives_agree_with_differences(encoding, activation, output_activation, device):
    network = mlp(n_neurons=3, activation=activation, output_activation=output_activation)
    module = randomised(tcnn.NetworkWithInputEncoding(3, 1, encoding, network), device).double()
    point = torch.rand(4, 3).to(module.params), module.params.detach()
    direction = [torch.randn_like(x) for x in point]

    def derivatives(step, count):
        t = point[0].new_tensor(step).requires_grad_()
        x, params = (a + t * b for a, b in zip(point, direction))
        found = [torch.func.functional_call(module, {"params": params}, x).sum()]
        for _ in range(count):
            found += torch.autograd.grad(found[-1], t, create_graph=True)
        return torch.stack(found).detach()

    differences = (derivatives(1e-6, 2) - derivatives(-1e-6, 2)) / 2e-6
    torch.testing.assert_close(derivatives(0, 3)[1:], differences, rtol=1e-6, atol=1e-7)


def perceptron(x, params, sizes):
    x = torch.nn.functional.pad(x, (0, sizes[0] - x.shape[1]), value=1)
    matrices = params.split([a * b for a, b in itertools.pairwise(sizes)])
    for matrix, cols in zip(matrices, sizes):
        x = torch.tanh(x @ matrix.view(-1, cols).T)
    return x


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("inputs", "outputs", "sizes"),
    [(3, 2, [16, 21, 16]), (3, 97, [16, 300, 112]), (1030, 1, [1040, 5, 16])],
    ids=["odd", "wide", "many inputs"],
)
def test_an_eikonal_loss_at_any_width_needs_no_loss_scale(inputs, outputs, sizes, dtype, device):
    config = mlp(n_neurons=sizes[1], activation="Tanh", output_activation="Tanh")
    module = tcnn.Network(inputs, outputs, config, dtype=dtype).to(device)
    x = torch.randn(37, inputs, device=device, requires_grad=True)

    def gradient(y):
        (normal,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(1e-9 * (normal.norm(dim=1) - 5).square().sum(), module.params)[0]

    got, wanted = gradient(module(x)), gradient(perceptron(x, module.params, sizes)[:, :outputs])
    assert (got - wanted).norm() < (5e-3 if dtype == torch.float16 else 1e-5) * wanted.norm()


def test_every_batch_size_gives_the_same_rows(device):
    module, x = field(device), torch.rand(131, 2, device=device)
    whole = module(x)
    for count in 1, 2, 33, 0:
        torch.testing.assert_close(y := module(x[:count]), whole[:count])
    y.sum().backward()
    assert not module.params.grad.any()


def test_inputs_may_have_any_type_and_strides(device):
    module, x = field(device), torch.randint(2, (2, 10), device=device).T[::2]
    wanted = module(x.float().contiguous())
    assert wanted.dtype == module.dtype == (torch.float16 if device == "cuda" else torch.float32)
    for dtype in torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64:
        given = x.to(dtype).requires_grad_(dtype.is_floating_point)
        assert torch.equal(y := module(given), wanted)
    assert torch.autograd.grad(y.sum(), given)[0].dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_outputs_have_the_type_asked_for_or_that_of_a_converted_module(dtype, device):
    x = torch.rand(5, 2, device=device)
    wanted = field(device, dtype=torch.float32)(x).to(dtype)
    (assigned := field(device)).dtype = dtype
    for module in field(device, dtype=dtype), field(device).to(dtype), assigned:
        torch.testing.assert_close(module(x), wanted, rtol=0, atol=0.01)


def test_it_has_the_attributes_that_programs_read():
    config = composite(part("Identity", np.int64(1)), PLANE | {"per_level_scale": np.float32(2)})
    module = tcnn.Encoding(3, types.MappingProxyType(config), seed=3, dtype=torch.float16)
    found = module.n_input_dims, module.n_output_dims, module.seed, module.loss_scale
    assert found == (3, 12, 3, 128) and module.jit_fusion and tcnn.supports_jit_fusion()
    assert module.encoding_config == config and "n_output_dims=12" in repr(module)
    assert list(module.state_dict()) == ["params"] and module.params.dtype == torch.float32
    assert module.params.is_cuda == torch.cuda.is_available()


def test_copies_and_checkpoints_give_the_same_outputs(device):
    module, x, file = field(device), torch.rand(5, 2, device=device), io.BytesIO()
    wanted = module(x)
    module.encoding_config["n_levels"] = 9  # A program may go on to use its dict for another.
    torch.save(module, file)
    file.seek(0)
    other = field(device, seed=1)
    other.params.data.zero_()
    other.load_state_dict(module.state_dict())
    tcnn.free_temporary_memory()
    for each in other, copy.deepcopy(module), torch.load(file, weights_only=False):
        assert torch.equal(each(x), wanted)
        assert each._function is module._function  # Or torch.compile would start anew for each.
    with pytest.raises(RuntimeError, match=r"size mismatch for params.*568.*512"):
        tcnn.Network(2, 3, mlp()).load_state_dict(module.state_dict())


def test_a_trained_module_runs_inside_a_kernel(device):
    module, x = field(device), torch.rand(5, 2, device=device)
    net, wanted = module.to_nn(), module(x).detach()
    module.params.data.zero_()
    y = net(jc.nn.CoopVec(jc.from_dlpack(x).T))
    np.testing.assert_allclose(y.numpy().T, wanted.cpu(), atol=1e-6)


def test_install_takes_the_place_of_tinycudann(monkeypatch):
    for name in "tinycudann", "tinycudann.modules":
        monkeypatch.setitem(sys.modules, name, None)
    tcnn.install()
    import tinycudann
    from tinycudann.modules import Module

    assert tinycudann is tcnn and issubclass(tinycudann.Network, Module)


@pytest.mark.parametrize(
    ("encoding", "network", "message"),
    [
        (part("Hashgird"), {}, "unknown otype 'Hashgird'.*HashGrid"),
        (grid(type="Sparse"), {}, "unknown type 'Sparse'"),
        (grid(interpolation="Cubic"), {}, "unknown interpolation 'Cubic'"),
        (grid(hash="Rng"), {}, "unknown hash 'Rng'"),
        (grid(n_levels=0), {}, "n_levels, got 0"),
        (grid(n_features=4), {}, "n_features must"),
        (grid(per_level_scale=-1), {}, "per_level_scale, got -1"),
        (grid(per_level_scale="1.5"), {}, "per_level_scale, got '1.5'"),
        (grid(n_levels=10**9), {}, r"2\*\*31 vertices"),
        (grid("DenseGrid", base_resolution=70000), {}, r"2\*\*32 values"),
        (part("SphericalHarmonics"), {}, "3 inputs, got 2"),
        (part("Empty"), {}, "no features"),
        (part("Composite"), {}, "nested, got None"),
        (composite({}, {}), {}, "only one"),
        (composite(part("Identity", 3)), {}, "need 3 inputs, but it has 2"),
        (composite({}, reduction="Mean"), {}, "unknown reduction 'Mean'"),
        (composite({}, part("Identity", 1), reduction="Sum"), {}, "equally many"),
        ({}, mlp("Transformer"), "unknown otype 'Transformer'"),
        ({}, mlp(output_activation="GELU"), "unknown output_activation 'GELU'"),
        ({}, mlp(n_neurons="64"), "n_neurons, got '64'"),
    ],
)
def test_a_wrong_configuration_is_named(encoding, network, message):
    with pytest.raises(ValueError, match=message):
        tcnn.NetworkWithInputEncoding(2, 1, encoding, network)


def test_wrong_arguments_are_named(device):
    module = field(device)
    for shape in (4, 3), (2,), (4, 5, 2):
        with pytest.raises(ValueError, match=rf"\(batch, 2\), got \({shape[0]},"):
            module(torch.zeros(shape, device=device))
    with pytest.raises(ValueError, match=f"is on meta, params on {device}"):
        module(torch.zeros(4, 2, device="meta"))
    module.params.data = module.params.data[1:]
    with pytest.raises(ValueError, match=r"\(568,\), got \(567,\)"):
        module(torch.zeros(4, 2, device=device))
    with pytest.raises(ValueError, match=r"dtype, got torch\.int32"):
        tcnn.Encoding(2, {}, dtype=torch.int32)
    with pytest.raises(ValueError, match="n_output_dims, got 0"):
        tcnn.Network(2, 0, {})
    with pytest.raises(TypeError, match="a dict"):
        tcnn.Encoding(2, "HashGrid")


def test_an_input_on_the_host_is_copied_to_the_gpu():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    module, x = field("cuda"), torch.rand(5, 2)
    with pytest.warns(UserWarning, match="copied to the GPU"):
        assert torch.equal(module(x), module(x.cuda()))
