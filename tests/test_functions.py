"""Built-in functions and feature shapes in fused kernels, against dense torch."""

import functools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import hodsl
from tests.devices import TRITON, skip_in_the_interpreter

DTYPES = [torch.float32, torch.float64]
UNARY = {
    **{name: getattr(torch, name) for name in ["relu", "sigmoid", "tanh", "exp", "log", "sqrt", "abs", "sin", "cos"]},
    **{name: getattr(F, name) for name in ["leaky_relu", "silu", "gelu"]},
}
BINARY = {
    "maximum(a[i], b[i])": torch.maximum,
    "minimum(a[i], b[i])": torch.minimum,
    "a[i] / b[i]": torch.div,
    "a[i] ** b[i]": torch.pow,
    "leaky_relu(a[i], 0.2) * detach(b[i] * a[i]) + b[i]": lambda a, b: F.leaky_relu(a, 0.2) * (b * a).detach() + b,
}
MASK = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]]).bool()


@pytest.fixture(params=["numba", TRITON])
def fused(request):
    return functools.partial(hodsl.compile, backend=request.param, strategy="sparse")


def arguments(dtype):
    """Every magnitude that `dtype` has, and closely spaced values where exp is finite."""
    info = torch.finfo(dtype)
    ends = torch.tensor([info.tiny * info.eps, info.max / 4], dtype=torch.float64).log2()
    magnitudes = torch.linspace(*ends, 5000, dtype=torch.float64).exp2()
    spans = [torch.linspace(-end, end, 20_001, dtype=torch.float64) for end in (2, 20, 110, 750, 2e6)]
    return torch.cat([magnitudes, -magnitudes, *spans]).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_accuracy_over_the_whole_range(fused, name, dtype):
    x, info = arguments(dtype).requires_grad_(), torch.finfo(dtype)
    wide = x.detach().double().requires_grad_()
    found, exact = fused(f"h[i] = {name}(x[i])")(x=x), UNARY[name](wide)
    # Torch's own formulas cancel in gelu's left tail and in these gradients, so only absolute errors compare there.
    floor = 4 * info.eps if name == "gelu" else 128 * info.tiny if name == "silu" else info.tiny
    torch.testing.assert_close(found, exact.to(dtype), rtol=4 * info.eps, atol=floor, equal_nan=True)
    found.sum().backward()
    exact.sum().backward()
    floor = 16 * info.eps if name in ("gelu", "silu", "sigmoid", "tanh") else info.tiny
    torch.testing.assert_close(x.grad, wide.grad.to(dtype), rtol=4 * info.eps, atol=floor, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_special_values(fused, name, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([0.0, -0.0, info.tiny / 8, -info.tiny / 8, info.max / 2, -info.max, inf, -inf, nan], dtype=dtype)
    # One at a time: torch's vectorised gelu gives NaN at infinity, and its scalar one does not.
    expected = torch.stack([UNARY[name](value) for value in x.double()]).to(dtype)
    found = fused(f"h[i] = {name}(x[i])")(x=x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("expression", BINARY)
def test_functions_of_two_arguments(fused, expression, dtype):
    values = torch.tensor([-2, -0.5, 0, 0.5, 1, 2, 3], dtype=dtype)
    a, b = (column.clone().requires_grad_() for column in torch.cartesian_prod(values, values).t())
    found, expected = fused(f"h[i] = {expression}")(a=a, b=b), BINARY[expression](a, b)
    torch.testing.assert_close(found, expected, equal_nan=True)
    gradients = (
        torch.stack(torch.autograd.grad(out.sum(), [a, b]))[:, expected.isfinite()] for out in (found, expected)
    )
    torch.testing.assert_close(*gradients, equal_nan=True)


def dot(a, b):
    return (a * b).sum(-1, keepdim=True)


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def check_messages(fused, body, function, a, b, upstream=torch.randn_like):
    """`body` reads X[i,k], which holds `a`, and x[k], which holds `b`. `function` is one message."""
    a, b = a.requires_grad_(), b.requires_grad_()
    rows, columns = indices = MASK.nonzero().t()
    found = fused(f"h[i] = sum_k({body})")(X=hodsl.SparseTensor(indices, a, shape=MASK.shape), x=b)
    each = torch.stack([function(value, b[k]) for value, k in zip(a, columns)])
    expected = torch.stack([each[rows == i].sum(0) for i in range(len(MASK))])
    torch.testing.assert_close(found, expected)
    weights = upstream(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, [a, b], weights) for out in (found, expected)))


def features(first, second):
    return torch.randn(int(MASK.sum()), *first).double(), torch.randn(len(MASK), *second).double()


@pytest.mark.parametrize("width", [0, 1, 3, 16, 63, 64, 65, 130, 1433])
def test_widths(fused, width):
    check_messages(fused, "X[i,k] * dot(X[i,k], x[k])", lambda a, b: a * dot(a, b), *features([width], [width]))


@pytest.mark.parametrize("shape", [(1, 5), (3, 5), (4, 16), (9, 8), (23, 3), (2, 17), (3, 70), (2, 3, 5)], ids=str)
def test_heads(fused, shape):
    check_messages(fused, "X[i,k] * dot(X[i,k], x[k])", lambda a, b: a * dot(a, b), *features(shape, shape))


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (1, 3, 5), (2, 1, 5), (2, 3, 1), (2, 1, 1), (4, 1, 1, 1)], ids=str)
def test_broadcasts(fused, shape):
    check_messages(fused, "X[i,k] * x[k]", torch.mul, *features((2, 3, 5), shape))


@pytest.mark.parametrize(
    ("body", "function"),
    [
        (
            "cat(X[i,k], cat(dot(X[i,k], x[k]), x[k]), norm(x[k]))",
            lambda a, b: torch.cat([a, dot(a, b), b, b.norm(dim=-1, keepdim=True)]),
        ),
        (
            "dot(outer(X[i,k], cat(x[k], X[i,k])), cat(x[k], x[k]))",
            lambda a, b: dot(outer(a, torch.cat([b, a])), b.repeat(2)),
        ),
        (
            "flatten(cat(heads(X[i,k], 3), heads(x[k], 3) * 2))",
            lambda a, b: torch.cat([a.view(3, 2), b.view(3, 2) * 2], -1).flatten(),
        ),
        ("outer(heads(X[i,k], 2), heads(x[k], 2))", lambda a, b: outer(a.view(2, 3), b.view(2, 3))),
    ],
    ids=["cat", "dot of outer", "cat of heads", "outer of heads"],
)
def test_nested_shapes(fused, body, function):
    check_messages(fused, body, function, *features([6], [6]))


def test_a_message_wider_than_a_tile(fused):
    check_messages(fused, "tanh(outer(X[i,k], x[k]))", lambda a, b: outer(a, b).tanh(), *features([40], [50]))


def test_a_message_too_large_for_the_stack(fused):
    skip_in_the_interpreter(fused.keywords["backend"])
    check_messages(fused, "tanh(outer(X[i,k], x[k]))", lambda a, b: outer(a, b).tanh(), *features([1100], [1000]))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x.t().contiguous().t(), id="transposed"),
        pytest.param(lambda x: x.repeat(2, 2)[1::2, 1::2], id="strided"),
        pytest.param(lambda x: x[:1].expand_as(x), id="expanded rows"),
        pytest.param(lambda x: x[:, :1].expand_as(x), id="expanded features"),
        pytest.param(lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), id="unaligned"),
    ],
)
def test_memory_layouts(fused, layout):
    a, b = map(layout, features([16], [16]))
    check_messages(
        fused, "X[i,k] * dot(X[i,k], x[k])", lambda a, b: a * dot(a, b), a, b, lambda h: layout(torch.randn_like(h))
    )


@pytest.mark.parametrize("width", [64, 100])
def test_results_large_enough_to_bypass_the_cache(fused, width):
    skip_in_the_interpreter(fused.keywords["backend"])
    a, b = (torch.randn(30_001, width, requires_grad=True) for _ in range(2))
    found, expected = fused("h[i] = cat(a[i] * b[i], a[i])")(a=a, b=b), torch.cat([a * b, a], -1)
    assert torch.equal(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, [a, b], weights) for out in (found, expected)))
