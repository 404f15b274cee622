"""Configurations, and what is measured of each. Run as a script, it records tinycudann's numbers.

`recorded.npz` is from tinycudann 2.0 (commit 6ee3546) on an H200, with PyTorch 2.11.
"""

# ruff: noqa: E501

import sys

import numpy as np
import torch

POINTS, INTERIOR, SUMS = 12, slice(4, None), 31


def grid(otype="HashGrid", **settings):
    small = {"n_levels": 3, "log2_hashmap_size": 7, "base_resolution": 3, "per_level_scale": 1.7}
    return {"otype": otype} | small | settings


def part(otype, dims=None, **settings):
    return {"otype": otype} | ({} if dims is None else {"n_dims_to_encode": dims}) | settings


def composite(*nested, **settings):
    return {"otype": "Composite", "nested": list(nested)} | settings


def mlp(otype="FullyFusedMLP", **settings):
    return {"otype": otype, "n_neurons": 16, "n_hidden_layers": 1} | settings


ACTIVATIONS = [
    "None",
    "ReLU",
    "LeakyReLU",
    "SiLU",
    "Exponential",
    "Sine",
    "Sigmoid",
    "Squareplus",
    "Softplus",
    "Tanh",
]
WAVES, SPHERE = part("Frequency", 1, n_frequencies=1), part("SphericalHarmonics", 3, degree=2)
PLANE = grid(n_dims_to_encode=2, n_levels=2, n_features_per_level=4)

ENCODINGS = {
    "default": (1, {}),
    "identity": (3, part("Identity", scale=1.5, offset=-0.25)),
    "frequency": (2, part("Frequency", n_frequencies=3)),
    "frequency_default": (1, part("frequency")),
    "triangle": (2, part("TriangleWave", n_frequencies=5)),
    "triangle_default": (1, part("TRIANGLEWAVE")),
    "oneblob": (2, part("OneBlob", n_bins=4)),
    "oneblob_2": (1, part("OneBlob", n_bins=2)),
    "oneblob_64": (1, part("OneBlob", n_bins=64)),
    "oneblob_128": (1, part("OneBlob", n_bins=128)),
    "oneblob_after_grid": (3, composite(PLANE, part("OneBlob", n_bins=64))),
    "sphere_default": (3, part("SphericalHarmonics")),
    "sphere_1": (3, part("SphericalHarmonics", degree=1)),
    "sphere_8": (3, part("SphericalHarmonics", degree=8)),
    "grid_default": (2, part("Grid")),
    "hash_3d": (3, grid()),
    "hash_4d": (4, grid(n_levels=2, n_features_per_level=1)),
    "hash_8_features": (2, grid(n_levels=1, n_features_per_level=8)),
    "hash_n_features": (2, part("HashGrid", n_features=4, log2_hashmap_size=9)),
    "hash_whole_spans": (2, part("HashGrid", n_levels=6, per_level_scale=1.5)),
    "hash_rounded_up": (2, grid(base_resolution=4, per_level_scale=1.75, log2_hashmap_size=9)),
    "hash_rounded_past_its_size": (2, grid(n_levels=2, base_resolution=8, per_level_scale=2.5, log2_hashmap_size=9)),
    "hash_shrinking": (2, grid(base_resolution=16, per_level_scale=0.75, log2_hashmap_size=9)),
    "hash_fine": (3, grid(n_levels=3, base_resolution=256, per_level_scale=16)),
    "nearest": (3, grid(interpolation="Nearest")),
    "smoothstep": (2, grid(interpolation="smoothstep")),
    "dense": (3, grid("DenseGrid", n_levels=2)),
    "dense_default_scale": (2, part("Grid", type="Dense", n_levels=4)),
    "tiled_2d": (2, grid("TiledGrid", per_level_scale=3.1)),
    "tiled_3d": (3, grid("Grid", type="Tiled", per_level_scale=3.1)),
    "tiled_fine": (3, grid("TiledGrid", base_resolution=7, per_level_scale=20.3)),
    "composite": (6, composite(SPHERE, part("Identity"), WAVES)),
    "composite_aligned": (3, composite(part("Identity", 1), PLANE)),
    "composite_sphere_aligned": (5, composite(SPHERE | {"degree": 3}, PLANE)),
    "composite_grids": (4, composite(grid(n_dims_to_encode=2, n_features_per_level=1), PLANE)),
    "composite_unused": (3, composite(WAVES, part("Identity", 0), part("Identity", 1))),
    "composite_nothing_left": (3, composite(SPHERE, part("Identity"))),
    "composite_begin": (3, composite(WAVES | {"dims_to_encode_begin": 2}, PLANE | {"dims_to_encode_begin": 0})),
    "composite_overlap": (2, composite(PLANE | {"dims_to_encode_begin": 0}, part("Identity", 2, dims_to_encode_begin=0))),
    "composite_nested": (4, composite(composite(WAVES, part("Identity"), n_dims_to_encode=2), PLANE)),
    "composite_nested_aligned": (4, composite(composite(PLANE, WAVES, n_dims_to_encode=3), WAVES)),
    "composite_empty": (3, composite(part("Empty", 2), WAVES)),
    "sum": (3, composite(PLANE, WAVES | {"n_frequencies": 4}, reduction="Sum")),
    "product": (3, composite(PLANE, WAVES | {"n_frequencies": 4}, reduction="Product")),
    "sum_unaligned": (3, composite(WAVES, PLANE | {"n_levels": 1}, reduction="Sum")),
    "nrc": (9, part("NRC", n_frequencies=2)),
    "oneblob_frequency": (9, part("OneBlobFrequency", n_bins=2)),
}  # fmt: skip

PADDED = [
    "identity", "frequency", "triangle", "oneblob", "sphere_1", "hash_3d", "composite",
    "composite_aligned", "composite_grids", "composite_nested", "composite_sphere_aligned",
    "composite_unused", "composite_nothing_left", "sum", "product",
]  # fmt: skip

# The name of a class, and its arguments.
CASES = {
    **{name: ("Encoding", *case, 1337, torch.float32) for name, case in ENCODINGS.items()},
    "half": ("Encoding", 2, grid(), 7),
    **{
        f"{name}_padded": ("NetworkWithInputEncoding", ENCODINGS[name][0], 3, ENCODINGS[name][1], mlp())
        for name in PADDED
    },
    "sphere_last_padded": ("NetworkWithInputEncoding", 4, 3, composite(WAVES, SPHERE), mlp()),
    "empty_last_padded": ("NetworkWithInputEncoding", 2, 3, composite(WAVES, part("Empty")), mlp()),
    "sum_waves_padded": ("NetworkWithInputEncoding", 2, 3, composite(WAVES, WAVES, reduction="Sum"), mlp()),
    **{
        f"oneblob_after_{first['otype']}": ("NetworkWithInputEncoding", 4, 3, composite(first, part("OneBlob", n_bins=64)), mlp(activation="None"))
        for first in (grid(n_dims_to_encode=3, n_levels=1), SPHERE, part("Identity", 3), part("TriangleWave", 3, n_frequencies=1))
    },
    "cutlass_padded": ("NetworkWithInputEncoding", 2, 3, grid(), mlp("CutlassMLP")),
    **{f"hidden_{name}": ("Network", 3, 2, mlp("CutlassMLP", activation=name)) for name in ACTIVATIONS},
    **{f"output_{name}": ("Network", 3, 2, mlp("CutlassMLP", output_activation=name)) for name in ACTIVATIONS},
    **{f"fused_{name}": ("Network", 3, 2, mlp(activation=name)) for name in ("LeakyReLU", "Softplus")},
    "network_default": ("Network", 3, 2, {}),
    "network_linear": ("Network", 5, 3, mlp("CutlassMLP", n_hidden_layers=0)),
    "network_linear_sine": ("Network", 5, 3, mlp("CutlassMLP", n_hidden_layers=0, activation="Sine")),
    "network_deep_sine": ("Network", 5, 3, mlp("CutlassMLP", n_hidden_layers=2, activation="Sine")),
    "network_24": ("Network", 17, 17, mlp("cutlassmlp", n_neurons=24, n_hidden_layers=2)),
    "network_48": ("Network", 17, 17, mlp("cutlassmlp", n_neurons=48, n_hidden_layers=2)),
    "network_64": ("Network", 32, 17, mlp(n_neurons=64, n_hidden_layers=3), 42),
    "network_512": ("NetworkWithInputEncoding", 2, 3, grid(), mlp("CutlassMLP", n_neurons=512, activation="Tanh")),
    "network_megakernel": ("Network", 16, 16, mlp("MegakernelMLP")),
}  # fmt: skip


def sums(values):
    """A few sums with random signs, which stand for a long vector."""
    values = values.detach().double().cpu().numpy()
    signed = values * np.random.RandomState(1).choice([-1, 1], len(values))
    return np.bincount(np.arange(len(values)) % SUMS, signed, SUMS).astype(np.float32)


def measure(module):
    """The initial parameters of a module, and its outputs and gradients with random ones."""
    random, params = np.random.RandomState(0), module.params

    def uniform(low, high, *shape):
        return torch.tensor(random.uniform(low, high, shape), dtype=torch.float32).to(params.device)

    found = {"size": np.array(len(params)), "initial": sums(params)}
    width = getattr(module, "network_config", {"n_neurons": 6}).get("n_neurons", 128)
    params.data = uniform(-1, 1, len(params)) * (6 / width) ** 0.5
    x = uniform(0, 1, POINTS, module.n_input_dims)
    x[0], x[1], x[2], x[3] = 0, 1, x[2] - 1, x[3] + 1  # The others are in `INTERIOR`.
    y = module(x.requires_grad_())
    (y.float() * uniform(-1, 1, *y.shape)).sum().backward()
    found |= {"y": y.detach().cpu().numpy(), "dx": x.grad.cpu().numpy()}
    return found | ({"dparams": sums(params.grad)} if len(params) else {})


if __name__ == "__main__":
    import tinycudann

    recorded = {}
    for name, (kind, *arguments) in CASES.items():
        for key, value in measure(getattr(tinycudann, kind)(*arguments)).items():
            recorded[f"{name}.{key}"] = value
    np.savez_compressed(sys.argv[1], **recorded)
