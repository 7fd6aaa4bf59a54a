"""Which bound functions may be called on some of their rows at a time, and again for the gradient."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from hodsl.passes.layers import is_hooked

_ALWAYS = {
    *(nn.Identity, nn.Linear, nn.Bilinear, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Dropout, nn.AlphaDropout),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish),
}
_PROVIDED: dict[type, Callable[[Any], bool]] = {
    nn.Sequential: lambda module: all(map(acts_by_row, module)),
    nn.BatchNorm1d: lambda module: not module.training and module.running_mean is not None,
    nn.Embedding: lambda module: module.max_norm is None and not module.scale_grad_by_freq,
    nn.Flatten: lambda module: module.start_dim > 0,
    nn.Unflatten: lambda module: isinstance(module.dim, int) and module.dim > 0,
}


def acts_by_row(function: Any) -> bool:
    """False unless it is known to, or says so. A hook would see each chunk, and some of them twice."""
    if any(map(is_hooked, modules_of([function]))):
        return False
    if (mixes := getattr(function, "mixes_rows", None)) is not None:
        return mixes is False
    kind = type(function)
    return (kind in _ALWAYS or (kind in _PROVIDED and _PROVIDED[kind](function))) and "forward" not in vars(function)


def modules_of(functions: Iterable[Any]) -> list[nn.Module]:
    roots = [getattr(function, "__self__", function) for function in functions]
    return list(dict.fromkeys(module for root in roots if isinstance(root, nn.Module) for module in root.modules()))


class State:
    """Modules' modes and tensors right now. By the backward pass, `eval` or `functional_call` may have changed them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.modes = [module.training for module in modules]
        places: list[Any] = [place for m in modules for place in (m._parameters, m._buffers, m._modules)]
        self.entries = [(place, name, value) for place in places for name, value in place.items()]

    def _apply(self) -> None:
        for module, training in zip(self.modules, self.modes):
            module.training = training
        for place, name, value in self.entries:
            if place[name] is not value:
                place[name] = value

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = State(self.modules)
        self._apply()
        try:
            yield
        finally:
            now._apply()
