"""The NeRF, the splats and the jelly, with tiny settings."""

import numpy as np
import pytest

import jitcore as jc

best = "cuda" if jc.has_backend(jc.JitBackend.CUDA) else "llvm"
pytestmark = pytest.mark.parametrize("native", [best], indirect=True)


def gain(example, name, path, *options):
    """By how many dB the picture is nearer to the unseen view than that view's mean colour is."""
    example(name).main(["--out", str(path), "--size", "16", *options])
    images, unseen = example("images"), example("views").load(None, 16)[1][-1]
    return images.psnr(images.load(path), unseen) - images.psnr(unseen.mean((0, 1)), unseen)


def test_nerf_renders_an_unseen_view(example, tmp_path, monkeypatch):
    for name, value in {"BATCH": 256, "LEVELS": 2, "CELLS": 8, "STRIDE": 0.2}.items():
        monkeypatch.setattr(example("nerf"), name, value)
    assert gain(example, "nerf", tmp_path / "out.png", "--steps", "150") > 5


def test_splats_render_an_unseen_view(example, tmp_path):
    assert gain(example, "splats", tmp_path / "out.png", "--steps", "16", "--count", "200") > 4
    del example("splats").project  # A fragment's traces would count as a leak.


def test_the_jelly_gets_nearer_to_the_target(example, tmp_path, monkeypatch, capsys):
    mpm = example("mpm")
    monkeypatch.setattr(mpm, "STEPS_PER_FRAME", 2)
    monkeypatch.setattr(mpm, "TARGET", [0.18, 0.602])
    mpm.main(["--out", str(tmp_path / "out.png"), "--frames", "1", "--steps", "6"])
    *_, before, _, after = capsys.readouterr().out.split()
    assert float(after) < 0.3 * float(before)
    assert np.ptp(example("images").load(tmp_path / "out.png")[..., 2]) > 0.9
    del mpm.step
