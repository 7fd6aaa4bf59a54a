"""A graph-level network around any layer of hodsl.nn."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

import hodsl
import hodsl.nn as layers
from hodsl.data import all_pairs, edge_rooted, k_hop

HEADS = 4


class Kind(NamedTuple):
    make: Callable[[int, int], hodsl.Module]  # from the width and the hops
    sampler: Callable[..., hodsl.SparseTensor] = k_hop


LAYERS = {
    "ngnn": Kind(lambda width, hops: layers.NGNNConv(width, width)),
    "gnnak": Kind(lambda width, hops: layers.GNNAKConv(width, width)),
    "dssgnn": Kind(lambda width, hops: layers.DSSGNNConv(width, width)),
    "sun": Kind(lambda width, hops: layers.SUNConv(width, width)),
    "sswl": Kind(lambda width, hops: layers.SSWLConv(width, width)),
    "subgraph-attention": Kind(lambda width, hops: layers.SubgraphAttention(width, HEADS)),
    "drfwl": Kind(lambda width, hops: layers.DRFWLConv(width, width, hops=hops)),
    "ign": Kind(lambda width, hops: layers.IGNConv(width, width), all_pairs),
    "ppgn": Kind(lambda width, hops: layers.PPGNConv(width, width), all_pairs),
    "edge-transformer": Kind(lambda width, hops: layers.EdgeTransformer(width, HEADS), all_pairs),
    "triangle-multiplication": Kind(lambda width, hops: layers.TriangleMultiplication(width), all_pairs),
    "triangle-attention": Kind(lambda width, hops: layers.TriangleAttention(width, HEADS), all_pairs),
    "i2gnn": Kind(lambda width, hops: layers.I2Conv(width, width), edge_rooted),
}

EMBED_PAIRS = "X[i,j] = root(x[i]) + member(x[j]) + distance(D[i,j]) + edge(A[i,j]) on D[i,j]"
POOL_PAIRS = "g[] = sum_i node(mean_j X[i,j])"
EMBED_TRIPLES = "X[i,j,k] = root(x[i]) + member(x[k]) + flatten(distance(D[i,j,k])) + edge(A[i,j]) on D[i,j,k]"
POOL_TRIPLES = """
P[i,j] = pair(mean_k X[i,j,k])
g[] = sum_i node(sum_j P[i,j])
"""


class Network(nn.Module):
    """Embeds the tuples, runs `depth` residual layers, and pools to `[graphs, width]`."""

    def __init__(self, layer: str, width: int, depth: int, hops: int, node_types: int, edge_types: int) -> None:
        super().__init__()
        make, self.sampler = LAYERS[layer]
        self.hops, triples = hops, self.sampler is edge_rooted
        if width < 1 or width % HEADS:
            raise ValueError(f"the width must be a positive multiple of {HEADS}, not {width}")
        self.embed = hodsl.compile(
            EMBED_TRIPLES if triples else EMBED_PAIRS,
            root=nn.Embedding(node_types, width),
            member=nn.Embedding(node_types, width),
            distance=nn.Embedding(hops + 2, width // 2 if triples else width),  # a triple has two distances
            edge=nn.Embedding(edge_types, width),
        )
        self.layers = nn.ModuleList(make(width, hops) for _ in range(depth))
        self.edges = nn.ModuleList(nn.Embedding(edge_types, width) for _ in range(depth))
        names = ["pair", "node"] if triples else ["node"]
        pools: dict[str, Any] = {name: layers.mlp(width, width, depth=1) for name in names}
        self.pool = hodsl.compile(POOL_TRIPLES if triples else POOL_PAIRS, **pools)

    def forward(self, x: Tensor, A: hodsl.SparseTensor, D: hodsl.SparseTensor) -> Tensor:
        """`x` has the type of each node and `A` of each edge. `D` is what `sampler` gives for the same hops."""
        X = self.embed(x=x, A=A, D=D)
        for layer, edges in zip(self.layers, self.edges):
            # From a mapping, a layer takes only the inputs that it uses.
            H = layer({"X": X, "A": A.with_values(edges(A.values)), "D": D})
            X = H if isinstance(layer, layers.EdgeTransformer) else X.with_values(X.values + H.values)
        return self.pool(X=X)
