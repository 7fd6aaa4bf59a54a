"""The description of a fused loop that kernel emitters share: its passes over messages, and its tables."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hodsl.ir.formulas import Formula, Stored
from hodsl.ir.terms import Loop, Messages, Term, factors, in_order, with_rank
from hodsl.tables.frame import Frame
from hodsl.tables.search import take


@dataclass(frozen=True)
class Pass:
    """One walk over each row's messages."""

    messages: Messages
    reductions: tuple[Term, ...]
    rescaled: dict[Term, Term]  # online softmax: sums that follow a running peak, and that peak


def reductions_in(term: Term) -> list[Term]:
    return [inner for inner in in_order([term], enter=lambda term: term.op != "reduce") if inner.op == "reduce"]


def passes(loop: Loop) -> list[Pass]:
    """As few as the reductions' use of each other allows. A count needs none."""
    stage: dict[Term, int] = {}
    rescaled: dict[Term, Term] = {}
    grouped: dict[tuple[int, Messages], list[Term]] = defaultdict(list)
    for term in loop.terms:
        if term.op == "reduce" and term.reducer != "count":
            if peak := _running_peak(term):
                rescaled[term] = peak
            before = [stage[inner] + (inner is not peak) for inner in reductions_in(term.args[0]) if inner in stage]
            stage[term] = max(before, default=0)
            grouped[stage[term], term.messages].append(term)
    return [
        Pass(messages, tuple(terms), {term: rescaled[term] for term in terms if rescaled.get(term) in terms})
        for (_, messages), terms in sorted(grouped.items(), key=lambda item: item[0][0])
    ]


def _running_peak(term: Term) -> Term | None:
    """The peak of `e`, if `term` sums `exp(e - peak)` times something that does not use it."""
    parts = factors(term.args[0]) if term.reducer == "sum" else []
    for position, part in enumerate(parts):
        if part.op == "exp" and part.args[0].op == "sub":
            logit, peak = part.args[0].args
            others = in_order(parts[:position] + parts[position + 1 :])
            if peak.op == "reduce" and peak.data == ("peak", term.messages) and peak not in others:
                return peak if with_rank(peak.args[0], len(logit.shape)) is logit else None
    return None


def is_plain_sum(loop: Loop) -> bool:
    """Whether the loop has one row that only adds messages, so that they can be shared out in fixed parts."""

    def adds(term: Term) -> bool:
        if term.op == "reduce":
            return term.reducer == "sum" and "reduce" not in term.args[0].ops
        return term.op == "add" and all(map(adds, term.args))

    return not loop.rows.indices and all(adds(term) for _, term in loop.outputs)


class Column(NamedTuple):
    """A table that a kernel reads: for each row, or for each of `messages` in the order of their rows."""

    kind: str  # "rows" of the relation `of`, "flags" of the formula `of`, or the "starts" of each row's messages
    messages: Messages | None
    of: Formula | None = None

    def fetch(self, frame: Frame, rows: Stored, padding: int = 0) -> Tensor:
        """Row numbers are followed by `padding` zeros, so that a kernel can look ahead."""
        grouping = (self.messages.table, Stored(rows.relation, self.messages.by)) if self.messages else (rows,)
        formulas = (*grouping, self.of) if self.of else grouping
        build = functools.partial(self._build, frame, rows, padding)  # in this form a loader's workers can repeat it
        return frame.table(("column", self.kind, padding), formulas, build)

    def _build(self, frame: Frame, rows: Stored, padding: int) -> Tensor:
        segments = frame.segments(rows, self.messages) if self.messages else None
        if segments and self.of is None:
            return segments.starts.to(torch.int32)
        scope = self.messages.table if self.messages else rows
        if self.kind == "rows":
            assert isinstance(self.of, Stored)
            column = frame.rows(scope, self.of).to(torch.int32).clamp_(min=0)
        else:
            assert self.of
            column = frame.flags(scope, self.of)
        column = column if segments is None or segments.order is None else take(column, segments.order)
        return torch.nn.functional.pad(column, (0, padding))
