"""The benchmark's rules in PyGHO, over a precomputed table [3, messages]. PyGHO is optional."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.plain_operators import attention_messages

try:
    from pygho import SparseTensor
    from pygho.backend.Spspmm import spspmm, spspmpnn
except ImportError:
    INSTALLED = False
else:
    INSTALLED = True


def sparse_tensor(indices: Tensor, values: Tensor | None, nodes: int) -> SparseTensor:
    features = () if values is None else values.shape[1:]
    return SparseTensor(indices, values, [nodes] * len(indices) + list(features), is_coalesced=True)


def product(table: Tensor, left: SparseTensor, right: SparseTensor, *, reducer: str = "sum") -> Tensor:
    return spspmm(left, left.sparse_dim - 1, right, 0, reducer, tar_ind=left.indices, acd=table).values


def silu_sum(table: Tensor, left: SparseTensor, right: SparseTensor) -> Tensor:
    return spspmpnn(left, 1, right, 0, left, table, lambda x, a, *_: torch.nn.functional.silu(x + a)).values


def attention(
    table: Tensor, queries: SparseTensor, keys: SparseTensor, values: SparseTensor, edges: SparseTensor, *, scale: float
) -> Tensor:
    def message(key_value: Tensor, _: None, query: Tensor, out: Tensor) -> Tensor:
        return attention_messages(query, *key_value.chunk(2, dim=1), out=out, rows=queries.nnz, scale=scale)

    # spspmpnn gathers one tensor at (i, k), so keys and values travel together.
    return spspmpnn(keys.catvalue(values, samesparse=True), 1, edges, 0, queries, table, message).values
