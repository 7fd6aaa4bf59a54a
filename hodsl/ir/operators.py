"""Every operator and built-in function, one row each."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hodsl.ir.terms import (
    ShapeError,
    Term,
    concatenate,
    reshape,
    select,
    total,
    unified,
)
from hodsl.ir.terms import elementwise as apply


@dataclass(frozen=True)
class Operator:
    """An elementwise primitive has a `derivative`; anything else has a `definition` in terms of other rows.

    A fused kernel calls a primitive by its name, unless `torch` spells it as a Python operator.
    """

    torch: str | None = None  # the spelling in PyTorch; without one the definition is used there too
    derivative: Callable[..., tuple[Term | None, ...]] | None = None  # (gradient, result, *arguments)
    definition: Callable[..., Term] | None = None
    usage: str | None = None  # how a rule calls it; None if only the compiler does
    floating: bool = False  # integer arguments are converted

    @property
    def infix(self) -> bool:
        return self.torch is not None and "(" not in self.torch

    def accepts(self, count: int) -> bool:
        if self.torch:
            return count == self.torch.count("{}")
        assert self.definition
        try:
            return bool(inspect.signature(self.definition).bind(*range(count)))
        except TypeError:
            return False


def _vector(x: Term) -> Term:
    return x if x.shape else reshape(x, (1,))


def _dot(a: Term, b: Term) -> Term:
    product = _vector(a * b)
    return total(product, (*product.shape[:-1], 1))


def root(x: Term) -> Term:
    """A square root whose gradient at 0 is 0."""
    zero = apply("le", x, 0)
    return select(zero, 0, apply("sqrt", select(zero, 1, x)))


def _standardised(x: Term, epsilon: Term) -> Term:
    def mean(values: Term) -> Term:
        return total(values, (*x.shape[:-1], 1)) * (1 / x.shape[-1])

    centred = x - mean(x)
    return centred * (1 / apply("sqrt", mean(centred * centred) + epsilon))


def _outer(a: Term, b: Term) -> Term:
    a, b = _vector(a), _vector(b)
    return reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-1], 1, b.shape[-1]))


def _heads(x: Term, heads: Term) -> Term:
    *leading, width = _vector(x).shape
    if heads.op != "const" or heads.dtype.is_floating_point or heads.data < 1:
        raise ShapeError("the number of heads must be a positive whole number, written out or bound")
    if width % heads.data:
        raise ShapeError(f"a width of {width} does not split into {heads.data} heads")
    return reshape(x, (*leading, heads.data, width // heads.data))


def _power(x: Term, p: Term) -> Term:
    x, p = unified([x, p])
    if p.op == "const" and (p.data in (1, 2, 3, 4) or not x.dtype.is_floating_point):
        return _whole_power(x, int(p.data)) if p.data else x * 0 + 1
    return apply("sqrt", x) if p.op == "const" and p.data == 0.5 else apply("pow", x, p)


def _whole_power(x: Term, p: int) -> Term:
    if p == 1:
        return x
    half = _whole_power(x, p // 2)
    return half * half * x if p % 2 else half * half


def _pow_derivative(g: Term, y: Term, x: Term, p: Term) -> tuple[Term, Term]:
    # As in torch, both are 0 where the formula would give 0 * inf.
    lowered = select(apply("eq", p, 0), 1, p - 1)
    return g * p * apply("pow", x, lowered), g * y * apply("log", select(apply("eq", x, 0), 1, x))


def _div_derivative(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    if b.size == y.size or b.op == "const":
        return g / b, -(g * y) / b
    return g * (1 / b), -total(g * y, b.shape) / b


def _winner(g: Term, wins: Term, loses: Term) -> tuple[Term, Term]:
    """The gradient goes to the winner, or half to each in a tie."""
    return select(wins, g, select(loses, 0, g * 0.5)), select(loses, g, select(wins, 0, g * 0.5))


def _function(name: str, derivative: Callable[..., Any], floating: bool = True) -> Operator:
    return Operator(f"torch.{name}({{}})", lambda *terms: (derivative(*terms),), None, f"{name}(x)", floating)


OPERATORS: dict[str, Operator] = {
    "add": Operator("{} + {}", lambda g, y, a, b: (g, g)),
    "sub": Operator("{} - {}", lambda g, y, a, b: (g, -g)),
    "mul": Operator("{} * {}", lambda g, y, a, b: (g * b, g * a)),
    "div": Operator("{} / {}", _div_derivative, floating=True),
    "neg": Operator("-{}", lambda g, y, x: (-g,)),
    "pow": Operator("torch.pow({}, {})", _pow_derivative),
    "power": Operator(definition=_power),
    "eq": Operator("{} == {}"),
    "gt": Operator("{} > {}"),
    "le": Operator("{} <= {}"),
    "and": Operator("{} & {}"),
    "select": Operator("torch.where({}, {}, {})", lambda g, y, c, a, b: (None, select(c, g), select(c, 0, g))),
    "float": Operator(definition=lambda x: x, floating=True),
    "erf": Operator("torch.erf({})", lambda g, y, x: (g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),)),
    "relu": Operator(
        "torch.relu({})",
        definition=lambda x: select(apply("le", x, 0), 0, x),
        usage="relu(x)",
    ),
    "leaky_relu": Operator(
        definition=lambda x, slope=0.01: select(apply("gt", x, 0), x, x * slope),
        usage="leaky_relu(x, slope)",
        floating=True,
    ),
    "silu": Operator("F.silu({})", definition=lambda x: x * apply("sigmoid", x), usage="silu(x)", floating=True),
    "gelu": Operator(
        "F.gelu({})",
        definition=lambda x: x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5))),
        usage="gelu(x)",
        floating=True,
    ),
    "sigmoid": _function("sigmoid", lambda g, y, x: g * (y * (1 - y))),
    "tanh": _function("tanh", lambda g, y, x: g * (1 - y * y)),
    "exp": _function("exp", lambda g, y, x: g * y),
    "log": _function("log", lambda g, y, x: g / x),
    "sqrt": _function("sqrt", lambda g, y, x: g / (2 * y)),
    "abs": _function("abs", lambda g, y, x: select(apply("gt", x, 0), g, select(apply("gt", 0, x), -g)), False),
    "sin": _function("sin", lambda g, y, x: g * apply("cos", x)),
    "cos": _function("cos", lambda g, y, x: -g * apply("sin", x)),
    "detach": _function("detach", lambda g, y, x: None, False),
    "maximum": Operator(
        "torch.maximum({}, {})",
        lambda g, y, a, b: _winner(g, apply("gt", a, b), apply("gt", b, a)),
        usage="maximum(a, b)",
    ),
    "minimum": Operator(
        "torch.minimum({}, {})",
        lambda g, y, a, b: _winner(g, apply("gt", b, a), apply("gt", a, b)),
        usage="minimum(a, b)",
    ),
    "standardised": Operator(definition=_standardised),
    "flatten": Operator(definition=lambda x: reshape(x, (x.size,)), usage="flatten(x)"),
    "cat": Operator(definition=lambda x, *more: concatenate(map(_vector, (x, *more))), usage="cat(a, b, ...)"),
    "dot": Operator(definition=_dot, usage="dot(a, b)"),
    "norm": Operator(definition=lambda x: root(_dot(x, x)), usage="norm(x)", floating=True),
    "outer": Operator(definition=_outer, usage="outer(a, b)"),
    "heads": Operator(definition=_heads, usage="heads(x, h)"),
}

BUILT_INS = {name: operator for name, operator in OPERATORS.items() if operator.usage}
KERNEL_FUNCTIONS = [name for name, operator in OPERATORS.items() if operator.derivative and not operator.infix]
