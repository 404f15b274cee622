"""Train a distance field in PyTorch with tinycudann's interface, and render it in a kernel.

The eikonal term takes second derivatives through the grid and through the network.
"""

import argparse

import images
import neural_sdf
import torch
from tqdm import trange

import jitcore.tcnn as tcnn  # Was: import tinycudann as tcnn
from jitcore import Float, nn

BATCH = 2**13
GRID = {
    "otype": "HashGrid",
    "n_levels": 4,
    "base_resolution": 6,
    "per_level_scale": 1.5,
    "interpolation": "Smoothstep",
}
ENCODING = {
    "otype": "Composite",
    "nested": [
        {"n_dims_to_encode": 3, "dims_to_encode_begin": 0, **part}
        for part in (GRID, {"otype": "Identity", "scale": 2, "offset": -1})
    ],
}
NETWORK = {
    "otype": "FullyFusedMLP",
    "n_neurons": 32,
    "n_hidden_layers": 2,
    "activation": "Softplus",
}


def side(p):
    """-1 inside a ring within the cube from -1 to 1, and 1 outside."""
    return torch.sign(torch.hypot(p[:, :2].norm(dim=1) - 0.6, p[:, 2]) - 0.25)


def distance_and_gradient(model, p):
    d = model(p.requires_grad_() / 2 + 0.5)[:, 0].float()
    return d, torch.autograd.grad(d.sum(), p, create_graph=True)[0]


def train(steps):
    model = tcnn.NetworkWithInputEncoding(3, 1, ENCODING, NETWORK)
    adam = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, steps)
    for _ in trange(steps):
        p = 2 * torch.rand(BATCH, 3, device=model.params.device) - 1
        d, gradient = distance_and_gradient(model, p)
        wrong_side = torch.nn.functional.softplus(-side(p.detach()) * d, beta=100)
        eikonal = (gradient.norm(dim=1) - 1).square()
        adam.zero_grad()
        (wrong_side + 0.01 * eikonal).sum().backward()
        adam.step()
        schedule.step()
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="ring.png", help="the picture to write")
    parser.add_argument("--size", type=int, default=512, help="its width and height")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args(argv)
    net = nn.Sequential(nn.ScaleAdd(0.5, 0.5), train(args.steps).to_nn(), nn.Cast(Float))
    images.save(args.out, neural_sdf.render(net, args.size))


if __name__ == "__main__":
    main()
