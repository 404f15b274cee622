"""An optimizer and its networks: every way of writing the loop trains alike, or is refused."""

import collections
import copy
import pickle
import types

import numpy as np
import pytest

import jitcore as jc
from jitcore import llvm as cpu
from jitcore import nn
from jitcore.opt import SGD, Adam

either = pytest.mark.parametrize("frozen", [False, True])


def field(t=cpu, seed=0, half=False, **keywords):
    tensor, rng = t.TensorXf16 if half else t.TensorXf, jc.rng(seed=seed)
    grid = nn.HashGridEncoding(tensor, 1, n_levels=1, base_resolution=4, init_scale=0.5, rng=rng)
    layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 1), nn.Cast(t.Float)
    return nn.Sequential(*layers, **keywords).alloc(tensor, rng=rng)


def predict(net, t=cpu):
    return net(nn.CoopVec(t.Float(0.2, 0.7)))[0]


def outputs(net, t=cpu):
    return predict(net, t).numpy()


def step(net, opt, t=cpu):
    jc.backward(jc.sum(jc.square(predict(net, t) - 1)))
    opt.step()


def train(net, opt, steps=4, frozen=False, t=cpu):
    function = jc.freeze(step, enabled=frozen)
    for _ in range(steps):
        function(net, opt, t)
    return outputs(net, t)


def by_hand(net, steps=4):
    """Descent with momentum, without an optimizer."""
    net = copy.deepcopy(net)
    velocity = dict.fromkeys(net, 0)
    for _ in range(steps):
        jc.enable_grad(net)
        jc.backward(jc.sum(jc.square(predict(net) - 1)))
        velocity = {key: 0.5 * velocity[key] + x.grad.numpy() for key, x in net.items()}
        net.update({key: x.numpy() - 0.05 * velocity[key] for key, x in net.items()})
    return outputs(net)


def sgd(params=None):
    return SGD(0.05, params, momentum=0.5)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@either
@pytest.mark.parametrize("packed", [False, True])
def test_a_step_alone_trains_a_network(t, packed, frozen):
    net = nn.pack(field(t)) if packed else field(t)
    close(train(net, sgd(net), frozen=frozen, t=t), by_hand(field()))


@either
@pytest.mark.parametrize(
    ("make", "when"),
    [(dict, "after"), (lambda net: {"a": net}, "before"), (copy.deepcopy, "once")],
)
def test_update_may_come_at_any_time(make, when, frozen):
    net = nn.pack(field())
    want, opt = by_hand(net), sgd(make(net))
    net.update(opt)

    @jc.freeze(enabled=frozen)
    def iterate():
        if when == "before":
            net.update(opt)
        step(net, opt)
        if when == "after":
            net.update(opt)

    for _ in range(4):
        iterate()
    close(outputs(net), want)
    assert iterate.n_recordings == frozen


@pytest.mark.parametrize("fetches", [False, True])
def test_arrays_that_are_given_one_by_one_train_their_modules(fetches):
    net, opt = field(), sgd()
    want, grid = by_hand(net), net.layers[0].encoding
    opt["grid"] = grid.params
    opt.update(w=net.layers[1].weights, b=net.layers[1].bias)
    for _ in range(4):
        if fetches:
            grid.set_params(opt["grid"])
            net.layers[1].bias = opt["b"]
        step(net, opt)
    close(outputs(net), want)


def test_a_frozen_step_that_names_the_optimizer_alone_reaches_the_network():
    net = nn.pack(field())
    want, opt = by_hand(net), sgd(net)
    advance = jc.freeze(lambda: opt.step())
    for _ in range(4):
        jc.backward(jc.sum(jc.square(predict(net) - 1)))
        advance()
    close(outputs(net), want)
    assert advance.n_recordings == 1


@either
@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize("earlier", [0, 2])
def test_packing_after_the_optimizer_was_made_keeps_the_momentum(earlier, updates, frozen):
    net = field()
    want, opt = by_hand(net, earlier + 3), sgd(net)
    train(net, opt, earlier)
    net = nn.pack(net)
    if updates:
        net.update(opt)
    close(train(net, opt, 3, frozen), want)
    assert sorted(opt) == sorted(net)


def test_a_packed_copy_follows_by_hand_while_its_source_is_in_use():
    net = field()
    want, opt = by_hand(net), sgd(net)
    packed = nn.pack(net)
    for _ in range(2):
        packed.update(opt)
        step(packed, opt)
        step(nn.pack(net), opt)
    close(outputs(net), want)
    with pytest.raises(RuntimeError, match="cleared"):
        step(packed, opt)


def test_two_networks_need_names_or_prefixes():
    a, b = field(seed=1), field(seed=2)
    want, opt = [by_hand(a), by_hand(b)], sgd(a)
    with pytest.raises(ValueError, match="another network"):
        opt.update(b)
    opt.update(second=b)
    for _ in range(4):
        b.update(opt)
        jc.backward(sum(jc.sum(jc.square(predict(net) - 1)) for net in (a, b)))
        opt.step()
    close([outputs(a), outputs(b)], want)


def test_a_grid_that_two_networks_share_is_one_parameter():
    a = field(prefix="a")
    b = nn.Sequential(a.layers[0], nn.Linear(-1, 1), prefix="b").alloc(cpu.TensorXf)
    opt = sgd([a, b])
    train(b, opt)
    assert len(opt) == 5 and b["b.layers.0.encoding.data"] is opt["a.layers.0.encoding.data"]


def test_snapshots_and_other_networks_stay_as_they_were():
    net, target = nn.pack(field()), nn.pack(field(seed=1))
    opt, before = sgd(net), outputs(net)
    best, fetched = dict(net), dict(opt)
    target.update(opt)
    for snapshot in best, fetched, target:
        train(net, opt)
        opt.reset()
        net.update(snapshot)
        close(outputs(net), before)
        close(train(net, opt), by_hand(field()))
    close(outputs(target), before)


def assign_attributes(net, source):
    net.layers[0].encoding.params = source.layers[0].data
    net.layers[1].weights = source.layers[1].weights
    net.layers[1].bias *= 0


@either
@pytest.mark.parametrize("then_update", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda net, source, path: net.load(path),
        lambda net, source, path: net.update(nn.pack(source)),
        lambda net, source, path: net.update({k: x * 0 + source[k] for k, x in net.items()}),
        lambda net, source, path: assign_attributes(net, source),
    ],
)
def test_training_goes_on_from_new_weights(tmp_path, change, then_update, frozen):
    net, source = field(), field(seed=1)
    opt, function = SGD(0.05, net), jc.freeze(step, enabled=frozen)
    source.save(tmp_path / "net")
    for _ in range(3):
        function(net, opt)
    change(net, source, tmp_path / "net")
    if then_update:
        net.update(opt)
    function(net, opt)
    close(outputs(net), by_hand(source, 1))


def test_the_float32_copy_follows_new_weights_and_survives_a_swap(t):
    net = nn.Linear(1, 1, bias=False).alloc(t.TensorXf16)
    opt = SGD(1e-4, net)
    net.update(weights=[[1]])
    for _ in range(20):
        kept = dict(net)
        net.update(weights=[[7]])
        net.update(kept)
        jc.backward(net(nn.CoopVec(t.Float16(1))))
        opt.step()
    assert net.weights.item() == np.float16(0.998)


def test_what_is_computed_from_the_optimizer_stands_in_for_one_step():
    net = nn.Linear(1, 1, bias=False).alloc(cpu.TensorXf)
    net.update(weights=[[1]])
    opt = SGD(0.25, net)
    for _ in range(2):
        net.update({key: 2 * opt[key] for key in net})
        jc.backward(net(nn.CoopVec(cpu.Float(1))))
        opt.step()
    assert opt["weights"].item() == 0


def test_an_optimizer_of_a_wider_type_serves_copies():
    net = nn.pack(field(half=True))
    opt = sgd({key: cpu.Float(x) for key, x in net.items()})
    for _ in range(4):
        net.update(opt)
        step(net, opt)
    net.update(opt)
    np.testing.assert_allclose(outputs(net), by_hand(field()), atol=5e-3)


def test_optimizers_take_turns_and_a_disabled_layer_stays():
    net = field()
    want, both = by_hand(net, 1), [SGD(0.05, net), SGD(0.0, net)]
    for opt in both:
        step(net, opt)
    close(outputs(net), want)
    opt.lr = 0.05
    jc.disable_grad(net.layers[1])
    bias = net.layers[1].bias.item()
    assert (train(net, opt) != want).all() and net.layers[1].bias.item() == bias


@either
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("how", ["together", "reversed", "apart"])
def test_copies_train_on_their_own(clone, how, frozen):
    net = nn.pack(field())
    want, opt = by_hand(net, 5), sgd(net)
    before = train(net, opt, 2)
    if how == "apart":
        twins = clone(net), clone(opt)
        twins[0].update(twins[1])
    else:
        twins = clone((net, opt)) if how == "together" else clone((opt, net))[::-1]
    close(train(*twins, 3, frozen), want)
    close(outputs(net), before)
    close(train(net, opt, 3), want)


@either
def test_a_loss_from_a_stale_array_is_refused(frozen):
    opt = sgd({"x": cpu.Float(1), "y": cpu.Float(1)})
    x = opt["x"]

    @jc.freeze(enabled=frozen)
    def iterate():
        jc.backward(x * opt["y"])
        opt.step()

    iterate()
    with pytest.raises(RuntimeError, match="'x' has no gradient"):
        iterate()


def test_a_second_network_that_was_served_once_is_refused():
    net, other = field(), field()
    other.update(opt := sgd(net))
    step(other, opt)
    with pytest.raises(RuntimeError, match="has no gradient"):
        step(other, opt)


def test_keys_that_miss_by_mistake_are_refused():
    net = field()
    before, weights = outputs(net), {key: x + 1 for key, x in net.items()}
    typo = {key.replace("bias", "bais"): x for key, x in weights.items()}
    for wrong in (
        typo,
        {"other": 1},
        dict(nn.pack(net)),
        field(prefix="a"),
        sgd(),
        sgd({"x": cpu.Float(1)}),
    ):
        with pytest.raises(ValueError, match="no parameters"):
            net.update(wrong)
    close(outputs(net), before)
    with pytest.raises(ValueError, match="alloc"):
        sgd(nn.Sequential(net.layers[0], nn.Linear(2, 1)))
    net.update({"1.weight": np.zeros((1, 2)), "1.bias": [3], "epoch": 1})
    close(outputs(net), [3, 3])


class Box:
    def __init__(self, value):
        self.value, self._fixed = value, value + 0


class Everywhere(nn.Module):
    def __init__(self):
        one = cpu.Float(1)
        self.queue, self.pair = collections.deque([one + 0]), (1, (one + 0,))
        self.space, self.box = types.SimpleNamespace(x=one + 0), Box(cpu.TensorXf([1]))
        self.texture = cpu.Texture1f(cpu.TensorXf([[1]]))
        self.tied = [one + 0] * 2
        self._alias = self.tied[0]

    def __call__(self):
        direct = self.queue[0], self.pair[1][0], self.space.x, self.box.value.array
        return sum(direct) + self.texture.eval(cpu.Float(0.5))[0] + (self.tied[1] + self._alias) / 2


@either
def test_parameters_are_trained_wherever_they_are_held(frozen):
    net = jc.copy(Everywhere())
    assert list(net) == ["queue.0", "pair.1.0", "space.x", "box.value", "texture", "tied.0"]
    opt, before = SGD(0.25, net), dict(net)

    @jc.freeze(enabled=frozen)
    def iterate():
        jc.backward(net())
        opt.step()

    for _ in range(3):
        iterate()
    assert [(before[key].item(), x.item()) for key, x in net.items()] == [(1, 0.25)] * 6


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_tied_layers_pass_through_a_loop_and_train(mode):
    layer = nn.Linear(1, 1, bias=False).alloc(cpu.TensorXf)
    layer.update(weights=[[2]])
    opt = SGD(1, net := nn.Sequential(layer, layer))
    state = cpu.UInt32(0, 1), nn.CoopVec(cpu.Float(1, 1)), net
    _, y, _ = jc.while_loop(
        state,
        lambda i, *_: i < 2,
        lambda i, y, net: (i + 1, net(y), net),
        mode=mode,
        max_iterations=2,
    )
    jc.backward(y)
    opt.step()
    assert y.numpy().tolist() == [[16, 4]] and layer.weights.item() == 2 - 32 - 4


def test_masks_and_rates_broadcast_as_tensors_do(t):
    shapes = {"square": (3, 3), "wide": (3, 2), "rows": (3,)}
    opt = Adam(1.0, {key: jc.zeros(t.TensorXf, shape) for key, shape in shapes.items()})
    opt.set_learning_rate(wide=t.TensorXf([1, 2]))
    jc.set_grad(dict(opt), -1)
    for wrong in t.Bool(True, False, True), jc.ones(t.TensorXb, (2, 3)), np.ones((9, 1), bool):
        with pytest.raises(ValueError, match="mask of shape"):
            opt.step(active=wrong)
    opt.step(active=np.array([[True], [False], [True]]))
    for key, want in {"square": [1, 1, 1], "wide": [1, 2], "rows": 1}.items():
        close(opt[key], np.multiply.outer([1, 0, 1], want))
    nested = Adam(1.0, {"p": jc.zeros(t.Array2f, 3)})
    jc.set_grad(nested["p"], -1)
    nested.step(active=t.TensorXb([[False], [True]]))
    close(nested["p"].numpy(), [[0] * 3, [1] * 3])


def test_a_network_may_be_packed_again_or_get_another_layer():
    net = nn.pack(field())
    opt = SGD(0.05, net)
    net = nn.pack(net, layout="training")
    net.update(opt)
    close(train(net, opt, 1), by_hand(field(), 1))
    opt = sgd(net := field())
    net.layers = (net.layers[0], *field(seed=1).layers[1:])
    want = by_hand(net)
    opt.update(net)
    close(train(net, opt), want)


def test_the_copies_in_a_loop_need_an_update():
    def body(i, net, opt):
        step(net, opt)
        return i + 1, net, opt

    state = cpu.UInt32(0), (net := field()), sgd(net)
    with pytest.raises(RuntimeError, match=r"net.update\(opt\)"):
        jc.while_loop(state, lambda i, *_: i < 3, body, mode="evaluated")
