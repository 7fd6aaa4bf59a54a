"""Features in memory, and the loops that walk several of them together a vector at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from hodsl.backends.source import Source
from hodsl.ir.terms import Shape

_VECTOR = 64  # lanes in the widest vector: a few registers' worth
_SHORT = 16  # an axis this short, such as an attention head, shares its vector with the axis before it
COUNTERS = [f"f{n}" for n in range(16)]


@dataclass(frozen=True)
class View:
    pointer: str
    offsets: tuple[str, ...]
    shape: Shape
    strides: tuple[int, ...]

    @staticmethod
    def dense(pointer: str, offsets: tuple[str, ...], shape: Shape) -> "View":
        return View(pointer, offsets, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def broadcast(self, shape: Shape) -> "View":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def narrow(self, start: int, width: int) -> "View":
        offsets = self.offsets + ((str(start * self.strides[-1]),) if start else ())
        return replace(self, offsets=offsets, shape=(*self.shape[:-1], width))

    def reshape(self, shape: Shape) -> "View | None":
        """None if that needs a copy."""
        dense = View.dense(self.pointer, self.offsets, self.shape)
        if self.broadcast(self.shape) == dense.broadcast(self.shape):
            return View.dense(self.pointer, self.offsets, shape)
        long = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        if [size for size, _ in long] != [size for size in shape if size != 1]:
            return None
        strides = iter(stride for _, stride in long)
        return replace(self, shape=shape, strides=tuple(0 if size == 1 else next(strides) for size in shape))


class Piece(NamedTuple):
    """One vector of a walk."""

    lanes: int
    target: str  # "pointer, offset, lanes"
    target_lanes: int  # fewer than `lanes` where the target is a sum
    loads: list[str]  # an expression for each source


class _Axis(NamedTuple):
    size: int
    strides: list[int]  # of the target, and then of each source


def walk(source: Source, shape: Shape, target: View, sources: Sequence[View]) -> Iterator[Piece]:
    """Emits loops over `shape`, within which the caller emits a statement for each piece."""
    if 0 in shape:
        return
    views = [target, *sources]
    outer, stepped, run = _loops(shape, views)
    offsets = [list(view.offsets) for view in views]

    def piece(count: int, position: str | int) -> Piece:
        places, loads = [], []
        for view, parts, step, along in zip(views, offsets, stepped.strides, run.strides):
            lanes = (count if step else 1) * (run.size if along else 1)
            places.append((f"{view.pointer}, {' + '.join(parts + _times(position, step)) or 0}, {lanes}", lanes))
            load = f"load({places[-1][0]})"
            if lanes not in (1, count * run.size):
                load = f"repeat({load}, {run.size})" if step else f"tile({load}, {count})"
            loads.append(load)
        return Piece(count * run.size, *places[0], loads[1:])

    with ExitStack() as loops:
        for counter, axis in zip(COUNTERS, outer):
            loops.enter_context(source.block(f"for {counter} in range({axis.size}):"))
            for parts, stride in zip(offsets, axis.strides):
                parts += _times(counter, stride)
        count = _VECTOR // run.size
        whole = stepped.size - stepped.size % count if stepped.size > count else 0
        if whole:
            with source.block(f"for {COUNTERS[len(outer)]} in range(0, {whole}, {count}):"):
                yield piece(count, COUNTERS[len(outer)])
        if stepped.size > whole:
            yield piece(stepped.size - whole, whole)


def reaches_each_once(shape: Shape, target: View, sources: Sequence[View]) -> bool:
    """Whether a walk comes to every cell of `target` exactly once."""
    outer, stepped, run = _loops(shape, [target, *sources])
    in_one_piece = stepped.size * run.size <= _VECTOR
    return 0 not in shape and all(axis.strides[0] for axis in outer) and (bool(stepped.strides[0]) or in_one_piece)


def _times(position: str | int, stride: int) -> list[str]:
    if not position or not stride:
        return []
    return [str(position * stride) if isinstance(position, int) or stride == 1 else f"{position} * {stride}"]


def _loops(shape: Shape, views: Sequence[View]) -> tuple[list[_Axis], _Axis, _Axis]:
    """The outer loops; the axis that is cut into vectors; and a short axis that each vector holds whole."""
    broadcast = [view.broadcast(shape) for view in views]
    axes: list[_Axis] = []
    for position, size in enumerate(shape):
        strides = [view.strides[position] for view in broadcast]
        if axes and size != 1 and axes[-1].strides == [stride * size for stride in strides]:
            axes[-1] = _Axis(axes[-1].size * size, strides)
        elif size != 1:
            axes.append(_Axis(size, strides))
    none = _Axis(1, [0] * len(views))
    if not axes or max(axes[-1].strides) > 1:
        return axes, none, none
    if len(axes) > 1 and 0 < axes[-1].size <= _SHORT and axes[-2].strides[0]:
        together = {(0, 0), (0, 1), (1, 0), (axes[-1].size, 1)}
        if together.issuperset(zip(axes[-2].strides, axes[-1].strides)):
            return axes[:-2], axes[-2], axes[-1]
    return axes[:-1], axes[-1], none
