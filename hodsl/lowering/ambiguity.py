"""Refuses the reductions that sparse operands give two plausible readings."""

from collections.abc import Iterator

from hodsl.errors import error_at, one_line
from hodsl.grammar.syntax import Binary, Call, Conditional, Negation, Node, Reduction, children
from hodsl.ir.formulas import TRUE, Indices
from hodsl.ir.logic import any_of
from hodsl.lowering.ranges import Group, Ranges, entries, sources, twins


def check_reduction(ranges: Ranges, node: Reduction) -> None:
    _, body, exempt = ranges.filtered(node.body)
    groups = ranges.needing_backing(body, exempt, ranges.reduced(node))
    head = node.span.source[node.span.start : node.body.span.start].partition("(")[0].strip(" (\n")
    if node.reducer in ("sum", "mean"):
        _check_terms(ranges, body, groups, head, ranges.reduced(node))
    joined = ranges.needing_backing(body, (), ranges.reduced(node))
    for operands in _chains(body):
        _check_chain(ranges, operands, groups, joined, head)


def _check_terms(ranges: Ranges, body: Node, groups: dict[Group, list[Node]], head: str, reduced: Indices) -> None:
    """Every term of a sum must have each sparse group, or the sum would differ from its dense value."""
    for members in groups.values():
        if any_of(*map(ranges.backs, members)) is TRUE:
            continue
        if (term := _term_without(body, members)) is not None:
            sparse = next(
                (entry for member in members for entry in entries(member) if ranges.stored(entry) is not TRUE), None
            )
            entry = one_line(sparse.span.text if sparse else members[0].span.text)
            raise error_at(
                f"this reduction has two readings: the marked term may count where {entry} is stored, or everywhere",
                [term.span],
                f"for the stored tuples, add a filter:  {head}(... if {entry})",
                f"for all tuples, write two sums; the missing ones alone are:  {head}(... if not {entry})",
            )
        for member in members:
            if isinstance(member, Conditional) and len(members) == 1 and _is_whole(body, member):
                _, value, exempt = ranges.filtered(member)
                _check_terms(ranges, value, ranges.needing_backing(value, exempt, reduced), head, reduced)


def _is_whole(body: Node, member: Conditional) -> bool:
    """Whether `member` is reached through arithmetic alone, so that its terms are terms of the sum."""
    if isinstance(body, Conditional):
        return body.span == member.span
    arithmetic = isinstance(body, Negation) or (isinstance(body, Binary) and body.operator != "**")
    return arithmetic and any(_is_whole(child, member) for child in children(body))


def _term_without(node: Node, members: list[Node]) -> Node | None:
    """A term of `node`, multiplied out, that has none of `members` in it."""
    match node:
        case Negation():
            return _term_without(node.value, members)
        case Binary(operator="+" | "-"):
            return _term_without(node.left, members) or _term_without(node.right, members)
        case Binary(operator="*" | "/"):
            left = _term_without(node.left, members)
            right = _term_without(node.right, members) if node.operator == "*" else _lacking(node.right, members)
            return right and left and (right if _lacking(node.left, members) else left)
        case Conditional():
            return next((twin.value for twin in twins(node) if _lacking(twin, members)), None)
    return _lacking(node, members)


def _lacking(node: Node, members: list[Node]) -> Node | None:
    has = any(source == member and source.span == member.span for source in sources(node) for member in members)
    return None if has else node


def _chains(node: Node) -> Iterator[list[Node]]:
    """The operands of each `+` chain and each call, outside inner reductions."""
    if isinstance(node, Reduction):
        return
    operands = _summands(node)
    if len(operands) == 1:
        operands = list(children(node))
        if isinstance(node, Call):
            yield operands
    else:
        yield operands
    for operand in operands:
        yield from _chains(operand)


def _summands(node: Node) -> list[Node]:
    if isinstance(node, Binary) and node.operator in "+-":
        return _summands(node.left) + _summands(node.right)
    return [node]


def _check_chain(
    ranges: Ranges, operands: list[Node], groups: dict[Group, list[Node]], joined: dict[Group, list[Node]], head: str
) -> None:
    touched = [group for group, members in joined.items() if any(not _lacking(part, members) for part in operands)]
    for group in touched if len(touched) > 1 else ():
        by_operand = [[member for member in groups.get(group, ()) if not _lacking(part, [member])] for part in operands]
        by_operand = [members for members in by_operand if members]
        if len({any_of(*map(ranges.backs, members)) for members in by_operand}) > 1:
            united = [member for members in by_operand for member in members]
            texts = [one_line(member.span.text) for member in united]
            raise error_at(
                "this reduction has two readings: a message may need all of the marked operands, or any of them",
                [member.span for member in united],
                *(f"to need {text}, add a filter:  {head}(... if {text})" for text in texts),
                f"for any of them:  {head}(... if {' or '.join(texts)})",
            )
