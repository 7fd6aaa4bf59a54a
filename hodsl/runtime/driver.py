"""Generates the function that calls a program's steps in turn."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hodsl.backends.source import Source, load
from hodsl.errors import Span, one_line
from hodsl.grammar import syntax
from hodsl.ir import rules
from hodsl.ir.formulas import MASK_TESTS, Entry, Join, Test, atoms, mentions
from hodsl.ir.rules import Define, Invoke, Step
from hodsl.ir.text import step_text
from hodsl.lowering.lower import Lowered
from hodsl.lowering.names import Names
from hodsl.runtime.steps import CallStep, LoopStep, NotAMask, Watch


class Driver(NamedTuple):
    steps: tuple[Step, ...]
    code: str
    forward: Callable[..., tuple]
    functions: tuple[str, ...]  # it takes the values of the operands that have some, and then these bindings
    tests_values: bool
    rewrites: tuple[str, ...] = ()  # what the passes did, a line each, for the plan


def make_driver(names: Names, lowered: Lowered, steps: tuple[Step, ...], backend: str) -> Driver:
    results = [lowered.facts[tensor].values or "" for tensor in names.results]
    tensors = tuple(tensor.name for tensor in names.operands if lowered.facts[tensor].values)
    functions = tuple(dict.fromkeys(step.function for step in steps if isinstance(step, Invoke)))
    readers = Counter([*results, *tensors, *(name for step in steps for name in rules.reads(step))])
    last_read = {name: n for n, step in enumerate(steps) for name in (step.name, *rules.reads(step))}
    weak = frozenset(tensor.name for tensor in names.operands if tensor.origin == "bound" and not tensor.domains)
    internal = frozenset(step.name for step in steps if isinstance(step, Define) and step.internal)
    # A temporary may be a view of an input.
    fresh = {step.name for step in steps if isinstance(step, Define) and backend != "scatter" and not step.in_blocks}
    checks = _checks(names, lowered, steps)
    source = Source(["run", "forward", *(f"step_{n + 1}" for n in range(len(steps)))])
    variables = {name: source.name(name) for name in (*tensors, *functions, *(step.name for step in steps))}
    namespace: dict[str, Any] = {}

    def check(name: str) -> None:
        for action in checks.get(name, ()):
            namespace[function := source.name(f"watch_{name}")] = action
            source.line(f"{function}(run, {variables[name]})")

    for name in tensors:
        check(name)
    statement = None
    for n, step in enumerate(steps):
        if statement is not (statement := _statement_of(names, step.span)):
            source.line(f"# line {statement.span.line}: {one_line(statement.span.text)}")
        arguments = list(rules.reads(step))
        if isinstance(step, Invoke):
            namespace[f"step_{n + 1}"] = CallStep(step, [readers[name] > 1 or name not in fresh for name in arguments])
            arguments.insert(0, step.function)
        elif isinstance(step, Define):
            namespace[f"step_{n + 1}"] = LoopStep(step, backend, weak, internal)
        call = f"step_{n + 1}({', '.join(['run', *map(variables.__getitem__, arguments)])})"
        source.line(f"{variables[step.name]} = {call}  # {step_text(step)}")
        check(step.name)
        done = [name for name, last in last_read.items() if last == n and name not in (*results, *tensors)]
        if done and n + 1 < len(steps):
            source.line(f"del {', '.join(map(variables.__getitem__, done))}")
    source.line(f"return ({', '.join(map(variables.__getitem__, results))},)")
    parameters = ", ".join(["run", *map(variables.__getitem__, tensors + functions)])
    code = "\n".join([f"def forward({parameters}):", *source.lines]) + "\n"
    return Driver(steps, code, load(code, "forward", namespace), functions, bool(checks))


def _statement_of(names: Names, span: Span) -> syntax.Statement:
    return next(statement for statement in names.program.statements if span.end <= statement.span.end)


def _checks(names: Names, lowered: Lowered, steps: Sequence[Step]) -> dict[str, list[Callable]]:
    """What must be done with a tensor, once it exists, for the conditions that read it."""
    formulas = [formula for step in steps for formula in rules.formulas(step)]
    formulas += [lowered.facts[tensor].rows for tensor in names.results]
    found = [mention for formula in formulas for mention in mentions(formula)]
    formulas += [relation.formula for relation in found if isinstance(relation, Join)]
    tests = [atom for formula in formulas for atom in atoms(formula) if isinstance(atom, Test)]
    compared = {
        side.name
        for test in tests
        if test.operator not in MASK_TESTS
        for side in (test.left, test.right)
        if isinstance(side, Entry)
    }
    entries = {entry.name: entry for entry in found if isinstance(entry, Entry)}
    checks: dict[str, list[Callable]] = {
        name: [Watch(entry, lowered.conditions[name], name in compared)] for name, entry in entries.items()
    }
    for step in steps:
        if isinstance(step, Invoke) and step.name in lowered.not_masks:
            checks.setdefault(step.name, []).append(NotAMask(lowered.not_masks[step.name]))
    return checks
