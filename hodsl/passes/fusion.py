"""Computes a tensor that has one reader inside that reader's loop, so that it is never stored."""

from dataclasses import replace

from hodsl.ir import rules
from hodsl.ir.formulas import Stored, distinct
from hodsl.ir.rules import Apply, Define, Expr, Load, Reduce
from hodsl.passes.draft import Draft, value_at

_LINEAR = ("add", "sub", "neg", "cat")
_LARGEST = 100  # nodes; a longer kernel takes too long to compile


def fuse_steps(draft: Draft) -> None:
    def fused(step: Define, expr: Expr, scope: Stored, linear: bool) -> Expr:
        """`expr` is computed once for each tuple of `scope`. If `linear`, its gradient does not need its value."""
        if isinstance(expr, Apply):
            still = linear and expr.operator in _LINEAR
            return replace(expr, arguments=tuple(fused(step, argument, scope, still) for argument in expr.arguments))
        if isinstance(expr, Reduce) and scope is step.rows and set(expr.free) == set(scope.indices):
            return replace(expr, body=fused(step, expr.body, rules.message_table(scope, expr), False))
        if not isinstance(expr, Load) or draft.readers[expr.name] != 1 or expr.name not in draft.features:
            return expr
        maker = draft.maker(expr.name)
        if not isinstance(maker, Define) or _size(maker.value) + _size(step.value) > _LARGEST:
            return expr
        value = value_at(maker, expr.at)
        if rules.outer_reductions(value):
            worthwhile = linear and expr.at is scope
        else:  # no more often than the step itself would compute it
            worthwhile = isinstance(value, Load) or set(distinct(expr.at.indices)) == set(scope.indices)
        if worthwhile:
            draft.report(step.span, f"{maker.name} is computed within {step.name}, and never stored")
        return value if worthwhile else expr

    for step in draft.begin():
        if isinstance(step, Define) and step.name in draft.features and not step.selects:
            step = replace(step, value=fused(step, step.value, step.rows, True))
        draft.add(step)


def _size(expr: Expr) -> int:
    """A part counts each time that it is read, or a chain of `x = x + f(x)` would double unseen at every line."""
    return 1 + sum(map(_size, rules.parts(expr)))
