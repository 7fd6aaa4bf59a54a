import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["scatter", "numba"])
def backend(request):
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
