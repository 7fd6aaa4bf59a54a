"""The samplers, against SciPy, NumPy and plain loops on each graph alone."""

import itertools
import random

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import shortest_path
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

import hodsl
from hodsl import HodslError, SparseTensor
from hodsl.data import adjacency, all_pairs, edge_rooted, k_hop, resistance
from hodsl.tables import limits


def graph(nodes, edges, both_ways=False):
    edges = [*edges, *((v, u) for u, v in edges if both_ways)]
    return Data(edge_index=torch.tensor(edges, dtype=torch.long).reshape(-1, 2).T, num_nodes=nodes)


def random_graph(seed):
    """Directed, unsorted, with loops and repeats."""
    rng = random.Random(seed)
    nodes = rng.randint(1, 12)
    return graph(nodes, [(rng.randrange(nodes), rng.randrange(nodes)) for _ in range(rng.randrange(2 * nodes))])


GRAPHS = {
    "one node": graph(1, []),
    "no edges": graph(3, []),
    "no nodes": graph(0, []),
    "path": graph(7, [(n, n + 1) for n in range(6)], both_ways=True),
    "directed cycle": graph(5, [(n, (n + 1) % 5) for n in range(5)]),
    "two parts, first and last isolated": graph(8, [(1, 3), (3, 5), (5, 1), (2, 4), (4, 6)], both_ways=True),
    **{f"random {seed}": random_graph(seed) for seed in range(8)},
}


def matrix(data):
    dense = np.zeros((data.num_nodes, data.num_nodes))
    dense[tuple(data.edge_index.numpy())] = 1
    return dense


def distances(data):
    found = shortest_path(matrix(data), unweighted=True) if data.num_nodes else None
    return {pair: found[pair] for pair in itertools.product(range(data.num_nodes), repeat=2)}


def plain_k_hop(data, hops):
    return {pair: length for pair, length in distances(data).items() if length <= hops}


def plain_edge_rooted(data, hops):
    d = distances(data)
    return {
        (i, j, k): [min(d[i, k], hops + 1), min(d[j, k], hops + 1)]
        for i, j in data.edge_index.T.tolist()
        for k in range(data.num_nodes)
        if min(d[i, k], d[j, k]) <= hops
    }


def plain_all_pairs(data, hops=None):
    if hops is None:
        return {pair: length if length < np.inf else -1 for pair, length in distances(data).items()}
    return {pair: min(length, hops + 1) for pair, length in distances(data).items()}


def plain_resistance(data):
    links = np.maximum(matrix(data), matrix(data).T)
    inverse = np.linalg.pinv(np.diag(links.sum(1)) - links, rcond=1e-9)
    connected = plain_k_hop(graph(data.num_nodes, data.edge_index.T.tolist(), both_ways=True), data.num_nodes)
    return {(i, j): inverse[i, i] + inverse[j, j] - 2 * inverse[i, j] for i, j in connected}


SAMPLERS = [
    *((k_hop, plain_k_hop, (hops,)) for hops in (0, 1, 3, 10**9)),
    *((edge_rooted, plain_edge_rooted, (hops,)) for hops in (0, 2)),
    *((all_pairs, plain_all_pairs, hops) for hops in ((), (0,), (2,))),
    (resistance, plain_resistance, ()),
]
each_sampler = pytest.mark.parametrize(
    "sampler, plain, options", SAMPLERS, ids=[f"{sampler.__name__}{options}" for sampler, _, options in SAMPLERS]
)


def assert_holds(tensor, expected):
    assert list(map(tuple, tensor.indices.T.tolist())) == sorted(expected)
    np.testing.assert_allclose(
        tensor.values.flatten(), np.ravel([expected[key] for key in sorted(expected)]), atol=1e-5
    )


@each_sampler
def test_each_graph_alone(sampler, plain, options):
    for data in GRAPHS.values():
        assert_holds(sampler(data, *options), plain(data, *options))


@each_sampler
def test_a_batch_gives_what_its_graphs_give(sampler, plain, options):
    batch = Batch.from_data_list(list(GRAPHS.values()))
    expected = {
        tuple(node + start for node in key): value
        for data, start in zip(GRAPHS.values(), batch.ptr.tolist())
        for key, value in plain(data, *options).items()
    }
    sampled = sampler(batch, *options)
    assert_holds(sampled, expected)
    assert torch.equal(sampled.batch, batch.batch)


def test_every_form_of_a_graph_gives_the_same_tuples():
    batch = Batch.from_data_list([GRAPHS["path"], GRAPHS["no edges"]])
    expected = k_hop(batch, 2)
    assert k_hop(adjacency(batch), 2).pattern is expected.pattern
    for edge_index in (batch.edge_index, batch.edge_index.int(), EdgeIndex(batch.edge_index)):
        assert k_hop(edge_index, 2, batch=batch.batch).pattern is expected.pattern
    assert torch.equal(k_hop(batch.edge_index, 2, num_nodes=10).indices, expected.indices)
    assert k_hop(batch.edge_index, 2).shape == (7, 7)


def test_adjacency_keeps_the_order_of_edges_and_their_attributes():
    data = Data(edge_index=torch.tensor([[2, 0], [1, 1]]), edge_attr=torch.tensor([5.0, 7.0]), num_nodes=4)
    data.length = torch.tensor([1.0, 2.0])
    A = adjacency(data)
    assert (A.shape, A.indices.tolist(), A.values.tolist()) == ((4, 4), [[2, 0], [1, 1]], [5, 7])
    assert adjacency(data, values="length").values.tolist() == [1, 2]
    assert adjacency(data, values=None).values is None
    assert adjacency(graph(2, [(0, 1), (0, 1)]), reduce="sum").values.tolist() == [2]


def test_several_tuple_sets_meet_in_one_rule():
    batch = Batch.from_data_list([GRAPHS["path"]] * 2)
    layer = hodsl.compile("y[] = sum_{i,j}(R[i,j] - D[i,j] + P[i,j] if D[i,j])", backend="scatter")
    result = layer(D=k_hop(batch, 2), R=resistance(batch), P=all_pairs(batch))
    torch.testing.assert_close(result, torch.tensor([32.0, 32.0]))  # in a tree all three distances agree


@each_sampler
def test_no_tensor_is_made_on_the_default_device(sampler, plain, options):
    data = GRAPHS["path"]
    with torch.device("meta"):
        sampled = sampler(data, *options)
    assert_holds(sampled, plain(data, *options))


def test_tuples_sampled_in_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        D = k_hop(GRAPHS["path"], 1)
    embedding = torch.nn.Embedding(2, 1)
    hodsl.compile("y[] = sum_{i,j} f(D[i,j])", f=embedding, backend="scatter")(D=D).sum().backward()
    assert embedding.weight.grad.tolist() == [[7], [12]]


@pytest.mark.parametrize(
    "sample, message",
    [
        (lambda: k_hop(GRAPHS["path"], -1), "hops must be a whole number"),
        (lambda: all_pairs(GRAPHS["path"], 1.5), "hops must be a whole number"),
        (lambda: k_hop(torch.zeros(3, 3), 1), r"integer tensor \[2, edges\]; this is a float32 tensor"),
        (lambda: k_hop(Data(num_nodes=3), 1), "has as its edge_index a NoneType"),
        (lambda: k_hop(HeteroData(), 1), "this is a HeteroData"),
        (lambda: k_hop(graph(2, [(0, 2)]), 1), "index 2 is out of range"),
        (lambda: k_hop(torch.tensor([[0], [1]]), 1, batch=torch.tensor([0, 1])), "joins graphs 0 and 1"),
        (lambda: k_hop(SparseTensor(torch.tensor([[0], [1]]), shape=(2, 3)), 1), "must be square"),
        (lambda: k_hop(adjacency(GRAPHS["path"]), 1, num_nodes=9), "has its own size"),
        (lambda: adjacency(GRAPHS["path"], values="weight"), "no attribute 'weight'"),
        (lambda: adjacency(graph(2, [(0, 1), (0, 1)])), "pass reduce="),
        (lambda: all_pairs(graph(10**6, [])), "all_pairs: this needs 1,000,000,000,000 tuples"),
        (lambda: k_hop(graph(10**5, [(0, n) for n in range(10**5)], both_ways=True), 2), "fewer hops"),
    ],
)
def test_bad_input_is_named(sample, message, monkeypatch):
    monkeypatch.setattr(limits, "memory_of", lambda device: 1e8)
    with pytest.raises(HodslError, match=message):
        sample()
