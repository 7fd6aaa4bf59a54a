"""The tables that fused kernels read, and the expressions that find an operand's row in them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hodsl.backends.source import Source
from hodsl.ir.formulas import GRAPH, TRUE, Formula, Order, Stored, conjuncts, distinct
from hodsl.ir.logic import all_of, definition, join
from hodsl.ir.terms import Messages
from hodsl.tables.frame import Frame
from hodsl.tables.search import kernel_column, take
from hodsl.tables.tuples import Tuples

PADDING = 16  # zeros after the end of each column, so that a kernel can look ahead


class Column(NamedTuple):
    """A table with an entry for each tuple of `scope`, or for each of its `messages` in the order of their rows.

    `kind` is the "rows" of the relation `of`, the "flags" of the formula `of`, or the "starts" of each row's messages.
    Dense messages are not listed. Each row has a "length" of candidates, of which "count" are messages,
    and which lie "step" apart from "first" in the grid `of`.
    """

    kind: str
    scope: Stored
    messages: Messages | None = None
    of: Formula | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.kind == "flags" else torch.int32

    def fetch(self, frame: Frame) -> Tensor:
        formulas = (*describing(self.scope, self.messages), *filter(None, [self.of]))
        what = "column", self.kind, self.messages and self.messages.dense
        return frame.table(what, formulas, functools.partial(_build, frame, self))

    def _listed(self, frame: Frame) -> tuple[Tensor, Tensor | None]:
        """The entries, and the order that a kernel reads them in."""
        segments = frame.segments(self.scope, self.messages) if self.messages else None
        if self.of is None:
            assert segments
            return segments.starts, None
        scope = self.messages.table if self.messages else self.scope
        if self.kind == "rows":
            assert isinstance(self.of, Stored)
            column = frame.rows(scope, self.of)
        else:
            column = frame.flags(scope, self.of)
        return column, segments.order if segments else None

    def _dense(self, frame: Frame, messages: Messages) -> Tensor:
        def sibling(kind: str, of: Formula | None = None) -> Tensor:
            return self._replace(kind=kind, of=of).fetch(frame)[:-PADDING]

        (hidden,) = messages.hidden
        by = Stored(self.scope.relation, messages.by)
        rows, axis = Tuples.of(frame, by), frame.axes[hidden.domain]
        lowest, length = rows.full(0), rows.full(axis.size)
        if frame.graphs > 1 and rows.in_a_graph and not hidden.shared:
            lowest, length = (take(each, rows[GRAPH]) for each in (axis.starts, axis.starts.diff()))
        if self.kind == "length":
            fits = rows.holds(all_of(*(part for part in _conditions(messages) if hidden not in part.free)))
            for index, column in zip(by.indices, frame.pattern(by.relation).coordinates):
                fits = fits & (column == rows[index])
            return length * fits
        if self.kind == "count":
            return _count(frame, messages, sibling)
        assert isinstance(self.of, Stored)
        if not axis.size:
            return lowest
        member = (lowest + (self.kind == "step") * (length > 1)).clamp(max=axis.size - 1)
        found = Tuples(frame, rows.count, rows.columns | {hidden: member}).rows_in(self.of)
        return found - sibling("first", self.of) if self.kind == "step" else found


def _build(frame: Frame, column: Column) -> Tensor:
    dense = column.messages if column.messages and column.messages.dense else None
    entries, order = (column._dense(frame, dense), None) if dense else column._listed(frame)
    if column.kind == "rows":
        return kernel_column(entries, order, PADDING)  # a guard discards what a missing row reads
    return torch.nn.functional.pad((entries if order is None else take(entries, order)).to(column.dtype), (0, PADDING))


def describing(rows: Stored, messages: Messages | None) -> tuple[Formula, ...]:
    """All that a table about these rows and their messages depends on."""
    if messages is None:
        return (rows,)
    by = Stored(rows.relation, messages.by)
    if not messages.dense:
        return messages.table, by
    # Naming the table of dense messages would build it.
    return by, *(Order("is", index, index) for index in messages.hidden), *_conditions(messages)


def _grid(formula: Formula) -> Stored:
    """Every tuple of the formula's indices."""
    return join(distinct(formula.free), TRUE)


def _conditions(messages: Messages) -> tuple[Formula, ...]:
    return conjuncts(definition(messages.table))


def _filters(messages: Messages) -> list[Formula]:
    """What a candidate must satisfy to be a message."""
    return [part for part in _conditions(messages) if messages.hidden[0] in part.free]


def _count(frame: Frame, messages: Messages, column: Callable[..., Tensor]) -> Tensor:
    length = column("length")
    tests = [(frame.flags(_grid(part), part), _grid(part)) for part in _filters(messages)]
    if not len(length) or not (tests := [(flags, grid) for flags, grid in tests if not flags.all()]):
        return length
    count = torch.zeros_like(length)
    walks = [(flags, column("first", grid), column("step", grid)) for flags, grid in tests]
    for m in range(int(length.max())):
        passes = inside = length > m
        for flags, first, step in walks:
            passes = passes & take(flags, (first + m * step) * inside)
        count += passes
    return count


Read = Callable[[str, str], str]  # spells a read of a column at a position


class Cursor(NamedTuple):
    """Where a kernel is in its walk over some messages."""

    messages: Messages
    m: str
    read: Read


class Addresses:
    """Names the columns that a kernel needs, and spells how it reads them at `row`, or at a cursor."""

    def __init__(self, source: Source, rows: Stored, at_row: Read) -> None:
        self.source, self.rows, self.at_row = source, rows, at_row
        self.names: dict[Column, str] = {}

    def column(self, hint: str, column: Column) -> str:
        if column not in self.names:
            self.names[column] = self.source.name(hint)
        return self.names[column]

    def _of_row(self, kind: str, messages: Messages, grid: Stored | None = None, position: str = "row") -> str:
        hint = kind + ("_" + "".join(index.name for index in grid.indices) if grid else "")
        return self.at_row(self.column(hint, Column(kind, self.rows, messages, grid)), position)

    def bounds(self, messages: Messages) -> tuple[str, str]:
        """The range of `m`."""
        if messages.dense:
            return "0", self._of_row("length", messages)
        return self._of_row("starts", messages), self._of_row("starts", messages, position="row + 1")

    def count(self, messages: Messages) -> str:
        return self._of_row("count", messages) if messages.dense else "{1} - {0}".format(*self.bounds(messages))

    def filters(self, cursor: Cursor) -> list[str]:
        """What must hold for the candidate to be a message."""
        return [self.flag(part, cursor) for part in _filters(cursor.messages)] if cursor.messages.dense else []

    def flag(self, formula: Formula, cursor: Cursor | None) -> str:
        return self._look_up("flags", "holds", formula, cursor)

    def row(self, name: str, at: Stored, cursor: Cursor | None) -> str:
        if cursor and at is cursor.messages.table and not cursor.messages.by:  # they all go to one row, in order
            return cursor.m
        return "row" if cursor is None and at is self.rows else self._look_up("rows", f"{name}_rows", at, cursor)

    def _look_up(self, kind: str, hint: str, of: Formula, cursor: Cursor | None) -> str:
        if cursor is None or (cursor.messages.dense and cursor.messages.hidden[0] not in of.free):
            return self.at_row(self.column(hint, Column(kind, self.rows, None, of)), "row")
        messages, m, read = cursor
        if not messages.dense:
            return read(self.column(hint, Column(kind, self.rows, messages, of)), m)
        grid = _grid(of)
        position = f"({self._of_row('first', messages, grid)} + {m} * {self._of_row('step', messages, grid)})"
        return (
            position
            if kind == "rows" and of is grid
            else read(self.column(hint, Column(kind, grid, None, of)), position)
        )
