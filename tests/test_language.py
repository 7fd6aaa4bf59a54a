"""What rules mean, section by section of docs/language.md, on tensors small enough to check by eye."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hodsl import MaskedTensor, SparseTensor
from tests.small import close, entries, random_sparse, refusal, rule, sparse, tuples

PAIRS = list(itertools.product(range(3), repeat=2))
INPUTS = {
    "X": sparse({(1, 2): 4.0, (0, 1): 2.0, (0, 0): 1.0}),  # not sorted
    "Y": sparse({(0, 1): 10.0, (2, 1): 20.0}),
    "Z": sparse({(0, 0): 0.0, (0, 1): 5.0}),
    "A": sparse([(0, 1), (1, 2), (2, 0)]),
    "M": sparse({(0, 0): False, (0, 1): True}),
    "x": torch.tensor([100.0, 200.0, 300.0]),
    "m": torch.tensor([1.0, 0.0, 2.0]),
    "label": torch.tensor([2, 0, 2]),
}


def run(text, **bindings):
    layer = rule(text, **bindings)
    return layer(**{name: INPUTS[name] for name in layer.inputs})


def test_later_lines_see_the_new_value_and_return_lists_results():
    layer = rule("y[i] = x[i] + m[i]; x[i] = 2 * x[i]; x[i] = x[i] + 1; return x, y")
    assert tuple(layer.inputs) == ("x", "m")
    x, y = layer(x=INPUTS["x"], m=INPUTS["m"])
    close(x, [201, 401, 601])
    close(y, [101, 200, 302])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Where an expression is present.
        ("X[i,j] * Y[i,j]", {(0, 1): 20}),
        ("Y[i,j] / X[i,j]", {(0, 1): 5}),
        ("X[i,j] - Y[i,j]", {(0, 0): 1, (0, 1): -8, (1, 2): 4, (2, 1): -20}),
        ("X[i,j] + Y[j,i]", {(0, 0): 1, (0, 1): 2, (1, 0): 10, (1, 2): 24}),
        ("f(X[i,j], Y[i,j])", {(0, 0): 2, (0, 1): 13, (1, 2): 5, (2, 1): 21}),
        ("f(Y[i,j], 5) on X[i,j]", {(0, 0): 0, (0, 1): 16, (1, 2): 0}),
        ("2 ** Z[i,j] on X[i,j]", {(0, 0): 1, (0, 1): 32, (1, 2): 0}),
        ("X[i,j] if Y[i,j]", {(0, 1): 2}),
        ("X[i,j] if Y[i,j] else -X[i,j]", {(0, 0): -1, (0, 1): 2, (1, 2): -4}),
        ("Y[i,j] if X[i,j] else A[i,j]", {(0, 1): 10, (2, 0): 1}),
        ("A[i,j] * 3 + M[i,j]", {(0, 0): 0, (0, 1): 4, (1, 2): 3, (2, 0): 3}),
        # Conditions.
        ("X[i,j] if Z[i,j]", {(0, 0): 1, (0, 1): 2}),
        ("X[i,j] if M[i,j]", {(0, 1): 2}),
        ("X[i,j] if not M[i,j]", {(0, 0): 1, (1, 2): 4}),
        ("X[i,j] if m[j]", {(0, 0): 1, (1, 2): 4}),
        ("X[i,j] if Z[i,j] == 0", {(0, 0): 1}),
        ("X[i,j] if Y[i,j] != 3", {(0, 1): 2}),
        ("X[i,j] if not Y[i,j] == 3", {(0, 0): 1, (0, 1): 2, (1, 2): 4}),
        ("X[i,j] if X[i,j] < Y[i,j]", {(0, 1): 2}),
        ("X[i,j] if 2 <= X[i,j] and X[i,j] < four", {(0, 1): 2}),
        ("X[i,j] if i >= j or label[i] == 0", {(0, 0): 1, (1, 2): 4}),
        # Which tuples exist.
        ("X[i,j] + x[i]", {(0, 0): 101, (0, 1): 102, (1, 2): 204}),
        ("(1 + Y[i,j]) * X[i,j]", {(0, 0): 1, (0, 1): 22, (1, 2): 4}),
        ("Y[i,j] + (1 if i == j)", {(0, 0): 1, (0, 1): 10, (1, 1): 1, (2, 1): 20, (2, 2): 1}),
        ("X[i,j] + (x[i] if i != j)", {(0, 0): 1, (0, 1): 102, (1, 2): 204}),
        ("X[i,j] + (1 if not Y[i,j])", {(0, 0): 2, (0, 1): 2, (1, 2): 5}),
        ("X[i,j] + (1 if Y[i,j])", {(0, 0): 1, (0, 1): 3, (1, 2): 4, (2, 1): 1}),
        ("m[i] if i != j", {(i, j): [1, 0, 2][i] for i, j in PAIRS if i != j}),
        ("x[i] if A[i,j]", {(0, 1): 100, (1, 2): 200, (2, 0): 300}),
        ("x[i] + x[j] + Z[i,j] on all", {(i, j): 100 * (i + j + 2) + 5 * ((i, j) == (0, 1)) for i, j in PAIRS}),
        ("sum_k X[i,k] * Y[k,j]", {(0, 1): 10, (1, 1): 80}),
        ("sum_k A[i,j] * X[i,k] * Y[k,j]", {(0, 1): 10, (1, 2): 0, (2, 0): 0}),
        ("sum_k X[i,k] * Y[k,j] on Y[i,j]", {(0, 1): 10, (2, 1): 0}),
        ("Y[i,j] + sum_k X[i,k]", {(0, 1): 13, (2, 1): 20}),
        ("x[j] on X[i,j] and i != j", {(0, 1): 200, (1, 2): 300}),
    ],
)
def test_tuples_and_values_of_a_result(text, expected, strategy):
    found = run(f"H[i,j] = {text}", f=lambda a, b: a + b + 1, four=4, strategy=strategy)
    assert entries(found) == pytest.approx(expected)


def test_sources_with_different_indices_are_joined():
    found = run("T[i,j,k] = f(X[i,j], X[j,k])", f=lambda a, b: 10 * a + b)
    assert entries(found) == {(0, 0, 0): 11, (0, 0, 1): 12, (0, 1, 2): 24}


def test_a_named_reduction_is_present_everywhere_but_other_names_are_tensors():
    product, use = "P[i,j] = sum_k X[i,k] * Y[k,j]", "H[i,j] = f(P[i,j]) on Y[i,j]"
    assert entries(run(f"{product}; {use}", f=lambda p: p + 1)) == {(0, 1): 11, (2, 1): 1}
    assert entries(run(f"{product} on X[i,j]; {use}", f=lambda p: p + 1)) == {(0, 1): 11, (2, 1): 0}
    assert entries(run("H[i,j] = (X[i,j] + 1) * Y[i,j]")) == {(0, 1): 30, (2, 1): 20}
    assert entries(run("P[i,j] = X[i,j] + 1; H[i,j] = P[i,j] * Y[i,j]")) == {(0, 1): 30}


def test_a_name_with_one_index_or_only_plain_operands_is_plain():
    close(run("d[i] = X[i,i]; h[i] = exp(d[i])"), [math.e, 1, 1])
    close(run("d[i] = X[i,i]; h[i] = x[i] if d[i]"), [100, 0, 0])
    assert tuples(run("P[i,j] = m[i] * m[j]; H[i,j] = 1 if P[i,j]")) == [(0, 0), (0, 2), (2, 0), (2, 2)]
    assert tuples(run("P[i,j] = m[i] * m[j] on all; H[i,j] = 1 if P[i,j]")) == PAIRS


@pytest.mark.parametrize(("features", "expected"), [((), [0, 1]), ((1,), [0, 1]), ((1, 1), [0, 1]), ((2,), [1, 1])])
def test_a_plain_tensor_is_a_mask_if_it_has_one_number_a_tuple(features, expected):
    mask = torch.stack([torch.zeros(features), torch.ones(features)])
    close(rule("h[i] = 1 if mask[i]")(mask=mask), expected)


def test_booleans_from_a_function_are_a_mask_unless_it_has_parameters():
    text = "K[i,j] = f(X[i,j]); H[i,j] = X[i,j] if K[i,j]"
    assert entries(run(text, f=lambda rows: rows > 3)) == {(1, 2): 4}

    class Above(nn.PReLU):
        def forward(self, rows):
            return rows > 3

    assert "K[i,j] != 0" in refusal(run, text, f=Above())
    assert entries(run(text + " != 0", f=Above())) == {(1, 2): 4}


@pytest.mark.parametrize("text", ["exp(X[i,j])", "X[i,j] + x[i]", "sum_k X[i,k] * A[k,j] on X[i,j]"])
def test_a_result_on_one_operand_keeps_its_order(text):
    assert tuples(run(f"H[i,j] = {text}")) == [(1, 2), (0, 1), (0, 0)]


@pytest.mark.parametrize("text", ["X[j,i]", "A[j,i]", "X[i,j] + Y[i,j]", "X[i,j] if m[j]", "sum_k X[i,k] * X[k,j]"])
def test_any_other_result_is_sorted(text):
    found = tuples(run(f"H[i,j] = {text}"))
    assert len(found) > 1 and found == sorted(found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("X[i,i]", [1, 0, 0]),
        ("x[i] - mean_i x[i]", [-100, 0, 100]),
        ("sum_j A[j,i] * x[j]", [300, 100, 200]),
        ("sum_k (X[i,k] + Y[i,k])", [13, 4, 20]),
        ("count_k (X[i,k] + Y[i,k])", [2, 1, 1]),
        ("count_k Z[i,k]", [2, 0, 0]),
        ("count_k m[k] on x[i]", [3, 3, 3]),
        ("mean_k X[i,k]", [1.5, 4, 0]),
        ("max_k -X[i,k]", [-1, -4, 0]),
        ("min_k X[i,k]", [1, 4, 0]),
        ("var_k X[i,k]", [0.25, 0, 0]),
        ("std_k X[i,k]", [0.5, 0, 0]),
        ("logsumexp_k X[i,k]", [math.log(math.e + math.e**2), 4, 0]),
        ("max_k(X[i,k]) * x[i]", [200, 800, 0]),
        ("sum_{k,l} X[i,k] * X[k,l]", [11, 0, 0]),
        ("sum_j(f(x[j], Y[j,i]) if Y[j,i] or i == j)", [100, 630, 300]),
        ("sum_k X[i,k] / sqrt(count_l X[i,l])", [3 / math.sqrt(2), 4, 0]),
        ("sum_r(W[r] * x[i] if label[i] == r)", [700, 1000, 2100]),
    ],
)
def test_a_result_with_one_index_has_a_row_for_every_node(text, expected, strategy):
    close(run(f"h[i] = {text}", f=torch.add, W=torch.tensor([5.0, 6.0, 7.0]), strategy=strategy), expected)


@pytest.mark.parametrize(
    ("text", "message", "is_sent"),
    [
        ("sum_k relu(X[i,k] + E[k,j])", lambda x, e, c: max(x + e, 0), lambda x, e, i, k: x and e),
        ("mean_k(X[i,k] if E[k,j] and k != i)", lambda x, e, c: x, lambda x, e, i, k: x and e and k != i),
        ("sum_k X[i,k] * E[k,j] * (1 + E[i,k])", lambda x, e, c: x * e * (1 + c), lambda x, e, i, k: x and e),
    ],
)
def test_which_messages_a_reduction_has(text, message, is_sent, strategy):
    X, E = random_sparse((5, 5)), random_sparse((5, 5))
    x, e, expected = X.to_dense(), E.to_dense(), {}
    for i, j in itertools.product(range(5), repeat=2):
        sent = [message(x[i, k], e[k, j], e[i, k]) for k in range(5) if is_sent(x[i, k], e[k, j], i, k)]
        if sent:
            expected[i, j] = float(sum(sent)) / (len(sent) if text.startswith("mean") else 1)
    assert entries(rule(f"H[i,j] = {text}", strategy=strategy)(X=X, E=E)) == pytest.approx(expected, abs=1e-5)


def test_a_zero_diagonal_keeps_shorter_paths():
    found = run("D[i,j] = X[i,j] + (0 if i == j); H[i,j] = min_k(D[i,k] + D[k,j]) on all")
    close(found.to_dense(), [[2, 2, 6], [0, 0, 4], [0, 0, 0]])


def test_ties_share_the_gradient_and_nan_propagates():
    x = torch.tensor([3.0, 3.0, 1.0], requires_grad=True)
    rule("y[] = max_i x[i]")(x=x).backward()
    close(x.grad, [0.5, 0.5, 0])
    close(rule("y[] = cat(max_i x[i], min_i x[i])")(x=torch.tensor([1, math.nan, 2])), [[math.nan] * 2])


def test_variance_survives_a_large_mean():
    close(rule("y[] = var_i x[i]")(x=torch.tensor([1e7, 1e7 + 2])), [1])


def test_softmax_normalises_over_the_tuples_of_its_binder():
    low = 1 / (1 + math.e)
    assert entries(run("H[i,j] = softmax_j(X[i,j])")) == pytest.approx({(0, 0): low, (0, 1): 1 - low, (1, 2): 1})
    assert entries(run("H[i,j] = softmax_j(X[i,j]) on Y[i,j]")) == {(0, 1): 1, (2, 1): 0}
    close(run("h[i] = sum_j softmax_j(m[j]) * X[i,j]"), [1 + low, 4, 0])
    close(run("H[i,j] = softmax_{i,j}(X[i,j])").values, INPUTS["X"].values.softmax(0))
    x = torch.randn(4, 2)
    close(rule("h[i] = softmax_i(x[i])")(x=x), x.softmax(0))


def test_a_multiset_function_is_called_as_a_pyg_aggregation():
    calls = []

    def phi(values, index, *, dim_size):
        calls.append((values.tolist(), index.tolist(), dim_size))
        return torch.full((dim_size,), 7.0).index_add(0, index, values)

    close(run("h[i] = reduce_k(phi, X[i,k])", phi=phi), [10, 11, 7])
    assert calls == [([1, 2, 4], [0, 0, 1], 3)]


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("label[i] * 2 - 1", torch.int64),
        ("label[i] ** 2", torch.int64),
        ("label[i] + small[i] + flag[i]", torch.int64),
        ("flag[i] + flag[i]", torch.int64),
        ("max_j A[i,j] * label[j]", torch.int64),
        ("count_j A[i,j]", torch.int64),
        ("sum_j A[i,j]", torch.float32),
        ("label[i] * 2.0", torch.float32),
        ("label[i] / 2", torch.float32),
        ("label[i] ** -1", torch.float32),
        ("2 ** label[i]", torch.float32),
        ("mean_j A[i,j] * label[j]", torch.float32),
        ("half[i] * 0.5 + label[i]", torch.float16),
        ("x[i] + double[i]", torch.float64),
    ],
)
def test_the_dtype_of_a_result(text, dtype):
    kinds = {"small": torch.int8, "flag": torch.bool, "half": torch.float16, "double": torch.float64}
    inputs = INPUTS | {name: torch.ones(3, dtype=kind) for name, kind in kinds.items()}
    assert rule(f"h[i] = {text}")(inputs).dtype == dtype


ELEMENTWISE = ["relu", "sigmoid", "tanh", "exp", "log", "sqrt", "abs", "sin", "cos", "detach"]
BUILT_INS = {f"{name}(a[i])": (lambda a, b, s, name=name: getattr(torch, name)(a)) for name in ELEMENTWISE} | {
    "leaky_relu(a[i], 0.2)": lambda a, b, s: F.leaky_relu(a, 0.2),
    "silu(a[i]) + gelu(b[i])": lambda a, b, s: F.silu(a) + F.gelu(b)[:, None],
    "maximum(a[i], b[i]) - minimum(a[i], 0)": lambda a, b, s: a.maximum(b[:, None]) - a.clamp(max=0),
    "s[i] * a[i]": lambda a, b, s: s[:, None, None] * a,
    "flatten(a[i])": lambda a, b, s: a.flatten(1),
    "cat(b[i], s[i], 1)": lambda a, b, s: torch.cat([b, s[:, None], torch.ones(3, 1)], 1),
    "dot(a[i], b[i])": lambda a, b, s: a @ b[:, :, None],
    "dot(s[i], s[i])": lambda a, b, s: s[:, None] ** 2,
    "norm(a[i])": lambda a, b, s: a.norm(dim=-1, keepdim=True),
    "outer(b[i], b[i] + 1)": lambda a, b, s: b[:, :, None] * (b[:, None] + 1),
    "heads(b[i], 2)": lambda a, b, s: b.view(3, 2, 2),
}


@pytest.mark.parametrize("text", BUILT_INS)
def test_built_in_functions(text):
    inputs = {"a": torch.randn(3, 2, 4), "b": torch.randn(3, 4), "s": torch.randn(3)}
    close(rule(f"h[i] = {text}")(inputs), BUILT_INS[text](**inputs))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("H[i,j] = sum_k f(X[i,k]) * Z[k,j]", [[1, 2, 4]]),
        ("H[i,j] = f(x[i]) * Z[i,j]", [[100, 200, 300]]),
        ("H[i,j] = f(X[i,j]) on Y[i,j]", [[2]]),
        ("H[i,j] = sum_k f(X[i,k] * Y[k,j])", [[10, 80]]),
        ("H[i,j] = f(X[i,j]) * f(X[i,j])", [[1, 2, 4], [1, 2, 4]]),
        ("H[i,j] = f(X[i,j]) if i == j else f(-X[i,j])", [[1], [-4, -2]]),
    ],
)
def test_the_rows_that_a_module_sees(text, rows, strategy):
    seen = []
    run(text, f=lambda values: seen.append(sorted(values.tolist())) or values, strategy=strategy)
    assert seen == rows


def test_numbers_and_parameters_reach_a_module_with_a_row_a_tuple():
    shapes = []

    def f(*arguments):
        shapes.extend(argument.shape for argument in arguments)
        return arguments[0]

    run("H[i,j] = f(Y[i,j], 2, w)", f=f, w=nn.Parameter(torch.ones(5)))
    assert shapes == [(2,), (2,), (2, 5)]


def test_domains_may_differ_and_be_empty():
    layer, x = rule("h[e] = sum_v H[v,e] * x[v]"), torch.ones(3, 2)
    close(layer(H=sparse([(0, 4), (2, 4)], (3, 5)), x=x), [[0, 0]] * 4 + [[2, 2]])
    assert layer(H=sparse([], (3, 0)), x=x).shape == (0, 2)
    close(layer(H=sparse([], (0, 1)), x=x[:0]), [[0, 0]])


def test_what_kind_of_tensor_a_result_is():
    x, pairs = INPUTS["m"], "H[i,j] = x[i] + x[j]"
    close(rule(pairs)(x=x), x[:, None] + x)
    assert isinstance(rule(pairs + " on all")(x=x), SparseTensor)
    assert isinstance(rule(pairs + " if i < j")(x=x), SparseTensor)
    assert isinstance(rule(pairs)(x=x, batch=torch.tensor([0, 0, 0])), SparseTensor)
    masked = INPUTS["X"].to_masked()
    assert isinstance(rule("H[i,j] = X[i,j] * Y[i,j]")(X=masked, Y=INPUTS["Y"]), MaskedTensor)
    assert isinstance(rule("h[i] = sum_j X[i,j]")(X=masked), MaskedTensor)
    close(rule("y[] = sum_{i,j} X[i,j]")(X=masked), [7])
