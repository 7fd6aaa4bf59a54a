"""Faults that users of other graph libraries have reported, each with its right value."""

import functools
from math import inf, nan

import pytest
import torch
from torch import nn

import hodsl
from hodsl import MaskedTensor, SparseTensor
from hodsl.backends.numba.store import compile_kernel
from tests.devices import skip_in_the_interpreter

REDUCERS = ["sum", "mean", "max", "min", "var", "std", "logsumexp"]
PRODUCT = "H[i,j] = sum_k A[i,k] * B[k,j]"


@pytest.fixture
def rule(strategy, any_backend):
    return functools.partial(hodsl.compile, strategy=strategy, backend=any_backend)


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def sparse(tuples, values, shape, batch=None):
    indices = torch.tensor(tuples, dtype=torch.int64).reshape(-1, len(shape)).t()
    return SparseTensor(indices, values, shape=shape, batch=batch)


def messages(*rows, dtype=torch.float32):
    """A matrix with these values in each row, and the leaf that holds them."""
    values = leaf([value for row in rows for value in row], dtype)
    tuples = [(i, k) for i, row in enumerate(rows) for k in range(len(row))]
    return sparse(tuples, values, (len(rows), max(map(len, rows)))), values


def check(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), equal_nan=True)


def test_max_of_negatives_and_min_of_positives(rule):
    check(rule("h[i] = max_k X[i,k]")(X=messages([-0.1, -0.3], [-0.2])[0]), [-0.1, -0.2])
    check(rule("h[i] = min_k X[i,k]")(X=messages([0.1, 0.3], [0.2])[0]), [0.1, 0.2])


@pytest.mark.parametrize("reducer", [*REDUCERS, "count"])
def test_nothing_to_reduce_gives_zero(rule, reducer):
    layer = rule(f"h[i] = {reducer}_k X[i,k]")
    none, two = leaf([]), leaf([-2.0, -2.0])
    alone = layer(X=sparse([], none, (1, 1)))
    batched = layer(X=sparse([(1, 2), (2, 1)], two, (4, 4), torch.tensor([0, 1, 1, 2])))
    value, slope = {"count": (1, None), "var": (0, 0), "std": (0, 0)}.get(reducer, (-2, 1))
    check(alone, [0])
    check(batched, [0, value, value, 0])
    if reducer != "count":
        (alone.sum() + batched.sum()).backward()
        check(none.grad, [])
        check(two.grad, [slope, slope])


def test_softmax_over_nothing_and_over_huge_logits(rule):
    X, logits = messages([], [1000, 1000], [-1000, -1000], [-inf, -1000])
    check(rule("P[i,k] = softmax_k(X[i,k])")(X=X).values, [0.5, 0.5, 0.5, 0.5, 0, 1])
    h = rule("h[i] = sum_k softmax_k(X[i,k]) * v[k]")(X=X, v=torch.tensor([1.0, 5.0]))
    h.sum().backward()
    check(h, [0, 3, 3, 5])
    check(logits.grad, [-1, 1, -1, 1, 0, 0])


def test_logsumexp_of_huge_and_infinite_values(rule):
    X, _ = messages([1000, 1000], [-inf, -1000], [-inf, -inf], [inf, 1])
    check(rule("h[i] = logsumexp_k X[i,k]")(X=X), [1000.6931, -1000, -inf, inf])


@pytest.mark.parametrize("reducer", ["var", "std"])
def test_zero_spread_has_zero_gradient(rule, reducer):
    X, values = messages([1, 1, 1], [0.1] * 7, [3])
    h = rule(f"h[i] = {reducer}_k X[i,k]")(X=X)
    h.sum().backward()
    assert h.tolist() == [0] * 3
    assert values.grad.tolist() == [0] * 11


def test_variance_at_a_large_mean(rule):
    X, values = messages([1e7, 1e7 + 1, 1e7 + 2], [-1e7, -1e7 - 1])
    h = rule("h[i] = var_k X[i,k]")(X=X)
    h.sum().backward()
    check(h, [2 / 3, 1 / 4])
    check(values.grad, [-2 / 3, 0, 2 / 3, 1 / 2, -1 / 2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums(rule, dtype):
    X, _ = messages([1] * 4096, dtype=dtype)
    assert rule("h[i] = sum_k X[i,k]")(X=X).tolist() == [4096]
    assert rule("h[i] = mean_k X[i,k]")(X=X).tolist() == [1]


def test_tuples_stay_distinct_where_packed_keys_overflow(any_backend):
    shape = (2**17,) * 4
    X = sparse([(0, 0, 0, 0), (8192, 0, 0, 0)], torch.tensor([1.0, 2.0]), shape)
    Y = sparse([(8192, 0, 0, 0)], torch.tensor([10.0]), shape)
    H = hodsl.compile("H[a,b,c,d] = X[a,b,c,d] + Y[a,b,c,d]", backend=any_backend)(X=X, Y=Y)
    assert H.indices.t().tolist() == [[0, 0, 0, 0], [8192, 0, 0, 0]]
    check(H.values, [1, 12])


def test_a_graph_of_the_same_size_gets_its_own_tables(rule):
    layer = rule("t[] = sum_{i,j,k} A[i,j] * A[j,k] * A[k,i]")
    for successors, triangles in [([1, 2, 3, 4, 5, 0], 0), ([1, 2, 0, 4, 5, 3], 12)] * 2:
        edges = [*enumerate(successors), *zip(successors, range(6))]
        check(layer(A=sparse(edges, None, (6, 6))), [triangles])


@pytest.mark.parametrize("masked", [False, True])
def test_batch_norm_does_not_count_padding(rule, masked):
    norm = nn.BatchNorm1d(1, momentum=1)
    values = torch.arange(1.0, 6.0)[:, None]
    X = sparse([(0, 0), (1, 1), (1, 2), (2, 1), (2, 2)], values, (3, 3), torch.tensor([0, 1, 1]))
    H = rule("H[i,j] = bn(X[i,j])", bn=norm)(X=X.to_masked() if masked else X)
    check(H.data[H.mask] if masked else H.values, (values - 3) / (2 + norm.eps) ** 0.5)
    check(norm.running_mean, [3])


def test_a_sparse_product_has_gradients(rule):
    a, b = leaf([1, 2, 3, 4, 5]), leaf([2, 4])
    A, B = sparse([(0, 1), (0, 2), (1, 0), (2, 0), (2, 1)], a, (3, 3)), sparse([(0, 1), (2, 0)], b, (3, 3))
    rule(PRODUCT)(A=A, B=B).values.sum().backward()
    check(a.grad, [0, 4, 2, 2, 0])
    check(b.grad, [7, 2])


def test_more_hyperedges_than_nodes(rule):
    layer, members = rule("z[e] = sum_v H[v,e] * x[v]"), [(0, 0), (1, 1), (0, 2), (1, 2)]
    check(layer(H=sparse(members, None, (2, 3)), x=torch.tensor([1.0, 2.0])), [1, 2, 3])
    batch = [torch.tensor([0, 0, 1, 1]), torch.tensor([0, 0, 0, 1, 1, 1])]
    twice = sparse(members + [(v + 2, e + 3) for v, e in members], None, (4, 6), batch)
    check(layer(H=twice, x=torch.tensor([1.0, 2.0, 1.0, 2.0])), [1, 2, 3, 1, 2, 3])


def test_every_run_gives_the_same_bits(rule):
    skip_in_the_interpreter(rule.keywords["backend"])
    count = 100_000
    values, w = torch.randn(count, requires_grad=True), leaf([0.5])
    X = SparseTensor(torch.stack([torch.zeros(count).long(), torch.randperm(count)]), values, shape=(1, count))
    layer = rule("h[i] = sum_k tanh(X[i,k] * w[i])")

    def run():
        h = layer(X=X, w=w)
        return torch.cat([h, *torch.autograd.grad(h.sum(), [values, w])])

    first = run()
    assert first[0].item() == pytest.approx((values.double() / 2).tanh().sum().item(), abs=1e-2)
    assert all(torch.equal(run(), first) for _ in range(20))


def test_batches_of_new_sizes_need_no_new_kernel(strategy):
    layer = hodsl.compile("h[i] = sum_k relu(X[i,k] + x[k])", strategy=strategy, backend="numba")
    kernels = []
    for graphs in range(1, 21):
        batch = torch.arange(graphs).repeat_interleave(torch.randint(2, 7, (graphs,)))
        mask = (batch[:, None] == batch) & (torch.rand(len(batch), len(batch)) < 0.7)
        dense, x = torch.randn(mask.shape), torch.randn(len(batch), requires_grad=True)
        h = layer(X=SparseTensor(mask.nonzero().t(), dense[mask], shape=mask.shape, batch=batch), x=x)
        h.sum().backward()
        check(h, ((dense + x).relu() * mask).sum(1))
        kernels.append(compile_kernel.cache_info().misses)
    assert kernels[-1] == kernels[3]


@pytest.mark.parametrize("reducer", REDUCERS)
def test_nan_in_padding_reaches_nothing(rule, reducer):
    mask = torch.tensor([[[1, 1, 0], [0, 1, 1], [1, 1, 1]], [[1, 1, 0], [0, 0, 0], [0, 0, 0]]]).bool()
    data = torch.randn(mask.shape).masked_fill(~mask, nan).requires_grad_()
    h = rule(f"h[i] = {reducer}_k X[i,k]")(X=MaskedTensor(data, mask, sizes=torch.tensor([3, 2])))
    function = getattr(torch, reducer)
    options = {"correction": 0} if reducer in ("var", "std") else {"dim": 0} if reducer == "logsumexp" else {}
    rows = [row[kept] for row, kept in zip(data.flatten(0, 1), mask.flatten(0, 1))]
    expected = torch.stack([function(row, **options) if len(row) else row.sum() for row in rows]).view(2, 3)
    check(h.data, expected)
    check(torch.autograd.grad(h.data.sum(), data)[0], torch.autograd.grad(expected.sum(), data)[0])


def test_functions_never_see_missing_entries(rule):
    X, values = messages([1, 4], [], [16])
    x = leaf([2, 8])
    h = rule("h[i] = sum_k x[k] * log(X[i,k]) / sqrt(X[i,k])")(X=X, x=x)
    expected = x[[0, 1, 0]] * values.log() / values.sqrt()
    check(h, [expected[:2].sum().item(), 0, expected[2].item()])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), [x, values]) for out in (h, expected)))


def test_nan_in_a_branch_not_taken_reaches_nothing(rule):
    X, values = messages([4, -1, nan], [0, 9])
    kept = sparse([(0, 0), (1, 1)], None, (2, 3))
    h = rule("h[i] = sum_k X[i,k] * (sqrt(Y[i,k]) if M[i,k] else 1)")(X=X.with_values(torch.ones(5)), Y=X, M=kept)
    check(h, [4, 4])
    h.sum().backward()
    check(values.grad, [1 / 4, 0, 0, 0, 1 / 6])


@pytest.mark.parametrize("bad", [inf, nan])
@pytest.mark.parametrize("place", ["left", "right", "gradient"])
def test_a_stored_nan_spreads_only_along_stored_tuples(rule, bad, place):
    left, right = [(0, 0), (0, 1), (1, 1), (2, 0), (2, 2)], [(0, 0), (1, 1), (1, 2), (2, 0), (2, 1)]
    a, b = (leaf([bad if place == side else 1, 2, 3, 4, 5]) for side in ("left", "right"))
    H = rule(PRODUCT)(A=sparse(left, a, (3, 3)), B=sparse(right, b, (3, 3)))
    sums = {}
    for (i, k), x in zip(left, a):
        for (m, j), y in zip(right, b):
            if k == m:
                sums[i, j] = sums.get((i, j), 0) + x * y
    expected = torch.stack([sums[at] for at in sorted(sums)])
    check(H.values, expected)
    upstream = torch.tensor([bad if place == "gradient" else 1.0] + [1.0] * (len(sums) - 1))
    found, wanted = (torch.autograd.grad(out, [a, b], upstream) for out in (H.values, expected))
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("factor", ["/ sqrt(deg[v])", "* deg[v] ** -0.5", "* (1 / sqrt(deg[v]))"])
def test_no_rewrite_adds_a_nan(rule, factor):
    z, deg = leaf([1, 3]), leaf([4, 0])
    h = rule(f"h[v] = sum_e H[v,e] * z[e] {factor}")(H=sparse([(0, 0), (0, 1)], None, (2, 2)), z=z, deg=deg)
    h.sum().backward()
    check(h, [2, 0])
    check(z.grad, [0.5, 0.5])
    check(deg.grad, [-0.25, 0])


@pytest.mark.parametrize(("reducer", "sign"), [("max", 1), ("min", -1)])
def test_ties_share_the_gradient(rule, reducer, sign):
    X, values = messages([0, 0, -sign], [2, 2, 2], [-sign * inf, -sign * inf])
    h = rule(f"h[i] = {reducer}_k X[i,k]")(X=X)
    h.sum().backward()
    check(h, [0, 2, -sign * inf])
    check(values.grad, [1 / 2, 1 / 2, 0, 1 / 3, 1 / 3, 1 / 3, 1 / 2, 1 / 2])


@pytest.mark.parametrize("reducer", REDUCERS)
def test_nan_propagates_within_its_own_row(rule, reducer):
    X, values = messages([nan, 1, 2], [1, nan, 2], [1, 2, nan], [1, 2])
    h = rule(f"h[i] = {reducer}_k X[i,k]")(X=X)
    h.sum().backward()
    assert h.isnan().tolist() == [True, True, True, False]
    assert values.grad[-2:].isfinite().all()
