import re
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


def test_the_field_learns_the_distance_and_its_slope(capsys):
    torch.manual_seed(0)
    main = runpy.run_path(Path(__file__).parents[2] / "examples" / "torch_sdf.py")["main"]
    main(["--levels", "2", "--batch", "256", "--steps", "120"])
    distance, slope = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert distance < 0.02 and slope < 0.15
    del main.__globals__["Field"].distance  # Its recordings hold constants.
