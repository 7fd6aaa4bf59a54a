"""A SparseTensor as a dict of plain tensors, which PyG collates, slices, moves and saves with no help.

    coords        int32 [nnz, order], numbered from 0 within each graph
    values        [nnz, *features]; absent if there are none
    nnz           [graphs]
    shape         [graphs, order]
    hodsl_format  [graphs]

Joining each of these along its first axis makes a batch. PyG would add offsets to a key with "index" or "batch" in it.
Users keep these in processed data sets, so every later release must read every format that has been written.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hodsl.eager import eager
from hodsl.errors import HodslError
from hodsl.tables.axes import batched_axis, describe, is_integer
from hodsl.tables.search import take
from hodsl.tensors import SparseTensor

FORMAT = 1

_RANKS = {"coords": 2, "nnz": 1, "shape": 2, "hodsl_format": 1}


def pack(tensor: SparseTensor) -> dict[str, Tensor]:
    """One graph's tensor in the form that a PyG data set can store."""
    if not isinstance(tensor, SparseTensor):
        raise HodslError(f"only a SparseTensor can be packed, not {describe(tensor)}")
    if any(len(axis.counts or ()) > 1 for axis in tensor.pattern.axes) or max(tensor.shape) >= 2**31:
        raise HodslError(f"a packed tensor has one graph, of fewer than 2**31 nodes, unlike {tensor!r}")
    header = {"nnz": [tensor.nnz], "shape": [tensor.shape], "hodsl_format": [FORMAT]}
    packed = {"coords": tensor.pattern.coordinates.T.to(torch.int32, memory_format=torch.contiguous_format)}
    packed |= {} if tensor.values is None else {"values": tensor.values}
    return packed | {key: torch.tensor(numbers, device=tensor.device) for key, numbers in header.items()}


def is_packed(value: object) -> bool:
    """Whether `unpack` takes it. PyG collates SparseTensors that were not packed to a list."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, SparseTensor) for item in value)
    return isinstance(value, Mapping) and "hodsl_format" in value


@eager
def unpack(packed: Any) -> SparseTensor:
    """The SparseTensor of a packed graph, or of a batch of them. One that is unpacked already stays as it is."""
    if isinstance(packed, SparseTensor):
        return packed
    if not is_packed(packed):
        raise HodslError(f"unpack takes what a Sample transform stores, not {describe(packed)}")
    if isinstance(packed, list):
        packed = _collated([pack(tensor) for tensor in packed])
    counts, sizes = _read_header(packed)
    device = packed["coords"].device
    axes = tuple(batched_axis(each, device) for each in sizes)
    graphs = torch.repeat_interleave(packed["nnz"], output_size=sum(counts))
    indices = torch.stack([local + take(axis.starts, graphs) for local, axis in zip(packed["coords"].T, axes)])
    if bool(((packed["coords"] < 0) | (packed["coords"] >= take(packed["shape"], graphs))).any()):
        raise HodslError("a packed tuple lies outside its graph; sample the tuples again")
    return SparseTensor.checked(indices, packed.get("values"), axes)


def _collated(graphs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    kinds = {tuple((key, part.shape[1:], part.device) for key, part in graph.items()) for graph in graphs}
    if len(kinds) > 1:
        raise HodslError("the SparseTensors of a batch must agree in their order, features and device")
    return {key: torch.cat([graph[key] for graph in graphs]) for key in graphs[0]}


def _read_header(packed: Mapping[str, Any]) -> tuple[list[int], list[list[int]]]:
    """The tuples in each graph, and for each axis the members in each graph."""
    formats = packed["hodsl_format"]
    if is_integer(formats) and formats.numel() and (found := int(formats.max())) > FORMAT:
        raise HodslError(f"these tuples are in format {found}, and this hodsl reads up to {FORMAT}; upgrade")
    if all(is_integer(packed.get(key)) and packed[key].dim() == rank for key, rank in _RANKS.items()):
        coords, nnz, shape = packed["coords"], packed["nnz"], packed["shape"]
        if shape.numel() and shape.shape == (len(nnz), coords.shape[1]):
            counts, *sizes = header = torch.cat([nnz[None], shape.T]).tolist()
            if min(map(min, header)) >= 0 and sum(counts) == len(coords):
                return counts, sizes
    found_parts = "; ".join(f"{key} is {describe(part)}" for key, part in packed.items())
    raise HodslError(f"the parts of a packed tensor do not fit each other, so sample it again: {found_parts}")
