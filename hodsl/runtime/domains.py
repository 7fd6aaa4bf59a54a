"""Works out each domain's size and graphs from a call's operands and its `batch`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hodsl.errors import HodslError, error_at
from hodsl.ir.formulas import GRAPH
from hodsl.runtime.operands import Operand
from hodsl.tables.axes import Axis, axes_of_batch, axis_of_batch, batched_axis, plain_axis
from hodsl.tables.cache import cached
from hodsl.tables.patterns import Axes, Pattern, intern
from hodsl.tables.search import take


class Domains:
    def __init__(self, operands: Sequence[Operand], shared: frozenset[int], batch: Any, graphs: int | None) -> None:
        """`graphs` is what a PyG Batch says; its `batch` vector need not fit any domain."""
        self.shared = shared
        self.device = _common_device(operands)
        self.axes: dict[int, Axis] = {}
        self.owners: dict[int, Operand] = {}  # who gave each axis
        for operand in operands:
            given = (
                operand.pattern.axes if operand.pattern else [plain_axis(size, self.device) for size in operand.shape]
            )
            self.learn(operand, given)
        counted = [
            len(axis.counts) for operand in operands if operand.pattern for axis in operand.pattern.axes if axis.counts
        ]
        if batch is not None:
            counted += self.apply_batch(operands, batch, strict=graphs is None)
        counted += [graphs] if graphs else []
        self.batched = bool(counted)
        if not counted and all(domain in shared for domain in self.axes):
            counted = [
                len(op.values) for op in operands if is_per_graph(op) and op.values is not None and op.values.dim()
            ]
        self.graphs = max([1, *counted])
        self.axes = {domain: axis.with_graphs(self.graphs) for domain, axis in self.axes.items()}
        self.axes[GRAPH.domain] = batched_axis((1,) * self.graphs, self.device)

    def learn(self, operand: Operand, axes: Sequence[Axis]) -> None:
        for domain, axis in zip(operand.tensor.domains, axes):
            if domain in self.shared and axis.counts is not None:
                # A masked tensor has a copy of a shared axis in each graph's block.
                copied = operand.sides is not None and len(set(axis.counts)) == 1
                axis = plain_axis(axis.largest if copied else axis.size, self.device)
            known = self.axes.get(domain)
            if known is not None and known is not axis:
                self.check_agreement(self.owners[domain], known, operand, axis)
            if known is None or len(axis.counts or ()) > len(known.counts or ()):
                self.axes[domain], self.owners[domain] = axis, operand

    def check_agreement(self, first: Operand, known: Axis, second: Operand, axis: Axis) -> None:
        operands = [first] if first is second else [first, second]
        spans = [operand.tensor.span for operand in operands]
        if known.size != axis.size:
            raise error_at(
                f"axes that share an index must agree in size, but they have {known.size} and {axis.size}",
                spans,
                *(f"{operand.tensor.written} has the index shape {list(operand.shape)}" for operand in operands),
                "check the order of the indices, and that a plain tensor has its indices first and its features last",
            )
        if known.counts and axis.counts:
            graphs = max(len(known.counts), len(axis.counts))
            if known.with_graphs(graphs) is not axis.with_graphs(graphs):
                raise error_at(
                    "axes that share an index are split into graphs in different ways",
                    spans,
                    f"the graphs have {list(known.counts[:12])} members, and then {list(axis.counts[:12])}",
                    "use the same batch vector for both",
                )

    def apply_batch(self, operands: Sequence[Operand], batch: Any, strict: bool) -> list[int]:
        """Gives the number of graphs in each vector. The key None of a mapping is a vector for the other domains."""
        named = dict(batch) if isinstance(batch, Mapping) else {None: batch}
        rest, counted = named.pop(None, None), []
        inputs = {operand.tensor.written: operand for operand in operands if operand.tensor.origin == "input"}
        for name, vectors in named.items():
            if name not in inputs:
                raise HodslError(f"batch names {name!r}, which is not an input; the inputs are {', '.join(inputs)}")
            try:
                axes = axes_of_batch(vectors, inputs[name].shape, self.device)
            except HodslError as error:
                raise error_at(f"the batch of {name} does not fit", [inputs[name].tensor.span], str(error)) from None
            self.learn(inputs[name]._replace(sides=None), axes)
            counted += [len(axis.counts) for axis in axes if axis.counts]
        if rest is not None:
            axis = axis_of_batch(rest, self.device)
            own = {domain: known for domain, known in self.axes.items() if domain not in self.shared}
            fitting = [domain for domain, known in own.items() if known.size == axis.size]
            if strict and own and not fitting:
                sizes = sorted({known.size for known in own.values()})
                raise HodslError(f"batch has {axis.size} entries, but the rule's indices run over {sizes} members")
            unknown = [domain for domain in fitting if own[domain].counts is None]
            if fitting and not unknown and strict:
                closest = max(fitting, key=lambda domain: own[domain] is axis)
                self.check_agreement(self.owners[closest], own[closest], self.owners[closest], axis)
            self.axes |= dict.fromkeys(unknown, axis)
            counted.append(len(axis.counts or ()))
        return counted

    def pattern(self, operand: Operand) -> Pattern:
        """The operand's pattern, on this call's axes."""
        pattern = operand.pattern
        assert pattern
        axes = tuple([self.axes[domain] for domain in operand.tensor.domains])
        if axes != pattern.axes:
            pattern = cached(("on axes", *[axis.uid for axis in axes]), [pattern], lambda: self.moved(operand, axes))
        if self.graphs > 1:
            for position, domain in enumerate(operand.tensor.domains):
                if axes[position].counts is None and domain not in self.shared:
                    _check_unknown_axis(operand, pattern, position)
        return pattern

    def moved(self, operand: Operand, axes: Axes) -> Pattern:
        assert operand.pattern
        if self.graphs > 1 and operand.sides and all(axis.counts is None for axis in axes):
            advice = "pass it as a SparseTensor or a plain tensor, which all graphs then share"
            raise error_at(
                f"{operand.tensor.written} has only shared indices, but a block for each graph",
                [operand.tensor.span],
                advice,
            )
        columns = zip(operand.pattern.coordinates, operand.pattern.axes, axes)
        coordinates = torch.stack(
            [column if old.size == new.size else column % new.size for column, old, new in columns]
        )
        try:
            return intern(
                coordinates,
                axes,
                operand.pattern.ordered and operand.pattern.shape[0] == axes[0].size,
                operand.tensor.written,
            )
        except HodslError as error:
            raise error_at("a tuple joins two graphs", [operand.tensor.span], str(error)) from None


def is_per_graph(operand: Operand) -> bool:
    return operand.tensor.origin == "input" and not operand.tensor.domains


def _common_device(operands: Sequence[Operand]) -> torch.device:
    if not operands:
        return torch.get_default_device()
    first = operands[0]
    for other in operands:
        if other.device != first.device:
            problem = f"{first.tensor.written} is on {first.device}, but {other.tensor.written} is on {other.device}"
            raise error_at(
                problem, [first.tensor.span, other.tensor.span], "move the layer and its inputs with .to(device)"
            )
    return first.device


def _check_unknown_axis(operand: Operand, pattern: Pattern, position: int) -> None:
    """An axis whose graphs are not given must not lead from one graph to another."""

    def stays_within_graphs() -> bool:
        graphs, level = pattern.graphs(), pattern.level((position,))
        of_member = graphs.new_empty(level.count).index_copy_(0, level.node_of_row, graphs)
        return torch.equal(take(of_member, level.node_of_row), graphs)

    if not cached(("within graphs", position), [pattern], stays_within_graphs):
        raise error_at(
            f"a member of axis {position} of {operand.tensor.written} joins two graphs",
            [operand.tensor.span],
            "number that axis through the batch; or, if all graphs share it, index a bound tensor with it, as in W[r]",
        )
