"""Reconstruct a scene from pictures, as a radiance field in a hash grid (NeRF).

The networks run inside the loop that marches along a ray, and `backward` goes through that loop.
The last view is left out of training, and is rendered at the end.
"""

import argparse

import images
import views
from tqdm import trange

import jitcore as jc
from jitcore import Array3f, Bool, Float, Float16, TensorXf16, UInt32, nn
from jitcore.opt import EMA, Adam, cosine_decay

# These suit a CPU. A GPU can afford far more of each, and a shorter stride.
BATCH, LEVELS, ENTRIES = 2**11, 6, 2**15
CELLS = 32  # Along each axis of the grid that tells where space is empty.
STRIDE = 1 / 32  # Between the samples of a ray.


class Field(nn.Module):
    """The density and the colour at each point of the unit cube."""

    def __init__(self, resolution):
        scale = (resolution / 8) ** (1 / (LEVELS - 1))
        grid = nn.HashGridEncoding(
            Float16,
            3,
            n_levels=LEVELS,
            base_resolution=8,
            per_level_scale=scale,
            hashmap_size=ENTRIES,
        )
        layers = [nn.Linear(-1, 32), nn.ReLU(), nn.Linear(-1, 8)]
        self.shape = nn.Sequential(nn.HashEncodingLayer(grid), *layers)
        self.paint = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(-1, 3), nn.Sigmoid())

    def __call__(self, p, direction):
        density, *features = self.shape(nn.CoopVec(p))
        harmonics = map(Float16, jc.sh_eval(direction, 2))
        colour = self.paint(nn.CoopVec(*features, *harmonics))
        return jc.exp(jc.minimum(Float(density), 10)), Array3f(colour)


def contract(p, reach):
    """Where a point is in the unit cube, and by how much space has shrunk there to fit."""
    r = jc.maximum(jc.max(abs(p)), 1)
    return 0.5 + p * (2 - 1 / r) / r / (4 - 2 / reach), r * r


@jc.syntax
def skip(occupied, reach, origin, direction, t, end):
    """The next distance along a ray at which there may be something."""
    empty = t < end
    while empty:
        p, stretch = contract(origin + t * direction, reach)
        cell = jc.Array3u(jc.clip(p * CELLS, 0, CELLS - 1))
        empty = ~jc.gather(Bool, occupied, (cell.z * CELLS + cell.y) * CELLS + cell.x)
        t = jc.select(empty, t + STRIDE * stretch, t)
        empty &= t < end
    return t


@jc.syntax
def march(field, occupied, reach, origin, direction, jitter=0.5):
    """The colour of each ray through the cube from -reach to reach, in front of white."""
    a, b = (-reach - origin) / direction, (reach - origin) / direction
    start, end = jc.max(jc.minimum(a, b)), jc.min(jc.maximum(a, b))
    start = jc.maximum(start, 0.3 * jc.norm(origin))  # Nearer specks could explain any picture.
    start += jitter * STRIDE * contract(origin + start * direction, reach)[1]
    t = skip(occupied, reach, origin, direction, start, end)
    light, transmittance = Array3f(0), Float(1)
    while (t < end) & (transmittance > 0.003):
        p, stretch = contract(origin + t * direction, reach)
        density, colour = field(p, direction)
        alpha = 1 - jc.exp(-density * STRIDE)
        light += transmittance * alpha * colour
        transmittance *= 1 - alpha
        t = skip(occupied, reach, origin, direction, t + STRIDE * stretch, end)
    return light + transmittance


def train(cameras, pictures, steps):
    """A function from rays to their colours."""
    pixels, reach = views.Pixels(cameras, pictures), 1 if views.on_white(pictures) else 16
    field = Field(resolution=max(*pictures[0].shape, 16) * (2 - 1 / reach))
    field, rng = nn.pack(field.alloc(TensorXf16), layout="training"), jc.rng(seed=0)
    opt = Adam(cosine_decay(0.03, steps, 0.003), field, beta_2=0.99, epsilon=1e-15)
    average = EMA(field, decay=0.9)
    peak, occupied = jc.zeros(Float, CELLS**3), jc.ones(Bool, CELLS**3)

    @jc.freeze
    def step(occupied):
        origin, direction, colour = pixels.draw(rng, BATCH)
        light = march(field, occupied, reach, origin, direction, rng.random(Float, BATCH))
        jc.backward(jc.squared_norm(light - colour) / BATCH)
        opt.step()
        average.update()

    @jc.freeze
    def probe(peak):
        """The highest density seen of late in each cell, and the cells that are worth a visit."""
        i = jc.arange(UInt32, CELLS**3)
        cell = Array3f(i % CELLS, i // CELLS % CELLS, i // CELLS**2)
        p = (cell + rng.random(Array3f, (3, CELLS**3))) / CELLS
        peak = jc.maximum(0.85 * peak, jc.detach(field(p, Array3f(0, 0, 1))[0]))
        return peak, peak >= jc.minimum(0.5 * jc.mean(peak), 0.5)

    for i in trange(steps):
        step(occupied)
        if i % 4 == 3:
            peak, occupied = probe(peak)
    field.update(average.average())
    return lambda *ray: march(jc.detach(field), occupied, reach, *ray)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a transforms.json (default: a synthetic scene)")
    parser.add_argument("--out", default="nerf.png", help="the picture to write")
    parser.add_argument("--size", type=int, default=192, help="larger pictures shrink to this")
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args(argv)
    try:
        cameras, (*pictures, unseen) = views.load(args.data, args.size)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    radiance = train(cameras, pictures, args.steps)
    camera = jc.gather(views.Camera, cameras, len(pictures))
    result = radiance(*camera.ray(views.pixel_centers(*unseen.shape[:2])))
    result = result.numpy().T.reshape(unseen.shape)
    images.save(args.out, result)
    print(f"PSNR of the unseen view: {images.psnr(result, unseen):.2f} dB")


if __name__ == "__main__":
    main()
