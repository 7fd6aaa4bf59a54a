"""Generates the function that calls a program's steps in turn."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hodsl.backends.source import Source, load
from hodsl.errors import Span, one_line
from hodsl.grammar import syntax
from hodsl.ir import rules
from hodsl.ir.formulas import MASK_TESTS, Entry, Join, Test, atoms, mentions
from hodsl.ir.rules import Apply, Define, Fetch, Invoke, Lookup, Moments, Occurring, Project, Reduce, Step
from hodsl.ir.text import step_text
from hodsl.lowering.lower import Lowered
from hodsl.lowering.names import Names
from hodsl.runtime.layer_steps import LookupStep, MomentsStep, OccurringStep, ProjectStep
from hodsl.runtime.steps import CallStep, LoopStep, NotAMask, Watch

_PARTS: dict[type, Callable] = {
    Project: ProjectStep,
    Lookup: LookupStep,
    Occurring: OccurringStep,
    Moments: MomentsStep,
}


class Driver(NamedTuple):
    steps: tuple[Step, ...]
    code: str
    forward: Callable[..., tuple]
    functions: tuple[str, ...]  # it takes the values of the operands that have some, and then these bindings
    tests_values: bool
    rewrites: tuple[str, ...] = ()  # what the passes did, a line each, for the plan


def shown(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps that compute something."""
    return tuple(step for step in steps if not isinstance(step, Fetch))


def make_driver(names: Names, lowered: Lowered, steps: tuple[Step, ...], backend: str) -> Driver:
    results = [lowered.facts[tensor].values or "" for tensor in names.results]
    tensors = tuple(tensor.name for tensor in names.operands if lowered.facts[tensor].values)
    made = {name: step for step in steps for name in step.outputs}
    arguments = [_arguments(step, made) for step in steps]
    used = [name for each in arguments for name in each]
    functions = tuple(dict.fromkeys(name for name in used if name not in made and name not in tensors))
    readers = Counter([*results, *tensors, *used])
    last_read = {name: n for n, step in enumerate(steps) for name in (*step.outputs, *arguments[n])}
    weak = frozenset(tensor.name for tensor in names.operands if tensor.origin == "bound" and not tensor.domains)
    internal = frozenset(step.name for step in steps if isinstance(step, Define) and step.internal)
    fresh = {step.name for step in steps if backend != "scatter" and _may_be_overwritten(step)}
    checks = _checks(names, lowered, steps)
    labels = {step.name: f"step_{n}" for n, step in enumerate(shown(steps), start=1)}
    source = Source(["run", "forward", "fetch", *labels.values()])
    variables = {name: source.name(name) for name in (*tensors, *functions, *made)}
    namespace: dict[str, Any] = {"fetch": _fetch}

    def listed(names: Iterable[str]) -> str:
        return ", ".join(map(variables.__getitem__, names))

    def check(name: str) -> None:
        for action in checks.get(name, ()):
            namespace[function := source.name(f"watch_{name}")] = action
            source.line(f"{function}(run, {variables[name]})")

    def runner(step: Step) -> Callable:
        if isinstance(step, Invoke):
            return CallStep(step, [readers[name] > 1 or name not in fresh for name in step.arguments])
        if isinstance(step, Define):
            return LoopStep(step, backend, weak, internal, _arguments(step, made), _moments(step, made))
        return _PARTS[type(step)](step)

    for name in tensors:
        check(name)
    statement = None
    for n, step in enumerate(steps):
        if statement is not (statement := _statement_of(names, step.span)):
            source.line(f"# line {statement.span.line}: {one_line(statement.span.text)}")
        if isinstance(step, Fetch):
            source.line(
                f"{listed(step.outputs)} = fetch({listed(step.arguments)}, {step.path!r}){'[None]' * step.as_row}"
            )
            continue
        namespace[labels[step.name]] = runner(step)
        call = f"{labels[step.name]}(run{', ' * bool(arguments[n])}{listed(arguments[n])})"
        source.line(f"{listed(step.outputs)} = {call}  # {step_text(step)}")
        check(step.name)
        done = [name for name, last in last_read.items() if last == n and name in labels and name not in results]
        if done and n + 1 < len(steps):
            source.line(f"del {listed(done)}")
    source.line(f"return ({listed(results)},)")
    code = (
        "\n".join([f"def forward({', '.join(filter(None, ['run', listed(tensors + functions)]))}):", *source.lines])
        + "\n"
    )
    return Driver(shown(steps), code, load(code, "forward", namespace), functions, bool(checks))


def _may_be_overwritten(step: Step) -> bool:
    """Torch code may give a view of an input, and a kernel keeps a reduced result that its gradient needs."""
    if not isinstance(step, Define) or step.in_blocks or step.selects:
        return False
    match step.value:
        case Apply("add" | "sub") | Reduce("sum" | "mean"):
            return True
    return not rules.outer_reductions(step.value)


def _fetch(module: Any, path: tuple[str, ...]) -> Any:
    return functools.reduce(getattr, path, module)


def _moments(step: Define, made: Mapping[str, Step]) -> list[Moments]:
    return list(dict.fromkeys(maker for name in rules.reads(step) if isinstance(maker := made.get(name), Moments)))


def _arguments(step: Step, made: Mapping[str, Step]) -> tuple[str, ...]:
    if isinstance(step, Define):
        more = [name for moments in _moments(step, made) for name in (moments.arguments[1], *moments.outputs)]
        return tuple(dict.fromkeys([*rules.reads(step), *more]))
    return (step.function, *step.arguments) if isinstance(step, Invoke) else rules.reads(step)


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
