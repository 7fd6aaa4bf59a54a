"""Operations on dense blocks, for generated masked code."""

import string
from typing import Any

import torch
from torch import Tensor

from hodsl.backends.functions import map_slices
from hodsl.backends.segments import by_row
from hodsl.eager import eager
from hodsl.tables.limits import check_size


def keep(mask: Tensor, block: Tensor, otherwise: float = 0) -> Tensor:
    shape = torch.broadcast_shapes(by_row(mask, block).shape, block.shape)
    check_size(shape[: mask.dim()].numel(), shape[mask.dim() :].numel() * block.element_size(), block.device)
    return torch.where(by_row(mask, block), block, otherwise)


def block_extreme(block: Tensor, mask: Tensor, axes: list[int], which: str) -> Tensor:
    highest = torch.inf if block.is_floating_point() else torch.iinfo(block.dtype).max
    found = getattr(keep(mask, block, highest if which == "amin" else -highest), which)(axes, keepdim=True)
    return keep(mask.any(axes, keepdim=True), found)


def reaches(mask: Tensor, other: Tensor, wanted: Tensor) -> Tensor:
    """The tuples of `mask` that take part in a `wanted` result, with some tuple of `other`."""
    return mask & (_product(other.float(), wanted.float(), mask.shape) > 0)


def contract(left: Tensor, left_mask: Tensor, right: Tensor, right_mask: Tensor, wanted: Tensor) -> Tensor:
    """Sums `left * right` over the axes that `wanted` lacks, by matrix products. Both are 0 outside their masks."""
    shape = (*wanted.shape, *torch.broadcast_shapes(left.shape[wanted.dim() :], right.shape[wanted.dim() :]))
    if left.is_floating_point():
        return _Contract.apply(left, right, left_mask, right_mask, wanted, shape)
    return _product(left.double(), right.double(), shape).long()  # GPUs have no integer matrix product


def _product(left: Tensor, right: Tensor, shape: tuple[int, ...]) -> Tensor:
    def letters(sizes: tuple[int, ...]) -> str:
        return "".join(letter for letter, size in zip(string.ascii_letters, sizes) if size != 1)

    kept = [1 if 1 in (size, max(a, b)) else size for size, a, b in zip(shape, left.shape, right.shape)]
    equation = f"{letters(left.shape)},{letters(right.shape)}->{letters(tuple(kept))}"
    with torch.autocast(left.device.type, enabled=False):
        return torch.einsum(equation, left.squeeze(), right.squeeze()).reshape(kept).expand(shape)


def _exact_product(
    left: Tensor, right: Tensor, left_mask: Tensor, right_mask: Tensor, shape: tuple[int, ...]
) -> Tensor:
    """The same sum, slice by slice, with no `0 * inf` where one side is missing."""
    full = torch.broadcast_shapes(left.shape, right.shape, left_mask.shape, right_mask.shape, shape)
    axis = max(range(len(full)), key=lambda axis: full[axis] * (shape[axis] == 1))
    total = left.new_zeros(shape)
    for n in range(full[axis] if shape[axis] == 1 else 1):
        a, b, has_a, has_b = (
            part.narrow(axis, n, 1) if part.shape[axis] > shape[axis] else part
            for part in (left, right, left_mask, right_mask)
        )
        terms = torch.where(has_a & has_b, a * b, 0)
        total += terms.expand(torch.broadcast_shapes(terms.shape, shape)).sum_to_size(shape)
    return total


class _Contract(torch.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor, left_mask: Tensor, right_mask: Tensor, _: Tensor, shape: tuple) -> Tensor:
        result = _product(left, right, shape)
        if result.sum().isfinite():
            return result.contiguous()
        return _exact_product(left, right, by_row(left_mask, left), by_row(right_mask, right), shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.save_for_forward(*inputs[:5])
        ctx.shape = inputs[5]

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        left, right, left_mask, right_mask, wanted = ctx.saved_tensors
        sides = ((left, left_mask, right, right_mask), (right, right_mask, left, left_mask))
        gradients = [
            keep(mask, _Contract.apply(gradient, other, wanted, other_mask, mask, tuple(own.shape))) if needed else None
            for needed, (own, mask, other, other_mask) in zip(ctx.needs_input_grad, sides)
        ]
        return *gradients, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, d_left: Tensor, d_right: Tensor, *_: None) -> Tensor:
        left, right, *masks = ctx.saved_tensors
        return _Contract.apply(d_left, right, *masks, ctx.shape) + _Contract.apply(left, d_right, *masks, ctx.shape)

    @staticmethod
    def vmap(info: Any, axes: tuple, *arguments: Any) -> tuple:
        return map_slices(_Contract.apply, info.batch_size, axes, arguments)
