"""Runs a program's statements, one after another."""

import torch

from hodsl.grammar.parser import parse
from hodsl.grammar.syntax import Conditional, Reduction, walk
from tests.oracle.formulas import ALWAYS, Atom, equivalent
from tests.oracle.indices import Indices, entries_in, key, normalise, texts
from tests.oracle.ranges import Ranges
from tests.oracle.tensors import Tensor, all_tuples
from tests.oracle.values import Evaluator, Scope


def run(source, inputs, bindings=None):
    """The program's results on one graph, as a list of Tensors. An input is a Tensor, or a plain torch tensor."""
    bindings = bindings or {}
    program, tensors = parse(source, bindings), {}
    for statement in program.statements:
        for entry in entries_read(statement):
            if entry.name not in tensors:
                tensors[entry.name] = load(entry, inputs, bindings)
        tensors[statement.target.name] = assign(normalise(statement), tensors, bindings)
    return [tensors[name] for name in texts(program.returns) or [program.statements[-1].target.name]]


def entries_read(statement):
    return entries_in(statement.value) + (entries_in(statement.on) if statement.on else [])


def load(entry, inputs, bindings):
    if entry.name in bindings:
        return Tensor.from_plain(bindings[entry.name], len(entry.indices))
    given = inputs[entry.name]
    if not torch.is_tensor(given):
        return given
    return Tensor.from_plain(given if entry.indices else given[0], len(entry.indices))


def assign(statement, tensors, bindings):
    left, indices = texts(statement.target.indices), Indices(statement, tensors)
    ranges, shape = Ranges(indices, tensors, bindings), indices.shape(left)
    dense = is_dense(statement, tensors)
    extent = ALWAYS if dense else ranges.condition(statement.on) if statement.on else ranges.range(statement.value)
    points = ranges.where(extent, indices.points(left))
    rows = Evaluator(ranges).result(statement.value, points, Scope(left, points))
    result = Tensor.from_tuples(shape, [key(point, left) for point in points], rows)
    if dense or len(left) <= 1:
        return Tensor(shape, {at: result.read(at) for at in all_tuples(shape)}, result.zero, plain=True)
    for entry in entries_read(statement):
        if texts(entry.indices) == left and equivalent(extent, Atom("stored", entry)):
            result.entries = {at: result.entries[at] for at in tensors[entry.name].entries}
            break
    result.present_everywhere = isinstance(statement.value, Reduction) and not statement.on
    return result


def is_dense(statement, tensors):
    if statement.on or any(isinstance(node, Conditional) for node in walk(statement.value)):
        return False
    return all(tensors[entry.name].plain for entry in entries_read(statement))
