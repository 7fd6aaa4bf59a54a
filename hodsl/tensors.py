"""The tensors that rules read and return."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from hodsl.backends.segments import by_row, segment_extreme
from hodsl.eager import eager
from hodsl.errors import HodslError
from hodsl.stored import check_format, stamped
from hodsl.tables.axes import Axis, batched_axis, describe, fit_axes, is_dense, is_integer, read_vectors, stored_axis
from hodsl.tables.blocks import padded_positions
from hodsl.tables.cache import cached
from hodsl.tables.frame import Segments
from hodsl.tables.patterns import Axes, Pattern, intern, known_pattern
from hodsl.tables.search import is_ascending, sort_keys, take

PerAxis = Tensor | Sequence[Tensor | None]

_REDUCTIONS = ("sum", "mean", "max", "min", "first")


class Movable:
    """PyG moves a batch by calling these on each attribute, and silently leaves behind one that lacks them."""

    to: Callable[..., Any]

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)


# Both are dataclasses so that DistributedDataParallel finds the tensors in them.
@dataclass(init=False, eq=False, repr=False)
class SparseTensor(Movable):
    """A feature at each of some tuples of indices.

    `indices` is `[order, nnz]`, in any order, which is kept. `values` is `[nnz, *features]`, or None for 1.
    `shape` has the index axes only. `batch` is PyG's graph id of each node: one vector, or one for each axis.
    Repeated tuples are an error unless `reduce` is "sum", "mean", "max", "min" or "first".
    """

    values: Tensor | None
    pattern: Pattern

    @eager
    def __init__(
        self,
        indices: Tensor,
        values: Tensor | None = None,
        *,
        shape: Sequence[int],
        batch: PerAxis | None = None,
        reduce: str | None = None,
    ) -> None:
        sizes = _checked_shape(shape)
        indices = _checked_indices(indices, len(sizes))
        if reduce not in (None, *_REDUCTIONS):
            raise HodslError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
        vectors = None if batch is None else read_vectors(batch, indices.device)
        self._store(indices, values, fit_axes(vectors, sizes, indices.device), reduce)

    def _store(self, indices: Tensor, values: Tensor | None, axes: Axes, reduce: str | None) -> None:
        check_values(values, indices.shape[1], indices.device)
        if values is None and reduce == "sum":
            values = torch.ones(indices.shape[1], device=indices.device)
        if (pattern := known_pattern(indices, axes)) is None:
            check_bounds(indices, [axis.size for axis in axes])
            keys = sort_keys(list(indices), [axis.size for axis in axes])
            if not (ordered := is_ascending(keys)) and (repeats := _repeats(indices, keys, reduce)):
                first, segments = repeats
                indices, ordered = indices[:, first], is_ascending(take(keys, first))
                values = None if values is None else _merged(values, first, segments, reduce)
            with torch.inference_mode(False):
                owned = indices.clone(memory_format=torch.contiguous_format)
            pattern = intern(owned, axes, ordered, "the SparseTensor")
        self.pattern, self.values = pattern, values

    @staticmethod
    def checked(indices: Tensor, values: Tensor | None, axes: Axes) -> SparseTensor:
        """As the constructor, for axes that are known already."""
        tensor = object.__new__(SparseTensor)
        tensor._store(indices, values, axes, None)
        return tensor

    @staticmethod
    def of(pattern: Pattern, values: Tensor | None) -> SparseTensor:
        tensor = object.__new__(SparseTensor)
        tensor.pattern, tensor.values = pattern, values
        return tensor

    @property
    def indices(self) -> Tensor:
        """A copy, so that editing it cannot spoil the tables."""
        return self.pattern.coordinates.clone()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pattern.shape

    @property
    def nnz(self) -> int:
        return self.pattern.count

    @property
    def device(self) -> torch.device:
        return self.pattern.device

    @property
    @eager
    def batch(self) -> PerAxis | None:
        return _one_or_each(
            self.pattern.axes, [None if a.counts is None else a.graphs.clone() for a in self.pattern.axes]
        )

    @eager
    def with_values(self, values: Tensor | None) -> SparseTensor:
        """The same tuples, and so the same tables, with other features."""
        check_values(values, self.nnz, self.device)
        return SparseTensor.of(self.pattern, values)

    def clone(self) -> SparseTensor:
        """With a copy of the values. PyG's `Data.clone` calls this."""
        return self.with_values(None if self.values is None else self.values.clone())

    def _features(self) -> Tensor:
        check_values(self.values, self.nnz, self.device)  # they may have been replaced or resized
        return torch.ones(self.nnz, device=self.device) if self.values is None else self.values

    @eager
    def at(self, indices: Tensor) -> Tensor:
        """The features at the tuples `indices`, `[order, count]`; 0 where one is missing."""
        indices = _checked_indices(indices, len(self.shape)).to(self.device)
        check_bounds(indices, self.shape)
        features = self._features()
        padded = torch.cat([features.new_zeros(1, *features.shape[1:]), features])
        return take(padded, self.pattern.find(list(indices)) + 1)

    @eager
    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """As `Tensor.to`. A dtype applies to the values."""
        moved = (torch.empty(0, device=self.device) if self.values is None else self.values).to(*args, **kwargs)
        return SparseTensor.of(self.pattern.to(moved.device), None if self.values is None else moved)

    @eager
    def to_dense(self) -> Tensor:
        features = self._features()
        return features.new_zeros(*self.shape, *features.shape[1:]).index_put(tuple(self.pattern.coordinates), features)

    @eager
    def to_masked(self) -> MaskedTensor:
        graphs = max(len(axis.counts or (1,)) for axis in self.pattern.axes)
        return MaskedTensor.of(self.pattern, self._features(), graphs, [axis.largest for axis in self.pattern.axes])

    def __repr__(self) -> str:
        values = "no values" if self.values is None else f"features={list(self.values.shape[1:])}, {self.values.dtype}"
        return f"SparseTensor(shape={self.shape}, nnz={self.nnz}, {values})"

    def __getstate__(self) -> dict[str, Any]:
        counts = [axis.counts for axis in self.pattern.axes]
        # A copy, since a queue's thread moves what it sends to shared memory, while another may be reading it.
        return stamped({"indices": self.indices, "values": self.values, "shape": self.shape, "counts": counts})

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        device = state["indices"].device
        axes = tuple(stored_axis(size, counts, device) for size, counts in zip(state["shape"], state["counts"]))
        self._store(state["indices"], state["values"], axes, None)


@dataclass(init=False, eq=False, repr=False)
class MaskedTensor(Movable):
    """A padded dense block for each graph, and a mask of the tuples that exist.

    `mask` is `[graphs, n, ..., n]` and `data` is `[graphs, n, ..., n, *features]`. `sizes` has the nodes of each
    graph, as one vector or one for each axis. It is needed unless each graph's mask is a full leading block.
    """

    padded: Tensor  # as it was given, whatever is in its padding
    pattern: Pattern

    @eager
    def __init__(self, data: Tensor, mask: Tensor, *, sizes: PerAxis | None = None) -> None:
        if not is_dense(mask) or mask.dtype != torch.bool or mask.dim() < 2 or not len(mask):
            raise HodslError(f"mask must be a boolean tensor [graphs, n, ..., n], not {describe(mask)}")
        _check_data(data, mask.shape, mask.device)
        counts = _leading_blocks(mask) if sizes is None else _checked_sizes(sizes, mask)
        with torch.inference_mode(False):
            graphs, *local = mask.nonzero().t()
            self._hold(data, _pattern_of_blocks(graphs, local, counts))

    def _hold(self, padded: Tensor, pattern: Pattern) -> Self:
        self.padded, self.pattern, self._blocks = padded, pattern, padded.shape[: 1 + len(pattern.axes)]
        return self

    @staticmethod
    def of(pattern: Pattern, rows: Tensor, graphs: int, sides: Sequence[int]) -> MaskedTensor:
        if any(axis.counts is None for axis in pattern.axes):
            pattern = cached(("in blocks", graphs), [pattern], lambda: _with_axes_in_each_graph(pattern, graphs))
        positions = padded_positions(pattern, tuple(sides))
        shape = (graphs, *sides, *rows.shape[1:])
        if positions is not None:
            rows = rows.new_zeros(graphs * torch.Size(sides).numel(), *rows.shape[1:]).index_copy_(0, positions, rows)
        return object.__new__(MaskedTensor)._hold(rows.reshape(shape), pattern)

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(self._blocks[1:])

    def _data(self) -> Tensor:
        """It is the caller's tensor, who may have resized it since."""
        _check_data(self.padded, self._blocks, self.device)
        return self.padded

    def rows(self) -> Tensor:
        """The features of the tuples that exist, in the pattern's order."""
        flat, positions = self._data().flatten(0, len(self.sides)), padded_positions(self.pattern, self.sides)
        return flat if positions is None else take(flat, positions)

    @property
    @eager
    def mask(self) -> Tensor:
        present = torch.ones(self.pattern.count, dtype=torch.bool, device=self.device)
        return MaskedTensor.of(self.pattern, present, self._blocks[0], self.sides).padded

    @property
    @eager
    def data(self) -> Tensor:
        """0 where masked."""
        return self._data().masked_fill(~by_row(self.mask, self.padded), 0)

    @property
    @eager
    def sizes(self) -> PerAxis | None:
        return _one_or_each(self.pattern.axes, [axis.starts.diff() for axis in self.pattern.axes])

    @property
    def device(self) -> torch.device:
        return self.pattern.device

    @eager
    def to(self, *args: Any, **kwargs: Any) -> MaskedTensor:
        """As `Tensor.to`. A dtype applies to the data."""
        moved = self._data().to(*args, **kwargs)
        return object.__new__(MaskedTensor)._hold(moved, self.pattern.to(moved.device))

    @eager
    def to_sparse(self) -> SparseTensor:
        """With the nodes numbered through the batch, as in PyG."""
        return SparseTensor.of(self.pattern, self.rows())

    def __repr__(self) -> str:
        features = list(self.padded.shape[1 + len(self.sides) :])
        return f"MaskedTensor(graphs={len(self.padded)}, sides={self.sides}, features={features}, {self.padded.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        return stamped({"data": self.padded, "mask": self.mask, "sizes": self.sizes})

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        MaskedTensor.__init__(self, state["data"], state["mask"], sizes=state["sizes"])


def _one_or_each(axes: Axes, vectors: Sequence[Tensor | None]) -> PerAxis | None:
    return vectors[0] if len(set(axes)) == 1 or all(vector is None for vector in vectors) else tuple(vectors)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = ()
    if not sizes or not all(0 <= size < 2**63 for size in sizes):
        raise HodslError(f"shape must list the size of each index axis, as in (n, n), not {shape!r}")
    return sizes


def _checked_indices(indices: Any, order: int) -> Tensor:
    if not is_integer(indices) or indices.dim() != 2 or len(indices) != order:
        raise HodslError(
            f"indices must be an integer tensor [{order}, count], with a row for each axis of the shape, "
            f"which leaves out the features; it is {describe(indices)}"
        )
    # The subclass that PyG has for an edge_index would end up in every table.
    return (indices.as_tensor() if hasattr(indices, "as_tensor") else indices).long()


def check_bounds(indices: Tensor, shape: Sequence[int]) -> None:
    if indices.shape[1]:
        for axis, (size, low, high) in enumerate(zip(shape, *torch.stack(indices.aminmax(dim=1)).tolist())):
            if low < 0 or high >= size:
                raise HodslError(
                    f"index {low if low < 0 else high} is out of range on axis {axis}, whose size is {size}"
                )


def check_values(values: Any, count: int, device: torch.device) -> None:
    if values is None:
        return
    if not is_dense(values) or values.shape[:1] != (count,):
        raise HodslError(f"values must be a tensor [{count}, *features], a row for each tuple, not {describe(values)}")
    if values.device != device:
        raise HodslError(f"the values are on {values.device} but the indices on {device}; move both with .to()")


def _check_data(data: Any, blocks: torch.Size, device: torch.device) -> None:
    if not is_dense(data) or data.shape[: len(blocks)] != blocks or data.device != device:
        raise HodslError(f"data must start with the mask's shape {list(blocks)}, on its device; it is {describe(data)}")


def _repeats(indices: Tensor, keys: Tensor, reduce: str | None) -> tuple[Tensor, Segments] | None:
    """If tuples repeat: where each first occurs, in order, and which of those each one is."""
    distinct, inverse, counts = torch.unique(keys, return_inverse=True, return_counts=True)
    if len(distinct) == len(keys):
        return None
    if reduce is None:
        example = tuple(indices[:, int((take(counts, inverse) > 1).nonzero()[0])].tolist())
        raise HodslError(
            f'the tuple {example} is repeated; to merge repeats, pass reduce="sum" ({", ".join(_REDUCTIONS[1:])})'
        )
    first, order = segment_extreme(
        torch.arange(len(keys), device=keys.device), Segments(len(distinct), inverse), "amin"
    ).sort()
    return first, Segments(len(distinct), take(order.argsort(), inverse))


def _merged(values: Tensor, first: Tensor, segments: Segments, reduce: str | None) -> Tensor:
    if reduce == "first":
        return take(values, first)
    if reduce in ("max", "min"):
        return segment_extreme(values, segments, f"a{reduce}").to(values.dtype)
    wide = values.to(torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.int64)
    merged = wide.new_zeros(segments.rows, *values.shape[1:]).index_add(0, segments.index, wide)
    merged = merged / by_row(segments.counts, merged) if reduce == "mean" else merged
    return merged.to(values.dtype) if values.is_floating_point() else merged


def _extents(mask: Tensor) -> list[Tensor]:
    """For each axis, how far each graph's mask reaches."""
    extents = []
    for axis in range(1, mask.dim()):
        used = mask.movedim(axis, 1)[..., None].flatten(2).any(2)
        extents.append((used.flip(1).cumsum(1) > 0).sum(1))
    return extents


def _leading_blocks(mask: Tensor) -> list[list[int]]:
    extents = _extents(mask)
    if not torch.equal(torch.stack(extents).prod(0), mask.flatten(1).sum(1)):
        raise HodslError(
            "the mask does not tell how many nodes each graph has; pass sizes=, with the count for each graph"
        )
    return [extent.tolist() for extent in extents]


def _checked_sizes(sizes: Any, mask: Tensor) -> list[list[int]]:
    each = isinstance(sizes, list | tuple) and not all(isinstance(size, int) for size in sizes)
    vectors = list(sizes) if each else [sizes] * (mask.dim() - 1)
    vectors = [torch.tensor(vector) if isinstance(vector, list | tuple) else vector for vector in vectors]
    if len(vectors) != mask.dim() - 1 or not all(is_integer(v) and v.shape == (len(mask),) for v in vectors):
        raise HodslError(
            f"sizes must be a vector of {len(mask)} integers, one for each graph, or one such for each axis"
        )
    for axis, (vector, extent) in enumerate(zip(vectors, _extents(mask))):
        for graph, (size, reach) in enumerate(zip(vector.tolist(), extent.tolist())):
            if not reach <= size <= mask.shape[axis + 1]:
                raise HodslError(
                    f"sizes gives graph {graph} {size} nodes on axis {axis}, but its mask reaches {reach} "
                    f"and the padded size is {mask.shape[axis + 1]}"
                )
    return [vector.tolist() for vector in vectors]


def _pattern_of_blocks(graphs: Tensor, local: Sequence[Tensor], counts: Sequence[Sequence[int]]) -> Pattern:
    axes = tuple(batched_axis(each, graphs.device) for each in counts)
    columns = [column + take(axis.starts, graphs) for column, axis in zip(local, axes)]
    return intern(torch.stack(columns), axes, is_ascending(sort_keys(columns, [axis.size for axis in axes])))


def _with_axes_in_each_graph(pattern: Pattern, graphs: int) -> Pattern:
    """A block has every axis once for each graph, even one that the graphs share."""
    of_tuple = pattern.graphs()
    known: list[tuple[Axis, Tensor]] = list(zip(pattern.axes, pattern.coordinates))
    local = [column if axis.counts is None else column - take(axis.starts, of_tuple) for axis, column in known]
    return _pattern_of_blocks(of_tuple, local, [axis.counts or (axis.size,) * graphs for axis in pattern.axes])
