"""Rewrites of a reduction whose body is a product. They say what is equal; the planner says what is cheaper."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hodsl.errors import Span
from hodsl.ir import rules
from hodsl.ir.formulas import Index, Stored, conjuncts
from hodsl.ir.logic import all_of, as_formula, exists, implies
from hodsl.ir.reducers import REDUCERS
from hodsl.ir.rules import ONE, ZERO, Apply, Const, Expr, Load, Reduce, guard


class Factor(NamedTuple):
    expr: Expr
    divides: bool
    span: Span | None  # of the product that it came from, for shape errors


def factors(expr: Expr, divides: bool = False, span: Span | None = None) -> list[Factor]:
    match expr:
        case Apply("mul" | "div", (left, right)) if not divides:
            return factors(left, False, expr.span) + factors(right, expr.operator == "div", expr.span)
        case Apply("neg", (value,)) if not divides:
            return [*factors(value, False, span), Factor(Const(-1), False, span)]
    return [] if expr is ONE and not divides else [Factor(expr, divides, span)]


def product(parts: Iterable[Factor], result: Expr = ONE) -> Expr:
    for expr, divides, span in parts:
        result = expr if result is ONE and not divides else Apply("div" if divides else "mul", (result, expr), span)
    return result


def hoist(reduction: Reduce) -> Expr:
    """Takes the factors that do not depend on a reduced index out of a sum or a mean."""
    inside, outside = _partition(reduction.body, reduction.over)
    if not outside or not REDUCERS[reduction.reducer].linear:
        return reduction
    has_messages = Apply("gt", (replace(reduction, reducer="count", body=ONE), ZERO))

    def harmless(expr: Expr) -> Expr:
        # Without messages the result is 0, even if the factor is infinite there.
        finite = isinstance(expr, Const) and expr.value and math.isfinite(expr.value)
        return expr if finite else guard(has_messages, expr, ONE)

    hoisted = (factor._replace(expr=harmless(factor.expr)) for factor in outside)
    return product(hoisted, replace(reduction, body=product(inside)))


def can_split(reduction: Reduce) -> bool:
    normalises = any(inner.over == reduction.over for inner in rules.outer_reductions(reduction.body))
    return reduction.reducer in ("sum", "count") and len(reduction.over) > 1 and not normalises


def split(reduction: Reduce, index: Index) -> tuple[Reduce, Reduce]:
    """Sums over `index` first. Gives the new outer sum, and the inner one that is a factor of it."""
    inside, outside = _partition(reduction.body, (index,))
    where = all_of(*(part for part in conjuncts(reduction.where) if index in part.free))
    inner = Reduce(reduction.reducer, (index,), where, product(inside))
    over = tuple(other for other in reduction.over if other != index)
    others = all_of(*(part for part in conjuncts(reduction.where) if index not in part.free))
    # An empty inner sum is 0, so it may stay a message unless something, which could be NaN, multiplies it.
    harmless = not outside and len(inner.free) == 1 and {*inner.free} <= {*others.free}
    where = others if harmless else exists([index], reduction.where, reduction.free + over)
    return Reduce("sum", over, where, product(outside, inner)), inner


def splits_for_free(outer: Reduce, inner: Reduce) -> bool:
    """Whether the inner sum runs over a pattern that exists already, and leaves out an index of the outer."""
    return _runs_over_a_pattern(inner) and set(inner.free) < {*outer.free, *outer.over}


def _runs_over_a_pattern(reduction: Reduce) -> bool:
    indices = {*reduction.free, *reduction.over}
    return any(isinstance(part, Stored) and set(part.indices) == indices for part in conjuncts(reduction.where))


def may_fill_every_row(reduction: Reduce) -> bool:
    """Whether it only adds entries up along a pattern, with a row for each member of one domain.

    Then a row that nobody needs costs little, and passes back a gradient of exactly 0 even if it holds NaN.
    """
    if reduction.reducer not in ("sum", "count") or len(reduction.free) != 1 or not _runs_over_a_pattern(reduction):
        return False
    match reduction.body:
        case Load(at=at):
            return implies(reduction.where, as_formula(at))
        case Reduce() as inner:
            return may_fill_every_row(inner)
    return reduction.body is ONE


def mean_as_sums(reduction: Reduce) -> Expr:
    count = replace(reduction, reducer="count", body=ONE)
    return Apply("div", (replace(reduction, reducer="sum"), Apply("maximum", (count, ONE))))


def _partition(body: Expr, indices: tuple[Index, ...]) -> tuple[list[Factor], list[Factor]]:
    parts = factors(body)
    inside = [factor for factor in parts if set(factor.expr.free) & set(indices)]
    return inside, [factor for factor in parts if factor not in inside]
