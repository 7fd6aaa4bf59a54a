"""What the backends' autograd functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def map_slices(apply: Callable[..., Any], count: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    """A `vmap` rule for any function: one call for each slice."""
    results = [
        apply(*(value.select(axis, n) if isinstance(axis, int) else value for value, axis in zip(arguments, axes)))
        for n in range(count)
    ]
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results))), (0,) * len(results[0])
    return torch.stack(results), 0
