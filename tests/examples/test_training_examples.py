"""The examples that train a network, with small settings."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

import jitcore as jc


def test_fit_image_reproduces_a_photograph_at_its_own_size(example, tmp_path, capsys):
    picture = data.astronaut()[60:180:3, 150:300:3]
    Image.fromarray(picture).save(source := tmp_path / "in.png")
    example("fit_image").main([str(source), "--out", str(tmp_path / "out.png"), "--steps", "120"])
    with Image.open(tmp_path / "out.png") as file:
        error = np.asarray(file, float) - picture
    psnr = 10 * np.log10(255**2 / np.mean(error**2))
    assert psnr > 30 and float(capsys.readouterr().out.split()[1]) > 30


PICTURES = {  # A mode, a pixel, and its colour. White shows through what is transparent.
    "grey": ("L", 51, [0.2] * 3),
    "two tones": ("1", 1, [1] * 3),
    "grey and alpha": ("LA", (0, 204), [0.2] * 3),
    "RGBA": ("RGBA", (255, 0, 0, 204), [1, 0.2, 0.2]),
    "palette": ("P", (51, 102, 255), [0.2, 0.4, 1]),
    "16 bits": ("I;16", 1000, [1000 / 65535] * 3),
}


@pytest.mark.parametrize("native", ["llvm"], indirect=True)
@pytest.mark.parametrize("kind", PICTURES)
def test_every_kind_of_picture_loads_as_rgb(example, tmp_path, kind):
    mode, pixel, colour = PICTURES[kind]
    Image.new(mode, (3, 2), pixel).save(path := tmp_path / "in.png")
    np.testing.assert_allclose(example("images").load(path), np.tile(colour, (2, 3, 1)), atol=1e-6)


def test_neural_sdf_learns_a_distance_and_traces_it(example):
    sdf = example("neural_sdf")
    net = sdf.train(steps=500, batch=1024)
    p = jc.rng(seed=1).uniform(jc.Array3f, (3, 2000), -1, 1)
    d, gradient = sdf.distance_and_gradient(net, p)
    assert np.mean((d < 0).numpy() == sdf.inside(p).numpy()) > 0.95
    assert np.median(abs(jc.norm(gradient).numpy() - 1)) < 0.15
    picture = sdf.render(net, 32)
    orange = picture[..., 0] > 1.2 * picture[..., 2]
    assert 0.3 < orange.mean() < 0.5 and not orange[0].any()


@pytest.mark.parametrize(
    "native", ["cuda" if jc.has_backend(jc.JitBackend.CUDA) else "llvm"], indirect=True
)
def test_tcnn_sdf_learns_a_ring_and_renders_it(example, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available() != jc.has_backend(jc.JitBackend.CUDA):
        pytest.skip("PyTorch has no GPU")
    sdf = example("tcnn_sdf")
    monkeypatch.setattr(sdf, "BATCH", 512)
    monkeypatch.setitem(sdf.GRID, "n_levels", 1)
    torch.manual_seed(0)
    sdf.main(["--out", str(path := tmp_path / "ring.png"), "--size", "32", "--steps", "100"])
    picture = example("images").load(path)
    orange = picture[..., 0] > 1.2 * picture[..., 2]
    assert 0.15 < orange.mean() < 0.35 and not orange[16, 16] and not orange[0].any()
