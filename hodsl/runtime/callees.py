"""What can be told of a bound function without calling it."""

from typing import Any, Literal

from torch import nn

from hodsl.lowering.lower import Callee

_TAKES: dict[type, Literal["labels", "floats"]] = {
    nn.Embedding: "labels",
    nn.Linear: "floats",
    nn.LayerNorm: "floats",
    nn.BatchNorm1d: "floats",
}


def first_layer(function: Any) -> nn.Module | None:
    """The layer that sees the arguments first, if it is one that is known to leave them as they are."""
    while type(function) is nn.Sequential and len(function):
        function = next(iter(function))
    return function if type(function) in _TAKES else None


def takes(layer: nn.Module) -> Literal["labels", "floats"]:
    return _TAKES[type(layer)]


def is_stock(function: Any) -> bool:
    """Whether it is all torch's own layers, so that a failure is the arguments' fault."""
    return isinstance(function, nn.Module) and all(
        type(m).__module__.startswith("torch.nn") for m in function.modules()
    )


def describe_callee(function: Any) -> Callee:
    first = first_layer(function)
    weighted = isinstance(function, nn.Module) and next(function.parameters(), None) is not None
    return Callee(None if first is None else takes(first), weighted)


def output_width(function: Any) -> int:
    """A guess, for the cost model."""
    layers = function.modules() if isinstance(function, nn.Module) else ()
    return max((getattr(m, "out_features", 0) or getattr(m, "embedding_dim", 0) for m in layers), default=0)
