"""The GPU's code computes what NumPy does, with no race, on every kind of card."""

import pytest

from tests.assembling import assembling
from tests.ptx.device import simulated
from tests.ptx.selection import MODELS
from tests.ptx.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("model", MODELS)
def test_a_workload_is_right(model, name):
    with simulated(model) as driver, assembling(driver):
        WORKLOADS[name]()
