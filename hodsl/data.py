"""Tuple samplers."""

import numbers

import torch

from hodsl.errors import HodslError
from hodsl.tables.axes import describe
from hodsl.tables.limits import TableError, check_size
from hodsl.tables.patterns import intern
from hodsl.tables.search import sort_keys, sorted_distinct, spread, take
from hodsl.tensors import SparseTensor


def k_hop(A: SparseTensor, hops: int) -> SparseTensor:
    """The pairs `(i, j)` with a path of at most `hops` entries of `A` from i to j, sorted, holding its length.

    The diagonal is included, with 0. The values of `A` are ignored, and its batch is kept.
    """
    if not isinstance(A, SparseTensor) or len(A.shape) != 2 or A.pattern.axes[0] is not A.pattern.axes[1]:
        given = repr(A) if isinstance(A, SparseTensor) else describe(A)
        raise HodslError(
            f"k_hop needs a square SparseTensor, as in SparseTensor(edge_index, shape=(n, n)), not {given}"
        )
    if not isinstance(hops, numbers.Integral) or hops < 0:
        raise HodslError(f"hops must be a whole number, 0 or more, not {hops!r}")
    n, edges = A.shape[0], A.pattern
    sources, neighbours = edges.level((0,)), edges.level((0, 1))
    nodes = torch.arange(n, device=A.device)
    slots = sources.find(torch.zeros_like(nodes), nodes)
    starts, degrees = take(neighbours.starts, slots), take(neighbours.starts.diff(), slots)
    pairs, distances = torch.stack([nodes, nodes]), torch.zeros_like(nodes)
    for hop in range(1, hops + 1):
        roots, ends = pairs[:, distances == hop - 1]
        counts = take(degrees, ends)
        if not (total := int(counts.sum())):
            break
        try:
            check_size(total, 64, A.device)
        except TableError as error:
            raise HodslError(f"k_hop, at hop {hop}: {error.args[0]}; use fewer hops or a smaller batch") from None
        path, positions = spread(take(starts, ends), counts, total)
        pairs = torch.cat([pairs, torch.stack([take(roots, path), take(neighbours.coordinates, positions)])], 1)
        distances = torch.cat([distances, distances.new_full((total,), hop)])
        # The sort is stable, so the shortest path to each pair is the one that stays.
        if (kept := sorted_distinct(sort_keys(list(pairs), (n, n)))) is not None:
            pairs, distances = torch.stack([take(row, kept) for row in pairs]), take(distances, kept)
    with torch.inference_mode(False):
        return SparseTensor.of(intern(pairs.clone(), edges.axes, ordered=True), distances)
