"""A linear map of several tensors, each by its own columns of one weight."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hodsl.backends.functions import is_bare, under_transform
from hodsl.backends.numba import products
from hodsl.eager import eager


def project(weight: Tensor, bias: Tensor | None, sources: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    """The sum of each `source @ weight[:, start : start + width].T`, and `bias`, which is `[1, width]`."""
    ordinary = not under_transform() and all(map(is_bare, (weight, bias, *sources)))
    if ordinary and products.suits(sources, weight):
        return _Project.apply(starts, weight, bias, *sources)
    first, *others = zip(sources, _columns(weight, sources, starts))
    result = F.linear(*first, None if bias is None else bias[0])
    for source, columns in others:
        result = torch.addmm(result, source, columns.T)
    return result


def _columns(weight: Tensor, sources: Sequence[Tensor], starts: Sequence[int]) -> list[Tensor]:
    if len(sources) == 1 and sources[0].shape[-1] == weight.shape[1]:
        return [weight]
    return [weight[:, start : start + source.shape[-1]] for source, start in zip(sources, starts)]


class _Project(torch.autograd.Function):
    """By Numba kernels. Derivatives that are themselves differentiated go by torch."""

    @staticmethod
    def forward(ctx: Any, starts: Sequence[int], weight: Tensor, bias: Tensor | None, *sources: Tensor) -> Tensor:
        ctx.places = [slice(start, start + source.shape[1]) for source, start in zip(sources, starts)]
        ctx.save_for_backward(weight, *(sources if ctx.needs_input_grad[1] else ()))
        return products.multiply(sources, torch.cat([weight[:, place].T for place in ctx.places]), bias)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        weight, *sources = ctx.saved_tensors
        _, for_weight, for_bias, *for_sources = ctx.needs_input_grad
        direct = not torch.is_grad_enabled() and not under_transform() and is_bare(gradient) and gradient.data_ptr()
        gradient = gradient.contiguous()
        with torch.autocast("cpu", enabled=False):
            d_weight: Any = 0 if for_weight else None
            d_bias = None
            for source, place in zip(sources, ctx.places):
                part, d_bias = products.correlate(gradient, source) if direct else (gradient.T @ source, None)
                d_weight = d_weight + F.pad(part, (place.start, weight.shape[1] - place.stop))
            if for_bias:
                d_bias = (gradient.sum(0) if d_bias is None else d_bias)[None]
            d_sources = [
                products.multiply([gradient], weight[:, place], None) if direct else gradient @ weight[:, place]
                for place in itertools.compress(ctx.places, for_sources)
            ][::-1]
        return (
            None,
            d_weight,
            d_bias if for_bias else None,
            *[d_sources.pop() if need else None for need in for_sources],
        )
