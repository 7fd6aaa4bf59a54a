"""Index tables: what is never built, what is shared, and when they are freed."""

import collections
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hodsl
from hodsl import HodslError, SparseTensor
from hodsl.backends.functions import has_memory
from hodsl.data import adjacency, all_pairs, edge_rooted, k_hop
from hodsl.tables import cache, joins, limits, search

RIM = 100_000
PRODUCT = "H[i,j] = sum_k X[i,k] * A[k,j] on X[i,j]"


def sparse(rules, backend="scatter", **bindings):
    return hodsl.compile(rules, strategy="sparse", backend=backend, **bindings)


@pytest.fixture(params=["loops", "torch"])
def device_code(request, monkeypatch):
    """The CPU's loops, and then the torch operations that every other device runs."""
    if request.param == "torch":
        monkeypatch.setattr(search, "_on_host", lambda *tensors: False)


@pytest.fixture
def joined(monkeypatch):
    """The relations that have been built."""
    relations, build = [], joins.build
    monkeypatch.setattr(joins, "build", lambda world, relation: relations.append(relation) or build(world, relation))
    return relations


@pytest.fixture
def no_collector():
    """Tables must be freed when their pattern is, not when the cycle collector next runs."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def random_edges(nodes, density=0.3):
    edges = (torch.rand(nodes, nodes) < density).nonzero().T
    return edges[:, torch.randperm(edges.shape[1])]


def random_tensor(nodes):
    edges = random_edges(nodes)
    return SparseTensor(edges, torch.randn(edges.shape[1]), shape=(nodes, nodes))


def dense_product(X, A):
    return (X.to_dense() @ A.to_dense())[tuple(X.indices)]


@pytest.fixture
def wheel(monkeypatch):
    """A ring of nodes 1 to RIM around the hub 0. Its square has 10**10 tuples, and there is room for 10**7."""
    monkeypatch.setattr(limits, "memory_of", lambda device: 5e8)
    rim = torch.arange(1, RIM + 1)
    edges = torch.cat([torch.stack([rim, rim.roll(1)]), torch.stack([rim, 0 * rim])], 1)
    values = torch.ones(4 * RIM, requires_grad=True)
    return SparseTensor(torch.cat([edges, edges.flip(0)], 1), values, shape=(RIM + 1, RIM + 1))


@pytest.mark.parametrize(
    "rules",
    [
        "H[i,j] = sum_k A[i,j] * A[i,k] * A[k,j]",
        "H[i,j] = sum_k A[i,k] * A[k,j] on A[i,j]",
        "H[i,j] = A[i,j] * sum_k A[i,k] * A[k,j]",
        "H[i,j] = sum_k(A[i,k] * A[k,j]) if A[i,j]",
        "H[i,j] = sum_k(A[i,k] * A[k,j] if A[i,j])",
        "H[i,j] = relu(sum_k A[i,k] * A[k,j]) * A[i,j]",
        "P[i,j] = sum_k A[i,k] * A[k,j]; H[i,j] = P[i,j] * A[i,j]",
        "P[i,j] = sum_k A[i,k] * A[k,j]; H[i,j] = relu(P[j,i]) on A[i,j]",
    ],
)
def test_a_masked_product_around_a_hub(wheel, rules):
    H = hodsl.compile(rules, backend="scatter")(A=wheel)
    on_spoke = (wheel.indices == 0).any(0)
    assert H.nnz == wheel.nnz and torch.equal(H.at(wheel.indices), 1.0 + on_spoke)
    (gradient,) = torch.autograd.grad(H.values.sum(), wheel.values)
    assert gradient.sum() in (2 * 6 * RIM, 3 * 6 * RIM)  # two or three factors in each ordered triangle


@pytest.mark.parametrize(
    "rules",
    [
        "t[i] = sum_{j,k} A[i,j] * A[j,k] * A[k,i]",
        "t[i] = sum_j A[i,j] * sum_k A[j,k] * A[k,i]",
        "t[i] = count_{j,k}(A[i,j] if A[j,k] and A[k,i])",
        "T[i,j,k] = A[i,j] * A[j,k] * A[k,i]; t[i] = sum_{j,k} T[i,j,k]",
    ],
)
def test_triangles_around_a_hub(wheel, rules, device_code):
    assert hodsl.compile(rules, backend="scatter")(A=wheel).tolist() == [2 * RIM] + [4] * RIM


@pytest.mark.parametrize(
    "rules",
    [
        "H[i,j] = sum_{k,l} A[i,k] * A[k,l] * A[l,j] on M[i,j]",
        "H[i,j] = sum_{k,l} M[i,j] * A[i,k] * A[k,l] * A[l,j]",
        "H[i,j] = sum_k A[i,k] * sum_l A[k,l] * A[l,j] on M[i,j]",
        "P[i,j] = sum_k A[i,k] * A[k,j]; H[i,j] = sum_l P[i,l] * A[l,j] on M[i,j]",
    ],
)
def test_a_masked_chain_around_a_hub(wheel, rules, backend):
    """Seven walks of three steps join neighbours on the rim."""
    M = SparseTensor(wheel.indices[:, :RIM], shape=wheel.shape)
    H = hodsl.compile(rules, backend=backend)(A=wheel, M=M)
    assert H.values.tolist() == [7] * RIM
    assert torch.autograd.grad(H.values.sum(), wheel.values)[0].sum() == 3 * 7 * RIM


@pytest.mark.parametrize(
    "rules",
    ["H[i,j] = sum_k A[i,k] * A[k,j]", "T[i,k,j] = A[i,k] * A[k,j]", "d[i] = sum_j A[i,j]; H[i,j] = d[i] + d[j]"],
)
def test_a_fill_in_that_cannot_fit_is_refused_with_the_fix(wheel, rules):
    with pytest.raises(HodslError, match=r"(?s)needs 10,00\d,\d+,\d+ tuples and .* GB.*line 1.*with `on` or `if`"):
        hodsl.compile(rules, backend="scatter")(A=wheel)


def test_features_count_towards_the_limit(wheel):
    with pytest.raises(HodslError, match="needs 400,000 tuples and 1.6 GB"):
        hodsl.compile("H[i,j] = A[i,j] * w", w=torch.ones(1000), backend="scatter")(A=wheel)


JOINS = {
    "A[i,j] * B[k,j] * T[k,i,j]": lambda A, B, T, i, j, k: A[i, j] and B[k, j] and T[k, i, j],
    "A[k,i] * B[k,j] * T[j,k,k] if i < j": lambda A, B, T, i, j, k: A[k, i] and B[k, j] and T[j, k, k] and i < j,
    "A[i,k] * B[j,k] * T[i,j,j] * A[k,k]": lambda A, B, T, i, j, k: A[i, k] and B[j, k] and T[i, j, j] and A[k, k],
    "T[j,i,k] + T[k,j,i] if A[i,j] or B[j,k]": lambda A, B, T, i, j, k: (T[j, i, k] | T[k, j, i]) & (A[i, j] | B[j, k]),
}


@pytest.mark.parametrize("rule", JOINS)
@pytest.mark.parametrize("nodes", [9, 2**40], ids=["small axes", "huge axes"])
def test_joins_equal_plain_loops(device_code, rule, nodes):
    names, layer = torch.arange(9) * (nodes // 9), sparse(f"H[i,j,k] = {rule}")
    for order, density in itertools.product((torch.randperm, torch.arange), (0.0, 0.2, 0.6)):
        masks = [torch.rand((9,) * rank) < density for rank in (2, 2, 3)]
        stored = [names[mask.nonzero()[order(mask.sum())].T] for mask in masks]
        found = layer(**{name: SparseTensor(at, shape=(nodes,) * len(at)) for name, at in zip("ABT", stored)})
        expected = [at for at in itertools.product(range(9), repeat=3) if JOINS[rule](*masks, *at)]
        assert found.indices.T.tolist() == [names[list(at)].tolist() for at in expected]


def test_lists_of_very_different_lengths_intersect(device_code):
    dense = torch.rand(60, 60) < torch.linspace(0, 1, 60)[:, None] ** 4
    A = SparseTensor(dense.nonzero().T, shape=(60, 60))
    H = sparse("H[i,j] = sum_k A[i,k] * A[j,k] on A[i,j]")(A=A)
    assert torch.equal(H.values.float(), (dense.float() @ dense.float().T)[dense])


@pytest.mark.parametrize("sampler", [k_hop, edge_rooted, all_pairs])
def test_samplers_agree_between_devices(sampler, monkeypatch):
    edges = random_edges(30, 0.06)
    expected = sampler(edges, 3)
    monkeypatch.setattr(search, "_on_host", lambda *tensors: False)
    found = sampler(edges.flip(1), 3)
    assert torch.equal(found.indices, expected.indices) and torch.equal(found.values, expected.values)


def test_layers_and_spellings_share_a_table(joined, backend):
    X, A = random_tensor(12), random_tensor(12)
    again = SparseTensor(X.indices, torch.randn(X.nnz, 4), shape=X.shape)
    H = sparse(PRODUCT, backend)(X=X, A=A)
    sparse(PRODUCT, backend)(X=H, A=A.with_values(None))
    sparse("Z[u,v] = sum_w E[w,v] * Y[u,w] on Y[u,v]", backend)(Y=again, E=A)
    sparse("H[i,j] = sum_k X[i,j] * X[i,k] * A[k,j]", backend)(X=X, A=A)
    sparse("H[i,j] = X[i,j] + max_k relu(X[i,k] + A[k,j]) on X[i,j]", backend)(X=X, A=A)
    sparse("H[i,j] = mean_k(X[i,k] if A[k,j]) on X[i,j]", backend)(X=X, A=A)
    assert len(joined) == 1


@pytest.mark.parametrize("dying", ["X", "A"])
def test_tables_die_with_either_pattern(no_collector, dying, backend):
    layer, inputs = sparse(PRODUCT, backend), {"X": random_tensor(12), "A": random_tensor(12)}

    def use_another():
        other = random_tensor(12)
        other.values.requires_grad_()
        layer(**inputs | {dying: other}).values.sum().backward()
        return len(cache._entries)

    use_another()
    before = set(cache._entries)
    assert use_another() > len(before)
    assert len(cache._entries) == len(before)


def live_bytes():
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor and value.layout == torch.strided]
    storages = [tensor.untyped_storage() for tensor in tensors if has_memory(tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


def test_memory_stays_flat_over_many_batches(no_collector, backend, strategy):
    rules = f"{PRODUCT}; G[i,j] = H[i,j] + sum_k(H[i,k] * A[k,j] if A[k,j] > 0); h[i] = mean_j G[i,j] * x[j]"
    options = {"backend": backend, "strategy": strategy}
    layer, pool = hodsl.compile(rules, **options), hodsl.compile("y[] = sum_i h[i]", **options)

    def step(sizes):
        dense = torch.block_diag(*(torch.rand(size, size) < 0.3 for size in sizes))
        batch, x = torch.repeat_interleave(torch.tensor(sizes)), torch.randn(sum(sizes), requires_grad=True)
        A = adjacency(dense.nonzero().T, batch=batch).with_values(torch.randn(dense.sum()))
        pool(h=layer(X=k_hop(A, 2), A=A, x=x), batch=batch).sum().backward()

    def held_after(batches):
        for _ in range(batches):
            step(torch.randint(5, 12, (4,)).tolist())
        step([7, 8, 9, 10])
        return len(cache._entries), live_bytes()

    assert held_after(10) == held_after(100)


@pytest.mark.parametrize("edit", ["in place", "through numpy"])
def test_edited_indices_never_get_stale_tables(edit):
    layer = sparse("t[] = sum_{i,j,k} A[i,j] * A[j,k] * A[k,i]")
    indices = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0]])
    cycle = SparseTensor(indices, shape=(6, 6))
    shared = torch.sparse_coo_tensor(indices, torch.ones(6), (6, 6), check_invariants=True)
    assert layer(A=cycle).item() == layer(A=shared).item() == 0
    for target in (indices, cycle.indices, shared._indices()):
        (target if edit == "in place" else target.numpy())[1, [2, 5]] = torch.tensor([0, 3])  # two triangles
    assert layer(A=SparseTensor(indices, shape=(6, 6))).item() == layer(A=shared).item() == 6
    assert layer(A=cycle).item() == 0


def test_patterns_that_look_alike_stay_apart():
    """They have the same sizes, ends and sums."""
    rows, tensors = torch.arange(100), []
    for swapped in range(1, 6):
        columns = rows.clone()
        columns[[swapped, swapped + 1]] = columns[[swapped + 1, swapped]]
        tensors += [SparseTensor(torch.stack([rows, columns]), shape=(100, 100)) for _ in range(2)]
        assert tensors[-1].pattern is tensors[-2].pattern and torch.equal(tensors[-1].indices[1], columns)


@pytest.mark.parametrize("condition", ["M[k,j]", "M[k,j] > 0"])
@pytest.mark.parametrize("stored", [False, True])
def test_changed_mask_values_never_get_stale_tables(condition, stored, backend, strategy):
    layer = hodsl.compile(f"H[i,j] = sum_k(X[i,k] if {condition}) on X[i,j]", backend=backend, strategy=strategy)
    X, mask = random_tensor(8), torch.zeros(8, 8, dtype=torch.bool)
    M = SparseTensor((~mask).nonzero().T, mask.view(-1), shape=(8, 8))
    for _ in range(3):
        mask.numpy()[:] = torch.rand(8, 8) < 0.5  # which torch's version counter does not see
        torch.testing.assert_close(
            layer(X=X, M=M if stored else mask).values, (X.to_dense() @ mask.float())[tuple(X.indices)]
        )


def test_calls_from_several_threads(backend):
    layer, start = sparse(PRODUCT, backend), threading.Barrier(4, timeout=60)
    graphs = [[random_edges(10 + n % 3) for _ in range(2)] for n in range(30)]
    shared = random_tensor(40)

    def work(thread):
        start.wait()
        for n, pair in enumerate(graphs):  # each thread makes the same patterns, as the others drop them
            X, A = (SparseTensor(at, torch.randn(at.shape[1]), shape=(10 + n % 3,) * 2) for at in pair)
            for left, right in ((X, A), (shared.with_values(shared.values + thread), shared)):
                left.values.requires_grad_()
                found, expected = layer(X=left, A=right).values, dense_product(left, right)
                gradients = [torch.autograd.grad(values.sum(), left.values) for values in (found, expected)]
                torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    NAMES = ("_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "unique_consecutive", "_unique2")

    def __init__(self, monkeypatch):
        super().__init__()
        self.seen, tolist = collections.Counter(), torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: self.seen.update(["tolist"]) or tolist(tensor))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in self.NAMES or by_mask or (name == "repeat_interleave" and "output_size" not in kwargs):
            self.seen[name] += 1
        return function(*args, **(kwargs or {}))

    def during(self, action):
        self.seen.clear()
        with self:
            result = action()
        return result, self.seen.total()


def test_a_fresh_batch_seldom_waits_for_the_device(monkeypatch):
    monkeypatch.setattr(search, "_on_host", lambda *tensors: False)
    layer = sparse("H[i,j] = sum_k X[i,k] * A[k,j] + sum_k A[i,k] * X[k,j] on X[i,j]")
    dense = torch.block_diag(*(torch.rand(size, size) < 0.1 for size in (20, 25)))
    edges, batch = dense.nonzero().T, torch.repeat_interleave(torch.tensor([20, 25]))
    waits = Waits(monkeypatch)
    A, for_edges = waits.during(lambda: adjacency(edges, batch=batch))
    D, for_pairs = waits.during(lambda: k_hop(A, 3))
    X = D.with_values(torch.randn(D.nnz, requires_grad=True))
    first, second = (waits.during(lambda: layer(X=X, A=A).values.sum().backward())[1] for _ in range(2))
    # Three of the six read the host's copy of `batch`, and stand for the one wait that made it.
    assert (for_edges, for_pairs, first, second) == (6, 6, 4, 0)
