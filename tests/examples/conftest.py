import importlib
import sys
from pathlib import Path

import pytest

import jitcore as jc

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(native, monkeypatch):
    """Imports an example on the types of each back end."""
    for name, value in vars(native).items():
        if isinstance(value, type) and hasattr(jc, name):
            monkeypatch.setattr(jc, name, value)
    monkeypatch.syspath_prepend(EXAMPLES)
    yield importlib.import_module
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)
