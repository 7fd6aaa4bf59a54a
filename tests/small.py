"""Helpers for tests on tensors small enough to write out."""

import functools

import pytest
import torch

import hodsl

rule = functools.partial(hodsl.compile, backend="scatter")


def sparse(entries, shape=(3, 3), **options):
    """From a dict of values by tuple, or from a list of tuples for a tensor without values."""
    indices = torch.tensor(list(entries), dtype=torch.int64).reshape(-1, len(shape)).t()
    values = torch.tensor(list(entries.values())) if isinstance(entries, dict) else None
    return hodsl.SparseTensor(indices, values, shape=shape, **options)


def random_sparse(shape, *features, density=0.5):
    indices = (torch.rand(shape) < density).nonzero().t()
    return hodsl.SparseTensor(indices, torch.randn(indices.shape[1], *features), shape=shape)


def tuples(tensor):
    return list(map(tuple, tensor.indices.t().tolist()))


def entries(tensor):
    return dict(zip(tuples(tensor), tensor.values.tolist()))


def close(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), equal_nan=True)


def refusal(function, *args, **kwargs):
    """The message of the HodslError that the call must raise."""
    with pytest.raises(hodsl.HodslError) as caught:
        function(*args, **kwargs)
    return str(caught.value)
