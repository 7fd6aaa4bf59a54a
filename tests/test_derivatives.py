"""First and second derivatives against finite differences, and torch's transforms against dense autograd."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import hodsl

pytestmark = pytest.mark.usefixtures("float64")

# Node 3 has no tuples, and node 2 has one.
X_MASK = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()
A_MASK = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 1], [0, 1, 0, 0]]).bool()
REDUCERS = ["sum", "mean", "max", "min", "var", "std", "logsumexp"]
RULES = {
    **{reducer: f"h[i] = {reducer}_k X[i,k]" for reducer in REDUCERS},
    "count": "h[i] = x[i] * x[i] * count_k(X[i,k])",
    "product": "H[i,j] = sum_k X[i,k] * A[k,j]",
    "softmax in a sum": "h[i] = sum_k softmax_k(X[i,k]) * x[k]",
    "softmax statement": "P[i,k] = softmax_k(X[i,k])",
    "if else": "H[i,j] = X[i,j] * X[i,j] if A[i,j] else sin(X[i,j])",
    "union": "H[i,j] = tanh(X[i,j] + A[j,i])",
    "cat": "h[i] = sum_k cat(X[i,k] * x[k], norm(X[i,k]))",
    "heads": "h[i] = flatten(outer(x[i], dot(heads(x[i], 2), heads(x[i], 1))))",
    "parameter": "h[i] = sum_k sigmoid(w * X[i,k])",
    "diagonal": "H[i,j] = X[i,i] * X[i,j]",
    "repeated": "H[i,j] = sum_k X[i,k] * X[k,j] on X[i,j]",
}


def stored(mask, values):
    return hodsl.SparseTensor(mask.nonzero().t(), values, shape=mask.shape)


def leaves():
    shapes = {"X": (int(X_MASK.sum()), 2), "A": (int(A_MASK.sum()), 2), "x": (4, 2), "w": (2,)}
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}


@pytest.mark.parametrize("case", RULES)
def test_first_and_second_derivatives(case, any_backend, strategy):
    bindings = {"w": nn.Parameter(torch.zeros(2))} if case == "parameter" else {}
    layer = hodsl.compile(RULES[case], backend=any_backend, strategy=strategy, **bindings)
    used = {name: leaf for name, leaf in leaves().items() if name in (*layer.inputs, *bindings)}
    patterns = {"X": stored(X_MASK, None), "A": stored(A_MASK, None)}

    def function(*values):
        inputs = {name: patterns[name].with_values(v) if name in patterns else v for name, v in zip(used, values)}
        parameters = {name: inputs.pop(name) for name in bindings}
        result = torch.func.functional_call(layer, parameters, (), inputs)
        return result if isinstance(result, torch.Tensor) else result.values

    assert gradcheck(function, tuple(used.values()), fast_mode=any_backend == "triton")  # its interpreter is slow
    assert gradgradcheck(function, tuple(used.values()), fast_mode=True)


@pytest.fixture(params=["softmax in a sum", "product"])
def functions(request, backend, strategy):
    """A rule, and the same in dense torch, as functions of X's values."""
    layer = hodsl.compile(RULES[request.param], backend=backend, strategy=strategy)
    _, a, x, _ = leaves().values()

    def dense(mask, values, missing=0.0):
        return torch.full((4, 4, 2), missing).index_put(tuple(mask.nonzero().t()), values)

    if request.param == "product":
        return (
            lambda v: layer(X=stored(X_MASK, v), A=stored(A_MASK, a)).to_dense(),
            lambda v: torch.einsum("ikd,kjd->ijd", dense(X_MASK, v), dense(A_MASK, a)),
        )
    return (
        lambda v: layer(X=stored(X_MASK, v), x=x),
        lambda v: (dense(X_MASK, v, -1e9).softmax(1) * X_MASK[..., None] * x).sum(1),
    )


def squared(function):
    return lambda v: function(v).square().sum()


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: torch.func.grad(squared(f)), id="grad"),
        pytest.param(torch.func.jacrev, id="jacrev"),
        pytest.param(lambda f: torch.func.jacrev(torch.func.grad(squared(f))), id="hessian"),
        pytest.param(lambda f: lambda v: torch.vmap(torch.func.grad(squared(f)))(torch.stack([v, 2 * v])), id="vmap"),
    ],
)
def test_function_transforms(functions, transform):
    values = leaves()["X"].detach()
    torch.testing.assert_close(*(transform(function)(values) for function in functions))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(functions, reentrant):
    (rule, dense), values = functions, leaves()["X"]
    checkpoint(squared(rule), values, use_reentrant=reentrant).backward()
    torch.testing.assert_close(values.grad, torch.autograd.grad(squared(dense)(values), values)[0])
