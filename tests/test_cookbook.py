"""The models of docs/cookbook.md, as the page defines them, against PyG and plain loops."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GATv2Conv, GCNConv, GINEConv, HypergraphConv

import hodsl
from tests.small import random_sparse, rule, tuples
from tests.test_docs import LISTING, ROOT

N, D = 7, 8

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(scope="module")
def page():
    namespace = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hodsl, "compile", rule)
        for code, _ in LISTING.findall((ROOT / "docs" / "cookbook.md").read_text("utf-8")):
            exec(code, namespace)
    layers = {name: layer.double() for name, layer in namespace.items() if isinstance(layer, hodsl.Module)}
    for parameter in itertools.chain(*(layer.parameters() for layer in layers.values())):
        parameter.data.normal_(std=0.4)  # zero biases would hide a fault
    return SimpleNamespace(**layers)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def pattern(*shape, density=0.35):
    return random_sparse(shape, density=density).with_values(None)


def loopless():
    indices = pattern(N, N).indices
    return hodsl.SparseTensor(indices[:, indices[0] != indices[1]], shape=(N, N))


def agree(found, expected, *leaves):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, weights) for result in (found, expected)))


def total(rows):
    return sum(rows, torch.zeros(D))


def test_gcn(page):
    layer, peer, A, x = page.gcn, GCNConv(D, D), pattern(N, N), leaf(N, D)
    peer.lin, peer.bias = layer.lin, layer.bias
    agree(layer(A=A, x=x), peer(x, A.indices), x, *layer.parameters())


def test_gine(page):
    layer, peer, A, x = page.gine, GINEConv(torch.nn.Identity(), train_eps=True), pattern(N, N), leaf(N, D)
    peer.nn, peer.eps, e = layer.update, layer.eps, leaf(A.nnz, D)
    agree(layer(E=A.with_values(e), x=x), peer(x, A.indices, e), x, e, *layer.parameters())


def test_gatv2(page):
    layer, peer, A, x = page.gatv2, GATv2Conv(D, D // 2, heads=2), pattern(N, N), leaf(N, D)
    peer.lin_l, peer.lin_r, peer.att, peer.bias = layer.sender, layer.receiver, layer.att, layer.bias
    agree(layer(A=A, x=x), peer(x, A.indices), x, *layer.parameters())


def test_hypergraph(page):
    layer, peer, incidence, x = page.hyperconv, HypergraphConv(D, D), pattern(N, 9), leaf(N, D)
    peer.lin, peer.bias = layer.lin, layer.bias
    agree(layer(I=incidence, x=x), peer(x, incidence.indices, num_edges=9), x, *layer.parameters())


def test_n2gnn(page):
    layer, A = page.n2gnn, pattern(N, N, density=0.25)
    near, hops = hodsl.data.k_hop(A, 1), hodsl.data.k_hop(A, 2)
    values, adjacent = leaf(hops.nnz, D), set(tuples(near))
    H = dict(zip(tuples(hops), values))

    def inner(u, v, a):
        fives = [[(u, a), (a, v), (u, b), (b, v), (a, b)] for b in range(N) if (u, b) in adjacent]
        return total(total(H[pair] for pair in five).relu() for five in fives if H.keys() >= set(five))

    def state(u, v):
        senders = [a for a in range(N) if (v, a) in adjacent and (u, a) in H and (a, v) in H]
        return layer.update(H[u, v] + total(layer.between(inner(u, v, a)) for a in senders))

    expected = torch.stack([state(u, v) for u, v in H])
    agree(layer(N=near, H=hops.with_values(values)).values, expected, values, *layer.parameters())


def test_dimenet(page):
    layer, A, pos = page.dimenet, loopless(), leaf(N, 3)
    values = leaf(A.nnz, D)
    m = dict(zip(tuples(A), values))

    def message(k, j, i):
        length = (pos[k] - pos[j]).norm()[None]
        cosine = F.cosine_similarity(pos[k] - pos[j], pos[i] - pos[j], dim=0)[None]
        return F.silu(layer.lin(m[k, j])) * layer.radial(length) * layer.angular(torch.cat([length, cosine]))

    expected = [layer.update(m[j, i] + total(message(k, j, i) for k, to in m if to == j and k != i)) for j, i in m]
    agree(layer(m=A.with_values(values), pos=pos).values, torch.stack(expected), pos, values, *layer.parameters())


def test_nbfnet(page):
    layer, K, source, query = page.nbfnet, pattern(N, 3, N, density=0.1), pattern(2, N), leaf(2, D)
    found = B = page.boundary(query=query, source=source)
    expected = start = source.to_dense()[..., None] * query[:, None]
    for _ in range(2):
        found = layer(h=found, B=B, K=K)
        received = start + torch.einsum("sud,urv,rd->svd", expected, K.to_dense(), layer.W)
        expected = layer.lin(torch.cat([expected, received], -1)).relu()
    agree(found.to_dense(), expected, query, *layer.parameters())


def test_cell_complex(page):
    layer, B, R, x, e, c = page.cin, pattern(N, 5), pattern(5, 3, density=0.6), leaf(N, D), leaf(5, D), leaf(3, D)

    def upper(cell, incidence, cells, larger, via):
        shared = [
            (other, big) for other, big in tuples(incidence) if other != cell and (cell, big) in tuples(incidence)
        ]
        return cells[cell] + total(via(torch.cat([cells[other], larger[big]])) for other, big in shared)

    nodes = layer.node_update(torch.stack([upper(v, B, x, e, layer.via_edge) for v in range(N)]))
    from_rings = torch.stack([upper(a, R, e, c, layer.via_ring) for a in range(5)])
    edges = layer.edge_update(torch.cat([e + B.to_dense().t() @ x, from_rings], 1))
    rings = layer.ring_update(c + R.to_dense().t() @ e)
    agree(torch.cat(layer(B=B, R=R, x=x, e=e, c=c)), torch.cat([nodes, edges, rings]), x, e, c, *layer.parameters())
