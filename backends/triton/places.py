"""Places within a feature, as arithmetic on the axes of a tile.

Triton's tiles have sides that are powers of two, so features are never reshaped, cut or joined. Their coordinates are.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hodsl.ir.terms import Shape, Term, in_order

_LONGEST_SUM = 1024  # features that are summed at once


@dataclass(frozen=True)
class Axis:
    """`block` positions at a time, of an axis of `size`."""

    name: str
    dimension: int  # of the tile; dimension 0 has the rows or the messages
    size: int
    block: int
    offset: str = ""  # of the block, if there are several
    looped: bool = False  # one program goes through them all


class Coordinate(NamedTuple):
    text: str
    axes: frozenset[Axis] = frozenset()
    guards: frozenset[str] = frozenset()  # it is in range where all of these hold


Place = tuple[Coordinate, ...]
ORIGIN = Coordinate("zero")


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def axes_of(place: Iterable[Coordinate]) -> frozenset[Axis]:
    return frozenset(axis for coordinate in place for axis in coordinate.axes)


def guards_of(place: Iterable[Coordinate]) -> frozenset[str]:
    return frozenset(guard for coordinate in place for guard in coordinate.guards)


def along(axis: Axis) -> Coordinate:
    guards = [f"({axis.name} < {axis.size})"] if axis.size % axis.block else []
    return Coordinate(axis.name, frozenset([axis]), frozenset(guards))


def broadcast(place: Place, shape: Shape) -> Place:
    return tuple(ORIGIN if size == 1 else at for at, size in zip(place[len(place) - len(shape) :], shape))


def shifted(place: Place, amount: int, *guards: str) -> Place:
    """Along the last axis."""
    last = place[-1]
    text = f"({last.text} {'+' if amount > 0 else '-'} {abs(amount)})" if amount else last.text
    return (*place[:-1], Coordinate(text, last.axes, last.guards.union(guards)))


def finest_shape(term: Term) -> Shape:
    """The shape in which to walk `term`, so that its heads, if it has any, are an axis of their own."""
    alike = [inner for inner in in_order([term], lambda inner: inner.size == term.size) if inner.size == term.size]
    return max((inner.shape for inner in reversed(alike)), key=lambda shape: sum(size > 1 for size in shape))


class Places:
    """Names the axes of one kernel, and remembers which coordinates are the same place in two shapes."""

    def __init__(self) -> None:
        self.axes: dict[Hashable, Axis] = {}
        self._flat: dict[tuple, Coordinate] = {}
        self._split: dict[tuple, Place] = {}

    def _axis(self, dimension: int, size: int, block: int, offset: str = "", owner: Hashable = None) -> Axis:
        if (key := (dimension, size, block, offset, owner)) not in self.axes:
            n = len(self.axes)
            self.axes[key] = Axis(f"f{n}", dimension, size, block, f"chunk{n}" if owner else offset, bool(owner))
        return self.axes[key]

    def of_result(self, shape: Shape, budget: int) -> tuple[Place, int]:
        """Covers `shape` with tiles of at most `budget` features. Gives the place, and how many `part`s there are."""
        long = [size for size in shape if size != 1]
        coordinates, parts = [], 1
        for dimension, size in reversed(list(enumerate(long, start=1))):
            block = min(power_of_two(size), budget)
            blocks, budget = -(-size // block), budget // block
            offset = f"part // {parts} % {blocks} * {block}" if blocks > 1 else ""
            coordinates.append(along(self._axis(dimension, size, block, offset)))
            parts *= blocks
        return tuple(ORIGIN if size == 1 else coordinates.pop() for size in shape), parts

    def of_total(self, term: Term, place: Place) -> tuple[Place, list[Axis]]:
        """Where the summand of a total is needed, and the new axes in that."""
        used = {axis.dimension for axis in axes_of(place)}
        summed = [n for n, size in enumerate(term.args[0].shape) if size != term.shape[n]]
        free = [dimension for dimension in range(1, len(used) + len(summed) + 1) if dimension not in used]
        inner, axes, budget = list(place), [], _LONGEST_SUM
        for position, dimension in reversed(list(zip(summed, free))):
            size = term.args[0].shape[position]
            block = min(power_of_two(size), budget)
            budget //= block
            axes.append(self._axis(dimension, size, block, owner=(term, place) if block < size else None))
            inner[position] = along(axes[-1])
        return tuple(inner), axes

    def flatten(self, place: Place, shape: Shape) -> Coordinate:
        parts = tuple(at for at, size in zip(place, shape) if size != 1)
        sizes = tuple(size for size in shape if size != 1)
        if len(parts) <= 1:
            return parts[0] if parts else ORIGIN
        if (parts, sizes) not in self._flat:
            terms = [f"{at.text} * {math.prod(sizes[n + 1 :])}" for n, at in enumerate(parts[:-1])]
            flat = Coordinate(f"({' + '.join([*terms, parts[-1].text])})", axes_of(parts), guards_of(parts))
            self._flat[parts, sizes], self._split[flat, sizes] = flat, parts
        return self._flat[parts, sizes]

    def reshape(self, place: Place, shape: Shape, other: Shape) -> Place:
        flat, sizes = self.flatten(place, shape), tuple(size for size in other if size != 1)
        if len(sizes) > 1 and (flat, sizes) not in self._split:
            texts = [f"({flat.text} // {math.prod(sizes[n + 1 :])} % {size})" for n, size in enumerate(sizes)]
            split = self._split[flat, sizes] = tuple(flat._replace(text=text) for text in texts)
            self._flat[split, sizes] = flat
        parts = iter(self._split[flat, sizes] if len(sizes) > 1 else [flat])
        return tuple(ORIGIN if size == 1 else next(parts) for size in other)
