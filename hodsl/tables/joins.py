"""Finds the tuples that satisfy a formula, for a whole batch at once.

Indices are bound one at a time. For each partial tuple, the next index runs over the shortest list that any
pattern offers and the other patterns are probed, so a masked product never builds the unmasked one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hodsl.ir.formulas import (
    GRAPH,
    MASK_TESTS,
    TRUE,
    And,
    Entry,
    Exists,
    Formula,
    Index,
    Indices,
    Join,
    Not,
    Or,
    Order,
    Relation,
    Stored,
    Test,
    conjuncts,
    distinct,
)
from hodsl.ir.logic import all_of, any_of, definition, join, negate, opened
from hodsl.tables.axes import Axis
from hodsl.tables.limits import TableError, check_size
from hodsl.tables.patterns import Pattern, Snapshot, intern
from hodsl.tables.search import sort_keys, sorted_distinct, spread, take

_COMPARE = {"==": torch.eq, "!=": torch.ne, "<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge}


class World(Protocol):
    """What the names in a formula stand for in one call."""

    graphs: int
    device: torch.device
    axes: Mapping[int, Axis]
    snapshots: dict[str, Snapshot | None]  # None for a tensor that is too wide to be a mask

    def pattern(self, relation: Relation) -> Pattern: ...

    def unknown_graphs(self, index: Index) -> TableError: ...


@dataclass(frozen=True)
class Tuples:
    """Some tuples, as one column for each index."""

    world: World
    count: int
    columns: dict[Index, Tensor]

    @staticmethod
    def of(world: World, rows: Stored) -> Tuples:
        pattern = world.pattern(rows.relation)
        return Tuples(world, pattern.count, dict(reversed(list(zip(rows.indices, pattern.coordinates)))))

    def full(self, value: int | bool) -> Tensor:
        return torch.full((self.count,), value, device=self.world.device)

    def __getitem__(self, index: Index) -> Tensor:
        if index != GRAPH or GRAPH in self.columns:
            return self.columns[index]
        if self.world.graphs == 1:
            return self.full(0)
        own = [index for index in self.columns if not index.shared]
        for index in own:
            if (axis := self.world.axes[index.domain]).counts is not None:
                return take(axis.graphs, self.columns[index])
        raise self.world.unknown_graphs(own[0])

    @property
    def in_a_graph(self) -> bool:
        return any(not index.shared for index in self.columns)

    def pick(self, rows: Tensor) -> Tuples:
        return Tuples(self.world, len(rows), {index: take(column, rows) for index, column in self.columns.items()})

    def where(self, mask: Tensor) -> Tuples:
        rows = mask.nonzero().squeeze(1)
        return self if len(rows) == self.count else self.pick(rows)

    def rows_in(self, at: Stored) -> Tensor:
        """The row of each tuple in a relation, or -1."""
        pattern = self.world.pattern(at.relation)
        return pattern.find([self[index] for index in at.indices]) if at.indices else self.full(pattern.count - 1)

    def holds(self, formula: Formula) -> Tensor:
        match formula:
            case And() | Or():
                combine = torch.logical_and if isinstance(formula, And) else torch.logical_or
                masks = [self.holds(part) for part in formula.parts] or [self.full(isinstance(formula, And))]
                return functools.reduce(combine, masks)
            case Not():
                return ~self.holds(formula.atom)
            case Stored():
                return self.rows_in(formula) >= 0
            case Exists():
                return self.holds(projection(formula))
            case Order():
                return _COMPARE[formula.operator](self[formula.left], self[formula.right])
        assert isinstance(formula, Test)
        if formula.operator in MASK_TESTS:
            return self.value(formula.left) != 0 if is_mask(self.world, formula) else self.full(True)
        left, right = self.value(formula.left), formula.right
        if isinstance(right, Index) and not right.shared and self.world.graphs > 1:
            raise TableError(
                f"{formula.left.name} is compared with an index whose numbering depends on the batch",
                "compare labels only with the index of a bound tensor, as in W[r], or pass the pairs as a SparseTensor",
            )
        other = self.value(right) if isinstance(right, Entry) else self[right] if isinstance(right, Index) else right
        return _COMPARE[formula.operator](left, other)

    def value(self, entry: Entry) -> Tensor:
        snapshot = self.world.snapshots[entry.name]
        assert snapshot
        values = snapshot.values if snapshot.values.is_floating_point() else snapshot.values.long()
        return take(torch.nn.functional.pad(values, (1, 0)), self.rows_in(entry.at) + 1)

    def distinct(self, indices: Indices) -> Tuples:
        """The distinct tuples of `indices`, sorted."""
        kept = Tuples(self.world, self.count, {index: self[index] for index in indices})
        if not indices:
            return Tuples(self.world, min(self.count, 1), {})
        keys = sort_keys(list(kept.columns.values()), [self.world.axes[index.domain].size for index in indices])
        return kept if (rows := sorted_distinct(keys)) is None else kept.pick(rows)


def is_mask(world: World, test: Test) -> bool:
    """Whether the values of an entry that stands as a condition matter."""
    snapshot = world.snapshots[test.left.name]
    return snapshot is not None and (test.operator == "nonzero" or snapshot.values.dtype == torch.bool)


def projection(formula: Exists) -> Stored:
    return join(distinct(formula.free), formula)


@functools.lru_cache(maxsize=4096)
def alternatives(relation: Join) -> tuple[tuple[Indices, tuple[Formula, ...]], ...]:
    """The relation as a union of plain joins: the indices of each, hidden ones too, and its conditions."""
    alone = isinstance(relation.formula, Exists) and distinct(relation.formula.free) == relation.indices
    return tuple(_split(relation.indices, conjuncts(relation.formula), alone))


def _split(indices: Indices, parts: tuple[Formula, ...], alone: bool) -> Iterator[tuple[Indices, tuple[Formula, ...]]]:
    for position, part in enumerate(parts):
        others = parts[:position] + parts[position + 1 :]
        if isinstance(part, Exists):
            hidden, body = opened(part, indices)
            # A projection of one pattern is small. Any other is joined here, where the rest can prune it.
            if not alone and (len(part.indices) <= 1 or _covers(conjuncts(body), part)):
                return (yield from _split(indices, (*others, projection(part)), False))
            return (yield from _split((*indices, hidden), others + conjuncts(body), False))
        if isinstance(part, Or) and (_hides(part) or not _covers(others, part)) and any(map(_offers, part.parts)):
            if others and all(_covers(conjuncts(choice), part) and not _hides(choice) for choice in part.parts):
                return (yield from _split(indices, (*others, join(distinct(part.free), part)), False))
            for choice in part.parts:
                yield from _split(indices, others + conjuncts(choice), False)
            return
    yield indices, parts


def _covers(parts: tuple[Formula, ...], formula: Formula) -> bool:
    """Whether one of `parts` lists tuples of all the indices of `formula`."""
    return any(_lists(part) and set(formula.free) - {GRAPH} <= set(part.free) for part in parts)


def _lists(formula: Formula) -> bool:
    return isinstance(formula, Stored) or (isinstance(formula, Order) and formula.operator == "==")


def _offers(formula: Formula) -> bool:
    return any(map(_offers, formula.parts)) if isinstance(formula, And | Or) else _lists(formula) or _hides(formula)


def _hides(formula: Formula) -> bool:
    return any(map(_hides, formula.parts)) if isinstance(formula, And | Or) else isinstance(formula, Exists)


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


def build(world: World, relation: Join) -> Pattern:
    indices = relation.indices
    settled = _without_idle_tests(world, relation.formula)
    if settled is not relation.formula and isinstance(settled, Stored) and settled.indices == indices:
        return world.pattern(settled.relation)  # one operand's tuples after all, so its order stays
    found = [_Search(world, indices, *alternative).run() for alternative in alternatives(relation)]
    if len(found) > 1:
        union = {index: torch.cat([tuples[index] for tuples in found]) for index in indices}
        found = [Tuples(world, sum(tuples.count for tuples in found), union).distinct(indices)]
    columns = [found[0][index] for index in indices]
    coordinates = torch.stack(columns) if indices else found[0].full(0).expand(0, -1)
    return intern(coordinates, tuple(world.axes[index.domain] for index in indices), ordered=True)


@dataclass(frozen=True)
class _Offer:
    """For each tuple, a run of candidates for the next index."""

    starts: Tensor
    counts: Tensor
    candidates: Tensor | None  # None if the positions are the candidates
    source: Formula | None = None


class _Search:
    def __init__(self, world: World, kept: Indices, indices: Indices, parts: tuple[Formula, ...]) -> None:
        self.world, self.kept = world, kept
        # The graph is bound only where no index implies it.
        self.unbound = [index for index in indices if index != GRAPH or GRAPH in kept]
        self.pending = [part for part in parts if not self.always_holds(part)]
        self.tuples = Tuples(world, 1, {})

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
                return self.tuples.distinct(self.kept)
            self.forget_hidden()
            self.extend()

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
            self.tuples = Tuples.of(self.world, first)

    def apply_conditions(self) -> None:
        ready = [part for part in self.pending if all(map(self.is_bound, part.free))]
        self.pending = [part for part in self.pending if part not in ready]
        for part in ready:
            self.tuples = self.tuples.where(self.tuples.holds(part))

    def forget_hidden(self) -> None:
        """Merges the tuples that differ only in hidden indices that nothing asks about any more."""
        wanted = {*self.kept, *(index for part in self.pending for index in part.free)}
        needed = [index for index in self.tuples.columns if index in wanted]
        if len(needed) < len(self.tuples.columns):
            self.tuples = self.tuples.distinct(distinct([*([GRAPH] if self.tuples.in_a_graph else []), *needed]))

    def extend(self) -> None:
        options = {index: offers for index in self.unbound if (offers := list(self.offers(index)))}
        if not options:
            index = min(
                self.unbound, key=lambda index: self.world.axes[index.domain].counts is None and not index.shared
            )
            options = {index: [self.whole_domain(index)]}
        shortest = {index: _shortest(offers) for index, offers in options.items()}
        totals = {index: int(offer.counts.sum()) for index, offer in shortest.items()}
        index = min(totals, key=totals.__getitem__)
        offer = shortest[index]
        check_size(totals[index], 8 * (len(self.tuples.columns) + 3), self.world.device)
        rows, positions = spread(offer.starts, offer.counts, totals[index])
        column = positions if offer.candidates is None else take(offer.candidates, positions)
        self.tuples = Tuples(self.world, totals[index], self.tuples.pick(rows).columns | {index: column})
        if offer.source and all(map(self.is_bound, offer.source.free)) and _is_simple(offer.source):
            self.pending.remove(offer.source)

    def offers(self, index: Index) -> Iterator[_Offer]:
        """The lists of the conditions that tie `index` to the tuples so far."""
        for part in self.pending:
            bound = [other for other in part.free if self.is_bound(other)]
            same_graph = index.shared or self.world.graphs == 1 or not self.tuples.in_a_graph
            if (
                index not in part.free
                or not _lists(part)
                or not (same_graph or any(not other.shared for other in bound))
            ):
                continue
            if isinstance(part, Stored):
                yield self.children(part, index, bound)
            elif bound:
                yield _Offer(self.tuples[bound[0]], self.tuples.full(1), None, part)

    def children(self, atom: Stored, index: Index, bound: list[Index]) -> _Offer:
        pattern = self.world.pattern(atom.relation)
        positions = tuple(map(atom.indices.index, [*bound, index]))
        nodes = self.tuples.full(0)
        for depth, other in enumerate(bound, start=1):
            nodes = pattern.level(positions[:depth]).find(nodes, self.tuples[other])
        level = pattern.level(positions)
        starts = take(level.starts, nodes)
        return _Offer(starts, take(level.starts[1:], nodes) - starts, level.coordinates, atom)

    def whole_domain(self, index: Index) -> _Offer:
        axis = self.world.axes[index.domain]
        if index.shared or self.world.graphs == 1 or not self.tuples.in_a_graph:
            return _Offer(self.tuples.full(0), self.tuples.full(axis.size), None)
        if axis.counts is None:
            raise self.world.unknown_graphs(index)
        graphs = self.tuples[GRAPH]
        return _Offer(take(axis.starts, graphs), take(axis.starts.diff(), graphs), None)


def _is_simple(formula: Formula) -> bool:
    return not isinstance(formula, Stored) or len(formula.free) == len(formula.indices)


def _shortest(offers: list[_Offer]) -> _Offer:
    """Each tuple takes the shortest of its runs."""
    if len(offers) == 1 or any(offer.candidates is None for offer in offers):
        return min(offers, key=lambda offer: offer.candidates is not None)
    lists = [offer.candidates for offer in offers if offer.candidates is not None]
    starts, counts = offers[0].starts, offers[0].counts
    for offer, shift in zip(offers[1:], itertools.accumulate(map(len, lists))):
        starts, counts = torch.where(offer.counts < counts, offer.starts + shift, starts), counts.minimum(offer.counts)
    # One list that is nearly as short for all tuples saves probing its pattern.
    best = min(offers, key=lambda offer: int(offer.counts.sum()))
    return best if int(best.counts.sum()) <= 1.5 * int(counts.sum()) else _Offer(starts, counts, torch.cat(lists))
