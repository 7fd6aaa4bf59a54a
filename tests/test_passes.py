"""Each pass fires where it pays, says so in the plan, and changes no value, tuple or derivative."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hodsl
from tests import devices, rates
from tests.passes import WIDTH, agree, inputs, linear, rewrites

pytestmark = pytest.mark.usefixtures("float64")

SEEN, UNBUILT, BROADCAST = "is seen into", "is not built", "before the broadcast"
AFTER, BEFORE, LOOKED_UP, FUSED = "multiplies after the", "multiplies before the", "are looked up", "never stored"


def said(lines, words):
    return any(words in line for line in lines)


@pytest.mark.parametrize(
    ("source", "width"),
    [
        ("H[i,j] = f(cat(x[i], x[j], X[i,j]))", 12),
        ("H[i,j] = f(cat(x[i], cat(X[i,j], x[j])))", 12),
        ("C[i,j] = cat(x[i], x[j], X[i,j]); H[i,j] = f(C[i,j])", 12),
        ("C[i,j] = cat(x[i], X[i,j]); H[i,j] = f(C[i,j]) * f(C[j,i])", 8),
        ("C[i,j] = cat(x[i], X[i,j]); H[i,j] = f(C[i,j]); return C, H", 8),
        ("H[i,j] = f(cat(w[i], X[i,j], D[i,j], 2))", 7),
        ("H[i,j] = f(cat(X[j,i], X[i,i], X[i,j])) on X[i,j]", 12),
        ("H[i,j] = f(cat(g[], shift, X[i,j]))", 12),
        ("H[i,j] = f(cat(x[i] if w[i] > 0 else tanh(x[i]), X[i,j] if i != j)) on X[i,j]", 8),
        ("H[i,j] = f(cat(x[i], A[i,j], X[i,j]))", 9),
        ("H[i,j] = f(cat(x[i], X[i,j])) if A[i,j] else X[i,j]", 8),
        ("h[i] = max_j(f(cat(x[i], x[j])) if A[j,i])", 8),
    ],
)
def test_a_concatenation_is_multiplied_piece_by_piece(source, width):
    lines = agree(source, f=linear(width), shift=nn.Parameter(torch.randn(WIDTH)))
    assert said(lines, UNBUILT)
    assert said(lines, BROADCAST)


@pytest.mark.parametrize("source", ["H[i,j] = f(cat(x[j], X[i,j]))", "h[i] = f(cat(x[i], sum_j x[j] * A[j,i]))"])
def test_second_derivatives_pass_through_moved_maps(source):
    assert said(agree(source, "most steps", f=linear(8), second=True), UNBUILT)


def test_a_sum_of_broadcasts_is_multiplied_term_by_term():
    assert said(agree("H[i,j] = f(x[i] + x[j]) on all", f=linear(), nodes=8), BROADCAST)


@pytest.mark.parametrize(
    ("source", "bias"),
    [
        ("h[i] = sum_j f(X[i,j])", True),
        ("h[i] = sum_j f(X[i,j])", False),
        ("h[i] = x[i] + mean_j(f(X[i,j]) * w[j] / 2)", True),
        ("h[i] = sum_j softmax_j(w[j]) * f(X[i,j])", True),
        ("y[] = mean_i f(x[i])", True),
    ],
)
def test_a_map_moves_after_a_sum(source, bias):
    assert said(agree(source, f=linear(bias=bias)), AFTER)


@pytest.mark.parametrize("reducer", ["sum", "mean"])
def test_a_map_moves_before_a_sum(reducer):
    lines = agree(f"H[i,j] = f({reducer}_k(x[k] * w[i] * A[k,j] * D[i,k]))", f=linear())
    assert said(lines, f"{BEFORE} {reducer}")


@pytest.mark.parametrize("body", ["max_j f(X[i,j])", "sum_j tanh(f(X[i,j]))", "sum_j f(X[i,j]) * x[j]"])
def test_a_map_stays_within_what_is_not_linear(body):
    lines = agree(f"h[i] = {body}", f=linear())
    assert said(lines, SEEN)
    assert not said(lines, AFTER)


@pytest.mark.parametrize(
    "source", ["H[i,j] = f(cat(e(D[i,j]), X[i,j]))", "H[i,j] = f(cat(X[i,j], e(D[j,i]))) on D[j,i]"]
)
def test_a_map_multiplies_a_small_embedding(source):
    assert said(agree(source, f=linear(8), e=nn.Embedding(3, WIDTH)), LOOKED_UP)


def test_a_large_embedding_is_looked_up_first():
    assert not said(agree("H[i,j] = f(e(D[i,j]))", f=linear(), e=nn.Embedding(99, WIDTH)), LOOKED_UP)


@pytest.mark.parametrize(
    "source",
    [
        "T[i,j] = tanh(X[i,j]); H[i,j] = T[j,i] * x[i]",
        "T[i,j] = tanh(X[i,j]); h[i] = max_j T[i,j]",
        "T[i,j] = sum_k X[i,k] * A[k,j] on X[i,j]; H[i,j] = X[i,j] - T[i,j]",
        "T[i,j] = x[i] on X[i,j]; h[j] = mean_i T[i,j]",
        "t[i] = sum_j X[i,j]; h[j] = x[j] + t[j]",
    ],
)
def test_a_tensor_with_one_reader_is_never_stored(source):
    assert said(agree(source), FUSED)


@pytest.mark.parametrize(
    "source",
    [
        "t[i] = tanh(x[i]); H[i,j] = t[i] * X[i,j]",
        "t[i] = tanh(x[i]); h[i] = t[i] * x[i]; return t, h",
        "t[i] = tanh(w[i]); h[i] = t[i] * x[i] if t[i] > 0",
    ],
)
def test_a_tensor_that_is_broadcast_returned_or_tested_is_stored(source):
    assert not said(agree(source), FUSED)


def test_a_long_chain_of_residuals_is_fused_in_pieces():
    layer = hodsl.compile("x[i] = x[i] + x[i] * 0.5;" * 30)
    x = torch.randn(5, WIDTH)
    assert 1 < len(layer.plan(x=x).to_dict()["steps"]) < 15
    assert_close(layer(x=x), x * 1.5**30)


@pytest.mark.parametrize(
    ("source", "strategy", "second"),
    [
        ("H[i,j] = n(X[i,j])", "sparse", True),
        ("h[i] = sum_j(n(X[i,j]) if A[i,j])", "sparse", True),
        ("h[i] = sum_j n(X[i,j])", "masked", False),
        ("h[i] = n(x[i]) * n(sum_j X[i,j])", "sparse", False),
        ("h[i] = n(x[i]) + max_{j,k} X[i,j] * X[j,k]", "masked", True),  # on padded blocks, by torch
    ],
)
def test_gradients_pass_through_batch_statistics_wherever_they_are_read(source, strategy, second):
    assert said(agree(source, strategy=strategy, n=nn.BatchNorm1d(WIDTH), second=second), SEEN)


@pytest.mark.parametrize(
    ("fused", "second"), [("numba", True), pytest.param("triton", False, marks=devices.needs_triton)]
)
def test_all_the_passes_together(fused, second):
    f = nn.Sequential(linear(12), nn.BatchNorm1d(WIDTH), nn.SiLU(), linear())
    source = "h[i] = x[i] + mean_j f(cat(x[j], e(D[i,j]), X[i,j]))"
    lines = agree(source, backend=fused, f=f, e=nn.Embedding(3, WIDTH), second=second)
    assert all(said(lines, words) for words in (SEEN, UNBUILT, BROADCAST, AFTER, LOOKED_UP))


def test_at_their_own_rates_the_passes_leave_small_inputs_alone_and_rewrite_large_ones():
    layer = hodsl.compile("H[i,j] = f(cat(x[i], x[j], X[i,j]))", f=nn.Linear(192, 64))
    small, large = (rewrites(layer, inputs(layer, nodes, width=64)) for nodes in (4, 64))
    assert small == []
    assert all(said(large, words) for words in (SEEN, UNBUILT, BROADCAST))


def test_scatter_is_never_rewritten():
    with rates.forced():
        layer = hodsl.compile("H[i,j] = f(cat(x[i], X[i,j]))", backend="scatter", f=linear(8))
        assert rewrites(layer, inputs(layer)) == []


def spoil_the_isolated_node(tensors):
    with torch.no_grad():
        tensors["x"][0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])


@pytest.mark.parametrize(
    ("source", "width"),
    [
        ("H[i,j] = f(cat(x[i], x[j], X[i,j]))", 12),
        ("H[i,j] = f(x[i] + x[j]) on X[i,j]", 4),
        ("h[i] = f(sum_j x[j] * A[j,i])", 4),
        ("H[i,j] = f(cat(x[i] if A[i,j], X[i,j]))", 8),
    ],
)
def test_a_row_that_is_not_needed_may_hold_anything(source, width):
    assert said(agree(source, "most steps", f=linear(width), change=spoil_the_isolated_node), SEEN)


def test_an_embedding_may_hold_anything_for_a_label_that_does_not_occur():
    embedding = nn.Embedding(4, WIDTH)
    nn.init.constant_(embedding.weight[3], torch.inf)
    assert said(agree("H[i,j] = f(e(D[i,j]))", f=linear(), e=embedding, nodes=8), LOOKED_UP)


@pytest.mark.parametrize("bias", [True, False])
def test_a_sum_without_messages_passes_no_gradient_to_a_map_that_follows_it(bias):
    with rates.forced():
        layer = hodsl.compile("h[i] = sum_j f(X[i,j])", f=linear(bias=bias))
        tensors = inputs(layer)
        assert said(rewrites(layer, tensors), AFTER)
        gradient = torch.ones_like(result := layer(**tensors))
        expected = torch.autograd.grad(result, [*layer.parameters()], gradient, retain_graph=True)
        gradient[0] = torch.nan
        assert_close(torch.autograd.grad(result, [*layer.parameters()], gradient), expected)


def test_tensors_without_tuples_pass_through_the_rewrites():
    def empty(tensors):
        X = tensors["X"]
        tensors["X"] = hodsl.SparseTensor(
            X.indices[:, :0], X.values[:0].detach(), shape=X.shape, batch=tensors["batch"]["x"]
        )

    f = nn.Sequential(linear(8), nn.BatchNorm1d(WIDTH), linear())
    assert said(agree("h[i] = sum_j f(cat(x[i], X[i,j]))", "most steps", f=f, change=empty), SEEN)
