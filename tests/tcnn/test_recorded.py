"""Initial parameters, outputs and gradients against those of the real tinycudann."""

from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from jitcore import tcnn  # noqa: E402
from tests.tcnn.recording import CASES, INTERIOR, measure  # noqa: E402

RECORDED = dict(np.load(Path(__file__).with_name("recorded.npz")))

# Gradients that are not compared. test_modules.py checks such ones against finite differences.
DIFFERENT = {
    "composite_overlap": ["dx"],  # It keeps the gradient of only one of the parts.
    "composite_unused": ["dx"],  # It leaves that of an unused input uninitialised.
    "composite_unused_padded": ["dx"],
    "output_SiLU": ["dx", "dparams"],  # Its derivatives of these two are wrong.
    "output_Sine": ["dx", "dparams"],
    "network_default": ["dx", "dparams"],  # Of 640 ReLUs, float16 rounds some to the other side.
}


@pytest.mark.parametrize("name", CASES)
def test_a_configuration_gives_the_recorded_numbers(name, device):
    kind, *arguments = CASES[name]
    is_half = RECORDED[f"{name}.y"].dtype == np.float16
    settings = {"dtype": torch.float16} if is_half and device == "cpu" else {}
    found = measure(getattr(tcnn, kind)(*arguments, **settings).to(device))
    # Its sines are approximate, by 7e-4 in the twelfth octave.
    precision = 5e-3 if is_half else 1e-3 if name == "frequency_default" else 2e-5
    for key in found.keys() - DIFFERENT.get(name, []):
        # At 0 and 1 a triangle wave has kinks, and past them its OneBlob has other slopes.
        rows = INTERIOR if key == "dx" else ...
        got, wanted = found[key][rows], RECORDED[f"{name}.{key}"][rows]
        tolerance = {"size": 0, "initial": 1e-6}.get(key, precision) * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=key, strict=True)
