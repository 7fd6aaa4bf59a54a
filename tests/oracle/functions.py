"""Operators and built-ins on one tuple's features, and reducers on one result's stacked messages."""

import functools

import torch
from torch.nn import functional


def widen(value):
    """Numbers and features as int64 or float64 tensors."""
    if not torch.is_tensor(value):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return value.double() if value.is_floating_point() else value.long()


def floating(function):
    return lambda *features: function(*(feature.double() for feature in features))


def on_last_axis(function):
    return lambda *features: function(*map(torch.atleast_1d, features))


def power(base, exponent):
    return base.double() ** exponent if (exponent < 0).any() else base**exponent


def cat(*features):
    leading = torch.broadcast_shapes(*(feature.shape[:-1] for feature in features))
    dtype = functools.reduce(torch.promote_types, (feature.dtype for feature in features))
    return torch.cat([feature.to(dtype).expand(*leading, -1) for feature in features], -1)


def variance(messages):
    shifted = messages - messages[0].detach()  # so that equal messages have exactly no spread
    return ((shifted - shifted.mean(0)) ** 2).mean(0)


def deviation(messages):
    spread = variance(messages)
    return torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())


OPERATORS = {"+": torch.add, "-": torch.sub, "*": torch.mul, "/": floating(torch.div), "**": power}

BUILT_INS = {
    "relu": torch.relu,
    "leaky_relu": lambda x, slope=0.01: functional.leaky_relu(x.double(), float(slope)),
    "silu": floating(functional.silu),
    "gelu": floating(functional.gelu),
    "sigmoid": floating(torch.sigmoid),
    "tanh": floating(torch.tanh),
    "exp": floating(torch.exp),
    "log": floating(torch.log),
    "sqrt": floating(torch.sqrt),
    "abs": torch.abs,
    "sin": floating(torch.sin),
    "cos": floating(torch.cos),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "detach": torch.detach,
    "flatten": torch.flatten,
    "cat": on_last_axis(cat),
    "dot": on_last_axis(lambda a, b: (a * b).sum(-1, keepdim=True)),
    "norm": on_last_axis(lambda a: torch.linalg.vector_norm(a.double(), dim=-1, keepdim=True)),
    "outer": on_last_axis(lambda a, b: a[..., :, None] * b[..., None, :]),
    "heads": on_last_axis(lambda x, heads: x.unflatten(-1, (int(heads), -1))),
}

REDUCERS = {
    "sum": lambda messages: messages.sum(0),
    "mean": floating(lambda messages: messages.mean(0)),
    "max": lambda messages: messages.amax(0),
    "min": lambda messages: messages.amin(0),
    "var": floating(variance),
    "std": floating(deviation),
    "logsumexp": floating(lambda messages: messages.logsumexp(0)),
    "count": lambda messages: torch.tensor(len(messages)),
}
