"""Sorting and searching tuples of integers, with no key that can overflow."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hodsl.errors import HodslError

_LARGEST_KEY = 2**63 - 1
_BAND_WASTE = 16  # a direct table may have this many cells for each one that is used


def take(source: Tensor, positions: Tensor) -> Tensor:
    return source.index_select(0, positions)


def sort_keys(columns: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """One number for each tuple, ordered as the tuples are."""
    keys, bound = columns[0], sizes[0]
    for column, size in zip(columns[1:], sizes[1:]):
        if bound * size > _LARGEST_KEY:
            keys, column = (torch.unique(part, return_inverse=True)[1] for part in (keys, column))
            bound = size = len(keys)
        keys, bound = torch.add(column, keys, alpha=size), bound * size
    return keys


def is_ascending(keys: Tensor, strictly: bool = True) -> bool:
    return bool((torch.gt if strictly else torch.ge)(keys[1:], keys[:-1]).all())


def sorted_distinct(keys: Tensor) -> Tensor | None:
    """The position of each distinct key, in ascending order; None if that is every position in turn."""
    if is_ascending(keys):
        return None
    keys, order = torch.sort(keys, stable=True)
    return order[torch.diff(keys, prepend=keys[:1] - 1) != 0]


def offsets(counts: Tensor) -> Tensor:
    """0, and then the running total."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def spread(starts: Tensor, counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Walks the runs `starts[n] : starts[n] + counts[n]`. Gives the run and the position of each element."""
    run = torch.repeat_interleave(counts, output_size=total)
    shift = starts - counts.cumsum(0) + counts
    return run, take(shift, run).add_(torch.arange(total, device=run.device))


@dataclass(frozen=True)
class Level:
    """One level of a trie over a pattern. Its nodes are numbered in order; `count` stands for "no such node"."""

    count: int
    size: int
    keys: Tensor  # parent * size + coordinate of each node
    coordinates: Tensor
    starts: Tensor  # the first child of each parent, the absent parent included
    node_of_row: Tensor
    band: tuple[Tensor, Tensor, Tensor, Tensor] | None  # see _band

    def find(self, parents: Tensor, coordinates: Tensor) -> Tensor:
        if self.band:
            shift, first, last, cells = self.band
            cell = take(shift, parents).add_(coordinates)
            return take(cells, cell.clamp_(take(first, parents), take(last, parents)))
        wanted = torch.add(coordinates, parents, alpha=self.size)
        found = torch.searchsorted(self.keys, wanted)
        return found.masked_fill_(take(self.keys, found.clamp(max=self.count - 1)) != wanted, self.count)


def build_level(parents: Tensor, parent_count: int, coordinates: Tensor, size: int) -> Level:
    if (parent_count + 1) * size > _LARGEST_KEY:
        raise HodslError(f"an axis of {size:,} is too long for this many tuples; renumber its members from 0")
    keys = torch.add(coordinates, parents, alpha=size)
    unique = torch.unique_consecutive if is_ascending(keys, strictly=False) else torch.unique
    keys, node_of_row = unique(keys, return_inverse=True)
    parents = keys.new_empty(len(keys)).index_copy_(0, node_of_row, parents)
    coordinates = torch.sub(keys, parents, alpha=size)
    starts = offsets(torch.bincount(parents, minlength=parent_count + 1))
    return Level(len(keys), size, keys, coordinates, starts, node_of_row, _band(parents, coordinates, starts))


def _band(parents: Tensor, coordinates: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """In a batch of small graphs a parent's children lie close together, so a table can replace the search.

    Each parent has the cells `first..last`: one for each coordinate that it spans, and an empty one at each end.
    """
    count = len(coordinates)
    padded = torch.nn.functional.pad(coordinates, (0, 1))
    low, high = take(padded, starts[:-1]), take(padded, (starts[1:] - 1).clamp_(min=0))
    spans = (high - low + 3).masked_fill_(starts[1:] == starts[:-1], 1)
    if float(spans.sum(dtype=torch.float32)) > _BAND_WASTE * (count + len(spans)):
        return None
    bounds = offsets(spans)
    shift = bounds[:-1] + 1 - low
    cells = coordinates.new_full((int(bounds[-1]),), count)
    cells.index_copy_(0, take(shift, parents).add_(coordinates), torch.arange(count, device=cells.device))
    return shift, bounds[:-1], bounds[1:] - 1, cells
