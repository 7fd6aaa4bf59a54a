"""Lays tuples out in dense blocks, one for each graph, padded to the largest."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hodsl.ir.formulas import GRAPH, Indices, Stored
from hodsl.tables.axes import Axis
from hodsl.tables.cache import cached
from hodsl.tables.frame import Frame
from hodsl.tables.limits import check_size
from hodsl.tables.patterns import Pattern
from hodsl.tables.search import take
from hodsl.tables.tuples import Tuples


def block_positions(graphs: Tensor, columns: Sequence[Tensor], axes: Sequence[Axis], sides: Sequence[int]) -> Tensor:
    """Where each tuple lies in a flattened `[graphs, *sides]`."""
    positions = graphs
    for column, axis, side in zip(columns, axes, sides):
        local = column if axis.counts is None else column - take(axis.starts, graphs)
        positions = torch.add(local, positions, alpha=side)
    return positions


def padded_positions(pattern: Pattern, sides: tuple[int, ...]) -> Tensor | None:
    """The same for the rows of a pattern; None if they fill the blocks in order."""
    if pattern.ordered and pattern.count == len(pattern.axes[0].counts or ()) * math.prod(sides):
        return None
    return cached(
        ("padded", sides),
        [pattern],
        lambda: block_positions(pattern.graphs(), list(pattern.coordinates), pattern.axes, sides),
    )


@dataclass(frozen=True)
class Block:
    """A relation among the axes `[graphs, *indices]` of a step. An axis that it does not use has size 1."""

    mask: Tensor
    positions: Tensor  # of the tuples, in the flattened block
    rows: Tensor | None  # which rows those are; None for all
    aligned: bool  # the rows are the block already

    def fill(self, values: Tensor) -> Tensor:
        """The block of a tensor's rows, with 0 where there is none."""
        features = values.shape[1:]
        if not self.aligned:
            values = values if self.rows is None else take(values, self.rows)
            values = values.new_zeros(self.mask.numel(), *features).index_copy_(0, self.positions, values)
        return values.reshape(*self.mask.shape, *features)

    def pick(self, block: Tensor) -> Tensor:
        """The rows of the relation, from a block."""
        features = block.shape[self.mask.dim() :]
        flat = block.expand(*self.mask.shape, *features).reshape(self.mask.numel(), *features)
        return flat if self.aligned else take(flat, self.positions)


def block(frame: Frame, at: Stored, indices: Indices) -> Block:
    named = tuple(index for index in indices if index != GRAPH)
    layout = tuple(at.indices.index(index) if index in at.indices else None for index in named)

    return frame.table(("block", layout), (at,), functools.partial(_build_block, frame, at, named))


def _build_block(frame: Frame, at: Stored, named: Indices) -> Block:
    tuples, rows = Tuples.of(frame, at), None
    if len(tuples.columns) < len(at.indices):
        pattern = frame.pattern(at.relation)
        agree = torch.stack([row == tuples[index] for index, row in zip(at.indices, pattern.coordinates)])
        rows = agree.all(0).nonzero().squeeze(1)
        tuples = tuples.pick(rows)
    used = [index for index in named if index in at.indices]
    axes = [frame.axes[index.domain] for index in used]
    sides = {index: max(axis.largest, 1) for index, axis in zip(used, axes)}
    shape = (frame.graphs if tuples.in_a_graph else 1, *(sides.get(index, 1) for index in named))
    check_size(math.prod(shape), 8, frame.device)
    graphs = tuples[GRAPH] if tuples.in_a_graph else tuples.full(0)
    positions = block_positions(graphs, [tuples[index] for index in used], axes, list(sides.values()))
    mask = torch.zeros(math.prod(shape), dtype=torch.bool, device=frame.device).index_fill_(0, positions, True)
    aligned = rows is None and torch.equal(positions, torch.arange(len(mask), device=frame.device))
    return Block(mask.view(shape), positions, rows, aligned)
