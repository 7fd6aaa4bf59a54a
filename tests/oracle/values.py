"""The value of an expression at the points where it is needed."""

from dataclasses import dataclass

import torch

from hodsl.grammar.syntax import Binary, Call, Conditional, Entry, Name, Negation, Number, Reduction, Softmax, children
from tests.oracle.functions import BUILT_INS, OPERATORS, REDUCERS, widen
from tests.oracle.indices import key, texts
from tests.oracle.ranges import sources
from tests.oracle.tensors import stack


@dataclass
class Scope:
    """The range around an expression: a statement's tuples, or a reduction's messages."""

    indices: tuple
    points: list


@dataclass
class Table:
    indices: tuple
    features: dict
    sample: torch.Tensor  # has the features' shape and dtype, and a constant's value

    def at(self, point):
        feature = self.features.get(key(point, self.indices))
        return torch.zeros_like(self.sample) if feature is None else feature

    def rows(self, points):
        return stack(map(self.at, points), self.sample)


def distinct(points, indices):
    return [dict(zip(indices, at)) for at in sorted({key(point, indices) for point in points})]


def tabulate(indices, points, features, sample):
    return Table(indices, {key(point, indices): row for point, row in zip(points, features, strict=True)}, sample)


def from_rows(indices, points, rows):
    return tabulate(indices, points, widen(rows), widen(rows.new_zeros(rows.shape[1:])))


def has_softmax(node):
    return isinstance(node, Softmax) or not isinstance(node, Reduction) and any(map(has_softmax, children(node)))


def made_of_constants(node, tensors, bindings):
    """Whether only numbers and tensors without values go into the value of `node`."""
    match node:
        case Entry():
            return tensors[node.name].valueless
        case Name():
            return not torch.is_tensor(bindings.get(node.text))
        case Conditional():
            return made_of_constants(node.value, tensors, bindings)
        case Reduction(reducer="count" | "reduce"):
            return False
        case Call() if node.name in bindings:
            return False
    return all(made_of_constants(child, tensors, bindings) for child in children(node))


class Evaluator:
    def __init__(self, ranges):
        self.ranges, self.indices = ranges, ranges.indices
        self.tensors, self.bindings = ranges.tensors, ranges.bindings

    def result(self, node, needed, scope):
        """A value that leaves the expression, and so must settle on a dtype."""
        table = self.evaluate(node, needed, scope)
        rows = table.rows(needed)
        return rows.double() if made_of_constants(node, self.tensors, self.bindings) else rows

    def evaluate(self, node, needed, scope):
        # A softmax depends on every index of its scope, through the tuples that it normalises over.
        indices = scope.indices if has_softmax(node) else tuple(sorted(self.indices.of(node)))
        points = self.ranges.where(self.ranges.presence(node), distinct(needed, indices))

        def apply(function, *arguments):
            tables = [self.evaluate(argument, points, scope) for argument in arguments]
            features = [function(*(table.at(point) for table in tables)) for point in points]
            return tabulate(indices, points, features, function(*(table.sample for table in tables)).detach())

        match node:
            case Number():
                return apply(lambda: widen(node.value))
            case Name():
                return apply(lambda: widen(self.bindings[node.text]))
            case Entry():
                tensor = self.tensors[node.name]
                features = [widen(tensor.read(key(point, texts(node.indices)))) for point in points]
                return tabulate(indices, points, features, widen(tensor.zero))
            case Negation():
                return apply(torch.neg, node.value)
            case Binary():
                return apply(OPERATORS[node.operator], node.left, node.right)
            case Conditional():
                return apply(lambda feature: feature, node.value)
            case Call() if node.name in self.bindings:
                return self.module(node, indices, points, scope)
            case Call():
                return apply(BUILT_INS[node.name], *node.arguments)
            case Softmax():
                return self.softmax(node, scope)
            case Reduction():
                return self.reduction(node, indices, points)
        raise NotImplementedError(node)

    def module(self, call, indices, points, scope):
        has_own_source = any(self.indices.of(source) == set(indices) for source in sources(call))
        if len(indices) < len(scope.indices) and has_own_source:
            own_range = self.ranges.where(self.ranges.range(call), self.indices.points(indices))
            points = distinct(points + own_range, indices)
        arguments = [self.result(argument, points, scope) for argument in call.arguments]
        return from_rows(indices, points, self.bindings[call.name](*arguments))

    def softmax(self, node, scope):
        points = self.ranges.where(self.ranges.presence(node), scope.points)
        logits = self.evaluate(node.body, points, scope)
        others = [index for index in scope.indices if index not in texts(node.indices)]
        groups, features = {}, {}
        for point in points:
            groups.setdefault(key(point, others), []).append(point)
        for group in groups.values():
            weights = logits.rows(group).double().softmax(0)
            features.update(zip((key(point, scope.indices) for point in group), weights))
        return Table(scope.indices, features, logits.sample.double())

    def reduction(self, node, indices, points):
        reduced, is_message = texts(node.indices), self.ranges.messages(node)
        groups = [self.ranges.where(is_message, self.indices.points(reduced, point)) for point in points]
        messages = [message for group in groups for message in group]
        scope = Scope(indices + reduced, messages)
        if node.function:
            index = torch.tensor([row for row, group in enumerate(groups) for _ in group], dtype=torch.int64)
            values = self.result(node.body, messages, scope)
            return from_rows(indices, points, self.bindings[node.function.text](values, index, dim_size=len(points)))
        body, reducer = self.evaluate(node.body, messages, scope), REDUCERS[node.reducer]
        zero = torch.zeros_like(reducer(body.sample[None]))
        return tabulate(indices, points, [reducer(body.rows(group)) if group else zero for group in groups], zero)
