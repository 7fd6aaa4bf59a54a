"""Lets a backward pass compute a cheap tensor again, instead of keeping it from the forward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_ATTRIBUTE = "_hodsl_recipe"


class Recipe(NamedTuple):
    make: Callable[..., Sequence[Tensor]]  # the tensor is its first result
    ingredients: Sequence[Tensor]


def attach(tensor: Tensor, recipe: Recipe) -> None:
    setattr(tensor, _ATTRIBUTE, recipe)


def recipe_of(tensor: Tensor) -> Recipe | None:
    return getattr(tensor, _ATTRIBUTE, None)


def save(ctx: Any, tensors: Iterable[Tensor]) -> None:
    """As `ctx.save_for_backward`, but a tensor that has a recipe is kept as its ingredients."""
    kept: list[Tensor] = []
    ctx.recipes = []
    for tensor in tensors:
        if recipe := recipe_of(tensor):
            ctx.recipes.append((len(kept), len(recipe.ingredients), recipe.make))
        kept += recipe.ingredients if recipe else [tensor]
    ctx.save_for_backward(*kept)


def restore(ctx: Any) -> list[Tensor]:
    tensors = list(ctx.saved_tensors)
    for start, count, make in reversed(ctx.recipes):
        tensors[start : start + count] = make(*tensors[start : start + count])[:1]
    return tensors
