import pytest
import torch

import hodsl
from tests import devices

devices.set_up_triton()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def triton_on_the_gpu(request, monkeypatch):
    """Tests that take "triton" as a parameter make their tensors on the CPU."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if devices.DEVICE == "cuda" and any(value == "triton" for value in parameters.values() if isinstance(value, str)):
        monkeypatch.setattr(hodsl, "compile", devices.compiling_for("cuda"))


@pytest.fixture(params=["scatter", "numba"])
def backend(request):
    """Those that run on a CPU."""
    return request.param


@pytest.fixture(params=["scatter", "numba", devices.TRITON])
def any_backend(request):
    return request.param


@pytest.fixture(params=["sparse", "masked"])
def strategy(request):
    return request.param


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
