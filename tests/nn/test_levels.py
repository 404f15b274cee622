"""Tables whose levels span a whole number of cells, from Dr.Jit and from files of version 1."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import jitcore as jc
from jitcore import nn

STORED = Path(__file__).with_name("whole_spans_1")


def grids(t):
    """The last level has 8 or 9 vertices along an axis. In the second grid, both fill 64."""
    settings = {"n_features_per_level": 1, "base_resolution": 4, "per_level_scale": 2**0.5}
    made = [
        nn.HashGridEncoding(t.Float, 2, n_levels=3, hashmap_size=n, **settings) for n in (128, 64)
    ]
    return nn.Sequential(*made)


def last_level(net):
    return [grid((grid.dtype(0.3, 0.95), grid.dtype(0.8, 1))).numpy()[2] for grid in net.layers]


@pytest.mark.parametrize(
    ("dimension", "base", "scale", "n_levels", "capacity", "n_params"),
    [
        (2, 8, 2**0.5, 8, 2**19, 33484),
        (3, 8, 2**0.5, 8, 2**14, 169716),
        (2, 16, 1.5, 16, 2**15, 708340),
        (2, 8, 3, 4, 2**19, 106120),
        (3, 16, 2 ** (1 / 3), 8, 2**15, 389548),
    ],
)
def test_tables_are_as_wide_as_in_drjit(dimension, base, scale, n_levels, capacity, n_params):
    settings = {"base_resolution": base, "per_level_scale": scale, "hashmap_size": capacity}
    grid = nn.HashGridEncoding(jc.llvm.Float16, dimension, n_levels=n_levels, **settings)
    assert grid.n_params == n_params == 2 * grid.level_offset(n_levels)


def test_tables_of_drjit_give_its_features(t, tmp_path):
    net = grids(t)
    for grid, width in zip(net.layers, (133, 116)):
        grid.set_params(np.sin(np.arange(width)))
    net.save(tmp_path / "net")
    loaded = grids(t).load(STORED.with_suffix(".safetensors")).load(tmp_path / "net")
    for each in net, loaded, pickle.loads(pickle.dumps(net)):
        np.testing.assert_allclose(
            last_level(each), [[0.688191, -0.16349], [0.46534, -0.598591]], 1e-4
        )


def test_tables_of_version_1_give_the_features_that_they_gave(t, tmp_path):
    loaded = grids(t).load(STORED.with_suffix(".safetensors"))
    unpickled = pickle.loads(STORED.with_suffix(".pickle").read_bytes())
    for net in loaded, unpickled:
        net.save(tmp_path / "net")
        for each in net, grids(t).load(tmp_path / "net"), pickle.loads(pickle.dumps(jc.copy(net))):
            np.testing.assert_allclose(last_level(each), [[0.6997, 0.4475]] * 2, atol=1e-3)


def test_the_width_of_a_bare_table_tells_its_layout(t):
    net, stored = grids(t), grids(t).load(STORED.with_suffix(".safetensors"))
    net.update({key: table.numpy() for key, table in stored.items()})
    np.testing.assert_array_equal(last_level(net)[0], last_level(stored)[0])
    with pytest.raises(ValueError, match="133 values, got 120"):
        net.layers[0].set_params(np.zeros(120))
