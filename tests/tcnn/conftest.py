import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Each of PyTorch's devices. The CPU takes the reference back end, which compiles nothing."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    monkeypatch.setenv("JITCORE_BACKEND", "reference")
    return request.param
