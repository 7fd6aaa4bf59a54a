"""Takes each input of a call apart into its tuples and its features, whatever its storage."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from hodsl.errors import HodslError, error_at
from hodsl.lowering.names import Tensor
from hodsl.tables.axes import describe
from hodsl.tables.patterns import Pattern
from hodsl.tensors import MaskedTensor, SparseTensor, check_values

# Keeps the pattern of a torch.sparse tensor, and so its tables, for as long as the tensor lives.
_patterns_of_torch_tensors = WeakTensorKeyDictionary()


class Operand(NamedTuple):
    tensor: Tensor
    pattern: Pattern | None  # None if plain
    values: torch.Tensor | None  # a row for each tuple; a plain tensor as it is
    shape: tuple[int, ...]
    device: torch.device
    sides: tuple[int, ...] | None = None  # the padded shape, if it is masked


def take_apart(tensor: Tensor, value: Any) -> Operand:
    order = len(tensor.domains)
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        value = _from_torch_sparse(value)
    if isinstance(value, SparseTensor):
        check_values(value.values, value.pattern.count, value.pattern.device)
        operand = Operand(tensor, value.pattern, value.values, value.pattern.shape, value.pattern.device)
    elif isinstance(value, MaskedTensor):
        operand = Operand(tensor, value.pattern, value.rows(), value.pattern.shape, value.pattern.device, value.sides)
    elif isinstance(value, torch.Tensor):
        operand = Operand(tensor, None, value, tuple(value.shape[:order]), value.device)
    else:
        advice = "pass a torch.Tensor, a hodsl.SparseTensor or a hodsl.MaskedTensor"
        raise error_at(f"{tensor.written} is {describe(value)}", [tensor.span], advice)
    if len(operand.shape) != order:
        raise _wrong_order(operand)
    if operand.values is not None and operand.values.is_complex():
        raise error_at(f"{tensor.written} is complex", [tensor.span], "pass torch.view_as_real of it")
    return operand


def _from_torch_sparse(value: torch.Tensor) -> SparseTensor:
    entries = (value if value.layout == torch.sparse_coo else value.to_sparse()).coalesce()
    sparse = SparseTensor(entries.indices(), entries.values(), shape=entries.shape[: entries.sparse_dim()])
    _patterns_of_torch_tensors[value] = sparse.pattern
    return sparse


def _wrong_order(operand: Operand) -> HodslError:
    tensor = operand.tensor
    return error_at(
        f"{tensor.written} has {len(tensor.domains)} indices in the rule, but its shape is {list(operand.shape)}",
        [tensor.span],
        "give it one index for each axis of its shape; features take none",
    )
