"""Fit a hash grid and a small Float16 network to a photograph."""

import argparse

import images
import numpy as np
from tqdm import trange

import jitcore as jc
from jitcore import Array3f, Float, Float16, TensorXf16, UInt32, nn
from jitcore.opt import Adam

LEVELS = 8


def network(side, pixels):
    """Position to colour. The finest grid has a vertex for each pixel, and shares entries."""
    grid = nn.HashGridEncoding(
        Float16,
        dimension=2,
        n_levels=LEVELS,
        per_level_scale=(side / 16) ** (1 / (LEVELS - 1)),
        hashmap_size=2 ** min(max(pixels.bit_length() - 3, 12), 20),
    )
    layers = [nn.Linear(-1, 32), nn.ReLU(), nn.Linear(-1, 32), nn.ReLU(), nn.Linear(-1, 3)]
    net = nn.Sequential(nn.HashEncodingLayer(grid), *layers, nn.Cast(Float))
    return nn.pack(net.alloc(TensorXf16), layout="training")


def fit(picture, steps):
    height, width, _ = picture.shape
    side, pixels, colours = max(height, width), height * width, Float(picture.ravel())
    net, rng = network(side, pixels), jc.rng(seed=0)
    opt = Adam(lr=0.02, params=net, beta_2=0.99, epsilon=1e-15)
    batch = min(max(pixels // 64, 2**14), 2**17)

    def predict(pixel):
        return Array3f(net(nn.CoopVec([Float(i) / side for i in divmod(pixel, width)])))

    @jc.freeze
    def step():
        pixel = rng.integers(UInt32, batch, 0, pixels)
        error = predict(pixel) - jc.gather(Array3f, colours, pixel)
        jc.backward(jc.squared_norm(error) / batch)
        opt.step()

    for i in trange(steps):
        opt.set_learning_rate(0.02 * (1 - i / steps))
        step()
    return np.clip(predict(jc.arange(UInt32, pixels)).numpy().T.reshape(picture.shape), 0, 1)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a PNG or JPEG file (default: an astronaut)")
    parser.add_argument("--out", default="fit.png", help="where to write the reconstruction")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args(argv)
    try:
        picture = images.load(args.image)
    except OSError as error:
        parser.error(str(error))
    result = fit(picture, args.steps)
    images.save(args.out, result)
    print(f"PSNR: {images.psnr(result, picture):.2f} dB")


if __name__ == "__main__":
    main()
