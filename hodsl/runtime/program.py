"""A checked program, with the steps that have been planned for it. Layers with the same text share one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hodsl.errors import HodslError, error_at
from hodsl.grammar.parser import parse
from hodsl.ir.formulas import GRAPH, Given, Relation
from hodsl.ir.rules import Step
from hodsl.lowering.lower import Callee, Lowered, Signature, Storage, lower
from hodsl.lowering.names import Kind, Tensor, resolve
from hodsl.planner.sizes import DomainSize, Sizes, rounded
from hodsl.runtime.domains import Domains, is_per_graph
from hodsl.runtime.driver import Driver, make_driver
from hodsl.runtime.operands import Operand
from hodsl.runtime.steps import Run, located
from hodsl.tables.frame import Frame
from hodsl.tables.limits import TableError
from hodsl.tables.patterns import Pattern, intern
from hodsl.tables.search import take
from hodsl.tensors import MaskedTensor, SparseTensor


class Options(NamedTuple):
    """What a layer adds to its program."""

    strategy: str
    backend: str
    bindings: tuple[tuple[str, Callee | str], ...]
    width: int


class Program:
    def __init__(self, source: str, kinds: tuple[tuple[str, Kind], ...]) -> None:
        self.names = resolve(parse(source, dict(kinds)), dict(kinds))
        self.inputs = tuple(tensor.written for tensor in self.names.operands if tensor.origin == "input")
        self.lowered = functools.cache(functools.partial(lower, self.names))
        self.planned = functools.lru_cache(maxsize=1024)(self._planned)
        self._driver = functools.cache(self._make_driver)

    def _planned(self, signature: Signature, sizes: Sizes, strategy: str, backend: str) -> tuple[Lowered, Driver]:
        from hodsl.planner.steps import plan_steps  # SymPy is slow to import

        lowered = self.lowered(signature)
        results = [lowered.facts[tensor] for tensor in self.names.results]
        steps = plan_steps(
            lowered.steps, {facts.values or "": facts.rows for facts in results}, lowered.taken, sizes, strategy
        )
        return lowered, self._driver(signature, steps, backend)._replace(steps=steps)

    def _make_driver(self, signature: Signature, steps: tuple[Step, ...], backend: str) -> Driver:
        return make_driver(self.names, self.lowered(signature), steps, backend)


program = functools.lru_cache(maxsize=256)(Program)


class Call:
    """A program and the inputs of one call."""

    def __init__(self, program: Program, operands: Sequence[Operand], domains: Domains, options: Options) -> None:
        self.program, self.operands, self.domains = program, operands, domains
        patterns: dict[Relation, Pattern] = {}
        first_with: dict[Pattern, str] = {}
        storages = []
        for operand in operands:
            name, values, storage = operand.tensor.written, operand.values, _PLAIN
            if operand.pattern:
                pattern = patterns[_given(name)] = domains.pattern(operand)
                boolean = values is not None and values.dtype == torch.bool
                storage = Storage(first_with.setdefault(pattern, name), values is not None, boolean, pattern.ordered)
            elif values is not None and values.dtype == torch.bool:
                storage = _PLAIN._replace(boolean=True)
            storages.append((name, storage))
        owners = {domain: operand.tensor.written for domain, operand in domains.owners.items()}
        self.frame = Frame(domains.graphs, domains.device, domains.axes, patterns, owners)
        self.backend, self.why_backend = choose_backend(options.backend, domains.device)
        sizes = self.sizes(first_with, options.width)
        signature = Signature(tuple(storages), options.bindings)
        self.lowered, self.driver = program.planned(signature, sizes, options.strategy, self.backend)

    def sizes(self, patterns: Mapping[Pattern, str], width: int) -> Sizes:
        domains = self.domains
        for operand in self.operands:
            if operand.values is not None and operand.tensor.origin == "input":
                width = max(width, operand.values.shape[1 if operand.pattern else len(operand.shape) or 1 :].numel())
        return Sizes(
            rounded(domains.graphs),
            tuple(
                DomainSize(
                    domain,
                    rounded(axis.typical),
                    rounded(axis.largest),
                    axis.counts is not None or domains.graphs == 1 or domain in domains.shared,
                )
                for domain, axis in domains.axes.items()
            ),
            tuple((name, rounded(pattern.count / (pattern.capacity or 1))) for pattern, name in patterns.items()),
            rounded(max(width, 1)),
            self.backend != "scatter",
        )

    def run(self, functions: Mapping[str, Any], floating: torch.dtype, trace: list | None = None) -> list[Any]:
        rows = {operand.tensor.name: self.rows(operand) for operand in self.operands}
        arguments = [rows[name] for name in self.driver.tensors] + [functions[name] for name in self.driver.functions]
        try:
            results = self.driver.forward(Run(self.frame, floating, trace), *arguments)
            return [self.result(tensor, values) for tensor, values in zip(self.program.names.results, results)]
        except TableError as error:
            raise located(error, self.program.names.results[-1].span) from None

    def rows(self, operand: Operand) -> torch.Tensor | None:
        """The operand's features, a row for each tuple of its relation."""
        values, tensor, frame = operand.values, operand.tensor, self.frame
        if operand.pattern or values is None:
            return values
        if is_per_graph(operand):
            if values.shape[:1] != (frame.graphs,):
                raise error_at(
                    f"{tensor.written} needs a row for each of {frame.graphs} graph(s), but its shape is {list(values.shape)}",
                    [tensor.span],
                    "pass it as [graphs, *features], and give the nodes' graphs with batch=",
                )
            return values
        if len(operand.shape) < 2:
            return values if operand.shape else values.unsqueeze(0)
        values = values.flatten(0, len(operand.shape) - 1)
        try:
            within = frame.pattern(self.lowered.facts[tensor].rows.relation)
        except TableError as error:
            raise located(error, tensor.span) from None
        whole = frame.grid(within.axes)
        return values if within.count == whole.count else take(values, whole.find(list(within.coordinates)))

    def result(self, tensor: Tensor, values: torch.Tensor) -> Any:
        facts, frame = self.lowered.facts[tensor], self.frame
        if not tensor.domains:
            return values
        pattern = frame.pattern(facts.rows.relation)
        if GRAPH in facts.rows.indices:
            if frame.graphs > 1:
                advice = "give it an index that belongs to a graph, or use it on a later line instead of returning it"
                raise error_at(
                    f"{tensor.written} differs from graph to graph, but all its indices are shared",
                    [tensor.span],
                    advice,
                )
            pattern = intern(pattern.coordinates[1:], pattern.axes[1:], pattern.ordered)
        sides = {d: side for operand in self.operands for d, side in zip(operand.tensor.domains, operand.sides or ())}
        if sides and (frame.graphs == 1 or not self.domains.shared.issuperset(tensor.domains)):
            for index in facts.rows.indices:
                if frame.graphs > 1 and not index.shared and frame.axes[index.domain].counts is None:
                    raise frame.unknown_graphs(index)
            padded = [sides.get(domain, axis.largest) for domain, axis in zip(tensor.domains, pattern.axes)]
            return MaskedTensor.of(pattern, values, frame.graphs, padded)
        if len(tensor.domains) == 1:
            return values
        if facts.plain and not self.domains.batched:
            return values.unflatten(0, pattern.shape)
        return SparseTensor.of(pattern, values)


_PLAIN = Storage()
_given = functools.cache(Given)


def choose_backend(asked: str, device: torch.device) -> tuple[str, str]:
    """The backend, and why."""
    if asked == "numba" and device.type != "cpu":
        raise HodslError(f'backend="numba" runs on the CPU, but the inputs are on {device}; use backend="auto"')
    if asked != "auto":
        return asked, "forced"
    return (
        ("numba", "the inputs are on the CPU")
        if device.type == "cpu"
        else ("scatter", f"the inputs are on {device.type}")
    )
