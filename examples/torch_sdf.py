"""A hash grid and a network of jitcore's as a torch.nn.Module, fitted with an eikonal loss."""

import argparse

import torch

import jitcore as jc
from jitcore import nn


class Field(torch.nn.Module):
    """PyTorch holds the parameters, and passes them to a jitcore function in every call."""

    def __init__(self, device, levels):
        super().__init__()
        types = jc.cuda if device == "cuda" else jc.llvm
        grid = nn.HashGridEncoding(
            types.Float, 3, n_levels=levels, hashmap_size=2**15, base_resolution=4, init_scale=0.01
        )
        layers = nn.HashEncodingLayer(grid), nn.Linear(-1, 32), nn.Softplus(10), nn.Linear(-1, 1)
        self.net = nn.Sequential(*layers).alloc(types.TensorXf)
        self.params = torch.nn.ParameterList(x.torch().clone() for x in self.net.values())

    @jc.wrap("torch", "jitcore", rowwise=1)
    def distance(self, points, *params):
        net = jc.copy(self.net)
        for name, value in zip(self.net, params):
            net[name] = value.array if name.endswith("data") else value
        return net(points.T)[0]

    def forward(self, points):
        return self.distance(points, *self.params)


def sphere(points):
    return (points - 0.5).norm(dim=1) - 0.3


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--levels", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(arguments)
    field = Field(args.device, args.levels)
    adam = torch.optim.Adam(field.parameters(), 0.01)
    for _ in range(args.steps):
        points = torch.rand(args.batch, 3, device=args.device, requires_grad=True)
        distances = field(points)
        (normals,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
        error, slope = distances - sphere(points.detach()), normals.norm(dim=1) - 1
        adam.zero_grad()
        (error.square().mean() + 0.01 * slope.square().mean()).backward()
        adam.step()
    print(f"mean error {error.abs().mean():.4f}, and of the slope {slope.abs().mean():.4f}")


if __name__ == "__main__":
    main()
