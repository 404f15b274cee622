"""Learn a signed distance function from an inside test, and render it by sphere tracing.

The data say only on which side of the surface a point is. The eikonal term, which asks for a
gradient of length 1, turns that into a distance. Training it takes second derivatives.
"""

import argparse

import images
from tqdm import trange

import jitcore as jc
from jitcore import Array3f, Float, TensorXf, UInt32, nn
from jitcore.opt import Adam

BATCH, RATE = 2**13, 0.01


def inside(p):
    """A cage within the cube from -1 to 1."""
    q = jc.square(p * 2.9)
    return jc.sum(q * (q - 5)) + 11.8 < 0


def distance(net, p):
    return net(nn.CoopVec(p))[0]


def distance_and_gradient(net, p, create_graph=False):
    p = jc.detach(p)
    jc.enable_grad(p)
    d = distance(net, p)
    jc.set_grad(d, 1)
    return d, jc.backward_to(p, create_graph=create_graph)


def train(steps, batch=BATCH):
    hidden = [nn.Linear(-1, 48), nn.Softplus(beta=8)] * 3
    net = nn.Sequential(nn.ScaleAdd(0.25, 0), nn.SinEncode(2), *hidden, nn.Linear(-1, 1))
    net = nn.pack(net.alloc(TensorXf, 3), layout="training")
    opt, rng = Adam(RATE, net, beta_2=0.99), jc.rng(seed=0)

    @jc.freeze
    def step():
        p = rng.uniform(Array3f, (3, batch), -1, 1)
        d, gradient = distance_and_gradient(net, p, create_graph=True)
        wrong_side = nn.Softplus(beta=100)(jc.select(inside(p), d, -d))
        eikonal = jc.square(jc.norm(gradient) - 1)
        jc.backward(jc.mean(wrong_side + 0.01 * eikonal))
        opt.step()

    for i in trange(steps):
        opt.set_learning_rate(RATE * (1 - i / steps))
        step()
    return jc.detach(net)


@jc.syntax
def march(net, origin, direction):
    """Where each ray stops, and whether it is on the surface. The network runs inside the loop."""
    a, b = (-1 - origin) / direction, (1 - origin) / direction
    t, end = jc.max(jc.minimum(a, b)), jc.min(jc.maximum(a, b))
    d, steps = Float(1), UInt32(0)
    while (t < end) & (d > 5e-4) & (steps < 100):
        d = distance(net, origin + t * direction)
        t += 0.9 * d
        steps += 1
    return origin + t * direction, t < end


def render(net, size):
    row, column = divmod(jc.arange(UInt32, size * size), size)
    x, y = (2 * (Float(i) + 0.5) / size - 1 for i in (column, row))
    back = jc.normalize(Array3f(0.5, 0.45, 1))
    right = jc.normalize(jc.cross(Array3f(0, 1, 0), back))
    direction = jc.normalize(x * right + y * jc.cross(right, back) - 3.4 * back)
    p, hit = march(net, 4.5 * back, direction)
    normal = jc.normalize(distance_and_gradient(net, p)[1])
    light = jc.normalize(Array3f(-0.2, 0.8, 0.7))
    diffuse = jc.maximum(jc.dot(normal, light), 0)
    gloss = jc.maximum(jc.dot(normal, jc.normalize(light - direction)), 0) ** 60
    colour = Array3f(0.85, 0.35, 0.1) * (0.1 + 0.05 * normal.y + 0.8 * diffuse) + 0.4 * gloss
    return (jc.select(hit, colour, 0.85) ** (1 / 2.2)).numpy().T.reshape(size, size, 3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="sdf.png", help="the picture to write")
    parser.add_argument("--size", type=int, default=512, help="its width and height")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args(argv)
    images.save(args.out, render(train(args.steps), args.size))


if __name__ == "__main__":
    main()
