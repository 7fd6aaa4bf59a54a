"""PyGHO's layers in its sparse mode, with our modules and precomputed tables. PyGHO is optional."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.layer_plain import Tables
from benchmarks.pygho_operators import INSTALLED, sparse_tensor

if INSTALLED:
    from pygho.honn import Conv

# PyGHO's name for each of our MLPs, where it is not "lin".
MLPS = {
    "PPGNConv": {"left": "lin1", "right": "lin2"},
    "GNNAKConv": {"message": "lin0", "mlp": "lin"},
    "SUNConv": {"message": "lin0", "mlp": "lin1_1"},
}


def twin(layer: Any, width: int) -> nn.Module:
    """The layer of the same name, with the same weights."""
    name, placeholder = type(layer).__name__, {"numlayer": 1, "tailact": False}
    mlps = MLPS.get(name, {"mlp": "lin"})
    conv = getattr(Conv, name)(
        width, width, **dict.fromkeys(["mlp0", "mlp1"] if "message" in mlps else ["mlp"], placeholder)
    )
    for ours, theirs in mlps.items():
        setattr(conv, theirs, getattr(layer, ours))
    if name == "SUNConv":
        linears = layer.other, layer.diagonal
        conv.lin1_0.weight = nn.Parameter(torch.stack([linear.weight.T for linear in linears]))
        conv.lin1_0.bias = nn.Parameter(torch.stack([linear.bias for linear in linears]))
    return conv


def arguments(tables: Tables, X: Tensor, A: Tensor | None = None) -> tuple[object, ...]:
    keys = {"inside": f"X___{len(tables.tuples) - 1}___A", "across": "A___1___X", "square": "X___1___X"}
    by_key = {f"X___{keys[name]}___0___acd": torch.stack(table) for name, table in tables.joins.items()}
    nodes = len(tables.counts)
    return sparse_tensor(tables.edges, A, nodes), sparse_tensor(tables.tuples, X, nodes), by_key
