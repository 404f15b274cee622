"""Pickles and deep copies. Each `version_*.pickle` holds `objects`, and stays for ever."""

import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import jitcore as jc
from jitcore import nn, opt, pickling


class Scaled(nn.Module):
    def __init__(self, factor):
        self.factor, self._cache = factor, lambda: None

    def __getstate__(self):
        return {"factor": self.factor}


def step(t, net, optimizer):
    net.update(optimizer)
    jc.backward(jc.square(net(nn.CoopVec(t.Float(0.1, 0.7)))[0] - 1))
    optimizer.step()


def objects(t):
    grid = nn.HashGridEncoding(t.Float, 1, n_levels=1, base_resolution=4, init_scale=1)
    layers = nn.HashEncodingLayer(grid), nn.Cast(t.Float), nn.Linear(-1, 2), nn.LeakyReLU(0.5)
    net = nn.pack(nn.Sequential(*layers).alloc(t.TensorXf, 1), layout="training")
    optimizer, rng, pcg = opt.Adam(0.1, net), jc.rng(seed=3), t.PCG32(2)
    optimizer["half"] = t.Array2f16(1, [2, 3])
    step(t, net, optimizer)
    rng.random(t.Float, 2), pcg.next_uint32()
    x, scaler = t.Float(1, 2), opt.GradScaler(8)
    scaler.scale(x)
    texels = t.TensorXf([[1], [3]])
    return {
        "arrays": [
            *(x + 1, t.Bool(True, False), t.UInt64(2**63), t.Float16(), jc.zeros(t.Int8, 3)),
            *(t.TensorXf16([[1, 2]]), t.TensorXi(3), t.Array3f(x, 2, 3), t.ArrayXu(1, 2)),
            *(t.Matrix2f(x, 2, 3, 4), t.Matrix2f(x) > 1, t.Complex2f(x, 1), t.Quaternion4f(x)),
            *(nn.CoopVec(x, 3), x[x > 1]),
        ],
        "views": [*nn.pack(texels, texels * 2), nn.view(t.TensorXf(np.eye(3)))[1:, ::2].T],
        "generators": (rng, jc.rng(seed=4), pcg),
        "texture": t.Texture1f(texels, wrap_mode=jc.WrapMode.Repeat),
        "training": (net, optimizer, scaler),
    }


def behaviour(t, found):
    """What the objects hold, and what they do next."""
    (used, fresh, pcg), (net, optimizer, scaler) = found["generators"], found["training"]
    assert found["views"][0].buffer is found["views"][1].buffer
    step(t, net, optimizer)
    results = [*found["arrays"], *found["views"], *optimizer.values(), scaler.scale(t.Float(1))]
    results += used.random(t.Float, 2), fresh.random(t.Float, 2), pcg.next_uint32()
    results.extend(found["texture"].eval(t.Float(0.1, 0.6)))
    return [(type(x).__name__, x.numpy()) for x in results]


def assert_alike(found, expected):
    assert [name for name, _ in found] == [name for name, _ in expected]
    for (_, a), (_, b) in zip(found, expected):
        np.testing.assert_allclose(a, b, 1e-4, 1e-6, strict=True)


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_copies_carry_on_independently_as_the_originals_do(t, clone):
    original = objects(t)
    copied = clone(original)
    assert [x._backend for x in copied["arrays"]] == [t.backend] * len(copied["arrays"])
    assert not jc.grad_enabled(clone(original["training"][0]))
    assert_alike(behaviour(t, copied), behaviour(t, original))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("version_*.pickle")), ids=lambda p: p.stem
)
def test_stored_pickles_of_gpu_arrays_open_on_any_machine(path):
    t = jc.cuda if jc.has_backend(jc.JitBackend.CUDA) else jc.llvm
    assert_alike(behaviour(t, pickle.loads(path.read_bytes())), behaviour(t, objects(t)))


def test_a_pickle_names_one_function_of_ours_and_nothing_private(t):
    operations = list(pickletools.genops(pickle.dumps(objects(t), protocol=3)))
    ours = {arg for _, arg, _ in operations if isinstance(arg, str) and "jitcore" in arg}
    assert ours == {"jitcore.pickling restore"}
    assert not [arg for _, arg, _ in operations if isinstance(arg, str) and arg.startswith("_")]
    with pytest.raises(ValueError, match="Upgrade"):
        pickling.restore(pickling.VERSION + 1, "values", {})


def test_a_module_of_the_users_chooses_its_state(t):
    module = pickle.loads(pickle.dumps(Scaled(t.Float(1, 2))))
    assert type(module) is Scaled and list(module["factor"]) == [1, 2]
    assert copy.copy(module).factor is module.factor


@pytest.mark.parametrize(
    "path",
    [
        "array.mathematics:tanh",
        "array.textures:FilterMode",
        "array.parallel.reductions:sum",
        "array.derivatives:detach",
        "transforms.control.loops:while_loop",
    ],
)
def test_functions_load_from_the_files_that_version_1_names(path):
    module, name = path.split(":")
    assert pickle.loads(f"cjitcore.{module}\n{name}\n.".encode()) is getattr(jc, name)
