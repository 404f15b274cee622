"""Render a Cornell box by path tracing. All samples and all bounces run in one kernel.

With `--mesh bunny.ply`, the triangles of an OBJ or PLY file stand in the box.
"""

import argparse
import io
import time
from dataclasses import dataclass
from pathlib import Path

import images
import numpy as np
import trimesh

import jitcore as jc
from jitcore import PCG32, Array3f, Bool, Float, TensorXf, UInt32, geometry

EPSILON = 1e-4


@dataclass
class Material:
    albedo: Array3f
    emission: Array3f
    mirror: Bool


def material(albedo, emission=0.0, mirror=False):
    return Material(Array3f(albedo), Array3f(emission), Bool(mirror))


@dataclass
class Sphere:
    center: Array3f
    radius: float
    material: Material

    def intersect(self, origin, direction):
        """The distance along a ray, the normal there, and whether the ray hits at all."""
        offset = origin - self.center
        middle = -jc.dot(offset, direction)
        square = middle * middle - jc.squared_norm(offset) + self.radius**2
        distance = middle - jc.safe_sqrt(square)
        return distance, (offset + direction * distance) / self.radius, square > 0


@dataclass
class Rectangle:
    center: Array3f
    u: Array3f  # From the center to the middle of one edge,
    v: Array3f  # and to that of the next.
    material: Material

    def intersect(self, origin, direction):
        normal = jc.normalize(jc.cross(self.u, self.v))
        distance = jc.dot(self.center - origin, normal) / jc.dot(direction, normal)
        offset = origin + direction * distance - self.center
        u, v = (abs(jc.dot(offset, a)) <= jc.squared_norm(a) for a in (self.u, self.v))
        return distance, normal, u & v


@dataclass
class Model:
    mesh: geometry.Mesh
    material: Material

    def intersect(self, origin, direction):
        hit = self.mesh.intersect(origin, direction)
        return hit.t, hit.normal, hit.valid


def read_obj(path):
    """Give trimesh only plain vertices and faces: it misreads indents and relative indices."""
    lines, count = [], 0
    for line in path.read_text("utf-8-sig", "replace").replace("\\\n", " ").splitlines():
        match line.partition("#")[0].split():
            case ["v", *numbers]:
                lines.append(f"v {' '.join(numbers[:3])}")
                count += 1
            case ["f", *corners]:
                indices = [int(corner.partition("/")[0]) for corner in corners]
                indices = [i + count + 1 if i < 0 else i for i in indices]
                if min(indices) < 1:
                    raise ValueError(f"faces must count their vertices from 1, got '{line}'")
                lines.append(f"f {' '.join(map(str, indices))}")
    return trimesh.load_mesh(io.StringIO("\n".join(lines)), "obj", process=False)


def read_ply(path):
    try:
        file = trimesh.load_mesh(path, process=False, skip_materials=True)
    except ValueError as error:
        if "unexpected length" in str(error):
            raise ValueError("it is cut short, or mixes polygons: triangulate it") from error
        raise
    if len(file.faces) < file.metadata.get("_ply_raw", {}).get("face", {}).get("length", 0):
        raise ValueError("it has fewer faces than its header says")
    return file


def load(path):
    """The triangles of a file, scaled to stand on the middle of the floor."""
    file = read_obj(path) if path.suffix.lower() == ".obj" else read_ply(path)
    file.remove_unreferenced_vertices()
    if not np.isfinite(file.vertices).all():
        raise ValueError("it has vertices that are not finite")
    if not file.area > 0:
        raise ValueError("it has no triangles")
    vertices = (file.vertices - file.bounds.mean(axis=0)) * (1.3 / file.extents.max())
    vertices[:, 1] -= vertices[:, 1].min() + 1
    return Model(geometry.Mesh(TensorXf(vertices), file.faces), material([0.8, 0.7, 0.5]))


def cornell_box(model=None):
    x, y, z = Array3f(1, 0, 0), Array3f(0, 1, 0), Array3f(0, 0, 1)
    white = material(0.75)
    room = [
        Rectangle(-x, y, z, material([0.65, 0.06, 0.05])),
        Rectangle(x, y, z, material([0.12, 0.5, 0.12])),
        Rectangle(-y, x, z, white),
        Rectangle(y, x, z, white),
        Rectangle(-z, x, y, white),
        Rectangle(y * 0.998, x * 0.4, z * 0.4, material(0, emission=[11, 9.8, 8])),
    ]
    if model:
        return [*room, model]
    return [
        *room,
        Sphere(Array3f(-0.42, -0.6, -0.3), 0.4, material(0.95, mirror=True)),
        Sphere(Array3f(0.48, -0.66, 0.3), 0.34, white),
    ]


@jc.syntax
def nearest(scene, origin, direction):
    """The first surface along a ray: its distance, its normal and its material."""
    distance, normal, surface = Float(jc.inf), Array3f(0, 0, 1), material(0)
    for shape in scene:
        t, n, hit = shape.intersect(origin, direction)
        if hit & (t > 0) & (t < distance):
            distance, normal, surface = t, n, shape.material
    return distance, jc.select(jc.dot(normal, direction) < 0, normal, -normal), surface


def diffuse_direction(normal, rng):
    """A direction whose density follows the cosine: the normal plus a point of the unit sphere."""
    z = 2 * rng.next_float32() - 1
    sin, cos = jc.sincos(jc.two_pi * rng.next_float32())
    ring = jc.safe_sqrt(1 - z * z)
    return jc.normalize(normal + Array3f(ring * cos, ring * sin, z) * (1 - EPSILON))


@jc.syntax
def radiance(scene, origin, direction, rng):
    """The light that arrives along one random path."""
    light, weight, alive = Array3f(0), Array3f(1), Bool(True)
    while alive:
        distance, normal, surface = nearest(scene, origin, direction)
        light += weight * surface.emission
        weight *= surface.albedo
        origin = origin + direction * distance + normal * EPSILON
        if surface.mirror:
            direction = direction - normal * (2 * jc.dot(direction, normal))
        else:
            direction = diffuse_direction(normal, rng)
        # Russian roulette ends paths without bias: the survivors count for the others.
        survival = jc.minimum(2 * jc.max(weight), 0.99)
        alive = rng.next_float32() < survival
        weight /= survival
    return light


@jc.syntax
def render(scene, size, spp):
    """The mean radiance in each pixel, row by row."""
    row, column = divmod(jc.arange(UInt32, size * size), size)
    rng, total, sample = PCG32(size * size), Array3f(0), UInt32(0)
    while sample < spp:
        x = 2 * (column + rng.next_float32()) / size - 1
        y = 1 - 2 * (row + rng.next_float32()) / size
        total += radiance(scene, Array3f(0, 0, 3.8), jc.normalize(Array3f(x, y, -2.8)), rng)
        sample += 1
    return total / spp


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="cornell.png", help="the picture to write")
    parser.add_argument("--size", type=int, default=256, help="its width and height")
    parser.add_argument("--spp", type=int, default=1024, help="samples per pixel")
    parser.add_argument("--mesh", type=Path, help="an OBJ or PLY file, with y up, for the spheres")
    args = parser.parse_args(argv)
    try:
        scene = cornell_box(args.mesh and load(args.mesh))
    except Exception as error:  # For a damaged file, trimesh may raise anything.
        parser.error(f"cannot read {args.mesh}: {error}")
    start = time.perf_counter()
    pixels = (render(scene, args.size, args.spp) ** (1 / 2.2)).numpy()
    print(f"{args.size**2 * args.spp:,} paths in {time.perf_counter() - start:.2f} s")
    images.save(args.out, pixels.T.reshape(args.size, args.size, 3))


if __name__ == "__main__":
    main()
