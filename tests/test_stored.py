"""Files that format 1 wrote must open in every later release, so those in tests/stored/ are never rewritten.

Each was made by `torch.save` from the function of its name below.
"""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import hodsl
from hodsl import stored
from tests.small import close, entries, refusal, sparse

RULES = "y[i] = c * lin(x[i]) + shift\nh[i] = eps * y[i] + sum_j A[j,i] * y[j]"


def module(scale=1.0):
    lin = nn.Linear(2, 1)
    lin.load_state_dict({"weight": scale * torch.tensor([[1.0, 2.0]]), "bias": scale * torch.tensor([3.0])})
    eps, shift = nn.Parameter(torch.tensor(scale * 0.5)), torch.tensor([scale * 10.0])
    return hodsl.compile(RULES, backend="scatter", lin=lin, eps=eps, shift=shift, c=2)


def state_dict():
    return module().state_dict()


def sparse_tensor():
    return sparse({(2, 1): 1.0, (0, 0): 2.0, (1, 2): 3.0}, batch=torch.tensor([0, 1, 1]))


def masked_tensor():
    return sparse_tensor().to_masked()


def load(name):
    return torch.load(Path(__file__).parent / "stored" / f"{name}.1.pt", weights_only=name == "state_dict")


def check_layer(layer):
    close(layer(x=torch.eye(2), A=sparse([(0, 1)], (2, 2))), [[9], [28]])
    assert {name for name, _ in layer.named_parameters()} == {"eps", "lin.weight", "lin.bias"}


def check_tensor(X):
    assert entries(X) == {(2, 1): 1, (0, 0): 2, (1, 2): 3}
    close(hodsl.compile("y[] = sum_{i,j} X[i,j]", backend="scatter")(X=X), [2, 4])


def test_a_module():
    check_layer(load("module"))


def test_a_state_dict():
    layer = module(scale=0.0)
    layer.load_state_dict(load("state_dict"))
    check_layer(layer)


def test_a_sparse_tensor():
    X = load("sparse_tensor")
    assert X.indices.tolist() == [[2, 0, 1], [1, 0, 2]]
    check_tensor(X)


def test_a_masked_tensor():
    X = load("masked_tensor")
    close(X.data, [[[2, 0], [0, 0]], [[0, 3], [1, 0]]])
    check_tensor(X.to_sparse())


@pytest.mark.parametrize("make", [module, sparse_tensor, masked_tensor])
def test_a_file_from_a_newer_release_is_refused(make, monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as newer:
        newer.setattr(stored, "FORMAT", stored.FORMAT + 1)
        torch.save(make(), file)
    assert "upgrade" in refusal(torch.load, io.BytesIO(file.getvalue()), weights_only=False)
