"""Reading pictures and cameras from a transforms.json."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.spatial.transform import Rotation

import jitcore as jc

pytestmark = pytest.mark.parametrize("native", ["llvm"], indirect=True)
TURNS = Rotation.random(3, rng=0).as_matrix()


def capture(folder, ending=".png", mode="RGB", scale=1, shift=0):
    """Three grey pictures of 8 x 6 pixels, from cameras 4 * scale away from `shift`."""
    (folder / "train").mkdir(exist_ok=True)
    frames = []
    for i, turn in enumerate(TURNS):
        Image.new("L", (8, 6), 51).convert(mode).save(folder / f"train/r.{i}{ending}")
        pose = np.eye(4)
        pose[:3] = np.column_stack([turn, 4 * scale * turn[:, 2] + shift])
        frames.append({"file_path": f"./train/r.{i}", "transform_matrix": pose.tolist()})
    return {"camera_angle_x": 2 * np.arctan(0.25), "frames": frames}


def assert_sees(views, cameras, lenses):
    """A point lies on the ray through the pixel to which OpenGL's convention projects it."""
    point = np.array([0.3, -0.2, 0.5])
    for i, (turn, (fx, fy, cx, cy)) in enumerate(zip(TURNS, lenses)):
        x, y, z = turn.T @ point - [0, 0, 4]
        uv = jc.Array2f(float(cx - fx * x / z) / 8, float(cy + fy * y / z) / 6)
        origin, direction = jc.gather(views.Camera, cameras, i).ray(uv)
        assert jc.allclose(jc.normalize(point.tolist() - origin), direction, atol=1e-5)


@pytest.mark.parametrize("mode", ["RGBA", "L", "P"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blender_files_load_however_they_were_saved(example, tmp_path, mode, encoding):
    text = json.dumps(capture(tmp_path, mode=mode), indent=1).replace("train/", r"train\\")
    (tmp_path / "transforms_train.json").write_text(text, encoding, newline="\r\n")
    cameras, pictures = example("views").load(tmp_path, 100)
    assert_allclose(pictures, np.full((3, 6, 8, 3), 0.2))
    assert_sees(example("views"), cameras, [(16, 16, 4, 3)] * 3)


def test_nerfstudio_files_load_at_any_scale_with_a_lens_for_each_frame(example, tmp_path):
    frames = capture(tmp_path, ".jpg", scale=1000, shift=[5e6, 0, -70])["frames"]
    frames[1] |= {"fl_x": 100, "fl_y": 120, "cx": 50, "file_path": "train/r.1.jpg"}
    file = {"fl_x": 160, "fl_y": 170, "cx": 42, "cy": 28, "w": 80, "h": 60, "k1": 0.0}
    (tmp_path / "transforms.json").write_text(json.dumps(file | {"frames": frames}))
    cameras, pictures = example("views").load(tmp_path / "transforms.json", 4)
    assert_allclose(pictures, np.full((3, 3, 4, 3), 0.2))
    usual = 16, 17, 4.2, 2.8
    assert_sees(example("views"), cameras, [usual, (10, 12, 5, 2.8), usual])


def test_a_frames_own_angle_wins_and_empty_values_are_left_out(example, tmp_path):
    frames = capture(tmp_path, ".webp")["frames"]
    frames[0]["camera_angle_x"] = 2 * np.arctan(0.5)
    file = {"fl_x": "16", "fl_y": 0, "cx": None, "mask_path": None, "frames": frames}
    (tmp_path / "transforms.json").write_text(json.dumps(file))
    cameras, _ = example("views").load(tmp_path, 100)
    assert_sees(example("views"), cameras, [(8, 8, 4, 3), (16, 16, 4, 3), (16, 16, 4, 3)])


@pytest.mark.parametrize(
    "distortion",
    [
        {"k1": -0.9, "k2": 0.5, "p1": 0.1, "p2": -0.2},
        {"distortion_params": [-0.9, 0.5, 0, 0, 0.1, -0.2]},
    ],
)
def test_a_distorted_picture_becomes_that_of_a_pinhole(example, tmp_path, distortion):
    lens = {"fl_x": 16, "fl_y": 8, "cx": 3.5} | distortion
    (tmp_path / "transforms.json").write_text(json.dumps(capture(tmp_path) | lens))
    Image.fromarray(np.uint8(np.add.outer(20 * np.r_[:6], 10 * np.r_[:8]))).save(
        tmp_path / "train/r.0.png"
    )
    x, y = (6.5 - 3.5) / 16, (1.5 - 3) / 8
    r2 = x * x + y * y
    radial = 1 - 0.9 * r2 + 0.5 * r2 * r2
    u = 3.5 + 16 * (x * radial + 2 * 0.1 * x * y - 0.2 * (r2 + 2 * x * x))
    v = 3 + 8 * (y * radial - 2 * 0.2 * x * y + 0.1 * (r2 + 2 * y * y))
    seen = example("views").load(tmp_path, 100)[1][0][1, 6]
    assert_allclose(255 * seen, 10 * (u - 0.5) + 20 * (v - 0.5), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_fisheye": True}, "fisheye"),
        ({"camera_model": "OPENCV_FISHEYE"}, "pinhole"),
        ({"latlong": True}, "latlong"),
        ({"fl_x": np.nan}, "positive fl_x"),
        ({"camera_angle_x": 28}, "radians"),
        ({"transform_matrix": np.zeros((4, 4)).tolist()}, "singular"),
        ({"file_path": "bright.tif"}, "bright.tif: expected floats from 0 to 1"),
        ({"file_path": "wide.tif"}, "wide.tif: .* 8 or 16 bits"),
        ({"mask_path": "mask.png"}, "mask_path"),
        ({"file_path": "train/lost"}, "lost is missing"),
        ({"file_path": "twice"}, "twice.png and .*twice.jpg both exist"),
        ({"file_path": "turned.jpg"}, "EXIF"),
        ({"w": 6, "h": 8}, "8 x 6 pixels, but its camera has 6 x 8"),
        ({"transform_matrix": [1, 2]}, "4 x 4"),
        ({"transform_matrix": np.eye(4).tolist()}, "common subject"),
    ],
)
def test_what_cannot_be_read_is_named(example, tmp_path, change, message):
    exif = Image.Exif()
    exif[0x0112] = 3
    for name in "twice.png", "twice.jpg", "turned.jpg":
        Image.new("L", (8, 6)).save(tmp_path / name, exif=exif)
    Image.new("F", (8, 6), 200).save(tmp_path / "bright.tif")
    Image.new("I", (8, 6), 200).save(tmp_path / "wide.tif")
    file = capture(tmp_path)
    file["frames"] = [frame | change for frame in file["frames"]]
    (tmp_path / "transforms.json").write_text(json.dumps(file))
    with pytest.raises((OSError, ValueError), match=message):
        example("views").load(tmp_path, 100)
