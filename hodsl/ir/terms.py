"""The loop IR: expressions with a feature shape and a dtype, from which every backend emits its code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from hodsl.ir.formulas import Formula, Index, Indices, Stored
from hodsl.ir.interning import Interned

Shape = tuple[int, ...]

HALVES = (torch.float16, torch.bfloat16)


class ShapeError(Exception):
    """Features that do not fit an operator. The caller adds the place in the rule."""


class Messages(NamedTuple):
    table: Stored
    by: Indices  # the tuple of the loop's rows that a message goes to
    where: Formula  # what defines the table, for the masked strategy, which never builds it
    dense: bool = False  # a kernel tries every member of the one hidden index, and never builds the table either

    @property
    def hidden(self) -> Indices:
        return tuple(index for index in self.table.indices if index not in self.by)


@dataclass(frozen=True, eq=False)
class Term(Interned):
    """`op` is a row of operators.py, whose arguments all have its rank or are constants, or one of:

    const (data: the number), load (an Entry), holds (a Formula), reduce (the reducer and its Messages),
    reshape, expand, total (sums down to the shape), concat and slice (data: the start) on the last axis.
    """

    op: str
    args: tuple[Term, ...]
    shape: Shape
    dtype: torch.dtype
    data: Any = None

    @cached_property
    def free(self) -> frozenset[Index]:
        match self.op:
            case "load":
                return frozenset(self.data.at.indices)
            case "holds":
                return frozenset(self.data.free)
            case "reduce":
                return frozenset(self.messages.by)
        return frozenset(index for arg in self.args for index in arg.free)

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset([self.op]).union(*(arg.ops for arg in self.args))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reducer(self) -> str:
        return self.data[0]

    @property
    def messages(self) -> Messages:
        return self.data[1]

    def __add__(self, other: Operand) -> Term:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Term:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return elementwise("div", other, self)

    def __neg__(self) -> Term:
        return elementwise("neg", self)


Operand = Term | float


class Statistics(NamedTuple):
    """Loads of a tensor, its mean and variance over its rows, and one over their number.

    The last three come without gradients. A loop that reads them passes theirs on to the first, in the same kernel.
    """

    of: Term
    mean: Term
    variance: Term
    share: Term


@dataclass(frozen=True, eq=False)
class Loop(Interned):
    """Computes named tensors that have the same rows."""

    rows: Stored
    outputs: tuple[tuple[str, Term], ...]
    statistics: tuple[Statistics, ...] = ()

    @cached_property
    def terms(self) -> list[Term]:
        return in_order(term for _, term in self.outputs)

    @cached_property
    def operands(self) -> dict[str, Term]:
        """One load of each tensor that the loop reads."""
        loads = [*(term for term in self.terms if term.op == "load"), *(t for each in self.statistics for t in each)]
        return {term.data.name: term for term in loads}


def in_order(roots: Iterable[Term], enter: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Every term once, after its arguments. Those of a term that fails `enter` are left out."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args if enter(term) else ():
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def rewriter(change: Callable[[Term], Term | None]) -> Callable[[Term], Term]:
    """A function that replaces the outermost terms for which `change` gives one."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if term not in done:
            done[term] = change(term) or replace(term, args=tuple(map(visit, term.args)))
        return done[term]

    return visit


def const(value: float, dtype: torch.dtype) -> Term:
    return Term("const", (), (), dtype, float(value) if dtype.is_floating_point else int(value))


def is_const(term: Term, value: float) -> bool:
    return term.op == "const" and term.data == value


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    return const(term.data, dtype) if term.op == "const" else Term("cast", (term,), term.shape, dtype)


def widened(term: Term) -> Term:
    """Half precision is only ever stored."""
    return cast(term, torch.float32) if term.dtype in HALVES else term


def unified(operands: Iterable[Operand]) -> list[Term]:
    """The operands in their common dtype. A loop has one floating dtype, and one for integers."""
    operands = list(operands)
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Term)]
    dtype = max(dtypes, key=lambda dtype: dtype.is_floating_point)
    return [cast(operand, dtype) if isinstance(operand, Term) else const(operand, dtype) for operand in operands]


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))]
    if any(len(sizes) > 1 for sizes in axes):
        raise ShapeError("their features do not broadcast")
    return tuple(max(sizes, default=1) for sizes in axes)


def with_rank(term: Term, rank: int) -> Term:
    return term if term.op == "const" else reshape(term, (1,) * (rank - len(term.shape)) + term.shape)


def _pointwise(op: str, args: list[Term], dtype: torch.dtype) -> Term:
    shape = broadcast_shape(arg.shape for arg in args)
    return Term(op, tuple(with_rank(arg, len(shape)) for arg in args), shape, dtype)


def elementwise(op: str, *operands: Operand) -> Term:
    args = unified(operands)
    if op == "mul" and is_const(args[0], 1):
        return args[1]
    if op in ("mul", "div") and is_const(args[1], 1):
        return args[0]
    return _pointwise(op, args, torch.bool if op in ("eq", "gt", "le") else args[0].dtype)


def select(condition: Term, chosen: Operand, otherwise: Operand = 0) -> Term:
    chosen, otherwise = unified([chosen, otherwise])
    if chosen.op == "select" and chosen.args[0] is with_rank(condition, len(chosen.shape)):
        chosen = expand(chosen.args[1], chosen.shape)
    return _pointwise("select", [condition, chosen, otherwise], chosen.dtype)


def reshape(term: Term, shape: Shape) -> Term:
    while term.op == "reshape":
        term = term.args[0]
    return term if term.shape == shape else Term("reshape", (term,), shape, term.dtype)


def expand(term: Term, shape: Shape) -> Term:
    term = reshape(term, (1,) * (len(shape) - len(term.shape)) + term.shape)
    return term if term.shape == shape else Term("expand", (term,), shape, term.dtype)


def total(term: Term, shape: Shape) -> Term:
    """Sums the axes that `shape`, of the same rank, has as 1."""
    return term if term.shape == shape else Term("total", (term,), shape, term.dtype)


def concatenate(terms: Iterable[Term]) -> Term:
    pieces = unified(terms)
    leading = broadcast_shape(piece.shape[:-1] for piece in pieces)
    pieces = [expand(piece, (*leading, piece.shape[-1])) for piece in pieces]
    width = sum(piece.shape[-1] for piece in pieces)
    return pieces[0] if len(pieces) == 1 else Term("concat", tuple(pieces), (*leading, width), pieces[0].dtype)


def sliced(term: Term, start: int, width: int) -> Term:
    return Term("slice", (term,), (*term.shape[:-1], width), term.dtype, start)


def reduce(reducer: str, messages: Messages, body: Term) -> Term:
    """`reducer` is sum, max, min, count, or peak: a maximum with no gradient that is 0 unless finite."""
    if reducer == "count" or (reducer == "sum" and is_const(body, 1)):
        count = Term("reduce", (), (), torch.int64, ("count", messages))
        return count if reducer == "count" else cast(count, body.dtype)
    return Term("reduce", (body,), body.shape, body.dtype, (reducer, messages))


def factors(term: Term) -> list[Term]:
    """What a product multiplies, seen through reshapes that only add leading axes."""
    if term.op == "mul":
        return [factor for arg in term.args for factor in factors(arg)]
    if term.op == "div" and not is_const(term.args[0], 1):
        return [*factors(term.args[0]), 1 / term.args[1]]
    if term.op == "neg":
        return [*factors(term.args[0]), const(-1, term.dtype)]
    if term.op == "reshape" and with_rank(term.args[0], len(term.shape)) is term:
        return factors(term.args[0])
    return [term]
