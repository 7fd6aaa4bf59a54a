"""Moves linear maps to where there are fewest rows."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hodsl.errors import Span
from hodsl.ir import rules
from hodsl.ir.formulas import Stored, distinct
from hodsl.ir.logic import as_formula
from hodsl.ir.reducers import REDUCERS
from hodsl.ir.rules import Apply, Define, Expr, Load, Lookup, Occurring, Project, Reduce
from hodsl.ir.text import expression_text
from hodsl.passes.draft import NO_INDEX, Draft, needed_rows, value_at
from hodsl.planner.products import Factor, factors, product


class _Piece(NamedTuple):
    """What the columns `start : start + width` of a weight multiply."""

    expr: Expr
    start: int
    width: int


class _WeightedSum(NamedTuple):
    """A sum or mean of one vector times numbers, which a linear map commutes with."""

    reduction: Reduce
    vector: Expr
    numbers: list[Factor]
    messages: Stored

    def of(self, vector: Expr, span: Span) -> Reduce:
        return replace(self.reduction, body=product((n._replace(span=span) for n in self.numbers), vector))


def _weighted_sum(draft: Draft, expr: Expr, rows: Stored, span: Span) -> _WeightedSum | None:
    if not isinstance(expr, Reduce) or not REDUCERS[expr.reducer].linear:
        return None
    parts, messages = factors(expr.body), rules.message_table(rows, expr)
    typed = [draft.typed(part.expr, messages, span) for part in parts]
    wide = [part for part, found in zip(parts, typed) if not found or found[0] not in ((), (1,))]
    if len(wide) != 1 or wide[0].divides or not all(typed) or rules.outer_reductions(wide[0].expr):
        return None
    return _WeightedSum(expr, wide[0].expr, [part for part in parts if part is not wide[0]], messages)


def _gain_after(draft: Draft, before: Stored, found: _WeightedSum, after: Stored, widths: tuple[int, ...]) -> float:
    """The nanoseconds that a map saves by coming after a sum, and not before it."""
    rates, (out_width, in_width) = draft.model.rates, widths
    products = (draft.count(before) - draft.count(after)) * in_width * out_width * rates.linear
    return products + 2 * draft.count(found.messages) * (out_width - in_width) * rates.message


def _add(span: Span, *terms: Expr) -> Expr:
    return functools.reduce(lambda left, right: Apply("add", (left, right), span), terms)


def map_after_sums(draft: Draft) -> None:
    """`sum_k linear(x[k])` is `linear(sum_k x[k])`, with the bias once for each message."""

    def moved(step: Define, expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.operator != "guard":
            return replace(expr, arguments=tuple(moved(step, argument) for argument in expr.arguments))
        rows = needed_rows(step.rows.indices, as_formula(step.rows), expr)
        found = _weighted_sum(draft, expr, rows, step.span)
        if not found or not isinstance(found.vector, Load) or draft.readers[found.vector.name] != 1:
            return expr
        if not isinstance(linear := draft.maker(found.vector.name), Project) or len(linear.starts) != 1:
            return expr
        widths, shape = draft.features[linear.weight][0], draft.features[linear.name][0]
        if _gain_after(draft, linear.rows, found, rows, widths) <= draft.model.rates.step:
            return expr
        summed = draft.stored(found.of(Load(linear.sources[0], found.vector.at), step.span), rows, step.span)
        result = draft.add(Project(draft.temporary(), rows, step.span, (linear.weight, summed), (0,)), shape)
        draft.report(
            step.span, f"{linear.weight} multiplies after the {found.reduction.reducer}, where that is cheaper"
        )
        terms: list[Expr] = [result]
        if linear.bias:
            terms.append(Apply("mul", (found.of(rules.ONE, step.span), Load(linear.bias, NO_INDEX)), step.span))
        # A row without messages must pass no gradient to the weight, even if its own is NaN.
        count = replace(found.reduction, reducer="count", body=rules.ONE)
        return Apply("select", (Apply("gt", (count, rules.ZERO)), _add(step.span, *terms), rules.ZERO))

    for step in draft.begin():
        if isinstance(step, Define) and rules.outer_reductions(step.value):
            step = replace(step, value=moved(step, step.value))
        draft.add(step)


def map_pieces(draft: Draft) -> None:
    """`linear(cat(a[i], b[j], X[i,j]))` is three products, each on the rows that its piece has."""
    for step in draft.begin():
        if isinstance(step, Project) and len(step.starts) == 1 and len(draft.features[step.name][0]) == 1:
            _Splitter(draft, step).run()
        else:
            draft.add(step)


class _Splitter:
    def __init__(self, draft: Draft, step: Project) -> None:
        self.draft, self.step, self.rows, self.span = draft, step, step.rows, step.span
        self.out_width, self.in_width = draft.features[step.weight][0]
        self.bias = step.bias  # until a product has taken it

    def run(self) -> None:
        draft, step = self.draft, self.step
        groups: dict[Stored, list[_Piece]] = defaultdict(list)
        terms: list[Expr] = []
        for piece in self.pieces(Load(step.sources[0], self.rows), 0, self.in_width):
            if moved := self.through_embedding(piece) or self.through_sum(piece):
                terms.append(moved)
            else:
                groups[self.own_rows(piece.expr)].append(piece)
        for rows in [rows for rows in groups if rows is not self.rows]:
            if self.gain(rows, sum(piece.width for piece in groups[rows])) <= 2 * draft.model.rates.step:
                groups[self.rows] += groups.pop(rows)
            else:
                names = ", ".join(expression_text(piece.expr) for piece in groups[rows])
                draft.report(self.span, f"{step.weight} multiplies {names} before the broadcast")
        terms += [self.project(rows, groups[rows]) for rows in sorted(groups, key=draft.count)]
        terms += [Load(self.bias, NO_INDEX)] if self.bias else []
        if len(terms) == 1 and terms[0] is Load(draft.steps[-1].name, self.rows):
            draft.rename_last(step.name)
        else:
            draft.add(Define(step.name, self.rows, self.span, _add(self.span, *terms)))

    def own_rows(self, expr: Expr) -> Stored:
        if set(expr.free) == set(self.rows.indices):
            return self.rows
        return needed_rows(self.rows.indices, as_formula(self.rows), expr)

    def gain(self, rows: Stored, width: int) -> float:
        draft, rates = self.draft, self.draft.model.rates
        saved = draft.count(self.rows) - draft.count(rows)
        return saved * width * (self.out_width * rates.linear + rates.message) - draft.count(self.rows) * (
            self.out_width * rates.message + rates.table
        )

    def width(self, expr: Expr) -> int | None:
        found = self.draft.typed(expr, self.rows, self.span)
        return math.prod(found[0]) if found and len(found[0]) <= 1 else None

    def seen_through(self, expr: Expr) -> Expr:
        """The value of a tensor, if this is its only reader or it is made of other tensors' features."""
        maker = self.draft.maker(expr.name) if isinstance(expr, Load) else None
        if not isinstance(maker, Define) or not isinstance(expr, Load):
            return expr
        joined = isinstance(maker.value, Load) or (isinstance(maker.value, Apply) and maker.value.operator == "cat")
        if joined and all(isinstance(part, Load) for part in rules.parts(maker.value)):
            return value_at(maker, expr.at)
        alone = self.draft.readers[maker.name] == 1 and expr.at.relation is self.rows.relation
        return value_at(maker, expr.at) if alone and len(distinct(expr.at.indices)) == len(expr.at.indices) else expr

    def pieces(self, expr: Expr, start: int, width: int) -> Iterator[_Piece]:
        inner = self.seen_through(expr)
        parts = rules.parts(inner) if isinstance(inner, Apply) else ()
        widths = [self.width(part) or 0 for part in parts]
        if isinstance(inner, Load) and inner is not expr:
            yield from self.pieces(inner, start, width)
        elif isinstance(inner, Apply) and inner.operator == "cat" and all(widths):
            self.draft.report(self.span, f"the concatenation that {self.step.weight} multiplies is not built")
            for part, part_width in zip(parts, widths):
                yield from self.pieces(part, start, part_width)
                start += part_width
        elif isinstance(inner, Apply) and inner.operator == "add" and widths == [width] * 2 and self.all_cheaper(inner):
            for part in parts:
                yield from self.pieces(part, start, width)
        else:
            yield _Piece(inner if len(inner.free) < len(expr.free) else expr, start, width)

    def all_cheaper(self, expr: Expr) -> bool:
        if isinstance(expr, Apply) and expr.operator == "add":
            return all(map(self.all_cheaper, expr.arguments))
        return 4 * self.draft.count(self.own_rows(expr)) < self.draft.count(self.rows)

    def project(self, rows: Stored, pieces: list[_Piece], biased: bool = True) -> Load:
        draft = self.draft
        sources = [draft.stored(self.as_vector(piece.expr), rows, self.span) for piece in pieces]
        bias = [self.bias] if self.bias and biased else []
        self.bias = None if bias else self.bias
        starts = tuple(piece.start for piece in pieces)
        step = Project(draft.temporary(), rows, self.span, (self.step.weight, *sources, *bias), starts)
        return draft.add(step, (self.out_width,))

    def as_vector(self, expr: Expr) -> Expr:
        shape, dtype = self.draft.typed(expr, self.rows, self.span) or ((), None)
        return expr if shape and dtype == self.draft.floating else Apply("cat", (Apply("float", (expr,)),), self.span)

    def through_embedding(self, piece: _Piece) -> Expr | None:
        draft, expr = self.draft, piece.expr
        if not isinstance(expr, Load) or not isinstance(lookup := draft.maker(expr.name), Lookup):
            return None
        table, labels = lookup.arguments
        size = draft.features[table][0][0]
        if 4 * size > draft.count(self.rows) or expr.at.relation is not self.rows.relation:
            return None
        if len(distinct(expr.at.indices)) < len(expr.at.indices):  # a diagonal needs only some of the labels
            return None
        arguments = self.step.weight, draft.add(Occurring(draft.temporary(), NO_INDEX, self.span, (table, labels))).name
        mapped = draft.add(Project(draft.temporary(), NO_INDEX, self.span, arguments, (piece.start,)))
        draft.features[mapped.name] = (size, self.out_width), draft.floating
        found = draft.add(replace(lookup, name=draft.temporary(), arguments=(mapped.name, labels)), (self.out_width,))
        draft.report(self.span, f"{self.step.weight} multiplies the {size} rows of {table}, before they are looked up")
        return Load(found.name, expr.at)

    def through_sum(self, piece: _Piece) -> Expr | None:
        draft, rows = self.draft, self.own_rows(piece.expr)
        if not (found := _weighted_sum(draft, self.seen_through(piece.expr), rows, self.span)):
            return None
        before = needed_rows(found.messages.indices, as_formula(found.messages), found.vector)
        if _gain_after(draft, before, found, rows, (self.out_width, piece.width)) >= -3 * draft.model.rates.step:
            return None
        mapped = self.project(before, [piece._replace(expr=found.vector)], biased=False)
        draft.report(
            self.span, f"{self.step.weight} multiplies before the {found.reduction.reducer}, where that is cheaper"
        )
        return found.of(mapped, self.span)
