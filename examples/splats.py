"""Reconstruct a scene from pictures, as a cloud of 3D Gaussians (Gaussian splatting).

The Gaussians are projected, sorted into tiles, and blended in a loop that `backward` goes through.
The last view is left out of training, and is rendered at the end.
"""

import argparse
from dataclasses import dataclass

import images
import numpy as np
import views
from tqdm import trange

import jitcore as jc
from jitcore import Array2f, Array2u, Array3f, Float, Matrix3f, Quaternion4f, UInt32
from jitcore.opt import Adam, cosine_decay

TILE, NEAR = 8, 0.2


@dataclass
class Splat:
    """A Gaussian on the screen."""

    center: Array2f
    conic: Array3f  # The entries xx, xy and yy of the inverse covariance.
    colour: Array3f
    opacity: Float


def sigmoid(x):
    return 0.5 + 0.5 * jc.tanh(x / 2)


@jc.fragment
def project(cloud, camera, size):
    """The splats, their depths, and how many pixels they reach along x and y."""
    p = camera.axes.T @ (cloud["position"] - camera.position)
    z, focal = jc.maximum(p.z, NEAR), camera.focal * size
    slope = jc.clip(p.xy / z, -1 / camera.focal, 1 / camera.focal)
    rotation = jc.quat_to_matrix(Matrix3f, jc.normalize(Quaternion4f(cloud["rotation"])))
    axes = camera.axes.T @ rotation @ jc.diag(jc.exp(cloud["scale"]))
    u, v = ((axes[i] - slope[i] * axes[2]) * focal[i] / z for i in range(2))
    xx, xy, yy = jc.dot(u, u) + 0.3, jc.dot(u, v), jc.dot(v, v) + 0.3
    harmonics = jc.sh_eval(jc.normalize(cloud["position"] - camera.position), 1)
    colour = sum(cloud[f"colour{i}"] * harmonic for i, harmonic in enumerate(harmonics))
    center, conic = (
        p.xy / z * focal + camera.center * size,
        Array3f(yy, -xy, xx) / (xx * yy - xy**2),
    )
    splats = Splat(center, conic, sigmoid(colour), sigmoid(cloud["opacity"]))
    return splats, p.z, 3 * jc.sqrt(Array2f(xx, yy))


def sort_into_tiles(center, depth, reach, tiles):
    """A list of the splats in each tile from front to back, and where each tile starts and ends."""
    low = Array2u(jc.clip(jc.floor((center - reach) / TILE), 0, tiles))
    span = Array2u(jc.clip(jc.ceil((center + reach) / TILE), 0, tiles)) - low
    count = jc.select(depth > NEAR, span.x * span.y, 0)
    order = jc.argsort(depth)
    count = jc.gather(UInt32, count, order)
    splat, first = jc.repeat((order, jc.prefix_sum(count)), count)
    down, right = divmod(jc.arange(UInt32, len(splat)) - first, jc.gather(UInt32, span.x, splat))
    xy = jc.gather(Array2u, low, splat) + Array2u(right, down)
    tile, per_tile = xy.y * tiles[0] + xy.x, jc.zeros(UInt32, tiles[0] * tiles[1])
    jc.scatter_add(per_tile, 1, tile)
    end = jc.cumsum(per_tile)
    return jc.gather(UInt32, splat, jc.argsort(tile)), end - per_tile, end


@jc.syntax
def blend(splats, listed, i, end, pixel):
    """The colour of each pixel, from the splats `listed[i:end]` in front of white."""
    light, transmittance = Array3f(0), Float(1)
    while (i < end) & (transmittance > 0.003):
        splat = jc.gather(Splat, splats, jc.gather(UInt32, listed, i))
        x, y = splat.center - pixel
        falloff = jc.exp(-0.5 * jc.dot(splat.conic, Array3f(x * x, 2 * x * y, y * y)))
        alpha = 0.99 * splat.opacity * falloff
        if alpha > 1 / 255:
            light += transmittance * alpha * splat.colour
            transmittance *= 1 - alpha
        i += 1
    return light + transmittance


def render(cloud, camera, height, width):
    size, tiles = [width, height], [-(-width // TILE), -(-height // TILE)]
    splats, depth, reach = project(cloud, camera, size)
    jc.eval(splats, depth, reach)
    listed, *bounds = sort_into_tiles(*jc.detach((splats.center, depth, reach)), tiles)
    pixel = views.pixel_centers(height, width) * size
    x, y = Array2u(pixel) // TILE
    return blend(splats, listed, *(jc.gather(UInt32, b, y * tiles[0] + x) for b in bounds), pixel)


def first_guess(cameras, pictures, count, rng):
    """Faint, round Gaussians at random depths behind random pixels that are not white."""
    rays = views.Pixels(cameras, pictures).draw(rng, 16 * count)
    white_last = jc.argsort(UInt32(jc.min(rays[2]) > 0.98))
    origin, direction, colour = (jc.gather(Array3f, a, white_last[:count]) for a in rays)
    distance = jc.norm(origin) + rng.uniform(Float, count, -0.8, 0.8)
    if not views.on_white(pictures):
        distance *= 1 + 3 * rng.random(Float, count) ** 4
    return {
        "position": origin + distance * direction,
        "scale": Array3f(jc.log(0.4 * count ** (-1 / 3) * abs(distance) / jc.norm(origin))),
        "rotation": rng.normal(jc.Array4f, (4, count)),
        "opacity": jc.full(Float, -2, count),
        "colour0": 14 * (colour - 0.5),
        **{f"colour{i}": jc.zeros(Array3f, count) for i in (1, 2, 3)},
    }


def densify(opt, pull, rng):
    """Split the Gaussians that were pulled hardest, and drop the transparent ones."""
    split = pull > jc.sort(pull)[int(0.75 * len(pull))]
    keep = opt["opacity"] >= jc.minimum(jc.max(opt["opacity"]), -3)
    copies = jc.select(keep, 1 + UInt32(split), 0)
    index = jc.repeat(jc.arange(UInt32, len(pull)), copies)
    opt.reindex(list(opt), index)
    split = Float(jc.gather(jc.Bool, split, index))
    radius = jc.exp(jc.mean(opt["scale"]))
    opt["position"] += 0.5 * split * radius * rng.normal(Array3f, (3, len(index)))
    opt["scale"] -= 0.3 * split
    jc.eval(dict(opt))


def train(cameras, pictures, steps, count):
    rng, targets = jc.rng(seed=0), [Array3f(p.reshape(-1, 3).T) for p in pictures]
    opt = Adam(0.1, jc.opaque(first_guess(cameras, pictures, count, rng)), epsilon=1e-15)
    opt.set_learning_rate(position=cosine_decay(0.01, steps, 2e-4), scale=0.02, rotation=0.03)
    opt.set_learning_rate(colour1=0.02, colour2=0.02, colour3=0.02)
    order = np.random.default_rng(0).permutation(len(pictures)).tolist()
    pull = jc.opaque(Float, 0, count)
    growth = range(steps // 12 + 10, 3 * steps // 4, steps // 12 + 1)
    for i in trange(steps):
        view = order[i % len(order)]
        camera = jc.gather(views.Camera, cameras, view)
        light = render(dict(opt), camera, *pictures[view].shape[:2])
        jc.backward(abs(light - targets[view]) / jc.width(light))
        pull += jc.norm(opt["position"].grad)
        jc.schedule(pull)
        opt.step()
        if i in growth:
            densify(opt, pull, rng)
            pull = jc.opaque(Float, 0, jc.width(opt["position"]))
    return jc.detach(dict(opt))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a transforms.json (default: a synthetic scene)")
    parser.add_argument("--out", default="splats.png", help="the picture to write")
    parser.add_argument("--size", type=int, default=192, help="larger pictures shrink to this")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--count", type=int, default=3000, help="how many Gaussians to start with")
    args = parser.parse_args(argv)
    try:
        cameras, (*pictures, unseen) = views.load(args.data, args.size)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    cloud = train(cameras, pictures, args.steps, args.count)
    result = render(cloud, jc.gather(views.Camera, cameras, len(pictures)), *unseen.shape[:2])
    result = result.numpy().T.reshape(unseen.shape)
    images.save(args.out, result)
    print(f"PSNR of the unseen view: {images.psnr(result, unseen):.2f} dB")
    print(f"{jc.width(cloud):,} Gaussians")


if __name__ == "__main__":
    main()
