"""Finds the tuples that satisfy a formula, for a whole batch at once.

Indices are bound one at a time. For each partial tuple, the next index runs over the shortest list that any
pattern offers and the other patterns are probed, so a masked product never builds the unmasked one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hodsl.ir.formulas import (
    GRAPH,
    MASK_TESTS,
    TRUE,
    And,
    Formula,
    Index,
    Indices,
    Join,
    Not,
    Or,
    Order,
    Stored,
    Test,
    conjuncts,
    distinct,
)
from hodsl.ir.logic import all_of, any_of, definition, negate
from hodsl.tables.alternatives import alternatives
from hodsl.tables.limits import check_size
from hodsl.tables.patterns import Pattern, intern, intern_sorted
from hodsl.tables.search import Deferred, Level, common_children, read, spread, take
from hodsl.tables.tuples import Tuples, World, is_mask


def _without_idle_tests(world: World, formula: Formula) -> Formula:
    """Drops the mask tests of tensors that have turned out to be no masks."""
    meaning = definition(formula)
    match formula:
        case Test() if formula.operator in MASK_TESTS and not is_mask(world, formula):
            return TRUE
        case Stored() if any(isinstance(part, Test) for part in conjuncts(meaning)):
            return formula if (settled := _without_idle_tests(world, meaning)) is meaning else settled
        case Not():
            return negate(_without_idle_tests(world, formula.atom))
        case And() | Or() if (parts := tuple(_without_idle_tests(world, p) for p in formula.parts)) != formula.parts:
            return all_of(*parts) if isinstance(formula, And) else any_of(*parts)
    return formula


def build(world: World, relation: Join) -> tuple[Pattern, dict[Stored, Tensor]]:
    """The relation's tuples, and their rows in those of its parts where the search came across them."""
    indices = relation.indices
    settled = _without_idle_tests(world, relation.formula)
    if settled is not relation.formula and isinstance(settled, Stored) and settled.indices == indices:
        return world.pattern(settled.relation), {}  # one operand's tuples after all, so its order stays
    found = [_Search(world, indices, *alternative).run() for alternative in alternatives(relation)]
    if len(found) > 1:
        union: dict[Index, Deferred] = {index: torch.cat([tuples[index] for tuples in found]) for index in indices}
        found = [Tuples(world, sum(tuples.count for tuples in found), union).distinct(indices)]
    (tuples,), axes = found, tuple(world.axes[index.domain] for index in indices)
    columns = [tuples.columns[index] if index in tuples.columns else tuples[index] for index in indices]
    if columns:
        pattern = intern_sorted(functools.partial(_stacked, columns), axes, tuples.count, world.device)
    else:
        pattern = intern(tuples.full(0).expand(0, -1), axes, ordered=True)
    return pattern, {at: rows for at, rows in tuples.rows.items() if rows is not None}


def _stacked(columns: list[Deferred]) -> Tensor:
    return torch.stack(list(map(read, columns)))


class _Offer(NamedTuple):
    """For each tuple, the candidates that one pattern has for the next index: the children of its parent."""

    source: Stored
    level: Level
    parents: Tensor


class _Search:
    def __init__(self, world: World, kept: Indices, indices: Indices, parts: tuple[Formula, ...]) -> None:
        self.world, self.kept = world, kept
        # The graph is bound only where no index implies it.
        self.unbound = [index for index in indices if index != GRAPH or GRAPH in kept]
        self.pending = [part for part in parts if not self.always_holds(part)]
        self.tuples = Tuples(world, 1, {})
        self.sorted_by: Indices | None = ()  # the tuples are always distinct

    def always_holds(self, part: Formula) -> bool:
        if not isinstance(part, Stored) or len(set(part.indices)) < len(part.indices):
            return False
        pattern = self.world.pattern(part.relation)
        return pattern.count == pattern.capacity

    def run(self) -> Tuples:
        self.start()
        while True:
            self.apply_conditions()
            self.unbound = [index for index in self.unbound if not self.is_bound(index)]
            if not self.unbound:
                break
            self.forget_hidden()
            self.extend()
        if self.sorted_by == self.kept:
            return self.tuples
        return self.tuples.distinct(self.kept, repeats=not self.tuples.columns.keys() <= set(self.kept))

    def is_bound(self, index: Index) -> bool:
        return self.tuples.in_a_graph if index == GRAPH else index in self.tuples.columns

    def start(self) -> None:
        """From the pattern of the leading indices, which keeps the result sorted, or else from the smallest."""
        patterns = [
            part for part in self.pending if isinstance(part, Stored) and part.indices == distinct(part.indices)
        ]
        if patterns:
            leading = [part for part in patterns if set(part.indices) == set(self.kept[: len(part.indices)])]
            first = min(
                leading or patterns, key=lambda part: (-len(part.indices), self.world.pattern(part.relation).count)
            )
            self.pending.remove(first)
            self.tuples = dataclasses.replace(Tuples.of(self.world, first), rows={first: None})
            self.sorted_by = first.indices if self.world.pattern(first.relation).ordered else None

    def apply_conditions(self) -> None:
        if ready := [part for part in self.pending if all(map(self.is_bound, part.free))]:
            self.pending = [part for part in self.pending if part not in ready]
            rows = {part: self.tuples.rows_in(part) for part in ready if isinstance(part, Stored)}
            masks = [rows[part] >= 0 if isinstance(part, Stored) else self.tuples.holds(part) for part in ready]
            tuples = dataclasses.replace(self.tuples, rows=self.tuples.rows | rows)
            self.tuples = tuples.where(functools.reduce(torch.logical_and, masks))

    def forget_hidden(self) -> None:
        """Merges the tuples that differ only in hidden indices that nothing asks about any more."""
        wanted = {*self.kept, *(index for part in self.pending for index in part.free)}
        needed = [index for index in self.tuples.columns if index in wanted]
        if len(needed) < len(self.tuples.columns):
            self.sorted_by = distinct([*([GRAPH] if self.tuples.in_a_graph else []), *needed])
            self.tuples = self.tuples.distinct(self.sorted_by)

    def extend(self) -> None:
        """Binds one more index: one that equals a bound one, or else that with the fewest candidates."""
        for part in self.pending:
            if isinstance(part, Order) and part.operator == "==":
                for index, other in ((part.left, part.right), (part.right, part.left)):
                    if index in self.unbound and self.is_bound(other) and self.stays_in_graph(index, [other]):
                        self.pending.remove(part)
                        return self.bind(index, self.tuples, self.tuples[other], {})
        options = {index: offers for index in self.unbound if (offers := list(self.offers(index)))}
        if not options:
            return self.extend_by_domain()
        counts = [[offer.level.child_counts(offer.parents) for offer in offers] for offers in options.values()]
        totals = torch.stack([functools.reduce(torch.minimum, each).sum() for each in counts]).tolist()
        most, index = min(zip(totals, options), key=lambda option: option[0])
        sources, levels, parents = zip(*options[index])
        self.check_size(most, len(levels))
        runs, nodes = common_children(levels, parents, most)
        rows = {}
        for source, level, leaves in zip(sources, levels, nodes):
            if level.node_of_row is None:
                self.pending.remove(source)
                rows[source] = leaves if level.rows is None else take(level.rows, leaves)
        return self.bind(index, self.tuples.pick(runs), functools.partial(take, levels[0].coordinates, nodes[0]), rows)

    def extend_by_domain(self) -> None:
        index = min(self.unbound, key=lambda index: self.world.axes[index.domain].counts is None and not index.shared)
        axis = self.world.axes[index.domain]
        if self.stays_in_graph(index, []):
            starts, counts, total = self.tuples.full(0), self.tuples.full(axis.size), self.tuples.count * axis.size
        elif axis.counts is None:
            raise self.world.unknown_graphs(index)
        else:
            graphs = self.tuples[GRAPH]
            starts, counts = take(axis.starts, graphs), take(axis.starts.diff(), graphs)
            total = int(counts.sum())
        self.check_size(total, 1)
        runs, column = spread(starts, counts, total)
        self.bind(index, self.tuples.pick(runs), column, {})

    def bind(self, index: Index, tuples: Tuples, column: Deferred, rows: Mapping[Stored, Tensor]) -> None:
        self.tuples = Tuples(self.world, tuples.count, tuples.columns | {index: column}, {**tuples.rows, **rows})
        self.sorted_by = None if self.sorted_by is None else (*self.sorted_by, index)

    def check_size(self, count: int, lists: int) -> None:
        columns = 2 * (len(self.tuples.columns) + 1) + len(self.tuples.rows) + 2 * lists
        check_size(count, 8 * columns, self.world.device)

    def stays_in_graph(self, index: Index, bound: list[Index]) -> bool:
        """Whether whatever is tied to the indices `bound` lies in its tuple's graph."""
        anywhere = index.shared or self.world.graphs == 1 or not self.tuples.in_a_graph
        return anywhere or any(not other.shared for other in bound)

    def offers(self, index: Index) -> Iterator[_Offer]:
        """The lists of the patterns that tie `index` to the tuples so far."""
        for part in self.pending:
            bound = [other for other in part.free if self.is_bound(other)]
            if isinstance(part, Stored) and index in part.free and self.stays_in_graph(index, bound):
                pattern = self.world.pattern(part.relation)
                positions = tuple(map(part.indices.index, [*bound, index]))
                columns = [self.tuples[other] for other in bound]
                parents = pattern.parents(positions[:-1], columns) if bound else self.tuples.full(0)
                yield _Offer(part, pattern.level(positions), parents)
