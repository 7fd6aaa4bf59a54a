"""What the layer benchmark measures: for each layer, its inputs, its peers and its matrix products."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hodsl
import hodsl.nn as layers
from benchmarks import layer_plain as plain
from benchmarks import layer_pygho
from benchmarks.layer_graphs import Graphs
from benchmarks.layer_plain import HEADS, Blocks, Tables
from examples.molecules import offsets
from examples.plain_tables import Table, join, k_hop_pairs, product_table


class TooLarge(Exception):
    """The peers would not fit in memory."""


class Peer(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    compiles: bool = True


@dataclass
class Workload:
    layer: hodsl.Module
    inputs: dict[str, Any]
    peers: dict[str, Peer]  # the first is the reference; all use the layer's own parameters where they can
    products: list[tuple[int, int]]  # the rows and input width of each Linear, placed where it has fewest rows


@dataclass
class Setting:
    graphs: Graphs
    width: int
    device: torch.device
    limit: float  # bytes
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def features(self, rows: int) -> Tensor:
        return torch.randn(rows, self.width, generator=self.generator).to(self.device).requires_grad_()

    def sparse(self, tuples: Tensor, values: Tensor | None) -> hodsl.SparseTensor:
        shape, batch = [self.graphs.nodes] * len(tuples), self.graphs.batch.to(self.device)
        return hodsl.SparseTensor(tuples.to(self.device), values, shape=shape, batch=batch)

    def check_fits(self, size: int) -> None:
        if size > self.limit:
            raise TooLarge(f"about {size / 1e9:.1f} GB")

    def check_join(self, left: Tensor, right: Tensor) -> None:
        self.check_fits(100 * int(torch.bincount(right[0], minlength=self.graphs.nodes)[left[-1]].sum()))

    def check_messages(self, count: int) -> None:
        self.check_fits(count * self.width * 4 * 5)  # two factors, their product and two gradients


def _on_subgraphs(
    kind: Callable[[int, int], hodsl.Module],
    by_hand: Callable[..., Tensor],
    joins: Iterable[str],
    per_tuple: list[int],
    per_node: list[int],
    setting: Setting,
) -> Workload:
    """`per_tuple` and `per_node` have the input of each Linear, in widths."""
    graphs, width, device = setting.graphs, setting.width, setting.device
    tuples, _ = k_hop_pairs(graphs.edges, graphs.nodes, graphs.hops)
    if kind is layers.I2Conv:
        setting.check_join(graphs.edges.flip(0), tuples)
        edge_rows, pair_rows = join(graphs.edges.flip(0), tuples, graphs.nodes)
        tuples = torch.cat([graphs.edges[:, edge_rows], tuples[1:, pair_rows]])
    factors = {"inside": (tuples, graphs.edges), "across": (graphs.edges, tuples), "square": (tuples, tuples)}
    found = {}
    for name in joins:
        setting.check_join(*factors[name])
        table = product_table(*factors[name], graphs.nodes, on=tuples)
        setting.check_messages(len(table.out))
        found[name] = Table(*(rows.to(device) for rows in table))
    diagonal = (tuples[0] == tuples[1]).nonzero().squeeze(1)
    counts = torch.bincount(tuples[0], minlength=graphs.nodes)[:, None].float()
    tables = Tables(graphs.edges.to(device), tuples.to(device), diagonal.to(device), counts.to(device), found)

    layer = kind(width, width).to(device)
    patterns = {name: rows for name, rows in [("X", tuples), ("A", graphs.edges)] if name in layer.inputs}
    values = {name: setting.features(rows.shape[1]) for name, rows in patterns.items()}
    peers = {"plain": Peer(by_hand, (layer, tables, *values.values()))}
    if layer_pygho.INSTALLED:
        peers["pygho"] = Peer(layer_pygho.twin(layer, width), layer_pygho.arguments(tables, **values))
    products = [(tuples.shape[1], k * width) for k in per_tuple] + [(graphs.nodes, k * width) for k in per_node]
    return Workload(layer, {name: setting.sparse(patterns[name], values[name]) for name in values}, peers, products)


def _on_all_pairs(
    layer: hodsl.Module, by_hand: Callable[..., Tensor], per_pair: list[int], order: int, setting: Setting
) -> Workload:
    """The peer's largest arrays have a feature for each padded tuple of this `order`."""
    sizes, device = torch.bincount(setting.graphs.batch), setting.device
    n = int(sizes.max())
    setting.check_messages(len(sizes) * n**order * (3 if order == 2 else 1))  # an MLP keeps more than a product
    nodes = torch.arange(n) < sizes[:, None]
    mask = nodes[:, :, None] & nodes[:, None]
    graph, *local = mask.nonzero().T
    blocks = Blocks(nodes.to(device), None if mask.all() else mask.flatten().nonzero().squeeze(1).to(device))
    X = setting.sparse(torch.stack(local) + offsets(sizes)[graph], setting.features(len(graph)))
    peers = {"einsum": Peer(by_hand, (layer.to(device), blocks, X.values))}
    return Workload(layer, {"X": X}, peers, [(X.nnz, k * setting.width) for k in per_pair])


def _dense_ppgn(setting: Setting) -> Workload:
    return _on_all_pairs(layers.PPGNConv(setting.width, setting.width), plain.dense_ppgn, [1] * 4, 2, setting)


def _edge_transformer(setting: Setting) -> Workload:
    layer = layers.EdgeTransformer(setting.width, HEADS)
    return _on_all_pairs(layer, plain.edge_transformer, [1] * 5 + [2, 2], 3, setting)


GCN = """
L[j,i] = A[j,i] + (1 if i == j)
deg[i] = sum_j L[j,i]
h[i] = sum_j L[j,i] * lin(x[j]) / sqrt(deg[i] * deg[j]) + bias
"""
GINE = "h[i] = mlp(x[i] + sum_j relu(x[j] + A[j,i]))"
GATV2 = f"""
s[i] = heads(left(x[i]), {HEADS})
t[i] = heads(right(x[i]), {HEADS})
h[i] = flatten(sum_j(softmax_j(dot(att, leaky_relu(s[j] + t[i], 0.2))) * s[j] if A[j,i] or i == j)) + bias
"""


def _on_nodes(layer: hodsl.Module, conv: nn.Module, linears: int, setting: Setting, *edge_features: Tensor) -> Workload:
    edges, x = setting.graphs.edges.to(setting.device), setting.features(setting.graphs.nodes)
    setting.check_messages(edges.shape[1])
    inputs = {"x": x, "A": setting.sparse(edges, *edge_features or [None])}
    peers = {"pyg": Peer(conv, (x, edges, *edge_features))}
    return Workload(layer, inputs, peers, [(len(x), setting.width)] * linears)


def _gcn(setting: Setting) -> Workload:
    from torch_geometric.nn import GCNConv

    conv, twin = (GCNConv(setting.width, setting.width, cached=True).to(setting.device) for _ in range(2))
    twin.lin, twin.bias = conv.lin, conv.bias
    workload = _on_nodes(hodsl.compile(GCN, lin=conv.lin, bias=conv.bias), conv, 1, setting)
    # Given a sparse matrix, PyG makes no messages.
    x, edges = workload.peers["pyg"].arguments
    matrix = torch.sparse_coo_tensor(edges, x.new_ones(edges.shape[1]), (len(x), len(x)), check_invariants=True)
    workload.peers["pyg-csr"] = Peer(twin, (x, matrix.to_sparse_csr()), compiles=False)
    return workload


def _gine(setting: Setting) -> Workload:
    from torch_geometric.nn import GINEConv

    conv = GINEConv(layers.mlp(setting.width, setting.width)).to(setting.device)
    return _on_nodes(
        hodsl.compile(GINE, mlp=conv.nn), conv, 2, setting, setting.features(setting.graphs.edges.shape[1])
    )


def _gatv2(setting: Setting) -> Workload:
    from torch_geometric.nn import GATv2Conv

    conv = GATv2Conv(setting.width, setting.width // HEADS, HEADS).to(setting.device)
    layer = hodsl.compile(GATV2, left=conv.lin_l, right=conv.lin_r, att=conv.att, bias=conv.bias)
    return _on_nodes(layer, conv, 2, setting)


SEVEN: dict[str, Callable[[Setting], Workload]] = {
    "ngnn": partial(_on_subgraphs, layers.NGNNConv, plain.ngnn, ["inside"], [1, 1], []),
    "sswl": partial(_on_subgraphs, layers.SSWLConv, plain.sswl, ["inside", "across"], [3, 1], []),
    "dssgnn": partial(_on_subgraphs, layers.DSSGNNConv, plain.dssgnn, ["inside"], [1, 1], [1]),
    "gnnak": partial(_on_subgraphs, layers.GNNAKConv, plain.gnnak, ["inside"], [1, 1, 1], [3]),
    "sun": partial(_on_subgraphs, layers.SUNConv, plain.sun, ["inside"], [1, 1, 2, 1, 1], [5, 7]),
    "ppgn": partial(_on_subgraphs, layers.PPGNConv, plain.ppgn, ["square"], [1, 1, 1, 1], []),
    "i2gnn": partial(_on_subgraphs, layers.I2Conv, plain.ngnn, ["inside"], [1, 1], []),
}
CASES = SEVEN | {"dense-ppgn": _dense_ppgn, "edge-transformer": _edge_transformer}
if importlib.util.find_spec("torch_geometric"):
    CASES |= {"gcn": _gcn, "gine": _gine, "gatv2": _gatv2}
WITH_HEADS = {"edge-transformer", "gatv2"}
