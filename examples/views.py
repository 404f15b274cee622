"""Pictures with their cameras, for the examples that reconstruct a scene."""

import json
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import images
import numpy as np
from PIL import ExifTags, Image

import jitcore as jc
from jitcore import Array2f, Array3f, Float, Matrix3f, UInt32

PINHOLES = "OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL"
UNSUPPORTED = "is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p1"
DISTORTION = "k1", "k2", "k3", "k4", "p1", "p2"


@dataclass
class Camera:
    axes: Matrix3f  # The columns point right, down and forward.
    position: Array3f
    focal: Array2f  # In widths and heights of the picture,
    center: Array2f  # from its top left corner.

    def ray(self, uv):
        xy = (uv - self.center) / self.focal
        return self.position, jc.normalize(self.axes @ Array3f(xy.x, xy.y, 1))


def pixel_centers(height, width):
    row, column = divmod(jc.arange(UInt32, height * width), width)
    return (Array2f(column, row) + 0.5) / [width, height]


def load(path, size):
    """A `Camera` with a lane for each view, and the pictures, of at most `size` pixels a side.

    `path` is a transforms.json of Blender, instant-ngp or nerfstudio, or its folder. With None,
    the views are those of a synthetic scene.
    """
    if size < 1:
        raise ValueError(f"the size must be at least 1 pixel, got {size}")
    if path is None:
        return synthetic(size)
    path = Path(path)
    if path.is_dir():
        path = only([path / "transforms.json", path / "transforms_train.json"])
    try:
        file = json.loads(path.read_bytes(), object_pairs_hook=without_nulls)
        views = [read_frame(ChainMap(frame, file), path.parent, size) for frame in file["frames"]]
        if len(views) < 3:
            raise ValueError(f"at least 3 frames are needed, got {len(views)}")
        poses, lenses, pictures = zip(*views)
        return make_cameras(np.array(poses), np.array(lenses)), pictures
    except KeyError as error:
        raise ValueError(f"{path} lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def without_nulls(pairs):
    return {key: value for key, value in pairs if value is not None}


def only(candidates):
    found = [path for path in candidates if path.is_file()]
    if not found:
        raise FileNotFoundError(f"{candidates[0]} is missing")
    if not all(path.samefile(found[0]) for path in found):
        raise ValueError(f"{' and '.join(map(str, found))} both exist: name one of them")
    return found[0]


def read_frame(frame, folder, size):
    """The pose, the focal lengths and the centre of the lens, and the picture."""
    path = folder / PureWindowsPath(frame["file_path"]).as_posix()
    if not path.is_file():
        endings = [each for end in Image.registered_extensions() for each in (end, end.upper())]
        path = only([path, *(Path(f"{path}{ending}") for ending in endings)])
    model = next(filter(frame.get, UNSUPPORTED), frame.get("camera_model", "OPENCV"))
    if str(model).upper() not in PINHOLES:
        raise ValueError(f"only pinhole cameras ({', '.join(PINHOLES)}) are supported, got {model}")
    if "mask_path" in frame:
        raise ValueError("mask_path is unsupported: give the pictures an alpha channel instead")
    pose = np.array(frame["transform_matrix"], float)
    if pose.shape not in ((3, 4), (4, 4)) or not np.isfinite(pose).all():
        raise ValueError(f"the transform_matrix of {path} is no 4 x 4 matrix of finite numbers")
    if not np.linalg.det(pose[:3, :3]):
        raise ValueError(f"the transform_matrix of {path} is singular")
    picture = images.shrink(images.load(path), size)
    with Image.open(path) as file:
        if file.getexif().get(ExifTags.Base.Orientation, 1) > 1:
            raise ValueError(f"{path} has an EXIF rotation, which its pose may or may not include")
        lens = read_lens(frame, path, *file.size)
    distortion = frame.get("distortion_params", [frame.get(key, 0) for key in DISTORTION])
    return pose[:3], lens, undistort(picture, *lens.tolist(), *map(float, distortion))


def read_lens(frame, path, width, height):
    """The focal lengths and the centre, in widths and heights of the picture."""
    w, h = float(frame.get("w", width)), float(frame.get("h", height))
    if abs(w * height - h * width) > max(w, h):  # The files may have been scaled.
        raise ValueError(f"{path} has {width} x {height} pixels, but its camera has {w:g} x {h:g}")
    fx, fy = focal_length(frame, "x", w), focal_length(frame, "y", h)
    fx, fy = fx or fy, fy or fx
    if not (fx and 0 < fx < np.inf and 0 < fy < np.inf):
        raise ValueError(f"{path} needs a positive fl_x or camera_angle_x, got {fx} and {fy}")
    center = float(frame.get("cx", w / 2)), float(frame.get("cy", h / 2))
    return np.divide([(fx, fy), center], [w, h])


def focal_length(frame, axis, pixels):
    """In pixels, from the frame's own keys or else from the file's. None if neither has any."""
    for keys in frame.maps:
        if length := float(keys.get(f"fl_{axis}", 0)):
            return length
        if angle := float(keys.get(f"camera_angle_{axis}", 0)):
            if not 0 < angle < np.pi:
                raise ValueError(f"camera_angle_{axis} must be in radians, below pi, got {angle}")
            return pixels / 2 / np.tan(angle / 2)


def undistort(picture, focal, center, k1, k2, k3, k4, p1, p2):
    """What a pinhole would have seen, by Brown's model of radial and tangential distortion."""
    if not any([k1, k2, k3, k4, p1, p2]):
        return picture
    xy = (pixel_centers(*picture.shape[:2]) - center) / focal
    r2 = jc.squared_norm(xy)
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4)))
    xy = xy * (radial + 2 * (p1 * xy.y + p2 * xy.x)) + r2 * Array2f(p2, p1)
    return jc.Texture2f(picture).eval(xy * focal + center).numpy().T.reshape(picture.shape)


def make_cameras(poses, lenses):
    """Cameras that are moved and scaled so that what they look at fills the cube from -1 to 1."""
    axes, positions = poses[:, :, :3] * [1, -1, -1], poses[:, :, 3]
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    forward = axes[:, :, 2]
    across = np.eye(3) - forward[:, :, None] * forward[:, None]
    middle, _, rank, _ = np.linalg.lstsq(across.sum(0), np.matvec(across, positions).sum(0), 1e-4)
    half_width = np.median(np.vecdot(middle - positions, forward) / (2 * lenses[:, 0].min(1)))
    if rank < 3 or not half_width > 0:
        raise ValueError("the cameras must look at a common subject, along their -z axes")
    return Camera(
        Matrix3f(axes.transpose(1, 2, 0)),
        Array3f((positions - middle).T / half_width),
        *map(Array2f, lenses.transpose(1, 2, 0)),
    )


def synthetic(size, count=40):
    """Striped, glossy balls on a chequered plate, seen from all around."""
    poses = []
    for i in range(count):
        z = 0.15 + 0.7 * i / count
        back = np.array([np.cos(2.4 * i), np.sin(2.4 * i), 0]) * np.sqrt(1 - z * z) + [0, 0, z]
        right = np.cross([0, 0, 1], back)
        poses.append(np.column_stack([right, np.cross(back, right), back, back]))
    cameras = make_cameras(np.array(poses), np.tile([[1.6, 1.6], [0.5, 0.5]], (count, 1, 1)))
    uv = pixel_centers(2 * size, 2 * size)
    pictures = (shade(*jc.gather(Camera, cameras, i).ray(uv)).numpy().T for i in range(count))
    return cameras, [images.shrink(p.reshape(2 * size, 2 * size, 3), size) for p in pictures]


def shade(origin, direction):
    t = (-0.3 - origin.z) / direction.z
    p = origin + t * direction
    tile = jc.select(jc.sin(9 * p.x) * jc.sin(9 * p.y) > 0, 0.6, 0.15)
    colour = Array3f(jc.select((t > 0) & (jc.norm(p.xy) < 0.85), tile, 1))
    for center, radius, albedo in [
        ([-0.25, -0.2, 0.1], 0.4, [0.9, 0.2, 0.05]),
        ([0.45, -0.1, -0.05], 0.25, [0.05, 0.25, 0.9]),
        ([0, 0.5, -0.08], 0.22, [0.1, 0.6, 0.1]),
    ]:
        offset = origin - center
        middle = -jc.dot(offset, direction)
        square = middle**2 - jc.squared_norm(offset) + radius**2
        near = middle - jc.safe_sqrt(square)
        normal = (offset + near * direction) / radius
        diffuse = (0.55 + 0.45 * normal.z) * jc.select(jc.sin(12 * normal.z) > 0, 1, 0.4)
        gloss = jc.maximum(jc.dot(normal, jc.normalize([0, 0, 1] - direction)), 0) ** 30
        hit = (square > 0) & ((near < t) | (t < 0))
        colour[hit], t[hit] = Array3f(albedo) * diffuse + 0.3 * gloss, near
    return jc.linear_to_srgb(colour)


def on_white(pictures):
    """Whether these show an object without surroundings."""
    return np.mean([np.mean(picture[[0, -1]] > 0.98) for picture in pictures]) > 0.5


class Pixels:
    """All pixels of some views, to draw from."""

    def __init__(self, cameras, pictures):
        self.cameras, self.count = cameras, len(pictures)
        self.sizes = jc.Array2u(np.array([picture.shape[1::-1] for picture in pictures]).T)
        self.starts = jc.prefix_sum(jc.prod(self.sizes))
        self.colours = Float(np.concatenate(pictures, axis=None))

    def draw(self, rng, count):
        """The origins and the directions of random rays, and their colours."""
        view = rng.integers(UInt32, count, 0, self.count)
        size, start = jc.gather(jc.Array2u, self.sizes, view), jc.gather(UInt32, self.starts, view)
        xy = rng.integers(jc.Array2u, (2, count), 0, 2**30) % size
        ray = jc.gather(Camera, self.cameras, view).ray((xy + 0.5) / size)
        return *ray, jc.gather(Array3f, self.colours, start + xy.y * size.x + xy.x)
