"""Where an expression is present, and which tuples exist."""

import operator

import torch

from hodsl.grammar.syntax import (
    All,
    Binary,
    Call,
    Comparison,
    Conditional,
    Entry,
    Logic,
    Name,
    Negation,
    Not,
    Number,
    Reduction,
    Softmax,
    children,
)
from tests.oracle.formulas import ALWAYS, AllOf, AnyOf, Atom, Exists, all_of, any_of, negate, substitute
from tests.oracle.indices import are_twins, entries_in, key, texts

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def sources(node):
    if isinstance(node, Entry | Reduction | Conditional):
        return [node]
    return [source for child in children(node) for source in sources(child)]


def outermost_entries(node):
    """The entries outside any reduction, those of conditions included."""
    if isinstance(node, Entry):
        return [node]
    if isinstance(node, Reduction):
        return []
    return [entry for child in children(node) for entry in outermost_entries(child)]


class Ranges:
    """Builds the formulas of one statement, and tests them at a point."""

    def __init__(self, indices, tensors, bindings):
        self.indices, self.tensors, self.bindings = indices, tensors, bindings

    def stored(self, entry):
        return ALWAYS if self.tensors[entry.name].plain else Atom("stored", entry)

    def presence(self, node):
        match node:
            case Entry():
                return ALWAYS if self.tensors[node.name].present_everywhere else self.stored(node)
            case Number() | Name() | Reduction():
                return ALWAYS
            case Negation():
                return self.presence(node.value)
            case Binary(operator="*" | "/"):
                return all_of(self.presence(node.left), self.presence(node.right))
            case Binary(operator="+" | "-"):
                return any_of(self.presence(node.left), self.presence(node.right))
            case Conditional():
                return all_of(self.condition(node.condition), self.presence(node.value))
            case Softmax():
                return self.presence(node.body)
            case Call() | Binary(operator="**"):
                counted = [part for part in children(node) if entries_in(part) or self.indices.of(part)]
                return any_of(*map(self.presence, counted)) if counted else ALWAYS
        raise NotImplementedError(node)

    def condition(self, node):
        match node:
            case All():
                return ALWAYS
            case Not():
                return negate(self.condition(node.condition))
            case Logic():
                join = all_of if node.operator == "and" else any_of
                return join(self.condition(node.left), self.condition(node.right))
            case Comparison():
                return all_of(*map(self.presence, entries_in(node)), Atom("true", node))
        tensor = self.tensors[node.name]
        by_value = tensor.zero.numel() == 1 and (tensor.plain or tensor.zero.dtype == torch.bool)
        return all_of(self.stored(node), Atom("nonzero", node) if by_value else ALWAYS)

    def range(self, node, exempt=lambda group: False):
        groups = {}
        for source in sources(node):
            groups.setdefault(self.indices.of(source), []).append(source)
        needs = [
            any_of(*(self.backing(source) for source in members if not self.is_broadcast(source, members)))
            for group, members in groups.items()
            if not exempt(group) and not any(group < other for other in groups)
        ]
        return all_of(self.presence(node), *needs)

    def messages(self, reduction):
        reduced = set(texts(reduction.indices))
        return self.filtered_range(reduction.body, lambda group: not group & reduced)

    def filtered_range(self, node, exempt=lambda group: False):
        """The range under the `if`s around the whole of `node`, whose entries excuse their own groups."""
        if not isinstance(node, Conditional):
            return self.range(node, exempt)
        tested = [self.indices.of(entry) for entry in entries_in(node.condition)]
        inner = self.filtered_range(node.value, lambda group: group in tested or exempt(group))
        return all_of(self.condition(node.condition), inner)

    def backing(self, source):
        if isinstance(source, Entry):
            return self.stored(source)
        if isinstance(source, Conditional):
            return self.filtered_range(source)
        if len(self.indices.of(source)) <= 1:
            return ALWAYS
        return any_of(Exists(texts(source.indices), self.messages(source)), self.allowed_by_free_entries(source))

    def allowed_by_free_entries(self, reduction):
        free = self.indices.of(reduction)
        entries = [entry for entry in outermost_entries(reduction.body) if self.indices.of(entry) == free]

        def keep_own(atom):
            own = self.indices.of(atom.node) == free and any(entry in entries for entry in entries_in(atom.node))
            return atom if own else ALWAYS

        return all_of(any_of(*map(self.stored, entries)), substitute(self.presence(reduction.body), keep_own))

    def is_broadcast(self, source, members):
        if not isinstance(source, Conditional) or self.is_tied(source):
            return False
        return any(self.is_tied(other) for other in members if not are_twins(source, other))

    def is_tied(self, source):
        indices, ties = self.indices.of(source), list(self.ties(source))
        reached = set(sorted(indices)[:1])
        for _ in ties:
            reached = reached.union(*(tie for tie in ties if tie & reached))
        return indices <= reached

    def ties(self, node, positive=True):
        if positive and (isinstance(node, Entry) or isinstance(node, Comparison) and node.operator == "=="):
            yield self.indices.of(node)
        if not positive and isinstance(node, Comparison) and node.operator == "!=" and not entries_in(node):
            yield self.indices.of(node)
        for child in children(node):
            yield from self.ties(child, positive != isinstance(node, Not))

    def holds(self, formula, point):
        match formula:
            case AllOf():
                return all(self.holds(part, point) for part in formula.parts)
            case AnyOf():
                return any(self.holds(part, point) for part in formula.parts)
            case Exists():
                return any(self.holds(formula.body, inner) for inner in self.indices.points(formula.indices, point))
            case Atom(test="stored", node=entry):
                found = key(point, texts(entry.indices)) in self.tensors[entry.name].entries
            case Atom(test="nonzero", node=entry):
                found = self.number(entry, point) != 0
            case Atom(test="true", node=Comparison(operator=comparison, left=left, right=right)):
                found = COMPARISONS[comparison](self.number(left, point), self.number(right, point))
        return found == formula.positive

    def where(self, formula, points):
        return [point for point in points if self.holds(formula, point)]

    def number(self, operand, point):
        if isinstance(operand, Number):
            return operand.value
        if isinstance(operand, Entry):
            return self.tensors[operand.name].read(key(point, texts(operand.indices))).item()
        if operand.text in point:
            return point[operand.text]
        bound = self.bindings[operand.text]
        return bound.item() if torch.is_tensor(bound) else bound
