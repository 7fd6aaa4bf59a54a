"""The patterns of one call, and the tables that its steps ask for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from hodsl.ir.formulas import (
    GRAPH,
    TRUE,
    And,
    Entry,
    Exists,
    Formula,
    Index,
    Join,
    Not,
    Or,
    Order,
    Relation,
    Stored,
    Test,
)
from hodsl.ir.logic import definition
from hodsl.ir.terms import Messages
from hodsl.tables import joins
from hodsl.tables.axes import Axis
from hodsl.tables.cache import Owner, cached
from hodsl.tables.joins import Tuples
from hodsl.tables.limits import TableError, check_size
from hodsl.tables.patterns import Pattern, Snapshot, grid
from hodsl.tables.search import is_ascending, offsets

T = TypeVar("T")


@dataclass(frozen=True)
class Segments:
    """Which row each message goes to."""

    rows: int
    index: Tensor  # of each message, in the table's order; `rows` if it goes nowhere

    @functools.cached_property
    def counts(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.bincount(self.index, minlength=self.rows + 1)[:-1]

    @functools.cached_property
    def starts(self) -> Tensor:
        with torch.inference_mode(False):
            return offsets(self.counts)

    @functools.cached_property
    def order(self) -> Tensor | None:
        """The messages sorted by row; None if they are already."""
        with torch.inference_mode(False):
            return None if is_ascending(self.index, strictly=False) else torch.sort(self.index.int(), stable=True)[1]


class Dependencies:
    """A description of formulas without the names of tensors or indices, and what was left out of it.

    Layers that spell the same table differently get the same `key`, and so share it.
    """

    def __init__(self, *formulas: Formula) -> None:
        self.relations: list[Relation] = []
        self.values: list[str] = []
        self.indices: list[Index] = []
        self.key = " ".join(map(self._describe, formulas))
        self.domains = [index.domain for index in self.indices]

    def _index(self, index: Index) -> str:
        return "g" if index == GRAPH else f"{_number(self.indices, index)}{'s' * index.shared}"

    def _describe(self, part: Formula | Entry | Index | float) -> str:
        match part:
            case Index():
                return self._index(part)
            case Entry():
                return f"v{_number(self.values, part.name)}{self._describe(part.at)}"
            case Stored():
                return f"p{_number(self.relations, part.relation)}({','.join(map(self._index, part.indices))})"
            case Exists():
                hidden = part.relation.indices[-1]._replace(name=f"#{len(self.indices)}")
                body = definition(Stored(part.relation, (*part.indices, hidden)))
                return f"any {self._index(hidden)}{self._describe(body)}"
            case Order() | Test():
                return f"[{self._describe(part.left)} {part.operator} {self._describe(part.right)}]"
            case Not():
                return f"!{self._describe(part.atom)}"
            case And() | Or():
                return f"{type(part).__name__}({' '.join(map(self._describe, part.parts))})"
        return f"={part!r}"


def _number(items: list, item: Hashable) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


dependencies = functools.lru_cache(maxsize=4096)(Dependencies)


@functools.lru_cache(maxsize=4096)
def _join_dependencies(relation: Join) -> Dependencies:
    # Comparing each index with itself puts the indices in the key, in order.
    return Dependencies(*(Order("is", index, index) for index in relation.indices), relation.formula)


class Frame:
    def __init__(
        self,
        graphs: int,
        device: torch.device,
        axes: Mapping[int, Axis],
        patterns: dict[Relation, Pattern],
        owners: Mapping[int, str],
        memo: dict[Any, Any],
    ) -> None:
        self.graphs, self.device, self.axes, self.patterns = graphs, device, axes, patterns
        self.domain_owners = owners  # for each domain, an input that has it
        self.memo = memo  # for what is found through many tables; later calls on the same patterns may share it
        self.snapshots: dict[str, Snapshot | None] = {}
        self.built: set[Relation] = set()  # the tables that no cache had
        self.grids: dict[Hashable, Pattern] = {}

    def unknown_graphs(self, index: Index) -> TableError:
        name = self.domain_owners[index.domain]
        return TableError(
            f"this needs the graph of every member of an axis of {name}, and the batch does not say",
            f'give it a batch vector:  layer(..., batch={{"{name}": ...}}), with one for each axis if they differ',
        )

    def grid(self, axes: tuple[Axis, ...]) -> Pattern:
        pattern = grid(axes, self.device)
        return self.grids.setdefault(pattern.uid, pattern)

    def owners(self, needs: Dependencies) -> list[Owner]:
        owners: list[Owner] = [self.pattern(relation) for relation in needs.relations]
        owners += [self.snapshots[name] or self.grid(()) for name in needs.values]
        owners.append(self.grid(tuple(self.axes[domain] for domain in (GRAPH.domain, *needs.domains))))
        return owners

    def pattern(self, relation: Relation) -> Pattern:
        if (pattern := self.patterns.get(relation)) is None:
            assert isinstance(relation, Join)
            pattern = self.patterns[relation] = self._join(relation)
        return pattern

    def _join(self, relation: Join) -> Pattern:
        if relation.formula is TRUE and (self.graphs == 1 or sum(not index.shared for index in relation.indices) <= 1):
            pattern = self.grid(tuple(self.axes[index.domain] for index in relation.indices))
            check_size(pattern.count, 0, self.device)
            return pattern

        def build() -> Pattern:
            self.built.add(relation)
            return joins.build(self, relation)

        needs = _join_dependencies(relation)
        return cached(needs.key, self.owners(needs), build)

    def rows(self, scope: Stored, at: Stored) -> Tensor:
        """For each tuple of `scope`, its row in `at`, or -1."""
        return self.table("rows", (scope, at), lambda: Tuples.of(self, scope).rows_in(at))

    def gather_rows(self, scope: Stored, at: Stored) -> Tensor:
        """The same, with row 0 for a missing tuple, whose value a guard discards."""
        return self.table("gather", (scope, at), lambda: self.rows(scope, at).clamp(min=0))

    def flags(self, scope: Stored, formula: Formula) -> Tensor:
        return self.table("flags", (scope, formula), lambda: Tuples.of(self, scope).holds(formula))

    def segments(self, rows: Stored, messages: Messages) -> Segments:
        at = Stored(rows.relation, messages.by)

        def build() -> Segments:
            count, index = self.pattern(rows.relation).count, self.rows(messages.table, at)
            return Segments(count, index.masked_fill(index < 0, count))

        return self.table("segments", (messages.table, at), build)

    def table(self, what: Hashable, formulas: tuple[Formula, ...], build: Callable[[], T]) -> T:
        """`build()`, cached on everything that `formulas` mention."""
        needs = dependencies(*formulas)
        return cached((what, needs.key), self.owners(needs), build)
