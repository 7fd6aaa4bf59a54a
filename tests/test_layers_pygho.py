"""Seven layers equal PyGHO's in its sparse mode, given the same weights. Skipped unless PyGHO imports."""

import pytest
import torch

import hodsl
import hodsl.nn as layers

pygho = pytest.importorskip("pygho")
Conv = pytest.importorskip("pygho.honn.Conv")
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:acd is not found")]

NODES, WIDTH = 7, 4
MLP = {"numlayer": 2, "tailact": True, "norm": "bn", "act": "silu"}

# PyGHO's layer, and its name for each of our MLPs.
PEERS = {
    "NGNNConv": (lambda aggr: Conv.NGNNConv(WIDTH, WIDTH, aggr, mlp=MLP), {"mlp": "lin"}),
    "I2Conv": (lambda aggr: Conv.I2Conv(WIDTH, WIDTH, aggr, mlp=MLP), {"mlp": "lin"}),
    "SSWLConv": (lambda aggr: Conv.SSWLConv(WIDTH, WIDTH, aggr, mlp=MLP), {"mlp": "lin"}),
    "DSSGNNConv": (lambda aggr: Conv.DSSGNNConv(WIDTH, WIDTH, aggr, aggr, mlp=MLP), {"mlp": "lin"}),
    "PPGNConv": (lambda aggr: Conv.PPGNConv(WIDTH, WIDTH, aggr, mlp=MLP), {"left": "lin1", "right": "lin2"}),
    "GNNAKConv": (
        lambda aggr: Conv.GNNAKConv(WIDTH, WIDTH, aggr, mlp0=MLP, mlp1=MLP),
        {"message": "lin0", "mlp": "lin"},
    ),
    "SUNConv": (
        lambda aggr: Conv.SUNConv(WIDTH, WIDTH, aggr, mlp0=MLP, mlp1=MLP),
        {"message": "lin0", "mlp": "lin1_1"},
    ),
}


def random_tensors(mask):
    indices = mask.nonzero().T
    values = torch.randn(indices.shape[1], WIDTH, requires_grad=True)
    peer = pygho.SparseTensor(indices, values, [*mask.shape, WIDTH], is_coalesced=True)
    return hodsl.SparseTensor(indices, values, shape=mask.shape), peer


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("name", PEERS)
def test_equals_pygho(name, aggr):
    make_peer, mlps = PEERS[name]
    peer, layer = make_peer(aggr), getattr(layers, name)(WIDTH, WIDTH, aggr, backend="scatter")
    for ours, theirs in mlps.items():
        setattr(layer, ours, getattr(peer, theirs))
    if name == "SUNConv":
        for linear, weight, bias in zip([layer.other, layer.diagonal], peer.lin1_0.weight, peer.lin1_0.bias):
            linear.load_state_dict({"weight": weight.T, "bias": bias})

    # Directed. The diagonal is whole, because PyGHO reads another tuple in place of a missing one.
    tuples = torch.rand([NODES] * (3 if name == "I2Conv" else 2)) < 0.6
    X, peer_X = random_tensors(tuples | torch.eye(NODES, dtype=torch.bool))
    A, peer_A = random_tensors(torch.rand(NODES, NODES) < 0.4)
    found, expected = layer({"X": X, "A": A}).values, peer(peer_A, peer_X, {}).values
    torch.testing.assert_close(found, expected)

    weights = torch.randn_like(expected)
    leaves = [X.values, A.values, *(weight for ours in mlps for weight in getattr(layer, ours).parameters())]
    gradients = [torch.autograd.grad(result, leaves, weights, materialize_grads=True) for result in (found, expected)]
    torch.testing.assert_close(*gradients)
