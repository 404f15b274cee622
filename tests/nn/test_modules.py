"""Modules: allocation, evaluation, names, packing and training."""

import copy

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop, nn
from jitcore.backends import devices
from jitcore.opt import Adam, GradScaler

X = np.random.default_rng(0).uniform(-1, 1, (2, 37))


def mlp(tensor, **keywords):
    layers = nn.Linear(-1, 5), nn.ReLU(), nn.Linear(bias=False), nn.Tanh(), nn.Linear(-1, 3)
    net = nn.Sequential(*layers, **keywords).alloc(tensor, 2)
    net.layers[0].bias = tensor([0.1, 0.2, -0.3, 0.4, 0.5])
    return net


def in_numpy(net, x):
    A, a, B, C, c = (value.numpy().astype(float) for value in net.values())
    return C @ np.tanh(B @ np.maximum(A @ x + a[:, None], 0)) + c[:, None]


def inputs(flat):
    return nn.CoopVec(*map(flat, X))


class Residual(nn.Module):
    def __init__(self, gain):
        self.blocks = [nn.Linear(), nn.Linear()]
        self.gain = gain
        self._constant = gain * 0

    def __call__(self, x):
        return x + self.blocks[1](self.blocks[0](x)) * self.gain + self._constant


def test_it_has_the_names_of_coop():
    assert all(getattr(nn, name) is getattr(coop, name) for name in coop.__all__)


def test_alloc_infers_sizes_and_is_reproducible(t):
    net, again = mlp(t.TensorXf16, prefix="mlp"), mlp(t.TensorXf16)
    assert {key: value.shape for key, value in net.items()} == {
        "mlp.layers.0.weights": (5, 2),
        "mlp.layers.0.bias": (5,),
        "mlp.layers.2.weights": (5, 5),
        "mlp.layers.4.weights": (3, 5),
        "mlp.layers.4.bias": (3,),
    }
    assert all(np.array_equal(a, b) for a, b in zip(net.values(), again.values()))
    layer = nn.Linear(25, 16)
    weights, other = (layer.alloc(t.TensorXf, rng=jc.rng(seed=i)).weights.numpy() for i in (1, 2))
    assert layer.weights is None and not np.array_equal(weights, other)
    assert -0.25 <= weights.min() < -0.24 and 0.24 < weights.max() <= 0.25
    assert "  Linear(in_features=5, out_features=5, bias=False),\n  Tanh(),\n" in repr(net)


@pytest.mark.parametrize(("suffix", "tolerance"), [("f16", 5e-3), ("f", 1e-6)])
def test_packed_unpacked_and_tensor_evaluation_agree(t, suffix, tolerance):
    tensor = getattr(t, "TensorX" + suffix)
    net, x = mlp(tensor), inputs(jc.array_t(tensor))
    packed = nn.pack(net, layout="training")
    results = [net(x), packed(x), nn.unpack(packed)(x), net(tensor(X)), packed(tensor(X))]
    jc.eval(results)
    for y in results:
        np.testing.assert_allclose(y.numpy(), in_numpy(net, X), atol=tolerance)
    assert type(results[-1]) is tensor and net(tensor(X[:, 0])).shape == (3,)


def test_a_packed_module_has_one_parameter_which_is_replaced_in_all_views(t):
    net = nn.pack(mlp(t.TensorXf, prefix="mlp"))
    buffer = net["mlp.weights"]
    assert list(net) == ["mlp.weights"] and net.layers[4].bias.buffer is buffer
    net["mlp.weights"] = jc.ones(t.Float16, len(buffer))
    assert (buffer.numpy() != 1).all() and (net.layers[2].weights.numpy() == 1).all()


def test_parts_packed_separately_keep_their_own_buffers(t):
    a, b = (nn.pack(nn.Sequential(nn.Linear(2, 2)).alloc(t.TensorXf)) for _ in range(2))
    net = nn.Sequential(a, nn.ReLU(), b, nn.Linear(2, 2, bias=False).alloc(t.TensorXf))
    assert list(net) == ["layers.0.weights", "layers.2.weights", "layers.3.weights"]
    assert list(nn.pack(net)) == ["weights"]


def test_a_shared_layer_is_one_parameter_and_stays_shared(t):
    layer = nn.Linear(2, 2, bias=False).alloc(t.TensorXf)
    net = nn.Sequential(layer, copy.copy(layer))
    net.update({"layers.0.weights": 2 * np.eye(2)})
    packed = nn.pack(net)
    assert list(net) == ["layers.0.weights"]
    assert packed.layers[0].weights is packed.layers[1].weights
    np.testing.assert_allclose(packed(inputs(t.Float)).numpy(), 4 * X, rtol=1e-6)


def test_update_takes_the_keys_it_owns_or_nothing(t):
    net = nn.Linear(1, 2).alloc(t.TensorXf)
    before = net["bias"]
    net.update({"bias": t.TensorXf([1, 2]), "another": t.Float(3)})
    with pytest.raises(ValueError, match=r"'bias'.*\(2,\).*\(3,\)"):
        net.update(weights=np.full((2, 1), 9), bias=np.ones(3))
    assert list(net.bias.array) == [1, 2] and list(before.array) == [0, 0]
    assert abs(net.weights.numpy()).max() < 1


def test_a_subclass_is_allocated_listed_and_packed(t):
    net = nn.Sequential(Residual(t.Float(0.5)), nn.Linear(-1, 1)).alloc(t.TensorXf, 2)
    assert list(net)[2:5] == [
        "layers.0.blocks.1.weights",
        "layers.0.blocks.1.bias",
        "layers.0.gain",
    ]
    packed = nn.pack(net)
    assert list(packed) == ["weights", "layers.0.gain"]
    A, _, B, _, _, C, _ = (value.numpy() for value in net.values())
    np.testing.assert_allclose(packed(inputs(t.Float)).numpy(), C @ (X + B @ A @ X / 2), atol=1e-6)


def test_packing_leaves_the_tensors_of_element_wise_layers_alone(t):
    plain = nn.Sequential(nn.ScaleAdd(t.TensorXf([2, 3])), mlp(t.TensorXf))
    got = nn.pack(plain)(inputs(t.Float)).numpy()
    np.testing.assert_allclose(got, in_numpy(plain.layers[1], X * [[2], [3]]), atol=1e-6)


def test_a_ported_subclass_lists_only_its_declared_fields(t):
    class Ported(nn.Module):
        DRJIT_STRUCT = {"A": t.TensorXf}  # noqa: RUF012

        def __init__(self):
            self.A, self.fixed = t.TensorXf(np.eye(2)), t.TensorXf(np.eye(2))

    packed = nn.pack(Ported())
    assert list(packed) == ["weights"] and type(packed.fixed) is t.TensorXf


def test_gradients_reach_tensors_through_packing_and_copies_of_a_packed_module(t):
    plain, source = mlp(t.TensorXf), mlp(t.TensorXf)
    copied = jc.detach(nn.pack(plain))
    jc.enable_grad(plain, source, copied)
    for net in plain, nn.pack(source, layout="training"), copied:
        jc.backward(sum(net(inputs(t.Float))))
    nudged = copy.deepcopy(jc.detach(plain))
    nudged["layers.4.weights"] += 1
    want = (in_numpy(nudged, X) - in_numpy(plain, X)).sum()
    last = copied.layers[4].weights
    assert last.buffer is copied["weights"]
    for got in jc.grad(plain)["layers.4.weights"], source["layers.4.weights"].grad, last.grad:
        np.testing.assert_allclose(got.numpy().sum(), want, rtol=1e-4)


def test_a_module_passes_through_control_flow(t):
    plain = mlp(t.TensorXf)

    def body(net, x, i):
        return net, net(x)[:2], i + 1

    start = nn.pack(plain), inputs(t.Float), jc.arange(t.UInt32, X.shape[1]) % 2
    net, x, _ = jc.while_loop(start, lambda net, x, i: i < 2, body)
    once = in_numpy(plain, X)[:2]
    want = np.where(np.arange(X.shape[1]) % 2, once, in_numpy(plain, once)[:2])
    np.testing.assert_allclose(x.numpy(), want, atol=1e-6)
    assert list(net) == ["weights"]


def trainer(t, packed=True):
    grid = nn.HashGridEncoding(t.Float16, 2, n_levels=2, base_resolution=4, hashmap_size=32)
    layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 8), nn.Tanh(), nn.Linear(-1, 1)
    net = nn.Sequential(*layers, nn.Cast(t.Float)).alloc(t.TensorXf16)
    net = nn.pack(net, layout="training") if packed else net
    opt, scaler = Adam(0.03, net), GradScaler(16)
    x, y = (t.Float(row / 2 + 0.5) for row in X)

    def step():
        net.update(opt)
        loss = jc.mean(jc.square(net(nn.CoopVec(x, y))[0] - x * y))
        jc.backward(scaler.scale(loss))
        scaler.step(opt)
        return loss

    return step


@pytest.mark.parametrize("packed", [True, False])
def test_training_converges_and_freezes(t, packed):
    plain, frozen = trainer(t, packed), jc.freeze(trainer(t, packed))
    losses = np.array([(plain().item(), frozen().item()) for _ in range(40)])
    assert losses[-1].max() < losses[0].min() / 30 and frozen.n_recordings <= 3
    np.testing.assert_allclose(*losses[:8].T, rtol=0.02)


def test_forward_backward_and_loss_are_one_kernel(t, launches):
    step = trainer(t)
    step().item()
    launches()
    step().item()
    sizes = [kernel["size"] for kernel in launches()]
    assert sizes.count(X.shape[1]) == 1 and len(sizes) <= 7


@pytest.mark.parametrize("frozen", [False, True])
def test_memory_is_flat(native, frozen):
    step, used = jc.freeze(trainer(native), enabled=frozen), []
    for _ in range(40):
        step()
        used.append(sum(device.pool.used for device in devices.started.values()))
    assert max(used[20:]) <= max(used[:20])


def test_a_wide_layer_takes_a_tensor_in_one_matrix_product(t, launches):
    layer, x = nn.Linear(784, 300).alloc(t.TensorXf), np.resize(X, (784, 2, 5))
    layer.bias = t.TensorXf(np.arange(300))
    want = np.tensordot(layer.weights.numpy(), x, 1) + np.arange(300)[:, None, None]
    launches()
    np.testing.assert_allclose(layer(t.TensorXf(x)).numpy(), want, atol=1e-3)
    assert len(launches()) == 1
    jc.enable_grad(layer.weights)
    jc.backward(layer(t.TensorXf(x)))
    np.testing.assert_allclose(layer.weights.grad.numpy()[7], x.sum((1, 2)), atol=1e-5)


def test_mistakes_are_named(t):
    net, x = nn.Linear(3, 2).alloc(t.TensorXf), inputs(t.Float)
    for error, message, mistake in [
        (RuntimeError, "alloc", lambda: nn.Linear(2, 2)(x)),
        (ValueError, "input size", lambda: nn.Sequential(nn.Linear(-1, 2)).alloc(t.TensorXf)),
        (TypeError, "tensor type.*Float32", lambda: net.alloc(t.Float)),
        (TypeError, "CoopVec.*Array3f", lambda: net(t.Array3f(1))),
        (ValueError, "3 elements, got 2", lambda: net(x)),
        (TypeError, "without weights.*alloc", lambda: nn.pack(nn.Linear(2, 2))),
        (TypeError, r"jitcore\.rng", lambda: net.alloc(t.TensorXf, rng=np.random.default_rng())),
        (TypeError, "ReLU", lambda: nn.Sequential(nn.ReLU)),
        (ValueError, "positive", lambda: nn.Linear(2, 0)),
        (KeyError, "'weight', only.*'weights'", lambda: net.__setitem__("weight", x)),
        (TypeError, "delete", lambda: net.pop("bias")),
    ]:
        with pytest.raises(error, match=message):
            mistake()


class Gained(nn.Module):
    def __init__(self, t, grid):
        self.parts, self.linear = [grid, grid, t.Float(1)], nn.Linear(-1, 1)


def test_networks_from_one_description_share_nothing(t):
    grid = nn.HashGridEncoding(t.Float, 1, n_levels=1)
    description, table = Gained(t, grid), grid.params.numpy()
    first = description.alloc(t.TensorXf)
    first.update({key: value + 1 for key, value in first.items()})
    second = description.alloc(t.TensorXf)
    third = second.alloc(t.TensorXf)
    third.update({key: value + 2 for key, value in third.items()})
    assert first.parts[0] is grid and second.parts[0] is second.parts[1]
    assert [net.parts[2].item() for net in (first, second, third)] == [2, 1, 3]
    np.testing.assert_array_equal(second.parts[0].params, table)
