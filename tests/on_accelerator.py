"""No stage assumes a CPU tensor. test_devices.py runs these in a process of their own, on the pretend accelerator."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import hodsl
from hodsl.backends import choice
from hodsl.backends.triton import kernel
from hodsl.data import Loader, Sample, all_pairs, edge_rooted, k_hop, resistance
from hodsl.nn import SSWLConv
from tests import accelerator
from tests.devices import TRITON, moved, run_triton_layers_on

pytestmark = pytest.mark.usefixtures("float64")

WIDTH = 4
RULES = {
    "product": "H[i,j] = sum_k X[i,k] * A[k,j] on X[i,j]",
    "fill-in": "H[i,j] = sum_k A[i,k] * A[k,j] + X[j,i]",
    "integers": "H[i,j] = sum_k D[i,k] * D[k,j]",
    "triangles": "t[] = sum_{i,j,k} A[i,j] * A[j,k] * X[k,i]",
    "reducers": "h[i] = cat(max_k X[i,k], mean_k X[i,k], var_k X[i,k], logsumexp_k X[i,k], count_k X[i,k])",
    "attention": "H[i,j] = sum_k softmax_k(dot(X[i,k], X[i,j])) * X[k,j] on X[i,j]",
    "conditions": "H[i,j] = X[i,j] * w if D[i,j] < 2 and i != j and not A[j,i] else x[j]",
    "modules": "H[i,j] = mlp(cat(X[i,j], sum_k embed(D[i,k]) * A[k,j])) on X[i,j]",
    "all pairs": "H[i,j] = x[i] * x[j] - mean_k x[k]",
}


@pytest.fixture(scope="module")
def device():
    with accelerator.plugged_in() as device:
        yield device


@pytest.fixture(params=["scatter", TRITON])
def backend(request, monkeypatch):
    """Triton's interpreter stands in for the card. Everything around a launch runs as it would there."""
    from_source = kernel._load
    if request.param == "triton":
        from hodsl.backends.triton import functions

        monkeypatch.setitem(choice.BACKENDS, "triton", choice.BACKENDS["triton"]._replace(obstacle=lambda _: None))
        monkeypatch.setattr(kernel, "_load", lambda *source: OnDevice(from_source(*source)))
        monkeypatch.setattr(functions, "repair", OnDevice(functions.repair))
    return request.param


class OnDevice:
    def __init__(self, interpreted):
        self.interpreted = interpreted

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            assert not any(argument.is_cpu for argument in arguments if torch.is_tensor(argument))
            self.interpreted[grid](*accelerator.held(arguments), **options)

        return launch


def random_edges(nodes):
    return (torch.rand(nodes, nodes) < 0.4).fill_diagonal_(False).nonzero().t()


def adjacency(sizes):
    batch = torch.repeat_interleave(torch.tensor(sizes))
    edges = torch.cat([random_edges(size) + sum(sizes[:n]) for n, size in enumerate(sizes)], 1)
    edges = edges[:, torch.randperm(edges.shape[1])]
    return edges, batch


def make_inputs(edges, batch, device, masked=False):
    """Patterns are made on the device, from the same numbers each time. Gives the inputs, and their leaves."""
    generator, nodes = torch.Generator().manual_seed(0), len(batch)

    def features(rows):
        return torch.randn(rows, WIDTH, generator=generator).to(device).requires_grad_()

    known = batch.to(device) if batch.any() else None
    A = hodsl.SparseTensor(edges.to(device), features(edges.shape[1]), shape=(nodes, nodes), batch=known)
    D = k_hop(A, 2)
    X, x = D.with_values(features(D.nnz)), features(nodes)
    stored = hodsl.MaskedTensor((M := X.to_masked()).data, M.mask, sizes=M.sizes) if masked else X
    return {"A": A, "D": D, "X": stored, "x": x, "batch": known}, [A.values, X.values, x]


def outcome(layer, inputs, leaves):
    """The result's tuples and values, and the gradients."""
    result = layer(inputs)
    result = result.to_sparse() if isinstance(result, hodsl.MaskedTensor) else result
    found = [result] if torch.is_tensor(result) else [result.indices, result.values]
    if found[-1].requires_grad:
        found += torch.autograd.grad(found[-1].sin().sum(), [*leaves, *layer.parameters()], materialize_grads=True)
    return found


def assert_same(found, expected, device):
    assert all(tensor.device == device for tensor in found)
    torch.testing.assert_close(moved(found, "cpu"), expected)


def waits_in(function, *arguments):
    accelerator.waits.clear()
    function(*arguments)
    return Counter(accelerator.waits)


def test_the_device_is_strict_and_notes_waits(device):
    x = torch.arange(3, device=device)
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.arange(3)
    with pytest.raises(TypeError):
        x.numpy()
    waits = waits_in(lambda: (x.tolist(), int(x[0]), x[x > 0], x.nonzero(), x[x], x + 1))
    assert waits == {"copy to the host": 1, "_local_scalar_dense": 1, "index": 1, "nonzero": 1}


@pytest.mark.parametrize(
    ("sizes", "masked"), [([6], False), ([4, 1, 5], False), ([4, 1, 5], True)], ids=["single", "batch", "padded"]
)
@pytest.mark.parametrize("case", RULES)
def test_rules_give_what_they_give_on_the_cpu(device, backend, strategy, case, sizes, masked):
    mlp = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.SiLU())
    bindings = {"mlp": mlp, "embed": nn.Embedding(3, WIDTH), "w": nn.Parameter(torch.randn(WIDTH))}
    here = hodsl.compile(RULES[case], backend="scatter", strategy="sparse", **bindings)
    there = hodsl.compile(RULES[case], backend=backend, strategy=strategy, **copy.deepcopy(bindings)).to(device)
    graphs = adjacency(sizes)
    found = outcome(there, *make_inputs(*graphs, device, masked))
    assert_same(found, outcome(here, *make_inputs(*graphs, "cpu", masked)), device)


@pytest.mark.parametrize("case", ["product", "fill-in", "triangles", "reducers", "attention"])
def test_a_cached_call_waits_for_nothing(device, backend, strategy, case):
    layer = hodsl.compile(RULES[case], backend=backend, strategy=strategy)
    inputs, leaves = make_inputs(*adjacency([4, 1, 5]), device)
    del inputs["batch"]  # the patterns know it, and a vector is read at each call
    outcome(layer, inputs, leaves)
    # With no kernel to repair a matrix product, the host asks whether it needs repair: once for each.
    products = {"product": 3, "fill-in": 3, "attention": 1} if (backend, strategy) == ("scatter", "masked") else {}
    assert waits_in(outcome, layer, inputs, leaves).total() == products.get(case, 0)


@pytest.mark.parametrize("graphs", [2, 7])
def test_a_fresh_batch_waits_a_few_times_in_its_first_layer(device, backend, graphs):
    inputs, leaves = make_inputs(*adjacency([5] * graphs), device)
    del inputs["batch"]
    layers = (SSWLConv(WIDTH, WIDTH, backend=backend, strategy="sparse").to(device) for _ in range(2))
    first, second = (waits_in(outcome, layer, inputs, leaves) for layer in layers)
    assert 0 < first.total() <= 12
    assert not second


def test_auto_picks_scatter_and_says_why(device):
    inputs, _ = make_inputs(*adjacency([4, 5]), device)
    plan = hodsl.compile(RULES["product"]).plan(inputs)
    assert plan.to_dict()["backend"] == "scatter"
    assert f"no fused backend runs on {accelerator.NAME}" in str(plan)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [(k_hop, {"hops": 2}), (edge_rooted, {"hops": 1}), (all_pairs, {}), (resistance, {})],
    ids=["k_hop", "edge_rooted", "all_pairs", "resistance"],
)
def test_samplers(device, sampler, options):
    edges, batch = adjacency([4, 1, 5])
    found, expected = (sampler(edges.to(where), batch=batch.to(where), **options) for where in (device, "cpu"))
    assert_same([found.indices, found.values], [expected.indices, expected.values], device)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaded_batch_moves(device, backend, workers):
    Data = pytest.importorskip("torch_geometric.data").Data
    graphs = [Data(x=torch.randn(size, WIDTH), edge_index=random_edges(size)) for size in [4, 1, 5, 3] * 3]
    rule = "X[i,j] = D[i,j] * x[j]; H[i,j] = sum_k X[i,k] * A[k,j] on D[i,j]; y[] = sum_{i,j} H[i,j]"
    here, there = (hodsl.compile(rule, backend=name, strategy="sparse") for name in ("scatter", backend))
    sample = Sample("D", k_hop, hops=2)
    waits = []
    for batch, twin in zip(*(Loader(graphs, sample, batch_size=2, num_workers=count) for count in (workers, 0))):
        batch = batch.to(device)
        waits.append(waits_in(there, batch))
        assert_same([there(batch)], [here(twin)], device)
    if workers:  # they have learnt which tables to build
        assert waits[0] and not waits[-1]


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
def test_what_takes_cpu_tests_to_a_gpu_keeps_gradients_and_statistics(device, backend, monkeypatch):
    run_triton_layers_on(device, monkeypatch)
    rule, norm, graphs = "h[i] = sum_k norm(X[i,k])", nn.BatchNorm1d(WIDTH), adjacency([4, 5])
    here, there = (hodsl.compile(rule, backend=name, norm=copy.deepcopy(norm)) for name in ("scatter", backend))
    inputs, leaves = make_inputs(*graphs, "cpu")
    accelerator.waits.clear()
    torch.testing.assert_close(outcome(there, inputs, leaves), outcome(here, inputs, leaves))
    torch.testing.assert_close(there.state_dict(), here.state_dict())
    assert "copy to the device" in accelerator.waits
    assert there.plan(inputs).to_dict()["backend"] == "triton"
