"""What a statement's indices are, and how far they run. A *point* is a dict from index to position."""

import itertools
from dataclasses import fields, replace

from hodsl.grammar.syntax import Binary, Comparison, Conditional, Entry, Name, Node, Not, Reduction, free_names, walk
from tests.oracle.tensors import all_tuples


def texts(names):
    return tuple(name.text for name in names)


def key(point, indices):
    return tuple(point[index] for index in indices)


def entries_in(node):
    return [part for part in walk(node) if isinstance(part, Entry)]


def normalise(statement):
    """Gives each reduced index a name of its own, and writes `a if c else b` as `(a if c) + (b if not c)`."""
    numbers = itertools.count()

    def rewrite(node, names):
        if isinstance(node, tuple):
            return tuple(rewrite(item, names) for item in node)
        if not isinstance(node, Node):
            return node
        if isinstance(node, Name):
            return replace(node, text=names.get(node.text, node.text))
        if isinstance(node, Reduction):
            names = names | {index: f"{index}'{next(numbers)}" for index in texts(node.indices)}
        node = replace(node, **{field.name: rewrite(getattr(node, field.name), names) for field in fields(node)})
        if isinstance(node, Conditional) and node.otherwise:
            twin = Conditional(node.span, node.otherwise, Not(node.span, node.condition))
            return Binary(node.span, "+", replace(node, otherwise=None), twin)
        return node

    return rewrite(statement, {})


def are_twins(first, second):
    """Whether these are the two halves of one `if ... else`, which `normalise` gives the same span."""
    return first.span is second.span


class Indices:
    """The indices of one normalised statement, with their sizes."""

    def __init__(self, statement, tensors):
        nodes = [node for part in (statement.value, statement.on) if part for node in walk(part)]
        self.sizes = {}
        for node in nodes:
            if isinstance(node, Entry):
                self.sizes.update(zip(texts(node.indices), tensors[node.name].shape, strict=True))
        binders = [statement.target, *(node for node in nodes if isinstance(node, Reduction))]
        self.names = {index for binder in binders for index in texts(binder.indices)}
        compared = [
            texts((node.left, node.right))
            for node in nodes
            if isinstance(node, Comparison) and isinstance(node.left, Name) and isinstance(node.right, Name)
        ]
        for _ in compared:
            for first, second in compared + [pair[::-1] for pair in compared]:
                if first in self.sizes:
                    self.sizes.setdefault(second, self.sizes[first])

    def of(self, node):
        return frozenset(free_names(node) & self.names)

    def shape(self, indices):
        return tuple(self.sizes[index] for index in indices)

    def points(self, indices, outer=None):
        """Every position of `indices`, in sorted order, each joined to the `outer` point."""
        return [(outer or {}) | dict(zip(indices, at)) for at in all_tuples(self.shape(indices))]
