"""Takes each input of a call apart into its tuples and its features, whatever its storage."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from hodsl.errors import HodslError, error_at
from hodsl.lowering.names import Tensor
from hodsl.packed import is_packed, unpack
from hodsl.tables.axes import describe
from hodsl.tables.patterns import Pattern
from hodsl.tensors import MaskedTensor, SparseTensor, check_values

# Keeps the pattern of a torch.sparse or packed tensor, and so its tables, for as long as the tensor lives.
_patterns_of_torch_tensors = WeakTensorKeyDictionary()


class Operand:
    __slots__ = ("tensor", "pattern", "values", "sides", "kind")

    def __init__(self, tensor: Tensor, value: Any) -> None:
        self.tensor = tensor
        self.pattern: Pattern | None = None  # None if it is plain
        self.values: torch.Tensor | None  # a row for each tuple; a plain tensor as it is
        self.sides: tuple[int, ...] | None = None  # the padded shape, if it is masked
        if isinstance(value, SparseTensor):
            self.pattern, values = value.pattern, value.values
        elif isinstance(value, MaskedTensor):
            self.pattern, values, self.sides = value.pattern, value.rows(), value.sides
        elif not isinstance(value, torch.Tensor):
            self.pattern, values = _from_packed(tensor, value)
        elif value.layout == torch.strided:
            values = value
        else:
            self.pattern, values = _from_torch_sparse(value)
        self.values = values
        # With the pattern, this settles everything about a call but the numbers.
        self.kind: Hashable = None
        if values is not None:
            self.kind = values.shape, values.dtype, values.device, self.pattern is None, self.sides

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the index axes."""
        if self.pattern:
            return self.pattern.shape
        assert self.values is not None
        return tuple(self.values.shape[: len(self.tensor.domains)])

    @property
    def device(self) -> torch.device:
        holder = self.pattern or self.values
        assert holder is not None
        return holder.device

    @property
    def features(self) -> tuple[int, ...]:
        leading = 1 if self.pattern else len(self.tensor.domains) or int(self.tensor.origin == "input")
        return () if self.values is None else tuple(self.values.shape[leading:])

    @property
    def width(self) -> int:
        """How many numbers a tuple holds."""
        return math.prod(self.features)


def _from_torch_sparse(value: torch.Tensor) -> tuple[Pattern, torch.Tensor | None]:
    entries = (value if value.layout == torch.sparse_coo else value.to_sparse()).coalesce()
    sparse = SparseTensor(entries.indices(), entries.values(), shape=entries.shape[: entries.sparse_dim()])
    _patterns_of_torch_tensors[value] = sparse.pattern
    return sparse.pattern, sparse.values


def _from_packed(tensor: Tensor, value: Any) -> tuple[Pattern, torch.Tensor | None]:
    if not is_packed(value):
        advice = "pass a torch.Tensor, a hodsl.SparseTensor or a hodsl.MaskedTensor"
        raise error_at(f"{tensor.written} is {describe(value)}", [tensor.span], advice)
    try:
        sparse = unpack(value)
    except HodslError as error:
        raise error_at(f"{tensor.written} cannot be unpacked", [tensor.span], str(error)) from None
    anchor = value[0].pattern.coordinates if isinstance(value, list) else value["coords"]
    _patterns_of_torch_tensors[anchor] = sparse.pattern
    return sparse.pattern, sparse.values


def check_operand(operand: Operand) -> None:
    tensor = operand.tensor
    if len(operand.shape) != len(tensor.domains):
        raise error_at(
            f"{tensor.written} has {len(tensor.domains)} indices in the rule, but its shape is {list(operand.shape)}",
            [tensor.span],
            "give it one index for each axis of its shape; features take none",
        )
    if operand.values is not None and operand.values.is_complex():
        raise error_at(f"{tensor.written} is complex", [tensor.span], "pass torch.view_as_real of it")
    try:
        if operand.pattern:
            check_values(operand.values, operand.pattern.count, operand.pattern.device)
    except HodslError as error:
        raise error_at(f"the values of {tensor.written} do not fit its tuples", [tensor.span], str(error)) from None
