"""Compares a layer whose passes are forced with the same layer on scatter, which just calls its modules."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import hodsl
from tests import rates

WIDTH = 4


def linear(width=WIDTH, bias=True):
    return nn.Linear(width, WIDTH, bias=bias)


def inputs(layer, nodes=6, width=WIDTH):
    """Two graphs. Node 0 is in no tuple, D has X's tuples, and A has others."""
    batch = torch.arange(2).repeat_interleave(torch.tensor([nodes + 1, nodes]))
    generator = torch.Generator().manual_seed(0)

    def pattern(density):
        mask = (torch.rand(len(batch), len(batch), generator=generator) < density) & (batch[:, None] == batch)
        mask[0] = mask[:, 0] = False
        return hodsl.SparseTensor(mask.nonzero().t(), shape=mask.shape, batch=batch)

    def floats(*shape):
        return torch.randn(shape, generator=generator).requires_grad_()

    A, X = pattern(0.4), pattern(0.8)
    tensors = {"A": A, "X": X.with_values(floats(X.nnz, width)), "D": X.with_values(torch.arange(X.nnz) % 3)}
    tensors |= {"x": floats(len(batch), width), "w": floats(len(batch)), "g": floats(2, width)}
    ids = {name: batch for name in "xw" if name in layer.inputs}
    return {name: tensors[name] for name in layer.inputs} | ({"batch": ids} if ids else {})


def rewrites(layer, tensors):
    return layer.plan(**tensors).to_dict()["rewrites"]


def values(tensor):
    return tensor.values if isinstance(tensor, hodsl.SparseTensor) else tensor


def outcome(layer, tensors, second=False):
    """A call's tuples, values and derivatives, and the buffers that it leaves."""
    torch.manual_seed(1)
    results = layer(**tensors)
    results = results if isinstance(results, tuple) else (results,)
    found = {"tuples": [each.indices for each in results if isinstance(each, hodsl.SparseTensor)]}
    found["values"] = last = [values(each) for each in results]
    leaves = [values(each) for each in (*tensors.values(), *layer.parameters())]
    leaves = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    for order in range(1, 2 + second):
        loss = sum((each.flatten() + torch.arange(each.numel())).sin().sum() for each in last)
        if loss.requires_grad:
            options = {"retain_graph": True, "materialize_grads": True}
            found[f"derivative {order}"] = last = torch.autograd.grad(loss, leaves, **options)
            if second and order == 1:  # a derivative that will be differentiated takes another path
                found["differentiable"] = last = torch.autograd.grad(loss, leaves, create_graph=True, **options)
    return found | {"buffers": dict(layer.named_buffers())}


def twins(source, backend="numba", strategy="auto", **bindings):
    reference = hodsl.compile(source, backend="scatter", strategy="sparse", **copy.deepcopy(bindings))
    return hodsl.compile(source, backend=backend, strategy=strategy, **bindings), reference


def agree(source, name="fewest rows", nodes=6, second=False, change=lambda tensors: None, **options):
    """Fails if the two differ. Returns the plan's lines on the rewrites."""
    with rates.forced(name):
        layer, reference = twins(source, **options)
        change(tensors := inputs(layer, nodes))
        assert_close(outcome(layer, tensors, second), outcome(reference, tensors, second))
        return rewrites(layer, tensors)
