"""Rules equal PyG's layers, and torch-scatter changes nothing."""

import types

import pytest
import torch
from torch import nn

import hodsl
from hodsl.backends import segments

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = pytest.mark.usefixtures("float64")

NODES = 7


@pytest.fixture
def edges():
    """Directed, in no order, with no loops. The last node is isolated."""
    pairs = (torch.rand(NODES - 1, NODES - 1) < 0.5).fill_diagonal_(False).nonzero()
    return pairs[torch.randperm(len(pairs))].t()


@pytest.fixture
def x(float64):
    return torch.randn(NODES, 4, requires_grad=True)


def adjacency(edges, values=None):
    return hodsl.SparseTensor(edges, values, shape=(NODES, NODES))


def check(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, weights) for out in (found, expected)))


def test_gcn(edges, x, backend, strategy):
    conv = pyg.GCNConv(4, 3)
    nn.init.normal_(conv.bias)
    source = """
        L[j,i] = A[j,i] + (1 if i == j)
        deg[i] = sum_j L[j,i]
        h[i] = sum_j L[j,i] * lin(x[j]) / sqrt(deg[i] * deg[j]) + bias
    """
    layer = hodsl.compile(source, backend=backend, strategy=strategy, lin=conv.lin, bias=conv.bias)
    check(layer(A=adjacency(edges), x=x), conv(x, edges), [x, *conv.parameters()])


def test_gine(edges, x, backend, strategy):
    conv = pyg.GINEConv(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), eps=0.3, train_eps=True)
    e = torch.randn(edges.shape[1], 4, requires_grad=True)
    source = "h[i] = mlp((1 + eps) * x[i] + sum_j relu(x[j] + E[j,i]))"
    layer = hodsl.compile(source, backend=backend, strategy=strategy, mlp=conv.nn, eps=conv.eps)
    check(layer(E=adjacency(edges, e), x=x), conv(x, edges, e), [x, e, *conv.parameters()])


def test_gatv2(edges, x, backend, strategy):
    conv = pyg.GATv2Conv(4, 3, heads=2, bias=False)
    source = """
        s[i] = heads(left(x[i]), 2)
        t[i] = heads(right(x[i]), 2)
        h[i] = flatten(sum_j(softmax_j(dot(att, leaky_relu(s[j] + t[i], 0.2))) * s[j] if A[j,i] or i == j))
    """
    bindings = {"left": conv.lin_l, "right": conv.lin_r, "att": conv.att}
    layer = hodsl.compile(source, backend=backend, strategy=strategy, **bindings)
    check(layer(A=adjacency(edges), x=x), conv(x, edges), [x, *conv.parameters()])


@pytest.mark.parametrize("make", [lambda: pyg.SoftmaxAggregation(learn=True), lambda: pyg.LSTMAggregation(4, 3)])
def test_reduce_with_an_aggregation(edges, x, backend, strategy, make):
    phi = make()
    layer = hodsl.compile("h[i] = reduce_j(phi, x[j] if A[j,i])", backend=backend, strategy=strategy, phi=phi)
    sources, targets = edges[:, (edges[1] * NODES + edges[0]).argsort()]  # the LSTM sees the order
    check(layer(A=adjacency(edges), x=x), phi(x[sources], targets, dim_size=NODES), [x, *phi.parameters()])


def stand_in():
    """The two functions of torch-scatter that are used. Like the real ones, they write to `out`."""

    def segment_csr(source, starts, out):
        for row in range(len(out)):
            out[row] = source[starts[row] : starts[row + 1]].sum(0)
        return out

    def gather_csr(source, starts, out):
        for row in range(len(source)):
            out[starts[row] : starts[row + 1]] = source[row]
        return out

    return types.SimpleNamespace(segment_csr=segment_csr, gather_csr=gather_csr)


@pytest.mark.parametrize("installed", [False, True], ids=["without", "with"])
@pytest.mark.parametrize("reducer", ["sum", "mean", "var", "logsumexp"])
def test_torch_scatter_changes_nothing(edges, x, monkeypatch, reducer, installed):
    library = (segments.torch_scatter() or stand_in()) if installed else None
    monkeypatch.setattr(segments, "torch_scatter", lambda: library)
    # Generated code is cached, so each case has a name of its own.
    name = f"h_{installed}"
    layer = hodsl.compile(f"{name}[i] = {reducer}_j(sin(x[j]) if A[j,i])", backend="scatter", strategy="sparse")
    A = adjacency(edges)
    assert ("segment_csr" in layer.plan(A=A, x=x).code) == installed

    def derivatives(h):
        (first,) = torch.autograd.grad(h.square().sum(), x, create_graph=True)
        return h, first, *torch.autograd.grad(first.square().sum(), x)

    options = {"correction": 0} if reducer == "var" else {}
    rows = [x[edges[0, edges[1] == i]].sin() for i in range(NODES)]
    expected = torch.stack([getattr(torch, reducer)(row, 0, **options) if len(row) else row.sum(0) for row in rows])
    torch.testing.assert_close(derivatives(layer(A=A, x=x)), derivatives(expected))
