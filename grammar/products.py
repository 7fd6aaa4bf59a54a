"""Where a reduction's body ends within a product."""

from dataclasses import dataclass, replace

from hodsl.errors import error_at, one_line
from hodsl.grammar.syntax import Binary, Negation, Node, Reduction, free_names

Factors = list[tuple[str, Node]]


@dataclass(frozen=True)
class Parenthesis(Node):
    value: Node


def close_product(first: Node, later: Factors) -> Node:
    """Builds `first * a / b ...`, giving each reducer the factors that belong to its body."""
    closed: Factors = []
    for operator, factor in reversed([("*", first), *later]):
        factor, closed = _close(factor, closed, linear=operator == "*")
        closed.insert(0, (operator, factor))
    return _fold(closed[0][1], closed[1:])


def _fold(product: Node, later: Factors) -> Node:
    for operator, factor in later:
        product = Binary(product.span.to(factor.span), operator, product, factor)
    return product


def _close(factor: Node, later: Factors, linear: bool) -> tuple[Node, Factors]:
    """`linear` says that a later factor scales this one's value, so a sum may as well take it in."""
    match factor:
        case Parenthesis():
            return replace(factor.value, span=factor.span), later
        case Negation():
            value, later = _close(factor.value, later, linear)
            return Negation(factor.span.to(value.span), value), later
        case Binary(operator="**"):
            base, _ = _close(factor.left, [], linear)
            exponent, later = _close(factor.right, later, linear=False)
            return Binary(factor.span.to(exponent.span), "**", base, exponent), later
        case Reduction(function=None):
            return _close_reduction(factor, later, linear and factor.reducer in ("sum", "mean"))
    return factor, later


def _close_reduction(reduction: Reduction, later: Factors, linear: bool) -> tuple[Node, Factors]:
    first, later = _close(reduction.body, later, linear)
    reduced = {index.text for index in reduction.indices}
    needed = max((n + 1 for n, (_, factor) in enumerate(later) if reduced & free_names(factor)), default=0)
    source = reduction.span.source
    head = source[reduction.span.start : first.span.start].strip()
    taken = len(later)
    match reduction.body:
        case Parenthesis():
            taken = needed
        case Binary(left=Parenthesis() as base, right=exponent):
            taken = needed
            if not needed and not reduced & free_names(_close(exponent, [], linear)[0]):
                raise error_at(
                    f"the power could be inside or outside {head}",
                    [reduction.span],
                    f"for the power of each message, write:  {head}({one_line(first.span.text)})",
                    f"for the power of the result, write:  "
                    f"({head}{one_line(base.span.text)}){one_line(first.span.replaced(base.span, '@'))[1:]}",
                )
        case _ if needed < len(later) and not linear:
            short, whole = _fold(first, later[:needed]), _fold(first, later)
            raise error_at(
                f"the last factor could be inside or outside {head}",
                [later[-1][1].span],
                f"for inside, write:  {head}({one_line(whole.span.text)})",
                f"for outside, write:  {whole.span.replaced(short.span, f'{head}({short.span.text})')}",
            )
    body = _fold(first, later[:taken])
    return replace(reduction, span=reduction.span.to(body.span), body=body), later[taken:]
