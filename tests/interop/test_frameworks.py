"""PyTorch and JAX: exchanging arrays, and `wrap`."""

from dataclasses import dataclass

import numpy as np
import pytest

import jitcore as jc
from jitcore import nn


@dataclass
class Pair:
    a: object
    b: object


def test_torch_shares_memory_both_ways(on, torch):
    x = jc.arange(on.Float, 4) * 2
    tensor = x.torch()
    assert tensor.device.type == on.device and tensor.data_ptr() == x.torch().data_ptr()
    x[0] = 5
    assert (list(x), tensor.tolist()) == ([5, 2, 4, 6], [0, 2, 4, 6])
    owner = torch.arange(6.0, device=on.device).reshape(2, 3)
    shared = jc.from_dlpack(owner)
    assert type(shared) is on.TensorXf and shared.torch().data_ptr() == owner.data_ptr()
    shared[0, 0] = 9
    assert shared.numpy()[0].tolist() == [9, 1, 2] and owner[0].tolist() == [0, 1, 2]
    assert on.Array3f([1, 2], 3, 4).torch().tolist() == [[1, 2], [3, 3], [4, 4]]
    assert on.Float().torch().shape == (0,) and on.TensorXf(2).torch().shape == ()
    assert on.Bool(True, False).torch().tolist() == [True, False]


@pytest.mark.parametrize(
    "name, suffix", [("bfloat16", "bf16"), ("int16", "i16"), ("uint16", "u16")]
)
def test_torch_shares_elements_of_16_bits(on, torch, name, suffix):
    owner = torch.arange(6, device=on.device).reshape(2, 3).to(getattr(torch, name))
    shared, kind = jc.from_dlpack(owner, copy=False), getattr(on, f"TensorX{suffix}")
    assert type(shared) is kind and shared.torch().data_ptr() == owner.data_ptr()
    for result in shared.T * 2, jc.from_dlpack(owner.T) * 2, kind(owner.T) * 2:
        tensor = result.torch()
        assert tensor.dtype == owner.dtype and tensor.tolist() == [[0, 6], [2, 8], [4, 10]]
    assert torch.from_dlpack(shared.__dlpack__(dl_device=(1, 0))).dtype == owner.dtype


def test_bfloat16_derivatives_and_weights_cross_to_torch(on, torch, tmp_path):
    from safetensors.torch import load_file, save_file

    x = torch.tensor([1, 3], dtype=torch.bfloat16, device=on.device, requires_grad=True)
    jc.wrap("torch", "jitcore")(jc.square)(x).sum().backward()
    assert x.grad.dtype == torch.bfloat16 and x.grad.tolist() == [2, 6]
    theirs, path = torch.nn.Linear(2, 3).bfloat16(), tmp_path / "layer.safetensors"
    save_file(theirs.state_dict(), path)
    for kind in on.TensorXf, on.TensorXbf16:
        nn.Linear(2, 3).alloc(kind).load(path).save(tmp_path / "ours.safetensors")
        weights = load_file(tmp_path / "ours.safetensors")["weights"]
        assert weights.tolist() == theirs.weight.tolist()
    assert weights.dtype == torch.bfloat16


def test_constructors_copy_torch_tensors_of_any_layout_and_type(on, torch):
    grid = torch.arange(12.0, device=on.device).reshape(3, 4)
    sources = [grid, grid.T, grid[1:, ::2], grid.ravel()[1:], grid[1, 1], grid[:0], grid > 3]
    sources += [grid[0].expand(2, 4), grid.short().T, grid.bfloat16(), grid.double(), grid.long()]
    sources += [grid.clone().requires_grad_(), grid.cpu()]
    expected = [source.detach().float().cpu().numpy().copy() for source in sources]
    tensors = [on.TensorXf(source) for source in sources]
    others = on.Int32(grid[:, 1]), on.Array3f(grid), on.Array4f(grid, flip_axes=True)
    others += on.Complex2f(grid[0] * 1j), jc.llvm.TensorXf(grid.T)
    grid.zero_()
    for tensor, values in zip(tensors, expected):
        np.testing.assert_array_equal(tensor.numpy(), values, strict=True)
    grid = expected[0]
    for array, values in zip(others, (grid[:, 1], grid, grid.T, grid[0] * 1j, grid.T)):
        np.testing.assert_array_equal(array.numpy(), values)
    with pytest.raises(TypeError, match=r"\(2, 2\)"):
        on.Float(torch.ones(2, 2, device=on.device))


def test_a_torch_function_is_differentiable_in_both_modes(on, torch):
    @jc.wrap("jitcore", "torch")
    def function(pair, index, power=2):
        return {"y": pair.a**power * pair.b.sum(0), "picked": pair.a[index], "at": pair.a.argmax()}

    def run():
        x, v = on.Float(1, 2), on.Array2f([1, 2], [3, 3])
        jc.enable_grad(x, v)
        return x, v, function(Pair(x, v), on.Int64(1, 1, 0), power=3)

    x, v, result = run()
    assert type(result["y"]) is on.TensorXf and result["at"].item() == 1
    jc.backward([result["y"], result["picked"]])
    assert list(x.grad) == [13, 62] and v.grad.numpy().tolist() == [[1, 8], [1, 8]]
    x, v, result = run()
    jc.forward(x)
    assert list(result["y"].grad.array) == [12, 60] and list(result["picked"].grad.array) == [1] * 3


def test_parameters_that_a_wrapped_function_captures_get_their_gradients(on, torch):
    theirs, ours = torch.ones(2, device=on.device, requires_grad=True), on.TensorXf([1, 1])
    jc.backward(jc.wrap("jitcore", "torch")(lambda x: x * theirs)(on.Float(2, 3)))
    jc.enable_grad(ours)
    jc.wrap("torch", "jitcore")(lambda x: x * ours)(theirs.detach() * 4).sum().backward()
    assert theirs.grad.tolist() == [2, 3] and list(ours.grad.array) == [4, 4]


def test_a_network_and_a_loop_inside_a_torch_graph(on, torch):
    weights = torch.linspace(-1, 1, 6, device=on.device).reshape(3, 2).requires_grad_()
    points = torch.linspace(0, 1, 10, device=on.device).reshape(2, 5)

    @jc.wrap("torch", "jitcore")
    def function(weights, points):
        y = nn.matvec(weights, nn.CoopVec(points))[1]
        return jc.while_loop((on.UInt32(0), y), lambda i, y: i < 2, lambda i, y: (i + 1, y * y),
                             max_iterations=2)[1]  # fmt: skip

    (found,) = torch.autograd.grad(function(weights, points).sum(), weights)
    (expected,) = torch.autograd.grad(((weights[1, :, None] * points).sum(0) ** 4).sum(), weights)
    assert torch.allclose(found, expected, atol=1e-6)


def test_wrap_names_the_directions_that_it_has():
    assert jc.wrap("drjit", jc)(len) is len
    with pytest.raises(ValueError, match="'jax', 'jitcore'"):
        jc.wrap("jax", "jitcore")


def test_jax_arrays_cross_both_ways(native, jax):
    grid = jax.numpy.arange(6.0).reshape(2, 3)
    for tensor in (
        jc.from_dlpack(grid),
        native.TensorXf(grid),
        native.TensorXf(grid.astype("bfloat16")),
    ):
        assert type(tensor) is native.TensorXf
        assert (tensor + 1).jax().tolist() == [[1, 2, 3], [4, 5, 6]]
    for name in "bfloat16", "int16", "uint16":
        doubled = (jc.from_dlpack(grid.astype(name), copy=False) * 2).jax()
        assert doubled.dtype.name == name and doubled.tolist() == (grid * 2).tolist()
        doubled.delete()
    x = native.Float(1, 2)
    exported = x.jax()
    x[0] = 5
    assert list(x) == [5, 2] and exported.tolist() == [1, 2]
    exported.delete()


def test_a_jax_function_is_differentiable_in_both_modes(native, jax):
    function = jc.wrap("jitcore", jax)(jax.jit(lambda x, n: (n + 1, x**3 * n)))
    for mode in "forward", "backward":
        x = native.Float(1, 2)
        jc.enable_grad(x)
        count, y = function(x, native.Int32(2))
        jc.forward(x) if mode == "forward" else jc.backward(y)
        assert list(y.grad.array if mode == "forward" else x.grad) == [6, 24] and count.item() == 3


def test_torch_tensors_are_indices_and_keep_their_type(t, torch):
    x = t.TensorXf([[1, 2], [3, 4]])
    assert x[torch.tensor([1])].numpy().tolist() == [[3, 4]]
    assert x[:, torch.tensor([True, False])].numpy().tolist() == [[1], [3]]
    assert list(jc.concat([t.Int(1), torch.tensor([2**40])])) == [1, 2**40]


def test_inference_mode_gives_no_derivative_of_zero(on, torch):
    square, x = jc.wrap("jitcore", "torch")(torch.square), on.Float(1, 2)
    jc.enable_grad(x)
    y = square(x)
    with torch.inference_mode():
        jc.forward(x)
        z = square(x)
    assert list(y.grad) == [2, 4] and z.numpy().tolist() == [1, 4]
    with pytest.raises(RuntimeError, match="inference mode"):
        jc.backward(z)
