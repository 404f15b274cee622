"""Weights in safetensors files."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jitcore as jc
from jitcore import nn

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def network(tensor, seed=0, packed=True):
    rng = jc.rng(seed=seed)
    grid = nn.HashGridEncoding(
        tensor, 2, n_levels=2, base_resolution=2, hashmap_size=8, init_scale=1, rng=rng
    )
    layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 1), nn.Linear(-1, 9, bias=False)
    net = nn.Sequential(*layers, nn.Linear(-1, 2)).alloc(tensor, rng=rng)
    net["layers.3.bias"] = [seed, 0.5]
    return nn.pack(net, layout="training") if packed else net


def contents(net):
    return {key: value.numpy().tolist() for key, value in net.items()}


def test_a_packed_module_is_stored_as_the_unpacked_one(t, tmp_path):
    network(t.TensorXf16).save(path := tmp_path / "net.safetensors")
    stored = load_file(path)
    assert {key: x.tolist() for key, x in stored.items()} == contents(
        network(t.TensorXf16, 0, False)
    )
    assert {x.dtype.name for x in stored.values()} == {"float16"}
    with safe_open(path, "np") as file:
        assert file.metadata() == {"jitcore.format_version": "1"}


@pytest.mark.parametrize("packed", [False, True])
def test_weights_move_between_back_ends_and_layouts(t, tmp_path, packed):
    network(jc.llvm.TensorXf16, 1, not packed).save(path := str(tmp_path / "net.safetensors"))
    net = network(t.TensorXf16, 2, packed)
    jc.enable_grad(net)
    assert net.load(path) is net and contents(net) == contents(network(t.TensorXf16, 1, packed))
    assert all(jc.grad_enabled(x) and jc.backend_v(x) is t.backend for x in net.values())


def test_loading_a_layer_leaves_the_rest_of_its_buffer_alone(t, tmp_path):
    network(t.TensorXf, 1).layers[3].save(tmp_path / "layer")
    net = network(t.TensorXf, 2)
    before = net.layers[2].weights.numpy()
    net.layers[3].load(tmp_path / "layer")
    assert net.layers[3].bias.numpy().tolist() == [[1], [0.5]]
    assert np.array_equal(net.layers[2].weights.numpy(), before)


def test_a_file_of_version_1_means_the_same_for_ever(t):
    net = network(t.TensorXf).load(VERSION_1)
    got = net(nn.CoopVec(t.Float(0.2, 0.9), t.Float(0.6, 0.1))).numpy()
    np.testing.assert_allclose(got, [[3.184917, 3.031614], [0.620521, 0.520605]], rtol=1e-4)


def test_a_file_as_pytorch_writes_it(t, tmp_path):
    A, b, B = np.arange(6, dtype="f").reshape(3, 2), np.ones(3, "f"), np.ones((1, 3), "f")
    save_file({"0.weight": A, "0.bias": b, "2.weight": B}, tmp_path / "pt", {"format": "pt"})
    net = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1, bias=False))
    net = nn.pack(net.alloc(t.TensorXf16)).load(tmp_path / "pt")
    assert net(nn.CoopVec(t.Float16(1), 2))[0].item() == (B @ (A @ [1, 2] + b)).item()


@pytest.mark.parametrize(
    ("changes", "version", "message"),
    [
        ({}, "3", "version 3.*Upgrade"),
        ({"layers.3.bias": None}, "1", r"lacks \['layers.3.bias'\]"),
        ({"stray": np.zeros(1)}, "1", r"extra \['stray'\]"),
        ({"layers.3.weights": np.zeros((9, 2))}, "1", r"layers.3.weights.*\(9, 2\).*\(2, 9\)"),
        ({"layers.3.bias": np.array([1e6, 0])}, "1", "too large for float16"),
        ({"layers.3.bias": np.array([1, 0])}, "1", "is I64"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(t, tmp_path, changes, version, message):
    tensors = {key: x for key, x in (load_file(VERSION_1) | changes).items() if x is not None}
    save_file(tensors, tmp_path / "bad", {"jitcore.format_version": version})
    net = network(t.TensorXf16)
    before = contents(net)
    with pytest.raises(ValueError, match=message):
        net.load(tmp_path / "bad")
    assert contents(net) == before


def test_broken_and_missing_files(t, tmp_path):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-3])
    net = network(t.TensorXf)
    with pytest.raises(ValueError, match="cut is not a valid safetensors file"):
        net.load(tmp_path / "cut")
    for action in net.load, net.save:
        with pytest.raises(FileNotFoundError, match="nowhere"):
            action(tmp_path / "nowhere" / "net")
    with pytest.raises(ValueError, match="alloc"):
        nn.Linear(2, 2).save(tmp_path / "empty")


def test_a_failed_save_keeps_the_old_file(t, tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    (path := tmp_path / "net").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        network(t.TensorXf).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


class Holder(nn.Module):
    def __init__(self, value):
        self.value = value


def test_parameters_of_every_kind_come_back(t, tmp_path):
    path = tmp_path / "net.safetensors"
    for kind in t.Complex2f, t.Quaternion4f, t.Matrix2f, t.Array3f:
        saved = Holder(jc.ones(kind, 2) * t.Float(3, 4))
        saved.save(path)
        assert contents(Holder(jc.zeros(kind, 2)).load(path)) == contents(saved)
    nn.pack(Holder(t.TensorXf([[1], [2]]))).save(path)
    assert contents(Holder(jc.zeros(t.TensorXf, (2, 1))).load(path)) == {"value": [[1], [2]]}


def belongings(t, n):
    holder = Holder(t.Float(n))
    holder.order, holder.mask = t.Array2u(n, [1, 2]), t.TensorXb([[n > 0, True]])
    holder.texture, holder.host = t.Texture1f(t.TensorXf([[n]])), np.full(2, n)
    holder.queue, holder.vector = collections.deque([t.Float(n)]), nn.CoopVec(t.Float(n), 1)
    holder.rng, holder._features = jc.rng(seed=n), jc.arange(t.Float, n + 1)
    return holder


def summary(t, x):
    arrays = x.order, x.mask, x.texture.tensor(), x.queue[0], x.vector, x._features
    drawn = x.rng.clone().random(t.Float, 1)
    return [array.numpy().tolist() for array in (x.value, *arrays, drawn)] + x.host.tolist()


def test_all_that_a_module_holds_comes_back_and_version_1_lacks_it(t, tmp_path):
    belongings(t, 3).save(path := tmp_path / "net")
    loaded = belongings(t, 0).load(path)
    assert summary(t, loaded) == summary(t, belongings(t, 3))
    save_file({"value": np.float32([5])}, path, {"jitcore.format_version": "1"})
    assert summary(t, loaded.load(path)) == [[5], *summary(t, belongings(t, 3))[1:]]
    save_file({"value": np.float32([5])}, path, {"jitcore.format_version": "2"})
    with pytest.raises(ValueError, match=r"lacks.*'order'"):
        loaded.load(path)
    with pytest.raises(TypeError, match="cannot store 'value'"):
        Holder(np.array(["text"])).save(path)


@pytest.mark.skipif(os.name != "posix", reason="other systems have no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_and_nothing_is_more_open(tmp_path, monkeypatch, mode):
    (path := tmp_path / "net").touch()
    path.chmod(mode)
    seen, chmod = [], os.chmod
    monkeypatch.setattr(
        os, "chmod", lambda p, *a, **k: (seen.append(os.stat(p)), chmod(p, *a, **k))
    )
    Holder(jc.llvm.Float(1)).save(path)
    assert [status.st_mode & 0o777 for status in (*seen, path.stat())] == [0o600, mode]
