"""Keeps `torch.compile` out of work on indices, whose sizes depend on the data."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, which would add a second to `import hodsl`."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # `is_compiling()` would not do: it is false in a frame that the compiler skips, though not the frames below.
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        # The compiler cannot resume within a `try`, so it skips this frame for good. Otherwise it would compile the
        # frame again for each function and set of arguments, up to its limit.
        try:
            if not disabled:
                disabled.append(torch.compiler.disable(function))
            return disabled[0](*args, **kwargs)
        finally:
            pass

    return wrapper
