"""The passes that a fused loop makes over its messages, which every kernel emitter follows."""

import math
from collections import defaultdict
from dataclasses import dataclass

from hodsl.ir.terms import Loop, Messages, Term, elementwise, factors, in_order, is_const, reduce, with_rank

COMBINE = {"sum": "add", "max": "maximum", "min": "minimum", "peak": "maximum"}


@dataclass(frozen=True, eq=False)
class Pass:
    """One walk over each row's messages."""

    messages: Messages
    reductions: tuple[Term, ...]
    rescaled: dict[Term, Term]  # online softmax: sums that follow a running peak, and that peak


def neutral(reduction: Term) -> float:
    """What a reduction starts from, and what leaves it as it is."""
    ends = (-math.inf, math.inf) if reduction.dtype.is_floating_point else (-(2**63), 2**63 - 1)
    return 0 if reduction.reducer == "sum" else ends[reduction.reducer == "min"]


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


def _has_messages(reduction: Term) -> Term:
    return elementwise("gt", reduce("count", reduction.messages, reduction), 0)


def is_plain_sum(loop: Loop) -> bool:
    """Whether the loop has one row that only adds messages, so that they can be shared out in fixed parts."""

    def adds(term: Term) -> bool:
        match term.op, term.args:
            case "reduce", bodies:
                return term.reducer in ("sum", "count") and not any("reduce" in body.ops for body in bodies)
            case "mul", (left, right):
                return ("reduce" not in right.ops and adds(left)) or ("reduce" not in left.ops and adds(right))
            case "select", (condition, chosen, otherwise):  # a part with no messages adds nothing
                counts = {with_rank(_has_messages(found), len(term.shape)) for found in reductions_in(chosen)}
                return counts == {condition} and is_const(otherwise, 0) and adds(chosen)
        return term.op in ("add", "reshape", "expand") and all(map(adds, term.args))

    return not loop.rows.indices and all(adds(term) for _, term in loop.outputs)
