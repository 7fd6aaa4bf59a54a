"""How long and how deep a program may be. Later stages recurse over it, so they rely on these."""

from lark import Token, Tree

from hodsl.errors import HodslError, Span, error_at
from hodsl.grammar.syntax import Node, Reduction, Softmax, Statement, children

CHARACTERS = 100_000  # in a program
TOKENS = 1_000  # in a statement
LEVELS = 64  # of operators, calls and parentheses around one another
INDICES = 16  # bound at one place
SOFTMAXES = 3  # around one another; each repeats its argument

_SPLIT = "split it into several statements"
_NO_LEVEL = {"program", "assignment", "returns", "everything", "entry", "braces", "name", "number", "negative"}


def check_characters(source: str) -> None:
    if len(source) > CHARACTERS:
        raise HodslError(
            f"the program has {len(source):,} characters, and the limit is {CHARACTERS:,}; compile it as several layers"
        )


def check_tokens(statement: list[Token]) -> None:
    if len(statement) > TOKENS:
        raise HodslError(
            f"the statement on line {statement[0].line} is past the limit of {TOKENS:,} names, numbers and signs; "
            + _SPLIT
        )


def check_levels(source: str, program: Tree) -> None:
    levels: dict[int, int] = {}
    for tree in program.iter_subtrees():  # children first, and without recursion
        own = len(tree.children) // 2 if tree.data == "product" else tree.data not in _NO_LEVEL
        levels[id(tree)] = own + max((levels.get(id(child), 0) for child in tree.children), default=0)
        if levels[id(tree)] > LEVELS:
            problem = f"this is past the limit of {LEVELS} levels, where each operator of a chain counts as one"
            raise error_at(problem, [Span(source, tree.meta.start_pos, tree.meta.end_pos)], _SPLIT)


def check_binders(statement: Statement) -> None:
    pending: list[tuple[Node, int, int]] = [(statement.value, len(statement.target.indices), 0)]
    while pending:
        node, indices, softmaxes = pending.pop()
        indices += len(node.indices) if isinstance(node, Reduction) else 0
        softmaxes += isinstance(node, Softmax)
        if indices > INDICES:
            raise error_at(f"this is past the limit of {INDICES} indices bound at once", [node.span], _SPLIT)
        if softmaxes > SOFTMAXES:
            raise error_at(f"this is past the limit of {SOFTMAXES} softmaxes within one another", [node.span], _SPLIT)
        pending += [(child, indices, softmaxes) for child in children(node)]
