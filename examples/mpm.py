"""Find the throw that bounces a block of jelly off the floor and onto a target.

The jelly is simulated by the material point method (MLS-MPM), and `backward` goes through all of
its time steps. The picture shows the first throw in grey, and the last one in colour.
"""

import argparse
import itertools

import images
import numpy as np
from tqdm import trange

import jitcore as jc
from jitcore import Array2f, Array2i, Float, Int, Matrix2f
from jitcore.opt import Adam, cosine_decay

CELLS, DT, GRAVITY = 40, 3e-3, 9.8
MU, LAMBDA = 4, 4  # Lamé's parameters, for a density of 1.
SIDE, START, TARGET = 0.15, [0.18, 0.6], [0.82, 0.3]
STEPS_PER_FRAME = 32


@jc.fragment
def step(x, v, C, F):
    """Advance the particles' positions, velocities, velocity gradients and deformations."""
    F = F + DT * C @ F
    rotation, J = jc.polar_decomp(F, 3)[0], jc.det(F)
    stress = 2 * MU * (F - rotation) @ F.T + LAMBDA * J * (J - 1)
    affine = C - 4 * DT * CELLS**2 * stress

    # Each particle touches 3 x 3 nodes of the grid, with the weights of a quadratic B-spline.
    corner = jc.clip(Array2i(x * CELLS - 0.5), 0, CELLS - 3)
    f = x * CELLS - corner
    w = [0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]
    nodes = [
        ((corner.y + j) * CELLS + corner.x + i, w[i].x * w[j].y, (Array2f(i, j) - f) / CELLS)
        for i, j in itertools.product(range(3), repeat=2)
    ]
    momentum, mass = jc.zeros(Array2f, CELLS**2), jc.zeros(Float, CELLS**2)
    for node, weight, offset in nodes:
        jc.scatter_add(momentum, weight * (v + affine @ offset), node)
        jc.scatter_add(mass, weight, node)

    velocity = momentum / (mass + 1e-6) - [0, DT * GRAVITY]
    place = Array2i(divmod(jc.arange(Int, CELLS**2), CELLS)).yx
    velocity[((place < 3) & (velocity < 0)) | ((place > CELLS - 3) & (velocity > 0))] = 0

    v, C = Array2f(0), Matrix2f(0)
    for node, weight, offset in nodes:
        share = weight * jc.gather(Array2f, velocity, node)
        v, C = v + share, C + 4 * CELLS**2 * jc.outer(share, offset)
    return x + DT * v, v, C, F


@jc.checkpoint
def frame(state):
    """Many steps, which `backward` computes again rather than keep them in memory."""
    for _ in range(STEPS_PER_FRAME):
        state = step(*state)
        jc.eval(state)
    return state


def throw(velocity, frames, across=24):
    """The particles' positions at the start, and after each frame."""
    edge, count = jc.linspace(Float, -SIDE / 2, SIDE / 2, across), across**2
    tilt = Matrix2f(0.96, -0.28, 0.28, 0.96)
    x, v = tilt @ Array2f(jc.meshgrid(edge, edge)) + START, velocity + jc.zeros(Array2f, count)
    states = [(x, v, jc.zeros(Matrix2f, count), jc.identity(Matrix2f, count))]
    for _ in range(frames):
        states.append(frame(states[-1]))
    return [state[0] for state in states]


def miss(positions):
    """The square of the distance from the jelly's centre to the target."""
    return jc.squared_norm(jc.mean(positions, axis=1) - TARGET)


def aim(velocity, frames, steps):
    opt = Adam(cosine_decay(0.25, steps), {"velocity": velocity}, beta_1=0.5)
    for _ in (bar := trange(steps)):
        loss = miss(throw(opt["velocity"], frames)[-1])
        jc.backward(loss)
        opt.step()
        bar.set_postfix(miss=loss.item() ** 0.5)
    return jc.detach(opt["velocity"])


def draw(first, last, size=384):
    y, x = (np.mgrid[:size, :size] + 0.5) / size
    picture = np.ones((size, size, 3))
    picture[y < 2 / CELLS] = 0.4
    picture[abs(np.hypot(x - TARGET[0], y - TARGET[1]) - 0.8 * SIDE) < 0.005] = 0.1, 0.3, 0.9
    for path, colour in (first, [0.7, 0.7, 0.7]), (last, [0.9, 0.3, 0.05]):
        for age, positions in zip(np.linspace(0.3, 1, len(path)), path):
            for i, j in np.clip(positions.numpy().T * size, 1, size - 2).astype(int):
                picture[j - 1 : j + 2, i - 1 : i + 2] = 1 - age * (1 - np.array(colour))
    return picture[::-1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="mpm.png", help="the picture to write")
    parser.add_argument("--frames", type=int, default=6, help="how long a throw lasts")
    parser.add_argument("--steps", type=int, default=20, help="how often to improve it")
    args = parser.parse_args(argv)
    guess = Array2f(0.3, 0)
    first, last = (throw(v, args.frames) for v in (guess, aim(guess, args.frames, args.steps)))
    images.save(args.out, draw(first, last))
    before, after = (miss(path[-1]).item() ** 0.5 for path in (first, last))
    print(f"The miss falls from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    main()
