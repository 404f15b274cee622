import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from PIL import Image

import jitcore as jc


@pytest.fixture
def tracer(native, monkeypatch):
    """The example, on the types of each back end."""
    for name in "PCG32", "Array3f", "Bool", "Float", "TensorXf", "UInt32":
        monkeypatch.setattr(jc, name, getattr(native, name))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module("path_tracer")
    del sys.modules["path_tracer"]


def test_a_furnace_glows_evenly_whatever_is_in_it(tracer):
    # Walls in equilibrium have the radiance emission / (1 - albedo). What absorbs nothing vanishes.
    wall = tracer.material([0.2, 0.5, 0.8], emission=1)
    x, y, z = (tracer.Array3f(axis) for axis in (5 * np.eye(3)).tolist())
    axes = (x, y, z), (y, z, x), (z, x, y)
    scene = [tracer.Rectangle(a * side, u, v, wall) for a, u, v in axes for side in (-1, 1)]
    for side in -1, 1:
        lossless = tracer.material(1, mirror=side < 0)
        scene.append(tracer.Sphere(tracer.Array3f(side * 0.7, 0, 0), 0.6, lossless))
    pixels = tracer.render(scene, 8, 2048).numpy() / [[1.25], [2], [5]]
    assert_allclose(pixels.mean(axis=1), 1, atol=0.01)
    assert_allclose(pixels, 1, atol=0.1)


def test_the_box_is_one_kernel_with_a_red_wall_a_green_wall_and_a_lamp(tracer, launches, tmp_path):
    pixels = tracer.render(tracer.cornell_box(), 32, 64)
    jc.eval(pixels)
    assert len(launches()) == 1 and np.isfinite(pixels.numpy()).all()
    tracer.main(["--out", str(tmp_path / "box.png"), "--size", "32", "--spp", "64"])
    with Image.open(tmp_path / "box.png") as file:
        picture = np.asarray(file)
    left, right = (picture[10:20, columns].mean(axis=(0, 1)) for columns in np.s_[:4, -4:])
    assert left[0] > 2 * left[1] and right[1] > 1.5 * right[0] and picture[3, 16].min() == 255


def test_a_mesh_from_a_file_stands_on_the_floor(tracer, tmp_path):
    for name in "brick.obj", "brick.ply":
        trimesh.creation.box(bounds=[[10, 10, 10], [30, 20, 20]]).export(tmp_path / name)
        vertices = tracer.load(tmp_path / name).mesh.vertices.numpy()
        assert_allclose(
            [vertices.min(0), vertices.max(0)], [[-0.65, -1, -0.325], [0.65, -0.35, 0.325]]
        )
    out = tmp_path / "brick.png"
    tracer.main(["--mesh", str(tmp_path / name), "--out", str(out), "--size", "32", "--spp", "64"])
    with Image.open(out) as file:
        red, _, blue = np.asarray(file)[21:25, 12:20].mean(axis=(0, 1))
    assert red > 1.3 * blue > 0  # The floor and the back wall are nearly grey.


def test_an_obj_file_loads_however_it_was_saved(tracer, tmp_path):
    path, text = tmp_path / "one.OBJ", "v\t0 0 0\nv 2 0 0 # Größe\n v 0 1 0\n{}\nv 0 -9 0\n"
    for encoding, face in ("utf-8-sig", "f\t1 2 \\\n3"), ("cp1252", "  f -3//1 -2//1 -1//1"):
        path.write_text(text.format(face), encoding, newline="\r\n")
        assert_allclose(tracer.load(path).mesh.vertices.numpy().max(0), [0.65, -0.35, 0], 1e-6)


def test_a_mesh_that_cannot_be_read_is_refused_with_the_cause(tracer, tmp_path, capsys):
    box, corners = trimesh.creation.box(), b"v 0 0 0\nv 2 0 0\nv 0 1 0\n"
    for name, data, cause in [
        ("a.obj", corners + b"f 0 1 2", "from 1"),
        ("a.obj", corners + b"f 1 1 2", "no triangles"),
        ("a.obj", corners + b"v nan 0 0\nf 1 2 3\nf 1 2 4", "not finite"),
        ("a.ply", box.export(file_type="ply")[:-9], "cut short"),
        ("a.ply", box.export(file_type="ply", encoding="ascii")[:-8], "fewer faces"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(SystemExit):
            tracer.main(["--mesh", str(tmp_path / name)])
        assert cause in capsys.readouterr().err
